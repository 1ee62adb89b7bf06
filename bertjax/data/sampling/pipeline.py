"""Batches for pre-training. The batch at a step depends on the store, the recipe, the seed and that step alone.

A lane is a fixed share of every batch's rows, such as rows 8 to 15. A window is one lane's rows for a fixed number of
steps: the next parts of the shuffled corpus, paired, packed, masked and shuffled. With four lanes:

                     lane 0     lane 1     lane 2     lane 3
    steps 0 to 63    window 0   window 1   window 2   window 3
    steps 64 to 127  window 4   window 5   window 6   window 7

Any window can be built by itself, so there is no cursor to save, resuming costs the same at any step, and a host
builds only the lanes that it needs.

The price is that a window's text does not come out exactly even. The few percent left over wait for the next epoch,
and a shortfall is made up with fresh pairs from the same text.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator, Sequence

import numpy as np

from bertjax.data.sampling import examples, packing
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.order import ReadingOrder
from bertjax.data.sampling.packing import Placement, Rows
from bertjax.data.sampling.parts import Part, Parts
from bertjax.data.sampling.prefetching import in_order
from bertjax.data.sampling.recipe import RowRecipe, make_rows, one_pass
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

_WINDOW_TOKENS = 1 << 18
_ALL_LANES_TOKENS = 1 << 24  # With many lanes, windows shrink so that one from each still fits in this.
_FEWEST_LANE_ROWS = 8
_MOST_LANES = 256
_FEWEST_SECTIONS = 2  # A window always reads enough for its random spans to come from elsewhere.
_MEASURED_WINDOWS = 3


@dataclasses.dataclass(frozen=True)
class Yield:
    """What an average row holds, measured on a few windows."""

    examples: float
    fill: float  # The share of its columns that are not padding.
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
        self._parts = parts
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._seed = tuple(seed)
        self._order = ReadingOrder(parts, recipe.length, weights, seed)

        self._lanes = _lane_count(batch_size)
        self._lane_rows = batch_size // self._lanes
        window_tokens = min(_WINDOW_TOKENS, _ALL_LANES_TOKENS // self._lanes)
        self._window_steps = max(window_tokens // (recipe.length * self._lane_rows), 1)
        self._window_rows = self._window_steps * self._lane_rows

        self.per_row, self._sections_per_window = self._measure()

    def batches(self, start: int, stop: int, rows: np.ndarray, parallel: bool = True) -> Iterator[Rows]:
        """The given rows of the global batch, for the steps from `start` to `stop`, counted from the phase's start."""
        lanes, lane_of_row = np.unique(rows // self._lane_rows, return_inverse=True)
        rows_among_lanes = lane_of_row * self._lane_rows + rows % self._lane_rows
        windows = self._windows(lanes.tolist(), start, stop, parallel)
        for step in range(start, stop):
            step_in_window = step % self._window_steps
            if step == start or step_in_window == 0:
                window_of_each_lane = list(itertools.islice(windows, len(lanes)))
            this_step = slice(step_in_window * self._lane_rows, (step_in_window + 1) * self._lane_rows)
            batch = {}
            for name in window_of_each_lane[0]:
                whole_lanes = np.concatenate([window[name][this_step] for window in window_of_each_lane])
                batch[name] = whole_lanes[rows_among_lanes]
            yield batch

    def window(self, index: int) -> Rows:
        """All the rows of one window."""
        rng = random.Random(repr([*self._seed, index]))
        text = self._read(self._order.sections(index, self._sections_per_window))
        tokens, placed = self._place(text, rng)
        array_rng = np.random.default_rng(rng.getrandbits(64))
        shuffled_rows = array_rng.permutation(self._window_rows).astype(np.int32)
        placed = dataclasses.replace(placed, row=shuffled_rows[placed.row])
        return make_rows(self._recipe, tokens, placed, self._window_rows, self._tokenizer, array_rng)

    def _windows(self, lanes: Sequence[int], start: int, stop: int, parallel: bool) -> Iterator[Rows]:
        """The windows of these lanes that cover the steps from `start` to `stop`, by step and then by lane."""
        skipped_per_lane = start // self._window_steps
        needed_per_lane = math.ceil(stop / self._window_steps) - skipped_per_lane

        def build(number: int) -> Rows:
            built_per_lane, which_lane = divmod(number, len(lanes))
            return self.window((skipped_per_lane + built_per_lane) * self._lanes + lanes[which_lane])

        ahead = len(lanes) if parallel else 0
        return in_order(build, needed_per_lane * len(lanes), self._recipe.shapes(), ahead)

    def _read(self, sections: Sequence[Sequence[Part]]) -> Documents:
        text = self._parts.read(sections)
        if not text.documents:
            raise UserError("The corpus is too small: no text is left for training after the hold-out.")
        return text

    def _place(self, text: Documents, rng: random.Random) -> tuple[np.ndarray, Placement]:
        """Fills a window's rows, going through the text again if need be. Returns the tokens that excerpts index."""
        recipe, template = self._recipe, self._tokenizer.template
        text = text.shuffled(rng)
        if recipe.examples == "full_sentences":
            text = examples.joined(text, separator=template.after)
        endless = itertools.chain.from_iterable(one_pass(recipe, text, template, rng) for _ in itertools.count())
        return text.tokens, packing.place(endless, self._window_rows, recipe.length, recipe.per_row, template)

    def _measure(self) -> tuple[Yield, float]:
        """What a row holds, and how many sections give a window as much text as its rows use on average."""
        length = self._recipe.length
        first_guess = max(self._window_rows * length / self._order.section_tokens, _FEWEST_SECTIONS)
        parts_read = tokens_read = tokens_consumed = example_count = filled_columns = true_pairs = 0
        for index in range(_MEASURED_WINDOWS):
            sections = self._order.sections(index, first_guess)
            text = self._read(sections)
            _, placed = self._place(text, random.Random(index))
            parts_read += sum(map(len, sections))
            tokens_read += len(text.tokens)
            tokens_consumed += int(placed.consumed.sum())
            example_count += len(placed)
            filled_columns += int(placed.size.sum())
            true_pairs += int(np.count_nonzero(placed.is_pair & (placed.is_random == 0)))

        rows = _MEASURED_WINDOWS * self._window_rows
        training_parts = sum(self._parts.training_counts)
        parts_consumed = tokens_consumed / tokens_read * parts_read
        per_row = Yield(
            examples=example_count / rows,
            fill=filled_columns / (rows * length),
            true_pairs=true_pairs / example_count,
            epochs=parts_consumed / rows / training_parts,
        )
        # A resumed run reads the same text only while this comes out the same to the last bit.
        sections_consumed = parts_consumed / _MEASURED_WINDOWS * sum(self._order.section_counts) / training_parts
        return per_row, max(sections_consumed, len(self._parts.sources), _FEWEST_SECTIONS)


def _lane_count(batch_size: int) -> int:
    """As many lanes as share the batch evenly, within the limits."""
    most = min(max(batch_size // _FEWEST_LANE_ROWS, 1), _MOST_LANES)
    return max(count for count in range(1, most + 1) if batch_size % count == 0)
