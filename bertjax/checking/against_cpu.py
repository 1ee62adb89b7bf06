"""Checks a few steps of a small model on the devices against the host's CPU. It needs only JAX, Flax and Optax."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.checking import devices
from bertjax.checking.results import FAIL, PASS, SKIPPED, CheckContext, CheckResult
from bertjax.model import axes, parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS
from bertjax.model.heads import PreTraining
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.system import hardware
from bertjax.training import autotune, sharding, state, step
from bertjax.training.loss import Loss, RowKeys, Sums, cross_entropy
from bertjax.training.optimizer import Optimizer

MODEL = ModelConfig(vocab_size=256, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
_LENGTH, _PREDICTIONS, _FEWEST_ROWS = 32, 8, 8
_STEPS = 3
# With so large an epsilon an update follows its gradient's size. Otherwise Adam would magnify rounding errors.
_OPTIMIZER = Optimizer(epsilon=0.01, weight_decay=0.0)
_LEARNING_RATE = 0.01
# Relative errors, with room for bfloat16. A gradient that lacks one device of eight is several times further off.
_LOSS_TOLERANCE = 0.01
_UPDATE_TOLERANCE = 0.05


class _Outcome(NamedTuple):
    losses: np.ndarray  # Of each step.
    update: np.ndarray  # How far each parameter has moved in all.


def initial_params() -> Params:
    return parameters.initialize(parameters.pretraining_shapes(MODEL, next_sentence=False), MODEL, seed=0)


def check_against_cpu(context: CheckContext) -> CheckResult:
    mesh = devices.whole_mesh()
    platform = mesh.local_devices[0].platform
    if platform == "cpu" and mesh.size == 1:
        return CheckResult(SKIPPED, "The only device is the CPU itself.")
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return CheckResult(SKIPPED, "JAX_PLATFORMS hides the CPU. Unset it, or add `,cpu` to it.")

    shapes: dict[str, tuple[int, type]] = dict.fromkeys(INPUTS, (_LENGTH, np.int32))
    shapes |= dict.fromkeys(("masked_positions", "masked_ids"), (_PREDICTIONS, np.int32))
    shapes["masked_weights"] = (_PREDICTIONS, np.float32)
    batch = autotune.synthetic_batch(shapes, _FEWEST_ROWS + -_FEWEST_ROWS % mesh.size, MODEL.vocab_size)

    execution = Execution.on(platform, hardware.precision_on(platform))
    found = _train(batch, mesh, execution)
    expected = _train(batch, sharding.make_mesh(dict.fromkeys(axes.MESH_AXES, 1), [cpu]), Execution.on("cpu"))
    loss_error = _relative_error(found.losses, expected.losses)
    update_error = _relative_error(found.update, expected.update)
    detail = (
        f"{_STEPS} steps in {execution.dtype} on {mesh.size} device(s) differ from float32 on one CPU by "
        f"{loss_error:.1e} in the loss and {update_error:.1e} in the update."
    )
    if loss_error <= _LOSS_TOLERANCE and update_error <= _UPDATE_TOLERANCE:
        return CheckResult(PASS, detail)
    allowed = f"{_LOSS_TOLERANCE} and {_UPDATE_TOLERANCE} are allowed"
    return CheckResult(FAIL, f"{detail} Only {allowed}. Try another machine or release of JAX, and please report this.")


def _train(rows: dict[str, np.ndarray], mesh: Mesh, execution: Execution) -> _Outcome:
    start = initial_params()
    train_step = step.make_step(_loss(execution), _OPTIMIZER, mesh, execution.dtype)
    losses = []
    with jax.set_mesh(mesh):
        current = state.initial(start, mesh)
        batch = sharding.put_whole(rows, sharding.batch_sharding(mesh))
        for index in range(_STEPS):
            current, metrics = train_step(current, batch, step.Controls.of(index, _LEARNING_RATE, seed=0))
            losses.append(metrics.read()["loss"])
        end = sharding.fetch(current.trained)
    return _Outcome(np.array(losses), _as_vector(end) - _as_vector(start))


def _loss(execution: Execution) -> Loss:
    """The masked-LM loss. The objective's own module needs the packages that read corpora."""
    network = PreTraining(MODEL, execution)

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        logits: Any = network.apply({"params": params}, batch, keys.dropout)
        return cross_entropy(logits["masked_lm"], batch["masked_ids"], batch["masked_weights"], "masked_lm_")

    return Loss(sums, {"masked_lm_loss": 1.0})


def _as_vector(params: Params) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
