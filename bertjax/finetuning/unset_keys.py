"""Values for the keys that a config leaves unset, worked out from the starting model and the training set.

Each is logged with its reason and recorded with the run, which then keeps it whatever these rules become.
"""

import collections
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import scipy

from bertjax.data.tables.source import names
from bertjax.errors import UserError, some
from bertjax.finetuning.settings import Sweep, TaskSpec
from bertjax.finetuning.simple_models import MOST_CLASSES
from bertjax.interop import mean_layer
from bertjax.interop.bundle import Bundle
from bertjax.model.config import AUTO
from bertjax.tasks.linear import has_linear_head
from bertjax.tasks.splits import FEW_LABELS, TRUSTED, Splits
from bertjax.tasks.task import Choice
from bertjax.tasks.texts import TextTask

LEAST_STEPS = 300
MOST_EPOCHS = 30  # With very few examples, more passes only repeat what has been learned by heart.
LONGEST = 512  # Tokens. Past that, one long text would make every batch slow.
_BASE_WIDTH = 768
# Gives BERT-Tiny 3e-4 and BERT-Large 1e-5 where BERT-Base has 2e-5: the ends of the grids that their authors searched.
_RATE_EXPONENT = 1.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-5, 1e-3
# A class among many is seldom in a batch, so its weights need more steps, and larger ones.
_MANY_CLASSES, _STEPS_FOR_A_CLASS, _RATE_FOR_MANY_CLASSES = 10, 30, 3
_STEPS_AFTER_FITTING, _EPOCHS_AFTER_FITTING = 75, 10  # The least, and the most.
_LEAST_TO_CALIBRATE = 30  # Held-out examples or entities.
_SIGNIFICANCE = 0.01
BALANCED = "balanced"
_NAMED = re.compile(r"(?P<label>.+?)\s*[:=]\s*(?P<weight>[^:=]*)")

log = logging.getLogger(__name__)


def fill(sweep: Sweep, data: Splits, start: Bundle, unlabelled: Sequence[Any] = ()) -> Sweep:
    """Returns the sweep with a value for every key."""
    choices: dict[str, Choice] = {}
    for choice in _choices(sweep, data, start, unlabelled):
        choices.setdefault(choice.key, choice)
    for key, value, reason in choices.values():
        if reason:
            log.info("%s=%.60s: %s.", key, value, reason)
    return sweep.with_values({key: value for key, value, _ in choices.values()}) if choices else sweep


def folds_asked_for(sweep: Sweep) -> int | None:
    """Returns the number of folds, or None if it is to follow from the number of labels."""
    spec = sweep.spec
    can_be_judged = _is_for_texts(spec) and not spec.teacher
    if spec.folds and not can_be_judged:
        raise UserError("folds is for classifying or scoring texts, without a teacher. Leave it unset.")
    is_open = {"folds", "keep_best"} <= sweep.unset and not sweep.trials[0].run.eval_every
    return None if is_open and can_be_judged and _chooses_how_to_train(sweep) else spec.folds


def why_no_head_fits(spec: TaskSpec, labels: Sequence[str]) -> str:
    """Returns what keeps a linear model from being this run's head, or "" if nothing does."""
    obstacles = {
        "a task other than classifying or scoring texts": not _is_for_texts(spec),
        "task.long_text=windows": spec.settings.in_windows,
        "head.features or head.bilstm_layers": spec.head.features != "last" or spec.head.bilstm_layers > 0,
        f"over {MOST_CLASSES:,} classes": len(labels) > MOST_CLASSES,
    }
    return next((obstacle for obstacle, is_there in obstacles.items() if is_there), "")


