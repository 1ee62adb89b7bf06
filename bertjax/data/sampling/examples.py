"""Cuts documents into the texts of examples. Only positions are handled here; `packing` copies the tokens."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.sampling import compiled
from bertjax.errors import UserError
from bertjax.text.examples import Template

LABELLED_KINDS = ("pairs", "order")  # Their examples say whether B follows A.
PAIR_KINDS = (*LABELLED_KINDS, "segments")
KINDS = (*PAIR_KINDS, "documents", "full_sentences")

_TRIES_FOR_ANOTHER_DOCUMENT = 10  # As in the original.
_LONGEST_REAL_SENTENCE = 100  # In tokens. A longer one is more likely text without punctuation.
_SHORTEST_CUT_SENTENCE = 16


class Excerpt(NamedTuple):
    """The text of one example: a span A of `Documents.tokens` and, in a pair, a span B."""

    a_start: int
    a_length: int
    b_start: int = 0
    b_length: int = 0  # 0 when there is no B.
    is_random: bool = False  # Whether B was drawn from elsewhere, instead of following A.
    is_swapped: bool = False  # Whether B is the text that comes just before A.
    consumed: int = 0  # How many tokens it took from its document, counting those that truncation then dropped.


EXCERPT = np.dtype([(name, np.int32) for name in Excerpt._fields])  # For an array of them.


@dataclasses.dataclass
class Documents:
    tokens: np.ndarray
    sentences: np.ndarray  # Where each sentence starts in `tokens`, and at the end their length.
    documents: np.ndarray  # [documents, 2]: each one's first sentence, and the one after its last.

    def __post_init__(self) -> None:
        # A compiled loop is compiled again for each type of array.
        self.sentences = np.ascontiguousarray(self.sentences, np.int32)
        self.documents = np.ascontiguousarray(self.documents, np.int32).reshape(-1, 2)

    def reordered(self, order: np.ndarray | Sequence[int]) -> "Documents":
        return Documents(self.tokens, self.sentences, self.documents[order])


def pairs(
    text: Documents,
    length: int,
    template: Template,
    short_seq_prob: float,
    rng: random.Random,
    kind: str = "pairs",
    truncation_rng: random.Random | None = None,
) -> np.ndarray:
    """One pass of sentence pairs, drawn as the original's create_pretraining_data.py draws them.

    In the kind `order`, ALBERT's, B is random only where A has no sentence after it, and half of the other pairs are
    swapped. In `segments`, ELECTRA's, such an A stands alone, and nothing is swapped.

    `rng` decides all the lengths. `truncation_rng` decides only which ends a pair loses when it is too long.
    """
    budget = _text_budget(length, template, is_pair=True)
    text = _with_endless_sentences_cut(text, budget)
    excerpts = np.zeros(len(text.sentences), EXCERPT)  # Each takes at least one sentence.
    count = _draw_pairs(
        text.sentences,
        text.documents,
        budget=budget,
        short_seq_prob=float(short_seq_prob),
        random_prob=0.5 if kind == "pairs" else 0.0,
        swap_prob=0.5 if kind == "order" else 0.0,
        always_pair=kind != "segments",
        state=_new_state(rng),
        truncation_state=_new_state(truncation_rng or rng),
        excerpts=excerpts,
    )
    return excerpts[:count].copy()


def single_spans(text: Documents, length: int, template: Template) -> np.ndarray:
    """One pass of single spans: as many whole sentences of a document as fit. Only a longer sentence is cut."""
    budget = _text_budget(length, template, is_pair=False)
    excerpts = np.zeros(len(text.sentences) + len(text.tokens) // budget, EXCERPT)
    count = _cut_spans(text.sentences, text.documents, budget, excerpts)
    return excerpts[:count].copy()


def joined(text: Documents, separator: Sequence[int]) -> Documents:
    """Returns all the documents as one, with separators, so that RoBERTa's full rows can cross them."""
    separator_ids = np.array(separator, text.tokens.dtype)
    tokens = np.empty(len(text.tokens) + len(separator) * len(text.documents), text.tokens.dtype)
    sentences = np.empty_like(text.sentences)
    count = _join(text.tokens, text.sentences, text.documents, separator_ids, tokens, sentences)
    return Documents(tokens[: sentences[count]], sentences[: count + 1], documents=np.array([[0, count]]))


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


