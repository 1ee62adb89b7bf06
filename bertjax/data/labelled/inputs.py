"""Inputs for prediction: lines of text or of JSON, or values from Python."""

import dataclasses
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files

FORMATS = ("text", "jsonl")
PAIR_SEPARATOR = " ||| "  # As in the original's extract_features.py.

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')


@dataclasses.dataclass(frozen=True)
class Input:
    """One thing that `predict` is asked about, before any task has made sense of it."""

    where: str  # For messages: "in.txt, line 3".
    fields: Mapping[str, Any]

    def string(self, key: str) -> str:
        if key not in self.fields:
            found = ", ".join(map(repr, itertools.islice(self.fields, 10))) or "none"
            raise UserError(f"{self.where} has no {key!r}. Its keys are {found}.")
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
    """Each value is a string, a pair of strings, a dict like a JSON line, or already an `Input`."""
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


def read(file: str | None, form: str | None = None, encoding: str = "utf-8", pairs: bool = False) -> Iterator[Input]:
    """Reads a file, or standard input for None. With `pairs`, `PAIR_SEPARATOR` splits a line of text in two.

    A blank line of text is an input unless only blank lines follow, so that output line n answers input line n.
    """
    name = file or "Standard input"
    if form is None and files.suffix(name) in _TABLE_SUFFIXES:
        raise UserError(
            f"{name} looks like a table, and the input must be one text a line or JSON lines. "
            "Save its text column by itself, or pass --format text to take each whole line as a text."
        )
    lines = files.read_lines(file, encoding) if file else files.decode_lines(sys.stdin.buffer, name, encoding)
    if form is None and files.suffix(name) in _JSON_SUFFIXES:
        form = "jsonl"
    elif form is None:
        form, lines = _detect_format(lines)
    previous = 0
    for number, line in lines:
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        if form == "jsonl":
            yield Input(where, _parse_object(line, where))
            continue
        yield from (Input(f"{name}, line {blank}", {"text": ""}) for blank in range(previous + 1, number))
        first, separator, second = line.rpartition(PAIR_SEPARATOR)
        yield Input(where, {"text": first, "text_pair": second} if pairs and separator else {"text": line})
        previous = number


def _detect_format(lines: Iterator[tuple[int, str]]) -> tuple[str, Iterator[tuple[int, str]]]:
    """Looks at the first line that is not blank, and returns all the lines again."""
    lines, ahead = itertools.tee(lines)
    first = next((line for _, line in ahead if line.strip()), "")
    return "jsonl" if _JSON_START.match(first) else "text", lines


def _parse_object(line: str, where: str) -> dict[str, Any]:
    fields = files.parse_json_line(line, f"{where},", "; for plain text, pass --format text")
    # Headers of exported tables come as "Text" or "text ". An exact key outranks those.
    return {key.strip().lower(): value for key, value in fields.items()} | fields
