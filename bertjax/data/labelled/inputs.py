"""The inputs of prediction: values from Python, lines of text, JSON lines, or the rows of any table."""

import codecs
import contextlib
import dataclasses
import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from bertjax.data import tables
from bertjax.data.tables import delimited, json_lines
from bertjax.data.tables.delimited import Line
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.row import Formula, Header, Row, as_text, column_key, column_keys
from bertjax.data.tables.source import FORMATS, ReadOptions, TableSource, is_saved_dataset
from bertjax.errors import UserError, some
from bertjax.system import files

PAIR_SEPARATOR = " ||| "  # As in the original's extract_features.py.
INPUT_FORMATS = ("text", "document", *dict.fromkeys(FORMATS.values()))
DELIMITED = ("csv", "tsv")
STANDARD_INPUT = "Standard input"
_LINES = ("text", "jsonl")  # These are answered as they arrive. A table is read more than once.
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
_NAME = r'"?[^\W\d]\w*(?:[ -]\w+){0,2}"?'
_BARE_NAMES = re.compile(rf"(?:{_NAME})?([,;\t]){_NAME}(?:\1{_NAME})*")  # Such as id,review,star rating.
_ONE_TEXT, _TWO_TEXTS = Header(["text"]), Header(["text", "text_pair"])

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Input:
    """One thing that `predict` is asked about, before any task has made sense of it."""

    where: str  # For messages: "in.txt, line 3".
    fields: Mapping[str, Any]
    row: Row | None = None  # What a file has, to be written out again beside the result.

    def string(self, key: str) -> str:
        if key not in self.fields:
            found = ", ".join(map(repr, itertools.islice(self.fields, 10))) or "none"
            advice = " Name the texts' columns with --text and --text-pair." if self.row else ""
            raise UserError(f"{self.where} has no {key!r}. Its keys are {found}.{advice}")
        if not isinstance(value := self.fields[key], str):
            raise UserError(f"{self.where}: {key!r} must be a string, not {value!r:.60}.")
        return value

    def texts(self) -> list[str]:
        """The one text, or the two of a pair."""
        if "text" not in self.fields and "question" in self.fields:
            return [self.string("question"), self.string("context")]
        if self.fields.get("text_pair") in (None, ""):
            return [self.string("text")]
        return [self.string("text"), self.string("text_pair")]