def suitable_rate(spec: TaskSpec, start: Bundle, labels: Sequence[str] = ()) -> float:
    """A narrower model needs a higher rate. So do many classes, and a head that learns alone."""
    if spec.head.freeze_encoder:
        return _HIGHEST_RATE
    rate = spec.task.usual_rate * (_BASE_WIDTH / start.config.hidden_size) ** _RATE_EXPONENT
    rate *= spec.task.rate_factor(start) or 1
    if _has_many_classes(spec, labels):
        rate *= _RATE_FOR_MANY_CLASSES
    return float(f"{min(max(rate, _LOWEST_RATE), _HIGHEST_RATE):.0e}")


def class_weights(spec: TaskSpec, data: Splits) -> tuple[float, ...]:
    """Returns the weight that the key `class_weights` gives each label, or none at all if it is empty."""
    written = spec.class_weights.strip()
    if not written:
        return ()
    balanced = spec.task.balanced_weights(data.cases["train"], data.labels)
    if balanced is None:
        raise UserError(
            f"class_weights={written} is only for classifying texts into classes, and not for scores, spans, choices, "
            "tags or embeddings. Leave it unset."
        )
    return balanced if written == BALANCED else parse_class_weights(written, data.labels)


def parse_class_weights(written: str, labels: Sequence[str]) -> tuple[float, ...]:
    """Either `spam:5,urgent:2`, in which the other labels weigh 1, or a number for each label in order."""
    entries = names(written.strip("()[]"))
    matches = [match for match in map(_NAMED.fullmatch, entries) if match]
    if not matches:
        weights = tuple(_number(entry, written, labels) for entry in entries)
        if len(weights) != len(labels):
            raise UserError(
                f"class_weights={written} has {len(weights)} number(s) for {len(labels)} classes ({some(labels)}). "
                f"Give one for each in that order, or name them, as in {labels[-1]}:5."
            )
        return weights
    if len(matches) < len(entries):
        raise UserError(f"class_weights={written} names the classes of some weights only. Name all of them, or none.")

    given: dict[str, float] = {}
    for match in matches:
        label = match["label"]
        if label not in labels:
            raise UserError(f"class_weights names {label!r}, which is not one of the classes ({some(labels)}).")
        if label in given:
            raise UserError(f"class_weights names {label!r} twice.")
        given[label] = _number(match["weight"], written, labels)
    return tuple(given.get(label, 1.0) for label in labels)


def _choices(sweep: Sweep, data: Splits, start: Bundle, unlabelled: Sequence[Any]) -> Iterator[Choice]:
    """Of two choices for one key, the first stands."""
    spec, cases = sweep.spec, data.cases["train"]
    is_trained = spec.task.is_trained_for(start)
    of_task = list(spec.task.worked_out(cases, start, sweep.trials[0].batch_size)) if sweep.unset else []
    of_task = [choice for choice in of_task if choice.key in sweep.unset]
    fit_head = _fit_head(sweep, data, start)
    length = _own_length(start) if is_trained else _length(start)
    length = next((choice for choice in of_task if choice.key == length.key), length)
    max_length = length.value if length.key in sweep.unset else spec.settings.max_length
    keep_best = _keep_best(sweep, data)
    always = [
        *of_task,
        _folds(data),
        fit_head,
        _rate(spec, data, start),
        _epochs(sweep, data, start, spec.task.estimated_items([*cases, *unlabelled], max_length), fit_head.value),
        length,
        keep_best,
        _calibrate(spec, data),
        Choice("baselines", has_linear_head(spec.task), ""),
    ]
    yield from (choice for choice in always if choice.key in sweep.unset)
    for name, value in spec.task.inherited(start).items():
        if f"task.{name}" in sweep.unset and value:
            yield Choice(f"task.{name}", value, "the initial model was trained with it")
    if "class_weights" in sweep.unset:
        yield _class_weights(spec, data, fit_head.value)
    if spec.has_begun:
        return

    metric = spec.task.preferred_metric(cases, data.labels)
    if keep_best.value and not spec.metric and metric != spec.chosen_metric(data.labels):
        yield Choice("task.metric", metric, "accuracy would prefer a step that never predicts a rare class")
    if spec.task.head(data.labels).pools:
        yield from _pooling(sweep, start, fit_head.value)


