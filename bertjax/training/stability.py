"""What a step measures so that trouble can be seen coming, and where its values stopped being finite if they did.

A *place* is a part of the model that is measured as one, named by its parameters' path: `encoder/embeddings`,
`encoder/layers/0`, `pooler`. For each, the step's metrics say whether its gradient is finite, and an
encoder's readings say where its outputs stopped being so.

`LossWatch` tells a run that has blown up from one that has had a spike. `SkipWatch` follows the steps that are skipped
as not finite. The step itself counts those, in the checkpoint, so a restart does not forget them.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.errors import some
from bertjax.model import axes, parameters
from bertjax.model.parameters import Params
from bertjax.model.readings import Readings
from bertjax.system import hosts
from bertjax.training.loss import LOG_PARTITION, Sums

NOT_FINITE = "not_finite/"  # Begins the names of the metrics that `origin` reads. They are not logged.
_STACK = "encoder/layers"
_SAMPLED_LINES = 64  # Of each matrix, for the size of its update.
_TOO_LARGE_TO_SQUARE = 1e19  # In float32.

# Guessing at random over a vocabulary costs about 10, and a run starts there or below. A spike takes it back to about
# that level. A run that has blown up is many times above it.
_LEAST_SCALE = 5.0
_SOUND, _BLOWN_UP = 2.0, 5.0  # Multiples of the run's first loss, or of `_LEAST_SCALE` if that is more.
_PATIENCE = 5  # Steps in a row.

log = logging.getLogger(__name__)


def of_step(sums: Sums, grads: Params) -> dict[str, jax.Array]:
    """The metrics that come from inside a step. Those of a stack of layers are [layers]."""
    found = {}
    encoders = {path: readings for path, readings in sums.items() if isinstance(readings, Readings)}
    if encoders:
        found["max_attention_logit"] = jnp.stack([one.max_attention_logit for one in encoders.values()]).max()
    for path, readings in encoders.items():
        found[f"{NOT_FINITE}output/{path}/embeddings"] = readings.first_not_finite[0]
        found[f"{NOT_FINITE}output/{path}/layers"] = readings.first_not_finite[1:]
    if LOG_PARTITION in sums:
        found[LOG_PARTITION] = sums[LOG_PARTITION].mean()
    for place, size in _sizes(grads).items():
        found[f"{NOT_FINITE}gradient/{place}"] = ~(size < _TOO_LARGE_TO_SQUARE)
    return found


@jax.jit
def sample_weights(params: Params) -> dict[str, jax.Array]:
    """Evenly spaced lines of each matrix in the layers, for `update_ratios` to compare with after a step.

    Measuring updates inside the step would make the compiler store them, and would cost the steps that are not logged.
    """
    sample = {}
    for name, leaf in parameters.flatten(params).items():
        if _STACK in name and name.endswith("kernel"):
            axis = 1 if name.endswith("output/kernel") else 2  # Not the hidden axis, which devices share out.
            stride = max(leaf.shape[axis] // _SAMPLED_LINES, 1)
            sample[name] = jax.lax.slice_in_dim(leaf, 0, None, stride, axis)
    return sample


@jax.jit
def update_ratios(before: dict[str, jax.Array], params: Params) -> dict[str, jax.Array]:
    """The norm of a matrix's update over that of its weights: the mean and the largest, of the layers' matrices."""
    after = sample_weights(params)

    def norms(matrices: jax.Array) -> jax.Array:
        return jnp.linalg.vector_norm(matrices, axis=(1, 2))

    ratios = jnp.concatenate([norms(after[name] - before[name]) / norms(before[name]) for name in before])
    return {"update_ratio": axes.constrain(ratios.mean()), "max_update_ratio": axes.constrain(ratios.max())}


def origin(metrics: Mapping[str, float]) -> str:
    """Returns where a skipped step's values began to be non-finite, in words that follow "in"."""
    if places := _not_finite(metrics, "output"):
        return f"the output of {some(places)}"
    if not math.isfinite(metrics["loss"]):
        has_readings = "max_attention_logit" in metrics
        return "a head or the loss, after the encoder" if has_readings else "the forward pass"
    places = _first_going_backwards(_not_finite(metrics, "gradient"))
    return f"the gradient of {some(places)}" if places else "the gradient's norm"


