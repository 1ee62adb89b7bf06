"""Finds each query's best documents, and measures the result as trec_eval does.

Documents are scored a block at a time, so that memory does not grow with the collection. They are numbered from 0 in
the order in which they are read. Of two with one score, the earlier ranks first.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

NO_DOCUMENT = -1  # Fills up a ranking for which there are too few documents.
DOCUMENTS_AT_ONCE = 8192
_QUERIES_AT_ONCE = 1024
_PAIRS_AT_ONCE = 8192

Matrix = Any  # A NumPy array, or a sparse one of SciPy's, whose first axis is the text.
METRICS = ("mrr_at_10", "ndcg_at_10", "recall_at_1", "recall_at_10")
DEPTH = 10  # No measure looks further down a ranking.


class Collection(NamedTuple):
    queries: Sequence[str]
    # For each query, the grade of each document that answers it. One that is not in the collection has a number
    # from `size` up, so it counts and is never found.
    relevant: Sequence[Mapping[int, float]]
    documents: Iterable[str]  # It can be read more than once.
    size: int  # The number of documents.
    ruled_out: Sequence[Sequence[int]]  # For each query, documents not to return: usually the query itself.


def dot(queries: Matrix, documents: Matrix) -> np.ndarray:
    scores = queries @ documents.T
    return scores.toarray() if scipy.sparse.issparse(scores) else scores


class Index(NamedTuple):
    queries: Matrix  # [queries, ...]
    blocks: Iterable[Matrix]  # [documents of a block, ...], for one block after another.
    score: Callable[[Matrix, Matrix], np.ndarray] = dot  # Gives [queries, documents].


class Ranking(NamedTuple):
    numbers: np.ndarray  # [queries, count], best first.
    scores: np.ndarray


class _Tile(NamedTuple):
    """The scores of some queries for one block of documents."""

    queries: slice
    documents: slice
    scores: np.ndarray


def in_blocks(texts: Iterable[str], size: int = DOCUMENTS_AT_ONCE) -> Iterator[list[str]]:
    remaining = iter(texts)
    while block := list(itertools.islice(remaining, size)):
        yield block


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def best(index: Index, count: int, ruled_out: Sequence[Sequence[int]], ceilings: np.ndarray | None = None) -> Ranking:
    """Returns each query's `count` best documents, without those that are ruled out or above its ceiling."""
    shape = (index.queries.shape[0], count)
    found = Ranking(np.full(shape, NO_DOCUMENT), np.full(shape, -np.inf, np.float32))
    unwanted = _marks(ruled_out)
    for tile in _tiles(index):
        tile.scores[_marked(unwanted, tile)] = -np.inf
        if ceilings is not None:
            tile.scores[tile.scores > ceilings[tile.queries, None]] = -np.inf
        _merge(found, tile)
    return found


