"""Classifying a text that is longer than the model can read at once, under `task.long_text=windows`.

The text is cut into overlapping *windows*, each an example of its own. The model gives each window its logits, and
those are pooled into the text's. Training takes its loss after the pooling, so a window that says nothing about the
label is never taught to claim it.

Classes are pooled as log(mean(exp(logits))). That is a smooth maximum: one sure window outweighs many unsure ones, and
every window gets a gradient. A regression's scores are averaged. A text of one window keeps that window's logits.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bertjax.data import rows
from bertjax.data.rows import Layout
from bertjax.tasks.batches import LENGTH_MULTIPLE, Batches, BatchPlan, Item, label_arrays
from bertjax.tasks.task import Setup
from bertjax.text.examples import Example, lay_out

if TYPE_CHECKING:
    import jax


def cut(setup: Setup, text: str, text_pair: str | None = None) -> tuple[Example, ...]:
    """A text's windows. The last says how many pieces are in none of them.

    Of a pair, the windows move along the longer text. Each has the shorter one, in at most half of its room.
    """
    template, settings = setup.tokenizer.template, setup.settings
    first = setup.tokenizer.encode(text).ids
    second = None if text_pair is None else setup.tokenizer.encode(text_pair).ids
    whole = lay_out(template, first, second)
    if whole.length <= settings.max_length:
        return (whole,)

    first_moves = second is None or len(first) > len(second)
    moving, shorter = (first, second or []) if first_moves else (second or [], first)
    room = setup.room(is_pair=second is not None)
    fixed = shorter[: room // 2]
    width = room - len(fixed)
    step = min(settings.doc_stride, width)
    starts = range(0, max(len(moving) - width, 0) + step, step)[: settings.max_windows]

    windows = []
    for start in starts:
        stretch = moving[start : start + width]
        if second is None:
            windows.append(lay_out(template, stretch))
        elif first_moves:
            windows.append(lay_out(template, stretch, fixed))
        else:
            windows.append(lay_out(template, fixed, stretch))
    unread = len(moving[starts[-1] + width :]) + len(shorter) - len(fixed)
    windows[-1] = dataclasses.replace(windows[-1], dropped=unread)
    return tuple(windows)


def pool(logits: np.ndarray, are_scores: bool) -> np.ndarray:
    """[outputs], from one text's [windows, outputs]."""
    if len(logits) == 1:
        return logits[0]
    if are_scores:
        return logits.mean(axis=0)
    return np.logaddexp.reduce(logits, axis=0) - np.log(len(logits))


def pool_batch(logits: "jax.Array", owners: "jax.Array", are_scores: bool) -> "jax.Array":
    """`pool` in training: [groups, texts, outputs], from [groups, windows, outputs].

    `owners` [groups, windows] says which of its group's texts a window is from, and is -1 for an empty slot. There are
    as many places for texts as for windows, and those that no window names get zeros.
    """
    import jax
    import jax.numpy as jnp

    places = logits.shape[1]

    def one_group(logits: jax.Array, owners: jax.Array) -> jax.Array:
        counts = jax.ops.segment_sum(jnp.ones((places, 1)), owners, places)
        if are_scores:
            return jax.ops.segment_sum(logits, owners, places) / jnp.maximum(counts, 1)
        tops = jnp.where(counts > 0, jax.ops.segment_max(jax.lax.stop_gradient(logits), owners, places), 0)
        below_top = jnp.where(owners[:, None] >= 0, logits - tops[owners], 0)
        means = jax.ops.segment_sum(jnp.exp(below_top), owners, places) / jnp.maximum(counts, 1)
        return tops + jnp.log(jnp.where(counts > 0, means, 1))

    return jax.vmap(one_group)(logits, owners)


class WindowBatches(Batches):
    """Batches in which an item has as many examples as its text has windows.

    A text's loss needs all its windows, so they must meet on one device and in one micro-batch. One long row would do
    that, but attention costs the square of its length. So rows keep their length and come in *groups*, each with enough
    rows for the longest text. Arrays are [groups, rows, ...], and the step splits a batch only along its first axis.

    Wherever `Batches` counts rows, this counts groups. A batch also has `owners`, which `pool_batch` describes.
    """

    def __init__(self, items: Sequence[Item], plan: BatchPlan):
        self.rows_per_group = max(len(item.examples) for item in items)
        super().__init__(items, plan)

    def from_step(self, start: int, multiple: int) -> Iterator[dict[str, np.ndarray]]:
        counts = self.row_counts(multiple).tolist()
        for step in range(start, self.steps):
            yield self._arrays(self._groups(step), counts[step])

    def _choose_layout(self) -> Layout:
        lengths = [example.length for item in self._items for example in item.examples]
        length = rows.round_up(max(lengths), LENGTH_MULTIPLE)
        return Layout(length, slots=self._slots(length, float(np.mean(lengths))) if self._plan.packing else 1)

    def _rows_in(self, step: int) -> int:
        return len(self._groups(step))

    def _groups(self, step: int) -> list[list[list[Item]]]:
        """Returns each group's *shares*. A share is one long text with a row a window, or short texts in one row."""
        items = [self._items[index] for index in self.members(step)]
        short = [item for item in items if len(item.examples) == 1]
        short_rows = rows.pack([item.examples[0].length for item in short], lambda _: self.layout)
        shares = [[short[index] for index in row.members] for row in short_rows]
        shares += [[item] for item in items if len(item.examples) > 1]
        row_counts = [len(share[0].examples) for share in shares]
        group_layout = Layout(self.rows_per_group, slots=self.rows_per_group)
        return [[shares[index] for index in group.members] for group in rows.pack(row_counts, lambda _: group_layout)]

    def _arrays(self, groups: Sequence[Sequence[Sequence[Item]]], count: int) -> dict[str, np.ndarray]:
        height, slots = self.rows_per_group, self.layout.slots
        examples: list[list[Example]] = [[] for _ in range(len(groups) * height)]
        owners = np.full((count, height, slots), -1, np.int32)
        for group, shares in enumerate(groups):
            first_row = owner = 0
            for share in shares:
                for slot, item in enumerate(share):
                    for row, window in enumerate(item.examples, first_row):
                        examples[group * height + row].append(window)
                        owners[group, row, slot] = owner
                    owner += 1
                first_row += len(share[0].examples)

        by_row = rows.arrays(examples, count * height, self.layout)
        batch = {name: values.reshape(count, height, -1) for name, values in by_row.items()}
        texts = [[item for share in shares for item in share] for shares in groups]
        return batch | {"owners": owners.reshape(count, -1)} | label_arrays(texts, count, height * slots)
