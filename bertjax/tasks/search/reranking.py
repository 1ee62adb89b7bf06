"""A reranker, or cross-encoder: it reads a query and a document together, and gives the pair one score.

A query has to put its positive above its negatives, with a softmax loss over their scores. Scored pairs have a sigmoid
loss. The model is saved as a classifier with one output.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.row import as_list
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle, CrossEncoder, SavedTask
from bertjax.model.config import AUTO, Head, HeadOptions
from bertjax.tasks.batches import Batches, BatchPlan, ComparedBatches, Comparison, Item
from bertjax.tasks.classification import SCORE, Classification
from bertjax.tasks.outcomes import Scores
from bertjax.tasks.predicting import InferenceTask, Prediction, Runnable
from bertjax.tasks.search import ranking, searchers
from bertjax.tasks.search.mining import SearchSettings
from bertjax.tasks.search.pair_files import Case, Lone, Pair
from bertjax.tasks.search.searchers import Pairs, RerankingSearcher, Searcher
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.task import Adapted, Predictor, Setup, Start, Text, log_truncation, report_truncation
from bertjax.text.examples import Example, lay_out

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums


LOSSES = ("listwise", "pointwise")
SIGMOID = "torch.nn.modules.activation.Sigmoid"
_NO_NEGATIVES = (
    "A reranker learns from negatives too, and the training set has none. Add a column called negative, or mine some "
    "with task.hard_negatives. If queries share no words with documents, set task.miner to an embedder."
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RerankingSettings(SearchSettings):
    hard_negatives: int = 3
    margin: float = 0.0  # What the first stage ranks above the positive is what a reranker is there to mend.
    loss: str = "listwise"  # For queries and positives. With "pointwise", each pair is a yes-or-no question.
    candidates: int = 10  # For its scores, it puts this many of BM25's best documents for each query in order.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in LOSSES:
            raise UserError(f"task.loss={self.loss!r} is not one of {', '.join(LOSSES)}.")
        if self.candidates < 2:
            raise UserError(f"task.candidates={self.candidates} must be at least 2, or there is nothing to reorder.")


class Reranker(SearchTask):
    """A reranker that judges each pair alone, as a yes-or-no question."""

    kind = "reranking"
    name = "rerank"  # Its models are saved as classifiers, for that task.
    settings_class = RerankingSettings

    def __init__(self, activation: str = SIGMOID):
        """The saved model puts its logit through `activation`, which is the path of a PyTorch class."""
        self.activation = activation

    def find_labels(self, splits: Mapping[str, Sequence[Case]], data: ReadOptions) -> tuple[str, ...]:
        if isinstance(splits["train"][0], Lone):
            raise UserError("A reranker cannot learn from lone texts. Give it queries and positives, or scored pairs.")
        return super().find_labels(splits, data)

    def is_trained_for(self, model: Bundle) -> bool:
        return can_rerank(model) and not (model.cross_encoder or CrossEncoder()).unfollowed()

    def adapt(self, start: Start, settings: Any, head: HeadOptions) -> Adapted:
        """Keeps a trained reranker's pooling, and the activation that puts its scores on their scale."""
        begun = start.blueprint if start.blueprint and start.blueprint.cross_encoder else None
        trained, activation = begun or start.model, SIGMOID
        if trained.task and can_rerank(trained):
            scoring = trained.cross_encoder or CrossEncoder()
            if unfollowed := scoring.unfollowed():
                raise UserError(
                    f"The initial model is a CrossEncoder with {unfollowed}, which training here cannot keep. Train it "
                    "with sentence-transformers, or start from another reranker."
                )
            activation = scoring.activation or SIGMOID
            if begun or head.pooling == AUTO:
                head = dataclasses.replace(head, pooling=trained.task.settings.get("pooling", HeadOptions.pooling))
        is_listwise = settings.loss == "listwise" and isinstance(start.cases[0], Pair)  # Scored pairs have no lists.
        task = ListwiseReranker(activation) if is_listwise else Reranker(activation)
        return super().adapt(start, settings, head)._replace(task=task)

    def items(self, cases: Sequence[Any], setup: Setup) -> list[Item]:
        targets = _scaled_scores(cases) if isinstance(cases[0], Text) else _yes_or_no(cases)
        examples = _examples([pair for pair, _ in targets], setup)
        items = [Item((example,), target) for example, (_, target) in zip(examples, targets, strict=True)]
        report_truncation(items, setup)
        return items

    def head(self, labels: Sequence[str]) -> Head:
        return Head(size=1, pools=True)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        import optax

        from bertjax.training.loss import Sum

        losses = optax.sigmoid_binary_cross_entropy(logits[..., 0], batch["labels"])
        return {"loss": Sum((losses * batch["weights"]).sum(), batch["weights"].sum())}

    def predict(self, cases: Sequence[Any], predictors: Sequence[Predictor]) -> list[Prediction]:
        """A scored pair gets what the saved model will give."""
        found = super().predict(cases, predictors)
        if not isinstance(cases[0], Text):
            return found
        scores = CrossEncoder(self.activation).activate(np.array([prediction["score"] for prediction in found]))
        return [{"score": score} for score in scores.tolist()]

    def searcher(self, predictor: Predictor) -> Searcher:
        return RerankingSearcher(functools.partial(_pair_scores, predictor), predictor.setup.settings.candidates)

    def starting_searchers(self, start: Start, settings: Any) -> Iterable[Searcher]:
        can_search = self.is_trained_for(start.model)
        return [saved_reranker(start.open_model(start.model), settings.candidates)] if can_search else []

    def review_scores(self, dev: Scores, baselines: Mapping[str, Scores]) -> None:
        metric, first_stage = ranking.METRICS[0], baselines.get(searchers.BM25_NAME)
        if first_stage and dev[metric] < first_stage[metric]:
            log.warning(
                "This reranker makes BM25's order worse: dev %s falls from %.4f to %.4f. Start from a trained one, "
                "such as --config.init=cross-encoder/ms-marco-MiniLM-L6-v2, or give it more queries.",
                *(metric, first_stage[metric], dev[metric]),
            )

    def exported(self, bundle: Bundle) -> Bundle:
        assert bundle.task
        kept = ("max_length", "candidates", *(field.name for field in dataclasses.fields(HeadOptions)))
        settings = {name: bundle.task.settings[name] for name in kept} | {"takes_pairs": True}
        scoring = CrossEncoder(self.activation, max_length=settings["max_length"])
        return dataclasses.replace(
            bundle, task=SavedTask(Classification.kind, (SCORE,), settings), cross_encoder=scoring
        )


