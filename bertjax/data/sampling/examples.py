"""Cuts documents into training examples. Examples are only spans here; `packing` copies their tokens."""

import bisect
import dataclasses
import random
from collections.abc import Iterator

import numpy as np

# (start and length of the first span, the same of the second, whether the second is from another document, the
# number of the documents' tokens that it used up). A second length of 0 means that there is no second span.
Example = tuple[int, int, int, int, bool, int]

KINDS = ("pairs", "documents", "full_sentences")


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


def pairs(text: Documents, length: int, short_seq_prob: float, rng: random.Random) -> Iterator[Example]:
    """One pass of sentence pairs, drawn as the original's create_pretraining_data.py draws them."""
    starts, documents, identities, uniform = text.sentences, text.documents, text.identities, rng.random
    budget = length - 3
    for (first, end), identity in zip(documents, identities, strict=True):
        # The original draws this once for a document, not for each example.
        target = rng.randint(2, budget) if uniform() < short_seq_prob else budget
        while first < end:
            a_start = starts[first]
            stop = bisect.bisect_left(starts, a_start + target, first + 1, end)
            split = first + 1 + int(uniform() * (stop - first - 1))
            a_length = starts[split] - a_start
            is_random = stop - first == 1 or uniform() < 0.5
            if is_random:
                for _ in range(10):
                    other = int(uniform() * len(documents))
                    if identities[other] != identity:
                        break
                other_first, other_end = documents[other]
                other_first += int(uniform() * (other_end - other_first))
                b_start = starts[other_first]
                b_end = starts[bisect.bisect_left(starts, b_start + target - a_length, other_first + 1, other_end)]
                first = split  # The sentences left over begin the next example.
            else:
                b_start, b_end, first = starts[split], starts[stop], stop
            used, b_length = starts[first] - a_start, b_end - b_start
            if a_length + b_length > budget:
                # The same as taking one token at a time from the longer side, B on a tie, at a random end.
                b_kept = min(b_length, max(budget // 2, budget - a_length))
                a_kept = budget - b_kept
                a_start += rng.getrandbits(a_length - a_kept).bit_count()
                b_start += rng.getrandbits(b_length - b_kept).bit_count()
                a_length, b_length = a_kept, b_kept
            yield a_start, a_length, b_start, b_length, is_random, used


def runs(text: Documents, length: int) -> Iterator[Example]:
    """One pass of single spans: as many whole sentences of a document as fit. Only a longer sentence is cut."""
    starts, budget = text.sentences, length - 2
    for first, end in text.documents:
        position = starts[first]
        while position < starts[end]:
            stop = starts[bisect.bisect_right(starts, position + budget, first, end + 1) - 1]
            size = stop - position if stop > position else budget
            yield position, size, 0, 0, False, size
            position += size


def joined(text: Documents, separator: int) -> Documents:
    """All the documents as one, with a separator after each, so that RoBERTa's full rows can cross between them."""
    bounds = [(text.sentences[first], text.sentences[end]) for first, end in text.documents]
    ending = np.array([separator], text.tokens.dtype)
    tokens = np.concatenate([piece for start, end in bounds for piece in (text.tokens[start:end], ending)])
    sentences, position = [], 0
    for (first, end), (start, stop) in zip(text.documents, bounds, strict=True):
        sentences += [offset - start + position for offset in text.sentences[first:end]]
        position += stop - start + 1
    return Documents(tokens[:-1], [*sentences, len(tokens) - 1], [(0, len(sentences))], [0])
