"""The checked values of the config keys that every run has. docs/config.md explains each."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.model import attention
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import hardware, hosts
from bertjax.training.optimizer import Optimizer
from bertjax.training.step_cost import Pass

# Not part of a model's shape, so a run may change them in a model that it starts from.
_ADJUSTABLE = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "attention_output_dropout_prob",
    "initializer_range",
)
_WIDE_ENOUGH_FOR_BFLOAT16 = 192  # A hidden size. Below it, casts take back most of what a CPU's products gain.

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

    def execution(self, platform: str, trained: Sequence[Pass] = ()) -> Execution:
        """Returns how the model runs, until `autotune` has tried the kernels.

        For a training step, give its passes. Only training takes bfloat16 on a CPU, so that a run's scores are those
        that `evaluate` gives.
        """
        precision = hardware.precision_on(platform, self.precision)
        if precision == "auto" and platform == "cpu" and _bfloat16_pays_on_this_cpu(trained):
            precision = "bfloat16"
        execution = Execution.on(platform, precision, self.remat)
        if self.attention in ("plain", attention.DROPOUT_APART):
            execution = dataclasses.replace(execution, attention="plain")
        return execution if self.layers == "auto" else dataclasses.replace(execution, scan=self.layers == "scanned")


def _bfloat16_pays_on_this_cpu(passes: Sequence[Pass]) -> bool:
    """Several hosts keep to float32, since their processors may differ and their programs must not."""
    is_wide = any(one.model.hidden_size >= _WIDE_ENOUGH_FOR_BFLOAT16 for one in passes)
    return is_wide and hosts.count() == 1 and hardware.is_faster_in_bfloat16()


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
