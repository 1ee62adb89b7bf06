"""What every kind of evaluation is given, and what it gives back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.system import files
from bertjax.tasks import outcomes
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.task import from_fields


@dataclasses.dataclass(frozen=True)
class EvaluationRequest:
    model_name: str  # As it was typed.
    path: str | None  # Likewise. None is the dev set of the run that made the model.
    data_keys: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The `data.*` keys that the user set.
    max_length: int | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The flags that only some evaluations take.
    resamples: int = outcomes.RESAMPLES
    lowercase: bool | None = None
    strip_accents: bool | None = None

    @property
    def data(self) -> ReadOptions:
        """How to read a table, as far as the user has said."""
        return from_fields(ReadOptions, self.data_keys)


class Evaluated(NamedTuple):
    kind: str  # The result's "task".
    outcomes: Outcomes
    facts: Mapping[str, Any]  # More entries for the result.
    more: tuple[Outcomes, ...] = ()  # Scores that are counted over other units than the examples.


class Evaluation(Protocol):
    """What scores one kind of model on one kind of data."""

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        """Returns the names of the `EvaluationRequest.options` that this kind of evaluation takes."""

    def applies(self, model: Model, request: EvaluationRequest) -> bool: ...

    def evaluate(self, model: Model, request: EvaluationRequest) -> Evaluated: ...


def scores_and_intervals(found: Outcomes, resamples: int) -> dict[str, Any]:
    """Returns the scores, with their bootstrap intervals under "intervals" unless `resamples` is 0."""
    if not resamples:
        return found.scores()
    intervals = outcomes.bootstrap_intervals(found, resamples)
    return {**found.scores(), "intervals": {name: list(interval) for name, interval in intervals.items()}}


def open_baseline(request: EvaluationRequest, needs_head: bool) -> Model | None:
    """Loads the model that --baseline names, if any."""
    name = request.options.get("baseline")
    if name is None:
        return None
    baseline = load(name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    if needs_head:
        check_head(baseline, name)
    return baseline


def check_head(model: Model, name: str) -> None:
    """Refuses a model that cannot guess hidden pieces."""
    if "masked_lm" in model.parts:
        return
    advice = "Score it on a labelled file with --probe, or fine-tune it."
    if (generator := files.path(name) / "generator").exists():
        advice = f"Its generator has one: use --model {generator}. {advice}"
    raise UserError(f"{name} has no masked-LM head, which a corpus and minimal pairs need. {advice}")
