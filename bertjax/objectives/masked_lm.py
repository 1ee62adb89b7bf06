"""The pre-training loss: masked words, plus next-sentence prediction when the batch has its labels.

Besides the encoder's inputs, a batch has `masked_positions`, `masked_ids` and `masked_weights` [rows, predictions],
and may have `cls_positions`, `next_sentence_labels` and `next_sentence_weights` [rows, examples].
"""

import functools

import jax
import jax.numpy as jnp

from bertjax.model.config import Execution, ModelConfig
from bertjax.model.heads import PreTraining
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.training.step import Loss, Sums


def cross_entropy(logits: jax.Array, labels: jax.Array, weights: jax.Array, prefix: str = "") -> Sums:
    """Sums of the loss and accuracy of `logits` [..., classes], named `prefix` + "loss" and "accuracy"."""
    # A select, unlike a gather, needs no communication when the classes are split over devices.
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(-1)
    best = jax.lax.stop_gradient(logits.max(-1))
    losses = jnp.log(jnp.exp(logits - best[..., None]).sum(-1)) + (best - chosen)
    count = weights.sum()
    return {
        f"{prefix}loss": ((losses * weights).sum(), count),
        f"{prefix}accuracy": (((chosen >= best) * weights).sum(), count),
    }


@functools.cache  # The same function each time, so that `jit` compiles it once.
def make_loss(config: ModelConfig, execution: Execution) -> Loss:
    model = PreTraining(config, execution)

    def loss(params: Params, batch: Batch, keys: jax.Array | None) -> Sums:
        logits: dict[str, jax.Array] = model.apply({"params": params}, batch, keys)  # type: ignore[assignment]
        sums = cross_entropy(logits["masked_lm"], batch["masked_ids"], batch["masked_weights"], "masked_lm_")
        if "next_sentence" in logits:
            labels, weights = batch["next_sentence_labels"], batch["next_sentence_weights"]
            sums |= cross_entropy(logits["next_sentence"], labels, weights, "next_sentence_")
        return sums

    return loss
