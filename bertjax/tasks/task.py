"""What a task provides. Importing a task does not import JAX, so its loss imports what it needs when it is called.

A *case* is one entry of a data file, such as a sentence or a question, with its label if it has one. It is a named
tuple with the fields `label`, which may be None, and `where`, for messages; those before `where` identify the data.
A task turns cases into *items* to train on, and into one *prediction* each.
"""

import abc
import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from bertjax.data import rows
from bertjax.data.labelled.inputs import Input
from bertjax.data.labelled.sources import Data, Source
from bertjax.data.rows import Example
from bertjax.errors import UserError
from bertjax.model.head_config import Output
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

MIN_LENGTH = 8
NO_TAG = -1  # The label of a token that is not trained on.

T = TypeVar("T")
Case = TypeVar("Case")
Prediction = dict[str, Any]  # One line of `predict`'s output.

log = logging.getLogger(__name__)


class Tags(NamedTuple):
    """The label of an item whose tokens each have a class."""

    by_token: np.ndarray  # A class, or `NO_TAG`.


class Item(NamedTuple):
    """What `batch_size` counts: a sentence or pair, a window of a text, or a question with all its choices."""

    examples: tuple[Example, ...]  # Every item of a run has as many.
    label: Any  # An int, a float, or a list or array of either; or else `Tags`.


@dataclasses.dataclass(frozen=True)
class Settings:
    """How text is cut up for a model and how its output is read. Saved with the model. Lengths count pieces."""

    max_length: int = 128
    doc_stride: int = 128  # The step from one window of a context to the next.
    max_query_length: int = 64
    max_answer_length: int = 30
    n_best: int = 20
    allow_null: bool = False  # A question may have no answer, as in SQuAD 2.0.
    null_threshold: float = 0.0  # No answer is given when its score beats the best span's by more than this.
    document_context: bool = True  # A sentence is tagged with as much of its document around it as fits.

    def __post_init__(self) -> None:
        if self.max_length < MIN_LENGTH:
            raise UserError(f"max_length={self.max_length} must be at least {MIN_LENGTH}.")
        for name in ("doc_stride", "max_query_length", "max_answer_length", "n_best"):
            if getattr(self, name) < 1:
                raise UserError(f"task.{name}={getattr(self, name)} must be at least 1.")


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a task needs to know of one model, apart from its weights."""

    tokenizer: Tokenizer
    labels: tuple[str, ...]
    settings: Settings
    causal: bool = False

    def __post_init__(self) -> None:
        least = self.tokenizer.template.overhead(is_pair=True) + 2
        if self.settings.max_length < least:
            raise UserError(
                f"max_length={self.settings.max_length} must be at least {least}, to leave room for text between "
                "this tokenizer's special tokens."
            )

    def room(self, is_pair: bool) -> int:
        """How many pieces of text fit in an example."""
        return rows.room(self.tokenizer.template, self.settings.max_length, is_pair)

    def example(self, text: str, text_pair: str | None = None) -> Example:
        """A text or pair, cut to `max_length`."""
        first = self.tokenizer.encode(text).ids
        second = None if text_pair is None else self.tokenizer.encode(text_pair).ids
        return rows.lay_out(self.tokenizer.template, first, second, self.settings.max_length)


class Predictor(NamedTuple):
    """One model that is ready to run. Several are an ensemble."""

    setup: Setup
    # For each example, [outputs] from a head that pools, or else [tokens, outputs].
    logits: Callable[[Sequence[Example]], list[np.ndarray]]

    def label_order(self, labels: Sequence[str]) -> list[int]:
        """Where each of `labels` is among its outputs, since an ensemble's members may order them differently."""
        return [self.setup.labels.index(label) for label in labels]


