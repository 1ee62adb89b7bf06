"""Tagged sentences, from CoNLL's columns or from records with a list of words and a list of tags."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bertjax.data.labelled import tables
from bertjax.data.labelled.sources import Data, Source
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.tasks import metrics

WORD_KEYS, _TAG_KEYS = "words,tokens", "tags,ner,ner_tags,labels"

_COMMENT = re.compile(r"# \S")


class Sentence(NamedTuple):
    words: tuple[str, ...]
    label: tuple[str, ...] | None = None  # IOB2 tags, whatever scheme the file has.
    document: int = -1  # Neighbours with the same number, unless it is -1, are context for each other.
    where: str = ""  # The file, and the line or record of its first word.
    line: int = 0  # That line, if each word has one of its own.

    def where_word(self, index: int) -> str:
        return f"{self.where.rpartition(' ')[0]} {self.line + index}" if self.line else self.where


def read(source: Source, data: Data) -> list[Sentence]:
    if tables.holds_records(source):
        sentences = [_from_row(row, data) for row in tables.read(source, data)]
    else:
        sentences = list(_from_columns(source.location, data.encoding))
    return [sentence if sentence.label is None else _as_iob2(sentence, sentence.label) for sentence in sentences]


def _from_row(row: tables.Row, data: Data) -> Sentence:
    words, tags = row.get(f"{WORD_KEYS},{data.text}"), row.get(f"{_TAG_KEYS},{data.label}")
    if not isinstance(words, list) or not (tags is None or (isinstance(tags, list) and len(tags) == len(words))):
        raise UserError(f'{row.where}, needs a list of "words" and, to be trained on, a list of as many "tags".')
    return Sentence(tuple(map(str, words)), None if tags is None else tuple(map(str, tags)), where=row.where)


def _from_columns(file: str, encoding: str) -> Iterator[Sentence]:
    """A line has a word first and its tag last. Blank lines end sentences, and -DOCSTART- begins a document."""
    document = -1

    def kind(line: tuple[int, str]) -> str:
        return "document" if line[1].lstrip().startswith("-DOCSTART-") else "words" if line[1].strip() else "blank"

    for group, lines in itertools.groupby(files.read_lines(file, encoding), kind):
        document += group == "document"
        rows = [(number, _cells(line)) for number, line in itertools.dropwhile(_is_comment, lines)]
        if group != "words" or not rows:
            continue
        untagged = [number for number, cells in rows if len(cells) == 1]
        if 0 < len(untagged) < len(rows):
            raise UserError(f"{file}, line {untagged[0]}, should have a word and a tag, with a tab or space between.")
        tags = None if untagged else tuple(cells[-1] for _, cells in rows)
        yield Sentence(tuple(cells[0] for _, cells in rows), tags, document, f"{file}, line {rows[0][0]}", rows[0][0])


def _cells(line: str) -> list[str]:
    line = line.strip(" \t")
    return [cell.strip(" ") for cell in line.split("\t" if "\t" in line else " ")]


def _is_comment(line: tuple[int, str]) -> bool:
    """A line such as "# id = 7" above a sentence. "#" is also a word, and is then followed by a tag."""
    return bool(_COMMENT.match(line[1])) and not _is_tag(_cells(line[1])[-1])


def _is_tag(text: str) -> bool:
    return text == "O" or bool(metrics.TAG.fullmatch(text))


def _as_iob2(sentence: Sentence, tags: Sequence[str]) -> Sentence:
    for index, tag in enumerate(tags):
        if not _is_tag(tag):
            raise UserError(f"{sentence.where_word(index)}, has the tag {tag!r}. Tags look like O, B-PER and I-PER.")
    result = ["O"] * len(tags)
    for kind, start, end in metrics.entities(tags):
        result[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return sentence._replace(label=tuple(result))
