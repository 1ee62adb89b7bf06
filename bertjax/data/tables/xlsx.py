"""Reads and writes Excel workbooks (.xlsx), a row at a time."""

import contextlib
import dataclasses
import datetime
import decimal
import io
import itertools
import logging
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple
from xml.parsers import expat

import numpy as np

from bertjax.data.tables.header import (
    HEADER_SEARCH_ROWS,
    TopRow,
    WantedColumns,
    data_rows,
    find_header,
    header_of,
    is_blank,
)
from bertjax.data.tables.output import CopiedColumns, ResultTable, cell_text, encodable, looks_like_formula
from bertjax.data.tables.row import Formula, Header, Row, as_text
from bertjax.data.tables.source import ReadOptions, TableSource, check_unpacked, read_whole
from bertjax.errors import UserError, some

# What openpyxl lets through from a damaged file. Its XML errors are SyntaxErrors.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, expat.error, LookupError, TypeError, ValueError, EOFError)
# The format stores what XML cannot hold, such as a carriage return, as _x000D_; and the _ of such a text as _x005F_.
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F|FFF[EF])_", re.IGNORECASE)

# A library that cannot work formulas out asks for that to be done on opening. XlsxWriter then stores 0 for each.
_AWAITS_CALCULATION = re.compile(rb'fullCalcOnLoad="(1|true)"')
_WORKBOOK_PART = "xl/workbook.xml"
_FORMULA_OR_MERGE = re.compile(rb"[<:](f[\s/>]|mergeCell\s)")
_READ_BYTES = 1 << 20
SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767  # Excel's limits.
_SHEET_DIGITS = 15
# What XML cannot hold or would change, and text that would be read as the escape of such a character.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

log = logging.getLogger(__name__)


class _SheetRow(NamedTuple):
    number: int
    values: list[Any]  # Up to the last that is not None.
    number_formats: list[str]


class _Found(NamedTuple):
    """A sheet that has the wanted columns."""

    sheet: Any
    header: Header
    header_row: int  # 0 if it has none.
    has_title: bool = False


def read(source: TableSource, data: ReadOptions, wanted: WantedColumns, quiet: bool = False) -> Iterator[Row]:
    """A formula gives the value that the spreadsheet program last worked out for it, and a `Formula` if there is none.

    Cells that are merged over several rows give their value to each of those rows.
    """
    with _opened(source) as (workbook, archive):
        sheet, header, header_row, has_title = _find_sheet(source, workbook, data.sheet, wanted)
        name = _sheet_name(source, sheet)
        if has_title and not quiet:
            log.info("%s: the header is at row %d, and what is above it is not read.", name, header_row)
        notes = _read_notes(archive, sheet)
        body = (row for row in _sheet_rows(sheet) if row.number > header_row)
        rows = _with_notes(body, notes, wanted.places_in(header))
        yield from data_rows(_numbered_rows(rows, header, name), header, f"{name}, row", quiet)


@dataclasses.dataclass
class _Notes:
    """By the number of a row. A place in the row is counted from 0."""

    formulas: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    merged: dict[int, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)  # (place, number of last row)


class _Scanner:
    """Follows a sheet's XML, in which a cell is <c r="B2" t="TYPE"><f>FORMULA</f><v>VALUE</v></c>."""

    def __init__(self, zero_is_no_value: bool):
        self.notes = _Notes()
        self._no_values = ("", "0") if zero_is_no_value else ("",)
        self._number = self._column = 0
        self._element = self._value = ""
        self._has_formula = self._is_text = False

    def start(self, name: str, attributes: dict[str, str]) -> None:
        from openpyxl.utils import coordinate_to_tuple, range_boundaries

        self._element = name.rpartition(" ")[2]
        if self._element == "row":  # A row or a cell that does not say where it is follows the one before.
            self._number, self._column = int(float(attributes.get("r", self._number + 1))), 0
        elif self._element == "c":
            self._column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else self._column + 1
            self._value, self._has_formula, self._is_text = "", False, attributes.get("t") == "str"
        elif self._element == "f":
            self._has_formula = True
        elif self._element == "mergeCell":
            first_column, first_number, _, last_number = range_boundaries(attributes["ref"])
            self.notes.merged.setdefault(first_number, []).append((first_column - 1, last_number))

    def text(self, piece: str) -> None:
        if self._element == "v":
            self._value += piece

    def end(self, name: str) -> None:
        self._element = ""
        # A formula whose result is the empty text is stored with the type "str".
        has_no_value = self._has_formula and not self._is_text and self._value in self._no_values
        if has_no_value and name.rpartition(" ")[2] == "c":
            self.notes.formulas.setdefault(self._number, []).append(self._column - 1)


