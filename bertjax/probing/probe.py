"""What every probe provides, and how a masked LM is asked for the pieces that were hidden from it."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.system import progress
from bertjax.tasks import predicting
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Runnable
from bertjax.text.examples import Example

T = TypeVar("T")
LENGTH = 128  # Of an example, unless the user chooses. Not each model's own, so that models compare.
CHUNK_TOKENS = 1 << 14


class ProbeCost(NamedTuple):
    """What scoring a probe asks of a model."""

    tokens: int  # That the encoder reads.
    predictions: int  # That the masked-LM head makes.


class Probe(abc.ABC):
    metric: str  # The score that stands for it.
    needs_head = True  # Whether the model must have a masked-LM head.

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns what it is, such as "2,010 minimal pairs"."""

    @abc.abstractmethod
    def cost(self, model: Bundle) -> ProbeCost:
        """Returns about how much work `score` is. Refuses whatever `score` would, and needs no weights."""

    @abc.abstractmethod
    def sample(self, share: float) -> "Probe":
        """Returns a probe of a fixed sample: that share of the data, or more if so little would say nothing."""

    @abc.abstractmethod
    def score(self, model: Runnable, max_length: int | None = None) -> Outcomes:
        """Returns how the model did. Two models' outcomes are for the same cases, whatever their tokenizers."""


class NotFinite(UserError):
    def __init__(self) -> None:
        super().__init__("The model's output is not finite. Its weights may have diverged.")


class Blanked(NamedTuple):
    """An example as the model sees it, and what it should predict."""

    example: Example
    positions: np.ndarray  # Where the model's output is read.
    targets: np.ndarray  # The right piece at each.


class Guesses(NamedTuple):
    """One entry for each target of some `Blanked` texts, in order."""

    losses: np.ndarray
    are_right: np.ndarray


def guesses(model: Runnable, texts: Iterable[Blanked], count: int | None = None) -> Guesses:
    """Runs the masked-LM head on the texts, a chunk at a time. `count` is their number, for the log."""
    losses, are_right = [np.zeros(0)], [np.zeros(0, bool)]
    waiting = progress.logged(texts, "Scoring", count)
    for chunk in predicting.in_chunks(waiting, lambda text: text.example.length, CHUNK_TOKENS):
        examples, places, by_text = zip(*chunk, strict=True)
        targets = np.concatenate(by_text)
        scores = model.network.masked_lm(examples, places, 1, targets)
        if not np.isfinite(scores.losses).all():
            raise NotFinite
        losses.append(scores.losses)
        are_right.append(scores.ids[:, 0] == targets)
    return Guesses(np.concatenate(losses), np.concatenate(are_right))


def shifted(example: Example) -> Blanked:
    """Returns a left-to-right model's question: nothing is hidden, and each token predicts the next."""
    positions = np.arange(max(example.first.start, 1), example.first.stop)
    return Blanked(example, positions - 1, np.array(example.input_ids)[positions])


def sampled(values: Sequence[T], share: float, least: int) -> list[T]:
    """Returns a fixed share of the values, or `least` of them if that is more, in their order."""
    # NumPy promises that its older generator will never change.
    chosen = np.random.RandomState(0).permutation(len(values))[: max(round(share * len(values)), least)]
    return [values[index] for index in sorted(chosen)]
