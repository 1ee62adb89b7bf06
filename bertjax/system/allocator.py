"""Makes glibc keep a CPU step's working memory. XLA frees it after each step, and faulting it in again is slow."""

import ctypes
import os
import platform

from bertjax.system import cluster

# The numbers of mallopt's options, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8

_LARGEST_KEPT = 2**31 - 1  # Bytes.


def keep_freed_memory() -> None:
    """For commands, before JAX starts its threads. An accelerator's host is left alone: its threads need arenas."""
    library, _ = platform.libc_ver()
    if library != "glibc" or not _computes_on_cpu():
        return
    set_option = ctypes.CDLL(None).mallopt
    set_option(_ARENA_MAX, 1)  # Only the first arena can hold a block of over 64 MiB.
    set_option(_MMAP_THRESHOLD, _LARGEST_KEPT)
    set_option(_TRIM_THRESHOLD, _LARGEST_KEPT)


def _computes_on_cpu() -> bool:
    has_accelerator = cluster.has_tpu() or cluster.has_nvidia_gpu()
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
