"""Reads one source's tokens from the store, on a disk or in a bucket, and never returns damaged ones.

A shard's record has a checksum of the whole shard, and training reads only small ranges of it. So the first run on a
store checks every shard, and keeps a checksum for each page: a few kilobytes of a shard. From then on a read is widened
to whole pages and checked against those, and no start has to go through the store again.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.data.corpus import indexes
from bertjax.data.corpus.shards import MANIFEST
from bertjax.errors import UserError
from bertjax.system import cache, files, hosts
from bertjax.system.bucket import BucketPath

_THREADS = 8
_SMALL_SOURCE_BYTES = 1 << 28  # On a disk, checking this much at every start takes a fraction of a second.
_SMALLEST_PAGE_BYTES = 1 << 12
_LARGEST_PAGE_BYTES = 1 << 16
_WANTED_PAGES = 1 << 12  # Pages grow, to keep the index small, only once a source has this many.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Pages:
    size: int  # Bytes. A shard's last page may have fewer.
    checksums: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Shard:
    file: files.Path
    crc32: int
    size: int  # Bytes.
    pages: _Pages | None = None  # Without them, a read is checked only for its length.

    def read(self, start: int, size: int) -> bytes | memoryview:
        if self.pages is None:
            return self._fetch(start, size)
        page_size = self.pages.size
        numbers = range(start // page_size, math.ceil((start + size) / page_size))
        return memoryview(self._read_pages(self.pages, numbers))[start % page_size :][:size]

    def content_if_sound(self) -> bytes | None:
        try:
            content = files.read_range(self.file, 0, self.size)
        except FileNotFoundError:
            return None
        return content if zlib.crc32(content) == self.crc32 else None

    def condemn(self) -> None:
        """Drops the shard's record, so that the next start writes it again."""
        with contextlib.suppress(OSError):  # The store may be read-only.
            (self.file.parent / MANIFEST).unlink(missing_ok=True)
            self.file.with_suffix(".json").unlink(missing_ok=True)

    def _read_pages(self, pages: _Pages, numbers: range) -> bytes:
        start = numbers.start * pages.size
        size = min(numbers.stop * pages.size, self.size) - start
        expected = pages.checksums[numbers.start : numbers.stop].tolist()
        cache_key = (self.crc32, start, size)
        if isinstance(self.file, BucketPath):
            copy = cache.recall(self.file, cache_key)
            if copy is not None and _page_checksums(copy, pages.size) == expected:
                return copy
        for _ in range(2):  # The fault may be the transfer's.
            content = self._fetch(start, size)
            if _page_checksums(content, pages.size) == expected:
                if isinstance(self.file, BucketPath):
                    cache.keep(self.file, cache_key, content)
                return content
        self.condemn()
        raise UserError(
            f"The shard {self.file} is damaged. Run the same command again: it rebuilds that shard, and resumes."
        )

    def _fetch(self, start: int, size: int) -> bytes:
        try:
            content = files.read_range(self.file, start, size)
        except FileNotFoundError:
            content = b""
        if len(content) != size:
            self.condemn()
            raise UserError(
                f"The shard {self.file} has been deleted or cut short. Run the same command again: it rebuilds the "
                "token store, and resumes."
            )
        return content


@dataclasses.dataclass(frozen=True)
class SourceTokens:
    """One source's tokens and markers. Reads go to the files, so memory does not grow with the corpus."""

    name: str
    manifest: dict[str, Any]
    shards: list[_Shard]
    starts: np.ndarray  # Of each shard in the sequence, and at the end its length.

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(self.manifest["dtype"])

    @property
    def is_remote(self) -> bool:
        return isinstance(self.shards[0].file, BucketPath)

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the content of any shard."""
        described = [self.dtype.str, [(shard.crc32, shard.size) for shard in self.shards]]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, len(self))
        width = self.dtype.itemsize
        content = bytearray()
        while start < stop:
            index = int(self.starts.searchsorted(start, "right")) - 1
            count = min(stop, int(self.starts[index + 1])) - start
            content += self.shards[index].read((start - int(self.starts[index])) * width, count * width)
            start += count
        return np.frombuffer(content, self.dtype)

    def with_checked_reads(self, index_folders: Sequence[files.Path]) -> "SourceTokens":
        """The same tokens, checked at every read, and cached if they are in a bucket. Every host must call this."""
        page_size = _page_size(len(self) * self.dtype.itemsize)

        def checksums_of(number: int) -> list[int]:
            shard = self.shards[number]
            return _page_checksums(_sound_content(shard), page_size)

        index = indexes.StoreIndex(
            kind="checksums-v1",
            identity=[self.identity, page_size],
            activity=f"Checking the tokens of {self.name}",
            entries=len(self.shards),
            compute=checksums_of,
            is_remote=self.is_remote,
        )
        page_counts = [math.ceil(shard.size / page_size) for shard in self.shards]
        by_shard = np.split(index.open(index_folders), np.cumsum(page_counts)[:-1])
        shards = [
            dataclasses.replace(shard, pages=_Pages(page_size, checksums))
            for shard, checksums in zip(self.shards, by_shard, strict=True)
        ]
        return dataclasses.replace(self, shards=shards)


def open_tokens(name: str, folder: files.Path, manifest: dict[str, Any]) -> SourceTokens:
    """Opens a source's stored tokens.

    Every host must call this. Only a small source on a disk is checked here: see `with_checked_reads`.
    """
    lengths = [record["tokens"] + record["sentences"] for record in manifest["shards"]]
    width = np.dtype(manifest["dtype"]).itemsize
    shards = [
        _Shard(folder / f"{record['name']}.tokens", record["crc32"], width * length)
        for record, length in zip(manifest["shards"], lengths, strict=True)
    ]
    size = width * sum(lengths)
    if not files.is_remote(folder) and size <= _SMALL_SOURCE_BYTES:
        hosts.each(lambda: _verify(shards[hosts.index() :: hosts.count()]))
    if files.is_remote(folder) and size > cache.limit():
        log.info(
            f"{folder} has {size / 1e9:,.1f} GB, more than this host's cache of {cache.limit() / 1e9:,.1f} GB "
            "(BERTJAX_CACHE_GB), so every epoch fetches it again."
        )
    return SourceTokens(name, manifest, shards, np.cumsum([0, *lengths]))


def _page_size(source_bytes: int) -> int:
    if source_bytes <= _LARGEST_PAGE_BYTES:  # One request brings it all.
        return _LARGEST_PAGE_BYTES
    return min(max(source_bytes // _WANTED_PAGES, _SMALLEST_PAGE_BYTES), _LARGEST_PAGE_BYTES)


def _page_checksums(content: bytes, page_size: int) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[start : start + page_size]) for start in range(0, len(view), page_size)]


def _sound_content(shard: _Shard) -> bytes:
    for _ in range(2):  # The fault may be the transfer's.
        if (content := shard.content_if_sound()) is not None:
            return content
    shard.condemn()
    raise UserError(f"The shard {shard.file} is missing, truncated or damaged. Run the command again to rebuild it.")


def _verify(shards: Sequence[_Shard]) -> None:
    """Checks all the shards before it raises, so that one more start rebuilds every damaged one."""

    def check(shard: _Shard) -> None:
        _sound_content(shard)

    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        checks = [threads.submit(check, shard) for shard in shards]
    for finished in checks:
        finished.result()
