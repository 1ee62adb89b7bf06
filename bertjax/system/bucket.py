"""The one boundary to object stores such as gs://.

Their clients raise errors of their own: TensorFlow's `OpError`s, and gcsfs's `HttpError` where TensorFlow is absent.
Here a passing error is retried and then becomes an `Outage`. Any other becomes the `OSError` that a disk would give.
"""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from etils.epath import gpath

from bertjax.errors import Outage

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 15, 30, 60)  # Seconds before each further try. The clients have already retried for a while.

# TensorFlow reports a 503 as Unavailable, and as Aborted once its own retries are used up.
_PASSING = ("Unavailable", "Aborted", "DeadlineExceeded", "Internal", "ResourceExhausted", "Unknown")
_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
_LASTING = {"NotFound": FileNotFoundError, "PermissionDenied": PermissionError, "Unauthenticated": PermissionError}
_BUFFER_BYTES = 1 << 22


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
    """For a library that reads a bucket by itself: raises unless its error may be about what is stored there."""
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

    def exists(self) -> bool:
        return retrying(super().exists, self)

    def stat(self) -> Any:
        return retrying(super().stat, self)

    def is_dir(self) -> bool:
        try:  # TensorFlow's own test answers False after any error.
            return self.stat().is_directory
        except FileNotFoundError:
            return False

    def iterdir(self) -> Iterator[Self]:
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
        unguarded = super().mkdir
        retrying(lambda: unguarded(mode, parents, exist_ok), self)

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

        def upload() -> None:
            with self.open_unguarded("wb") as stream:
                stream.write(data)

        retrying(upload, self)
        return len(data)

    def upload(self, source: str) -> None:
        """`write_bytes` for a local file of any size, in one call, so that Ctrl-C cannot commit a part of it."""
        retrying(lambda: gpath.PosixGPath(source).copy(self, overwrite=True), self)

    def open(self, mode: str = "r", **_: Any) -> Any:  # type: ignore[override]
        """For reading only, since an object is written whole."""
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"{self} is in a bucket, and cannot be opened with mode {mode!r}.")
        stream = io.BufferedReader(_Reader(self), _BUFFER_BYTES)
        return stream if mode == "rb" else io.TextIOWrapper(stream, "utf-8")

    def read_range(self, start: int, size: int) -> bytes:
        """One request, with nothing read ahead."""
        with _Reader(self) as reader:
            reader.seek(start)
            return reader.read(size)

    def open_unguarded(self, mode: str) -> Any:
        return super().open(mode)


class _Reader(io.RawIOBase):
    """An object's bytes. After a failed request it opens the object again where it was."""

    def __init__(self, path: BucketPath):
        self._path = path
        self._position = 0
        self._stream: Any = None
        self._closer = contextlib.ExitStack()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._path.stat().length
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        content = retrying(lambda: self._fetch(len(buffer)), self._path)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_BUFFER_BYTES), b""))

    def close(self) -> None:
        self._closer.close()
        super().close()

    def _fetch(self, size: int) -> bytes:
        try:
            if self._stream is None:
                self._stream = self._closer.enter_context(self._path.open_unguarded("rb"))
            self._stream.seek(self._position)
            return self._stream.read(size)
        except Exception:
            self._stream = None
            self._closer.close()
            raise


def _tensorflow_kind(error: Exception) -> str | None:
    """The class's name without its "Error", if it is one of TensorFlow's."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and isinstance(error, tensorflow.errors.OpError):
        return type(error).__name__.removesuffix("Error")
    return None


def _is_passing(error: Exception) -> bool:
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or _tensorflow_kind(error) in _PASSING
        or getattr(error, "code", None) in _PASSING_STATUS
    )


def _as_os_error(error: Exception, path: os.PathLike[str]) -> Exception:
    if kind := _tensorflow_kind(error):
        return _LASTING.get(kind, OSError)(f"{path}: {_brief(error)}")
    if isinstance(getattr(error, "code", None), int):
        return OSError(f"{path}: {_brief(error)}")
    return error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
