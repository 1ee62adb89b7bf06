"""Lays examples out in rows. A packed example has its own special tokens, positions and next-sentence label."""

import bisect
import dataclasses
import itertools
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
    placed: list[Excerpt] = []
    places: list[tuple[int, int, int, int]] = []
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
        placed.append(excerpt)
        places.append((size, row, index_in_row, length - free))
        if index_in_row + 1 < per_row and free > size:
            bisect.insort(open_rows, (free - size, row, index_in_row + 1))
    return Placement(
        **_by_field(placed, Excerpt._fields), **_by_field(places, ("size", "row", "index_in_row", "column"))
    )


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

    input_ids = np.full(rows * length, tokenizer.pad_id, np.int32)
    _write_at_each(input_ids, start, template.before)
    input_ids[ranges(a_start, placed.a_length)] = tokens[ranges(placed.a_start, placed.a_length)]
    _write_at_each(input_ids, between_start[is_pair], template.between)
    input_ids[b_places] = tokens[ranges(placed.b_start, placed.b_length)]
    _write_at_each(input_ids, after_start, template.after)

    token_type_ids = np.zeros(rows * length, np.int16)
    token_type_ids[b_places] = template.second_type
    _write_at_each(token_type_ids, after_start[is_pair], [template.second_type] * len(template.after))

    example_ids = np.zeros(rows * length, np.int16)
    example_ids[all_places] = np.repeat(placed.index_in_row + 1, placed.size)
    position_ids = np.zeros(rows * length, np.int16)
    position_ids[all_places] = all_places - np.repeat(start, placed.size)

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
    return np.repeat(starts - starts_in_result, lengths) + np.arange(lengths.sum())


def _by_field(records: Sequence[tuple[int, ...]], names: Sequence[str]) -> dict[str, np.ndarray]:
    """An array for each field of some tuples."""
    values = np.fromiter(itertools.chain.from_iterable(records), np.int32)  # np.array is slower on tuples.
    return dict(zip(names, values.reshape(-1, len(names)).T, strict=True))


def _write_at_each(array: np.ndarray, starts: np.ndarray, values: Sequence[int]) -> None:
    for offset, value in enumerate(values):
        array[starts + offset] = value
