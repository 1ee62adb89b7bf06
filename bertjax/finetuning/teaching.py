"""`teacher`: a run learns a fine-tuned model's answers, on the training set and on texts that have no label.

The student sees only those answers, so the two may differ in size, family and tokenizer. On a labelled example, half of
the target is the label.
"""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.data.labelled import inputs
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError, some
from bertjax.finetuning import outputs
from bertjax.finetuning.settings import TaskSpec
from bertjax.inference.model import on_all_devices
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.system import files, progress
from bertjax.tasks import linear, predicting
from bertjax.tasks.batches import Item
from bertjax.tasks.linear import TeachableTask
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import Predictor, Setup

_LABELS_SHARE = 0.5
_TEXTS_AT_ONCE = 4096

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Teaching:
    task: TeachableTask
    teacher: Bundle
    labelled: Sequence[Any]
    unlabelled: Sequence[Any]

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        texts = json.dumps([self.task.texts_of(case) for case in self.unlabelled])
        return {
            "teacher": f"{self.teacher.tokenizer.fingerprint}-{parameters.checksum(self.teacher.params)}",
            "data.unlabelled": hashlib.sha256(texts.encode()).hexdigest()[:16],
        }

    def items(self, setup: Setup) -> list[Item]:
        """Returns the student's items. All hosts call it."""
        cases, teacher = [*self.labelled, *self.unlabelled], self._predictor()
        waiting = progress.logged(cases, "Asking the teacher", len(cases))
        chunks = predicting.in_chunks(waiting, lambda case: round(self.task.size(case)) + 1, _TEXTS_AT_ONCE)
        targets = np.concatenate([self.task.answers(chunk, teacher, setup) for chunk in chunks], dtype=np.float32)
        if not np.isfinite(targets).all():
            raise UserError("The teacher's outputs are not finite. Its weights may have diverged.")
        labels = linear.as_probabilities(self.task.targets(self.labelled, setup), targets.shape[1])
        targets[: len(labels)] += _LABELS_SHARE * (labels - targets[: len(labels)])
        return self.task.items_for(cases, targets, setup)

    def predict(self, cases: Sequence[Any]) -> list[Prediction]:
        return self.task.predict(cases, [self._predictor()])

    def _predictor(self) -> Predictor:
        """The teacher leaves the devices when this is dropped."""
        (predictor,) = self.task.predictors([on_all_devices(self.teacher)])
        return predictor


def prepare(spec: TaskSpec, data: Splits) -> Teaching | None:
    """Loads and checks a run's teacher and its unlabelled texts, if it has any."""
    task = spec.task
    if not spec.teacher:
        if spec.data.unlabelled:
            raise UserError("data.unlabelled needs a model to label it. Name a fine-tuned one with --config.teacher.")
        return None
    if not (isinstance(task, TeachableTask) and linear.has_linear_head(task)):
        raise UserError(f"teacher is for classifiers, taggers and embedders, and not {task.kind}. Leave it unset.")
    unlabelled = _read(task, spec.data, data) if spec.data.unlabelled else []
    teacher = loader.load(spec.teacher)
    _check(teacher, spec, data.labels)
    _warn_of_leak(spec, data)
    return Teaching(task, teacher, data.cases["train"], unlabelled)


def _check(teacher: Bundle, spec: TaskSpec, labels: Sequence[str]) -> None:
    saved, several = teacher.task, getattr(spec.settings, "multi_label", False)
    if saved is None or saved.kind != spec.task.kind or "classifier" not in teacher.params:
        raise UserError(f"teacher={spec.teacher} has no {spec.task.kind} head. Fine-tune it on this task first.")
    if saved.settings.get("multi_label", False) != several:
        raise UserError(f"task.multi_label={several}, and for teacher={spec.teacher} it is not. They must agree.")
    if sorted(saved.labels) != sorted(labels) and not len(saved.labels) == len(labels) == 1:
        raise UserError(
            f"teacher={spec.teacher} has the labels {some(saved.labels)}, and the data has {some(labels)}. They must "
            "be the same. If the training set lacks some, list them all in data.labels."
        )


def _read(task: TeachableTask, options: ReadOptions, data: Splits) -> list[Any]:
    """Returns the distinct texts that no split has. The student would otherwise be scored on what it had been told."""
    beside = files.path(options.path) / options.unlabelled
    is_beside = not options.path.startswith("tfds:") and files.path(options.path).is_dir() and beside.exists()
    file = str(beside) if is_beside else options.unlabelled
    if not files.path(file).exists():
        raise UserError(f"data.unlabelled={options.unlabelled} does not exist.")
    are_pairs = all(getattr(case, "text_pair", None) is not None for case in data.cases["train"])
    columns = dataclasses.replace(
        task.input_columns, first_column=options.text, second_column=options.text_pair, needs_pair=are_pairs
    )
    flags = inputs.InputOptions(encoding=options.encoding, skip_bad_rows=options.skip_bad_rows)
    with inputs.open_file(file, flags, columns) as opened:
        read = [case for case in map(task.unlabelled, opened.read()) if "".join(task.texts_of(case)).strip()]

    def key(case: Any) -> frozenset[str]:
        """The same for a sentence in words and as a text."""
        whole = ["".join(case.words)] if hasattr(case, "words") else task.texts_of(case)
        return frozenset("".join(text.casefold().split()) for text in whole)

    known = {key(case) for cases in data.cases.values() for case in cases}
    fresh = list({key(case): case for case in read if key(case) not in known}.values())
    if not fresh:
        raise UserError(f"{file} has no text that the labelled files lack. Leave data.unlabelled unset.")
    log.info(
        "%s: %d unlabelled texts, after %d repeats of any split are left out.", file, len(fresh), len(read) - len(fresh)
    )
    return fresh


def _warn_of_leak(spec: TaskSpec, data: Splits) -> None:
    run = outputs.RecordedRun.of_model(spec.teacher)
    seen = (run and outputs.read_trained_on(run.path)) or set()
    for split in filter(data.has_labels, data.evaluated):
        if count := sum(outputs.digest(spec.task, case) in seen for case in data.cases[split]):
            log.warning(
                "The teacher was trained on %d %s examples, so the %s scores are too high.", count, split, split
            )
