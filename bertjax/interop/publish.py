"""Writing a model for someone else to use: checked, never over other files, and whole or not at all."""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Iterator

import numpy as np

from bertjax.data.corpus import listing
from bertjax.errors import UserError
from bertjax.interop import huggingface, loader, model_card, tensors, tf1
from bertjax.interop.bundle import Bundle
from bertjax.system import files

# Each module has `save`, and `CONFIG`: the name of the file that marks a folder as complete.
FORMATS = {"huggingface": huggingface, "tf1": tf1}
_RESULTS_OF_A_RUN = ("model", "generator")

log = logging.getLogger(__name__)


def check_free(destination: files.PathLike) -> None:
    folder = files.path(destination)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{destination} already exists, and is never overwritten. Name a new or empty folder.")
    place = files.absolute(folder)
    if place.name in _RESULTS_OF_A_RUN and (place.parent / listing.MARKER).exists():
        raise UserError(
            f"{destination} is where the run in {place.parent} puts its result, and it would count as finished. "
            "Name another folder."
        )


def write(bundle: Bundle, destination: files.PathLike, to: str = "huggingface") -> None:
    """Saves to a scratch folder, loads that back and compares, and only then puts it in place."""
    if to not in FORMATS:
        raise UserError(f"{to!r} is not a format. Choose from {', '.join(FORMATS)}.")
    check_free(destination)
    check_finite(bundle)
    with staged(destination, last=FORMATS[to].CONFIG) as folder:
        FORMATS[to].save(bundle, folder)
        loaded = loader.load(folder)
        different = _differences(bundle, loaded)
        if to == "tf1":
            model_card.write(bundle, folder, to)
            if bundle.task and bundle.cross_encoder:
                log.warning("Leaving out the CrossEncoder settings, which a TF1 checkpoint has no place for.")
        elif _followed_settings(bundle) != _followed_settings(loaded):
            different.append("sentence-transformers settings")
        if different:
            raise UserError(f"Nothing was written: loaded back, the {to} model differs in {', '.join(different)}.")


@contextlib.contextmanager
def staged(destination: files.PathLike, last: str) -> Iterator[files.Path]:
    """A local folder to write in, which goes to `destination` if all goes well. The file `last` marks it complete."""
    folder = files.path(destination)
    can_rename = not files.is_remote(folder) and not folder.exists()
    scratch_parent = None
    if can_rename:  # A rename needs both folders on one disk.
        scratch_parent = folder.parent
        scratch_parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bertjax-", dir=scratch_parent) as scratch:
        written = files.path(scratch) / "model"
        with files.naming(folder):
            yield written
        check_free(destination)  # Again, since another command may have written there meanwhile.
        if can_rename and not folder.exists():
            written.rename(folder)
        else:
            _copy(written, folder, last)


def check_finite(bundle: Bundle) -> None:
    for name, value in tensors.flatten(bundle.params).items():
        if not np.isfinite(value).all():
            raise UserError(f"The model has NaN or infinite weights, in {name}. Use an earlier checkpoint.")


def _differences(saved: Bundle, loaded: Bundle) -> list[str]:
    different = []
    if saved.config != loaded.config:
        different.append("config")
    if saved.tokenizer.fingerprint != loaded.tokenizer.fingerprint:
        different.append("tokenizer")
    if saved.task != loaded.task:
        different.append("task")
    before, after = tensors.flatten(saved.params), tensors.flatten(loaded.params)
    for name in before | after:
        if name not in before or name not in after or not np.array_equal(before[name], after[name]):
            different.append(name)
    return different


def _followed_settings(bundle: Bundle) -> object:
    embedding, reranker = huggingface.followed_settings(bundle)
    if embedding and embedding.max_length is None:  # Read back, it is the tokenizer's.
        positions = bundle.config.max_position_embeddings
        embedding = dataclasses.replace(embedding, max_length=min(positions, bundle.tokenizer.max_length or positions))
    return embedding, reranker


def _copy(source: files.Path, destination: files.Path, last: str) -> None:
    """Copies the file that marks a model as complete last, and takes the rest away again on failure."""
    names = []
    for folder, _, inside in os.walk(source):
        names += [os.path.relpath(f"{folder}/{name}", source) for name in inside]
    names.remove(last)
    names.append(last)
    try:
        for name in names:
            files.write_bytes(destination / name, (source / name).read_bytes())
    except BaseException:
        for name in names:
            (destination / name).unlink(missing_ok=True)
        raise
