"""What a table's cells say about a row's class, its several labels or its score."""

import collections
import decimal
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from bertjax.data.tables.row import ClassLabel, Row, as_list, as_object, as_text
from bertjax.data.tables.source import ReadOptions, names
from bertjax.errors import UserError, some

# What R, data frames, databases and spreadsheets write where there is no value.
_MISSING = frozenset("na n/a #n/a <na> nan null \\n #null! #ref! #value! #name? #num! #div/0!".split())
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?!000$)0+")  # 1.000 may be a thousand.
_DECIMAL = re.compile(r"-?\d+,\d+")
_SEPARATORS = re.compile(r"[;|,]")
_YES = frozenset("1 true yes y x".split())
_NO = frozenset("0 false no n".split()) | {""}
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")  # The minus sign, and full-width forms.
_SPACED_THOUSANDS = re.compile("[-+]?[1-9]\\d{0,2}([ \u00a0\u202f'\u2019]\\d{3})+([.,]\\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# By the decimal mark: a number with the other mark between its thousands.
_GROUPED = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
}
_WHOLE = re.compile(r"[-+]?\d+")


def read_label(row: Row, data: ReadOptions, spellings: dict[str, str] | None = None) -> str | float | None:
    """Returns a row's class or score, or None if it has none. Only a score that is stored as a number is not text.

    `spellings` is kept from one row of a file to the next, so that 1 and 1.0 do not become one class unnoticed.
    """
    _refuse_several_columns(row, data)
    value = row.get(data.label)
    known = names(data.labels)
    if _is_collection(value, known, row.where):
        raise UserError(
            f"{row.where}, has {value!r:.60} for a label. Each example takes one class or score. "
            "For several labels a text, set --config.task.multi_label=True."
        )
    is_score = len(known) == 1
    if is_score:
        score = "" if value is None else str(value).strip()
        if type(value) in (int, float, decimal.Decimal) and math.isfinite(float(score)):
            return float(score)
        # Among scores, NaN is refused as not a number unless such rows are to be skipped.
        return None if data.skip_unlabelled and score.casefold() in _MISSING else score or None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    label = _spelling(value, known)
    _refuse_merging(value, label, known, spellings, row.where)
    return None if is_missing(label, known) else label or None


def read_labels(row: Row, data: ReadOptions, spellings: dict[str, str] | None = None) -> tuple[str, ...] | None:
    """A row's labels, sorted. It is empty if none applies, and None if the row does not say.

    They are in one cell, as a list or with separators between; or `data.label` names a column of 0 and 1 for each.
    `spellings` is as for `one`.
    """
    if not row.has(data.label):
        return None
    columns = names(data.label)
    if len(columns) > 1 and (
        len(row.header.find(data.label)) > 1 or _flag(row.get(data.label), blank=None) is not None
    ):
        return _from_columns(row, columns)

    value = row.get(data.label)
    known = names(data.labels)
    listed = as_list(value, row.where)
    if as_object(value) is not None or any(isinstance(part, list | dict) for part in listed or ()):
        raise UserError(f"{row.where}, has {value!r:.60} for its labels. Give a list, or names with ; between them.")
    if listed is None:
        if isinstance(value, float) and value != value:  # A data frame's empty cell.
            return ()
        text = _spelling(value, known) if not isinstance(value, str) else value.strip()
        if is_missing(text, known):
            return None
        listed = [text] if text in known else _split(text, data.label_separator, row.where)
    found = [_spelling(part, known) for part in listed]
    for part, label in zip(listed, found, strict=True):
        _refuse_merging(part, label, known, spellings, row.where)
    if len(found) > 2 and set(found) <= {"0", "1"}:
        raise UserError(
            f"{row.where}, has the labels {some(found)}, which look like a 0 or 1 for each class. List the names or "
            "numbers of the labels that apply, or give each label a column of its own."
        )
    return tuple(sorted({label for label in found if label}))


