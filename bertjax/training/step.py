"""One training step, as a pure function of the state, a batch and a few numbers from the host.

A step whose loss or gradient is not finite is *skipped*: it changes no weight and no moment, and is counted.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from bertjax.data.rows import ARRAYS
from bertjax.errors import UserError
from bertjax.model import axes, dropout
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.training import compiler_options, sharding, stability
from bertjax.training.loss import Loss, RowKeys, Sum, Sums, combine, reported
from bertjax.training.optimizer import Optimizer
from bertjax.training.state import Skips, State
from bertjax.training.step_cost import Workload

# Folded into a row's key for sampling. Dropout folds in only the numbers of layers, so the two never meet.
_SAMPLING = 2**31 - 1


class Controls(NamedTuple):
    """Passed in, not compiled in, so that one compilation serves every seed and schedule."""

    step: Any  # Steps done so far, skipped ones included.
    learning_rate: Any
    seed: Any
    requests: Any  # int32 [devices]: each host's wish to save or stop. All learn the largest from the step's metrics.

    @classmethod
    def of(cls, step: int, learning_rate: float, seed: int, requests: Any = None) -> "Controls":
        requests = np.zeros(1, np.int32) if requests is None else requests
        return cls(np.int32(step), np.float32(learning_rate), np.uint32(seed), requests)


@jax.tree_util.register_pytree_node_class
class Metrics:
    """Named scalars in one array, so that a step's metrics reach the host in one transfer."""

    def __init__(self, names: tuple[str, ...], values: Any):
        self.names = names
        self.values = values

    @classmethod
    def of(cls, scalars: dict[str, Any]) -> "Metrics":
        """The entries of a vector are named NAME/0, NAME/1 and so on."""
        names: list[str] = []
        for name, value in scalars.items():
            names += [f"{name}/{index}" for index in range(len(value))] if jnp.ndim(value) else [name]
        values = jnp.hstack([jnp.asarray(value, jnp.float32) for value in scalars.values()])
        return cls(tuple(names), axes.constrain(values))

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, np.asarray(self.values).tolist(), strict=True))

    def tree_flatten(self) -> tuple[tuple[Any], tuple[str, ...]]:
        return (self.values,), self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: tuple[Any]) -> "Metrics":
        return cls(names, *children)


Step = Callable[[State, Batch, Controls], tuple[State, Metrics]]


@functools.lru_cache(8)  # Phases of one shape, and runs in one process, then share a compilation.
def make_step(
    loss: Loss,
    optimizer: Optimizer,
    mesh: Mesh,
    dtype: str = "float32",
    accumulation: int = 1,
    by_layer: bool = False,
    overlaps_collectives: bool = False,
) -> Any:
    """A jitted `Step` that donates its state. Call it under `jax.set_mesh(mesh)`.

    `by_layer` is that of `sharding.working_copy`, and `overlaps_collectives` that of `Execution`.
    """
    if loss.couples_rows and loss.halves is None and accumulation > 1:
        raise UserError(f"accumulation={accumulation} would change a loss that compares a batch's rows. Set it to 1.")
    platform = mesh.devices.flat[0].platform

    def train_step(state: State, batch: Batch, controls: Controls) -> tuple[State, Metrics]:
        keys = row_keys(controls.seed, controls.step, rows=batch["input_ids"].shape[0])
        trained = sharding.working_copy(state.trained, mesh, dtype, by_layer)
        fixed = sharding.working_copy(state.frozen | state.constants, mesh, dtype)
        if accumulation == 1:
            grads, sums = _gradients(loss, mesh, trained, fixed, batch, keys)
        elif loss.couples_rows:
            grads, sums = _cached_gradients(loss, mesh, trained, fixed, batch, keys, accumulation)
        else:
            grads, sums = _accumulated_gradients(loss, mesh, trained, fixed, batch, keys, accumulation)

        def update() -> tuple[Params, dict[str, Params]]:
            done = controls.step - state.skips.total  # Bias correction counts only what the moments have seen.
            updated, moments, _ = optimizer.update(state.trained, grads, state.moments, done, controls.learning_rate)
            return updated, moments

        scalars = loss.metrics(sums) | {"grad_norm": optax.tree.norm(grads)}
        skip = ~(jnp.isfinite(scalars["loss"]) & jnp.isfinite(scalars["grad_norm"]))
        updated, moments = _unless(skip, update, (state.trained, state.moments), platform)
        skips = Skips(total=state.skips.total + skip, in_a_row=jnp.where(skip, state.skips.in_a_row + 1, 0))
        state = state._replace(trained=updated, moments=moments, skips=skips)
        state = jax.lax.with_sharding_constraint(state, sharding.tree_shardings(state, mesh))

        scalars |= stability.of_step(sums, grads) | {"skipped_steps": skips.total, "skipped_in_a_row": skips.in_a_row}
        return state, Metrics.of(scalars | _workload(batch)._asdict() | {"request": controls.requests.max()})

    options = compiler_options.for_step(mesh.devices.flat[0], overlaps_collectives)
    return jax.jit(train_step, donate_argnums=0, compiler_options=options)


