"""What `search` does: BM25 and an embedder each find passages, their scores are joined, and a reranker may follow."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import sentence_transformers
from bertjax.system import files
from bertjax.tasks.predicting import Prediction, Runnable
from bertjax.tasks.search import documents, ranking, shelves
from bertjax.tasks.search.documents import Document, Passage
from bertjax.tasks.search.ranking import NO_DOCUMENT, Collection, Ranking
from bertjax.tasks.search.reranking import can_rerank, saved_reranker
from bertjax.tasks.search.searchers import Pairs, Searcher
from bertjax.tasks.search.vectors import saved_searcher, settings_for

MOST_RESULTS = 10_000
RERANKED = 20  # Documents, unless more are asked for.
_DEPTH = 100  # The least number of passages that each method offers.
_MOST_UNKNOWN = 1 / 3  # Of a query's pieces.
_LONGEST_PASSAGE = 256  # Tokens. One vector says little about any part of a longer text.


class Found(NamedTuple):
    passage: Passage
    score: float


@dataclasses.dataclass(frozen=True)
class Library:
    """Documents that are ready to be searched."""

    index: shelves.Shelves
    embed_queries: shelves.Embed
    score_pairs: Callable[[Pairs], np.ndarray] | None
    can_read: Callable[[str], bool] = bool  # Whether the embedder knows a query's script. If not, BM25 ranks alone.

    def search(self, queries: Sequence[str], count: int) -> list[list[Found]]:
        """Returns each query's `count` best documents, each as its best passage. A blank query has none."""
        asked = [query for query in queries if query.strip()]
        found = iter(self._joined(asked, max(count, RERANKED) if self.score_pairs else count) if asked else ())
        return [self._reranked(query, next(found))[:count] if query.strip() else [] for query in queries]

    def results(self, queries: Sequence[str], count: int) -> Iterator[Prediction]:
        for found in self.search(queries, count):
            yield {
                "results": [
                    {
                        "id": one.id,
                        "text": one.text,
                        "score": score,
                        "start": one.start,
                        "end": one.start + len(one.text),
                    }
                    for one, score in found
                ]
            }

    def _joined(self, queries: Sequence[str], count: int, depth: int = _DEPTH) -> list[list[Found]]:
        depth, nothing_ruled_out = min(max(depth, 2 * count), self.index.size), [()] * len(queries)
        by_words = ranking.best(self.index.by_words(queries), depth, nothing_ruled_out)
        by_vectors = ranking.best(self.index.by_vectors(self.embed_queries(queries)), depth, nothing_ruled_out)
        found = []
        for query, both, words_alone in zip(queries, join(by_words, by_vectors), join(by_words), strict=True):
            scores = both if self.can_read(query) else words_alone
            by_document: dict[int, Found] = {}
            for number in sorted(scores, key=lambda number: (-scores[number], number)):
                passage = self.index.passage(number)
                by_document.setdefault(passage.document, Found(passage, scores[number]))
                if len(by_document) == count:
                    break
            is_crowded_out = len(by_document) < count and depth < self.index.size  # By the passages of a few long ones.
            found.append(self._joined([query], count, 4 * depth)[0] if is_crowded_out else list(by_document.values()))
        return found

    def _reranked(self, query: str, found: list[Found]) -> list[Found]:
        if self.score_pairs is None:
            return found
        scores = self.score_pairs([(query, passage.as_read) for passage, _ in found]).tolist()
        return sorted(map(Found, (passage for passage, _ in found), scores), key=lambda one: -one.score)


@dataclasses.dataclass(frozen=True)
class JoinedSearcher(Searcher):
    """The search of the command, for `evaluate`."""

    model: Runnable
    max_length: int | None = None

    def best(self, collection: Collection, count: int) -> np.ndarray:
        given = (Document(number, text) for number, text in enumerate(collection.documents))
        spare = max(map(len, collection.ruled_out), default=0)
        found = open_library(self.model, given, max_length=self.max_length).search(collection.queries, count + spare)
        numbers = np.full((len(found), count), NO_DOCUMENT)
        for row, own, ruled_out in zip(numbers, found, collection.ruled_out, strict=True):
            kept = [passage.document for passage, _ in own if passage.document not in ruled_out][:count]
            row[: len(kept)] = kept
        return numbers


