"""Items packed into rows. Packing decides where an item sits, and never which batch it is in.

Rows are planned without knowing the hardware, which only ever adds empty rows at the end. Dropout is keyed by row
and position, so a run gives the same result on any number of devices.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.tasks.base import Item

Rows = list[list[int]]  # For each row, the indices of its items.

_LENGTH_MULTIPLE = 16
_SAMPLED_BATCHES = 64
# A second batch shape costs a second compilation, which is worth about this many steps.
_STEPS_PER_COMPILATION = 1000


class Layout(NamedTuple):
    length: int
    slots: int  # The most items in a row.


def size(item: Item) -> int:
    return sum(len(tokens.ids) for tokens in item.inputs)


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def pack(sizes: Sequence[int], layout: Layout) -> Rows:
    """First fit, from the longest to the shortest."""
    rows: Rows = []
    room: list[int] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        row = next((row for row, left in enumerate(room) if left >= sizes[index]), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(layout.length)
        rows[row].append(index)
        room[row] = room[row] - sizes[index] if len(rows[row]) < layout.slots else 0
    return rows


def arrays(items: Sequence[Item], packed: Rows, rows: int, layout: Layout) -> dict[str, np.ndarray]:
    """The model's inputs. An item's inputs stay together in one row, so that accumulation cannot part them."""
    names = ("input_ids", "token_type_ids", "example_ids", "position_ids")
    ids, types, examples, positions = by_token = np.zeros((4, rows, layout.length), np.int32)
    firsts, lasts = np.zeros((2, rows, layout.slots * len(items[0].inputs)), np.int32)
    counting = np.arange(layout.length)
    for row, members in enumerate(packed):
        start = 0
        for slot, tokens in enumerate(tokens for index in members for tokens in items[index].inputs):
            end = start + len(tokens.ids)
            ids[row, start:end], examples[row, start:end] = tokens.ids, slot + 1
            types[row, start + tokens.first : end], positions[row, start:end] = 1, counting[: end - start]
            firsts[row, slot], lasts[row, slot], start = start, end - 1, end
    return dict(zip(names, by_token, strict=True)) | {"first_positions": firsts, "last_positions": lasts}


def labelled_arrays(items: Sequence[Item], packed: Rows, rows: int, layout: Layout) -> dict[str, np.ndarray]:
    """`arrays`, with `labels` and `weights`: [rows, length] for tags, and otherwise [rows, slots, ...]."""
    batch = arrays(items, packed, rows, layout)
    sample = items[0].label
    if isinstance(sample, np.ndarray):
        labels = np.full((rows, layout.length), -1, np.int32)
        for row, members in enumerate(packed):
            tags = np.concatenate([items[index].label for index in members])
            labels[row, : len(tags)] = tags
        return batch | {"labels": labels, "weights": (labels >= 0).astype(np.float32)}
    labels = np.zeros((rows, layout.slots, *np.shape(sample)), np.float32 if isinstance(sample, float) else np.int32)
    weights = np.zeros((rows, layout.slots), np.float32)
    for row, members in enumerate(packed):
        labels[row, : len(members)], weights[row, : len(members)] = [items[index].label for index in members], 1
    return batch | {"labels": labels, "weights": weights}


class Stream:
    """A run's batches: `total` items, from one fresh shuffle after another. Only the last batch may be short."""

    def __init__(self, items: Sequence[Item], total: int, batch_size: int, seed: int, width: int, packing: bool = True):
        """`width` is the model's hidden size, which says how much longer rows cost in attention."""
        self._items, self._batch_size = items, batch_size
        self._sizes = np.array([size(item) for item in items])
        shuffles = (np.random.default_rng([seed, epoch]).permutation(len(items)) for epoch in itertools.count())
        self._order = np.concatenate(list(itertools.islice(shuffles, math.ceil(total / len(items)))))[:total]
        self.steps = math.ceil(total / batch_size)
        self.layout = (
            self._cheapest_layout(width) if packing else Layout(round_up(self._sizes.max(), _LENGTH_MULTIPLE), 1)
        )
        self._needed = np.array([len(self._pack(step, self.layout)) for step in range(self.steps)])

    def members(self, step: int) -> np.ndarray:
        return self._order[step * self._batch_size : (step + 1) * self._batch_size]

    def rows(self, multiple: int) -> np.ndarray:
        """Each step's number of rows: enough for any batch, or in a long run the fewer that most batches need."""
        needed = self._needed + -self._needed % multiple
        most = needed.max()
        saved = {rows: (needed <= rows).sum() * (1 - rows / most) for rows in np.unique(needed)}
        usual = max(saved, key=saved.__getitem__)
        return np.where((needed <= usual) & (saved[usual] > _STEPS_PER_COMPILATION), usual, most)

    def fill(self, multiple: int) -> float:
        """The share of the positions that hold real tokens."""
        return float(self._sizes[self._order].sum() / (self.rows(multiple).sum() * self.layout.length))

    def batches(self, start: int, multiple: int) -> Iterator[dict[str, np.ndarray]]:
        """The batches from step `start` on, each with a multiple of `multiple` rows."""
        for step, rows in enumerate(self.rows(multiple).tolist()[start:], start):
            items = [self._items[index] for index in self.members(step)]
            yield labelled_arrays(items, self._pack(step, self.layout), rows, self.layout)

    def _pack(self, step: int, layout: Layout) -> Rows:
        return pack(self._sizes[self.members(step)].tolist(), layout)

    def _cheapest_layout(self, width: int) -> Layout:
        """Longer rows leave fewer gaps, and attention over them costs more."""

        def cost(layout: Layout) -> float:
            rows = max(len(self._pack(step, layout)) for step in range(min(self.steps, _SAMPLED_BATCHES)))
            return rows * layout.length * (1 + layout.length / (3 * width))

        lengths = sorted({round_up(self._sizes.max() * scale, _LENGTH_MULTIPLE) for scale in (1, 1.25, 1.5, 2)})
        typical = self._sizes.mean()
        return min((Layout(n, min(math.ceil(2 * n / typical), self._batch_size)) for n in lengths), key=cost)
