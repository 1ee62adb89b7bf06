"""Compiles the real training step from shapes alone, and reads its memory and communication."""

import collections
import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.model import parameters
from bertjax.model.config import Execution
from bertjax.objectives import masked_lm
from bertjax.pretraining.recipe import Phase
from bertjax.training import interruptions, sharding, step
from bertjax.training.optimizer import Optimizer

_COLLECTIVE = re.compile(
    r" = (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\((.*)"
)
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    size: int  # Bytes of its largest array, on one device.


def lower(phase: Phase, optimizer: Optimizer, execution: Execution, mesh: Mesh, accumulation: int) -> Any:
    state = step.state_shapes(parameters.pretraining_shapes(phase.model, phase.rows.next_sentence), mesh)
    batch = {
        name: jax.ShapeDtypeStruct((phase.batch_size, width), dtype, sharding=sharding.batch_sharding(mesh))
        for name, (width, dtype) in phase.rows.shapes().items()
    }
    requests = jax.ShapeDtypeStruct((mesh.size,), np.int32, sharding=interruptions.request_sharding(mesh))
    train_step = step.make_step(
        masked_lm.make_loss(phase.model, execution), optimizer, mesh, execution.dtype, accumulation
    )
    with jax.set_mesh(mesh):
        return train_step.lower(state, batch, step.Controls.of(0, 0.0, 0, requests))


def memory(compiled: Any) -> int:
    """Bytes on one device."""
    use = compiled.memory_analysis()
    kept = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return kept + use.temp_size_in_bytes + use.generated_code_size_in_bytes


def collectives(compiled: Any) -> list[Collective]:
    """Each collective in the program's text once, also if it is in a loop or split over several fusions."""
    found = {}
    for index, match in enumerate(_COLLECTIVE.finditer(compiled.as_text())):
        arrays = _ARRAY.findall(match[1])
        size = max(
            (int(bits) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays), default=0
        )
        channel = re.search(r"channel_id=(\d+)", match[4])
        found[match[2], size, channel[1] if channel else index] = Collective(match[2], size)
    return list(found.values())


def summarize(found: list[Collective]) -> str:
    kinds = collections.Counter(collective.kind for collective in found)
    largest = {kind: max(c.size for c in found if c.kind == kind) for kind in kinds}
    return (
        ", ".join(f"{count} {kind} (up to {largest[kind] / 2**20:,.1f} MiB)" for kind, count in sorted(kinds.items()))
        or "none"
    )