def row_keys(seed: Any, step: Any, rows: int) -> RowKeys:
    keys = axes.constrain(dropout.row_keys(seed, step, rows), "batch")
    return RowKeys(dropout=keys, sampling=dropout.fold(keys, _SAMPLING))


def evaluate(
    loss: Loss, params: Params, rows: Mapping[str, np.ndarray], mesh: Mesh, batch_size: int
) -> dict[str, float]:
    """Returns the loss's metrics on held-out rows.

    Every host has all the `rows`. The last batch is filled with zeros, which must carry no weight.
    """
    count = len(rows["input_ids"])
    replicas = sharding.replicas(mesh.shape)
    batch_size = min(batch_size, math.ceil(count / replicas) * replicas)
    results: list[Sums] = []
    for start in range(0, count, batch_size):
        batch = {name: _filled(array[start : start + batch_size], batch_size) for name, array in rows.items()}
        on_devices = sharding.put_whole(batch, sharding.batch_sharding(mesh))
        results.append(_sums(loss, mesh, params, on_devices, np.int32(start)))
        jax.block_until_ready(results[-2:-1])  # One batch ahead keeps the devices busy; each further one holds memory.
    totals: Any = jax.tree.map(lambda *values: math.fsum(values), *jax.device_get(results))
    return {name: float(value) for name, value in loss.metrics(totals).items()}


def _unless(skip: jax.Array, update: Callable[[], Any], unchanged: Any, platform: str) -> Any:
    """`update()`, or `unchanged` if `skip`, in the way that lets the platform overwrite donated arrays in place.

    An accelerator fuses a select into the update, and a GPU would wait for its host at a branch. A CPU would copy the
    moments for a select, and branches for nothing.
    """
    if platform == "cpu":
        return jax.lax.cond(skip, lambda: unchanged, update)
    return jax.tree.map(functools.partial(jnp.where, skip), unchanged, update())


def _gradients(
    loss: Loss, mesh: Mesh, trained: Params, fixed: Params, batch: Batch, keys: RowKeys, whole: Sums | None = None
) -> tuple[Params, Sums]:
    """Returns a batch's gradients and sums.

    For a micro-batch, `whole` has the counts of the whole batch, so that the micro-batches' gradients add up.
    """

    def minimised(trained: Params) -> tuple[jax.Array, Sums]:
        sums = loss.sums(trained | fixed, batch, keys)
        counted = sums if whole is None else whole
        shares = {name: Sum(sums[name].total, counted[name].count) for name in sums if isinstance(sums[name], Sum)}
        return loss.minimised(shares), sums

    grads, sums = jax.grad(minimised, has_aux=True)(trained)
    return _as_stored(grads, mesh), sums


def _as_stored(grads: Params, mesh: Mesh) -> Params:
    """Returns gradients split as the weights are: summed in the working precision, then widened."""
    grads = jax.lax.with_sharding_constraint(grads, sharding.tree_shardings(grads, mesh))
    return jax.tree.map(lambda grad: grad.astype(jnp.float32), grads)


def _no_gradients(trained: Params, mesh: Mesh) -> Params:
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), trained)
    return jax.lax.with_sharding_constraint(zeros, sharding.tree_shardings(trained, mesh))


