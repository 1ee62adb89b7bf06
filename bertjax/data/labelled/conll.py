"""Tagged sentences and their entities, from CoNLL's columns or from rows with a list of words and a list of tags."""

import collections
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from bertjax.data import tables
from bertjax.data.tables.row import Row, as_list, as_text, column_key, column_keys
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import files

NO_DOCUMENT = -1
_WORD_KEYS = "words,tokens"
_TAG_KEYS = "tags,ner,ner_tags,labels"
_WORD_NAMES, _TAG_NAMES = {"word", "token"}, {"tag", "label", "ner", "pos"}  # In a header above CoNLL's columns.
_COMMENT = re.compile(r"#[ \t]+\S")
_METADATA = re.compile(r"# [\w.]+( id)? = ")  # Such as "# sent_id = 7".
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")  # In CoNLL-U, 4-5 is a range of words, and 8.1 a word that was left out.
_LIST_OF_TEXTS = re.compile(r"""[\[(](np\.str_\()?['"].+['"]|\[\]""")
_TOP_LINES = 50
_CONLLU_COLUMNS, _CONLLU_TAG = 10, 3
_NO_VALUE = "_"
OUTSIDE = "O"
UNTYPED = "ENTITY"  # The type of an entity whose tags name none, as plain B and I do.

# A type may have several words, such as "Product Name", so long as none of them is another column's tag.
_TAG = re.compile(r"([BIMESLU])-(\S+(?: (?![BI]-)\S+)*)")
_OTHER_SPELLING = re.compile(r"([BIMESLU])(?:_(\S+))?")
_MARKS_ENTITY = re.compile(r"^[BI][-_]|[-_][BI]$", re.IGNORECASE)

log = logging.getLogger(__name__)


class Sentence(NamedTuple):
    words: tuple[str, ...]
    label: tuple[str, ...] | None = None  # IOB2 tags, whatever scheme the file has; or word classes.
    document: int = NO_DOCUMENT  # Neighbours in the same document are context for each other.
    where: str = ""  # The file, and the line or record of its first word.
    line: int = 0  # That line, if each word has one of its own.
    lines_skipped: tuple[int, ...] = ()  # For each line among them that is no word, the index of the next word.

    def where_word(self, index: int) -> str:
        if not self.line:
            return self.where
        number = self.line + index + sum(skipped <= index for skipped in self.lines_skipped)
        return f"{self.where.removesuffix(str(self.line))}{number}"


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    def kind(self) -> str:
        if self.text.lstrip().startswith("-DOCSTART-"):
            return "document"
        return "words" if self.text.strip() else "blank"


class _Block(NamedTuple):
    """The lines of one sentence."""

    lines: list[_Line]
    document: int


class _Columns(NamedTuple):
    """Counted from 0."""

    word: int
    tag: int | None  # None is the last of each line.
    usual_count: int  # How many a line usually has.
    is_conllu: bool = False


def read(source: TableSource, data: ReadOptions) -> list[Sentence]:
    word_columns = tables.or_usual(data.text, ReadOptions.text, f"{_WORD_KEYS},text")
    tag_columns = tables.or_usual(data.label, ReadOptions.label, f"{_TAG_KEYS},label")
    if _is_table(source, data, word_columns):
        rows = tables.read(source, data, (word_columns, tag_columns))
        sentences = [
            _from_row(row, word_columns, tag_columns, is_named=data.label != ReadOptions.label) for row in rows
        ]
        return _with_checked_tags(sentences, is_sure_of_column=True)
    blocks = _without_comments(list(_blocks(source, data.encoding)), data)
    columns = _choose_columns(source, blocks, data)
    sentences = [sentence for block in blocks if (sentence := _from_block(source, block, columns)).words]
    is_sure = bool(data.tag_column) or columns.is_conllu or columns.usual_count == columns.word + 2
    return _with_checked_tags(sentences, is_sure)


class Entity(NamedTuple):
    type: str
    start: int
    end: int  # One past its last word.


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(_TAG.fullmatch(text))


def respelled(tag: str) -> str:
    """B_PER as B-PER, and a plain B as B-ENTITY. Anything else stays as it is."""
    match = _OTHER_SPELLING.fullmatch(tag)
    if not match:
        return tag
    prefix, kind = match.groups(default=UNTYPED)
    return f"{prefix}-{kind}"


