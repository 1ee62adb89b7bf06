"""Chooses the positions to predict and hides them, for many rows at once.

The original shuffles an example's words and takes them in turn, skipping any that would exceed the example's count.
Drawing words at random, and ignoring repeats, gives the same distribution and touches only the words drawn. That goes
in rounds: a round takes each example's draws until one would exceed the count, and the next fills the room left.

With n-grams, a draw is a span that starts at the word drawn. One that overlaps an earlier draw is ignored.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from bertjax.data.sampling.masking_arrays import NOISE_BITS, Array, Arrays
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

Rows = dict[str, np.ndarray]

# An example with this many tokens has at least one predicted. Every example of BERT's has that many. A row's slots
# are counted without knowing the template, so any shorter example that another template allows goes by the rate alone.
_ALWAYS_MASKED_SIZE = 3
_LONGEST_NGRAM = 10
RATES = "mask_rates"  # Rows with this array [rows, 1], from `Masking.rates_at`, are each masked at their own rate.
_RATE_UNITS = 1 << 15  # Times the longest row, it fits in 31 bits.
_CHOOSING, _CORRUPTING = 0, 1  # The two uses of a row's key.
_FIRST_SPARE_DRAWS = 4  # An example's, for repeats. They double in each round, so that a rare word that fits is found.


@dataclasses.dataclass(frozen=True)
class Masking:
    rate: float = 0.15
    mask: float = 0.8  # What a chosen piece becomes: the mask token, a random piece, or itself.
    random: float = 0.1
    keep: float = 0.1
    whole_word: bool = False
    ngram: int = 1  # The longest span that is chosen as one: of words with `whole_word`, and otherwise of pieces.
    final_rate: float = 0.0  # Above 0, the rate falls by `fall` at each step of the phase, as far as this.
    fall: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise UserError(f"masking.rate={self.rate} must be between 0 and 1.")
        if not 0 <= self.final_rate <= self.rate:
            raise UserError(f"masking.final_rate={self.final_rate} must be from 0 to masking.rate={self.rate}.")
        if not 1 <= self.ngram <= _LONGEST_NGRAM:
            raise UserError(f"masking.ngram={self.ngram} must be from 1 to {_LONGEST_NGRAM}.")
        if not math.isclose(self.mask + self.random + self.keep, 1):
            raise UserError(
                f"masking.mask={self.mask}, masking.random={self.random} and masking.keep={self.keep} must add up to 1."
            )

    def rates_at(self, steps: np.ndarray) -> np.ndarray:
        """Returns the falling rate at each of a phase's steps, as int32 in units of 1 / `_RATE_UNITS`."""
        return (np.maximum(self.rate - self.fall * steps, self.final_rate) * _RATE_UNITS).astype(np.int32)

    def slots(self, length: int, per_row: int) -> int:
        """The predictions that a row has room for. No example is ever capped: 20 at length 128, 80 at 512 packed."""
        # Rounding adds at most a half to each example, or more where the minimum of one lifts the shortest.
        most_added = max(0.5, 1 - _ALWAYS_MASKED_SIZE * self.rate)
        return min(length, int(self.rate * length + per_row * most_added + 1e-6))


def mask(rows: Rows, masking: Masking, tokenizer: Tokenizer, rng: np.random.Generator) -> Rows:
    """Adds `masked_positions`, `masked_ids` and `masked_weights` [rows, slots], and corrupts `input_ids` there.

    As in the original, each example gets a fixed count: its length times the rate, rounded, and at least one.
    """
    return mask_with_keys(rows, masking, tokenizer, keys=rng.integers(2**63, size=len(rows["input_ids"])))


def mask_with_keys(rows: Rows, masking: Masking, tokenizer: Tokenizer, keys: np.ndarray) -> Rows:
    """`mask`, where a row's result depends only on that row and its random key. `keys` is int64 [rows]."""
    _, length = rows["input_ids"].shape
    _, per_row = rows["cls_positions"].shape
    return mask_in(Arrays(), rows, masking, tokenizer, keys, length, per_row)


