"""Questions with their answers, from SQuAD's nested JSON or from a table with the same fields."""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertjax.data import tables
from bertjax.data.tables import json_lines
from bertjax.data.tables.row import Row, as_list, as_object, as_text
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError, printable, some

_ADVICE = "It should be .json in SQuAD's format, or a table with the columns question, context and answer."

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    text: str
    start: int | None  # Its place in the context, or None if it is not there.


class Question(NamedTuple):
    question: str
    context: str
    id: str = ""
    label: tuple[Answer, ...] | None = None  # Empty for a question that has no answer.
    where: str = ""


class _Columns(NamedTuple):
    question: str = "question"
    context: str = "context"
    answers: str = "answers,answer"


def read(source: TableSource, data: ReadOptions) -> list[Question]:
    """Contexts are never changed. An offset that misses its answer moves to the nearest copy, with a warning."""
    questions: dict[str, Question] = {}
    moved, lost, partly_lost = [], [], []
    for number, (row, columns) in enumerate(_rows(source, data)):
        id_ = str(number if row.get("id") is None else row.get("id"))
        where = f"{source}, question {printable(id_)}"
        question, context = row.get(columns.question), row.get(columns.context)
        if not isinstance(question, str) or not isinstance(context, str):
            raise UserError(f"{where}, needs a {columns.question!r} and a {columns.context!r}, both text.")
        if id_ in questions:
            raise UserError(f"{where}, appears twice. Predictions are stored by id, so each needs its own.")
        given = _answers(row, columns.answers, where)
        answers = None if given is None else tuple(_locate(answer, context) for answer in given)
        absent = [answer for answer in answers or () if answer.start is None]
        if answers and len(absent) == len(answers):
            lost.append(id_)
        elif absent:
            partly_lost.append(id_)
        elif any(answer.start is not None and not _matches(answer, context) for answer in given or ()):
            moved.append(id_)
        questions[id_] = Question(question, context, id_, answers, where)
    if moved:
        log.warning(
            "%s: answer_start misses the answer's text in %d question(s), and was moved to the nearest match: %s.",
            *(source, len(moved), some(moved, 20)),
        )
    if partly_lost:
        log.info(
            "%s: %d question(s) have an answer that is not in the context, beside one that is. Scores count them all, "
            "and training uses one that is there: %s.",
            *(source, len(partly_lost), some(partly_lost, 20)),
        )
    if lost:
        log.warning(
            "%s: %d question(s) have no answer that is in the context, and cannot be trained on: %s.",
            *(source, len(lost), some(lost, 20)),
        )
    return list(questions.values())


def _rows(source: TableSource, data: ReadOptions) -> Iterator[tuple[Row, _Columns]]:
    """Yields each question's row, and the names of its columns. The `data.*` keys may rename a table's."""
    usual = _Columns()
    named = _Columns(
        question=tables.or_usual(data.text, ReadOptions.text, usual.question),
        context=tables.or_usual(data.text_pair, tables.PAIR_COLUMN, usual.context),
        answers=tables.or_usual(data.label, ReadOptions.label, usual.answers),
    )
    if not json_lines.is_one_document(source, data.encoding):
        yield from ((row, named) for row in tables.read(source, data, wanted=named, advice=_ADVICE))
        return
    content = json_lines.document(source, data.encoding)
    try:
        for index, entry in enumerate(content["data"] if isinstance(content, dict) else content):
            for paragraph in entry.get("paragraphs", [{"qas": [entry]}]):
                for question in paragraph["qas"]:
                    row = tables.row_of(
                        f"{source}, entry {index + 1}", {"context": paragraph.get("context")} | question
                    )
                    yield row, usual if "paragraphs" in entry else named
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f'{source} is not in SQuAD\'s format, {{"data": [{{"paragraphs": [{{"context": ..., "qas": [...]}}]}}]}}'
            f" ({type(error).__name__}: {error})."
        ) from error


def _answers(row: Row, columns: str, where: str) -> list[Answer] | None:
    if as_text(row.get("is_impossible")).strip().casefold() == "true":
        return []
    keys = row.header.find(columns)
    key = next((key for key in keys if row.fetch(key) is not None), keys[-1] if keys else None)
    if key is None:
        return None
    cell = row.fetch(key)
    given: Any = as_object(cell, where)
    listed = as_list(cell, where)
    if listed is not None and _holds_answers(cell, listed):
        given = listed
    elif given is None and key == "answers" and as_text(cell).lstrip().startswith(("{", "[{")):
        raise UserError(f"{where}, has the answers {cell!r:.80}, which are neither JSON nor as Python prints them.")
    try:
        if given is None:
            is_unlabelled = key == "answers" and not as_text(cell).strip()
            return None if is_unlabelled else _lone_answer(cell, row.get("answer_start"))
        if isinstance(given, dict) and isinstance(given["text"], list):  # Hugging Face's and TFDS's layout.
            pairs = list(zip(given["text"], given["answer_start"], strict=True))
        elif isinstance(given, dict):
            pairs = [(given["text"], given["answer_start"])]
        else:
            pairs = [(one, None) if isinstance(one, str) else (one["text"], one["answer_start"]) for one in given]
        return [Answer(as_text(text), None if start is None else int(start)) for text, start in pairs]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(
            f'{where}, has the answers {cell!r:.80}. Each needs a "text" and a whole-number "answer_start".'
        ) from error


def _holds_answers(cell: Any, listed: list[Any]) -> bool:
    """A text such as "[1]" is an answer like any other."""
    return isinstance(cell, list) or all(isinstance(one, str | dict) for one in listed)


def _lone_answer(cell: Any, start_cell: Any) -> list[Answer]:
    """Returns the answer in a spreadsheet's cell. Without an `answer_start`, it is the context's first copy."""
    text, start = as_text(cell).strip(), as_text(start_cell).strip()
    if not text:
        return []
    return [Answer(text, int(float(start)) if start else None)]


def _matches(answer: Answer, context: str) -> bool:
    return answer.start is not None and answer.start >= 0 and context.startswith(answer.text, answer.start)


def _locate(answer: Answer, context: str) -> Answer:
    text, start = answer.text.strip(), answer.start or 0
    if text and _matches(answer, context):
        return answer
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text else []
    return Answer(text, min(places, key=lambda place: abs(place - start), default=None))
