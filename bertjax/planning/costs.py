"""What one phase takes on one slice: memory, arithmetic and traffic. These are estimates, never measurements."""

import dataclasses
from collections.abc import Mapping

from bertjax.model.config import Execution
from bertjax.planning.slices import Slice
from bertjax.pretraining.recipe import Phase
from bertjax.training import memory, sharding
from bertjax.training.passes import Pass

_UPDATE_BYTES = 7 * 4  # An update reads a gradient, and reads and writes a weight and two moments, all in float32.


@dataclasses.dataclass(frozen=True)
class Cost:
    accumulation: int
    memory: float  # Bytes on a device.
    flops: float  # Of one step, with every row full.
    arithmetic: float  # Seconds a step at the stated MFU.
    traffic: float  # Seconds a step moving weights, gradients and moments, whatever the batch.

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.traffic)


def estimate(
    phase: Phase, execution: Execution, tpu: Slice, mesh: Mapping[str, int], accumulation: int, mfu: float
) -> Cost:
    accumulation = phase.accumulation(accumulation, execution, mesh, tpu.device.memory)
    flops = phase.step_flops()
    return Cost(
        accumulation,
        phase.step_bytes(execution, mesh, accumulation),
        flops,
        arithmetic=flops / (mfu * tpu.device.flops * tpu.device_count),
        traffic=sum(_traffic(one, execution, tpu, mesh, accumulation) for one in phase.objective.passes),
    )


def _traffic(one: Pass, execution: Execution, tpu: Slice, mesh: Mapping[str, int], accumulation: int) -> float:
    """Seconds."""
    weights = memory.parameter_counts(one.model, {**mesh, "fsdp": 1}, stored=False).working_bytes(execution)
    directions = 2 if one.backward else 1
    gradient_sums = accumulation if one.backward else 0
    # Weights are gathered once, or under fsdp for each direction of each micro-batch.
    gathers = directions * accumulation if mesh["fsdp"] > 1 else 1
    replicas = sharding.replicas(mesh)
    between_chips = (gathers + gradient_sums) * weights * (replicas - 1) / replicas

    # Each direction reads the weights, and the backward one writes their gradients.
    in_memory = (directions * accumulation + gradient_sums) * weights
    if one.backward:
        in_memory += _UPDATE_BYTES * memory.parameter_counts(one.model, mesh, stored=True).total
    return between_chips / tpu.interconnect + in_memory / tpu.device.bandwidth
