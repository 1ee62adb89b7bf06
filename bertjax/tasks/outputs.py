"""The prediction files of a fine-tuning run."""

import json
from collections.abc import Sequence
from typing import Any

from bertjax.system import files
from bertjax.tasks import span
from bertjax.tasks.base import Prediction

SUBMISSION = "submission"

_MNLI_FILES = {"test": "MNLI-m", "test_mismatched": "MNLI-mm", "diagnostic": "AX"}


def write(
    folder: files.Path, kind: str, split: str, examples: Sequence[Any], predictions: Sequence[Prediction]
) -> None:
    if kind == "span":
        for name, content in span.original_files(examples, predictions).items():
            files.write_text(folder / (name if split == "dev" else f"{split}_{name}"), json.dumps(content, indent=2))
    else:
        lines = "".join(json.dumps(prediction) + "\n" for prediction in predictions)
        files.write_text(folder / f"{split}_predictions.jsonl", lines)


def write_submission(folder: files.Path, glue_name: str, split: str, predictions: Sequence[Prediction]) -> None:
    """The file that GLUE's server wants for this split, if it wants one."""
    if name := (_MNLI_FILES if glue_name == "MNLI" else {"test": glue_name}).get(split):
        # The server refuses a similarity outside 0 to 5.
        values = (p["label"] if "label" in p else f"{min(max(p['score'], 0), 5):.3f}" for p in predictions)
        lines = "".join(f"{index}\t{value}\n" for index, value in enumerate(values))
        files.write_text(folder / SUBMISSION / f"{name}.tsv", "index\tprediction\n" + lines)