def join(*rankings: Ranking) -> Iterator[dict[int, float]]:
    """Yields for each query a score from 0 to 1 by passage: the mean of its scores, each scaled to that range.

    Unlike a mean of ranks, it lets a method that is sure of one passage outweigh a method that cannot tell.
    """
    for query in range(len(rankings[0].numbers)):
        joined: dict[int, float] = {}
        for numbers, scores in rankings:
            is_found = numbers[query] != NO_DOCUMENT
            if not is_found.any():
                raise UserError("A query's vector is not finite. The model's weights may have diverged.")
            own = scores[query, is_found]
            scaled = (own - own.min()) / (np.ptp(own) or 1) / len(rankings)
            for number, score in zip(numbers[query, is_found].tolist(), scaled.tolist(), strict=True):
                joined[number] = joined.get(number, 0) + score
        yield joined


def check(model: Runnable, reranker: Runnable | None, count: int) -> None:
    if not (isinstance(count, int) and 1 <= count <= MOST_RESULTS):
        raise UserError(f"top_k={count} must be a whole number from 1 to {MOST_RESULTS:,}.")
    if model.bundle.task:
        raise UserError("This model has a fine-tuned head. Search with an embedder, and give a reranker as --reranker.")
    if reranker and not can_rerank(reranker.bundle):
        raise UserError("The reranker gives a pair no single score. Name one that does, or leave it out.")


def open_library(
    model: Runnable,
    given: Iterable[Document],
    index: files.PathLike | None = None,
    reranker: Runnable | None = None,
    max_length: int | None = None,
) -> Library:
    """Embeds the documents, or with an `index` those passages of them that it lacks."""
    bundle, embedder = model.bundle, saved_searcher(model, max_length)
    score_pairs = saved_reranker(reranker, RERANKED).score_pairs if reranker else None
    settings = settings_for(bundle)
    _, prompt = sentence_transformers.prompt_texts(settings)
    length = bundle.length_limit(max_length, min(settings.max_length or _LONGEST_PASSAGE, _LONGEST_PASSAGE))
    room = bundle.tokenizer.template.room(length, is_pair=False) - len(bundle.tokenizer.encode(prompt).ids)
    passages = documents.passages(given, bundle.tokenizer, max(room, 2))
    if index is None:
        found = shelves.in_memory(passages, embedder.embed_documents)
    else:
        fingerprints = _fingerprint(model), documents.fingerprint(given)
        found = shelves.in_folder(files.path(index), *fingerprints, passages, embedder.embed_documents)

    def can_read(query: str) -> bool:
        ids = bundle.tokenizer.encode(query).ids
        return ids.count(bundle.tokenizer.unk_id) <= _MOST_UNKNOWN * len(ids)

    return Library(found, embedder.embed_queries, score_pairs, can_read)


def _fingerprint(model: Runnable) -> str:
    """Returns a hash of all that decides a document's vector."""
    from bertjax.model import parameters  # It imports JAX.

    bundle, settings = model.bundle, settings_for(model.bundle)
    if not bundle.params:
        raise UserError(
            "An index needs a model's own weights, to be known by. Use the one that this ONNX is made from."
        )
    dense = {str(place): {"kernel": step.kernel, "bias": step.bias} for place, step in enumerate(settings.dense)}
    weights = parameters.checksum({"encoder": bundle.params["encoder"], **dense})
    _, prompt = sentence_transformers.prompt_texts(settings)
    steps = settings.pooling, settings.similarity, settings.lowercase, settings.truncate_dim, settings.include_prompt
    return f"{weights}-{bundle.tokenizer.fingerprint}-{hashlib.sha256(ascii((prompt, steps)).encode()).hexdigest()[:8]}"
