"""A corpus: its sources, the files or TFDS slices in each, their fingerprints, and a bounded sample."""

import concurrent.futures
import dataclasses
import hashlib
import itertools
import json
import math
import os
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from bertjax.data.corpus import finding, layouts, tfds_sets
from bertjax.errors import UserError
from bertjax.system import files

BUILTIN = "builtin:pydoc"
SAMPLE_CHARACTERS = 20_000_000

_REHASH_BELOW = 1 << 26
_TFDS_SLICE_BYTES = 1 << 26
_LONGEST_STRIDE = 16
_SMALLEST_SHARE = 100_000  # Characters of the sample that come from one file, if any do.


@dataclasses.dataclass(frozen=True)
class Reading:
    layout: str = "auto"
    encoding: str = "utf-8"
    text_key: str = "text"

    def __post_init__(self) -> None:
        if self.layout != "auto" and self.layout not in layouts.LAYOUTS:
            raise UserError(f"data.layout={self.layout!r} is not one of auto, {', '.join(layouts.LAYOUTS)}.")


class Readable(Protocol):
    """Something that is read from start to end: a file, or a slice of a data set."""

    @property
    def size(self) -> int:
        """Bytes as stored."""

    def layout(self) -> str: ...

    def sentences(self, layout: str) -> Iterator[str]:
        """Sentences, with `layouts.BREAK` between documents."""

    def digest(self, known: dict[str, str]) -> str:
        """Changes whenever the content does. `known` remembers the digests that are slow to compute."""


@dataclasses.dataclass(frozen=True)
class File:
    path: files.Path
    size: int
    reading: Reading

    def layout(self) -> str:
        if self.reading.layout == "auto":
            return layouts.detect(self.path, self.reading.encoding)
        return self.reading.layout

    def sentences(self, layout: str) -> Iterator[str]:
        return layouts.read(self.path, layout, self.reading.encoding, self.reading.text_key)

    def digest(self, known: dict[str, str]) -> str:
        if files.is_remote(self.path):
            stamp = f"{self.path} {self.size} {self.path.stat().mtime}"
        elif self.size >= _REHASH_BELOW:  # The change time, unlike the modification time, cannot be set back.
            stamp = f"{self.path.resolve()} {self.size} {os.stat(self.path).st_ctime_ns}"
        else:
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


@dataclasses.dataclass(frozen=True)
class TfdsSlice:
    builder: Any
    split: str
    size: int
    text_key: str

    def layout(self) -> str:
        return "tfds"

    def sentences(self, layout: str) -> Iterator[str]:
        records = tfds_sets.records(self.builder, self.split, [self.text_key])
        return layouts.from_texts(record[self.text_key].decode() for record in records)

    def digest(self, known: dict[str, str]) -> str:
        info = self.builder.info
        return f"{info.full_name} {self.split} {self.size} {info.splits[self.split].num_examples}"


@dataclasses.dataclass(frozen=True)
class PythonDocs:
    """The language reference that ships with Python: about 400 kB of English that needs no download."""

    size: int = 400_000

    def layout(self) -> str:
        return "builtin"

    def sentences(self, layout: str) -> Iterator[str]:
        from pydoc_data.topics import topics

        def is_prose(paragraph: str) -> bool:
            """Indented blocks are code, and rules of * or = underline headings and draw tables."""
            return paragraph[:1].isalpha() and not re.search(r"[*=+-]{4}", paragraph)

        def prose_of(topic: str) -> str:
            paragraphs = filter(is_prose, topic.split("\n\n"))
            return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)

        return layouts.from_texts(map(prose_of, topics.values()))

    def digest(self, known: dict[str, str]) -> str:
        return hashlib.sha256("\n".join(self.sentences("")).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    items: Sequence[Readable]
    reading: Reading

    def fingerprint(self, known: dict[str, str]) -> str:
        """Of the contents and how they are read; not of names, places or times, so that a corpus may move."""
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            digests = list(threads.map(lambda item: item.digest(known), self.items))
        return hashlib.sha256(json.dumps([digests, dataclasses.astuple(self.reading)]).encode()).hexdigest()[:16]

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


def open_sources(corpus: str, reading: Reading) -> list[Source]:
    """Lists every source, reading no text. One that is missing or empty is an error."""
    sources = [Source(name, _items(name, reading), reading) for name in required_names(corpus)]
    if len({source.holds_records() for source in sources}) > 1:
        raise UserError(f"The corpus {corpus} mixes TFRecords with text. A run takes one or the other.")
    return sources


def text_size(item: Readable) -> int:
    """About how many characters an item holds."""
    is_compressed = isinstance(item, File) and item.path.suffix in (".gz", ".bz2", ".parquet")
    return 3 * item.size if is_compressed else item.size


def sample(sources: Sequence[Source]) -> Iterator[str]:
    """All the sentences of a small corpus; of a larger one, `SAMPLE_CHARACTERS` taken from across its files."""
    items = [item for source in sources for item in source.items]
    random.Random(0).shuffle(items)
    sizes = [text_size(item) for item in items]
    total = sum(sizes)
    left = SAMPLE_CHARACTERS
    stride = min(math.ceil(total / SAMPLE_CHARACTERS), _LONGEST_STRIDE)
    for item, size in zip(items, sizes, strict=True):
        share = max(SAMPLE_CHARACTERS * size // total, _SMALLEST_SHARE)
        quota = left if stride == 1 else min(left, share)
        sentences = filter(None, item.sentences(item.layout()))
        for sentence in itertools.islice(sentences, 0, None, stride):
            yield sentence[:left]
            left -= len(sentence)
            quota -= len(sentence)
            if quota <= 0:
                break
        if left <= 0:
            return


def sample_text(corpus: str, encoding: str = "utf-8", text_key: str = "text") -> Iterator[str]:
    return sample(open_sources(corpus, Reading(encoding=encoding, text_key=text_key)))


def _items(name: str, reading: Reading) -> Sequence[Readable]:
    if name == BUILTIN:
        return [PythonDocs()]
    if name.startswith("tfds:"):
        builder = tfds_sets.open_builder(name)
        tfds_sets.check_text_feature(builder, reading.text_key)
        slices = tfds_sets.training_slices(builder, _TFDS_SLICE_BYTES)
        return [TfdsSlice(builder, split, size, reading.text_key) for split, size in slices]
    items = [File(path, size, reading) for path in finding.files_of(name) if (size := path.stat().length)]
    if not items:
        raise UserError(f"The corpus {name} is empty: it has no text outside hidden files.")
    return items