def _with_endless_sentences_cut(text: Documents, budget: int) -> Documents:
    """A sentence that no row could hold becomes several equal ones. Truncation would drop most of it every time."""
    lengths = np.diff(text.sentences)
    endless = np.flatnonzero(lengths > max(budget, _LONGEST_REAL_SENTENCE))
    if not len(endless):
        return text
    longest_kept = max(budget // 4, _SHORTEST_CUT_SENTENCE)
    cut_counts = (lengths[endless] - 1) // longest_kept
    owners = np.repeat(endless, cut_counts)  # Each cut's sentence.
    ordinals = np.arange(len(owners)) - np.searchsorted(owners, owners) + 1  # Among that sentence's cuts.
    cuts = text.sentences[owners] + lengths[owners] * ordinals // np.repeat(cut_counts + 1, cut_counts)
    cuts_before = np.searchsorted(owners, text.documents)
    return Documents(text.tokens, np.insert(text.sentences, owners + 1, cuts), text.documents + cuts_before)


def _new_state(rng: random.Random) -> np.ndarray:
    """The state of the random generator that the compiled loops use, `_uniform`."""
    return np.array([rng.getrandbits(64)], np.uint64)


@compiled.loop
def _draw_pairs(
    starts: np.ndarray,
    documents: np.ndarray,
    budget: int,
    short_seq_prob: float,
    random_prob: float,
    swap_prob: float,
    always_pair: bool,
    state: np.ndarray,
    truncation_state: np.ndarray,
    excerpts: np.ndarray,
) -> int:
    """Fills `excerpts` from its start, and returns how many there are."""
    count = 0
    for document in range(len(documents)):
        first, end = int(documents[document, 0]), int(documents[document, 1])
        target = budget
        if _uniform(state) < short_seq_prob:  # The original draws this once for a document, not for each example.
            target = 2 + _below(budget - 1, state)
        while first < end:
            # The sentences from `first` to `stop` reach the target length. A is those before `split`.
            stop = _reach(starts, first, end, target)
            split = first + 1 + _below(stop - first - 1, state)
            a_first, a_stop, b_first, b_stop = first, split, split, stop

            is_random = always_pair and (split == stop or _uniform(state) < random_prob)
            is_swapped = not is_random and _uniform(state) < swap_prob
            if is_random:
                other = _another_document(len(documents), document, state)
                other_first, other_end = documents[other, 0], documents[other, 1]
                b_first = other_first + _below(other_end - other_first, state)
                b_stop = _reach(starts, b_first, other_end, target - (starts[split] - starts[first]))
                stop = split  # The sentences left over begin the next example.
            if is_swapped:
                a_first, a_stop, b_first, b_stop = split, stop, first, split

            # The same as taking one token at a time from the longer side, B on a tie, until the pair fits.
            a_length = starts[a_stop] - starts[a_first]
            b_kept = min(starts[b_stop] - starts[b_first], max(budget // 2, budget - a_length))
            a_kept = min(a_length, budget - b_kept)

            excerpt = excerpts[count]
            excerpt["a_start"] = _truncated_start(starts, a_first, a_stop, a_kept, budget, truncation_state)
            excerpt["a_length"] = a_kept
            excerpt["b_start"] = _truncated_start(starts, b_first, b_stop, b_kept, budget, truncation_state)
            excerpt["b_length"] = b_kept
            excerpt["is_random"] = is_random
            excerpt["is_swapped"] = is_swapped
            excerpt["consumed"] = starts[stop] - starts[first]
            count += 1
            first = stop
    return count


@compiled.helper
def _reach(starts: np.ndarray, first: int, end: int, target: int) -> int:
    """Returns where the sentences from `first` reach `target` tokens: after at least one, and by `end`."""
    stop = first + 1
    while stop < end and starts[stop] - starts[first] < target:
        stop += 1
    return stop


@compiled.helper
def _another_document(count: int, avoided: int, state: np.ndarray) -> int:
    document = avoided
    for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):
        document = _below(count, state)
        if document != avoided:
            break
    return document


@compiled.helper
def _truncated_start(starts: np.ndarray, first: int, stop: int, kept: int, budget: int, state: np.ndarray) -> int:
    """Returns where the sentences from `first` to `stop` begin, once only `kept` of their tokens are left."""
    length = starts[stop] - starts[first]
    excess = length - kept
    if stop - first == 1 and length > budget // 2:
        # Such a sentence may be truncated in every pair, and the rule below would never keep its ends. Here any
        # stretch that overlaps it is equally likely, and one that sticks out is pushed inside.
        offset = _below(length + kept - 1, state) - (kept - 1)
        return starts[first] + min(max(offset, 0), excess)
    start = starts[first]
    for _ in range(excess):  # The original takes each token from a random end.
        start += _below(2, state)
    return start


@compiled.helper
def _below(limit: int, state: np.ndarray) -> int:
    """A random number from 0 to before `limit`; and 0 if that is 0."""
    return int(_uniform(state) * limit)


@compiled.helper
def _uniform(state: np.ndarray) -> float:
    """Draws a number by SplitMix64. A library's generator might change, and stored counts would go wrong."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = state[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return float(np.int64(bits >> np.uint64(11))) / 2.0**53


@compiled.loop
def _cut_spans(starts: np.ndarray, documents: np.ndarray, budget: int, excerpts: np.ndarray) -> int:
    """Fills `excerpts` from its start, and returns how many there are."""
    count = 0
    for document in range(len(documents)):
        sentence, end = documents[document, 0], documents[document, 1]
        position = starts[sentence]
        while position < starts[end]:
            while sentence < end and starts[sentence + 1] <= position + budget:
                sentence += 1
            size = starts[sentence] - position if starts[sentence] > position else budget
            excerpt = excerpts[count]
            excerpt["a_start"] = position
            excerpt["a_length"] = size
            excerpt["consumed"] = size
            count += 1
            position += size
    return count


@compiled.loop
def _join(
    tokens: np.ndarray,
    starts: np.ndarray,
    documents: np.ndarray,
    separator: np.ndarray,
    joined_tokens: np.ndarray,
    joined_starts: np.ndarray,
) -> int:
    """Fills the last two arrays, and returns the number of sentences."""
    count = position = 0
    for document in range(len(documents)):
        if document:
            for token in separator:
                joined_tokens[position] = token
                position += 1
        for sentence in range(documents[document, 0], documents[document, 1]):
            joined_starts[count] = position
            count += 1
            for token in tokens[starts[sentence] : starts[sentence + 1]]:
                joined_tokens[position] = token
                position += 1
    joined_starts[count] = position
    return count
