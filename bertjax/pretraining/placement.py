"""How a recipe is laid on the devices at hand, and each phase's compiled step there.

Where it may pay, scanned and unrolled layers are timed on a shallow model. A scan compiles quickly, but copies all that
it stores for the backward pass, and needs every layer's weights before it starts. Unrolled layers copy nothing, and
each one's weights can be gathered while those below it compute.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.parameters import Params
from bertjax.objectives import masked_lm
from bertjax.pretraining.batches import Feed
from bertjax.pretraining.recipe import Phase, Recipe
from bertjax.system import files, hardware, hosts
from bertjax.training import autotune, interruptions, loop, sharding, state, step, step_cost
from bertjax.training.optimizer import Optimizer
from bertjax.training.settings import RunSettings

_SECONDS_TO_REPAY_UNROLLING = 2 * 3600  # At the devices' peak rate.
_CHOICES = ("scanned", "unrolled")
_TRIAL_LAYERS = 7  # A scan then has two rounds even where three layers make one, and the last layer stays apart.
_LEAST_GAIN = 1.03  # Below it, the scan's quicker compilation decides.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Placement:
    settings: RunSettings
    mesh: Mesh
    execution: Execution  # With plain attention.
    accumulation: dict[int, int]  # Micro-batches in a step, by the phase's number.
    device_bytes: float  # The memory of the smallest device.

    @classmethod
    def here(cls, settings: RunSettings, recipe: Recipe) -> "Placement":
        """Refuses a mesh or a batch that does not fit these devices. All hosts must call it."""
        mesh = sharding.make_mesh(sharding.mesh_shape(settings.mesh, jax.device_count(), recipe.phases[0].model))
        device = mesh.local_devices[0]
        execution = settings.execution(device.platform)
        device_bytes = min(hosts.each(lambda: hardware.memory(device)))
        accumulation = {
            phase.number: phase.accumulation(settings.accumulation, execution, mesh.shape, device_bytes)
            for phase in recipe.phases
        }
        return cls(settings, mesh, execution, accumulation, device_bytes)

    def make_step(self, phase: Phase, attention_record: files.Path) -> Any:
        """A jitted `step.Step`, with the attention and the layers that suit this hardware. The record keeps both."""
        execution = self.execution.with_attention(self._attention(phase, attention_record))
        if self._might_unroll(phase):
            scan = is_scanning_faster(phase, execution, self.mesh, self._micro_batch_rows(phase), attention_record)
            execution = dataclasses.replace(execution, scan=scan)
        loss, accumulation = phase.objective.loss(execution), self.accumulation[phase.number]
        return step.make_step(
            loss, self.settings.optimizer, self.mesh, execution.dtype, accumulation, by_layer=not execution.scan
        )

    def work(self, feed: Feed, attention_record: files.Path, done: int, evaluate: loop.Evaluate) -> loop.Work:
        """Returns what the loop needs to take the feed's phase on from the run's step `done`."""
        train_step = self.make_step(feed.phase, attention_record)
        local_batches = feed.batches(done, sharding.local_rows(self.mesh, feed.phase.batch_size))
        return loop.Work(train_step, (sharding.put_local_rows(batch, self.mesh) for batch in local_batches), evaluate)

    def evaluation(self, feed: Feed) -> loop.Evaluate:
        """Returns a function that scores weights on the feed's held-out rows."""
        held_out = functools.cache(feed.held_out)
        plain_loss, batch_size = feed.phase.objective.loss(self.execution), self._micro_batch_rows(feed.phase)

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
        """Whether layers that are scanned by default would fit unrolled, in a phase that repays their compilation."""
        if self.settings.layers != "auto" or not self.execution.scan:
            return False
        unrolled = dataclasses.replace(self.execution, scan=False)
        needed_bytes = phase.step_bytes(unrolled, self.mesh.shape, self.accumulation[phase.number])
        peak_flops = hosts.first(lambda: hardware.peak_flops(self.mesh, self.execution.dtype))
        least_seconds = phase.steps * phase.step_flops() / peak_flops
        return needed_bytes <= step_cost.HEADROOM * self.device_bytes and least_seconds >= _SECONDS_TO_REPAY_UNROLLING

    def _micro_batch_rows(self, phase: Phase) -> int:
        return phase.batch_size // self.accumulation[phase.number]


def is_scanning_faster(phase: Phase, execution: Execution, mesh: Mesh, rows: int, record: files.Path) -> bool:
    """The `Execution.scan` for micro-batches of `rows`. All hosts must call it, and get one answer."""
    device = mesh.local_devices[0]
    setting = f"layers: {mesh.size} x {device.device_kind}, {execution.dtype}, {rows} rows of {phase.rows.length}"
    chosen = autotune.recall(record, setting, _CHOICES)
    if chosen is None:
        with jax.set_mesh(mesh):
            runs = {
                name: _trial(phase, dataclasses.replace(execution, scan=name == "scanned"), mesh, rows)
                for name in _CHOICES
            }
            seconds = autotune.on_slowest_host(autotune.time_runs(runs))
        chosen = "unrolled" if seconds["scanned"] > _LEAST_GAIN * seconds["unrolled"] else "scanned"
        times = ", ".join(f"{name} {1e3 * taken:.1f} ms" for name, taken in seconds.items())
        log.info("Layers: chose %s (%s for a step of a few of them).", chosen, times)
        autotune.remember(record, setting, chosen)
    return chosen == "scanned"


def _trial(phase: Phase, execution: Execution, mesh: Mesh, rows: int) -> Callable[[], Any]:
    """A function that queues a masked-LM step on random tokens. It is compiled already."""
    model = dataclasses.replace(phase.model, num_hidden_layers=min(phase.model.num_hidden_layers, _TRIAL_LAYERS))
    next_sentence = phase.rows.next_sentence
    loss = masked_lm.make_loss(model, execution, next_sentence)
    train_step = step.make_step(loss, Optimizer(), mesh, execution.dtype, by_layer=not execution.scan)
    current = state.initial(parameters.initialize(parameters.pretraining_shapes(model, next_sentence), model, 0), mesh)
    local_rows = autotune.synthetic_batch(phase.rows.shapes(), len(sharding.local_rows(mesh, rows)), model.vocab_size)
    batch = sharding.put_local_rows(local_rows, mesh)
    controls = step.Controls.of(0, 0.0, 0, interruptions.requests_on(mesh)[interruptions.HostRequest.NONE])

    def run() -> Any:
        nonlocal current
        current, metrics = train_step(current, batch, controls)
        return metrics

    jax.block_until_ready(run())
    return run
