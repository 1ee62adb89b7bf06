"""A row of a table of any format: how its columns are found by name, and how a cell's text is read as a list."""

import ast
import collections
import dataclasses
import datetime
import functools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.data.tables.source import names
from bertjax.errors import UserError, some

_CLOSERS = {"[": "]", "(": ")", "{": "}"}
# NumPy prints a list of over 1,000 as its first three, "..." and its last three: with commas and brackets, 15 parts.
_SHORTEST_SUMMARY = 15
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<value>'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++\.?\d*+(?:e[-+]?\d++)?|True|False|None)
      | (?P<missing>nan)
      | (?P<gap>\.\.\.)
      | (?P<about_array>,\s*+(?:dtype=(?:\w++|'[^']*+')|shape=\([\d,\ ]*+\)))
      | (?:array|np\.\w++)?(?P<opening>[\[({])
      | (?P<closing>[\])}])
      | (?P<separator>[,:])
    )""",
    re.VERBOSE,
)


class ClassLabel(NamedTuple):
    """Both of a class's spellings: GLUE's files use the number for some tasks and the name for others."""

    number: int
    name: str
    goes_by_number: bool = False  # Which of the two it is called, unless `data.labels` lists only the other.

    def __str__(self) -> str:
        return str(self.number) if self.goes_by_number else self.name


@dataclasses.dataclass(frozen=True)
class Formula:
    """Stands in a row for a workbook's formula whose value was never stored, as when a script wrote the file."""

    cell: str  # Such as B2.

    def __str__(self) -> str:
        return f"the formula in {self.cell}"

    def refusal(self, where: str) -> UserError:
        return UserError(
            f"{where}, has a formula in {self.cell} with no stored value. Open the workbook in a spreadsheet program "
            "and save it, which works its formulas out. If it is meant as text, save the table as CSV or Parquet."
        )


class Header:
    """The names of a row's columns. The rows of a table share one, unless they are JSON objects with other keys."""

    def __init__(
        self, written: Sequence[str], classes: Mapping[str, Sequence[ClassLabel]] | None = None, where: str = "A table"
    ):
        self.written = tuple(written)  # As the file spells them.
        self.where = where
        self._spellings = collections.defaultdict(list)
        for name in written:
            self._spellings[column_key(name)].append(name)
        self.keys = [self._key(name) for name in written]
        self.places = {key: place for place, key in enumerate(self.keys)}
        self.classes = classes or {}  # By its written name, for a column whose numbers stand for named classes.
        self.fetched: set[str] = set()  # The keys that were asked for, so that the log can name the columns left out.

    def find(self, columns: str) -> list[str]:
        """Returns the keys of those of the named columns that are here, in the order in which they were named.

        Of columns such as label and Label, a name means the one that is spelled exactly like it. A tie is refused.
        """
        found = []
        for key, name in _keys_and_names(columns).items():
            spellings = self._spellings.get(key, ())
            if len(spellings) == 1:
                found.append(key)
            elif spellings.count(name) == 1:
                found.append(self._key(name))
            elif spellings:
                raise UserError(
                    f"{self.where} has more than one column called {name!r}: {some(list(map(repr, spellings)))}. "
                    "Rename one."
                )
        return found

    def _key(self, name: str) -> str:
        """`column_key`, and the spelling too if another column has the same key."""
        key = column_key(name)
        return f"{key} ({name})" if key and len(set(self._spellings[key])) > 1 else key


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """Its methods take `columns`: one name, or several with commas between, of which the first that exists is used."""

    where: str  # The file and line, for messages.
    header: Header
    values: Sequence[Any]  # One for each of the header's names, as the file has it.
    number_formats: Sequence[str] = ()  # Only from a workbook: how each of the values is shown.

    @property
    def cells(self) -> dict[str, Any]:
        """Returns the values by `column_key`. Looking here does not count as using a column."""
        return dict(zip(self.header.keys, self.values, strict=True))

    @property
    def shown(self) -> Sequence[Any]:
        """The values, but with "007" where a workbook holds the number 7 and shows it with three digits."""
        if not self.number_formats:
            return self.values
        shown = list(self.values)
        for place, (value, number_format) in enumerate(zip(self.values, self.number_formats, strict=True)):
            if type(value) is int and re.fullmatch("00+", number_format):
                shown[place] = str(value).zfill(len(number_format))
        return shown

    def has(self, columns: str) -> bool:
        return bool(self.header.find(columns))

    def get(self, columns: str) -> Any:
        """The value in the named column, or None if there is no such column."""
        found = self.header.find(columns)
        return self.fetch(found[0]) if found else None

    def text(self, columns: str, key: str) -> str:
        """A cell that has to be there. `key` is the config key that names its column."""
        if not self.has(columns):
            raise UserError(
                f"{self.where}, has no {columns!r}; it has {some(self.header.written)}. "
                f"Name the column with --config.{key}=NAME."
            )
        value = self.get(columns)
        if isinstance(value, list | dict):
            raise UserError(f"{self.where}: {columns!r} should be text, and is a {type(value).__name__}.")
        return as_text(value)

    def fetch(self, key: str) -> Any:
        """The value under one of the header's keys."""
        self.header.fetched.add(key)
        place = self.header.places[key]
        value = self.values[place]
        if isinstance(value, Formula):
            raise value.refusal(self.where)
        classes = self.header.classes.get(self.header.written[place])
        return _named(value, classes) if classes else value


@functools.lru_cache(1024)
def column_key(name: str) -> str:
    """Returns a column's name without its letter case, spaces and underscores."""
    visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).replace("_", " ").casefold().split())


