"""One class, or one score, for a sentence or a pair. A model with a single label predicts a score."""

import logging
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data.labelled import tables
from bertjax.data.labelled.inputs import Input
from bertjax.data.labelled.sources import Data, Source, names
from bertjax.data.labelled.task_datasets import ClassLabel
from bertjax.errors import UserError, some
from bertjax.model.head_config import Output
from bertjax.tasks import metrics
from bertjax.tasks.task import Item, Prediction, Predictor, Setup, Task, report_truncation, softmax

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

SCORE = "score"  # As the only entry of `data.labels`, this asks for a regression.
MAX_CLASSES = 10_000

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

log = logging.getLogger(__name__)


class Text(NamedTuple):
    text: str
    text_pair: str | None = None
    label: str | float | None = None
    where: str = ""


class Classification(Task[Text]):
    mode = "classify"
    takes_pairs = True

    def read(self, source: Source, data: Data) -> list[Text]:
        known = names(data.labels)
        cases = [_from_row(row, data, known) for row in tables.read(source, data)]
        if cases and not any(case.text for case in cases):
            raise UserError(
                f"The column {data.text!r} of {source} is empty. Name another with --config.data.text=NAME."
            )
        if empty := [case.where for case in cases if "" in (case.text, case.text_pair)]:
            log.warning(
                "%d example(s) have an empty text, and are used as they are. The first is %s.", len(empty), empty[0]
            )
        # Published test sets fill the label column with -1.
        if "-1" not in known and all(case.label in ("-1", "-1.0") for case in cases):
            return [case._replace(label=None) for case in cases]
        return _with_scores(cases, data) if _is_regression(known) else cases

    def find_labels(self, splits: Mapping[str, Sequence[Text]], data: Data) -> tuple[str, ...]:
        labels = names(data.labels)
        if _is_regression(labels):
            return tuple(labels)
        if len(set(labels)) < len(labels):
            raise UserError(f"data.labels={data.labels} names a class twice.")
        origin = "data.labels" if labels else "the training set's labels"
        labels = labels or _classes(splits["train"])
        known = {None, *labels}
        if unknown := [case for cases in splits.values() for case in cases if case.label not in known]:
            raise UserError(
                f"{unknown[0].where}, has the label {unknown[0].label!r}, which is not among {origin} "
                f"({some(labels)}). {len(unknown):,} example(s) have such a label. Correct them, or list every class "
                "in data.labels."
            )
        return tuple(labels)

    def items(self, cases: Sequence[Text], setup: Setup) -> list[Item]:
        classes: dict[Any, int] = {label: index for index, label in enumerate(setup.labels)}
        items = []
        for case in cases:
            label = case.label if _is_regression(setup.labels) else classes[case.label]
            items.append(Item((setup.example(case.text, case.text_pair),), label))
        report_truncation(items, setup)
        return items

    def output(self, labels: Sequence[str]) -> Output:
        return Output(size=len(labels), pools=True)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.training.loss import Sum, cross_entropy

        labels, weights = batch["labels"], batch["weights"]
        if not _is_regression(setup.labels):
            return cross_entropy(logits, labels, weights)
        squared_errors = (logits[..., 0] - labels) ** 2
        return {"loss": Sum((squared_errors * weights).sum(), weights.sum())}

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        return not _is_regression(labels)

    def predict(self, cases: Sequence[Text], predictors: Sequence[Predictor]) -> list[Prediction]:
        labels = predictors[0].setup.labels
        each = []
        for predictor in predictors:
            examples = [predictor.setup.example(case.text, case.text_pair) for case in cases]
            logits = np.stack(predictor.logits(examples))
            each.append(logits if _is_regression(labels) else softmax(logits)[:, predictor.label_order(labels)])
        means = np.mean(each, axis=0)
        if _is_regression(labels):
            return [{"score": score} for score in means[:, 0].tolist()]
        return [
            {"label": labels[mean.argmax()], "probabilities": dict(zip(labels, mean.tolist(), strict=True))}
            for mean in means
        ]

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("spearman", "pearson") if _is_regression(labels) else ("accuracy", "f1", "matthews")

    def score(self, cases: Sequence[Text], found: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
        gold: list[Any] = [case.label for case in cases]
        if _is_regression(labels):
            return metrics.regression(gold, [prediction["score"] for prediction in found])
        classes = {label: index for index, label in enumerate(labels)}
        predicted = [classes[prediction["label"]] for prediction in found]
        return metrics.classification([classes[label] for label in gold], predicted, len(labels))

    def parse(self, given: Input) -> Text:
        return Text(*given.texts())

    def texts(self, parsed: Text) -> list[str]:
        return [parsed.text] if parsed.text_pair is None else [parsed.text, parsed.text_pair]


def _is_regression(labels: Sequence[str]) -> bool:
    return len(labels) == 1


def _from_row(row: tables.Row, data: Data, known: Sequence[str]) -> Text:
    text = row.text(data.text, "data.text").strip()
    text_pair = row.text(data.text_pair, "data.text_pair").strip() if data.text_pair else None
    return Text(text, text_pair, _label(row.get(data.label), known, row.where), row.where)


def _label(value: Any, known: Sequence[str], where: str) -> str | None:
    if isinstance(value, ClassLabel):
        return str(value.number) if str(value.number) in known and value.name not in known else value.name
    if isinstance(value, list | dict):
        raise UserError(f"{where}, has a {type(value).__name__} for a label. Each example takes one class or score.")
    label = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if not _is_regression(known) and label not in known and (whole := _WHOLE_NUMBER.fullmatch(label)):
        return whole.group(1)  # Data frames write the class 1 as 1.0.
    return label or None


def _with_scores(cases: list[Text], data: Data) -> list[Text]:
    written = [str(case.label) for case in cases if case.label is not None]
    has_points = any("." in text for text in written)
    # A comma is a decimal one when some score in the file cannot be read in any other way.
    is_decimal = data.decimal_comma or (
        not has_points and any("," in text and not _THOUSANDS.fullmatch(text) for text in written)
    )

    def number(case: Text) -> float:
        text = str(case.label)
        if _THOUSANDS.fullmatch(text) and not is_decimal:
            raise UserError(
                f"{case.where}, has the score {text!r}, whose comma may mark decimals or thousands. "
                "Remove thousands separators, or set --config.data.decimal_comma=True."
            )
        try:
            value = float(text.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{case.where}, has the score {text!r}, which is not a number.")
        return value

    if written and cases[-1].text.casefold().rstrip(":") in ("total", "sum", "average", "mean"):
        raise UserError(f"{cases[-1].where}, looks like a spreadsheet's summary row. Delete it, or move it up.")
    return [case if case.label is None else case._replace(label=number(case)) for case in cases]


def _classes(cases: Sequence[Text]) -> list[str]:
    """The labels that occur, in numerical or else alphabetical order."""
    spellings: dict[str, str] = {}
    for case in cases:
        label = str(case.label)
        lookalike = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(lookalike, label)) != label:
            raise UserError(
                f"{case.where}, has the label {label!r}, and an earlier row has {other!r}. "
                "Spell them alike or, if they are two classes, list every class in data.labels."
            )
    labels = sorted(spellings.values())
    if len(labels) == 1:
        raise UserError(f"Every training example has the label {labels[0]!r}. Check the column named by data.label.")
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
    if fractions or len(labels) > MAX_CLASSES or len(labels) == len(cases) > 20:
        raise UserError(
            f"The training set has {len(labels):,} different labels ({some(labels, 5)}), which do not look like "
            f"classes. To predict a number, set --config.data.labels={SCORE}. Otherwise check the column named by "
            "data.label, or list every class in data.labels."
        )
    return sorted(labels, key=int) if all(re.fullmatch(r"-?\d+", label) for label in labels) else labels
