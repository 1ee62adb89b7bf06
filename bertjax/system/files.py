"""All file access. Any path may be local or gs://, and nothing here relies on an atomic rename."""

import bz2
import contextlib
import errno
import functools
import gzip
import io
import json
import lzma
import os
import re
import stat
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

from etils import epath
from etils.epath import gpath, stat_utils

from bertjax.errors import NewerFormat, UserError
from bertjax.system import cache
from bertjax.system.bucket import BucketPath

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]

MAX_LINE_CHARACTERS = 1 << 25
MAX_JSON_DEPTH = 100

_UNDECODED = re.compile("[\ud800-\udfff]")
_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_JSON_BRACKET = re.compile(r"[\[\]{}]")


def _open_zstd(stream: BinaryIO) -> BinaryIO:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(stream, mode="r"), "zstd"), 1 << 20)


_DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class _LocalPath(gpath.PosixGPath):
    """An etils path on this machine."""

    @property
    def _uri_scheme(self) -> None:
        """Returns no scheme. etils would take a folder that is mounted at /s3 or /hf for s3:// or hf://."""
        return None

    def stat(self) -> stat_utils.StatResult:
        """Returns the file's status, without the owner's name, which a container often lacks."""
        found = os.stat(self)
        is_folder = stat.S_ISDIR(found.st_mode)
        return stat_utils.StatResult(is_folder, found.st_size, int(found.st_mtime), mode=found.st_mode)


def path(name: PathLike) -> Path:
    if not is_remote(name):
        return _LocalPath(os.path.expanduser(name))
    if not os.fspath(name).startswith("gs://"):
        raise UserError(
            f"{name} is neither a local path nor a gs:// one, and bertjax reads and writes no other kind. "
            "Copy the files to this machine, or mount their storage, and give that path."
        )
    return BucketPath(name)


def absolute(name: PathLike) -> Path:
    return path(name) if is_remote(name) else path(name).resolve()


def is_remote(name: PathLike) -> bool:
    return "://" in os.fspath(name)


def suffix(file: PathLike) -> str:
    """The lower-case ending that says what a file holds: ".jsonl" for "A.JSONL.gz"."""
    stem, ending = os.path.splitext(os.fspath(file).lower())
    return os.path.splitext(stem)[1] if ending in _DECOMPRESSORS else ending


def is_compressed(file: PathLike) -> bool:
    return os.fspath(file).lower().endswith(tuple(_DECOMPRESSORS))


@contextlib.contextmanager
def open_bytes(name: PathLike) -> Iterator[BinaryIO]:
    """Opens a file for reading, decompressing it if its name says so. A failed read names the file."""
    file = path(name)
    if not file.exists() or file.is_dir():
        raise UserError(f"{file} is a folder, not a file." if file.exists() else f"{file} does not exist.")
    try:
        with file.open("rb") as stream:
            yield _DECOMPRESSORS.get(file.suffix.lower(), lambda plain: plain)(stream)
    except PermissionError:
        raise
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{file} cannot be read; it may be truncated or damaged ({error}).") from error


def read_range(name: PathLike, start: int, size: int) -> bytes:
    """Reads `size` bytes of a file, or fewer if it ends first."""
    if is_remote(name):
        return BucketPath(name).read_range(start, size)
    with open(name, "rb") as stream:
        stream.seek(start)
        return stream.read(size)


