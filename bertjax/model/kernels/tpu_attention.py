"""The Pallas attention kernel for TPUs, with dropout and packed rows. `fused_attention` says how it is called.

A whole row stays on chip, so softmax takes one pass. Scores are held as [keys, queries]: sums over keys then add
whole registers, and what belongs to a query is a compact row. Heads stay side by side, as the projections write them.
A TPU's registers are 128 "lanes" wide, and a "slab" is that many adjacent features, or one head if it is wider. A slab
holds two heads of size 64, and zeroing one head's lanes picks the other at no cost to a matrix unit that is at least
128 wide.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from bertjax.model import dropout
from bertjax.model.pattern import MASKED_SCORE, Pattern

MAX_LENGTH = 1024
_LANES = 128
# A grid step should outlast its fixed cost, and its scores must fit the 16 MiB that every generation has on chip.
_SCORES_PER_STEP = 2 * 512 * 512
_SCORES_AT_ONCE = 512 * 512


class _Layout(NamedTuple):
    shape: tuple[int, ...]  # That an array is passed to the kernel in.
    block: pl.BlockSpec  # The part of it that one grid step sees.


def padded_shape(queries: int, keys: int, heads: int, size: int) -> tuple[int, int, int, int]:
    # A last layer has a query for each position that a head reads, which can be a few more than the row has tokens.
    if keys > MAX_LENGTH or queries > MAX_LENGTH + _LANES:
        raise NotImplementedError(f"The TPU kernel holds rows of up to {MAX_LENGTH} tokens, not {keys}.")
    size = max(pl.next_power_of_2(size), 16)
    heads_per_slab = max(_LANES // size, 1)
    return queries + -queries % _LANES, keys + -keys % _LANES, heads + -heads % heads_per_slab, size


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, queries, heads, _ = query.shape
    log_totals = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    return _call(
        _forward, pattern, [query, key, value], [query, log_totals], matmuls=2, scale=scale, interpret=interpret
    )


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


def _forward(pattern: Pattern, inputs: list[Any], output: Any, log_totals: Any, *, scale: float, size: int) -> None:
    query, key, value = inputs
    chunks = _chunks(pattern)
    for lanes, heads in _slabs(query, size):
        keys, values_across = key[:, lanes], _transpose(value[:, lanes])
        for chunk, mask in chunks:
            parts = []
            for head, own in heads:
                scores = _dot(keys, _only(query[chunk, lanes], own, scale), 1) + mask
                best = scores.max(axis=0, keepdims=True)
                weights = jnp.exp(scores - best)
                total = weights.sum(axis=0, keepdims=True)
                log_totals[head : head + 1, chunk] = best + jnp.log(total)
                weights = _drop(pattern, head, chunk, weights).astype(value.dtype)
                parts.append(_dot(values_across[own], weights, 0) * (pattern.boost / total))
            output[chunk, lanes] = jnp.concatenate(parts).T.astype(output.dtype)


def _backward(pattern: Pattern, inputs: list[Any], *grads: Any, scale: float, size: int) -> None:
    query, key, value, log_totals, output_grad = inputs
    query_grad, key_grad, value_grad = grads
    chunks, dtype = _chunks(pattern), query.dtype
    for lanes, heads in _slabs(query, size):
        keys, values, keys_across = key[:, lanes], value[:, lanes], _transpose(key[:, lanes])
        key_sum = value_sum = jnp.zeros(keys.shape, jnp.float32)
        for chunk, mask in chunks:
            parts = []
            for head, own in heads:
                queries, incoming = _only(query[chunk, lanes], own, scale), _only(output_grad[chunk, lanes], own, 1)
                weights = jnp.exp(_dot(keys, queries, 1) + mask - log_totals[head : head + 1, chunk])
                kept = _drop(pattern, head, chunk, weights)
                weighted = kept * _dot(values, incoming, 1)
                score_grads = (weighted - weights * weighted.sum(axis=0, keepdims=True)).astype(dtype)
                value_sum += _dot(kept.astype(dtype), incoming, 0)
                key_sum += _dot(score_grads, queries, 0)
                parts.append(_dot(keys_across[own], score_grads, 0))
            query_grad[chunk, lanes] = (jnp.concatenate(parts).T * (scale * pattern.boost)).astype(dtype)
        key_grad[:, lanes] = (key_sum * pattern.boost).astype(dtype)
        value_grad[:, lanes] = (value_sum * pattern.boost).astype(dtype)


def _slabs(query: Any, size: int) -> Iterator[tuple[slice, list[tuple[int, slice]]]]:
    """Each slab's lanes, with the index of each head in it and that head's lanes within the slab."""
    width = max(size, _LANES)
    for start in range(0, query.shape[1], width):
        heads = [((start + offset) // size, slice(offset, offset + size)) for offset in range(0, width, size)]
        yield slice(start, start + width), heads


def _chunks(pattern: Pattern) -> list[tuple[slice, jax.Array]]:
    """The queries in as few parts as fit on chip, each with what is added to its scores to hide keys."""
    queries, keys = pattern.query_examples.shape[1], pattern.key_examples.shape[1]
    step = _SCORES_AT_ONCE // keys // _LANES * _LANES
    chunks = []
    for start in range(0, queries, step):
        width = min(step, queries - start)
        chunk = slice(start, start + width)
        same_example = _down(pattern.key_examples[...], width) == pattern.query_examples[:, chunk]
        distance = pattern.query_places[:, chunk] - jax.lax.broadcasted_iota(jnp.int32, (keys, width), 0)
        chunks.append((chunk, jnp.where(pattern.visible(same_example, distance), 0.0, MASKED_SCORE)))
    return chunks


def _drop(pattern: Pattern, head: int, chunk: slice, weights: jax.Array) -> jax.Array:
    if pattern.query_codes is None or pattern.key_codes is None:
        return weights
    key_codes = _down(pattern.key_codes[head : head + 1, :], weights.shape[1])
    return jnp.where(dropout.keep(pattern.query_codes[head : head + 1, chunk], key_codes, pattern.rate), weights, 0)


def _down(row: jax.Array, width: int) -> jax.Array:
    """[1, n] as every column of [n, width]. A column in main memory would be padded to 128 times its size."""
    return jnp.concatenate([jnp.broadcast_to(row, (_LANES, row.shape[1])).T] * (width // _LANES), axis=1)


def _only(slab: jax.Array, own: slice, scale: float) -> jax.Array:
    """One head of a slab, scaled, with zeros in the lanes of the others."""
    lane = jax.lax.broadcasted_iota(jnp.int32, (1, slab.shape[1]), 1)
    is_own = (lane >= own.start) & (lane < own.stop)
    return (slab.astype(jnp.float32) * jnp.where(is_own, scale, 0.0)).astype(slab.dtype)


def _transpose(matrix: jax.Array) -> jax.Array:
    return matrix.astype(jnp.float32).T.astype(matrix.dtype)


def _dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    return jax.lax.dot_general(left, right, (((1,), (right_axis,)), ((), ())), preferred_element_type=jnp.float32)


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
    heads_per_slab = max(_LANES // size, 1)
    heads_that_fit = min(heads, _SCORES_PER_STEP // (max(queries, keys) * keys))
    groups = range(heads_per_slab, max(heads_that_fit, heads_per_slab) + 1, heads_per_slab)
    group = max(count for count in groups if heads % count == 0)

    def layout(array: Any) -> _Layout:
        length = array.shape[1 if array.ndim == 4 else -1]
        if array.ndim == 4:  # [rows, length, heads, size]
            spec = pl.BlockSpec((None, length, group * size), lambda row, part: (row, 0, part))
            return _Layout((rows, length, heads * size), spec)
        if array.ndim == 3:  # [rows, heads, length]
            spec = pl.BlockSpec((None, None, group, length), lambda row, part: (row, part, 0, 0))
            return _Layout((rows, heads // group, group, length), spec)
        return _Layout((rows, 1, length), pl.BlockSpec((None, 1, length), lambda row, part: (row, 0, 0)))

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
