"""Writing a model for someone else to use: checked, never over other files, and whole or not at all."""

import os
import tempfile

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import huggingface, loader, tensors, tf1
from bertjax.interop.bundle import Bundle
from bertjax.system import files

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
    if broken := [name for name, value in tensors.flatten(bundle.params).items() if not np.isfinite(value).all()]:
        raise UserError(f"The model has NaN or infinite weights, in {broken[0]}. Use an earlier checkpoint.")
    folder = files.path(destination)
    can_rename = not files.is_remote(folder) and not folder.exists()
    if can_rename:
        folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bertjax-", dir=folder.parent if can_rename else None) as scratch:
        staged = files.path(scratch) / "model"
        FORMATS[to].save(bundle, staged)
        if different := _differences(bundle, loader.load(staged)):
            raise UserError(f"Nothing was written: loaded back, the {to} model differs in {', '.join(different)}.")
        if can_rename:
            staged.rename(folder)
        else:
            _copy(staged, folder, last=FORMATS[to].CONFIG)


def _differences(saved: Bundle, loaded: Bundle) -> list[str]:
    ours, theirs = tensors.flatten(saved.params), tensors.flatten(loaded.params)
    same = {
        "config": saved.config == loaded.config,
        "tokenizer": saved.tokenizer.fingerprint == loaded.tokenizer.fingerprint,
        "task": saved.task == loaded.task,
        **{name: np.array_equal(ours.get(name, ()), theirs.get(name, ())) for name in ours | theirs},
    }
    return [name for name, equal in same.items() if not equal]


def _copy(source: files.Path, destination: files.Path, last: str) -> None:
    """Copies the file that marks a model as complete last, and takes the rest away again on failure."""
    names = [os.path.relpath(f"{folder}/{name}", source) for folder, _, inside in os.walk(source) for name in inside]
    try:
        for name in sorted(names, key=last.__eq__):
            files.write_bytes(destination / name, (source / name).read_bytes())
    except BaseException:
        for name in names:
            (destination / name).unlink(missing_ok=True)
        raise
