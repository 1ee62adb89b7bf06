"""Texts whose entities are given by character offsets, as doccano, Prodigy and Label Studio export them."""

import bisect
import contextlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.data import tables
from bertjax.data.labelled.conll import UNTYPED, Entity
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.row import Row, as_list, as_object, as_text
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError

_SPAN_COLUMNS = "spans,entities,annotations,label,labels"
_TEXT_COLUMNS = "text,data"  # Label Studio has the text inside `data`, and doccano once called it that.
_ROWS_LOOKED_AT = 50
_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")  # JavaScript counts each of these, such as an emoji, as two.
_SPACE = re.compile(r"\s|\\[nrt]")  # Label Studio quotes a line break as a backslash and an n.

log = logging.getLogger(__name__)


class MarkedText(NamedTuple):
    text: str
    label: tuple[Entity, ...] | None = None  # In order, with offsets in characters. None of them overlap.
    where: str = ""


class _Mark(NamedTuple):
    """A span as the file has it."""

    type: str
    start: int
    end: int
    quote: str | None  # Its text, if the file repeats that.


def are_in(source: TableSource, data: ReadOptions) -> bool:
    """Whether a tagger's file is a table of whole texts, and not of words with their tags."""
    rows, (_, span_columns) = _first_texts(source, data), _columns(data)
    if not rows or has_some(source, data):
        return bool(rows)
    has_words = rows[0].has("words,tokens") and not any(isinstance(word, dict) for word in _words(rows[0]))
    is_word_a_line = source.format in ("csv", "tsv") and any(_is_bare(row.get(span_columns)) for row in rows)
    return not has_words and not is_word_a_line


def has_some(source: TableSource, data: ReadOptions) -> bool:
    """Whether a table's first rows show spans."""
    cells = (row.get(_columns(data)[1]) for row in _first_texts(source, data))
    return any(isinstance(span, list | tuple | dict) for cell in cells for span in as_list(cell) or ())


def read(source: TableSource, data: ReadOptions) -> list[MarkedText]:
    """Returns a table's texts. If any row has spans, a row without that cell is a text with no entity."""
    text_columns, span_columns = _columns(data)
    cases, set_aside, is_labelled = [], [], False
    for row in tables.read(source, data, (text_columns, span_columns)):
        text, cell = _text(row, text_columns), _span_cell(row, span_columns)
        is_labelled = is_labelled or cell is not None or row.has("answer")
        if _is_set_aside(row, cell or []):
            set_aside.append(row.where)
        elif cell == [] and row.header.find(span_columns)[0] == "annotations":  # Nobody has looked at it yet.
            cases.append(MarkedText(text, None, row.where))
        else:
            cases.append(MarkedText(text, _entities(text, cell or [], row.where), row.where))
    if set_aside:
        log.warning("Left out %d text(s) that were rejected or skipped. The first is %s.", len(set_aside), set_aside[0])
    return cases if is_labelled else [case._replace(label=None) for case in cases]


def _columns(data: ReadOptions) -> tuple[str, str]:
    return (
        tables.or_usual(data.text, ReadOptions.text, _TEXT_COLUMNS),
        tables.or_usual(data.label, ReadOptions.label, _SPAN_COLUMNS),
    )


def _first_texts(source: TableSource, data: ReadOptions) -> list[Row]:
    """Returns the first rows of a table that has a column of whole texts, and of any other file none."""
    if not source.format and not source.tfds_split:
        return []
    text_columns, _ = columns = _columns(data)
    rows: list[Row] = []
    with contextlib.suppress(UserError):  # The reader that gets the file will meet the same fault, and report it.
        found = tables.rows(source, data, WantedColumns(columns, listed=data.columns), quiet=True)
        rows.extend(itertools.islice(found, _ROWS_LOOKED_AT))
    has_texts = rows and rows[0].has(f"{text_columns},annotations") and not as_list(rows[0].get(text_columns))
    return rows if has_texts else []


def _words(row: Row) -> list[Any]:
    return as_list(row.get("words,tokens")) or []


def _is_bare(cell: Any) -> bool:
    return bool(as_text(cell).strip()) and as_list(cell) is None


def _text(row: Row, columns: str) -> str:
    if not (row.has("annotations") and isinstance(task := row.get(f"{columns},data"), dict)):
        return row.text(columns, "data.text")
    inner = tables.row_of(f"The data of {row.where}", task)
    texts = [value for value in task.values() if isinstance(value, str)]
    return texts[0] if len(texts) == 1 and not inner.has(columns) else inner.text(columns, "data.text")


def _span_cell(row: Row, columns: str) -> list[Any] | None:
    cell = row.get(columns)
    if not as_text(cell).strip():
        return None
    listed = as_list(cell, row.where)
    if listed is None:
        raise UserError(
            f'{row.where}, has {cell!r:.60} where a list of spans should be, such as [[0, 5, "PER"]]. Name their '
            "column with --config.data.label=NAME. To give a whole text a class, use classify.py."
        )
    return listed


def _is_annotation(entry: Any) -> bool:
    """Whether an entry is all that one person marked in Label Studio."""
    return isinstance(entry, dict) and "result" in entry


