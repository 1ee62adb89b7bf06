"""Checks training steps: a small model's against the host's CPU, and the config's own against `plan`'s estimates."""

import math
import tempfile
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.checking import devices, results
from bertjax.checking.results import FAIL, PASS, SKIPPED, WARN, CheckContext, CheckResult, ConfiguredRun
from bertjax.data.sampling.tfrecords import Records
from bertjax.model import axes, parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS
from bertjax.model.heads import PreTraining
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.planning import ASSUMED_MFU, compiling
from bertjax.pretraining import placement, recipe, suitability
from bertjax.pretraining.inputs import open_inputs, suited_to_corpus
from bertjax.pretraining.placement import Placement
from bertjax.pretraining.recipe import Phase
from bertjax.system import files, hardware, hosts
from bertjax.training import interruptions, sharding, state, step
from bertjax.training.loss import Loss, RowKeys, Sums, cross_entropy
from bertjax.training.optimizer import Optimizer
from bertjax.training.workdir import Workdir

_GIB = 2**30
_LONGEST_STEP_SECONDS = 20  # At the devices' peak. A longer one is not tried.
_TIMED_SECONDS = 5
_MOST_TIMED_STEPS = 20
_NEARLY_FULL = 0.95  # Of a device's memory.
MODEL = ModelConfig(vocab_size=256, hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
_LENGTH, _PREDICTIONS, _FEWEST_ROWS = 32, 8, 8
_STEPS = 3
# With so large an epsilon an update follows its gradient's size. Otherwise Adam would magnify rounding errors.
_OPTIMIZER = Optimizer(epsilon=0.01, weight_decay=0.0)
_LEARNING_RATE = 0.01
# Relative errors, with room for bfloat16. A gradient that lacks one device of eight is several times further off.
_LOSS_TOLERANCE = 0.01
_UPDATE_TOLERANCE = 0.05


class _Measured(NamedTuple):
    memory: float  # Bytes on a device, by the compiler's count.
    seconds: float
    is_finite: bool


def check_config(context: CheckContext) -> CheckResult:
    """Does what `train` does before it writes anything."""
    settings, workdir = context.request.settings, context.request.workdir
    assert settings is not None and workdir is not None
    opened = []

    def open_here() -> int | None:
        inputs = open_inputs(settings, Workdir(files.path(workdir)), weights=False)
        inputs = suited_to_corpus(inputs, jax.device_count())
        opened.append(inputs)
        return Records(inputs.sources).length if inputs.holds_records() else None

    records_length, *_ = hosts.each(open_here)  # So that one host's error reaches all.
    (inputs,) = opened
    run_recipe = recipe.build(inputs.settings, inputs.model, records_length)
    suitability.check_known_corpus(inputs.settings, run_recipe)
    placement = Placement.here(settings.run, run_recipe)
    context.own_run = ConfiguredRun(inputs, run_recipe, placement)
    return CheckResult(PASS, f"Its inputs open, and its batch splits over the mesh: {placement.describe_mesh()}.")


def check_step(context: CheckContext) -> CheckResult:
    own = context.own_run
    assert own is not None
    placement = own.placement
    peak_flops = hosts.first(lambda: hardware.peak_flops(placement.mesh, placement.execution.dtype))
    by_phase = []
    for phase in own.recipe.phases:
        title = f"Phase {phase.number}, {phase.batch_size:,} rows of {phase.rows.length}:"
        least_seconds = phase.step_flops() / peak_flops
        if least_seconds > _LONGEST_STEP_SECONDS:
            advice = "Use faster devices, or a smaller --config.batch_size."
            found = CheckResult(WARN, f"not tried, since a step would take over {least_seconds:,.0f} seconds. {advice}")
        else:
            measured = _measure(own, phase)
            context.step_seconds[phase.number] = measured.seconds
            found = _judge(measured, phase, placement, peak_flops)
        by_phase.append(found._replace(detail=f"{title} {found.detail}"))
    return results.together(by_phase)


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
    batch = placement.synthetic_batch(shapes, _FEWEST_ROWS + -_FEWEST_ROWS % mesh.size, MODEL.vocab_size)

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


def _measure(own: ConfiguredRun, phase: Phase) -> _Measured:
    """Steps on one batch of random tokens, from random weights."""
    mesh, objective, seed = own.placement.mesh, phase.objective, own.inputs.settings.run.seed
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(mesh):
        train_step = own.placement.make_step(phase, attention_record=files.path(folder) / "attention.json")
        current = state.initial(objective.initial_params(None, seed), mesh, constants=objective.constants)
        rows = len(sharding.local_rows(mesh, phase.batch_size))
        batch = sharding.put_local_rows(
            placement.synthetic_batch(phase.rows.shapes(), rows, phase.model.vocab_size), mesh
        )
        no_request = interruptions.requests_on(mesh)[interruptions.HostRequest.NONE]
        # A rate of 0 costs the same, and without a warm-up any other might blow up.
        controls = step.Controls.of(phase.start, 0.0, seed, no_request)
        compiled = train_step.lower(current, batch, controls).compile()

        def time_steps(count: int) -> tuple[float, dict[str, float]]:
            nonlocal current
            start = time.perf_counter()
            for _ in range(count):
                current, metrics = compiled(current, batch, controls)
            last = metrics.read()
            return (time.perf_counter() - start) / count, last

        time_steps(1)  # It includes loading the program.
        seconds, last = time_steps(1)
        count = hosts.first(lambda: min(int(_TIMED_SECONDS / seconds), _MOST_TIMED_STEPS))
        if count > 1:
            seconds, last = time_steps(count)
    return _Measured(compiling.memory(compiled), seconds, math.isfinite(last["loss"] + last["grad_norm"]))


def _judge(measured: _Measured, phase: Phase, placement: Placement, peak_flops: float) -> CheckResult:
    if not measured.is_finite:
        advice = "Try --config.precision=float32 or --config.attention=plain, and please report this."
        return CheckResult(FAIL, f"the loss or its gradient is not finite. {advice}")

    device = placement.mesh.local_devices[0]
    device_bytes = hardware.memory(device)
    planned_bytes = phase.step_bytes(placement.execution, placement.mesh.shape, placement.accumulation[phase.number])
    tokens_per_second = phase.batch_size * phase.rows.length / measured.seconds
    mfu = phase.step_flops() / measured.seconds / peak_flops
    detail = (
        f"{measured.memory / _GIB:.2f} of a device's {device_bytes / _GIB:.1f} GiB, {tokens_per_second:,.0f} tokens/s, "
        f"MFU {mfu:.1%}. `plan` estimates {planned_bytes / _GIB:.2f} GiB, and "
        f"{tokens_per_second * ASSUMED_MFU / mfu:,.0f} tokens/s at the MFU of {ASSUMED_MFU:.0%} that it assumes."
    )
    if measured.memory > _NEARLY_FULL * device_bytes:
        return CheckResult(WARN, f"{detail} Memory is nearly full; raise --config.accumulation.")
    if device.platform != "cpu" and mfu < ASSUMED_MFU / 2:
        return CheckResult(
            WARN, f"{detail} Give `plan` --mfu={mfu:.2g} for the hours; more rows a device may be faster."
        )
    return CheckResult(PASS, detail)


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
