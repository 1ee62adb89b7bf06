"""Hugging Face folders, which are also bertjax's own model format."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bertjax.errors import UserError
from bertjax.interop import config_files, embedding_files, names, tensors
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_files import architecture_problem
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds

__all__ = ["CONFIG", "WEIGHT_PATTERNS", "architecture_problem", "has_weights", "read_config", "read_params", "save"]

CONFIG, WEIGHTS, SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
WEIGHT_PATTERNS = (WEIGHTS, SHARD_INDEX, "model-*.safetensors")

_PREFIXES = {"bert": "bert.", "modernbert": "model."}
_UNPREFIXED = ("embeddings.", "encoder.", "pooler.", "layers.", "final_norm.")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # Left by PyTorch's DataParallel and compile.
_BUFFERS = ("position_ids", "token_type_ids", "inv_freq")
# Either name of a tied pair may be the one that was stored.
_TIED = {
    "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "decoder.weight": "model.embeddings.tok_embeddings.weight",
}

log = logging.getLogger(__name__)


def save(bundle: Bundle, destination: files.PathLike) -> None:
    """Writes a model folder, which is complete once it has config.json. Empty `bundle.params` writes no weights."""
    folder, config = files.path(destination), bundle.config
    fields = config_files.to_huggingface(bundle)
    (folder / CONFIG).unlink(missing_ok=True)
    kinds.write(bundle.tokenizer, folder, config.max_position_embeddings, config.type_vocab_size > 1)
    if bundle.embedding and bundle.embedding.problem:
        log.warning("Leaving out the sentence-transformers settings, which have %s.", bundle.embedding.problem)
    elif bundle.embedding:
        embedding_files.write(bundle.embedding, folder, config.hidden_size)
    if bundle.params:
        if problem := config_files.model_problem(bundle):
            log.warning("%s will load in bertjax only: %s.", folder, problem)
        named, others = tensors.export(bundle.params, _table(fields["model_type"], config, bundle.task))
        files.write_bytes(folder / WEIGHTS, safetensors.numpy.save(named | others, metadata={"format": "pt"}))
    files.write_json(folder / CONFIG, fields)


def is_complete(folder: files.Path) -> bool:
    """Whether every file that `save` writes for a model with weights is there, and not empty."""
    written = [CONFIG, WEIGHTS]
    if any((folder / name).exists() for name in embedding_files.WRITTEN):
        written += embedding_files.WRITTEN
    return all(kinds.has_content(folder / name) for name in written) and kinds.is_complete(folder)


def has_weights(folder: files.Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / SHARD_INDEX).exists()


def read_config(folder: files.Path, source: object) -> tuple[ModelConfig, SavedTask | None]:
    """`source` is what messages call the model."""
    fields = config_files.read(folder / CONFIG)
    return config_files.from_huggingface(fields, source), config_files.task_from_huggingface(fields, source)


def read_params(folder: files.Path, config: ModelConfig, task: SavedTask | None, source: object) -> dict[str, Any]:
    fields = config_files.read(folder / CONFIG)
    kind = config_files.model_type(fields)
    heads = {"classifier", "span"} - ({config_files.head_of(task)} if task else set())
    with _open_weights(folder, source) as (stored, read_stored):
        real = {_standard_name(name, kind): name for name in stored if not name.endswith(_BUFFERS)}
        for copy, original in _TIED.items():
            if copy in real:
                name = real.pop(copy)
                if real.setdefault(original, name) != name and not fields.get("tie_word_embeddings", True):
                    heads.add("masked_lm")
        if "masked_lm" in heads:
            log.warning("Leaving out the masked-LM head of %s, which is not tied to the embeddings.", source)
        table = [tensor for tensor in _table(kind, config, task) if tensor.parts[0].partition("/")[0] not in heads]
        # Parts that the table has no name for are stored under ours.
        others = {name for name in real if "/" in name and not name.startswith("encoder/")}
        others -= {tensor.name for tensor in table}
        flat = tensors.assemble(
            source,
            {name: stored[real[name]] for name in real.keys() - others},
            lambda name: read_stored(real[name]),
            table,
            names.shapes(config, len(task.labels) if task and task.kind != "choice" else 1),
            (_PREFIXES.get(kind, "encoder/"),),
        )
        return tensors.unflatten(flat | {name: read_stored(name).astype(np.float32) for name in others})


def _table(kind: str, config: ModelConfig, task: SavedTask | None) -> Iterator[names.Tensor]:
    if kind == "modernbert":
        return names.modernbert(config, span=task is not None and task.kind == "span")
    return names.bert(config) if kind == "bert" else names.native(config)


def _standard_name(name: str, kind: str) -> str:
    name = _WRAPPERS.sub("", name).replace("LayerNorm.gamma", "LayerNorm.weight")
    name = name.replace("LayerNorm.beta", "LayerNorm.bias")
    return _PREFIXES.get(kind, "") + name if name.startswith(_UNPREFIXED) else name


@contextlib.contextmanager
def _open_weights(
    folder: files.Path, source: object
) -> Iterator[tuple[dict[str, names.Shape], Callable[[str], np.ndarray]]]:
    """Yields the stored shapes, and a function that reads one tensor."""
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

    if not has_weights(folder):
        raise UserError(
            f"{source} has no {WEIGHTS}. A pickle such as pytorch_model.bin is never opened, because that can run "
            "code. If you trust one, load it with transformers and call save_pretrained(FOLDER), then use FOLDER."
        )
    shards = [WEIGHTS]
    if not (folder / WEIGHTS).exists():
        shards = sorted(set(files.read_json(folder / SHARD_INDEX).get("weight_map", {}).values())) or shards
    if absent := [shard for shard in shards if not (folder / shard).exists()]:
        raise UserError(f"{source} lacks {', '.join(absent)}, which its {SHARD_INDEX} lists.")
    with tensors.on_local_disk([folder / shard for shard in shards]) as local, contextlib.ExitStack() as stack:
        readers: dict[str, Any] = {}
        for shard in shards:
            try:
                reader = stack.enter_context(safetensors.safe_open(str(local / shard), framework="numpy"))
            except safetensors.SafetensorError as error:
                raise UserError(
                    f"{folder / shard} cannot be read; it may be truncated or damaged ({error})."
                ) from error
            readers |= dict.fromkeys(reader.keys(), reader)
        shapes = {name: tuple(reader.get_slice(name).get_shape()) for name, reader in readers.items()}
        yield shapes, lambda name: readers[name].get_tensor(name)
