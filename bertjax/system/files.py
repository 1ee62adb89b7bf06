"""All file access. Any path may be local or gs://, and nothing here relies on an atomic rename."""

import bz2
import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias, cast

from etils import epath

from bertjax.errors import UserError

Path: TypeAlias = epath.Path
PathLike = str | os.PathLike[str]

MAX_LINE_CHARACTERS = 1 << 25
MAX_JSON_DEPTH = 100

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_UNDECODED = re.compile("[\ud800-\udfff]")
_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_JSON_BRACKET = re.compile(r"[\[\]{}]")


def path(name: PathLike) -> Path:
    return Path(os.path.expanduser(name))


def absolute(name: PathLike) -> Path:
    return path(name) if is_remote(name) else path(name).resolve()


def is_remote(name: PathLike) -> bool:
    return "://" in os.fspath(name)


def suffix(file: PathLike) -> str:
    """The lower-case ending that says what a file holds: ".jsonl" for "A.JSONL.gz"."""
    stem, ending = os.path.splitext(os.fspath(file).lower())
    return os.path.splitext(stem)[1] if ending in _DECOMPRESSORS else ending


@contextlib.contextmanager
def open_bytes(name: PathLike) -> Iterator[BinaryIO]:
    """Opens a file for reading, through gzip or bzip2 if its name says so. A failed read names the file."""
    file = path(name)
    if not file.exists() or file.is_dir():
        raise UserError(f"{file} is a folder, not a file." if file.exists() else f"{file} does not exist.")
    try:
        with file.open("rb") as raw:
            stream = io.BufferedReader(_RawReader(raw), 1 << 22) if is_remote(file) else raw
            yield _DECOMPRESSORS.get(file.suffix.lower(), lambda plain: plain)(stream)
    except (EOFError, OSError, zlib.error) as error:
        raise UserError(f"{file} cannot be read; it may be truncated or damaged ({error}).") from error


def read_lines(file: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """Yields (line number from 1, line without its ending), in bounded memory."""
    with open_bytes(file) as stream:
        yield from decode_lines(stream, os.fspath(file), encoding)


def decode_lines(stream: BinaryIO, name: str, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """`read_lines` for an open stream. Any line ending is accepted, and a byte-order mark is dropped."""
    advice = f"is not {encoding} text. Save the file as UTF-8, or name its encoding (data.encoding, --encoding)."
    number = 0
    try:
        text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(f"{name}, line {number}, is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if not line.isascii() and _UNDECODED.search(line):
                raise UserError(f"{name}, line {number}, {advice}")
            if number == 1 and "\0" in line:  # UTF-16 without a byte-order mark is also valid UTF-8.
                raise UserError(f"{name}, line 1, has a NUL character, as UTF-16 and binary files do, so it {advice}")
            yield number, line.removesuffix("\n").removeprefix("\ufeff")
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


def read_json_lines(file: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields (line number, object) for each line that is not blank."""
    for number, line in read_lines(file, encoding):
        if line.strip():
            yield number, parse_json_line(line, f"{file}, line {number},")


def parse_json_line(line: str, where: str, otherwise: str = "") -> dict[str, Any]:
    """One object. `otherwise` is advice for a file that is not JSON lines at all."""
    advice = f'Each line should be one whole object, such as {{"text": "..."}}, with no list around them{otherwise}.'
    try:
        record = parse_json(line, where)
    except UserError as error:
        raise UserError(f"{error} {advice}") from error
    if not isinstance(record, dict):
        raise UserError(f"{where} is not a JSON object. {advice}")
    return record


def write_bytes(name: PathLike, content: bytes) -> None:
    """Writes a whole file, so that a reader finds the old content or the new and never a part."""
    file = path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(file):
        file.write_bytes(content)  # An object appears only when its upload is complete.
        return
    partial = file.with_name(f".{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def write_text(file: PathLike, text: str) -> None:
    write_bytes(file, text.encode())


def write_json(file: PathLike, value: Any) -> None:
    write_text(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def local_copy(file: PathLike) -> str:
    """A path on this host, for random access. A remote file is downloaded once, to a folder that goes at exit."""
    if not is_remote(file):
        return os.fspath(file)
    copy = _copy_of(file)
    if not os.path.exists(copy):
        with path(file).open("rb") as source, tempfile.NamedTemporaryFile(dir=_copies().name, delete=False) as target:
            shutil.copyfileobj(source, target, 1 << 24)
        os.replace(target.name, copy)
    return copy


def drop_local_copy(file: PathLike) -> None:
    if is_remote(file):
        path(_copy_of(file)).unlink(missing_ok=True)


def check_version(found: object, newest: int, file: PathLike) -> None:
    """Refuses a stored format that this release does not know."""
    if not isinstance(found, int) or found > newest:
        raise UserError(f"{file} has format version {found}; this bertjax reads up to {newest}. Upgrade bertjax.")


@functools.cache
def _copies() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="bertjax-")


def _copy_of(file: PathLike) -> str:
    return os.path.join(_copies().name, hashlib.sha256(os.fsencode(file)).hexdigest())


class _RawReader(io.RawIOBase):
    """Gives an object store's file, which has only `read`, the interface that `io` can buffer and decode."""

    def __init__(self, file: Any):
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = cast(bytes, self._file.read(len(buffer)))
        buffer[: len(content)] = content
        return len(content)
