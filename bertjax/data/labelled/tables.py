"""Rows with named columns, from CSV, TSV, JSON, JSON lines, Parquet or TFDS."""

import csv
import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.data.labelled import task_datasets
from bertjax.data.labelled.sources import Data, Source, names
from bertjax.errors import UserError, some
from bertjax.system import files

_RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet")
_HEADER_SEARCH_LINES = 50
# Tab-separated text in which every quotation mark is one that a spreadsheet would have written.
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
_QUOTED_TSV = re.compile(rf"{_CELL}(?:[\t\n]{_CELL})*+")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Row:
    where: str  # The file and line, for messages.
    cells: Mapping[str, Any]  # By `column_key`.

    def get(self, columns: str) -> Any:
        """The value of the first of the named columns that the row has, or None."""
        return next((self.cells[key] for key in _keys(columns) if key in self.cells), None)

    def text(self, columns: str, key: str) -> str:
        """A cell that has to be there. `key` is the config key that names its column."""
        value = self.get(columns)
        if value is None:
            raise UserError(
                f"{self.where}, has no {columns!r}; it has {some(list(self.cells))}. "
                f"Name the column with --config.{key}=NAME."
            )
        if isinstance(value, list | dict):
            raise UserError(f"{self.where}: {columns!r} should be text, and is a {type(value).__name__}.")
        return str(value)


def column_key(name: str) -> str:
    """Letter case, and spaces or underscores, make no difference to a column's name."""
    return " ".join(name.replace("_", " ").casefold().split())


def holds_records(source: Source) -> bool:
    return bool(source.tfds_split) or files.suffix(source.location) in _RECORD_FORMATS


def read(source: Source, data: Data) -> Iterator[Row]:
    if files.suffix(source.location) in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{source} is a spreadsheet. Save it as CSV in UTF-8.")
    if holds_records(source):
        return (row(where, record) for where, record in _records(source, data.encoding))
    return _delimited(source.location, data)


def row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise UserError(f"{where}, is not a JSON object.")
    return Row(where, {column_key(name): value for name, value in record.items()})


def _keys(columns: str) -> list[str]:
    # The whole value comes first, in case it is one name with a comma in it.
    return [column_key(name) for name in (columns, *names(columns)) if name]


def _records(source: Source, encoding: str) -> Iterator[tuple[str, Any]]:
    file, suffix = source.location, files.suffix(source.location)
    records: Iterable[Any]
    if source.tfds_split:
        records = task_datasets.read(file, source.tfds_split)
    elif suffix == ".parquet":
        records = _parquet(file)
    elif suffix == ".json" and _first_character(file, encoding) == "[":
        records = files.read_json(file, encoding)
    else:
        return ((f"{file}, line {number}", record) for number, record in files.read_json_lines(file, encoding))
    return ((f"{source}, record {number}", record) for number, record in enumerate(records, 1))


def _first_character(file: str, encoding: str) -> str:
    return next((line.lstrip()[0] for _, line in files.read_lines(file, encoding) if line.strip()), "")


def _parquet(file: str) -> list[dict[str, Any]]:
    import pyarrow.parquet

    with files.open_bytes(file) as stream:
        content = pyarrow.BufferReader(stream.read())
    try:
        return pyarrow.parquet.read_table(content).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} is not a readable Parquet file ({error}).") from error


def _delimited(file: str, data: Data) -> Iterator[Row]:
    lines = [line for _, line in files.read_lines(file, data.encoding)]
    delimiter, header, start = _find_header(file, lines, data)
    wanted = {key for columns in (data.text, data.text_pair, data.label) for key in _keys(columns)}
    if repeated := sorted(key for key in wanted if header.count(key) > 1):
        raise UserError(f"{file} has more than one column called {repeated[0]!r}. Rename one.")
    needed = 1 + max(index for index, key in enumerate(header) if key in wanted)

    skipped = []
    for number, cells in _split(file, lines, start, delimiter, len(header)):
        is_header = len(cells) >= needed and all(column_key(c) == key for c, key in zip(cells, header, strict=False))
        if is_header or not any(cell.strip() for cell in cells):  # Files that were joined repeat their header.
            continue
        if len(cells) >= needed and not any(cell.strip() for cell in cells[len(header) :]):
            yield Row(f"{file}, line {number}", dict(zip(header, cells, strict=False)))
        elif data.skip_bad_rows:
            skipped.append(number)
        else:
            raise UserError(
                f"{file}, line {number}, has {len(cells)} cell(s) where there should be {len(header)}. Put text "
                f"that contains {delimiter!r} in quotes, or skip such rows with --config.data.skip_bad_rows=True."
            )
    if skipped:
        log.warning(
            "%s: skipped %d row(s) with the wrong number of cells, at line %s.", file, len(skipped), some(skipped)
        )


class _Header(NamedTuple):
    delimiter: str
    keys: list[str]
    body_start: int  # The index of the first line after it.


def _find_header(file: str, lines: Sequence[str], data: Data) -> _Header:
    """Tries each of the first lines with each delimiter, and takes the one that names the most wanted columns."""
    csv.field_size_limit(files.MAX_LINE_CHARACTERS)
    top = [index for index, line in enumerate(lines) if line.strip()][:_HEADER_SEARCH_LINES]
    if not top:
        raise UserError(f"{file} is empty.")
    first_filled = min(top)
    candidates = []
    for delimiter in ",;\t" if files.suffix(file) == ".csv" else "\t,;":
        for index in top:
            cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
            candidates.append(_Header(delimiter, [column_key(cell) for cell in cells], index + 1))
    text_keys = set(_keys(data.text))
    wanted = [text_keys, set(_keys(data.text_pair)), set(_keys(data.label))]

    def columns_named(header: _Header) -> int:
        return len([keys for keys in wanted if keys.intersection(header.keys)])

    if with_text := [header for header in candidates if text_keys.intersection(header.keys)]:
        header = max(with_text, key=columns_named)
        if header.body_start - 1 > first_filled:
            log.info("%s: the header is at line %d, and what is above it is not read.", file, header.body_start)
        while not header.keys[-1]:  # Text that spills over must not hide in an unnamed last column.
            header.keys.pop()
        return header

    listed = [column_key(name) for name in names(data.columns)]
    fitting = [header.delimiter for header in candidates if len(header.keys) >= len(listed)]
    if text_keys.intersection(listed) and fitting:
        return _Header(max("\t,;", key=fitting.count), listed, 0)
    raise UserError(
        f"{file} has no column called {data.text!r}; its first line is {lines[first_filled][:200]!r}. Name the "
        "column with --config.data.text=NAME, or, if there is no header, list the columns with "
        "--config.data.columns=A,B,C."
    )


def _split(file: str, lines: list[str], start: int, delimiter: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yields (line number, cells).

    Spreadsheets quote tab-separated text, but GLUE's files do not, and their quotation marks are part of the text.
    Quoting is honoured only if the whole file follows it, and never to merge lines that are complete rows.
    """
    body = lines[start:]
    if delimiter == "\t":
        filled = [line for line in body if line.strip()]
        merges_rows = all(line.count("\t") + 1 == width > 1 for line in filled) and any(
            line.count('"') % 2 for line in filled
        )
        if merges_rows or not _QUOTED_TSV.fullmatch("\n".join(body)):
            yield from ((number, line.split("\t")) for number, line in enumerate(body, start + 1))
            return
    reader = csv.reader((line + "\n" for line in body), delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {number}, has a quotation mark that is not closed or not doubled ({error})."
        ) from error
