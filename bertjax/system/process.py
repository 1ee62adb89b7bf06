"""Whose process this is. A command has its own; `bertjax.fit` is a guest in a notebook or in another program.

A guest never ends the process, and what it has to change for all threads it puts back.
"""

import contextlib
import contextvars
import csv
import ctypes
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator

from bertjax.system import cluster, progress

# The numbers of mallopt's options, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
LARGEST_KEPT = 2**31 - 1  # Bytes.
_is_guest = contextvars.ContextVar("is_guest", default=False)


def keep_freed_memory() -> None:
    """Makes glibc keep a CPU step's working memory. XLA frees it after each step, and faulting it in again is slow.

    For commands, before JAX starts its threads. An accelerator's host is left alone: its threads need arenas.
    """
    library, _ = platform.libc_ver()
    if library != "glibc" or not _computes_on_cpu():
        return
    set_option = ctypes.CDLL(None).mallopt
    set_option(_ARENA_MAX, 1)  # Only the first arena can hold a block of over 64 MiB.
    set_option(_MMAP_THRESHOLD, LARGEST_KEPT)
    set_option(_TRIM_THRESHOLD, LARGEST_KEPT)


class _Guests:
    """Several threads may be guests at once, so the first one in makes the changes and the last one out undoes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._undo = contextlib.ExitStack()

    def enter(self) -> None:
        with self._lock:
            if self._count == 0:
                _show_progress(self._undo)
                _guard_against_libraries(self._undo)
            self._count += 1

    def leave(self) -> None:
        with self._lock:
            self._count -= 1
            if self._count == 0:
                self._undo.close()


_guests = _Guests()


def is_guest() -> bool:
    return _is_guest.get()


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    _guests.enter()
    token = _is_guest.set(True)
    try:
        yield
    finally:
        _is_guest.reset(token)
        _guests.leave()


def _computes_on_cpu() -> bool:
    has_accelerator = cluster.has_tpu() or cluster.has_nvidia_gpu()
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator


def _show_progress(undo: contextlib.ExitStack) -> None:
    """Prints what a command would, unless the program has said what it wants of bertjax's log."""
    log = logging.getLogger("bertjax")
    if log.handlers or log.level != logging.NOTSET or log.getEffectiveLevel() != logging.WARNING:
        return
    handler = progress.log_handler()
    undo.callback(log.removeHandler, handler)
    undo.callback(log.setLevel, logging.NOTSET)
    undo.callback(setattr, log, "propagate", log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _guard_against_libraries(undo: contextlib.ExitStack) -> None:
    # Orbax logs through absl, which calls `logging.basicConfig` if the root logger has no handler. The program's own
    # call would then do nothing. The stand-in is what Python uses anyway when there is no handler.
    root = logging.getLogger()
    if not root.handlers:
        stand_in = logging.lastResort or logging.NullHandler()
        root.addHandler(stand_in)
        undo.callback(root.removeHandler, stand_in)

    if "tensorflow" in sys.modules:  # The program uses it too, and bertjax quietens it.
        tensorflow_log = sys.modules["tensorflow"].get_logger()
        undo.callback(tensorflow_log.setLevel, tensorflow_log.level)
    gcsfs_log = logging.getLogger("gcsfs")
    if gcsfs_log.level == logging.NOTSET:  # It logs a traceback for each error that it also raises.
        undo.callback(gcsfs_log.setLevel, logging.NOTSET)
        gcsfs_log.setLevel(logging.CRITICAL)
    undo.callback(csv.field_size_limit, csv.field_size_limit())
