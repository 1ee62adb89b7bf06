"""Writes a source's shards: on every core, a share on each host, and continuing where an earlier try stopped.

A group is a few consecutive files, which one thread reads. Its text is cut into blocks, which are encoded one to a
thread, and consecutive blocks make a shard, which is one file of the store. All three go by size alone, so they are
the same on any machine. A shard counts once its record, `GROUP-SHARD.json`, exists.
"""

import collections
import concurrent.futures
import dataclasses
import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tqdm

from bertjax.data.corpus import shard_format
from bertjax.data.corpus.encoding import Block, EncodedBlock, block_encoder
from bertjax.data.corpus.layouts import BREAK
from bertjax.data.corpus.sources import Readable, Source, text_size
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer

GROUP_BYTES = 1 << 22
BLOCK_CHARACTERS = 1 << 19
BLOCKS_PER_SHARD = 32

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MOST_READERS = 8


@dataclasses.dataclass(frozen=True)
class _Group:
    number: int
    items: Sequence[Readable]
    text_size: int
    is_shared: bool  # All hosts read a group that is too large for one, and take turns at its shards.

    def is_read_here(self) -> bool:
        return self.is_shared or self.number % hosts.count() == hosts.index()

    def is_written_here(self, shard: int) -> bool:
        return not self.is_shared or (self.number + shard) % hosts.count() == hosts.index()