def are_word_classes(tags: Collection[str]) -> bool:
    """Whether each of these tags classes one word, as parts of speech do, and none marks where an entity is."""
    if any(tag.upper() == OUTSIDE or _MARKS_ENTITY.search(tag) for tag in tags):
        return False
    return not all(is_tag(respelled(tag)) for tag in tags)


def usual_spellings(labels: Sequence[str]) -> dict[str, str]:
    """Returns each label in IOB2's spelling. Without one that begins an entity, M or S is a type."""
    marks_beginnings = any(respelled(label).startswith("B-") for label in labels)
    return {label: respelled(label) if marks_beginnings else label for label in labels}


def entity_tags(labels: Sequence[str]) -> dict[str, str]:
    """Returns the tag to read entities from for each label. A word class is B-, so two nouns stay two."""
    return {label: f"B-{label}" for label in labels} if are_word_classes(labels) else usual_spellings(labels)


def entities(tags: Sequence[str]) -> list[Entity]:
    """The entities in IOB1, IOB2, BIOES, BMES or BILOU tags, read as conlleval does. A bare type counts as I-TYPE."""
    found: list[Entity] = []
    open_type = None  # Of the entity that the next word may continue.
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_type = None
            continue
        match = _TAG.fullmatch(tag)
        prefix, kind = match.groups() if match else ("I", tag)
        if kind == open_type and prefix in "IMEL":
            found[-1] = found[-1]._replace(end=index + 1)
        else:
            found.append(Entity(kind, index, index + 1))
        open_type = kind if prefix in "BIM" else None
    return found


def as_iob2(tags: Sequence[str]) -> tuple[str, ...]:
    result = [OUTSIDE] * len(tags)
    for entity in entities(tags):
        for index in range(entity.start, entity.end):
            prefix = "B" if index == entity.start else "I"
            result[index] = f"{prefix}-{entity.type}"
    return tuple(result)


def _is_table(source: TableSource, data: ReadOptions, word_columns: str) -> bool:
    """Whether a file is a table. CoNLL's are often called .tsv too, so a header with lists under it decides."""
    if tables.holds_records(source) or source.format == "xlsx":
        return True
    top = [line for _, line in itertools.islice(files.read_lines(source.location, data.encoding), _TOP_LINES)]
    for line, next_line in itertools.pairwise(filter(str.strip, top)):
        keys = {column_key(cell.strip('" ')) for cell in re.split("[\t,;|]", line)}
        has_commas = source.suffix == ".csv" and "," in line
        if keys.intersection(column_keys(word_columns)) and (has_commas or _LIST_OF_TEXTS.search(next_line)):
            return True
    return False


def _from_row(row: Row, word_columns: str, tag_columns: str, is_named: bool) -> Sentence:
    places = [row.header.places[key] for key in row.header.find(tag_columns)]
    with_lists = [row.header.keys[place] for place in places if len(places) > 1 and as_list(row.values[place])]
    if len(with_lists) > 1 and "tags" not in with_lists and not is_named:
        raise UserError(
            f"{row.where}, has lists under both {with_lists[0]!r} and {with_lists[1]!r}. Name the one that holds the "
            "tags with --config.data.label=NAME."
        )
    words, tag_cell = as_list(row.get(word_columns), row.where), row.get(tag_columns)
    if words is not None and None in words:
        raise UserError(f"{row.where}, has no value for one of its words. pandas reads words such as null and NA so.")
    if words is not None and not as_text(tag_cell):
        return Sentence(tuple(map(str, words)), where=row.where)
    tags = as_list(tag_cell, row.where)
    if words is None or tags is None or len(tags) != len(words):
        raise UserError(f'{row.where}, needs a list of "words" and, to be trained on, a list of as many "tags".')
    return Sentence(tuple(map(str, words)), tuple(map(str, tags)), where=row.where)


def _blocks(source: TableSource, encoding: str) -> Iterator[_Block]:
    """Yields each sentence's lines. Blank lines end sentences, and -DOCSTART- begins a document."""
    document = NO_DOCUMENT
    all_lines = (_Line(number, text, _cells(text)) for number, text in files.read_lines(source.location, encoding))
    for kind, group in itertools.groupby(all_lines, _Line.kind):
        lines = list(group)
        if lines[0].text.startswith("#FORMAT=WebAnno"):
            raise UserError(f"{source} is in WebAnno's TSV format, which is not read. Export it as CoNLL 2002.")
        if kind == "document":
            document += 1
        elif kind == "words":
            yield _Block(lines, document)


