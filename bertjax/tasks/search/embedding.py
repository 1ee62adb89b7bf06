"""An embedder: one vector for each text, trained so that texts which match have a high cosine.

Pairs learn from in-batch negatives or from a teacher, and scored pairs by CoSENT. A corpus is for `adapting.py`, unless
each text is to be its own positive under another draw of dropout, which is SimCSE. The model is saved with no head, and
with sentence-transformers' settings.
"""

import copy
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.interop import sentence_transformers
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.model.config import AUTO, POOLINGS, Head, HeadOptions
from bertjax.tasks.batches import Batches, BatchPlan, ComparedBatches, Item
from bertjax.tasks.search import made_up, ranking, teachers
from bertjax.tasks.search.matches import (
    Layouts,
    Match,
    by_falling_score,
    in_batch,
    matches,
    prepared,
    twins,
    with_answers,
)
from bertjax.tasks.search.mining import SearchSettings
from bertjax.tasks.search.pair_files import Lone, Pair
from bertjax.tasks.search.searchers import Searcher, VectorSearcher
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.search.teachers import ScoreTeacher, Teacher
from bertjax.tasks.search.vectors import saved_searcher, with_and_without_prompts
from bertjax.tasks.task import (
    TEACHER,
    Adapted,
    Baseline,
    Choice,
    Predictor,
    Setup,
    Start,
    TaskSettings,
    Text,
    log_truncation,
)

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums
    from bertjax.training.workdir import Workdir

DROPOUT = "dropout"  # As `task.queries`, it asks for SimCSE.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EmbeddingSettings(SearchSettings):
    scale: float = 20.0  # Cosines are multiplied by it. It is 1 over the temperature.
    widths: tuple[int, ...] = ()  # The first this many numbers of a vector are trained to work alone too.
    query_prompt: str = ""  # Put before each query, and before both texts of a scored pair and each lone text.
    document_prompt: str = ""
    queries: str = made_up.TITLES  # What is made of a corpus.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.queries not in (*made_up.KINDS, DROPOUT):
            raise UserError(f"task.queries={self.queries!r} is not one of {', '.join(made_up.KINDS)}, {DROPOUT}.")
        if not 0 < self.scale < math.inf:
            raise UserError(f"task.scale={self.scale} must be above 0.")
        if not all(isinstance(width, int) and width > 0 for width in self.widths):
            raise UserError(f"task.widths={self.widths} must be whole numbers above 0, with commas between.")


