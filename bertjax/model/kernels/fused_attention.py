"""What the attention kernels share: splitting over the mesh, padding to whole tiles, and the gradient rule.

A kernel is a module with `padded_shape`, `forward` and `backward`. It sees one device's rows and heads. On a CPU an
accelerator's runs in Pallas's interpreter, which is slow and meant for tests. Padding gets a finite output that need
not be plain attention's.

In the kernels, `weights` are the attention probabilities or a multiple of them, and `log_totals` [rows, heads,
queries] is the log of each query's softmax denominator. `highest`, of that shape too, is each query's highest score.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bertjax.model import axes
from bertjax.model.pattern import Pattern
from bertjax.model.products import stored_for_backward


def attend(kernel: ModuleType, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    """What `attention.attend_with_highest` gives."""
    return on_each_device(functools.partial(_padded, kernel), query, key, value, pattern)


def on_each_device(local: Any, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    """Calls `local` with each device's own rows and heads."""
    if jax.sharding.get_abstract_mesh().size > 1:
        by_head = axes.spec("batch", None, "heads")
        in_specs = (by_head, by_head, by_head, jax.tree.map(_pattern_spec, pattern))
        local = jax.shard_map(local, in_specs=in_specs, out_specs=by_head, check_vma=False)
    return local(query, key, value, pattern)


def _pattern_spec(field: jax.Array) -> PartitionSpec:
    has_heads = field.ndim == 3
    return axes.spec("batch", "heads") if has_heads else axes.spec("batch")


def _padded(kernel: ModuleType, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    rows, real_queries, real_heads, real_size = query.shape
    queries, keys, heads, size = kernel.padded_shape(real_queries, key.shape[1], real_heads, real_size)

    def pad(array: Any, *shape: int, fill: int = 0) -> Any:
        if array is None:
            return None
        widths = [(0, wanted - present) for wanted, present in zip((rows, *shape), array.shape, strict=True)]
        return jnp.pad(array, widths, constant_values=fill)

    # Padding sees nothing here. If it saw the first example, no tile between the two could be skipped.
    is_real = jnp.take_along_axis(pattern.key_examples, pattern.query_places, axis=1, mode="promise_in_bounds") > 0
    key_examples = jnp.where(pattern.key_examples > 0, pattern.key_examples, -1)
    pattern = pattern.replace(
        query_examples=pad(jnp.where(is_real, pattern.query_examples, 0), queries),
        query_places=pad(pattern.query_places, queries),
        key_examples=pad(key_examples, keys, fill=-1),  # Of no example, so no query sees them.
        query_codes=pad(pattern.query_codes, heads, queries),
        key_codes=pad(pattern.key_codes, heads, keys),
    )
    query = pad(query, queries, heads, size)
    key = pad(key, keys, heads, size)
    value = pad(value, keys, heads, size)
    output, highest = _fused(kernel, real_size**-0.5, query, key, value, pattern)
    return output[:, :real_queries, :real_heads, :real_size], highest[:, :real_heads, :real_queries].mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(kernel: ModuleType, scale: float, *inputs: Any) -> Any:
    outputs, _ = _forward(kernel, scale, *inputs)
    return outputs


def _forward(kernel: ModuleType, scale: float, *inputs: Any) -> tuple[Any, Any]:
    """Besides its inputs and output, the backward pass needs only `log_totals`."""
    output, log_totals, highest = launch(kernel.forward, *inputs, scale=scale)
    # Stored with its heads side by side, which is how the kernel writes it and the next product reads it.
    output = stored_for_backward(output.reshape(*output.shape[:2], -1)).reshape(output.shape)
    return (output, highest), (*inputs, output, stored_for_backward(log_totals))


def _backward(kernel: ModuleType, scale: float, saved: Any, grads: Any) -> Any:
    output_grad, _ = grads
    return *launch(kernel.backward, *saved, output_grad, scale=scale), None


_fused.defvjp(_forward, _backward)


def launch(function: Callable[..., Any], *arrays: Any, **settings: float) -> Any:
    """Calls a function that wraps a Pallas kernel, with `interpret` set when it is compiled for a CPU."""
    return _launch(function, tuple(settings.items()), *arrays)


@jax.jit(static_argnums=(0, 1))  # So that unrolled layers trace a kernel once.
def _launch(function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
    interpreted = functools.partial(function, **dict(settings), interpret=True)
    compiled = functools.partial(function, **dict(settings), interpret=False)
    return jax.lax.platform_dependent(*arrays, cpu=interpreted, default=compiled)
