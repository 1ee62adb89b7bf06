"""Attention over packed rows. `plain` is the definition, and every faster route has to agree with it.

A query is [rows, queries, heads, size], and so is the result. Keys and values are [rows, keys, heads, size].
A bias is added to the scaled scores. It is [rows, heads, queries, keys], or broadcasts to that.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model import products
from bertjax.model.kernels import cpu_attention, cudnn_attention, fused_attention
from bertjax.model.pattern import Pattern, attend_in_bands, bands_pay
from bertjax.model.products import stored_for_backward

# Imported on first use, so that a JAX release without one of Pallas's backends loses only that kernel.
KERNELS = {"tpu": "bertjax.model.kernels.tpu_attention", "gpu": "bertjax.model.kernels.gpu_attention"}
_TPU_KERNEL_FOR_LONG_ROWS = "bertjax.model.kernels.tpu_tiled_attention"
DROPOUT_APART = "apart"  # Plain attention, in which dropout is kept out of the products.
CUDNN = "cudnn"
IN_TILES = "tiles"  # `cpu_attention` for rows of `TILED_FROM` tokens or more, and otherwise plain attention.
TILED_FROM = 1024  # Below it the tiles gain nothing, and take longer to compile.
_QUERY_BLOCK = 1024


def plain(
    query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, bias: jax.Array | None = None
) -> jax.Array:
    """softmax(query key / sqrt(size) + bias) value, with dropout on the probabilities. JAX derives its gradient."""
    weights = probabilities(query, key, pattern, bias).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", pattern.drop(weights), value)


def probabilities(query: jax.Array, key: jax.Array, pattern: Pattern, bias: jax.Array | None = None) -> jax.Array:
    """Float32 [rows, heads, queries, keys], before dropout."""
    return jax.nn.softmax(_scores(query, key, pattern, bias))


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    pattern: Pattern,
    implementation: str,
    bias: jax.Array | None = None,
) -> jax.Array:
    """What `plain` gives, by a faster route.

    `implementation` is "plain", `DROPOUT_APART` or `IN_TILES`, which can do everything; or `CUDNN` or one of
    `KERNELS`, which decline what they cannot do with a `NotImplementedError`.
    """
    output, _ = attend_with_highest(query, key, value, pattern, implementation, bias)
    return output


def attend_with_highest(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    pattern: Pattern,
    implementation: str,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`attend`, and each query's highest score: float32 [rows, queries, heads], with no gradient."""
    if bias is not None and implementation in (*KERNELS, CUDNN):
        raise NotImplementedError(f"The {implementation} attention kernel cannot add a bias to the scores.")
    if bias is None and bands_pay(pattern) and implementation != "gpu":  # That kernel skips as much, with no copies.
        attend_rows = functools.partial(attend_with_highest, implementation=implementation)
        return attend_in_bands(attend_rows, query, key, value, pattern)
    if implementation == CUDNN:
        return cudnn_attention.attend(query, key, value, pattern)
    if implementation in KERNELS:
        kernel = _kernel(implementation, queries=query.shape[1], keys=key.shape[1])
        return fused_attention.attend(kernel, query, key, value, pattern)
    if implementation == IN_TILES and bias is None and key.shape[1] >= TILED_FROM:
        return fused_attention.attend(cpu_attention, query, key, value, pattern)
    route = _in_blocks if query.shape[1] > _QUERY_BLOCK else _at_once
    return route(query, key, value, pattern, bias, apart=implementation == DROPOUT_APART)


