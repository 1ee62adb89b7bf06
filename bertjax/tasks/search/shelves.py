"""An index of passages: their texts, their vectors, and for each word the passages that have it.

Passages are kept on *shelves* of some thousands, each an Arrow file that is mapped into memory and never changed.
`index.json` lists the shelves, and is replaced last. So a kill leaves the earlier index whole, and the next build finds
the vectors of every shelf that was finished.
"""

import collections
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy
import xxhash

from bertjax.data.corpus import listing
from bertjax.errors import UserError
from bertjax.system import files, lock, progress
from bertjax.tasks.search import ranking, searchers
from bertjax.tasks.search.documents import Passage

FORMAT_VERSION = 1
CONTENTS = "index.json"
_SHELF = "shelf-*.arrow"
_EMBEDDED_AT_ONCE = 512

Embed = Callable[[Sequence[str]], np.ndarray]

log = logging.getLogger(__name__)


class Shelf:
    """Some passages, with their vectors and the counts of their words.

    `words` has the words' hashes in order. The passages with word n, and how often each has it, are `holders` and
    `counts` from `word_starts[n]` to `word_starts[n + 1]`.
    """

    def __init__(self, table: Any):
        self.table = table  # One row, with a list in each column.
        self.size = len(self["keys"])

    @classmethod
    def of(cls, passages: Sequence[Passage], vectors: np.ndarray) -> "Shelf":
        import pyarrow

        words = [searchers.bm25_words(passage.as_read) for passage in passages]
        hashes = {word: _hash(word) for word in set(itertools.chain.from_iterable(words))}
        distinct, places = np.unique(np.array(list(hashes.values()), np.uint64), return_inverse=True)
        counts = searchers.word_counts(words, dict(zip(hashes, places.tolist(), strict=True))).tocsc()
        columns = {
            "passages": [json.dumps(passage) for passage in passages],
            "keys": _keys(passages),
            "vectors": vectors.astype(np.float32).ravel(),
            "lengths": np.array(list(map(len, words)), np.int32),
            "words": distinct,
            "word_starts": counts.indptr.astype(np.int64),
            "holders": counts.indices.astype(np.int32),
            "counts": counts.data.astype(np.float32),
        }
        lists = {
            name: pyarrow.LargeListArray.from_arrays([0, len(values)], pyarrow.array(values))
            for name, values in columns.items()
        }
        return cls(pyarrow.table(lists))

    @classmethod
    def open(cls, file: files.Path) -> "Shelf":
        """Raises OSError or ValueError for a file that is lost or cut short."""
        import pyarrow

        with pyarrow.memory_map(str(file)) as mapped:
            return cls(pyarrow.ipc.open_file(mapped).read_all())

    def save(self, file: files.Path) -> None:
        import pyarrow

        with files.replacing(file) as stream, pyarrow.ipc.new_file(stream, self.table.schema) as writer:
            writer.write_table(self.table)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.table[name].chunk(0).values.to_numpy()

    @property
    def vectors(self) -> np.ndarray:
        return self["vectors"].reshape(self.size, -1)

    def passage(self, place: int) -> Passage:
        return Passage(*json.loads(self.table["passages"].chunk(0).values[place].as_py()))

    def counts_of(self, hashes: np.ndarray) -> "scipy.sparse.csr_array":
        """Returns [passages, words]: how often each has each of these."""
        words = self["words"]
        starts, ends = (self["word_starts"][np.searchsorted(words, hashes, side)] for side in ("left", "right"))
        chosen = np.concatenate([np.zeros(0, int), *map(np.arange, starts, ends)])
        arrays = self["counts"][chosen], self["holders"][chosen], np.append(0, np.cumsum(ends - starts))
        return scipy.sparse.csc_array(arrays, (self.size, len(hashes))).tocsr()


class Shelves:
    """A whole index. Its passages are numbered from 0, through all its shelves."""

    def __init__(self, shelves: Sequence[Shelf]):
        self._shelves = shelves
        self._firsts = np.cumsum([0, *(shelf.size for shelf in shelves)])
        self.size = int(self._firsts[-1])

    def passage(self, number: int) -> Passage:
        shelf = int(np.searchsorted(self._firsts, number, side="right")) - 1
        return self._shelves[shelf].passage(number - self._firsts[shelf])

    def by_vectors(self, queries: np.ndarray) -> ranking.Index:
        return ranking.Index(queries, (shelf.vectors for shelf in self._shelves))

    def by_words(self, queries: Sequence[str]) -> ranking.Index:
        """Returns what `searchers.bm25_index` would, without reading the passages."""
        words = [searchers.bm25_words(query) for query in queries]
        columns = {word: place for place, word in enumerate(dict.fromkeys(itertools.chain([""], *words)))}
        hashes = np.array(list(map(_hash, columns)), np.uint64)
        holders = np.zeros(len(columns))
        for shelf in self._shelves:
            sides = (shelf["word_starts"][np.searchsorted(shelf["words"], hashes, side)] for side in ("right", "left"))
            holders += np.subtract(*sides)
        weigh = functools.partial(searchers.bm25_weights, holders, self.size, self._total_length)
        blocks = (weigh(shelf.counts_of(hashes), shelf["lengths"]) for shelf in self._shelves)
        return ranking.Index(searchers.word_counts(words, columns), blocks)

    @functools.cached_property
    def _total_length(self) -> int:
        return sum(int(shelf["lengths"].sum()) for shelf in self._shelves)