class Task(abc.ABC, Generic[Case]):
    mode: str  # Its name in `predict --task`.
    options: tuple[str, ...] = ()  # Those of `predict` that it takes, besides `max_length` and `ensemble`.
    takes_pairs = False  # Whether a line of `predict`'s plain text may hold a pair.
    truncates = True  # False if it reads a long text whole, through windows.
    usual_length: int | None = None  # For a model from elsewhere, which does not say what it was trained at.
    has_label_column = True  # Whether `data.label` says where its labels are.
    couples_rows = False  # See `training.loss.Loss`.
    settings_class: type[Settings] = Settings  # A subclass's fields become `task.*` keys, and are saved with the model.

    # Data

    @abc.abstractmethod
    def read(self, source: Source, data: Data) -> list[Case]:
        """The cases of one split."""

    def find_labels(self, splits: Mapping[str, Sequence[Case]], data: Data) -> tuple[str, ...]:
        """The names of the head's outputs, if they have any. Refuses a label, in any split, that is not among them."""
        return ()

    @abc.abstractmethod
    def items(self, cases: Sequence[Case], setup: Setup) -> list[Item]:
        """What training takes from these cases."""

    # Head and loss

    @abc.abstractmethod
    def output(self, labels: Sequence[str]) -> Output:
        """The last layer of its head."""

    @abc.abstractmethod
    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        """Training minimises the sum called "loss", and logs any others.

        `logits` are [rows, examples, outputs] if the head pools, or else [rows, length, outputs]. The batch has the
        items' `labels` and `weights`: [rows, length] for tags, and otherwise [rows, items, ...].
        """

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        """Whether a large loss means that training has blown up. A squared error is as large as its labels make it."""
        return True

    # Evaluation

    @abc.abstractmethod
    def predict(self, cases: Sequence[Case], predictors: Sequence[Predictor]) -> list[Prediction]:
        """One prediction for each case, in order."""

    @abc.abstractmethod
    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        """The scores that a sweep may choose its best trial by. The first is the default, and more is better."""

    @abc.abstractmethod
    def score(self, cases: Sequence[Case], found: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
        """Those metrics, and any others."""

    def tune(
        self, cases: Sequence[Case], found: list[Prediction], settings: Settings
    ) -> tuple[Settings, list[Prediction]]:
        """For `task.tune_threshold`: the settings that score best on dev, and its predictions under them."""
        return settings, found

    def prediction_files(self, split: str, settings: Settings) -> list[str]:
        """The names of a run's files for one split. Each has a line of JSON, or an entry, for each case."""
        return [f"{split}_predictions.jsonl"]

    def file_text(self, name: str, cases: Sequence[Case], found: Sequence[Prediction]) -> str:
        """The contents of one of those files."""
        return "".join(json.dumps(prediction) + "\n" for prediction in found)

    # The `predict` command

    @abc.abstractmethod
    def parse(self, given: Input) -> Any:
        """One of `predict`'s inputs, as `texts` and `respond` take it: usually a case. Refuses a bad one."""

    @abc.abstractmethod
    def texts(self, parsed: Any) -> list[str]:
        """The text or pair that the model reads for an input; of several, the longest."""

    def with_options(self, settings: Settings, **options: Any) -> Settings:
        """A model's settings as `predict`'s options change them. Refuses a bad option."""
        return settings

    def respond(self, parsed: Sequence[Any], predictors: Sequence[Predictor], **options: Any) -> list[Prediction]:
        """`predict`'s results, one for each input."""
        return self.predict(parsed, predictors)


def pick(kind: type[T], values: Mapping[str, Any], **overrides: Any) -> T:
    """A dataclass from the entries of `values` that are its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    picked = {name: value for name, value in values.items() if name in names}
    return kind(**(picked | overrides))


def report_truncation(items: Sequence[Item], setup: Setup) -> None:
    examples = [example for item in items for example in item.examples]
    cut = [example for example in examples if example.dropped]
    if cut:
        limit = setup.settings.max_length
        log.warning("%d of %d training texts are cut to max_length=%d.", len(cut), len(examples), limit)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