def mask_in(
    arrays: Arrays,
    rows: dict[str, Array],
    masking: Masking,
    tokenizer: Tokenizer,
    keys: Array,
    length: int,
    per_row: int,
) -> dict[str, Array]:
    """`mask_with_keys`, in NumPy or in TensorFlow. A place counts through all the rows, end to end."""
    row_count = arrays.size(keys)
    ids = arrays.reshape(rows["input_ids"], (-1,))
    places = _choose_places(arrays, rows, masking, tokenizer, arrays.derive(keys, _CHOOSING), length, per_row)
    originals = arrays.take(ids, places)
    row = places // length
    column = places - row * length

    row_keys = arrays.take(arrays.derive(keys, _CORRUPTING), row)
    treatment, for_piece = arrays.two_noises(row_keys, column)
    random_pieces = arrays.below(for_piece, len(tokenizer))
    is_hidden = treatment < round(masking.mask * 2**NOISE_BITS)
    is_replaced = treatment >= round((masking.mask + masking.keep) * 2**NOISE_BITS)
    shown = arrays.where(is_hidden, tokenizer.mask_id, arrays.where(is_replaced, random_pieces, originals))

    slots = masking.slots(length, per_row)
    row_counts = arrays.count(row, row_count)
    slots_left_empty = arrays.edges(slots - row_counts)  # By the rows before each.
    slot = arrays.arange(arrays.size(places)) + arrays.take(slots_left_empty, row)

    def by_slot(values: Array) -> Array:
        return arrays.reshape(arrays.add_up(values, slot, row_count * slots), (-1, slots))

    corrupted = ids + arrays.add_up(shown - originals, places, row_count * length)
    return rows | {
        "input_ids": arrays.reshape(corrupted, (-1, length)),
        "masked_positions": by_slot(column),
        "masked_ids": by_slot(originals),
        "masked_weights": arrays.cast(arrays.arange(slots) < row_counts[:, None], np.float32),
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


class Words(NamedTuple):
    """All the examples' words, in order. Without whole-word masking, each piece is a word."""

    size: Array  # In pieces.
    first: Array  # By example: its first word.
    count: Array  # By example.


class _Progress(NamedTuple):
    keys: Array  # By example, for the next round.
    room: Array  # By example: the pieces still to choose, or 0 once no word fits.
    spare_draws: Array  # By example.
    times_taken: Array  # By word: 0 or 1.


class _Draws(NamedTuple):
    """By example, and within one in the order drawn."""

    example: Array
    pieces: Array
    is_new: Array  # Whether none of its words has been drawn in this round or taken in another.
    words: Array  # Those of all the draws, end to end.
    drawn_by: Array  # For each of `words`, its draw.


def choose_words(arrays: Arrays, words: Words, wanted: Array, keys: Array, ngram: int) -> Array:
    """The indices of the chosen words, in order. `wanted` has each example's count of pieces, and `keys` its key."""
    start = _Progress(
        keys=keys,
        room=arrays.where(words.count > 0, wanted, 0),
        spare_draws=arrays.zeros(arrays.size(wanted), np.int32) + _FIRST_SPARE_DRAWS,
        times_taken=arrays.zeros(arrays.size(words.size), np.int32),
    )
    end = arrays.repeat_while(
        goes_on=lambda progress: arrays.size(arrays.nonzero(progress.room > 0)) > 0,
        step=lambda progress: _one_round(arrays, words, progress, ngram),
        state=start,
    )
    return arrays.nonzero(end.times_taken > 0)


def _choose_places(
    arrays: Arrays,
    rows: dict[str, Array],
    masking: Masking,
    tokenizer: Tokenizer,
    keys: Array,
    length: int,
    per_row: int,
) -> Array:
    """The places to predict, in order."""
    ids = arrays.reshape(rows["input_ids"], (-1,))
    example_ids = arrays.cast(rows["example_ids"], np.int32)

    # Examples are numbered through all the rows. A row's padding counts as its last, and has no words.
    numbers_per_row = per_row + 1
    numbers = arrays.arange(arrays.size(keys) * numbers_per_row)
    first_of_row = numbers[::numbers_per_row, None]
    example = arrays.reshape(first_of_row + arrays.where(example_ids > 0, example_ids - 1, per_row), (-1,))
    example_starts = arrays.count_below(example, numbers)
    example_stops = arrays.count_below(example, numbers + 1)
    example_sizes = example_stops - example_starts
    if RATES in rows:
        rates = arrays.take(rows[RATES][:, 0], numbers // numbers_per_row)
        wanted = (example_sizes * rates + _RATE_UNITS // 2) // _RATE_UNITS
        wanted = arrays.where((wanted < 1) & (example_sizes >= _ALWAYS_MASKED_SIZE), 1, wanted)
    else:
        wanted = arrays.take(_wanted_by_size(masking.rate, length), example_sizes)
    example_keys = arrays.derive(arrays.take(keys, numbers // numbers_per_row), numbers % numbers_per_row)

    is_text = arrays.reshape(example_ids > 0, (-1,))
    for first, stop in _stretches(tokenizer.is_special):  # A few comparisons cost less than looking each id up.
        is_text = is_text & ((ids < first) | (ids >= stop))
    if masking.whole_word:
        # A word that truncation cut does not join the word before the special token.
        continues = is_text & arrays.roll(is_text, 1) & arrays.take(~tokenizer.starts_word, ids)
        starts = arrays.nonzero(is_text & ~continues)
        sizes = arrays.nonzero(is_text & ~arrays.roll(continues, -1)) + 1 - starts
    else:
        starts = arrays.nonzero(is_text)
        sizes = arrays.zeros(arrays.size(starts), np.int32) + 1

    first_words = arrays.count_below(starts, example_starts)
    words = Words(sizes, first_words, count=arrays.count_below(starts, example_stops) - first_words)
    chosen = choose_words(arrays, words, wanted, example_keys, masking.ngram)
    if not masking.whole_word:
        return arrays.take(starts, chosen)
    word, offset = arrays.spread(arrays.take(sizes, chosen))
    return arrays.take(arrays.take(starts, chosen), word) + offset


def _stretches(flags: np.ndarray) -> list[list[int]]:
    """The start and stop of each stretch of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _wanted_by_size(rate: float, length: int) -> np.ndarray:
    """How many pieces are predicted in an example of each size up to `length`."""
    sizes = np.arange(length + 1)
    wanted = np.rint(sizes * rate).astype(np.int32)
    wanted[(wanted == 0) & (sizes >= _ALWAYS_MASKED_SIZE)] = 1
    return wanted


def _one_round(arrays: Arrays, words: Words, progress: _Progress, ngram: int) -> _Progress:
    example_count = arrays.size(progress.room)
    draw_counts = arrays.where(progress.room > 0, progress.room + progress.room // 8 + progress.spare_draws, 0)
    draws = _draw(arrays, words, progress, draw_counts, ngram)

    its_room = arrays.take(progress.room, draws.example)
    is_usable = draws.is_new & (draws.pieces <= its_room)
    totals = arrays.edges(arrays.where(is_usable, draws.pieces, 0))
    total_before_example = arrays.take(totals, arrays.edges(draw_counts)[:-1])
    is_taken = is_usable & (totals[1:] <= arrays.take(total_before_example + progress.room, draws.example))

    pieces_taken = arrays.add_up(arrays.where(is_taken, draws.pieces, 0), draws.example, example_count)
    word_is_taken = arrays.cast(arrays.take(is_taken, draws.drawn_by), np.int32)
    times_taken = progress.times_taken + arrays.add_up(word_is_taken, draws.words, arrays.size(words.size))
    room = progress.room - pieces_taken

    # An example that took nothing may have no word left that fits. Only then are all its words looked at.
    is_stalled = (room > 0) & (pieces_taken < 1)
    example, offset = arrays.spread(arrays.where(is_stalled, words.count, 0))
    word = arrays.take(words.first, example) + offset
    would_fit = (arrays.take(times_taken, word) < 1) & (arrays.take(words.size, word) <= arrays.take(room, example))
    is_stuck = is_stalled & (arrays.add_up(arrays.cast(would_fit, np.int32), example, example_count) < 1)

    return _Progress(
        keys=arrays.derive(progress.keys, arrays.zeros(example_count, np.int32) - 1),
        room=arrays.where(is_stuck, 0, room),
        spare_draws=arrays.minimum(2 * progress.spare_draws, words.count),
        times_taken=times_taken,
    )


def _draw(arrays: Arrays, words: Words, progress: _Progress, counts: Array, ngram: int) -> _Draws:
    example, ordinal = arrays.spread(counts)
    draw_count = arrays.size(example)
    for_start, for_length = arrays.two_noises(arrays.take(progress.keys, example), ordinal)
    word_count = arrays.take(words.count, example)
    start = arrays.below(for_start, word_count)
    first_word = arrays.take(words.first, example) + start

    if ngram == 1:
        word, drawn_by = first_word, arrays.arange(draw_count)
    else:
        lengths = _span_lengths(ngram)
        length = arrays.take(lengths, arrays.below(for_length, len(lengths)))
        longest = arrays.minimum(arrays.take(progress.room, example), word_count - start)
        drawn_by, offset = arrays.spread(arrays.minimum(length, longest))
        word = arrays.take(first_word, drawn_by) + offset

    first_drawn_by = arrays.take(arrays.least(drawn_by, word, arrays.size(words.size)), word)
    is_repeat = (first_drawn_by < drawn_by) | (arrays.take(progress.times_taken, word) > 0)
    is_new = arrays.add_up(arrays.cast(is_repeat, np.int32), drawn_by, draw_count) < 1
    pieces = arrays.add_up(arrays.take(words.size, word), drawn_by, draw_count)
    return _Draws(example, pieces, is_new, word, drawn_by)


def _span_lengths(ngram: int) -> np.ndarray:
    """Lengths to draw from. As in ALBERT, each length n is there in proportion to 1/n."""
    lengths = np.arange(1, ngram + 1, dtype=np.int32)
    return np.repeat(lengths, math.lcm(*lengths.tolist()) // lengths)
