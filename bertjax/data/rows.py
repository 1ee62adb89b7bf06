"""Packs examples into rows, for fine-tuning and prediction.

A *row* is one line of a batch. It holds one or more examples end to end, each in a *slot* of its own, and attention
never crosses from one to another.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.text.examples import Example

# The names of what `arrays` gives.
ARRAYS = ("input_ids", "token_type_ids", "example_ids", "position_ids", "first_positions", "last_positions")


class Layout(NamedTuple):
    length: int  # Of a row.
    slots: int  # The most that a row may hold.


class PackedRow(NamedTuple):
    layout: Layout
    members: list[int]  # Indices into the sizes that were packed.


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def pack(sizes: Sequence[int], layout_for: Callable[[int], Layout]) -> list[PackedRow]:
    """First fit, from the longest to the shortest: a row keeps taking the longest that fits, the earliest on a tie.

    `layout_for` gives a row's layout from the size of its first and longest member.
    """
    waiting = sorted(range(len(sizes)), key=lambda index: (sizes[index], -index))
    rows = []
    while waiting:
        members = [waiting.pop()]
        layout = layout_for(sizes[members[0]])
        free = layout.length - sizes[members[0]]
        while len(members) < layout.slots and (fitting := bisect.bisect_right(waiting, free, key=sizes.__getitem__)):
            members.append(waiting.pop(fitting - 1))
            free -= sizes[members[-1]]
        rows.append(PackedRow(layout, members))
    return rows


def arrays(rows: Sequence[Sequence[Example]], count: int, layout: Layout) -> dict[str, np.ndarray]:
    """A batch of `count` rows, of which those beyond `rows` are empty.

    It has the encoder's four inputs [count, length], and where each example begins and ends [count, slots].
    """
    input_ids, token_type_ids, example_ids, position_ids = np.zeros((4, count, layout.length), np.int32)
    first_positions, last_positions = np.zeros((2, count, layout.slots), np.int32)
    counting = np.arange(layout.length)
    for row, examples in enumerate(rows):
        start = 0
        for slot, example in enumerate(examples):
            end = start + example.length
            input_ids[row, start:end] = example.input_ids
            if example.second is not None:
                token_type_ids[row, start + example.second.start : end] = example.second_type
            example_ids[row, start:end] = slot + 1
            position_ids[row, start:end] = counting[: example.length]
            first_positions[row, slot] = start
            last_positions[row, slot] = end - 1
            start = end
    return {
        "input_ids": input_ids,
        "token_type_ids": token_type_ids,
        "example_ids": example_ids,
        "position_ids": position_ids,
        "first_positions": first_positions,
        "last_positions": last_positions,
    }


def unpack(values: np.ndarray, examples: Sequence[Example]) -> list[np.ndarray]:
    """Returns each example's share of one row's values [length, ...]."""
    ends = np.cumsum([example.length for example in examples])
    *shares, _padding = np.split(values, ends)
    return shares
