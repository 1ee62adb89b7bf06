"""The one reader of tables: CSV, TSV, JSON, JSON lines, Parquet, Arrow, .xlsx, a saved dataset or TFDS."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bertjax.data.tables import arrow, delimited, json_lines, tfds, xlsx
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.row import Header, Row, as_text
from bertjax.data.tables.source import (
    OTHER_SPREADSHEETS,
    ReadOptions,
    TableSource,
    check_text,
    names,
)
from bertjax.errors import UserError, some
from bertjax.system import files, progress

PAIR_COLUMN = "text_pair"  # It holds the second text unless `data.text_pair` names another.
NO_PAIR = "none"  # As `data.text_pair`, this leaves such a column out.
_SUMMARY_WORDS = ("total", "totals", "grand total", "subtotal", "sum", "average", "mean", "count")

log = logging.getLogger(__name__)


def read(
    source: TableSource, data: ReadOptions, wanted: Sequence[str] | None = None, advice: str = ""
) -> Iterator[Row]:
    """A labelled file's rows. At its end, the log names the columns that the caller fetched and those it left out.

    The header is the row that names the first of the `wanted` columns. By default they are the texts' and the label's.
    `advice` ends the message for a file that lacks that column, if the `data.*` keys are not the way out.
    """
    columns = wanted or (data.text, pair_column(data), data.label)
    looked_for = WantedColumns(columns, listed=data.columns)
    found = rows(source, data, looked_for._replace(advice=advice) if advice else looked_for)
    headers: dict[Header, None] = {}
    for row in progress.logged(_without_summary(found, columns[0], data), f"Reading {source}"):
        headers[row.header] = None
        yield row
    _report_columns(source, headers)


def rows(source: TableSource, data: ReadOptions, wanted: WantedColumns, quiet: bool = False) -> Iterator[Row]:
    """Yields any table's rows as they are. `quiet` is for a second reading, which has nothing new to log."""
    if data.header_row < 0:
        raise UserError(f"{wanted.header_flag}{data.header_row} should be the number of a row, counted from 1.")
    is_named = wanted.is_named or (data.text != ReadOptions.text and len(names(data.text)) == 1)
    wanted = wanted._replace(header_row=data.header_row, is_named=is_named)
    if source.tfds_split:
        records = tfds.read(source.location, source.tfds_split)
        return json_lines.rows((f"{source}, record {number}", record) for number, record in enumerate(records, 1))
    if source.suffix in OTHER_SPREADSHEETS:
        raise UserError(f"{source} is a spreadsheet in a format that bertjax does not read. Save it as .xlsx or CSV.")
    match source.format:
        case "xlsx":
            return _within_limits(xlsx.read(source, data, wanted, quiet))
        case "jsonl":
            return _within_limits(json_lines.read(source, data.encoding))
        case "parquet" | "arrow":
            return _within_limits(arrow.read(source))
    return delimited.read(source, data, wanted, quiet)


def has_column(source: TableSource, data: ReadOptions, columns: str) -> bool:
    """Whether a table's first row has one of these columns. If it cannot be read, its own reader will say why."""
    try:
        first = next(rows(source, data, WantedColumns((columns,), listed=data.columns), quiet=True), None)
        return first is not None and first.has(columns)
    except UserError:
        return False


def row_of(where: str, record: Any) -> Row:
    """One JSON object as a row."""
    return next(json_lines.rows([(where, record)]))


def holds_records(source: TableSource) -> bool:
    """Whether its cells may be lists and objects."""
    return bool(source.tfds_split) or source.format in ("jsonl", "parquet", "arrow")


def pair_column(data: ReadOptions) -> str:
    """Returns the name of the second text's column, or "" if none is wanted."""
    return "" if data.text_pair == NO_PAIR else data.text_pair or PAIR_COLUMN


def or_usual(columns: str, default: str, usual: str) -> str:
    """Returns the names that a `data.*` key gives a column, with the `usual` ones in place of the key's `default`."""
    return ",".join(usual if name == default else name for name in names(columns)) or usual


def texts(row: Row, data: ReadOptions) -> tuple[str, str | None]:
    """The text, and the second text of a pair. A column that `data.text_pair` names has to be there."""
    text = row.text(data.text, "data.text").strip()
    column = pair_column(data)
    if column and data.text_pair:
        return text, row.text(column, "data.text_pair").strip()
    is_the_text = row.header.find(column) == row.header.find(data.text)[:1]
    if not row.has(column) or is_the_text:
        return text, None
    return text, row.text(column, "data.text_pair").strip() or None


def _within_limits(found: Iterable[Row]) -> Iterator[Row]:
    for row in found:
        for value in row.values:
            if isinstance(value, str) and len(value) > files.MAX_LINE_CHARACTERS:
                check_text(f"{row.where},", value)
        yield row


def _without_summary(found: Iterable[Row], text_column: str, data: ReadOptions) -> Iterator[Row]:
    """Refuses a spreadsheet's row of totals, or skips it on request."""
    labels_seen: set[str] = set()
    held: list[Row] = []  # The rows at the end so far, if they look like summaries.
    for row in found:
        label = _cell(row, data.label)
        if _is_summary(row, text_column, label, labels_seen, data):
            held.append(row)
            continue
        yield from held
        held.clear()
        labels_seen.add(label)
        yield row
    if held and not data.skip_bad_rows:
        raise UserError(
            f"{held[0].where}, looks like a spreadsheet's summary row. Delete it, move it up if it is an example, or "
            "skip it with --config.data.skip_bad_rows=True."
        )
    for row in held:
        log.warning("%s, looks like a spreadsheet's summary row, and is skipped.", row.where)


def _is_summary(row: Row, text_column: str, label: str, labels_seen: set[str], data: ReadOptions) -> bool:
    """Whether a row begins with a word such as Total, and has no class that other rows have."""
    first = next((value for value in row.values if value not in (None, "")), "")
    if not isinstance(first, str) or first.strip(" :").casefold() not in _SUMMARY_WORDS or first.strip() == label:
        return False
    text = _cell(row, text_column)
    if text != first.strip():
        return not any(character.isalpha() for character in text)
    if not row.has(data.label):
        return False
    is_score = len(names(data.labels)) == 1
    if not label:
        return any(labels_seen)
    return is_score or (label not in labels_seen and label not in names(data.labels))


def _cell(row: Row, columns: str) -> str:
    """Returns a cell. Unlike `Row.get`, it does not count as using the column."""
    found = row.header.find(columns)
    return as_text(row.values[row.header.places[found[0]]]).strip() if found else ""


def _report_columns(source: TableSource, headers: Iterable[Header]) -> None:
    spellings: dict[str, str] = {}
    fetched: set[str] = set()
    for header in headers:
        spellings.update(zip(header.keys, header.written, strict=True))
        fetched |= header.fetched
    used = [name.strip() for key, name in spellings.items() if key in fetched]
    left_out = [name.strip() for key, name in spellings.items() if key and key not in fetched]
    if used:
        log.info("%s: columns used: %s. Left out: %s.", source, some(used, 20), some(left_out, 20) or "none")
