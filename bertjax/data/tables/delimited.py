"""Reads and writes CSV and TSV, in bounded memory."""

import codecs
import contextlib
import csv
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from bertjax.data.tables.header import (
    DELIMITERS,
    HEADER_SEARCH_ROWS,
    TopRow,
    WantedColumns,
    data_rows,
    find_header,
    header_of,
    is_blank,
)
from bertjax.data.tables.output import ResultTable, cell_text, looks_like_formula
from bertjax.data.tables.row import Header, Row
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError, some
from bertjax.system import files

_USUAL_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NO_DELIMITER = "\ud800"  # No decoded text has it, so a lone column's commas need no quotes.
_TOP_LINES = 1000  # The first rows may have many lines each.

# Tab-separated text in which every quotation mark is one that a spreadsheet would have written.
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_QUOTED_TSV = re.compile(rf"{_CELL}(?:\t{_CELL})*+")

Line = tuple[int, str]  # Its number, and its text. Here that has its ending, which is part of a quoted cell.

log = logging.getLogger(__name__)


class Dialect(NamedTuple):
    delimiter: str
    header: Header
    lines_above: int  # Those before the first row of data.


def read(source: TableSource, data: ReadOptions, wanted: WantedColumns, quiet: bool = False) -> Iterator[Row]:
    """`quiet` is for a second reading, which has nothing new to say."""
    delimiter, header, lines_above = find_dialect(source, data.encoding, wanted, quiet)
    width, needed = len(header.keys), max(wanted.places_in(header)) + 1
    lines = _lines(source, data.encoding, lines_above)
    may_be_unquoted = delimiter == "\t" or (delimiter == _NO_DELIMITER and source.suffix != ".csv")
    if may_be_unquoted and not _tabs_are_quoted(source, _lines(source, data.encoding, lines_above), width):
        body: Iterable[tuple[int, list[str]]] = ((number, _unquoted(line, delimiter)) for number, line in lines)
    else:
        body = _split(source, lines, delimiter)
    skipped = []

    def numbered_rows() -> Iterator[tuple[int, Row | None]]:
        for number, cells in body:
            if is_blank(cells) and not len(cells) == width == 1:
                yield number, None
            elif len(cells) >= needed and is_blank(cells[width:]):
                missing = [None] * (width - len(cells))
                yield number, Row(f"{source}, line {number}", header, [*cells[:width], *missing])
            elif data.skip_bad_rows:
                skipped.append(number)
            else:
                raise UserError(
                    f"{source}, line {number}, has {len(cells)} cell(s) where there should be {width}. Put text that "
                    f"contains {delimiter!r} in quotes, or skip such rows with {wanted.skip_flag}."
                )

    yield from data_rows(numbered_rows(), header, f"{source}, line", quiet)
    if skipped and not quiet:
        log.warning(
            "%s: skipped %d row(s) with the wrong number of cells, at line %s.", source, len(skipped), some(skipped)
        )


def find_dialect(source: TableSource, encoding: str, wanted: WantedColumns, quiet: bool = True) -> Dialect:
    """Splits the first lines at each delimiter, and looks for the header among the rows that this gives."""
    csv.field_size_limit(files.MAX_LINE_CHARACTERS)
    lines = _top_lines(_lines(source, encoding, max(wanted.header_row - 1, 0)))
    if not lines:
        raise UserError(f"{source} is empty{f' from line {wanted.header_row} on' if wanted.header_row else ''}.")
    first_number, first_line = lines[0]
    top = [row for delimiter in wanted.delimiters for row in _top_rows(lines, delimiter)]
    usual = _USUAL_DELIMITERS.get(source.suffix, "")
    of_lone_column = "\t" if usual == "\t" else _NO_DELIMITER

    if found := find_header(str(source), top, wanted, usual):
        if found.number > first_number and not quiet:
            log.info("%s: the header is at line %d, and what is above it is not read.", source, found.number)
        delimiter = found.delimiter if len(found.cells) > 1 else of_lone_column
        return Dialect(delimiter, header_of(found, str(source)), found.last_number)
    if header := wanted.listed_header():
        width = len(header.keys)
        if fitting := _fitting_delimiter(source, top, width) if width > 1 else of_lone_column:
            return Dialect(fitting, header, 0)
    raise wanted.not_found(str(source), first_line.rstrip("\r\n"), top)


def write(table: ResultTable, stream: BinaryIO, delimiter: str, escapes_own: bool, marks_utf8: bool) -> None:
    """A spreadsheet runs a cell such as =1+1 as a formula, and these formats have no way to say that it is text.

    So a result like that gets an apostrophe before it, and with `escapes_own` a cell of the input's does too.
    """
    if marks_utf8:
        stream.write(codecs.BOM_UTF8)
    writer = csv.writer(_Lines(stream), delimiter=delimiter)
    escaped, kept = _Count(), _Count()

    def cells(values: Iterable[str], escapes: bool, where: str) -> Iterator[str]:
        for value in values:
            if not looks_like_formula(value):
                yield value
            elif escapes:
                escaped.add(where)
                yield "'" + value
            else:
                kept.add(where)
                yield value

    if table.names:
        writer.writerow(cells(table.names, escapes_own, "the header"))
    for row, results in table.rows:
        own = table.own.aligned(row.header, row.shown)
        own_cells = cells(map(cell_text, own), escapes_own, row.where)
        result_cells = cells(map(cell_text, table.results_as_cells(results)), True, row.where)
        writer.writerow([*own_cells, *result_cells])
    if escaped.total:
        log.warning(
            "%s cell(s) begin with =, +, - or @, and were given an apostrophe first, so that a spreadsheet does not "
            "run them as formulas. The first is from %s. An .xlsx or .parquet output needs no such change.",
            *(f"{escaped.total:,}", escaped.first),
        )
    if kept.total:  # They are no more dangerous than they were in the input.
        log.info(
            "%s cell(s) of the input begin with =, +, - or @. They are unchanged, so a spreadsheet would run them as "
            "formulas. The first is from %s. To open the output in one, write .xlsx or pass --escape-formulas.",
            *(f"{kept.total:,}", kept.first),
        )


