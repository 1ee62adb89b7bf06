"""Any number of labels for a text or a pair. Each label is a yes or a no of its own, with its own probability."""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from bertjax.data import tables
from bertjax.data.labelled import labels as label_cells
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.tasks import metrics, outcomes, texts, windows
from bertjax.tasks.batches import Item
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import RARE, Guess, Predictor, Setup, Text
from bertjax.tasks.texts import TextSettings, TextTask

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

_THRESHOLDS = [percent / 100 for percent in range(1, 100)]  # Those that `task.tune_threshold` tries.

log = logging.getLogger(__name__)


class MultiLabel(TextTask):
    def read(self, source: TableSource, data: ReadOptions) -> list[Text]:
        spellings: dict[str, str] = {}
        cases = [
            Text(*tables.texts(row, data), label_cells.read_labels(row, data, spellings), row.where)
            for row in tables.read(source, data)
        ]
        texts.check_texts(cases, source, data)
        if not any(case.label for case in cases):  # A test set's label column is often there, and empty.
            return [case._replace(label=None) for case in cases]
        return cases

    def find_labels(self, splits: Mapping[str, Sequence[Text]], data: ReadOptions) -> tuple[str, ...]:
        listed = names(data.labels)
        if len(set(listed)) < len(listed):
            raise UserError(f"data.labels={data.labels} names a label twice.")
        origin = "data.labels" if listed else "the training set's labels"
        labels = listed or texts.distinct_labels(
            (label, case.where) for case in splits["train"] for label in _labels_of(case)
        )
        if not 2 <= len(labels) <= texts.MAX_CLASSES:
            raise UserError(
                f"task.multi_label needs from 2 to {texts.MAX_CLASSES:,} labels, and {origin} come to "
                f"{len(labels):,} ({some(labels, 5)}). Check the column named by data.label."
            )
        known = set(labels)
        for case in (case for cases in splits.values() for case in cases):
            if unknown := [label for label in _labels_of(case) if label not in known]:
                raise UserError(
                    f"{case.where}, has the label {unknown[0]!r}, which is not among {origin} ({some(labels)}). "
                    "Correct it, or list every label in data.labels."
                )
        return tuple(labels)

    def classes_of(self, case: Text) -> Sequence[str]:
        return _labels_of(case)

    def describe(self, cases: Sequence[Text], labels: Sequence[str]) -> None:
        texts.log_counts("labels", _counts(cases, labels))
        sizes = collections.Counter(min(len(_labels_of(case)), 2) for case in cases)
        log.info("%d training example(s) have no label, %d have one, and %d have more.", sizes[0], sizes[1], sizes[2])

    def balanced_weights(self, cases: Sequence[Text], labels: Sequence[str]) -> tuple[float, ...]:
        """The texts that have a label then weigh as much, together, as those that lack it."""
        counts = _counts(cases, labels).values()
        return tuple((len(cases) - count) / count if 0 < count < len(cases) else 1.0 for count in counts)

    def weights_for_rare_classes(self, cases: Sequence[Text], labels: Sequence[str]) -> tuple[float, ...]:
        """The square roots of the balanced weights, which whole would give a rare label to far too many texts."""
        balanced = self.balanced_weights(cases, labels)
        return tuple(math.sqrt(max(weight, 1)) for weight in balanced) if max(balanced) > 1 / RARE else ()

    def targets(self, cases: Sequence[Text], setup: Setup) -> np.ndarray:
        return _indicators(map(_labels_of, cases), setup.labels)

    def items_for(self, cases: Sequence[Text], targets: np.ndarray, setup: Setup) -> list[Item]:
        return texts.items(cases, list(targets), setup)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        """PyTorch's `BCEWithLogitsLoss`, with the class weights as its `pos_weight`."""
        import jax
        import jax.numpy as jnp

        from bertjax.training.loss import Sum

        if "owners" in batch:
            logits = windows.pool_batch(logits, jnp.asarray(batch["owners"]), are_scores=False)
        applies, weights = batch["labels"], batch["weights"]  # 0 or 1, or a teacher's probability.
        if_applies = jax.nn.softplus(-logits) * jnp.asarray(setup.class_weights or 1.0)
        losses = (applies * if_applies + (1 - applies) * jax.nn.softplus(logits)).mean(-1)
        is_right = ((logits > 0) == (applies > 0.5)).all(-1)
        return {
            "loss": Sum((losses * weights).sum(), weights.sum()),
            "accuracy": Sum(jnp.where(is_right, weights, 0).sum(), weights.sum()),
        }

    def answers(self, cases: Sequence[Text], model: Predictor, setup: Setup) -> np.ndarray:
        return scipy.special.expit(self.outputs(cases, model))[:, model.label_order(setup.labels)]

    def predict(self, cases: Sequence[Text], predictors: Sequence[Predictor]) -> list[Prediction]:
        threshold = sum(predictor.setup.settings.label_threshold for predictor in predictors) / len(predictors)
        settings = dataclasses.replace(predictors[0].setup.settings, label_threshold=threshold)
        return self.decide(super().predict(cases, predictors), settings)

    def from_logits(self, cases: Sequence[Text], members: Sequence[np.ndarray], setup: Setup) -> list[Prediction]:
        means = scipy.special.expit(np.array(members, np.float64)).mean(axis=0)
        threshold = setup.settings.label_threshold
        return [_decided(dict(zip(setup.labels, mean, strict=True)), threshold) for mean in means.tolist()]

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("f1", "macro_f1", "accuracy", "precision", "recall")

    def compare(self, cases: Sequence[Text], found: Sequence[Prediction], labels: Sequence[str]) -> Outcomes:
        gold = [_labels_of(case) for case in cases]
        predicted = [prediction["labels"] for prediction in found]
        return outcomes.LabelSets(gold, predicted, labels, [prediction["probabilities"] for prediction in found])

    def tune(self, cases: Sequence[Text], found: Sequence[Prediction], settings: TextSettings) -> TextSettings:
        """One threshold for all labels. One each would fit a small dev set's noise."""
        labels = list(found[0]["probabilities"])
        gold = _indicators(map(_labels_of, cases), labels)
        probabilities = np.array([list(prediction["probabilities"].values()) for prediction in found])
        middle_first = sorted(_THRESHOLDS, key=lambda threshold: abs(threshold - 0.5))  # Which settles ties.
        best = max(middle_first, key=lambda threshold: metrics.multi_label(gold, probabilities > threshold)["f1"])
        log.info("The label threshold with the best dev F1 is %.2f.", best)
        return dataclasses.replace(settings, label_threshold=best)

    def decide(self, found: list[Prediction], settings: TextSettings) -> list[Prediction]:
        return [prediction | _decided(prediction["probabilities"], settings.label_threshold) for prediction in found]

    def guess(self, cases: Sequence[Text], labels: Sequence[str]) -> Guess:
        """Guesses as many of the commonest labels as give the best F1 on the training set."""
        ranked = collections.Counter(_counts(cases, labels)).most_common()
        right = np.cumsum([count for _, count in ranked])
        given = len(cases) * np.arange(1, len(ranked) + 1)
        chosen = [label for label, _ in ranked[: np.argmax(right / (given + right[-1])) + 1]]
        prediction = _decided({label: float(label in chosen) for label in labels}, threshold=0.5)
        return Guess(f"always answering {some(list(map(repr, chosen)), 3)}", "f1", lambda _: prediction)


def _labels_of(case: Text) -> tuple[str, ...]:
    return case.label if isinstance(case.label, tuple) else ()


def _counts(cases: Sequence[Text], labels: Sequence[str]) -> dict[str, int]:
    counts = collections.Counter(label for case in cases for label in _labels_of(case))
    return {label: counts[label] for label in labels}


def _indicators(label_sets: Iterable[Sequence[str]], labels: Sequence[str]) -> np.ndarray:
    """bool [texts, labels]"""
    columns = {label: index for index, label in enumerate(labels)}
    sets = list(label_sets)
    table = np.zeros((len(sets), len(labels)), bool)
    for row, chosen in enumerate(sets):
        table[row, [columns[label] for label in chosen]] = True
    return table


def _decided(probabilities: dict[str, float], threshold: float) -> dict[str, Any]:
    chosen = [label for label, probability in probabilities.items() if probability > threshold]
    margin = min(abs(probability - threshold) for probability in probabilities.values())
    return {"labels": chosen, "probabilities": probabilities, "margin": margin}
