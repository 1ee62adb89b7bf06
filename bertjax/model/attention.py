"""Attention over packed rows. `plain` is the definition, and every kernel has to agree with it."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.kernels import fused_attention
from bertjax.model.layers import costly
from bertjax.model.pattern import HIDDEN_SCORE, Pattern

# Imported on first use, so that a JAX release without one of Pallas's backends loses only that kernel.
KERNELS = {"tpu": "bertjax.model.kernels.tpu_attention", "gpu": "bertjax.model.kernels.gpu_attention"}

_QUERY_BLOCK = 1024


def attend(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern, implementation: str) -> jax.Array:
    """query: [rows, queries, heads, size]; key, value: [rows, keys, heads, size]. The result is shaped as query."""
    if implementation != "plain":
        return fused_attention.attend(importlib.import_module(KERNELS[implementation]), query, key, value, pattern)
    if query.shape[1] > _QUERY_BLOCK:
        return _in_blocks(query, key, value, pattern)
    return plain(query, key, value, pattern)


@jax.custom_vjp
def plain(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> jax.Array:
    return _plain_forward(query, key, value, pattern)[0]


def _plain_forward(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> tuple[jax.Array, Any]:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) * query.shape[-1] ** -0.5
    visible = pattern.visible(
        pattern.query_examples[:, :, None] == pattern.key_examples[:, None, :],
        pattern.query_places[:, :, None] - jnp.arange(key.shape[1]),
    )
    scores = jnp.where(visible[:, None], scores, HIDDEN_SCORE)
    weights = jnp.exp(scores - costly(scores.max(-1))[..., None])
    weights = (weights * costly(1 / weights.sum(-1))[..., None]).astype(value.dtype)
    output = costly(jnp.einsum("bhqk,bkhd->bqhd", _drop(weights, pattern), value))
    return output, (query, key, value, pattern, weights, output)


def _plain_backward(saved: Any, output_grad: jax.Array) -> Any:
    query, key, value, pattern, weights, output = saved
    weight_grads = jnp.einsum("bqhd,bkhd->bhqk", output_grad, value, preferred_element_type=jnp.float32)
    # Softmax's gradient needs the weighted mean of `weight_grads`. It equals this sum over much smaller arrays.
    means = (output.astype(jnp.float32) * output_grad).sum(-1).mT[..., None]
    score_grads = (weights * (_drop(weight_grads, pattern) - means) * query.shape[-1] ** -0.5).astype(query.dtype)
    return (
        jnp.einsum("bhqk,bkhd->bqhd", score_grads, key),
        jnp.einsum("bhqk,bqhd->bkhd", score_grads, query),
        jnp.einsum("bhqk,bqhd->bkhd", _drop(weights, pattern), output_grad),
        None,
    )


plain.defvjp(_plain_forward, _plain_backward)


def _drop(weights: jax.Array, pattern: Pattern) -> jax.Array:
    if pattern.query_codes is None:
        return weights
    return dropout.drop(weights, pattern.query_codes, pattern.key_codes, pattern.rate)


def rotate(heads: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Rotary positions for [rows, length, heads, size], pairing each feature with the one half a head away."""
    size = heads.shape[-1]
    angles = positions[:, :, None, None] * (1 / theta ** (jnp.arange(0, size, 2, dtype=jnp.float32) / size))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def _in_blocks(query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> jax.Array:
    """`plain` on a block of queries at a time, recomputed in the backward pass, so that memory is linear in length."""
    queries = query.shape[1]

    def blocks(array: jax.Array, axis: int) -> jax.Array:
        padding = [(0, -queries % _QUERY_BLOCK if index == axis else 0) for index in range(array.ndim)]
        padded = jnp.pad(array, padding)
        return jnp.moveaxis(padded.reshape(*array.shape[:axis], -1, _QUERY_BLOCK, *array.shape[axis + 1 :]), axis, 0)

    @jax.checkpoint
    def one_block(block: tuple[jax.Array, dict[str, jax.Array]]) -> jax.Array:
        return plain(block[0], key, value, pattern.replace(**block[1]))

    fields = {"query_examples": blocks(pattern.query_examples, 1), "query_places": blocks(pattern.query_places, 1)}
    if pattern.query_codes is not None:
        fields["query_codes"] = blocks(pattern.query_codes, 2)
    outputs = jnp.moveaxis(jax.lax.map(one_block, (blocks(query, 1), fields)), 0, 1)
    return outputs.reshape(query.shape[0], -1, *query.shape[2:])[:, :queries]
