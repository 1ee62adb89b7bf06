"""FlashAttention in plain JAX, for long rows on a CPU. `fused_attention` says how it is called.

A loop takes one pair of tiles at a time, with all their heads, so the scores stay in the processor's cache and none is
stored. It visits only the pairs in which a query sees a key. Inside, an array is [rows x tiles, heads, tokens, ...].
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.kernels import tiles
from bertjax.model.pattern import MASKED_SCORE, Pattern

TILE = 256  # Queries or keys. Smaller tiles skip more, and lose it again to the loop.


def padded_shape(queries: int, keys: int, heads: int, size: int) -> tuple[int, int, int, int]:
    return queries if queries < TILE else queries + -queries % TILE, keys + -keys % TILE, heads, size


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, pairs = len(query), _Pairs.of(pattern)
    queries, keys, values = map(_cut, (query, key, value))

    def add_pair(index: Any, sums: Any) -> Any:
        attended, highest, total = sums
        at, span = pairs.query_tiles[index], pairs.key_tiles[index]
        scores = pairs.mask(index, _product("hqd,hkd->hqk", queries[at], keys[span]) * scale)
        new_highest = jnp.maximum(highest[at], scores.max(-1))
        weights, decay = jnp.exp(scores - new_highest[..., None]), jnp.exp(highest[at] - new_highest)
        added = _product("hqk,hkd->hqd", pairs.drop(index, weights).astype(value.dtype), values[span])
        return (
            attended.at[at].set(attended[at] * decay[..., None] + added),
            highest.at[at].set(new_highest),
            total.at[at].set(total[at] * decay + weights.sum(-1)),
        )

    # Above the mask's score, so that a query that has seen no key yet gives masked ones no weight.
    floor = jnp.full(queries.shape[:-1], MASKED_SCORE / 2, jnp.float32)
    start = jnp.zeros(queries.shape, jnp.float32), floor, jnp.full_like(floor, 1e-30)
    attended, highest, total = jax.lax.fori_loop(0, pairs.needed, add_pair, start)
    output = _join((attended / total[..., None]).astype(query.dtype), rows)
    return output, _join(highest + jnp.log(total), rows).mT, _join(highest, rows).mT


def backward(
    query: Any,
    key: Any,
    value: Any,
    pattern: Pattern,
    output: Any,
    log_totals: Any,
    output_grad: Any,
    *,
    scale: float,
    interpret: bool,
) -> Any:
    pairs, dtype = _Pairs.of(pattern), query.dtype
    # The mean of each query's weight gradients, under its weights.
    means = _cut((output.astype(jnp.float32) * output_grad).sum(-1))
    queries, keys, values, incoming, log_totals = map(_cut, (query, key, value, output_grad, log_totals.mT))

    def add_pair(index: Any, grads: Any) -> Any:
        query_grad, key_grad, value_grad = grads
        at, span = pairs.query_tiles[index], pairs.key_tiles[index]
        scores = pairs.mask(index, _product("hqd,hkd->hqk", queries[at], keys[span]) * scale)
        weights = jnp.exp(scores - log_totals[at][..., None])
        weight_grads = pairs.drop(index, _product("hqd,hkd->hqk", incoming[at], values[span]))
        score_grads = (weights * (weight_grads - means[at][..., None]) * scale).astype(dtype)
        kept = pairs.drop(index, weights).astype(dtype)
        return (
            query_grad.at[at].add(_product("hqk,hkd->hqd", score_grads, keys[span])),
            key_grad.at[span].add(_product("hqk,hqd->hkd", score_grads, queries[at])),
            value_grad.at[span].add(_product("hqk,hqd->hkd", kept, incoming[at])),
        )

    zeros = tuple(jnp.zeros(array.shape, jnp.float32) for array in (queries, keys, values))
    grads = jax.lax.fori_loop(0, pairs.needed, add_pair, zeros)
    return tuple(_join(grad.astype(dtype), len(query)) for grad in grads)


class _Pairs(NamedTuple):
    """The pairs of tiles to compute, and their mask and dropout."""

    needed: jax.Array  # How many. The next two arrays are filled up after those.
    query_tiles: jax.Array
    key_tiles: jax.Array
    by_tile: Pattern  # With a row for each tile.
    tiles_in_row: int  # Of keys.

    @classmethod
    def of(cls, pattern: Pattern) -> "_Pairs":
        is_needed = tiles.needed(pattern, min(pattern.query_places.shape[1], TILE), TILE)
        _, query_count, key_count = is_needed.shape
        row, query_tile, key_tile = jnp.nonzero(is_needed, size=is_needed.size)
        by_tile = jax.tree.map(lambda field: _cut(field.mT if field.ndim == 3 else field), pattern)
        return cls(is_needed.sum(), row * query_count + query_tile, row * key_count + key_tile, by_tile, key_count)

    def mask(self, index: Any, scores: jax.Array) -> jax.Array:
        at, span, pattern = self.query_tiles[index], self.key_tiles[index], self.by_tile
        same_example = pattern.query_examples[at][:, None] == pattern.key_examples[span]
        distance = pattern.query_places[at][:, None] - (span % self.tiles_in_row * TILE + jnp.arange(TILE))
        return jnp.where(pattern.visible(same_example, distance), scores, MASKED_SCORE)

    def drop(self, index: Any, weights: jax.Array) -> jax.Array:
        at, span, pattern = self.query_tiles[index], self.key_tiles[index], self.by_tile
        if pattern.query_codes is None or pattern.key_codes is None:
            return weights
        return dropout.drop(weights, pattern.query_codes[at], pattern.key_codes[span], pattern.rate)


def _cut(array: jax.Array) -> jax.Array:
    """Makes [rows, length, heads, ...] into [rows x tiles, heads, tokens, ...]. There need be no heads."""
    _, length, *rest = array.shape
    by_tile = array.reshape(-1, min(length, TILE), *rest)
    return by_tile.swapaxes(1, 2) if rest else by_tile


def _join(by_tile: jax.Array, rows: int) -> jax.Array:
    """The reverse of `_cut`."""
    by_token = by_tile.swapaxes(1, 2)
    return by_token.reshape(rows, -1, *by_token.shape[2:])


def _product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)
