"""One training step, as a pure function of the state, a batch and a few numbers from the host."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bertjax.model import axes, dropout
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.training import sharding
from bertjax.training.optimizer import Optimizer

State = dict[str, Any]  # {"params": ..., "moments": ...}, and "frozen" for parameters that do not train.
Sums = dict[str, tuple[jax.Array, jax.Array]]

# (params, batch, dropout keys or None) -> {name: (sum, count)}. A count may depend on the batch alone.
# Training minimises the sum of the means whose names end in "loss"; the other entries are only reported.
Loss = Callable[[Params, Batch, jax.Array | None], Sums]

# Large products go to cuBLAS anyway, and searching for Triton's alternatives slows compilation.
_COMPILER_OPTIONS = {"gpu": {"xla_gpu_enable_triton_gemm": False}}


class Controls(NamedTuple):
    """Passed in, not compiled in, so that one compilation serves every seed and schedule."""

    step: Any  # Updates done so far.
    learning_rate: Any
    seed: Any
    requests: Any  # int32 [devices]; every host learns the largest through the step's metrics.

    @classmethod
    def of(cls, step: int, learning_rate: float, seed: int, requests: Any = None) -> "Controls":
        requests = np.zeros(1, np.int32) if requests is None else requests
        return cls(np.int32(step), np.float32(learning_rate), np.uint32(seed), requests)


@jax.tree_util.register_pytree_node_class
class Metrics:
    """Named scalars in one array, so that a step's metrics reach the host in one transfer."""

    def __init__(self, names: tuple[str, ...], values: Any):
        self.names, self.values = names, values

    def read(self) -> dict[str, float]:
        return dict(zip(self.names, np.asarray(self.values).tolist(), strict=True))

    def tree_flatten(self) -> tuple[tuple[Any], tuple[str, ...]]:
        return (self.values,), self.names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: tuple[Any]) -> "Metrics":
        return cls(names, *children)


Step = Callable[[State, Batch, Controls], tuple[State, Metrics]]


def state_shapes(params: Params, mesh: Mesh, frozen: tuple[str, ...] = ()) -> State:
    """The training state for parameters or their shapes, as `ShapeDtypeStruct`s with shardings.

    `frozen` names top-level parts of the model, such as "encoder", that get no gradient and no decay.
    """
    state = _arrange(params, frozen, lambda leaf: leaf)
    shardings = sharding.tree_shardings(state, mesh)
    return jax.tree.map(lambda leaf, to: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=to), state, shardings)


def new_state(params: Params, mesh: Mesh, frozen: tuple[str, ...] = ()) -> State:
    """The state at step 0 on the devices, from NumPy parameters."""
    state = _arrange(params, frozen, lambda leaf: np.broadcast_to(np.float32(0), leaf.shape))
    return sharding.put_whole(state, sharding.tree_shardings(state, mesh))


def all_params(state: State) -> Params:
    return state["params"] | state["frozen"]


