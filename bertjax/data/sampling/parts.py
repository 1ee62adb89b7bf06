"""Parts: stretches of the store of about equal size, which are the unit of shuffling and of hold-out.

A part starts at a document's start if one is near, and otherwise at a sentence's. So it holds several short documents
or a piece of a long one, and three novels shuffle as well as a million articles. Parts need no index.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from bertjax.data.corpus import store
from bertjax.data.sampling.examples import Documents
from bertjax.errors import UserError

PART_TOKENS = 4096
MAX_HELD_OUT = 64

Part = tuple[int, int]  # (source, index in it)


class Parts:
    def __init__(self, streams: Sequence[store.SourceTokens], held_out: float):
        """`held_out` is the share kept for evaluation: at least two parts, at most `MAX_HELD_OUT`, or 0 for none."""
        self.streams = streams
        total = sum(map(len, streams))
        self.size = min(PART_TOKENS, max(total // 32, min(256, total // 6), 8))  # A small corpus gets small parts.
        self._counts = [max(len(stream) // self.size, 1) for stream in streams]
        everything = sum(self._counts)
        held = min(max(round(held_out * everything), 2), MAX_HELD_OUT) if held_out else 0
        if everything <= held:
            raise UserError(f"The corpus is too small to hold text out for evaluation: about {total} tokens in all.")
        firsts = [0, *itertools.accumulate(self._counts)]
        spaced = [(2 * index + 1) * everything // (2 * held) for index in range(held)]
        self.held_out = [(source := bisect.bisect(firsts, at) - 1, at - firsts[source]) for at in spaced]
        self._skipped = [[index for owner, index in self.held_out if owner == source] for source in range(len(streams))]
        self.training_counts = [
            count - len(skipped) for count, skipped in zip(self._counts, self._skipped, strict=True)
        ]

    def training_part(self, source: int, ordinal: int) -> Part:
        for skipped in self._skipped[source]:
            ordinal += skipped <= ordinal
        return source, ordinal

    def read(self, runs: Iterable[Sequence[Part]]) -> Documents:
        """The text of some runs of parts. Inside a run, a document carries on from one part into its neighbour."""
        spans = []
        for run in runs:
            for _, neighbours in itertools.groupby(enumerate(run), lambda pair: pair[1][1] - pair[0]):
                parts = [part for _, part in neighbours]
                spans.append((parts[0][0], parts[0][1], parts[-1][1] + 1))
        pieces = [self._span(*span) for span in spans]
        stream = np.concatenate(pieces)
        sentence, document = store.markers(stream.dtype)
        marks = np.flatnonzero(stream >= sentence)
        piece_starts = np.cumsum([0, *map(len, pieces)])
        opens = np.flatnonzero((stream[marks] == document) | np.isin(marks, piece_starts))
        owners = np.searchsorted(piece_starts, marks[opens], "right") - 1
        offsets = marks[opens] - piece_starts[owners]
        return Documents(
            tokens=stream[stream < sentence],
            sentences=[*(marks - np.arange(len(marks))).tolist(), len(stream) - len(marks)],
            documents=list(itertools.pairwise([*opens.tolist(), len(marks)])),
            identities=[
                hash((spans[owner], offset)) for owner, offset in zip(owners.tolist(), offsets.tolist(), strict=True)
            ],
        )

    def _span(self, source: int, first: int, stop: int) -> np.ndarray:
        stream, reach = self.streams[source], self.size // 2
        text = stream.read(first * self.size, (stop + 1) * self.size + store.MAX_SENTENCE_TOKENS)
        sentence, document = store.markers(text.dtype)

        def boundary(at: int) -> int:
            found = np.flatnonzero(text[at : at + reach] == document)
            found = found if found.size else np.flatnonzero(text[at : at + store.MAX_SENTENCE_TOKENS + 1] >= sentence)
            return at + int(found[0]) if found.size else len(text)

        return text[boundary(0) : None if stop == self._counts[source] else boundary((stop - first) * self.size)]
