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
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 2000, 200_000
_LONGEST_PARAGRAPH = 1 << 16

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
    return "tfrecord" if ending.startswith((".tfrecord", ".tf_record")) else _BY_SUFFIX.get(ending)


def detect(file: files.Path, encoding: str) -> str:
    """A file's layout, from its name or its first lines."""
    if layout := by_name(file):
        return layout
    lines = _head(file, encoding)
    filled = [line for line in lines if line]
    if not filled:
        return "sentences"
    if filled[0].startswith("<doc ") or filled[0] == "<doc>":
        return "wiki"
    if filled[0].startswith('{"') or (filled[0].startswith("{") and filled[0].endswith("}")):
        return "jsonl"
    counts = [len(sentences.split(line)) for line in filled]
    blocks = [" ".join(block) for has_text, block in itertools.groupby(lines, bool) if has_text]
    if _wrap_width(filled):
        return "wrapped" if _are_documents([len(sentences.split(block)) for block in blocks]) else "book"
    if counts.count(1) >= 0.9 * len(counts):
        return "sentences"
    return "documents" if len(blocks) == 1 and _are_documents(counts) else "paragraphs"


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
    if layout in ("wrapped", "book") and (width := _wrap_width(_head(file, encoding), certain=layout == "wrapped")):
        lines = _unwrap(lines, width)
    return _split(filter(None, lines) if layout == "book" else lines)


def from_texts(texts: Iterable[str]) -> Iterator[str]:
    """Each text is a document, and each of its lines a paragraph."""
    for text in texts:
        for paragraph in text.split("\n"):
            yield from sentences.split(paragraph)
        yield BREAK


def _split(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in paragraphs:
        yield from sentences.split(paragraph) if paragraph else (BREAK,)


def _head(file: files.Path, encoding: str) -> list[str]:
    """The first lines, with each run of blank ones as one, so that such runs change no decision."""
    lines: list[str] = []
    characters = 0
    with contextlib.closing(files.read_lines(file, encoding)) as reader:  # type: ignore[type-var]
        for _, line in reader:
            if (line := line.strip()) or (lines and lines[-1]):
                lines.append(line[:_SAMPLE_CHARACTERS])
                characters += len(line)
            if len(lines) >= _SAMPLE_LINES or characters >= _SAMPLE_CHARACTERS:
                break
    return lines


def _are_documents(sentence_counts: list[int]) -> bool:
    """A book's paragraphs are often a single sentence, and a collection's documents hardly ever."""
    return statistics.median(sentence_counts) >= 4 and sentence_counts.count(1) <= 0.1 * len(sentence_counts)


def _wrap_width(lines: list[str], certain: bool = False) -> int:
    """The width that the lines were wrapped at, or 0. In wrapped text most lines are nearly full and stop anywhere."""
    lines = [line for line in lines if line]
    if len(lines) < 4:
        return int(certain)
    width = sorted(map(len, lines))[len(lines) * 19 // 20]
    cut_off = sum(len(line) >= 0.75 * width and not sentences.ends_sentence(line) for line in lines)
    with_stops = sum(sentences.ends_sentence(line) or len(sentences.split(line)) > 1 for line in lines)
    return width if certain or (width <= 200 and cut_off >= 0.4 * len(lines) and with_stops >= 0.1 * len(lines)) else 0


def _unwrap(lines: Iterable[str], width: int) -> Iterator[str]:
    """Joins lines into paragraphs. One ends at a blank line, or at a short line that had room for the next word."""
    paragraph: list[str] = []
    size = 0
    for line in lines:
        if paragraph:
            last = paragraph[-1]
            short = len(last) < 0.6 * width and len(last) + len(line.partition(" ")[0]) < width - 1
            too_long = size > _LONGEST_PARAGRAPH * (1 if sentences.ends_sentence(last) else 4)
            if not line or (short and not line[0].islower()) or too_long:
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
            inside = line[1] != "/"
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
