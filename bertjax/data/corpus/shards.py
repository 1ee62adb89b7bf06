"""The files of the token store. A shard holds little-endian token ids, with a marker before every sentence.

A shard counts once its record, `NAME.json`, exists. Several jobs may write here at once, even the same shard, since
they write the same bytes and each file appears whole.

A record also has a *sketch*, a few kilobytes that measure how much of a corpus is there twice. A sketch counts the
sentences whose hashes are smallest. Copies of a sentence have one hash, so they are all counted or none is, wherever
they are. The sketches of any parts therefore add up to that of the whole.
"""

import collections
import concurrent.futures
import contextlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.system import files
from bertjax.text.tokenizer import Tokenizer

MANIFEST = "manifest.json"  # Beside a source's shards. It lists them, and is written last.
MAX_SENTENCE_TOKENS = 256  # Longer ones are stored as several, so that truncating a pair loses little text.

ShardRecord = dict[str, Any]

# Earlier releases cut a group into shards at other places, and named them without a prefix. So a group that one of
# them finished is kept, but half of a group cannot be continued.
_PREFIX = "v2-"
_PREFIXES = ("", _PREFIX)
_SHARD_FILE = re.compile(rf"({_PREFIX})?\d+-\d+\.(json|tokens)")
_THREADS = 16
SKETCH_SIZE = 256
FEWEST_TOKENS = 10  # Shorter sentences, such as headings, repeat by themselves.

Sketch = dict[str, int]  # How often each hash occurs. Hashes are 16 hexadecimal digits, and so sort as numbers do.


class Tokenized(NamedTuple):
    content: bytes  # As a shard holds it.
    counts: dict[str, int]  # For the shard's record, as are the next two.
    layouts: collections.Counter[str]  # Of the files that start in it.
    sketch: Sketch
    warnings: list[str]


class Markers(NamedTuple):
    """The two largest values of the type."""

    sentence: int
    document: int  # In place of `sentence`, before a document's first.


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if len(tokenizer) <= 2**16 - 2 else "<u4")


def markers(dtype: np.dtype) -> Markers:
    largest = np.iinfo(dtype).max
    return Markers(sentence=largest - 1, document=largest)


class Contents(NamedTuple):
    records: list[ShardRecord]  # Of all the shards, in order.
    sketch: Sketch


class ShardFolder:
    """Knows the shards that were there when it was made."""

    def __init__(self, path: files.Path):
        self.path = path
        self._names = {file.stem for file in self._files() if file.suffix == ".json" and _is_of_a_shard(file)}

    def has_shard(self, group: int, shard: int) -> bool:
        return self._read(_name(group, shard)) is not None

    def has_group(self, group: int) -> bool:
        return bool(_whole_group(group, self._read))

    def contents(self, group_count: int) -> Contents | None:
        """Returns the contents of all the shards, or None while any is missing."""
        for group in range(group_count):  # Saves reading every record, each time that a share ends.
            if not any(_name(group, 0, prefix) in self._names for prefix in _PREFIXES):
                return None
        by_name: dict[str, ShardRecord] = {}
        sketch: Sketch = {}
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
            for record in filter(None, threads.map(self._read, self._names)):
                sketch = merged_sketches([sketch, record.pop("sketch", {})])
                by_name[record["name"]] = record
        by_group = [_whole_group(group, by_name.get) for group in range(group_count)]
        if not all(by_group):
            return None
        return Contents([record for records in by_group for record in records], sketch)

    def write_shard(self, group: int, shard: int, stretches: Sequence[Tokenized], is_last: bool) -> None:
        name = _name(group, shard)
        content = b"".join(stretch.content for stretch in stretches)
        counts: collections.Counter[str] = collections.Counter()
        layouts: collections.Counter[str] = collections.Counter()
        for stretch in stretches:
            counts.update(stretch.counts)
            layouts.update(stretch.layouts)
        record = {"name": name, "last": is_last, "crc32": zlib.crc32(content), "layouts": layouts, **counts}
        sketch = merged_sketches(stretch.sketch for stretch in stretches)
        with self._racing_the_clean_up():
            files.write_bytes(self.path / f"{name}.tokens", content)
            files.write_json(self.path / f"{name}.json", record | {"sketch": sketch})

    def finish(self, header: ShardRecord, contents: Contents) -> None:
        """Writes the manifest. Then removes what killed jobs left, and the shards that were written anew."""
        with self._racing_the_clean_up():
            files.write_json(self.path / MANIFEST, header | {"shards": contents.records, "sketch": contents.sketch})
        listed = {record["name"] for record in contents.records}
        for file in self._files():
            if file.name.endswith(".partial") or (_is_of_a_shard(file) and file.stem not in listed):
                file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _racing_the_clean_up(self) -> Iterator[None]:
        """A job that finishes the folder first removes another's half-written file, which nobody needs any more."""
        try:
            yield
        except FileNotFoundError:
            if not (self.path / MANIFEST).exists():
                raise

    def _files(self) -> list[files.Path]:
        return list(self.path.iterdir()) if self.path.exists() else []

    def _read(self, name: str) -> ShardRecord | None:
        return read_object(self.path / f"{name}.json") if name in self._names else None


def read_object(file: files.Path) -> ShardRecord | None:
    """Returns a shard's record, or None if the file is missing, empty or cut short."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def sketch_of(ids: np.ndarray, lengths: np.ndarray) -> Sketch:
    """Returns the hashes of a few sentences, which show repeats. `ids` has the sentences end to end."""
    lengths = lengths[lengths > 0]
    hashes = sentence_hashes(ids, lengths)[lengths >= FEWEST_TOKENS]
    distinct, counts = np.unique(hashes, return_counts=True)
    return {f"{value:016x}": int(count) for value, count in zip(distinct[:SKETCH_SIZE], counts, strict=False)}


def sentence_hashes(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns 64 bits for each sentence. `ids` has them end to end, and none is empty."""
    starts = np.cumsum(lengths) - lengths
    positions = np.arange(len(ids)) - np.repeat(starts, lengths)
    terms = _mixed((positions << 32 | ids).astype(np.uint64))
    return _mixed(np.add.reduceat(terms, starts))


def merged_sketches(sketches: Iterable[Sketch]) -> Sketch:
    total: Sketch = {}
    for sketch in sketches:
        counts = collections.Counter(total)
        counts.update(sketch)
        total = dict(sorted(counts.items())[:SKETCH_SIZE])
    return total


def _whole_group(group: int, record_named: Callable[[str], ShardRecord | None]) -> list[ShardRecord]:
    """The records of all a group's shards, or none while any is missing."""
    for prefix in _PREFIXES:
        records: list[ShardRecord] = []
        while record := record_named(_name(group, len(records), prefix)):
            records.append(record)
            if record["last"]:
                return records
    return []


def _is_of_a_shard(file: files.Path) -> bool:
    return _SHARD_FILE.fullmatch(file.name) is not None


def _name(group: int, shard: int, prefix: str = _PREFIX) -> str:
    return f"{prefix}{group:05}-{shard:05}"


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last step."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
