"""The one boundary to Cloud Storage, whose paths start with gs://.

Reads go through gcsfs, which fetches the bytes that it is asked for. All else goes through etils to TensorFlow, as
Orbax's requests do; its files would fetch 64 MiB for the smallest read.

Both clients raise errors of their own. Here a passing error is retried and then becomes an `Outage`. Any other becomes
the `OSError` that a disk would give.
"""

import http
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from etils.epath import gpath, stat_utils

from bertjax.errors import Outage
from bertjax.system.runtime import tensorflow

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 15, 30, 60)  # Seconds before each further try. The clients have already retried for a while.

# TensorFlow reports a 503 as Unavailable, and as Aborted once its own retries are used up.
_PASSING = ("Unavailable", "Aborted", "DeadlineExceeded", "Internal", "ResourceExhausted", "Unknown")
_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
_LASTING = {"NotFound": FileNotFoundError, "PermissionDenied": PermissionError, "Unauthenticated": PermissionError}
_DENIED_STATUS = (401, 403)

# A stream's requests grow from the first size to the largest for as long as it is read in order.
_FIRST_REQUEST_BYTES = 1 << 20
_LARGEST_REQUEST_BYTES = 1 << 25


def retrying(call: Callable[[], T], path: os.PathLike[str]) -> T:
    """Makes a request that is safe to repeat."""
    waits = iter(WAITS)
    while True:
        try:
            return call()
        except Exception as error:
            if not _is_passing(error):
                raise _as_os_error(error, path) from error.__cause__
            if (wait := next(waits, None)) is None:
                raise Outage(f"{path} could not be reached, however often it was tried ({_brief(error)}).") from error
        time.sleep(wait)


def raise_if_unreachable(error: BaseException, path: str | os.PathLike[str]) -> None:
    """Raises if another library's error says that a bucket is out of reach, and not what is stored there."""
    if "://" not in os.fspath(path):
        return
    cause: BaseException | None = error
    while isinstance(cause, Exception):
        if _is_passing(cause):
            raise Outage(f"{path} could not be reached ({_brief(cause)}).") from error
        if _LASTING.get(_tensorflow_kind(cause) or "") is PermissionError:
            raise PermissionError(f"{path}: {_brief(cause)}") from error
        cause = cause.__cause__


