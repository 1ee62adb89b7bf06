"""BERT in JAX. `bertjax.load(MODEL)` returns a model with its tokenizer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertjax.errors import UserError
    from bertjax.inference import Model, load
    from bertjax.model.config import ModelConfig
    from bertjax.text.tokenizer import Tokenizer

__all__ = ["Model", "ModelConfig", "Tokenizer", "UserError", "load"]

_HOMES = {
    "Model": "inference",
    "ModelConfig": "model.config",
    "Tokenizer": "text.tokenizer",
    "UserError": "errors",
    "load": "inference",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since every command and worker process imports this package."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bertjax.{_HOMES[name]}"), name)
