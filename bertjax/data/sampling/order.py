"""Which row of which window comes at each place of each lane. This is arithmetic on counts, and reads no text.

A lane is a fixed share of every batch's rows, such as rows 8 to 15. Its places are numbered from 0 through all the
steps. `Mixture` gives each place to a source, and that source's `Epochs` gives it a row.

The shuffles have no state: each is a function of its arguments, in any version of NumPy.
"""

import bisect
import functools
import hashlib
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_SHARE_UNITS = 1 << 36  # Shares are whole numbers of these, so that no rounding can depend on where a host starts.
_REMEMBERED_WINDOWS = 1 << 16  # Shuffled orders are kept for as many epochs as have this many windows in all.
_ROUNDS = 4


class Turns(NamedTuple):
    """The places that a source gets, in some stretch of a lane."""

    source: int
    earlier: int  # How many it has had in that lane before the stretch.
    places: np.ndarray  # Counted from the stretch's start.


class Mixture:
    """Spreads each source's rows evenly along every lane."""

    def __init__(self, row_shares: Sequence[float], lanes: int):
        self._units = {source: max(round(share * _SHARE_UNITS), 1) for source, share in enumerate(row_shares) if share}
        self._lanes = lanes

    def turns(self, lane: int, first: int, stop: int) -> Iterator[Turns]:
        """Deals out a lane's places from `first` to before `stop`. Each source takes its share of those still left."""
        places = np.arange(stop - first)
        units_left = sum(self._units.values())
        for source, units in self._units.items():
            if units == units_left:
                yield Turns(source, first, places)
                return
            # A source earns its units at each place, and takes the place if that brings it past a multiple of
            # `units_left`. Lanes begin with different amounts, so that a rare source does not come in all at once.
            head_start = units_left * (self._lanes - 1 - lane) // self._lanes
            earlier, saved = divmod(first * units + head_start, units_left)
            is_taken = np.diff((saved + units * np.arange(len(places) + 1)) // units_left) > 0
            yield Turns(source, earlier, places[is_taken])
            places = places[~is_taken]
            first -= earlier
            units_left -= units


class WindowRows(NamedTuple):
    """Consecutive rows of one window."""

    epoch: int
    window: int
    first: int
    stop: int


class _Shuffle(NamedTuple):
    windows: list[int]  # In an epoch's order.
    starts: list[int]  # The rows before each of them, and at the end all the rows.


class Epochs:
    """One source's rows, each once in every epoch.

    An epoch lays the windows' rows end to end, the windows in a new random order, and cuts that line into one stretch
    for each lane. The lanes take turns, so row number `n` of all that the source ever gives is in lane `n % lanes`.
    An epoch is a range of those numbers, and so all lanes finish it together.
    """

    def __init__(self, rows: np.ndarray, lanes: int, seed: Sequence[int]):
        """`rows` is [windows, drawings]: how many each drawing of each window has."""
        self._rows = rows
        self._lanes = lanes
        self._seed = tuple(seed)
        window_count, self._drawings = rows.shape
        self._windows = np.arange(window_count)
        self._first_drawings = (random_bits(self._windows, self._seed) % self._drawings).astype(np.int64)
        # The lengths of epochs repeat, once every window has had each of its drawings.
        lengths = [int(self._rows_by_window(epoch).sum()) for epoch in range(self._drawings)]
        self._starts = [0, *itertools.accumulate(lengths)]
        self._shuffle = functools.lru_cache(max(_REMEMBERED_WINDOWS // window_count, 2))(self._new_shuffle)

    def drawing(self, epoch: int, window: int) -> int:
        return (int(self._first_drawings[window]) + epoch) % self._drawings

    def done_after(self, rows: int) -> float:
        """How many epochs that many rows make."""
        epoch = self._epoch_of(rows)
        start, stop = self._start(epoch), self._start(epoch + 1)
        return epoch + (rows - start) / (stop - start)

    def locate(self, lane: int, first: int, stop: int) -> Iterator[WindowRows]:
        """What the source gives a lane at its turns from `first` to before `stop`, in order."""
        turn = first
        while turn < stop:
            epoch = self._epoch_of(turn * self._lanes + lane)
            epoch_start, epoch_stop = self._start(epoch), self._start(epoch + 1)
            stretch_start = self._in_earlier_lanes(epoch_stop, lane) - self._in_earlier_lanes(epoch_start, lane)
            in_line = stretch_start + turn - self._in_lane(epoch_start, lane)

            shuffle = self._shuffle(epoch)
            index = bisect.bisect(shuffle.starts, in_line) - 1
            in_window = in_line - shuffle.starts[index]
            left_in_window = shuffle.starts[index + 1] - in_line
            left_in_epoch = self._in_lane(epoch_stop, lane) - turn
            count = min(stop - turn, left_in_window, left_in_epoch)
            yield WindowRows(epoch, shuffle.windows[index], in_window, in_window + count)
            turn += count

    def _in_lane(self, rows: int, lane: int) -> int:
        """How many of the source's first `rows` rows are in this lane."""
        return (rows - lane + self._lanes - 1) // self._lanes

    def _in_earlier_lanes(self, rows: int, lane: int) -> int:
        """How many of the source's first `rows` rows are in the lanes before this one."""
        whole_rounds, rest = divmod(rows, self._lanes)
        return whole_rounds * lane + min(rest, lane)

    def _start(self, epoch: int) -> int:
        """The number of an epoch's first row."""
        cycles, rest = divmod(epoch, self._drawings)
        return cycles * self._starts[-1] + self._starts[rest]

    def _epoch_of(self, row: int) -> int:
        cycles, rest = divmod(row, self._starts[-1])
        return cycles * self._drawings + bisect.bisect(self._starts, rest) - 1

    def _rows_by_window(self, epoch: int) -> np.ndarray:
        return self._rows[self._windows, (self._first_drawings + epoch) % self._drawings]

    def _new_shuffle(self, epoch: int) -> _Shuffle:
        windows = permutation(len(self._windows), (*self._seed, epoch))
        ends = np.cumsum(self._rows_by_window(epoch)[windows])
        return _Shuffle(windows.tolist(), [0, *ends.tolist()])


def generator(seed: Sequence[int | str]) -> random.Random:
    return random.Random(_as_text(seed))


def random_bits(numbers: np.ndarray, seed: Sequence[int | str]) -> np.ndarray:
    """64 random bits for each number, as uint64: the outputs of SplitMix64 at those positions."""
    digest = hashlib.blake2b(_as_text(seed).encode(), digest_size=8).digest()
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.frombuffer(digest, "<u8")
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permutation(size: int, seed: Sequence[int | str]) -> np.ndarray:
    """The numbers below `size` in random order."""
    return np.argsort(random_bits(np.arange(size), seed))  # No two numbers get the same bits, so there are no ties.


def shuffled(position: int, size: int, seed: Sequence[int]) -> int:
    """The item at `position` of an endless order that visits `size` items once each epoch, differently each time."""
    epoch, index = divmod(position, size)
    key = repr([*seed, epoch])
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:  # The range that is permuted is up to four times too large, so step on until the index lands inside.
        index = _permuted(index, half_bits, key)
        if index < size:
            return index


def _as_text(seed: Sequence[int | str]) -> str:
    return " ".join(map(str, seed))  # `repr` would tell NumPy's integers from Python's.


def _permuted(index: int, half_bits: int, key: str) -> int:
    """A Feistel network: for each key, a permutation of the numbers that have twice `half_bits` bits."""
    low_bits = (1 << half_bits) - 1
    left, right = index >> half_bits, index & low_bits
    for turn in range(_ROUNDS):
        digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
        noise = int.from_bytes(digest, "little") & low_bits
        left, right = right, left ^ noise
    return left << half_bits | right
