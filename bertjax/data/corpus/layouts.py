"""How a corpus file holds its documents. Every reader yields sentences, with "" between documents."""

import contextlib
import itertools
import logging
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import sentences

LAYOUTS = {
    "sentences": "a sentence a line, blank lines between documents",
    "paragraphs": "a paragraph a line, blank lines between documents",
    "documents": "a document a line",
    "wrapped": "hard-wrapped text, blank lines between documents",
    "book": "one document a file, hard-wrapped or not",
    "wiki": "WikiExtractor's <doc> blocks",
    "jsonl": "a JSON object a line",
    "parquet": "a Parquet table, a document a row",
    "tfrecord": "the original's masked pre-training records",
}
BREAK = ""

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_ARCHIVES = (".zip", ".tar", ".tgz", ".xz", ".zst", ".7z", ".rar")
_NOT_PLAIN_TEXT = (".csv", ".tsv", ".xml", ".html", ".htm", ".pdf", ".docx", ".xlsx", ".epub", ".rtf", ".arrow")
_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 200_000
_LONGEST_PARAGRAPH = 1 << 16
_FEWEST_WRAPPED_LINES = 4
_WIDEST_WRAP = 200

log = logging.getLogger(__name__)


def by_name(file: files.Path) -> str | None:
    """The layout that a file's name settles, if any. Refuses a kind of file that would be misread as text."""
    ending = files.suffix(file)
    if ending in _ARCHIVES:
        raise UserError(f"{file} is an archive. Unpack it first; only gzip and bzip2 files are read directly.")
    if ending in _NOT_PLAIN_TEXT:
        raise UserError(
            f"{file} is a {ending} file, whose markup would be taken for text. Export the text as plain text, JSON "
            "lines or Parquet, or set data.layout to read the file as it stands."
        )
    if ending.startswith((".tfrecord", ".tf_record")):
        return "tfrecord"
    return _BY_SUFFIX.get(ending)


def detect(file: files.Path, encoding: str) -> str:
    """A file's layout, from its name or its first lines."""
    if layout := by_name(file):
        return layout
    lines = _head(file, encoding)
    filled = [line for line in lines if line]
    if not filled:
        return "sentences"
    first = filled[0]
    if first.startswith("<doc ") or first == "<doc>":
        return "wiki"
    if first.startswith('{"') or (first.startswith("{") and first.endswith("}")):
        return "jsonl"

    # A passage is the text between blank lines.
    passages = [" ".join(its_lines) for has_text, its_lines in itertools.groupby(lines, bool) if has_text]
    if _looks_wrapped(filled):
        return "wrapped" if _are_documents(_sentence_counts(passages)) else "book"
    counts = _sentence_counts(filled)
    if counts.count(1) >= 0.9 * len(counts):
        return "sentences"
    return "documents" if len(passages) == 1 and _are_documents(counts) else "paragraphs"


def read(file: files.Path, layout: str, encoding: str, text_key: str) -> Iterator[str]:
    if layout == "jsonl":
        records = files.read_json_lines(file, encoding)
        return from_texts(_text_of(record, text_key, f"{file}, line {number},") for number, record in records)
    if layout == "parquet":
        return from_texts(_parquet_texts(file, text_key))
    lines: Iterable[str] = (line.strip() for _, line in files.read_lines(file, encoding))
    if layout == "sentences":
        return iter(lines)
    if layout == "documents":
        return from_texts(lines)
    if layout == "wiki":
        lines = _without_tags(lines, file)
    if layout in ("wrapped", "book"):
        filled = [line for line in _head(file, encoding) if line]
        if layout == "wrapped" or _looks_wrapped(filled):
            lines = _unwrap(lines, _wrap_width(filled))
    if layout == "book":  # Its blank lines only end paragraphs.
        lines = (line for line in lines if line)
    return _split(lines)


def from_texts(texts: Iterable[str]) -> Iterator[str]:
    """Each text is a document, and each of its lines a paragraph."""
    for text in texts:
        for paragraph in text.split("\n"):
            yield from sentences.split(paragraph)
        yield BREAK


