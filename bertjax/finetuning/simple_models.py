"""What a user could have had without training an encoder: a linear model on its frozen vectors, or on TF-IDF.

Both are baselines. The first is also the head that a run with `fit_head` starts from, and it finds labels that look
wrong.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.errors import UserError
from bertjax.finetuning.settings import TaskSpec
from bertjax.model.config import Head, HeadOptions
from bertjax.model.task_heads import TaskNetwork
from bertjax.tasks import linear, predicting, splits
from bertjax.tasks.forwards import TaskLogits
from bertjax.tasks.linear import LinearHeadTask, LinearModel
from bertjax.tasks.metrics import softmax
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import GUESS, Baseline, Predictor, Setup, Start
from bertjax.tasks.texts import TextTask

FROZEN_MODEL, TF_IDF = "frozen_model", "tf_idf"
MOST_TEXTS = 20_000  # That a linear model is fitted to.
MOST_CLASSES = 1000
MOST_SUSPECTS = 200
_USUAL_STRENGTH = 10.0
_STRENGTHS = (1.0, 10.0, 100.0)  # Cross-validation chooses among these for the frozen model,
_MOST_TO_CHOOSE = 100_000  # up to this many texts times outputs. With more, the weakest penalty serves.
_STARTING_SPREAD = 0.6  # The standard deviation of a logit over the texts.
_TEXTS_AT_ONCE = 4096

log = logging.getLogger(__name__)


class Fitted(NamedTuple):
    model: LinearModel
    features: Callable[[Sequence[Any]], Any]  # Of any cases.
    by_fold: list[LinearModel]  # Each was fitted without its fold. There are none unless the model was cross-validated.
    out_of_fold: np.ndarray  # The logits that those give their own folds.


@dataclasses.dataclass(frozen=True)
class SimpleModels:
    """All hosts use it together, since the encoder runs on all their devices."""

    task: LinearHeadTask
    spec: TaskSpec
    data: Splits
    start: Start
    class_weights: tuple[float, ...]

    def baselines(self) -> Iterator[Baseline]:
        if guess := self.task.guess(self.data.cases["train"], self.data.labels):
            yield Baseline(GUESS, lambda cases: list(map(guess.predict, cases)))
        if len(self.data.labels) > MOST_CLASSES:
            log.info("With over %d classes, no linear model is fitted as a baseline.", MOST_CLASSES)
            return
        log.info("Fitting the baselines, on %s examples.", f"{len(self._cases):,}")
        yield Baseline(TF_IDF, functools.partial(self._predict, self._tf_idf()))
        yield Baseline(FROZEN_MODEL, functools.partial(self._predict, self.frozen))

    @functools.cached_property
    def frozen(self) -> Fitted:
        """The linear model on the encoder's vectors. For texts it is calibrated, by cross-validation."""
        encode = self._encoder()
        vectors = np.concatenate([encode(chunk) for chunk in self._chunks(self._cases)])
        fit = functools.partial(linear.fit_to_vectors, outputs=self._outputs, class_weights=self.class_weights)
        if not self._folds.any():
            return Fitted(fit(vectors, self._targets, strength=_USUAL_STRENGTH), encode, [], np.zeros(0))

        strengths = _STRENGTHS if len(vectors) * self._outputs <= _MOST_TO_CHOOSE else _STRENGTHS[-1:]
        tried = {each: self._cross_validated(functools.partial(fit, strength=each), vectors) for each in strengths}
        strength = min(tried, key=lambda each: linear.calibrate(tried[each][1], self._targets, self.class_weights).loss)
        by_fold, logits = tried[strength]
        temperature, _ = linear.calibrate(logits, self._targets)
        model = fit(vectors, self._targets, strength=strength).divided_by(temperature)
        return Fitted(model, encode, [each.divided_by(temperature) for each in by_fold], logits / temperature)

    @functools.cached_property
    def starting_temperature(self) -> float:
        """What the fitted head's logits are divided by before training. Calibration later undoes it.

        A head that is sure of its own training set would leave the encoder no gradient, and so would one that found
        nothing and is flat. One between the two pulls the texts of a class together and pushes the classes apart, as a
        contrastive loss does.
        """
        if not self.spec.calibrate or self.spec.only_fits:
            return 1.0
        return float(np.sqrt(self.frozen.out_of_fold.var(axis=0).mean())) / _STARTING_SPREAD or 1.0

    def suspects(self, out_of_fold: np.ndarray | None) -> list[dict[str, Any]] | None:
        """Returns the training examples that a model which never saw them puts in another class, the surest first.

        `out_of_fold` has the run's own logits, if it was cross-validated. None means that nothing could be judged.
        """
        labels = self.data.labels
        if not (self._folds.any() and 1 < len(labels) <= MOST_CLASSES) or self.spec.settings.multi_label:  # type: ignore[attr-defined]
            return None
        probabilities = softmax(self.frozen.out_of_fold if out_of_fold is None else out_of_fold)
        given = probabilities[np.arange(len(probabilities)), self._targets]
        doubts = given - probabilities.max(axis=1)
        found = []
        for index in np.argsort(doubts, kind="stable")[: min(np.count_nonzero(doubts), MOST_SUSPECTS)].tolist():
            fields = {name: value for name, value in self._cases[index]._asdict().items() if value is not None}
            likeliest = probabilities[index].argmax()
            found.append(fields | {"predicted": labels[likeliest], "probability": probabilities[index, likeliest]})
        return found

    @functools.cached_property
    def _setup(self) -> Setup:
        settings, model = self.spec.settings, self.start.model
        if hasattr(settings, "document_context"):  # The vectors of every sentence's whole window would fill the memory.
            settings = dataclasses.replace(settings, document_context=False)  # type: ignore[call-arg]
        return Setup(model.tokenizer, self.data.labels, settings, model.config.causal)

    @functools.cached_property
    def _cases(self) -> Sequence[Any]:
        """The training set, or a sample of it."""
        cases = self.data.cases["train"]
        share = MOST_TEXTS / max(sum(map(self.task.size, cases)), 1)
        if share >= 1 or self.data.folds:
            return cases
        chosen = np.random.default_rng(0).permutation(len(cases))[: max(round(share * len(cases)), 1)]
        return [cases[index] for index in sorted(chosen)]

    @functools.cached_property
    def _targets(self) -> np.ndarray:
        return self.task.targets(self._cases, self._setup)

    @functools.cached_property
    def _folds(self) -> np.ndarray:
        """The fold of each of `_cases`, if they are texts."""
        if not isinstance(self.task, TextTask):
            return np.zeros(0, int)
        return np.array(self.data.folds or splits.deal(self.task, self._cases, splits.FOLDS))

    @property
    def _outputs(self) -> int:
        return max(len(self.data.labels), 1)

    def _tf_idf(self) -> Fitted:
        features = self.task.tf_idf(self._cases, self._setup)
        terms = features(self._cases)
        fit = functools.partial(
            linear.fit, outputs=self._outputs, strength=_USUAL_STRENGTH, class_weights=self.class_weights
        )
        by_fold, logits = self._cross_validated(fit, terms) if self.data.dev_is_train else ([], np.zeros(0))
        return Fitted(fit(terms, self._targets), features, by_fold, logits)

    def _encoder(self) -> Callable[[Sequence[Any]], np.ndarray]:
        """Returns what gives the vector of each decision: the one that the run's own head reads, or else the mean."""
        model, pools = self.start.model, self.task.head(self.data.labels).pools
        width = model.config.hidden_size
        head, options = Head(pools=pools), HeadOptions(pooling="last" if model.config.causal else "mean")
        params = {"encoder": model.params["encoder"]}
        if self.spec.fit_head:
            head, options = Head(width), self.spec.head
            params |= {name: part for name, part in model.params.items() if name in ("pooler", "transform")}
            params[head.name] = {"kernel": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
        network = self.start.open_model(dataclasses.replace(model, params=params, task=None)).network
        forward = TaskLogits(TaskNetwork(model.config, head, options, network.execution))
        predictor = Predictor(self._setup, functools.partial(network.outputs, forward))

        def encode(cases: Sequence[Any]) -> np.ndarray:
            vectors = self.task.outputs(cases, predictor)
            if not np.isfinite(vectors).all():
                raise UserError("The initial model's outputs are not finite. Its weights may have diverged.")
            return vectors if len(vectors) else np.zeros((0, width), np.float32)

        return encode

    def _cross_validated(
        self, fit: Callable[[Any, np.ndarray], LinearModel], features: Any
    ) -> tuple[list[LinearModel], np.ndarray]:
        models, logits = [], np.zeros((len(self._folds), self._outputs))
        for fold in range(self._folds.max() + 1):
            is_held = self._folds == fold
            models.append(fit(features[~is_held], self._targets[~is_held]))
            logits[is_held] = models[-1](features[is_held])
        return models, logits

    def _predict(self, fitted: Fitted, cases: Sequence[Any]) -> list[Prediction]:
        if cases is self.data.cases["train"]:
            return self.task.from_logits(cases, [fitted.out_of_fold], self._setup)
        logits = np.concatenate([fitted.model(fitted.features(chunk)) for chunk in self._chunks(cases)])
        return self.task.from_logits(cases, [logits], self._setup)

    def _chunks(self, cases: Sequence[Any]) -> Iterator[list[Any]]:
        return predicting.in_chunks(cases, lambda case: round(self.task.size(case)) + 1, 2 * _TEXTS_AT_ONCE)
