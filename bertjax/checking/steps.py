"""Checks a config: that its inputs open, and that its step runs as `plan` estimates."""

import math
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from bertjax.checking import results
from bertjax.checking.results import FAIL, PASS, WARN, CheckContext, CheckResult, ConfiguredRun
from bertjax.data.sampling.tfrecords import Records
from bertjax.model.config import Execution
from bertjax.planning import ASSUMED_MFU, compiling
from bertjax.pretraining import alternatives, recipe, suitability
from bertjax.pretraining.alternatives import Alternative
from bertjax.pretraining.inputs import open_inputs, suited_to_corpus
from bertjax.pretraining.placement import Placement
from bertjax.pretraining.recipe import Phase
from bertjax.system import files, hardware, hosts
from bertjax.training import autotune, interruptions, sharding, state, step
from bertjax.training.workdir import Workdir

_GIB = 2**30
_LONGEST_STEP_SECONDS = 20  # At the devices' peak. A longer one is not tried.
_TIMED_SECONDS = 5
_MOST_TIMED_STEPS = 20
_NEARLY_FULL = 0.95  # Of a device's memory.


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
            with tempfile.TemporaryDirectory() as folder, jax.set_mesh(placement.mesh):
                record = files.path(folder) / "attention.json"
                execution = placement.choose_execution(phase, record, tries_alternatives=False)
            measured = _measure(own, phase, execution)
            context.step_seconds[phase.number] = measured.seconds
            found = _judge(measured, phase, placement, execution, peak_flops)
            for alternative in alternatives.for_a_tpu(placement.mesh):
                compared = _compare(alternative, own, phase, execution, measured.seconds)
                found = found._replace(detail=f"{found.detail} {compared}")
        by_phase.append(found._replace(detail=f"{title} {found.detail}"))
    return results.together(by_phase)


def _compare(alternative: Alternative, own: ConfiguredRun, phase: Phase, execution: Execution, seconds: float) -> str:
    """Times the step with the alternative. It takes `seconds` without."""
    try:
        measured = _measure(own, phase, alternative.applied_to(execution), alternatives.compile_or_refuse)
        other = f"{1e3 * measured.seconds:,.1f} ms"
    except alternatives.Refused as refusal:
        other = f"is refused by the compiler ({refusal})"
    return (
        f"{alternative.subject.capitalize()}: {alternative.usual} {1e3 * seconds:,.1f} ms, {alternative.other} {other}."
    )


def _measure(
    own: ConfiguredRun, phase: Phase, execution: Execution, compile: Callable[[Any], Any] = jax.stages.Lowered.compile
) -> _Measured:
    """Steps on one batch of random tokens, from random weights."""
    mesh, objective, seed = own.placement.mesh, phase.objective, own.inputs.settings.run.seed
    with jax.set_mesh(mesh):
        train_step = own.placement.step_with(phase, execution)
        current = state.initial(objective.initial_params(None, seed), mesh, constants=objective.constants)
        rows = len(sharding.local_rows(mesh, phase.batch_size))
        batch = sharding.put_local_rows(
            autotune.synthetic_batch(phase.rows.shapes(), rows, phase.model.vocab_size), mesh
        )
        no_request = interruptions.requests_on(mesh)[interruptions.HostRequest.NONE]
        # A rate of 0 costs the same, and without a warm-up any other might blow up.
        controls = step.Controls.of(phase.start, 0.0, seed, no_request)
        compiled = compile(train_step.lower(current, batch, controls))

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


def _judge(
    measured: _Measured, phase: Phase, placement: Placement, execution: Execution, peak_flops: float
) -> CheckResult:
    if not measured.is_finite:
        advice = "Try --config.precision=float32 or --config.attention=plain, and please report this."
        return CheckResult(FAIL, f"the loss or its gradient is not finite. {advice}")

    device = placement.mesh.local_devices[0]
    device_bytes = hardware.memory(device)
    planned_bytes = phase.step_bytes(execution, placement.mesh.shape, placement.accumulation_with(phase, execution))
    tokens_per_second = phase.batch_size * phase.rows.length / measured.seconds
    mfu = phase.step_flops() / measured.seconds / peak_flops
    detail = (
        f"{measured.memory / _GIB:.2f} of a device's {device_bytes / _GIB:.1f} GiB, {tokens_per_second:,.0f} tokens/s"
    )
    if device.platform == "cpu":  # It has no peak rate that MFU could be a share of.
        detail += f". `plan` estimates {planned_bytes / _GIB:.2f} GiB."
    else:
        detail += (
            f", MFU {mfu:.1%}. `plan` estimates {planned_bytes / _GIB:.2f} GiB, and "
            f"{tokens_per_second * ASSUMED_MFU / mfu:,.0f} tokens/s at the MFU of {ASSUMED_MFU:.0%} that it assumes."
        )
    if measured.memory > _NEARLY_FULL * device_bytes:
        return CheckResult(WARN, f"{detail} Memory is nearly full; raise --config.accumulation.")
    if device.platform != "cpu" and mfu < ASSUMED_MFU / 2:
        return CheckResult(
            WARN, f"{detail} Give `plan` --mfu={mfu:.2g} for the hours; more rows a device may be faster."
        )
    return CheckResult(PASS, detail)
