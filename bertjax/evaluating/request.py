"""What every kind of evaluation is given, and what it gives back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from bertjax.data.tables.source import ReadOptions
from bertjax.inference.model import Model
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


class Evaluation(Protocol):
    """A module that scores one kind of model on one kind of data."""

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        """Returns the names of the `EvaluationRequest.options` that this kind of evaluation takes."""

    def applies(self, model: Model, request: EvaluationRequest) -> bool: ...

    def evaluate(self, model: Model, request: EvaluationRequest) -> Evaluated: ...
