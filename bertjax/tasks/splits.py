"""Reads all of a task's splits and checks them, before any model is loaded."""

import dataclasses
import hashlib
import json
import logging
from typing import Any

import numpy as np

from bertjax.data.labelled import sources
from bertjax.errors import UserError
from bertjax.tasks import choice, classification, span, tagging
from bertjax.tasks.base import Task

TASKS: dict[str, Task] = {"classification": classification, "span": span, "choice": choice, "tagging": tagging}
HELD_OUT = 0.1

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Splits:
    examples: dict[str, list[Any]]  # "train", "dev", and any others. In each, all have labels or none has.
    labels: tuple[str, ...]

    def fingerprint(self) -> str:
        """Of what the model learns from and is chosen by, wherever the files are and however they are written."""
        digest = hashlib.sha256(json.dumps(self.labels).encode())
        for example in (*self.examples["train"], *self.examples["dev"]):
            digest.update(json.dumps(example[: example._fields.index("where")]).encode())
        return digest.hexdigest()[:16]


def read(kind: str, data: sources.Data) -> Splits:
    if kind not in TASKS:
        raise UserError(f"task.kind={kind!r} is not one of {', '.join(TASKS)}.")
    examples = {}
    for split, source in sources.find(data).items():
        examples[split] = found = TASKS[kind].read(source, data)
        if not found:
            raise UserError(f"{source} has no examples.")
        bare = [example for example in found if example.label is None]
        if len(bare) == len(found) and split in ("train", "dev"):
            advice = f" No value was found under {data.label!r}; name the column with --config.data.label=NAME."
            raise UserError(
                f"{source} has no labels, which the {split} set needs.{advice * (kind in ('classification', 'choice'))}"
            )
        if 0 < len(bare) < len(found):
            raise UserError(
                f"{bare[0].where}, has no label ({len(bare):,} of {len(found):,} examples have none). "
                "Label or remove them, or move them to a test file of their own."
            )
        log.info("%s: %s examples%s, from %s.", split, f"{len(found):,}", " without labels" * bool(bare), source)
    labels = TASKS[kind].find_labels(examples, data)
    if "dev" not in examples:
        examples["train"], examples["dev"] = _hold_out(examples["train"])
        log.warning("There is no dev set, so %d training examples are held out as one.", len(examples["dev"]))
    return Splits(examples, labels)


def _hold_out(examples: list[Any]) -> tuple[list[Any], list[Any]]:
    """The same examples for every seed, so that runs compare."""
    if len(examples) < 2:
        raise UserError("There is one training example and no dev set. Add more, or name one in data.dev.")
    held = set(np.random.default_rng(0).permutation(len(examples))[: max(round(HELD_OUT * len(examples)), 1)].tolist())
    kept = [example for index, example in enumerate(examples) if index not in held]
    return kept, [examples[index] for index in sorted(held)]
