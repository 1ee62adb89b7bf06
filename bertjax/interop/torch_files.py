"""Reads weights that are published only as pytorch_model.bin.

Such a file is a pickle, which could run code. PyTorch's `weights_only` reader builds tensors and nothing else.
"""

import importlib.metadata
from collections.abc import Mapping

import numpy as np

from bertjax.errors import UserError
from bertjax.system import files

WEIGHTS = "pytorch_model.bin"
SHARD_INDEX = "pytorch_model.bin.index.json"
PATTERNS = (WEIGHTS, SHARD_INDEX, "pytorch_model-*.bin")
_SAFE_SINCE = (2, 6)  # Before it, a crafted file could run code even with `weights_only`: CVE-2025-32434.


def are_in(folder: files.Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / SHARD_INDEX).exists()


def can_be_read() -> bool:
    try:
        major, minor, *_ = importlib.metadata.version("torch").split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= _SAFE_SINCE


def check_readable(source: object) -> None:
    if not can_be_read():
        raise UserError(
            f"{source} has no model.safetensors. To read a {WEIGHTS} safely, bertjax needs PyTorch 2.6 or newer: run "
            '`pip install "torch>=2.6"`. `bertjax convert --to huggingface` then writes a copy that needs no PyTorch.'
        )


def read(file: files.Path) -> dict[str, np.ndarray]:
    """Returns a local file's tensors by name."""
    import torch

    try:
        stored = torch.load(str(file), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"PyTorch finds {file} not safe to open ({type(error).__name__}). It is truncated or damaged, or holds "
            "more than tensors, or was saved before PyTorch 1.6. Ask its owner for a model.safetensors."
        ) from error
    if not isinstance(stored, Mapping) or not all(isinstance(value, torch.Tensor) for value in stored.values()):
        raise UserError(f"{file} is not a model's tensors by name, as `save_pretrained` writes them.")
    if any(tensor.is_quantized for tensor in stored.values()):
        raise UserError(f"{file} is quantised. Use the model's unquantised weights.")
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
        for name, tensor in stored.items()
    }