class _Lines(NamedTuple):
    """Ends each row with a plain line feed. Told to do so itself, `csv` would not quote a carriage return in a cell."""

    stream: BinaryIO

    def write(self, row: str) -> None:
        self.stream.write(row.removesuffix("\r\n").encode(errors="backslashreplace") + b"\n")


@dataclasses.dataclass
class _Count:
    total: int = 0
    first: str = ""

    def add(self, where: str) -> None:
        self.total += 1
        self.first = self.first or where


def _lines(source: TableSource, encoding: str, skipped: int) -> Iterator[Line]:
    with files.open_bytes(source.location) as stream:
        yield from itertools.islice(files.decode_lines(stream, str(source), encoding, keep_ends=True), skipped, None)


def _top_lines(lines: Iterable[Line]) -> list[Line]:
    """The lines in which to look for the header, from the first that is not blank."""
    top, characters = [], 0
    for number, line in itertools.dropwhile(lambda numbered: not numbered[1].strip(" \r\n" + DELIMITERS), lines):
        top.append((number, line))
        characters += len(line)
        if len(top) == _TOP_LINES or characters > files.MAX_LINE_CHARACTERS:
            break
    return top


def _top_rows(lines: Sequence[Line], delimiter: str) -> list[TopRow]:
    """The first rows that are not blank. A wrong delimiter may give anything, so nothing is refused here."""
    first_number, _ = lines[0]
    reader = csv.reader((line for _, line in lines), delimiter=delimiter, skipinitialspace=True)
    rows: list[TopRow] = []
    number, follows_empty_line = first_number, False
    with contextlib.suppress(csv.Error):
        for cells in reader:
            last_number = first_number + reader.line_num - 1
            if not is_blank(cells):
                rows.append(TopRow(number, last_number, cells, delimiter, follows_empty_line))
            if len(rows) == HEADER_SEARCH_ROWS:
                break
            number, follows_empty_line = last_number + 1, not cells
    return rows


def _fitting_delimiter(source: TableSource, top: Sequence[TopRow], width: int) -> str | None:
    """Returns the delimiter that gives a file without a header as many cells as the user has listed."""
    shares = {}
    for delimiter, rows in itertools.groupby(top, lambda row: row.delimiter):
        counts = [len(row.cells) for row in rows]
        if max(counts) >= width:
            shares[delimiter] = (sum(count >= width for count in counts) / len(counts), counts.count(width))
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if "\t" in best and source.suffix != ".csv":  # Texts have commas, but seldom tabs.
        return "\t"
    if len(best) > 1:
        raise UserError(
            f"The cells of {source} could be separated by {best[0]!r} or by {best[1]!r}. Give it a header, with the "
            "right one between the names."
        )
    return best[0] if best else None


def _unquoted(line: str, delimiter: str) -> list[str]:
    text = line.rstrip("\r\n")
    return text.split(delimiter) if text else []


def _tabs_are_quoted(source: TableSource, lines: Iterable[Line], width: int) -> bool:
    """Spreadsheets quote tab-separated text, but GLUE's files do not, and their quotation marks are part of the text.

    Quoting is honoured only if the whole file follows it. It is refused where it would merge complete rows.
    """
    in_quotes = False
    first_spanning = 0  # The first line at which a quoted cell goes on to the next.
    all_complete = width > 1
    for number, line in lines:
        line = line.rstrip("\r\n")
        if line.strip() and line.count("\t") + 1 != width:
            all_complete = False
        if in_quotes:
            line = '"' + line
        in_quotes = line.count('"') % 2 == 1
        if in_quotes:
            line += '"'
            first_spanning = first_spanning or number
        if '"' in line and not _QUOTED_TSV.fullmatch(line):
            return False
    if first_spanning and all_complete and not in_quotes:
        raise UserError(
            f"{source}, line {first_spanning}, has a quotation mark that could be text, or could begin a cell of "
            "several lines. Save the table as CSV or JSON lines, which leave no doubt."
        )
    return not in_quotes


def _split(source: TableSource, lines: Iterable[Line], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields (the number of a row's first line, its cells)."""
    of_row: list[str] = []
    first_number = 0

    def remembered() -> Iterator[str]:
        nonlocal first_number
        for number, line in lines:
            if not of_row:
                first_number = number
            of_row.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, strict=True, skipinitialspace=True):
            yield first_number, _with_leading_spaces(cells, of_row, delimiter)
            of_row.clear()
    except csv.Error as error:
        raise UserError(
            f"{source}, line {first_number}, has a quotation mark that is not closed or not doubled ({error})."
        ) from error


def _with_leading_spaces(cells: list[str], lines: Sequence[str], delimiter: str) -> list[str]:
    """Spaces are skipped to find the quotation mark in `1, "a, b"`. In any other row they are part of a cell."""
    if not any(line.startswith(" ") or delimiter + " " in line for line in lines):
        return cells
    exact = next(csv.reader(lines, delimiter=delimiter))
    is_same = [cell.lstrip(" ") for cell in exact] == [cell.lstrip(" ") for cell in cells]
    return exact if is_same else cells
