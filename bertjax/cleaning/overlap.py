"""Finds the documents that overlap a user's test files: those that share twelve words in a row with any text there.

A shorter text must be there whole, and one of under eight words is too common to tell. In a script without spaces the
two limits are twice as many characters.
"""

import collections
import csv
import dataclasses
import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bertjax.cleaning.words import run_hashes, words_of
from bertjax.data.corpus import layouts, listing
from bertjax.data.labelled import conll
from bertjax.data.tables import arrow, json_lines, xlsx
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import scripts

_RUN_WORDS, _FEWEST_WORDS = 12, 8
MAX_RUNS = 50_000_000  # Each worker holds 8 bytes for each.
_WORD_A_LINE = (".conll", ".conllu", ".iob", ".iob2", ".bio")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Excluded:
    runs: dict[int, np.ndarray]  # Sorted hashes, by the number of words in a run.

    def overlaps(self, words: Sequence[str]) -> bool:
        for length, hashes in run_hashes(words, max(self.runs)):
            if (known := self.runs.get(length)) is not None:
                nearest = known[np.minimum(np.searchsorted(known, hashes), len(known) - 1)]
                if (nearest == hashes).any():
                    return True
        return False

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.runs[length].tobytes() for length in sorted(self.runs))).hexdigest()[:16]


def read(names: Sequence[str], encoding: str) -> Excluded:
    """Reads all the text of files, folders and patterns, whatever their columns are called."""
    found: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    total = 0
    for name in names:
        before = total
        for text in (text for file in listing.files_of(name, for_scoring=True) for text in _texts(file, encoding)):
            words = words_of(text)
            scale = 2 if not text.isascii() and scripts.unspaced_share(text) > 0.5 else 1
            if len(words) >= scale * _FEWEST_WORDS:
                *_, (length, hashes) = run_hashes(words, scale * _RUN_WORDS)
                found[length].append(hashes)
                total += len(hashes)
            if total > MAX_RUNS:
                raise UserError(f"The files of --exclude have more than the limit of {MAX_RUNS:,} words.")
        if total == before:
            raise UserError(
                f"--exclude {name} has no text of {_FEWEST_WORDS} words or more, so nothing could be said to overlap "
                "it. If it has a word a line, end its name in .conll."
            )
    log.info("A test text of under %d words is too common to be looked for. All the others are.", _FEWEST_WORDS)
    return Excluded({length: np.unique(np.concatenate(hashes)) for length, hashes in found.items()})


def _texts(file: files.Path, encoding: str) -> Iterator[str]:
    source = TableSource(str(file))
    layouts.by_name(file)  # It refuses archives and markup.
    if source.suffix in _WORD_A_LINE:
        yield from (" ".join(sentence.words) for sentence in conll.read(source, ReadOptions(encoding=encoding)))
    elif source.format == "xlsx":
        yield from _strings(list(xlsx.all_values(source)))
    elif source.format in ("parquet", "arrow"):
        yield from (text for row in arrow.read(source) for text in _strings(row.values))
    elif source.format == "jsonl" and json_lines.is_one_document(source, encoding):
        yield from _strings(json_lines.document(source, encoding))
    elif source.format == "jsonl":
        yield from (text for row in json_lines.read(source, encoding) for text in _strings(row.values))
    else:
        csv.field_size_limit(files.MAX_LINE_CHARACTERS)
        for _, line in files.read_lines(file, encoding):
            # Every stretch of a line is test text, so a wrong delimiter does no harm, and none need be worked out.
            cells = [next(csv.reader([line], delimiter=mark), []) for mark in ",;" if source.format]
            yield from {line, *line.split("\t"), *(cell for row in cells for cell in row)}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str) and " " not in item for item in value):  # The words of a tagged sentence.
            yield " ".join(value)
        for item in value:
            yield from _strings(item)
