"""Lays examples out in rows. A packed example has its own special tokens, positions and next-sentence label."""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from bertjax.data.sampling.examples import Excerpt
from bertjax.text.tokenizer import Template, Tokenizer

Rows = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Placement:
    """Excerpts, and where in the rows their examples go. Every field is an int32 array [examples]."""

    # The fields of `Excerpt`.
    a_start: np.ndarray
    a_length: np.ndarray
    b_start: np.ndarray
    b_length: np.ndarray
    is_random: np.ndarray
    consumed: np.ndarray

    size: np.ndarray  # In columns, with the special tokens.
    row: np.ndarray
    index_in_row: np.ndarray  # How many of the row's examples come before it.
    column: np.ndarray  # Its first.

    def __len__(self) -> int:
        return len(self.row)

    @property
    def is_pair(self) -> np.ndarray:
        return self.b_length > 0

    def in_rows(self, start: int, stop: int) -> "Placement":
        """The examples in these rows, which are numbered again from 0."""
        inside = np.flatnonzero((start <= self.row) & (self.row < stop))
        fields = {name: values[inside] for name, values in vars(self).items()}
        fields["row"] -= start
        return Placement(**fields)


def examples_per_row(length: int) -> int:
    """The most that a packed row holds: 3 at length 128 and 7 at 512. More would add prediction slots, not tokens."""
    return max(3, length // 64 - 1)


def place(excerpts: Iterable[Excerpt], rows: int, length: int, per_row: int, template: Template) -> Placement:
    """Puts each example in the fullest row that has room, until one finds none of the `rows` rows."""
    pair_overhead = template.overhead(is_pair=True)
    single_overhead = template.overhead(is_pair=False)
    names = (*Excerpt._fields, "size", "row", "index_in_row", "column")
    values: list[int] = []  # Those fields of each example in turn. One flat list is the fastest to fill and convert.
    open_rows: list[tuple[int, int, int]] = []  # (free columns, row, examples in it), the fullest first.
    rows_begun = 0
    for excerpt in excerpts:
        overhead = pair_overhead if excerpt.b_length else single_overhead
        size = excerpt.a_length + excerpt.b_length + overhead
        fullest_with_room = bisect.bisect_left(open_rows, (size,))
        if fullest_with_room < len(open_rows):
            free, row, index_in_row = open_rows.pop(fullest_with_room)
        elif rows_begun < rows:
            free, row, index_in_row = length, rows_begun, 0
            rows_begun += 1
        else:
            break
        values += excerpt
        values += (size, row, index_in_row, length - free)
        if index_in_row + 1 < per_row and free > size:
            bisect.insort(open_rows, (free - size, row, index_in_row + 1))
    by_field = np.fromiter(values, np.int32, len(values)).reshape(-1, len(names)).T
    return Placement(**dict(zip(names, by_field, strict=True)))


def assemble(tokens: np.ndarray, placed: Placement, rows: int, length: int, per_row: int, tokenizer: Tokenizer) -> Rows:
    """The encoder's inputs [rows, length] and the next-sentence arrays [rows, per_row] for what `place` returned."""
    template, is_pair = tokenizer.template, placed.is_pair

    # Places count through all the rows, end to end. An example is: before, A, between, B, after.
    start = placed.row * length + placed.column
    a_start = start + len(template.before)
    between_start = a_start + placed.a_length
    b_start = between_start + len(template.between)
    after_start = start + placed.size - len(template.after)
    b_places = ranges(b_start, placed.b_length)
    all_places = ranges(start, placed.size)

    # Values are converted before they are scattered, which is faster than letting the assignment convert them.
    def text(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return tokens.take(ranges(starts, lengths)).astype(np.int32)

    input_ids = np.full(rows * length, tokenizer.pad_id, np.int32)
    _write_at_each(input_ids, start, template.before)
    input_ids[ranges(a_start, placed.a_length)] = text(placed.a_start, placed.a_length)
    _write_at_each(input_ids, between_start[is_pair], template.between)
    input_ids[b_places] = text(placed.b_start, placed.b_length)
    _write_at_each(input_ids, after_start, template.after)

    token_type_ids = np.zeros(rows * length, np.int16)
    token_type_ids[b_places] = template.second_type
    _write_at_each(token_type_ids, after_start[is_pair], [template.second_type] * len(template.after))

    example_ids = np.zeros(rows * length, np.int16)
    example_ids[all_places] = np.repeat(placed.index_in_row.astype(np.int16) + 1, placed.size)
    position_ids = np.zeros(rows * length, np.int16)
    position_ids[all_places] = (all_places - np.repeat(start, placed.size)).astype(np.int16)

    def by_example(values: np.ndarray | float, dtype: type) -> np.ndarray:
        table: np.ndarray = np.zeros((rows, per_row), dtype)
        table[placed.row, placed.index_in_row] = values
        return table

    return {
        "input_ids": input_ids.reshape(rows, length),
        "token_type_ids": token_type_ids.reshape(rows, length),
        "example_ids": example_ids.reshape(rows, length),
        "position_ids": position_ids.reshape(rows, length),
        "cls_positions": by_example(placed.column, np.int32),
        "next_sentence_labels": by_example(placed.is_random, np.int32),
        "next_sentence_weights": by_example(1.0, np.float32),
    }


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    starts_in_result = np.cumsum(lengths) - lengths
    result = np.repeat(starts - starts_in_result, lengths)
    result += np.arange(len(result))
    return result


def _write_at_each(array: np.ndarray, starts: np.ndarray, values: Sequence[int]) -> None:
    for offset, value in enumerate(values):
        array[starts + offset] = value