def from_values(values: Iterable[Any]) -> Iterator[Input]:
    """Yields an `Input` for each string, pair of strings, dict, DataFrame row or `Input`."""
    if hasattr(values, "columns") and hasattr(values, "itertuples"):  # To loop over it would give its columns' names.
        columns = list(values.columns)
        values = (dict(zip(columns, row, strict=True)) for row in values.itertuples(index=False, name=None))
    for number, value in enumerate([values] if isinstance(values, str | Mapping) else values, 1):
        where = f"Input {number}"
        if isinstance(value, Input):
            yield value
        elif isinstance(value, Mapping):
            yield Input(where, value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            text, text_pair = value
            yield Input(where, {"text": text, "text_pair": text_pair})
        else:
            yield Input(where, {"text": value})


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """What the user said about the input. Empty is not given."""

    format: str = ""
    encoding: str = "utf-8"
    text: str = ""
    text_pair: str = ""
    columns: str = ""
    sheet: str = ""
    header_row: int = 0
    skip_bad_rows: bool = False

    @property
    def name_columns(self) -> bool:
        """Whether they say that the input is a table."""
        return bool(self.text or self.columns or self.header_row or self.text_pair not in ("", tables.NO_PAIR))


@dataclasses.dataclass(frozen=True)
class InputColumns:
    """Which columns of `predict`'s input a task and a model read."""

    first_field: str = "text"  # The field of an `Input` that gets the first text,
    second_field: str = "text_pair"  # and the second.
    other_first_fields: str = ""  # A table that has one of these columns will do too.
    first_column: str = ""  # Where the first text was when the model was trained,
    second_column: str = ""  # and the second.
    splits_lines: bool = False  # Whether `PAIR_SEPARATOR` splits a line of text in two.
    needs_pair: bool = False


@dataclasses.dataclass(frozen=True)
class InputFile:
    source: TableSource
    format: str
    flags: InputOptions
    needs: InputColumns
    arriving: Iterator[Line] | None = None  # The lines of a pipe, which can be read only once.

    def read(self, quiet: bool = False) -> Iterator[Input]:
        """`quiet` is for a second reading, which has nothing new to say."""
        if self.format == "document":
            return iter([self._document()])
        if self.format == "text":
            splits_lines = self.needs.splits_lines and self.flags.text_pair != tables.NO_PAIR
            return _plain_inputs(self._lines(), str(self.source), splits_lines)
        return self._inputs(self._rows(quiet), quiet)

    def delimiter(self) -> str:
        """Returns what stands between the cells of a CSV or TSV file with several columns, and otherwise ""."""
        if self.format not in DELIMITED:
            return ""
        layout = delimited.find_dialect(self.source, self.flags.encoding, _wanted(self.flags, self.needs))
        return layout.delimiter if len(layout.header.keys) > 1 else ""

    def _document(self) -> Input:
        """Returns the whole file as one text. Its line ends stay, so that offsets into it are right."""
        name, lines, size = str(self.source), [], 0
        with files.open_bytes(self.source.location) as stream:
            for _, line in files.decode_lines(stream, name, self.flags.encoding, keep_ends=True):
                lines.append(line)
                size += len(line)
                if size > files.MAX_LINE_CHARACTERS:
                    raise UserError(f"{name} is over the limit of {files.MAX_LINE_CHARACTERS:,} characters for a text.")
        text = "".join(lines)
        return Input(name, {"text": text}, Row(name, _ONE_TEXT, [text]))

    def _lines(self) -> Iterator[Line]:
        if self.arriving is not None:
            yield from ((number, line.rstrip("\r\n")) for number, line in self.arriving)
            return
        with files.open_bytes(self.source.location) as stream:
            yield from files.decode_lines(stream, str(self.source), self.flags.encoding)

    def _rows(self, quiet: bool) -> Iterator[Row]:
        flags = self.flags
        is_document = self.arriving is None and json_lines.is_one_document(self.source, flags.encoding)
        if self.format == "jsonl" and not is_document:
            return json_lines.of_lines(self._lines(), str(self.source), "; for plain text, pass --format text")
        data = ReadOptions(
            encoding=flags.encoding, sheet=flags.sheet, header_row=flags.header_row, skip_bad_rows=flags.skip_bad_rows
        )
        return tables.rows(self.source, data, _wanted(flags, self.needs), quiet)

    def _inputs(self, rows: Iterable[Row], quiet: bool) -> Iterator[Input]:
        header = None
        places: dict[str, int] = {}
        for row in rows:
            if row.header is not header:
                places = self._places(row)
                if header is None and not quiet and self.format != "jsonl":
                    self._report(row.header, places)
                header = row.header
            fields = {field: row.values[place] for field, place in places.items()}
            for text in (fields.get(self.needs.first_field), fields.get(self.needs.second_field)):
                if isinstance(text, Formula):
                    raise text.refusal(row.where)
            if self.format != "jsonl":  # In a table, 42 or an empty cell is a text like any other.
                fields = {field: _text_or_list(value) for field, value in fields.items()}
            yield Input(row.where, fields, row)

    def _places(self, row: Row) -> dict[str, int]:
        """Returns where each field of an input is in the rows that have this one's header."""
        header, flags, needs = row.header, self.flags, self.needs
        places = {column_key(name).replace(" ", "_"): place for place, name in enumerate(header.written) if name}
        # Headers of exported tables come as "Text" or "text ". An exact name outranks those.
        places |= {name: place for place, name in enumerate(header.written) if name in places}

        def move(field: str, flag: str, asked_for: str, trained_on: str) -> None:
            found = header.find(asked_for or trained_on)
            if asked_for and not found:
                raise UserError(f"{row.where}, has no {asked_for!r} for {flag}. It has {some(header.written)}.")
            if found := found or header.find(field):
                places[field] = header.places[found[0]]

        move(needs.first_field, "--text", flags.text, needs.first_column)
        second_column = flags.text_pair or needs.second_column
        if second_column == tables.NO_PAIR:
            places.pop(needs.second_field, None)
            return places
        usual_place = places.get(needs.second_field)
        move(needs.second_field, "--text-pair", flags.text_pair, needs.second_column)
        first_place = places.get(needs.first_field)
        if not flags.text_pair and places.get(needs.second_field) == first_place:  # One column is not both texts.
            places.pop(needs.second_field, None)
            if usual_place is not None and usual_place != first_place:
                places[needs.second_field] = usual_place
        if needs.needs_pair and self.format != "jsonl" and needs.second_field not in places:
            raise UserError(
                f"The model was trained on pairs of texts, and {self.source} has no column called "
                f"{second_column or needs.second_field!r}; it has {some(header.written)}. Name the second text's "
                f"column with --text-pair NAME, or give it single texts with --text-pair {tables.NO_PAIR}."
            )
        return places

    def _report(self, header: Header, places: dict[str, int]) -> None:
        fields = [field for field in (self.needs.first_field, self.needs.second_field) if field in places]
        if self.needs.first_field in places:
            used = [f"{header.written[places[field]]!r} as {field}" for field in fields]
            log.info("%s: the model reads the column %s.", self.source, " and ".join(used))


@contextlib.contextmanager
def open_file(file: str | None, flags: InputOptions, needs: InputColumns, twice: bool = False) -> Iterator[InputFile]:
    """A file, or standard input for None. A pipe is first copied to a file if it holds a table or is read `twice`."""
    name = file or STANDARD_INPUT
    form = flags.format or FORMATS.get(files.suffix(name), "")
    if file and is_saved_dataset(file):
        yield InputFile(TableSource(file), "arrow", flags, needs)
        return
    if file and os.path.isdir(files.path(file)):
        raise UserError(f"{file} is a folder. --input takes one file, or the folder of one split of a saved dataset.")

    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(files.open_bytes(file)) if file else sys.stdin.buffer
        is_binary = form not in ("", "document", *_LINES, *DELIMITED)
        lines = files.decode_lines(stream, name, flags.encoding, keep_ends=True)
        if not form:
            form, lines = _with_format(name, lines, flags, needs, is_typed=file is None and stream.isatty())
        if form in ("text", "document") and flags.name_columns:
            raise UserError(f"--text, --text-pair, --columns and --header-row are for a table, not --format {form}.")
        suffix = "" if FORMATS.get(files.suffix(name)) == form else f".{form}"
        source = TableSource(file or "", shown_as=name, suffix_given=suffix)

        if file and (files.is_remote(file) or os.path.isfile(files.path(file))):
            found = InputFile(source, form, flags, needs)
        elif form in _LINES and not twice:
            found = InputFile(source, form, flags, needs, arriving=lines)
        else:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="bertjax-input-"))
            with files.naming(copy.name):
                _copy_to(stream, None if is_binary else lines, copy.file)
            source = TableSource(copy.name, shown_as=name, suffix_given=f".{form}")
            found = InputFile(source, form, dataclasses.replace(flags, encoding="utf-8"), needs)
        # Outside the block, so that a failure to write the output is not taken for one to read the input.
        to_close = stack.pop_all()
    try:
        yield found
    finally:
        to_close.close()


