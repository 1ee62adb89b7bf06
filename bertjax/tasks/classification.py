"""One class, or one score, for a sentence or a pair. A model with a single label predicts a score."""

import collections
import logging
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.data import tables
from bertjax.data.labelled import labels as label_cells
from bertjax.data.labelled import labels as score_cells
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.interop.task_classes import Scale
from bertjax.tasks import linear, outcomes, texts, windows
from bertjax.tasks.batches import Item
from bertjax.tasks.metrics import softmax
from bertjax.tasks.multi_label import MultiLabel
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import RARE, Guess, Predictor, Setup, Task, Text
from bertjax.tasks.texts import TextSettings, TextTask

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

SCORE = "score"  # As the only entry of `data.labels`, this asks for a regression.

_FEW = 0.1  # A share of the training set.

log = logging.getLogger(__name__)


class Classification(TextTask):
    def variant(self, settings: TextSettings) -> Task:
        return MultiLabel() if settings.multi_label else self

    def read(self, source: TableSource, data: ReadOptions) -> list[Text]:
        known = names(data.labels)
        spellings: dict[str, str] = {}
        cases = [
            Text(*tables.texts(row, data), label_cells.read_label(row, data, spellings), row.where)
            for row in tables.read(source, data)
        ]
        texts.check_texts(cases, source, data)
        # Published test sets fill the label column with -1.
        if "-1" not in known and all(case.label in (-1, "-1", "-1.0") for case in cases):
            return [case._replace(label=None) for case in cases]
        return _with_scores(cases, data) if _is_regression(known) else cases

    def find_labels(self, splits: Mapping[str, Sequence[Text]], data: ReadOptions) -> tuple[str, ...]:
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

    def classes_of(self, case: Text) -> Sequence[str]:
        return [case.label] if isinstance(case.label, str) else []

    def describe(self, cases: Sequence[Text], labels: Sequence[str]) -> None:
        if _is_regression(labels):
            return
        counts = _counts(cases, labels)
        texts.log_counts("classes", counts)
        if len(labels) == 2:
            log.info("f1, precision and recall are those of the second class, %r.", labels[1])
        if len(labels) > 2 and 0 < counts.get("-1", 0) == min(counts.values()) < _FEW * len(cases):
            log.warning(
                "The class '-1' has only %d training example(s). If it means that there is no label, as in SNLI, list "
                "the real classes in data.labels and set data.skip_unlabelled=True.",
                counts["-1"],
            )

    def balanced_weights(self, cases: Sequence[Text], labels: Sequence[str]) -> tuple[float, ...] | None:
        """Returns scikit-learn's balanced weights, under which every class weighs the same in all."""
        if _is_regression(labels):
            return None
        counts = _counts(cases, labels).values()
        present = len([count for count in counts if count])
        return tuple(len(cases) / (present * count) if count else 1.0 for count in counts)

    def weights_for_rare_classes(self, cases: Sequence[Text], labels: Sequence[str]) -> tuple[float, ...]:
        return (self.balanced_weights(cases, labels) or ()) if _has_rare_class(cases, labels) else ()

    def score_scale(self, cases: Sequence[Text], labels: Sequence[str]) -> Scale | None:
        if not _is_regression(labels):
            return None
        scores = _scores(cases)
        if not np.ptp(scores):
            raise UserError(f"Every training example has the score {scores[0]:g}. Check the column in data.label.")
        return Scale(float(scores.mean()), float(scores.std()))

    def targets(self, cases: Sequence[Text], setup: Setup) -> np.ndarray:
        if _is_regression(setup.labels):
            return _scores(cases)
        classes: dict[Any, int] = {label: index for index, label in enumerate(setup.labels)}
        return np.array([classes[case.label] for case in cases])

    def items_for(self, cases: Sequence[Text], targets: np.ndarray, setup: Setup) -> list[Item]:
        if _is_regression(setup.labels):
            mean, deviation = setup.score_scale or Scale(0.0, 1.0)
            targets = (targets.ravel() - mean) / deviation
        return texts.items(cases, targets.tolist() if targets.ndim == 1 else list(targets), setup)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        import jax.numpy as jnp

        from bertjax.training.loss import Sum, cross_entropy, soft_cross_entropy

        if "owners" in batch:
            logits = windows.pool_batch(logits, jnp.asarray(batch["owners"]), _is_regression(setup.labels))
        labels, weights = batch["labels"], batch["weights"]
        if _is_regression(setup.labels):
            squared_errors = (logits[..., 0] - labels) ** 2
            return {"loss": Sum((squared_errors * weights).sum(), weights.sum())}
        if labels.ndim == logits.ndim:  # A teacher's probabilities.
            by_class = labels @ jnp.asarray(setup.class_weights) if setup.class_weights else 1.0
            return soft_cross_entropy(logits, labels, weights * by_class)
        sums = cross_entropy(logits, labels, weights)
        if setup.class_weights:  # A weighted mean, as in PyTorch. The accuracy still counts every example once.
            by_class = weights * jnp.asarray(setup.class_weights)[labels]
            sums["loss"] = cross_entropy(logits, labels, by_class)["loss"]
        return sums

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        return not _is_regression(labels)

    def answers(self, cases: Sequence[Text], model: Predictor, setup: Setup) -> np.ndarray:
        outputs = self.outputs(cases, model)
        return outputs if _is_regression(setup.labels) else softmax(outputs)[:, model.label_order(setup.labels)]

    def from_logits(self, cases: Sequence[Text], members: Sequence[np.ndarray], setup: Setup) -> list[Prediction]:
        labels = setup.labels
        if _is_regression(labels):
            return [{"score": score} for score in np.mean(members, axis=0)[:, 0].tolist()]
        means = np.mean(list(map(softmax, members)), axis=0)
        return [
            {
                "label": labels[mean.argmax()],
                "probabilities": dict(zip(labels, mean.tolist(), strict=True)),
                "margin": margin,
            }
            for mean, margin in zip(means, linear.margins(means).tolist(), strict=True)
        ]

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        if _is_regression(labels):
            return ("spearman", "pearson")
        return ("accuracy", "f1", "macro_f1", "matthews", "precision", "recall")

    def preferred_metric(self, cases: Sequence[Text], labels: Sequence[str]) -> str:
        """Returns the metric that suits the classes. Accuracy hardly notices a rare class that is never predicted."""
        return "macro_f1" if _has_rare_class(cases, labels) else super().preferred_metric(cases, labels)

    def compare(self, cases: Sequence[Text], found: Sequence[Prediction], labels: Sequence[str]) -> Outcomes:
        gold: list[Any] = [case.label for case in cases]
        if _is_regression(labels):
            return outcomes.Regression(gold, [prediction["score"] for prediction in found])
        confidences = [prediction["probabilities"][prediction["label"]] for prediction in found]
        return outcomes.Classes(gold, [prediction["label"] for prediction in found], labels, confidences)

    def guess(self, cases: Sequence[Text], labels: Sequence[str]) -> Guess:
        if _is_regression(labels):
            mean = float(_scores(cases).mean())
            return Guess(f"always answering {mean:.4g}", "rmse", lambda _: {"score": mean})
        counts = _counts(cases, labels)
        commonest = max(counts, key=counts.__getitem__)
        prediction = {"label": commonest, "probabilities": {commonest: 1.0}}
        return Guess(f"always answering {commonest!r}", self.preferred_metric(cases, labels), lambda _: prediction)


