"""The table that `predict` writes, whatever its format: the columns of the input, and then those of the results."""

import collections
import dataclasses
import datetime
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.tables.row import Formula, Header, Row, as_text, column_key
from bertjax.errors import UserError

_FORMULA = re.compile(r"\s*[=+\-@]\s*\S")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?%?\s*")
_EXACT_AS_FLOAT = 1 << 53
_INT64 = 1 << 63

log = logging.getLogger(__name__)


class ResultColumn(NamedTuple):
    """How one key of a task's results is written in a table."""

    name: str = ""  # In place of the key. A prediction must not be taken for a labelled file's own `label` or `score`.
    # For a list, the type of its elements in Parquet: str, int, float, np.float32, [TYPE] or {"FIELD": TYPE}.
    # Without one, a list is written as JSON text.
    element: Any = None
    joined: bool = False  # Whether a cell of text has the list as a labelled file does: "a;b".


class ResultRow(NamedTuple):
    row: Row
    results: list[Any]  # One for each of `ResultTable.columns`.


class CopiedColumns:
    """Is shown every row before any is written, since each object of a JSON file may bring keys of its own."""

    def __init__(self) -> None:
        self.columns: list[Column] = []
        self.row_count = 0
        self._by_name: dict[tuple[str, int], int] = {}  # By a name and which use of it, as a header may repeat one.
        self._places = functools.lru_cache(1024)(self._find_places)

    def add(self, row: Row) -> None:
        self.row_count += 1
        for place, value in zip(self._places(row.header), row.shown, strict=True):
            if value is None:
                continue
            if isinstance(value, Formula):
                raise value.refusal(row.where)
            column = self.columns[place]
            column.kinds.add(kind_of(value))
            if isinstance(value, str):
                column.longest_text = max(column.longest_text, len(value))

    def aligned(self, header: Header, values: Any) -> list[Any]:
        """One value for each of all the columns, with None for those that this header lacks."""
        places = self._places(header)
        cells = [None] * len(self.columns)
        for place, value in zip(places, values, strict=False):
            cells[place] = value
        return cells

    def _find_places(self, header: Header) -> list[int]:
        uses: collections.Counter[str] = collections.Counter()
        places = []
        for name in header.written:
            uses[name] += 1
            identity = (name, uses[name])
            if identity not in self._by_name:
                self._by_name[identity] = len(self.columns)
                self.columns.append(Column(name))
            places.append(self._by_name[identity])
        return places


@dataclasses.dataclass(frozen=True)
class ResultTable:
    """A table that is ready to be written: the input's own columns, and then the results'."""

    own: CopiedColumns
    columns: list[ResultColumn]
    rows: Iterable[ResultRow]

    @property
    def names(self) -> list[str]:
        return [*(column.name for column in self.own.columns), *(column.name for column in self.columns)]

    def results_as_cells(self, results: Sequence[Any]) -> list[Any]:
        """Returns a row's results for a format that has no lists."""
        pairs = zip(self.columns, results, strict=True)
        return [_joined(value) if column.joined and value is not None else value for column, value in pairs]


def looks_like_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def cell_text(value: Any) -> str:
    if isinstance(value, list | tuple | dict | np.ndarray):
        return json.dumps(value, ensure_ascii=False, default=_for_json)
    return as_text(value)


def encodable(value: Any) -> Any:
    """Returns a text with escapes for halves of surrogate pairs, which JSON can spell and UTF-8 cannot."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: encodable(part) for key, part in value.items()}
    return [encodable(part) for part in value] if isinstance(value, list | tuple) else value


@dataclasses.dataclass
class Column:
    name: str
    kinds: set[str] = dataclasses.field(default_factory=set)  # Of the values in it: see `kind_of`.
    longest_text: int = 0


def kind_of(value: Any) -> str:
    """The kind "long" is a whole number that a float cannot hold exactly, and "other" is stored as text."""
    if isinstance(value, str):
        return "text"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and abs(value) < _INT64:
        return "int" if abs(value) < _EXACT_AS_FLOAT else "long"
    if isinstance(value, float):
        return "float"
    if isinstance(value, datetime.datetime):
        return "datetime"
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "texts"
    return "other"


class ResultColumns:
    """Spreads results over columns. The first result decides which there are."""

    def __init__(self, first: Mapping[str, Any], declared: Mapping[str, ResultColumn], splits_vectors: bool):
        """`splits_vectors` gives each number of a vector a column of its own."""
        self._declared, self._splits_vectors = declared, splits_vectors
        self._keys = list(self._flat(first))

    def beside(self, own: CopiedColumns) -> list[ResultColumn]:
        """Returns the columns. If the input has one of their names, all get one suffix, which tells two runs apart."""
        columns = [self._declared.get(key, ResultColumn()) for key in self._keys]
        names = [column.name or key for key, column in zip(self._keys, columns, strict=True)]
        taken = {column_key(column.name) for column in own.columns}
        suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        suffix = next(end for end in suffixes if taken.isdisjoint(column_key(name + end) for name in names))
        if suffix:
            log.info("The input has columns named like the results', so those end in %s.", suffix)
        return [column._replace(name=name + suffix) for name, column in zip(names, columns, strict=True)]

    def values(self, result: Mapping[str, Any], where: str) -> list[Any]:
        flat = self._flat(result)
        values = [flat.pop(key, None) for key in self._keys]
        if flat:
            raise UserError(
                f"The result for {where} has {next(iter(flat))!r}, and the first result does not, so they do not fit "
                "in one table. Give every input in the same form, or write JSON lines."
            )
        return values

    def _flat(self, result: Mapping[str, Any]) -> dict[str, Any]:
        flat = {}
        for key, value in result.items():
            if key == "probabilities" and isinstance(value, dict):
                flat.update({f"probability_{label}": probability for label, probability in value.items()})
            elif isinstance(value, np.ndarray) and value.ndim == 1 and self._splits_vectors:
                flat.update({f"{key}_{index}": number for index, number in enumerate(value)})
            else:
                flat[key] = value
        return flat


def _joined(labels: list[str]) -> str | list[str]:
    """Labels that hold a separator stay a list, so that the cell can be read again."""
    return labels if any(re.search("[;|,]", label) for label in labels) else ";".join(labels)


def _for_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else as_text(value)