def _accumulated_gradients(
    loss: Loss, mesh: Mesh, trained: Params, fixed: Params, batch: Batch, keys: RowKeys, count: int
) -> tuple[Params, Sums]:
    # Only the counts of this call are used, so the compiler removes its forward pass.
    whole = loss.sums(trained | fixed, batch, keys._replace(dropout=None))

    def add_micro_batch(totals: tuple[Params, Sums], inputs: tuple[Batch, RowKeys]) -> tuple[Any, None]:
        micro_batch, micro_keys = inputs
        grads_so_far, sums_so_far = totals
        grads, sums = _gradients(loss, mesh, trained, fixed, micro_batch, micro_keys, whole)
        return (jax.tree.map(jnp.add, grads_so_far, grads), combine(sums_so_far, sums)), None

    no_sums = jax.tree.map(jnp.zeros_like, whole)
    micro_batches = jax.tree.map(lambda array: _split(array, count), (batch, keys))
    totals, _ = jax.lax.scan(add_micro_batch, (_no_gradients(trained, mesh), no_sums), micro_batches)
    return totals


def _cached_gradients(
    loss: Loss, mesh: Mesh, trained: Params, fixed: Params, batch: Batch, keys: RowKeys, count: int
) -> tuple[Params, Sums]:
    """The whole batch's gradient for a loss that couples rows, with one micro-batch's activations in memory at a time.

    A first trip through the micro-batches keeps only their outputs. The loss of all those gives each output its
    gradient, and a second trip passes that back to the weights. Both trips have the same keys, and so the same dropout.
    """
    halves = loss.halves
    assert halves
    by_row = {name: batch[name] for name in ARRAYS}
    micro_batches = jax.tree.map(lambda array: _split(array, count), (by_row, keys))

    def outputs_of(trained: Params, inputs: tuple[Batch, RowKeys]) -> jax.Array:
        micro_batch, micro_keys = inputs
        return halves.outputs(trained | fixed, micro_batch, micro_keys)

    def minimised(outputs: jax.Array) -> tuple[jax.Array, Sums]:
        sums = halves.sums(_join(outputs), batch)
        return loss.minimised(sums), sums

    def add_micro_batch(total: Params, scanned: tuple[Any, jax.Array]) -> tuple[Params, None]:
        inputs, output_grads = scanned
        _, pass_back = jax.vjp(lambda trained: outputs_of(trained, inputs), trained)
        (grads,) = pass_back(output_grads)
        return jax.tree.map(jnp.add, total, _as_stored(grads, mesh)), None

    outputs = jax.lax.map(functools.partial(outputs_of, trained), micro_batches)
    output_grads, sums = jax.grad(minimised, has_aux=True)(outputs)
    grads, _ = jax.lax.scan(add_micro_batch, _no_gradients(trained, mesh), (micro_batches, output_grads))
    return grads, sums


def _split(array: jax.Array, count: int) -> jax.Array:
    """[count, rows / count, ...], dealt out in turn so that every row stays on its device."""
    dealt = array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
    return axes.constrain(dealt, None, "batch")


def _join(dealt: jax.Array) -> jax.Array:
    """The reverse of `_split`."""
    array = dealt.swapaxes(0, 1).reshape(-1, *dealt.shape[2:])
    return axes.constrain(array, "batch")


def _workload(batch: Batch) -> Workload:
    is_real = batch["example_ids"] > 0
    odd_numbers = jnp.where(is_real, 2.0 * batch["position_ids"] + 1, 0)  # The first n of them sum to n squared.
    counts: Any = (
        is_real.sum(dtype=jnp.float32),
        odd_numbers.sum(),
        (batch["masked_weights"] > 0).sum() if "masked_weights" in batch else 0.0,
    )
    return Workload(*counts)


def _filled(rows: np.ndarray, count: int) -> np.ndarray:
    return np.pad(rows, [(0, count - len(rows)), (0, 0)])


@jax.jit(static_argnums=(0, 1))
def _sums(loss: Loss, mesh: Mesh, params: Params, batch: Batch, first_row: jax.Array) -> Sums:
    # A row's key follows from its number alone, so every evaluation samples alike, at any batch size.
    row_numbers = first_row + jnp.arange(batch["input_ids"].shape[0])
    keys = RowKeys(dropout=None, sampling=dropout.fold(0, row_numbers))
    sums = loss.sums(sharding.working_copy(params, mesh, "float32"), batch, keys)
    return jax.tree.map(axes.constrain, reported(sums))
