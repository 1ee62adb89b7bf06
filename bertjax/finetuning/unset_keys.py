"""Values for the keys that a config leaves unset, worked out from the starting model and the training set.

Each is logged with its reason and recorded with the run, which then keeps it whatever these rules become.
"""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.data.tables.source import names
from bertjax.errors import UserError, some
from bertjax.finetuning.settings import Sweep, TaskSpec
from bertjax.interop.bundle import Bundle
from bertjax.model.config import AUTO
from bertjax.tasks.splits import Splits

LEAST_STEPS = 300
MOST_EPOCHS = 30  # With very few examples, more passes only repeat what has been learned by heart.
LONGEST = 512  # Tokens. Past that, one long text would make every batch slow.
_BASE_WIDTH = 768
# Gives BERT-Tiny 3e-4 and BERT-Large 1e-5 where BERT-Base has 2e-5: the ends of the grids that their authors searched.
_RATE_EXPONENT = 1.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-5, 1e-3
BALANCED = "balanced"
_NAMED = re.compile(r"(?P<label>.+?)\s*[:=]\s*(?P<weight>[^:=]*)")

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    key: str
    value: Any
    reason: str  # Empty for a value that changes nothing, and is not logged.


def fill(sweep: Sweep, data: Splits, start: Bundle) -> Sweep:
    """Returns the sweep with a value for every key."""
    choices = list(_choices(sweep, data, start))
    for key, value, reason in choices:
        if reason:
            log.info("%s=%.60s: %s.", key, value, reason)
    return sweep.with_values({key: value for key, value, _ in choices}) if choices else sweep


def suitable_rate(spec: TaskSpec, start: Bundle) -> float:
    """A narrower model needs a higher rate, and so does a head that learns alone."""
    if spec.head.freeze_encoder:
        return _HIGHEST_RATE
    rate = spec.task.usual_rate * (_BASE_WIDTH / start.config.hidden_size) ** _RATE_EXPONENT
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


def _choices(sweep: Sweep, data: Splits, start: Bundle) -> Iterator[Choice]:
    spec = sweep.spec
    is_trained = spec.task.is_trained_for(start)
    if "learning_rate" in sweep.unset and is_trained:
        yield Choice("learning_rate", spec.task.usual_rate, "the initial model is already trained for this")
    elif "learning_rate" in sweep.unset:
        learner = "a head on a frozen encoder" if spec.head.freeze_encoder else "a model of this width"
        yield Choice("learning_rate", suitable_rate(spec, start), f"it suits {learner}")
    if "epochs" in sweep.unset:
        yield _epochs(sweep, len(data.cases["train"]))
    if "max_length" in sweep.unset:
        yield _own_length(start) if is_trained else _length(start)
    for name, value in spec.task.inherited(start).items():
        if f"task.{name}" in sweep.unset and value:
            yield Choice(f"task.{name}", value, "the initial model was trained with it")
    if "class_weights" in sweep.unset:
        yield _class_weights(spec, data)
    if spec.has_begun:
        return

    metric = spec.task.preferred_metric(data.cases["train"], data.labels)
    if sweep.trials[0].keep_best and not spec.metric and metric != spec.chosen_metric(data.labels):
        yield Choice("task.metric", metric, "accuracy would prefer a step that never predicts a rare class")
    if (
        spec.head.pooling == AUTO
        and start.task
        and start.task.kind == spec.task.kind
        and spec.task.head(data.labels).pools
    ):
        yield Choice("head.pooling", start.task.settings.get("pooling", "cls"), "the initial model was trained so")


def _epochs(sweep: Sweep, examples: int) -> Choice:
    usual = sweep.spec.task.usual_epochs
    if sweep.trials[0].steps:
        return Choice("epochs", usual, "")
    batch_size = max(trial.batch_size for trial in sweep.trials)
    needed = math.ceil(LEAST_STEPS * batch_size / examples)
    if needed <= usual:
        return Choice("epochs", usual, "the usual number")
    reason = f"{usual:g} epochs of {examples:,} examples would be only {math.ceil(usual * examples / batch_size)} steps"
    return Choice("epochs", float(min(needed, MOST_EPOCHS)), reason)


def _own_length(start: Bundle) -> Choice:
    return Choice("max_length", start.length_limit(None, start.own_length), "the initial model's own")


def _length(start: Bundle) -> Choice:
    trained_at = start.task.settings.get("max_length", 0) if start.task else 0
    length = min(start.config.max_position_embeddings, max(LONGEST, trained_at))
    return Choice("max_length", length, "texts are read whole up to that many tokens, and short ones cost no more")


def _class_weights(spec: TaskSpec, data: Splits) -> Choice:
    weights = spec.task.weights_for_rare_classes(data.cases["train"], data.labels)
    listed = ",".join(f"{weight:.4g}" for weight in weights)
    return Choice("class_weights", listed, "some classes are rare, and might never be predicted" if weights else "")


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
