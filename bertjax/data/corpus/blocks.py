"""Cuts a file into blocks: stretches of about a megabyte, each of which can be read without the others.

Cutting does little more than decompress and look for a line's end, so one reader keeps many cores busy. Decoding,
parsing and sentence splitting are left to `TextBlock.read`. Where the cuts fall depends on the file alone.
"""

import abc
import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bertjax.data import tables
from bertjax.data.corpus import layouts
from bertjax.data.corpus.layouts import BREAK, Form, Reading
from bertjax.data.tables import arrow
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.source import ReadOptions, TableSource, check_text
from bertjax.errors import UserError
from bertjax.system import files

BLOCK_BYTES = 1 << 20
_WHOLE_FILE_BLOCKS = 4  # A file up to this long is not cut, so that even telling its layout is left to `read`.
_CONTEXT_BYTES = 1000
_MOST_CHARACTER_BYTES = 4

NumberedLines = Iterator[tuple[int, str]]
_OSCARS_KEY = "content"  # Serves in place of the default, "text".
_ROWS_AT_ONCE = 256


class BlockText(NamedTuple):
    layout: str
    sentences: list[str]  # With `BREAK` before each document, also before the first unless it began earlier.
    warning: str = ""


class TextBlock(abc.ABC):
    @property
    @abc.abstractmethod
    def size(self) -> int:
        """Returns the size in bytes."""

    @property
    @abc.abstractmethod
    def starts_file(self) -> bool: ...

    @property
    @abc.abstractmethod
    def may_continue(self) -> bool:
        """Whether its first lines may belong to a document of the block before."""

    @abc.abstractmethod
    def read(self, keeps_paragraphs: bool = False) -> BlockText:
        """Returns its sentences, or with `keeps_paragraphs` whole paragraphs in their place."""


@dataclasses.dataclass(frozen=True)
class Lines(TextBlock):
    """Whole lines of a text file, in UTF-8."""

    name: str
    content: bytes
    reading: Reading
    form: Form | None = None  # None for a whole file, which can tell its own.
    first_line: int = 1
    context: bytes = b""  # The last lines before it, which tell whether a document carries on.
    ends_file: bool = True

    @property
    def size(self) -> int:
        return len(self.content)

    @property
    def starts_file(self) -> bool:
        return self.first_line == 1

    @property
    def may_continue(self) -> bool:
        return bool(self.context)

    def read(self, keeps_paragraphs: bool = False) -> BlockText:
        form = self.form or _form_of_text(self.name, self._lines(self.content, self.first_line), self.reading)
        form = dataclasses.replace(form, keeps_paragraphs=keeps_paragraphs)
        context = list(self._sentences(self.context, self.first_line - _count_lines(self.context), form))
        sentences = _following(context, self._sentences(self.content, self.first_line, form))
        if form.layout == "wiki" and self.ends_file and _ends_inside_a_document([*context, *sentences]):
            return BlockText(form.layout, sentences, f"{self.name} ends inside a <doc>, so it may be truncated.")
        return BlockText(form.layout, sentences)

    def _lines(self, content: bytes, first_line: int) -> NumberedLines:
        return files.decode_lines(io.BytesIO(content), self.name, first_line=first_line)

    def _sentences(self, content: bytes, first_line: int, form: Form) -> Iterator[str]:
        lines = self._lines(content, first_line)
        if form.has_records:
            return layouts.from_records(json_texts(lines, self.name, self.reading.text_key), form)
        return layouts.from_lines((line for _, line in lines), form)


@dataclasses.dataclass(frozen=True)
class RowTexts(TextBlock):
    """The texts of some records, in UTF-8."""

    name: str
    texts: list[bytes]
    form: Form
    first_row: int = 0
    context: list[bytes] = dataclasses.field(default_factory=list)  # As in `Lines`.

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))

    @property
    def starts_file(self) -> bool:
        return self.first_row == 0

    @property
    def may_continue(self) -> bool:
        return bool(self.context)

    def read(self, keeps_paragraphs: bool = False) -> BlockText:
        form = dataclasses.replace(self.form, keeps_paragraphs=keeps_paragraphs)
        context = list(layouts.from_records(_decoded(self.context, self.name), form))
        sentences = layouts.from_records(_decoded(self.texts, self.name), form)
        return BlockText(self.form.layout, _following(context, sentences))


def of_file(file: files.Path, reading: Reading) -> Iterator[TextBlock]:
    if reading.layout == "auto":
        layouts.by_name(file)  # It refuses archives and markup.
    if kind := _table_kind(file, reading):
        texts = table_texts(file, kind, reading)
        yield from of_texts(str(file), texts, _form_of_file(file, reading))
        return
    pieces = _utf8_pieces(file, reading.encoding)
    opening = list(itertools.islice(pieces, _WHOLE_FILE_BLOCKS + 1))
    if len(opening) <= _WHOLE_FILE_BLOCKS:
        yield Lines(str(file), b"".join(opening), reading)
        return
    form = _form_of_file(file, reading)
    first_line, context = 1, b""
    for content, ends_file in _whole_lines(itertools.chain(opening, pieces), form):
        yield Lines(str(file), content, reading, form, first_line, context, ends_file)
        first_line += _count_lines(content)
        if form.documents_span_lines:
            context = _last_lines(content)