def means(sums: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry's mean, and their total `loss`."""
    result = {name: total / (count + (count == 0)) for name, (total, count) in sums.items()}
    return result | {"loss": sum(value for name, value in result.items() if name.endswith("loss"))}


def make_step(loss: Loss, optimizer: Optimizer, mesh: Mesh, dtype: str = "float32", accumulation: int = 1) -> Any:
    """A jitted `Step` that donates its state. Call it under `jax.set_mesh(mesh)`."""

    def train_step(state: State, batch: Batch, controls: Controls) -> tuple[State, Metrics]:
        rows = batch["input_ids"].shape[0]
        keys = axes.constrain(dropout.row_keys(controls.seed, controls.step, rows), "batch")
        params, frozen = working_copy(state["params"], mesh, dtype), working_copy(state["frozen"], mesh, dtype)
        stored = sharding.tree_shardings(params, mesh)

        def gradients(batch: Batch, keys: jax.Array, counts: dict[str, jax.Array] | None) -> tuple[Params, Sums]:
            def objective(params: Params) -> tuple[jax.Array, Sums]:
                sums = loss(params | frozen, batch, keys)
                shares = sums if counts is None else {name: (sums[name][0], counts[name]) for name in sums}
                return means(shares)["loss"], sums

            grads, sums = jax.grad(objective, has_aux=True)(params)
            # Summed across devices in the working precision, then widened.
            grads = jax.lax.with_sharding_constraint(grads, stored)
            return jax.tree.map(lambda grad: grad.astype(jnp.float32), grads), sums

        if accumulation == 1:
            grads, sums = gradients(batch, keys, None)
        else:
            # Only the counts of this call are used, so the compiler removes its forward pass.
            whole = loss(params | frozen, batch, None)
            counts = {name: count for name, (_, count) in whole.items()}

            def accumulate(totals: Any, micro: Any) -> tuple[Any, None]:
                return jax.tree.map(jnp.add, totals, gradients(micro[0], micro[1], counts)), None

            zeros = jax.tree.map(jnp.zeros_like, (state["params"], whole))
            micro_batches = jax.tree.map(lambda array: _split(array, accumulation), (batch, keys))
            (grads, sums), _ = jax.lax.scan(accumulate, zeros, micro_batches)

        params, moments, norm = optimizer.update(
            state["params"], grads, state["moments"], controls.step, controls.learning_rate
        )
        state = state | {"params": params, "moments": moments}
        metrics = means(sums) | _work_done(batch) | {"grad_norm": norm, "request": controls.requests.max()}
        values = axes.constrain(jnp.stack([jnp.asarray(value, jnp.float32) for value in metrics.values()]))
        return jax.lax.with_sharding_constraint(state, sharding.tree_shardings(state, mesh)), Metrics(
            tuple(metrics), values
        )

    return jax.jit(train_step, donate_argnums=0, compiler_options=_COMPILER_OPTIONS.get(mesh.devices.flat[0].platform))


def working_copy(params: Params, mesh: Mesh, dtype: str) -> Params:
    """Parameters as the model reads them: the layers' kernels cast once, then gathered over the data axis."""

    def cast(path: Any, leaf: jax.Array) -> jax.Array:
        return leaf.astype(dtype) if leaf.ndim == 3 and path[-1].key == "kernel" else leaf

    def gather(leaf: jax.Array, stored: Any, read: Any) -> jax.Array:
        # The encoder runs its last layer apart. Gathered apart too, the other layers need no copy to be cut out.
        apart = leaf.ndim == 3 and len(leaf) > 1 and stored != read
        parts = [leaf[:-1], leaf[-1:]] if apart else [leaf]
        parts = jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(parts, stored), read)
        return jnp.concatenate(parts) if apart else parts[0]

    layouts = (sharding.tree_shardings(params, mesh, stored) for stored in (True, False))
    return jax.tree.map(gather, jax.tree.map_with_path(cast, params), *layouts)


def _arrange(params: Params, frozen: tuple[str, ...], zeros: Callable[[Any], Any]) -> State:
    trained = {name: part for name, part in params.items() if name not in frozen}
    moments = {moment: jax.tree.map(zeros, trained) for moment in ("mean", "variance")}
    return {"params": trained, "moments": moments, "frozen": {name: params[name] for name in frozen}}


def _split(array: jax.Array, parts: int) -> jax.Array:
    """[parts, rows / parts, ...], dealt out in turn so that every row stays on its device."""
    return axes.constrain(array.reshape(-1, parts, *array.shape[1:]).swapaxes(0, 1), None, "batch")


def _work_done(batch: Batch) -> dict[str, jax.Array]:
    """What `ModelConfig.training_flops` needs. The odd numbers below 2n sum to n squared."""
    real = batch["example_ids"] > 0
    return {
        "tokens": real.sum(dtype=jnp.float32),
        "token_pairs": jnp.where(real, 2.0 * batch["position_ids"] + 1, 0).sum(),
        "predictions": batch["masked_weights"].sum() if "masked_weights" in batch else jnp.zeros(()),
    }
