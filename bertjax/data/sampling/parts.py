"""Cuts the store into parts: stretches of about equal size, which are the unit of reading and of hold-out.

A part starts at a document's start if one is near, and otherwise at a sentence's. So it holds several short documents
or some of a long one, and three novels shuffle as well as a million articles. Parts need no index.
"""

import bisect
import concurrent.futures
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import shards
from bertjax.data.corpus.stored_tokens import SourceTokens
from bertjax.data.sampling.examples import Documents
from bertjax.errors import UserError

PART_TOKENS = 4096
MAX_HELD_OUT = 64

# A request to a bucket mostly waits, so many are made at once. These threads start only when they get work.
_requests = concurrent.futures.ThreadPoolExecutor(64, thread_name_prefix="store-request")


class Part(NamedTuple):
    source: int
    number: int  # Among that source's parts, from 0.


class _Neighbours(NamedTuple):
    """The parts of a source that are numbered from `first` to before `stop`."""

    source: int
    first: int
    stop: int


class Parts:
    def __init__(self, sources: Sequence[SourceTokens], held_out: float):
        """`held_out` is the share kept for evaluation: at least two parts, at most `MAX_HELD_OUT`, or 0 for none."""
        self.sources = sources
        tokens = sum(map(len, sources))
        self.size = min(PART_TOKENS, max(tokens // 32, min(256, tokens // 6), 8))  # A small corpus gets small parts.
        self._markers = shards.markers(sources[0].dtype)  # One tokenizer made them all, so they have one type.
        self._counts = [max(len(source) // self.size, 1) for source in sources]

        total = sum(self._counts)
        held_count = min(max(round(held_out * total), 2), MAX_HELD_OUT) if held_out else 0
        if total <= held_count:
            raise UserError(f"The corpus is too small to hold text out for evaluation: about {tokens} tokens in all.")
        self.held_out = _evenly_spaced(held_count, self._counts)
        self._held_out_numbers: list[list[int]] = [[] for _ in sources]
        self.training_counts = list(self._counts)
        for part in self.held_out:
            self._held_out_numbers[part.source].append(part.number)
            self.training_counts[part.source] -= 1

    @property
    def is_remote(self) -> bool:
        return self.sources[0].is_remote  # They are all in one store.

    def identity(self, source: int) -> list[object]:
        """Returns all that decides what text a source's training parts hold."""
        return [self.sources[source].identity, self.size, self._held_out_numbers[source]]

    def training_part(self, source: int, ordinal: int) -> Part:
        """A source's part, counting only those that are not held out."""
        number = ordinal
        for held_out in self._held_out_numbers[source]:
            if held_out <= number:
                number += 1
        return Part(source, number)

    def training_section(self, source: int, first: int, stop: int) -> list[Part]:
        """The training parts with the ordinals from `first` to before `stop`."""
        numbers = range(self.training_part(source, first).number, self.training_part(source, stop).number)
        held_out = set(self._held_out_numbers[source])
        return [Part(source, number) for number in numbers if number not in held_out]

    @functools.cached_property
    def held_out_text(self) -> Documents:
        return self.read([part] for part in self.held_out)

    def read(self, sections: Iterable[Sequence[Part]]) -> Documents:
        """The text of some sections. A section is one part, or a few of one source in their order.

        Inside a section, a document carries on from one part into its neighbour.
        """
        reads = [neighbours for section in sections for neighbours in _merged(section)]
        if self.is_remote:
            arrays = list(_requests.map(self._read_stored, reads))
        else:
            arrays = [self._read_stored(neighbours) for neighbours in reads]
        stored = np.concatenate([np.zeros(0, self.sources[0].dtype), *arrays])

        # Every read begins with a marker, and opens a document whichever marker that is.
        sentence_marker, document_marker = self._markers
        read_starts = np.cumsum([0, *map(len, arrays)])
        stored[read_starts[read_starts < len(stored)]] = document_marker

        is_marker = stored >= sentence_marker
        tokens = stored[~is_marker]
        markers = np.flatnonzero(is_marker)  # Where each sentence's is.
        sentence_starts = markers - np.arange(len(markers))
        document_edges = np.append(np.flatnonzero(stored[markers] == document_marker), len(markers))
        return Documents(
            tokens=tokens,
            sentences=np.append(sentence_starts, len(tokens)),
            documents=np.column_stack([document_edges[:-1], document_edges[1:]]),
        )

    def _read_stored(self, parts: _Neighbours) -> np.ndarray:
        """What the store holds for these parts, markers included."""
        source = self.sources[parts.source]
        if parts.stop == self._counts[parts.source]:
            stored = source.read(parts.first * self.size, len(source))
            return stored[self._boundary(stored, 0) :]
        # The last part ends where the next begins, which is only found by reading into that one.
        beyond = max(self.size // 2, shards.MAX_SENTENCE_TOKENS + 1)
        stored = source.read(parts.first * self.size, parts.stop * self.size + beyond)
        return stored[self._boundary(stored, 0) : self._boundary(stored, (parts.stop - parts.first) * self.size)]

    def _boundary(self, stored: np.ndarray, earliest: int) -> int:
        """Returns where a part starts: at the next document if that is near, or else at the next sentence."""
        sentence_marker, document_marker = self._markers
        ahead = stored[earliest:]
        found = np.flatnonzero(ahead[: self.size // 2] == document_marker)
        if not found.size:
            found = np.flatnonzero(ahead[: shards.MAX_SENTENCE_TOKENS + 1] >= sentence_marker)
        return earliest + int(found[0]) if found.size else len(stored)


def _evenly_spaced(wanted: int, counts: Sequence[int]) -> list[Part]:
    """The middle part of each of `wanted` equal shares of the corpus. `counts` has each source's number of parts."""
    source_starts = [0, *itertools.accumulate(counts)]
    chosen = []
    for share in range(wanted):
        middle = (2 * share + 1) * sum(counts) // (2 * wanted)
        source = bisect.bisect(source_starts, middle) - 1
        chosen.append(Part(source, middle - source_starts[source]))
    return chosen


def _merged(section: Sequence[Part]) -> list[_Neighbours]:
    """A section's parts, with neighbours as one. A held-out part leaves a gap."""
    merged: list[_Neighbours] = []
    for part in section:
        first = part.number
        if merged and merged[-1].stop == part.number:
            first = merged.pop().first
        merged.append(_Neighbours(part.source, first, part.number + 1))
    return merged
