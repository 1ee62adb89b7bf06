"""The published optimizers and schedules. `optax.adamw` and `optax.lamb` differ from them in ways that show."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertjax.errors import UserError
from bertjax.model.parameters import Params, flatten, unflatten

OPTIMIZERS = ("bert_adam", "adamw", "lamb", "muon")
DECAYS = ("linear", "sqrt", "stable")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The defaults are the original's: Adam without bias correction, and no decay on biases and norms."""

    name: str = "bert_adam"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.01
    clip_norm: float = 1.0  # 0 turns clipping off.

    def __post_init__(self) -> None:
        if self.name not in OPTIMIZERS:
            raise UserError(f"optimizer.name={self.name!r} is not one of {', '.join(OPTIMIZERS)}.")
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1):
            raise UserError(f"optimizer.beta1={self.beta1} and optimizer.beta2={self.beta2} must be from 0 to below 1.")

    def update(
        self, params: Params, grads: Params, moments: dict[str, Params], step: Any, rate: Any
    ) -> tuple[Params, dict[str, Params], jax.Array]:
        """Returns the new parameters and moments, and the gradient's norm before clipping. `step` counts from 0."""
        norm = optax.tree.norm(grads)
        if self.clip_norm:
            grads = optax.tree.scale(self.clip_norm / jnp.maximum(norm, self.clip_norm), grads)
        mean = optax.tree.update_moment(grads, moments["mean"], self.beta1, 1)
        variance = optax.tree.update_moment(grads, moments["variance"], self.beta2, 2)
        moments = {"mean": mean, "variance": variance}
        if self.name != "bert_adam":
            mean = optax.tree.bias_correction(mean, self.beta1, step + 1)
            variance = optax.tree.bias_correction(variance, self.beta2, step + 1)

        updated = flatten(params)
        means, variances, gradients = flatten(mean), flatten(variance), flatten(grads)
        for name, value in updated.items():
            direction = means[name] / (jnp.sqrt(variances[name]) + self.epsilon)
            if self.name == "muon" and "/layers/" in name and name.endswith("kernel"):
                direction = _orthogonalize(self.beta1 * means[name] + (1 - self.beta1) * gradients[name])
            if not name.endswith(("bias", "scale")):
                direction += self.weight_decay * value
                if self.name == "lamb":
                    direction *= _trust_ratio(value, direction, stacked="/layers/" in name)
            updated[name] = value - rate * direction
        return unflatten(updated), moments, norm


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The learning rate as a share of its peak.

    "linear" is the original's 1 - t/T, which is measured from step 0 and so starts a little under the peak.
    "sqrt" is the square root of that. "stable" holds the peak, then falls as 1 - sqrt over the last `cooldown`.
    """

    warmup: float
    decay: str = "linear"
    cooldown: float = 0.2

    def __post_init__(self) -> None:
        if self.decay not in DECAYS:
            raise UserError(f"decay={self.decay!r} is not one of {', '.join(DECAYS)}.")
        if not (0 <= self.warmup <= 1 and 0 < self.cooldown <= 1):
            raise UserError(f"warmup={self.warmup} and cooldown={self.cooldown} are shares of the run, from 0 to 1.")

    def __call__(self, step: int, steps: int) -> float:
        warmup_steps = int(self.warmup * steps + 1e-6)
        if step < warmup_steps:
            return step / warmup_steps
        left = 1 - step / steps
        if self.decay == "stable":
            return 1 - max(0.0, 1 - left / self.cooldown) ** 0.5
        return left**0.5 if self.decay == "sqrt" else left


def _trust_ratio(value: jax.Array, direction: jax.Array, stacked: bool) -> jax.Array:
    """Google's LAMB ratio: one for each tensor, so one for each layer of a stack, and 1 where a norm is zero."""
    axes = tuple(range(stacked, value.ndim))
    size, stride = (jnp.linalg.vector_norm(array, axis=axes, keepdims=True) for array in (value, direction))
    return jnp.where((size > 0) & (stride > 0), size / stride, 1.0)


def _orthogonalize(matrices: jax.Array) -> jax.Array:
    """Muon's five Newton-Schulz steps on [layers, in, out], scaled to Adam's size so that one rate serves both."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide /= jnp.linalg.matrix_norm(wide, keepdims=True) + 1e-7

    def iterate(_: int, wide: jax.Array) -> jax.Array:
        gram = wide @ wide.mT
        return 3.4445 * wide + (-4.7750 * gram + 2.0315 * gram @ gram) @ wide

    wide = jax.lax.fori_loop(0, 5, iterate, wide)
    return (wide.mT if tall else wide) * 0.2 * wide.shape[2] ** 0.5