def has_byte_order_mark(file: InputFile) -> bool:
    """Whether the input begins with a byte-order mark, which Excel needs to tell that a CSV file is UTF-8."""
    if file.format not in DELIMITED:
        return file.format == "xlsx"
    if codecs.lookup(file.flags.encoding).name != "utf-8":  # Without the mark, Excel would read the output in that.
        return True
    with files.open_bytes(file.source.location) as stream:
        return stream.read(3) == codecs.BOM_UTF8


def _copy_to(stream: BinaryIO, lines: Iterable[Line] | None, target: Any) -> None:
    """The `lines` in UTF-8, or without them the stream's bytes."""
    if lines is None:
        shutil.copyfileobj(stream, target)
    else:
        target.writelines(line.encode() for _, line in lines)
    target.flush()


def _wanted(flags: InputOptions, needs: InputColumns) -> WantedColumns:
    first = flags.text or ",".join(filter(None, (needs.first_column, needs.first_field, needs.other_first_fields)))
    second = flags.text_pair or needs.second_column or needs.second_field
    advice = (
        "Name the text's column with --text NAME. If there is no header, list the columns with --columns A,B,C, or "
        "pass --format text to take each whole line as a text."
    )
    return WantedColumns(
        (first, second),
        flags.columns,
        advice,
        skip_flag="--skip-bad-rows",
        sheet_flag="--sheet NAME",
        header_flag="--header-row ",
        header_row=flags.header_row,
        is_named=bool(flags.text),
        delimiters="\t" if flags.format == "tsv" else delimited.DELIMITERS,
    )


