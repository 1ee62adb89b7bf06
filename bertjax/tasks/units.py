"""How a tagger cuts a text up: into the *units* that each get a tag, and into the windows that the model reads.

A unit is a word, unless the training set's entities begin or end inside words. Then it is a piece, or even a character.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.labelled.conll import NO_DOCUMENT, OUTSIDE, Sentence
from bertjax.data.labelled.spans import MarkedText
from bertjax.tasks.task import Setup
from bertjax.text.examples import Example, Span, lay_out
from bertjax.text.tokenizer import Tokenizer

# From the largest down, each with the share of the entities that it may be unable to mark exactly. A model reads single
# characters far worse than the pieces that it knows.
UNITS = {"words": 0.01, "pieces": 0.1, "characters": 1.0}
_SAMPLED_TEXTS = 2000

Tagged = Sentence | MarkedText


class TaggedWindow(NamedTuple):
    example: Example
    positions: np.ndarray  # Of the units that it tags. Taken in order, the windows tag every unit once.


class Units(NamedTuple):
    text: str
    spans: Sequence[Span]
    pieces: Sequence[Sequence[int]] | None = None  # The ids of each, if they are not those of its text alone.

    @property
    def texts(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


def of_case(case: Tagged, setup: Setup) -> Units:
    """Returns a case's units. Those of a sentence are its words, with offsets into them joined by spaces."""
    if isinstance(case, MarkedText):
        return of_text(case.text, setup.settings.unit, setup.tokenizer)
    starts = itertools.accumulate((len(word) + 1 for word in case.words), initial=0)
    spans = [(start, start + len(word)) for start, word in zip(starts, case.words, strict=False)]
    return Units(" ".join(case.words), spans)


def of_text(text: str, unit: str, tokenizer: Tokenizer) -> Units:
    if unit == "pieces":
        return _pieces(text, tokenizer)
    if unit == "words":
        return Units(text, tokenizer.word_spans(text))
    return Units(text, [(start, start + 1) for start, character in enumerate(text) if not character.isspace()])


def largest_that_fits(cases: Sequence[MarkedText], tokenizer: Tokenizer) -> tuple[str, dict[str, float]]:
    """Returns the unit for a training set, and for each that was tried the share of the entities that cut one."""
    marked = [case for case in cases if case.label]
    sample = marked[:: len(marked) // _SAMPLED_TEXTS + 1]
    shares = {}
    for unit, allowed in UNITS.items():
        cuts: list[bool] = []
        for case in sample:
            spans = of_text(case.text, unit, tokenizer).spans
            starts, ends = {start for start, _ in spans}, {end for _, end in spans}
            cuts += [entity.start not in starts or entity.end not in ends for entity in case.label or ()]
        shares[unit] = float(np.mean(cuts))
        if shares[unit] <= allowed:
            break
    return unit, shares


def tags(case: Tagged, setup: Setup) -> Sequence[str]:
    """Returns the right tag of each unit. A unit belongs to the first entity that it overlaps."""
    if isinstance(case, Sentence):
        return case.label or ()
    spans = of_case(case, setup).spans
    starts, ends = [start for start, _ in spans], [end for _, end in spans]
    found = [OUTSIDE] * len(spans)
    for entity in case.label or ():
        overlapping = range(bisect.bisect_right(ends, entity.start), bisect.bisect_left(starts, entity.end))
        for number, index in enumerate([index for index in overlapping if found[index] == OUTSIDE]):
            found[index] = f"{'I' if number else 'B'}-{entity.type}"
    return found


def moved(probabilities: np.ndarray, own: Sequence[Span], wanted: Sequence[Span], labels: Sequence[str]) -> np.ndarray:
    """Returns the tags' probabilities for other units of the same text. Each takes those of the unit that it begins in.

    Of several that begin in one unit, only the first can begin an entity.
    """
    if own == wanted:
        return probabilities
    if not own:
        return np.full((len(wanted), len(labels)), 1 / len(labels))
    ends = [end for _, end in own]
    sources = np.searchsorted(ends, [start for start, _ in wanted], side="right").clip(max=len(own) - 1)
    found = probabilities[sources]
    follows = np.diff(sources, prepend=-1) == 0
    for begins, label in enumerate(labels):
        if label.startswith("B-") and f"I{label[1:]}" in labels:
            found[follows, labels.index(f"I{label[1:]}")] += found[follows, begins]
            found[follows, begins] = 0
    return found


def windows(cases: Sequence[Tagged], setup: Setup, for_training: bool = False) -> Iterator[TaggedWindow]:
    """Yields one window for each case. One that is too long is tagged in parts, each with text on both sides.

    In training, a whole text's parts fill their windows, since a poor view at the edges then costs less than reading
    everything twice.
    """
    template, room = setup.tokenizer.template, setup.room(is_pair=False)
    for document in _documents(cases, setup.settings.document_context):
        by_case = [_ids(of_case(case, setup), setup.tokenizer) for case in document]
        pieces = list(itertools.chain.from_iterable(by_case))
        ids = list(itertools.chain.from_iterable(pieces))
        unit_starts = np.cumsum([0, *map(len, pieces)])
        first_units = np.cumsum([0, *map(len, by_case)])

        fills = for_training and isinstance(document[0], MarkedText)
        for start, stop in _parts(unit_starts[first_units].tolist(), room, fills):
            first_unit, end_unit = np.searchsorted(unit_starts, [start, stop])
            if first_unit == end_unit:  # The middle of one very long word.
                continue
            centred = start - (room - (stop - start)) // 2
            left = max(0, min(centred, len(ids) - room))
            example = lay_out(template, ids[left : left + room])
            yield TaggedWindow(example, unit_starts[first_unit:end_unit] - left + example.first.start)


def _ids(units: Units, tokenizer: Tokenizer) -> Sequence[Sequence[int]]:
    return units.pieces or [tokenizer.encode_continuation(text) or [tokenizer.unk_id] for text in units.texts]


def _pieces(text: str, tokenizer: Tokenizer) -> Units:
    """The bytes of one character are one unit, and a piece that is only a space goes with the next."""
    spans: list[Span] = []
    pieces: list[list[int]] = []
    waiting: list[int] = []
    for piece, (start, end) in zip(*tokenizer.encode_trimmed(text), strict=True):
        waiting.append(piece)
        if start == end:
            continue
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            pieces[-1] += waiting
        else:
            spans.append((start, end))
            pieces.append(waiting)
        waiting = []
    return Units(text, spans, pieces)


def _parts(case_bounds: Sequence[int], room: int, fills: bool) -> Iterator[tuple[int, int]]:
    """Yields the stretches of a document's pieces that each get a window."""
    for begin, end in itertools.pairwise(case_bounds):
        step = room
        if end - begin > room:
            step = math.ceil((end - begin) / math.ceil((end - begin) / room)) if fills else room // 2
        for start in range(begin, end, step):
            yield start, min(start + step, end)


def _documents(cases: Sequence[Tagged], with_context: bool) -> Iterator[list[Tagged]]:
    for number, members in itertools.groupby(cases, lambda case: getattr(case, "document", NO_DOCUMENT)):
        if with_context and number != NO_DOCUMENT:
            yield list(members)
        else:
            yield from ([case] for case in members)