def rotate(heads: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Rotary positions for [rows, length, heads, size], pairing each feature with the one half a head away."""
    size = heads.shape[-1]
    frequencies = 1 / theta ** (jnp.arange(0, size, 2, dtype=jnp.float32) / size)
    angles = positions[:, :, None, None] * frequencies
    # Without the barrier the compiler computes both again for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    first, second = jnp.split(heads, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(heads.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def with_fast_gradient(
    query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, apart: bool = False
) -> Any:
    """`plain` with a hand-written gradient, which passes over the [queries, keys] matrices fewer times.

    It takes no bias. It gives the derived gradient as long as none arrives at a query that sees no key, as padding may.
    A compiler may fuse dropout into the matmuls that read its result, which by a TPU compiler's own estimate slows them
    threefold. `apart` makes it a pass of its own.
    """
    outputs, _ = _forward(query, key, value, pattern, apart)
    return outputs


def _backward(apart: bool, saved: Any, grads: Any) -> Any:
    output_grad, _ = grads
    query, key, value, pattern, probabilities, output = saved
    scale = query.shape[-1] ** -0.5
    dropped_grads = jnp.einsum("bqhd,bkhd->bhqk", output_grad, value, preferred_element_type=jnp.float32)

    # Softmax's gradient needs each query's mean of `probability_grads`, weighted by the probabilities.
    # That equals this sum over much smaller arrays.
    means = (output.astype(jnp.float32) * output_grad).sum(-1).mT[..., None]
    probability_grads = pattern.drop(dropped_grads)
    score_grads = (probabilities * (probability_grads - means) * scale).astype(query.dtype)
    score_grads, dropped = _finished((score_grads, pattern.drop(probabilities)), apart)

    query_grad = products.einsum("bhqk,bkhd->bqhd", score_grads, key)
    key_grad = products.einsum("bhqk,bqhd->bkhd", score_grads, query)
    value_grad = products.einsum("bhqk,bqhd->bkhd", dropped, output_grad)
    return query_grad, key_grad, value_grad, None


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, apart: bool) -> tuple[Any, Any]:
    scale = query.shape[-1] ** -0.5
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) * scale
    scores = pattern.mask(scores)

    # Softmax is written out so that a scanned layer can store its two reductions.
    highest = stored_for_backward(scores.max(-1))
    exponentials = jnp.exp(scores - highest[..., None])
    reciprocal = stored_for_backward(1 / exponentials.sum(-1))
    probabilities = (exponentials * reciprocal[..., None]).astype(value.dtype)

    dropped = _finished(pattern.drop(probabilities), apart)
    output = stored_for_backward(products.einsum("bhqk,bkhd->bqhd", dropped, value))
    return (output, highest_scores(scores)), (query, key, value, pattern, probabilities, output)


with_fast_gradient.defvjp(_forward, _backward)


def highest_scores(scores: jax.Array) -> jax.Array:
    """Returns each query's highest score, [rows, queries, heads], from [rows, heads, queries, keys].

    An accelerator's compiler takes it from the softmax's own maximum, at no cost. With a second use of that one, a CPU
    would no longer run the softmax as one routine, and would round differently. So there it is written as a minimum.
    """
    scores = jax.lax.stop_gradient(scores)
    highest = jax.lax.platform_dependent(cpu=lambda: -(-scores).min(-1), default=lambda: scores.max(-1))
    return highest.mT


def _scores(query: jax.Array, key: jax.Array, pattern: Pattern, bias: jax.Array | None) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    scores *= query.shape[-1] ** -0.5
    if bias is not None:
        scores += bias
    return pattern.mask(scores)


def _kernel(name: str, queries: int, keys: int) -> ModuleType:
    kernel = importlib.import_module(KERNELS[name])
    if name == "tpu" and not kernel.holds(queries, keys):
        return importlib.import_module(_TPU_KERNEL_FOR_LONG_ROWS)
    return kernel


def _at_once(
    query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, bias: jax.Array | None, apart: bool
) -> tuple[jax.Array, jax.Array]:
    if bias is None:
        return with_fast_gradient(query, key, value, pattern, apart)
    # The hand-written gradient has no term for a bias. The compiler computes these scores and `plain`'s only once.
    highest = highest_scores(_scores(query, key, pattern, bias))
    return plain(query, key, value, pattern, bias), highest


def _in_blocks(
    query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, bias: jax.Array | None, apart: bool
) -> tuple[jax.Array, jax.Array]:
    """A block of queries at a time, recomputed in the backward pass, so that the scores' memory is linear in length."""
    rows, queries, _, _ = query.shape
    if bias is not None:
        bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, (1, 1, queries, 1)))

    @jax.checkpoint
    def attend_block(block: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        block_pattern = pattern.replace(
            query_examples=block["query_examples"], query_places=block["query_places"], query_codes=block["query_codes"]
        )
        return _at_once(block["query"], key, value, block_pattern, block["bias"], apart)

    blocks = {
        "query": _split_queries(query, axis=1),
        "query_examples": _split_queries(pattern.query_examples, axis=1),
        "query_places": _split_queries(pattern.query_places, axis=1),
        "query_codes": _split_queries(pattern.query_codes, axis=2),
        "bias": _split_queries(bias, axis=2),
    }

    def join(by_block: jax.Array) -> jax.Array:  # [blocks, rows, queries of a block, ...]
        return jnp.moveaxis(by_block, 0, 1).reshape(rows, -1, *by_block.shape[3:])[:, :queries]

    return jax.tree.map(join, jax.lax.map(attend_block, blocks))


def _split_queries(array: jax.Array | None, axis: int) -> jax.Array | None:
    """Pads the queries' axis to whole blocks, and gives the blocks a new first axis."""
    if array is None:
        return None
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % _QUERY_BLOCK)
    shape = (*array.shape[:axis], -1, _QUERY_BLOCK, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def _finished(arrays: Any, apart: bool) -> Any:
    return jax.lax.optimization_barrier(arrays) if apart else arrays
