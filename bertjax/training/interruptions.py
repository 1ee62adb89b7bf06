"""What can interrupt training from outside: a signal, the checkpoint clock, and a host that hangs."""

import contextlib
import enum
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.errors import EXIT_RETRY, Retry
from bertjax.system import hosts
from bertjax.training import sharding

log = logging.getLogger(__name__)


class Interrupted(Retry, KeyboardInterrupt):
    """Ctrl-C, once the run is saved. To a command it is a reason to retry, and to a notebook its usual interrupt."""


class HostRequest(enum.IntEnum):
    NONE = 0
    SAVE = 1
    SAVE_AND_STOP = 2


class Interruptions:
    """Each host feeds its request into the step, which returns the largest; so all hosts act on the same step."""

    def __init__(self, mesh: Mesh, checkpoint_minutes: float, hang_minutes: float):
        self._save_seconds = 60 * checkpoint_minutes
        self._hang_seconds = 60 * hang_minutes
        self._saved = self._moved = time.monotonic()
        self._signal: int | None = None  # The last one that came.
        self._must_stop = False
        self._arrays = requests_on(mesh)

    def request(self) -> HostRequest:
        if self._signal or self._must_stop:
            return HostRequest.SAVE_AND_STOP
        overdue = self._save_seconds and time.monotonic() - self._saved > self._save_seconds
        return HostRequest.SAVE if overdue else HostRequest.NONE

    def request_array(self) -> jax.Array:
        return self._arrays[self.request()]

    def ask_to_stop(self) -> None:
        self._must_stop = True

    def stop(self, message: str) -> Retry:
        """What to raise when all hosts have saved on a signal."""
        kind = Interrupted if self._signal == signal.SIGINT else Retry
        return kind(message, agreed=True)

    def saved(self) -> None:
        self._saved = time.monotonic()

    def moved(self) -> None:
        self._moved = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        if hosts.count() > 1 and self._hang_seconds:
            threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        # Python cannot put back a handler that it did not install itself.
        previous = {number: signal.signal(number, self._on_signal) for number in numbers if _is_pythons(number)}
        try:
            yield
        finally:
            done.set()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signal and number == signal.SIGINT and hosts.count() == 1:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        self._signal = number

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(1):
            if time.monotonic() - self._moved > self._hang_seconds:
                log.error("No step has finished for hang_minutes; a host seems to hang. Exiting for a retry.")
                os._exit(EXIT_RETRY)


def _is_pythons(number: int) -> bool:
    return signal.getsignal(number) is not None


def request_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def requests_on(mesh: Mesh) -> list[jax.Array]:
    """Returns for each request the [devices] array in which this host's devices ask for it."""
    return [
        sharding.put_whole(np.full(mesh.size, request, np.int32), request_sharding(mesh)) for request in HostRequest
    ]
