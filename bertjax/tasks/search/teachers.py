"""An embedder's `teacher`: another embedder, whose vectors it learns, or a reranker, whose choices it learns.

A teacher reads text, so it may have any tokenizer. Each host asks its own copy, on its first device.
"""

import abc
import io
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bertjax.errors import UserError
from bertjax.system import files, hosts, progress
from bertjax.tasks.predicting import Runnable
from bertjax.tasks.search import ranking
from bertjax.tasks.search.pair_files import Pair, Translation
from bertjax.tasks.search.reranking import can_rerank, saved_reranker
from bertjax.tasks.search.shelves import Embed
from bertjax.tasks.search.vectors import saved_searcher

if TYPE_CHECKING:
    from bertjax.training.workdir import Workdir

PROJECTION = "teacher_projection.npy"  # In a workdir.
CANDIDATES = 4  # What a reranker scores for a query: its positive, and three negatives unless more are asked for.
TEXTS_FOR_PROJECTION = 2048
_TEXTS_AT_ONCE = 1024
_TEMPERATURE = 2.0  # A trained reranker is so sure that its plain probabilities would say little more than the labels.


class Weights(NamedTuple):
    """Of the three losses of a student that learns vectors."""

    queries: float  # Their likeness to the teacher's.
    documents: float
    contrast: float  # The in-batch loss, which teaches what the teacher does not know of this text.


class Student(NamedTuple):
    width: int
    embed: Embed | None  # As it starts. None if its first numbers are to be the teacher's main directions.


class Teacher(abc.ABC):
    def begin(self, pairs: Sequence[Pair], student: Student, place: "Workdir") -> None:  # noqa: B027
        """Gets ready to teach. All hosts call it."""

    @abc.abstractmethod
    def answers(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        """Returns what the student is to learn of each pair."""


def of(model: Runnable, name: str) -> Teacher:
    if can_rerank(model.bundle):
        return ScoreTeacher(model)
    if model.bundle.task or not model.bundle.embedding:
        raise UserError(
            f"teacher={name} is neither an embedder nor a reranker. Name a model that is trained to search."
        )
    return VectorTeacher(model)


class ScoreTeacher(Teacher):
    def __init__(self, model: Runnable):
        self._reranker = saved_reranker(model, ranking.DEPTH, raw=True)

    def answers(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        """Returns the probability [documents] that each of a pair's documents, its positive first, is the best."""
        listed = [(pair.query, document) for pair in pairs for document in (pair.label, *pair.negatives)]
        logits = _asked(self._reranker.score_pairs, listed) / _TEMPERATURE
        by_pair = np.split(logits, np.cumsum([1 + len(pair.negatives) for pair in pairs])[:-1])
        return [np.exp(own - np.logaddexp.reduce(own)) for own in by_pair]


class VectorTeacher(Teacher):
    """At its own width its vectors are learned as they are. At another they are projected on their main directions."""

    def __init__(self, model: Runnable):
        self.searcher = saved_searcher(model)
        self.weights = Weights(queries=0.5, documents=0.5, contrast=0.1)
        self._projection = np.zeros((0, 0), np.float32)
        self._remembered: dict[str, np.ndarray] = {}

    def remember(self, documents: Iterable[str]) -> None:
        """Embeds documents that will come up again and again."""
        self._remembered |= self._embedded(self.searcher.embed_documents, documents)

    def begin(self, pairs: Sequence[Pair], student: Student, place: "Workdir") -> None:
        """A run that has begun keeps its projection, since another machine might find another."""
        if isinstance(pairs[0], Translation):
            self.weights = self.weights._replace(contrast=0.0)
        file = place.path / PROJECTION
        if not hosts.first(lambda: place.has_progress() and files.has_content(file)):
            stream = io.BytesIO()
            np.save(stream, self._projection_for(pairs[:: len(pairs) // TEXTS_FOR_PROJECTION + 1], student))
            hosts.first(lambda: files.write_bytes(file, stream.getvalue()))
        try:
            self._projection = np.load(io.BytesIO(file.read_bytes()), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UserError(f"{file} is damaged. Delete it, and it is made again.") from error

    def answers(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        """Returns the vectors [texts, width] of a pair's query and documents. A translation gets its original's."""
        return [ranking.unit_length(vectors @ self._projection) for vectors in self._vectors(pairs)]

    def _vectors(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        def asked(pair: Pair) -> str:
            return pair.label if isinstance(pair, Translation) else pair.query

        queries = self._embedded(self.searcher.embed_queries, map(asked, pairs) if self.weights.queries else ())
        texts = [text for pair in pairs for text in (pair.label, *pair.negatives) if text not in self._remembered]
        fresh = self._embedded(self.searcher.embed_documents, texts)

        def of_document(text: str) -> np.ndarray:
            return fresh[text] if text in fresh else self._remembered[text]

        vectors = []
        for pair in pairs:
            positive, *negatives = map(of_document, (pair.label, *pair.negatives))
            vectors.append(np.stack([queries.get(asked(pair), positive), positive, *negatives]))
        return vectors

    def _embedded(self, embed: Embed, texts: Iterable[str]) -> dict[str, np.ndarray]:
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, ranking.unit_length(_asked(embed, distinct)), strict=True)) if distinct else {}

    def _projection_for(self, pairs: Sequence[Pair], student: Student) -> np.ndarray:
        own_width, width = self._vectors(pairs[:1])[0].shape[1], student.width
        if own_width == width:
            return np.eye(width, dtype=np.float32)
        by_pair = self._vectors(pairs)
        vectors = np.concatenate(by_pair).astype(np.float64)
        _, directions = np.linalg.eigh(vectors.T @ vectors)
        projection = directions[:, ::-1] @ np.eye(own_width, width)
        if student.embed:  # Any rotation keeps the cosines, and this one leaves the student the least to unlearn.
            documents = np.stack([own[1] for own in by_pair]) @ projection
            begun = student.embed([pair.label for pair in pairs])
            left, _, right = np.linalg.svd((documents - documents.mean(0)).T @ (begun - begun.mean(0)))
            projection = projection @ left @ right
        return projection.astype(np.float32)


class Anchor(VectorTeacher):
    """A trained embedder as its own teacher, of documents alone.

    Made-up queries would push apart passages on one subject. So those stay near where they were, while queries move.
    """

    def __init__(self, model: Runnable):
        super().__init__(model)
        self.weights = Weights(queries=0.0, documents=20.0, contrast=1.0)


def _asked(ask: Callable[[list], np.ndarray], questions: list) -> np.ndarray:
    waiting = progress.logged(questions, "Asking the teacher", len(questions))
    answers = np.concatenate([ask(block) for block in ranking.in_blocks(waiting, _TEXTS_AT_ONCE)], dtype=np.float32)
    if not np.isfinite(answers).all():
        raise UserError("The teacher's outputs are not finite. Its weights may have diverged.")
    return answers