def column_keys(columns: str) -> tuple[str, ...]:
    return tuple(_keys_and_names(columns))


def as_text(value: Any) -> str:
    """A cell of any type, as a spreadsheet would save it in a CSV file."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # Data frames put NaN in an empty cell.
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.datetime) and value.timetz() == datetime.time():  # A workbook's date.
        return value.date().isoformat()
    return str(value)


def as_list(value: Any, where: str = "") -> list[Any] | None:
    """A list, also one that a cell of text holds as JSON or as Python or NumPy prints it. None for anything else."""
    parsed = parse_literal(value, where) if isinstance(value, str) else value
    return parsed if isinstance(parsed, list) else None


def as_object(value: Any, where: str = "") -> dict[Any, Any] | None:
    """Returns a cell as a dict, as `as_list` does for a list."""
    parsed = parse_literal(value, where) if isinstance(value, str) else value
    return parsed if isinstance(parsed, dict) else None


def parse_literal(text: str, where: str = "") -> list[Any] | dict[Any, Any] | None:
    """Returns the list or the object that a text spells, or None if it is neither. Tuples and sets become lists."""
    text = text.strip()
    if not text or _CLOSERS.get(text[0]) != text[-1]:
        return [] if text == "set()" else None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        source = _as_python(text, where)
    try:
        value = ast.literal_eval(source) if source else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, set):
        return sorted(value, key=str)
    if isinstance(value, tuple):
        return list(value)
    return value if isinstance(value, list | dict) else None


@functools.lru_cache(1024)
def _keys_and_names(columns: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in filter(None, (columns, *names(columns))):  # The whole comes first, in case it is a name with a comma.
        found.setdefault(column_key(name), name)
    return found


def _named(value: Any, classes: Sequence[ClassLabel]) -> Any:
    if isinstance(value, list):
        return [_named(part, classes) for part in value]
    if value == -1:  # The convention of `datasets` for "no label".
        return None
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else value


def _as_python(text: str, where: str) -> str | None:
    """Rewrites what NumPy prints as a Python literal. Left alone, Python would read ['a' 'b'] as the one text 'ab'."""
    parts: list[str] = []
    place = 0
    follows_value = False
    while place < len(text):
        token = _TOKEN.match(text, place)
        if token is None:
            return None
        place, kind = token.end(), token.lastgroup or ""
        if kind == "about_array":
            continue
        if follows_value and kind in ("value", "missing", "gap", "opening"):
            parts.append(",")
        parts.append("None" if kind == "missing" else token.group(kind))
        follows_value = kind in ("value", "missing", "gap", "closing")
    if "..." not in parts:
        return "".join(parts)
    if len(parts) < _SHORTEST_SUMMARY:
        return None
    raise UserError(
        f"{where or 'A cell'} has the list {text[:80]!r}, whose middle NumPy left out when it was saved. Save the "
        "table as JSON lines or Parquet."
    )
