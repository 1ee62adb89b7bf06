"""Copies of bucket objects on this host's disk, in one folder of bounded size that every run and restart shares.

A copy is of a whole object (`fetch`) or of a range of one (`keep` and `recall`). When a new copy would not fit, those
that were used longest ago make room.

JAX's compiled programs are kept here too.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pathlib
import re
import shutil
import sys
import threading
import uuid
import zlib

from bertjax.errors import UserError
from bertjax.system.bucket import BucketPath

DEFAULT_GIGABYTES = 40  # A TPU VM's boot disk has 100 GiB.
_PRIVATE = 0o700  # The mode of a cache's folder. Others on this host may have no right to the bucket.
_MOST_COMPILED_BYTES = 500_000_000
_COPY = re.compile(r"([0-9a-f]{32}|partial)-[0-9a-f]{32}")
_BLOCK_BYTES = 1 << 24

# Ranges are too many to list the folder for each. So a process makes room for an allowance, and looks again when it
# has written that much. It leaves room for as much from other processes, which it cannot see in the meantime.
_ALLOWANCE_SHARE = 1 / 32
_PROCESSES = 4
_allowances: dict[tuple[pathlib.Path, float], float] = {}  # The bytes left, by the cache's folder and limit.
_lock = threading.Lock()
_CHECKED = ".checked"  # An empty file, as old as the last look for damage.
_ZSTD_START = b"\x28\xb5\x2f\xfd"

log = logging.getLogger(__name__)


def folder() -> pathlib.Path:
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "bertjax"
    return pathlib.Path(os.environ.get("BERTJAX_CACHE_DIR") or default) / "objects"


def keep_compiled_programs() -> None:
    """Has JAX keep what it compiles beside the copies, unless the user has named a folder or none can be made."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    programs = folder().with_name("compiled")
    with contextlib.suppress(OSError):
        programs.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not os.access(programs, os.W_OK):
        return
    drop_damaged_programs(programs)
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(programs),
        "JAX_COMPILATION_CACHE_MAX_SIZE": _MOST_COMPILED_BYTES,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    for variable in settings.keys() - os.environ.keys():
        os.environ[variable] = str(settings[variable])
        if "jax" in sys.modules:  # It read the variables when it loaded.
            sys.modules["jax"].config.update(variable.lower(), settings[variable])


def limit() -> float:
    """Returns the most bytes that the cache may hold."""
    setting = os.environ.get("BERTJAX_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(setting) * 1e9
    except ValueError:
        raise UserError(f"BERTJAX_CACHE_GB={setting} is not a number of gigabytes.") from None


def fetch(file: BucketPath, version: object = None) -> str:
    """The path of a copy. `version` changes with the object's content; by default it is asked of the bucket."""
    if version is None:
        status = file.stat()
        version = (status.length, status.mtime)
    copy = _copy_of(file, version)
    try:
        os.utime(copy)
    except FileNotFoundError:
        _download(file, copy)
    return os.fspath(copy)


def recall(file: BucketPath, key: object) -> bytes | None:
    """What `keep` was given, if it is still here. The caller checks it, since a disk may damage it."""
    copy = _copy_of(file, key)
    try:
        os.utime(copy)
        return copy.read_bytes()
    except OSError:
        return None


def keep(file: BucketPath, key: object, content: bytes) -> None:
    """Keeps a range of an object, if it can. `key` says which range, and of which version."""
    cache_folder, most = folder(), limit()
    if len(content) > most:
        return
    with _lock:
        try:
            allowance = _allowances.get((cache_folder, most), 0)
            if allowance < len(content) or not cache_folder.exists():
                allowance = max(most * _ALLOWANCE_SHARE, len(content))
                cache_folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
                _make_room(allowance * _PROCESSES)
            _allowances[cache_folder, most] = allowance - len(content)
            _copy_of(file, key).write_bytes(content)
        except OSError as error:
            _warn_once(cache_folder, error.strerror)


def drop(file: BucketPath) -> None:
    for copy in folder().glob(f"{_digest(file)}-*"):
        copy.unlink(missing_ok=True)


def drop_damaged_programs(folder: pathlib.Path) -> None:
    """Deletes the programs that a full disk or a kill has cut short. JAX writes in place, and replaces none."""
    checked = folder / _CHECKED
    with contextlib.suppress(OSError):  # The folder is new or read-only, or another command is making room in it.
        last_look = checked.stat().st_mtime_ns if checked.exists() else 0
        written = {entry: entry.stat().st_mtime_ns for entry in folder.glob("*-cache")}
        for entry, time in written.items():
            if time > last_look and not _is_whole(entry.read_bytes()):
                entry.unlink()
        newest = max([last_look, *written.values()])
        checked.touch()
        os.utime(checked, ns=(newest, newest))


def _copy_of(file: BucketPath, version: object) -> pathlib.Path:
    return folder() / f"{_digest(file)}-{_digest(version)}"


@functools.cache
def _warn_once(cache_folder: pathlib.Path, reason: str) -> None:
    log.warning(
        f"The cache {cache_folder} cannot be written ({reason}), so the bucket is asked each time. Set "
        "BERTJAX_CACHE_DIR to another folder, or lower BERTJAX_CACHE_GB."
    )


def _download(file: BucketPath, copy: pathlib.Path) -> None:
    folder().mkdir(_PRIVATE, parents=True, exist_ok=True)
    _make_room(file.stat().length)
    _allowances.clear()  # This copy may take the room that was made for ranges.
    partial = copy.with_name(f"partial-{uuid.uuid4().hex}")
    try:
        with file.open("rb") as source, partial.open("wb") as target:
            shutil.copyfileobj(source, target, _BLOCK_BYTES)
        partial.replace(copy)
    except OSError as error:
        if error.errno:
            error.filename = os.fspath(folder())
        raise
    finally:
        partial.unlink(missing_ok=True)


def _make_room(size: float) -> None:
    copies = {}
    for copy in folder().iterdir():
        if not _COPY.fullmatch(copy.name):  # BERTJAX_CACHE_DIR may name a folder that has other uses.
            continue
        with contextlib.suppress(FileNotFoundError):  # Another thread or run may be making room too.
            copies[copy] = copy.stat()
    excess = sum(status.st_size for status in copies.values()) + size - limit()
    for copy in sorted(copies, key=lambda copy: copies[copy].st_mtime):
        if excess <= 0:
            return
        copy.unlink(missing_ok=True)
        excess -= copies[copy].st_size


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:32]


def _is_whole(entry: bytes) -> bool:
    """Whether a cached program decompresses. JAX uses Zstandard where Python has it, and otherwise zlib."""
    try:
        if entry.startswith(_ZSTD_START):
            import pyarrow

            pyarrow.CompressedInputStream(pyarrow.BufferReader(entry), "zstd").read()
        else:
            zlib.decompress(entry)
    except (OSError, zlib.error):
        return False
    return True
