"""The loss of each kind of task, on a batch from `batches.labelled_arrays`."""

import jax
import jax.numpy as jnp

from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.task_heads import TaskModel
from bertjax.training.loss import Loss, RowKeys, Sum, Sums, cross_entropy


def make_loss(model: TaskModel) -> Loss:
    def loss(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        logits: jax.Array = model.apply({"params": params}, batch, keys.dropout)  # type: ignore[assignment]
        labels, weights = batch["labels"], batch["weights"]
        if model.kind == "span":
            return _span(logits, batch)
        if model.kind == "choice":
            return cross_entropy(logits.reshape(*labels.shape, -1), labels, weights)
        if model.labels == 1:
            return {"loss": Sum((jnp.square(logits[..., 0] - labels) * weights).sum(), weights.sum())}
        return cross_entropy(logits, labels, weights)

    return Loss(loss, {"loss": 1.0})


def _span(logits: jax.Array, batch: Batch) -> Sums:
    """The mean of the start's and the end's cross-entropy, each over the tokens of its own window."""
    firsts, lasts = batch["first_positions"][..., None], batch["last_positions"][..., None]  # [rows, slots, 1]
    places = jnp.arange(logits.shape[1])
    inside = (firsts <= places) & (places <= lasts)
    by_window = jnp.where(inside[:, :, None], logits.mT[:, None], -1e9)  # [rows, slots, 2, length]
    return cross_entropy(by_window, firsts + batch["labels"], batch["weights"][..., None].repeat(2, -1))
