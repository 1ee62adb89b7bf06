"""Judges a run whose labels are too few to spare a dev set: each fold is predicted by a model that never saw it.

The folds' models are not kept. Their logits are, so that a killed run loses at most one fold, and chooses as before.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bertjax.errors import Diverged
from bertjax.finetuning.preparation import TrialInputs
from bertjax.finetuning.settings import Trial
from bertjax.system import files, hosts
from bertjax.tasks import linear
from bertjax.tasks.task import Setup
from bertjax.training import workdir

FOLDER = "folds"

log = logging.getLogger(__name__)

# From a fold's number and bool [training examples] that marks it, to its logits after training on the others.
TrainWithout = Callable[[int, np.ndarray], np.ndarray]


class Judged(NamedTuple):
    tunes_encoder: bool
    out_of_fold: np.ndarray  # The logits of the method that was chosen, [training examples, outputs].
    score: float  # Its value of the run's metric.


def judge(
    inputs: TrialInputs, trial: Trial, setup: Setup, place: workdir.Workdir, train_without: TrainWithout
) -> Judged:
    """Returns the better of the frozen encoder and the tuned one, of those that the config allows.

    They are compared by their loss, which a few examples measure far more steadily than accuracy.
    """
    spec, task, cases = inputs.spec, inputs.simple.task, inputs.data.cases["train"]
    candidates = {}  # Logits, by whether the encoder is tuned.
    if spec.only_fits or (spec.fit_head and trial.keep_best):
        candidates[False] = inputs.simple.frozen.out_of_fold / inputs.simple.starting_temperature
    if not spec.only_fits:
        candidates[True] = _tuned(inputs, trial, place, train_without)

    metric, targets = spec.chosen_metric(setup.labels), task.targets(cases, setup)
    losses, scores = {}, {}
    for is_tuned, logits in candidates.items():
        losses[is_tuned] = linear.calibrate(logits, targets, inputs.class_weights).loss
        scores[is_tuned] = task.score(cases, task.from_logits(cases, [logits], setup), setup.labels)[metric]
        encoder = "tuned" if is_tuned else "frozen"
        log.info(
            "Out of fold, the %s encoder has %s %.4f and loss %.4f.",
            encoder,
            metric,
            scores[is_tuned],
            losses[is_tuned],
        )
    tunes = hosts.first(lambda: min(losses, key=losses.__getitem__))
    if len(candidates) > 1:
        choice = "is tuned" if tunes else "stays frozen, and the head is fitted"
        log.info("By that loss, the encoder %s on all %s examples.", choice, f"{len(cases):,}")
    return Judged(tunes, candidates[tunes], scores[tunes])


def _tuned(inputs: TrialInputs, trial: Trial, place: workdir.Workdir, train_without: TrainWithout) -> np.ndarray:
    folds = np.array(inputs.data.folds)
    logits = np.zeros((len(folds), len(inputs.data.labels)))
    count = folds.max() + 1
    for fold in range(count):
        logits[folds == fold] = _of_fold(inputs, trial, place, fold, lambda fold: train_without(fold, folds == fold))
    return logits


def _of_fold(
    inputs: TrialInputs, trial: Trial, place: workdir.Workdir, fold: int, train: Callable[[int], np.ndarray]
) -> list[list[float]]:
    file = place.path / FOLDER / f"{fold + 1}.json"

    def stored() -> list[list[float]] | None:
        """Until a run has a checkpoint, another may take its workdir over."""
        found = files.read_json(file) if files.has_content(file) else None
        is_ours = found and not workdir.differences(found["config"], trial.recorded, inputs.fingerprints)
        return found["logits"] if found and is_ours else None

    if logits := hosts.first(stored):
        return logits
    log.info("Cross-validation: training without fold %d of %d.", fold + 1, max(inputs.data.folds) + 1)
    trained = train(fold)
    if not np.isfinite(trained).all():
        raise Diverged(f"The outputs of fold {fold + 1} are not finite", "Try a lower learning_rate.")
    content = {"config": {**trial.recorded, "fingerprints": inputs.fingerprints}, "logits": trained.tolist()}
    hosts.first(lambda: files.write_json(file, content))
    return trained.tolist()
