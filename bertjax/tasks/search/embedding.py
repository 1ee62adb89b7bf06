"""An embedder: one vector for each text, trained so that texts which match have a high cosine.

Pairs learn from in-batch negatives, and scored pairs by CoSENT. A lone text is its own positive under another draw
of dropout, which is SimCSE. The model is saved with no head, and with sentence-transformers' settings.
"""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.interop import sentence_transformers
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.model.config import AUTO, POOLINGS, Head, HeadOptions
from bertjax.tasks.batches import Batches, BatchPlan, ComparedBatches, Comparison, Item
from bertjax.tasks.search import ranking
from bertjax.tasks.search.mining import SearchSettings
from bertjax.tasks.search.pair_files import Lone, Pair
from bertjax.tasks.search.searchers import Searcher, VectorSearcher
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.search.vectors import saved_searcher, with_and_without_prompts
from bertjax.tasks.task import Adapted, Predictor, Setup, Start, TaskSettings, Text, log_truncation
from bertjax.text.examples import Example

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums
    from bertjax.training.workdir import Workdir


log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EmbeddingSettings(SearchSettings):
    scale: float = 20.0  # Cosines are multiplied by it. It is 1 over the temperature.
    widths: tuple[int, ...] = ()  # The first this many numbers of a vector are trained to work alone too.
    query_prompt: str = ""  # Put before each query, and before both texts of a scored pair and each lone text.
    document_prompt: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.scale < math.inf:
            raise UserError(f"task.scale={self.scale} must be above 0.")
        if not all(isinstance(width, int) and width > 0 for width in self.widths):
            raise UserError(f"task.widths={self.widths} must be whole numbers above 0, with commas between.")


class Match(NamedTuple):
    """The label of an item whose examples are a query, its positive, and its hard negatives.

    Documents are numbered through the whole training set. Two that the model would read alike have one number.
    """

    documents: tuple[int, ...]  # One for each example after the query.
    not_negatives: frozenset[int]  # All of the query's positives, and its own text if that is also a document.


class Embedder(SearchTask):
    kind = "embedding"
    name = "embed"  # Its models are saved without a head, for that task.
    settings_class: type[TaskSettings] = EmbeddingSettings
    inherited_keys = ("query_prompt", "document_prompt")
    couples_rows = True

    def __init__(self, kept: Embedding | None = None):
        """`kept` has the initial model's steps around the encoder. Its Dense layers are used, and not trained."""
        self.kept = kept or Embedding()

    def is_trained_for(self, model: Bundle) -> bool:
        given = model.embedding
        return bool(given and not model.task and not given.problem and given.similarity in ("cosine", "dot"))

    def inherited(self, model: Bundle) -> dict[str, Any]:
        return dict(
            zip(self.inherited_keys, sentence_transformers.prompt_texts(model.embedding or Embedding()), strict=True)
        )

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
        return super().adapt(start, settings, dataclasses.replace(head, pooling=pooling))._replace(task=Embedder(kept))

    def training_cases(self, start: Start, settings: Any, batch_size: int, workdir: "Workdir") -> Sequence[Any]:
        are_pairs = isinstance(start.cases[0], Pair)
        has_own_negatives = are_pairs and (settings.hard_negatives or all(case.negatives for case in start.cases))
        if batch_size == 1 and not has_own_negatives:
            raise UserError(
                "batch_size=1 is too small to hold a negative: an embedder learns by comparing each example with the "
                "others of its batch. Use 32 or more. Any size fits in memory, and accumulation changes no result."
            )
        if settings.hard_negatives and not are_pairs:
            raise UserError("task.hard_negatives needs a training set of queries and positives. Leave it at 0.")
        return super().training_cases(start, settings, batch_size, workdir)

    def items(self, cases: Sequence[Any], setup: Setup) -> list[Item]:
        lay_out = _Layouts(setup, self.kept)
        if isinstance(cases[0], Text):
            items = [Item((lay_out.query(case.text), lay_out.query(case.text_pair)), case.label) for case in cases]
        elif isinstance(cases[0], Lone):
            items = _twins([lay_out.query(case.text) for case in cases])
        else:
            items = _matches(cases, lay_out)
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
            examples = [predictor.setup.example(_prepared(prompt, text, self.kept)) for text in texts]
            vectors = np.asarray(self.kept.project(np.stack(predictor.logits(examples))))
            return ranking.unit_length(vectors[:, : self.kept.truncate_dim])

        settings = predictor.setup.settings
        return VectorSearcher(
            functools.partial(embed, settings.query_prompt), functools.partial(embed, settings.document_prompt)
        )

    def starting_searchers(self, start: Start, settings: Any) -> Iterable[Searcher]:
        forms = with_and_without_prompts(start.model, settings.query_prompt, settings.document_prompt)
        return (saved_searcher(start.open_model(form)) for form in forms)

    def card_recipe(self, settings: Any) -> dict[str, Any]:
        recipe = super().card_recipe(settings) | {"scale": settings.scale}
        return recipe | {"Matryoshka widths": list(settings.widths)} if settings.widths else recipe


class _Layouts:
    """Lays out each distinct text once, with its prompt."""

    def __init__(self, setup: Setup, kept: Embedding):
        self._settings = setup.settings
        self._kept = kept
        self._example = functools.cache(setup.example)

    def query(self, text: str) -> Example:
        return self._example(_prepared(self._settings.query_prompt, text, self._kept))

    def document(self, text: str) -> Example:
        return self._example(_prepared(self._settings.document_prompt, text, self._kept))


def _prepared(prompt: str, text: str, kept: Embedding) -> str:
    prompted = sentence_transformers.prompted(prompt, text)
    return prompted.lower() if kept.lowercase else prompted


def _as_read(example: Example) -> tuple[int, ...]:
    """Returns a key that is equal for texts which the model reads as the same tokens."""
    return tuple(example.input_ids)


def _twins(examples: Sequence[Example]) -> list[Item]:
    numbers: dict[tuple[int, ...], int] = {}
    items = []
    for example in examples:
        number = numbers.setdefault(_as_read(example), len(numbers))
        items.append(Item((example, example), Match((number,), frozenset())))
    return items


def _matches(pairs: Sequence[Pair], lay_out: _Layouts) -> list[Item]:
    distinct: dict[tuple[int, ...], int] = {}
    numbers = {}
    for text in dict.fromkeys(text for pair in pairs for text in (pair.label, *pair.negatives)):
        numbers[text] = distinct.setdefault(_as_read(lay_out.document(text)), len(distinct))
    if len(distinct) == 1:
        raise UserError(
            "The training documents all become the same tokens, so there are none to tell apart. They may differ only "
            "beyond max_length, or in characters that the vocabulary lacks."
        )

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
    not_negatives = np.full((len(items), max(1, *map(len, others))), -1)
    for row, own in zip(not_negatives, others, strict=True):
        row[: len(own)] = own

    texts = {"queries": [item.examples[0] for item in items], "documents": list(documents.values())}
    return Comparison(texts, {"targets": np.array(targets), "not_negatives": not_negatives})


def by_falling_score(items: Sequence[Item]) -> Comparison:
    ordered = sorted(items, key=lambda item: -item.label)
    rising = -np.array([item.label for item in ordered])
    firsts, seconds = map(list, zip(*(item.examples for item in ordered), strict=True))
    count_above = np.searchsorted(rising, rising, side="left")
    return Comparison({"firsts": firsts, "seconds": seconds}, {"count_above": count_above})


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
