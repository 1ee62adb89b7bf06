"""Matrix products in the form that each platform runs fastest, and which of them the backward pass is given."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

SAVE_COSTLY = jax.checkpoint_policies.save_only_these_names("costly")


def einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """`jnp.einsum` of two arrays of one dtype, for the inside of a hand-written gradient."""
    plain = functools.partial(jnp.einsum, subscripts)
    if left.dtype == jnp.float32:
        return plain(left, right)

    def through_float32(left: jax.Array, right: jax.Array) -> jax.Array:
        """XLA uses a processor's bfloat16 units only for a product whose result is float32."""
        return plain(left, right, preferred_element_type=jnp.float32).astype(left.dtype)

    return jax.lax.platform_dependent(left, right, cpu=through_float32, default=plain)


def dense_product(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """[..., in] times [in, out]."""
    if inputs.dtype != jnp.float32:
        return _narrow_dense(inputs, kernel)
    return jnp.dot(_as_matrix(inputs), kernel).reshape(*inputs.shape[:-1], -1)


def stored_for_backward(values: jax.Array) -> jax.Array:
    """Marks `values` as worth storing."""
    return checkpoint_name(values, "costly")


@jax.custom_vjp
def _narrow_dense(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    return einsum("...i,io->...o", inputs, kernel)


def _narrow_dense_backward(saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs, kernel = saved
    kernel_grad = jax.lax.platform_dependent(
        inputs,
        grad,
        cpu=lambda inputs, grad: einsum("ti,to->io", _as_matrix(inputs), _as_matrix(grad)),
        default=functools.partial(jnp.einsum, "...i,...o->io"),
    )
    return einsum("...o,io->...i", grad, kernel), kernel_grad


def _narrow_dense_forward(inputs: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    return _narrow_dense(inputs, kernel), (inputs, kernel)


_narrow_dense.defvjp(_narrow_dense_forward, _narrow_dense_backward)


def _as_matrix(values: jax.Array) -> jax.Array:
    """Flattens the leading axes. On a CPU, a kernel's gradient that is summed over two runs at half speed."""
    return values.reshape(-1, values.shape[-1])
