"""A corpus: its sources, the files or TFDS slices in each, their fingerprints, and a bounded sample."""

import concurrent.futures
import dataclasses
import enum
import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.data.corpus import blocks, layouts, listing, sample
from bertjax.data.corpus.blocks import Readable as Readable
from bertjax.data.corpus.blocks import TextBlock
from bertjax.data.corpus.layouts import Form
from bertjax.data.corpus.layouts import Reading as Reading
from bertjax.data.tables import tfds
from bertjax.errors import UserError, some
from bertjax.system import files

BUILTIN = "builtin:pydoc"
SAMPLE_CHARACTERS = 20_000_000
HASHING_THREADS = 8

_REHASH_BELOW = 1 << 26
_TFDS_SLICE_BYTES = 1 << 26
_COMPRESSION = 3  # A typical ratio, for text.
_TO_READ_ALL = "To train on every file, set data.all_files=True."

log = logging.getLogger(__name__)


class Selection(enum.Enum):
    """Which of the files in a folder, or of those that match a pattern, are read."""

    TRAINING = enum.auto()  # No test or validation split, and identical files once.
    SCORING = enum.auto()  # Only those splits if it has any, and identical files once.
    CLEANING = enum.auto()  # No test or validation split, but every copy, which is then counted as one.
    ALL = enum.auto()


@dataclasses.dataclass(frozen=True)
class File(Readable):
    path: files.Path
    size: int
    reading: Reading

    @property
    def text_size(self) -> int:
        is_compressed = files.is_compressed(self.path) or layouts.records_by_name(self.path) == "parquet"
        return _COMPRESSION * self.size if is_compressed else self.size

    def blocks(self) -> Iterator[TextBlock]:
        return blocks.of_file(self.path, self.reading)

    def stamp(self) -> str | None:
        if files.is_remote(self.path):
            return f"{self.path} {self.size} {self.path.stat().mtime}"
        if self.size >= _REHASH_BELOW:  # The change time, unlike the modification time, cannot be set back.
            return f"{self.path.resolve()} {self.size} {os.stat(self.path).st_ctime_ns}"
        return None

    def digest(self, known: dict[str, str]) -> str:
        stamp = self.stamp()
        if stamp is None:
            return self._hash()
        if stamp not in known:
            known[stamp] = self._hash()
        return known[stamp]

    def _hash(self) -> str:
        # A name that settles the layout changes how the same bytes are read.
        named_layout = layouts.by_name(self.path) if self.reading.layout == "auto" else ""
        digest = hashlib.sha256(str(named_layout).encode())
        with self.path.open("rb") as stream:
            while block := stream.read(1 << 23):
                digest.update(block)
        return digest.hexdigest()


class CompanionFile(File):
    """A file about a data set, such as its README. Its text is left out, but it has always been in the fingerprint."""

    @property
    def text_size(self) -> int:
        return 0

    def blocks(self) -> Iterator[TextBlock]:
        return iter(())


@dataclasses.dataclass(frozen=True)
class TfdsSlice(Readable):
    builder: Any
    split: str
    size: int
    text_key: str

    def blocks(self) -> Iterator[TextBlock]:
        records = tfds.records(self.builder, self.split, [self.text_key])
        texts = (record[self.text_key] for record in records)
        return blocks.of_texts(f"tfds:{self.builder.name}", texts, Form("tfds", has_records=True))

    def digest(self, known: dict[str, str]) -> str:
        info = self.builder.info
        return f"{info.full_name} {self.split} {self.size} {info.splits[self.split].num_examples}"


