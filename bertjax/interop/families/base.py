"""What the reader and the writer of Hugging Face folders ask of a family."""

import abc
from collections.abc import Iterator, Mapping

from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields
from bertjax.interop.names import Tensor
from bertjax.interop.shapes import Shapes
from bertjax.model.config import ModelConfig


class Family(abc.ABC):
    """Throughout, `fields` is the content of config.json, and `source` is what messages call the model."""

    model_type: str
    encoder_prefix: str  # How the names of the encoder's tensors start. An unknown name that starts so is an error.
    # Tensors that are copies of others, each with the name that `tensors` lists. A file may hold either, or both.
    tied: Mapping[str, str] = {}

    @abc.abstractmethod
    def read_config(self, fields: Fields, source: object) -> ModelConfig: ...

    @abc.abstractmethod
    def read_task(self, fields: Fields, source: object) -> SavedTask | None: ...

    @abc.abstractmethod
    def write_config(self, bundle: Bundle) -> Fields: ...

    @abc.abstractmethod
    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        """The encoder's tensors and those of every head. A parameter that is not listed keeps our name for it."""

    @abc.abstractmethod
    def shapes(self, config: ModelConfig, task: SavedTask | None) -> Shapes:
        """The shape of each of our parameters that `tensors` mentions."""

    @abc.abstractmethod
    def is_our_name(self, name: str) -> bool:
        """Whether a stored tensor that `tensors` does not list is one of our parameters, under our name for it."""

    def is_leftover(self, name: str, fields: Fields) -> bool:
        """Whether a stored tensor is one that files often keep, though the model that they describe never reads it."""
        return False

    def standard_name(self, name: str) -> str:
        """What `tensors` calls a stored tensor that has other spellings too."""
        return name
