"""Which tiles of attention's scores a kernel has to compute, given what packing, a window or causality rules out.

A kernel *holds* a tile of queries or of keys, and sums over tiles of the other kind, which it *sweeps*.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bertjax.model.pattern import Pattern


class Sweeps(NamedTuple):
    """For each tile that is held, the first and the last one to sweep. Both are int32 [rows, held tiles]."""

    first: Any
    last: Any


def sweeps(pattern: Pattern, query_tile: int, key_tile: int, holds_queries: bool) -> Sweeps:
    """Returns sweeps that cover every pair of tiles in which a query sees a key, and perhaps more."""
    is_needed = needed(pattern, query_tile, key_tile)
    if not holds_queries:
        is_needed = is_needed.mT
    tiles = jnp.arange(is_needed.shape[-1], dtype=jnp.int32)
    last = jnp.where(is_needed, tiles, 0).max(-1)
    first = jnp.where(is_needed, tiles, last[..., None]).min(-1)
    return Sweeps(first, last)


def needed(pattern: Pattern, query_tile: int, key_tile: int) -> jax.Array:
    """Returns bool [rows, query tiles, key tiles], from the ranges of the examples and places in each tile.

    It counts on no query seeing padding, and on padding seeing nothing. `fused_attention` sees to both.
    """
    rows, keys = pattern.key_examples.shape
    query_examples = pattern.query_examples.reshape(rows, -1, 1, query_tile)
    query_places = pattern.query_places.reshape(rows, -1, 1, query_tile)
    key_examples = pattern.key_examples.reshape(rows, 1, -1, key_tile)

    def lowest_real(examples: jax.Array) -> jax.Array:
        return jnp.where(examples > 0, examples, keys + 1).min(-1)

    share_an_example = lowest_real(query_examples) <= key_examples.max(-1)
    share_an_example &= lowest_real(key_examples) <= query_examples.max(-1)
    first_keys = jnp.arange(0, keys, key_tile)
    least_distance = query_places.min(-1) - (first_keys + key_tile - 1)
    greatest_distance = query_places.max(-1) - first_keys
    return pattern.visible(share_an_example, jnp.clip(0, least_distance, greatest_distance))
