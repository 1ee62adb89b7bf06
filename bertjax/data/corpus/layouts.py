"""How a corpus file holds its documents. Every reader yields sentences, with "" between documents.

A record is one JSON line, or one row of a table. Usually its text is a whole document.
"""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator

from bertjax.data.tables.source import FORMATS
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import scripts

LAYOUTS = {
    "sentences": "a sentence a line, blank lines between documents",
    "paragraphs": "a paragraph a line, blank lines between documents",
    "documents": "a document a line",
    "wrapped": "hard-wrapped text, blank lines between documents",
    "book": "one document a file, hard-wrapped or not",
    "wiki": "WikiExtractor's <doc> blocks",
    "wikitext": "WikiText's articles, each under a = Title =",
    "jsonl": "a JSON object a line",
    "parquet": "a Parquet table, a document a row",
    "arrow": "an Arrow table, a document a row",
    "tfrecord": "the original's masked pre-training records",
}
TABLES = ("parquet", "arrow")
OF_RECORDS = ("jsonl", *TABLES)
BREAK = ""

_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_NOT_PLAIN_TEXT = (".xml", ".html", ".htm", ".pdf", ".docx", ".epub", ".rtf")
_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 200_000
_LONGEST_PARAGRAPH = 1 << 16
_FEWEST_WRAPPED_LINES = 4
_WIDEST_WRAP = 200
_FEWEST_BLANK_RECORDS = 0.02  # Their share, where they separate documents.
# A line with more bytes and more sentences than these is a paragraph, whatever the lines before it were.
_SENTENCE_LINE_BYTES = 300
_SENTENCE_LINE_SENTENCES = 2
_WIKITEXT_TITLE = re.compile(r"= [^=].* =")  # A section's heading has more signs: "= = History = =".


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the user says about all the files."""

    layout: str = "auto"
    encoding: str = "utf-8"
    text_key: str = "text"

    def __post_init__(self) -> None:
        if self.layout != "auto" and self.layout not in LAYOUTS:
            raise UserError(f"data.layout={self.layout!r} is not one of auto, {', '.join(LAYOUTS)}.")


@dataclasses.dataclass(frozen=True)
class Form:
    """All that a file's beginning settles, so that any part of the file can then be read alone."""

    layout: str
    has_records: bool = False
    records_are_lines: bool = False  # As when a text file was made into a table, a line a row.
    wrap_width: int = 0  # Of hard-wrapped lines, which are to be joined.
    is_guess: bool = False  # Whether the layout was told from the first lines, and so may not hold for all.
    keeps_paragraphs: bool = False  # Whether readers yield whole paragraphs, in place of their sentences.

    @property
    def documents_span_lines(self) -> bool:
        if self.has_records:
            return self.records_are_lines
        return self.layout != "documents"


def by_name(file: files.PathLike) -> str | None:
    """The layout that a file's name settles, if any. Refuses a kind of file that would be misread as text."""
    ending = files.suffix(file)
    if ending in _ARCHIVES:
        raise UserError(
            f"{file} is an archive. Unpack it first; only single files in gzip, bzip2, xz or zstd are read directly."
        )
    if ending in _NOT_PLAIN_TEXT:
        raise UserError(
            f"{file} is a {ending} file, whose markup would be taken for text. Export the text as plain text, JSON "
            "lines or Parquet, or set data.layout to read the file as it stands."
        )
    if ending.startswith((".tfrecord", ".tf_record")):
        return "tfrecord"
    return records_by_name(file)


def records_by_name(file: files.PathLike) -> str | None:
    """Returns the format of table that a file's name gives, if any."""
    return FORMATS.get(files.suffix(file))


def form_of_lines(lines: Iterable[str], asked: str) -> Form:
    """Returns the form of a plain text file, from its first lines. `asked` is `Reading.layout`."""
    if asked not in ("auto", "wrapped", "book"):
        return Form(asked)
    head = _head(lines)
    filled = [line for line in head if line]
    layout = _guess(head, filled) if asked == "auto" else asked
    is_wrapped = layout == "wrapped" or (layout == "book" and _looks_wrapped(filled))
    return Form(layout, wrap_width=_wrap_width(filled) if is_wrapped else 0, is_guess=asked == "auto")


