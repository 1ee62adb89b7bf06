"""Batches for pre-training. The batch at a step depends on the store, the recipe, the seed and that step alone.

A batch's rows are split among a fixed number of lanes. Each lane takes its rows from a window: the next parts of the
shuffled corpus, paired, packed, masked and shuffled into a fixed number of rows. Any window can be built by itself,
so there is no cursor to save, resuming costs the same at any step, and a host builds only the lanes that it needs.

The price is that a window's text does not come out exactly even. The few percent left over wait for the next epoch,
and a shortfall is made up with fresh pairs from the same text.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np

from bertjax.data.sampling import examples, masking, packing
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.parts import Part, Parts
from bertjax.data.sampling.prefetching import in_order
from bertjax.data.sampling.shuffling import shuffled
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

EVAL_LENGTH = 128

_WINDOW_TOKENS, _BLOCK_TOKENS = 1 << 18, 1 << 24
_CHUNK_TOKENS = 1 << 15  # Filled and masked at a time. Larger working arrays spend their time in page faults.
_ROWS_PER_LANE, _MOST_LANES = 8, 256
_PILOT_WINDOWS = 3
_NEXT_SENTENCE = ("cls_positions", "next_sentence_labels", "next_sentence_weights")


@dataclasses.dataclass(frozen=True)
class RowRecipe:
    length: int
    masking: masking.Masking | None  # None predicts every next token instead.
    examples: str = "pairs"
    short_seq_prob: float = 0.1
    pack: bool = True
    next_sentence: bool = True

    @property
    def per_row(self) -> int:
        return packing.examples_per_row(self.length) if self.pack and self.examples != "full_sentences" else 1

    def shapes(self) -> dict[str, tuple[int, type]]:
        """The width and type of each array of a batch."""
        slots = self.masking.slots(self.length, self.per_row) if self.masking else self.length
        shapes: dict[str, tuple[int, type]] = {"input_ids": (self.length, np.int32)}
        shapes |= dict.fromkeys(("token_type_ids", "example_ids", "position_ids"), (self.length, np.int16))
        for names, width in [
            (("masked_positions", "masked_ids", "masked_weights"), slots),
            (_NEXT_SENTENCE, self.per_row),
        ][: 1 + self.next_sentence]:
            shapes |= {name: (width, np.float32 if name.endswith("weights") else np.int32) for name in names}
        return shapes


@dataclasses.dataclass(frozen=True)
class Yield:
    """What an average row holds, measured on a few windows."""

    examples: float
    fill: float
    true_pairs: float  # The share of examples whose second span really follows the first.
    epochs: float  # The share of the training text that it uses up.


class Pipeline:
    def __init__(
        self,
        parts: Parts,
        tokenizer: Tokenizer,
        recipe: RowRecipe,
        batch_size: int,
        seed: Sequence[int],
        weights: Sequence[float] = (),
    ):
        """`weights` gives each source's share of the tokens. By default that follows its size."""
        self._parts, self._tokenizer, self._recipe, self._seed = parts, tokenizer, recipe, tuple(seed)
        most = min(max(batch_size // _ROWS_PER_LANE, 1), _MOST_LANES)
        self._lanes = max(count for count in range(1, most + 1) if batch_size % count == 0)
        self._lane_rows = batch_size // self._lanes
        tokens = min(_WINDOW_TOKENS, _BLOCK_TOKENS // self._lanes)
        self._window_steps = max(tokens // (recipe.length * self._lane_rows), 1)
        self._window_rows = self._window_steps * self._lane_rows

        # Neighbouring parts are shuffled as one run when a single part would be too short for whole rows.
        self._run = math.ceil(2 * recipe.length / parts.size)
        self._runs = [math.ceil(count / self._run) for count in parts.training_counts]
        sizes = np.array(weights or parts.training_counts, float) * np.sign(self._runs)
        if not sizes.sum():
            raise UserError("data.weights gives no weight to any source that has text left after the hold-out.")
        self._shares = sizes / sizes.sum()
        self._runs_per_window = max(self._window_rows * recipe.length / (self._run * parts.size), 2.0)
        self.per_row = self._measure()

    def window(self, index: int) -> Rows:
        rng = random.Random(repr([*self._seed, index]))
        text, placed = self._place(index, rng)
        generator = np.random.default_rng(rng.getrandbits(64))
        placed[:, packing.ROW] = generator.permutation(self._window_rows)[placed[:, packing.ROW]]
        return _finish(text, placed, self._window_rows, self._recipe, self._tokenizer, generator)

    def batches(self, start: int, stop: int, rows: np.ndarray, parallel: bool = True) -> Iterator[Rows]:
        """The given rows of the global batch, for the steps from `start` to `stop`, counted from the phase's start."""
        lanes, lane_of_row = np.unique(rows // self._lane_rows, return_inverse=True)
        first, steps = start // self._window_steps, self._window_steps
        windows = in_order(
            lambda n: self.window((first + n // len(lanes)) * self._lanes + int(lanes[n % len(lanes)])),
            (math.ceil(stop / steps) - first) * len(lanes),
            self._recipe.shapes(),
            ahead=len(lanes) if parallel else 0,
        )
        picked = lane_of_row * self._lane_rows + rows % self._lane_rows
        for step in range(start, stop):
            if step == start or step % steps == 0:
                block = list(itertools.islice(windows, len(lanes)))
            span = slice(step % steps * self._lane_rows, (step % steps + 1) * self._lane_rows)
            yield {name: np.concatenate([window[name][span] for window in block])[picked] for name in block[0]}

    def _text(self, window: int) -> tuple[examples.Documents, int]:
        """A window's documents, and how many parts they came from."""
        runs: list[list[Part]] = []
        for source, share in enumerate(self._shares):
            pace, count = share * self._runs_per_window, self._parts.training_counts[source]
            for position in range(math.ceil(window * pace), math.ceil((window + 1) * pace)):
                first = shuffled(position, self._runs[source], (*self._seed, source)) * self._run
                runs.append(
                    [self._parts.training_part(source, at) for at in range(first, min(first + self._run, count))]
                )
        text = self._parts.read(runs)
        if not text.documents:
            raise UserError("The corpus is too small: no text is left for training after the hold-out.")
        return text, sum(map(len, runs))

    def _place(self, window: int, rng: random.Random) -> tuple[examples.Documents, np.ndarray]:
        text, recipe = self._text(window)[0].shuffled(rng), self._recipe
        if recipe.examples == "full_sentences":
            text = examples.joined(text, self._tokenizer.sep_id)
        endless = itertools.chain.from_iterable(_one_pass(text, recipe, rng) for _ in itertools.count())
        return text, packing.place(endless, self._window_rows, recipe.length, recipe.per_row)

    def _measure(self) -> Yield:
        """Sets the pace through the corpus, so that a window gets as much text as its rows use on average."""
        placed, read_tokens, read_parts = [], 0, 0
        for window in range(_PILOT_WINDOWS):
            text, parts = self._text(window)
            read_tokens, read_parts = read_tokens + len(text.tokens), read_parts + parts
            placed.append(self._place(window, random.Random(window))[1])
        _, a_length, _, b_length, is_random, used = np.concatenate(placed).T[: packing.ROW]
        rows, training_parts = _PILOT_WINDOWS * self._window_rows, sum(self._parts.training_counts)
        parts_used = used.sum() / read_tokens * read_parts
        # A window always reads enough for its random spans to come from elsewhere.
        self._runs_per_window = max(parts_used / _PILOT_WINDOWS * sum(self._runs) / training_parts, len(self._runs), 2)
        return Yield(
            examples=len(used) / rows,
            fill=float((a_length + b_length + 2 + (b_length > 0)).sum() / (rows * self._recipe.length)),
            true_pairs=float(np.mean((b_length > 0) & (is_random == 0))),
            epochs=float(parts_used / rows / training_parts),
        )


def evaluation_rows(parts: Parts, tokenizer: Tokenizer, training: RowRecipe, length: int, most: int) -> Rows:
    """Held-out pairs with the paper's masks, the same for every recipe and seed; at most `most` rows."""
    recipe = RowRecipe(length, training.masking and masking.Masking(), next_sentence=training.next_sentence)
    rng = random.Random(0)
    text = parts.read([part] for part in parts.held_out).shuffled(rng)
    placed = packing.place(_one_pass(text, recipe, rng), most, length, recipe.per_row)
    if not len(placed):
        raise UserError("The corpus is too small to hold text out for evaluation. Add text, or set data.held_out=0.")
    rows = _finish(text, placed, placed[:, packing.ROW].max() + 1, recipe, tokenizer, np.random.default_rng(0))
    if training.examples != "pairs":  # Such a model has never seen the second token type.
        rows["token_type_ids"][:] = 0
    return rows


def _one_pass(text: examples.Documents, recipe: RowRecipe, rng: random.Random) -> Iterator[examples.Example]:
    if recipe.examples == "pairs":
        return examples.pairs(text, recipe.length, recipe.short_seq_prob, rng)
    return examples.runs(text, recipe.length)


def _finish(
    text: examples.Documents,
    placed: np.ndarray,
    count: int,
    recipe: RowRecipe,
    tokenizer: Tokenizer,
    generator: np.random.Generator,
) -> Rows:
    result: Rows = {name: np.empty((count, width), dtype) for name, (width, dtype) in recipe.shapes().items()}
    size = max(_CHUNK_TOKENS // recipe.length, 1)
    for first in range(0, count, size):
        chunk = placed[placed[:, packing.ROW] // size == first // size]
        chunk[:, packing.ROW] -= first
        rows = packing.assemble(text.tokens, chunk, min(size, count - first), recipe.length, recipe.per_row, tokenizer)
        rows = masking.mask(rows, recipe.masking, tokenizer, generator) if recipe.masking else masking.next_tokens(rows)
        for name, array in result.items():
            array[first : first + size] = rows[name]
    return result