def read_lines(file: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """Yields (line number from 1, line without its ending), in bounded memory."""
    with open_bytes(file) as stream:
        yield from decode_lines(stream, os.fspath(file), encoding)


def decode_lines(
    stream: BinaryIO, name: str, encoding: str = "utf-8", first_line: int = 1, keep_ends: bool = False
) -> Iterator[tuple[int, str]]:
    """`read_lines` for an open stream. Any line ending is accepted, and a byte-order mark is dropped."""
    advice = f"is not {encoding} text. Save the file as UTF-8, or name its encoding (data.encoding, --encoding)."
    number = first_line - 1
    try:
        text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape", newline="" if keep_ends else None)
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{name}, line {number}, is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if not line.isascii() and _UNDECODED.search(line):
                raise UserError(f"{name}, line {number}, {advice}")
            if number == 1 and "\0" in line:  # UTF-16 without a byte-order mark is also valid UTF-8.
                raise UserError(f"{name}, line 1, has a NUL character, as UTF-16 and binary files do, so it {advice}")
            yield number, (line if keep_ends else line.removesuffix("\n")).removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{name}, near line {number + 1}, {advice}") from error
    except LookupError as error:
        raise UserError(f"{encoding!r} is not the name of a text encoding.") from error


def parse_json(text: str, where: str) -> Any:
    """`json.loads` with a nesting limit, and errors that start with `where`."""
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        depth = 0
        for bracket in _JSON_BRACKET.findall(_JSON_STRING.sub("", text)):
            depth += 1 if bracket in "[{" else -1
            if depth > MAX_JSON_DEPTH:
                raise UserError(f"{where} is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}.") from error


def read_json(file: PathLike, encoding: str = "utf-8") -> Any:
    with open_bytes(file) as stream:
        content = stream.read()
    try:
        return parse_json(content.decode(encoding).removeprefix("\ufeff"), os.fspath(file))
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{file} is not {encoding} text ({error}). Save it as UTF-8.") from error


def read_json_lines(file: PathLike) -> Iterator[tuple[int, dict[str, Any]]]:
    return parse_json_lines(read_lines(file), str(file))


def parse_json_lines(
    lines: Iterable[tuple[int, str]], name: str, otherwise: str = ""
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (number, object) for each line that is not blank. `otherwise` is advice for another kind of file."""
    advice = f'Each line should be one whole object, such as {{"text": "..."}}, with no list around them{otherwise}.'
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = parse_json(line, f"{name}, line {number},")
        except UserError as error:
            raise UserError(f"{error} {advice}") from error
        if not isinstance(record, dict):
            raise UserError(f"{name}, line {number}, is not a JSON object. {advice}")
        yield number, record


@contextlib.contextmanager
def naming(file: PathLike) -> Iterator[None]:
    """Makes a failed write say which file it was for. The system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(file)
        raise


@contextlib.contextmanager
def replacing(name: PathLike) -> Iterator[BinaryIO]:
    """A stream for a file's new content. A reader finds the old content until the block ends well, and never a part.

    A file that is replaced keeps its permissions.
    """
    file = path(name)
    if isinstance(file, BucketPath):
        with tempfile.NamedTemporaryFile() as staged:
            with naming(staged.name):
                yield staged  # type: ignore[misc]
                staged.flush()
            file.upload(staged.name)
        return
    if os.path.exists(file) and not os.path.isfile(file):  # A pipe or a device, such as /dev/stdout.
        with naming(file), open(file, "wb") as stream:
            yield stream
        return
    target = path(os.path.realpath(file))  # A link stays a link.
    target.parent.mkdir(parents=True, exist_ok=True)
    # Two runs may be writing the same file. A kill leaves this one behind, so its name says what it was for.
    partial = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex}.partial")
    try:
        with naming(file), _create_like(partial, target) as stream:
            yield stream
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _create_like(file: Path, earlier: Path) -> Iterator[BinaryIO]:
    """Opens a new file that nobody can read who could not read `earlier`, if that exists."""
    try:
        status = os.stat(earlier)
    except FileNotFoundError:
        with open(file, "wb") as stream:
            yield stream
        return
    with open(file, "wb", opener=functools.partial(os.open, mode=0o600)) as stream:
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.fchown(stream.fileno(), status.st_uid, -1)
        mode = status.st_mode & 0o777
        try:
            os.fchown(stream.fileno(), -1, status.st_gid)
        except OSError:  # The file is then another group's.
            mode &= ~stat.S_IRWXG
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.fchmod(stream.fileno(), mode)
        yield stream


def write_bytes(name: PathLike, content: bytes) -> None:
    """Writes a whole file, so that a reader finds the old content or the new and never a part."""
    if is_remote(name):
        path(name).write_bytes(content)
        return
    with replacing(name) as stream:
        stream.write(content)


def write_text(file: PathLike, text: str) -> None:
    write_bytes(file, text.encode())


def write_json(file: PathLike, value: Any) -> None:
    write_text(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def has_content(file: Path) -> bool:
    """Whether a file exists and is not empty. A machine that loses power may leave it empty."""
    return file.exists() and file.stat().length > 0


def is_writable(folder: Path) -> bool:
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        write_bytes(probe, b"")
        probe.unlink()
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno == errno.EROFS:
            return False
        raise
    return True


def walk(folder: Path) -> Iterator[Path]:
    """Yields all the files below a folder."""
    for child in folder.iterdir():
        if child.is_dir():
            yield from walk(child)
        else:
            yield child


def local_copy(name: PathLike) -> str:
    """A path on this host, for random access. A remote file is copied into the cache."""
    file = path(name)
    return cache.fetch(file) if isinstance(file, BucketPath) else os.fspath(file)


def drop_local_copy(name: PathLike) -> None:
    file = path(name)
    if isinstance(file, BucketPath):
        cache.drop(file)


def check_version(found: object, newest: int, file: PathLike) -> None:
    """Refuses a stored format that this release does not know."""
    if not isinstance(found, int) or found > newest:
        raise NewerFormat(f"{file} has format version {found}; this bertjax reads up to {newest}. Upgrade bertjax.")