class ListwiseReranker(Reranker):
    """A reranker that learns only the order of a query's documents, which leaves a trained model's scale alone."""

    couples_rows = True

    def items(self, cases: Sequence[Any], setup: Setup) -> list[Item]:
        """Returns an item for each pair that has negatives. Its first example has the positive."""
        lists = [(pair.query, dict.fromkeys((pair.label, *pair.negatives))) for pair in cases if pair.negatives]
        if not lists:
            raise UserError(_NO_NEGATIVES)
        if len(lists) < len(cases):
            level = logging.WARNING if 2 * len(lists) < len(cases) else logging.INFO
            log.log(level, "%d of %d pairs have no negative, and are left out.", len(cases) - len(lists), len(cases))
        examples = _examples([(query, document) for query, documents in lists for document in documents], setup)
        log_truncation(sum(1 for example in examples if example.dropped), len(examples), "training", setup.settings)
        in_order = iter(examples)
        return [Item(tuple(itertools.islice(in_order, len(documents))), 0) for _, documents in lists]

    def batches(self, items: Sequence[Item], plan: BatchPlan, setup: Setup) -> Batches:
        return ComparedBatches(items, plan, listed)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.tasks.search import losses

        return losses.listwise(logits, batch)

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        """A good starting model's first loss may be far below a later batch's."""
        return False


