"""The hand-written gradients against derived ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.gradients import assert_same, draw

from bertjax.model import layers
from bertjax.model.config import ModelConfig


def test_gelu_has_the_derived_gradient():
    assert_same(layers.ACTIVATE["gelu"], jax.nn.gelu, [np.linspace(-8, 8, 101, dtype=np.float32)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_norm_is_flaxs(dtype, tolerance):
    values, scale, bias = draw((2, 3, 24), 24, 24)
    ours, theirs = layers.Norm(ModelConfig(hidden_size=24), dtype), nn.LayerNorm(1e-12, dtype=dtype)
    inputs = {"params": {"scale": scale, "bias": bias}}, jnp.asarray(values + 2, dtype)
    assert_same(ours.apply, theirs.apply, inputs, tolerance)


def test_gathering_in_bfloat16_is_exact():
    values, positions = draw((2, 5, 4))[0].astype(jnp.bfloat16), np.array([[4, 0, 0], [1, 2, 3]])
    found = jax.jit(layers.gather)(values, positions)
    np.testing.assert_array_equal(found, np.take_along_axis(values, positions[..., None], axis=1))