def all_values(source: TableSource) -> Iterator[Any]:
    """Yields the value of every cell of every sheet."""
    with _opened(source) as (workbook, _):
        for sheet in workbook.worksheets:
            for row in _sheet_rows(sheet):
                yield from row.values


def check_fits(own: CopiedColumns) -> None:
    """Refuses input that a sheet cannot hold, before the model runs."""
    _check_sheet_size(own.row_count + 1, len(own.columns))
    for column in own.columns:
        _check_cell_size(column.longest_text, f"A text in the column {column.name!r}")


def write(table: ResultTable, stream: BinaryIO) -> None:
    """Writes a workbook. Each cell says what type it has, so any text stays text."""
    import openpyxl

    _check_sheet_size(table.own.row_count + 1, len(table.names))
    workbook = openpyxl.Workbook(write_only=True)  # It keeps the rows in a temporary file.
    sheet = workbook.create_sheet("predictions")
    sheet.freeze_panes = "A2"
    try:
        sheet.append([_sheet_cell(sheet, name, "the header") for name in table.names])
        for row, results in table.rows:
            values = table.own.aligned(row.header, row.values)
            number_formats = table.own.aligned(row.header, row.number_formats)
            own = [
                _sheet_cell(sheet, value, row.where, shown) for value, shown in zip(values, number_formats, strict=True)
            ]
            sheet.append([*own, *(_sheet_cell(sheet, value, row.where) for value in table.results_as_cells(results))])
    finally:
        sheet.close()
    workbook.save(stream)


@contextlib.contextmanager
def _opened(source: TableSource) -> Iterator[tuple[Any, zipfile.ZipFile]]:
    import openpyxl

    content = read_whole(source.location)  # It is compressed, and read out of order.
    # Such as "Data Validation extension is not supported", which does not concern the cells' values.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        for part in archive.infolist():  # `zipfile` never unpacks more than the size that a part states.
            check_unpacked(source, part.compress_size, part.file_size)
        yield openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False), archive
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(
            f"{source} is not a readable .xlsx workbook ({error}). If it has a password, or is in the older .xls "
            "format, save it again as a plain .xlsx or CSV file."
        ) from error


def _sheet_name(source: TableSource, sheet: Any) -> str:
    return f"{source}, sheet {sheet.title!r}" if len(sheet.parent.worksheets) > 1 else str(source)


def _find_sheet(source: TableSource, workbook: Any, name: str, wanted: WantedColumns) -> _Found:
    titles = [sheet.title for sheet in workbook.worksheets]
    if name and name not in titles:
        raise UserError(f"{source} has no sheet called {name!r}. It has {some(titles)}.")
    sheets = [workbook[name]] if name else [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    tops = {sheet: top for sheet in sheets if (top := _top_rows(sheet, wanted.header_row))}
    if not tops:
        raise UserError(f"{source} is empty{f' from row {wanted.header_row} on' if wanted.header_row else ''}.")

    found = []
    for sheet, top in tops.items():
        if row := find_header(_sheet_name(source, sheet), top, wanted):
            found.append(_Found(sheet, header_of(row, str(source)), row.number, has_title=row is not top[0]))
    if found:
        most = max(wanted.count_in(one.header.written) for one in found)
        found = [one for one in found if wanted.count_in(one.header.written) == most]
    elif header := wanted.listed_header():
        found = [_Found(sheet, header, header_row=0) for sheet in tops]
    else:
        top = next(iter(tops.values()))
        raise wanted.not_found(str(source), ",".join(map(as_text, top[0].cells)), top)
    if len(found) > 1:
        raise UserError(
            f"Any of the sheets {some([repr(one.sheet.title) for one in found])} in {source} could be the one to read. "
            f"Choose with {wanted.sheet_flag}."
        )
    return found[0]


def _top_rows(sheet: Any, first_number: int) -> list[TopRow]:
    filled = (row for row in _sheet_rows(sheet) if row.number >= first_number and not is_blank(row.values))
    return [TopRow(row.number, row.number, row.values) for row in itertools.islice(filled, HEADER_SEARCH_ROWS)]


def _sheet_rows(sheet: Any) -> Iterator[_SheetRow]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = [_unescaped(cell.value) if isinstance(cell.value, str) else cell.value for cell in cells]
        while values and values[-1] is None:
            values.pop()
        yield _SheetRow(number, values, [cell.number_format or "" for cell in cells[: len(values)]])


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found.group(1), 16)), text)


