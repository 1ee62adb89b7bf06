"""A fine-tuning run's batches. Packing decides where an item sits, and never which batch it is in.

Rows are planned without knowing the hardware, which only ever adds empty rows at the end. Dropout is keyed by row
and position, so a run gives the same result on any number of devices.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data import rows
from bertjax.data.rows import Layout
from bertjax.text.examples import Example

NO_TAG = -1  # The label of a token that is not trained on.
LENGTH_MULTIPLE = 16
_SAMPLED_BATCHES = 64
# Each batch shape costs a compilation, which on an accelerator is worth about this many steps.
_STEPS_PER_COMPILATION = 1000
_SAMPLED_COMPARISONS = 8
# Queries are much shorter than documents, so a row of them needs more slots than the mean length suggests.
_SHORT_PERCENTILE = 10


class Tags(NamedTuple):
    """The label of an item whose tokens each have a class."""

    by_token: np.ndarray  # [tokens, ...]: a class or its probability, or `NO_TAG`.


class Item(NamedTuple):
    """What `batch_size` counts: a text or pair, one window of a context, or a question with all its choices."""

    examples: tuple[Example, ...]  # Every item of a run has as many, unless they are a long text's windows.
    label: Any  # An int, a float, or a list or array of either; or else `Tags`.


class BatchPlan(NamedTuple):
    total: int  # The number of items in the whole run.
    batch_size: int
    seed: int
    width: int  # The model's hidden size, which says how much longer rows cost in attention.
    packing: bool = True
    layout: Layout | None = None  # That of other batches, whose compiled step these are to share.
    tokens_per_compilation: float | None = None  # What could be trained on in that time, if it is known.


def labelled_arrays(packed: Sequence[Sequence[Item]], count: int, layout: Layout) -> dict[str, np.ndarray]:
    """`rows.arrays` for each row's items, with the `labels` and `weights` that `Task.loss` describes.

    Here `layout.slots` counts items. An item's examples stay in one row, so that accumulation cannot part them.
    """
    sample = packed[0][0]
    examples = [[example for item in items for example in item.examples] for items in packed]
    batch = rows.arrays(examples, count, Layout(layout.length, layout.slots * len(sample.examples)))

    if isinstance(sample.label, Tags):
        dtype = np.float32 if sample.label.by_token.dtype.kind == "f" else np.int32
        labels = np.full((count, layout.length, *sample.label.by_token.shape[1:]), NO_TAG, dtype)
        for row, items in enumerate(packed):
            tags = np.concatenate([item.label.by_token for item in items])
            labels[row, : len(tags)] = tags
        return batch | {"labels": labels, "weights": (labels != NO_TAG).astype(np.float32)}
    return batch | label_arrays(packed, count, layout.slots)


def label_arrays(packed: Sequence[Sequence[Item]], count: int, slots: int) -> dict[str, np.ndarray]:
    """`labels` [count, slots, ...] and `weights` [count, slots], for items that have one label each."""
    first_label = np.asarray(packed[0][0].label)
    dtype = np.float32 if first_label.dtype.kind == "f" else np.int32
    labels = np.zeros((count, slots, *first_label.shape), dtype)
    weights = np.zeros((count, slots), np.float32)
    for row, items in enumerate(packed):
        labels[row, : len(items)] = [item.label for item in items]
        weights[row, : len(items)] = 1
    return {"labels": labels, "weights": weights}


class Batches:
    """`total` items, from one fresh shuffle after another. Only the last batch may be short."""

    rows_per_group = 1  # See `windows.WindowBatches`.

    def __init__(self, items: Sequence[Item], plan: BatchPlan):
        self._items, self._plan = items, plan
        self._sizes = np.array([sum(example.length for example in item.examples) for item in items])
        epochs = range(math.ceil(plan.total / len(items)))
        shuffles = [np.random.default_rng([plan.seed, epoch]).permutation(len(items)) for epoch in epochs]
        self._order = np.concatenate(shuffles)[: plan.total]
        self.steps = math.ceil(plan.total / plan.batch_size)
        self.layout = plan.layout or self._choose_layout()
        self._rows_needed = np.array([self._rows_in(step) for step in range(self.steps)])

    @property
    def tokens(self) -> int:
        """Counts the tokens of all the steps together, without padding."""
        return int(self._sizes[self._order].sum())

    def members(self, step: int) -> np.ndarray:
        """The indices of a step's items."""
        return self._order[step * self._plan.batch_size : (step + 1) * self._plan.batch_size]

    def row_counts(self, multiple: int) -> np.ndarray:
        """Returns each step's number of rows. There are as many different numbers as repay their compilations."""
        needed = self._rows_needed + -self._rows_needed % multiple
        counts = np.full(self.steps, needed.max())
        rows_per_compilation = _STEPS_PER_COMPILATION * needed.max()
        if self._plan.tokens_per_compilation:
            rows_per_compilation = self._plan.tokens_per_compilation / (self.rows_per_group * self.layout.length)
        while True:
            with_one_more = (
                np.where(needed <= count, np.minimum(counts, count), counts) for count in np.unique(needed)
            )
            fewest = min(with_one_more, key=np.sum)
            if counts.sum() - fewest.sum() <= rows_per_compilation:
                return counts
            counts = fewest

    def fill(self, multiple: int) -> float:
        """The share of the positions that hold real tokens."""
        positions = self.row_counts(multiple).sum() * self.rows_per_group * self.layout.length
        return float(self.tokens / positions)

    def from_step(self, start: int, multiple: int) -> Iterator[dict[str, np.ndarray]]:
        """The batches from step `start` on, each with a multiple of `multiple` rows."""
        counts = self.row_counts(multiple).tolist()
        for step in range(start, self.steps):
            items = [self._items[index] for index in self.members(step)]
            packed = [[items[index] for index in row.members] for row in self._pack(step, self.layout)]
            yield labelled_arrays(packed, counts[step], self.layout)

    def _choose_layout(self) -> Layout:
        sampled = [self._sizes[self.members(step)].tolist() for step in range(min(self.steps, _SAMPLED_BATCHES))]
        return self._cheapest_layout(self._sizes.max(), sampled, lambda length: self._slots(length, self._sizes.mean()))

    def _slots(self, length: int, typical_size: float) -> int:
        """Returns twice the number of items that a row typically holds."""
        return min(math.ceil(2 * length / typical_size), self._plan.batch_size)

    def _rows_in(self, step: int) -> int:
        return len(self._pack(step, self.layout))

    def _pack(self, step: int, layout: Layout) -> list[rows.PackedRow]:
        return rows.pack(self._sizes[self.members(step)].tolist(), lambda _: layout)

    def _cheapest_layout(self, longest: int, sampled: Sequence[Sequence[int]], slots: Callable[[int], int]) -> Layout:
        """Returns the layout that suits some batches' sizes. Longer rows leave fewer gaps, and cost more attention."""
        if not self._plan.packing:
            return Layout(rows.round_up(longest, LENGTH_MULTIPLE), slots=1)

        def cost(layout: Layout) -> float:
            count = max(len(rows.pack(sizes, lambda _: layout)) for sizes in sampled)
            return count * layout.length * (1 + layout.length / (3 * self._plan.width))

        lengths = sorted({rows.round_up(longest * scale, LENGTH_MULTIPLE) for scale in (1, 1.25, 1.5, 2)})
        return min((Layout(length, slots(length)) for length in lengths), key=cost)


