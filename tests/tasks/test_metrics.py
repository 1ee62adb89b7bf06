import warnings

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from support.scores import of_answers

from bertjax import tasks
from bertjax.data.labelled import conll, squad
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.system import files
from bertjax.tasks import metrics


@pytest.mark.parametrize(
    ("version", "system", "expected"),
    [
        ("v1.1", "bert-ensemble", {"exact_match": 86.2062, "f1": 92.1956}),
        ("v1.1", "logistic-regression", {"exact_match": 40.1419, "f1": 50.9815}),
        (
            "v2.0",
            "bert-single",
            {"exact_match": 78.7417, "f1": 81.7753, "answerable_exact_match": 74.1059, "answerable_f1": 80.1818}
            | {"unanswerable_exact_match": 83.3642, "unanswerable_f1": 83.3642},
        ),
    ],
)
def test_published_squad_predictions_get_their_official_scores(shared, version, system, expected):
    questions = squad.read(TableSource(str(shared / f"data/squad/dev-{version}.json.gz")), ReadOptions())
    predicted = files.read_json(shared / f"data/squad/predictions/{version}-{system}.json")
    # The baseline has no answer to 13 questions, which the official scorer counts as wrong.
    scores = of_answers(questions, [predicted.get(question.id, "") for question in questions])
    assert {name: round(100 * value, 4) for name, value in scores.items()} == expected


@pytest.mark.parametrize(
    ("question", "gold", "predicted", "expected"),
    [
        ("图书馆在哪？", "城南湖滨公园", "南湖滨公园", (0, 10 / 11)),
        ("", "城南湖滨公园", "「城南湖滨公园」。", (1, 1)),
        ("哪一年建成？", "1998", "1998年", (0, 2 / 3)),
        ("谁发布了BERT？", "Google AI团队", "AI团队", (0, 6 / 7)),
        ("What is the Chinese name of the dynasty?", "元朝", "元", (0, 0)),
    ],
)
def test_chinese_answers_are_scored_by_character(question, gold, predicted, expected):
    assert metrics.answer(predicted, [gold], question) == pytest.approx(expected)


def test_published_wnut_predictions_get_their_official_scores(shared):
    gold, predicted = (
        conll.read(TableSource(str(shared / "data/wnut17" / name)), ReadOptions())
        for name in ("emerging.test.annotated", "uh_ritual.predictions")
    )
    task = tasks.find("tagging")
    tags = sorted({tag for sentence in gold for tag in sentence.label})
    found = task.score(gold, [{"tags": sentence.label} for sentence in predicted], tags)
    scores = {name: round(100 * value, 4) for name, value in found.items()}
    assert scores == {"precision": 57.5365, "recall": 32.9008, "f1": 41.8632}


@pytest.mark.parametrize(("classes", "guessed"), [(2, 2), (2, 1), (3, 3), (5, 2)])
def test_classification_agrees_with_scikit_learn(classes, guessed):
    generator = np.random.default_rng(classes)
    gold = generator.integers(classes, size=200)
    predicted = np.where(generator.random(200) < 0.5, gold, generator.integers(classes, size=200)) % guessed
    average = "binary" if classes == 2 else "macro"
    with warnings.catch_warnings(action="ignore"):
        expected = {
            "accuracy": sklearn.metrics.accuracy_score(gold, predicted),
            "f1": sklearn.metrics.f1_score(gold, predicted, average=average),
            "precision": sklearn.metrics.precision_score(gold, predicted, average=average),
            "recall": sklearn.metrics.recall_score(gold, predicted, average=average),
            "macro_f1": sklearn.metrics.f1_score(gold, predicted, average="macro"),
            "matthews": sklearn.metrics.matthews_corrcoef(gold, predicted),
        }
    assert metrics.classification(gold, predicted, classes) == pytest.approx(expected)


def test_correlations_agree_with_scipy_on_ties_and_are_zero_for_a_constant():
    generator = np.random.default_rng(0)
    gold = generator.integers(6, size=100).astype(float)
    predicted = (gold + generator.normal(size=100)).round(1) ** 3
    expected = {
        "pearson": scipy.stats.pearsonr(gold, predicted)[0],
        "spearman": scipy.stats.spearmanr(gold, predicted)[0],
    }
    assert metrics.regression(gold, predicted) == pytest.approx(expected)
    assert metrics.regression(gold, np.ones(100)) == {"pearson": 0, "spearman": 0}
