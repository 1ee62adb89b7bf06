"""A model in memory, whichever format it came from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.text.tokenizer import Tokenizer

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {  # Of a CrossEncoder, by the name of PyTorch's class.
    "Identity": lambda scores: scores,
    "Sigmoid": lambda scores: scipy.special.expit(scores.astype(np.float64)),
    "Tanh": np.tanh,
}


@dataclasses.dataclass(frozen=True)
class SavedTask:
    """What a fine-tuned model's head does."""

    # transformers has classes for "classification" (a regression if it has one label), "span", "choice" and "tagging".
    # A model with any other kind is stored under our own names, with whatever parameters it has.
    kind: str
    labels: tuple[str, ...] = ()
    # What Hugging Face's config has no field for, such as the length it was trained at. Stored as JSON.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class DenseStep:
    """A layer after an embedding's pooling. It is never trained here."""

    kernel: np.ndarray  # [inputs, outputs]
    bias: np.ndarray
    activation: str  # One of the model's `ACTIVATIONS`.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DenseStep) or self.activation != other.activation:
            return False
        return np.array_equal(self.kernel, other.kernel) and np.array_equal(self.bias, other.bias)

    def __hash__(self) -> int:
        return hash((self.kernel.shape, self.activation))


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How token vectors become one vector for a text. A sentence-transformers folder has its own settings."""

    pooling: str = "mean"  # By sentence-transformers' name. Several, joined by " and ", are put end to end.
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False  # Before the tokenizer, whatever its own casing.
    problem: str | None = None  # A step of the folder's that bertjax cannot follow.
    dense: tuple[DenseStep, ...] = ()  # Between the pooling and the normalisation.
    truncate_dim: int | None = None  # Only this many numbers are kept, after the normalisation.
    prompts: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)  # Prefixes for a text, by name.
    default_prompt: str | None = None  # One of those names.
    include_prompt: bool = True  # Whether the pooling takes in the prompt's tokens.
    similarity: str = "cosine"  # How two vectors are meant to be compared. bertjax only passes it on.

    @property
    def poolings(self) -> list[str]:
        return self.pooling.split(" and ")

    def width(self, hidden_size: int) -> int:
        """How many numbers a vector has."""
        whole = len(self.dense[-1].bias) if self.dense else hidden_size * len(self.poolings)
        return min(whole, self.truncate_dim or whole)

    def project(self, pooled: Any) -> Any:
        """Returns pooled vectors [..., hidden] after the Dense layers."""
        from bertjax.model.layers import ACTIVATE  # It imports JAX, which loading a model does without.

        for layer in self.dense:
            pooled = ACTIVATE[layer.activation](pooled @ layer.kernel + layer.bias)
        return pooled


@dataclasses.dataclass(frozen=True)
class CrossEncoder:
    """What sentence-transformers stores with a classifier that scores pairs."""

    activation: str | None = None  # The path of a PyTorch class, which is applied to the score.
    max_length: int | None = None
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt: str | None = None
    problem: str | None = None  # As in `Embedding`.

    def activate(self, scores: np.ndarray) -> np.ndarray:
        return _ACTIVATIONS[self._activation_name](scores)

    def unfollowed(self, outputs: int = 1) -> str | None:
        """Returns what bertjax cannot follow of these settings, if anything. Several outputs take only a softmax."""
        if self.prompts.get(self.default_prompt or ""):
            return "a default prompt"
        if self._activation_name not in _ACTIVATIONS or (outputs > 1 and self._activation_name != "Identity"):
            return f"the activation {self.activation} on {outputs} output(s)"
        return self.problem

    @property
    def _activation_name(self) -> str:
        return (self.activation or "Identity").rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Change:
    """Something that bertjax did to a model's weights, for its card. It holds no path and none of the user's text."""

    title: str
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    tokens: int | None = None  # Those that it trained on.
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    padded: bool = False  # Whether `tokens` counts the padding of its rows too.


@dataclasses.dataclass(frozen=True)
class History:
    """Where a model's weights come from. The default is a model of which nothing is known."""

    from_scratch: bool = False
    base_model: str | None = None  # A Hugging Face name.
    base_licence: str | None = None  # As its card spells it, such as "apache-2.0".
    changes: tuple[Change, ...] = ()  # Oldest first.

    def then(self, change: Change) -> "History":
        if not change.recipe and self.changes[-1:] == (change,):  # A remark need not be made twice.
            return self
        return dataclasses.replace(self, changes=(*self.changes, change))


@dataclasses.dataclass(frozen=True)
class Bundle:
    config: ModelConfig
    tokenizer: Tokenizer
    # Float32 NumPy arrays named as in `model.parameters`, with no vocabulary padding. Each key is a "part": the encoder
    # or one of the heads that the source had. Empty when the weights were not asked for.
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    task: SavedTask | None = None
    embedding: Embedding | None = None
    # The key in `families.FAMILIES` that it was loaded as, and goes back out as if it can. None for a new model.
    family: str | None = None
    cross_encoder: CrossEncoder | None = None  # It belongs to the task, and means nothing without one.
    history: History = History()

    @property
    def own_length(self) -> int | None:
        """The `max_length` that a fine-tuned model or an embedder has stored, if any."""
        if self.task:
            return (self.cross_encoder and self.cross_encoder.max_length) or self.task.settings.get("max_length")
        return self.embedding.max_length if self.embedding else None

    def length_limit(self, max_length: int | None, default: int | None = None) -> int:
        """Checks a length that was asked for, or else returns `default` as far as the model's positions reach."""
        positions = self.config.max_position_embeddings
        if max_length is None:
            return min(default or self.tokenizer.max_length or positions, positions)
        self.check_room(max_length)
        self.config.check_length(max_length, "max_length")
        return max_length

    def check_room(self, max_length: int) -> None:
        least = self.tokenizer.template.overhead(is_pair=True)
        if max_length < least:
            raise UserError(f"max_length={max_length} must be at least {least}, to leave room for the special tokens.")
