"""What the first block reads: each token's word, type and position embeddings, summed and normalised."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.axes import constrain
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Batch, Norm, dense, random_normal


class Embeddings(nn.Module):
    """[rows, length, hidden]. With an `embedding_size`, the tables have that width, and a dense layer follows."""

    config: ModelConfig
    execution: Execution

    def setup(self) -> None:
        config, dtype = self.config, self.execution.dtype
        width = config.embedding_width
        self.word = self.param("word", random_normal(config), (config.padded_vocab_size, width))
        if config.position_rows:
            self.position = self.param("position", random_normal(config), (config.position_rows, width))
        if config.type_vocab_size:
            self.token_type = self.param("token_type", random_normal(config), (config.type_vocab_size, width))
        self.norm = Norm(config, dtype, width)
        if config.embedding_size:
            self.projection = dense(config, config.hidden_size, dtype, "projection")

    def __call__(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        config = self.config
        summed = self._with_types(_look_up(self.word, batch["input_ids"]), batch["token_type_ids"])
        if config.position_rows:
            summed += _look_up(self.position, _position_rows(batch, config.position_offset))
        embedded = dropout.apply(self.norm(summed), config.hidden_dropout_prob, keys)
        return self.projection(embedded) if config.embedding_size else embedded

    def _with_types(self, summed: jax.Array, type_ids: jax.Array) -> jax.Array:
        if self.config.type_vocab_size == 1:  # Both texts of a pair have the one type that there is.
            return summed + self.token_type[0]
        # A select's gradient is a plain sum, where a look-up's would scatter every token into the same two rows.
        for type_id in range(self.config.type_vocab_size):
            summed += jnp.where(type_ids[..., None] == type_id, self.token_type[type_id], 0)
        return summed


def _position_rows(batch: Batch, offset: int) -> jax.Array:
    """The row of the position table that each token reads.

    RoBERTa's offset is its padding id plus one. That piece reads the row of its own id and takes up no position,
    even in the middle of a text.
    """
    position_ids = batch["position_ids"]
    if not offset:
        return position_ids
    pad_id = offset - 1
    is_pad = batch["input_ids"] == pad_id
    pads_so_far = jnp.cumsum(is_pad, axis=1, dtype=jnp.int32)
    pads_before = jnp.where(is_pad, pads_so_far - 1, pads_so_far)
    example_starts = jnp.maximum(jnp.arange(position_ids.shape[1]) - position_ids, 0)
    pads_before_example = jnp.take_along_axis(pads_before, example_starts, axis=1, mode="promise_in_bounds")
    return jnp.where(is_pad, pad_id, offset + position_ids - (pads_before - pads_before_example))


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return constrain(jnp.asarray(table)[ids], "batch")
