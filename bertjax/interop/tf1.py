"""Checkpoints of google-research/bert. TensorFlow is imported only to read or write the tensors.

A checkpoint is several files whose names share a prefix, such as bert_model.ckpt, which is itself no file.
"""

import logging
import re
import tempfile
from typing import Any

from bertjax.errors import UserError
from bertjax.interop import config_fields, families, names, tensors
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields
from bertjax.interop.names import Shapes
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds

CONFIG = "bert_config.json"
CHECKPOINT = "bert_model.ckpt"
VOCABULARY = "vocab.txt"
FAMILY = "bert"

_ENDING = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_DEFAULTS = {"type_vocab_size": 16}  # The original's, where they are not those of `ModelConfig`.

log = logging.getLogger(__name__)


def find(path: files.Path) -> files.Path | None:
    """The checkpoint's prefix, from that prefix, any of its files or its folder. None if there is no checkpoint."""
    is_folder = path.is_dir()
    folder = path if is_folder else path.parent
    prefixes = {_ENDING.sub("", file.name) for file in _list(folder) if _ENDING.search(file.name)}
    if not is_folder:
        prefixes &= {_ENDING.sub("", path.name)}
    if len(prefixes) > 1:
        choices = ", ".join(str(folder / prefix) for prefix in sorted(prefixes))
        raise UserError(f"{folder} holds several checkpoints. Name one: {choices}")
    return folder / prefixes.pop() if prefixes else None


def beside(prefix: files.Path, name: str) -> files.Path:
    """A file in the checkpoint's folder, or else in the parent folder."""
    folder = prefix.parent if files.is_remote(prefix) else prefix.parent.resolve()
    for place in (folder, folder.parent):
        if (place / name).exists():
            return place / name
    raise UserError(f"{prefix} needs its {name}, in {folder} or {folder.parent}. Copy it from the model it began as.")


def read_config(fields: Fields, source: object) -> ModelConfig:
    """Returns the config that bert_config.json gives. Messages call the file `source`."""
    settings = _DEFAULTS | config_fields.settings_in(fields, config_fields.BERT_FIELDS)
    return config_fields.model_config(settings, fields, source)


def read_params(prefix: files.Path, config: ModelConfig) -> dict[str, Any]:
    """The encoder and the heads that the checkpoint has."""
    needed = _files_of(prefix)
    if absent := [str(file) for file in needed if not file.exists()]:
        raise UserError(f"The checkpoint {prefix} lacks {', '.join(absent)}.")

    import tensorflow as tf

    with tensors.on_local_disk(needed) as local:
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(str(local / prefix.name))
            stored = tensors.Stored(_without_optimizer(reader.get_variable_to_shape_map()), reader.get_tensor)
            labels, *_ = stored.shapes.get("output_weights", (0,))
            flat = tensors.assemble(prefix, stored, names.tf1(config), names.standard_shapes(config, labels), "bert/")
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise UserError(f"{prefix} cannot be read; it may be truncated or damaged ({error}).") from error
    return tensors.unflatten(flat)


def task_of(params: dict[str, Any]) -> SavedTask | None:
    """The task of a checkpoint that the original wrote. That stores no label names, so the labels are numbered."""
    if "span" in params:
        return SavedTask("span")
    if "classifier" in params:
        count = len(params["classifier"]["bias"])
        return SavedTask("classification", tuple(str(label) for label in range(count)))
    return None


def problem(bundle: Bundle) -> str | None:
    """Why the original code cannot express a model, or None if it can."""
    config = bundle.config
    if config.causal or config.hidden_act == "silu" or not families.FAMILIES[FAMILY].can_express(bundle):
        return "the original code has only the paper's encoder and heads"
    if kinds.name_of(bundle.tokenizer) != "wordpiece":
        return "the original code has only the WordPiece tokenizer"
    return None


def save(bundle: Bundle, destination: files.PathLike) -> None:
    """Writes a folder like a released one, which is complete once it has bert_config.json."""
    if reason := problem(bundle):
        raise UserError(f"This model cannot be a TF1 checkpoint: {reason}. Keep it as a Hugging Face folder.")
    folder = files.path(destination)
    fields = _write_config(bundle)
    if unsaid := fields[config_fields.OUR_KEY]["model"]:
        log.warning("%s has no field for %s. bertjax will remember; the original code will not.", CONFIG, unsaid)
    if bundle.embedding:
        log.warning("Leaving out the sentence-transformers settings, which a TF1 checkpoint has no place for.")
    if bundle.tokenizer.fingerprint != bundle.tokenizer.as_the_first_release_read_it().fingerprint:
        log.warning("bertjax will follow the tokenizer's added tokens; the original code reads vocab.txt alone.")
    named, _ = tensors.export(bundle.params, names.tf1(bundle.config))
    _write_checkpoint(named, folder)
    kinds.write(bundle.tokenizer, folder, bundle.config.max_position_embeddings)
    files.write_json(folder / CONFIG, fields)


def _write_config(bundle: Bundle) -> Fields:
    fields = config_fields.fields_of(bundle.config, config_fields.ORIGINAL_FIELDS)
    fields["hidden_act"] = fields["hidden_act"].removesuffix("_erf")  # The original has only the tanh form of GELU.
    fields[config_fields.OUR_KEY] = config_fields.our_entry(bundle, read_back=read_config(fields, CONFIG))
    return fields


def _write_checkpoint(variables: tensors.Arrays, folder: files.Path) -> None:
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as scratch, tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=f"{scratch}/{CHECKPOINT}",
            tensor_names=list(variables),
            shape_and_slices=[""] * len(variables),
            tensors=list(variables.values()),
        )
        for file in files.path(scratch).iterdir():
            files.write_bytes(folder / file.name, file.read_bytes())
    files.write_text(folder / "checkpoint", f'model_checkpoint_path: "{CHECKPOINT}"\n')


def _files_of(prefix: files.Path) -> list[files.Path]:
    """The files that a checkpoint should have. The name of any one data file ends in how many there are."""
    found = [file.name for file in _list(prefix.parent) if file.name.startswith(f"{prefix.name}.data-")]
    count = int(found[0][-5:]) if found else 1
    endings = ["index", *(f"data-{shard:05}-of-{count:05}" for shard in range(count))]
    return [prefix.with_name(f"{prefix.name}.{ending}") for ending in endings]


def _without_optimizer(variables: dict[str, list[int]]) -> Shapes:
    kept = {}
    for name, shape in variables.items():
        scope, _, _ = name.rpartition("/")
        is_slot = scope in variables  # Such as Adam's moments, which are named after their variable.
        is_counter = not shape
        if not is_slot and not is_counter:
            kept[name] = tuple(shape)
    return kept


def _list(folder: files.Path) -> list[files.Path]:
    if not folder.is_dir():
        return []
    return [file for file in folder.iterdir() if not file.name.startswith(".")]
