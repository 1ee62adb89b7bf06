"""A linear classifier, regression or tagger on a frozen model's last layer.

A text is the mean of its tokens' vectors, and a word is its first piece's. The fit is scikit-learn's.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bertjax import tasks
from bertjax.data import tables
from bertjax.data.labelled import conll, sources, spans
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.probing.probe import CHUNK_TOKENS, LENGTH, NotFinite, Probe, ProbeCost, sampled
from bertjax.system import files, progress
from bertjax.tasks import linear, predicting, splits
from bertjax.tasks.batches import NO_TAG
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Runnable
from bertjax.tasks.tagging import Tagging, TaggingSettings
from bertjax.tasks.task import Predictor, Setup, Task
from bertjax.tasks.texts import TextSettings
from bertjax.text.examples import Example

PENALTY = 10.0  # On the squared weights, with standardised features. It is against the sum of the losses.
MOST_TEXTS, MOST_WORDS = 10_000, 80_000  # That are trained on.
_FEWEST_CASES = 300
_TEXT_COLUMNS, _PAIR_COLUMN = "text,sentence,sentence1", "sentence2"  # The later names are GLUE's.
_TREEBANKS = (".conll", ".conllu")
_TOP_LINES = 50

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LinearProbe(Probe):
    task: Task
    labels: tuple[str, ...]
    train: Sequence[Any]
    dev: Sequence[Any]
    needs_head = False

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.task.preferred_metric(self.train, self.labels)

    def describe(self) -> str:
        kind = "tagger" if self._tags else "classifier" if len(self.labels) > 1 else "regression"
        return f"a linear {kind}, fitted on {len(self.train):,} examples and scored on {len(self.dev):,}"

    def cost(self, model: Bundle) -> ProbeCost:
        tokenizer = model.tokenizer
        texts = (" ".join(self.task.texts_of(case)) for case in (*self.train, *self.dev))
        overhead = tokenizer.template.overhead(is_pair=False)
        return ProbeCost(sum(min(len(tokenizer.encode(text).ids) + overhead, LENGTH) for text in texts), predictions=0)

    def sample(self, share: float) -> "LinearProbe":
        train, dev = (sampled(cases, share, _FEWEST_CASES) for cases in (self.train, self.dev))
        return dataclasses.replace(self, train=train, dev=dev)

    def score(self, model: Runnable, max_length: int | None = None) -> Outcomes:
        length = model.bundle.length_limit(max_length, LENGTH)
        settings = TaggingSettings(length, document_context=False) if self._tags else TextSettings(length)
        setup = Setup(model.bundle.tokenizer, self.labels, settings)
        items = self.task.items(self.train, setup)
        vectors = self._vectors(model, [item.examples[0] for item in items])
        if self._tags:
            tags = [item.label.by_token for item in items]
            features = np.concatenate([each[own != NO_TAG] for each, own in zip(vectors, tags, strict=True)])
            targets = np.concatenate([own[own != NO_TAG] for own in tags])
        else:
            features, targets = np.stack(list(vectors)), np.array([item.label for item in items])
        layer = fit(features, targets, len(self.labels))

        def logits(examples: Sequence[Example]) -> list[np.ndarray]:
            return list(map(layer, self._vectors(model, examples)))

        return self.task.compare(self.dev, self.task.predict(self.dev, [Predictor(setup, logits)]), self.labels)

    def guessed(self) -> dict[str, float]:
        """Returns the scores of the best answer that ignores the text."""
        guess = self.task.guess(self.train, self.labels)
        assert guess
        return self.task.score(self.dev, list(map(guess.predict, self.dev)), self.labels)

    @property
    def _tags(self) -> bool:
        return isinstance(self.task, Tagging)

    def _vectors(self, model: Runnable, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """Yields [tokens, hidden] for each example of a tagger, and otherwise [hidden]."""
        waiting = progress.logged(examples, "Encoding", len(examples))
        for chunk in predicting.in_chunks(waiting, lambda example: example.length, CHUNK_TOKENS):
            for vectors in model.network.last_layer(chunk):
                if not np.isfinite(vectors).all():
                    raise NotFinite
                yield vectors if self._tags else vectors.mean(axis=0)


def fit(features: np.ndarray, targets: np.ndarray, outputs: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from vectors [..., hidden] to logits [..., outputs]. One output is a regression."""
    from sklearn import preprocessing

    scaler = preprocessing.StandardScaler().fit(features)
    model = linear.fit(scaler.transform(features), targets, outputs, 1 / PENALTY)
    return lambda vectors: model((vectors - scaler.mean_) / scaler.scale_)


