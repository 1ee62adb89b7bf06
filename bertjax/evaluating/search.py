"""An embedder or a reranker, on a search among all of a file's documents or on scored pairs, beside a baseline."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from bertjax.data.labelled import sources
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.evaluating import labelled
from bertjax.evaluating.request import Evaluated, EvaluationRequest
from bertjax.finetuning.outputs import RecordedRun
from bertjax.inference.model import Model, load
from bertjax.interop import sentence_transformers
from bertjax.model import parameters
from bertjax.tasks import outcomes, splits
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.search import beir, joined, pair_files, ranking, searchers
from bertjax.tasks.search.embedding import Embedder
from bertjax.tasks.search.pair_files import as_pairs, check_one, collection
from bertjax.tasks.search.ranking import Collection
from bertjax.tasks.search.reranking import RerankingSettings, can_rerank, saved_reranker
from bertjax.tasks.search.searchers import BM25, Searcher
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.search.vectors import saved_searcher, with_and_without_prompts
from bertjax.tasks.task import Text

OPTIONS = ("baseline", "retriever", "candidates", "width", "joined")
NO_BASELINE = "none"

log = logging.getLogger(__name__)


def applies(model: Model, request: EvaluationRequest) -> bool:
    bundle = model.bundle
    if bundle.task and not can_rerank(bundle):
        return False
    if request.path is None:
        return _search_run(request.model_name) is not None
    if beir.is_named_by(request.path) or (bundle.embedding and not bundle.task):
        return True
    # Any other model has another kind of evaluation, which takes the files that are not plainly for search.
    data = _data(request)
    if bundle.cross_encoder:
        return _form(data) in ("squad", "pairs", "scored")
    if bundle.task:
        return _form(dataclasses.replace(data, text_pair=pair_files.POSITIVE)) in ("squad", "pairs")
    names_queries = data.text_pair or _form(dataclasses.replace(data, text=pair_files.QUERY)) == "pairs"
    return _form(data) in (("squad", "scored", "pairs") if names_queries else ("squad", "scored"))


def evaluate(model: Model, request: EvaluationRequest) -> Evaluated:
    given, options = _read(request), request.options
    _check_options(model, options, is_search=isinstance(given, Collection))
    baseline_name, baseline_forms = _baseline(model, request)
    model.bundle.length_limit(request.max_length)  # It refuses a bad one.
    saved = model.bundle.task.settings if model.bundle.task else {}
    candidates = options.get("candidates", saved.get("candidates", RerankingSettings.candidates))
    retriever = options.get("retriever", searchers.BM25_NAME)

    @functools.cache
    def first_stage() -> np.ndarray:
        assert isinstance(given, Collection)
        return _retriever(retriever, options.get("width")).best(given, max(candidates, ranking.DEPTH))

    def outcomes_of(one: Model) -> Outcomes:
        """Scores a model at its own length. All rerankers get the same first stage."""
        if "joined" in options:
            joined.check(one, None, ranking.DEPTH)
            return _outcomes(joined.JoinedSearcher(one, request.max_length), given)
        if not can_rerank(one.bundle):
            return _outcomes(saved_searcher(one, _length(one, request), options.get("width")), given)
        reranker = saved_reranker(one, candidates, _length(one, request))
        return _outcomes(dataclasses.replace(reranker, first_stage=lambda *_: first_stage()), given)

    found, kind = outcomes_of(model), "similarity"
    facts: dict[str, Any] = {"max_length": _length(model, request)}
    if "width" in options:
        facts["width"] = options["width"]
    if isinstance(given, Collection):
        kind, facts["documents"] = "retrieval", given.size
        if can_rerank(model.bundle):
            kind, facts["candidates"] = "reranking", candidates
            facts["retriever"] = {"model": retriever, **_measured(first_stage(), given).scores()}
    if baseline_name:
        log.info("Scoring the baseline, %s.", baseline_name)
        each = [{"max_length": _length(form, request), **outcomes_of(form).scores()} for form in baseline_forms]
        each = each or [_outcomes(BM25(), given).scores()]
        best = max(each, key=lambda scores: scores.get(ranking.METRICS[0], scores.get("spearman", 0)))
        facts["baseline"] = {"model": baseline_name, **best}
    return Evaluated(kind, found, facts)


def _outcomes(searcher: Searcher, given: Collection | list[Text]) -> Outcomes:
    if isinstance(given, Collection):
        return _measured(searcher.best(given, ranking.DEPTH), given)
    gold: list[Any] = [case.label for case in given]
    scores: Any = searcher.pair_scores([(case.text, case.text_pair or "") for case in given])
    return outcomes.Numbers(gold, scores)


def _measured(numbers: np.ndarray, collection: Collection) -> Outcomes:
    placed = ranking.place_relevant(numbers, collection.relevant)
    return outcomes.Means(ranking.metrics_by_query(answers.values() for answers in placed))


def _retriever(name: str, width: int | None) -> Searcher:
    """Returns a reranker's first stage. An embedder runs at its own length here, as it would when it is served."""
    if name == searchers.BM25_NAME:
        return BM25()
    model = load(name)
    if model.bundle.task:
        raise UserError(f"--retriever {name} has a fine-tuned head. Give an embedder, or {searchers.BM25_NAME}.")
    return saved_searcher(model, width=width)


