"""Tagged sentences, from CoNLL's columns or from records with a list of words and a list of tags."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bertjax.data.labelled import tables
from bertjax.data.labelled.sources import Data, Source
from bertjax.data.labelled.tags import as_iob2, is_tag
from bertjax.errors import UserError
from bertjax.system import files

NO_DOCUMENT = -1

_WORD_KEYS = "words,tokens"
_TAG_KEYS = "tags,ner,ner_tags,labels"
_COMMENT = re.compile(r"# \S")


class Sentence(NamedTuple):
    words: tuple[str, ...]
    label: tuple[str, ...] | None = None  # IOB2 tags, whatever scheme the file has.
    document: int = NO_DOCUMENT  # Neighbours in the same document are context for each other.
    where: str = ""  # The file, and the line or record of its first word.
    line: int = 0  # That line, if each word has one of its own.

    def where_word(self, index: int) -> str:
        if not self.line:
            return self.where
        return f"{self.where.removesuffix(str(self.line))}{self.line + index}"


def read(source: Source, data: Data) -> list[Sentence]:
    if tables.holds_records(source):
        sentences = [_from_row(row, data) for row in tables.read(source, data)]
    else:
        sentences = list(_from_columns(source.location, data.encoding))
    return [sentence if sentence.label is None else _with_iob2(sentence, sentence.label) for sentence in sentences]


def _from_row(row: tables.Row, data: Data) -> Sentence:
    words, tags = row.get(f"{_WORD_KEYS},{data.text}"), row.get(f"{_TAG_KEYS},{data.label}")
    if not isinstance(words, list) or not (tags is None or (isinstance(tags, list) and len(tags) == len(words))):
        raise UserError(f'{row.where}, needs a list of "words" and, to be trained on, a list of as many "tags".')
    return Sentence(tuple(map(str, words)), None if tags is None else tuple(map(str, tags)), where=row.where)


def _from_columns(file: str, encoding: str) -> Iterator[Sentence]:
    """A line has a word first and its tag last. Blank lines end sentences, and -DOCSTART- begins a document."""
    document = NO_DOCUMENT
    all_lines = itertools.starmap(_Line, files.read_lines(file, encoding))
    for kind, group in itertools.groupby(all_lines, _Line.kind):
        if kind == "document":
            document += 1
        lines = list(itertools.dropwhile(_Line.is_comment, group))
        if kind != "words" or not lines:
            continue
        cells = [line.cells() for line in lines]
        untagged = [line.number for line, own in zip(lines, cells, strict=True) if len(own) == 1]
        if 0 < len(untagged) < len(lines):
            raise UserError(f"{file}, line {untagged[0]}, should have a word and a tag, with a tab or space between.")
        words = tuple(own[0] for own in cells)
        tags = None if untagged else tuple(own[-1] for own in cells)
        yield Sentence(words, tags, document, f"{file}, line {lines[0].number}", lines[0].number)


class _Line(NamedTuple):
    number: int
    text: str

    def kind(self) -> str:
        if self.text.lstrip().startswith("-DOCSTART-"):
            return "document"
        return "words" if self.text.strip() else "blank"

    def cells(self) -> list[str]:
        text = self.text.strip(" \t")
        separator = "\t" if "\t" in text else " "
        return [cell.strip(" ") for cell in text.split(separator)]

    def is_comment(self) -> bool:
        """A line such as "# id = 7" above a sentence. "#" is also a word, and is then followed by a tag."""
        return bool(_COMMENT.match(self.text)) and not is_tag(self.cells()[-1])


def _with_iob2(sentence: Sentence, tags: Sequence[str]) -> Sentence:
    for index, tag in enumerate(tags):
        if not is_tag(tag):
            raise UserError(f"{sentence.where_word(index)}, has the tag {tag!r}. Tags look like O, B-PER and I-PER.")
    return sentence._replace(label=as_iob2(tags))
