"""The config keys of fine-tuning, and their defaults. docs/fine-tuning.md explains each."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bertjax.config import common_defaults
from bertjax.data.labelled.sources import Data
from bertjax.model.head_config import Head
from bertjax.tasks.base import Settings


def defaults(kind: str = "classification", metric: str = "", glue: str = "", **data: Any) -> ConfigDict:
    """The paper's settings for GLUE. `metric` chooses a sweep's best run, and `data` sets the `data.*` keys."""
    config = common_defaults()
    settings = dataclasses.asdict(Settings())
    config.update(
        init="google-bert/bert-base-uncased",
        batch_size=32,
        learning_rate=2e-5,
        warmup=0.1,
        epochs=3.0,
        steps=placeholder(int),  # In place of `epochs`.
        max_length=settings.pop("max_length"),
        eval_every=0,
        keep_checkpoints=1,
        task=ConfigDict({"kind": kind, "metric": metric, "glue": glue, "tune_threshold": False, **settings}),
        head=ConfigDict(dataclasses.asdict(Head()) | {"pooling": "auto"}),
        sweep=ConfigDict({"learning_rates": (), "batch_sizes": (), "epochs": (), "restarts": 1, "glue_tasks": ()}),
    )
    # Without bias correction Adam's steps are up to six times too long for the whole of a short run.
    config.optimizer.name = "adamw"
    config.data.update(dataclasses.asdict(Data(**data)))
    return config.lock()
