"""With bfloat16 products, attention's scores and rotations are still computed in float32, on every route."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.attention import problem

from bertjax.model import attention, relative
from bertjax.model.config import ModelConfig
from bertjax.model.pattern import bands_pay

SIZE = 48  # Its square root is no power of two, so scaling a bfloat16 query would round it.


def exact(array):
    return np.asarray(array, np.float64)


def with_large_scores(**settings):
    """Scores near 600, where bfloat16 has steps of 4, and with large terms that cancel unless a factor is rounded."""
    (query, key, value), pattern, output_grad = problem(
        rows=1, heads=1, size=SIZE, rate=0.0, packed=False, dtype="bfloat16", **settings
    )
    signs = np.where(np.arange(key.shape[1]) % 2, 1, -1)[:, None]
    query[..., :3] = [64, 112, 144]
    key[..., 0], key[..., 1], key[..., 2] = 64, 144 * signs, -112 * signs
    return (query, key, value), pattern, output_grad


def exact_probabilities(query, key, pattern, bias=0.0):
    scores = np.einsum("qd,kd->qk", exact(query[0, :, 0]), exact(key[0, :, 0])) / SIZE**0.5 + bias
    distances = np.abs(pattern.query_places[0, :, None] - np.arange(key.shape[1]))
    scores[distances > (pattern.window or np.inf)] = -np.inf
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("definition", {}, id="definition"),
        pytest.param("bias", {}, id="with a bias"),
        pytest.param("plain", {}, id="hand-written gradient"),
        pytest.param("plain", {"keys": 530, "window": 64, "every_place": True}, id="bands"),
        pytest.param("plain", {"queries": 1030}, id="blocks of queries"),
        pytest.param("gpu", {}, id="gpu"),
        pytest.param("tpu", {}, id="tpu"),
        pytest.param("tpu", {"keys": 1030, "queries": 8}, id="tpu, in tiles"),
    ],
)
def test_large_scores_lose_nothing_to_bfloat16(name, settings):
    (query, key, value), pattern, output_grad = with_large_scores(**settings)
    assert bands_pay(pattern) == ("window" in settings)
    bias = np.linspace(1000, 1004, key.shape[1], dtype=np.float32) if name == "bias" else None

    def attend(value):
        if name == "definition":
            return attention.plain(query, key, value, pattern)
        return attention.attend(query, key, value, pattern, "plain" if name == "bias" else name, bias)

    @jax.jit
    def both_ways(value):
        output, backward = jax.vjp(attend, value)
        return output, *backward(output_grad)  # A kernel computes the scores again for the values' gradient.

    weights = exact_probabilities(query, key, pattern, 0.0 if bias is None else bias)
    expected = weights @ exact(value[0, :, 0]), weights.T @ exact(output_grad[0, :, 0])
    for found, wanted in zip(both_ways(value), expected, strict=True):
        np.testing.assert_allclose(exact(found)[0, :, 0], wanted, atol=0.02 * np.abs(wanted).max())


def test_a_rotation_is_rounded_only_once_even_at_far_positions():
    heads = np.random.default_rng(0).standard_normal((1, 64, 2, 8)).astype(jnp.bfloat16)
    positions = np.arange(8128, 8192)[None]
    first, second = np.split(exact(heads), 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * positions[..., None, None] / 160_000.0 ** (np.arange(4) / 4))
    found = jax.jit(attention.rotate, static_argnums=2)(heads, positions, 160_000.0)
    assert found.dtype == heads.dtype
    np.testing.assert_allclose(exact(found), np.concatenate([turned.real, turned.imag], -1), rtol=2**-8, atol=5e-4)


@pytest.mark.parametrize("kind", ["scalar", "disentangled"])
def test_a_relative_bias_is_not_rounded(kind):
    config = ModelConfig(hidden_size=SIZE, num_attention_heads=1, relative_attention=kind)
    (query, key, _), _, _ = with_large_scores(keys=8)
    width, dtype = (1, np.float32) if kind == "scalar" else (SIZE, jnp.bfloat16)  # As `RelativeTable` gives it.
    table = np.random.default_rng(0).standard_normal((config.relative_buckets, width)).astype(dtype)

    @jax.jit
    def bias(query, key):
        return relative.bias(config, table, query, key, None, lambda rows: rows, lambda rows: rows)

    found = bias(query, key)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, bias(query.astype(np.float32), key.astype(np.float32)), atol=1e-4)
    assert np.abs(found - found.astype(jnp.bfloat16)).max() > 1e-3
