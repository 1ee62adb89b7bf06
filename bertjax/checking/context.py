"""What `check` was asked for, and what one check leaves for the next."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from bertjax.checking.report import Journal

if TYPE_CHECKING:  # These need more than JAX.
    from bertjax.pretraining.inputs import Inputs
    from bertjax.pretraining.placement import Placement
    from bertjax.pretraining.recipe import Recipe
    from bertjax.pretraining.settings import Settings


@dataclasses.dataclass(frozen=True)
class Request:
    workdir: str | None
    output: str | None
    attention: str = "auto"
    settings: Settings | None = None
    why_no_settings: str = ""


@dataclasses.dataclass(frozen=True)
class OwnRun:
    """The config's run, as `train` would lay it on these devices."""

    inputs: Inputs
    recipe: Recipe
    placement: Placement


@dataclasses.dataclass
class Context:
    request: Request
    journal: Journal
    scratch: str | None  # The folder to write in. The workdir's check makes it the same on all hosts.
    own_run: OwnRun | None = None  # From the config's check.
    step_seconds: dict[int, float] = dataclasses.field(default_factory=dict)  # By phase, from the step's check.
