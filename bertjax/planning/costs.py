"""What a run takes on given hardware: memory, arithmetic and traffic. These are estimates, never measurements."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.planning.machines import Machines
from bertjax.pretraining.recipe import Phase, Recipe, Settings
from bertjax.training import autotune, sharding, step_cost
from bertjax.training.settings import RunSettings
from bertjax.training.step_cost import Pass

_UPDATE_BYTES = 7 * 4  # An update reads a gradient, and reads and writes a weight and two moments, all in float32.
_TOO_MUCH_TRAFFIC = 0.5  # Of the time that a step's arithmetic takes.


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one step of one phase."""

    execution: Execution  # With the attention that the config asks for.
    accumulation: int
    memory: float  # Bytes on a device.
    flops: float  # Of one step, with every row full.
    arithmetic: float  # Seconds a step at the stated MFU.
    traffic: float  # Seconds a step moving weights, gradients and moments, whatever the batch.

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.traffic)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A whole run on given hardware."""

    settings: Settings
    model: ModelConfig
    recipe: Recipe
    machines: Machines
    mfu: float
    execution: Execution
    mesh: dict[str, int]
    phase_costs: list[Cost]

    @classmethod
    def make(cls, settings: Settings, model: ModelConfig, recipe: Recipe, machines: Machines, mfu: float) -> "Plan":
        """Refuses a mesh or a batch that does not split over the devices."""
        run = settings.run
        execution = run.execution(machines.platform)
        mesh = sharding.mesh_shape(run.mesh, machines.device_count, recipe.phases[0].model)
        found = [estimate(phase, execution, machines, mesh, run, mfu) for phase in recipe.phases]
        return cls(settings, model, recipe, machines, mfu, execution, mesh, found)

    def total(self, of_a_step: Callable[[Cost], float]) -> float:
        """The sum over all the run's steps."""
        return sum(
            phase.steps * of_a_step(cost) for phase, cost in zip(self.recipe.phases, self.phase_costs, strict=True)
        )

    @functools.cached_property
    def parameters(self) -> int:
        return parameters.count(self.recipe.phases[-1].objective.shapes(), self.model)

    @property
    def is_from_scratch(self) -> bool:
        """Whether the model's shape is free, and not settled by a model to continue or a teacher."""
        return not (self.settings.init or self.settings.objective_options.get("teacher"))

    @property
    def hours(self) -> float:
        return self.total(lambda cost: cost.seconds) / 3600

    @property
    def chip_hours(self) -> float:
        return self.hours * self.machines.chips

    @property
    def fits(self) -> bool:
        return all(cost.memory <= self.machines.device.memory for cost in self.phase_costs)

    @property
    def has_too_many_chips(self) -> bool:
        return self.total(lambda cost: cost.traffic) > _TOO_MUCH_TRAFFIC * self.total(lambda cost: cost.arithmetic)


def estimate(
    phase: Phase, execution: Execution, machines: Machines, mesh: Mapping[str, int], run: RunSettings, mfu: float
) -> Cost:
    networks = [one.model for one in phase.objective.passes]
    expected = functools.partial(autotune.expected_attention, dtype=execution.dtype, platform=machines.platform)
    execution = execution.with_attention({network: expected(run.attention, network) for network in networks})
    accumulation = phase.accumulation(run.accumulation, execution, mesh, machines.device.memory)
    flops = phase.step_flops()
    return Cost(
        execution,
        accumulation,
        phase.step_bytes(execution, mesh, accumulation),
        flops,
        arithmetic=flops / (mfu * machines.device.flops * machines.device_count),
        traffic=sum(_traffic(one, execution, machines, mesh, accumulation) for one in phase.objective.passes),
    )


def _traffic(one: Pass, execution: Execution, machines: Machines, mesh: Mapping[str, int], accumulation: int) -> float:
    """Returns the seconds that a step spends on moving weights, gradients and moments."""
    weights = step_cost.parameter_counts(one.model, {**mesh, "fsdp": 1}, stored=False).working_bytes(execution)
    directions = 2 if one.backward else 1
    gradient_sums = accumulation if one.backward else 0
    # Weights are gathered once, or under fsdp for each direction of each micro-batch.
    gathers = directions * accumulation if mesh["fsdp"] > 1 else 1
    replicas = sharding.replicas(mesh)
    between_chips = (gathers + gradient_sums) * weights * (replicas - 1) / replicas

    # Each direction reads the weights, and the backward one writes their gradients.
    in_memory = (directions * accumulation + gradient_sums) * weights
    if one.backward:
        in_memory += _UPDATE_BYTES * step_cost.parameter_counts(one.model, mesh, stored=True).total
    return between_chips / machines.interconnect + in_memory / machines.device.bandwidth
