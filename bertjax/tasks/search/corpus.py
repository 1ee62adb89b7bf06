"""A corpus that an embedder learns from: how it is told from a labelled file, and its passages in the token store.

The store is read in *chunks*, each of which is cut into passages alone. Training draws a *pool* of chunks at a time,
so memory does not grow with the corpus, and any step can be reached without reading what came before it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from bertjax.data.corpus import shards, store
from bertjax.data.corpus import sources as corpus_sources
from bertjax.data.corpus.layouts import Reading
from bertjax.data.corpus.stored_tokens import SourceTokens
from bertjax.data.labelled import sources
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.tasks.search import beir, pair_files
from bertjax.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 128  # At most. Longer passages cost more for each query.
CHUNK_TOKENS = 1 << 14
POOL_CHUNKS = 128
_SAMPLED_CHARACTERS = 200_000
_LEAST_TOKENS = 2  # Of a passage, to make a query and something to find.


class CorpusFiles(NamedTuple):
    name: str  # As `train` takes it in `data.corpus`.
    reading: Reading
    splits: dict[str, TableSource]  # The dev set, and any others to score.

    def sample(self) -> Iterator[str]:
        """Yields some sentences from all over it."""
        return corpus_sources.sample_sentences(
            corpus_sources.open_sources(self.name, self.reading), _SAMPLED_CHARACTERS
        )


class StoredPassage(NamedTuple):
    ids: np.ndarray
    starts: tuple[int, ...]  # Of its sentences.
    opens_document: bool

    @property
    def key(self) -> int:
        return xxhash.xxh3_64_intdigest(self.ids.tobytes())


def find(data: ReadOptions) -> CorpusFiles | None:
    """Returns the corpus that the `data.*` keys name, or None if they name pairs."""
    path = files.path(data.path)
    if data.path.startswith("tfds:"):
        splits = sources.find(data)
        column = pair_files.lone_column(splits["train"], data)
        return _found(data.path, column, data, sources.named(data)) if column else None
    if sources.has_training_set(data):
        splits = sources.find(data)
        train = splits.pop("train")
        column = pair_files.lone_column(train, data)
        return _found(train.location, column, data, splits) if column else None
    if _has_pairs_among_its_training_files(data):
        return None
    name = str(beir.corpus_of(path)) if path.is_dir() and beir.is_named_by(path) else data.path
    splits = sources.named(data)
    scored = {files.absolute(source.location) for source in splits.values()}
    listed = [
        item.path
        for source in corpus_sources.open_sources(name, Reading(data.layout, data.encoding))
        for item in source.items
        if type(item) is corpus_sources.File
    ]
    if inside := [file for file in listed if files.absolute(file) in scored]:
        raise UserError(f"{inside[0]} is to be scored, and would be trained on too. Move it out of {data.path}.")
    table = next((source for source in map(TableSource, map(str, listed)) if source.format), None)
    column = pair_files.lone_column(table, data) if table else data.text
    if not column:
        raise UserError(f"{table} holds pairs. To train on those, name it with --config.data.train=FILE.")
    return _found(name, column, data, splits)


def _has_pairs_among_its_training_files(data: ReadOptions) -> bool:
    try:
        return not pair_files.lone_column(sources.find(data, has_begun=True)["train"], data)
    except UserError:  # No one file is the training set.
        return False


def _found(name: str, column: str, data: ReadOptions, splits: dict[str, TableSource]) -> CorpusFiles:
    for key in ("columns", "header_row", "sheet"):
        if getattr(data, key):
            raise UserError(
                f"data.{key} is not for a corpus. Save the documents in a file whose first row is its header."
            )
    return CorpusFiles(name, Reading(data.layout, data.encoding, column), splits)


@dataclasses.dataclass(frozen=True)
class StoredCorpus:
    tokens: Sequence[SourceTokens]
    fingerprint: str
    room: int  # The most tokens in a passage.

    @classmethod
    def open(cls, found: CorpusFiles, folder: files.Path, tokenizer: Tokenizer, room: int) -> "StoredCorpus":
        """Tokenises whatever the store in `folder` lacks. All hosts call it."""
        listed = corpus_sources.open_sources(found.name, found.reading)
        if listed[0].holds_records():
            raise UserError(f"{found.name} holds masked pre-training records. An embedder needs the text itself.")
        fingerprints = store.fingerprints(folder, listed)
        tokens = [
            store.ensure(folder, source, fingerprint, tokenizer).with_checked_reads([folder])
            for source, fingerprint in zip(listed, fingerprints, strict=True)
        ]
        return cls(tokens, "-".join(fingerprints), min(room, PASSAGE_TOKENS))

    @property
    def is_one_pool(self) -> bool:
        return self._chunk_starts[-1] <= POOL_CHUNKS

    @functools.cached_property
    def sample(self) -> list[StoredPassage]:
        """The distinct passages of one pool, in a random order that no seed changes."""
        distinct = list({passage.key: passage for passage in self._read_pool(0, seed=0)}.values())
        return [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]

    @property
    def size(self) -> int:
        """Returns about how many passages there are."""
        return round(len(self.sample) * max(self._chunk_starts[-1] / POOL_CHUNKS, 1))

    def pool(self, number: int, seed: int) -> list[StoredPassage]:
        return self.sample if self.is_one_pool else self._read_pool(number, seed)

    @functools.cached_property
    def _chunk_starts(self) -> list[int]:
        """The number of each source's first chunk, and then the number of chunks."""
        return [0, *itertools.accumulate(math.ceil(len(source) / CHUNK_TOKENS) for source in self.tokens)]

    def _read_pool(self, number: int, seed: int) -> list[StoredPassage]:
        """Successive pools go through one shuffle of all the chunks after another."""
        count = self._chunk_starts[-1]
        size = min(POOL_CHUNKS, count)
        shuffle = functools.cache(lambda epoch: np.random.default_rng([seed, epoch]).permutation(count))
        chunks = (shuffle(place // count)[place % count] for place in range(number * size, (number + 1) * size))
        return [passage for chunk in chunks for passage in self._passages(int(chunk))]

    def _passages(self, chunk: int) -> Iterator[StoredPassage]:
        index = int(np.searchsorted(self._chunk_starts, chunk, "right")) - 1
        source, start = self.tokens[index], (chunk - self._chunk_starts[index]) * CHUNK_TOKENS
        stored = source.read(start, start + CHUNK_TOKENS + 2 * shards.MAX_SENTENCE_TOKENS)
        own = stored[_edge(stored, 0) if start else 0 : _edge(stored, CHUNK_TOKENS)]
        return (passage for passage in cut(own, self.room) if len(passage.ids) >= _LEAST_TOKENS)


def cut(stored: np.ndarray, room: int) -> Iterator[StoredPassage]:
    """Cuts stored tokens, which begin at a marker, into passages: whole sentences of one document, where they fit."""
    markers = shards.markers(stored.dtype)
    places = np.flatnonzero(stored >= markers.sentence).tolist()
    sentences: list[np.ndarray] = []
    length, opens_document = 0, False

    def passage() -> StoredPassage:
        starts = (0, *itertools.accumulate(map(len, sentences[:-1])))
        return StoredPassage(np.concatenate(sentences), starts, opens_document)

    for place, end in itertools.pairwise([*places, len(stored)]):
        is_first = stored[place] == markers.document
        for start in range(place + 1, end, room):
            sentence = stored[start : min(start + room, end)]
            if sentences and (is_first or length + len(sentence) > room):
                yield passage()
                sentences, length = [], 0
            if not sentences:
                opens_document = bool(is_first)
            sentences.append(sentence)
            length, is_first = length + len(sentence), False
    if sentences:
        yield passage()


def _edge(stored: np.ndarray, place: int) -> int:
    """Returns where the chunk that is due at `place` begins: with a document if one is near, or else a sentence."""
    markers, ahead = shards.markers(stored.dtype), stored[place : place + shards.MAX_SENTENCE_TOKENS + 1]
    for least in (markers.document, markers.sentence):
        if (found := np.flatnonzero(ahead >= least)).size:
            return place + int(found[0])
    return len(stored)
