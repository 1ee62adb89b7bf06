"""Dropout, the residual sum and layer normalisation as one Pallas kernel for GPUs, and the norm's gradient as another.

XLA makes several kernels of each, and reads and writes about three times as many bytes.

`gain` is a token's 1 / standard deviation, and `unit` its values at mean 0 and variance 1, before scale and bias.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from bertjax.model import axes, dropout
from bertjax.model.kernels.fused_attention import launch
from bertjax.model.products import stored_for_backward

_TOKENS_AT_ONCE = 2
_TOKENS_PER_SUM = 32  # The backward kernel adds up this many tokens' parameter gradients, and XLA adds the rest.


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def of_sum(residual: Any, update: Any, codes: Any, scale: Any, bias: Any, rate: float, epsilon: float) -> jax.Array:
    """`layers.Norm.of_sum`."""
    normed, _ = _of_sum_forward(residual, update, codes, scale, bias, rate, epsilon)
    return normed


def _of_sum_forward(residual: Any, update: Any, codes: Any, scale: Any, bias: Any, rate: float, epsilon: float) -> Any:
    forward = functools.partial(launch, _forward, rate=rate, epsilon=epsilon)
    normed, unit, gain = map(stored_for_backward, _by_rows(forward, (residual, update, codes), (scale, bias)))
    return normed, (unit, gain, codes, scale)


def _of_sum_backward(rate: float, epsilon: float, saved: Any, grad: jax.Array) -> Any:
    unit, gain, codes, scale = saved
    sum_grad, scale_grads, bias_grads = _by_rows(functools.partial(launch, _backward), (unit, gain, grad), scale)
    update_grad = sum_grad if codes is None else dropout.drop(sum_grad, *codes, rate)
    return sum_grad, update_grad, None, scale_grads.sum(0), bias_grads.sum(0)


of_sum.defvjp(_of_sum_forward, _of_sum_backward)


def _by_rows(function: Callable[..., Any], split: Any, shared: Any) -> Any:
    """Calls `function` on each device, with its rows of `split` and all of `shared`."""
    if jax.sharding.get_abstract_mesh().size > 1:
        rows = axes.spec("batch")
        function = jax.shard_map(function, in_specs=(rows, axes.spec()), out_specs=rows, check_vma=False)
    return function(split, shared)


def _forward(inputs: Any, params: Any, *, rate: float, epsilon: float, interpret: bool) -> Any:
    residual, _, codes = inputs
    rows, length, width = residual.shape
    tokens, padded = math.gcd(length, _TOKENS_AT_ONCE), pl.next_power_of_2(width)

    def kernel(inputs: Any, params: Any, normed: Any, unit: Any, gains: Any) -> None:
        (residual, update, codes), (scale, bias) = inputs, params
        change = _load(update, width)
        if codes is not None:
            keep = dropout.keep(codes.lines[...][:, None], _load(codes.columns, width)[None, :], rate)
            change = jnp.where(keep, change * (1 / (1 - rate)), 0)
        total = _load(residual, width) + change
        centred = total - total.sum(axis=1, keepdims=True) / width
        if padded > width:
            centred = jnp.where(_inside(centred.shape, width), centred, 0)
        gain = jax.lax.rsqrt((centred * centred).sum(axis=1) / width + epsilon)
        gains[...] = gain
        _store(unit, centred * gain[:, None], width)
        _store(normed, centred * gain[:, None] * _load(scale, width)[None, :] + _load(bias, width)[None, :], width)

    matrix = pl.BlockSpec((None, tokens, padded), lambda part, row: (row, part, 0))
    by_token: Any = pl.BlockSpec((None, tokens), lambda part, row: (row, part))
    by_feature: Any = pl.BlockSpec((None, padded), lambda part, row: (row, 0))
    code_specs = None if codes is None else dropout.Codes(lines=by_token, columns=by_feature)
    vector = pl.BlockSpec((padded,), lambda part, row: (0,))
    values = jax.ShapeDtypeStruct((rows, length, width), residual.dtype)
    return pl.pallas_call(
        kernel,
        out_shape=(values, values, jax.ShapeDtypeStruct((rows, length), jnp.float32)),
        grid=(length // tokens, rows),
        in_specs=((matrix, matrix, code_specs), (vector, vector)),
        out_specs=(matrix, matrix, by_token),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="norm_forward",
    )(inputs, params)


def _backward(inputs: Any, scale: Any, *, interpret: bool) -> Any:
    unit, _, _ = inputs
    rows, length, width = unit.shape
    span, padded = math.gcd(rows * length, _TOKENS_PER_SUM), pl.next_power_of_2(width)
    tokens, programs = min(span, _TOKENS_AT_ONCE), rows * length // span

    def kernel(units: Any, gains: Any, grads: Any, scale: Any, sum_grads: Any, *param_grads: Any) -> None:
        scale = _load(scale, width)[None, :]

        def add_tokens(index: Any, sums: Any) -> Any:
            scale_sum, bias_sum = sums
            at = pl.ds(index * tokens, tokens)
            unit, grad = _load(units.at[at], width), _load(grads.at[at], width)
            scaled = grad * scale
            mean, along = (values.sum(axis=1, keepdims=True) / width for values in (scaled, scaled * unit))
            _store(sum_grads.at[at], (scaled - mean - unit * along) * gains[at][:, None], width)
            return scale_sum + grad * unit, bias_sum + grad

        zeros = jnp.zeros((tokens, padded), jnp.float32)
        sums = jax.lax.fori_loop(0, span // tokens, add_tokens, (zeros, zeros))
        for ref, total in zip(param_grads, sums, strict=True):
            _store(ref, total.sum(axis=0), width)

    matrix, vector = pl.BlockSpec((span, padded), lambda at: (at, 0)), pl.BlockSpec((None, padded), lambda at: (at, 0))
    sums = jax.ShapeDtypeStruct((programs, width), jnp.float32)
    sum_grad, *param_grads = pl.pallas_call(
        kernel,
        out_shape=(jax.ShapeDtypeStruct((rows * length, width), unit.dtype), sums, sums),
        grid=(programs,),
        in_specs=(matrix, pl.BlockSpec((span,), lambda at: (at,)), matrix, pl.BlockSpec((padded,), lambda at: (0,))),
        out_specs=(matrix, vector, vector),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="norm_backward",
    )(*(array.reshape(rows * length, *array.shape[2:]) for array in inputs), scale)
    return sum_grad.reshape(rows, length, width), *param_grads


def _inside(shape: tuple[int, ...], width: int) -> jax.Array:
    """Blocks are a power of two wide, so they may reach past the end of a line."""
    return jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) < width


def _load(ref: Any, width: int) -> jax.Array:
    values = ref[...] if ref.shape[-1] == width else triton.load(ref, mask=_inside(ref.shape, width), other=0)
    return values if values.dtype == jnp.int32 else values.astype(jnp.float32)


def _store(ref: Any, values: jax.Array, width: int) -> None:
    triton.store(ref, values.astype(ref.dtype), mask=None if ref.shape[-1] == width else _inside(ref.shape, width))