def _split(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        if paragraph:
            yield from sentences.split(paragraph)
        else:
            yield BREAK


def _head(file: files.Path, encoding: str) -> list[str]:
    """The first lines, with consecutive blank ones as one, so that their number changes no decision."""
    lines: list[str] = []
    characters = 0
    with contextlib.closing(files.read_lines(file, encoding)) as reader:  # type: ignore[type-var]
        for _, line in reader:
            line = line.strip()
            follows_text = bool(lines and lines[-1])
            if line or follows_text:
                lines.append(line[:_SAMPLE_CHARACTERS])
                characters += len(line)
            if len(lines) >= _SAMPLE_LINES or characters >= _SAMPLE_CHARACTERS:
                break
    return lines


def _sentence_counts(texts: Iterable[str]) -> list[int]:
    return [len(sentences.split(text)) for text in texts]


def _are_documents(sentence_counts: list[int]) -> bool:
    """A book's paragraphs are often a single sentence, and a collection's documents hardly ever."""
    return statistics.median(sentence_counts) >= 4 and sentence_counts.count(1) <= 0.1 * len(sentence_counts)


def _wrap_width(lines: list[str]) -> int:
    """The width that these lines, none of them blank, were wrapped at. With too few to tell, every line is full."""
    if len(lines) < _FEWEST_WRAPPED_LINES:
        return 1
    return sorted(map(len, lines))[len(lines) * 19 // 20]


def _looks_wrapped(lines: list[str]) -> bool:
    """In wrapped text most lines are nearly full, and stop anywhere in a sentence."""
    width = _wrap_width(lines)
    if len(lines) < _FEWEST_WRAPPED_LINES or width > _WIDEST_WRAP:
        return False
    cut_off = [line for line in lines if len(line) >= 0.75 * width and not sentences.ends_sentence(line)]
    with_stops = [line for line in lines if sentences.ends_sentence(line) or len(sentences.split(line)) > 1]
    return len(cut_off) >= 0.4 * len(lines) and len(with_stops) >= 0.1 * len(lines)


def _unwrap(lines: Iterable[str], width: int) -> Iterator[str]:
    """Joins lines into paragraphs. One ends at a blank line, or at a short line that had room for the next word."""
    paragraph: list[str] = []
    size = 0
    for line in lines:
        if paragraph:
            last = paragraph[-1]
            next_word, _, _ = line.partition(" ")
            stops_short = len(last) < 0.6 * width and len(last) + len(next_word) < width - 1
            limit = _LONGEST_PARAGRAPH if sentences.ends_sentence(last) else 4 * _LONGEST_PARAGRAPH
            if not line or (stops_short and not line[0].islower()) or size > limit:
                yield " ".join(paragraph)
                paragraph, size = [], 0
        if line:
            paragraph.append(line)
            size += len(line)
        else:
            yield BREAK
    yield " ".join(paragraph)


def _without_tags(lines: Iterable[str], file: files.Path) -> Iterator[str]:
    inside = False
    for line in lines:
        if line.startswith(("<doc ", "<doc>", "</doc>")):
            inside = not line.startswith("</")
            yield BREAK
        elif line:
            yield line
    if inside:
        log.warning("%s ends inside a <doc>, so it may be truncated.", file)


def _text_of(record: dict[str, Any], key: str, where: str) -> str:
    text = record[key if key in record else _find_key(list(record), key, where)]
    if not isinstance(text, str | None):
        raise UserError(f'{where} has a {type(text).__name__} under "{key}", not text. Set data.text_key.')
    return text or ""


def _find_key(names: list[str], key: str, where: str) -> str:
    if key in names:
        return key
    matches = [name for name in names if name.strip().lower() == key.lower()]
    if len(matches) != 1:
        raise UserError(f'{where} has no field "{key}". Set data.text_key to one of: {", ".join(names[:20])}.')
    return matches[0]


def _parquet_texts(file: files.Path, key: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(files.local_copy(file), buffer_size=1 << 22, pre_buffer=False)
        column = _find_key(table.schema_arrow.names, key, str(file))
        for batch in table.iter_batches(batch_size=64, columns=[column], use_threads=False):
            yield from (_text_of(record, column, str(file)) for record in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{file} is not a whole Parquet file; it may be truncated ({error}).") from error
    finally:
        files.drop_local_copy(file)