def _cells(line: str) -> list[str]:
    text = line.strip(" \t")
    if "\t" in text:
        return [cell.strip(" ") for cell in text.split("\t")]
    return [cell for cell in text.split(" ") if cell]


def _without_comments(blocks: list[_Block], data: ReadOptions) -> list[_Block]:
    """Drops a header, and lines such as "# id = 7" above a sentence. "#" is also a word, and then has a tag."""
    column = max(data.tag_column, 0) - 1
    plain = [line.cells for block in blocks for line in block.lines if not line.text.startswith("#")]
    tags = {(len(cells), cells[column]) for cells in plain if column < len(cells)}

    def is_comment(line: _Line) -> bool:
        if _METADATA.match(line.text):
            return True
        if not _COMMENT.match(line.text):
            return False
        tag = line.cells[column] if column < len(line.cells) else ""
        is_tagged = is_tag(respelled(tag) if len(line.cells) == 2 else tag) or (len(line.cells), tag) in tags
        return not is_tagged and tag != "#"  # The Penn Treebank tags it as itself.

    if blocks and _is_header(blocks[0].lines[0].cells):
        blocks = [blocks[0]._replace(lines=blocks[0].lines[1:]), *blocks[1:]]
    blocks = [block._replace(lines=list(itertools.dropwhile(is_comment, block.lines))) for block in blocks]
    return [block for block in blocks if block.lines]


def _is_header(cells: Sequence[str]) -> bool:
    keys = {column_key(cell).removesuffix("s") for cell in cells}
    return bool(keys & _WORD_NAMES and keys & _TAG_NAMES) and not is_tag(cells[-1]) and len(cells) < 5


def _choose_columns(source: TableSource, blocks: Sequence[_Block], data: ReadOptions) -> _Columns:
    """A line has its word first and its tag last, unless the config says otherwise or the words are numbered."""
    if data.word_column < 0 or data.tag_column < 0 or data.word_column == data.tag_column != 0:
        raise UserError(
            f"data.word_column={data.word_column} and data.tag_column={data.tag_column} should be two different "
            "columns, counted from 1."
        )
    lines = [line for block in blocks for line in block.lines]
    # A line that is tagged O shows the number of columns best, since it has no type that could hold a space.
    counts = collections.Counter(len(line.cells) for line in lines if line.cells[-1] == OUTSIDE)
    counts = counts or collections.Counter(len(line.cells) for line in lines)
    count = max(counts, key=lambda cells: (counts[cells], cells), default=0)
    is_conllu = count == _CONLLU_COLUMNS and all(_WORD_NUMBER.fullmatch(line.cells[0]) for line in lines)

    if data.word_column:
        word = data.word_column - 1
    elif _is_numbered(source, blocks):
        log.info("%s: column 1 only numbers the words, so they are read from column 2.", source)
        word = 1
    else:
        word = 0
    tag = data.tag_column - 1 if data.tag_column else None
    if tag is None and word > 0 and lines:
        tag = _column_of_entities(source, lines, word)
    if tag is None and is_conllu and not is_tag(lines[0].cells[-1]):
        log.info("%s is CoNLL-U, so the tags are the parts of speech in column %d.", source, _CONLLU_TAG + 1)
        tag = _CONLLU_TAG
    if tag == word:
        raise UserError(f"Column {word + 1} of {source} holds the words. Say where they are with data.word_column.")
    return _Columns(word, tag, count, is_conllu)


def _is_numbered(source: TableSource, blocks: Sequence[_Block]) -> bool:
    """Whether the first column counts each sentence's words. It may have gaps, as when a word was deleted by hand."""
    lines = [line for block in blocks for line in block.lines]
    has_other_words = any(len(line.cells) > 2 or not is_tag(respelled(line.cells[-1])) for line in lines)
    others = [line for line in lines if len(line.cells) < 2 or not _WORD_NUMBER.fullmatch(line.cells[0])]
    if not has_other_words or 2 * len(others) >= len(lines):
        return False
    if not others and any(block.lines[0].cells[0] in ("0", "1", "1-2", "1-3") for block in blocks):
        return True
    but = f", but not at line {others[0].number}" if others else ""
    raise UserError(
        f"{source} has numbers in column 1{but}, so it is not clear whether they are the words. Correct the file, or "
        "say which column holds the words with --config.data.word_column=N."
    )


