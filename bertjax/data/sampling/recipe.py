"""What a pre-training row holds, and how documents become such rows."""

import dataclasses
import random
from collections.abc import Iterator

import numpy as np

from bertjax.data.sampling import examples, packing
from bertjax.data.sampling.examples import Documents, Excerpt
from bertjax.data.sampling.masking import Masking, mask, next_tokens
from bertjax.data.sampling.packing import Placement, Rows
from bertjax.text.tokenizer import Template, Tokenizer

_TOKENS_AT_A_TIME = 1 << 15  # Filled and masked together. Larger working arrays spend their time in page faults.


@dataclasses.dataclass(frozen=True)
class RowRecipe:
    length: int
    masking: Masking | None  # None predicts every next token instead.
    examples: str = "pairs"
    short_seq_prob: float = 0.1
    pack: bool = True
    next_sentence: bool = True

    @property
    def per_row(self) -> int:
        """The most examples that a row holds."""
        if self.pack and self.examples != "full_sentences":
            return packing.examples_per_row(self.length)
        return 1

    def shapes(self) -> dict[str, tuple[int, type]]:
        """The width and type of each array of a batch."""
        slots = self.masking.slots(self.length, self.per_row) if self.masking else self.length
        shapes: dict[str, tuple[int, type]] = {
            "input_ids": (self.length, np.int32),
            "token_type_ids": (self.length, np.int16),
            "example_ids": (self.length, np.int16),
            "position_ids": (self.length, np.int16),
            "masked_positions": (slots, np.int32),
            "masked_ids": (slots, np.int32),
            "masked_weights": (slots, np.float32),
        }
        if self.next_sentence:
            shapes["cls_positions"] = (self.per_row, np.int32)
            shapes["next_sentence_labels"] = (self.per_row, np.int32)
            shapes["next_sentence_weights"] = (self.per_row, np.float32)
        return shapes


def one_pass(recipe: RowRecipe, text: Documents, template: Template, rng: random.Random) -> Iterator[Excerpt]:
    """The recipe's kind of excerpt, from each document in turn."""
    if recipe.examples == "pairs":
        return examples.pairs(text, recipe.length, template, recipe.short_seq_prob, rng)
    return examples.single_spans(text, recipe.length, template)


def make_rows(
    recipe: RowRecipe,
    tokens: np.ndarray,
    placed: Placement,
    count: int,
    tokenizer: Tokenizer,
    mask_rng: np.random.Generator,
) -> Rows:
    """`count` finished rows, with the arrays of `recipe.shapes()`."""
    result: Rows = {name: np.empty((count, width), dtype) for name, (width, dtype) in recipe.shapes().items()}
    rows_at_a_time = max(_TOKENS_AT_A_TIME // recipe.length, 1)
    for start in range(0, count, rows_at_a_time):
        stop = min(start + rows_at_a_time, count)
        inside = placed.in_rows(start, stop)
        rows = packing.assemble(tokens, inside, stop - start, recipe.length, recipe.per_row, tokenizer)
        rows = mask(rows, recipe.masking, tokenizer, mask_rng) if recipe.masking else next_tokens(rows)
        for name, array in result.items():
            array[start:stop] = rows[name]
    return result