class BucketPath(gpath.PosixGPath):
    """An etils path whose requests all go through `retrying`."""

    @property
    def _backend(self) -> Any:
        tensorflow()  # Before etils loads it, with its log on and the GPUs in its sight.
        return super()._backend

    @property
    def _is_whole_bucket(self) -> bool:
        """Whether a path names a bucket and nothing in it.

        TensorFlow asks about such a path with storage.buckets.get, a right that the roles for objects lack.
        """
        return "/" not in os.fspath(self).removeprefix("gs://")

    def exists(self) -> bool:
        return self._is_whole_bucket or retrying(super().exists, self)

    def stat(self) -> Any:
        if self._is_whole_bucket:
            return stat_utils.StatResult(is_directory=True, length=0, mtime=0)
        return retrying(super().stat, self)

    def is_dir(self) -> bool:
        try:  # TensorFlow's own test answers False after any error.
            return self.stat().is_directory
        except FileNotFoundError:
            return False

    def iterdir(self) -> Iterator[Self]:
        if self._is_whole_bucket:
            names = retrying(lambda: _gcsfs().ls(os.fspath(self), refresh=True), self)
            return (type(self)(f"gs://{name}") for name in names)
        unguarded = super().iterdir

        def children() -> list[Self]:
            try:
                return list(unguarded())
            except Exception as error:
                # TensorFlow starts with that same test, and so may call a folder missing when a request has failed.
                if _tensorflow_kind(error) == "NotFound" and self.is_dir():
                    raise ConnectionError(_brief(error)) from error
                raise

        return iter(retrying(children, self))

    def glob(self, pattern: str) -> Iterator[Self]:
        unguarded = super().glob
        return iter(retrying(lambda: list(unguarded(pattern)), self))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders to make. TensorFlow would ask about each parent, up to the bucket itself."""

    def unlink(self, missing_ok: bool = False) -> None:
        unguarded = super().unlink
        retrying(lambda: unguarded(missing_ok), self)

    def rmtree(self, missing_ok: bool = False) -> None:
        unguarded = super().rmtree
        retrying(lambda: unguarded(missing_ok), self)

    def touch(self, mode: int | None = None, exist_ok: bool = True) -> None:
        self.write_bytes(b"")

    def write_bytes(self, data: bytes) -> int:
        """The object appears only when its upload is complete."""
        open_unguarded = super().open

        def upload() -> None:
            with open_unguarded("wb") as stream:
                stream.write(data)

        retrying(upload, self)
        return len(data)

    def upload(self, source: str) -> None:
        """`write_bytes` for a local file of any size, in one call, so that Ctrl-C cannot commit a part of it."""
        retrying(lambda: gpath.PosixGPath(source).copy(self, overwrite=True), self)

    def open(self, mode: str = "r", **_: Any) -> Any:  # type: ignore[override]
        """Opens the object for reading. An object is always written whole."""
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"{self} is in a bucket, and cannot be opened with mode {mode!r}.")
        stream = io.BufferedReader(_Reader(self), _LARGEST_REQUEST_BYTES)
        return stream if mode == "rb" else io.TextIOWrapper(stream, "utf-8")

    def read_range(self, start: int, size: int) -> bytes:
        """One request, with nothing read ahead. It returns fewer bytes than `size` if the object ends first."""

        def fetch() -> bytes:
            try:
                return _gcsfs().cat_file(os.fspath(self), start, start + size)
            except Exception as error:
                if getattr(error, "code", None) == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b""
                raise

        return retrying(fetch, self)


class _Reader(io.RawIOBase):
    """An object's bytes, by ranged requests."""

    def __init__(self, path: BucketPath):
        self._path = path
        self._position = 0
        self._request_bytes = _FIRST_REQUEST_BYTES
        self._end: int | None = None  # Known once a request has come back short.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._path.stat().length
        elif whence == os.SEEK_CUR:
            offset += self._position
        if offset != self._position:
            self._request_bytes = _FIRST_REQUEST_BYTES
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        content = self._fetch(min(len(buffer), self._request_bytes))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._fetch(_LARGEST_REQUEST_BYTES), b""))

    def _fetch(self, size: int) -> bytes:
        if self._end is not None and self._position >= self._end:
            return b""
        content = self._path.read_range(self._position, size)
        self._position += len(content)
        self._request_bytes = min(2 * self._request_bytes, _LARGEST_REQUEST_BYTES)
        if len(content) < size:
            self._end = self._position
        return content


def _gcsfs() -> Any:
    """The client, of which gcsfs keeps one for each process."""
    import gcsfs

    return gcsfs.GCSFileSystem()


def _tensorflow_kind(error: Exception) -> str | None:
    """The class's name without its "Error", if it is one of TensorFlow's."""
    loaded = sys.modules.get("tensorflow")
    if loaded and isinstance(error, loaded.errors.OpError):
        return type(error).__name__.removesuffix("Error")
    return None


def _is_passing(error: Exception) -> bool:
    gcsfs = sys.modules.get("gcsfs")
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or _tensorflow_kind(error) in _PASSING
        or _status(error) in _PASSING_STATUS
        or (gcsfs is not None and gcsfs.retry.is_retriable(error))
    )


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error of gcsfs's."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return http.HTTPStatus.FORBIDDEN
    code = getattr(error, "code", None)
    return code if isinstance(code, int) else None


def _as_os_error(error: Exception, path: os.PathLike[str]) -> Exception:
    if kind := _tensorflow_kind(error):
        return _LASTING.get(kind, OSError)(f"{path}: {_brief(error)}")
    if isinstance(error, FileNotFoundError):  # gcsfs would name the address of its request.
        return FileNotFoundError(f"{path} does not exist.")
    if status := _status(error):
        return (PermissionError if status in _DENIED_STATUS else OSError)(f"{path}: {_brief(error)}")
    return error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
