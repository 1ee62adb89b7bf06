"""One trainer to a workdir. A dead trainer's lock clears by itself."""

import contextlib
import dataclasses
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from bertjax.errors import EXIT_FAILED, Outage, UserError
from bertjax.system import files, process

RENEW_SECONDS = 5.0
EXPIRE_SECONDS = 30.0

log = logging.getLogger(__name__)


class InUse(UserError):
    """Another process holds the lock."""


@dataclasses.dataclass
class Held:
    """A lock in a bucket can be lost. That ends a command at once; a guest in another program learns of it here."""

    lost: str = ""  # A message, once it is.

    def check(self) -> None:
        if self.lost:
            raise UserError(self.lost)


def hold(folder: files.Path, held: Held | None = None) -> contextlib.AbstractContextManager[None]:
    folder.mkdir(parents=True, exist_ok=True)
    return _lease(folder, held or Held()) if files.is_remote(folder) else _file_lock(folder)


def _in_use(folder: files.Path, owner: str = "") -> InUse:
    return InUse(f"Another trainer{owner} is running in {folder}. Stop it, or choose another --workdir.")


@contextlib.contextmanager
def _file_lock(folder: files.Path) -> Iterator[None]:
    """The kernel releases this lock when its process dies. The wait covers one that is dying just now."""
    lock = filelock.FileLock(os.fspath(folder / ".lock"), timeout=3)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(folder: files.Path, held: Held) -> Iterator[None]:
    """An object store has no locks, so the holder keeps rewriting a file. One that stops changing is free.

    Only changes are compared, never clocks. If two trainers start together, the one that was overwritten leaves.
    """
    file = folder / ".lease"
    me = f"{socket.gethostname()}/{uuid.uuid4().hex[:8]}"

    def read() -> str:
        try:
            return file.read_text()
        except FileNotFoundError:
            return ""

    if seen := read():
        log.info("Waiting up to %.0f seconds to see whether the previous trainer is still alive.", EXPIRE_SECONDS)
        deadline = time.monotonic() + EXPIRE_SECONDS
        while time.monotonic() < deadline and (now := read()):
            if now != seen:
                raise _in_use(folder, owner=f" ({now.split()[0]})")
            time.sleep(RENEW_SECONDS / 2)
    files.write_text(file, f"{me} 0")
    time.sleep(RENEW_SECONDS / 2)
    if not read().startswith(me):
        raise _in_use(folder)

    done = threading.Event()
    is_guest = process.is_guest()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            try:
                if (now := read()) and not now.startswith(me):
                    held.lost = f"Another trainer has taken over {folder}. Stopping at once."
                    if is_guest:
                        return
                    log.error("%s", held.lost)
                    os._exit(EXIT_FAILED)
                files.write_text(file, f"{me} {time.time()}")
            except (OSError, Outage) as error:  # The renewals must go on.
                log.warning("Could not renew %s: %s", file, error)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if not held.lost:
            with contextlib.suppress(OSError, Outage):  # A lease that stays behind only expires.
                file.unlink(missing_ok=True)
