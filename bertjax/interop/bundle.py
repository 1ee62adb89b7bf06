"""A model in memory, whichever format it came from."""

import dataclasses
from typing import Any

from bertjax.model.config import ModelConfig
from bertjax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class SavedTask:
    """What a fine-tuned model's head does."""

    # transformers has classes for "classification" (a regression if it has one label), "span", "choice" and "tagging".
    # A model with any other kind is stored under our own names, with whatever parameters it has.
    kind: str
    labels: tuple[str, ...] = ()
    # What Hugging Face's config has no field for, such as the length it was trained at. Stored as JSON.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How token vectors become one vector for a text. A sentence-transformers folder has its own settings."""

    pooling: str = "mean"  # Or "cls".
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False  # Before the tokenizer, whatever its own casing.
    problem: str | None = None  # A step of the folder's that bertjax cannot follow.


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