def write_shards(folder: files.Path, source: Source, tokenizer: Tokenizer) -> None:
    """Writes those of this host's shards that are missing."""
    groups = _groups_read_here(source)
    encode = block_encoder(tokenizer)
    readers = max(min(len(groups), _CORES // 2, _MOST_READERS), 1)
    threads_per_reader = max(_CORES // readers, 2)
    stop = threading.Event()
    bar = tqdm.tqdm(
        total=sum(group.text_size for group in groups),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        mininterval=1,
        disable=hosts.index() > 0,
    )

    def write_group(group: _Group) -> None:
        if _records(folder, group.number):
            bar.update(group.text_size)
            return
        encoded = encode(_blocks_to_write(folder, group, bar.update, stop), threads_per_reader)
        for shard, its_blocks in itertools.groupby(encoded, lambda each: each.block.shard):
            _write_shard(folder, _name(group.number, shard), its_blocks, tokenizer)

    with bar, concurrent.futures.ThreadPoolExecutor(readers) as threads:
        try:
            for finished in concurrent.futures.as_completed(threads.submit(write_group, group) for group in groups):
                finished.result()
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)


def list_shards(folder: files.Path, source: Source) -> list[dict[str, Any]]:
    """The records of all a source's shards, in order."""
    by_group = [_records(folder, number) for number in range(len(_grouped(source.items)))]
    if not all(by_group):
        raise OSError(f"Some shards in {folder} are missing. All hosts must share data.store.")
    return [record for records in by_group for record in records]


def _name(group: int, shard: int) -> str:
    return f"{group:05}-{shard:05}"


def _records(folder: files.Path, group: int) -> list[dict[str, Any]]:
    """The records of all a group's shards, or none while any is missing."""
    records: list[dict[str, Any]] = []
    while not (records and records[-1]["last"]):
        file = folder / f"{_name(group, len(records))}.json"
        if not file.exists():
            return []
        records.append(files.read_json(file))
    return records


def _grouped(items: Iterable[Readable]) -> list[list[Readable]]:
    groups: list[list[Readable]] = []
    size = 0
    for item in items:
        if not groups or size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += item.size
    return groups


def _groups_read_here(source: Source) -> list[_Group]:
    grouped = _grouped(source.items)
    sizes = [sum(map(text_size, items)) for items in grouped]
    size_per_host = sum(sizes) / hosts.count()
    groups = [
        _Group(number, items, size, is_shared=size > size_per_host)
        for number, (items, size) in enumerate(zip(grouped, sizes, strict=True))
    ]
    return [group for group in groups if group.is_read_here()]


def _blocks_to_write(
    folder: files.Path, group: _Group, show_progress: Callable[[int], Any], stop: threading.Event
) -> Iterator[Block]:
    """Reads all of a group, and yields the blocks of this host's missing shards."""
    unread = group.text_size  # An estimate, for a compressed file.
    for shard, its_blocks in itertools.groupby(_blocks(group.items), lambda block: block.shard):
        record = folder / f"{_name(group.number, shard)}.json"
        is_wanted = group.is_written_here(shard) and not record.exists()
        for block in its_blocks:
            if stop.is_set():
                raise InterruptedError
            progress = min(unread, BLOCK_CHARACTERS)
            show_progress(progress)
            unread -= progress
            if is_wanted:
                yield block
    show_progress(unread)


def _blocks(items: Sequence[Readable]) -> Iterator[Block]:
    block = Block(shard=0)
    blocks_done = characters = 0
    for item in items:
        layout = item.layout()
        block.layouts[layout] += 1
        opens_document = True
        for sentence in item.sentences(layout):
            if sentence == BREAK:
                opens_document = True
                continue
            if characters >= BLOCK_CHARACTERS:
                yield block
                blocks_done += 1
                block = Block(shard=blocks_done // BLOCKS_PER_SHARD)
                characters = 0
            block.sentences.append(sentence)
            block.opens_document.append(opens_document)
            characters += len(sentence)
            opens_document = False
    block.is_last = True
    yield block


def _write_shard(folder: files.Path, name: str, blocks: Iterable[EncodedBlock], tokenizer: Tokenizer) -> None:
    content = bytearray()
    counts: collections.Counter[str] = collections.Counter()
    layouts: collections.Counter[str] = collections.Counter()
    for encoded in blocks:
        stored, its_counts = _as_stored(encoded, tokenizer)
        content += stored.tobytes()
        counts.update(its_counts)
        layouts += encoded.block.layouts
    files.write_bytes(folder / f"{name}.tokens", bytes(content))
    record = {"name": name, "last": encoded.block.is_last, "crc32": zlib.crc32(content), "layouts": layouts, **counts}
    files.write_json(folder / f"{name}.json", record)


def _as_stored(encoded: EncodedBlock, tokenizer: Tokenizer) -> tuple[np.ndarray, dict[str, int]]:
    """A block's ids with a marker before each sentence, and its counts for the shard's record."""
    # A line may give no tokens. If it opens a document, the next sentence does so instead.
    has_tokens = encoded.lengths > 0
    document_numbers = np.cumsum(encoded.block.opens_document, dtype=int)[has_tokens]
    opens_document = np.diff(document_numbers, prepend=0) > 0
    lengths = encoded.lengths[has_tokens]
    starts = np.cumsum(lengths) - lengths

    longest = shard_format.MAX_SENTENCE_TOKENS
    cuts: list[int] = []  # Where the sentences that are too long are cut.
    for sentence in np.flatnonzero(lengths > longest):
        cuts += range(starts[sentence] + longest, starts[sentence] + lengths[sentence], longest)

    dtype = shard_format.token_dtype(tokenizer)
    sentence_marker, document_marker = shard_format.markers(dtype)
    places = np.concatenate([starts, np.array(cuts, int)])
    markers = np.full(len(places), sentence_marker, dtype)
    markers[np.flatnonzero(opens_document)] = document_marker

    starts_word = tokenizer.starts_word[encoded.ids]
    starts_word[starts] = True  # Where a leading space marks a word, a document's first has no mark.
    counts = {
        "sampled_words": encoded.sampled_words,
        "stripped_words": encoded.stripped_words,
        "documents": int(opens_document.sum()),
        "sentences": len(places),
        "tokens": len(encoded.ids),
        "words": int(starts_word.sum()),
        "unknown": int((encoded.ids == tokenizer.unk_id).sum()),
    }
    return np.insert(encoded.ids.astype(dtype), places, markers), counts
