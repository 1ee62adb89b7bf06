"""An embedder's training items, and what its loss is told of a batch of them."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.interop import sentence_transformers
from bertjax.interop.bundle import Embedding
from bertjax.tasks.batches import Comparison, Item
from bertjax.tasks.search.pair_files import Pair
from bertjax.tasks.task import Setup
from bertjax.text.examples import Example


class Match(NamedTuple):
    """The label of an item whose examples are a query, its positive, and its hard negatives.

    Documents are numbered through the whole training set. Two that the model would read alike have one number.
    """

    documents: tuple[int, ...]  # One for each example after the query.
    not_negatives: frozenset[int]  # All of the query's positives, and its own text if that is also a document.
    # A teacher's: a vector [examples, width] for each example, or a probability [documents] for each document.
    answers: np.ndarray | None = None


class Layouts:
    """Lays out each distinct text once, with its prompt."""

    def __init__(self, setup: Setup, kept: Embedding):
        self._settings = setup.settings
        self._kept = kept
        self._example = functools.cache(setup.example)

    def query(self, text: str) -> Example:
        return self._example(prepared(self._settings.query_prompt, text, self._kept))

    def document(self, text: str) -> Example:
        return self._example(prepared(self._settings.document_prompt, text, self._kept))


def prepared(prompt: str, text: str, kept: Embedding) -> str:
    prompted = sentence_transformers.prompted(prompt, text)
    return prompted.lower() if kept.lowercase else prompted


def _as_read(example: Example) -> tuple[int, ...]:
    """Returns a key that is equal for texts which the model reads as the same tokens."""
    return tuple(example.input_ids)


def twins(examples: Sequence[Example]) -> list[Item]:
    numbers: dict[tuple[int, ...], int] = {}
    items = []
    for example in examples:
        number = numbers.setdefault(_as_read(example), len(numbers))
        items.append(Item((example, example), Match((number,), frozenset())))
    return items


def matches(pairs: Sequence[Pair], lay_out: Layouts) -> list[Item]:
    distinct: dict[tuple[int, ...], int] = {}
    numbers = {}
    for text in dict.fromkeys(text for pair in pairs for text in (pair.label, *pair.negatives)):
        numbers[text] = distinct.setdefault(_as_read(lay_out.document(text)), len(distinct))

    related: dict[tuple[int, ...], set[int]] = collections.defaultdict(set)
    for pair in pairs:
        of_query = related[_as_read(lay_out.query(pair.query))]
        of_query.add(numbers[pair.label])
        itself = distinct.get(_as_read(lay_out.document(pair.query)))
        if itself is not None:
            of_query.add(itself)
    not_negatives = {query: frozenset(documents) for query, documents in related.items()}

    items = []
    for pair in pairs:
        query, documents = lay_out.query(pair.query), (pair.label, *pair.negatives)
        match = Match(tuple(numbers[text] for text in documents), not_negatives[_as_read(query)])
        items.append(Item((query, *map(lay_out.document, documents)), match))
    return items


def with_answers(items: Sequence[Item], answers: Sequence[np.ndarray]) -> list[Item]:
    return [item._replace(label=item.label._replace(answers=own)) for item, own in zip(items, answers, strict=True)]


def in_batch(items: Sequence[Item]) -> Comparison:
    """A document that several items have is embedded once, and is one candidate."""
    documents: dict[int, Example] = {}
    for item in items:
        documents.update(zip(item.label.documents, item.examples[1:], strict=True))
    columns = {number: column for column, number in enumerate(documents)}

    targets, others = [], []
    for item in items:
        positive, *_ = item.label.documents
        targets.append(columns[positive])
        others.append(sorted(columns[number] for number in item.label.not_negatives - {positive} if number in columns))

    texts = {"queries": [item.examples[0] for item in items], "documents": list(documents.values())}
    arrays = {"targets": np.array(targets), "not_negatives": _ragged(others, -1)}
    return Comparison(texts, arrays | _of_teacher([item.label for item in items], columns))


def _of_teacher(labels: Sequence[Any], columns: Mapping[int, int]) -> dict[str, np.ndarray]:
    if labels[0].answers is None:
        return {}
    if labels[0].answers.ndim == 1:
        return {
            "candidates": _ragged([[columns[number] for number in label.documents] for label in labels], -1),
            "probabilities": _ragged([label.answers for label in labels], 0.0),
        }
    by_document: dict[int, np.ndarray] = {}
    for label in labels:
        by_document.update(zip(label.documents, label.answers[1:], strict=True))
    return {
        "query_vectors": np.stack([label.answers[0] for label in labels]),
        "document_vectors": np.stack([by_document[number] for number in columns]),
    }


def _ragged(lists: Sequence[Any], filler: float) -> np.ndarray:
    array = np.full((len(lists), max(1, *map(len, lists))), filler)
    for row, own in zip(array, lists, strict=True):
        row[: len(own)] = own
    return array


def by_falling_score(items: Sequence[Item]) -> Comparison:
    ordered = sorted(items, key=lambda item: -item.label)
    rising = -np.array([item.label for item in ordered])
    firsts, seconds = map(list, zip(*(item.examples for item in ordered), strict=True))
    count_above = np.searchsorted(rising, rising, side="left")
    return Comparison({"firsts": firsts, "seconds": seconds}, {"count_above": count_above})
