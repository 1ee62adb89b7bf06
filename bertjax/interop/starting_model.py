"""The model or the vocabulary that a run starts from, read as it was when the run began.

A run that has begun has its shape and tokenizer in its blueprint. The first release also read some weights in a way
that has since been corrected, and for a run that it began the earlier reading holds.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import huggingface, loader, mean_layer, tensors
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.system import files
from bertjax.text import kinds, tokenizer_file
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing
from bertjax.text.wordpiece import storage, vocabulary
from bertjax.training.workdir import Workdir

_BERTS_OWN_BIAS = "cls.predictions.bias"

log = logging.getLogger(__name__)


def load(
    model: files.PathLike, workdir: Workdir, casing: Casing, weights: bool = True, for_classifier: bool = False
) -> Bundle:
    """A MODEL, for the run or the sweep in `workdir`. A classifier's mean layer is kept only for another classifier."""
    run = workdir.begun_run()
    bundle = loader.load_with(model, functools.partial(_read_tokenizer, run=run, casing=casing), weights)
    if not for_classifier:
        bundle = mean_layer.removed_from(bundle)
    stored = run and run.stored_config()
    if not (run and stored and bundle.params):
        return bundle

    def began_with(reading: Bundle) -> bool:
        return stored["fingerprints"].get("init", "").endswith(parameters.checksum(reading.params))

    reading = next(filter(began_with, _readings(bundle, model)), None)
    if reading is None:  # Other weights, which the workdir will refuse.
        return bundle
    shape = run.blueprint / huggingface.CONFIG
    return dataclasses.replace(reading, config=loader.read_config(shape)) if files.has_content(shape) else reading


def load_tokenizer(source: files.PathLike, workdir: Workdir, casing: Casing) -> Tokenizer:
    return _read_tokenizer(loader.find_vocabulary(source), workdir.begun_run(), casing)


def _read_tokenizer(file: files.Path, run: Workdir | None, casing: Casing) -> Tokenizer:
    """The first release passed over some settings that are now refused. Its run has the result in its blueprint."""
    try:
        return kinds.read(file, casing)
    except UserError as error:
        refused = error.__cause__
        kept = run.kept_tokenizer() if run and isinstance(refused, tokenizer_file.Unusable) else None
        if kept is None or not _has_the_pieces_of(kept, file):
            raise
        log.info("The tokenizer's files have %s. This run began without that, and goes on so.", refused)
        return kept


def _has_the_pieces_of(tokenizer: Tokenizer, file: files.Path) -> bool:
    """The first release had only WordPiece."""
    if kinds.name_of(tokenizer) != "wordpiece":
        return False
    if file.name == tokenizer_file.NAME:
        listed = storage.pieces_by_id(files.read_json(file))
    else:
        listed = dict(enumerate(vocabulary.read(file, required=())))
    return bool(listed) and listed.items() <= dict(enumerate(tokenizer.pieces)).items()


def _readings(bundle: Bundle, model: files.PathLike) -> Iterator[Bundle]:
    """Today's reading of the weights, and then those in which the first release may have differed from it."""
    yield bundle
    if "masked_lm" in bundle.params and (bias := _own_bias(loader.weights_folder(model))) is not None:
        # Of two different biases it took this one, where transformers takes the decoder's.
        head = bundle.params["masked_lm"] | {"bias": bias}
        yield dataclasses.replace(bundle, params=bundle.params | {"masked_lm": head})
    if "classifier" in bundle.params:  # It left out one that gives a text several labels.
        rest = {name: part for name, part in bundle.params.items() if name != "classifier"}
        yield dataclasses.replace(bundle, params=rest, task=None)


def _own_bias(folder: files.Path) -> np.ndarray | None:
    if not tensors.has_weights(folder):
        return None
    with tensors.open_folder(folder, folder) as weights:
        name = next((name for name in weights.shapes if name.endswith(_BERTS_OWN_BIAS)), None)
        return weights.read(name).astype(np.float32) if name else None