def form_of_records(texts: Iterable[str], kind: str, asked: str) -> Form:
    """Returns the form of a file of records, from its first texts. `kind` is one of `OF_RECORDS`."""
    if asked in ("book", "wiki", "wikitext"):
        return Form(asked, has_records=True, records_are_lines=True)
    lines = _as_lines(texts) if asked in ("auto", "sentences", "paragraphs") else []
    if asked != "auto":
        return Form(asked, has_records=True, records_are_lines=bool(lines))
    if not lines:
        return Form(kind, has_records=True)
    return Form("wikitext" if _looks_like_wikitext(lines) else "paragraphs", has_records=True, records_are_lines=True)


def from_lines(lines: Iterable[str], form: Form) -> Iterator[str]:
    lines = (line.strip() for line in lines)
    if form.layout == "sentences":
        return _split_any_paragraphs(lines) if form.is_guess and not form.keeps_paragraphs else iter(lines)
    if form.layout == "documents":
        return from_texts(lines, form.keeps_paragraphs)
    if form.layout == "wiki":
        lines = _without_tags(lines)
    if form.layout == "wikitext":
        lines = _with_breaks_at_titles(lines)
    if form.wrap_width:
        lines = _unwrap(lines, form.wrap_width)
    if form.layout == "book":  # Its blank lines only end paragraphs.
        lines = filter(None, lines)
    return iter(lines) if form.keeps_paragraphs else _split(lines)


def from_records(texts: Iterable[str], form: Form) -> Iterator[str]:
    if form.records_are_lines:
        yield from from_lines((line for text in texts for line in text.removesuffix("\n").split("\n")), form)
    elif form.layout in ("sentences", "wrapped"):  # These say how the lines inside each document are read.
        for text in texts:
            lines = text.split("\n")
            own = dataclasses.replace(form_of_lines(lines, form.layout), keeps_paragraphs=form.keeps_paragraphs)
            yield from filter(None, from_lines(lines, own))
            yield BREAK
    else:
        yield from from_texts(texts, form.keeps_paragraphs)


def from_texts(texts: Iterable[str], keeps_paragraphs: bool = False) -> Iterator[str]:
    """Yields the sentences of texts. Each text is a document, and each of its lines a paragraph."""
    for text in texts:
        paragraphs = filter(None, text.split("\n"))
        yield from filter(None, map(str.strip, paragraphs)) if keeps_paragraphs else _split(paragraphs)
        yield BREAK


def is_between_paragraphs(last: str, line: str, width: int) -> bool:
    """Whether a paragraph of wrapped text ends: at a blank line, or at a line with room for the next word."""
    if not last or not line:
        return True
    next_word, _, _ = line.partition(" ")
    stops_short = len(last) < 0.6 * width and len(last) + len(next_word) < width - 1
    return stops_short and not line[0].islower()


def _guess(head: list[str], filled: list[str]) -> str:
    if not filled:
        return "sentences"
    if filled[0].startswith("<doc ") or filled[0] == "<doc>":
        return "wiki"
    if _looks_like_wikitext(head):
        return "wikitext"

    # A passage is the text between blank lines.
    passages = [" ".join(its_lines) for has_text, its_lines in itertools.groupby(head, bool) if has_text]
    if _looks_wrapped(filled):
        return "wrapped" if _are_documents(_sentence_counts(passages)) else "book"
    counts = _sentence_counts(filled)
    if counts.count(1) >= 0.9 * len(counts):
        return "sentences"
    return "documents" if len(passages) == 1 and _are_documents(counts) else "paragraphs"


def _head(lines: Iterable[str]) -> list[str]:
    """The first lines, with consecutive blank ones as one, so that their number changes no decision."""
    head: list[str] = []
    characters = 0
    for line in lines:
        line = line.strip()
        follows_text = bool(head and head[-1])
        if line or follows_text:
            head.append(line[:_SAMPLE_CHARACTERS])
            characters += len(line)
        if len(head) >= _SAMPLE_LINES or characters >= _SAMPLE_CHARACTERS:
            break
    return head