def _chooses_how_to_train(sweep: Sweep) -> bool:
    """Whether the user has left the rate and the length of training open. Otherwise the run is the one asked for."""
    return {"learning_rate", "epochs"} <= sweep.unset and not sweep.trials[0].steps


def _is_for_texts(spec: TaskSpec) -> bool:
    return isinstance(spec.task, TextTask) and has_linear_head(spec.task)


def _has_many_classes(spec: TaskSpec, labels: Sequence[str]) -> bool:
    return _is_for_texts(spec) and len(labels) >= _MANY_CLASSES


def _folds(data: Splits) -> Choice:
    reason = (
        f"a dev set of under {TRUSTED} examples would say little, so each training example is predicted out of fold"
    )
    return Choice("folds", len(set(data.folds)), reason if data.folds else "")


def _fit_head(sweep: Sweep, data: Splits, start: Bundle) -> Choice:
    spec, saved = sweep.spec, start.task
    has_head = saved and saved.kind == spec.task.kind and sorted(saved.labels) == sorted(data.labels)
    if "fit_head" not in sweep.unset or has_head or spec.teacher or why_no_head_fits(spec, data.labels):
        return Choice("fit_head", spec.fit_head, "")
    if start.embedding and not saved and not spec.head.freeze_encoder:
        return Choice("fit_head", True, "the initial model is an embedder, whose vectors are of use as they are")
    if not _chooses_how_to_train(sweep):
        return Choice("fit_head", False, "")
    if spec.head.freeze_encoder:
        return Choice("fit_head", True, "a head on a frozen encoder needs no steps")
    has_few = bool(data.folds) or len(data.cases["train"]) < FEW_LABELS - TRUSTED
    return Choice("fit_head", has_few, "so few labels cannot teach a head from random values" if has_few else "")


def _pooling(sweep: Sweep, start: Bundle, fit_head: bool) -> Iterator[Choice]:
    spec, saved = sweep.spec, start.task
    is_open = spec.head.pooling == AUTO and not spec.head.mean_layer
    if saved and saved.kind == spec.task.kind:
        if mean_layer.is_in(start) and "head.mean_layer" in sweep.unset:
            yield Choice("head.mean_layer", True, "the initial model has one")
        if is_open:
            yield Choice("head.pooling", saved.settings.get("pooling", "cls"), "the initial model was trained so")
        return
    made_for = start.embedding.pooling if start.embedding else ""
    is_usual = spec.head.features == "last" and not spec.head.bilstm_layers
    if not (is_open and is_usual and _is_for_texts(spec) and (made_for or fit_head)):
        return
    if made_for == "cls" and not start.config.causal:
        yield Choice("head.pooling", "cls", "the initial model was trained so")
    elif "head.mean_layer" in sweep.unset and mean_layer.suits(start.config):
        why = "the initial model was made for" if made_for else "an encoder that is not yet tuned says the most in"
        yield Choice("head.mean_layer", True, f"{why} the mean of its tokens, which one more layer gives any library")


def _rate(spec: TaskSpec, data: Splits, start: Bundle) -> Choice:
    if spec.task.rate_factor(start) is None:
        return Choice("learning_rate", spec.task.usual_rate, "the initial model is already trained for this")
    learner = "a head on a frozen encoder" if spec.head.freeze_encoder else "a model of this width"
    classes = f", with {len(data.labels)} classes" if _has_many_classes(spec, data.labels) else ""
    return Choice("learning_rate", suitable_rate(spec, start, data.labels), f"it suits {learner}{classes}")


