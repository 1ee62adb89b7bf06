"""cuDNN's attention, through JAX, for bfloat16 on an NVIDIA GPU. Packed rows reach it as a mask.

It stores no scores, and needs no Pallas backend. It skips no tile, and it declines dropout, for which it would draw a
mask of its own that neither a resumed run nor another mesh could draw again.
"""

from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model.kernels import fused_attention
from bertjax.model.pattern import Pattern

_LENGTH_MULTIPLE = 8  # cuDNN reads the mask's lines in whole words.


def attend(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    """What `attention.attend_with_highest` gives, but for the highest scores.

    In their place cuDNN has the log of softmax's denominator, which is larger by at most the log of the row's length.
    """
    if pattern.query_codes is not None:
        raise NotImplementedError("cuDNN cannot apply bertjax's dropout mask.")
    return fused_attention.on_each_device(_attend_locally, query, key, value, pattern)


def _attend_locally(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    queries = query.shape[1]
    visible = _padded(pattern.sees(), 2, 3)
    visible |= ~visible.any(-1, keepdims=True)  # A query that saw no key would have a gradient that is not finite.
    query, key, value = (_padded(array, 1) for array in (query, key, value))
    output, log_totals = jax.nn.dot_product_attention(
        query, key, value, mask=visible, implementation="cudnn", return_residual=True
    )
    return output[:, :queries], jax.lax.stop_gradient(log_totals[:, :queries]).astype(jnp.float32)


def _padded(array: jax.Array, *axes: int) -> jax.Array:
    return jnp.pad(
        array, [(0, -size % _LENGTH_MULTIPLE if axis in axes else 0) for axis, size in enumerate(array.shape)]
    )