class Embedder(SearchTask):
    kind = "embedding"
    name = "embed"  # Its models are saved without a head, for that task.
    settings_class: type[TaskSettings] = EmbeddingSettings
    inherited_keys = ("query_prompt", "document_prompt")
    unset_keys = (*SearchTask.unset_keys, "epochs")
    couples_rows = True

    def __init__(self, kept: Embedding | None = None, teacher: Teacher | None = None):
        """`kept` has the initial model's steps around the encoder. Its Dense layers are used, and not trained."""
        self.kept = kept or Embedding()
        self.teacher = teacher

    def is_trained_for(self, model: Bundle) -> bool:
        given = model.embedding
        return bool(given and not model.task and not given.problem and given.similarity in ("cosine", "dot"))

    def inherited(self, model: Bundle) -> dict[str, Any]:
        return dict(
            zip(self.inherited_keys, sentence_transformers.prompt_texts(model.embedding or Embedding()), strict=True)
        )

    def worked_out(self, cases: Sequence[Any], model: Bundle, batch_size: int) -> Iterable[Choice]:
        if not self.teacher:
            yield Choice("epochs", 1.0, "")

    def adapt(self, start: Start, settings: Any, head: HeadOptions) -> Adapted:
        """Keeps the starting model's pooling, and the steps that follow it."""
        _check_head(head)
        if start.blueprint and start.blueprint.embedding:
            kept = start.blueprint.embedding
            settings = dataclasses.replace(settings, **self.inherited(start.blueprint))
        else:
            kept = _kept_steps(start.model, head.pooling)
        width = kept.width(start.model.config.hidden_size)
        if max(settings.widths, default=0) > width:
            raise UserError(f"task.widths has {max(settings.widths)}, and this model's vectors have {width} numbers.")
        pooling = next(ours for ours, theirs in POOLINGS.items() if theirs == kept.pooling)
        task = copy.copy(self)
        task.kept = kept
        return super().adapt(start, settings, dataclasses.replace(head, pooling=pooling))._replace(task=task)

    def training_cases(self, start: Start, settings: Any, batch_size: int, workdir: "Workdir") -> Sequence[Any]:
        are_pairs = isinstance(start.cases[0], Pair)
        has_own_negatives = are_pairs and all(case.negatives for case in start.cases)
        if isinstance(self.teacher, ScoreTeacher) and not (settings.hard_negatives or has_own_negatives):
            settings = dataclasses.replace(settings, hard_negatives=teachers.CANDIDATES - 1)
        self.check_batch_size(batch_size, has_own_negatives or (are_pairs and settings.hard_negatives > 0))
        if settings.hard_negatives and not are_pairs:
            raise UserError("task.hard_negatives needs a training set of queries and positives. Leave it at 0.")
        cases = super().training_cases(start, settings, batch_size, workdir)
        if self.teacher:
            self.begin_teaching(cases, start, settings, workdir)
        return cases

    def begin_teaching(self, pairs: Sequence[Any], start: Start, settings: Any, workdir: "Workdir") -> None:
        def embed(texts: Sequence[str]) -> np.ndarray:
            as_it_starts = dataclasses.replace(start.model, embedding=self.kept)
            return saved_searcher(start.open_model(as_it_starts), settings.max_length).embed_documents(texts)

        assert self.teacher
        width = self.kept.width(start.model.config.hidden_size)
        self.teacher.begin(pairs, teachers.Student(width, None if settings.widths else embed), workdir)

    def check_batch_size(self, batch_size: int, has_own_negatives: bool) -> None:
        if batch_size == 1 and not has_own_negatives:
            raise UserError(
                "batch_size=1 is too small to hold a negative: an embedder learns by comparing each example with the "
                "others of its batch. Use 32 or more. Any size fits in memory, and accumulation changes no result."
            )

    def items(self, cases: Sequence[Any], setup: Setup) -> list[Item]:
        lay_out = Layouts(setup, self.kept)
        if isinstance(cases[0], Text):
            items = [Item((lay_out.query(case.text), lay_out.query(case.text_pair)), case.label) for case in cases]
        elif isinstance(cases[0], Lone):
            items = twins([lay_out.query(case.text) for case in cases])
        else:
            items = matches(cases, lay_out)
            if len({number for item in items for number in item.label.documents}) == 1:
                raise UserError(
                    "The training documents all become the same tokens, so there are none to tell apart. They may "
                    "differ only beyond max_length, or in characters that the vocabulary lacks."
                )
            if self.teacher:
                items = with_answers(items, self.teacher.answers(cases))
        distinct = {id(example): example for item in items for example in item.examples}.values()
        cut = [example for example in distinct if example.dropped]
        log_truncation(len(cut), len(distinct), "distinct training", setup.settings)
        return items

    def batches(self, items: Sequence[Item], plan: BatchPlan, setup: Setup) -> Batches:
        return ComparedBatches(items, plan, in_batch if isinstance(items[0].label, Match) else by_falling_score)

    def head(self, labels: Sequence[str]) -> Head:
        return Head()

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.tasks.search import losses

        settings = setup.settings
        vectors = self.kept.project(logits)[..., : self.kept.truncate_dim]
        widths = sorted({vectors.shape[-1], *settings.widths}, reverse=True)
        if isinstance(self.teacher, teachers.VectorTeacher):
            return losses.copied_vectors(vectors, batch, widths, settings.scale, *self.teacher.weights)
        loss = losses.in_batch_negatives if "targets" in batch else losses.cosent
        return loss(vectors, batch, widths, settings.scale)

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        """Cosines bound the loss, and a good starting model's first one may be far below a later batch's."""
        return False

    def saved_facts(self, cases: Sequence[Any], data: ReadOptions) -> dict[str, Any]:
        return {"has_documents": isinstance(cases[0], Pair)}

    def exported(self, bundle: Bundle) -> Bundle:
        assert bundle.task
        settings = bundle.task.settings
        query_prompt, document_prompt = settings["query_prompt"], settings["document_prompt"]
        embedding = dataclasses.replace(
            sentence_transformers.with_prompts(self.kept, query_prompt, document_prompt),
            pooling=POOLINGS[settings.get("pooling", HeadOptions.pooling)],
            normalize=True,
            max_length=settings["max_length"],
        )
        every_text_had_it = query_prompt == document_prompt or not settings.get("has_documents", True)
        if query_prompt and every_text_had_it and sentence_transformers.QUERY in embedding.prompts:
            embedding = dataclasses.replace(embedding, default_prompt=sentence_transformers.QUERY)
        return dataclasses.replace(bundle, task=None, embedding=embedding)

    def searcher(self, predictor: Predictor) -> Searcher:
        def embed(prompt: str, texts: Sequence[str]) -> np.ndarray:
            examples = [predictor.setup.example(prepared(prompt, text, self.kept)) for text in texts]
            vectors = np.asarray(self.kept.project(np.stack(predictor.logits(examples))))
            return ranking.unit_length(vectors[:, : self.kept.truncate_dim])

        settings = predictor.setup.settings
        return VectorSearcher(
            functools.partial(embed, settings.query_prompt), functools.partial(embed, settings.document_prompt)
        )

    def baselines(self, start: Start, settings: Any) -> Iterator[Baseline]:
        yield from super().baselines(start, settings)
        if type(self.teacher) is teachers.VectorTeacher:
            yield self.baseline(TEACHER, self.teacher.searcher)

    def starting_searchers(self, start: Start, settings: Any) -> Iterable[Searcher]:
        if not self.is_trained_for(start.model):
            encoder = dataclasses.replace(start.model, embedding=None)
            return [saved_searcher(start.open_model(encoder), settings.max_length)]
        forms = with_and_without_prompts(start.model, settings.query_prompt, settings.document_prompt)
        return (saved_searcher(start.open_model(form)) for form in forms)

    def card_recipe(self, settings: Any) -> dict[str, Any]:
        recipe = super().card_recipe(settings) | {"scale": settings.scale}
        if self.teacher and not isinstance(self.teacher, teachers.Anchor):
            recipe["learned from"] = "a reranker" if isinstance(self.teacher, ScoreTeacher) else "a teacher's vectors"
        return recipe | {"Matryoshka widths": list(settings.widths)} if settings.widths else recipe


