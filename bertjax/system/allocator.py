"""Makes glibc keep a CPU step's working memory. XLA frees it after each step, and faulting it in again is slow."""

import ctypes
import os
import platform

from bertjax.system import cluster

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From malloc.h.
_LARGEST_KEPT = 2**31 - 1


def keep_freed_memory() -> None:
    """For commands, before JAX starts its threads. An accelerator's host is left alone: its threads need arenas."""
    from jax._src import hardware_utils

    accelerated = cluster.has_tpu() or hardware_utils.has_visible_nvidia_gpu()
    if platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerated):
        set_option = ctypes.CDLL(None).mallopt
        set_option(_ARENA_MAX, 1)  # Only the first arena can hold a block of over 64 MiB.
        set_option(_MMAP_THRESHOLD, _LARGEST_KEPT)
        set_option(_TRIM_THRESHOLD, _LARGEST_KEPT)