class _Size(NamedTuple):
    """Of one step's batch, before anything is filled up."""

    rows: int
    tokens: int
    shapes: dict[str, tuple[int, ...]]  # Of the arrays for its loss.


class Comparison(NamedTuple):
    """What one batch runs through the model, and what its loss needs to know of it."""

    texts: dict[str, list[Example]]  # The batch gets an array by each of these names, with each example's slot.
    arrays: dict[str, np.ndarray]  # Indices are from 0 up, since all are filled up with -1.

    @property
    def examples(self) -> list[Example]:
        return [example for texts in self.texts.values() for example in texts]

    @property
    def lengths(self) -> list[int]:
        return [example.length for example in self.examples]


class ComparedBatches(Batches):
    """Batches for a loss that compares texts. They are packed wherever they fit, and the loss is told where each is."""

    def __init__(self, items: Sequence[Item], plan: BatchPlan, compare: Callable[[Sequence[Item]], Comparison]):
        self._compare = compare
        super().__init__(items, plan)

    @property
    def tokens(self) -> int:
        return sum(size.tokens for size in self._step_sizes)

    def from_step(self, start: int, multiple: int) -> Iterator[dict[str, np.ndarray]]:
        counts = self.row_counts(multiple).tolist()
        shapes = self._shapes(multiple)
        for step in range(start, self.steps):
            yield self._arrays(self._comparison(step), shapes, counts[step])

    def _arrays(self, comparison: Comparison, shapes: dict[str, tuple[int, ...]], count: int) -> dict[str, np.ndarray]:
        examples = comparison.examples
        packed = _pack(examples, self.layout)
        members = [[examples[index] for index in row.members] for row in packed]
        for_loss = comparison.arrays | _slots(comparison, packed)
        filled = {name: _filled_up(array, shapes[name]) for name, array in for_loss.items()}
        return rows.arrays(members, count, self.layout) | filled

    def _comparison(self, step: int) -> Comparison:
        return self._compare([self._items[index] for index in self.members(step)])

    @functools.cached_property
    def _step_sizes(self) -> list[_Size]:
        sizes = []
        for step in range(self.steps):
            comparison = self._comparison(step)
            examples = comparison.examples
            shapes: dict[str, tuple[int, ...]] = {name: (len(texts),) for name, texts in comparison.texts.items()}
            shapes |= {name: array.shape for name, array in comparison.arrays.items()}
            tokens = sum(example.length for example in examples)
            sizes.append(_Size(len(_pack(examples, self.layout)), tokens, shapes))
        return sizes

    def _rows_in(self, step: int) -> int:
        return self._step_sizes[step].rows

    def _shapes(self, multiple: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of a batch's arrays.

        Large enough for every step. Like the rows, each array is split over the devices by its first axis.
        """
        shapes = {}
        for name in self._step_sizes[0].shapes:
            first, *rest = np.max([size.shapes[name] for size in self._step_sizes], axis=0).tolist()
            shapes[name] = (rows.round_up(first, multiple), *rest)
        return shapes

    def _choose_layout(self) -> Layout:
        lengths = [example.length for item in self._items for example in item.examples]
        sampled = [self._comparison(step).lengths for step in range(min(self.steps, _SAMPLED_COMPARISONS))]
        return self._layout_for(max(lengths), lengths, sampled)

    def _layout_for(self, longest: int, lengths: Sequence[int], sampled: Sequence[Sequence[int]]) -> Layout:
        short = float(np.percentile(lengths, _SHORT_PERCENTILE))
        return self._cheapest_layout(longest, sampled, lambda length: math.ceil(length / short))


def _pack(examples: Sequence[Example], layout: Layout) -> list[rows.PackedRow]:
    return rows.pack([example.length for example in examples], lambda _: layout)


def _slots(comparison: Comparison, packed: Sequence[rows.PackedRow]) -> dict[str, np.ndarray]:
    """Returns for each group of texts the slot that each got, counted through all the rows."""
    ends = np.cumsum([len(texts) for texts in comparison.texts.values()])
    slots = np.zeros(ends[-1], int)
    for number, row in enumerate(packed):
        slots[row.members] = number * row.layout.slots + np.arange(len(row.members))
    return dict(zip(comparison.texts, np.split(slots, ends[:-1]), strict=True))


def _filled_up(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padding = [(0, wanted - size) for size, wanted in zip(array.shape, shape, strict=True)]
    return np.pad(array.astype(np.float32 if array.dtype.kind == "f" else np.int32), padding, constant_values=-1)
