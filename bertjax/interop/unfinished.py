"""The weights of a run that has no model folder yet."""

import logging
from typing import Any

from bertjax.interop import tensors
from bertjax.model.config import ModelConfig
from bertjax.system import files

log = logging.getLogger(__name__)


def read(workdir: files.Path, config: ModelConfig) -> tuple[ModelConfig, dict[str, Any]]:
    """The model config that fits the latest checkpoint's weights, and those weights."""
    from bertjax.model import parameters
    from bertjax.training import checkpoints

    log.info("%s is unfinished. Using its latest checkpoint.", workdir)
    padded = checkpoints.latest_params(workdir / "checkpoints")
    return config, tensors.unflatten(tensors.flatten(parameters.resize_vocabulary(padded, config.vocab_size)))
