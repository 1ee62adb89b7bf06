"""Chooses the positions to predict and hides them, for many rows at once."""

import dataclasses
import math

import numpy as np

from bertjax.data.sampling.packing import Rows, ranges
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

# An example with this many tokens has at least one predicted. Every example of BERT's has that many. A row's slots
# are counted without knowing the template, so any shorter example that another template allows goes by the rate alone.
_ALWAYS_MASKED_SIZE = 3


@dataclasses.dataclass(frozen=True)
class Masking:
    rate: float = 0.15
    mask: float = 0.8  # What a chosen piece becomes: the mask token, a random piece, or itself.
    random: float = 0.1
    keep: float = 0.1
    whole_word: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise UserError(f"masking.rate={self.rate} must be between 0 and 1.")
        if not math.isclose(self.mask + self.random + self.keep, 1):
            raise UserError(
                f"masking.mask={self.mask}, masking.random={self.random} and masking.keep={self.keep} must add up to 1."
            )

    def slots(self, length: int, per_row: int) -> int:
        """The predictions that a row has room for. No example is ever capped: 20 at length 128, 80 at 512 packed."""
        # Rounding adds at most a half to each example, or more where the minimum of one lifts the shortest.
        most_added = max(0.5, 1 - _ALWAYS_MASKED_SIZE * self.rate)
        return min(length, int(self.rate * length + per_row * most_added + 1e-6))


def mask(rows: Rows, masking: Masking, tokenizer: Tokenizer, rng: np.random.Generator) -> Rows:
    """Adds `masked_positions`, `masked_ids` and `masked_weights` [rows, slots], and corrupts `input_ids` there.

    As in the original, each example gets a fixed count: its length times the rate, rounded, and at least one.
    """
    count, length = rows["input_ids"].shape
    _, per_row = rows["cls_positions"].shape
    ids = rows["input_ids"].ravel()
    chosen = _choose(rows, masking, tokenizer, rng)

    corrupted = ids.copy()
    draw = rng.random(len(chosen))
    corrupted[chosen[draw < masking.mask]] = tokenizer.mask_id
    replaced = chosen[draw >= masking.mask + masking.keep]
    corrupted[replaced] = rng.integers(len(tokenizer), size=len(replaced))

    row, column = np.divmod(chosen, length)
    first_of_row = np.searchsorted(row, np.arange(count))
    slot = np.arange(len(chosen)) - first_of_row[row]

    def by_slot(values: np.ndarray | float, dtype: type) -> np.ndarray:
        table: np.ndarray = np.zeros((count, masking.slots(length, per_row)), dtype)
        table[row, slot] = values
        return table

    return rows | {
        "input_ids": corrupted.reshape(count, length),
        "masked_positions": by_slot(column, np.int32),
        "masked_ids": by_slot(ids[chosen], np.int32),
        "masked_weights": by_slot(1.0, np.float32),
    }


def next_tokens(rows: Rows) -> Rows:
    """The left-to-right objective: nothing is hidden, and every position predicts the next piece of its example."""
    count, length = rows["input_ids"].shape
    is_real = rows["example_ids"] > 0
    example_goes_on = np.roll(rows["position_ids"], -1, axis=1) > 0
    return rows | {
        "masked_positions": np.tile(np.arange(length, dtype=np.int32), (count, 1)),
        "masked_ids": np.roll(rows["input_ids"], -1, axis=1),
        "masked_weights": (is_real & example_goes_on).astype(np.float32),
    }


def _choose(rows: Rows, masking: Masking, tokenizer: Tokenizer, rng: np.random.Generator) -> np.ndarray:
    """The places to predict, in order. A place counts through all the rows, end to end."""
    count, per_row = rows["cls_positions"].shape
    ids = rows["input_ids"].ravel()
    is_real = rows["example_ids"].ravel() > 0

    # Each place's example, numbered from 0 through all the rows.
    first_of_row = np.arange(count, dtype=np.int32) * per_row
    example = (rows["example_ids"] + (first_of_row - 1)[:, None]).ravel()
    example_sizes = np.bincount(example[is_real], minlength=count * per_row)
    wanted = np.rint(example_sizes * masking.rate).astype(int)
    wanted[(wanted == 0) & (example_sizes >= _ALWAYS_MASKED_SIZE)] = 1

    candidates = np.flatnonzero(is_real & ~tokenizer.is_special.take(ids))
    if not masking.whole_word:
        return candidates[_choose_pieces(example.take(candidates), wanted, rng)]

    # A word that truncation cut does not join the word before the special token.
    follows_special = np.diff(candidates, prepend=-2) > 1
    word_starts = np.flatnonzero(tokenizer.starts_word.take(ids.take(candidates)) | follows_special)
    word_sizes = np.diff(word_starts, append=len(candidates))
    is_taken = _choose_words(example[candidates[word_starts]], word_sizes, wanted, rng)
    return candidates[np.repeat(is_taken, word_sizes)]


def _choose_pieces(example: np.ndarray, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The indices that `_choose_words` would take if every word were one piece."""
    order = _shuffle_within(example, len(wanted), rng)
    counts = np.bincount(example, minlength=len(wanted))
    example_starts = np.cumsum(counts) - counts
    return np.sort(order[ranges(example_starts, np.minimum(counts, wanted))])


def _choose_words(example: np.ndarray, sizes: np.ndarray, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whether each word is taken: each example's in random order, skipping any that would exceed its count.

    `example` and `sizes` are by word, and `wanted` is by example. Each round takes every example's waiting words up to
    the first that does not fit.
    """
    waiting = _shuffle_within(example, len(wanted), rng)
    is_taken = np.zeros(len(sizes), bool)
    room = wanted.copy()
    while True:
        waiting = waiting[sizes[waiting] <= room[example[waiting]]]
        if not len(waiting):
            return is_taken
        owner, size = example[waiting], sizes[waiting]
        fits = _running_totals(size, owner) <= room[owner]
        is_taken[waiting[fits]] = True
        room -= np.bincount(owner[fits], weights=size[fits], minlength=len(room)).astype(int)
        waiting = waiting[~fits]


def _running_totals(values: np.ndarray, example: np.ndarray) -> np.ndarray:
    """A cumulative sum that starts again wherever `example` changes."""
    totals = np.cumsum(values)
    starts = np.flatnonzero(np.diff(example, prepend=-1))
    carried_over = totals[starts] - values[starts]
    return totals - np.repeat(carried_over, np.diff(starts, append=len(values)))


def _shuffle_within(example: np.ndarray, examples: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of `example`, sorted by its values and in random order within each."""
    # One sort of (example, noise, index) packed in 64 bits is several times faster than an argsort.
    index_bits = len(example).bit_length()
    noise_bits = 63 - index_bits - examples.bit_length()
    keys = example.astype(np.int64)
    keys <<= noise_bits
    keys |= rng.integers(1 << noise_bits, size=len(example))
    keys <<= index_bits
    keys |= np.arange(len(example))
    keys.sort()
    return keys & ((1 << index_bits) - 1)