class LossWatch:
    """It is given no skipped step, so only weights that gave a finite loss and gradient come to be trusted."""

    def __init__(self, stops_blow_ups: bool):
        """Without `stops_blow_ups`, no loss is too high."""
        self._scale: float | None = None if stops_blow_ups else math.inf
        self._steps_high = self._steps_blown_up = 0  # In a row.
        self.last_sound_step = 0

    def add(self, step: int, loss: float) -> None:
        if self._scale is None:
            self._scale = max(loss, _LEAST_SCALE)
        self._steps_high = self._steps_high + 1 if loss >= _SOUND * self._scale else 0
        if not self.is_high:
            self.last_sound_step = step
        self._steps_blown_up = self._steps_blown_up + 1 if loss > _BLOWN_UP * self._scale else 0

    @property
    def is_high(self) -> bool:
        """Whether the latest loss was not sound. One odd batch can do that."""
        return self._steps_high > 0

    @property
    def has_blown_up(self) -> bool:
        return self._steps_blown_up >= _PATIENCE

    @property
    def is_unfit_to_end(self) -> bool:
        """Whether the weights are in a spike, which a run that ends here has no steps left to recover from."""
        return self._steps_high >= _PATIENCE or self._steps_blown_up > 0

    @property
    def trusted_step(self) -> int:
        """The last step after which the weights are known to be sound. A step's loss is that of the weights before."""
        return self.last_sound_step - 1


class SkipWatch:
    def __init__(self, max_skipped_steps: int, dtype: str):
        self._limit = max_skipped_steps
        self._dtype = dtype
        self.total = self.in_a_row = 0
        self._origin = ""  # Of the non-finite values in the latest step that was skipped.
        self._loss_is_finite = True  # In the latest step.

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self.total, self.in_a_row = int(metrics["skipped_steps"]), int(metrics["skipped_in_a_row"])
        self._loss_is_finite = math.isfinite(metrics["loss"])
        if not self.in_a_row:
            return
        self._origin = origin(metrics)
        if self.in_a_row == 1 and hosts.index() == 0:
            log.warning(f"Step {step:,} is skipped ({self.total:,} so far): non-finite values began in {self._origin}.")

    def problem(self, step: int) -> str:
        """Why the run must stop after `step`, or nothing."""
        if self.in_a_row <= self._limit:
            return ""
        return (
            f"{self.in_a_row:,} step(s) in a row, up to step {step:,}, had non-finite values, which began in "
            f"{self._origin}. That is more than max_skipped_steps={self._limit}"
        )

    def problem_at_the_end(self, last_step: int, has_held_out_loss: bool) -> str:
        """Why the last weights are no result, or nothing. A run may end before a streak can reach the limit."""
        if self.total > last_step / 2:
            began = f", which last began in {self._origin}" if self._origin else ""
            return f"{self.total:,} of the run's {last_step:,} steps were skipped for non-finite values{began}"
        if not (self._loss_is_finite or has_held_out_loss):
            return f"The last weights have given only non-finite losses, which began in {self._origin}"
        return ""

    def as_an_aside(self) -> str:
        """Returns a sentence for the end of another message that non-finite values have caused."""
        return f", and the step's non-finite values began in {self._origin}" if self.in_a_row else ""

    def advice(self, can_wait: bool) -> str:
        """The flags with which the same workdir may get past the problem. `can_wait` is whether steps are left."""
        flags = []
        if self._dtype != "float32":
            flags.append("--config.precision=float32, which may keep the values finite")
        if can_wait:
            flags.append(f"--config.max_skipped_steps={10 * self.in_a_row}, which waits out a longer burst")
        return f"Or run the same command with {', or with '.join(flags)}." if flags else ""


def _not_finite(metrics: Mapping[str, float], kind: str) -> list[str]:
    prefix = f"{NOT_FINITE}{kind}/"
    return [name.removeprefix(prefix) for name, flag in metrics.items() if name.startswith(prefix) and flag]


def _first_going_backwards(places: list[str]) -> list[str]:
    """Returns the places where a bad gradient began, on its way from the heads to the embeddings."""
    if heads := [place for place in places if "encoder/" not in place and "embeddings" not in place]:
        return heads
    layers = [place.rpartition("/") for place in places if _STACK in place]
    highest = [f"{stack}/{layer}" for stack, _, layer in layers if f"{stack}/{int(layer) + 1}" not in places]
    return highest or places


def _sizes(tree: Params) -> dict[str, Any]:
    """The sum of absolute values in each place. Squares would be shared with the gradient's norm, and so be stored."""
    sizes: dict[str, Any] = {}
    for name, leaf in parameters.flatten(tree).items():
        place = _place(name)
        first_axis = 1 if place.endswith(_STACK) else 0
        sizes[place] = sizes.get(place, 0) + jnp.abs(leaf).sum(tuple(range(first_axis, leaf.ndim)))
    return sizes


def _place(name: str) -> str:
    path = name.split("/")
    if "encoder" in path:
        return "/".join(path[: path.index("encoder") + 2])
    return "/".join(path[:-1]) or name