def _kept_steps(start: Bundle, asked: str) -> Embedding:
    """Returns the initial model's steps around its encoder. Another `head.pooling` asks for the encoder alone."""
    given = start.embedding or Embedding(pooling="lasttoken" if start.config.causal else "mean")
    pooling = given.pooling if asked == AUTO else POOLINGS[asked]
    untrainable = _untrainable(given)
    if pooling == given.pooling and not untrainable:
        return given
    if asked == AUTO:
        raise UserError(
            f"The initial model has {' and '.join(untrainable)}, which training here cannot keep. To make a new "
            "embedder of its encoder alone, which compares by cosine, set --config.head.pooling=mean or cls."
        )
    if start.embedding:
        log.info("With head.pooling=%s, the embedder is made of the initial model's encoder alone.", asked)
    return Embedding(pooling, lowercase=given.lowercase, prompts=given.prompts, default_prompt=given.default_prompt)


def _untrainable(given: Embedding) -> list[str]:
    """The steps of a sentence-transformers model that training here does not have."""
    steps = {
        f"pooling by {given.pooling}": given.pooling not in POOLINGS.values(),
        "include_prompt=false": not given.include_prompt,
        f"similarity by {given.similarity}": given.similarity != "cosine" and not given.normalize,
        f"other steps ({given.problem})": bool(given.problem),
    }
    return [name for name, is_there in steps.items() if is_there]


def _check_head(head: HeadOptions) -> None:
    for name in ("features", "freeze_encoder", "bilstm_layers"):
        if getattr(head, name) != getattr(HeadOptions, name):
            raise UserError(
                f"head.{name}={getattr(head, name)} does not suit an embedder, which trains the encoder and pools its "
                "last layer. Leave it unset."
            )
