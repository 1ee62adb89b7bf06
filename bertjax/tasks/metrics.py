"""The tasks' official metrics, as fractions of 1. A correlation with a constant is 0."""

import collections
import re
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.labelled.tags import entities

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class AnswerScore(NamedTuple):
    exact_match: float
    f1: float


def classification(gold: Sequence[int], predicted: Sequence[int], classes: int) -> dict[str, float]:
    """With two classes `f1` is that of the second. With more it is the mean over the classes that occur."""
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (np.asarray(gold), np.asarray(predicted)), 1)
    right, actual, guessed, total = confusion.diagonal(), confusion.sum(1), confusion.sum(0), confusion.sum()
    f1 = 2 * right / np.maximum(actual + guessed, 1)
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    return {
        "accuracy": float(right.sum() / total),
        "f1": float(f1[1] if classes == 2 else f1[actual + guessed > 0].mean()),
        "matthews": float((right.sum() * total - actual @ guessed) / spread) if spread else 0.0,
    }


def regression(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    both = np.array([gold, predicted], np.float64)
    return {"pearson": _pearson(*both), "spearman": _pearson(*map(_ranks, both))}


def answer(predicted: str, gold: Sequence[str]) -> AnswerScore:
    """SQuAD's exact match and F1 for one question, against the closest gold answer. No answers means unanswerable."""
    guess = _answer_words(predicted)
    # The 2.0 scorer ignores gold answers that are only punctuation, such as ".", and the 1.1 scorer gives them no F1.
    truths = [words for words in map(_answer_words, gold) if words] or [[]]
    return AnswerScore(float(guess in truths), max(_overlap(guess, truth) for truth in truths))


def answers(gold: Mapping[str, Sequence[str]], predicted: Mapping[str, str]) -> dict[str, float]:
    """SQuAD's scores, by question id. A question with no prediction scores zero."""
    scores = np.array([answer(predicted[id_], texts) if id_ in predicted else (0, 0) for id_, texts in gold.items()])
    answerable = np.array([bool(texts) for texts in gold.values()])
    groups = {"": np.ones_like(answerable)}
    if answerable.any() and not answerable.all():
        groups |= {"answerable_": answerable, "unanswerable_": ~answerable}
    return {
        prefix + name: float(scores[chosen, column].mean())
        for prefix, chosen in groups.items()
        for column, name in enumerate(AnswerScore._fields)
    }


def tagging(gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> dict[str, float]:
    """An entity is right only if its type and both its ends are."""
    actual, guessed = (
        {(number, entity) for number, tags in enumerate(sentences) for entity in entities(tags)}
        for sentences in (gold, predicted)
    )
    right = len(actual & guessed)
    return {
        "f1": 2 * right / max(len(actual) + len(guessed), 1),
        "precision": right / max(len(guessed), 1),
        "recall": right / max(len(actual), 1),
    }


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]


def _answer_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return float(guess == truth)
    shared = (collections.Counter(guess) & collections.Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth))