def of_texts(name: str, texts: Iterable[bytes], form: Form) -> Iterator[TextBlock]:
    first_row = 0
    context: list[bytes] = []
    for some in _about_a_block(texts):
        yield RowTexts(name, some, form, first_row, context)
        first_row += len(some)
        if form.documents_span_lines:
            last_filled = next((row for row in reversed(range(len(some))) if some[row].strip()), 0)
            context = some[last_filled:]


class Readable(abc.ABC):
    """Something that is read from start to end: a file, or a slice of a data set."""

    size: int  # Bytes as stored.

    @property
    def text_size(self) -> int:
        """About how many bytes of text it holds."""
        return self.size

    @abc.abstractmethod
    def blocks(self) -> Iterator[TextBlock]: ...

    @abc.abstractmethod
    def digest(self, known: dict[str, str]) -> str:
        """Changes whenever the content does. `known` remembers the digests that are slow to compute, by `stamp`."""

    def stamp(self) -> str | None:
        """Returns a quick value that changes whenever the digest may have, if the digest is slow to compute."""
        return None

    def sentences(self) -> Iterator[str]:
        """Sentences, with `layouts.BREAK` before each document."""
        for block in self.blocks():
            yield from block.read().sentences


def is_json(name: str, first_line: str, reading: Reading) -> bool:
    """Whether a text file holds JSON lines, from its name and its first line that is not blank."""
    ending = files.suffix(name)
    if reading.layout == "jsonl" or ending in (".jsonl", ".ndjson"):
        return True
    if reading.layout == "auto":
        is_object = first_line.startswith("{") and first_line.endswith("}")
        return ending == ".json" or is_object or first_line.startswith('{"')
    try:  # The user has named a layout of plain text. That is taken at its word unless there is a text to take out.
        return len(list(json_texts([(1, first_line)], name, reading.text_key))) == 1
    except UserError:
        return False


def json_texts(lines: Iterable[tuple[int, str]], name: str, key: str) -> Iterator[str]:
    """Yields the text of each numbered line."""
    for number, record in files.parse_json_lines(lines, name):
        where = f"{name}, line {number},"
        found_key = _find_key(list(record), key, where)
        text = record[found_key]
        if not isinstance(text, str | None):
            raise UserError(f'{where} has a {type(text).__name__} under "{found_key}", not text. Set data.text_key.')
        yield text or ""


def table_texts(file: files.Path, kind: str, reading: Reading) -> Iterator[bytes]:
    """Yields a table's texts in UTF-8, since they are only passed on. Parquet and Arrow give that one column alone."""
    if kind not in ("parquet", "arrow"):
        yield from _of_grid(file, reading)
        return
    if files.is_compressed(file):
        raise UserError(f"{file} is a table inside a compressed file. Decompress it first.")
    column_in = functools.partial(_text_column, key=reading.text_key, name=str(file))
    for batch in arrow.file_batches(file, kind, str(file), _ROWS_AT_ONCE, column_in):
        for text in batch.column(0).cast("large_binary").to_pylist():
            if text and len(text) > files.MAX_LINE_CHARACTERS:  # It has no more characters than bytes.
                check_text(file, text.decode(errors="replace"))
            yield text or b""


def _form_of_file(file: files.Path, reading: Reading) -> Form:
    """How a file will be read. Only its beginning is looked at."""
    if kind := _table_kind(file, reading):
        texts = _decoded(table_texts(file, kind, reading), str(file))
        return layouts.form_of_records(texts, kind, reading.layout)
    with contextlib.closing(files.read_lines(file, reading.encoding)) as lines:  # type: ignore[type-var]
        return _form_of_text(str(file), lines, reading)


def _table_kind(file: files.Path, reading: Reading) -> str | None:
    """Returns the format of a file that is read a row at a time. CSV is plain text to a user who names a layout."""
    kind = reading.layout if reading.layout in layouts.OF_RECORDS else layouts.records_by_name(file)
    is_grid = kind == "xlsx" or (kind in ("csv", "tsv") and reading.layout == "auto")
    return kind if is_grid or kind in layouts.TABLES else None


def _form_of_text(name: str, lines: NumberedLines, reading: Reading) -> Form:
    number, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    lines = itertools.chain([(number, first)], lines)
    if is_json(name, first.strip(), reading):
        return layouts.form_of_records(json_texts(lines, name, reading.text_key), "jsonl", reading.layout)
    return layouts.form_of_lines((line for _, line in lines), reading.layout)


def _following(context: list[str], sentences: Iterable[str]) -> list[str]:
    """The sentences, after a break unless they carry on from the context."""
    return list(sentences) if _ends_inside_a_document(context) else [BREAK, *sentences]


