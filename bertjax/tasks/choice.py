"""Multiple choice, as in SWAG: each choice is paired with the text and scored, and the scores share a softmax."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.labelled import tables
from bertjax.data.labelled.sources import Data, Source, names
from bertjax.errors import UserError
from bertjax.tasks import base
from bertjax.tasks.base import Item, Model, Prediction, Setup, Tokens


class Example(NamedTuple):
    text: str
    choices: tuple[str, ...]
    label: int | None = None  # The right choice, from 0.
    where: str = ""


def read(source: Source, data: Data) -> list[Example]:
    return [from_row(row, data, number) for number, row in enumerate(tables.read(source, data))]


def from_row(row: tables.Row, data: Data, number: int = 0) -> Example:
    """`data.text_pair`, if the row has it, is how every choice begins."""
    choices, label = _choices(row, data.choices), row.get(data.label)
    if not choices and (gold := row.get("gold-ending")) is not None:
        # SWAG's "full" layout. The right ending moves round, so that a model that always picks one place gains nothing.
        choices = _choices(row, "distractor-")[:3]
        choices.insert(label := number % (len(choices) + 1), gold)
    if len(choices) < 2 or not all(isinstance(choice, str) for choice in choices):
        raise UserError(
            f"{row.where}, needs two or more texts to choose from, as a list or in numbered columns called "
            f"{' or '.join(names(data.choices))}. Name others with --config.data.choices=NAME."
        )
    written = re.sub(r"[.,]0+$", "", str(getattr(label, "number", label)).strip())
    if written in ("None", "", "-1"):
        label = None
    elif written.isdecimal() and int(written) < len(choices):
        label = int(written)
    else:
        raise UserError(f"{row.where}, has the label {label!r}. It should be a number from 0 to {len(choices) - 1}.")
    beginning = str(row.get(data.text_pair) or "").strip()
    endings = tuple(f"{beginning} {choice.strip()}".strip() for choice in choices)
    return Example(row.text(data.text, "data.text").strip(), endings, label, row.where)


def find_labels(splits: Mapping[str, Sequence[Example]], data: Data) -> tuple[str, ...]:
    first = splits["train"][0]
    for example in splits["train"]:
        if len(example.choices) != len(first.choices):
            raise UserError(
                f"{example.where}, has {len(example.choices)} choices, and {first.where}, has {len(first.choices)}. "
                "Every training example needs the same number."
            )
    return ()


def items(examples: Sequence[Example], setup: Setup) -> list[Item]:
    encoded = [_encode(example, setup) for example in examples]
    base.report_truncation([was_cut for choices in encoded for _, was_cut in choices], setup)
    return [
        Item(tuple(tokens for tokens, _ in choices), example.label)
        for example, choices in zip(examples, encoded, strict=True)
    ]


def predict(examples: Sequence[Example], models: Sequence[Model]) -> list[Prediction]:
    ends = np.cumsum([len(example.choices) for example in examples])[:-1]
    each = []
    for model in models:
        logits = model.logits([tokens for example in examples for tokens, _ in _encode(example, model.setup)])
        each.append([base.softmax(scores) for scores in np.split(np.concatenate(logits), ends)])
    means = (np.mean(probabilities, 0) for probabilities in zip(*each, strict=True))
    return [{"label": int(mean.argmax()), "probabilities": mean.tolist()} for mean in means]


def score(examples: Sequence[Example], predictions: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
    right = [example.label == prediction["label"] for example, prediction in zip(examples, predictions, strict=True)]
    return {"accuracy": sum(right) / len(right)}


def _encode(example: Example, setup: Setup) -> list[tuple[Tokens, bool]]:
    return [base.encode(setup, example.text, choice) for choice in example.choices]


def _choices(row: tables.Row, columns: str) -> list[str]:
    if isinstance(listed := row.get(columns), list):
        return list(listed)
    for name in names(columns):
        cells = (row.get(f"{name}{index},{name} {index}") for index in itertools.count())
        first = next(cells)  # The numbers may start at 0 or at 1.
        found = [first] * (first is not None) + list(itertools.takewhile(lambda cell: cell is not None, cells))
        while found and found[-1] == "":  # A table is as wide as its longest question.
            found.pop()
        if found:
            return found
    return []
