"""Classes and label sets: their weights, losses, scores and warnings, without training."""

import logging
import types

import jax
import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.utils.class_weight import compute_class_weight

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.finetuning import scoring
from bertjax.tasks import splits
from bertjax.tasks.classification import Classification
from bertjax.tasks.metrics import softmax
from bertjax.tasks.multi_label import MultiLabel
from bertjax.tasks.task import Predictor, Setup, Text
from bertjax.tasks.texts import TextSettings
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

LABELS = ("a", "b", "c")
TOKENIZER = WordPiece([*SPECIAL_TOKENS, "x"], Normalizer())
GENERATOR = np.random.default_rng(0)
LOGITS = GENERATOR.normal(size=(60, 3)).astype(np.float32)
APPLIES = LOGITS + GENERATOR.normal(size=(60, 3)) > 1
LABEL_SETS = [Text("x", label=tuple(np.array(LABELS)[row].tolist())) for row in APPLIES]


def predictor(logits, labels=LABELS, **settings):
    return Predictor(Setup(TOKENIZER, labels, TextSettings(**settings)), lambda examples: list(logits))


def mean_loss(task, labels, class_weights):
    """Of `LOGITS` in one row, whose last ten slots are empty."""
    batch = {"labels": labels[None], "weights": (np.arange(60) < 50).astype(np.float32)[None]}
    setup = types.SimpleNamespace(labels=LABELS, class_weights=class_weights)
    return jax.jit(lambda logits, batch: task.loss(logits, batch, setup)["loss"].mean())(LOGITS[None], batch)


def test_balanced_weights_and_the_weighted_loss_are_scikit_learns():
    classes = np.repeat([0, 1, 2, 0], [40, 7, 3, 10])
    cases = [Text("x", label=LABELS[index]) for index in classes]
    weights = Classification().balanced_weights(cases, LABELS)
    np.testing.assert_allclose(weights, compute_class_weight("balanced", classes=np.arange(3), y=classes))
    expected = sk.log_loss(classes[:50], softmax(LOGITS[:50]), sample_weight=np.take(weights, classes[:50]))
    assert mean_loss(Classification(), classes, weights) == pytest.approx(expected, rel=1e-5)


def test_a_labels_weight_falls_only_on_the_texts_that_have_it():
    weights = MultiLabel().balanced_weights(LABEL_SETS, LABELS)
    np.testing.assert_allclose(APPLIES.sum(0) * weights, (~APPLIES).sum(0))
    by_cell, probabilities = np.where(APPLIES, weights, 1)[:50], 1 / (1 + np.exp(-LOGITS[:50]))
    total = sk.log_loss(APPLIES[:50].ravel(), probabilities.ravel(), sample_weight=by_cell.ravel(), normalize=False)
    assert mean_loss(MultiLabel(), APPLIES.astype(np.int32), weights) == pytest.approx(total / 150, rel=1e-5)


def test_multi_label_scores_are_scikit_learns_for_an_ensemble_in_any_order():
    members = [predictor(LOGITS), predictor(LOGITS[:, ::-1], LABELS[::-1])]
    found, predicted = MultiLabel().predict(LABEL_SETS, members), LOGITS > 0
    assert MultiLabel().score(LABEL_SETS, found, LABELS) == pytest.approx(
        {
            "f1": sk.f1_score(APPLIES, predicted, average="micro"),
            "macro_f1": sk.f1_score(APPLIES, predicted, average="macro"),
            "precision": sk.precision_score(APPLIES, predicted, average="micro"),
            "recall": sk.recall_score(APPLIES, predicted, average="micro"),
            "accuracy": sk.accuracy_score(APPLIES, predicted),
        }
    )


def test_a_tuned_threshold_gains_on_dev_and_gives_the_same_labels_later():
    task, timid = MultiLabel(), LOGITS - 3
    before = task.predict(LABEL_SETS, [predictor(timid)])
    settings = task.tune(LABEL_SETS, before, TextSettings())
    after = task.decide(before, settings)
    assert task.score(LABEL_SETS, after, LABELS)["f1"] > 0.5 > task.score(LABEL_SETS, before, LABELS)["f1"]
    assert task.predict(LABEL_SETS, [predictor(timid, label_threshold=settings.label_threshold)]) == after


def test_one_answer_for_all_of_a_mixed_dev_set_has_learned_nothing():
    def judged(task, cases, logits):
        scores = task.score(cases, task.predict(cases, [predictor(logits)]), LABELS)
        return scoring.judge(task, splits.Splits({"train": cases, "dev": cases}, LABELS), scores)

    classes = [Text("x", label=LABELS[index]) for index in LOGITS.argmax(1)]
    always_b = LOGITS + np.array([0, 99, 0])
    assert not judged(Classification(), classes, always_b).has_learned
    assert not judged(MultiLabel(), LABEL_SETS, LOGITS - 99).has_learned
    assert not judged(MultiLabel(), LABEL_SETS, LOGITS + 99).has_learned
    assert (
        judged(Classification(), classes, LOGITS).has_learned and judged(MultiLabel(), LABEL_SETS, LOGITS).has_learned
    )
    assert judged(Classification(), [Text("x", label="b")] * 60, always_b) is None


def test_classes_are_logged_with_their_counts_and_a_rare_minus_one_is_queried(caplog):
    def logged(**counts):
        caplog.clear()
        cases = [Text("x", label=label) for label, count in counts.items() for _ in range(count)]
        with caplog.at_level(logging.INFO, "bertjax"):
            Classification().describe(cases, list(counts))
        return caplog.text

    assert "'-1' has only 1 " in logged(**{"-1": 1, "0": 20, "1": 20})
    sentiment = logged(**{"-1": 15, "0": 20, "1": 1200})
    assert "'-1' 15, '0' 20, '1' 1,200" in sentiment and "WARNING" in logged(a=3, b=0)
    assert "WARNING" not in logged(**{"-1": 15, "0": 20, "1": 20})


def test_the_share_of_truncated_texts_is_reported_with_a_way_out(caplog):
    cases = [Text("x " * length, label="a") for length in (3, 6, 7, 30)]
    Classification().items(cases, Setup(TOKENIZER, LABELS, TextSettings(8)))
    assert "2 of 4 training texts (50.0%)" in caplog.text and "task.long_text=windows" in caplog.text
    Classification().items(cases, Setup(TOKENIZER, LABELS, TextSettings(8, long_text="windows", max_windows=2)))
    assert "1 of 4 training texts (25.0%)" in caplog.text and "raise task.max_windows" in caplog.text


@pytest.mark.parametrize(
    ("dev", "keys", "message"),
    [
        ("x,a;d", {}, "dev.csv, line 2, has the label 'd'"),
        ("x,a", {"labels": "a,b,a"}, "names a label twice"),
        ("x,a", {"labels": "a"}, "needs from 2"),
    ],
)
def test_bad_label_sets_are_refused(tmp_path, dev, keys, message):
    (tmp_path / "train.csv").write_text("text,label\none,a;b\ntwo,\nthree,b\n")
    (tmp_path / "dev.csv").write_text(f"text,label\n{dev}\n")
    with pytest.raises(UserError, match=message):
        splits.read(MultiLabel(), ReadOptions(path=str(tmp_path), **keys))
