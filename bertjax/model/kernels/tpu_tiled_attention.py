"""The Pallas attention kernel for TPUs on rows that are too long to stay on chip. `tpu_parts` explains its layout.

This is FlashAttention-2. A grid step takes one slab, a tile of queries and a tile of keys. It neither fetches nor
computes those that `tiles` rules out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.model.kernels import tpu_parts
from bertjax.model.kernels.tiles import Sweeps, sweeps
from bertjax.model.kernels.tpu_parts import SlabLayout, dot, drop, only, scaled, transpose
from bertjax.model.pattern import MASKED_SCORE, Pattern

TILE = 512  # Queries or keys. The scores of two tiles then take 1 MiB of the 16 that every generation has on chip.

_WHOLE = slice(None)
# The shapes of what a kernel sums on chip, in float32 and from zero.
_ACROSS = "a slab's features by a tile's tokens"
_DOWN = "a tile's tokens by a slab's features"
_BY_HEAD = "a slab's heads by a tile's tokens"


class _Step(NamedTuple):
    """What a grid step knows of itself."""

    is_first: Any  # Of the steps that hold this tile.
    is_last: Any
    is_needed: Any
    first_key: Any  # The place in the row of its first key.
    heads: list[tuple[int, slice]]  # Each one's index and lanes within the slab.
    scale: float


def padded_shape(queries: int, keys: int, heads: int, size: int) -> tuple[int, int, int, int]:
    return queries + -queries % TILE, keys + -keys % TILE, *tpu_parts.padded_heads(heads, size)


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, queries, heads, _ = query.shape
    by_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    call = functools.partial(_call, pattern, [query], [key, value], scale=scale, interpret=interpret)
    return call(_forward, holds_queries=True, outputs=[query, by_query, by_query], sums=[_ACROSS, _BY_HEAD, _BY_HEAD])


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
    of_queries = [query, output_grad, log_totals, means]
    call = functools.partial(_call, pattern, of_queries, [key, value], scale=scale, interpret=interpret)
    (query_grad,) = call(_query_gradient, holds_queries=True, outputs=[query], sums=[_ACROSS])
    key_grad, value_grad = call(_key_gradients, holds_queries=False, outputs=[key, value], sums=[_DOWN, _DOWN])
    return query_grad, key_grad, value_grad


def _forward(step: _Step, pattern: Pattern, of_queries: Any, of_keys: Any, outputs: Any, sums: Any) -> None:
    (query,), (key, value), (output, log_totals, highest) = of_queries, of_keys, outputs
    attended, totals, bests = sums

    @pl.when(step.is_first)
    def begin() -> None:
        bests[...] = jnp.full(bests.shape, MASKED_SCORE, jnp.float32)

    @pl.when(step.is_needed)
    def add_keys() -> None:
        visible = tpu_parts.visible(pattern, _WHOLE, step.first_key)
        values_across = transpose(value[...])
        for head, own in step.heads:
            line = slice(head, head + 1)
            scores = scaled(dot(key[...], only(query[...], own, step.scale), 1), step.scale)
            scores = jnp.where(visible, scores, MASKED_SCORE)
            best = jnp.maximum(bests[line, :], scores.max(axis=0, keepdims=True))
            decay = jnp.exp(bests[line, :] - best)
            weights = jnp.exp(scores - best)
            kept = drop(pattern, head, _WHOLE, weights).astype(value.dtype)
            attended[own, :] = attended[own, :] * decay + dot(values_across[own], kept, 0)
            totals[line, :] = totals[line, :] * decay + weights.sum(axis=0, keepdims=True)
            bests[line, :] = best

    @pl.when(step.is_last)
    def finish() -> None:
        parts = [attended[own, :] * (pattern.boost / totals[head : head + 1, :]) for head, own in step.heads]
        output[...] = jnp.concatenate(parts).T.astype(output.dtype)
        log_totals[...] = bests[...] + jnp.log(totals[...])
        highest[...] = bests[...]


class _Recomputed(NamedTuple):
    """One head's share of a step of the backward pass. The last two are [keys, queries]."""

    own: slice
    queries: jax.Array  # As `only` gives them.
    incoming: jax.Array  # The output's gradient.
    kept: jax.Array  # The weights after dropout.
    score_grads: jax.Array


def _recompute(step: _Step, pattern: Pattern, of_queries: Any, of_keys: Any) -> Any:
    (query, output_grad, log_totals, means), (key, value) = of_queries, of_keys
    visible = tpu_parts.visible(pattern, _WHOLE, step.first_key)
    for head, own in step.heads:
        line = slice(head, head + 1)
        queries, incoming = only(query[...], own, step.scale), only(output_grad[...], own, 1)
        scores = scaled(dot(key[...], queries, 1), step.scale)
        weights = jnp.where(visible, jnp.exp(scores - log_totals[line, :]), 0)
        kept = drop(pattern, head, _WHOLE, weights)
        score_grads = kept * dot(value[...], incoming, 1) - weights * means[line, :]
        yield _Recomputed(own, queries, incoming, kept.astype(query.dtype), score_grads.astype(query.dtype))


