"""Checks a fine-tuning config once, and turns it into the dataclasses that `finetuning/` takes."""

import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from bertjax import tasks
from bertjax.config import begun, common, keys
from bertjax.config.loading import stock
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.finetuning.settings import Glue, Sweep, TaskSpec, Trial
from bertjax.model.config import HeadOptions
from bertjax.system import files
from bertjax.tasks.task import PAPERS_VALUES, from_fields
from bertjax.training.optimizer import Schedule

GLUE_TASKS = ("mnli", "qqp", "qnli", "sst2", "cola", "stsb", "mrpc", "rte", "wnli")

# The keys that a sweep may vary, and the `sweep.*` key that lists each one's values.
_GRIDS = {"learning_rate": "learning_rates", "batch_size": "batch_sizes", "epochs": "epochs"}
_KEYS_OF_EVERY_TASK = ("kind", "metric", "glue", "score_overlap", "standardize_scores")
_WINDOW_STEP = 0.75  # Of `max_length`, so that a sentence which one window cuts is whole in the next.

log = logging.getLogger(__name__)


def check(config: ConfigDict, name: str = "This", workdir: files.PathLike | None = None) -> Sweep | Glue:
    """Returns the trials that a config asks for. `name` is what a message calls the config.

    If a run has begun in `workdir`, the keys that the user did not set have that run's values.
    """
    if "task" not in config:
        raise UserError(f"{name} is a pre-training config. Use one such as configs/finetune/classify.py.")
    common.run_settings(config)
    with_flags_alone = keys.mark_as_shipped(copy.deepcopy(config))
    folder = None if workdir is None else files.path(workdir)
    return dataclasses.replace(_plan(config, folder), as_first_released=lambda: _plan(with_flags_alone, folder))


def _plan(config: ConfigDict, folder: files.Path | None) -> Sweep | Glue:
    if not config.sweep.glue_tasks:
        return _sweep(config, folder)
    if unknown := [task for task in config.sweep.glue_tasks if task not in GLUE_TASKS]:
        raise UserError(f"sweep.glue_tasks has {unknown[0]!r}, which is not one of {', '.join(GLUE_TASKS)}.")
    if not config.data.path:
        raise UserError("data.path is empty. Give the folder that holds CoLA/, SST-2/ and the rest, or tfds:glue.")
    sweeps = {}
    for task in config.sweep.glue_tasks:
        sweeps[task] = _sweep(_for_glue_task(config, task), None if folder is None else folder / task)
    return Glue(sweeps)


def _sweep(config: ConfigDict, folder: files.Path | None) -> Sweep:
    return _sweep_with(config if folder is None else begun.for_finetuning(config, folder), {})


def _sweep_with(given: ConfigDict, worked_out: Mapping[str, Any]) -> Sweep:
    """Returns the checked settings of each trial.

    Until the run has worked out the unset keys, the paper's values stand in, so that the rest can be checked.
    """
    config = copy.deepcopy(given)
    chosen = keys.chosen_by_user(config)
    stand_ins = {key: value for key, value in PAPERS_VALUES.items() if config[key] is None}
    config.update_from_flattened_dict(stand_ins | dict(worked_out))
    keys.mark_as_shipped(config, except_for=chosen)
    grid = {key: _grid_values(config, key) for key in _GRIDS} | {"seed": _seeds(config)}
    if config.task.long_text == "windows" and "task.doc_stride" not in chosen and not config.has_begun:
        config.task.doc_stride = max(int(_WINDOW_STEP * config.max_length), 1)
    spec = _task_spec(config)
    if not config.has_begun:
        _check_task_keys(config, spec, chosen)
    trials = {}
    for values in itertools.product(*grid.values()):
        own = copy.deepcopy(config)
        own.update(dict(zip(grid, values, strict=True)))
        trial = _trial(keys.mark_as_shipped(own, except_for=chosen))
        trials[trial.name] = trial  # A value that is listed twice runs once.
    varied = {key for key, grid_key in _GRIDS.items() if config.sweep[grid_key]}
    inherited = {f"task.{name}" for name in spec.task.inherited_keys if name in config.task} | {"head.mean_layer"}
    unset_inherited = set() if config.has_begun else inherited - chosen  # An empty one that the user gave means none.
    return Sweep(
        spec,
        tuple(trials.values()),
        unset=frozenset((stand_ins.keys() | unset_inherited) - worked_out.keys() - varied),
        with_values=functools.partial(_sweep_with, given),
        must_learn=not spec.glue and chosen.isdisjoint({"steps", "epochs", "sweep.epochs"}),
    )