def in_memory(passages: Iterable[Passage], embed: Embed) -> Shelves:
    return Shelves([Shelf.of(some, _vectors(some, embed, {})) for some in _by_shelf(passages)])


def in_folder(folder: files.Path, model: str, documents: str, passages: Iterable[Passage], embed: Embed) -> Shelves:
    """Returns the folder's index, after bringing it up to date. `model` and `documents` are their fingerprints."""
    if (found := _current(folder, model, documents)) is not None:
        return found
    with lock.hold(folder):
        contents = {"format_version": FORMAT_VERSION, "model": model, "documents": None, "shelves": []}
        if not (folder / CONTENTS).exists():
            files.write_json(folder / CONTENTS, contents)
        listing.mark_as_own(folder)
        earlier = _Earlier(folder)
        names, embedded = [], 0
        for some in _by_shelf(passages):
            names.append(_SHELF.replace("*", xxhash.xxh3_128_hexdigest(json.dumps(some).encode())))
            if folder / names[-1] not in earlier.files:
                known = earlier.vectors(_keys(some))
                Shelf.of(some, _vectors(some, embed, known)).save(folder / names[-1])
                embedded += len(some) - len(known)
        files.write_json(folder / CONTENTS, contents | {"documents": documents, "shelves": names})
        for file in [*folder.glob(_SHELF), *folder.glob(f".{_SHELF[:7]}.partial")]:
            if file.name not in names:
                file.unlink()
        found = Shelves([Shelf.open(folder / name) for name in names])
    log.info("%s has %s passages, of which %s were embedded now.", folder, f"{found.size:,}", f"{embedded:,}")
    return found


def _current(folder: files.Path, model: str, documents: str) -> Shelves | None:
    """Returns the folder's index if it is whole and of these documents. Refuses a folder that is not this model's."""
    if files.is_remote(folder) or folder.is_file():
        raise UserError(f"The index {folder} must be a folder on this machine.")
    if not (folder / CONTENTS).exists():
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UserError(f"{folder} holds files that are not an index's. Name a new or empty folder.")
        return None
    contents = files.read_json(folder / CONTENTS)
    if not isinstance(contents, dict) or not contents.keys() >= {"model", "documents", "shelves"}:
        raise UserError(f"{folder / CONTENTS} is not bertjax's. Name a new or empty folder for the index.")
    files.check_version(contents.get("format_version"), FORMAT_VERSION, folder / CONTENTS)
    if contents["model"] != model:
        raise UserError(f"{folder} is the index of another model, or of other weights. Name a new folder for this one.")
    if contents["documents"] != documents:
        return None
    try:
        return Shelves([Shelf.open(folder / name) for name in contents["shelves"]])
    except (OSError, ValueError):  # That shelf is made again.
        return None


class _Earlier:
    """The vectors that a folder has, by the keys of their texts. Only the keys stay in memory."""

    def __init__(self, folder: files.Path):
        self.files: dict[files.Path, int] = {}  # The size of each whole shelf.
        keys = [np.zeros(0, np.uint64)]
        for file in sorted(folder.glob(_SHELF)):
            try:
                keys.append(Shelf.open(file)["keys"].copy())
                self.files[file] = len(keys[-1])
            except (OSError, ValueError):
                log.warning("%s is damaged, and its passages are embedded again.", file)
        self._keys, self._numbers = np.unique(np.concatenate(keys), return_index=True)

    def vectors(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the vectors of those keys that are known, by their places in `keys`."""
        if not self.files:
            return {}
        nearest = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        firsts = np.cumsum([0, *self.files.values()])
        by_shelf: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for place in np.flatnonzero(self._keys[nearest] == keys).tolist():
            number = self._numbers[nearest[place]]
            shelf = int(np.searchsorted(firsts, number, side="right")) - 1
            by_shelf[shelf][place] = number - firsts[shelf]
        found: dict[int, np.ndarray] = {}
        for shelf, rows in by_shelf.items():
            found.update(zip(rows, Shelf.open(list(self.files)[shelf]).vectors[list(rows.values())], strict=True))
        return found


def _by_shelf(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    remaining, is_empty = iter(passages), True
    while some := list(itertools.islice(remaining, ranking.DOCUMENTS_AT_ONCE)):
        is_empty = False
        yield some
        if len(some) == ranking.DOCUMENTS_AT_ONCE:
            log.info("Indexed %s documents so far.", f"{some[-1].document + 1:,}")
    if is_empty:
        raise UserError("The documents have no text to search.")


def _vectors(passages: Sequence[Passage], embed: Embed, known: dict[int, np.ndarray]) -> np.ndarray:
    missing = [place for place in range(len(passages)) if place not in known]
    waiting, found = progress.logged(missing, "Embedding passages", len(missing)), dict(known)
    while places := list(itertools.islice(waiting, _EMBEDDED_AT_ONCE)):
        vectors = embed([passages[place].as_read for place in places])
        if not np.isfinite(vectors).all():
            raise UserError("The model's vectors are not finite. Its weights may have diverged.")
        found.update(zip(places, vectors, strict=True))
    return np.stack([found[place] for place in range(len(passages))])


def _keys(passages: Sequence[Passage]) -> np.ndarray:
    return np.array([_hash(passage.as_read) for passage in passages], np.uint64)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
