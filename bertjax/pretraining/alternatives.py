"""Other ways to build a TPU's step, which change it only by rounding. Each is taken where it is timed to be faster.

- Unrolled layers. A scan compiles quickly, but copies all that it stores for the backward pass, and needs every layer's
  weights before it starts. Unrolled layers copy nothing, and each one's weights can be gathered while others compute.
- The compiler's flags for overlapping collectives with arithmetic.
- The embeddings' gradient as a product with a one-hot matrix, in place of a scatter.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from bertjax.model import parameters
from bertjax.model.config import Execution
from bertjax.objectives import masked_lm
from bertjax.pretraining.recipe import Phase
from bertjax.system import files
from bertjax.training import autotune, interruptions, sharding, state, step
from bertjax.training.optimizer import Optimizer

_TRIAL_LAYERS = 7  # A scan then has two rounds even where three layers make one, and the last layer stays apart.
_LEAST_GAIN = 1.03  # Below it, the usual way decides.

log = logging.getLogger(__name__)


class Alternative(NamedTuple):
    subject: str
    usual: str
    other: str
    fields: Mapping[str, Any]  # Of `Execution`, for the other way.

    def applied_to(self, execution: Execution) -> Execution:
        return dataclasses.replace(execution, **self.fields)


UNROLLED = Alternative("layers", "scanned", "unrolled", {"scan": False})
OVERLAPPED = Alternative("collectives", "default", "overlapped", {"overlaps_collectives": True})
ONE_HOT = Alternative("embeddings' gradient", "scatter", "one-hot", {"one_hot_gradient": True})


def for_a_tpu(mesh: Mesh) -> list[Alternative]:
    """Returns those that need no more memory than the usual way; or none, on other hardware."""
    if mesh.devices.flat[0].platform != "tpu":
        return []
    return [OVERLAPPED, ONE_HOT] if mesh.size > 1 else [ONE_HOT]


def faster(
    alternative: Alternative, phase: Phase, execution: Execution, mesh: Mesh, rows: int, record: files.Path
) -> Execution:
    """Returns `execution` with or without the alternative, as timed on a shallow model in micro-batches of `rows`.

    All hosts must call it, and get one answer. The record keeps that for the next start.
    """
    subject, usual, other, _ = alternative
    device = mesh.local_devices[0]
    setting = f"{subject}: {mesh.size} x {device.device_kind}, {execution.dtype}, {rows} rows of {phase.rows.length}"
    chosen = autotune.recall(record, setting, (usual, other))
    if chosen is None:
        with jax.set_mesh(mesh):
            try:
                runs = {other: _trial(phase, alternative.applied_to(execution), mesh, rows)}
            except Refused as refusal:
                log.warning("%s: the compiler refuses %s (%s).", subject.capitalize(), other, refusal)
                return execution
            runs[usual] = _trial(phase, execution, mesh, rows)
            seconds = autotune.on_slowest_host(autotune.time_runs(runs))
        chosen = other if seconds[usual] > _LEAST_GAIN * seconds[other] else usual
        times = ", ".join(f"{name} {1e3 * seconds[name]:.1f} ms" for name in (usual, other))
        log.info("%s: chose %s (%s for a step of a few layers).", subject.capitalize(), chosen, times)
        autotune.remember(record, setting, chosen)
    return alternative.applied_to(execution) if chosen == other else execution


class Refused(jax.errors.JaxRuntimeError):
    """The compiler's error. Every host compiles the same program, so all get it."""


def compile_or_refuse(lowered: Any) -> Any:
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        first_line, _, _ = str(error).partition("\n")
        raise Refused(first_line[:300]) from error


def _trial(phase: Phase, execution: Execution, mesh: Mesh, rows: int) -> Callable[[], Any]:
    """A function that queues a masked-LM step on random tokens. It is compiled already."""
    model = dataclasses.replace(phase.model, num_hidden_layers=min(phase.model.num_hidden_layers, _TRIAL_LAYERS))
    next_sentence = phase.rows.next_sentence
    loss = masked_lm.make_loss(model, execution, next_sentence)
    train_step = step.make_step(
        loss, Optimizer(), mesh, execution.dtype, 1, not execution.scan, execution.overlaps_collectives
    )
    current = state.initial(parameters.initialize(parameters.pretraining_shapes(model, next_sentence), model, 0), mesh)
    local_rows = autotune.synthetic_batch(phase.rows.shapes(), len(sharding.local_rows(mesh, rows)), model.vocab_size)
    batch = sharding.put_local_rows(local_rows, mesh)
    controls = step.Controls.of(0, 0.0, 0, interruptions.requests_on(mesh)[interruptions.HostRequest.NONE])
    compiled = compile_or_refuse(train_step.lower(current, batch, controls))

    def run() -> Any:
        nonlocal current
        current, metrics = compiled(current, batch, controls)
        return metrics

    jax.block_until_ready(run())
    return run