def is_in(data: ReadOptions) -> bool:
    """Whether `data.path` is a labelled file, or a folder of labelled splits, and not a corpus."""
    try:
        source = sources.find(_with_two_splits(data))["train"]
    except UserError:
        return False
    return _has_tags(source, data) or (bool(source.format) and tables.has_column(source, data, "label,score"))


def read(data: ReadOptions) -> LinearProbe:
    """Reads a folder's training split and its other one. Of a single file, a tenth is held out."""
    data = _with_two_splits(data)
    found = sources.find(data)
    task = tasks.find("tagging" if _has_tags(found["train"], data) or not found["train"].format else "classification")
    if not isinstance(task, Tagging):
        data = _with_usual_columns(found["train"], data)
    if "dev" not in found and "test" in found and _is_labelled(task.read(found["test"], data)):
        data = dataclasses.replace(data, dev=_name_of(found["test"]))
    read_splits = splits.read(task, data)
    train, dev = read_splits.cases["train"], read_splits.scored("dev", read_splits.cases["dev"])

    is_tagging = isinstance(task, Tagging)
    share = (
        MOST_WORDS / sum(len(" ".join(task.texts_of(case)).split()) for case in train)
        if is_tagging
        else MOST_TEXTS / len(train)
    )
    if share < 1:
        train = sampled(train, share, least=1)
        log.info("The probe is fitted on a sample of %s training examples.", f"{len(train):,}")
    return LinearProbe(task, read_splits.labels, train, dev)


def _with_two_splits(data: ReadOptions) -> ReadOptions:
    """Lets the dev set stand in for a training set that a folder lacks, as many treebanks do."""
    if data.train or not files.path(data.path).is_dir():
        return data
    try:
        sources.single(data, "train")
    except UserError as no_training_set:
        try:
            return dataclasses.replace(data, train=_name_of(sources.single(data, "dev")))
        except UserError:
            raise UserError(f"{data.path} needs one file with 'train' or 'dev' in its name.") from no_training_set
    return data


def _with_usual_columns(source: TableSource, data: ReadOptions) -> ReadOptions:
    """Finds the columns that the user has not named. A column of scores, with no labels beside it, is a regression."""
    has = functools.partial(tables.has_column, source, data)
    changes: dict[str, Any] = {"text": tables.or_usual(data.text, ReadOptions.text, _TEXT_COLUMNS)}
    if not data.text_pair and has(_PAIR_COLUMN):
        changes["text_pair"] = _PAIR_COLUMN
    if data.label == ReadOptions.label and not data.labels and has("score") and not has(data.label):
        changes |= {"label": "score", "labels": "score"}
    return dataclasses.replace(data, **changes)


def _has_tags(source: TableSource, data: ReadOptions) -> bool:
    """Whether a file has a tag for each word: in a treebank, in lists in a table, or at the end of each line."""
    if source.suffix in _TREEBANKS or (source.format and spans.has_some(source, data)):
        return True
    if source.format and tables.has_column(source, data, "words,tokens"):
        return not tables.has_column(source, data, _TEXT_COLUMNS) or tables.has_column(source, data, "tags,ner_tags")
    if source.format not in ("", "tsv") or source.tfds_split:
        return False
    top = itertools.islice(files.read_lines(source.location, data.encoding), _TOP_LINES)
    lines = [line.split() for _, line in top if line.strip() and not line.startswith("#")]
    return len(lines) > 1 and all(len(cells) > 1 and conll.is_tag(cells[-1]) for cells in lines[1:])


def _is_labelled(cases: Sequence[Any]) -> bool:
    return any(case.label is not None for case in cases)


def _name_of(source: TableSource) -> str:
    return source.tfds_split or files.path(source.location).name
