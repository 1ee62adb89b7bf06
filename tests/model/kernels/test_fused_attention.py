"""The kernels against plain attention, in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.model import attention, dropout
from bertjax.training import sharding

slow = pytest.mark.slow


def problem(rows=2, keys=128, queries=None, heads=2, size=64, rate=0.1, packed=True, dtype="float32", **limits):
    """Inputs, a pattern and an output gradient, which is zero at padding as it is in a model."""
    rng = np.random.default_rng(0)
    index = np.tile(np.arange(keys, dtype=np.int32), (rows, 1))
    examples = np.ones_like(index)
    if packed:
        cuts = np.sort(rng.integers(1, keys, (3, rows, 1)), axis=0)
        examples = np.where(index < cuts[2], examples + (index >= cuts[0]) + (index >= cuts[1]), 0)
    places = index if queries is None else rng.integers(0, keys, (rows, queries), np.int32)
    query_examples = np.take_along_axis(examples, places, axis=1)

    @jax.jit
    def codes():
        head_keys = dropout.fold(dropout.row_keys(1, 2, rows)[:, None], jnp.arange(heads))
        return dropout.codes(head_keys, places[:, None], keys) if rate else (None, None)

    def draw(length):
        return rng.standard_normal((rows, length, heads, size), np.float32).astype(jnp.dtype(dtype))

    pattern = attention.Pattern(
        np.maximum(query_examples, 1), places, examples, *jax.device_get(codes()), rate, **limits
    )
    real = (query_examples > 0)[:, :, None, None]
    return (draw(places.shape[1]), draw(keys), draw(keys)), pattern, draw(places.shape[1]) * real


@jax.jit(static_argnums=0)
def output_and_gradients(name, inputs, pattern, output_grad):
    def attend(*inputs):
        return attention.plain(*inputs, pattern) if name == "plain" else attention.attend(*inputs, pattern, name)

    output, backward = jax.vjp(attend, *inputs)
    return output * (output_grad != 0), *backward(output_grad)  # Multiplied, so that a NaN at padding shows.


def assert_agrees(name, arguments, tolerance=2e-5):
    for found, expected in zip(*(output_and_gradients(each, *arguments) for each in (name, "plain")), strict=True):
        assert found.dtype == expected.dtype
        expected = np.asarray(expected, np.float32)
        np.testing.assert_allclose(np.asarray(found, np.float32), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", attention.KERNELS)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"rate": 0.0, "packed": False}, id="bare"),
        pytest.param({"keys": 384}, id="dropout and packing"),
        pytest.param({"keys": 200, "queries": 23, "heads": 3, "size": 48, "window": 9, "causal": True}, id="ragged"),
        pytest.param({"packed": False}, id="dropout", marks=slow),
        pytest.param({"rate": 0.0}, id="packing", marks=slow),
        pytest.param({"causal": True}, id="causal", marks=slow),
        pytest.param({"keys": 256, "window": 4}, id="window", marks=slow),
        pytest.param({"keys": 512, "heads": 4}, id="groups of heads", marks=slow),
        pytest.param({"keys": 640, "rows": 1}, id="chunks of queries", marks=slow),
        pytest.param({"queries": 131, "size": 128}, id="more queries than keys", marks=slow),
    ],
)
def test_kernel_agrees_with_plain_attention_in_outputs_and_gradients(name, settings):
    assert_agrees(name, problem(**settings))


@pytest.mark.parametrize("name", attention.KERNELS)
def test_kernel_agrees_in_bfloat16_with_rows_and_heads_split_over_a_mesh(name):
    arguments = problem(heads=4, dtype="bfloat16")
    with jax.set_mesh(sharding.make_mesh({"data": 2, "fsdp": 1, "model": 2})):
        assert_agrees(name, arguments, tolerance=0.02)


def test_tpu_kernel_refuses_rows_that_do_not_fit_on_chip():
    with pytest.raises(NotImplementedError, match="up to 1024 tokens, not 1100"):
        output_and_gradients("tpu", *problem(rows=1, keys=1100))
