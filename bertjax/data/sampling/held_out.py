"""The rows that a pre-training run is evaluated on."""

import random

import numpy as np

from bertjax.data.sampling import packing
from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.recipe import RowRecipe, make_rows, one_pass
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

EVAL_LENGTH = 128


def evaluation_rows(parts: Parts, tokenizer: Tokenizer, training: RowRecipe, length: int, most: int) -> Rows:
    """Held-out pairs with the paper's masks, the same for every recipe and seed; at most `most` rows."""
    masking = Masking() if training.masking else None
    recipe = RowRecipe(length, masking, next_sentence=training.next_sentence)
    rng = random.Random(0)
    text = parts.read([part] for part in parts.held_out).shuffled(rng)
    excerpts = one_pass(recipe, text, tokenizer.template, rng)
    placed = packing.place(excerpts, most, length, recipe.per_row, tokenizer.template)
    if not len(placed):
        raise UserError("The corpus is too small to hold text out for evaluation. Add text, or set data.held_out=0.")
    count = int(placed.row.max()) + 1
    rows = make_rows(recipe, text.tokens, placed, count, tokenizer, np.random.default_rng(0))
    if training.examples != "pairs":  # Such a model has never seen the second token type.
        rows["token_type_ids"][:] = 0
    return rows
