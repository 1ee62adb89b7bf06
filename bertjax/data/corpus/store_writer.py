"""Writes a source's shards: on every core, in shares, and continuing where an earlier try stopped.

A group is a few consecutive files. A reader thread cuts it into blocks, and hands them to worker processes in jobs of
about a block's size. A writer thread joins the results of consecutive jobs into a shard, which is one file of the
store. Groups, jobs and shards all go by size alone, so they are the same on any machine and in any number of shares.

Hosts or jobs can divide the work without talking to each other. The groups of files lie end to end, and each share
takes an equal length of that line. So a share reads few groups besides its own. The shares that a group reaches into
all read it, and take its shards in turn.
"""

import concurrent.futures
import dataclasses
import fractions
import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import tqdm

from bertjax.data.corpus import blocks, tokenize
from bertjax.data.corpus.blocks import Readable, TextBlock
from bertjax.data.corpus.shards import ShardFolder, Tokenized
from bertjax.errors import UserError
from bertjax.system import workers
from bertjax.text.tokenizer import Tokenizer

GROUP_BYTES = 1 << 22
JOBS_PER_SHARD = 16
BYTES_PER_WORKER = 1 << 21  # Less text than this is tokenised in the time that a worker takes to start.
_WORKERS_PER_READER = 2  # bzip2, the slowest to read, is about three times as fast as a worker.
_WORKERS_PER_WRITER = 8

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Group:
    number: int
    items: Sequence[Readable]
    start: int  # The size of all the text before it.
    size: int


def groups_of(items: Iterable[Readable]) -> list[Group]:
    grouped: list[list[Readable]] = []
    stored_size = 0
    for item in items:
        if not grouped or stored_size >= GROUP_BYTES:
            grouped.append([])
            stored_size = 0
        grouped[-1].append(item)
        stored_size += item.size

    groups = []
    start = 0
    for number, its_items in enumerate(grouped):
        size = max(sum(item.text_size for item in its_items), 1)
        groups.append(Group(number, its_items, start, size))
        start += size
    return groups


