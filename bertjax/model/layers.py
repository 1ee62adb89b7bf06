"""The small parts that the encoder and the heads are made of.

Some have hand-written gradients, which keep less for the backward pass and read it fewer times than derived ones.
"""

import functools
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from bertjax.model import dropout
from bertjax.model.config import ModelConfig

Batch = Mapping[str, jax.Array]

# Modules only declare shapes. `parameters.initialize` draws the values.
UNSET = nn.initializers.zeros

SAVE_COSTLY = jax.checkpoint_policies.save_only_these_names("costly")


def costly(values: jax.Array) -> jax.Array:
    """Marks what a scanned layer stores for the backward pass. The rest is cheaper to compute again than to store."""
    return checkpoint_name(values, "costly")


@jax.custom_vjp
def _gelu(values: jax.Array) -> jax.Array:
    return jax.nn.gelu(values, approximate=True)


def _gelu_backward(values: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    x, linear, cubic = values.astype(jnp.float32), math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)
    tanh = jnp.tanh(x * (linear + cubic * x * x))
    slope = 0.5 * (1 + tanh) * (1 + x * (1 - tanh) * (linear + 3 * cubic * x * x))
    return ((grad * slope).astype(values.dtype),)


_gelu.defvjp(lambda values: (_gelu(values), values), _gelu_backward)

ACTIVATE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "linear": lambda values: values,
}


def dense(config: ModelConfig, width: int, dtype: str, name: str, use_bias: bool | None = None) -> nn.Dense:
    use_bias = config.use_bias if use_bias is None else use_bias
    return nn.Dense(width, use_bias=use_bias, dtype=dtype, kernel_init=UNSET, dot_general=_product, name=name)


def _product(inputs: jax.Array, kernel: jax.Array, *_: Any, **options: Any) -> jax.Array:
    if inputs.dtype != jnp.float32:
        return jnp.dot(inputs, kernel, **options)
    # Float32 means a CPU, where a kernel's gradient summed over two axes is laid out so that it runs at half speed.
    return jnp.dot(inputs.reshape(-1, inputs.shape[-1]), kernel, **options).reshape(*inputs.shape[:-1], -1)


class Norm(nn.Module):
    """Layer normalisation of the hidden axis, computed in float32 and returned as `dtype`."""

    config: ModelConfig
    dtype: str

    def setup(self) -> None:
        shape = (self.config.hidden_size,)
        self.scale = self.param("scale", nn.initializers.ones, shape)
        self.bias = self.param("bias", UNSET, shape) if self.config.use_bias else jnp.zeros(shape)

    def __call__(self, values: jax.Array) -> jax.Array:
        return _normalize(values, self.scale, self.bias, self.config.layer_norm_eps, self.dtype)

    def of_sum(self, residual: jax.Array, update: jax.Array, codes: dropout.Codes | None, kernels: str) -> jax.Array:
        """The norm of `residual` plus `update` after dropout, all [rows, length, hidden] of `dtype`."""
        rate, epsilon = self.config.hidden_dropout_prob, self.config.layer_norm_eps
        if kernels == "gpu":
            fused = importlib.import_module("bertjax.model.kernels.gpu_norm").of_sum
            return fused(residual, update, codes, self.scale, self.bias, rate, epsilon)
        return self(costly(residual + (update if codes is None else dropout.drop(update, *codes, rate))))


def norm(config: ModelConfig, dtype: str, name: str) -> Norm:
    return Norm(config, dtype, name=name)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _normalize(values: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dtype: str) -> jax.Array:
    return _normalize_forward(values, scale, bias, epsilon, dtype)[0]


def _normalize_forward(values: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dtype: str) -> Any:
    wide = values.astype(jnp.float32)
    mean = costly(wide.mean(-1))
    if values.dtype == jnp.float32:
        variance = jnp.square(wide - mean[..., None]).mean(-1)
    else:  # One pass over the values. What it loses to cancellation is far below their own rounding.
        variance = jnp.maximum(jnp.square(wide).mean(-1) - jnp.square(mean), 0)
    gain = costly(jax.lax.rsqrt(variance + epsilon))
    return ((wide - mean[..., None]) * gain[..., None] * scale + bias).astype(dtype), (values, mean, gain, scale)


def _normalize_backward(epsilon: float, dtype: str, saved: Any, grad: jax.Array) -> Any:
    values, mean, gain, scale = saved
    grad, tokens = grad.astype(jnp.float32), tuple(range(grad.ndim - 1))
    unit, scaled = (values - mean[..., None]) * gain[..., None], grad * scale
    centred = scaled - scaled.mean(-1, keepdims=True) - unit * (scaled * unit).mean(-1, keepdims=True)
    return (centred * gain[..., None]).astype(values.dtype), (grad * unit).sum(tokens), grad.sum(tokens)


_normalize.defvjp(_normalize_forward, _normalize_backward)


def gather(values: jax.Array, positions: jax.Array | None) -> jax.Array:
    """Picks `positions` [rows, n] from `values` [rows, length, ...]. `None` picks all."""
    if positions is None:
        return values
    if values.dtype == jnp.bfloat16:
        # Exact, and an accelerator multiplies by a one-hot matrix faster than it gathers and scatters rows.
        return jnp.einsum("bnl,bl...->bn...", jax.nn.one_hot(positions, values.shape[1], dtype=values.dtype), values)
    return jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))(values, positions)