def _with_format(
    name: str, lines: Iterator[Line], flags: InputOptions, needs: InputColumns, is_typed: bool
) -> tuple[str, Iterator[Line]]:
    """Returns the format that the first lines show, and all the lines again."""
    lines, ahead = itertools.tee(lines)
    filled = (line.rstrip("\r\n") for _, line in ahead if line.strip())
    first_line = next(filled, "")
    form = _detect_format(name, first_line, flags, needs)
    names = _BARE_NAMES.fullmatch(first_line) if form == "text" and not is_typed else None
    if names and next(filled, "").count(names.group(1)) >= first_line.count(names.group(1)):
        raise UserError(
            f"The first line of {name}, {first_line[:200]!r}, looks like a table's header. If it is one, name the "
            "text's column with --text NAME. If each line is a text, pass --format text."
        )
    return form, lines


def _detect_format(name: str, first_line: str, flags: InputOptions, needs: InputColumns) -> str:
    if _JSON_START.match(first_line) and not flags.columns:
        return "jsonl"
    if flags.name_columns:
        return "csv"
    first_text, _ = _wanted(flags, needs).columns
    for delimiter in delimited.DELIMITERS:
        cells = first_line.split(delimiter)
        # A sentence may have the word "text" between commas too, but it has a space after each.
        is_header = len(cells) > 1 and not all(cell.startswith(" ") for cell in cells[1:])
        keys = {column_key(cell.strip('" ')) for cell in cells}
        if is_header and PAIR_SEPARATOR not in first_line and keys.intersection(column_keys(first_text)):
            log.info("%s begins with a header, so it is read as a table. --format text takes it line by line.", name)
            return "tsv" if delimiter == "\t" else "csv"
    return "text"


def _plain_inputs(lines: Iterable[Line], name: str, splits_lines: bool) -> Iterator[Input]:
    """A blank line is an input unless only blank lines follow, so that output line n answers input line n."""

    def made(number: int, header: Header, *texts: str) -> Input:
        where = f"{name}, line {number}"
        return Input(where, dict(zip(header.written, texts, strict=True)), Row(where, header, texts))

    previous = 0
    for number, line in lines:
        if not line.strip():
            continue
        yield from (made(blank, _ONE_TEXT, "") for blank in range(previous + 1, number))
        first, separator, second = line.rpartition(PAIR_SEPARATOR)
        yield made(number, _TWO_TEXTS, first, second) if splits_lines and separator else made(number, _ONE_TEXT, line)
        previous = number


def _text_or_list(value: Any) -> Any:
    return value if isinstance(value, list | dict | Formula) else as_text(value)
