"""Turns a finished run into its models: which step is taken, what its card says, and rows that it never trained.

A continued run never exports a step that is worse on held-out text than its start.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.sampling.examples import PAIR_KINDS
from bertjax.errors import UserError
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle, Change, History
from bertjax.model.parameters import Params
from bertjax.objectives.base import MODEL
from bertjax.pretraining.branching import BRANCH_STEP
from bertjax.pretraining.inputs import Inputs
from bertjax.pretraining.recipe import Phase, Recipe
from bertjax.system import hosts
from bertjax.text.tokenizer import Tokenizer
from bertjax.training import checkpoints, metrics
from bertjax.training.workdir import Workdir

_SPLIT = "eval"
_NOISE = 0.01  # The last step, which alone has had every phase, gives way only to a loss that is lower by this share.

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """The weights that become a run's model."""

    step: int
    params: Params | None  # None for those in that step's checkpoint.
    averaged: tuple[int, ...] = ()  # The steps of which they are the mean, if they are one.
    scores: Mapping[str, Mapping[str, float]] | None = None  # By split. None for those that the step logged.


def save_models(weights: Trained, tokenizer: Tokenizer, inputs: Inputs, run_recipe: Recipe, workdir: Workdir) -> None:
    """Writes the run's model, and any other that its objective has."""
    objective = run_recipe.phase_at(weights.step).objective
    models = objective.export(weights.params or checkpoints.params_at(workdir.checkpoints, weights.step), tokenizer)
    if inputs.start is None and not inputs.holds_records() and not objective.borrows_embeddings:
        models = {name: with_untrained_rows_filled(model, run_recipe) for name, model in models.items()}
    trained = trained_history(inputs, run_recipe, weights)
    for name in models.keys() - {MODEL}:
        huggingface.save(dataclasses.replace(models[name], history=trained), workdir.path / name)
    finished = dataclasses.replace(inputs.continuing(models[MODEL]), history=trained)
    huggingface.save(finished, workdir.model)  # Last, since it is the sign of the run's end.


class BestStep:
    """Follows one held-out loss through a run, across restarts. Every host must make one, and call every method."""

    def __init__(self, metric: str, workdir: Workdir):
        self._metric = metric
        self._workdir = workdir

        def logged() -> list[tuple[int, float]]:
            lines = metrics.read(workdir.path / metrics.METRICS)
            return [(line["step"], line[metric]) for line in lines if line["split"] == _SPLIT and metric in line]

        self._losses = dict(hosts.first(logged))

    def record(self, step: int, params: Params, results: dict[str, dict[str, float]]) -> None:
        if _SPLIT in results:
            self._losses[step] = results[_SPLIT][self._metric]

    def until(self, step: int) -> set[int]:
        """Returns the best of the steps up to `step`, whose checkpoint is to be kept, if any has been evaluated."""
        evaluated = [earlier for earlier in self._losses if earlier <= step]
        return {min(evaluated, key=self._losses.__getitem__)} if evaluated else set()

    def to_export(self, last: int) -> int:
        """Returns `last`, or an earlier step that was better. Refuses a run in which none was as good as the start."""
        losses = self._losses
        if 0 not in losses or last not in losses:
            return last
        kept = hosts.first(lambda: checkpoints.kept_steps(self._workdir.checkpoints))
        best = min((step for step in (last, *kept) if step in losses), key=losses.__getitem__)
        course = f"The held-out {self._metric} went from {losses[0]:.4f} to {losses[last]:.4f}"
        if losses[best] > losses[0]:
            raise UserError(
                f"{course}, and was no better in between, so the model has got worse and none is written. Try a lower "
                f"learning_rate or more text, in a new workdir. The last weights are {self._workdir.path}@{last}."
            )
        if losses[last] <= min(losses[0], (1 + _NOISE) * losses[best]):
            log.info("%s.", course)
            return last
        log.info("%s. It was lowest at step %d, with %.4f, so that step is the model.", course, best, losses[best])
        return best


def trained_history(inputs: Inputs, recipe: Recipe, weights: Trained) -> History:
    """Returns the history of the model that has these weights.

    It has no key that names a file, and none that a resumed run may change.
    """
    settings, step = inputs.settings, weights.step
    keys: dict[str, Any] = {
        "objective": settings.as_written["objective"],
        **inputs.objective_recipe,
        "optimizer": dataclasses.asdict(settings.run.optimizer),
        "seed": settings.run.seed,
    }
    if settings.wire_heads:
        keys["wire_heads"] = True
    if settings.resume_from:  # The steps before may have had another schedule than the one below.
        keys["resumed from another run at step"] = (inputs.workdir.stored_config() or {}).get(BRANCH_STEP)
    if step < recipe.phases[-1].stop:
        keys["kept for its held-out loss, the weights of step"] = step
    if weights.averaged:
        keys["the mean of the weights of steps"] = list(weights.averaged)
    for phase in recipe.phases:
        keys |= {f"phase {phase.number} {name}": value for name, value in _phase_keys(phase).items()}
    title = "Continued pre-training" if inputs.start else "Pre-training"
    return inputs.history.then(Change(title, keys, recipe.token_slots(step), _scores(inputs, weights), padded=True))


def with_untrained_rows_filled(model: Bundle, recipe: Recipe) -> Bundle:
    """Returns the model with copies of trained rows in place of its untrained token types and positions.

    Positions repeat from the first, which is how Longformer lengthened RoBERTa (Beltagy et al., 2020).
    """
    embeddings = dict(model.params["encoder"]["embeddings"])
    trained_types = 2 if any(phase.rows.examples in PAIR_KINDS for phase in recipe.phases) else 1
    if len(embeddings.get("token_type", ())) > trained_types:
        log.info("The token types that the run never read are exported as copies of those that it did.")
        embeddings["token_type"] = _repeating(embeddings["token_type"], 0, trained_types)
    first, longest = model.config.position_offset, max(phase.rows.length for phase in recipe.phases)
    if len(embeddings.get("position", ())) > first + longest:
        log.info("The run read %d positions. The later ones are exported as copies of those.", longest)
        embeddings["position"] = _repeating(embeddings["position"], first, longest)
    encoder = model.params["encoder"] | {"embeddings": embeddings}
    return dataclasses.replace(model, params=model.params | {"encoder": encoder})


def _phase_keys(phase: Phase) -> dict[str, Any]:
    return {
        "steps": phase.steps,
        "batch_size": phase.batch_size,
        "learning_rate": phase.peak_rate,
        "schedule": dataclasses.asdict(phase.schedule),
        "rows": dataclasses.asdict(phase.rows),
    } | ({"left to right": True} if phase.is_detour else {})


def _scores(inputs: Inputs, weights: Trained) -> dict[str, float]:
    """Returns the held-out scores of the weights. Training's lines hold timings, and a probe's has a file's name."""
    lines = [line for line in metrics.read(inputs.workdir.path / metrics.METRICS) if line["step"] == weights.step]
    by_split = weights.scores or {line["split"]: line for line in lines if line["split"].startswith(_SPLIT)}
    return {
        f"{split} {name}": round(value, 4)
        for split, values in by_split.items()
        for name, value in values.items()
        if name not in metrics.PLACE_KEYS
    }


def _repeating(table: np.ndarray, first: int, count: int) -> np.ndarray:
    """Returns the table with its `count` rows from `first` repeated to its end."""
    return np.concatenate([table[:first], table[first + np.arange(len(table) - first) % count]])