def _as_lines(texts: Iterable[str]) -> list[str]:
    """The first records as lines, if each is one line with its ending and blank ones part them. Otherwise nothing."""
    lines = []
    for text in itertools.islice(texts, _SAMPLE_LINES):
        is_one_line = text.endswith("\n") and text.count("\n") == 1
        if text and not is_one_line:
            return []
        lines.append(text.strip())
    are_parted = lines.count("") >= _FEWEST_BLANK_RECORDS * len(lines)
    return _head(lines) if are_parted else []


def _looks_like_wikitext(head: list[str]) -> bool:
    """Whether a text opens with a title and a blank line, or has a section's heading, as WikiText does."""
    if len(head) > 1 and _WIKITEXT_TITLE.fullmatch(head[0]) and not head[1]:
        return True
    return any(
        line.startswith("= = ") and line.endswith(" = =") and not following
        for line, following in itertools.pairwise(head)
    )


def _sentence_counts(texts: Iterable[str]) -> list[int]:
    return [len(scripts.split_sentences(text)) for text in texts]


def _are_documents(sentence_counts: list[int]) -> bool:
    """A book's paragraphs are often a single sentence, and a collection's documents hardly ever."""
    return statistics.median(sentence_counts) >= 4 and sentence_counts.count(1) <= 0.1 * len(sentence_counts)


def _wrap_width(lines: list[str]) -> int:
    """The width that these lines, none of them blank, were wrapped at. With too few to tell, every line is full."""
    if len(lines) < _FEWEST_WRAPPED_LINES:
        return 1
    return sorted(map(len, lines))[len(lines) * 19 // 20]


def _looks_wrapped(lines: list[str]) -> bool:
    """Whether most lines are nearly full and stop anywhere in a sentence, as in hard-wrapped text."""
    width = _wrap_width(lines)
    if len(lines) < _FEWEST_WRAPPED_LINES or width > _WIDEST_WRAP:
        return False
    cut_off = [line for line in lines if len(line) >= 0.75 * width and not scripts.ends_sentence(line)]
    with_stops = [line for line in lines if scripts.ends_sentence(line) or len(scripts.split_sentences(line)) > 1]
    return len(cut_off) >= 0.4 * len(lines) and len(with_stops) >= 0.1 * len(lines)


def _split(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        if paragraph:
            yield from scripts.split_sentences(paragraph)
        else:
            yield BREAK


def _split_any_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Leaves other lines whole, since whoever put a sentence on each line knew better than our rules."""
    for line in lines:
        found = scripts.split_sentences(line) if len(line.encode()) > _SENTENCE_LINE_BYTES else []
        if len(found) > _SENTENCE_LINE_SENTENCES:
            yield from found
        else:
            yield line


def _unwrap(lines: Iterable[str], width: int) -> Iterator[str]:
    """Joins lines into paragraphs."""
    paragraph: list[str] = []
    size = 0
    for line in lines:
        if paragraph:
            last = paragraph[-1]
            limit = _LONGEST_PARAGRAPH if scripts.ends_sentence(last) else 4 * _LONGEST_PARAGRAPH
            if is_between_paragraphs(last, line, width) or size > limit:
                yield " ".join(paragraph)
                paragraph, size = [], 0
        if line:
            paragraph.append(line)
            size += len(line)
        else:
            yield BREAK
    if paragraph:
        yield " ".join(paragraph)


def _without_tags(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if line.startswith(("<doc ", "<doc>", "</doc>")):
            yield BREAK
        elif line:
            yield line


def _with_breaks_at_titles(lines: Iterable[str]) -> Iterator[str]:
    """Yields WikiText's lines, with a document break at each title.

    Blank lines surround every heading. A formula or a table's key may look like a title, but follows text.
    """
    follows_blank = True
    for line in lines:
        if follows_blank and _WIKITEXT_TITLE.fullmatch(line):
            yield BREAK
        if line:
            yield line
        follows_blank = not line
