"""The Pallas attention kernel for TPUs, with dropout and packed rows. `fused_attention` says how it is called.

A whole row stays on chip, so softmax takes one pass. `tpu_parts` explains the layout.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.model.kernels import tpu_parts
from bertjax.model.kernels.tpu_parts import LANES, SlabLayout, dot, drop, only, scaled, slabs, transpose
from bertjax.model.pattern import MASKED_SCORE, Pattern

_MAX_LENGTH = 1024
# A grid step should outlast its fixed cost, and its scores must fit the 16 MiB that every generation has on chip.
_SCORES_PER_STEP = 2 * 512 * 512
_SCORES_AT_ONCE = 512 * 512


def holds(queries: int, keys: int) -> bool:
    """A last layer has a query for each position that a head reads, which can be a few more than the row has tokens."""
    return keys <= _MAX_LENGTH and queries <= _MAX_LENGTH + LANES


def padded_shape(queries: int, keys: int, heads: int, size: int) -> tuple[int, int, int, int]:
    return queries + -queries % LANES, keys + -keys % LANES, *tpu_parts.padded_heads(heads, size)


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, queries, heads, _ = query.shape
    by_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    outputs = [query, by_query, by_query]
    return _call(_forward, pattern, [query, key, value], outputs, matmuls=2, scale=scale, interpret=interpret)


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
    inputs = [query, key, value, log_totals, output_grad]
    return _call(_backward, pattern, inputs, [query, key, value], matmuls=5, scale=scale, interpret=interpret)


def _forward(pattern: Pattern, inputs: list[Any], *outputs: Any, scale: float, size: int) -> None:
    query, key, value = inputs
    output, log_totals, highest = outputs
    chunks = _chunks(pattern)
    for lanes, heads in slabs(query, size):
        keys, values_across = key[:, lanes], transpose(value[:, lanes])
        for chunk, mask in chunks:
            parts = []
            for head, own in heads:
                scores = scaled(dot(keys, only(query[chunk, lanes], own, scale), 1), scale) + mask
                best = scores.max(axis=0, keepdims=True)
                weights = jnp.exp(scores - best)
                total = weights.sum(axis=0, keepdims=True)
                log_totals[head : head + 1, chunk] = best + jnp.log(total)
                highest[head : head + 1, chunk] = best
                weights = drop(pattern, head, chunk, weights).astype(value.dtype)
                parts.append(dot(values_across[own], weights, 0) * (pattern.boost / total))
            output[chunk, lanes] = jnp.concatenate(parts).T.astype(output.dtype)


def _backward(pattern: Pattern, inputs: list[Any], *grads: Any, scale: float, size: int) -> None:
    query, key, value, log_totals, output_grad = inputs
    query_grad, key_grad, value_grad = grads
    chunks, dtype = _chunks(pattern), query.dtype
    for lanes, heads in slabs(query, size):
        keys, values, keys_across = key[:, lanes], value[:, lanes], transpose(key[:, lanes])
        key_sum = value_sum = jnp.zeros(keys.shape, jnp.float32)
        for chunk, mask in chunks:
            parts = []
            for head, own in heads:
                queries, incoming = only(query[chunk, lanes], own, scale), only(output_grad[chunk, lanes], own, 1)
                weights = jnp.exp(scaled(dot(keys, queries, 1), scale) + mask - log_totals[head : head + 1, chunk])
                kept = drop(pattern, head, chunk, weights)
                weighted = kept * dot(values, incoming, 1)
                score_grads = (weighted - weights * weighted.sum(axis=0, keepdims=True)).astype(dtype)
                value_sum += dot(kept.astype(dtype), incoming, 0)
                key_sum += dot(score_grads, queries, 0)
                parts.append(dot(keys_across[own], score_grads, 0))
            query_grad[chunk, lanes] = (jnp.concatenate(parts).T * (scale * pattern.boost)).astype(dtype)
        key_grad[:, lanes] = (scaled(key_sum, scale) * pattern.boost).astype(dtype)
        value_grad[:, lanes] = (value_sum * pattern.boost).astype(dtype)


def _chunks(pattern: Pattern) -> list[tuple[slice, jax.Array]]:
    """The queries in as few parts as fit on chip, each with what is added to its scores to hide keys."""
    queries, keys = pattern.query_examples.shape[1], pattern.key_examples.shape[1]
    step = _SCORES_AT_ONCE // keys // LANES * LANES
    chunks = []
    for start in range(0, queries, step):
        chunk = slice(start, min(start + step, queries))
        chunks.append((chunk, jnp.where(tpu_parts.visible(pattern, chunk), 0.0, MASKED_SCORE)))
    return chunks


def _call(
    kernel: Callable[..., None],
    pattern: Pattern,
    inputs: list[Any],
    outputs: list[Any],
    matmuls: int,
    scale: float,
    interpret: bool,
) -> Any:
    """Runs `kernel` once for each row and group of heads. `matmuls` counts those that it does for a head."""
    query, key, *_ = inputs
    rows, queries, heads, size = query.shape
    keys = key.shape[1]

    # The largest group that is whole slabs, divides the heads and fits on chip; and at least one slab.
    heads_per_slab = tpu_parts.heads_per_slab(size)
    heads_that_fit = min(heads, _SCORES_PER_STEP // (max(queries, keys) * keys))
    groups = range(heads_per_slab, max(heads_that_fit, heads_per_slab) + 1, heads_per_slab)
    group = max(count for count in groups if heads % count == 0)

    def layout(array: Any) -> SlabLayout:
        length = array.shape[1 if array.ndim == 4 else -1]
        if array.ndim == 4:  # [rows, length, heads, size]
            spec = pl.BlockSpec((None, length, group * size), lambda row, part: (row, 0, part))
            return SlabLayout((rows, length, heads * size), spec)
        if array.ndim == 3:  # [rows, heads, length]
            spec = pl.BlockSpec((None, None, group, length), lambda row, part: (row, part, 0, 0))
            return SlabLayout((rows, heads // group, group, length), spec)
        return SlabLayout((rows, 1, length), pl.BlockSpec((None, 1, length), lambda row, part: (row, 0, 0)))

    scores = rows * heads * queries * keys
    moved = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves((pattern, inputs, outputs)))
    results = pl.pallas_call(
        functools.partial(kernel, scale=scale, size=size),
        out_shape=[jax.ShapeDtypeStruct(layout(array).shape, array.dtype) for array in outputs],
        grid=(rows, heads // group),
        in_specs=jax.tree.map(lambda array: layout(array).block, (pattern, inputs)),
        out_specs=[layout(array).block for array in outputs],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        cost_estimate=pl.CostEstimate(flops=2 * matmuls * scores * size, transcendentals=scores, bytes_accessed=moved),
        interpret=interpret,
        name=f"attention{kernel.__name__}",
    )(*jax.tree.map(lambda array: array.reshape(layout(array).shape), (pattern, inputs)))
    return [result.reshape(array.shape) for result, array in zip(results, outputs, strict=True)]
