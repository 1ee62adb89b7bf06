"""An embedder that learns from a corpus alone. Each step makes up new queries, from the seed and its own number."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data import rows
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.tasks.batches import Batches, BatchPlan, ComparedBatches, Comparison, Item
from bertjax.tasks.search import made_up, teachers
from bertjax.tasks.search.corpus import StoredCorpus, StoredPassage
from bertjax.tasks.search.embedding import Embedder
from bertjax.tasks.search.matches import Layouts, in_batch, matches, with_answers
from bertjax.tasks.search.pair_files import Pair
from bertjax.tasks.search.teachers import ScoreTeacher, Teacher, VectorTeacher
from bertjax.tasks.task import MIN_LENGTH, Choice, Setup, Start
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bertjax.training.workdir import Workdir

LEAST_PASSAGES = 20
QUERIES_FOR_A_PASSAGE = 4  # They are short, so more of them cost little.
REMOVAL = 0.5  # The chance that a query is taken out of its passage, which must then be found by its subject.
QUERIES_FOR_A_TEACHER = 2  # It has to read each.
_HELD_OUT, _MOST_HELD_OUT = 0.05, 200
_SAMPLED_CASES = 400  # They stand for the training set, and are searched with the held-out passages.
_SAMPLED_STEPS = 8
_MOST_SHARING = 8  # Other passages with the very same query that are kept from being its negatives.


class _Recipe(NamedTuple):
    start: str
    steps: int  # Unless an epoch has more.
    most_epochs: int
    rate_factor: float


_FOR_AN_EMBEDDER = _Recipe("a trained embedder", steps=80, most_epochs=5, rate_factor=2)
_FOR_AN_ENCODER = _Recipe("an encoder that has never searched", steps=1000, most_epochs=30, rate_factor=3.4)


@dataclasses.dataclass(frozen=True)
class TrainingText:
    """A corpus, and the passages of it that are held out."""

    corpus: StoredCorpus
    tokenizer: Tokenizer
    holds_out: bool

    def __post_init__(self) -> None:
        if len(self.corpus.sample) < LEAST_PASSAGES:
            raise UserError(
                f"The corpus has {len(self.corpus.sample)} different passage(s) of up to {self.corpus.room} tokens, "
                f"and an embedder needs {LEAST_PASSAGES} to tell apart. If each line is a document, set "
                "--config.data.layout=documents."
            )

    @functools.cached_property
    def held_out(self) -> list[StoredPassage]:
        count = min(max(round(_HELD_OUT * self.corpus.size), 2), _MOST_HELD_OUT, len(self.corpus.sample) // 2)
        return self.corpus.sample[: count if self.holds_out else 0]

    @property
    def sample(self) -> list[StoredPassage]:
        return self.corpus.sample[len(self.held_out) :]

    @property
    def size(self) -> int:
        return self.corpus.size - len(self.held_out)

    def pool(self, number: int, seed: int) -> list[StoredPassage]:
        held_out = {passage.key for passage in self.held_out}
        return [passage for passage in self.corpus.pool(number, seed) if passage.key not in held_out]

    def cases(self) -> dict[str, list[Pair]]:
        """Returns pairs that stand for the training set and, if passages are held out, a dev set.

        There a sentence must find the rest of its passage, whatever kind of query is trained on.
        """
        rng = np.random.default_rng(0)

        def made_from(passages: Sequence[StoredPassage], split: str, removal: float) -> list[Pair]:
            made = (made_up.pairs(passage, made_up.SENTENCES, 1, removal, self.tokenizer, rng) for passage in passages)
            return [pair._replace(where=f"made-up {split} query {number}") for number, (pair,) in enumerate(made, 1)]

        train, dev = made_from(self.sample[:_SAMPLED_CASES], "training", 0), made_from(self.held_out, "dev", 1)
        others = [pair.label for pair in train]
        dev = [pair._replace(negatives=tuple(others[index :: len(dev)])) for index, pair in enumerate(dev)]
        # The sample's queries are never trained on as they are, so a dev query that equals one has not been seen.
        train = [pair._replace(query=pair.label) for pair in train]
        return {"train": train, "dev": dev} if dev else {"train": train}


class CorpusEmbedder(Embedder):
    def __init__(self, text: TrainingText, teacher: Teacher | None):
        super().__init__(teacher=teacher)
        self.text = text

    def worked_out(self, cases: Sequence[Any], model: Bundle, batch_size: int) -> Iterable[Choice]:
        recipe = _FOR_AN_EMBEDDER if self.is_trained_for(model) else _FOR_AN_ENCODER
        epochs = min(max(round(recipe.steps * batch_size / self.text.size, 1), 1.0), recipe.most_epochs)
        reason = f"{recipe.start} gets {recipe.steps:,} steps, within 1 to {recipe.most_epochs} passes over the corpus"
        yield Choice("epochs", float(epochs), reason)

    def rate_factor(self, model: Bundle) -> float | None:
        if not self.is_trained_for(model):
            return _FOR_AN_ENCODER.rate_factor
        return _FOR_AN_EMBEDDER.rate_factor if isinstance(self.teacher, VectorTeacher) else None

    def training_cases(self, start: Start, settings: Any, batch_size: int, workdir: "Workdir") -> Sequence[Any]:
        self.check_batch_size(batch_size, has_own_negatives=False)
        if isinstance(self.teacher, VectorTeacher) and self.text.corpus.is_one_pool:
            self.teacher.remember(made_up.text_of(passage.ids, self.text.tokenizer) for passage in self.text.sample)
        if self.teacher:
            rng, sample = np.random.default_rng(0), self.text.sample[: teachers.TEXTS_FOR_PROJECTION]
            pairs = [made_up.pairs(passage, made_up.CROPS, 1, 0, self.text.tokenizer, rng)[0] for passage in sample]
            self.begin_teaching(pairs, start, settings, workdir)
        return start.cases

    def items(self, cases: Sequence[Any], setup: Setup) -> list[Item]:
        return matches(cases, Layouts(setup, self.kept))

    def items_in_epoch(self, items: Sequence[Item]) -> int:
        return self.text.size

    def batches(self, items: Sequence[Item], plan: BatchPlan, setup: Setup) -> Batches:
        return StreamedBatches(self, plan, setup)

    def card_recipe(self, settings: Any) -> dict[str, Any]:
        made = {"training examples": self.text.size, "queries, made up from a corpus": settings.queries}
        return super().card_recipe(settings) | made | ({"dev queries": "made up"} if self.text.holds_out else {})


class StreamedBatches(ComparedBatches):
    """`batch_size` passages a step, with their queries.

    The first few steps settle the number of rows. A later step that would need more leaves its last passages out.
    """

    def __init__(self, task: CorpusEmbedder, plan: BatchPlan, setup: Setup):
        self._task, self._plan, self._setup = task, plan, setup
        self._has_lists = isinstance(task.teacher, ScoreTeacher)
        self._group = 1 + (setup.settings.hard_negatives or (teachers.CANDIDATES - 1 if self._has_lists else 0))
        self._queries = QUERIES_FOR_A_TEACHER if type(task.teacher) is VectorTeacher else QUERIES_FOR_A_PASSAGE
        self._queries = 1 if self._has_lists else self._queries
        self._pool = functools.lru_cache(1)(self._ordered_pool)
        self.steps = math.ceil(plan.total / plan.batch_size)
        by_step = [self._items_of(self._pairs(step)[0]) for step in range(min(self.steps, _SAMPLED_STEPS))]
        self._sampled = [in_batch(items).lengths for items in by_step]
        self.layout = self._layout_for(self._longest, list(itertools.chain(*self._sampled)), self._sampled)
        self._rows = max(len(rows.pack(lengths, lambda _: self.layout)) for lengths in self._sampled)
        self._unit = self._group if self._has_lists else 1  # The passages that are left out together.
        self._rows = max(self._rows, self._unit * (1 + self._queries))
        self._rows_needed = np.full(self.steps, self._rows)

    @property
    def tokens(self) -> int:
        """Returns an estimate, from the first few steps."""
        return round(self.steps * np.mean([sum(lengths) for lengths in self._sampled]))

    @property
    def _longest(self) -> int:
        """Returns the tokens of the longest passage, with its prompt and special tokens."""
        settings = self._setup.settings
        prompt = max(self._setup.example(text).length for text in (settings.query_prompt, settings.document_prompt))
        return min(self._task.text.corpus.room + prompt, settings.max_length)

    def from_step(self, start: int, multiple: int) -> Iterator[dict[str, np.ndarray]]:
        count, teacher = rows.round_up(self._rows, multiple), self._task.teacher
        documents = rows.round_up(self._plan.batch_size, multiple)
        queries = rows.round_up(self._plan.batch_size * self._queries, multiple)
        for step in range(start, self.steps):
            pairs, for_teacher = self._pairs(step)
            items = self._items_of(pairs)
            while len(rows.pack(in_batch(items).lengths, lambda _: self.layout)) > self._rows:
                kept = len(items) - self._queries * self._unit
                for_teacher, items = for_teacher[:kept], items[:kept]
            comparison = in_batch(with_answers(items, teacher.answers(for_teacher)) if teacher else items)
            comparison.arrays["not_negatives"] = comparison.arrays["not_negatives"][:, :_MOST_SHARING]
            yield self._arrays(comparison, self._fixed_shapes(comparison, queries, documents), count)

    def _fixed_shapes(self, comparison: Comparison, queries: int, documents: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"queries": (queries,), "documents": (documents,)}
        for name, array in comparison.arrays.items():
            shapes[name] = (documents if name == "document_vectors" else queries, *array.shape[1:])
        shapes["not_negatives"] = (queries, _MOST_SHARING)
        for name in shapes.keys() & {"candidates", "probabilities"}:
            shapes[name] = (queries, self._group)
        return shapes

    def _items_of(self, pairs: Sequence[Pair]) -> list[Item]:
        settings = dataclasses.replace(self._setup.settings, max_length=max(self._longest, MIN_LENGTH))
        return matches(pairs, Layouts(dataclasses.replace(self._setup, settings=settings), self._task.kept))

    def _pairs(self, step: int) -> tuple[list[Pair], list[Pair]]:
        """Returns a step's pairs, and the same as a teacher is to read them."""
        text, size = self._task.text, self._plan.batch_size
        number, place = divmod(step, max(len(text.sample) // size, 1))
        pool = self._pool(number)
        passages = [pool[index % len(pool)] for index in range(place * size, place * size + min(size, len(pool)))]
        rng = np.random.default_rng([self._plan.seed, step, 1])
        kind = self._setup.settings.queries
        made = [made_up.pairs(passage, kind, self._queries, REMOVAL, text.tokenizer, rng) for passage in passages]
        pairs = list(itertools.chain.from_iterable(made))
        if isinstance(self._task.teacher, VectorTeacher):  # A whole passage's vector may be known already.
            wholes = (made_up.text_of(passage.ids, text.tokenizer) for passage in passages)
            return pairs, [Pair(pair.query, whole) for whole, own in zip(wholes, made, strict=True) for pair in own]
        if not self._has_lists:
            return pairs, pairs
        groups = (pairs[start : start + self._group] for start in range(0, len(pairs), self._group))
        pairs = [
            pair._replace(negatives=tuple(other.label for other in group if other.label != pair.label))
            for group in groups
            for pair in group
        ]
        return pairs, pairs

    def _ordered_pool(self, number: int) -> list[StoredPassage]:
        seed = self._plan.seed
        return made_up.in_groups(
            self._task.text.pool(number, seed), self._group, np.random.default_rng([seed, number, 2])
        )
