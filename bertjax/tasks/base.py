"""What the four kinds of task have in common. None of it needs JAX."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from bertjax.data.labelled.sources import Data, Source
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

MIN_LENGTH = 8

T = TypeVar("T")
Prediction = dict[str, Any]  # One line of `predict`'s output.

log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """One input to the encoder, with its [CLS] and [SEP]."""

    ids: np.ndarray
    first: int  # How many of them belong to sentence A.


class Item(NamedTuple):
    """What `batch_size` counts: a sentence or pair, a window of a text, or a question with all its choices."""

    inputs: tuple[Tokens, ...]
    label: Any  # A class or a score; an answer's first and last position; or a tag for each token, -1 for none.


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
    """What turns examples into items, and logits into predictions."""

    tokenizer: Tokenizer
    labels: tuple[str, ...]
    settings: Settings
    causal: bool = False


class Model(NamedTuple):
    setup: Setup
    # For each input, [outputs] from a head on the whole input, or [tokens, outputs] from one on each token.
    logits: Callable[[Sequence[Tokens]], list[np.ndarray]]


class Task(Protocol):
    """What each of the modules `classification`, `span`, `choice` and `tagging` provides.

    An example is a named tuple that has `where`, for messages, and `label`, which is None if it has none.
    """

    def read(self, source: Source, data: Data, /) -> list[Any]: ...

    def find_labels(self, splits: Mapping[str, Sequence[Any]], data: Data, /) -> tuple[str, ...]:
        """The names of the head's outputs. Refuses a label, in any split, that is not among them."""

    def items(self, examples: Sequence[Any], setup: Setup, /) -> list[Item]: ...

    def predict(self, examples: Sequence[Any], models: Sequence[Model], /) -> list[Prediction]:
        """One prediction for each example, in order. Several models are an ensemble."""

    def score(
        self, examples: Sequence[Any], predictions: Sequence[Prediction], labels: Sequence[str], /
    ) -> dict[str, float]: ...


def pick(kind: type[T], values: Mapping[str, Any], **overrides: Any) -> T:
    """A dataclass from the entries of `values` that are its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names} | overrides)


def join(tokenizer: Tokenizer, first: Sequence[int], second: Sequence[int] | None = None) -> Tokens:
    ids = [tokenizer.cls_id, *first, tokenizer.sep_id, *(() if second is None else (*second, tokenizer.sep_id))]
    return Tokens(np.array(ids, np.int32), len(first) + 2)


def encode(setup: Setup, text: str, text_pair: str | None) -> tuple[Tokens, bool]:
    """A sentence or pair, and whether it had to be cut. As in the original, the longer side loses its end."""
    tokenizer, length = setup.tokenizer, setup.settings.max_length
    first = tokenizer.encode(text).ids
    if text_pair is None:
        return join(tokenizer, first[: length - 2]), len(first) > length - 2
    second, budget = tokenizer.encode(text_pair).ids, length - 3
    kept = min(len(first), max(budget - len(second), (budget + 1) // 2))
    return join(tokenizer, first[:kept], second[: budget - kept]), len(first) + len(second) > budget


def report_truncation(was_cut: Sequence[bool], setup: Setup) -> None:
    if count := sum(was_cut):
        log.warning("%d of %d training texts are cut to max_length=%d.", count, len(was_cut), setup.settings.max_length)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def label_order(model: Model, labels: Sequence[str]) -> list[int]:
    """Where each of `labels` is among a model's outputs, since an ensemble's members may order them differently."""
    return [model.setup.labels.index(label) for label in labels]
