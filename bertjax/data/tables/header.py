"""What CSV files and workbooks share: a grid of cells, with its header somewhere near the top."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.data.tables.row import Header, Row, as_text, column_key, column_keys
from bertjax.data.tables.source import names
from bertjax.errors import UserError

HEADER_SEARCH_ROWS = 50
DELIMITERS = "\t,;|"
_LONGEST_NAME = 1000
_MOST_TITLE_ROWS = 3  # Above a lone column, whose rows are as narrow as a title.
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\d[-\d.,:/ ]*")

log = logging.getLogger(__name__)


class TopRow(NamedTuple):
    """One of a grid's first rows that are not blank."""

    number: int
    last_number: int  # In a text file, a quoted cell may go on over several lines.
    cells: Sequence[Any]
    delimiter: str = ""  # That it was split at.
    follows_empty_line: bool = False

    @property
    def filled(self) -> int:
        return len([cell for cell in self.cells if as_text(cell).strip()])

    @property
    def width(self) -> int:
        """Returns a row's number of cells, up to the last that is filled."""
        return max(place for place, cell in enumerate(self.cells, 1) if as_text(cell).strip())

    @property
    def number_places(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if _NUMBER_OR_DATE.fullmatch(as_text(cell))}


class WantedColumns(NamedTuple):
    """What a reader is looking for, and what the user has said about it."""

    columns: Sequence[str]  # The header names the first of these.
    listed: str = ""  # The names of the columns, for a file that has no header.
    # Messages end in the words of the command that is reading.
    advice: str = (
        "Name the column with --config.data.text=NAME, or, if there is no header, list the columns with "
        "--config.data.columns=A,B,C."
    )
    skip_flag: str = "--config.data.skip_bad_rows=True"
    sheet_flag: str = "--config.data.sheet=NAME"
    header_flag: str = "--config.data.header_row="
    header_row: int = 0  # Counted from 1. With 0 it is looked for.
    is_named: bool = False  # Whether the user gave the first column's name.
    delimiters: str = DELIMITERS

    def count_in(self, cells: Sequence[Any]) -> int:
        """How many of the columns a row names. It is 0 without the first."""
        keys = _keys(cells)
        named = [columns for columns in self.columns if keys.intersection(column_keys(columns))]
        return len(named) if self.columns[0] in named else 0

    def listed_header(self) -> Header | None:
        listed = names(self.listed)
        return Header(listed) if self.count_in(listed) and not self.header_row else None

    def not_found(self, file: str, first_line: str, top: Iterable[TopRow]) -> UserError:
        first, *_ = names(self.columns[0]) or [""]
        line = f"row {self.header_row}" if self.header_row else "first line"
        message = f"{file} has no column called {first!r}; its {line} is {first_line[:200]!r}. {self.advice}"
        if number := min((row.number for row in top if self.count_in(row.cells)), default=0):
            message += f" Row {number} has that name but looks like data. If it is the header, set "
            message += f"{self.header_flag}{number}."
        return UserError(message)

    def places_in(self, header: Header) -> list[int]:
        """Returns where the wanted columns are. Refuses a name that could mean two of them."""
        return [header.places[key] for columns in self.columns for key in header.find(columns)]


def find_header(file: str, top: Sequence[TopRow], wanted: WantedColumns, usual_delimiter: str = "") -> TopRow | None:
    """Returns the row that is the header, or None if there is none. Refuses a file in which two rows could be.

    `top` has a text file's rows once for each delimiter. `usual_delimiter` is the one that its name stands for.
    """
    naming = [row for row in top if wanted.count_in(row.cells)]
    # Of the ways to split one line, the best is put in last, and so stays.
    naming.sort(key=lambda row: (wanted.count_in(row.cells), len(row.cells) > 1, row.delimiter == usual_delimiter))
    by_number = {row.number: row for row in naming}
    if wanted.header_row:
        return by_number.get(wanted.header_row)

    header = None
    for _, row in sorted(by_number.items()):
        above = [other for other in top if other.delimiter == row.delimiter and other.number < row.number]
        below = [other for other in top if other.delimiter == row.delimiter and other.number > row.number]
        if header is None:
            header = row if _may_be_header(row, above, below, wanted) else None
        elif _is_rival(row, header, below, top, wanted):
            if not _is_title(header, row, above, below, wanted, usual_delimiter):
                raise UserError(
                    f"Either row {header.number} or row {row.number} of {file} could be its header. Say which, as in "
                    f"{wanted.header_flag}{row.number}."
                )
            header = row
    return header


def header_of(row: TopRow, where: str) -> Header:
    """Returns the header that a row's cells make.

    Without the empty names at its end, so that text which spills over cannot hide in an unnamed last column.
    """
    return Header([as_text(cell) for cell in row.cells[: row.width]], where=where)


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(as_text(cell).strip() for cell in cells)


