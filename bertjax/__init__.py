"""BERT in JAX. `bertjax.load(MODEL)` returns a model with its tokenizer, and `bertjax.fit` trains one."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertjax.errors import Retry, UserError
    from bertjax.fitting import fit
    from bertjax.inference.model import Model, load
    from bertjax.model.config import ModelConfig
    from bertjax.text.tokenizer import Tokenizer

__all__ = ["Model", "ModelConfig", "Retry", "Tokenizer", "UserError", "fit", "load"]

_HOMES = {
    "Model": "bertjax.inference.model:Model",
    "ModelConfig": "bertjax.model.config:ModelConfig",
    "Retry": "bertjax.errors:Retry",
    "Tokenizer": "bertjax.text.tokenizer:Tokenizer",
    "UserError": "bertjax.errors:UserError",
    "config": "bertjax.config:",  # Without the colon, a missing dependency would end in endless recursion.
    "extend": "bertjax.extend:",
    "task_config": "bertjax.task_config:",
    "fit": "bertjax.fitting:fit",
    "load": "bertjax.inference.model:load",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since every command and worker process imports this package."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return pkgutil.resolve_name(_HOMES[name])
