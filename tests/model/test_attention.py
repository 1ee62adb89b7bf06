"""The definition of attention against its formula, and the routes without a kernel against the definition."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from support.gradients import assert_same, draw

from bertjax.model import attention, dropout

EXAMPLES = np.array([[1, 1, 1, 2, 2, 0], [1, 2, 2, 2, 2, 3]])
PLACES = np.array([[0, 2, 3, 4, 1], [5, 0, 2, 2, 4]])
QUERY, KEY, VALUE = draw((2, 5, 2, 8), (2, 6, 2, 8), (2, 6, 2, 8))


def new_pattern(rate=0.3, **limits):
    pattern = attention.Pattern(np.take_along_axis(EXAMPLES, PLACES, axis=1), PLACES, EXAMPLES, **limits)
    if not rate:
        return pattern
    codes = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 2, 11), np.int32)
    return pattern.replace(query_codes=codes[..., :5], key_codes=codes[..., 5:], rate=rate)


@pytest.mark.parametrize(
    "function", [attention.plain, lambda *inputs: attention.with_fast_gradient(*inputs)[0]], ids=["plain", "fast"]
)
def test_attention_has_the_outputs_and_derived_gradients_of_its_formula(function):
    pattern = new_pattern()

    def formula(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5
        weights = jax.nn.softmax(scores, where=pattern.query_examples[:, None, :, None] == EXAMPLES[:, None, None])
        return jnp.einsum("bhqk,bkhd->bqhd", dropout.drop(weights, pattern.query_codes, pattern.key_codes, 0.3), value)

    assert_same(lambda *inputs: function(*inputs, pattern), formula, [QUERY, KEY, VALUE])


@pytest.mark.parametrize(
    ("settings", "dtype", "tolerance"),
    [({"rate": 0.0}, "float32", 1e-5), ({"causal": True, "window": 1}, "float32", 1e-5), ({}, "bfloat16", 0.02)],
    ids=["no dropout", "causal with a window", "bfloat16"],
)
@pytest.mark.parametrize("name", ["plain", attention.DROPOUT_APART])
def test_the_routes_without_a_kernel_agree_with_the_definition(name, settings, dtype, tolerance):
    pattern = new_pattern(**settings)
    default = functools.partial(attention.attend, pattern=pattern, implementation=name)
    inputs = [array.astype(jnp.dtype(dtype)) for array in (QUERY, KEY, VALUE)]
    assert_same(default, functools.partial(attention.plain, pattern=pattern), inputs, tolerance)


@hypothesis.given(st.integers(0, 2**32 - 1))
def test_a_bias_multiplies_the_odds_by_its_exponential_and_reveals_no_masked_key(seed):
    bias = 3 * np.random.default_rng(seed).standard_normal((2, 2, 5, 6), np.float32)
    probabilities = functools.partial(jax.jit(attention.probabilities), QUERY, KEY, new_pattern())
    odds = np.asarray(probabilities()) * np.exp(bias)
    np.testing.assert_allclose(probabilities(bias), odds / odds.sum(-1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize(
    ("block", "bias_shape"), [(1024, (2, 2, 5, 6)), (2, (1, 2, 5, 6)), (2, (6,)), (2, None)], ids=str
)
def test_a_bias_and_blocks_of_queries_give_the_definitions_outputs_and_gradients(block, bias_shape, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", block)
    pattern = new_pattern()
    bias = draw(bias_shape)[0] if bias_shape else None

    def default(query, key, value, bias):
        return attention.attend(query, key, value, pattern, "plain", bias)

    def definition(query, key, value, bias):
        return attention.plain(query, key, value, pattern, bias)

    assert_same(default, definition, [QUERY, KEY, VALUE, bias])


@pytest.mark.parametrize("name", attention.KERNELS)
def test_a_kernel_declines_a_bias(name):
    with pytest.raises(NotImplementedError, match=f"The {name} attention kernel cannot add a bias"):
        attention.attend(QUERY, KEY, VALUE, new_pattern(), name, np.zeros((2, 2, 5, 6)))
