"""Lays examples out in rows. A packed example has its own [CLS], positions and next-sentence label."""

import bisect
from collections.abc import Iterable

import numpy as np

from bertjax.data.sampling.examples import Example
from bertjax.text.tokenizer import Tokenizer

Rows = dict[str, np.ndarray]
ROW = 6  # The column of what `place` returns that holds each example's row.


def examples_per_row(length: int) -> int:
    """The most that a packed row holds: 3 at length 128 and 7 at 512. More would add prediction slots, not tokens."""
    return max(3, length // 64 - 1)


def place(examples: Iterable[Example], rows: int, length: int, per_row: int) -> np.ndarray:
    """Puts each example in the fullest row that has room, until one finds none of the `rows` rows.

    Returns [examples, 9]: the fields of an `Example`, then its row, its place among that row's, and its first column.
    """
    placed = []
    open_rows: list[tuple[int, int, int]] = []  # (free columns, row, examples in it), in order
    opened = 0
    for example in examples:
        size = example[1] + example[3] + (3 if example[3] else 2)
        index = bisect.bisect_left(open_rows, (size,))
        if index < len(open_rows):
            free, row, slot = open_rows.pop(index)
        elif opened < rows:
            free, row, slot = length, opened, 0
            opened += 1
        else:
            break
        placed.append((*example, row, slot, length - free))
        if slot + 1 < per_row and free > size:
            bisect.insort(open_rows, (free - size, row, slot + 1))
    return np.array(placed, np.int32).reshape(-1, 9)


def assemble(
    tokens: np.ndarray, placed: np.ndarray, rows: int, length: int, per_row: int, tokenizer: Tokenizer
) -> Rows:
    """The encoder's inputs [rows, length] and the next-sentence arrays [rows, per_row] for what `place` returned."""
    a_start, a_length, b_start, b_length, is_random, _, row, slot, column = placed.T
    start = row * length + column
    sizes = a_length + b_length + 2 + (b_length > 0)
    input_ids = np.full(rows * length, tokenizer.pad_id, np.int32)
    token_type_ids, example_ids, position_ids = (np.zeros(rows * length, np.int16) for _ in range(3))

    everything = ranges(start, sizes)
    example_ids[everything] = np.repeat(slot + 1, sizes)
    position_ids[everything] = everything - np.repeat(start, sizes)
    input_ids[ranges(start + 1, a_length)] = tokens[ranges(a_start, a_length)]
    second = ranges(start + a_length + 2, b_length)
    input_ids[second] = tokens[ranges(b_start, b_length)]
    input_ids[start] = tokenizer.cls_id
    input_ids[start + a_length + 1] = input_ids[start + sizes - 1] = tokenizer.sep_id
    token_type_ids[second] = 1
    token_type_ids[start + sizes - 1] = b_length > 0

    def by_example(values: np.ndarray | float, dtype: type) -> np.ndarray:
        table: np.ndarray = np.zeros((rows, per_row), dtype)
        table[row, slot] = values
        return table

    return {
        "input_ids": input_ids.reshape(rows, length),
        "token_type_ids": token_type_ids.reshape(rows, length),
        "example_ids": example_ids.reshape(rows, length),
        "position_ids": position_ids.reshape(rows, length),
        "cls_positions": by_example(column, np.int32),
        "next_sentence_labels": by_example(is_random, np.int32),
        "next_sentence_weights": by_example(1.0, np.float32),
    }


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
