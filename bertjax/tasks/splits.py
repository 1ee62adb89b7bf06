"""Reads all of a task's splits and checks them, before any model is loaded."""

import dataclasses
import hashlib
import json
import logging
from typing import Any

import numpy as np

from bertjax.data.labelled import sources
from bertjax.errors import UserError
from bertjax.tasks.task import Task

HELD_OUT = 0.1

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Splits:
    cases: dict[str, list[Any]]  # "train", "dev", and any others. In each, all have labels or none has.
    labels: tuple[str, ...]

    @property
    def evaluated(self) -> list[str]:
        """The splits that get predictions, dev first."""
        return ["dev", *(split for split in self.cases if split not in ("train", "dev"))]

    def has_labels(self, split: str) -> bool:
        return self.cases[split][0].label is not None

    def fingerprint(self, *splits: str) -> str:
        """Of these splits' contents, wherever the files are and however they are written."""
        digest = hashlib.sha256(json.dumps(self.labels).encode())
        for split in splits:
            for case in self.cases[split]:
                content = case[: case._fields.index("where")]
                digest.update(json.dumps(content).encode())
        return digest.hexdigest()[:16]


def read(task: Task, data: sources.Data) -> Splits:
    cases = {split: _read_split(task, split, source, data) for split, source in sources.find(data).items()}
    labels = task.find_labels(cases, data)
    if "dev" not in cases:
        cases["train"], cases["dev"] = _hold_out(cases["train"])
        log.warning("There is no dev set, so %d training examples are held out as one.", len(cases["dev"]))
    return Splits(cases, labels)


def _read_split(task: Task, split: str, source: sources.Source, data: sources.Data) -> list[Any]:
    cases = task.read(source, data)
    if not cases:
        raise UserError(f"{source} has no examples.")
    bare = [case for case in cases if case.label is None]
    if len(bare) == len(cases) and split in ("train", "dev"):
        message = f"{source} has no labels, which the {split} set needs."
        if task.has_label_column:
            message += f" No value was found under {data.label!r}; name the column with --config.data.label=NAME."
        raise UserError(message)
    if 0 < len(bare) < len(cases):
        raise UserError(
            f"{bare[0].where}, has no label ({len(bare):,} of {len(cases):,} examples have none). "
            "Label or remove them, or move them to a test file of their own."
        )
    log.info("%s: %s examples%s, from %s.", split, f"{len(cases):,}", " without labels" if bare else "", source)
    return cases


def _hold_out(cases: list[Any]) -> tuple[list[Any], list[Any]]:
    """The same cases for every seed, so that runs compare."""
    if len(cases) < 2:
        raise UserError("There is one training example and no dev set. Add more, or name one in data.dev.")
    count = max(round(HELD_OUT * len(cases)), 1)
    held = set(np.random.default_rng(0).permutation(len(cases))[:count].tolist())
    kept = [case for index, case in enumerate(cases) if index not in held]
    return kept, [cases[index] for index in sorted(held)]
