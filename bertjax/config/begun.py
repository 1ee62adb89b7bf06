"""A run that has begun reads its recipe from its own workdir, so that a default may change while runs are under way.

Each key that the user did not set takes its value from the run's config.json. A key that the user did set keeps the
user's value, and `Workdir.check` refuses it by name if the run has another.
"""

import copy
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bertjax.config import keys
from bertjax.config.defaults import phase
from bertjax.errors import some
from bertjax.model.config import ModelConfig
from bertjax.system import files
from bertjax.training import stored
from bertjax.training.stored import BEFORE_THE_KEY_EXISTED, FREE_KEYS, SET_BY_USER, SHIPPED_CONFIG
from bertjax.training.workdir import MODEL_DEFAULTS, Workdir, flatten

_KINDS_OF_RUN = ("objective", "task.kind")
_KEEPING = {"keep_checkpoints", "keep_every"}

log = logging.getLogger(__name__)


def to_store(config: ConfigDict) -> dict[str, Any]:
    """Returns the config as plain data for a workdir, with a record of which values are the user's own."""
    origin = {SET_BY_USER: sorted(keys.chosen_by_user(config)), SHIPPED_CONFIG: config.shipped_name}
    return keys.as_dict(config) | origin


def for_pretraining(config: ConfigDict, folder: files.PathLike) -> ConfigDict:
    """Returns `config` with the recipe of the run in `folder`. A branch that has yet to begin takes its parent's."""
    runs = Workdir(files.path(folder)).begun_runs()
    if not runs and config.resume_from:
        parent, _ = stored.parse_step_name(config.resume_from)
        runs = Workdir(parent).begun_runs()
    if not runs:
        return config
    shape_defaults = flatten({"model": dataclasses.asdict(ModelConfig())})
    return _with_stored_values(config, shape_defaults | _stored_values(runs[0]), runs[0].path)


def for_finetuning(config: ConfigDict, folder: files.PathLike) -> ConfigDict:
    """Returns `config` with the recipe of the run in `folder`, or with all that a sweep's trials there have in common.

    A sweep's grid and seeds are left as they are, so that it may grow around its finished trials.
    """
    runs = [_stored_values(run) for run in Workdir(files.path(folder)).begun_runs()]
    if not runs:
        return config
    common = {key: value for key, value in runs[0].items() if all(run.get(key, value) == value for run in runs)}
    stored = {key: value for key, value in common.items() if key != "seed" and not key.startswith("sweep.")}
    stored[SET_BY_USER] = sorted({key for run in runs for key in run.get(SET_BY_USER, ())})
    return _with_stored_values(config, stored, folder)


def _stored_values(run: Workdir) -> dict[str, Any]:
    return BEFORE_THE_KEY_EXISTED | flatten(run.stored_config())


def _with_stored_values(config: ConfigDict, stored: Mapping[str, Any], folder: files.PathLike) -> ConfigDict:
    if _is_another_config(config, stored):
        return config
    # A flag that the run began with, and that is now left out, asks for another run, such as a full one after a trial.
    own = keys.chosen_by_user(config).union(stored.get(SET_BY_USER, ()))
    free = FREE_KEYS - {"eval_every"} if stored.get("keep_best") else FREE_KEYS  # It gives the steps to choose among.
    # A flag that is forgotten on resuming must not delete the checkpoints that it has kept.
    own, free = own - (_KEEPING - keys.chosen_by_user(config)), free - _KEEPING
    restored = copy.deepcopy(config)
    changes = []
    phase_count = stored.get(keys.PHASE_COUNT)
    if phase_count and phase_count != len(config.phases) and keys.PHASE_COUNT not in own:
        _resize_phases(restored, phase_count)
        changes.append(f"{phase_count} phase(s)")

    for key in keys.all_keys(restored):
        if key.value is not None and key.dotted in MODEL_DEFAULTS.keys() - stored.keys():  # Newer than the run.
            stored = {**stored, key.dotted: MODEL_DEFAULTS[key.dotted]}
        is_own = key.dotted in own and (key.value is not None or key.dotted in stored.get(SET_BY_USER, ()))
        if is_own or key.dotted in free or key.dotted not in stored:
            continue
        value = stored[key.dotted]
        if key.value is not None and keys.as_dict(key.value) != value:
            changes.append(f"{key.dotted}={value!r}")
        with key.section.ignore_type():
            key.section[key.name] = tuple(value) if isinstance(value, list) else value

    keys.mark_as_shipped(restored, except_for=keys.chosen_by_user(config))
    restored.has_begun = True
    if changes:
        log.info("In place of this config's defaults, %s keeps what it began with: %s.", folder, some(changes, 12))
    return restored


def _is_another_config(config: ConfigDict, stored: Mapping[str, Any]) -> bool:
    """Whether the run began from another shipped config, or as another kind of run. That is no change of a default."""
    if ("phases" in config) != (keys.PHASE_COUNT in stored):
        return True
    if SHIPPED_CONFIG in stored:
        return stored[SHIPPED_CONFIG] != config.shipped_name
    return any(key.value != stored.get(key.dotted) for key in keys.all_keys(config) if key.dotted in _KINDS_OF_RUN)


def _resize_phases(config: ConfigDict, count: int) -> None:
    """Drops the last phases, or adds some whose keys are all still to be filled in."""
    added = [phase(length=0) for _ in range(count - len(config.phases))]
    config.phases = (*config.phases[:count], *added)
