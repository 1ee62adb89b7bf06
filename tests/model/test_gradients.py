"""The hand-written gradients against derived ones, and the GPU's norm kernel against the plain norm."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertjax.model import attention, dropout, heads, layers
from bertjax.model.config import ModelConfig
from bertjax.training import sharding


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_same(function, reference, inputs, tolerance=1e-5):
    def results(function):
        output, backward = jax.vjp(function, *inputs)
        return jax.tree.leaves((output, backward(draw((2, *output.shape))[0][1].astype(output.dtype))))

    for found, expected in zip(*jax.jit(lambda: (results(function), results(reference)))(), strict=True):
        expected = np.asarray(expected, np.float32)
        np.testing.assert_allclose(np.asarray(found, np.float32), expected, atol=tolerance * np.abs(expected).max())


def test_gelu_has_the_derived_gradient():
    assert_same(layers.ACTIVATE["gelu"], jax.nn.gelu, [np.linspace(-8, 8, 101, dtype=np.float32)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_norm_is_flaxs(dtype, tolerance):
    values, scale, bias = draw((2, 3, 24), 24, 24)
    ours, theirs = layers.Norm(ModelConfig(hidden_size=24), dtype), nn.LayerNorm(1e-12, dtype=dtype)
    inputs = {"params": {"scale": scale, "bias": bias}}, jnp.asarray(values + 2, dtype)
    assert_same(ours.apply, theirs.apply, inputs, tolerance)


def test_plain_attention_has_the_derived_gradient():
    examples, places = np.array([[1, 1, 1, 2, 2, 0]]), np.array([[0, 2, 3, 4]])
    codes = np.random.default_rng(0).integers(-(2**31), 2**31, (1, 2, 10), np.int32)
    pattern = attention.Pattern(examples[:, places[0]], places, examples, codes[..., :4], codes[..., 4:], 0.3)

    def derived(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5
        weights = jax.nn.softmax(scores, where=pattern.query_examples[0, :, None] == examples[0])
        return jnp.einsum("bhqk,bkhd->bqhd", dropout.drop(weights, codes[..., :4], codes[..., 4:], 0.3), value)

    inputs = draw((1, 4, 2, 8), (1, 6, 2, 8), (1, 6, 2, 8))
    assert_same(lambda *inputs: attention.plain(*inputs, pattern), derived, inputs)


def test_vocabulary_projection_has_the_derived_gradient():
    projection, params = heads.VocabularyProjection(ModelConfig(vocab_size=128)), {"bias": np.zeros(128, np.float32)}
    inputs = draw((2, 3, 8), (128, 8))
    assert_same(lambda *inputs: projection.apply({"params": params}, *inputs), lambda x, table: x @ table.T, inputs)


def test_gathering_in_bfloat16_is_exact():
    values, positions = draw((2, 5, 4))[0].astype(jnp.bfloat16), np.array([[4, 0, 0], [1, 2, 3]])
    found = jax.jit(layers.gather)(values, positions)
    np.testing.assert_array_equal(found, np.take_along_axis(values, positions[..., None], axis=1))


@pytest.mark.parametrize(("length", "width", "rate", "devices"), [(32, 64, 0.0, 1), (7, 48, 0.1, 1), (4, 24, 0.1, 2)])
def test_gpu_norm_kernel_agrees_with_the_plain_norm(length, width, rate, devices):
    norm = layers.Norm(ModelConfig(hidden_size=width, num_attention_heads=1, hidden_dropout_prob=rate), "float32")

    def with_kernels(name):
        def function(residual, update, scale, bias):
            codes = dropout.codes_for(update, rate, dropout.row_keys(0, 0, 2), None)
            params = {"params": {"scale": scale, "bias": bias}}
            return norm.apply(params, residual, update, codes, name, method=norm.of_sum)

        return function

    inputs = draw((2, length, width), (2, length, width), width, width)
    with jax.set_mesh(sharding.make_mesh({"data": devices, "fsdp": 1, "model": devices}, jax.devices()[: devices**2])):
        assert_same(with_kernels("gpu"), with_kernels("plain"), inputs)
