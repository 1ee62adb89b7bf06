"""Linear models, temperatures, the calibration error and folds."""

import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from bertjax.tasks import TASKS, linear, metrics, splits, tf_idf
from bertjax.tasks.task import Text


def drawn(logits, generator):
    return (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize("temperature", [0.4, 3.0])
def test_the_temperature_that_made_the_labels_is_found_and_lowers_the_calibration_error(temperature):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2 * temperature, (5000, 4))
    classes = drawn(logits / temperature, generator)
    found = linear.calibrate(logits, classes).temperature
    assert found == pytest.approx(temperature, rel=0.05)
    before, after = (
        metrics.calibration_error(metrics.softmax(each).max(axis=1), logits.argmax(axis=1) == classes)
        for each in (logits, logits / found)
    )
    assert after < 0.03 < 0.1 < before

    labels = generator.random(logits.shape) < 1 / (1 + np.exp(-logits / temperature))
    assert linear.calibrate(logits, labels).temperature == pytest.approx(temperature, rel=0.05)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.tile([[1.0, 0], [0, 1.0]], (5, 1))
    temperature, _ = linear.calibrate(logits, np.arange(10) % 2)
    assert metrics.softmax(logits / temperature).max() == pytest.approx(11 / 12, abs=0.01)


def test_the_calibration_error_is_the_mean_gap_within_bins():
    error = metrics.calibration_error(np.array([0.9, 0.9, 0.5, 1.0]), np.array([True, False, True, True]))
    assert error == pytest.approx((0.8 + 0.5) / 4)


def test_each_kind_of_target_is_fitted_whatever_the_scale_of_the_vectors():
    vectors = np.random.default_rng(0).normal(size=(200, 3))
    for targets, outputs in ((vectors.argmax(axis=1), 4), (vectors > 0, 3), (vectors[:, 0] + 7, 1)):
        logits = linear.fit_to_vectors(vectors, targets, outputs, 100)(vectors)
        moved = linear.fit_to_vectors(50 * vectors + 9, targets, outputs, 100)(50 * vectors + 9)
        np.testing.assert_allclose(logits, moved, atol=1e-3)
        found = logits[:, 0] if outputs == 1 else logits > 0 if targets.ndim == 2 else logits.argmax(axis=1)
        assert np.isclose(found, targets, atol=0.01).mean() > 0.95


def test_tf_idf_reads_empty_texts_and_those_without_spaces():
    assert tf_idf.of_texts(["", ""], 2)(["a"]).shape[0] == 1
    first, second, third = tf_idf.of_texts(["東京へ行く", "東京に来た", "雨が降る"], 2)(
        ["東京へ行く", "東京に来た", "雨が降る"]
    ).toarray()
    assert first @ second > first @ third


@hypothesis.given(st.lists(st.sampled_from("abc"), min_size=6, max_size=60), st.integers(2, 5))
def test_folds_share_each_class_evenly_and_keep_copies_together(labels, count):
    cases = [Text(str(number), label=label) for number, label in enumerate(labels)]
    folds = splits.deal(TASKS["classification"], cases, count)
    sizes = collections.Counter(zip(labels, folds, strict=True))
    assert all(np.ptp([sizes[label, fold] for fold in range(count)]) <= 1 for label in labels)
    with_copies = splits.deal(TASKS["classification"], cases + cases, count)
    assert with_copies[: len(cases)] == with_copies[len(cases) :]
