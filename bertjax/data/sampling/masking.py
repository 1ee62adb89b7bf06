"""Chooses the positions to predict and hides them, for many rows at once."""

import dataclasses
import functools
import math

import numpy as np

from bertjax.data.sampling.packing import Rows, ranges
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Masking:
    rate: float = 0.15
    mask: float = 0.8  # What a chosen piece becomes: [MASK], a random piece, or itself.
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
        """Prediction slots a row, enough that no example is ever capped: 20 at length 128, and 80 at 512 packed."""
        # Rounding adds at most a half to each example, or more where the minimum of one lifts the shortest.
        return min(length, int(self.rate * length + per_row * max(0.5, 1 - 3 * self.rate) + 1e-6))


def mask(rows: Rows, masking: Masking, tokenizer: Tokenizer, rng: np.random.Generator) -> Rows:
    """Adds `masked_positions`, `masked_ids` and `masked_weights`, and corrupts `input_ids` there.

    As in the original, each example gets a fixed count: its length times the rate, rounded, and at least one.
    """
    (count, length), per_row = rows["input_ids"].shape, rows["cls_positions"].shape[1]
    ids, real = rows["input_ids"].ravel(), rows["example_ids"].ravel() > 0
    example = (rows["example_ids"] + (np.arange(count, dtype=np.int32) * per_row - 1)[:, None]).ravel()
    wanted = np.maximum(np.rint(np.bincount(example[real], minlength=count * per_row) * masking.rate), 1).astype(int)

    candidates = np.flatnonzero(real & (ids != tokenizer.cls_id) & (ids != tokenizer.sep_id))
    if masking.whole_word:  # A word cut by truncation does not join the word before the [SEP].
        firsts = np.flatnonzero(~_continuations(tokenizer)[ids[candidates]] | (np.diff(candidates, prepend=-2) > 1))
        sizes = np.diff(firsts, append=len(candidates))
        chosen = candidates[np.repeat(_choose_words(example[candidates[firsts]], sizes, wanted, rng), sizes)]
    else:
        chosen = candidates[_choose_pieces(example[candidates], wanted, rng)]

    corrupted, draw = ids.copy(), rng.random(len(chosen))
    corrupted[chosen[draw < masking.mask]] = tokenizer.mask_id
    replaced = chosen[draw >= masking.mask + masking.keep]
    corrupted[replaced] = rng.integers(len(tokenizer), size=len(replaced))

    row, column = np.divmod(chosen, length)
    slot = np.arange(len(chosen)) - np.searchsorted(row, row)
    result = rows | {"input_ids": corrupted.reshape(count, length)}
    for name, values in (("positions", column), ("ids", ids[chosen]), ("weights", 1)):
        table = np.zeros((count, masking.slots(length, per_row)), np.float32 if name == "weights" else np.int32)
        table[row, slot] = values
        result[f"masked_{name}"] = table
    return result


def next_tokens(rows: Rows) -> Rows:
    """The left-to-right objective: nothing is hidden, and every position predicts the next piece of its example."""
    examples = rows["example_ids"]
    return rows | {
        "masked_positions": np.broadcast_to(np.arange(examples.shape[1], dtype=np.int32), examples.shape).copy(),
        "masked_ids": np.roll(rows["input_ids"], -1, axis=1),
        "masked_weights": ((examples > 0) & (np.roll(rows["position_ids"], -1, axis=1) > 0)).astype(np.float32),
    }


def _shuffle_within(example: np.ndarray, examples: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of `example`, grouped by its values and in random order within each."""
    # One sort of (example, noise, index) packed in 64 bits is several times faster than an argsort.
    index_bits, example_bits = len(example).bit_length(), examples.bit_length()
    noise = rng.integers(1 << (63 - index_bits - example_bits), size=len(example))
    keys = example.astype(np.int64) << (63 - example_bits) | noise << index_bits | np.arange(len(example))
    return np.sort(keys) & ((1 << index_bits) - 1)


def _choose_pieces(example: np.ndarray, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The indices that `_choose_words` would take if every word were one piece."""
    counts = np.bincount(example, minlength=len(wanted))
    firsts = ranges(np.cumsum(counts) - counts, np.minimum(counts, wanted))
    return np.sort(_shuffle_within(example, len(wanted), rng)[firsts])


def _choose_words(example: np.ndarray, sizes: np.ndarray, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which words are taken: each example's in random order, skipping any that would exceed its count."""
    order = _shuffle_within(example, len(wanted), rng)
    taken, left = np.zeros(len(sizes), bool), wanted.copy()
    while len(order := order[sizes[order] <= left[example[order]]]):
        owner, size = example[order], sizes[order]
        before = np.cumsum(size) - size
        opens = np.flatnonzero(np.diff(owner, prepend=-1))
        fits = before + size - np.repeat(before[opens], np.diff(opens, append=len(order))) <= left[owner]
        taken[order[fits]] = True
        left -= np.bincount(owner[fits], size[fits], len(left)).astype(int)
        order = order[~fits]
    return taken


@functools.lru_cache(4)
def _continuations(tokenizer: Tokenizer) -> np.ndarray:
    return np.array([piece.startswith("##") for piece in tokenizer.pieces])
