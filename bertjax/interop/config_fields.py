"""What Hugging Face's config.json and the original's bert_config.json have in common.

A format's own fields are the truth, since other tools edit them. Our key, "bertjax", holds only what they cannot say.
"""

import dataclasses
from typing import Any

from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model.config import ModelConfig
from bertjax.system import files

OUR_KEY = "bertjax"
FORMAT_VERSION = 1

Fields = dict[str, Any]  # The content of a config file.
ModelFields = dict[str, Any]  # Arguments of `ModelConfig`.

# Fields that both files call what `ModelConfig` does.
SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "initializer_range",
)
ORIGINAL_FIELDS = (*SIZES, "hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob", "type_vocab_size")
BERT_FIELDS = (*ORIGINAL_FIELDS, "layer_norm_eps")


def settings_in(fields: Fields, names: tuple[str, ...]) -> ModelFields:
    """Returns those of the named fields that a file has."""
    return {name: fields[name] for name in names if name in fields}


def fields_of(config: ModelConfig, names: tuple[str, ...]) -> Fields:
    return {name: getattr(config, name) for name in names}


def model_config(settings: ModelFields, fields: Fields, source: object) -> ModelConfig:
    """Returns the config that a format's own `settings` and our key give. Messages call the file `source`."""
    added = fields.get(OUR_KEY, {}).get("model", {})
    try:
        return ModelConfig(**(settings | added))
    except (UserError, TypeError) as error:
        raise UserError(f"{source}: {error}") from error


def stored_task(fields: Fields) -> SavedTask | None:
    """The task under our key."""
    task = fields.get(OUR_KEY, {}).get("task")
    if not task:
        return None
    return SavedTask(task["kind"], tuple(task["labels"]), task["settings"])


def our_entry(bundle: Bundle, read_back: ModelConfig | None) -> Fields:
    """What goes under our key: the task, and the settings that the format's own fields leave out.

    `read_back` is the config that those fields alone would give, or None if there are none.
    """
    settings = dataclasses.asdict(bundle.config)
    if read_back is not None:
        settings = {name: value for name, value in settings.items() if value != getattr(read_back, name)}
    entry = {"format_version": FORMAT_VERSION, "model": settings}
    if bundle.task:
        entry["task"] = dataclasses.asdict(bundle.task)
    return entry


def read_file(file: files.PathLike) -> Fields:
    fields = files.read_json(file)
    if not isinstance(fields, dict) or not ("model_type" in fields or "hidden_size" in fields):
        raise UserError(f"{file} is not a model's config: it has no hidden_size.")
    if OUR_KEY in fields:
        files.check_version(fields[OUR_KEY].get("format_version"), FORMAT_VERSION, file)
    return fields
