"""Cuts documents into the texts of examples. Only positions are handled here; `packing` copies the tokens."""

import bisect
import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.errors import UserError
from bertjax.text.tokenizer import Template

KINDS = ("pairs", "documents", "full_sentences")

_TRIES_FOR_ANOTHER_DOCUMENT = 10  # As in the original.


class Excerpt(NamedTuple):
    """The text of one example: a span A of `Documents.tokens` and, in a pair, a span B."""

    a_start: int
    a_length: int
    b_start: int = 0
    b_length: int = 0  # 0 when there is no B.
    is_random: bool = False  # Whether B was drawn from elsewhere, instead of following A.
    consumed: int = 0  # How many tokens it took from its document, counting those that truncation then dropped.


@dataclasses.dataclass(frozen=True)
class Documents:
    tokens: np.ndarray
    sentences: list[int]  # Where each sentence starts in `tokens`, and at the end their length.
    documents: list[tuple[int, int]]  # Each one's first sentence, and the one after its last.
    identities: list[int]  # Equal for copies of one document, which a small corpus may bring.

    def shuffled(self, rng: random.Random) -> "Documents":
        order = rng.sample(range(len(self.documents)), len(self.documents))
        return dataclasses.replace(
            self, documents=[self.documents[i] for i in order], identities=[self.identities[i] for i in order]
        )


def pairs(
    text: Documents, length: int, template: Template, short_seq_prob: float, rng: random.Random
) -> Iterator[Excerpt]:
    """One pass of sentence pairs, drawn as the original's create_pretraining_data.py draws them."""
    budget = _text_budget(length, template, is_pair=True)
    starts = text.sentences
    uniform = rng.random  # int(uniform() * n) is several times faster than rng.randrange(n).
    for (first, end), identity in zip(text.documents, text.identities, strict=True):
        # The original draws this once for a document, not for each example.
        target = rng.randint(2, budget) if uniform() < short_seq_prob else budget
        while first < end:
            # The sentences from `first` to `stop` reach the target length. A is those before `split`.
            a_start = starts[first]
            stop = bisect.bisect_left(starts, a_start + target, first + 1, end)
            split = first + 1 + int(uniform() * (stop - first - 1))
            a_length = starts[split] - a_start

            is_random = stop - first == 1 or uniform() < 0.5
            if is_random:
                b_start, b_end = _random_span(text, identity, target - a_length, rng)
                first = split  # The sentences left over begin the next example.
            else:
                b_start, b_end = starts[split], starts[stop]
                first = stop
            b_length = b_end - b_start
            consumed = starts[first] - a_start

            if a_length + b_length > budget:
                # The same as taking one token at a time from the longer side, B on a tie, at a random end.
                b_kept = min(b_length, max(budget // 2, budget - a_length))
                a_kept = budget - b_kept
                a_start += rng.getrandbits(a_length - a_kept).bit_count()
                b_start += rng.getrandbits(b_length - b_kept).bit_count()
                a_length, b_length = a_kept, b_kept
            yield Excerpt(a_start, a_length, b_start, b_length, is_random, consumed)


def single_spans(text: Documents, length: int, template: Template) -> Iterator[Excerpt]:
    """One pass of single spans: as many whole sentences of a document as fit. Only a longer sentence is cut."""
    budget = _text_budget(length, template, is_pair=False)
    starts = text.sentences
    for first, end in text.documents:
        position = starts[first]
        while position < starts[end]:
            last_boundary = starts[bisect.bisect_right(starts, position + budget, first, end + 1) - 1]
            size = last_boundary - position if last_boundary > position else budget
            yield Excerpt(position, size, consumed=size)
            position += size


def joined(text: Documents, separator: Sequence[int]) -> Documents:
    """All the documents as one, with a separator between them, so that RoBERTa's full rows can cross between them."""
    separator_ids = np.array(separator, text.tokens.dtype)
    arrays: list[np.ndarray] = []
    sentences: list[int] = []
    position = 0
    for first, end in text.documents:
        if arrays:
            arrays.append(separator_ids)
            position += len(separator)
        start, stop = text.sentences[first], text.sentences[end]
        arrays.append(text.tokens[start:stop])
        sentences += [offset - start + position for offset in text.sentences[first:end]]
        position += stop - start
    return Documents(np.concatenate(arrays), [*sentences, position], documents=[(0, len(sentences))], identities=[0])


def _text_budget(length: int, template: Template, is_pair: bool) -> int:
    """How many tokens of text fit in a row, beside the special ones."""
    overhead = template.overhead(is_pair)
    shortest = overhead + (2 if is_pair else 1)  # A token for each span.
    if length < shortest:
        raise UserError(
            f"A length of {length} leaves no room for text beside this tokenizer's {overhead} special tokens. "
            f"Give every phase a length of at least {shortest}."
        )
    return length - overhead


def _random_span(text: Documents, avoided_identity: int, target: int, rng: random.Random) -> tuple[int, int]:
    """The start and end of whole sentences from another document: `target` tokens or more, unless it ends first."""
    for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):
        document = int(rng.random() * len(text.documents))
        if text.identities[document] != avoided_identity:
            break
    first, end = text.documents[document]
    first += int(rng.random() * (end - first))
    start = text.sentences[first]
    stop = bisect.bisect_left(text.sentences, start + target, first + 1, end)
    return start, text.sentences[stop]
