"""Checkpoints of google-research/bert. TensorFlow is imported only to read or write the tensors."""

import logging
import re
import tempfile
from typing import Any

from bertjax.errors import UserError
from bertjax.interop import config_files, names, tensors
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds

CONFIG, CHECKPOINT = "bert_config.json", "bert_model.ckpt"
VOCABULARY = "vocab.txt"

_ENDING = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")

log = logging.getLogger(__name__)


def find(path: files.Path) -> files.Path | None:
    """The checkpoint's prefix, from that prefix, any of its files or its folder. None if there is no checkpoint."""
    is_folder = path.is_dir()
    folder = path if is_folder else path.parent
    found = {_ENDING.sub("", file.name) for file in _list(folder) if _ENDING.search(file.name)}
    if not is_folder:
        found &= {_ENDING.sub("", path.name)}
    if len(found) > 1:
        raise UserError(
            f"{folder} holds several checkpoints. Name one: {', '.join(str(folder / n) for n in sorted(found))}"
        )
    return folder / found.pop() if found else None


def beside(prefix: files.Path, name: str) -> files.Path:
    """A file in the checkpoint's folder, or else in the parent folder."""
    folder = prefix.parent if files.is_remote(prefix) else prefix.parent.resolve()
    for place in (folder, folder.parent):
        if (place / name).exists():
            return place / name
    raise UserError(f"{prefix} needs its {name}, in {folder} or {folder.parent}. Copy it from the model it began as.")


def read_params(
    prefix: files.Path, config: ModelConfig, task: SavedTask | None
) -> tuple[dict[str, Any], SavedTask | None]:
    """The parameters, and the task. The original stores no label names, so a classifier's labels are numbered."""
    index = prefix.with_name(f"{prefix.name}.index")
    data = [file for file in _list(prefix.parent) if file.name.startswith(f"{prefix.name}.data-")]
    count = int(data[0].name[-5:]) if data else 1
    needed = [index, *(prefix.with_name(f"{prefix.name}.data-{n:05}-of-{count:05}") for n in range(count))]
    if absent := [str(file) for file in needed if not file.exists()]:
        raise UserError(f"The checkpoint {prefix} lacks {', '.join(absent)}.")

    import tensorflow as tf

    with tensors.on_local_disk(needed) as local:
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(str(local / prefix.name))
            every = {name: tuple(shape) for name, shape in reader.get_variable_to_shape_map().items()}
            # An optimizer's slot is named after its variable, and its counters are scalars.
            stored = {name: shape for name, shape in every.items() if shape and name.rpartition("/")[0] not in every}
            labels = stored.get("output_weights", (0,))[0]
            shapes = names.shapes(config, labels)
            flat = tensors.assemble(prefix, stored, reader.get_tensor, names.tf1(config), shapes, ("bert/",))
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise UserError(f"{prefix} cannot be read; it may be truncated or damaged ({error}).") from error
    params = tensors.unflatten(flat)
    if task is None and "span" in params:
        task = SavedTask("span")
    elif task is None and labels:
        task = SavedTask("classification", tuple(map(str, range(labels))))
    return params, task


def problem(bundle: Bundle) -> str | None:
    """Why the original code cannot express a model, or None if it can."""
    config = bundle.config
    if config.pre_norm or config.causal or config.hidden_act == "silu" or config_files.model_problem(bundle):
        return "the original code has only the paper's encoder and heads"
    return None


def save(bundle: Bundle, destination: files.PathLike) -> None:
    """Writes a folder like a released one, which is complete once it has bert_config.json."""
    if reason := problem(bundle):
        raise UserError(f"This model cannot be a TF1 checkpoint: {reason}. Keep it as a Hugging Face folder.")
    folder, fields = files.path(destination), config_files.to_original(bundle)
    if unsaid := fields[config_files.NATIVE]["model"]:
        log.warning("%s has no field for %s. bertjax will remember; the original code will not.", CONFIG, unsaid)
    if bundle.embedding:
        log.warning("Leaving out the sentence-transformers settings, which a TF1 checkpoint has no place for.")
    named, _ = tensors.export(bundle.params, names.tf1(bundle.config))

    import tensorflow as tf

    with tempfile.TemporaryDirectory() as scratch, tf.device("CPU"):
        tf.raw_ops.SaveV2(
            prefix=f"{scratch}/{CHECKPOINT}",
            tensor_names=list(named),
            shape_and_slices=[""] * len(named),
            tensors=list(named.values()),
        )
        for file in files.path(scratch).iterdir():
            files.write_bytes(folder / file.name, file.read_bytes())
    files.write_text(folder / "checkpoint", f'model_checkpoint_path: "{CHECKPOINT}"\n')
    kinds.write(bundle.tokenizer, folder, bundle.config.max_position_embeddings)
    files.write_json(folder / CONFIG, fields)


def _list(folder: files.Path) -> list[files.Path]:
    return [file for file in folder.iterdir() if not file.name.startswith(".")] if folder.is_dir() else []
