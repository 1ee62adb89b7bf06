"""The order in which training reads the corpus: each source shuffled anew every epoch, and mixed by its weight."""

import math
from collections.abc import Sequence

import numpy as np

from bertjax.data.sampling.parts import Part, Parts
from bertjax.data.sampling.shuffling import shuffled
from bertjax.errors import UserError


class ReadingOrder:
    """What is shuffled is sections: single parts, or a few neighbours where one would be too short for whole rows."""

    def __init__(self, parts: Parts, row_length: int, weights: Sequence[float], seed: Sequence[int]):
        self._parts = parts
        self._seed = tuple(seed)
        self._parts_per_section = math.ceil(2 * row_length / parts.size)
        self.section_tokens = self._parts_per_section * parts.size
        self.section_counts = [math.ceil(count / self._parts_per_section) for count in parts.training_counts]

        has_text = np.greater(self.section_counts, 0)
        usable_weights = np.where(has_text, weights or parts.training_counts, 0.0)
        if not usable_weights.sum():
            raise UserError("data.weights gives no weight to any source that has text left after the hold-out.")
        self._shares = usable_weights / usable_weights.sum()

    def sections(self, turn: int, per_turn: float) -> list[list[Part]]:
        """What a reader gets at one turn, if it takes `per_turn` sections a turn on average."""
        sections = []
        for source, share in enumerate(self._shares):
            pace = share * per_turn
            for position in range(math.ceil(turn * pace), math.ceil((turn + 1) * pace)):
                sections.append(self._section(source, position))
        return sections

    def _section(self, source: int, position: int) -> list[Part]:
        """The section at a position of a source's endless order."""
        number = shuffled(position, self.section_counts[source], (*self._seed, source))
        first = number * self._parts_per_section
        stop = min(first + self._parts_per_section, self._parts.training_counts[source])
        return [self._parts.training_part(source, ordinal) for ordinal in range(first, stop)]
