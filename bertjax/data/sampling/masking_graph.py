"""Masking as TensorFlow ops, which tf.data runs on many threads without the GIL."""

from collections.abc import Callable
from typing import Any

from bertjax.data.sampling.masking import Masking, mask_in
from bertjax.data.sampling.masking_arrays import Array, Arrays, State
from bertjax.system.runtime import tensorflow
from bertjax.text.tokenizer import Tokenizer

Tensors = dict[str, Any]


def masker(masking: Masking, tokenizer: Tokenizer, length: int, per_row: int) -> Callable[[Tensors, Any], Tensors]:
    """`masking.mask_with_keys` for a dataset's `map`, with the same results."""
    return lambda rows, keys: mask_in(_Graph(), rows, masking, tokenizer, keys, length, per_row)


class _Graph(Arrays):
    def __init__(self) -> None:
        self._tf = tensorflow()

    def cast(self, values: Array, dtype: type) -> Array:
        return self._tf.cast(values, dtype)

    def reshape(self, values: Array, shape: tuple[int, ...]) -> Array:
        return self._tf.reshape(values, shape)

    def size(self, values: Array) -> Array:
        return self._tf.size(values)

    def arange(self, count: Array) -> Array:
        return self._tf.range(count)

    def take(self, values: Array, indices: Array) -> Array:
        return self._tf.raw_ops.GatherNd(params=values, indices=indices[:, None])  # Faster than `gather` on numbers.

    def nonzero(self, is_wanted: Array) -> Array:
        return self._tf.cast(self._tf.reshape(self._tf.where(is_wanted), [-1]), self._tf.int32)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return self._tf.where(condition, if_true, if_false)

    def minimum(self, first: Array, second: Array) -> Array:
        return self._tf.minimum(first, second)

    def shift_right(self, values: Array, bits: int) -> Array:
        return self._tf.bitwise.right_shift(values, self._tf.constant(bits, values.dtype))

    def roll(self, values: Array, places: int) -> Array:
        return self._tf.concat([values[-places:], values[:-places]], axis=0)

    def edges(self, sizes: Array) -> Array:
        return self._tf.cumsum(self._tf.concat([[0], sizes], axis=0))

    def least(self, values: Array, groups: Array, group_count: Array) -> Array:
        return self._tf.math.unsorted_segment_min(values, groups, group_count)

    def zeros(self, count: Array, dtype: type) -> Array:
        return self._tf.zeros([count], dtype)

    def add_up(self, values: Array, groups: Array, group_count: Array) -> Array:
        # Not `bincount`, which fills a copy of its result for each of the host's cores.
        return self._tf.math.unsorted_segment_sum(values, groups, group_count)

    def count_below(self, ascending: Array, limits: Array) -> Array:
        return self._tf.searchsorted(ascending, limits)

    def repeat_while(self, goes_on: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
        any_length = self._tf.nest.map_structure(lambda _: self._tf.TensorShape([None]), state)
        (end,) = self._tf.while_loop(goes_on, lambda now: [step(now)], [state], shape_invariants=[any_length])
        return end
