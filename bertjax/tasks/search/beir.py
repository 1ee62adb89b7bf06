"""A folder in BEIR's layout: corpus.jsonl, queries.jsonl, and the grades of documents for queries in qrels/*.tsv."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertjax.data import tables
from bertjax.data.tables.row import as_text
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.system import files
from bertjax.tasks.search.ranking import Collection

_GRADES = "qrels"
_SPLITS = ("test", "dev")  # In order of preference.
_WHOLE_NUMBER = re.compile(r"-?\d{1,9}(\.0*)?")

log = logging.getLogger(__name__)


def is_named_by(path: files.PathLike) -> bool:
    """Whether a path is such a folder, or one of the files in its qrels/."""
    given = files.absolute(path)
    if given.is_dir():
        return (given / _GRADES).is_dir() or _find(given, "queries") is not None
    return given.parent.name == _GRADES


def corpus_of(folder: files.Path) -> files.Path:
    return _require(folder, "corpus")


def read(path: files.PathLike) -> Collection:
    """Checks all three files. The documents' texts are not kept, and are read again whenever they are needed."""
    given = files.absolute(path)
    folder = given if given.is_dir() else given.parent.parent
    grades_file = _grades_file(folder) if given.is_dir() else given
    corpus = _Corpus(corpus_of(folder))
    queries_file = _require(folder, "queries")

    grades = _read_grades(grades_file)
    queries = {entry.id: entry.text for entry in _entries(queries_file) if entry.id in grades}
    if unknown := [id_ for id_ in grades if id_ not in queries]:
        raise UserError(f"{grades_file} has queries that are not in {queries_file}: {some(unknown)}.")

    answering = dict.fromkeys(id_ for of_query in grades.values() for id_ in of_query)
    numbers: dict[str, int] = {}
    copies: dict[str, list[int]] = {text: [] for text in queries.values()}  # The documents that are a query's own text.
    size = 0
    for entry in _entries(corpus.file):
        if entry.id in numbers:
            raise UserError(f"{corpus.file} has the _id {entry.id!r} twice. Each document needs its own.")
        if entry.id in answering:
            numbers[entry.id] = size
        for text in copies.keys() & {entry.text, entry.body}:
            copies[text].append(size)
        size += 1

    missing = [id_ for id_ in answering if id_ not in numbers]
    if len(missing) == len(answering):
        raise UserError(f"None of the documents of {grades_file} is in {corpus.file}: {some(missing)}.")
    if missing:
        message = "%d document(s) of %s are not in the corpus, and count as never found: %s."
        log.warning(message, len(missing), grades_file, some(missing))
    numbers |= {id_: size + index for index, id_ in enumerate(missing)}

    relevant = [{numbers[id_]: grade for id_, grade in grades[query].items()} for query in queries]
    # In some sets a query is also a document, and finding itself is no result. Equal ids alone do not make it one.
    ruled_out = [
        [number for number in copies[text] if number not in answers]
        for text, answers in zip(queries.values(), relevant, strict=True)
    ]
    if count := sum(map(bool, ruled_out)):
        log.info("%d queries are also documents, and each is left out of its own results.", count)
    log.info("%s: %s queries and %s documents.", grades_file, f"{len(queries):,}", f"{size:,}")
    return Collection(list(queries.values()), relevant, corpus, size, ruled_out)


@dataclasses.dataclass(frozen=True)
class _Corpus:
    file: files.Path

    def __iter__(self) -> Iterator[str]:
        return (entry.text for entry in _entries(self.file))


class _Entry(NamedTuple):
    id: str
    text: str  # With any title before it.
    body: str  # Without.


def _entries(file: files.Path) -> Iterator[_Entry]:
    for number, record in files.read_json_lines(file):
        title: Any = record.get("title") or ""
        text = record.get("text")
        if "_id" not in record or not isinstance(text, str) or not isinstance(title, str):
            raise UserError(
                f'{file}, line {number}, needs an "_id" and a "text". The text and any "title" are strings.'
            )
        yield _Entry(str(record["_id"]), f"{title} {text}".strip(), text.strip())


def _read_grades(file: files.Path) -> dict[str, dict[str, float]]:
    """Returns the grades above 0, by query and then document. A query with none cannot be scored."""
    grades: dict[str, dict[str, float]] = {}
    columns = "query-id,corpus-id,score"
    advice = "Its columns should be query-id, corpus-id and score."
    for row in tables.read(TableSource(str(file)), ReadOptions(columns=columns), names(columns), advice):
        query, document, written = (as_text(row.get(column)).strip() for column in names(columns))
        if not (query and document and _WHOLE_NUMBER.fullmatch(written)):
            raise UserError(f"{row.where}, should have a query's id, a document's id and a whole number.")
        of_query = grades.setdefault(query, {})
        if float(written) > 0:
            of_query[document] = float(written)

    unanswered = [query for query, of_query in grades.items() if not of_query]
    if len(unanswered) == len(grades):
        raise UserError(f"{file} has no grade above 0, so there is nothing to find.")
    if unanswered:
        log.warning(
            "%s: %d queries have no grade above 0, and are left out: %s.", file, len(unanswered), some(unanswered)
        )
    return {query: of_query for query, of_query in grades.items() if of_query}


def _grades_file(folder: files.Path) -> files.Path:
    for split in _SPLITS:
        if (file := folder / _GRADES / f"{split}.tsv").exists():
            return file
    raise UserError(f"{folder} has no {_GRADES}/test.tsv or {_GRADES}/dev.tsv. Name a file of {_GRADES}/ in --data.")


def _find(folder: files.Path, stem: str) -> files.Path | None:
    for name in (f"{stem}.jsonl", f"{stem}.jsonl.gz"):
        if (folder / name).exists():
            return folder / name
    return None


def _require(folder: files.Path, stem: str) -> files.Path:
    file = _find(folder, stem)
    if file is None:
        raise UserError(f"{folder} has no {stem}.jsonl. A BEIR folder has corpus.jsonl, queries.jsonl and {_GRADES}/.")
    return file