def no_label_marks(labels: Collection[str], known: Collection[str]) -> set[str]:
    """Which of a file's `labels` mean "no label". SNLI writes - or -1 so, but elsewhere those are classes."""
    marks = set()
    others = set(labels) - {"-", "-1"}
    if "-" in labels and "-" not in known and "+" not in others:
        marks.add("-")
    # On a scale such as -1, 0, 1 or -2 to 2, there is as much below 0 as above it.
    is_on_a_scale = others <= {"0", "1", "+1"} or "-2" in others
    if "-1" in labels and "-1" not in known and (known or not others or not is_on_a_scale):
        marks.add("-1")
    return marks


def combination(labels: Collection[str]) -> str | None:
    """One of a file's `labels` that is two or more of the others together, such as "positive;acting"."""
    parts = {label: {part.strip() for part in _SEPARATORS.split(label)} for label in labels}
    labels_with = collections.Counter(part for own in parts.values() for part in own)
    for label, own in parts.items():
        if len(own) < 2 or _DECIMAL.fullmatch(label):
            continue
        if all(labels_with[part] > 1 for part in own) and any(part in labels for part in own):
            return label
    return None


def is_missing(label: str, known: Collection[str] = ()) -> bool:
    return label.casefold() in _MISSING and label not in known


def read_scores(cells: Sequence[tuple[str | float, str]], decimal_comma: bool) -> list[float]:
    """Returns the number in each of a file's (cell, where). A cell that the file stores as a number is that number."""
    texts = {_plain(cell) for cell, _ in cells if isinstance(cell, str)}
    marks = _decimal_marks(texts, decimal_comma)
    numbers = []
    for cell, where in cells:
        number = _number(_plain(cell), marks, where) if isinstance(cell, str) else cell
        if not math.isfinite(number):
            raise UserError(f"{where}, has the score {cell!r}, which is not a number.")
        numbers.append(number)
    return numbers


