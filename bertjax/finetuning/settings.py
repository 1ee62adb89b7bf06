"""The checked values of a fine-tuning config. docs/config.md explains each key."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.model.config import HeadOptions
from bertjax.system import files, hosts
from bertjax.tasks.task import Task, TaskSettings
from bertjax.training.optimizer import Schedule
from bertjax.training.settings import ModelKeys, RunSettings
from bertjax.training.workdir import Workdir

TRIALS = "trials"  # The folder, in a sweep's workdir, that has each trial's.

# The first start by a later release rewrites config.json, which is what showed who began the sweep.
_FIRST_RELEASE_MARKER = "begun_by_first_release.txt"
_EXPLANATION = (
    "An earlier release of bertjax began this sweep, and let the shipped config's grid and task keys outrank those of "
    "the config file. It goes on so, to keep its trials and its best model. To use the file's values, give them as "
    "flags or choose another --workdir."
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What all the trials of a sweep share: a task, its data and the model to start from."""

    task: Task
    data: ReadOptions
    settings: TaskSettings
    glue: str  # GLUE's name for the task, or empty.
    tune_threshold: bool
    score_overlap: bool  # Whether examples that repeat a training example count in the scores.
    standardize_scores: bool  # For a regression.
    metric: str  # Chooses the best trial, and the best step of one. Empty is the task's first.
    class_weights: str  # As written. `unset_keys.class_weights` needs the data to make numbers of it.

    init: str
    lowercase: bool | None
    strip_accents: bool | None
    model: ModelKeys
    head: HeadOptions
    fit_head: bool = False  # Whether the head starts as a linear model that was fitted to the frozen encoder.
    folds: int = 0
    calibrate: bool = False
    baselines: bool = False
    teacher: str = ""
    has_begun: bool = False  # If so, its values are those that it began with, and none is to be worked out again.

    @property
    def only_fits(self) -> bool:
        """Whether nothing is left to train once the head is fitted."""
        return self.fit_head and self.head.freeze_encoder

    def chosen_metric(self, labels: Sequence[str]) -> str:
        allowed = self.task.metrics(labels)
        if self.metric not in ("", *allowed):
            raise UserError(f"task.metric={self.metric!r} is not one of this task's: {', '.join(allowed)}.")
        return self.metric or allowed[0]


@dataclasses.dataclass(frozen=True)
class Trial:
    learning_rate: float
    batch_size: int
    epochs: float
    steps: int | None  # In place of `epochs`.
    schedule: Schedule
    pack: bool
    keep_best: bool
    run: RunSettings
    recorded: Mapping[str, Any]  # Its config as plain data: only for the workdir, to tell this run from another.

    @property
    def setting(self) -> str:
        """What it shares with the trials that differ from it only in their seed."""
        return f"rate{self.learning_rate:g}-batch{self.batch_size}-epochs{self.epochs:g}"

    @property
    def name(self) -> str:
        return f"{self.setting}-seed{self.run.seed}"


@dataclasses.dataclass(frozen=True)
class Sweep:
    """An ordinary run is a sweep of one trial."""

    spec: TaskSpec
    trials: tuple[Trial, ...]
    unset: frozenset[str]  # The keys that are still to be worked out. Their present values only stand in.
    with_values: "Callable[[Mapping[str, Any]], Sweep]"  # The same config, with these values by dotted key.
    must_learn: bool  # Whether the command fails if the model learns nothing. A short trial run need not learn.
    as_first_released: "Callable[[], Sweep | Glue] | None" = None  # The same config, as the first release read it.


@dataclasses.dataclass(frozen=True)
class Glue:
    sweeps: Mapping[str, Sweep]  # By the name of each task's config.
    as_first_released: "Callable[[], Sweep | Glue] | None" = None


def as_the_first_release_began_it(plan: Sweep | Glue, folder: files.Path) -> Sweep | Glue:
    """Returns the plan that the sweep in `folder` follows, which is `plan` unless the first release began it.

    That release let a shipped config's grid and task keys outrank the user's config file. Read in today's way, the same
    command would train other trials, and put their model and scores in the place of the finished sweep's.
    """
    if plan.as_first_released is None or not hosts.first(lambda: _began_there(plan, folder)):
        return plan
    earlier = plan.as_first_released()
    if _configs(earlier) == _configs(plan):
        return plan
    hosts.first(lambda: files.write_text(folder / _FIRST_RELEASE_MARKER, _EXPLANATION + "\n"))
    log.warning("%s: %s", folder, _EXPLANATION)
    return earlier


def _began_there(plan: Sweep | Glue, folder: files.Path) -> bool:
    if (folder / _FIRST_RELEASE_MARKER).exists():
        return True
    for path in [folder / task for task in plan.sweeps] if isinstance(plan, Glue) else [folder]:
        place = Workdir(path)
        has_work = place.has_progress() or (path / TRIALS).exists()
        if has_work and "sweep" in (place.stored_config() or {}):  # Later releases do not store the grid.
            return True
    return False


def _configs(plan: Sweep | Glue) -> list[Mapping[str, Any]]:
    sweeps = plan.sweeps.values() if isinstance(plan, Glue) else [plan]
    return [trial.recorded for sweep in sweeps for trial in sweep.trials]
