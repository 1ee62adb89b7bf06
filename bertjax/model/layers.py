"""The small parts that the encoder and the heads are made of.

Some have hand-written gradients, which keep less for the backward pass and read it fewer times than derived ones.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.config import ModelConfig
from bertjax.model.products import dense_product, stored_for_backward

Batch = Mapping[str, jax.Array]


@jax.custom_vjp
def _gelu(values: jax.Array) -> jax.Array:
    """x (1 + tanh(linear x + cubic x^3)) / 2, the original's approximation."""
    return jax.nn.gelu(values.astype(jnp.float32), approximate=True).astype(values.dtype)


def _gelu_backward(values: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    linear = math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    x = values.astype(jnp.float32)
    tanh = jnp.tanh(x * (linear + cubic * x * x))
    slope = 0.5 * (1 + tanh) * (1 + x * (1 - tanh) * (linear + 3 * cubic * x * x))
    return ((grad * slope).astype(values.dtype),)


def _gelu_forward(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _gelu(values), values


_gelu.defvjp(_gelu_forward, _gelu_backward)


def _gelu_erf(values: jax.Array) -> jax.Array:
    """Returns the exact GELU.

    JAX computes it by erfc. With the quicker erf, ModernBERT's logits are four times as far from exact ones.
    """
    return jax.nn.gelu(values.astype(jnp.float32), approximate=False).astype(values.dtype)


ACTIVATE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": _gelu,
    "gelu_erf": _gelu_erf,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "linear": lambda values: values,
}


def random_normal(config: ModelConfig, scale: float = 1.0) -> nn.initializers.Initializer:
    """The original's initial weights, for a module's `init`. A run draws the same kind with `parameters.initialize`."""
    return nn.initializers.truncated_normal(scale * config.initializer_range)


class Dense(nn.Module):
    """inputs kernel + bias, as `dtype`."""

    width: int
    dtype: str
    use_bias: bool
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (inputs.shape[-1], self.width))
        product = dense_product(inputs.astype(self.dtype), kernel.astype(self.dtype))
        if not self.use_bias:
            return product
        # Added in float32, so that its gradient is summed in float32. A CPU sums bfloat16 one number at a time.
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return (product.astype(jnp.float32) + bias).astype(self.dtype)


def output_scale(config: ModelConfig) -> float:
    """Returns the share of `initializer_range` at which a block's two outputs and the head's transform start.

    With pre-norm, nothing else keeps the residual's size level. The head follows ModernBERT's.
    """
    return (2 * config.num_hidden_layers) ** -0.5 if config.pre_norm else 1.0


def dense(
    config: ModelConfig, width: int, dtype: str, name: str, use_bias: bool | None = None, scale: float = 1.0
) -> Dense:
    """A dense layer to `width` features, which has a bias if the config says so, unless `use_bias` decides."""
    if use_bias is None:
        use_bias = config.use_bias
    return Dense(width, dtype, use_bias, random_normal(config, scale), name=name)


class Norm(nn.Module):
    """Layer normalisation of the hidden axis, computed in float32 and returned as `dtype`."""

    config: ModelConfig
    dtype: str
    width: int | None = None  # If not the hidden size.

    def setup(self) -> None:
        shape = (self.width or self.config.hidden_size,)
        self.scale = self.param("scale", nn.initializers.ones, shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape) if self.config.use_bias else jnp.zeros(shape)

    def __call__(self, values: jax.Array) -> jax.Array:
        if self.config.rms_norm:
            wide = values.astype(jnp.float32)
            inverse_size = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.config.layer_norm_eps)
            return (wide * inverse_size * self.scale + self.bias).astype(self.dtype)
        return _normalize(values, self.scale, self.bias, self.config.layer_norm_eps, self.dtype)

    def of_sum(self, residual: jax.Array, update: jax.Array, codes: dropout.Codes | None, kernels: str) -> jax.Array:
        """The norm of `residual` plus `update` after dropout, all [rows, length, hidden] of `dtype`.

        `codes` comes from `dropout.codes_for`. `kernels` is `Execution.attention`: the GPU's two kernels go together.
        """
        rate = self.config.hidden_dropout_prob
        if kernels == "gpu" and not self.config.rms_norm:
            from bertjax.model.kernels import gpu_norm  # On first use, since a JAX release may lack its backend.

            return gpu_norm.of_sum(residual, update, codes, self.scale, self.bias, rate, self.config.layer_norm_eps)
        if codes is not None:
            update = dropout.drop(update, codes.lines, codes.columns, rate)
        return self(stored_for_backward(residual + update))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _normalize(values: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dtype: str) -> jax.Array:
    output, _ = _normalize_forward(values, scale, bias, epsilon, dtype)
    return output


def _normalize_backward(epsilon: float, dtype: str, saved: Any, grad: jax.Array) -> Any:
    values, mean, inverse_std, scale = saved
    grad = grad.astype(jnp.float32)
    standardized = (values - mean[..., None]) * inverse_std[..., None]

    # Shifting or stretching a token's values changes nothing, so those two components of the gradient are removed.
    scaled = grad * scale
    centred = scaled - scaled.mean(-1, keepdims=True)
    stretch = standardized * (scaled * standardized).mean(-1, keepdims=True)
    values_grad = ((centred - stretch) * inverse_std[..., None]).astype(values.dtype)

    token_axes = tuple(range(grad.ndim - 1))
    scale_grad = (grad * standardized).sum(token_axes)
    bias_grad = grad.sum(token_axes)
    return values_grad, scale_grad, bias_grad


def _normalize_forward(values: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dtype: str) -> Any:
    wide = values.astype(jnp.float32)
    mean = stored_for_backward(wide.mean(-1))
    if values.dtype == jnp.float32:
        variance = jnp.square(wide - mean[..., None]).mean(-1)
    else:  # One pass over the values. What it loses to cancellation is far below their own rounding.
        variance = jnp.maximum(jnp.square(wide).mean(-1) - jnp.square(mean), 0)
    inverse_std = stored_for_backward(jax.lax.rsqrt(variance + epsilon))
    standardized = (wide - mean[..., None]) * inverse_std[..., None]
    output = standardized * scale + bias
    return output.astype(dtype), (values, mean, inverse_std, scale)


_normalize.defvjp(_normalize_forward, _normalize_backward)


def gather(values: jax.Array, positions: jax.Array | None) -> jax.Array:
    """Picks `positions` [rows, n] from `values` [rows, length, ...]. `None` picks all."""
    if positions is None:
        return values
    if values.dtype == jnp.bfloat16:
        # Exact, and an accelerator multiplies by a one-hot matrix faster than it gathers and scatters rows.
        one_hot = jax.nn.one_hot(positions, values.shape[1], dtype=values.dtype)
        return jnp.einsum("bnl,bl...->bn...", one_hot, values)
    return jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))(values, positions)
