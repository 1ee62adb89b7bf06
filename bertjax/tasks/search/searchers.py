"""The ways to search a collection. Dev scores, baselines, mining and `evaluate` all go through these.

BM25 searches by shared words, with no model. It has the weights of words that Lucene uses.
"""

import abc
import dataclasses
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import scipy

from bertjax.tasks.search import ranking
from bertjax.tasks.search.ranking import Collection, Index, Matrix

Pairs = Sequence[tuple[str, str]]
BM25_NAME = "bm25"  # Where a MODEL may be given, this asks for it.
_SATURATION = 1.2  # Known as k1: how soon more copies of a word stop counting.
_LENGTH_PENALTY = 0.75  # Known as b.
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")

log = logging.getLogger(__name__)


class Searcher(abc.ABC):
    @abc.abstractmethod
    def best(self, collection: Collection, count: int) -> np.ndarray:
        """Returns the numbers [queries, at least `count`] of each query's best documents, best first."""

    def pair_scores(self, pairs: Pairs) -> np.ndarray | None:
        """Returns how well each pair's two texts match, or None if it cannot say without a collection."""
        return None


class IndexSearcher(Searcher):
    """One that scores every document for every query."""

    @abc.abstractmethod
    def index(self, collection: Collection) -> Index:
        """Returns the queries and the documents in the form that is scored. Each block is made as it is asked for."""

    def best(self, collection: Collection, count: int) -> np.ndarray:
        return ranking.best(self.index(collection), count, collection.ruled_out).numbers


class BM25(IndexSearcher):
    def index(self, collection: Collection) -> Index:
        return bm25_index(collection.queries, collection.documents)


@dataclasses.dataclass(frozen=True)
class VectorSearcher(IndexSearcher):
    """An embedder. The two functions give an array [texts, ...], and `score` gives [queries, documents] from those."""

    embed_queries: Callable[[Sequence[str]], np.ndarray]
    embed_documents: Callable[[Sequence[str]], np.ndarray]
    score: Callable[[Matrix, Matrix], np.ndarray] = ranking.dot

    def index(self, collection: Collection) -> Index:
        def blocks() -> Iterator[np.ndarray]:
            for number, texts in enumerate(ranking.in_blocks(collection.documents)):
                if done := number * ranking.DOCUMENTS_AT_ONCE:
                    log.info("Embedded %s of %s documents.", f"{done:,}", f"{collection.size:,}")
                yield self.embed_documents(texts)

        return Index(self.embed_queries(collection.queries), blocks(), self.score)

    def pair_scores(self, pairs: Pairs) -> np.ndarray:
        firsts, seconds = map(self.embed_queries, zip(*pairs, strict=True))
        return np.ravel([self.score(first[None], second[None]) for first, second in zip(firsts, seconds, strict=True)])


@dataclasses.dataclass(frozen=True)
class RerankingSearcher(Searcher):
    """A reranker, which puts the first `candidates` of a first stage in its own order."""

    score_pairs: Callable[[Pairs], np.ndarray]
    candidates: int
    first_stage: Callable[[Collection, int], np.ndarray] = BM25().best

    def best(self, collection: Collection, count: int) -> np.ndarray:
        numbers = self.first_stage(collection, max(self.candidates, count))
        return ranking.rerank(collection, numbers, self.candidates, self.score_pairs)

    def pair_scores(self, pairs: Pairs) -> np.ndarray:
        return self.score_pairs(pairs)


def bm25_index(queries: Sequence[str], documents: Iterable[str]) -> ranking.Index:
    """Reads the documents once now, for their statistics, and once more as the blocks are asked for."""
    query_words = [bm25_words(query) for query in queries]
    columns: dict[str, int] = {}  # No word that is not in a query can change a score.
    for text in query_words:
        for word in text:
            columns.setdefault(word, len(columns))

    size = total_length = 0
    documents_with_word = np.zeros(len(columns))
    for block in _words_in_blocks(documents):
        size += len(block)
        total_length += sum(map(len, block))
        documents_with_word += np.bincount(word_counts(block, columns).indices, minlength=len(columns))

    def weights(block: list[list[str]]) -> "scipy.sparse.csr_array":
        lengths = np.array([len(text) for text in block])
        return bm25_weights(documents_with_word, size, total_length, word_counts(block, columns), lengths)

    return ranking.Index(word_counts(query_words, columns), map(weights, _words_in_blocks(documents)))


def bm25_weights(
    documents_with_word: np.ndarray, size: int, total_length: int, counts: "scipy.sparse.csr_array", lengths: np.ndarray
) -> "scipy.sparse.csr_array":
    """Turns some documents' `counts` [documents, words] into weights. The first three are of the whole collection."""
    rarity = np.log1p((size - documents_with_word + 0.5) / (documents_with_word + 0.5))
    mean_length = max(total_length, 1) / size
    for_each_count = np.repeat(lengths, np.diff(counts.indptr))
    damping = _SATURATION * (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * for_each_count / mean_length)
    saturated = counts.data * (_SATURATION + 1) / (counts.data + damping)
    counts.data = (rarity[counts.indices] * saturated).astype(np.float32)
    return counts


def bm25_words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _words_in_blocks(documents: Iterable[str]) -> Iterator[list[list[str]]]:
    for block in ranking.in_blocks(documents):
        yield [bm25_words(text) for text in block]


def word_counts(texts: Sequence[Sequence[str]], columns: Mapping[str, int]) -> "scipy.sparse.csr_array":
    """[texts, columns]: how often each text has each word."""
    found: list[int] = []
    ends = [0]
    for text in texts:
        found += [columns[word] for word in text if word in columns]
        ends.append(len(found))
    ones = np.ones(len(found), np.float32)
    counts = scipy.sparse.csr_array((ones, np.array(found, int), ends), (len(texts), max(len(columns), 1)))
    counts.sum_duplicates()
    return counts
