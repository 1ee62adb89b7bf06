"""Checks the keys that pre-training and fine-tuning share."""

import math

from ml_collections import ConfigDict

from bertjax.config import keys
from bertjax.errors import UserError
from bertjax.model.config import PRECISIONS
from bertjax.training import autotune
from bertjax.training.optimizer import Optimizer
from bertjax.training.settings import ModelKeys, RunSettings

_MAY_BE_NEGATIVE = ("mesh.", "threshold")
_AT_LEAST_ONE = ("steps", "batch_size", "log_every", "keep_checkpoints", "max_length", "data.eval_rows")
_CHOICES = {"precision": ("auto", *PRECISIONS), "layers": ("auto", "scanned", "unrolled")}


def run_settings(config: ConfigDict) -> RunSettings:
    """Returns the settings that every run has.

    Call it first: it also checks that every number of the config is in range.
    """
    _check_numbers(config)
    for key, choices in _CHOICES.items():
        if config[key] not in choices:
            raise UserError(f"{key}={config[key]!r} is not one of {', '.join(choices)}.")
    autotune.check_attention_name(config.attention)
    return RunSettings(
        seed=config.seed,
        optimizer=Optimizer(**config.optimizer),
        mesh=config.mesh.to_dict(),
        accumulation=config.accumulation,
        remat=config.remat,
        precision=config.precision,
        attention=config.attention,
        layers=config.layers,
        max_skipped_steps=config.max_skipped_steps,
        log_every=config.log_every,
        eval_every=config.eval_every,
        checkpoint_every=config.checkpoint_every,
        checkpoint_minutes=config.checkpoint_minutes,
        keep_checkpoints=config.keep_checkpoints,
        keep_every=config.keep_every,
        hang_minutes=config.hang_minutes,
        profile_steps=config.profile_steps,
        trackers=tuple(config.trackers),
    )


def model_keys(config: ConfigDict) -> ModelKeys:
    values = {name: value for name, value in config.model.items() if value is not None}
    chosen = keys.chosen_by_user(config)
    return ModelKeys(values, frozenset(name for name in values if f"model.{name}" in chosen))


def _check_numbers(config: ConfigDict) -> None:
    for key in keys.all_keys(config):
        if not isinstance(key.value, int | float) or any(part in key.dotted for part in _MAY_BE_NEGATIVE):
            continue
        least = 1 if key.dotted in _AT_LEAST_ONE else 0
        if not (math.isfinite(key.value) and key.value >= least):
            raise UserError(f"{key.dotted}={key.value} must be a finite number, {least} or more.")
    if config.seed >= 2**32:
        raise UserError(f"seed={config.seed} must be below 2^32.")
