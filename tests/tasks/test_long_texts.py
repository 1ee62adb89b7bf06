"""Cutting a text into windows, and pooling their logits."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.tasks import windows
from bertjax.tasks.task import Setup
from bertjax.tasks.texts import TextSettings
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

WORDS = [f"w{number}" for number in range(200)]
TOKENIZER = WordPiece([*SPECIAL_TOKENS, *WORDS], Normalizer())


def pieces(example, place):
    return [index - len(SPECIAL_TOKENS) for index in example.input_ids[place]]


@given(st.integers(0, 99), st.none() | st.integers(0, 99), st.integers(8, 40), st.integers(1, 50), st.integers(1, 99))
def test_every_piece_is_in_a_window_or_counted_as_dropped(first, second, max_length, stride, most):
    setup = Setup(TOKENIZER, (), TextSettings(max_length, doc_stride=stride, long_text="windows", max_windows=most))
    pair = None if second is None else " ".join(WORDS[100 : 100 + second])
    cut = windows.cut(setup, " ".join(WORDS[:first]), pair)
    assert len(cut) <= most and all(window.length <= max_length for window in cut)
    assert all(piece < 100 for window in cut for piece in pieces(window, window.first))

    def seen_in(examples):
        return {piece for window in examples for place in window.texts for piece in pieces(window, place)}

    without_the_last, with_all = seen_in(cut[:-1]), seen_in(cut)
    assert len(with_all) + sum(window.dropped for window in cut) == first + (second or 0)
    assert len(cut) == 1 or without_the_last < with_all
    if second is None and len(cut) < most:
        assert not cut[-1].dropped


def test_a_text_that_fits_is_laid_out_as_without_windows():
    setup = Setup(TOKENIZER, (), TextSettings(12, long_text="windows"))
    texts = " ".join(WORDS[:7]), " ".join(WORDS[:2])
    assert windows.cut(setup, *texts) == (setup.example(*texts),)


def test_one_sure_window_outweighs_many_unsure_ones():
    assert windows.pool(np.array([[0.0, -1.0]] * 20 + [[0.0, 6.0]]), are_scores=False).argmax() == 1


@pytest.mark.parametrize("are_scores", [False, True])
def test_training_pools_as_prediction_does_and_empty_slots_get_no_gradient(are_scores):
    logits = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32) * 100
    owners = np.array([[0, -1, 0, 1, 2, 0], [-1] * 6])

    @jax.jit
    def pooled_and_gradient(logits):
        pooled, backward = jax.vjp(lambda logits: windows.pool_batch(logits, owners, are_scores), logits)
        return pooled, *backward(np.ones(logits.shape, np.float32))

    pooled, gradient = map(np.asarray, pooled_and_gradient(logits))
    expected = [windows.pool(logits[0, owners[0] == text], are_scores) for text in range(3)]
    np.testing.assert_allclose(pooled[0, :3], expected, rtol=1e-5)
    assert not pooled[0, 3:].any() and not pooled[1].any() and not gradient[owners < 0].any()
    np.testing.assert_allclose(gradient.sum(axis=(0, 1)), 3, rtol=1e-5)
