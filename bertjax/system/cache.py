"""Copies of bucket objects on this host's disk, in one folder of bounded size that every run and restart shares.

When a new copy would not fit, those that were used longest ago make room.
"""

import contextlib
import hashlib
import os
import pathlib
import shutil
import uuid

from bertjax.errors import UserError
from bertjax.system.bucket import BucketPath

DEFAULT_GIGABYTES = 40  # A TPU VM's boot disk has 100 GiB.

_BLOCK_BYTES = 1 << 24


def folder() -> pathlib.Path:
    default = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "bertjax"
    return pathlib.Path(os.environ.get("BERTJAX_CACHE_DIR") or default) / "objects"


def limit() -> float:
    """In bytes."""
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
    copy = folder() / f"{_digest(file)}-{_digest(version)}"
    try:
        os.utime(copy)
    except FileNotFoundError:
        _download(file, copy)
    return os.fspath(copy)


def drop(file: BucketPath) -> None:
    for copy in folder().glob(f"{_digest(file)}-*"):
        copy.unlink(missing_ok=True)


def _download(file: BucketPath, copy: pathlib.Path) -> None:
    folder().mkdir(parents=True, exist_ok=True)
    _make_room(file.stat().length)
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


def _make_room(size: int) -> None:
    copies = {}
    for copy in folder().iterdir():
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
