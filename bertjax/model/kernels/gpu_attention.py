"""The Pallas attention kernel for GPUs, with dropout and packed rows. `fused_attention` says how it is called.

It is FlashAttention-2, with a program for each tile of each head of each row. A program sweeps only the tiles that
`tiles` does not rule out. The backward pass is one kernel for the keys and values and one for the queries. Both draw
the scores again, but neither needs atomic operations, so the sums have a fixed order and a resumed run the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from bertjax.model import dropout
from bertjax.model.kernels import tiles
from bertjax.model.pattern import MASKED_SCORE, Pattern

_LOG2_E = math.log2(math.e)  # Scores are in base 2, which is what the hardware exponentiates.


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class _Tokens(NamedTuple):
    """What a pattern says about a tile of queries or of keys, laid along one axis of a matrix."""

    examples: Any
    places: Any
    codes: Any  # None without dropout.


class _Program(NamedTuple):
    """What one copy of a kernel is to do."""

    held: Any  # Its tile, as a slice of the row.
    first: Any  # The tiles that it sweeps.
    last: Any
    swept_size: int
    scale: float

    def sweep(self, add: Callable[[Any, Any], Any], start: Any) -> Any:
        """Folds `add(tile, sums)` over the swept tiles."""
        return jax.lax.fori_loop(
            self.first, self.last + 1, lambda index, sums: add(_tile(index, self.swept_size), sums), start
        )


FORWARD = Tiling(queries=64, keys=64, warps=4, stages=2)
_KEY_GRADS = Tiling(queries=64, keys=64, warps=4, stages=2)
_QUERY_GRAD = Tiling(queries=64, keys=64, warps=4, stages=2)
# The bytes of one token's head for which those tiles fit the 99 KiB of shared memory of an L4, an L40S or an A10.
_HEAD_BYTES = 128
_LEAST_TILE = 16  # Tokens. Triton multiplies no smaller matrices.


def _for_heads_of(query: Any, tiling: Tiling) -> Tiling:
    """Returns the tiling with fewer tokens a tile where a head is larger or in float32."""
    ratio = max(query.shape[-1] * query.dtype.itemsize // _HEAD_BYTES, 1)
    if ratio == 1:
        return tiling
    queries, keys = (max(tokens // ratio, _LEAST_TILE) for tokens in (tiling.queries, tiling.keys))
    return tiling._replace(queries=queries, keys=keys, warps=4)


def padded_shape(queries: int, keys: int, heads: int, size: int) -> tuple[int, int, int, int]:
    tilings = (FORWARD, _KEY_GRADS, _QUERY_GRAD)
    query_tile, key_tile = max(tiling.queries for tiling in tilings), max(tiling.keys for tiling in tilings)
    return queries + -queries % query_tile, keys + -keys % key_tile, heads, max(pl.next_power_of_2(size), 16)


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, queries, heads, _ = query.shape
    by_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    call = functools.partial(_call, pattern, [query, key, value], scale=scale, interpret=interpret)
    return call(_forward, FORWARD, holds_queries=True, outputs=[query, by_query, by_query])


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
    # The mean of each query's weight gradients, under its weights.
    means = (output.astype(jnp.float32) * output_grad).sum(-1).mT / pattern.boost
    inputs = [query, key, value, log_totals, means, output_grad]
    call = functools.partial(_call, pattern, inputs, scale=scale, interpret=interpret)
    return (
        *call(_query_grad, _QUERY_GRAD, holds_queries=True, outputs=[query]),
        *call(_key_grads, _KEY_GRADS, holds_queries=False, outputs=[key, value]),
    )


def _forward(
    program: _Program, pattern: Pattern, inputs: list[Any], output: Any, log_totals: Any, highest: Any
) -> None:
    (query, key, value), at, scale = inputs, program.held, program.scale
    queries, about_queries = query[at, :], _about_queries(pattern, at, 0)

    def add_keys(span: Any, carried: Any) -> Any:
        attended, best, total = carried
        about_keys = _about_keys(pattern, span, 1)
        scores = jnp.where(_visible(pattern, about_queries, about_keys), _dot(queries, key[span, :].T), MASKED_SCORE)
        new_best = jnp.maximum(best, scores.max(axis=1) * (scale * _LOG2_E))
        weights = jnp.exp2(scores * (scale * _LOG2_E) - new_best[:, None])
        decay = jnp.exp2(best - new_best)
        kept = _kept(pattern, about_queries, about_keys, weights)
        attended = attended * decay[:, None] + _dot(kept.astype(value.dtype), value[span, :])
        return attended, new_best, total * decay + weights.sum(axis=1)

    # The floor keeps a query that has seen no key yet clear of the rounding error in numbers as large as the mask's.
    floor = jnp.full(at.size, MASKED_SCORE * scale / 2, jnp.float32)
    start = jnp.zeros(queries.shape, jnp.float32), floor, jnp.full(at.size, 1e-30, jnp.float32)
    attended, best, total = program.sweep(add_keys, start)
    output[at, :] = (attended * (pattern.boost / total)[:, None]).astype(output.dtype)
    log_totals[at] = best + jnp.log2(total)
    highest[at] = best / _LOG2_E


def _key_grads(program: _Program, pattern: Pattern, inputs: list[Any], key_grad: Any, value_grad: Any) -> None:
    (query, key, value, log_totals, means, output_grad), span, scale = inputs, program.held, program.scale
    keys, values, about_keys = key[span, :], value[span, :], _about_keys(pattern, span, 0)

    def add_queries(at: Any, sums: Any) -> Any:
        key_sum, value_sum = sums
        queries, incoming, about_queries = query[at, :], output_grad[at, :], _about_queries(pattern, at, 1)
        weights = jnp.exp2(_dot(keys, queries.T) * (scale * _LOG2_E) - log_totals[at][None, :])  # [keys, queries]
        weights = jnp.where(_visible(pattern, about_queries, about_keys), weights, 0)
        kept = _kept(pattern, about_queries, about_keys, weights)
        score_grads = kept * _dot(values, incoming.T) - weights * means[at][None, :]
        key_sum += _dot(score_grads.astype(key.dtype), queries)
        return key_sum, value_sum + _dot(kept.astype(key.dtype), incoming)

    zeros = jnp.zeros(keys.shape, jnp.float32)
    key_sum, value_sum = program.sweep(add_queries, (zeros, zeros))
    key_grad[span, :] = (key_sum * (scale * pattern.boost)).astype(key.dtype)
    value_grad[span, :] = (value_sum * pattern.boost).astype(key.dtype)


def _query_grad(program: _Program, pattern: Pattern, inputs: list[Any], query_grad: Any) -> None:
    (query, key, value, log_totals, means, output_grad), at, scale = inputs, program.held, program.scale
    queries, incoming, about_queries = query[at, :], output_grad[at, :], _about_queries(pattern, at, 0)
    log_total, mean = log_totals[at][:, None], means[at][:, None]

    def add_keys(span: Any, query_sum: Any) -> Any:
        keys, about_keys = key[span, :], _about_keys(pattern, span, 1)
        weights = jnp.exp2(_dot(queries, keys.T) * (scale * _LOG2_E) - log_total)
        weights = jnp.where(_visible(pattern, about_queries, about_keys), weights, 0)
        weight_grads = _kept(pattern, about_queries, about_keys, _dot(incoming, value[span, :].T))
        return query_sum + _dot((weights * (weight_grads - mean)).astype(key.dtype), keys)

    query_sum = program.sweep(add_keys, jnp.zeros(queries.shape, jnp.float32))
    query_grad[at, :] = (query_sum * (scale * pattern.boost)).astype(query.dtype)


def _about_queries(pattern: Pattern, at: Any, axis: int) -> _Tokens:
    codes = None if pattern.query_codes is None else pattern.query_codes[at]
    return _along(axis, _Tokens(pattern.query_examples[at], pattern.query_places[at], codes))


def _about_keys(pattern: Pattern, span: Any, axis: int) -> _Tokens:
    codes = None if pattern.key_codes is None else pattern.key_codes[span]
    return _along(axis, _Tokens(pattern.key_examples[span], span.start + jnp.arange(span.size), codes))


def _along(axis: int, tokens: _Tokens) -> _Tokens:
    return jax.tree.map(lambda vector: jnp.expand_dims(vector, 1 - axis), tokens)


def _visible(pattern: Pattern, queries: _Tokens, keys: _Tokens) -> jax.Array:
    return pattern.visible(queries.examples == keys.examples, queries.places - keys.places)


def _kept(pattern: Pattern, queries: _Tokens, keys: _Tokens, values: jax.Array) -> jax.Array:
    """Returns `values` with zeros where dropout falls. The others are boosted once, after they are summed."""
    if queries.codes is None:
        return values
    return jnp.where(dropout.keep(queries.codes, keys.codes, pattern.rate), values, 0)


def _tile(index: Any, size: int) -> Any:
    return pl.ds(index * size, size)


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _call(
    pattern: Pattern,
    inputs: list[Any],
    kernel: Any,
    tiling: Tiling,
    *,
    holds_queries: bool,
    outputs: list[Any],
    scale: float,
    interpret: bool,
) -> Any:
    """Runs `kernel` on each held tile of each head of each row. Neighbours share a head, and so the cache."""
    rows, _, heads, size = inputs[0].shape
    tiling = _for_heads_of(inputs[0], tiling)
    held_size, swept_size = (tiling.queries, tiling.keys) if holds_queries else (tiling.keys, tiling.queries)
    sweeps = tiles.sweeps(pattern, tiling.queries, tiling.keys, holds_queries)
    _, programs = sweeps.first.shape

    def run(sweeps: tiles.Sweeps, *arrays: Any) -> None:
        held = pl.program_id(0) % programs
        kernel(_Program(_tile(held, held_size), sweeps.first[held], sweeps.last[held], swept_size, scale), *arrays)

    def spec(array: Any) -> pl.BlockSpec:
        if array.ndim == 4:  # [rows, length, heads, size]
            return pl.BlockSpec((None, array.shape[1], None, size), lambda part, row: (row, 0, part // programs, 0))
        if array.ndim == 3:  # [rows, heads, length]
            return pl.BlockSpec((None, None, array.shape[2]), lambda part, row: (row, part // programs, 0))
        return pl.BlockSpec((None, array.shape[1]), lambda part, row: (row, 0))

    return pl.pallas_call(
        run,
        out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs],
        grid=(heads * programs, rows),
        in_specs=jax.tree.map(spec, (sweeps, pattern, inputs)),
        out_specs=[spec(array) for array in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name=f"attention{kernel.__name__}",
    )(sweeps, pattern, inputs)
