"""The checked values of a fine-tuning config. docs/fine-tuning.md explains each key."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.data.labelled.sources import Data
from bertjax.model.head_config import Head
from bertjax.tasks import table
from bertjax.tasks.task import Settings, Task
from bertjax.training.optimizer import Schedule
from bertjax.training.settings import ModelKeys, RunSettings


@dataclasses.dataclass(frozen=True)
class Problem:
    """What all the trials of a sweep share: a task, its data and the model to start from."""

    kind: str
    data: Data
    settings: Settings
    glue: str  # GLUE's name for the task, or empty.
    tune_threshold: bool

    init: str
    lowercase: bool | None
    strip_accents: bool | None
    model: ModelKeys
    head: Head
    auto_pooling: bool  # Whether the kind of encoder decides, in place of `head.pooling`.

    @property
    def task(self) -> Task:
        return table.find(self.kind)


@dataclasses.dataclass(frozen=True)
class Trial:
    learning_rate: float
    batch_size: int
    epochs: float
    steps: int | None  # In place of `epochs`.
    schedule: Schedule
    pack: bool
    run: RunSettings
    recorded: Mapping[str, Any]  # Its config as plain data: only for the workdir, to tell this run from another.

    @property
    def name(self) -> str:
        return f"rate{self.learning_rate:g}-batch{self.batch_size}-epochs{self.epochs:g}-seed{self.run.seed}"


@dataclasses.dataclass(frozen=True)
class Sweep:
    """An ordinary run is a sweep of one trial."""

    problem: Problem
    trials: tuple[Trial, ...]
    metric: str  # Empty is the task's first.


@dataclasses.dataclass(frozen=True)
class Glue:
    sweeps: Mapping[str, Sweep]  # By the name of each task's config.
