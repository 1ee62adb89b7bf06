"""Cloud TPU slices by their gcloud names, and their devices for compiling on a machine that has none."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

from bertjax.errors import UserError
from bertjax.system import cluster
from bertjax.system.hardware import CHIPS, Chip


@dataclasses.dataclass(frozen=True)
class Family:
    kind: str  # JAX's device_kind.
    compiler_name: str
    units_per_chip: int  # What the number in a slice's name counts.
    devices_per_chip: int
    link: float  # Bytes a second, each way, assumed for one link between chips.
    topologies: str


_FLAT = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
FAMILIES = {
    "v2": Family("TPU v2", "v2", 2, 2, 45e9, "2x2 4x4 8x8 8x16 16x16"),
    "v3": Family("TPU v3", "v3", 2, 2, 45e9, "2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32"),
    "v4": Family("TPU v4", "v4", 2, 1, 45e9, _CUBES),
    "v5litepod": Family("TPU v5e", "v5e", 1, 1, 45e9, _FLAT),
    "v5p": Family("TPU v5p", "v5", 2, 1, 90e9, _CUBES),
    "v6e": Family("TPU v6e", "v6e", 1, 1, 90e9, _FLAT),
    "tpu7x": Family("TPU7x", "tpu7x", 2, 2, 90e9, _CUBES),
}


@dataclasses.dataclass(frozen=True)
class Slice:
    name: str
    family: Family
    topology: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.topology)

    @property
    def device_count(self) -> int:
        return self.chips * self.family.devices_per_chip

    @property
    def device(self) -> Chip:
        return CHIPS[self.family.kind]

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Which axes are rings."""
        if len(self.topology) == 3:
            return (self.chips >= 64,) * 3
        return (*(size == 16 for size in self.topology), False)

    @property
    def interconnect(self) -> float:
        """Bytes a second that a device receives in an all-gather: a link for each axis, and two for a ring."""
        links = sum(1 + ring for size, ring in zip(self.topology, self.wraps, strict=False) if size > 1)
        return links * self.family.link / self.family.devices_per_chip if links else math.inf

    def smaller(self) -> list["Slice"]:
        """The smaller slices of the same chip, largest first."""
        return [other for other in reversed(_slices(self.name.partition("-")[0])) if other.chips < self.chips]

    def devices(self) -> list[Any]:
        """Devices that programs can be compiled for, but not run on."""
        if importlib.util.find_spec("libtpu") is None:
            raise UserError('Compiling for a TPU needs libtpu, on Linux. In a checkout, run `pip install ".[tpu]"`.')
        if not cluster.has_tpu():  # Tell libtpu what it would ask a TPU VM's metadata server. On one, it must ask.
            settings = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
            os.environ.update(settings, TPU_ACCELERATOR_TYPE=self.name, ALLOW_MULTIPLE_LIBTPU_LOAD="true")
        from jax.experimental import topologies

        return topologies.get_topology_desc(
            platform="tpu",
            topology_name=f"{self.family.compiler_name}:{'x'.join(map(str, self.topology))}",
            chip_config_name="megacore" if self.family.compiler_name in ("v4", "v5") else "default",
            chips_per_host_bounds=(2, 2, 1) if self.chips > 1 else (1, 1, 1),
            num_slices=1,
            wrap=self.wraps,
        ).devices


def describe(name: str) -> Slice:
    name = re.sub("^v5e-", "v5litepod-", name.strip().lower())
    family = name.partition("-")[0]
    if family not in FAMILIES:
        raise UserError(
            f"{name} is not a TPU type. A type is like v4-128, and starts with {', '.join(FAMILIES)} or v5e."
        )
    known = {found.name: found for found in _slices(family)}
    if name not in known:
        raise UserError(f"{name} is not a known slice size. That chip comes as {', '.join(known)}.")
    return known[name]


def _slices(name: str) -> list[Slice]:
    family = FAMILIES[name]
    shapes = [tuple(map(int, shape.split("x"))) for shape in family.topologies.split()]
    return [Slice(f"{name}-{math.prod(shape) * family.units_per_chip}", family, shape) for shape in shapes]
