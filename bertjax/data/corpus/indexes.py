"""Small tables about a token store that take a pass over it to make, and so are made once and kept.

Each is one file in the store's `index` folder, named by a hash of all that it depends on. A store that cannot be
written has them in the workdir instead. Any of them may be deleted: it is then made again.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import tqdm

from bertjax.system import files, hosts, workers

FOLDER = "index"
_FEWEST_REMOTE_THREADS = 16
_ENTRIES_AT_A_TIME = 4096  # Hosts exchange what they have computed through the coordinator, which suits small messages.
_SILENT_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class StoreIndex:
    kind: str  # With the version of its format.
    identity: object  # Plain data: all that the numbers depend on.
    activity: str  # What the progress bar says.
    entries: int
    compute: Callable[[int], list[int]]  # One entry's numbers, which fit 32 bits without a sign.
    is_remote: bool  # Whether `compute` waits for a bucket.

    def open(self, folders: Sequence[files.Path]) -> np.ndarray:
        """Returns all the entries' numbers, end to end. Every host must call this.

        They come from the first of `folders` that has them. Otherwise each host computes a share, and the first folder
        that can be written keeps the result.
        """
        digest = hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:16]
        candidates = [folder / f"{self.kind}-{digest}.npz" for folder in folders]
        found: list[np.ndarray] = []

        def find() -> bool:
            for file in candidates:
                if (numbers := _load(file)) is not None:
                    found.append(numbers)
                    return True
            return False

        if all(hosts.each(find)):
            return found[0]
        numbers = self._compute_all()
        hosts.first(lambda: _save(numbers, candidates))
        return numbers

    def _compute_all(self) -> np.ndarray:
        thread_count = max(workers.cores(), _FEWEST_REMOTE_THREADS if self.is_remote else 1)
        threads = concurrent.futures.ThreadPoolExecutor(thread_count)
        bar = tqdm.tqdm(
            desc=self.activity,
            total=self.entries,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=_SILENT_SECONDS,
            mininterval=1,
            disable=hosts.index() > 0,
        )

        def own_share(entries: range) -> list[list[int]]:
            computed = []
            for numbers in threads.map(self.compute, entries[hosts.index() :: hosts.count()]):
                computed.append(numbers)
                bar.update(min(hosts.count(), self.entries - bar.n))
            return computed

        by_entry = [np.zeros(0, np.uint32)]
        try:
            for first in range(0, self.entries, _ENTRIES_AT_A_TIME):
                entries = range(first, min(first + _ENTRIES_AT_A_TIME, self.entries))
                by_host = hosts.each(functools.partial(own_share, entries))
                for index in range(len(entries)):
                    in_share, host = divmod(index, hosts.count())
                    by_entry.append(np.array(by_host[host][in_share], np.uint32))
        finally:
            threads.shutdown(cancel_futures=True)
            bar.close()
        return np.concatenate(by_entry)


def _load(file: files.Path) -> np.ndarray | None:
    """Returns a stored index, or None if it is missing or damaged. A ZIP archive has a checksum of its own."""
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return np.load(io.BytesIO(archive.read("numbers.npy")))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError):
        return None


def _save(numbers: np.ndarray, candidates: Sequence[files.Path]) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, numbers=numbers)
    for file in candidates:
        if files.is_writable(file.parent.parent) and files.is_writable(file.parent):
            files.write_bytes(file, content.getvalue())
            return