def _is_collection(value: Any, known: Collection[str], where: str) -> bool:
    """Whether a cell holds a list or an object. A range such as (0, 5) is a class's name."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    listed = as_list(value, where)
    if listed is None or value.strip() in known:
        return as_object(value) is not None
    return value.lstrip().startswith("[") or any(isinstance(part, str) for part in listed)


def _split(text: str, separator: str, where: str) -> list[str]:
    """The labels in a cell. Without a `separator`, a cell is refused if it could be split in more than one way."""
    if separator:
        return text.split(separator)
    parts = _SEPARATORS.split(text)
    cuts_brackets = _is_balanced(text) and not all(map(_is_balanced, parts))
    if cuts_brackets or len(set(_SEPARATORS.findall(text.rstrip(";|, ")))) > 1:
        raise UserError(
            f"{where}, has the labels {text[:60]!r}, and it is not clear where each ends. Say what stands between them "
            """with --config.data.label_separator=X, or write a list such as ["a", "b"]."""
        )
    return parts


def _is_balanced(text: str) -> bool:
    return all(text.count(opening) == text.count(closing) for opening, closing in ("()", "[]", "{}"))


def _refuse_merging(
    value: Any, label: str, known: Collection[str], spellings: dict[str, str] | None, where: str
) -> None:
    if spellings is None or not isinstance(value, str) or label in known:
        return
    written = unicodedata.normalize("NFC", value.strip())
    if (earlier := spellings.setdefault(label, written)) != written:
        raise UserError(
            f"{where}, has the label {written!r}, and an earlier row has {earlier!r}. Spell them alike, or list every "
            "class in data.labels. To predict a number, set --config.data.labels=score."
        )


def _spelling(value: Any, known: Collection[str]) -> str:
    if isinstance(value, ClassLabel):
        listed = [spelling for spelling in (value.name, str(value.number)) if spelling in known]
        return listed[0] if len(listed) == 1 else str(value)
    label = unicodedata.normalize("NFC", as_text(value).strip())
    if label not in known and (whole := _WHOLE_NUMBER.fullmatch(label)):
        return whole.group(1)  # Data frames write the class 1 as 1.0.
    return label


def _flag(value: Any, blank: bool | None = False) -> bool | None:
    """Whether a cell says yes or no, or None if it says neither."""
    text = _spelling(value, known=()).casefold()
    if not text:
        return blank
    if text in _YES or text in _NO:
        return text in _YES
    return None


def _from_columns(row: Row, columns: list[str]) -> tuple[str, ...] | None:
    found = []
    is_known = True
    for column in columns:
        if not row.has(column):
            raise UserError(f"{row.where}, has no column {column!r}, which data.label lists as a label.")
        value = row.get(column)
        applies = _flag(value)
        if applies:
            found.append(column)
        elif applies is None and _spelling(value, known=()).casefold() in {*_MISSING, "-1"}:
            is_known = False
        elif applies is None:
            raise UserError(f"{row.where}, has {value!r:.60} under {column!r}. A label's own column holds 0 or 1.")
    return tuple(sorted(found)) if is_known else None


def _refuse_several_columns(row: Row, data: ReadOptions) -> None:
    """Refuses several label columns that disagree.

    `data.label` may list other names for the one column. Columns of 0 and 1 that differ are not that.
    """
    keys = row.header.find(data.label)
    if len(keys) < 2:
        return
    flags = {_flag(row.values[row.header.places[key]]) for key in keys}
    if flags == {True, False}:
        raise UserError(
            f"data.label={data.label} names {len(keys)} columns, which differ at {row.where}. To learn them all, set "
            "--config.task.multi_label=True. Otherwise name only one."
        )


def _plain(cell: str) -> str:
    text = cell.translate(_PLAIN_SIGNS)
    return re.sub(r"[^-+.,\d]", "", text) if _SPACED_THOUSANDS.fullmatch(text) else text


def _own_mark(text: str) -> str | None:
    """The decimal mark that a number shows by itself, as 0,5 and 1.200.000 show the comma."""
    if _EITHER_WAY.fullmatch(text):
        return None
    grouped = [mark for mark, pattern in _GROUPED.items() if pattern.fullmatch(text)]
    return next(iter(grouped or [mark for mark in _GROUPED if mark in text]), None)


def _decimal_marks(texts: Collection[str], decimal_comma: bool) -> dict[str, str]:
    """Returns the decimal mark by which to read a number such as 1,200, and one such as 1.200.

    A mark that the file leaves in doubt is absent.
    """
    shown = {_own_mark(text) for text in texts} - {None}
    if "." not in shown and (decimal_comma or shown):
        return {",": ",", ".": ","}
    if decimal_comma:
        return {",": ","}
    if len(shown) == 2 or (not shown and _points_may_group(texts)):
        return {}
    has_grouping_commas = any("," in text and _own_mark(text) == "." for text in texts)
    return {",": ".", ".": "."} if has_grouping_commas else {".": "."}


def _points_may_group(texts: Collection[str]) -> bool:
    """Whether numbers such as 1.200 stand among whole ones as thousands would: beside 950, or with a needless 0."""
    wholes = [text.lstrip("-+") for text in texts if _WHOLE.fullmatch(text)]
    has_needless_zero = any(text.endswith("0") for text in texts if "." in text)
    return any(has_needless_zero or len(whole) == 3 for whole in wholes)


def _number(text: str, marks: dict[str, str], where: str) -> float:
    mark = _own_mark(text) or "."
    if _EITHER_WAY.fullmatch(text):
        written = text[-4]
        if written not in marks:
            raise UserError(
                f"{where}, has the score {text!r}, whose {'comma' if written == ',' else 'point'} may mark decimals or "
                "thousands. Write every score with a decimal point and no thousands separator, or with a decimal "
                "comma and --config.data.decimal_comma=True."
            )
        mark = marks[written]
    if _GROUPED[mark].fullmatch(text):
        text = text.replace("." if mark == "," else ",", "")
    try:
        return math.nan if "_" in text else float(text.replace(mark, "."))  # Python would read 1_0 as ten.
    except ValueError:
        return math.nan