def repeats_header(cells: Sequence[Any], header: Header) -> bool:
    """Files that were joined have their header more than once. In a lone column, the same word is just a text."""
    if len(header.written) < 2 or len(cells) < len(header.written):
        return False
    for cell, name in zip(cells, header.written, strict=False):
        if as_text(cell).strip().replace("_", " ").casefold() != name.strip().replace("_", " ").casefold():
            return False
    return True


def data_rows(rows: Iterable[tuple[int, Row | None]], header: Header, place: str, quiet: bool) -> Iterator[Row]:
    """Returns the rows of data among those under the header, which are given as (number, row or None if it is blank).

    In a lone column a blank row is an empty text, unless only blank rows follow. `place` is such as "a.csv, line".
    """
    gap = range(0)
    passed_over = first_passed_over = 0
    for number, row in rows:
        if row is None:
            gap = range(gap.start if gap else number, number + 1)
            continue
        is_repeat = repeats_header(row.values, header)
        if len(header.keys) == 1:
            yield from (Row(f"{place} {blank}", header, [""]) for blank in gap)
        elif gap or is_repeat:
            passed_over += len(gap) + is_repeat
            first_passed_over = first_passed_over or (gap.start if gap else number)
        gap = range(0)
        if not is_repeat:
            yield row
    if passed_over and not quiet:
        log.info(
            "%s row(s) are empty or repeat the header, and are not read. The first is %s %d.",
            *(f"{passed_over:,}", place, first_passed_over),
        )


def _may_be_header(row: TopRow, above: Sequence[TopRow], below: Sequence[TopRow], wanted: WantedColumns) -> bool:
    """Whether a row that names the first wanted column is more than data that happens to hold that word."""
    if wanted.count_in(row.cells) > 1:
        return True
    if listed := wanted.listed_header():  # The user has said that there is no header, so it takes more than one word.
        if len(_keys(row.cells).intersection(listed.keys)) > 1:
            return True
        return not above and (len(listed.keys) == 1 or len(listed.keys) not in (row.width, len(row.cells)))

    as_full = [other for other in above if other.filled >= row.filled]
    if not as_full:
        return True
    if row.number_places:
        return False
    is_directly_under = as_full[-1].last_number == row.number - 1
    if row.filled == 1:
        is_short_title = len(as_full) <= _MOST_TITLE_ROWS and as_full[-1].filled == 1
        return is_short_title or not is_directly_under
    heads_numbers = bool(below) and bool(set.intersection(*(other.number_places for other in below[:5])))
    return not is_directly_under or wanted.is_named or heads_numbers


def _is_rival(
    row: TopRow, header: TopRow, below: Sequence[TopRow], top: Sequence[TopRow], wanted: WantedColumns
) -> bool:
    """Whether a later row could be the header too, and is not just data under the earlier one."""
    own_rows = [other for other in top if other.delimiter == header.delimiter]
    is_inside_a_cell = any(other.number < row.number <= other.last_number for other in own_rows)
    is_split_otherwise = row.delimiter != header.delimiter and header.width > 1
    if is_inside_a_cell or (is_split_otherwise and _most([len(other.cells) > 1 for other in own_rows])):
        return False
    if wanted.count_in(row.cells) > wanted.count_in(header.cells):
        return True
    # A header may have a year among its names, but under a wider row a number is the mark of data.
    is_data = bool(row.number_places) and row.width <= header.width
    return row.filled > header.filled and not is_data and _most([other.filled > header.filled for other in below])


def _is_title(
    first: TopRow,
    row: TopRow,
    above: Sequence[TopRow],
    below: Sequence[TopRow],
    wanted: WantedColumns,
    usual_delimiter: str,
) -> bool:
    """Whether `first` cannot be the header, since the table under it is wider."""
    if row.width <= first.width or not below or not _most([other.width > first.width for other in below]):
        return False
    if not _most([other.width < row.width for other in above]):  # Then `row` is in the midst of the table.
        return False
    if first.filled > 1:
        return wanted.count_in(row.cells) > wanted.count_in(first.cells)
    if len(first.cells) > 1 or not row.delimiter:  # It is padded to the table's width, or is in a workbook.
        return True
    # Under a lone name, a;b may be one text. So the table has to be whole, and be set off or have its usual delimiter.
    is_whole = row.filled == row.width and all(len(other.cells) == len(row.cells) for other in below)
    is_set_off = row.follows_empty_line or row.delimiter == usual_delimiter
    return is_whole and is_set_off and len(above) <= _MOST_TITLE_ROWS


def _most(answers: Sequence[bool]) -> bool:
    return 2 * sum(answers) >= len(answers)


def _keys(cells: Sequence[Any]) -> set[str]:
    return {column_key(cell) for cell in cells if isinstance(cell, str) and len(cell) <= _LONGEST_NAME}