def _column_of_entities(source: TableSource, lines: Sequence[_Line], word: int) -> int | None:
    """Returns which of several columns of tags has the entities, or None if there are not several."""
    after_word = range(word + 1, min(len(line.cells) for line in lines))
    by_column = {column: [respelled(line.cells[column]) for line in lines] for column in after_word}
    with_tags = [column for column, tags in by_column.items() if all(map(is_tag, tags))]
    if len(with_tags) < 2:
        return None
    first, *later = [column for column in with_tags if "B-NP" not in by_column[column]] or with_tags[-1:]
    # GermEval's later column has only the entities that lie inside others, but for a few slips.
    inner = [by_column[first][row] for column in later for row, tag in enumerate(by_column[column]) if tag != OUTSIDE]
    if inner and (10 * inner.count(OUTSIDE) > len(inner) or len(inner) >= len(lines) - by_column[first].count(OUTSIDE)):
        raise UserError(f"{source} has {len(with_tags)} columns of tags. Choose one with --config.data.tag_column=N.")
    log.info(
        "%s has %d columns of tags, and column %d, with whole entities, is used.", source, len(with_tags), first + 1
    )
    return first


def _from_block(source: TableSource, block: _Block, columns: _Columns) -> Sentence:
    words: list[str] = []
    tags, untagged, skipped = [], [], []
    for line in block.lines:
        if columns.is_conllu and not line.cells[0].isdecimal():
            skipped.append(len(words))
            continue
        cells = _with_whole_type(source, line, columns)
        if columns.word >= len(cells):
            raise UserError(f"{source}, line {line.number}, has no column {columns.word + 1} for its word.")
        words.append(cells[columns.word])
        tag_column = len(cells) - 1 if columns.tag is None else columns.tag
        if tag_column == columns.word or tag_column >= len(cells):
            untagged.append(line.number)
        else:
            tags.append(cells[tag_column])
    if tags and untagged:
        raise UserError(f"{source}, line {untagged[0]}, should have a word and a tag, with a tab or space between.")
    label = tuple(tags) if set(tags) - {_NO_VALUE} else None
    first_line = block.lines[0].number
    return Sentence(tuple(words), label, block.document, f"{source}, line {first_line}", first_line, tuple(skipped))


def _with_whole_type(source: TableSource, line: _Line, columns: _Columns) -> list[str]:
    """A line's cells, with a type such as "B-Vitamin B" as one. Label Studio exports those with spaces all round."""
    last = columns.usual_count - 1
    if "\t" in line.text or len(line.cells) <= columns.usual_count or columns.tag not in (None, last):
        return line.cells
    tag = " ".join(line.cells[last:])
    if last <= columns.word or not is_tag(tag):
        raise UserError(
            f"{source}, line {line.number}, has {len(line.cells)} columns where others have {columns.usual_count}. "
            "If a word has a space in it, put tabs between the columns."
        )
    return [*line.cells[:last], tag]


def _with_checked_tags(sentences: list[Sentence], is_sure_of_column: bool) -> list[Sentence]:
    """Entities get IOB2 tags. Word classes stay as they are, but only from a column that is sure to hold tags."""
    written = {tag for sentence in sentences for tag in sentence.label or ()}
    are_numbers = all(tag.removeprefix("-").isdecimal() for tag in written)
    if is_sure_of_column and are_word_classes(written) and not are_numbers:
        return sentences
    advice = "If they are in another column, name it with --config.data.tag_column=N, or in a table with data.label."
    if are_numbers:
        advice = "Put the tags' names in place of their numbers; of `datasets`' files, Parquet and Arrow keep them."
    elif are_word_classes(written):
        advice = "For word classes such as NOUN, or tags in another column, name it with --config.data.tag_column=N."
    has_types = any(is_tag(tag) and tag != OUTSIDE for tag in written)

    def as_entities(sentence: Sentence, tags: Sequence[str]) -> Sentence:
        for index, tag in enumerate(tags):
            if not is_tag(respelled(tag)) or (has_types and respelled(tag) == f"{tag}-{UNTYPED}"):
                where = sentence.where_word(index)
                raise UserError(f"{where}, has the tag {tag!r}. Tags look like O, B-PER and I-PER. {advice}")
        return sentence._replace(label=as_iob2([respelled(tag) for tag in tags]))

    return [sentence if sentence.label is None else as_entities(sentence, sentence.label) for sentence in sentences]
