"""What `plan` knows of the hardware that a run would rent: a TPU slice such as v4-128, or GPUs such as h100-8.

Each also gives devices that a program can be compiled for on a machine that has none.
"""

import dataclasses
import importlib.metadata
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Protocol

from jax.experimental import topologies

from bertjax.errors import UserError
from bertjax.planning import tpu_types
from bertjax.system import cluster
from bertjax.system.hardware import CHIPS, Chip

GPUS_PER_HOST = 8
MOST_GPUS = 4096
USABLE_SHARE = 0.75  # Of a card's memory, which is what JAX reserves unless it is told otherwise.

# Bytes a second into one host, assumed. Machines with NVLink are built for clusters, and get a faster network.
_FAST_NETWORK, _PLAIN_NETWORK = 100e9, 12.5e9
_NAME = re.compile(r"(?P<card>.+?)(-(?P<count>[0-9]{1,9}))?")
_KIB = 1024


class Machines(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def platform(self) -> str:
        """JAX's name for it: "tpu" or "gpu"."""

    @property
    def chips(self) -> int:
        """What is paid for. Some TPU chips are two devices each."""

    @property
    def device_count(self) -> int: ...

    @property
    def device(self) -> Chip: ...

    @property
    def interconnect(self) -> float:
        """Bytes a second that a device receives in an all-gather."""

    def devices(self) -> list[Any]:
        """Devices that programs can be compiled for, but not run on."""

    def smaller(self) -> Sequence["Machines"]:
        """The usual smaller numbers of the same chip, largest first."""

    def assumptions(self) -> list[str]:
        """What is taken for granted in the figures above, in sentences."""


class Slice(tpu_types.TpuType):
    platform = "tpu"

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
            return (self.chips >= tpu_types.CUBE_CHIPS,) * 3
        return (*(size == 16 for size in self.topology), False)

    @property
    def interconnect(self) -> float:
        """Bytes a second that a device receives in an all-gather: a link for each axis, and two for a ring."""
        links = sum(1 + ring for size, ring in zip(self.topology, self.wraps, strict=False) if size > 1)
        return links * self.family.link / self.family.devices_per_chip if links else math.inf

    def smaller(self) -> list["Slice"]:
        """The usual smaller slices of the same chip, largest first."""
        usual = tpu_types.usual(self.name.partition("-")[0])
        return [describe_slice(other.name) for other in reversed(usual) if other.chips < self.chips]

    def assumptions(self) -> list[str]:
        if self.chips == 1:
            return []
        return [f"Each link between two chips carries {self.family.link / 1e9:.0f} GB/s each way."]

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
            topology_name=f"{self.family.compiler_name}:{self.topology_name}",
            chip_config_name="megacore" if self.family.compiler_name in ("v4", "v5") else "default",
            chips_per_host_bounds=(2, 2, 1) if self.chips > 1 else (1, 1, 1),
            num_slices=1,
            wrap=self.wraps,
        ).devices


def describe_slice(name: str) -> Slice:
    try:
        found = tpu_types.parse(name)
    except tpu_types.UnknownType as error:
        raise UserError(str(error)) from None
    return Slice(found.name, found.family, found.topology)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The limits of one compute capability, from the table of them in NVIDIA's CUDA programming guide."""

    capability: tuple[int, int]
    shared_memory: int  # Bytes in one multiprocessor. A kernel can have all but 1 KiB.
    threads: int  # In one multiprocessor.


@dataclasses.dataclass(frozen=True)
class Target:
    """What the compiler has to know of a card."""

    kind: str  # JAX's `device_kind`.
    architecture: Architecture
    multiprocessors: int
    cache: int  # MiB of L2.
    clock: float  # GHz.
    same_chip_as: str = ""  # If Pallas knows the card only once it is there, the kind that it knows by name.


@dataclasses.dataclass(frozen=True)
class Card:
    target: Target
    link: float  # Bytes a second, each way, to the other cards of its host. NVIDIA quotes both ways together.
    network: float

    @property
    def chip(self) -> Chip:
        return CHIPS[self.target.kind]


ADA = Architecture((8, 9), 100 * _KIB, 1536)


AMPERE = Architecture((8, 0), 164 * _KIB, 2048)
BLACKWELL = Architecture((10, 0), 228 * _KIB, 2048)
HOPPER = Architecture((9, 0), 228 * _KIB, 2048)


