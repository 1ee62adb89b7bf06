"""The checked values of the config keys that every run has. docs/config.md explains each."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from bertjax.errors import UserError
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import hardware
from bertjax.training.optimizer import Optimizer

# Not part of a model's shape, so a run may change them in a model that it starts from.
_ADJUSTABLE = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "attention_output_dropout_prob",
    "initializer_range",
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunSettings:
    seed: int
    optimizer: Optimizer

    mesh: Mapping[str, int]  # As asked for: one axis may be -1.
    accumulation: int  # 0 chooses it to fit the memory.
    remat: bool
    precision: str
    attention: str

    log_every: int
    eval_every: int
    checkpoint_every: int
    checkpoint_minutes: float
    keep_checkpoints: int
    keep_every: int
    hang_minutes: float
    profile_steps: int
    trackers: tuple[str, ...] = ()
    layers: str = "auto"
    max_skipped_steps: int = 50

    def execution(self, platform: str) -> Execution:
        """Returns how the model runs, with plain attention until `autotune` has tried the kernels."""
        execution = Execution.on(platform, hardware.precision_on(platform, self.precision), self.remat)
        return execution if self.layers == "auto" else dataclasses.replace(execution, scan=self.layers == "scanned")


@dataclasses.dataclass(frozen=True)
class ModelKeys:
    """The `model.*` keys that are set."""

    values: Mapping[str, Any]
    chosen_by_user: frozenset[str]  # The other values are a shipped config's.

    def new_model(self) -> ModelConfig:
        return ModelConfig(**self.values)

    def applied_to(self, given: ModelConfig, source: str = "init") -> ModelConfig:
        """A `given` model brings its own shape. It replaces a shipped config's, and the user's must agree with it."""
        adjusted = {name: value for name, value in self.values.items() if name in _ADJUSTABLE}
        differing = [
            name for name, value in self.values.items() if name not in adjusted and value != getattr(given, name)
        ]
        for name in differing:
            if name in self.chosen_by_user:
                advice = " To grow a vocabulary, use `bertjax vocab --extend`." if name == "vocab_size" else ""
                raise UserError(
                    f"model.{name}={self.values[name]} contradicts {source}, which has {name}={getattr(given, name)} "
                    f"and brings its own shape. Leave that key unset.{advice}"
                )
        if differing:
            replaced = ", ".join(f"{name}={getattr(given, name)}" for name in differing)
            log.info("%s brings its own shape, in place of the shipped config's: %s.", source, replaced)
        return dataclasses.replace(given, **adjusted)
