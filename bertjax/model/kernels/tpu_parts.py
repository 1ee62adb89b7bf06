"""What the two TPU attention kernels share.

Scores are held as [keys, queries]: sums over keys then add whole registers, and what belongs to a query is a compact
row. Heads stay side by side, as the projections write them. A TPU's registers are 128 "lanes" wide, and a "slab" is
that many adjacent features, or one head if it is wider. A slab holds two heads of size 64, and zeroing one head's lanes
picks the other at no cost to a matrix unit that is at least 128 wide.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from bertjax.model import dropout
from bertjax.model.pattern import Pattern

LANES = 128


class SlabLayout(NamedTuple):
    shape: tuple[int, ...]  # That an array is passed to the kernel in.
    block: pl.BlockSpec  # The part of it that one grid step sees.


def heads_per_slab(size: int) -> int:
    return max(LANES // size, 1)


def padded_heads(heads: int, size: int) -> tuple[int, int]:
    """A number and size of heads that fill whole slabs."""
    size = max(pl.next_power_of_2(size), 16)
    return heads + -heads % heads_per_slab(size), size


def slabs(query: Any, size: int) -> Iterator[tuple[slice, list[tuple[int, slice]]]]:
    """Yields each slab's lanes, with the index of each head in it and that head's lanes within the slab."""
    width = max(size, LANES)
    for start in range(0, query.shape[1], width):
        heads = [((start + offset) // size, slice(offset, offset + size)) for offset in range(0, width, size)]
        yield slice(start, start + width), heads


def visible(pattern: Pattern, chunk: slice, first_key: Any = 0) -> jax.Array:
    """bool [keys, queries of the chunk]. `first_key` is the place of the first of those keys in its row."""
    query_examples = pattern.query_examples[:, chunk]
    shape = (pattern.key_examples.shape[1], query_examples.shape[1])
    same_example = _down(pattern.key_examples[...], shape[1]) == query_examples
    key_places = first_key + jax.lax.broadcasted_iota(jnp.int32, shape, 0)
    return pattern.visible(same_example, pattern.query_places[:, chunk] - key_places)


def drop(pattern: Pattern, head: int, chunk: slice, weights: jax.Array) -> jax.Array:
    if pattern.query_codes is None or pattern.key_codes is None:
        return weights
    key_codes = _down(pattern.key_codes[head : head + 1, :], weights.shape[1])
    return jnp.where(dropout.keep(pattern.query_codes[head : head + 1, chunk], key_codes, pattern.rate), weights, 0)


def only(slab: jax.Array, own: slice, scale: float) -> jax.Array:
    """One head of a slab, with zeros in the lanes of the others, times the part of `scale` that rounds nothing."""
    lane = jax.lax.broadcasted_iota(jnp.int32, (1, slab.shape[1]), 1)
    is_own = (lane >= own.start) & (lane < own.stop)
    return (slab.astype(jnp.float32) * jnp.where(is_own, scale if _is_exact(scale) else 1.0, 0.0)).astype(slab.dtype)


def scaled(product: jax.Array, scale: float) -> jax.Array:
    """A float32 product of what `only` gave, times the part of `scale` that `only` left out."""
    return product if _is_exact(scale) else product * scale


def _is_exact(scale: float) -> bool:
    """Whether it is a power of two, as for heads of size 64. The queries then take it, being fewer than the scores."""
    return math.log2(scale).is_integer()


def transpose(matrix: jax.Array) -> jax.Array:
    return matrix.astype(jnp.float32).T.astype(matrix.dtype)


def dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    return jax.lax.dot_general(left, right, (((1,), (right_axis,)), ((), ())), preferred_element_type=jnp.float32)


def _down(row: jax.Array, width: int) -> jax.Array:
    """[1, n] as every column of [n, width]. A column in main memory would be padded to 128 times its size."""
    return jnp.concatenate([jnp.broadcast_to(row, (LANES, row.shape[1])).T] * (width // LANES), axis=1)
