"""What each accelerator can do."""

import dataclasses
import functools
import os
import pathlib
import re
import time
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.errors import UserError

_GIB = 2**30
_PROCESSOR = pathlib.Path("/proc/cpuinfo")
_FIRST_GPU_WITH_BFLOAT16 = 8.0  # NVIDIA's compute capability: the A100's.
_USABLE_SHARE_OF_RAM = 0.7  # The rest is for the input, the libraries and other programs.


@dataclasses.dataclass(frozen=True)
class Chip:
    """Figures for one JAX device, which is half a chip on TPU v2, v3 and 7x."""

    flops: float  # Dense bfloat16, a second.
    memory: float  # Bytes that a program may use.
    bandwidth: float  # Bytes a second, to and from that memory.


_V5E = Chip(197e12, 15.75 * _GIB, 819e9)
_V5P = Chip(459e12, 95 * _GIB, 2765e9)
_V6E = Chip(918e12, 31.25 * _GIB, 1638e9)

# By `device_kind`. JAX has two names for some chips.
CHIPS = {
    "TPU v2": Chip(23e12, 7.48 * _GIB, 358e9),
    "TPU v3": Chip(61.5e12, 15.48 * _GIB, 450e9),
    "TPU v4": Chip(275e12, 30.75 * _GIB, 1200e9),
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
    "TPU7x": Chip(1153.5e12, 94.75 * _GIB, 3690e9),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40e9, 1555e9),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 80e9, 2039e9),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80e9, 3350e9),
    "NVIDIA H100 PCIe": Chip(756e12, 80e9, 2000e9),
    "NVIDIA H200": Chip(989e12, 141e9, 4800e9),
    "NVIDIA B200": Chip(2250e12, 180e9, 7700e9),
    "NVIDIA L4": Chip(121e12, 24e9, 300e9),
    "NVIDIA L40S": Chip(362e12, 48e9, 864e9),
}


def peak_flops(mesh: jax.sharding.Mesh, dtype: str) -> float:
    """What MFU is a share of: the published peak, or for any other device its measured rate of matrix products."""
    device = mesh.local_devices[0]
    if device.device_kind in CHIPS:
        return CHIPS[device.device_kind].flops * mesh.size
    rate = measured_flops(device, dtype)
    if device.platform == "cpu":  # A host's simulated CPU devices share its cores.
        return rate * jax.process_count()
    return rate * mesh.size


@functools.cache
def measured_flops(device: Any, dtype: str) -> float:
    """The best of a few square matrix products."""
    size = 512 if device.platform == "cpu" else 4096
    result_dtype = jnp.float32 if device.platform == "cpu" else dtype  # As in `model.products`.
    with jax.set_mesh(jax.sharding.Mesh([device], "one")):
        matrix = jnp.full((size, size), 0.5, dtype)
        seconds = []
        for _ in range(20):
            start = time.perf_counter()
            jnp.matmul(matrix, matrix, preferred_element_type=result_dtype).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def precision_on(platform: str, asked: str = "auto") -> str:
    """The precision that was `asked` for, except that "auto" is "float32" on a GPU that emulates bfloat16, as a T4."""
    if asked != "auto" or platform != "gpu":
        return asked
    capability = getattr(jax.local_devices()[0], "compute_capability", "")  # AMD's are names, such as gfx90a.
    is_old = re.fullmatch(r"\d+\.\d+", capability) and float(capability) < _FIRST_GPU_WITH_BFLOAT16
    return "float32" if is_old else asked


def bfloat16_units() -> list[str]:
    """The processor's instruction sets for bfloat16, as Linux names them. Elsewhere none are known."""
    description = _PROCESSOR.read_text() if _PROCESSOR.exists() else ""
    return sorted(set(re.findall(r"\b\w*bf16\b", description)))


def is_faster_in_bfloat16() -> bool:
    """Whether the processor has x86's units for it. Arm's have not been measured."""
    return bool({"avx512_bf16", "amx_bf16"}.intersection(bfloat16_units()))


def memory(device: Any) -> float:
    """Bytes that this device may use. It is the same on every host of one kind, so they all plan alike."""
    if device.platform == "cpu":
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return ram * _USABLE_SHARE_OF_RAM / jax.local_device_count()
    if device.platform == "tpu" and device.device_kind in CHIPS:
        return CHIPS[device.device_kind].memory
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    if device.device_kind in CHIPS:  # An allocator that reserves nothing reports nothing, and may take the whole card.
        return CHIPS[device.device_kind].memory
    raise UserError(
        f"JAX does not say how much memory this {device.device_kind} has, so the batch cannot be fitted to it. "
        "Unset XLA_PYTHON_CLIENT_ALLOCATOR. To keep JAX from reserving memory, set XLA_PYTHON_CLIENT_PREALLOCATE=false."
    )
