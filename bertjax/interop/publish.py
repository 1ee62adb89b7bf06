"""Writing a model for someone else to use: checked, never over other files, and whole or not at all."""

import os
import tempfile

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import huggingface, loader, tensors, tf1
from bertjax.interop.bundle import Bundle
from bertjax.system import files

# Each module has `save`, and `CONFIG`: the name of the file that marks a folder as complete.
FORMATS = {"huggingface": huggingface, "tf1": tf1}


def check_free(destination: files.PathLike) -> None:
    folder = files.path(destination)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{destination} already exists, and is never overwritten. Name a new or empty folder.")


def write(bundle: Bundle, destination: files.PathLike, to: str = "huggingface") -> None:
    """Saves to a scratch folder, loads that back and compares, and only then puts it in place."""
    if to not in FORMATS:
        raise UserError(f"{to!r} is not a format. Choose from {', '.join(FORMATS)}.")
    check_free(destination)
    _check_finite(bundle)

    folder = files.path(destination)
    can_rename = not files.is_remote(folder) and not folder.exists()
    scratch_parent = None
    if can_rename:  # A rename needs both folders on one disk.
        scratch_parent = folder.parent
        scratch_parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bertjax-", dir=scratch_parent) as scratch:
        staged = files.path(scratch) / "model"
        FORMATS[to].save(bundle, staged)
        if different := _differences(bundle, loader.load(staged)):
            raise UserError(f"Nothing was written: loaded back, the {to} model differs in {', '.join(different)}.")
        if can_rename:
            staged.rename(folder)
        else:
            _copy(staged, folder, last=FORMATS[to].CONFIG)


def _check_finite(bundle: Bundle) -> None:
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
