"""What the tasks share that judge a whole text or pair: classification, regression and multi-label classification."""

import dataclasses
import logging
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError, some
from bertjax.model.config import Head
from bertjax.system import progress
from bertjax.tasks import tf_idf, windows
from bertjax.tasks.batches import Batches, BatchPlan, Item
from bertjax.tasks.linear import TeachableTask
from bertjax.tasks.predicting import Prediction, Runnable
from bertjax.tasks.task import Grouping, Predictor, Setup, TaskSettings, Text, plain, report_truncation
from bertjax.text.examples import Example

MAX_CLASSES = 10_000
LONG_TEXTS = ("truncate", "windows")
_CLASSES_SHOWN = 30

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TextSettings(TaskSettings):
    multi_label: bool = False  # A text may have any number of labels.
    label_threshold: float = 0.5  # It gets those whose probability is above this.
    tune_threshold: bool = False
    long_text: str = "truncate"  # What is done with a text that is longer than `max_length`.
    doc_stride: int = 128  # The step from one window of a text to the next.
    max_windows: int = 32  # What lies beyond these is truncated after all. It bounds the memory that one text takes.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("doc_stride", "max_windows")
        if self.long_text not in LONG_TEXTS:
            raise UserError(f"task.long_text={self.long_text!r} is not one of {', '.join(LONG_TEXTS)}.")
        if not 0 < self.label_threshold < 1:
            raise UserError(f"task.label_threshold={self.label_threshold} is a probability, between 0 and 1.")

    @property
    def in_windows(self) -> bool:
        return self.long_text == "windows"

    @property
    def limit(self) -> str:
        return f"task.max_windows={self.max_windows} windows of {super().limit}" if self.in_windows else super().limit

    def idle_fields(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        if not self.multi_label:
            idle |= dict.fromkeys(("label_threshold", "tune_threshold"), "task.multi_label=True")
        if not self.in_windows:
            idle |= dict.fromkeys(("doc_stride", "max_windows"), "task.long_text=windows")
        return idle


class TextLogits(NamedTuple):
    """What one model made of some texts."""

    logits: np.ndarray  # [texts, outputs]
    notes: list[Prediction]  # For each text, its number of `windows` and of pieces `truncated`, where those apply.


class TextTask(TeachableTask[Text]):
    kind = "classification"
    name = "classify"
    settings_class = TextSettings
    parts = ("classifier",)
    input_columns = InputColumns(splits_lines=True)
    result_columns = {
        "label": ResultColumn("predicted_label"),
        "labels": ResultColumn("predicted_labels", str, joined=True),
        "score": ResultColumn("predicted_score"),
    }

    def split_key(self, case: Text) -> Hashable:
        return text_key(case)

    def groupings(self, cases: Sequence[Text]) -> Sequence[Grouping]:
        return pair_groupings(cases)

    def head(self, labels: Sequence[str]) -> Head:
        return Head(size=len(labels), pools=True)

    def batches(self, items: Sequence[Item], plan: BatchPlan, setup: Setup) -> Batches:
        has_windows = any(len(item.examples) > 1 for item in items)
        return windows.WindowBatches(items, plan) if has_windows else Batches(items, plan)

    def unlabelled(self, given: Input) -> Text:
        first, *second = (text.strip() for text in given.texts())
        return Text(first, next(iter(second), None), where=given.where)

    def outputs(self, cases: Sequence[Text], predictor: Predictor) -> np.ndarray:
        return read_with(predictor, cases).logits

    def predict(self, cases: Sequence[Text], predictors: Sequence[Predictor]) -> list[Prediction]:
        setup = predictors[0].setup
        readings = [read_with(predictor, cases) for predictor in predictors]
        members = [
            reading.logits[:, predictor.label_order(setup.labels)]
            for predictor, reading in zip(predictors, readings, strict=True)
        ]
        found = self.from_logits(cases, members, setup)
        return [prediction | notes for prediction, notes in zip(found, readings[0].notes, strict=True)]

    def tf_idf(self, cases: Sequence[Text], setup: Setup) -> Callable[[Sequence[Text]], Any]:
        if all(case.text_pair is None for case in cases):
            of_texts = tf_idf.of_texts([case.text for case in cases], len(setup.labels))
            return lambda others: of_texts([case.text for case in others])
        of_pairs = tf_idf.of_pairs([(case.text, case.text_pair or "") for case in cases], len(setup.labels))
        return lambda others: of_pairs([(case.text, case.text_pair or "") for case in others])

    def predictors(self, models: Sequence[Runnable], max_length: int | None = None, **options: Any) -> list[Predictor]:
        members = super().predictors(models, max_length, **options)
        for number, member in enumerate(members, 1):
            if member.setup.settings.multi_label != members[0].setup.settings.multi_label:
                raise UserError(
                    f"Of models 1 and {number}, only one is multi-label. An ensemble's models must agree in that."
                )
        return members


def text_key(case: Text) -> tuple[str, ...]:
    """The same for a pair and its mirror image."""
    return tuple(sorted(plain(text) for text in (case.text, case.text_pair) if text is not None))


def pair_groupings(cases: Sequence[Text]) -> Sequence[Grouping]:
    """Returns the ways to keep pairs that share a text on one side of a split.

    If one side of the pairs is drawn from a few texts, such as topics, only the other side can be kept apart.
    """
    if all(case.text_pair is None for case in cases):
        return ()
    return (
        Grouping("pairs that share a text", text_key),
        Grouping("pairs that share their first text", lambda case: [text_key(case), plain(case.text)], least=5),
        Grouping(
            "pairs that share their second text", lambda case: [text_key(case), plain(case.text_pair or "")], least=5
        ),
    )


def check_texts(cases: Sequence[Text], source: TableSource, data: ReadOptions) -> None:
    if cases and not any(case.text for case in cases):
        raise UserError(f"The column {data.text!r} of {source} is empty. Name another with --config.data.text=NAME.")
    if empty := [case.where for case in cases if "" in (case.text, case.text_pair)]:
        log.warning(
            "%d example(s) have an empty text, and are used as they are. The first is %s.", len(empty), empty[0]
        )


def distinct_labels(found: Iterable[tuple[str, str]]) -> list[str]:
    """The labels among (label, where it was found), in numerical or else alphabetical order."""
    spellings: dict[str, str] = {}
    for label, where in found:
        lookalike = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(lookalike, label)) != label:
            raise UserError(
                f"{where}, has the label {label!r}, and an earlier row has {other!r}. "
                "Spell them alike or, if they are two classes, list every class in data.labels."
            )
    labels = sorted(spellings.values())
    return sorted(labels, key=int) if all(re.fullmatch(r"-?\d+", label) for label in labels) else labels


