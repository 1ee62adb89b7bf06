"""What one phase takes on one slice: memory, arithmetic and traffic. These are estimates, never measurements."""

import dataclasses
from collections.abc import Mapping

from bertjax.model.config import Execution
from bertjax.planning.slices import Slice
from bertjax.pretraining.recipe import Phase
from bertjax.training import memory, sharding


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
    accumulation = memory.accumulation(phase, execution, mesh, accumulation, tpu.device.memory)
    length, masking = phase.rows.length, phase.rows.masking
    flops = phase.batch_size * phase.model.training_flops(length, length**2, (masking.rate if masking else 1) * length)

    kernels, others = memory.parameter_counts(phase.model, {**mesh, "fsdp": 1}, stored=False)
    working = kernels * (2 if execution.dtype == "bfloat16" else 4) + 4 * others
    replicas = sharding.replicas(mesh)
    # Weights are gathered once, or under fsdp for both passes of each micro-batch; gradients are summed after each.
    crossings = accumulation + (2 * accumulation if mesh["fsdp"] > 1 else 1)
    between_chips = crossings * working * (replicas - 1) / replicas / tpu.interconnect
    # Each micro-batch reads the weights twice and writes their gradients. The update reads and writes three arrays.
    in_memory = 3 * accumulation * working + 28 * sum(memory.parameter_counts(phase.model, mesh, stored=True))
    return Cost(
        accumulation,
        memory.estimate(phase, execution, mesh, accumulation),
        flops,
        arithmetic=flops / (mfu * tpu.device.flops * tpu.device_count),
        traffic=between_chips + in_memory / tpu.device.bandwidth,
    )
