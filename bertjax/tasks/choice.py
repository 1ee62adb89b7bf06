"""Multiple choice, as in SWAG: each choice is paired with the text and scored, and the scores share a softmax."""

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data import tables
from bertjax.data.labelled import labels as labelling
from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.row import Row, as_list, as_text
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError
from bertjax.model.config import Head
from bertjax.system import progress
from bertjax.tasks import linear, outcomes, tf_idf
from bertjax.tasks.batches import Item
from bertjax.tasks.linear import LinearHeadTask
from bertjax.tasks.metrics import softmax
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Guess, Predictor, Setup, plain, report_truncation
from bertjax.text.examples import Example

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

_INPUT_COLUMNS = ReadOptions(text="text,sent1,context", text_pair="sent2", label="")  # What `predict` reads.


class Choices(NamedTuple):
    text: str
    choices: tuple[str, ...]
    label: int | None = None  # The right choice, from 0.
    where: str = ""


class MultipleChoice(LinearHeadTask[Choices]):
    kind = "choice"
    name = "choose"
    unset_keys = ()
    parts = ("classifier",)
    input_columns = InputColumns(other_first_fields="sent1,context")
    result_columns = {"label": ResultColumn("predicted_label"), "probabilities": ResultColumn(element=float)}

    def read(self, source: TableSource, data: ReadOptions) -> list[Choices]:
        return [_from_row(row, data, number) for number, row in enumerate(tables.read(source, data))]

    def find_labels(self, splits: Mapping[str, Sequence[Choices]], data: ReadOptions) -> tuple[str, ...]:
        first = splits["train"][0]
        for case in splits["train"]:
            if len(case.choices) != len(first.choices):
                raise UserError(
                    f"{case.where}, has {len(case.choices)} choices, and {first.where}, has {len(first.choices)}. "
                    "Every training example needs the same number."
                )
        return ()

    def split_key(self, case: Choices) -> Hashable:
        """The order of the choices hides no repeat."""
        return plain(case.text), tuple(sorted(map(plain, case.choices)))

    def items(self, cases: Sequence[Choices], setup: Setup) -> list[Item]:
        items = [Item(_examples(case, setup), case.label) for case in progress.logged(cases, "Tokenising", len(cases))]
        report_truncation(items, setup)
        return items

    def head(self, labels: Sequence[str]) -> Head:
        return Head(size=1, pools=True)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.training.loss import cross_entropy

        by_item = logits.reshape(*batch["labels"].shape, -1)  # [rows, items, choices]
        return cross_entropy(by_item, batch["labels"], batch["weights"])

    def outputs(self, cases: Sequence[Choices], predictor: Predictor) -> np.ndarray:
        return np.stack(predictor.logits([example for case in cases for example in _examples(case, predictor.setup)]))

    def targets(self, cases: Sequence[Choices], setup: Setup) -> np.ndarray:
        """To a linear model, each choice is right or wrong on its own."""
        return np.array([[place == case.label] for case in cases for place in range(len(case.choices))])

    def from_logits(self, cases: Sequence[Choices], members: Sequence[np.ndarray], setup: Setup) -> list[Prediction]:
        boundaries = np.cumsum([len(case.choices) for case in cases])[:-1]
        means = [softmax(scores).mean(axis=0) for scores in np.split(np.array(members)[..., 0], boundaries, axis=1)]
        return [
            {"label": int(mean.argmax()), "probabilities": mean.tolist(), "margin": float(linear.margins(mean))}
            for mean in means
        ]

    def predict(self, cases: Sequence[Choices], predictors: Sequence[Predictor]) -> list[Prediction]:
        return self.from_logits(cases, [self.outputs(cases, each) for each in predictors], predictors[0].setup)

    def tf_idf(self, cases: Sequence[Choices], setup: Setup) -> Callable[[Sequence[Choices]], Any]:
        """The choices alone, whose wording often gives the right one away."""
        features = tf_idf.of_texts([choice for case in cases for choice in case.choices], outputs=1)
        return lambda others: features([choice for case in others for choice in case.choices])

    def size(self, case: Choices) -> float:
        return len(case.choices)

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("accuracy",)

    def compare(
        self, cases: Sequence[Choices], found: Sequence[Prediction], labels: Sequence[str]
    ) -> outcomes.Outcomes:
        return outcomes.ChosenOptions(
            gold=[case.label for case in cases],
            predicted=[prediction["label"] for prediction in found],
            choices=[case.choices for case in cases],
            confidences=[max(prediction["probabilities"]) for prediction in found],
        )

    def guess(self, cases: Sequence[Choices], labels: Sequence[str]) -> Guess:
        ((commonest, _),) = collections.Counter(case.label for case in cases).most_common(1)
        prediction = {"label": commonest, "probabilities": [1.0]}
        return Guess(f"always taking choice {commonest}", "accuracy", lambda _: prediction)

    def parse(self, given: Input) -> Choices:
        try:
            return _from_row(tables.row_of(given.where, dict(given.fields)), _INPUT_COLUMNS)
        except UserError as error:
            form = '{"text": "...", "choices": ["...", "..."]}'
            raise UserError(f"{given.where} should be JSON like {form}.") from error

    def input_texts(self, parsed: Choices) -> list[str]:
        return [parsed.text, max(parsed.choices, key=len)]


def _examples(case: Choices, setup: Setup) -> tuple[Example, ...]:
    return tuple(setup.example(case.text, choice) for choice in case.choices)


def _from_row(row: Row, data: ReadOptions, number: int = 0) -> Choices:
    """Returns a row's question. `data.text_pair`, if the row has it, is how every choice begins."""
    choices = _choices(row, data.choices)
    label = row.get(data.label)
    if not choices and (gold := row.get("gold-ending")) is not None:
        # SWAG's "full" layout. The right ending moves round, so that a model that always picks one place gains nothing.
        choices = _choices(row, "distractor-")[:3]
        label = number % (len(choices) + 1)
        choices.insert(label, gold)
    if len(choices) < 2 or not all(isinstance(choice, str) for choice in choices):
        raise UserError(
            f"{row.where}, needs two or more texts to choose from, as a list or in numbered columns called "
            f"{' or '.join(names(data.choices))}. Name others with --config.data.choices=NAME."
        )
    label = _label(label, len(choices), row.where)
    beginning = str(row.get(data.text_pair) or "").strip()
    endings = tuple(f"{beginning} {choice.strip()}".strip() for choice in choices)
    return Choices(row.text(data.text, "data.text").strip(), endings, label, row.where)


def _label(value: Any, count: int, where: str) -> int | None:
    number = getattr(value, "number", value)  # TFDS gives a `ClassLabel`.
    written = re.sub(r"[.,]0+$", "", str(number).strip())
    if written in ("None", "", "-1") or labelling.is_missing(written):
        return None
    if written.isdecimal() and int(written) < count:
        return int(written)
    raise UserError(f"{where}, has the label {value!r}. It should be a number from 0 to {count - 1}.")


def _choices(row: Row, columns: str) -> list[str]:
    if (listed := as_list(row.get(columns))) is not None:
        return list(listed)
    for name in names(columns):
        found: list[Any] = []
        for index in itertools.count():
            spellings = f"{name}{index},{name} {index}"
            if row.has(spellings):
                cell = row.get(spellings)
                found.append(cell if isinstance(cell, list | dict) else as_text(cell))  # A workbook's 42 is a number.
            elif index > 0:  # The numbers may start at 0 or at 1.
                break
        while found and found[-1] == "":  # A table is as wide as its longest question.
            found.pop()
        if found:
            return found
    return []
