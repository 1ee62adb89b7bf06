"""The array operations that masking is written in, so that one definition runs in NumPy and as a TensorFlow graph.

Arrays are flat, and hold int32 or booleans unless a function says otherwise. Arithmetic and comparisons are Python's
operators. Every operation is exact, so both give the same bytes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Array = Any  # NumPy's or TensorFlow's.
State = TypeVar("State", bound=tuple)
NOISE_BITS = 32

# SplitMix64's constants.
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_SHIFTS_AND_FACTORS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


class Arrays:
    """In NumPy. `masking_graph` overrides the first group of methods; the second is built from those."""

    def cast(self, values: Array, dtype: type) -> Array:
        return np.asarray(values, dtype)

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return values.reshape(shape)

    def size(self, values: Array) -> Array:
        return len(values)

    def arange(self, count: Array) -> Array:
        return np.arange(count, dtype=np.int32)

    def take(self, values: Array, indices: Array) -> Array:
        return values.take(indices)

    def nonzero(self, is_wanted: Array) -> Array:
        return np.flatnonzero(is_wanted).astype(np.int32)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)

    def minimum(self, first: Array, second: Array) -> Array:
        return np.minimum(first, second)

    def shift_right(self, values: Array, bits: int) -> Array:
        return values >> bits

    def roll(self, values: Array, places: int) -> Array:
        return np.roll(values, places)

    def edges(self, sizes: Array) -> Array:
        """Returns where each item starts if they are laid end to end, and at the end their total."""
        return np.cumsum(np.insert(sizes, 0, 0), dtype=np.int32)

    def add_up(self, values: Array, groups: Array, group_count: Array) -> Array:
        """The sum of the values in each group."""
        return np.bincount(groups, values, minlength=group_count).astype(np.int32)

    def count_below(self, ascending: Array, limits: Array) -> Array:
        """How many of the values are below each limit."""
        return np.searchsorted(ascending, limits).astype(np.int32)

    def least(self, values: Array, groups: Array, group_count: Array) -> Array:
        """The least value in each group."""
        result = np.full(group_count, np.iinfo(np.int32).max, np.int32)
        np.minimum.at(result, groups, values)
        return result

    def zeros(self, count: Array, dtype: type) -> Array:
        return np.zeros(count, dtype)

    def repeat_while(self, goes_on: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
        while goes_on(state):
            state = step(state)
        return state

    # Built from the above.

    def count(self, groups: Array, group_count: Array) -> Array:
        """How often each number below `group_count` occurs."""
        return self.add_up(self.zeros(self.size(groups), np.int32) + 1, groups, group_count)

    def spread(self, sizes: Array) -> tuple[Array, Array]:
        """Returns, for items laid end to end, the item that each place is in and its index within that item."""
        edges = self.edges(sizes)
        ending_here = self.count(edges[1:], edges[-1] + 1)
        item = self.edges(ending_here)[1:-1]
        return item, self.arange(edges[-1]) - self.take(edges, item)

    def derive(self, keys: Array, numbers: Array) -> Array:
        """A random uint64 key from each key and number, which may be -1 or more."""
        mixed = self.cast(keys, np.uint64) + self.cast(numbers + 2, np.uint64) * _STRIDE
        for bits, factor in _SHIFTS_AND_FACTORS:
            mixed = (mixed ^ self.shift_right(mixed, bits)) * factor
        return mixed ^ self.shift_right(mixed, 31)

    def two_noises(self, keys: Array, numbers: Array) -> tuple[Array, Array]:
        """Two random int64 of `NOISE_BITS` bits from each key and number."""
        both = self.derive(keys, numbers)
        high = self.cast(self.shift_right(both, NOISE_BITS), np.int64)
        return high, self.cast(self.cast(both, np.uint32), np.int64)

    def below(self, noise: Array, limits: Array) -> Array:
        """Noise as a uniform draw from 0 to before each limit."""
        return self.cast(self.shift_right(noise * self.cast(limits, np.int64), NOISE_BITS), np.int32)
