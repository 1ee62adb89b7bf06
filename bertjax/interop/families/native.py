"""Our own names, for a model that no transformers class can express. transformers refuses such a folder."""

from collections.abc import Iterator

from bertjax.interop import config_fields, shapes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields
from bertjax.interop.families.base import Family
from bertjax.interop.names import Tensor
from bertjax.interop.shapes import Shapes
from bertjax.model.config import ModelConfig


class Native(Family):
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
        return shapes.encoder(config) | shapes.pretraining_heads(config)

    def is_our_name(self, name: str) -> bool:
        return not name.startswith(self.encoder_prefix)