def _task_spec(config: ConfigDict) -> TaskSpec:
    if not config.init:
        raise UserError("init is empty. Name the model to fine-tune with --config.init=MODEL.")
    if config.folds == 1:
        raise UserError("folds=1 leaves nothing to train on. Use 2 or more, or 0 to hold out a dev set.")
    task = tasks.find(config.task.kind)
    settings = from_fields(task.settings_class, config.task, max_length=config.max_length)
    return TaskSpec(
        task=task.variant(settings),
        data=from_fields(ReadOptions, config.data),
        settings=settings,
        glue=config.task.glue,
        tune_threshold=config.task.tune_threshold,
        score_overlap=config.task.score_overlap,
        standardize_scores=config.task.standardize_scores,
        metric=config.task.metric,
        class_weights=config.class_weights,
        init=config.init,
        lowercase=config.data.lowercase,
        strip_accents=config.data.strip_accents,
        model=common.model_keys(config),
        head=from_fields(HeadOptions, config.head),
        fit_head=config.fit_head,
        folds=config.folds,
        calibrate=config.calibrate,
        baselines=config.baselines,
        teacher=config.teacher,
        has_begun=config.has_begun,
    )


def _check_task_keys(config: ConfigDict, spec: TaskSpec, chosen: set[str]) -> None:
    """Refuses a `task.*` key that the user set and that the task does not use."""
    idle = spec.settings.idle_fields()
    used = {*_KEYS_OF_EVERY_TASK, *dataclasses.asdict(spec.settings)} - idle.keys()
    for name, value in config.task.items():
        if name not in used and f"task.{name}" in chosen and value is not False:
            context = f"without {idle[name]}" if name in idle else f"to task.kind={spec.task.kind}"
            raise UserError(f"task.{name}={value} means nothing {context}. Leave it unset.")


def _trial(config: ConfigDict) -> Trial:
    run = common.run_settings(config)
    optimizer = dataclasses.replace(run.optimizer, layer_decay=config.layer_decay)
    if config.layer_decay < 1 and config.head.freeze_encoder:
        raise UserError(
            "layer_decay slows the encoder's layers, and with head.freeze_encoder they do not learn at all."
        )
    recorded = begun.to_store(config)
    if config.keep_best:  # A resumed run is otherwise free to change this key, but here it decides the result.
        recorded["eval_every under keep_best"] = config.eval_every
    return Trial(
        learning_rate=config.learning_rate,
        batch_size=config.batch_size,
        epochs=config.epochs,
        steps=config.steps,
        schedule=Schedule(config.warmup, config.decay, config.cooldown),
        pack=config.data.pack,
        keep_best=config.keep_best,
        run=dataclasses.replace(run, optimizer=optimizer),
        recorded=recorded,
    )


def _grid_values(config: ConfigDict, key: str) -> Sequence[Any]:
    """The values that a sweep tries for one key."""
    grid_key = f"sweep.{_GRIDS[key]}"
    values = config.sweep[_GRIDS[key]]
    if not values or _rank(config, key) > _rank(config, grid_key):
        return (config[key],)
    is_whole = key == "batch_size"
    if not all(isinstance(value, int if is_whole else int | float) and 0 < value < 1e9 for value in values):
        numbers = "whole numbers" if is_whole else "numbers"
        raise UserError(f"{grid_key}={values} must be positive {numbers}, with commas between.")
    if key in keys.chosen_by_user(config) and config[key] not in values:
        log.warning("%s=%s is not used, since %s=%s lists the values to try.", key, config[key], grid_key, values)
    return values


def _rank(config: ConfigDict, key: str) -> int:
    """A flag outranks the user's config file, and that outranks a shipped config."""
    if key in config.flags:
        return 2
    return 1 if key in keys.chosen_by_user(config) else 0


def _seeds(config: ConfigDict) -> list[int]:
    if config.sweep.restarts < 1:
        raise UserError(f"sweep.restarts={config.sweep.restarts} counts the runs of each setting, so it is at least 1.")
    return [(config.seed + restart) % 2**32 for restart in range(config.sweep.restarts)]


def _for_glue_task(config: ConfigDict, name: str) -> ConfigDict:
    """`config`, with one task's own `task.*` and `data.*` keys wherever the user has not set them."""
    own = stock(f"finetune/{name}.py")
    chosen = keys.chosen_by_user(config)
    merged = copy.deepcopy(config)
    merged.update({key: own[key] for key in PAPERS_VALUES if config[key] is None})
    keys.mark_as_shipped(merged, except_for=chosen)
    for section in ("task", "data"):
        merged[section].update({key: value for key, value in own[section].items() if f"{section}.{key}" not in chosen})
    dataset, at, data_dir = config.data.path.partition("@")
    if dataset.startswith("tfds:"):
        merged.data.path = f"{dataset}/{name}{at}{data_dir}"
    else:
        merged.data.path = f"{config.data.path}/{own.task.glue}"
    merged.sweep.glue_tasks = ()
    return merged