def _is_set_aside(row: Row, cell: Sequence[Any]) -> bool:
    if as_text(row.get("answer")) in ("reject", "ignore"):  # Prodigy's.
        return True
    return bool(cell) and all(_is_annotation(entry) and entry.get("was_cancelled") for entry in cell)


def _entities(text: str, cell: Sequence[Any], where: str) -> tuple[Entity, ...]:
    if not (cell and all(map(_is_annotation, cell))):
        return _placed(text, [mark for span in cell for mark in _marks(span, where)], where)
    done = [annotation for annotation in cell if not annotation.get("was_cancelled")]
    versions = set()
    for annotation in [annotation for annotation in done if annotation.get("ground_truth")] or done:
        results = [as_object(result) or {} for result in as_list(annotation["result"]) or ()]
        # Relations, ratings and a class for the whole text are no spans.
        spans = [result.get("value") for result in results if result.get("type", "labels").endswith("labels")]
        versions.add(_placed(text, [mark for span in spans for mark in _marks(span, where)], where))
    if len(versions) > 1:
        raise UserError(f"{where}, has {len(done)} annotations that differ. Keep one, or mark one as the ground truth.")
    return versions.pop()


def _marks(span: Any, where: str) -> Iterator[_Mark]:
    """Yields one mark for each type that a span has."""
    start = end = types = quote = None
    if isinstance(span, list | tuple) and len(span) == 3:
        start, end, types = span
    elif isinstance(span, dict):
        start, end = span.get("start", span.get("start_offset")), span.get("end", span.get("end_offset"))
        types = next((span[key] for key in ("label", "labels", "type") if key in span), UNTYPED)
        quote = span.get("text") if isinstance(span.get("text"), str) else None
    offsets = [re.fullmatch(r"(\d{1,12})(\.0)?", str(offset)) for offset in (start, end)]  # A data frame may add .0.
    names = [as_text(name).strip() for name in (types if isinstance(types, list) else [types])]
    if not (offsets[0] and offsets[1] and names and all(names)):
        raise UserError(
            f'{where}, has the span {span!r:.100}. A span looks like [0, 5, "PER"] or {{"start": 0, "end": 5, "label": '
            '"PER"}, and counts characters from 0.'
        )
    for name in names:
        yield _Mark(" ".join(name.split()), int(offsets[0][1]), int(offsets[1][1]), quote)


def _placed(text: str, marks: Sequence[_Mark], where: str) -> tuple[Entity, ...]:
    """Returns checked entities in order, without the spaces that a mouse takes in at either end."""
    found = set()
    for mark in min(marks, _from_javascript(text, marks), key=lambda reading: _misfits(text, reading)):
        marked = text[mark.start : mark.end]
        if mark.end > len(text) or not marked.strip():
            raise UserError(
                f"{where}, has a span from {mark.start} to {mark.end}, which is empty or lies outside its text of "
                f"{len(text):,} characters."
            )
        if not _is_as_quoted(text, mark):
            raise UserError(
                f"{where}, has {marked!r:.60} from {mark.start} to {mark.end}, and its span quotes {mark.quote!r:.60}. "
                "The text has changed since it was marked, perhaps in its line ends."
            )
        start = mark.end - len(marked.lstrip())
        found.add(Entity(mark.type, start, start + len(marked.strip())))
    ordered = sorted(found, key=lambda entity: (entity.start, entity.end, entity.type))
    for pair in itertools.pairwise(ordered):
        if pair[1].start < pair[0].end:
            both = " and ".join(f"{text[start:end]!r:.60} ({kind}, {start} to {end})" for kind, start, end in pair)
            raise UserError(
                f"{where}, has spans that overlap: {both}. A tagger gives each character one entity at most. Keep one "
                "of the two, or train a model for each type."
            )
    return tuple(ordered)


def _from_javascript(text: str, marks: Sequence[_Mark]) -> list[_Mark]:
    """Returns the marks as they are if their offsets count UTF-16 units, as some releases of these tools do."""
    wide = [match.start() + number for number, match in enumerate(_TWO_UNITS.finditer(text))]

    def converted(offset: int) -> int:
        return offset - bisect.bisect_left(wide, offset)

    return [mark._replace(start=converted(mark.start), end=converted(mark.end)) for mark in marks]


def _misfits(text: str, marks: Sequence[_Mark]) -> tuple[int, int]:
    """Counts the spans that cannot be right, and then the ends of spans that fall in a word or take in a space."""
    wrong = [mark for mark in marks if mark.end > len(text) or not _is_as_quoted(text, mark)]
    around_ends = [text[max(offset - 1, 0) : offset + 1] for mark in marks for offset in (mark.start, mark.end)]
    in_words = [pair for pair in around_ends if len(pair) == 2 and pair.isalnum()]
    spaced = [mark for mark in marks if text[mark.start : mark.end].strip() != text[mark.start : mark.end]]
    return len(wrong), len(in_words) + len(spaced)


def _is_as_quoted(text: str, mark: _Mark) -> bool:
    return mark.quote is None or _SPACE.sub("", mark.quote) == _SPACE.sub("", text[mark.start : mark.end])