class Rerank(InferenceTask):
    """A query and its `documents` in; their `scores`, and their `order` from the best down, out.

    An input may have one `document` in place of the list, as a row of a table does. Its result is a `score`.
    """

    name = "rerank"
    parts = ("classifier",)
    input_columns = InputColumns("query", "document")
    result_columns = {"score": ResultColumn("predicted_score"), "scores": ResultColumn(element=float)}

    def parse(self, given: Input) -> list[Input]:
        query = given.string("query")
        documents = as_list(given.fields.get("documents", [given.fields.get("document")]))
        if documents is None or not all(isinstance(text, str) and text for text in documents):
            raise UserError(f"{given.where} needs a list of 'documents', or one 'document'. None may be an empty text.")
        return [
            Input(f"{given.where}, document {number}", {"text": query, "text_pair": document})
            for number, document in enumerate(documents, 1)
        ]

    def stream(self, model: Runnable, inputs: Iterable[Input], max_length: int | None = None) -> Iterator[Prediction]:
        if not can_rerank(model.bundle):
            raise UserError("This model gives a pair no single score, so it cannot rerank. Leave --task out.")
        ahead, behind = itertools.tee((given, self.parse(given)) for given in inputs)
        scored = Classification().stream(model, (pair for _, pairs in ahead for pair in pairs), max_length)

        def results() -> Iterator[Prediction]:
            for given, pairs in behind:
                scores = [result["score"] for result in itertools.islice(scored, len(pairs))]
                if "documents" in given.fields:
                    yield {"order": np.argsort(np.negative(scores), kind="stable").tolist(), "scores": scores}
                else:
                    yield {"score": scores[0]}
            next(scored, None)  # It logs how many pairs were truncated when it ends.

        return results()


def saved_reranker(
    model: Runnable, candidates: int, max_length: int | None = None, raw: bool = False
) -> RerankingSearcher:
    """With `raw`, its scores are the logits, before the model's own activation."""
    (predictor,) = Classification().predictors([model], max_length)
    if raw:
        predictor = predictor._replace(logits=functools.partial(model.network.task_logits, Head(size=1, pools=True)))
    return RerankingSearcher(functools.partial(_pair_scores, predictor), candidates)


def listed(items: Sequence[Item]) -> Comparison:
    """Returns a batch's pairs, and for each query the indices of its own."""
    lists = np.full((len(items), max(len(item.examples) for item in items)), -1)
    pairs: list[Example] = []
    for row, item in zip(lists, items, strict=True):
        row[: len(item.examples)] = len(pairs) + np.arange(len(item.examples))
        pairs += item.examples
    return Comparison({"pairs": pairs}, {"lists": lists})


def can_rerank(bundle: Bundle) -> bool:
    """Whether a model gives a pair of texts one score."""
    return bundle.task is not None and bundle.task.kind == Classification.kind and len(bundle.task.labels) == 1


def _examples(pairs: Iterable[tuple[str, str]], setup: Setup) -> list[Example]:
    """A text that is in many pairs is encoded once."""
    ids = functools.cache(lambda text: setup.tokenizer.encode(text).ids)
    template, limit = setup.tokenizer.template, setup.settings.max_length
    return [lay_out(template, ids(query), ids(document), limit, odd_to_longer=True) for query, document in pairs]


def _yes_or_no(pairs: Sequence[Pair]) -> list[tuple[tuple[str, str], float]]:
    """Returns each distinct (query, document) once, with 1 for a positive and 0 for a negative."""
    targets = {}
    for pair in pairs:
        targets[pair.query, pair.label] = 1.0
        for negative in pair.negatives:
            targets[pair.query, negative] = 0.0
    if all(targets.values()):
        raise UserError(_NO_NEGATIVES)
    return list(targets.items())


def _scaled_scores(cases: Sequence[Any]) -> list[tuple[tuple[str, str], float]]:
    """The lowest score becomes 0 and the highest 1, which is the range of a sigmoid."""
    lowest, highest = min(case.label for case in cases), max(case.label for case in cases)
    spread = (highest - lowest) or 1
    return [((case.text, case.text_pair), (case.label - lowest) / spread) for case in cases]


def _pair_scores(predictor: Predictor, pairs: Pairs) -> np.ndarray:
    return np.concatenate(predictor.logits(_examples(pairs, predictor.setup)))
