"""What a slice type such as v5p-128 stands for in each of Google's two APIs."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from gcloud import LaunchError


class Generation(NamedTuple):
    per_chip: int  # What one chip adds to the number in the type's name.
    runtime: str | None  # For queued resources.
    machine: str | None = None  # For instance groups, as is the image.
    image: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"


GENERATIONS = {
    "v2": Generation(2, "tpu-ubuntu2204-base"),
    "v3": Generation(2, "tpu-ubuntu2204-base"),
    "v4": Generation(2, "tpu-ubuntu2204-base"),
    "v5litepod": Generation(1, "v2-alpha-tpuv5-lite"),
    "v5p": Generation(2, "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": Generation(1, "v2-alpha-tpuv6e", "ct6e-standard"),
    "tpu7x": Generation(2, None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}

# Topologies by number of chips. v5e and v6e are grids; the others have three dimensions.
GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CUBES = {
    4: "2x2x1",
    8: "2x2x2",
    16: "2x2x4",
    32: "2x4x4",
    64: "4x4x4",
    128: "4x4x8",
    256: "4x8x8",
    512: "8x8x8",
    1024: "8x8x16",
    2048: "8x16x16",
    4096: "16x16x16",
}


@dataclass(frozen=True)
class Hardware:
    name: str
    generation: Generation
    chips: int

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        name = text.lower().replace("v5e-", "v5litepod-")
        match = re.fullmatch(r"(\w+)-([1-9][0-9]*)", name)
        if not match or match[1] not in GENERATIONS:
            raise LaunchError(f"--tpu {text!r} is not a slice type. The types are {'-N, '.join(GENERATIONS)}-N.")
        generation, size = GENERATIONS[match[1]], int(match[2])
        if generation.per_chip == 1 and size not in GRIDS:
            raise LaunchError(f"There is no {text}. The sizes are {', '.join(map(str, GRIDS))}.")
        if generation.per_chip == 2 and size % 8:
            raise LaunchError(f"There is no {text}. The size counts cores, eight to a host.")
        return cls(name, generation, size // generation.per_chip)

    @property
    def hosts(self) -> int:
        """In an instance group. A queued resource is asked for its own count."""
        return 1 if self.generation.per_chip == 1 and self.chips <= 8 else self.chips // 4

    @property
    def machine_type(self) -> str:
        return f"{self.generation.machine}-{self.chips // self.hosts}t"

    @property
    def topology(self) -> str:
        shapes = GRIDS if self.generation.per_chip == 1 else CUBES
        if self.chips not in shapes:
            sizes = ", ".join(str(chips * self.generation.per_chip) for chips in shapes)
            raise LaunchError(f"No topology is known for {self.name} as an instance group. Known sizes: {sizes}.")
        return shapes[self.chips]
