"""Writes a source's shards: on every core, a share on each host, and continuing where an earlier try stopped.

Files are taken in groups, and a group's text is cut into blocks and those into shards, all by size alone. A shard
counts once its record, `GROUP-SHARD.json`, exists.
"""

import collections
import concurrent.futures
import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tqdm

from bertjax.data.corpus import store
from bertjax.data.corpus.layouts import BREAK
from bertjax.data.corpus.sources import Item, Source, text_size
from bertjax.system import files, hosts
from bertjax.system.framework import tensorflow
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import graph as wordpiece
from bertjax.text.wordpiece import learner

GROUP_BYTES = 1 << 22
BLOCK_CHARACTERS = 1 << 19
BLOCKS_PER_SHARD = 32

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Block(NamedTuple):
    shard: int
    sentences: list[str]
    opens_document: list[bool]
    layouts: collections.Counter[str]  # Of the files that start in it.
    last: bool


def write_shards(folder: files.Path, source: Source, tokenizer: Tokenizer) -> None:
    groups, encode, stop = _groups(source), wordpiece.make_encoder(tokenizer), threading.Event()
    sizes = [sum(map(text_size, group)) for group in groups]
    # All hosts read a group that is too large for one, and take turns at its shards.
    shared = [size * hosts.count() > sum(sizes) for size in sizes]
    mine = [index for index in range(len(groups)) if shared[index] or index % hosts.count() == hosts.index()]
    readers = max(min(len(mine), _CORES // 2, 8), 1)

    def write_group(index: int, advance: Callable[[int], Any]) -> None:
        def wanted(shard: int) -> bool:
            turn = not shared[index] or (index + shard) % hosts.count() == hosts.index()
            return turn and not (folder / f"{_name(index, shard)}.json").exists()

        left = sizes[index]

        def blocks() -> Iterator[Block]:
            nonlocal left
            for shard, its_blocks in itertools.groupby(_blocks(groups[index]), lambda block: block.shard):
                is_wanted = wanted(shard)
                for block in its_blocks:
                    if stop.is_set():
                        raise InterruptedError
                    advance(done := min(left, BLOCK_CHARACTERS))
                    left -= done
                    if is_wanted:
                        yield block

        if not _records(folder, index):
            encoded = _encode(blocks(), encode, max(_CORES // readers, 2))
            for shard, parts in itertools.groupby(encoded, lambda part: part[0].shard):
                _write_shard(folder, _name(index, shard), parts, tokenizer)
        advance(left)

    total = sum(sizes[index] for index in mine)
    bar = tqdm.tqdm(
        total=total, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=1, disable=hosts.index() > 0
    )
    with bar, concurrent.futures.ThreadPoolExecutor(readers) as threads:
        try:
            for finished in concurrent.futures.as_completed(threads.submit(write_group, i, bar.update) for i in mine):
                finished.result()
        finally:
            stop.set()
            threads.shutdown(cancel_futures=True)


def list_shards(folder: files.Path, source: Source) -> list[dict[str, Any]]:
    groups = [_records(folder, index) for index in range(len(_groups(source)))]
    if not all(groups):
        raise OSError(f"Some shards in {folder} are missing. All hosts must share data.store.")
    return [record for records in groups for record in records]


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


def _groups(source: Source) -> list[list[Item]]:
    groups: list[list[Item]] = []
    size = GROUP_BYTES
    for item in source.items:
        if size >= GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += item.size
    return groups


def _blocks(group: Sequence[Item]) -> Iterator[Block]:
    block, count, size = Block(0, [], [], collections.Counter(), False), 0, 0
    for item in group:
        layout, opens = item.layout(), True
        block.layouts[layout] += 1
        for sentence in item.sentences(layout):
            if sentence == BREAK:
                opens = True
                continue
            if size >= BLOCK_CHARACTERS:
                yield block
                count, size = count + 1, 0
                block = Block(count // BLOCKS_PER_SHARD, [], [], collections.Counter(), False)
            block.sentences.append(sentence)
            block.opens_document.append(opens)
            size, opens = size + len(sentence), False
    yield block._replace(last=True)


def _encode(blocks: Iterator[Block], encode: Any, threads: int) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
    """Yields each block with its ids and its sentences' lengths, in order."""
    tf = tensorflow()
    waiting: collections.deque[Block] = collections.deque()
    failure: list[BaseException] = []

    def texts() -> Iterator[bytes]:
        try:
            for block in blocks:
                waiting.append(block)
                yield "\n".join(block.sentences).encode(errors="ignore")  # JSON can spell half a surrogate pair.
        except BaseException as error:  # tf.data would wrap it in a traceback of its own.
            failure.append(error)

    dataset = tf.data.Dataset.from_generator(texts, output_signature=tf.TensorSpec([], tf.string))
    dataset = dataset.map(lambda text: encode(tf.strings.split([text], "\n").values), num_parallel_calls=threads)
    for ids, lengths in dataset.as_numpy_iterator():
        block = waiting.popleft()
        yield block, ids, lengths[: len(block.sentences)]
    if failure:
        raise failure[0]


def _write_shard(
    folder: files.Path, name: str, parts: Iterator[tuple[Block, np.ndarray, np.ndarray]], tokenizer: Tokenizer
) -> None:
    dtype, counts, layouts = store.token_dtype(tokenizer), collections.Counter[str](), collections.Counter[str]()
    continues = np.array([piece.startswith("##") for piece in tokenizer.pieces])
    content = bytearray()
    for block, ids, lengths in parts:
        document = np.cumsum(block.opens_document, dtype=int)[lengths > 0]  # A line may give no tokens.
        lengths = lengths[lengths > 0]
        starts, opens = np.cumsum(lengths) - lengths, np.diff(document, prepend=0) > 0
        cuts = [
            range(starts[i], starts[i] + lengths[i], store.MAX_SENTENCE_TOKENS)[1:]
            for i in np.flatnonzero(lengths > store.MAX_SENTENCE_TOKENS)
        ]
        places = np.concatenate([starts, *cuts]).astype(int)
        kinds = np.array(store.markers(dtype), dtype)[np.pad(opens, (0, len(places) - len(opens))).astype(int)]
        content += np.insert(ids.astype(dtype), places, kinds).tobytes()
        sampled = " ".join(block.sentences[:: len(block.sentences) // 50 + 1])[:20_000]
        stripped, sampled_words = learner.count_stripped([sampled] * tokenizer.normalizer.strip_accents)
        counts.update(
            sampled_words=sampled_words,
            stripped_words=stripped,
            documents=int(opens.sum()),
            sentences=len(places),
            tokens=len(ids),
            words=int((~continues[ids]).sum()),
            unknown=int((ids == tokenizer.unk_id).sum()),
        )
        layouts += block.layouts
    files.write_bytes(folder / f"{name}.tokens", bytes(content))
    record = {"name": name, "last": block.last, "crc32": zlib.crc32(content), "layouts": layouts, **counts}
    files.write_json(folder / f"{name}.json", record)