def _epochs(sweep: Sweep, data: Splits, start: Bundle, examples: int, fit_head: bool) -> Choice:
    spec, usual = sweep.spec, sweep.spec.task.usual_epochs
    if sweep.trials[0].steps:
        return Choice("epochs", usual, "")
    least_steps, most_epochs = float(LEAST_STEPS), MOST_EPOCHS
    if fit_head:
        least_steps, most_epochs = _STEPS_AFTER_FITTING, _EPOCHS_AFTER_FITTING
    elif _has_many_classes(spec, data.labels):
        least_steps = max(least_steps, _STEPS_FOR_A_CLASS * len(data.labels))
    elif not spec.task.head(data.labels).pools:  # A narrow tagger has to learn the words themselves.
        least_steps *= max(math.sqrt(_BASE_WIDTH / start.config.hidden_size), 1)
    batch_size = max(trial.batch_size for trial in sweep.trials)
    needed = math.ceil(least_steps * batch_size / examples)
    if needed <= usual:
        return Choice("epochs", usual, "the usual number")
    reason = f"{usual:g} epochs of {examples:,} examples would be only {math.ceil(usual * examples / batch_size)} steps"
    return Choice("epochs", float(min(needed, most_epochs)), reason)


def _keep_best(sweep: Sweep, data: Splits) -> Choice:
    task = sweep.spec.task
    if "keep_best" not in sweep.unset or not (has_linear_head(task) and _chooses_how_to_train(sweep)):
        return Choice("keep_best", sweep.trials[0].keep_best, "")
    if data.folds:
        return Choice("keep_best", True, "")
    if task.scored_units(data.scored("dev", data.cases["dev"])) < TRUSTED:
        return Choice("keep_best", False, "the dev set is too small to choose a step, so the last is kept")
    return Choice("keep_best", True, "the dev set is large enough to choose a step")


def _calibrate(spec: TaskSpec, data: Splits) -> Choice:
    held_out = data.cases["train"] if data.folds else data.scored("dev", data.cases["dev"])
    has_classes = has_linear_head(spec.task) and len(data.labels) > 1
    return Choice("calibrate", has_classes and spec.task.scored_units(held_out) >= _LEAST_TO_CALIBRATE, "")


def _own_length(start: Bundle) -> Choice:
    return Choice("max_length", start.length_limit(None, start.own_length), "the initial model's own")


def _length(start: Bundle) -> Choice:
    trained_at = start.task.settings.get("max_length", 0) if start.task else 0
    length = min(start.config.max_position_embeddings, max(LONGEST, trained_at))
    return Choice("max_length", length, "texts are read whole up to that many tokens, and short ones cost no more")


def _class_weights(spec: TaskSpec, data: Splits, fit_head: bool) -> Choice:
    cases = data.cases["train"]
    weights = spec.task.weights_for_rare_classes(cases, data.labels)
    reason = "some classes are rare, and might never be predicted"
    if not weights and fit_head and len(cases) < FEW_LABELS and _are_uneven_by_chance(spec, cases, data.labels):
        weights = spec.task.balanced_weights(cases, data.labels) or ()
        reason = "in so few examples, the sizes of the classes may differ by chance alone"
    return Choice("class_weights", ",".join(f"{weight:.4g}" for weight in weights), reason if weights else "")


def _are_uneven_by_chance(spec: TaskSpec, cases: Sequence[Any], labels: Sequence[str]) -> bool:
    if len(labels) < 2 or getattr(spec.settings, "multi_label", False):
        return False
    counts = collections.Counter(case.label for case in cases).values()
    if len(set(counts)) == 1:
        return False
    even = len(cases) / len(counts)
    chi_square = sum((count - even) ** 2 / even for count in counts)
    return scipy.special.chdtrc(len(counts) - 1, chi_square) > _SIGNIFICANCE


def _number(text: str, written: str, labels: Sequence[str]) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise UserError(
            f"class_weights={written} has {text!r}, which is not a number above 0. The key takes {BALANCED}, or "
            f"weights such as {labels[-1]}:5."
        )
    return value