def _ends_inside_a_document(sentences: list[str]) -> bool:
    return bool(sentences) and sentences[-1] != BREAK


def _decoded(texts: Iterable[bytes], name: str) -> Iterator[str]:
    try:
        yield from (text.decode() for text in texts)
    except UnicodeError as error:
        raise UserError(f"{name} has a text that is not UTF-8; it may be damaged ({error}).") from error


def _utf8_pieces(file: files.Path, encoding: str) -> Iterator[bytes]:
    """A file's text, cut anywhere. In another encoding, a line's end could not be found without decoding."""
    if _is_utf8(encoding):
        with files.open_bytes(file) as stream:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    else:
        lines = (f"{line}\n".encode() for _, line in files.read_lines(file, encoding))
        yield from map(b"".join, _about_a_block(lines))


def _is_utf8(encoding: str) -> bool:
    try:
        return codecs.lookup(encoding).name == "utf-8"
    except LookupError:  # Reading will say so.
        return False


def _about_a_block(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    some: list[bytes] = []
    size = 0
    for text in texts:
        some.append(text)
        size += len(text) + 1
        if size >= BLOCK_BYTES:
            yield some
            some, size = [], 0
    if some:
        yield some


def _whole_lines(pieces: Iterable[bytes], form: Form) -> Iterator[tuple[bytes, bool]]:
    """The same bytes, cut between lines. Each stretch comes with whether it is the last."""
    held: list[bytes] = []
    for piece in pieces:
        if end := _best_cut(piece, form):
            yield b"".join([*held, memoryview(piece)[:end]]), False
            held = []
        held.append(piece[end:])
        if sum(map(len, held)) > _MOST_CHARACTER_BYTES * files.MAX_LINE_CHARACTERS + 2 * BLOCK_BYTES:
            break  # That line will be refused when it is read.
    yield b"".join(held), True


def _best_cut(piece: bytes, form: Form) -> int:
    """Returns the end of the last whole line, or in wrapped text of the last whole paragraph; or else 0."""
    after_line_feed = piece.rfind(b"\n") + 1
    after_return = piece.rfind(b"\r", after_line_feed, -1) + 1  # A line feed may still follow the very last byte.
    end = max(after_line_feed, after_return)
    if form.wrap_width:
        _, *lines = piece[:end].splitlines(keepends=True) or [b""]  # The first began in an earlier piece.
        cut = end
        for line, last in itertools.pairwise(reversed(lines)):
            cut -= len(line)
            if layouts.is_between_paragraphs(_stripped(last), _stripped(line), form.wrap_width):
                return cut
    return end


def _stripped(line: bytes) -> str:
    return line.decode(errors="replace").strip()


def _last_lines(content: bytes) -> bytes:
    """The last few lines with text, and the blank ones after them."""
    earliest = max(len(content.rstrip()) - _CONTEXT_BYTES, 0)
    after_line_feed = content.rfind(b"\n", 0, earliest) + 1
    after_return = content.rfind(b"\r", after_line_feed, max(earliest - 1, 0)) + 1
    return content[max(after_line_feed, after_return) :]


def _count_lines(content: bytes) -> int:
    count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))  # Unlike `count`, outside the GIL.
    if b"\r" in content:
        count += content.count(b"\r") - content.count(b"\r\n")
    return count


def _of_grid(file: files.Path, reading: Reading) -> Iterator[bytes]:
    """Yields the texts of a CSV or TSV file or a workbook, which is read as `finetune` reads it."""
    wanted = WantedColumns(
        [reading.text_key],
        advice="Name the text's column with data.text_key, or set data.layout to read the file as plain text.",
        skip_flag="a spreadsheet program",
        sheet_flag="a copy that has only that sheet",
        header_flag="a copy that begins at row ",
    )
    options = ReadOptions(encoding=reading.encoding, text=reading.text_key)
    for row in tables.rows(TableSource(str(file)), options, wanted, quiet=True):
        yield row.text(reading.text_key, "data.text_key").replace("\r\n", "\n").encode()


def _text_column(schema: Any, key: str, name: str) -> str:
    import pyarrow.types

    column = _find_key(schema.names, key, name)
    kind = schema.field(column).type
    if pyarrow.types.is_dictionary(kind):
        kind = kind.value_type
    if str(kind) not in ("string", "large_string", "string_view", "null"):
        raise UserError(f'{name} has a {kind} under "{column}", not text. Set data.text_key.')
    return column


def _find_key(names: list[str], key: str, where: str) -> str:
    if key in names:
        return key
    matches = [name for name in names if name.strip().lower() == key.lower()]
    if not matches and key == Reading.text_key and _OSCARS_KEY in names:
        return _OSCARS_KEY
    if len(matches) != 1:
        raise UserError(f'{where} has no field "{key}". Set data.text_key to one of: {", ".join(names[:20])}.')
    return matches[0]
