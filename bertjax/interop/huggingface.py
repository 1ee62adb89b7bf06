"""Hugging Face folders, which are also bertjax's own model format."""

import dataclasses
import logging
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.numpy

from bertjax.interop import config_fields, families, model_card, sentence_transformers, task_classes, tensors
from bertjax.interop.bundle import Bundle, CrossEncoder, Embedding, SavedTask
from bertjax.interop.config_fields import Fields
from bertjax.interop.families.base import Family
from bertjax.interop.tensors import WEIGHTS
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.text import kinds

CONFIG = "config.json"

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # Left by PyTorch's DataParallel and compile.
_BUFFERS = ("position_ids", "token_type_ids", "inv_freq")  # Stored beside the weights, but not learned.

log = logging.getLogger(__name__)


def save(bundle: Bundle, destination: files.PathLike) -> None:
    """Writes a model folder, which is complete once it has config.json. Empty `bundle.params` writes no weights."""
    folder = files.path(destination)
    fields = _save_settings(bundle, folder)
    if bundle.params:
        if problem := families.model_problem(bundle):
            log.warning("The saved model will load in bertjax only: %s.", problem)
        table = families.for_export(bundle).tensors(bundle.config, bundle.task)
        named, unnamed = tensors.export(bundle.params, table)
        files.write_bytes(folder / WEIGHTS, safetensors.numpy.save(named | unnamed, metadata={"format": "pt"}))
    model_card.write(bundle, folder)
    files.write_json(folder / CONFIG, fields)


def save_without_weights(bundle: Bundle, folder: files.Path) -> None:
    """The config and the tokenizer, for weights in another format."""
    files.write_json(folder / CONFIG, _save_settings(bundle, folder))


def is_complete(folder: files.PathLike) -> bool:
    """Whether every file that a model with weights needs is there, and not empty. Its card is not needed."""
    path = files.path(folder)
    has_model = files.has_content(path / CONFIG) and files.has_content(path / WEIGHTS)
    return has_model and kinds.is_complete(path) and sentence_transformers.is_complete(path)


def followed_settings(bundle: Bundle) -> tuple[Embedding | None, CrossEncoder | None]:
    """The sentence-transformers settings that go into a folder. In part, they would give other results unannounced."""
    embedding, reranker = bundle.embedding, bundle.cross_encoder
    if embedding and embedding.problem:
        embedding = None
    if reranker and (reranker.problem or not bundle.task):
        reranker = None
    return embedding, reranker


def read_params(folder: files.Path, config: ModelConfig, task: SavedTask | None, source: object) -> dict[str, Any]:
    """The encoder and the heads that the folder has. Messages call the model `source`."""
    fields = config_fields.read_file(folder / CONFIG)
    family = families.of_config(fields, source)
    with tensors.open_folder(folder, source) as weights:
        used = [name for name in weights.shapes if not family.is_leftover(name, fields)]
        stored_names = _by_standard_name(used, family)
        has_copies = _drop_tied_copies(stored_names, family)

        left_out = set(task_classes.OUTPUT_PARTS - {task_classes.output_part(task)})
        if has_copies and not fields.get("tie_word_embeddings", True):
            log.warning("Leaving out the masked-LM head of %s, which is not tied to the embeddings.", source)
            left_out.add("masked_lm")
        table = [tensor for tensor in family.tensors(config, task) if tensor.part not in left_out]

        listed = {tensor.name for tensor in table}
        ours = [name for name in stored_names if name not in listed and family.is_our_name(name)]
        theirs = tensors.Stored(
            shapes={name: weights.shapes[stored] for name, stored in stored_names.items() if name not in ours},
            read=lambda name: weights.read(stored_names[name]),
        )
        flat = tensors.assemble(source, theirs, table, family.shapes(config, task), family.encoder_prefix)
        for name in ours:
            flat[name] = weights.read(stored_names[name]).astype(np.float32)
        return tensors.unflatten(flat)


def _save_settings(bundle: Bundle, folder: files.Path) -> Fields:
    """Writes the files of the tokenizer and of sentence-transformers. Returns config.json, which must come last."""
    config = bundle.config
    fields = families.for_export(bundle).write_config(bundle)
    (folder / CONFIG).unlink(missing_ok=True)

    embedding, reranker = followed_settings(bundle)
    for settings in (bundle.embedding, bundle.cross_encoder):
        if settings and settings.problem:
            log.warning("Leaving out the sentence-transformers settings, which have %s.", settings.problem)
    if embedding:
        sentence_transformers.write_embedding(embedding, folder, config.hidden_size)
    if reranker:
        sentence_transformers.write_cross_encoder(reranker, folder)
        fields |= sentence_transformers.cross_encoder_fields(reranker)
    tokenizer = bundle.tokenizer
    if length := dataclasses.replace(bundle, embedding=embedding, cross_encoder=reranker).own_length:
        tokenizer = tokenizer.with_max_length(length)
    kinds.write(tokenizer, folder, config.max_position_embeddings, token_types=config.type_vocab_size > 1)
    return fields


def _by_standard_name(stored_names: Iterable[str], family: Family) -> dict[str, str]:
    """The name in the file of each learned tensor, by the name that its family would give it."""
    learned = [name for name in stored_names if not name.endswith(_BUFFERS)]
    return {family.standard_name(_WRAPPERS.sub("", name)): name for name in learned}


def _drop_tied_copies(stored_names: dict[str, str], family: Family) -> bool:
    """Keeps one of each tied pair, under the original's name. Returns whether the file had both of any pair."""
    had_both = False
    for copy, original in family.tied.items():
        if copy not in stored_names:
            continue
        stored = stored_names.pop(copy)
        if original in stored_names:
            had_both = True
        else:
            stored_names[original] = stored
    return had_both
