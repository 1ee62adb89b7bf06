"""The tasks that transformers has classes for, in every family, and their labels in config.json.

A regression trains on standardised scores, and its saved model has their scale folded into the output layer. A new
output layer starts near 0 and Adam moves it slowly, so it would never reach prices or years. Once folded, the model
gives scores on the labels' own scale in any library.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bertjax.interop.bundle import SavedTask
from bertjax.interop.config_fields import Fields

_MULTI_LABEL = "multi_label_classification"  # One of transformers' values of `problem_type`.
SCALE_KEY = "score_scale"  # In a task's settings, as [mean, deviation].
_PART = "classifier"


@dataclasses.dataclass(frozen=True)
class TaskClass:
    ending: str  # Of the class's name, after the family's stem.
    part: str  # The part of our parameters that is its output layer.
    pools: bool  # Whether it reads one vector for a whole example, or else one for each token.
    has_labels: bool


# By `SavedTask.kind`. A task that is not here needs nothing here: it is stored under our own names.
TASK_CLASSES = {
    "classification": TaskClass("ForSequenceClassification", "classifier", pools=True, has_labels=True),
    "span": TaskClass("ForQuestionAnswering", "span", pools=False, has_labels=False),
    "choice": TaskClass("ForMultipleChoice", "classifier", pools=True, has_labels=False),
    "tagging": TaskClass("ForTokenClassification", "classifier", pools=False, has_labels=True),
}
OUTPUT_PARTS = frozenset(task_class.part for task_class in TASK_CLASSES.values())


def output_part(task: SavedTask | None) -> str | None:
    """The part that must hold a task's output layer. None without a task, or if transformers has no class for it."""
    if task is None or task.kind not in TASK_CLASSES:
        return None
    return TASK_CLASSES[task.kind].part


def classifier_outputs(task: SavedTask | None) -> int:
    if task is None or task.kind == "choice":  # Each choice gets one score.
        return 1
    return len(task.labels)


def read_kind(fields: Fields) -> str | None:
    """The kind of task that the config's class does, if it does one."""
    class_name, *_ = fields.get("architectures") or [""]
    for kind, task_class in TASK_CLASSES.items():
        if class_name.endswith(task_class.ending):
            return kind
    return None


def read_labels(fields: Fields) -> tuple[str, ...]:
    by_id = fields.get("id2label")
    if not by_id:  # transformers leaves its default labels out of the file.
        return tuple(f"LABEL_{index}" for index in range(fields.get("num_labels", 2)))
    return tuple(str(by_id[index]) for index in sorted(by_id, key=int))


def with_labels(task: SavedTask, fields: Fields) -> SavedTask | None:
    """The task with the config's labels. None if they are several scores, which no task of ours predicts."""
    labels, problem_type = read_labels(fields), fields.get("problem_type")
    task = dataclasses.replace(task, labels=labels)
    if len(labels) == 1 or problem_type is None:
        return task
    is_multi_label = problem_type == _MULTI_LABEL
    if problem_type == "regression" or (is_multi_label and task.kind != "classification"):
        return None
    if is_multi_label == task.settings.get("multi_label", False):
        return task
    return dataclasses.replace(task, settings=task.settings | {"multi_label": is_multi_label})


def write_labels(task: SavedTask) -> Fields:
    if not TASK_CLASSES[task.kind].has_labels:
        return {}
    fields: Fields = {
        "id2label": {str(index): label for index, label in enumerate(task.labels)},
        "label2id": {label: index for index, label in enumerate(task.labels)},
    }
    if task.kind == "classification":
        fields["problem_type"] = _problem_type(task)
    return fields


class Scale(NamedTuple):
    """Of the training set's scores. A score is the network's output times `deviation`, plus `mean`."""

    mean: float
    deviation: float


def stored_scale(task: SavedTask | None) -> Scale | None:
    return Scale(*task.settings[SCALE_KEY]) if task and SCALE_KEY in task.settings else None


def fold_scale(params: Mapping[str, Any], scale: Scale | None) -> dict[str, Any]:
    """Returns parameters that give scores, from those that give standardised ones."""
    if scale is None:
        return dict(params)
    layer = params[_PART]
    kernel, bias = layer["kernel"] * scale.deviation, layer["bias"] * scale.deviation + scale.mean
    return {**params, _PART: {"kernel": np.float32(kernel), "bias": np.float32(bias)}}


def unfold_scale(params: Mapping[str, Any], scale: Scale | None) -> dict[str, Any]:
    """The reverse of `fold`."""
    return fold_scale(params, scale and Scale(-scale.mean / scale.deviation, 1 / scale.deviation))


def _problem_type(task: SavedTask) -> str:
    if len(task.labels) == 1:
        return "regression"
    return _MULTI_LABEL if task.settings.get("multi_label") else "single_label_classification"