@dataclasses.dataclass(frozen=True)
class Share:
    index: int  # From 0.
    count: int

    @classmethod
    def parse(cls, text: str) -> "Share":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if match is None or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard {text} is not I/N with I from 0 to N-1. The first of four shares is 0/4.")
        return cls(index=int(match[1]), count=int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def write_shards(
    folder: ShardFolder, groups: Sequence[Group], tokenizer: Tokenizer, share: Share, show_progress: bool = True
) -> None:
    """Writes those of the share's shards that are missing."""
    total = sum(group.size for group in groups)
    to_read = []
    for group in groups:
        by_share = portions(group.start, group.size, total, share.count)
        if share.index in by_share and not folder.has_group(group.number):
            to_read.append((group, by_share))
    if not to_read:
        return

    size = sum(group.size for group, _ in to_read)
    worker_count = max(min(workers.cores(), size // BYTES_PER_WORKER), 1)
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm.tqdm(total=size, bar_format=bar_format, mininterval=1, disable=not show_progress) as bar:
        crew = _Crew(folder, tokenizer, worker_count, bar.update)
        try:
            for group, by_share in to_read:
                crew.start_reading(group, is_own=(turn == share.index for turn in turns(by_share)))
            crew.wait()
        finally:
            crew.stop()


class _Crew:
    """The readers, workers and writers. Only a few jobs and shards wait at a time, so memory stays level."""

    def __init__(self, folder: ShardFolder, tokenizer: Tokenizer, worker_count: int, advance: Callable[[int], Any]):
        self._folder = folder
        self._advance = advance
        reader_count = worker_count // _WORKERS_PER_READER + 1
        writer_count = worker_count // _WORKERS_PER_WRITER + 1
        self._readers = concurrent.futures.ThreadPoolExecutor(reader_count if worker_count > 1 else 1)
        self._workers = workers.Workers(functools.partial(tokenize.block_tokenizer, tokenizer), worker_count)
        self._writers = concurrent.futures.ThreadPoolExecutor(writer_count)
        self._room_for_jobs = threading.Semaphore(2 * worker_count)
        self._room_for_shards = threading.Semaphore(worker_count + 1)
        self._stopping = threading.Event()
        self._failures: list[BaseException] = []

    def start_reading(self, group: Group, is_own: Iterator[bool]) -> None:
        """Starts the workers on a group of files.

        `is_own` says of each of the group's shards in turn whether it is this share's.
        """
        self._readers.submit(self._unless_stopping, self._read, group, is_own)

    def wait(self) -> None:
        self._readers.shutdown()
        self._writers.shutdown()
        if self._failures:
            raise self._failures[0]

    def stop(self) -> None:
        self._stopping.set()
        self._workers.close()
        self._readers.shutdown()
        self._writers.shutdown()

    def _unless_stopping(self, task: Callable[..., None], *arguments: Any) -> None:
        """The first failure stops all the threads, and is the one that the user sees."""
        try:
            if not self._stopping.is_set():
                task(*arguments)
        except BaseException as error:
            self._failures.append(error)
            self._stopping.set()

    def _read(self, group: Group, is_own: Iterator[bool]) -> None:
        unread = group.size  # An estimate, for a compressed file.
        results: list[Future[Tokenized]] = []
        for number, job in enumerate(_jobs(group.items)):
            if self._stopping.is_set():
                return
            shard, place = divmod(number, JOBS_PER_SHARD)
            if place == 0:
                self._start_writing(group.number, shard - 1, results, is_last=False)
                results = []
                is_wanted = next(is_own) and not self._folder.has_shard(group.number, shard)
            if is_wanted:
                self._room_for_jobs.acquire()
                results.append(self._workers.submit(job))
                results[-1].add_done_callback(lambda _: self._room_for_jobs.release())
            progress = min(unread, sum(block.size for block in job))
            self._advance(progress)
            unread -= progress
        self._start_writing(group.number, shard, results, is_last=True)
        self._advance(unread)

    def _start_writing(self, group: int, shard: int, results: list[Future[Tokenized]], is_last: bool) -> None:
        if results:
            self._room_for_shards.acquire()
            written = self._writers.submit(self._unless_stopping, self._write, group, shard, results, is_last)
            written.add_done_callback(lambda _: self._room_for_shards.release())

    def _write(self, group: int, shard: int, results: list[Future[Tokenized]], is_last: bool) -> None:
        stretches = [result.result() for result in results]
        for warning in itertools.chain.from_iterable(stretch.warnings for stretch in stretches):
            log.warning("%s", warning)
        self._folder.write_shard(group, shard, stretches, is_last)


def portions(start: int, size: int, total: int, share_count: int) -> dict[int, int]:
    """How far a group that lies at `start` of `total` reaches into each share, by the share's index."""
    # On a line that is `share_count` times as long, each share's length is `total`, and no fractions arise.
    begin = start * share_count
    end = (start + size) * share_count
    return {
        share: min(end, (share + 1) * total) - max(begin, share * total)
        for share in range(begin // total, (end - 1) // total + 1)
    }


def turns(portion_of: dict[int, int]) -> Iterator[int]:
    """The share that takes each of a group's shards: the one that is furthest behind its portion."""
    taken = dict.fromkeys(portion_of, 0)
    while True:
        share = min(taken, key=lambda share: fractions.Fraction(2 * taken[share] + 1, portion_of[share]))
        taken[share] += 1
        yield share


def _jobs(items: Sequence[Readable]) -> Iterator[list[TextBlock]]:
    """The blocks, with small ones together. There is always a job, so that a group without text has a shard too."""
    job: list[TextBlock] = []
    size = 0
    has_yielded = False
    for item in items:
        for block in item.blocks():
            job.append(block)
            size += block.size
            if 2 * size >= blocks.BLOCK_BYTES:
                yield job
                job, size, has_yielded = [], 0, True
    if job or not has_yielded:
        yield job