CARDS = {
    "a100": Card(Target("NVIDIA A100-SXM4-40GB", AMPERE, 108, 40, 1.41), link=300e9, network=_FAST_NETWORK),
    "a100-80gb": Card(Target("NVIDIA A100-SXM4-80GB", AMPERE, 108, 40, 1.41), link=300e9, network=_FAST_NETWORK),
    "h100": Card(Target("NVIDIA H100 80GB HBM3", HOPPER, 132, 50, 1.98), link=450e9, network=_FAST_NETWORK),
    "h100-pcie": Card(Target("NVIDIA H100 PCIe", HOPPER, 114, 50, 1.755), link=64e9, network=_PLAIN_NETWORK),
    "h200": Card(Target("NVIDIA H200", HOPPER, 132, 50, 1.98), link=450e9, network=_FAST_NETWORK),
    "b200": Card(Target("NVIDIA B200", BLACKWELL, 148, 126, 1.965), link=900e9, network=_FAST_NETWORK),
    "l4": Card(Target("NVIDIA L4", ADA, 58, 48, 2.04), link=32e9, network=_PLAIN_NETWORK),
    "l40s": Card(Target("NVIDIA L40S", ADA, 142, 96, 2.52, "NVIDIA L40"), link=32e9, network=_PLAIN_NETWORK),
}


@dataclasses.dataclass(frozen=True)
class Gpus:
    card_name: str
    chips: int
    platform = "gpu"

    @property
    def name(self) -> str:
        return f"{self.card_name}-{self.chips}"

    @property
    def card(self) -> Card:
        return CARDS[self.card_name]

    @property
    def device_count(self) -> int:
        return self.chips

    @property
    def device(self) -> Chip:
        return dataclasses.replace(self.card.chip, memory=USABLE_SHARE * self.card.chip.memory)

    @property
    def interconnect(self) -> float:
        """A host receives the other hosts' shares once, and passes them round its own cards."""
        if self.chips == 1:
            return math.inf
        if self.chips <= GPUS_PER_HOST:
            return self.card.link
        return min(self.card.link, self.card.network)

    def devices(self) -> list[Any]:
        """Devices that programs can be compiled for, but not run on."""
        per_host = min(self.chips, GPUS_PER_HOST)
        chip = self.card.chip
        return gpu_devices(self.card.target, chip.memory, chip.bandwidth, self.chips // per_host, per_host)

    def smaller(self) -> list["Gpus"]:
        powers_of_two = (1 << power for power in reversed(range(self.chips.bit_length())))
        return [Gpus(self.card_name, count) for count in powers_of_two if count < self.chips]

    def assumptions(self) -> list[str]:
        lines = [
            f"JAX keeps to its default of {USABLE_SHARE:.0%} of each card's {self.card.chip.memory / 1e9:.0f} GB.",
            "The program needs the memory that XLA's compiler gives it, and its libraries need none of JAX's share.",
        ]
        if self.chips > 1:
            lines.append(
                f"The cards of a host exchange {self.card.link / 1e9:.0f} GB/s each way, their published peak."
            )
        if self.chips > GPUS_PER_HOST:
            lines.append(f"Each host has {GPUS_PER_HOST} cards, and a network of {self.card.network / 1e9:g} GB/s.")
        return lines


def describe_gpus(name: str) -> Gpus:
    """A card's name alone is one card."""
    match = _NAME.fullmatch(name.strip().lower())
    card_name = match["card"].replace("a100-40gb", "a100") if match else ""
    if not match or card_name not in CARDS:
        raise UserError(f"{name} is not a GPU type. A type is like h100-8: one of {', '.join(CARDS)}, and how many.")
    count = int(match["count"] or 1)
    fills_hosts = count <= GPUS_PER_HOST or count % GPUS_PER_HOST == 0
    if not 1 <= count <= MOST_GPUS or not fills_hosts:
        raise UserError(
            f"{name} has {count} cards. Give 1 to {GPUS_PER_HOST} for one host, or a multiple of {GPUS_PER_HOST} up to "
            f"{MOST_GPUS} for several."
        )
    return Gpus(card_name, count)


def has_gpu_compiler() -> bool:
    return any(entry.name.startswith("xla_cuda") for entry in importlib.metadata.entry_points(group="jax_plugins"))


def gpu_devices(target: Target, memory: float, bandwidth: float, hosts: int, per_host: int) -> list[Any]:
    if not has_gpu_compiler():
        raise UserError(
            "Compiling for a GPU needs JAX's CUDA plugin and NVIDIA's assembler, but no card or driver. In a checkout, "
            'on Linux and with Python 3.12 or newer, run `pip install ".[gpu-compiler]"`.'
        )
    description = _description(target, memory, bandwidth)
    return topologies.get_topology_desc(
        target.kind, "cuda", target_config=description, topology=f"{hosts}x1x{per_host}"
    ).devices


def _description(target: Target, memory: float, bandwidth: float) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    architecture = target.architecture
    major, minor = architecture.capability
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{target.same_chip_as or target.kind}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
            core_count: {target.multiprocessors}
            fpus_per_core: {64 if architecture == AMPERE else 128}
            clock_rate_ghz: {target.clock}
            device_memory_size: {int(memory)}
            memory_bandwidth: {int(bandwidth)}
            l2_cache_size: {target.cache * _KIB**2}
            shared_memory_per_core: {architecture.shared_memory}
            shared_memory_per_block_optin: {architecture.shared_memory - _KIB}
            shared_memory_per_block: {48 * _KIB}
            threads_per_core_limit: {architecture.threads}
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
        }}
    """