def lowest_scores(index: Index, chosen: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns for each query the lowest score among its `chosen` documents."""
    lowest = np.full(len(chosen), np.inf, np.float32)
    wanted = _marks(chosen)
    for tile in _tiles(index):
        queries, documents = _marked(wanted, tile)
        np.minimum.at(lowest[tile.queries], queries, tile.scores[queries, documents])
    return lowest


def rerank(
    collection: Collection, numbers: np.ndarray, count: int, score: Callable[[list[tuple[str, str]]], np.ndarray]
) -> np.ndarray:
    """`numbers`, with each query's first `count` put in the order that `score` gives its (query, document) pairs."""
    candidates = numbers[:, :count]
    needed = set(np.unique(candidates).tolist())
    texts = {number: text for number, text in enumerate(collection.documents) if number in needed}

    scores = np.full(candidates.shape, -np.inf)
    queries, ranks = np.nonzero(candidates != NO_DOCUMENT)
    for start in range(0, len(queries), _PAIRS_AT_ONCE):
        some_queries = queries[start : start + _PAIRS_AT_ONCE]
        some_ranks = ranks[start : start + _PAIRS_AT_ONCE]
        listed = zip(some_queries, candidates[some_queries, some_ranks], strict=True)
        pairs = [(collection.queries[query], texts[number]) for query, number in listed]
        scores[some_queries, some_ranks] = score(pairs)

    order = np.argsort(-scores, axis=1, kind="stable")
    return np.concatenate([np.take_along_axis(candidates, order, axis=1), numbers[:, count:]], axis=1)


class Placed(NamedTuple):
    """A document that answers a query, and where the search put it."""

    rank: int | None  # From 1. None if it is not among the first `DEPTH`.
    grade: float = 1


def place_relevant(numbers: np.ndarray, relevant: Sequence[Mapping[int, float]]) -> list[dict[int, Placed]]:
    """Returns where each query's `relevant` documents are among `numbers` [queries, count], best first."""
    placed = []
    for found, grades in zip(numbers[:, :DEPTH].tolist(), relevant, strict=True):
        ranks = {number: rank for rank, number in enumerate(found, 1)}
        placed.append({number: Placed(ranks.get(number), grade) for number, grade in grades.items()})
    return placed


def metrics_by_query(queries: Iterable[Iterable[Placed]]) -> dict[str, np.ndarray]:
    """Returns each metric's value for each query. A query has at least one document that answers it."""
    measured = [_measure(list(answers)) for answers in queries]
    return {name: np.array([values[name] for values in measured]) for name in METRICS}


def _tiles(index: Index) -> Iterator[_Tile]:
    first_document = 0
    for block in index.blocks:
        documents = slice(first_document, first_document + block.shape[0])
        for first_query in range(0, index.queries.shape[0], _QUERIES_AT_ONCE):
            queries = slice(first_query, first_query + _QUERIES_AT_ONCE)
            scores = index.score(index.queries[queries], block)
            yield _Tile(queries, documents, scores.astype(np.float32, copy=False))
        first_document = documents.stop


def _marks(chosen: Sequence[Sequence[int]]) -> "scipy.sparse.csr_array":
    """[queries, documents up to the last that is chosen], which is true for each query's `chosen`."""
    queries = np.repeat(np.arange(len(chosen)), [len(numbers) for numbers in chosen])
    documents = np.fromiter(itertools.chain.from_iterable(chosen), int)
    shape = (len(chosen), documents.max(initial=0) + 1)
    return scipy.sparse.csr_array((np.ones(len(documents), bool), (queries, documents)), shape)


def _marked(marks: "scipy.sparse.csr_array", tile: _Tile) -> tuple[np.ndarray, np.ndarray]:
    """Indices into the tile's scores."""
    return marks[tile.queries, tile.documents].nonzero()


def _merge(found: Ranking, tile: _Tile) -> None:
    """Puts the tile's documents in `found`, where they beat what is there. After a few blocks, hardly any do."""
    numbers, scores = found.numbers[tile.queries], found.scores[tile.queries]
    count = numbers.shape[1]
    beats_the_last = tile.scores > scores[:, -1:]
    for query in np.flatnonzero(beats_the_last.any(axis=1)):
        (columns,) = beats_the_last[query].nonzero()
        new_scores = tile.scores[query, columns]
        if len(columns) > count:  # Cheaper than sorting them all.
            is_near_the_top = new_scores >= np.partition(new_scores, -count)[-count]
            columns, new_scores = columns[is_near_the_top], new_scores[is_near_the_top]
        all_numbers = np.concatenate([numbers[query], tile.documents.start + columns])
        all_scores = np.concatenate([scores[query], new_scores])
        order = np.argsort(-all_scores, kind="stable")[:count]
        numbers[query], scores[query] = all_numbers[order], all_scores[order]


def _measure(answers: Sequence[Placed]) -> dict[str, float]:
    grade_at = {answer.rank: answer.grade for answer in answers if answer.rank is not None}
    best_grades = sorted((answer.grade for answer in answers), reverse=True)[:DEPTH]
    ideal_grade_at = dict(enumerate(best_grades, 1))
    return {
        "mrr_at_10": 1 / min(grade_at, default=math.inf),
        "ndcg_at_10": _discounted_gain(grade_at) / _discounted_gain(ideal_grade_at),
        "recall_at_1": 1 / len(answers) if 1 in grade_at else 0.0,
        "recall_at_10": len(grade_at) / len(answers),
    }


def _discounted_gain(grade_at: Mapping[int, float]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in grade_at.items())
