"""What the reader and the writer of Hugging Face folders ask of a family, and the family for all other models."""

import abc
from collections.abc import Iterator, Mapping

from bertjax.interop import config_fields, names
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields
from bertjax.interop.names import Shapes, Tensor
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


class Native(Family):
    """Our own names, for a model that no transformers class can express. transformers refuses such a folder."""

    model_type = "bertjax"
    encoder_prefix = "encoder/"

    def read_config(self, fields: Fields, source: object) -> ModelConfig:
        return config_fields.model_config({}, fields, source)

    def read_task(self, fields: Fields, source: object) -> SavedTask | None:
        return config_fields.stored_task(fields)

    def write_config(self, bundle: Bundle) -> Fields:
        return {
            "model_type": self.model_type,
            "architectures": [],
            config_fields.OUR_KEY: config_fields.our_entry(bundle, read_back=None),
        }

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        for name in self.shapes(config, task):
            yield Tensor(name, (name,))

    def shapes(self, config: ModelConfig, task: SavedTask | None) -> Shapes:
        """A task's head is left out, and so may have any shape."""
        return names.encoder_shapes(config) | names.pretraining_head_shapes(config)

    def is_our_name(self, name: str) -> bool:
        return not name.startswith(self.encoder_prefix)
