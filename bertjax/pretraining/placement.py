"""How a recipe is laid on the devices at hand, and how each phase's step is built there."""

import dataclasses
import functools
import logging
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.model.config import Execution, ModelConfig
from bertjax.model.parameters import Params
from bertjax.pretraining import alternatives, phase_steps
from bertjax.pretraining.batches import Feed
from bertjax.pretraining.recipe import Phase, Recipe
from bertjax.system import files, hardware, hosts
from bertjax.training import autotune, loop, sharding, step, step_cost
from bertjax.training.settings import RunSettings

_SECONDS_TO_REPAY_TRIALS = 2 * 3600  # At the devices' peak rate.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Placement:
    settings: RunSettings
    mesh: Mesh
    execution: Execution  # Of training, before any kernel or alternative is tried.
    accumulation: dict[int, int]  # Micro-batches in a step with plain attention, by the phase's number.
    device_bytes: float  # The memory of the smallest device.

    @classmethod
    def here(cls, settings: RunSettings, recipe: Recipe) -> "Placement":
        """Refuses a mesh or a batch that does not fit these devices. All hosts must call it."""
        mesh = sharding.make_mesh(sharding.mesh_shape(settings.mesh, jax.device_count(), recipe.phases[0].model))
        device = mesh.local_devices[0]
        execution = settings.execution(device.platform, recipe.phases[0].objective.passes)
        device_bytes = min(hosts.each(lambda: hardware.memory(device)))
        accumulation = {
            phase.number: phase.accumulation(settings.accumulation, execution, mesh.shape, device_bytes)
            for phase in recipe.phases
        }
        return cls(settings, mesh, execution, accumulation, device_bytes)

    def make_step(self, phase: Phase, attention_record: files.Path) -> Any:
        """A jitted `step.Step`, built in the way that suits this hardware. The record keeps what was chosen."""
        return self.step_with(phase, self.choose_execution(phase, attention_record))

    def step_with(self, phase: Phase, execution: Execution) -> Any:
        accumulation = self.accumulation_with(phase, execution)
        if accumulation != self.accumulation[phase.number]:
            log.info("With its attention, phase %d takes %d micro-batch(es).", phase.number, accumulation)
        return phase_steps.jitted(phase, self.settings.optimizer, execution, self.mesh, accumulation)

    def accumulation_with(self, phase: Phase, execution: Execution) -> int:
        """Returns the micro-batches in a step. A kernel stores no scores, so it may need fewer than plain attention."""
        return phase.accumulation(self.settings.accumulation, execution, self.mesh.shape, self.device_bytes)

    def choose_execution(self, phase: Phase, record: files.Path, tries_alternatives: bool = True) -> Execution:
        """Times the kinds of attention; and the `alternatives`, in a phase that repays their compilation."""
        execution = self.execution.with_attention(self._attention(phase, record))
        candidates = [alternatives.UNROLLED] if self._might_unroll(phase) else []
        if tries_alternatives:
            candidates += alternatives.for_a_tpu(self.mesh)
        if not (candidates and self._repays_trials(phase)):
            return execution
        rows = self._micro_batch_rows(phase)
        for alternative in candidates:
            execution = alternatives.faster(alternative, phase, execution, self.mesh, rows, record)
        return execution

    def work(self, feed: Feed, train_step: step.Step, done: int, evaluate: loop.Evaluate) -> loop.Work:
        """Returns what the loop needs to take the feed's phase on from the run's step `done`."""
        local_batches = feed.batches(done, sharding.local_rows(self.mesh, feed.phase.batch_size))
        return loop.Work(train_step, (sharding.put_local_rows(batch, self.mesh) for batch in local_batches), evaluate)

    @property
    def scoring(self) -> Execution:
        """How the model runs when it is scored."""
        return self.settings.execution(self.execution.platform)

    def evaluation(self, feed: Feed) -> loop.Evaluate:
        """Returns a function that scores weights on the feed's held-out rows."""
        held_out = functools.cache(feed.held_out)
        plain_loss, batch_size = feed.phase.objective.loss(self.scoring), self._micro_batch_rows(feed.phase)

        def evaluate(params: Params) -> dict[str, dict[str, float]]:
            splits = held_out().items()
            return {split: step.evaluate(plain_loss, params, rows, self.mesh, batch_size) for split, rows in splits}

        return evaluate

    def describe_mesh(self) -> str:
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        return f"{axes} on {self.mesh.size} x {self.mesh.local_devices[0].device_kind}, {hosts.count()} host(s)"

    def describe_phase(self, feed: Feed) -> str:
        phase = feed.phase
        host_rows = len(sharding.local_rows(self.mesh, phase.batch_size))
        device_rows = phase.batch_size // sharding.replicas(self.mesh.shape)
        direction = ", left to right" if phase.is_detour else ""
        return (
            f"Phase {phase.number}{direction}: steps {phase.start + 1:,} to {phase.stop:,}. "
            f"A step is {phase.batch_size:,} rows of {phase.rows.length} tokens {feed.describe()}; "
            f"{host_rows:,} rows a host, {device_rows:,} a device, "
            f"in {self.accumulation[phase.number]} micro-batch(es)."
        )

    def _attention(self, phase: Phase, record: files.Path) -> dict[ModelConfig, str]:
        """The choice for each network in the step."""
        requested, rows, length = self.settings.attention, self._micro_batch_rows(phase), phase.rows.length
        return {
            model: autotune.choose_attention(requested, model, self.execution, self.mesh, rows, length, record)
            for model in dict.fromkeys(one.model for one in phase.objective.passes)
        }

    def _might_unroll(self, phase: Phase) -> bool:
        """Whether layers that are scanned by default would fit unrolled."""
        if self.settings.layers != "auto" or not self.execution.scan:
            return False
        unrolled = alternatives.UNROLLED.applied_to(self.execution)
        needed_bytes = phase.step_bytes(unrolled, self.mesh.shape, self.accumulation[phase.number])
        return needed_bytes <= step_cost.HEADROOM * self.device_bytes

    def _repays_trials(self, phase: Phase) -> bool:
        peak_flops = hosts.first(lambda: hardware.peak_flops(self.mesh, self.execution.dtype))
        return phase.steps * phase.step_flops() / peak_flops >= _SECONDS_TO_REPAY_TRIALS

    def _micro_batch_rows(self, phase: Phase) -> int:
        return phase.batch_size // self.accumulation[phase.number]