def _with_notes(rows: Iterable[_SheetRow], notes: _Notes, wanted_places: list[int]) -> Iterator[_SheetRow]:
    """Fills in the formulas that have no value, and the cells that are merged with one above."""
    merged: dict[int, tuple[int, Any, str]] = {}  # By place: the last row of the merged cell, its value and format.
    for row in rows:
        formula_places = notes.formulas.get(row.number, [])
        # A formula that was filled down past the table's end does not make a row, and nor does a merged cell.
        typed = [value for place, value in enumerate(row.values) if place not in formula_places]
        if is_blank(typed) and set(formula_places).isdisjoint(wanted_places):
            yield _SheetRow(row.number, [], []) if formula_places else row
            continue
        for place in formula_places:
            _put(row, place, Formula(_cell_name(row.number, place)), "")
        merged = {place: cell for place, cell in merged.items() if row.number <= cell[0]}
        for place, (_, value, number_format) in merged.items():
            _put(row, place, value, number_format)
        for place, last_number in notes.merged.get(row.number, []):
            if place < len(row.values):
                merged[place] = (last_number, row.values[place], row.number_formats[place])
        yield row


def _put(row: _SheetRow, place: int, value: Any, number_format: str) -> None:
    missing = place + 1 - len(row.values)
    row.values.extend([None] * missing)
    row.number_formats.extend([""] * missing)
    row.values[place], row.number_formats[place] = value, number_format


def _numbered_rows(rows: Iterable[_SheetRow], header: Header, name: str) -> Iterator[tuple[int, Row | None]]:
    is_lone_column = len(header.keys) == 1
    for number, values, number_formats in rows:
        if is_blank(values) and not (is_lone_column and len(values) == 1):
            yield number, None
            continue
        if len(values) > len(header.written):  # A note beside the table is in a column that has no name.
            header = Header([*header.written, *[""] * (len(values) - len(header.written))], where=name)
        missing = len(header.written) - len(values)
        yield number, Row(f"{name}, row {number}", header, values + [None] * missing, number_formats + [""] * missing)


def _read_notes(archive: zipfile.ZipFile, sheet: Any) -> _Notes:
    """Reads where a sheet has formulas and merged cells.

    `sheet` is one of openpyxl's read-only sheets, from this archive.
    """
    part = sheet._worksheet_path
    if not _has_formula_or_merge(archive, part):
        return _Notes()
    settings = archive.read(_WORKBOOK_PART) if _WORKBOOK_PART in archive.namelist() else b""
    scanner = _Scanner(zero_is_no_value=bool(_AWAITS_CALCULATION.search(settings)))
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.EndElementHandler = scanner.start, scanner.end
    parser.CharacterDataHandler = scanner.text
    with archive.open(part) as stream:
        parser.ParseFile(stream)
    return scanner.notes


def _cell_name(number: int, place: int) -> str:
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(place + 1)}{number}"


def _has_formula_or_merge(archive: zipfile.ZipFile, part: str) -> bool:
    """Whether a sheet has a formula or a merged cell. Searching the bytes is far quicker than parsing them."""
    overlap = b""
    with archive.open(part) as stream:
        while piece := stream.read(_READ_BYTES):
            if _FORMULA_OR_MERGE.search(overlap + piece):
                return True
            overlap = piece[-16:]
    return False


def _sheet_cell(sheet: Any, value: Any, where: str, number_format: str | None = None) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if value is None or (isinstance(value, str) and not value):
        return None
    if _is_sheet_value(value):
        cell = WriteOnlyCell(sheet, value)
    else:
        text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found.group()):04X}_", encodable(cell_text(value)))
        _check_cell_size(len(text), f"A cell for {where}")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl takes =1+1 for a formula, and #N/A for an error.
        if looks_like_formula(text):
            cell.quotePrefix = True  # It then stays text when someone edits the cell, too.
    if number_format and number_format != "General":
        cell.number_format = number_format
    return cell


def _is_sheet_value(value: Any) -> bool:
    """Whether a cell can hold it exactly, other than as text."""
    if isinstance(value, int):
        return abs(value) < 10**_SHEET_DIGITS
    if isinstance(value, float | np.floating):
        return math.isfinite(value)
    if isinstance(value, decimal.Decimal):
        return len(value.as_tuple().digits) <= _SHEET_DIGITS
    if isinstance(value, datetime.date) and value.year < 1900:
        return False
    if isinstance(value, datetime.datetime | datetime.time):
        return value.tzinfo is None
    return isinstance(value, datetime.date | datetime.timedelta)


def _check_sheet_size(rows: int, columns: int) -> None:
    if rows > SHEET_ROWS or columns > SHEET_COLUMNS:
        raise UserError(
            f"The output would have {rows:,} rows and {columns:,} columns, and a sheet holds at most {SHEET_ROWS:,} "
            f"and {SHEET_COLUMNS:,}. Write .csv or .parquet instead."
        )


def _check_cell_size(characters: int, what: str) -> None:
    if characters > CELL_CHARACTERS:
        raise UserError(
            f"{what} has {characters:,} characters, and a sheet's cell holds at most {CELL_CHARACTERS:,}. "
            "Write .csv or .parquet instead."
        )
