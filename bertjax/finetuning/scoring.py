"""A model's predictions and scores on a run's splits, and the verdict on whether it has learned anything."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.finetuning import comparison
from bertjax.finetuning.keep_best import SUMMARY
from bertjax.finetuning.outputs import SUSPECTS, VERDICT, Outputs, Results
from bertjax.finetuning.preparation import TrialInputs
from bertjax.finetuning.settings import TaskSpec
from bertjax.inference.runner import Forward, Runner
from bertjax.model.parameters import Params
from bertjax.system import files, hosts
from bertjax.tasks import linear
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.splits import HELD_OUT, Splits
from bertjax.tasks.task import Predictor, Setup, Task, log_truncation
from bertjax.text.examples import Example

LEAST_TO_TELL = 30  # Dev examples. With fewer, a model that has learned may well score no better than a guess.
_ERRORS = ("rmse",)  # The metrics of which less is better.

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Scorer:
    """Its methods take parameters that are on the mesh, and all hosts call them."""

    inputs: TrialInputs
    setup: Setup  # With the settings last chosen on dev, if any are tuned.
    runner: Runner
    forward: Forward
    out_of_fold: np.ndarray | None = None  # The logits for the training set, if the run was cross-validated.
    _dev: list[Prediction] | None = None  # From the last evaluation, which the loop makes after its last step.

    @property
    def spec(self) -> TaskSpec:
        return self.inputs.spec

    @property
    def data(self) -> Splits:
        return self.inputs.data

    def evaluate(self, params: Params) -> Results:
        self._dev = self._predict(params, "dev")
        if self.spec.tune_threshold:
            task, cases = self.spec.task, self.data.cases["dev"]
            settings = task.tune(
                self.data.scored("dev", cases), self.data.scored("dev", self._dev), self.setup.settings
            )
            self._dev = task.decide(self._dev, settings)
            self.setup = dataclasses.replace(self.setup, settings=settings)
        return {"eval": self.data.score(self.spec.task, "dev", self._dev)}

    def forget(self) -> None:
        """Drops the last evaluation, when the parameters to be written are not the ones that it scored."""
        self._dev = None

    def dev_scores(self, params: Params) -> dict[str, float]:
        """Returns the last evaluation's dev scores, or evaluates again if that was dropped."""
        return self.evaluate(params)["eval"] if self._dev is None else self.data.score(self.spec.task, "dev", self._dev)

    def outputs(self, params: Params, cases: Sequence[Any]) -> np.ndarray:
        """Returns the logits of each decision, for a task with a linear head."""
        return self.inputs.simple.task.outputs(cases, self._predictor(params))

    def calibrate(self, params: Params) -> float:
        """Returns the temperature that suits the held-out examples. The caller divides the head by it."""
        task, logits = self.inputs.simple.task, self.out_of_fold
        cases = self.data.scored("dev", self.data.cases["dev"]) if logits is None else self.data.cases["train"]
        logits = self.outputs(params, cases) if logits is None else logits
        targets = task.targets(cases, self.setup)
        temperature = hosts.first(lambda: linear.calibrate(logits, targets).temperature)
        if self.out_of_fold is not None:
            self.out_of_fold = self.out_of_fold / temperature
        self.forget()
        log.info(
            "The logits are divided by %g, which calibrates them on %d held-out examples.", temperature, len(cases)
        )
        return temperature

    def write_outputs(self, params: Params, outputs: Outputs) -> Results:
        if self._dev is None:  # No step was left to take, or an earlier one was kept.
            self.evaluate(params)
        predictions = {"dev": self._dev or []}
        for split in self.data.evaluated:
            if split not in predictions:
                predictions[split] = self._predict(params, split)
        results = {
            split: self.data.score(self.spec.task, split, found)
            for split, found in predictions.items()
            if self.data.has_labels(split)
        }
        baselines, others = self.inputs.baselines, self._beside_baselines(predictions) if self.spec.baselines else {}
        if isinstance(self.spec.task, SearchTask):
            others = {VERDICT: json.dumps(self._search_verdict(predictions, outputs), indent=2) + "\n"}
        hosts.first(lambda: outputs.write(predictions, results, baselines, others))
        for split, found in predictions.items():
            cut = [prediction for prediction in found if prediction.get("truncated")]
            log_truncation(len(cut), len(found), split, self.setup.settings)
        return results

    def _search_verdict(self, predictions: comparison.BySplit, outputs: Outputs) -> dict[str, Any]:
        summary, metric = outputs.folder / SUMMARY, self.spec.chosen_metric(self.data.labels)
        kept_start = hosts.first(lambda: summary.exists() and files.read_json(summary)["step"] == 0)
        others = self.inputs.baseline_predictions
        return comparison.search_verdict(self.spec.task, self.data, metric, predictions, others, kept_start)

    def _beside_baselines(self, predictions: comparison.BySplit) -> dict[str, str]:
        """Returns the contents of the verdict's file, and of the list of labels that look wrong."""
        task, data = self.spec.task, self.data
        metric = self.spec.metric or task.preferred_metric(data.cases["train"], data.labels)
        verdict = comparison.verdict(task, data, metric, predictions, self.inputs.baseline_predictions)
        texts = {VERDICT: json.dumps(verdict, indent=2) + "\n"}
        if (suspects := self.inputs.simple.suspects(self.out_of_fold)) is not None:
            texts[SUSPECTS] = "".join(json.dumps(suspect) + "\n" for suspect in suspects)
        return texts

    def _predict(self, params: Params, split: str) -> list[Prediction]:
        cases = self.data.cases[split]
        if self.out_of_fold is not None and cases is self.data.cases["train"]:
            return self.inputs.simple.task.from_logits(cases, [self.out_of_fold], self.setup)
        return self.spec.task.predict(cases, [self._predictor(params)])

    def _predictor(self, params: Params) -> Predictor:
        return Predictor(self.setup, functools.partial(self._logits, params))

    def _logits(self, params: Params, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns the logits as the exported model will give them."""
        outputs, scale = self.runner.run(self.forward, params, examples), self.setup.score_scale
        return [output * scale.deviation + scale.mean for output in outputs] if scale else outputs


class Verdict(NamedTuple):
    has_learned: bool
    is_sure: bool  # Whether the dev set is large enough to tell.
    sentence: str


def judge(task: Task, data: Splits, scores: Mapping[str, float]) -> Verdict | None:
    """Returns the verdict on a model with these dev scores, or None if its task has no guess to compare with."""
    guess = task.guess(data.cases["train"], data.labels)
    if guess is None or guess.metric not in scores:  # An earlier release stored fewer metrics.
        return None
    cases = data.scored("dev", data.cases["dev"])
    own = scores[guess.metric]
    guessed = task.score(cases, [guess.predict(case) for case in cases], data.labels)[guess.metric]
    if guessed == (0 if guess.metric in _ERRORS else 1):  # All the dev examples have that one answer.
        return None
    gain = 1 - own / guessed if guess.metric in _ERRORS else own - guessed
    has_learned = gain > min(_standard_error(len(cases)), _headroom(guess.metric, guessed) / 2)
    # Out of fold, the dev set is large only because the training set is that small.
    is_sure = len(cases) * (HELD_OUT if data.dev_is_train else 1) >= LEAST_TO_TELL

    compared = (
        f"dev {guess.metric} is {own:.4g} on {len(cases):,} examples, where {guess.description} gets {guessed:.4g}"
    )
    if has_learned:
        sentence = f"The model beats a guess: its {compared}."
    else:
        sentence = f"The model {'has learned' if is_sure else 'may have learned'} nothing: its {compared}."
    if len(cases) < LEAST_TO_TELL:
        sentence += " So few examples give only a rough score."
    return Verdict(has_learned, is_sure, sentence)


def _standard_error(count: int) -> float:
    """The largest that a share of so many examples can have. A smaller gain may well be luck."""
    return 0.5 / math.sqrt(count)


def _headroom(metric: str, guessed: float) -> float:
    """The gain of a perfect model."""
    return 1.0 if metric in _ERRORS else 1 - guessed
