"""One class, or one score, for a sentence or a pair. A model with a single label predicts a score."""

import logging
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.labelled import tables
from bertjax.data.labelled.sources import Data, Source, names
from bertjax.data.labelled.task_datasets import ClassLabel
from bertjax.errors import UserError, some
from bertjax.tasks import base, metrics
from bertjax.tasks.base import Item, Model, Prediction, Setup, Tokens

SCORE = "score"  # As the only entry of `data.labels`, this asks for a regression.
MAX_CLASSES = 10_000

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

log = logging.getLogger(__name__)


class Example(NamedTuple):
    text: str
    text_pair: str | None = None
    label: str | float | None = None
    where: str = ""


def read(source: Source, data: Data) -> list[Example]:
    known = names(data.labels)
    examples = [
        Example(
            row.text(data.text, "data.text").strip(),
            row.text(data.text_pair, "data.text_pair").strip() if data.text_pair else None,
            _label(row.get(data.label), known, row.where),
            row.where,
        )
        for row in tables.read(source, data)
    ]
    if examples and not any(example.text for example in examples):
        raise UserError(f"The column {data.text!r} of {source} is empty. Name another with --config.data.text=NAME.")
    if empty := [example.where for example in examples if "" in (example.text, example.text_pair)]:
        log.warning(
            "%d example(s) have an empty text, and are used as they are. The first is %s.", len(empty), empty[0]
        )
    # Published test sets fill the label column with -1.
    if "-1" not in known and all(example.label in ("-1", "-1.0") for example in examples):
        return [example._replace(label=None) for example in examples]
    return _with_scores(examples, data) if len(known) == 1 else examples


def find_labels(splits: Mapping[str, Sequence[Example]], data: Data) -> tuple[str, ...]:
    labels = names(data.labels)
    if len(labels) == 1:
        return tuple(labels)
    if len(set(labels)) < len(labels):
        raise UserError(f"data.labels={data.labels} names a class twice.")
    origin = "data.labels" if labels else "the training set's labels"
    labels = labels or _classes(splits["train"])
    known = {None, *labels}
    if unknown := [example for examples in splits.values() for example in examples if example.label not in known]:
        raise UserError(
            f"{unknown[0].where}, has the label {unknown[0].label!r}, which is not among {origin} ({some(labels)}). "
            f"{len(unknown):,} example(s) have such a label. Correct them, or list every class in data.labels."
        )
    return tuple(labels)


def items(examples: Sequence[Example], setup: Setup) -> list[Item]:
    classes: dict[Any, int] = {label: index for index, label in enumerate(setup.labels)}
    encoded = [base.encode(setup, example.text, example.text_pair) for example in examples]
    base.report_truncation([was_cut for _, was_cut in encoded], setup)
    return [
        Item((tokens,), example.label if len(classes) == 1 else classes[example.label])
        for example, (tokens, _) in zip(examples, encoded, strict=True)
    ]


def predict(examples: Sequence[Example], models: Sequence[Model]) -> list[Prediction]:
    labels = models[0].setup.labels
    logits = [np.stack(model.logits(_inputs(examples, model.setup))) for model in models]
    if len(labels) == 1:
        return [{"score": score} for score in np.mean(logits, 0)[:, 0].tolist()]
    each = [base.softmax(own)[:, base.label_order(model, labels)] for model, own in zip(models, logits, strict=True)]
    return [
        {"label": labels[row.argmax()], "probabilities": dict(zip(labels, row.tolist(), strict=True))}
        for row in np.mean(each, 0)
    ]


def score(examples: Sequence[Example], predictions: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
    gold: list[Any] = [example.label for example in examples]
    if len(labels) == 1:
        return metrics.regression(gold, [prediction["score"] for prediction in predictions])
    classes = {label: index for index, label in enumerate(labels)}
    predicted = [classes[prediction["label"]] for prediction in predictions]
    return metrics.classification([classes[label] for label in gold], predicted, len(labels))


def _inputs(examples: Sequence[Example], setup: Setup) -> list[Tokens]:
    return [base.encode(setup, example.text, example.text_pair)[0] for example in examples]


def _label(value: Any, known: Sequence[str], where: str) -> str | None:
    if isinstance(value, ClassLabel):
        return str(value.number) if str(value.number) in known and value.name not in known else value.name
    if isinstance(value, list | dict):
        raise UserError(f"{where}, has a {type(value).__name__} for a label. Each example takes one class or score.")
    label = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if len(known) != 1 and label not in known and (whole := _WHOLE_NUMBER.fullmatch(label)):
        return whole.group(1)  # Data frames write the class 1 as 1.0.
    return label or None


def _with_scores(examples: list[Example], data: Data) -> list[Example]:
    written = [str(example.label) for example in examples if example.label is not None]
    has_points = any("." in text for text in written)
    # A comma is a decimal one when some score in the file cannot be read in any other way.
    is_decimal = data.decimal_comma or (
        not has_points and any("," in text and not _THOUSANDS.fullmatch(text) for text in written)
    )

    def number(example: Example) -> float:
        text = str(example.label)
        if _THOUSANDS.fullmatch(text) and not is_decimal:
            raise UserError(
                f"{example.where}, has the score {text!r}, whose comma may mark decimals or thousands. "
                "Remove thousands separators, or set --config.data.decimal_comma=True."
            )
        try:
            value = float(text.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{example.where}, has the score {text!r}, which is not a number.")
        return value

    if written and examples[-1].text.casefold().rstrip(":") in ("total", "sum", "average", "mean"):
        raise UserError(f"{examples[-1].where}, looks like a spreadsheet's summary row. Delete it, or move it up.")
    return [example if example.label is None else example._replace(label=number(example)) for example in examples]


def _classes(examples: Sequence[Example]) -> list[str]:
    """The labels that occur, in numerical or else alphabetical order."""
    spellings: dict[str, str] = {}
    for example in examples:
        label = str(example.label)
        lookalike = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(lookalike, label)) != label:
            raise UserError(
                f"{example.where}, has the label {label!r}, and an earlier row has {other!r}. "
                "Spell them alike or, if they are two classes, list every class in data.labels."
            )
    labels = sorted(spellings.values())
    if len(labels) == 1:
        raise UserError(f"Every training example has the label {labels[0]!r}. Check the column named by data.label.")
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
    if fractions or len(labels) > MAX_CLASSES or len(labels) == len(examples) > 20:
        raise UserError(
            f"The training set has {len(labels):,} different labels ({some(labels, 5)}), which do not look like "
            f"classes. To predict a number, set --config.data.labels={SCORE}. Otherwise check the column named by "
            "data.label, or list every class in data.labels."
        )
    return sorted(labels, key=int) if all(re.fullmatch(r"-?\d+", label) for label in labels) else labels
