"""The one way in for a MODEL: a Hugging Face name or folder, a TF1 checkpoint, a workdir, or WORKDIR@STEP."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from bertjax.errors import NewerFormat, UserError
from bertjax.interop import (
    config_fields,
    families,
    hub,
    huggingface,
    model_card,
    sentence_transformers,
    task_classes,
    tensors,
    tf1,
    torch_files,
)
from bertjax.interop.bundle import Bundle, Change, SavedTask
from bertjax.interop.onnx import model_file
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing
from bertjax.training import stored
from bertjax.training.stored import phase_index, stored_stops

# In a workdir. The blueprint is a model folder without weights, which a run writes before it starts.
_FINISHED, _BLUEPRINT = "model", "blueprint"
# Naming one of these means its folder.
_MODEL_FILES = (huggingface.CONFIG, huggingface.WEIGHTS, torch_files.WEIGHTS, tf1.CONFIG)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a model's files are."""

    folder: files.Path
    tf1_prefix: files.Path | None = None
    workdir: files.Path | None = None
    step: int | None = None  # Of the workdir's checkpoint, if the name has one.
    on_hub: bool = False  # If so, `folder` may not have the weights yet.


class _Description(NamedTuple):
    """What a model's config file says."""

    config: ModelConfig
    task: SavedTask | None
    family: str


class OnnxFile(NamedTuple):
    folder: files.Path  # It has the config and the tokenizer.
    name: str  # From there.