@dataclasses.dataclass(frozen=True)
class PythonDocs(Readable):
    """The language reference that ships with Python: English that needs no download."""

    size: int = 400_000
    has_repeats: bool = False  # Its topics overlap, so that most of its paragraphs are in several.

    def blocks(self) -> Iterator[TextBlock]:
        texts = (text.encode() for text in self._texts())
        return blocks.of_texts(BUILTIN, texts, Form("builtin", has_records=True))

    def _texts(self) -> Iterator[str]:
        from pydoc_data.topics import topics

        def is_prose(paragraph: str) -> bool:
            """Whether a line is prose, and not indented code or a rule of * or = under a heading."""
            return paragraph[:1].isalpha() and not re.search(r"[*=+-]{4}", paragraph)

        seen: set[str] = set()
        for topic in topics.values():
            paragraphs = [" ".join(paragraph.split()) for paragraph in topic.split("\n\n") if is_prose(paragraph)]
            if not self.has_repeats:
                paragraphs = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph not in seen]
                seen.update(paragraphs)
            yield "\n".join(paragraphs)

    def digest(self, known: dict[str, str]) -> str:
        return hashlib.sha256("\n".join(layouts.from_texts(self._texts())).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    items: Sequence[Readable]
    reading: Reading

    def fingerprint(self, known: dict[str, str]) -> str:
        """Returns a hash of the contents and how they are read. It has no names or times, so a corpus may move."""
        with concurrent.futures.ThreadPoolExecutor(HASHING_THREADS) as threads:
            digests = list(threads.map(lambda item: item.digest(known), self.items))
        how = [self.reading.layout, self.reading.encoding, self.reading.text_key]  # A new field must not change these.
        return hashlib.sha256(json.dumps([digests, how]).encode()).hexdigest()[:16]

    def holds_records(self) -> bool:
        if self.reading.layout != "auto":
            return self.reading.layout == "tfrecord"
        return any(isinstance(item, File) and layouts.by_name(item.path) == "tfrecord" for item in self.items)


def names(corpus: str) -> list[str]:
    if not files.is_remote(corpus) and os.path.exists(corpus):  # A name may hold a comma.
        return [corpus]
    return [name.strip() for name in corpus.split(",") if name.strip()]


def required_names(corpus: str) -> list[str]:
    if not names(corpus):
        raise UserError("No corpus is set. Give --config.data.corpus= files, folders, globs or tfds:NAME, with commas.")
    return names(corpus)


def open_sources(corpus: str, reading: Reading, selection: Selection = Selection.TRAINING) -> list[Source]:
    """Lists every source, reading only files that may be copies. One that is missing or empty is an error."""
    sources = [Source(name, _items(name, reading, selection), reading) for name in required_names(corpus)]
    if len({source.holds_records() for source in sources}) > 1:
        raise UserError(f"The corpus {corpus} mixes TFRecords with text. A run takes one or the other.")
    return sources if selection in (Selection.ALL, Selection.CLEANING) else _without_copies(sources)


def passages(sources: Sequence[Source], characters: int) -> Iterator[list[str]]:
    """Runs of a document's consecutive sentences from all over the corpus, or all its documents if they fit."""
    return sample.passages([item for source in sources for item in source.items], characters)


def sample_sentences(sources: Sequence[Source], characters: int | None = None) -> Iterator[str]:
    """Returns a small corpus's sentences; of a larger one, `characters` or `SAMPLE_CHARACTERS` from all over."""
    return itertools.chain.from_iterable(passages(sources, characters or SAMPLE_CHARACTERS))


def sample_text(
    corpus: str, encoding: str = "utf-8", text_key: str = "text", characters: int | None = None
) -> Iterator[str]:
    return sample_sentences(open_sources(corpus, Reading(encoding=encoding, text_key=text_key)), characters)


def _items(name: str, reading: Reading, selection: Selection) -> Sequence[Readable]:
    if name == BUILTIN:
        return [PythonDocs(has_repeats=selection is Selection.ALL)]
    if name.startswith("tfds:"):
        builder = tfds.open_builder(name)
        tfds.check_text_feature(builder, reading.text_key)
        slices = tfds.training_slices(builder, _TFDS_SLICE_BYTES)
        return [TfdsSlice(builder, split, size, reading.text_key) for split, size in slices]
    found = listing.files_of(name, for_scoring=selection is Selection.SCORING)
    sizes = {path: size for path in found if (size := path.stat().length)}
    if not sizes:
        raise UserError(f"The corpus {name} is empty: it has no text outside hidden files.")
    companions = listing.companions(list(sizes))
    if companions:
        log.info("Left out of %s, as no part of its text: %s.", name, some(sorted({path.name for path in companions})))

    evaluation_files = listing.of_evaluation_splits([path for path in sizes if path not in companions])
    if evaluation_files and selection is Selection.SCORING:
        log.info("Of %s, only the test or validation text is read: %s.", name, some(evaluation_files, 3))
        sizes = {path: sizes[path] for path in evaluation_files}
    elif evaluation_files and selection is not Selection.ALL:
        way_out = _TO_READ_ALL if selection is Selection.TRAINING else "To clean it too, name it by itself."
        log.info("Left out of %s, as test or validation text: %s. %s", name, some(evaluation_files, 3), way_out)
        for path in evaluation_files:
            del sizes[path]
    return [(CompanionFile if path in companions else File)(path, size, reading) for path, size in sizes.items()]


def _without_copies(sources: Sequence[Source]) -> list[Source]:
    """Returns the sources with one of each set of identical files, and without a source that has only copies.

    The source with the fewest files keeps a file, so that `all/,all/notes/` can give the notes a weight of their own.
    """
    fewest_first = sorted(sources, key=lambda source: len(source.items))
    texts = [item for source in fewest_first for item in source.items if type(item) is File]
    originals = listing.originals({item.path: item.size for item in texts})
    seen: set[files.Path] = set()
    left_out: set[int] = set()  # By `id`, since a file that is named twice gives equal items.
    described = []
    for item in texts:
        original = originals.get(item.path, item.path)
        if original in seen:
            left_out.add(id(item))
            described.append(f"{item.path} is named twice" if original == item.path else f"{item.path} = {original}")
        seen.add(original)
    if not left_out:
        return list(sources)
    log.info("Identical files are read once: %s. %s", some(described, 3, "; "), _TO_READ_ALL)
    kept = [
        dataclasses.replace(source, items=[item for item in source.items if id(item) not in left_out])
        for source in sources
    ]
    return [source for source in kept if any(item.text_size for item in source.items)]
