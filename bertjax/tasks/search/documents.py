"""The documents that `search` reads, from a folder, a table or a list, and the passages that they are cut into."""

import bisect
import dataclasses
import functools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from bertjax.data import tables
from bertjax.data.corpus import listing
from bertjax.data.labelled import inputs
from bertjax.data.tables.output import cell_text
from bertjax.data.tables.row import Row, as_text
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.tasks.search import beir
from bertjax.text.tokenizer import Tokenizer

_TEXT_COLUMNS, _ID_COLUMNS = "text,document,passage,body,content", "id,_id"
_OVERLAP = 0.25  # Of a passage, so that a sentence which one passage cuts is whole in the next.
_HASHED_BYTES = 1 << 22

log = logging.getLogger(__name__)


class Document(NamedTuple):
    id: str | int
    text: str
    title: str = ""  # It is read with each passage.


class Passage(NamedTuple):
    document: int  # Its place among the documents.
    id: str | int
    title: str
    text: str
    start: int  # In characters, from the beginning of the document's text.

    @property
    def as_read(self) -> str:
        return f"{self.title} {self.text}".strip()


@dataclasses.dataclass(frozen=True)
class DocumentFiles:
    """A table has a document in each row. Any other file is one document, whose id is its path in the folder."""

    name: str
    text_column: str = ""
    encoding: str = "utf-8"

    def __iter__(self) -> Iterator[Document]:
        found = self.by_name
        for name, file in found.items():
            source = TableSource(str(file))
            if source.format:
                yield from self._rows(source, f"{name}#" if len(found) > 1 else "")
                continue
            flags = inputs.InputOptions("document", self.encoding)
            with inputs.open_file(str(file), flags, inputs.InputColumns()) as opened:
                yield Document(name, next(opened.read()).string("text"))

    @functools.cached_property
    def by_name(self) -> dict[str, files.Path]:
        root = files.path(self.name)
        found = [beir.corpus_of(root)] if root.is_dir() and beir.is_named_by(root) else listing.files_of(self.name)
        if root.is_dir():
            return {str(file.relative_to(root)): file for file in found}
        return {file.name if file == root else str(file): file for file in found}

    def _rows(self, source: TableSource, prefix: str) -> Iterator[Document]:
        columns, advice = self.text_column or _TEXT_COLUMNS, "Name the documents' column with --text NAME."
        options = ReadOptions(text=columns, label="", encoding=self.encoding)
        for number, row in enumerate(tables.read(source, options, [columns], advice), 1):
            yield _from_row(row, columns, f"{prefix}{number}" if prefix else number, advice)


def from_values(values: Iterable[Any]) -> list[Document]:
    """Returns a document for each string, or dict with a `text` and any `id` and `title`. Others' ids are from 0."""
    documents = []
    for number, given in enumerate(inputs.from_values(values)):
        row = tables.row_of(f"Document {number + 1}", {str(name): value for name, value in given.fields.items()})
        documents.append(_from_row(row, _TEXT_COLUMNS, number, "Give strings, or dicts that have one."))
    return documents


def fingerprint(documents: Iterable[Document]) -> str:
    """Returns a hash of the documents. Files are not parsed for it."""
    digest = xxhash.xxh3_128()
    if not isinstance(documents, DocumentFiles):
        for document in documents:
            digest.update(json.dumps(document).encode())
        return digest.hexdigest()
    for name, file in documents.by_name.items():
        digest.update(json.dumps([name, documents.text_column, documents.encoding]).encode())
        with files.open_bytes(file) as stream:
            while chunk := stream.read(_HASHED_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def passages(documents: Iterable[Document], tokenizer: Tokenizer, room: int) -> Iterator[Passage]:
    """Yields overlapping passages of about `room` pieces at most, with their titles."""
    empty = []
    for number, (id_, text, title) in enumerate(documents):
        if not (text.strip() or title):
            empty.append(id_)
            continue
        left = max(room - len(tokenizer.encode(title).ids), room // 2) if title else room
        for start, end in _cut(text, tokenizer, left):
            yield Passage(number, id_, title, text[start:end], start)
    if empty:
        log.warning("%d document(s) are empty, and cannot be found. The first is %r.", len(empty), empty[0])


def _from_row(row: Row, columns: str, number: str | int, advice: str) -> Document:
    text = row.get(columns)
    if not row.has(columns) or isinstance(text, list | dict):
        raise UserError(f"{row.where}, has no text under {columns!r}. {advice}")
    given = row.get(_ID_COLUMNS)
    if not as_text(given):
        given = number
    title = "" if row.header.find(columns) == row.header.find("title") else as_text(row.get("title")).strip()
    return Document(given if type(given) is int else cell_text(given), as_text(text), title)


def _cut(text: str, tokenizer: Tokenizer, room: int) -> Iterator[tuple[int, int]]:
    """Yields where each passage starts and ends. It is cut between words, unless one word is longer than it."""
    ids, offsets = tokenizer.encode_trimmed(text) if len(text.encode(errors="replace")) >= room else ([], [])
    if len(ids) <= room:
        yield 0, len(text)
        return
    words: Sequence[int] = [index for index, piece in enumerate(ids) if tokenizer.starts_word[piece]]

    def at_word(after: int, latest: int) -> int:
        found = words[max(bisect.bisect_right(words, latest) - 1, 0)] if words else latest
        return found if after < found <= latest else latest

    first = 0
    while first + room < len(ids):
        end = at_word(first, first + room)
        yield offsets[first][0], offsets[end - 1][1]
        first = at_word(first, max(end - int(_OVERLAP * room), first + 1))
    yield offsets[first][0], offsets[-1][1]