def _query_gradient(step: _Step, pattern: Pattern, of_queries: Any, of_keys: Any, outputs: Any, sums: Any) -> None:
    (key, _), (query_grad,), (query_sum,) = of_keys, outputs, sums

    @pl.when(step.is_needed)
    def add_keys() -> None:
        keys_across = transpose(key[...])
        for head in _recompute(step, pattern, of_queries, of_keys):
            query_sum[head.own, :] += dot(keys_across[head.own], head.score_grads, 0)

    @pl.when(step.is_last)
    def finish() -> None:
        query_grad[...] = (query_sum[...].T * (step.scale * pattern.boost)).astype(query_grad.dtype)


def _key_gradients(step: _Step, pattern: Pattern, of_queries: Any, of_keys: Any, outputs: Any, sums: Any) -> None:
    key_sum, value_sum = sums

    @pl.when(step.is_needed)
    def add_queries() -> None:
        for head in _recompute(step, pattern, of_queries, of_keys):
            key_sum[...] += scaled(dot(head.score_grads, head.queries, 0), step.scale)
            value_sum[...] += dot(head.kept, head.incoming, 0)

    @pl.when(step.is_last)
    def finish() -> None:
        for grad, total in zip(outputs, sums, strict=True):
            grad[...] = (total[...] * pattern.boost).astype(grad.dtype)


def _call(
    pattern: Pattern,
    of_queries: list[Any],
    of_keys: list[Any],
    kernel: Callable[..., None],
    *,
    holds_queries: bool,
    outputs: list[Any],
    sums: list[str],
    scale: float,
    interpret: bool,
) -> Any:
    """Runs `kernel` on the grid (row, slab, held tile, swept tile). The outputs belong to the held tiles."""
    rows, queries, heads, size = of_queries[0].shape
    keys = pattern.key_examples.shape[1]
    group = tpu_parts.heads_per_slab(size)
    held_tokens, swept_tokens = (queries, keys) if holds_queries else (keys, queries)
    held_count, swept_count = held_tokens // TILE, swept_tokens // TILE

    def layout(array: Any, is_held: bool) -> SlabLayout:
        def tile(row: Any, held: Any, swept: Any, first: Any, last: Any) -> Any:
            """A step that is not needed asks for the tile that is on chip already."""
            at = row * held_count + held
            return held if is_held else jnp.clip(swept, first[at], last[at])

        length = array.shape[1 if array.ndim == 4 else -1]
        if array.ndim == 4:  # [rows, length, heads, size]
            spec = pl.BlockSpec((None, TILE, group * size), lambda row, slab, *rest: (row, tile(row, *rest), slab))
            return SlabLayout((rows, length, heads * size), spec)
        if array.ndim == 3:  # [rows, heads, length]
            spec = pl.BlockSpec((None, None, group, TILE), lambda row, slab, *rest: (row, slab, 0, tile(row, *rest)))
            return SlabLayout((rows, heads // group, group, length), spec)
        spec = pl.BlockSpec((None, 1, TILE), lambda row, slab, *rest: (row, 0, tile(row, *rest)))
        return SlabLayout((rows, 1, length), spec)

    def run_step(first: Any, last: Any, pattern: Pattern, query_refs: Any, key_refs: Any, *refs: Any) -> None:
        output_refs, sum_refs = refs[: len(outputs)], refs[len(outputs) :]
        row, held, swept = pl.program_id(0), pl.program_id(2), pl.program_id(3)
        at = row * held_count + held
        ((_, slab_heads),) = tpu_parts.slabs(query_refs[0], size)
        step = _Step(
            is_first=swept == 0,
            is_last=swept == swept_count - 1,
            is_needed=(first[at] <= swept) & (swept <= last[at]),
            first_key=TILE * (swept if holds_queries else held),
            heads=slab_heads,
            scale=scale,
        )

        @pl.when(step.is_first)
        def clear() -> None:
            for total in sum_refs:
                total[...] = jnp.zeros(total.shape, jnp.float32)

        kernel(step, pattern, query_refs, key_refs, output_refs, sum_refs)

    def each(arrays: Any, is_held: bool) -> Any:
        return jax.tree.map(lambda _: is_held, arrays)

    inputs = (pattern, of_queries, of_keys)
    pattern_is_held = each(pattern, holds_queries).replace(
        key_examples=not holds_queries, key_codes=each(pattern.key_codes, not holds_queries)
    )
    are_held = (pattern_is_held, each(of_queries, holds_queries), each(of_keys, not holds_queries))
    sum_shapes = {_ACROSS: (group * size, TILE), _DOWN: (TILE, group * size), _BY_HEAD: (group, TILE)}
    results = pl.pallas_call(
        run_step,
        out_shape=[jax.ShapeDtypeStruct(layout(array, True).shape, array.dtype) for array in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(Sweeps._fields),
            grid=(rows, heads // group, held_count, swept_count),
            in_specs=jax.tree.map(lambda array, is_held: layout(array, is_held).block, inputs, are_held),
            out_specs=[layout(array, True).block for array in outputs],
            scratch_shapes=[pltpu.VMEM(sum_shapes[name], jnp.float32) for name in sums],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name=f"tiled_attention{kernel.__name__}",
    )(
        *(bounds.ravel() for bounds in sweeps(pattern, TILE, TILE, holds_queries)),
        *jax.tree.map(lambda array: array.reshape(layout(array, True).shape), inputs),
    )
    return [result.reshape(array.shape) for result, array in zip(results, outputs, strict=True)]
