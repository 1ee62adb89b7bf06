"""The Pallas attention kernel for GPUs, with dropout and packed rows. `fused_attention` says how it is called.

The forward pass is FlashAttention-2's. In the backward pass one program owns a whole head of a row, so it draws each
score once and adds up the queries' gradients in a fixed order, with no atomic operations.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from bertjax.model import dropout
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


_FORWARD = Tiling(queries=64, keys=64, warps=4, stages=2)
_BACKWARD = Tiling(queries=64, keys=128, warps=8, stages=2)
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
    query_tile, key_tile = max(_FORWARD.queries, _BACKWARD.queries), max(_FORWARD.keys, _BACKWARD.keys)
    return queries + -queries % query_tile, keys + -keys % key_tile, heads, max(pl.next_power_of_2(size), 16)


def forward(query: Any, key: Any, value: Any, pattern: Pattern, *, scale: float, interpret: bool) -> Any:
    rows, queries, heads, _ = query.shape
    by_query = jax.ShapeDtypeStruct((rows, heads, queries), jnp.float32)
    outputs = [query, by_query, by_query]
    tiling = _for_heads_of(query, _FORWARD)
    return _call(_forward, tiling, queries // tiling.queries, pattern, [query, key, value], outputs, scale, interpret)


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
    outputs = [query, key, value]
    tiling = _for_heads_of(query, _BACKWARD)
    if key.shape[1] > tiling.keys:  # Room for the queries' gradients to add up over several tiles of keys.
        outputs.append(jax.ShapeDtypeStruct(query.shape, jnp.float32))
    query_grad, key_grad, value_grad, *_ = _call(_backward, tiling, 1, pattern, inputs, outputs, scale, interpret)
    return query_grad, key_grad, value_grad


def _forward(
    pattern: Pattern, inputs: list[Any], output: Any, log_totals: Any, highest: Any, *, scale: float, tiling: Tiling
) -> None:
    query, key, value = inputs
    at = _tile(pl.program_id(0) % (query.shape[0] // tiling.queries), tiling.queries)
    queries, about_queries = query[at, :], _about_queries(pattern, at, 0)

    def add_keys(index: Any, carried: Any) -> Any:
        attended, best, total = carried
        span = _tile(index, tiling.keys)
        visible, keep = _masks(pattern, about_queries, _about_keys(pattern, span, 1))
        scores = jnp.where(visible, _dot(queries, key[span, :].T), MASKED_SCORE)
        new_best = jnp.maximum(best, scores.max(axis=1) * (scale * _LOG2_E))
        weights = jnp.exp2(scores * (scale * _LOG2_E) - new_best[:, None])
        decay = jnp.exp2(best - new_best)
        kept = weights if keep is None else jnp.where(keep, weights, 0)
        attended = attended * decay[:, None] + _dot(kept.astype(value.dtype), value[span, :])
        return attended, new_best, total * decay + weights.sum(axis=1)

    # The floor keeps a query that has seen no key yet clear of the rounding error in numbers as large as the mask's.
    floor = jnp.full(tiling.queries, MASKED_SCORE * scale / 2, jnp.float32)
    start = jnp.zeros(queries.shape, jnp.float32), floor, jnp.full(tiling.queries, 1e-30, jnp.float32)
    attended, best, total = jax.lax.fori_loop(0, key.shape[0] // tiling.keys, add_keys, start)
    output[at, :] = (attended * (pattern.boost / total)[:, None]).astype(output.dtype)
    log_totals[at] = best + jnp.log2(total)
    highest[at] = best / _LOG2_E


def _backward(
    pattern: Pattern,
    inputs: list[Any],
    query_grad: Any,
    key_grad: Any,
    value_grad: Any,
    running_query_grad: Any = None,
    *,
    scale: float,
    tiling: Tiling,
    interpret: bool,
) -> None:
    query, key, value, log_totals, means, output_grad = inputs
    dtype, key_tiles = query.dtype, key.shape[0] // tiling.keys

    def add_keys(index: Any, first: bool = False, last: bool = False) -> None:
        span = _tile(index, tiling.keys)
        keys, values, about_keys = key[span, :], value[span, :], _about_keys(pattern, span, 0)

        def add_queries(index: Any, sums: Any) -> Any:
            key_sum, value_sum = sums
            at = _tile(index, tiling.queries)
            queries, incoming = query[at, :], output_grad[at, :]
            visible, keep = _masks(pattern, _about_queries(pattern, at, 1), about_keys)
            weights = jnp.exp2(_dot(keys, queries.T) * (scale * _LOG2_E) - log_totals[at][None, :])  # [keys, queries]
            weights = jnp.where(visible, weights, 0)
            kept = weights if keep is None else jnp.where(keep, weights, 0)
            value_sum += _dot(kept.astype(dtype), incoming)
            score_grads = (kept * _dot(values, incoming.T) - weights * means[at][None, :]).astype(dtype)
            key_sum += _dot(score_grads, queries)
            query_sum = _dot(score_grads.T, keys)
            if not first:
                query_sum += running_query_grad[at, :]
            if last:
                query_grad[at, :] = (query_sum * (scale * pattern.boost)).astype(dtype)
            else:
                running_query_grad[at, :] = query_sum
            return key_sum, value_sum

        zeros = jnp.zeros(keys.shape, jnp.float32)
        key_sum, value_sum = jax.lax.fori_loop(0, query.shape[0] // tiling.queries, add_queries, (zeros, zeros))
        key_grad[span, :] = (key_sum * (scale * pattern.boost)).astype(dtype)
        value_grad[span, :] = (value_sum * pattern.boost).astype(dtype)
        if not (last or interpret):
            triton.debug_barrier()  # Another thread may read back the running sums that this one wrote.

    add_keys(0, first=True, last=key_tiles == 1)
    if key_tiles > 2:
        jax.lax.fori_loop(1, key_tiles - 1, lambda index, _: add_keys(index), None)
    if key_tiles > 1:
        add_keys(key_tiles - 1, last=True)


def _about_queries(pattern: Pattern, at: Any, axis: int) -> _Tokens:
    codes = None if pattern.query_codes is None else pattern.query_codes[at]
    return _along(axis, _Tokens(pattern.query_examples[at], pattern.query_places[at], codes))


def _about_keys(pattern: Pattern, span: Any, axis: int) -> _Tokens:
    codes = None if pattern.key_codes is None else pattern.key_codes[span]
    return _along(axis, _Tokens(pattern.key_examples[span], span.start + jnp.arange(span.size), codes))


def _along(axis: int, tokens: _Tokens) -> _Tokens:
    return jax.tree.map(lambda vector: jnp.expand_dims(vector, 1 - axis), tokens)


def _masks(pattern: Pattern, queries: _Tokens, keys: _Tokens) -> tuple[jax.Array, jax.Array | None]:
    """Which pairs are visible, and which survive dropout."""
    visible = pattern.visible(queries.examples == keys.examples, queries.places - keys.places)
    if queries.codes is None:
        return visible, None
    return visible, dropout.keep(queries.codes, keys.codes, pattern.rate)


def _tile(index: Any, size: int) -> Any:
    return pl.ds(index * size, size)


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _call(
    kernel: Any,
    tiling: Tiling,
    programs: int,
    pattern: Pattern,
    inputs: list[Any],
    outputs: list[Any],
    scale: float,
    interpret: bool,
) -> Any:
    """Runs `programs` copies of `kernel` on each head of each row. Neighbours share a head, and so the cache."""
    rows, _, heads, size = inputs[0].shape

    def spec(array: Any) -> pl.BlockSpec:
        if array.ndim == 4:  # [rows, length, heads, size]
            return pl.BlockSpec((None, array.shape[1], None, size), lambda part, row: (row, 0, part // programs, 0))
        if array.ndim == 3:  # [rows, heads, length]
            return pl.BlockSpec((None, None, array.shape[2]), lambda part, row: (row, part // programs, 0))
        return pl.BlockSpec((None, array.shape[1]), lambda part, row: (row, 0))

    settings = {"interpret": interpret} if kernel is _backward else {}
    return pl.pallas_call(
        functools.partial(kernel, scale=scale, tiling=tiling, **settings),
        out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs],
        grid=(heads * programs, rows),
        in_specs=jax.tree.map(spec, (pattern, inputs)),
        out_specs=[spec(array) for array in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name=f"attention{kernel.__name__}",
    )(pattern, inputs)
