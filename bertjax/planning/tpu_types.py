"""The Cloud TPU slice types, such as v4-128: the one table behind both `plan` and the launcher.

The launcher runs where nothing is installed, so this module keeps to Python 3.10 and its standard library.
"""

import dataclasses
import math
import re

CUBE_SIDE = 4
CUBE_CHIPS = CUBE_SIDE**3  # Three-dimensional slices of this size and more are put together from such cubes.
CHIPS_PER_HOST = 4


class UnknownType(ValueError):
    """The name is not that of a slice. The message says which names are."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    kind: str  # JAX's device_kind.
    compiler_name: str
    units_per_chip: int  # What the number in a slice's name counts.
    devices_per_chip: int
    link: float  # Bytes a second, each way, assumed for one link between chips.
    topologies: str  # The usual ones.
    most_cubes: int = 0  # Any number of cubes up to this one is a slice too.
    most_chips_on_one_host: int = CHIPS_PER_HOST
    runtime: str | None = None  # None if it is not offered as a queued resource.
    machine: str | None = None  # None if it is not offered as an instance group.
    image: str | None = None  # For an instance group.


_FLAT = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
_BASE_RUNTIME = "tpu-ubuntu2204-base"
_UBUNTU_22_IMAGE = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"

FAMILIES = {
    "v2": Generation(
        kind="TPU v2",
        compiler_name="v2",
        units_per_chip=2,
        devices_per_chip=2,
        link=45e9,
        topologies="2x2 4x4 8x8 8x16 16x16",
        runtime=_BASE_RUNTIME,
    ),
    "v3": Generation(
        kind="TPU v3",
        compiler_name="v3",
        units_per_chip=2,
        devices_per_chip=2,
        link=45e9,
        topologies="2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32",
        runtime=_BASE_RUNTIME,
    ),
    "v4": Generation(
        kind="TPU v4",
        compiler_name="v4",
        units_per_chip=2,
        devices_per_chip=1,
        link=45e9,
        topologies=_CUBES,
        most_cubes=64,
        runtime=_BASE_RUNTIME,
    ),
    "v5litepod": Generation(
        kind="TPU v5e",
        compiler_name="v5e",
        units_per_chip=1,
        devices_per_chip=1,
        link=45e9,
        topologies=_FLAT,
        most_chips_on_one_host=8,
        runtime="v2-alpha-tpuv5-lite",
    ),
    "v5p": Generation(
        kind="TPU v5p",
        compiler_name="v5",
        units_per_chip=2,
        devices_per_chip=1,
        link=90e9,
        topologies=_CUBES,
        most_cubes=96,
        runtime="v2-alpha-tpuv5",
        machine="ct5p-hightpu",
        image=_UBUNTU_22_IMAGE,
    ),
    "v6e": Generation(
        kind="TPU v6e",
        compiler_name="v6e",
        units_per_chip=1,
        devices_per_chip=1,
        link=90e9,
        topologies=_FLAT,
        most_chips_on_one_host=8,
        runtime="v2-alpha-tpuv6e",
        machine="ct6e-standard",
        image=_UBUNTU_22_IMAGE,
    ),
    "tpu7x": Generation(
        kind="TPU7x",
        compiler_name="tpu7x",
        units_per_chip=2,
        devices_per_chip=2,
        link=90e9,
        topologies=_CUBES,
        most_cubes=144,
        machine="tpu7x-standard",
        image="ubuntu-accel-2404-amd64-tpu-tpu7x",
    ),
}


@dataclasses.dataclass(frozen=True)
class TpuType:
    name: str  # As gcloud spells it.
    family: Generation
    topology: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.topology)

    @property
    def hosts(self) -> int:
        if self.chips <= self.family.most_chips_on_one_host:
            return 1
        return self.chips // CHIPS_PER_HOST

    @property
    def topology_name(self) -> str:
        return "x".join(map(str, self.topology))

    @property
    def machine_type(self) -> str:
        """The Compute Engine machine type of each host."""
        return f"{self.family.machine}-{self.chips // self.hosts}t"


def parse(text: str) -> TpuType:
    name = re.sub("^v5e-", "v5litepod-", text.strip().lower())
    prefix = name.partition("-")[0]
    if prefix not in FAMILIES:
        raise UnknownType(
            f"{name} is not a TPU type. A type is like v4-128, and starts with {', '.join(FAMILIES)} or v5e."
        )
    family = FAMILIES[prefix]
    of_cubes = [_named(prefix, _most_compact(cubes)) for cubes in range(1, family.most_cubes + 1)]
    for found in usual(prefix) + of_cubes:
        if found.name == name:
            return found
    sizes = ", ".join(found.name for found in usual(prefix))
    if of_cubes:
        sizes += f", and any multiple of {of_cubes[0].name} up to {of_cubes[-1].name}"
    raise UnknownType(f"{name} is not a known slice size. That chip comes as {sizes}.")


def usual(prefix: str) -> list[TpuType]:
    """The usual slices of the family whose names start with `prefix`, smallest first."""
    shapes = FAMILIES[prefix].topologies.split()
    return [_named(prefix, tuple(map(int, shape.split("x")))) for shape in shapes]


def _named(prefix: str, topology: tuple[int, ...]) -> TpuType:
    family = FAMILIES[prefix]
    size = math.prod(topology) * family.units_per_chip
    return TpuType(f"{prefix}-{size}", family, topology)


def _most_compact(cubes: int) -> tuple[int, ...]:
    """The topology that Google gives a number of cubes by default: the one nearest to a cube itself."""
    divisors = [number for number in range(1, cubes + 1) if cubes % number == 0]
    boxes = [(x, y, cubes // (x * y)) for x in divisors for y in divisors if cubes % (x * y) == 0]
    best = min(boxes, key=sum)
    return tuple(CUBE_SIDE * side for side in sorted(best))
