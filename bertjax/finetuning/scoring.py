"""A model's predictions and scores on a run's splits, and the verdict on whether it has learned anything."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.finetuning.outputs import Baselines, Outputs, Results
from bertjax.finetuning.settings import TaskSpec
from bertjax.inference.runner import Forward, Runner
from bertjax.model.parameters import Params
from bertjax.system import hosts
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import Predictor, Setup, Task, log_truncation
from bertjax.text.examples import Example

LEAST_TO_TELL = 30  # Dev examples. With fewer, a model that has learned may well score no better than a guess.
_ERRORS = ("rmse",)  # The metrics of which less is better.


@dataclasses.dataclass
class Scorer:
    """Its methods take parameters that are on the mesh, and all hosts call them."""

    spec: TaskSpec
    data: Splits
    setup: Setup  # With the settings last chosen on dev, if any are tuned.
    runner: Runner
    forward: Forward
    _dev: list[Prediction] | None = None  # From the last evaluation, which the loop makes after its last step.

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

    def write_outputs(self, params: Params, outputs: Outputs, baselines: Baselines) -> Results:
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
        hosts.first(lambda: outputs.write(predictions, results, baselines))
        for split, found in predictions.items():
            cut = [prediction for prediction in found if prediction.get("truncated")]
            log_truncation(len(cut), len(found), split, self.setup.settings)
        return results

    def _predict(self, params: Params, split: str) -> list[Prediction]:
        predictor = Predictor(self.setup, functools.partial(self._logits, params))
        return self.spec.task.predict(self.data.cases[split], [predictor])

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
    is_sure = len(cases) >= LEAST_TO_TELL

    compared = (
        f"dev {guess.metric} is {own:.4g} on {len(cases):,} examples, where {guess.description} gets {guessed:.4g}"
    )
    if has_learned:
        sentence = f"The model beats a guess: its {compared}."
    else:
        sentence = f"The model {'has learned' if is_sure else 'may have learned'} nothing: its {compared}."
    if not is_sure:
        sentence += " So few examples give only a rough score."
    return Verdict(has_learned, is_sure, sentence)


def _standard_error(count: int) -> float:
    """The largest that a share of so many examples can have. A smaller gain may well be luck."""
    return 0.5 / math.sqrt(count)


def _headroom(metric: str, guessed: float) -> float:
    """The gain of a perfect model."""
    return 1.0 if metric in _ERRORS else 1 - guessed
