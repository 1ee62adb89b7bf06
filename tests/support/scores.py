"""Scores of answers and of entities, by the path that the commands take and by a plain count."""

import numpy as np

from bertjax import tasks
from bertjax.data.labelled.conll import entities
from bertjax.tasks import metrics


def of_answers(questions, answers):
    """The scores that `finetune` and `evaluate` give to one answer for each question."""
    return tasks.find("span").score(questions, [{"answer": text, "probability": 1.0} for text in answers], ())


def plain_answer_scores(gold, predicted):
    scores = np.array([metrics.answer(guess, texts, "") for texts, guess in zip(gold, predicted, strict=True)])
    return metrics.mean_answer_scores(scores, answerable=np.array([bool(texts) for texts in gold]))


def plain_entity_scores(gold, predicted):
    actual, guessed = (
        {(number, entity) for number, tags in enumerate(sentences) for entity in entities(tags)}
        for sentences in (gold, predicted)
    )
    return metrics.micro_averages(metrics.Counts(*np.array([len(actual & guessed), len(actual), len(guessed)])))
