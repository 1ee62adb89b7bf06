"""Reads Parquet and Arrow files and the folders that `datasets` saves, a batch at a time, and writes Parquet."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from bertjax.data.tables.output import Column, CopiedColumns, ResultColumn, ResultRow, ResultTable, cell_text, encodable
from bertjax.data.tables.row import ClassLabel, Header, Row
from bertjax.data.tables.source import (
    TableSource,
    check_parquet,
    check_unpacked,
    is_saved_dataset,
    read_whole,
    saved_files,
)
from bertjax.errors import UserError
from bertjax.system import files

if TYPE_CHECKING:
    import pyarrow


BATCH_ROWS = 4096
_BUFFER_BYTES = 1 << 22
_ARROW_FILE = b"ARROW1"  # How Arrow's format with an index begins. `datasets` writes the one without.
_GROUP_ROWS, _GROUP_BYTES = 16_384, 1 << 25  # A Parquet row group is held in memory until it reaches either.


def read(source: TableSource) -> Iterator[Row]:
    header = None
    number = 0
    for batch in batches(source):
        if header is None:
            classes = _classes(batch.schema, is_parquet=source.suffix == ".parquet")
            header = Header(batch.schema.names, classes, where=str(source))
        for values in zip(*map(_python_values, batch.columns), strict=True):
            number += 1
            yield Row(f"{source}, record {number}", header, values)


def batches(source: TableSource) -> Iterator["pyarrow.RecordBatch"]:
    """Yields the table with its own types, in batches of at most `BATCH_ROWS`."""
    path = files.path(source.location)
    for file in [path / name for name in saved_files(path)] if is_saved_dataset(path) else [path]:
        yield from file_batches(file, source.format, str(source))


def file_batches(
    file: files.Path, kind: str, name: str, size: int | None = None, column_in: Callable[[Any], str] | None = None
) -> Iterator["pyarrow.RecordBatch"]:
    """Yields one "parquet" or "arrow" file in batches. `column_in` picks, from the schema, the only column to read."""
    import pyarrow.ipc
    import pyarrow.parquet

    size = size or BATCH_ROWS
    try:
        with _seekable(file) as stream:
            packed_bytes = stream.seek(0, os.SEEK_END)
            stream.seek(0)
            if kind == "parquet":
                # Without a buffer's size, it would hold a whole row group, which is often the whole file.
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                columns = column_in and [column_in(table.schema_arrow)]
                check_parquet(name, table.metadata)
                found = table.iter_batches(size, columns=columns, use_threads=False)
            else:
                has_index = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
                stream.seek(0)
                table = pyarrow.ipc.open_file(stream) if has_index else pyarrow.ipc.open_stream(stream)
                columns = column_in and [column_in(table.schema)]
                found = map(table.get_batch, range(table.num_record_batches)) if has_index else table
            for whole in found:
                batch = whole.select(columns) if columns else whole
                check_unpacked(name, packed_bytes, batch.nbytes)
                yield from (batch.slice(start, size) for start in range(0, batch.num_rows, size))
    except PermissionError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is not a readable {kind.capitalize()} file; it may be truncated ({error}).") from error


def write_parquet(table: ResultTable, stream: BinaryIO, original: Iterator["pyarrow.RecordBatch"] | None) -> None:
    """Writes a Parquet file.

    `original` is the input again, if it has Arrow's types. Its columns are then copied, and never converted.
    """
    import pyarrow
    import pyarrow.parquet

    copier = None if original is None else _Copier(original)
    writer = None
    try:
        for group in _row_groups(table.rows):
            content = copier.take(len(group)) if copier else _own_as_arrow(table.own, group)
            by_column = zip(*(scored.results for scored in group), strict=True)
            for column, values in zip(table.columns, by_column, strict=True):
                content = content.append_column(encodable(column.name), _result_as_arrow(column, values))
            writer = writer or pyarrow.parquet.ParquetWriter(stream, content.schema)
            writer.write_table(content.cast(writer.schema))
        writer = writer or pyarrow.parquet.ParquetWriter(stream, pyarrow.schema([]))
    except pyarrow.ArrowException as error:
        raise UserError(f"The table cannot be written as Parquet ({error}). Write .csv or JSON lines.") from error
    finally:
        if writer:
            writer.close()


class _Copier:
    """Hands out the rows of Arrow batches, any number at a time."""

    def __init__(self, batches: Iterator["pyarrow.RecordBatch"]):
        self._batches = batches
        self._waiting: list[pyarrow.RecordBatch] = []

    def take(self, count: int) -> "pyarrow.Table":
        import pyarrow

        while sum(batch.num_rows for batch in self._waiting) < count:
            self._waiting.append(next(self._batches))
        together = pyarrow.Table.from_batches(self._waiting)
        self._waiting = together.slice(count).to_batches()
        return together.slice(0, count)


def _seekable(file: files.Path) -> contextlib.AbstractContextManager[Any]:
    """Opens a file to be read out of order. One in a bucket is read where it is, so it needs no room on the disk."""
    import pyarrow

    if files.is_compressed(file):
        return pyarrow.BufferReader(read_whole(file))
    if not file.exists():
        raise UserError(f"{file} does not exist.")
    return file.open("rb") if files.is_remote(file) else pyarrow.OSFile(os.fspath(file))


def _python_values(column: "pyarrow.Array") -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no years after 9999.
        return column.cast("string").to_pylist()


def _classes(schema: "pyarrow.Schema", is_parquet: bool) -> dict[str, list[ClassLabel]]:
    """The names that `datasets` stores for the numbers in a column."""
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}
    found = {}
    for column, feature in features.items():
        if not isinstance(feature, dict):
            continue
        is_list = isinstance(feature.get("feature"), dict)
        class_names = (feature["feature"] if is_list else feature).get("names")
        if isinstance(class_names, list):
            # Models that earlier releases trained on a Parquet file know its classes by their numbers.
            by_number = is_parquet and not is_list
            found[column] = [ClassLabel(*entry, by_number) for entry in enumerate(map(str, class_names))]
    return found


def _row_groups(rows: Iterable[ResultRow]) -> Iterator[list[ResultRow]]:
    group, size = [], 0
    for scored in rows:
        group.append(scored)
        size += _rough_bytes([*scored.row.values, *scored.results])
        if len(group) == _GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _rough_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_rough_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_rough_bytes, value))
    return sys.getsizeof(value)


def _own_as_arrow(own: CopiedColumns, group: Sequence[ResultRow]) -> "pyarrow.Table":
    import pyarrow

    by_column = zip(*(own.aligned(row.header, row.shown) for row, _ in group), strict=True)
    arrays = [_column_as_arrow(column, values) for column, values in zip(own.columns, by_column, strict=True)]
    return pyarrow.table(arrays, names=_distinct([encodable(column.name) for column in own.columns]))


def _column_as_arrow(column: Column, values: Sequence[Any]) -> "pyarrow.Array":
    """Returns a column with the type that all its values fit, in every row group, or else as text."""
    import pyarrow

    types = [
        ({"bool"}, pyarrow.bool_()),
        ({"int", "long"}, pyarrow.int64()),
        ({"int", "float"}, pyarrow.float64()),
        ({"datetime"}, pyarrow.timestamp("us")),
        ({"texts"}, pyarrow.list_(pyarrow.string())),
    ]
    fitting = [arrow_type for kinds, arrow_type in types if column.kinds and column.kinds <= kinds]
    return pyarrow.array(encodable(list(values)), fitting[0]) if fitting else _as_strings(values)


def _result_as_arrow(column: ResultColumn, values: Sequence[Any]) -> "pyarrow.Array":
    """Returns a column of results. Lists need a declared type, since a row group of empty ones does not show it."""
    import pyarrow

    def arrow_type(kind: Any) -> Any:
        if isinstance(kind, list):
            return pyarrow.list_(arrow_type(*kind))
        if isinstance(kind, dict):
            return pyarrow.struct({field: arrow_type(part) for field, part in kind.items()})
        return pyarrow.string() if kind is str else pyarrow.from_numpy_dtype(kind)

    if not any(isinstance(value, list | tuple | dict | np.ndarray) for value in values):
        return pyarrow.array(encodable(list(values)))
    if column.element is None:
        return _as_strings(values)
    return pyarrow.array(encodable(list(values)), arrow_type([column.element]))


def _as_strings(values: Sequence[Any]) -> "pyarrow.Array":
    import pyarrow

    return pyarrow.array([None if value is None else encodable(cell_text(value)) for value in values], "string")


def _distinct(names: Sequence[str]) -> list[str]:
    """Returns the names with ".1" after a repeat, as in pandas. Parquet's readers refuse repeats."""
    found: list[str] = []
    for name in names:
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        found.append(next(other for other in numbered if other not in (*names, *found)) if name in found else name)
    return found
