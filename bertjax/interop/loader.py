"""The one way in for a MODEL: a Hugging Face name or folder, a TF1 checkpoint, or a workdir."""

import dataclasses
import logging
import os

from bertjax.errors import UserError
from bertjax.interop import config_files, embedding_files, hub, huggingface, tf1, unfinished
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a model's files are."""

    folder: files.Path
    checkpoint: files.Path | None = None  # A TF1 prefix.
    workdir: files.Path | None = None
    is_name: bool = False


def load(
    model: files.PathLike, *, weights: bool = True, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Bundle:
    """Loads a model with the heads it has. `lowercase` and `strip_accents` are for one that does not store them."""
    model = os.fspath(model)
    place = _locate(model)
    if place.checkpoint:
        file = tf1.beside(place.checkpoint, tf1.CONFIG)
        config, task = read_config(file), config_files.stored_task(config_files.read(file))
    elif (place.folder / huggingface.CONFIG).exists():
        config, task = huggingface.read_config(place.folder, model)
    else:
        raise UserError(
            f"{model} is not a model, or not a complete one: it has no {huggingface.CONFIG}, no TF1 checkpoint, "
            "and neither the model/ nor the blueprint/ of a workdir."
        )
    tokenizer = kinds.read(_vocabulary_file(place, model), Casing(lowercase, strip_accents))
    _check_size(model, len(tokenizer), config.vocab_size)
    bundle = Bundle(config, tokenizer, task=task, embedding=embedding_files.read(place.folder))
    if not weights:
        return bundle

    if place.checkpoint:
        params, task = tf1.read_params(place.checkpoint, config, task)
    elif place.workdir and place.folder.name == "blueprint":
        config, params = unfinished.read(place.workdir, config)
    else:
        folder = hub.fetch(model, huggingface.WEIGHT_PATTERNS) if place.is_name else place.folder
        params = huggingface.read_params(folder, config, task, model)
    if task and config_files.head_of(task) not in params:
        log.warning("The config of %s names a %s head, but its weights have none.", model, task.kind)
        task = None
    return dataclasses.replace(bundle, config=config, params=params, task=task)


def load_tokenizer(
    source: files.PathLike, *, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Tokenizer:
    """Loads the tokenizer of a vocabulary file, of a folder that holds one, or of a MODEL."""
    source = os.fspath(source)
    file = files.path(source)
    if file.is_dir() and (found := kinds.find(file)):
        file = found
    elif not file.exists() or file.is_dir() or _is_model_file(file):
        file = _vocabulary_file(_locate(source), source)
    return kinds.read(file, Casing(lowercase, strip_accents))


def read_config(file: files.PathLike) -> ModelConfig:
    """Reads the original's bert_config.json, or Hugging Face's config.json, in which "gelu" is another function."""
    fields = config_files.read(file)
    return (config_files.from_huggingface if "model_type" in fields else config_files.from_original)(fields, file)


def format_of(model: str) -> str:
    """Whether a MODEL is "huggingface", "tf1" or "workdir"."""
    place = _locate(model)
    return "tf1" if place.checkpoint else "workdir" if place.workdir else "huggingface"


def _locate(model: str) -> _Place:
    if not model:
        raise UserError("The model's name is empty. Give a Hugging Face name or folder, a TF1 checkpoint or a workdir.")
    path = files.path(model)
    if path.name in (huggingface.CONFIG, huggingface.WEIGHTS, tf1.CONFIG) and path.exists():
        path = path.parent
    if path.is_dir():
        if huggingface.has_weights(path):
            return _Place(path)
        if (path / "model" / huggingface.CONFIG).exists():
            return _Place(path / "model", workdir=path)
        if (path / "blueprint" / huggingface.CONFIG).exists():
            return _Place(path / "blueprint", workdir=path)
    if prefix := tf1.find(path):
        return _Place(prefix.parent, checkpoint=prefix)
    if path.is_dir():
        return _Place(path)
    if path.exists():
        raise UserError(f"{model} is a single file, not a model. Give the folder that holds it with its config.")
    if not hub.is_name(model):
        raise UserError(f"{model} does not exist.")
    patterns = (huggingface.CONFIG, *kinds.file_names(), *embedding_files.PATTERNS)
    return _Place(hub.fetch(model, patterns), is_name=True)


def _is_model_file(file: files.Path) -> bool:
    return file.name in (huggingface.CONFIG, huggingface.WEIGHTS, tf1.CONFIG) or tf1.find(file) is not None


def _vocabulary_file(place: _Place, model: str) -> files.Path:
    if place.checkpoint:
        return tf1.beside(place.checkpoint, tf1.VOCABULARY)
    if file := kinds.find(place.folder):
        return file
    raise UserError(
        f"{model} has no vocabulary ({' or '.join(kinds.vocabulary_names())}). "
        "For a model, copy in the tokenizer files it was trained with; otherwise learn one with `bertjax vocab`."
    )


def _check_size(model: str, pieces: int, rows: int) -> None:
    if pieces > rows:
        raise UserError(
            f"The vocabulary of {model} has {pieces:,} entries, but its embedding table has {rows:,} rows. "
            "To add words, restore the vocabulary it came with and use `bertjax vocab --extend MODEL`."
        )
    if pieces < rows:
        log.info("The embedding table of %s has %s rows for %s pieces. The rest is padding.", model, rows, pieces)