def _length(model: Model, request: EvaluationRequest) -> int:
    """Returns the model's own length, unless the user asked for one. A baseline may have fewer positions than that."""
    asked = request.max_length and min(request.max_length, model.config.max_position_embeddings)
    return model.bundle.length_limit(asked, model.bundle.own_length)


def _read(request: EvaluationRequest) -> Collection | list[Text]:
    if request.path is not None and beir.is_named_by(request.path):
        return beir.read(request.path)
    if request.path is None:
        run = _search_run(request.model_name)
        if run and "corpus" in run.config["fingerprints"] and run.splits().is_made_up:
            raise UserError("This model learned from documents alone. Give real queries to score it on, with --data.")
        found, left_out = labelled.own_dev_set(run, request)
    else:
        data = _data(request)
        source = sources.single(data)
        found = splits.read_one(Embedder(), source, data)
        check_one(found, str(source))
        left_out = labelled.trained_on_among(found, _search_run(request.model_name), source)
    if isinstance(found[0], Text):
        return labelled.without(left_out, found)

    # The documents of a query that is left out stay, so that the search is no easier.
    pairs = as_pairs(found)
    whole = collection(pairs)
    asked = {pair.query for pair in labelled.without(left_out, pairs)}
    unasked = {number for number, query in enumerate(whole.queries) if query not in asked}
    return whole._replace(
        queries=labelled.without(unasked, whole.queries),
        relevant=labelled.without(unasked, whole.relevant),
        ruled_out=labelled.without(unasked, whole.ruled_out),
    )


def _data(request: EvaluationRequest) -> ReadOptions:
    """Columns are looked for under the names that the model's run gave, and then under the usual ones."""
    data = dataclasses.replace(request.data, path=request.path or "")
    run = _search_run(request.model_name)
    if run is None:
        return data
    as_trained = {key: getattr(run.data, key) for key in ("text", "text_pair", "label") if key not in request.data_keys}
    if "negatives" not in request.data_keys and run.data.negatives != pair_files.UNCHECKED:
        as_trained["negatives"] = run.data.negatives
    with_its_names = dataclasses.replace(data, **as_trained)
    return with_its_names if _form(with_its_names) else data


def _form(data: ReadOptions) -> pair_files.Form | None:
    """Returns the form of a file of pairs, or None for any other file, whose reader will say what is wrong."""
    try:
        return pair_files.form_of(sources.single(data), data)
    except UserError:
        return None


def _search_run(model_name: str) -> RecordedRun | None:
    """The run that trained an embedder or reranker, if the name leads to its workdir."""
    run = RecordedRun.of_model(model_name)
    return run if run and isinstance(run.task, SearchTask) else None


def _check_options(model: Model, options: Mapping[str, Any], is_search: bool) -> None:
    reranks = can_rerank(model.bundle)
    for name in ("retriever", "candidates"):
        if name in options and not (reranks and is_search):
            raise UserError(f"--{name} is for a reranker on queries and documents. Leave it out.")
    if "joined" in options and (reranks or not is_search or "width" in options):
        raise UserError("--joined is for an embedder at its whole width, on queries and documents. Leave it out.")
    if options.get("candidates", 2) < 2:
        raise UserError(f"--candidates={options['candidates']} must be at least 2, or there is nothing to reorder.")
    if "width" in options and reranks and options.get("retriever", searchers.BM25_NAME) == searchers.BM25_NAME:
        raise UserError("--width is for an embedder's vectors. Leave it out, or name an embedder in --retriever.")
    if options.get("baseline") == searchers.BM25_NAME and not is_search:
        raise UserError(f"--baseline {searchers.BM25_NAME} searches documents, and this file has scored pairs.")


def _baseline(model: Model, request: EvaluationRequest) -> tuple[str | None, list[Model]]:
    """Returns its name, if there is one, and its forms unless it is BM25. By default it is the run's initial model."""
    name = request.options.get("baseline")
    if name in (NO_BASELINE, searchers.BM25_NAME):
        return (None if name == NO_BASELINE else name), []
    if name:
        return name, [load(name)]

    run = _search_run(request.model_name)
    if run is None:
        return None, []
    config = run.config
    name = config["init"]
    try:
        start = load(name, lowercase=config["data"]["lowercase"], strip_accents=config["data"]["strip_accents"])
    except UserError as error:
        log.warning("The starting model is not scored, since it does not load: %s Name it with --baseline.", error)
        return None, []
    if not config["fingerprints"]["init"].endswith(parameters.checksum(start.params)):
        log.warning("The starting model is not scored, since %s has other weights now. Name it with --baseline.", name)
        return None, []
    if can_rerank(model.bundle) and not can_rerank(start.bundle):
        log.info("The starting model, %s, gives a pair no score, so it is no baseline for a reranker.", name)
        return None, []
    if model.bundle.embedding is None:
        return name, [start]
    return name, list(
        map(Model, with_and_without_prompts(start.bundle, *sentence_transformers.prompt_texts(model.bundle.embedding)))
    )
