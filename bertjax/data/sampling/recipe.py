"""What a pre-training row holds, how documents are cut and placed to make one, and the rows of evaluation."""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import indexes, shards
from bertjax.data.sampling import examples, order, packing
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.masking import Masking, mask, next_tokens
from bertjax.data.sampling.packing import Places, Rows
from bertjax.data.sampling.parts import Parts
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text.examples import Template
from bertjax.text.tokenizer import Tokenizer

_NEXT_SENTENCE_ARRAYS = ("cls_positions", "next_sentence_labels", "next_sentence_weights")
EVAL_LENGTH = 128
_PARTS_AT_A_TIME = 256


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
        shapes = packing.shapes(self.length, self.per_row)
        if not self.next_sentence:
            shapes = {name: shape for name, shape in shapes.items() if name not in _NEXT_SENTENCE_ARRAYS}
        return shapes | {
            "masked_positions": (slots, np.int32),
            "masked_ids": (slots, np.int32),
            "masked_weights": (slots, np.float32),
        }


class PlacedText(NamedTuple):
    """All that `packing.write` needs to make rows of some text."""

    tokens: np.ndarray
    placed: Places


def place_all(
    recipe: RowRecipe,
    text: Documents,
    template: Template,
    seed: Sequence[int | str],
    truncation_seed: Sequence[int | str] = (),
) -> PlacedText:
    """One pass over the text, in as many rows as it takes. That number depends on `seed`, and not on the other."""
    if recipe.examples in examples.PAIR_KINDS:
        rng = order.generator(seed)
        truncation_rng = order.generator([*truncation_seed, "truncation"])
        excerpts = examples.pairs(
            text, recipe.length, template, recipe.short_seq_prob, rng, recipe.examples, truncation_rng
        )
    else:
        if recipe.examples == "full_sentences":
            shuffled = text.reordered(order.permutation(len(text.documents), seed))
            text = examples.joined(shuffled, separator=template.after)
        excerpts = examples.single_spans(text, recipe.length, template)
    return PlacedText(text.tokens, packing.place(excerpts, len(excerpts), recipe.length, recipe.per_row, template))


def unseen_text(parts: Parts, index_folders: Sequence[files.Path] = ()) -> Documents:
    """Returns the held-out text without the passages that the training text has too. Every host must call this.

    A passage is one or more sentences in a row. A very short one, such as a heading, recurs by itself and stays.
    """
    text = parts.held_out_text
    if not len(text.tokens):
        return text
    lengths = np.diff(text.sentences)
    is_trained_on = _is_trained_on(text, parts, index_folders)
    documents: list[list[int]] = []  # The sentences of each. One is cut in two where a passage is taken out.
    for first, stop in text.documents.tolist():
        documents.append([])
        for is_repeated, group in itertools.groupby(range(first, stop), key=is_trained_on.__getitem__):
            passage = list(group)
            is_all_of_it = len(passage) == stop - first
            if is_repeated and (is_all_of_it or lengths[passage].sum() >= shards.FEWEST_TOKENS):
                documents.append([])
            else:
                documents[-1] += passage

    is_kept = np.isin(np.arange(len(lengths)), list(itertools.chain.from_iterable(documents)))
    edges = np.cumsum([0, *(len(sentences) for sentences in documents if sentences)])
    return Documents(
        tokens=text.tokens[np.repeat(is_kept, lengths)],
        sentences=np.cumsum([0, *lengths[is_kept]]),
        documents=np.column_stack([edges[:-1], edges[1:]]),
    )


def evaluation_rows(text: Documents, tokenizer: Tokenizer, training: RowRecipe, length: int, most: int) -> Rows:
    """Held-out pairs with the paper's masks, the same for every recipe and seed; at most `most` rows.

    Only a model that learns the order of sentences gets other pairs, since its labels mean something else.
    """
    if not len(text.tokens):
        raise UserError("The corpus is too small to hold text out for evaluation. Add text, or set data.held_out=0.")
    masking = Masking() if training.masking else None
    kind = "order" if training.examples == "order" else "pairs"
    recipe = RowRecipe(length, masking, kind, next_sentence=training.next_sentence)
    rng = random.Random(0)
    shuffled = text.reordered(rng.sample(range(len(text.documents)), len(text.documents)))
    excerpts = examples.pairs(shuffled, length, tokenizer.template, recipe.short_seq_prob, rng, kind)
    placed = packing.place(excerpts, most, length, recipe.per_row, tokenizer.template)
    rows = packing.assemble(text.tokens, placed, len(placed.table), length, recipe.per_row, tokenizer)
    if training.examples not in examples.PAIR_KINDS:  # Such a model has never seen the second token type.
        rows["token_type_ids"][:] = 0
    rows = mask(rows, masking, tokenizer, np.random.default_rng(0)) if masking else next_tokens(rows)
    return {name: rows[name] for name in recipe.shapes()}


def _is_trained_on(text: Documents, parts: Parts, index_folders: Sequence[files.Path]) -> np.ndarray:
    """Returns whether each of the held-out sentences is also in a training part."""

    def hashes_of(some: Documents) -> np.ndarray:
        return shards.sentence_hashes(some.tokens, np.diff(some.sentences))

    held_out_hashes = hashes_of(text)
    sections = [
        (source, first, min(first + _PARTS_AT_A_TIME, count))
        for source, count in enumerate(parts.training_counts)
        for first in range(0, count, _PARTS_AT_A_TIME)
    ]

    def found_in(section: int) -> list[int]:
        training_text = parts.read([parts.training_section(*sections[section])])
        return np.flatnonzero(np.isin(held_out_hashes, hashes_of(training_text))).tolist()

    index = indexes.StoreIndex(
        kind="repeats-v1",
        identity=[parts.identity(source) for source in range(len(parts.sources))],
        activity="Looking for held-out text in the training text",
        entries=len(sections),
        compute=found_in,
        is_remote=parts.is_remote,
    )
    return np.isin(np.arange(len(held_out_hashes)), index.open(index_folders))
