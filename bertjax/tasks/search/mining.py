"""Hard negatives: for each training query, the training documents that look most like answers to it and are not."""

import dataclasses
import json
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files, hosts
from bertjax.tasks.predicting import OpenModel
from bertjax.tasks.search import pair_files, ranking, searchers
from bertjax.tasks.search.pair_files import Pair, numbered_documents
from bertjax.tasks.search.ranking import Collection
from bertjax.tasks.search.searchers import BM25, IndexSearcher
from bertjax.tasks.search.vectors import saved_searcher
from bertjax.tasks.task import TaskSettings

if TYPE_CHECKING:
    from bertjax.training.workdir import Workdir

MINED = "negatives.jsonl"  # In a workdir. It is a training file too.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SearchSettings(TaskSettings):
    hard_negatives: int = 0  # How many to mine for each query, beside any that the file has.
    miner: str = searchers.BM25_NAME  # What finds them: that, or a MODEL.
    # A mined negative scores less than the positive, by at least this share of its score. With 0 it may score more.
    margin: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hard_negatives < 0:
            raise UserError(f"task.hard_negatives={self.hard_negatives} is a count, so it is at least 0.")
        if not self.miner:
            raise UserError(f"task.miner is empty. Give {searchers.BM25_NAME}, or the name of an embedder.")
        if math.isnan(self.margin) or self.margin >= 1:
            raise UserError(f"task.margin={self.margin} is a share of the positive's score, so it must be below 1.")


def with_negatives(
    pairs: Sequence[Pair], settings: SearchSettings, place: "Workdir", open_model: OpenModel
) -> list[Pair]:
    """The pairs, each with mined negatives after its own. All hosts call it.

    A run that has begun reads those that it began with, since a miner's rounding differs from machine to machine.
    """
    file = place.path / MINED
    has_begun = hosts.first(place.has_progress)
    if has_begun and hosts.first(lambda: files.has_content(file)):
        return _read(file, pairs)
    if has_begun:
        log.warning("%s is gone. The negatives are mined again, and may differ from those trained on so far.", file)
    mined = mine(pairs, settings, open_model)
    hosts.first(lambda: _write(file, mined))
    return _read(file, pairs)


def mine(pairs: Sequence[Pair], settings: SearchSettings, open_model: OpenModel) -> list[Pair]:
    collection = pair_files.collection(pairs)
    documents = list(collection.documents)
    count = settings.hard_negatives
    log.info("Mining %d negative(s) a query among %s documents, with %s.", count, f"{len(documents):,}", settings.miner)
    index = _miner(settings.miner, open_model).index(collection)
    index = index._replace(blocks=list(index.blocks))  # It is searched twice.

    ceilings = None
    if settings.margin > 0:  # What scores nearly as well as a positive may be an answer too, which nobody has marked.
        weakest = ranking.lowest_scores(index, [list(positives) for positives in collection.relevant])
        ceilings = weakest - settings.margin * np.abs(weakest)
    found = ranking.best(index, count, _known(pairs, collection), ceilings)

    is_negative = found.numbers != ranking.NO_DOCUMENT
    if settings.miner == searchers.BM25_NAME:  # A document that shares no word with the query is not hard.
        is_negative &= found.scores > 0
    by_query = {}
    for query, numbers, kept in zip(collection.queries, found.numbers, is_negative, strict=True):
        by_query[query] = tuple(documents[number] for number in numbers[kept])
    if short := [negatives for negatives in by_query.values() if len(negatives) < count]:
        reasons = ["share a word with the query"] if settings.miner == searchers.BM25_NAME else []
        if ceilings is not None:
            reasons.append(f"score below its positive by task.margin={settings.margin:g}")
        most_have_none = 2 * short.count(()) > len(by_query)
        log.log(
            logging.WARNING if most_have_none else logging.INFO,
            "%d of %d queries got fewer than %d negative(s): too few documents %s.",
            *(len(short), len(by_query), count, " and ".join(reasons) or "are left"),
        )
    return [pair._replace(negatives=pair.negatives + by_query[pair.query]) for pair in pairs]


def _miner(name: str, open_model: OpenModel) -> IndexSearcher:
    if name == searchers.BM25_NAME:
        return BM25()
    miner = loader.load(name)
    if miner.task:
        raise UserError(f"task.miner={name} has a {miner.task.kind} head. Give an embedder.")
    return saved_searcher(open_model(miner))


def _known(pairs: Sequence[Pair], collection: Collection) -> list[list[int]]:
    """Returns for each query the documents that cannot be new negatives: its own, and itself."""
    numbers = numbered_documents(pairs)
    known = {query: set(itself) for query, itself in zip(collection.queries, collection.ruled_out, strict=True)}
    for pair in pairs:
        known[pair.query].update(numbers[text] for text in (pair.label, *pair.negatives))
    return [list(documents) for documents in known.values()]


def _write(file: files.Path, pairs: Sequence[Pair]) -> None:
    with files.replacing(file) as stream:
        for pair in pairs:
            record = {"query": pair.query, "positive": pair.label, "negatives": pair.negatives}
            stream.write(f"{json.dumps(record)}\n".encode())
    log.info("The pairs with their negatives are in %s.", file)


def _read(file: files.Path, pairs: Sequence[Pair]) -> list[Pair]:
    documents = {text: text for text in numbered_documents(pairs)}  # So that each is in memory once.
    found = []
    try:
        for pair, (_, record) in zip(pairs, files.read_json_lines(file), strict=True):
            if (record["query"], record["positive"]) != (pair.query, pair.label):
                raise ValueError(pair.where)
            found.append(pair._replace(negatives=tuple(documents[text] for text in record["negatives"])))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged, or is not of this training set. Delete it to mine again.") from error
    return found