def _counts(cases: Sequence[Text], labels: Sequence[str]) -> dict[str, int]:
    counts = collections.Counter(case.label for case in cases)
    return {label: counts[label] for label in labels}


def _has_rare_class(cases: Sequence[Text], labels: Sequence[str]) -> bool:
    counts = _counts(cases, labels).values()
    return not _is_regression(labels) and any(0 < count < RARE * max(counts) for count in counts)


def _scores(cases: Sequence[Text]) -> np.ndarray:
    return np.array([case.label for case in cases], np.float64)


def _is_regression(labels: Sequence[str]) -> bool:
    return len(labels) == 1


def _with_scores(cases: list[Text], data: ReadOptions) -> list[Text]:
    written = [(case.label, case.where) for case in cases if isinstance(case.label, str | float)]
    numbers = iter(score_cells.read_scores(written, data.decimal_comma))
    return [case if case.label is None else case._replace(label=next(numbers)) for case in cases]


def _classes(cases: Sequence[Text]) -> list[str]:
    """The labels that occur, in numerical or else alphabetical order."""
    labels = texts.distinct_labels((str(case.label), case.where) for case in cases)
    if len(labels) == 1:
        raise UserError(f"Every training example has the label {labels[0]!r}. Check the column named by data.label.")
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
    if fractions or len(labels) > texts.MAX_CLASSES or len(labels) == len(cases) > 20:
        raise UserError(
            f"The training set has {len(labels):,} different labels ({some(labels, 5)}), which do not look like "
            f"classes. To predict a number, set --config.data.labels={SCORE}. Otherwise check the column named by "
            "data.label, or list every class in data.labels."
        )
    return labels
