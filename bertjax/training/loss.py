"""What the training step asks of an objective or a task: sums and counts, and how much each loss weighs.

Means are taken last, so padding, accumulation and evaluation all weight examples alike.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.readings import Readings

# The names of two sums that `vocabulary_cross_entropy` gives for training's sake.
LOG_PARTITION, _SQUARED_LOG_PARTITION = "log_partition", "squared_log_partition"


class Sum(NamedTuple):
    total: Any
    count: Any  # For a sum that is minimised, it may depend on the batch and on nothing else.

    def mean(self) -> Any:
        """Returns the mean, or 0 if nothing was counted. Python's floats stay such, and keep their precision."""
        where: Any = np.where if isinstance(self.count, float) else jnp.where
        return self.total / where(self.count == 0, 1, self.count)


# By name, each a `Sum`. For training's sake, an encoder's `Readings` may be there too, under its parameters' path.
Sums = dict[str, Any]


def combine(first: Sums, second: Sums) -> Sums:
    """Returns the sums of a whole batch, from those of its two parts."""
    return {
        name: jax.tree.map(jnp.maximum if isinstance(value, Readings) else jnp.add, value, second[name])
        for name, value in first.items()
    }


def reported(sums: Sums) -> dict[str, Sum]:
    """Returns the sums without those that only training uses."""
    return {
        name: value
        for name, value in sums.items()
        if isinstance(value, Sum) and name not in (LOG_PARTITION, _SQUARED_LOG_PARTITION)
    }


class RowKeys(NamedTuple):
    """Random keys [rows] for `model.dropout`'s hash. They follow from the seed, the step and the row alone."""

    dropout: jax.Array | None  # None in evaluation.
    sampling: jax.Array  # For any other randomness, such as a generator's. Evaluation has them too.


class Halves(NamedTuple):
    """A loss that couples rows, cut in two at the point where its rows first meet.

    Under accumulation the step then caches gradients: see `step._cached_gradients`.
    """

    # An array [rows, ...] in which no row depends on another. It is given only the arrays of `data.rows.arrays`.
    outputs: Callable[[Params, Batch, RowKeys], jax.Array]
    sums: Callable[[jax.Array, Batch], Sums]  # From the outputs of the whole batch, with no parameters.


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    sums: Callable[[Params, Batch, RowKeys], Sums]
    weights: Mapping[str, float]  # Training minimises the weighted means of these sums. The rest are only reported.
    # Whether a row's loss depends on other rows, as with in-batch negatives. Accumulation then needs `halves`.
    couples_rows: bool = False
    halves: Halves | None = None  # Together they must give what `sums` gives.
    z_loss: float = 0.0  # The weight of the mean squared log-partition, which `vocabulary_cross_entropy` gives.

    def metrics(self, sums: Sums) -> dict[str, Any]:
        """The mean of each sum, and under "loss" the weighted total, which leaves the z-loss out."""
        means = {name: value.mean() for name, value in reported(sums).items()}
        return means | {"loss": sum(weight * means[name] for name, weight in self.weights.items())}

    def minimised(self, sums: Sums) -> jax.Array:
        """The loss plus the z-loss: what training takes the gradient of."""
        loss = self.metrics(sums)["loss"]
        return loss + self.z_loss * sums[_SQUARED_LOG_PARTITION].mean() if self.z_loss else loss


def cross_entropy(logits: jax.Array, labels: jax.Array, weights: jax.Array, prefix: str = "") -> Sums:
    """Sums of the loss and accuracy of `logits` [..., classes], named `prefix` + "loss" and "accuracy"."""
    sums, _ = _cross_entropy(logits, labels, weights, prefix)
    return sums


def soft_cross_entropy(logits: jax.Array, probabilities: jax.Array, weights: jax.Array) -> Sums:
    """`cross_entropy` with a probability for each class as the target. The accuracy is against the likeliest."""
    losses = -(probabilities * jax.nn.log_softmax(logits)).sum(-1)
    sums = cross_entropy(logits, probabilities.argmax(-1), weights)
    return sums | {"loss": Sum((losses * weights).sum(), weights.sum())}


def vocabulary_cross_entropy(logits: jax.Array, labels: jax.Array, weights: jax.Array, prefix: str = "") -> Sums:
    """`cross_entropy`, with sums of the log-partition, log(sum(exp(logits))), and of its square.

    A softmax ignores a shift of all its logits, so they may drift until rounding harms them. The z-loss holds them.
    """
    sums, log_partition = _cross_entropy(logits, labels, weights, prefix)
    return sums | {
        LOG_PARTITION: Sum((log_partition * weights).sum(), weights.sum()),
        _SQUARED_LOG_PARTITION: Sum((jnp.square(log_partition) * weights).sum(), weights.sum()),
    }


def _cross_entropy(logits: jax.Array, labels: jax.Array, weights: jax.Array, prefix: str) -> tuple[Sums, jax.Array]:
    """The sums, and each prediction's log-partition."""
    # A select, unlike a gather, needs no communication when the classes are split over devices.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    label_logit = jnp.where(is_label, logits, 0).sum(-1)
    top_logit = jax.lax.stop_gradient(logits.max(-1))
    log_total = jnp.log(jnp.exp(logits - top_logit[..., None]).sum(-1))
    losses = log_total + (top_logit - label_logit)
    is_correct = label_logit >= top_logit
    count = weights.sum()
    sums = {
        f"{prefix}loss": Sum((losses * weights).sum(), count),
        f"{prefix}accuracy": Sum(jnp.where(is_correct, weights, 0).sum(), count),
    }
    return sums, log_total + top_logit
