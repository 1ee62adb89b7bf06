"""Compiles the real training step from shapes alone, and reads its memory and communication."""

import dataclasses
import math
import re
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.model.config import Execution
from bertjax.pretraining import phase_steps
from bertjax.pretraining.recipe import Phase
from bertjax.training.optimizer import Optimizer

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (?P<results>.+?) (?P<kind>{_KINDS})(-start)?\((?P<arguments>.*)")
_ARRAY = re.compile(r"[a-z]+(?P<bits>\d+)\[(?P<shape>[\d,]*)\]")  # As in f32[8,128].


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    size: int  # Bytes of its largest array, on one device.
    total: int  # Bytes of all its arrays, since a compiler may combine many collectives in one.


def step_and_shapes(
    phase: Phase, optimizer: Optimizer, execution: Execution, mesh: Mesh, accumulation: int
) -> tuple[Any, tuple[Any, ...]]:
    """The phase's jitted step, and its arguments as shapes with shardings."""
    return phase_steps.jitted(phase, optimizer, execution, mesh, accumulation), phase_steps.argument_shapes(phase, mesh)


def trace(phase: Phase, optimizer: Optimizer, execution: Execution, mesh: Mesh, accumulation: int) -> Any:
    """The phase's step, traced on shapes alone."""
    train_step, arguments = step_and_shapes(phase, optimizer, execution, mesh, accumulation)
    with jax.set_mesh(mesh):
        return train_step.trace(*arguments)


def lower(phase: Phase, optimizer: Optimizer, execution: Execution, mesh: Mesh, accumulation: int) -> Any:
    with jax.set_mesh(mesh):
        return trace(phase, optimizer, execution, mesh, accumulation).lower()


def compile_without_devices(lowered: Any, platform: str) -> Any:
    """Compiles a step for hardware that is not here.

    XLA tunes a GPU's program by timing candidates on the card. With none at hand, it has to take its defaults.
    """
    return lowered.compile({"xla_gpu_autotune_level": 0} if platform == "gpu" else None)


def memory(compiled: Any) -> int:
    """Bytes on one device."""
    use = compiled.memory_analysis()
    kept = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return kept + use.temp_size_in_bytes + use.generated_code_size_in_bytes


def collectives(compiled: Any) -> list[Collective]:
    """Returns each collective in the program's text once, also if it is in a loop or in several fusions."""
    found = {}
    for index, match in enumerate(_COLLECTIVE.finditer(compiled.as_text())):
        sizes = _whole_arrays(match["results"])
        collective = Collective(match["kind"], max(sizes, default=0), sum(sizes))
        channel = re.search(r"channel_id=(\d+)", match["arguments"])
        found[collective, channel[1] if channel else index] = collective
    return list(found.values())


def summarize(found: list[Collective]) -> str:
    lines = []
    for kind in sorted({collective.kind for collective in found}):
        totals = [collective.total for collective in found if collective.kind == kind]
        lines.append(f"{len(totals)} {kind} ({sum(totals) / 2**20:,.1f} MiB in all)")
    return ", ".join(lines) or "none"


def _whole_arrays(results: str) -> list[int]:
    """The bytes of each array. A GPU's collective has the type `((operands), results)`, and the larger side counts."""
    sides = results.split("), ", 1) if results.startswith("((") else [results]
    return max(([_array_bytes(array) for array in _ARRAY.finditer(side)] for side in sides), key=sum)


def _array_bytes(array: re.Match[str]) -> int:
    dimensions = [int(size) for size in array["shape"].split(",") if size]
    return int(array["bits"]) // 8 * math.prod(dimensions)
