"""Groups a source's training text into windows, and counts the rows that each one gives.

A section is a few neighbouring parts, which one request fetches. A window is several sections from all over the
source. Its text is cut into examples and packed into rows together, and random second spans come from within it.
With four windows:

    section   0  1  2  3  4  5  6  7  8  9  10  11 ...
    window    0  1  2  3  0  1  2  3  0  1   2   3

How many rows a window gives depends on how its pairs are drawn. So each window has a fixed set of drawings, as the
original has `dupe_factor` copies of its corpus, and epochs take them in turn. The rows of every drawing are counted
once and kept in the store. From those counts alone, `order` finds any step's rows.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import indexes
from bertjax.data.sampling import packing
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.recipe import PlacedText, RowRecipe, place_all
from bertjax.system import files
from bertjax.text.examples import Template

# Goes up with any change, in this file or those that it calls, that gives a window other rows.
_COUNTS_VERSION = 1
_FEWEST_WINDOW_SECTIONS = 8
_FEWEST_WINDOW_ROWS = 64  # Its last row is half empty on average.
_SMALLEST_WINDOW_TOKENS = 1 << 17
_LARGEST_WINDOW_TOKENS = 1 << 20
_ALL_SOURCES_TOKENS = 1 << 21  # A lane holds a window of each source, so with many sources the windows shrink.
_WANTED_SECTIONS = 256  # Sections grow, for larger requests, only once a source has this many.
_FEWEST_DRAWINGS = 10  # The original's default `dupe_factor`.
_MOST_DRAWINGS = 40  # The paper's number of epochs.
_DRAWN_TOKENS = 1 << 30  # A source gets more than the fewest drawings while it takes only seconds to count them.


class Totals(NamedTuple):
    """What some rows hold."""

    examples: int
    true_pairs: int  # Examples whose second span really follows the first.
    columns: int  # Those that are not padding.
    tokens: int  # Of text, with the random second spans.
    consumed: int  # The tokens of the text that the rows were made from.
    truncated: int  # Those of them that did not fit.


@dataclasses.dataclass(frozen=True)
class WindowCounts:
    rows: np.ndarray  # [windows, drawings]
    totals: Totals  # Of all those rows.


class Windows:
    """One source's."""

    def __init__(self, parts: Parts, source: int, recipe: RowRecipe, template: Template):
        self._parts = parts
        self._source = source
        self._recipe = recipe
        self._template = template
        self.tokens = parts.training_counts[source] * parts.size  # Roughly.

        largest_window = _clamp(
            _ALL_SOURCES_TOKENS // len(parts.sources), _SMALLEST_WINDOW_TOKENS, _LARGEST_WINDOW_TOKENS
        )
        section_tokens = min(self.tokens // _WANTED_SECTIONS, largest_window // _FEWEST_WINDOW_SECTIONS)
        parts_for_whole_rows = math.ceil(2 * recipe.length / parts.size)
        self._section_parts = max(section_tokens // parts.size, parts_for_whole_rows)
        self._sections = math.ceil(parts.training_counts[source] / self._section_parts)

        smallest_window = max(_SMALLEST_WINDOW_TOKENS, _FEWEST_WINDOW_ROWS * recipe.length)
        window_sections = max(smallest_window // (self._section_parts * parts.size), _FEWEST_WINDOW_SECTIONS)
        self.count = max(self._sections // window_sections, 1)

        self._drawings = _clamp(_DRAWN_TOKENS // max(self.tokens, 1), _FEWEST_DRAWINGS, _MOST_DRAWINGS)
        if recipe.examples == "documents":  # Nothing about them is random.
            self._drawings = 1

    def read(self, window: int) -> Documents:
        part_count = self._parts.training_counts[self._source]
        firsts = [section * self._section_parts for section in range(window, self._sections, self.count)]
        return self._parts.read(
            self._parts.training_section(self._source, first, min(first + self._section_parts, part_count))
            for first in firsts
        )

    def draw(self, text: Documents, window: int, drawing: int, truncation_seed: Sequence[int] = ()) -> PlacedText:
        """The rows of one drawing of a window, whose text is `text`."""
        return place_all(self._recipe, text, self._template, (window, drawing), truncation_seed)

    def counts(self, index_folders: Sequence[files.Path]) -> WindowCounts:
        """Returns the windows' counts from the index, which is made if it is missing. Every host must call this."""
        recipe, template = self._recipe, self._template
        identity = [
            self._parts.identity(self._source),
            [self._section_parts, self.count, self._drawings],
            [recipe.length, recipe.per_row, recipe.examples, float(recipe.short_seq_prob)],
            [len(template.before), len(template.between), len(template.after)],
        ]
        index = indexes.StoreIndex(
            kind=f"rows-v{_COUNTS_VERSION}",
            identity=identity,
            activity=f"Counting the rows of {self._parts.sources[self._source].name} at length {recipe.length}",
            entries=self.count,
            compute=self._count,
            is_remote=self._parts.is_remote,
        )
        rows, totals = np.hsplit(index.open(index_folders).reshape(self.count, -1).astype(np.int64), [self._drawings])
        return WindowCounts(rows, Totals(*totals.sum(axis=0).tolist()))

    def _count(self, window: int) -> list[int]:
        """The rows of each drawing, and then the `Totals` of them all."""
        text = self.read(window)
        rows = []
        totals = np.zeros(len(Totals._fields), np.int64)
        for drawing in range(self._drawings):
            tokens, placed = self.draw(text, window, drawing)
            rows.append(len(placed.table))
            totals += self._totals(placed.excerpts, separators=len(tokens) - len(text.tokens))
        return [*rows, *totals.tolist()]

    def _totals(self, excerpts: np.ndarray, separators: int) -> Totals:
        """Returns the counts of a window's rows and tokens.

        `separators` is how many of the excerpts' tokens stand between joined documents, and are not text.
        """
        b_lengths = excerpts["b_length"]
        is_random = excerpts["is_random"] > 0
        is_true_pair = (b_lengths > 0) & ~is_random & (excerpts["is_swapped"] == 0)
        tokens = int(excerpts["a_length"].sum() + b_lengths.sum()) - separators
        consumed = int(excerpts["consumed"].sum()) - separators
        kept = tokens - int(b_lengths[is_random].sum())
        return Totals(
            examples=len(excerpts),
            true_pairs=int(np.count_nonzero(is_true_pair)),
            columns=int(packing.sizes(excerpts, self._template).sum()),
            tokens=tokens,
            consumed=consumed,
            truncated=consumed - kept,
        )


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))
