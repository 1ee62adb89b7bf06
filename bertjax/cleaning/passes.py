"""The two passes over a corpus, on every core. Each leaves files for each part, so a killed one goes on from there.

The first screens and hashes the documents, and may be done in shares. The second writes those that the join left.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import gzip
import io
import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow.parquet
import tqdm

from bertjax.cleaning import copies, parts, rules
from bertjax.cleaning.copies import Repeats
from bertjax.cleaning.parts import CorpusPart
from bertjax.cleaning.quality import WebLimits
from bertjax.cleaning.report import Ledger
from bertjax.data.corpus import listing, store_writer
from bertjax.data.corpus.shards import read_object
from bertjax.data.corpus.store_writer import Group, Share
from bertjax.system import files, workers

WORK = ".work"
_QUICK_GZIP = 1

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """A part's name has the number of its group of files, and its own there. Its ledger is written after its data."""

    path: files.Path

    def screened(self, name: str) -> files.Path:
        return self.path / WORK / f"{name}.parquet"

    def kept(self, name: str) -> files.Path:
        return self.path / listing.CLEANED / f"{name}.jsonl.gz"

    def ledger(self, name: str, which_pass: int) -> files.Path:
        return self.path / WORK / f"{name}.{which_pass}.json"

    def listed(self, group: Group) -> files.Path:
        """The file that has the names of a group's parts, once any share has read the group to its end."""
        return self.path / WORK / f"group-{group.number}.json"

    def is_done(self, name: str, which_pass: int) -> bool:
        return read_object(self.ledger(name, which_pass)) is not None

    def screened_parts(self, groups: Iterable[Group]) -> list[str] | None:
        """Returns the names of these groups' parts, or None if any has not had the first pass."""
        names = []
        for group in groups:
            listed = read_object(self.listed(group))
            if listed is None or not all(self.is_done(name, 1) for name in listed["parts"]):
                return None
            names += listed["parts"]
        return names

    def read(self, name: str, columns: Sequence[str]) -> pyarrow.Table:
        with files.open_bytes(self.screened(name)) as stream:
            return pyarrow.parquet.ParquetFile(stream).read(columns, use_threads=False)


def screen(folder: OutputFolder, groups: Sequence[Group], first_rules: rules.Screen, share: Share) -> None:
    """Does the first pass over those of the share's parts that have not had it. Shares divide as `prepare`'s do."""
    total = sum(group.size for group in groups)
    portions = {group.number: store_writer.portions(group.start, group.size, total, share.count) for group in groups}
    own = [group for group in groups if share.index in portions[group.number] and not folder.screened_parts([group])]
    size = sum(group.size for group in own)

    def read(group: Group) -> None:
        names: list[str] = []
        unread = group.size
        turns = store_writer.turns(portions[group.number])
        for part, turn in zip(parts.parts_of(group.items, parts.size_for(total)), turns, strict=False):
            names.append(f"{group.number:05d}-{len(names):05d}")
            if turn == share.index and not folder.is_done(names[-1], 1):
                submit((names[-1], part))
            unread -= (progress := min(unread, sum(block.size for block in part.blocks)))
            bar.update(progress)
        bar.update(unread)
        files.write_json(folder.listed(group), {"parts": names})

    count = max(min(workers.cores(), size // parts.SMALLEST_BYTES), 1)
    readers = concurrent.futures.ThreadPoolExecutor(count // 2 + 1)
    try:
        with _bar("Reading", size) as bar, _crew(functools.partial(_screen_part, folder, first_rules), count) as submit:
            list(readers.map(read, own))
    finally:
        readers.shutdown(cancel_futures=True)


def write(folder: OutputFolder, names: Sequence[str], limits: WebLimits | None) -> Ledger:
    """Joins the parts' hashes, and does the second pass. Returns the ledger of both passes."""
    hashes = (folder.read(name, copies.SCHEMA.names) for name in names)
    scratch = None if files.is_remote(folder.path) else str(folder.path / WORK)
    work = functools.partial(_write_part, folder, limits)
    with (
        copies.join(hashes, scratch) as joined,
        _crew(work, min(workers.cores(), len(names))) as submit,
        _bar("Writing", len(names)) as bar,
    ):
        for number, name in enumerate(names):
            if not folder.is_done(name, 2):
                submit((name, joined.repeats_in(number)))
            bar.update()
    ledger = Ledger()
    for name in names:
        for which_pass in (1, 2):
            ledger.add(files.read_json(folder.ledger(name, which_pass)))
    return ledger


def _screen_part(folder: OutputFolder, screen: rules.Screen, job: tuple[str, CorpusPart]) -> list[str]:
    name, part = job
    documents, warnings = part.read()
    ledger, content = Ledger(), io.BytesIO()
    pyarrow.parquet.write_table(screen(documents, ledger), content, compression="lz4", use_dictionary=False)
    files.write_bytes(folder.screened(name), content.getvalue())
    files.write_json(folder.ledger(name, 1), vars(ledger))
    return warnings


def _write_part(folder: OutputFolder, limits: WebLimits | None, job: tuple[str, Repeats]) -> list[str]:
    name, repeats = job
    ledger = Ledger()
    documents = rules.kept_of(folder.read(name, ["text"])["text"].to_pylist(), repeats, limits, ledger)
    if content := "".join(json.dumps({"text": "\n".join(lines)}, ensure_ascii=False) + "\n" for lines in documents):
        files.write_bytes(folder.kept(name), gzip.compress(content.encode(), _QUICK_GZIP, mtime=0))
    files.write_json(folder.ledger(name, 2), vars(ledger))
    return []


@contextlib.contextmanager
def _crew(work: Callable[[Any], list[str]], count: int) -> Iterator[Callable[[Any], None]]:
    """Gives a function that hands a job to a worker once few are waiting. The warnings that jobs return are logged."""
    crew = workers.Workers(functools.partial(functools.partial, work), count)
    places = 2 * count
    room = threading.Semaphore(places)
    failures: list[BaseException] = []

    def note(done: concurrent.futures.Future[list[str]]) -> None:
        try:
            for warning in done.result():
                log.warning("%s", warning)
        except BaseException as error:
            failures.append(error)
        room.release()

    def wait_for_room() -> None:
        room.acquire()
        if failures:
            room.release()
            raise failures[0]

    def submit(job: Any) -> None:
        wait_for_room()
        crew.submit(job).add_done_callback(note)

    try:
        yield submit
        for _ in range(places):
            wait_for_room()
    finally:
        failures.append(concurrent.futures.CancelledError())  # Stops any reader that is still going.
        room.release()
        crew.close()


def _bar(doing: str, total: int) -> tqdm.tqdm:
    return tqdm.tqdm(total=total, desc=doing, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=1, delay=3)
