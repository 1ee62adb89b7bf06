"""The config keys of fine-tuning, and their defaults. docs/config.md explains each."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bertjax import tasks
from bertjax.config import keys
from bertjax.config.defaults import common_defaults
from bertjax.data.tables.source import ReadOptions
from bertjax.model.config import HeadOptions
from bertjax.tasks.span import SpanSettings
from bertjax.tasks.tagging import TaggingSettings
from bertjax.tasks.task import PAPERS_VALUES, TaskSettings
from bertjax.tasks.texts import TextSettings

_USUAL_KIND = "classification"


def defaults(kind: str = _USUAL_KIND, metric: str = "", glue: str = "", **data: Any) -> ConfigDict:
    """Returns the config of a task. `metric` chooses a sweep's best run, and `data` sets the `data.*` keys.

    The task's `unset_keys` are left for the run to work out. A task of GLUE has the paper's values for them too.
    """
    config = common_defaults()
    task = tasks.TASKS.get(kind)  # An unknown kind is refused later, since a flag may yet set another.
    settings: dict[str, Any] = {}
    # Every config has the first three's keys, so that a flag can set the kind.
    for each in (TextSettings, SpanSettings, TaggingSettings, task.settings_class if task else TaskSettings):
        settings |= dataclasses.asdict(each())
    del settings["max_length"]
    switches = {"score_overlap": bool(glue), "standardize_scores": not glue}
    config.update(
        init="google-bert/bert-base-uncased",
        batch_size=32,
        learning_rate=placeholder(float),
        warmup=0.1,
        epochs=placeholder(float),
        steps=placeholder(int),  # In place of `epochs`.
        max_length=placeholder(int),
        eval_every=0,
        keep_checkpoints=1,
        keep_best=placeholder(bool),
        fit_head=placeholder(bool),
        folds=placeholder(int),
        calibrate=placeholder(bool),
        baselines=placeholder(bool),
        teacher="",
        class_weights=placeholder(str),
        layer_decay=1.0,
        task=ConfigDict({"kind": _USUAL_KIND, "metric": "", "glue": "", **switches, **settings}),
        head=ConfigDict(dataclasses.asdict(HeadOptions()) | {"pooling": "auto"}),
        sweep=ConfigDict({"learning_rates": (), "batch_sizes": (), "epochs": (), "restarts": 1, "glue_tasks": ()}),
    )
    unset = task.unset_keys if task and not glue else ()
    config.update({key: value for key, value in PAPERS_VALUES.items() if key not in unset})
    # Without bias correction Adam's steps are up to six times too long for the whole of a short run.
    config.optimizer.name = "adamw"
    config.data.update(dataclasses.asdict(ReadOptions()))
    keys.mark_as_shipped(config.lock())

    # The arguments are the caller's own choices, so they come after the mark.
    config.task.update(kind=kind, metric=metric, glue=glue)
    config.data.update(dataclasses.asdict(ReadOptions(**data)))
    return config
