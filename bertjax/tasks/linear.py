"""The tasks whose head is one dense layer, and the linear models that can be fitted for them.

Such a task is a number of like *decisions*: one for each text, for each word, or for each choice. An array of *targets*
has the right answer to each: classes as int [decisions], scores as float [decisions], or labels as bool [decisions,
labels]. The fits are scikit-learn's.
"""

import abc
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from bertjax.data.labelled.inputs import Input
from bertjax.tasks.batches import Item
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Case, Predictor, Setup, Task

_ITERATIONS = 200
_UNSEEN = -10.0  # The logit of a class that no example has.
_TEMPERATURES = (0.05, 20.0)


class LinearHeadTask(Task[Case]):
    @abc.abstractmethod
    def outputs(self, cases: Sequence[Case], predictor: Predictor) -> np.ndarray:
        """Returns what a model gives for each decision, [decisions, outputs]."""

    @abc.abstractmethod
    def targets(self, cases: Sequence[Case], setup: Setup) -> np.ndarray:
        """Returns the right answer to each decision."""

    @abc.abstractmethod
    def from_logits(self, cases: Sequence[Case], members: Sequence[np.ndarray], setup: Setup) -> list[Prediction]:
        """Returns a prediction for each case, from the `outputs` of one model or of each of an ensemble."""

    @abc.abstractmethod
    def tf_idf(self, cases: Sequence[Case], setup: Setup) -> Callable[[Sequence[Case]], Any]:
        """Learns a vocabulary from a training set. Returns a function from cases to features [decisions, terms]."""

    def size(self, case: Case) -> float:
        """Returns about how much a case counts towards the limit on what a linear model is fitted to. A text is 1."""
        return 1.0


class TeachableTask(LinearHeadTask[Case]):
    """A task that can also learn from another model's answers."""

    @abc.abstractmethod
    def unlabelled(self, given: Input) -> Case:
        """Returns the case for a row of `data.unlabelled`."""

    @abc.abstractmethod
    def answers(self, cases: Sequence[Case], model: Predictor, setup: Setup) -> np.ndarray:
        """Returns a model's probabilities or scores, [decisions, outputs], for the decisions and labels of `setup`."""

    @abc.abstractmethod
    def items_for(self, cases: Sequence[Case], targets: np.ndarray, setup: Setup) -> list[Item]:
        """Returns the items that train towards `targets`, which may also be probabilities [decisions, outputs]."""

    def items(self, cases: Sequence[Case], setup: Setup) -> list[Item]:
        return self.items_for(cases, self.targets(cases, setup), setup)


def has_linear_head(task: Task) -> bool:
    """Whether a linear model can stand in for a task's head. A user's subclass may have another head or loss."""
    return isinstance(task, LinearHeadTask) and type(task).__module__.startswith(str(__package__))


@dataclasses.dataclass(frozen=True)
class LinearModel:
    kernel: np.ndarray  # [features, outputs]
    bias: np.ndarray

    def __call__(self, features: Any) -> np.ndarray:
        return features @ self.kernel + self.bias

    def divided_by(self, temperature: float) -> "LinearModel":
        return LinearModel(self.kernel / temperature, self.bias / temperature)


def fit(
    features: Any, targets: np.ndarray, outputs: int, strength: float, class_weights: Sequence[float] = ()
) -> LinearModel:
    """Returns a logistic or ridge regression. `strength` is scikit-learn's C, so more means a weaker penalty."""
    from sklearn import linear_model

    kernel, bias = np.zeros((features.shape[1], outputs)), np.zeros(outputs)
    weights = np.array(class_weights or [1.0] * outputs)
    if are_scores(targets):
        ridge = linear_model.Ridge(1 / strength).fit(features, targets)
        kernel[:, 0], bias[0] = ridge.coef_, ridge.intercept_
    elif targets.ndim == 1:
        kernel, bias = _logistic(features, targets, outputs, strength * weights[targets])
    else:
        for label, applies in enumerate(targets.T):
            both = _logistic(features, applies.astype(int), 2, strength * np.where(applies, weights[label], 1))
            kernel[:, label], bias[label] = (np.diff(values)[..., 0] for values in both)
    return LinearModel(kernel, bias)


def fit_to_vectors(
    vectors: np.ndarray, targets: np.ndarray, outputs: int, strength: float, class_weights: Sequence[float] = ()
) -> LinearModel:
    """`fit`, with the penalty as it would be if the vectors were centred and of length 1 on average."""
    centre = vectors.mean(axis=0)
    length = float(np.sqrt(vectors.var(axis=0).sum())) or 1.0
    model = fit((vectors - centre) / length, targets, outputs, strength, class_weights)
    return LinearModel(model.kernel / length, model.bias - centre @ model.kernel / length)


def are_scores(targets: np.ndarray) -> bool:
    return targets.dtype.kind == "f"


def as_probabilities(targets: np.ndarray, outputs: int) -> np.ndarray:
    """Returns float [decisions, outputs], with 1 for each right class or label. Scores stay as they are."""
    if targets.ndim == 1 and not are_scores(targets):
        return (targets[:, None] == np.arange(outputs)).astype(np.float32)
    return targets.reshape(len(targets), outputs).astype(np.float32)


def margins(probabilities: np.ndarray) -> np.ndarray:
    """Returns how far the likeliest class is ahead of the next, for [..., classes]."""
    second, first = np.moveaxis(np.sort(probabilities, axis=-1)[..., -2:], -1, 0)
    return first - second


class Calibration(NamedTuple):
    temperature: float  # The logits are to be divided by it.
    loss: float  # The mean cross-entropy after that, or the mean squared error of scores.


def calibrate(logits: np.ndarray, targets: np.ndarray, class_weights: Sequence[float] = ()) -> Calibration:
    """Returns the temperature with the lowest loss on held-out decisions.

    As in Platt scaling, the targets are a little less than sure. A few decisions that are all right would otherwise ask
    for a temperature of 0.
    """
    if are_scores(targets):
        return Calibration(1.0, float(np.square(logits[:, 0] - targets).mean()))
    by_class = np.array(class_weights or [1.0] * logits.shape[1])
    if targets.ndim == 2:  # Each label is a choice between two classes.
        weights = np.where(targets, by_class, 1).ravel()
        logits, targets = np.stack([np.zeros(logits.size), logits.ravel()], axis=1), targets.ravel().astype(int)
    else:
        weights = by_class[targets]
    doubt = 2 / (len(targets) + 2)
    wanted_logit = (1 - doubt) * logits[np.arange(len(targets)), targets] + doubt * logits.mean(axis=1)

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        losses = scipy.special.logsumexp(scale * logits, axis=1) - scale * wanted_logit
        return float(np.average(losses, weights=weights))

    best = scipy.optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3})
    return Calibration(float(f"{np.exp(best.x):.3g}"), float(best.fun))


def _logistic(features: Any, classes: np.ndarray, outputs: int, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias. The weights carry the penalty, whose own keyword differs between releases."""
    from sklearn import exceptions, linear_model

    kernel, bias = np.zeros((features.shape[1], outputs)), np.full(outputs, _UNSEEN)
    seen = np.unique(classes)
    bias[seen] = 0
    if len(seen) > 1:
        logistic = linear_model.LogisticRegression(max_iter=_ITERATIONS)
        with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
            logistic.fit(features, classes, sample_weight=weights)
        fitted = seen[-len(logistic.coef_) :]  # Of two classes, only the second has weights.
        kernel[:, fitted], bias[fitted] = logistic.coef_.T, logistic.intercept_
    return kernel, bias
