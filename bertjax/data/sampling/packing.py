"""Lays examples out in rows. A packed example has its own special tokens, positions and next-sentence label."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from bertjax.data.sampling import compiled
from bertjax.data.sampling.examples import EXCERPT, Excerpt
from bertjax.text.examples import Template
from bertjax.text.tokenizer import Tokenizer

Rows = dict[str, np.ndarray]

_NONE = -1
_SKIPPED_AT_ONCE = 32  # The search for a row with room steps over this many amounts of room if no row has any of them.


@dataclasses.dataclass(frozen=True)
class Places:
    """Excerpts, and which of them each row holds."""

    excerpts: np.ndarray  # Of the type `EXCERPT`.
    table: np.ndarray  # [rows, per_row]: the indices of a row's excerpts from left to right, and then -1.

    def __len__(self) -> int:
        return len(self.excerpts)

    @property
    def row(self) -> np.ndarray:
        """Returns the row that each excerpt is in."""
        return self._cells() // self.table.shape[1]

    @property
    def index_in_row(self) -> np.ndarray:
        """Returns for each excerpt how many others come before it in its row."""
        return self._cells() % self.table.shape[1]

    def _cells(self) -> np.ndarray:
        empty_cells = self.table.size - len(self)
        return np.argsort(self.table, axis=None)[empty_cells:]


def examples_per_row(length: int) -> int:
    """The most that a packed row holds: 3 at length 128 and 7 at 512. More would add prediction slots, not tokens."""
    return max(3, length // 64 - 1)


def sizes(excerpts: np.ndarray, template: Template) -> np.ndarray:
    """How many columns each example takes, with its special tokens."""
    overhead = np.where(excerpts["b_length"], template.overhead(is_pair=True), template.overhead(is_pair=False))
    return excerpts["a_length"] + excerpts["b_length"] + overhead


def place(excerpts: np.ndarray | Sequence[Excerpt], rows: int, length: int, per_row: int, template: Template) -> Places:
    """Puts each example in the fullest row that has room, until one finds none of the `rows` rows."""
    excerpts = np.asarray(excerpts, EXCERPT)
    table = np.full((min(rows, len(excerpts)), per_row), _NONE, np.int32)
    excerpts_placed, rows_begun = _fit(sizes(excerpts, template), length, table)
    return Places(excerpts[:excerpts_placed], table[:rows_begun])


def shapes(length: int, per_row: int) -> dict[str, tuple[int, type]]:
    """The width and type of each array of rows that are not yet masked."""
    return {
        "input_ids": (length, np.int32),
        "token_type_ids": (length, np.int16),
        "example_ids": (length, np.int16),
        "position_ids": (length, np.int16),
        "cls_positions": (per_row, np.int32),
        "next_sentence_labels": (per_row, np.int32),
        "next_sentence_weights": (per_row, np.float32),
    }


def blank(count: int, length: int, per_row: int, pad_id: int) -> Rows:
    """Rows of nothing but padding."""
    rows: Rows = {name: np.zeros((count, width), dtype) for name, (width, dtype) in shapes(length, per_row).items()}
    if pad_id:
        rows["input_ids"][:] = pad_id
    return rows


def write(
    rows: Rows, destinations: np.ndarray, tokens: np.ndarray, placed: Places, first: int, template: Template
) -> None:
    """Writes the placed rows from `first` on into `rows`, at `destinations`, which must be blank."""
    read_only = tokens.view()
    read_only.flags.writeable = False  # As a store's tokens are. Others would be compiled for apart.
    _copy(
        read_only,
        placed.excerpts,
        placed.table[first : first + len(destinations)],
        destinations,
        _as_array(template.before),
        _as_array(template.between),
        _as_array(template.after),
        template.second_type,
        **rows,
    )


def assemble(tokens: np.ndarray, placed: Places, rows: int, length: int, per_row: int, tokenizer: Tokenizer) -> Rows:
    """The encoder's inputs [rows, length] and the next-sentence arrays [rows, per_row] for what `place` returned."""
    result = blank(rows, length, per_row, tokenizer.pad_id)
    if tokens.dtype != np.uint16:
        tokens = tokens.astype(np.uint32)  # The store's other type. A third would be compiled for.
    write(result, np.arange(rows), tokens, placed, 0, tokenizer.template)
    return result


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) for each pair, end to end."""
    starts_in_result = np.cumsum(lengths) - lengths
    result = np.repeat(starts - starts_in_result, lengths)
    result += np.arange(len(result))
    return result


@functools.cache
def _as_array(ids: tuple[int, ...]) -> np.ndarray:
    return np.array(ids, np.int32)


@compiled.loop
def _fit(example_sizes: np.ndarray, length: int, table: np.ndarray) -> tuple[int, int]:
    """Fills `table`. Returns how many examples found a row, and how many rows they began."""
    rows, per_row = table.shape
    # A row is open while it may take another example. Open rows with the same room form a linked list.
    first_with_room = np.full(length + 1, _NONE)
    next_with_same_room = np.full(rows, _NONE)
    open_rows_by_range = np.full(length // _SKIPPED_AT_ONCE + 1, 0)
    example_counts = np.full(rows, 0)
    rows_begun = 0
    for example, size in enumerate(example_sizes):
        room = size
        while room < length and first_with_room[room] == _NONE:
            if open_rows_by_range[room // _SKIPPED_AT_ONCE]:
                room += 1
            else:
                room += _SKIPPED_AT_ONCE - room % _SKIPPED_AT_ONCE

        if room < length:
            row = first_with_room[room]
            first_with_room[room] = next_with_same_room[row]
            open_rows_by_range[room // _SKIPPED_AT_ONCE] -= 1
        elif rows_begun < rows:
            row, room = rows_begun, length
            rows_begun += 1
        else:
            return example, rows_begun

        table[row, example_counts[row]] = example
        example_counts[row] += 1
        room -= size
        if room > 0 and example_counts[row] < per_row:
            next_with_same_room[row] = first_with_room[room]
            first_with_room[room] = row
            open_rows_by_range[room // _SKIPPED_AT_ONCE] += 1
    return len(example_sizes), rows_begun


@compiled.loop
def _copy(
    tokens: np.ndarray,
    excerpts: np.ndarray,
    table: np.ndarray,
    destinations: np.ndarray,
    before: np.ndarray,
    between: np.ndarray,
    after: np.ndarray,
    second_type: int,
    input_ids: np.ndarray,
    token_type_ids: np.ndarray,
    example_ids: np.ndarray,
    position_ids: np.ndarray,
    cls_positions: np.ndarray,
    next_sentence_labels: np.ndarray,
    next_sentence_weights: np.ndarray,
) -> None:
    """An example is: before, A, between, B, after. A single text has neither between nor B."""
    for placed_row in range(len(table)):
        row = destinations[placed_row]
        ids = input_ids[row]
        end = 0
        for index_in_row, excerpt_index in enumerate(table[placed_row]):
            if excerpt_index == _NONE:
                break
            excerpt = excerpts[excerpt_index]
            start = end
            end = _append(ids, end, before)
            end = _append(ids, end, tokens[excerpt["a_start"] : excerpt["a_start"] + excerpt["a_length"]])
            if excerpt["b_length"]:
                b_column = _append(ids, end, between)
                end = _append(ids, b_column, tokens[excerpt["b_start"] : excerpt["b_start"] + excerpt["b_length"]])
                for column in range(b_column, end + len(after)):
                    token_type_ids[row, column] = second_type
            end = _append(ids, end, after)

            # Assigning to a slice would take numba seconds to compile.
            examples, positions = example_ids[row, start:end], position_ids[row, start:end]
            for position in range(len(positions)):
                examples[position], positions[position] = index_in_row + 1, position
            cls_positions[row, index_in_row] = start
            next_sentence_labels[row, index_in_row] = excerpt["is_random"] or excerpt["is_swapped"]
            next_sentence_weights[row, index_in_row] = 1


@compiled.helper
def _append(ids: np.ndarray, column: int, values: np.ndarray) -> int:
    """Writes `values` from a column on, and returns the column after them."""
    target = ids[column : column + len(values)]
    for index in range(len(target)):
        target[index] = values[index]
    return column + len(values)