def load(
    model: files.PathLike, *, weights: bool = True, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Bundle:
    """Loads a model with the heads it has. `lowercase` and `strip_accents` are for one that does not store them."""
    return load_with(model, functools.partial(kinds.read, casing=Casing(lowercase, strip_accents)), weights)


def load_with(model: files.PathLike, read_tokenizer: Callable[[files.Path], Tokenizer], weights: bool) -> Bundle:
    """`load`, with another way from the model's vocabulary file to its tokenizer."""
    model = os.fspath(model)
    place = _locate(model)
    config, task, family = _describe(place, model)
    tokenizer = read_tokenizer(_vocabulary_file(place, model))
    _check_size(model, len(tokenizer), config.vocab_size)
    history = model_card.read(place.folder, hub_name=hub.repository(model) if place.on_hub else None)
    bundle = Bundle(config, tokenizer, task=task, family=family, history=history)
    bundle = _with_sentence_transformers_settings(bundle, place.folder)
    if not weights:
        return bundle
    return _without_headless_task(_with_weights(bundle, place, model), model)


def load_tokenizer(
    source: files.PathLike, *, lowercase: bool | None = None, strip_accents: bool | None = None
) -> Tokenizer:
    """Loads the tokenizer of a vocabulary file, of a folder that holds one, or of a MODEL."""
    return kinds.read(find_vocabulary(source), Casing(lowercase, strip_accents))


def find_vocabulary(source: files.PathLike) -> files.Path:
    """The file that `load_tokenizer` reads."""
    source = os.fspath(source)
    return _own_vocabulary_file(files.path(source)) or _vocabulary_file(_locate(source), source)


def find_onnx(model: files.PathLike) -> OnnxFile | None:
    """Returns the ONNX file that a MODEL is, or that has its only weights: of a folder's two, the 8-bit one."""
    path = files.path(model)
    if path.suffix == ".onnx" and path.is_file():
        path = files.absolute(path)
        folder = path.parent if (path.parent / huggingface.CONFIG).exists() else path.parent.parent
        found = OnnxFile(folder, os.path.relpath(path, folder))
    else:
        names = [name for name in (model_file.INT8, model_file.FLOAT32) if path.is_dir() and (path / name).exists()]
        if not names or tensors.has_weights(path):
            return None
        found = OnnxFile(path, names[0])
        log.info("Running %s.%s", path / names[0], f" For float32, name {path / names[1]}." if names[1:] else "")
    if files.is_remote(found.folder):
        raise UserError(f"onnxruntime reads only local files. Copy {found.folder} to this machine.")
    return found


def weights_folder(model: files.PathLike) -> files.Path:
    """Returns the folder of a MODEL's safetensors files, if it has any."""
    model = os.fspath(model)
    return _with_weight_files(_locate(model), model)


def read_config(file: files.PathLike) -> ModelConfig:
    """Reads the original's bert_config.json, or Hugging Face's config.json, in which "gelu" is another function."""
    fields = config_fields.read_file(file)
    if "model_type" in fields:
        return families.of_config(fields, file).read_config(fields, file)
    return tf1.read_config(fields, file)


def format_of(model: str) -> str:
    """Whether a MODEL is "huggingface", "tf1" or "workdir"."""
    place = _locate(model)
    if place.tf1_prefix:
        return "tf1"
    return "workdir" if place.workdir else "huggingface"


def _locate(model: str) -> _Place:
    if not model:
        raise UserError("The model's name is empty. Give a Hugging Face name or folder, a TF1 checkpoint or a workdir.")
    path, step = stored.parse_step_name(model)
    if step is not None:
        return _locate_checkpoint(path, step)
    if path.name in _MODEL_FILES and path.exists():
        path = path.parent
    if path.is_dir():
        return _locate_in_folder(path)
    if prefix := tf1.find(path):
        return _Place(prefix.parent, tf1_prefix=prefix)
    if path.exists():
        raise UserError(f"{model} is a single file, not a model. Give the folder that holds it with its config.")
    if not hub.is_name(model):
        raise UserError(f"{model} does not exist.")
    # The weights come later, so that a model that would be refused costs no long download.
    patterns = (huggingface.CONFIG, *kinds.file_names(), *sentence_transformers.PATTERNS)
    extras = (model_card.FILE, *sentence_transformers.RARE_PATTERNS)
    return _Place(hub.fetch_with_extras(model, patterns, extras), on_hub=True)


def _locate_checkpoint(workdir: files.Path, step: int) -> _Place:
    from bertjax.training import checkpoints

    if not workdir.exists():
        raise UserError(f"{workdir} does not exist, so it has no step {step}.")
    if not (workdir / _BLUEPRINT / huggingface.CONFIG).exists():
        raise UserError(
            f"{workdir} is not the workdir of one run, so it has no step {step}. "
            "In a sweep, name one of the folders in trials/."
        )
    checkpoints.check_kept(workdir / "checkpoints", step)
    return _Place(workdir / _BLUEPRINT, workdir=workdir, step=step)


def _locate_in_folder(folder: files.Path) -> _Place:
    if tensors.has_weights(folder):
        return _Place(folder)
    for name in (_FINISHED, _BLUEPRINT):
        if (folder / name / huggingface.CONFIG).exists():
            return _Place(folder / name, workdir=folder)
    if prefix := tf1.find(folder):
        return _Place(prefix.parent, tf1_prefix=prefix)
    return _Place(folder)


def _describe(place: _Place, model: str) -> _Description:
    if place.tf1_prefix:
        file = tf1.beside(place.tf1_prefix, tf1.CONFIG)
        return _Description(read_config(file), config_fields.stored_task(config_fields.read_file(file)), tf1.FAMILY)
    file = place.folder / huggingface.CONFIG
    if not file.exists():
        raise UserError(
            f"{model} is not a model, or not a complete one: it has no {huggingface.CONFIG}, no TF1 checkpoint, "
            "and neither the model/ nor the blueprint/ of a workdir."
        )
    fields = config_fields.read_file(file)
    family = families.of_config(fields, model)
    return _Description(family.read_config(fields, model), family.read_task(fields, model), family.model_type)


def _with_sentence_transformers_settings(bundle: Bundle, folder: files.Path) -> Bundle:
    if bundle.task and bundle.task.kind == "classification":
        bundle = dataclasses.replace(bundle, cross_encoder=sentence_transformers.read_cross_encoder(folder))
        if sentence_transformers.is_cross_encoder(folder):
            return bundle
    return dataclasses.replace(
        bundle, embedding=sentence_transformers.read_embedding(folder, bundle.config.hidden_size)
    )


def _with_weights(bundle: Bundle, place: _Place, model: str) -> Bundle:
    if place.tf1_prefix:
        params = tf1.read_params(place.tf1_prefix, bundle.config)
        return dataclasses.replace(bundle, params=params, task=bundle.task or tf1.task_of(params))
    if place.workdir and place.folder.name == _BLUEPRINT:
        config, params = _read_unfinished(place.workdir, bundle.config, place.step)
        params = task_classes.fold_scale(params, task_classes.stored_scale(bundle.task))
        until = "in a run that had not finished" if place.step is None else f"until step {place.step:,} of a run"
        history = bundle.history.then(Change(f"Trained further, {until}"))
        return dataclasses.replace(bundle, config=config, params=params, history=history)
    folder = _with_weight_files(place, model)
    if not (tensors.has_weights(folder) or torch_files.are_in(folder)) and (folder / model_file.FLOAT32).exists():
        raise UserError(
            f"{model} has its weights only as ONNX. `predict` and `evaluate` run it. For anything else, name the model "
            "that it came from."
        )
    return dataclasses.replace(bundle, params=huggingface.read_params(folder, bundle.config, bundle.task, model))


def _with_weight_files(place: _Place, model: str) -> files.Path:
    if not place.on_hub:
        return place.folder
    folder = hub.fetch(model, tensors.PATTERNS, beside=place.folder)
    if tensors.has_weights(folder):
        return folder
    torch_files.check_readable(model)  # Before the download.
    return hub.fetch(model, torch_files.PATTERNS, beside=place.folder)


def _without_headless_task(bundle: Bundle, model: str) -> Bundle:
    part = task_classes.output_part(bundle.task)
    if bundle.task and part and part not in bundle.params:
        log.warning("The config of %s names a %s head, but its weights have none.", model, bundle.task.kind)
        return dataclasses.replace(bundle, task=None)
    return bundle


def _own_vocabulary_file(path: files.Path) -> files.Path | None:
    """The vocabulary file that a path is, or holds. None if the path can only be a MODEL."""
    if path.is_dir():
        return kinds.find(path)
    if not path.exists() or path.name in _MODEL_FILES or tf1.find(path):
        return None
    return path


def _vocabulary_file(place: _Place, model: str) -> files.Path:
    if place.tf1_prefix:
        return tf1.beside(place.tf1_prefix, tf1.VOCABULARY)
    if file := kinds.find(place.folder):
        return file
    # Without a connection, the cache may hold a model whose tokenizer another program never asked for.
    refusal = hub.NotFetched if place.on_hub else UserError
    raise refusal(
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


def _read_unfinished(workdir: files.Path, config: ModelConfig, step: int | None) -> tuple[ModelConfig, dict[str, Any]]:
    """The weights of `step`, or else the latest, and the model config that fits them. `config` is the blueprint's."""
    from bertjax.model import parameters
    from bertjax.training import checkpoints

    if step is None:
        log.info("%s is unfinished. Using its latest checkpoint.", workdir)
        step, padded = checkpoints.latest_params(workdir / "checkpoints")
    else:
        padded = checkpoints.params_at(workdir / "checkpoints", step)
    params = parameters.discriminator_params(parameters.resize_vocabulary(padded, config.vocab_size))
    return _as_in_its_phase(config, workdir, step), tensors.unflatten(tensors.flatten(params))


def _as_in_its_phase(config: ModelConfig, workdir: files.Path, step: int) -> ModelConfig:
    """Returns the network as it was at `step`. A phase may have a rotary base of its own, or read left to right."""
    from bertjax.training.workdir import Workdir

    try:
        stored = Workdir(workdir).stored_config()
    except NewerFormat:
        raise
    except UserError:  # The weights of a run whose config is damaged must still load.
        stored = None
    if stored is None and config.rotary:
        log.warning("%s has no sound config.json, so any rotary base that a later phase set is not known.", workdir)
    if stored is None or "phases" not in stored:
        return config
    phase = stored["phases"][phase_index(step, stored_stops(stored))]
    if phase.get("causal") and not config.causal:
        log.info("Step %d is in a left-to-right phase, so these weights are a left-to-right model.", step)
        config = dataclasses.replace(config, causal=True)
    return dataclasses.replace(config, rope_theta=phase["rope_theta"] or config.rope_theta)
