"""The GPU's norm kernel against the plain norm, in Pallas's interpreter."""

import jax
import pytest
from support.gradients import assert_same, draw

from bertjax.model import dropout, layers
from bertjax.model.config import ModelConfig
from bertjax.training import sharding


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
