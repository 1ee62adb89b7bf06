"""What the tasks of an embedder and of a reranker do alike: read their files, mine negatives, and score a search."""

import abc
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import outcomes
from bertjax.tasks.classification import SCORE
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search import mining, pair_files, ranking, searchers
from bertjax.tasks.search.mining import SearchSettings
from bertjax.tasks.search.pair_files import Case, Lone, Pair
from bertjax.tasks.search.ranking import Placed
from bertjax.tasks.search.searchers import BM25, Searcher
from bertjax.tasks.task import INITIAL_MODEL, Baseline, Grouping, Predictor, Start, Task, TaskSettings, Text, plain
from bertjax.tasks.texts import pair_groupings, text_key

if TYPE_CHECKING:
    from bertjax.training.workdir import Workdir

log = logging.getLogger(__name__)


class SearchTask(Task[Case]):
    settings_class: type[TaskSettings] = SearchSettings
    unset_keys: tuple[str, ...] = ("learning_rate", "max_length")

    @abc.abstractmethod
    def searcher(self, predictor: Predictor) -> Searcher:
        """Returns how a model of this task searches."""

    def starting_searchers(self, start: Start, settings: Any) -> Iterable[Searcher]:
        """Returns the ways in which the starting model searches as it was saved, if it can."""
        return ()

    def saved_facts(self, cases: Sequence[Any], data: ReadOptions) -> dict[str, Any]:
        """Returns nothing, since a search model is given queries and documents apart, whatever it was trained on."""
        return {}

    def read(self, source: TableSource, data: ReadOptions) -> list[Case]:
        return pair_files.read(source, data)

    def find_labels(self, splits: Mapping[str, Sequence[Case]], data: ReadOptions) -> tuple[str, ...]:
        """Returns no classes. The one label that it may return says that dev holds scored pairs."""
        pair_files.check(splits)
        has_negatives = any(isinstance(case, pair_files.Pair) and case.negatives for case in splits["train"])
        if data.negatives not in ("", pair_files.NONE, pair_files.UNCHECKED) and not has_negatives:
            raise UserError(f"data.negatives names {data.negatives!r}, and the training set has no negatives there.")
        first, *_ = splits.get("dev") or splits["train"]
        return (SCORE,) if isinstance(first, Text) else ()

    def split_key(self, case: Case) -> Hashable:
        """A query that was trained on is no test, whichever of its documents it is paired with."""
        return text_key(case) if isinstance(case, Text) else pair_files.first_text(case)

    def groupings(self, cases: Sequence[Any]) -> Sequence[Grouping]:
        """A search needs two documents to tell apart."""
        if isinstance(cases[0], pair_files.Pair):
            return [
                Grouping("queries about one document", lambda pair: [plain(pair.query), plain(pair.label)], least=2)
            ]
        return pair_groupings(cases) if isinstance(cases[0], Text) else ()

    def texts_of(self, case: Any) -> list[str]:
        return [case.query, case.label] if isinstance(case, pair_files.Pair) else super().texts_of(case)

    def training_cases(self, start: Start, settings: Any, batch_size: int, workdir: "Workdir") -> Sequence[Case]:
        config, cases = start.model.config, start.cases
        if isinstance(cases[0], Lone) and not (config.hidden_dropout_prob or config.attention_probs_dropout_prob):
            raise UserError(
                "Lone texts are learned from by comparing two draws of dropout, and this model has none. "
                "Set --config.model.hidden_dropout_prob=0.1."
            )
        if settings.hard_negatives and isinstance(cases[0], Pair):
            return mining.with_negatives(cases, settings, workdir, start.open_model)
        return cases

    def card_recipe(self, settings: Any) -> dict[str, Any]:
        return {"mined negatives": settings.hard_negatives} if settings.hard_negatives else {}

    def predict(self, cases: Sequence[Any], predictors: Sequence[Predictor]) -> list[Prediction]:
        (predictor,) = predictors
        return _predictions(self.searcher(predictor), cases) or []

    def baselines(self, start: Start, settings: Any) -> Iterator[Baseline]:
        yield self.baseline(searchers.BM25_NAME, BM25())
        for searcher in self.starting_searchers(start, settings):
            log.info("Scoring the initial model, with its own settings.")
            yield self.baseline(INITIAL_MODEL, searcher)

    def baseline(self, name: str, searcher: Searcher) -> Baseline:
        return Baseline(name, functools.partial(_predictions, searcher))

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("spearman", "pearson") if labels else ranking.METRICS

    def compare(self, cases: Sequence[Any], found: Sequence[Prediction], labels: Sequence[str]) -> Outcomes:
        """A query counts once, however many pairs it is in."""
        if isinstance(cases[0], Text):
            return outcomes.Numbers([case.label for case in cases], [prediction["score"] for prediction in found])
        by_query: dict[str, dict[str, Placed]] = {}
        for pair, prediction in zip(pair_files.as_pairs(cases), found, strict=True):
            by_query.setdefault(pair.query, {})[pair.label] = Placed(prediction["rank"])
        return outcomes.Means(ranking.metrics_by_query(positives.values() for positives in by_query.values()))


def _predictions(searcher: Searcher, cases: Sequence[Any]) -> list[Prediction] | None:
    """Returns a scored pair's score; or else the rank of a pair's positive, and the document that came first."""
    if isinstance(cases[0], Text):
        scores = searcher.pair_scores([(case.text, case.text_pair) for case in cases])
        return None if scores is None else [{"score": score} for score in scores.tolist()]
    pairs = pair_files.as_pairs(cases)
    collection = pair_files.collection(pairs)
    numbers = pair_files.numbered_documents(pairs)
    documents = list(numbers)
    found = searcher.best(collection, ranking.DEPTH)
    placed = dict(zip(collection.queries, ranking.place_relevant(found, collection.relevant), strict=True))
    first = dict(zip(collection.queries, found[:, 0].tolist(), strict=True))
    return [
        {
            "query": pair.query,
            "rank": placed[pair.query][numbers[pair.label]].rank,
            "best": documents[first[pair.query]],
        }
        for pair in pairs
    ]
