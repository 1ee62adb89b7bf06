"""The small parts that the encoder and the heads are made of."""

import functools
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model.config import ModelConfig

Batch = Mapping[str, jax.Array]

ACTIVATE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "linear": lambda values: values,
}


# Modules only declare shapes. `parameters.initialize` draws the values.
UNSET = nn.initializers.zeros


def dense(config: ModelConfig, width: int, dtype: str, name: str, use_bias: bool | None = None) -> nn.Dense:
    use_bias = config.use_bias if use_bias is None else use_bias
    return nn.Dense(width, use_bias=use_bias, dtype=dtype, kernel_init=UNSET, name=name)


def norm(config: ModelConfig, dtype: str, name: str) -> nn.LayerNorm:
    """Computed in float32 and returned as `dtype`."""
    return nn.LayerNorm(
        epsilon=config.layer_norm_eps, use_bias=config.use_bias, use_fast_variance=False, dtype=dtype, name=name
    )


def gather(values: jax.Array, positions: jax.Array | None) -> jax.Array:
    """Picks `positions` [rows, n] from `values` [rows, length, ...]. `None` picks all."""
    if positions is None:
        return values
    return jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))(values, positions)