def log_counts(title: str, counts: Mapping[str, int]) -> None:
    listed = [f"{label!r} {count:,}" for label, count in counts.items()]
    log.info("%d %s, with their training examples: %s.", len(counts), title, some(listed, _CLASSES_SHOWN))
    if absent := [repr(label) for label, count in counts.items() if not count]:
        log.warning("No training example has the label %s, so the model cannot learn it.", some(absent))


def items(cases: Sequence[Text], targets: Sequence[Any], setup: Setup) -> list[Item]:
    """An item for each case, with the matching target as its label."""
    logged = progress.logged(cases, "Tokenising", len(cases))
    made = [Item(_examples(case, setup), target) for case, target in zip(logged, targets, strict=True)]
    if not setup.settings.in_windows:
        report_truncation(made, setup, "To read them whole, set task.long_text=windows or raise max_length.")
        return made
    counts = [len(item.examples) for item in made]
    long_count = sum(1 for count in counts if count > 1)
    message = "%d of %d training texts (%.1f%%) are read in several windows, the longest in %d."
    log.info(message, long_count, len(made), 100 * long_count / len(made), max(counts))
    report_truncation(made, setup, "To read them whole, raise task.max_windows or max_length.")
    return made


def read_with(predictor: Predictor, cases: Sequence[Text]) -> TextLogits:
    are_scores = len(predictor.setup.labels) == 1
    by_case = [_examples(case, predictor.setup) for case in progress.logged(cases, "Tokenising", len(cases))]
    by_example = np.stack(predictor.logits([example for examples in by_case for example in examples]))
    boundaries = np.cumsum([len(examples) for examples in by_case])[:-1]
    logits = np.stack([windows.pool(of_case, are_scores) for of_case in np.split(by_example, boundaries)])
    return TextLogits(logits, [_notes(examples, predictor.setup.settings) for examples in by_case])


def _examples(case: Text, setup: Setup) -> tuple[Example, ...]:
    if setup.settings.in_windows:
        return windows.cut(setup, case.text, case.text_pair)
    return (setup.example(case.text, case.text_pair),)


def _notes(examples: Sequence[Example], settings: TextSettings) -> Prediction:
    notes = {"windows": len(examples)} if settings.in_windows else {}
    if examples[-1].dropped:
        notes["truncated"] = examples[-1].dropped
    return notes
