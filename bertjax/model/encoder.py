"""The BERT encoder: embeddings, then a stack of the blocks in `block.py`.

A row of a batch holds one example, or several packed end to end. A batch has four int arrays of shape [rows, length]:

    input_ids
    token_type_ids   sentence A or B
    example_ids      which of the row's examples a token belongs to, from 1, with 0 for padding
    position_ids     from 0 in each example

`keys` [rows] comes from `dropout.row_keys`, and `None` turns dropout off.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.axes import constrain
from bertjax.model.block import Block, Context, Hidden
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import UNSET, Batch, Norm
from bertjax.model.stack import Stack

INPUTS = ("input_ids", "token_type_ids", "example_ids", "position_ids")


class Embeddings(nn.Module):
    """The sum of each token's word, type and position embeddings, then a norm and dropout."""

    config: ModelConfig
    execution: Execution

    def setup(self) -> None:
        config = self.config
        width = config.hidden_size
        self.word = self.param("word", UNSET, (config.padded_vocab_size, width))
        if not config.rotary:
            self.position = self.param("position", UNSET, (config.max_position_embeddings, width))
        if config.type_vocab_size:
            self.token_type = self.param("token_type", UNSET, (config.type_vocab_size, width))
        self.norm = Norm(config, self.execution.dtype)

    def __call__(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        summed = _look_up(self.word, batch["input_ids"])
        # A select's gradient is a plain sum, where a look-up's would scatter every token into the same two rows.
        for type_id in range(self.config.type_vocab_size):
            has_type = batch["token_type_ids"][..., None] == type_id
            summed += jnp.where(has_type, self.token_type[type_id], 0)
        if not self.config.rotary:
            summed += _look_up(self.position, batch["position_ids"])
        return dropout.apply(self.norm(summed), self.config.hidden_dropout_prob, keys)


class Encoder(nn.Module):
    """Its parameters are `embeddings` and `layers`. Each array of `layers` has the layer as its first axis."""

    config: ModelConfig
    execution: Execution = Execution()

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.execution)
        if self.is_initializing():
            self.put_variable("params", "layers", _new_layers(self.config, self.make_rng("params")))

    def __call__(self, batch: Batch, keys: jax.Array | None = None, positions: jax.Array | None = None) -> jax.Array:
        """The last layer's output, [rows, length, hidden]; or [rows, n, hidden] at indices `positions` [rows, n]."""
        batch = _inputs(batch)
        embedded = self.embeddings(batch, dropout.site(keys, 0))
        return self._stack(batch, keys).last_output(embedded, positions)

    def all_layers(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """[1 + layers, rows, length, hidden]: the embeddings, then each layer's normalised output."""
        batch = _inputs(batch)
        embedded = self.embeddings(batch, dropout.site(keys, 0))
        return jnp.stack([embedded, *self._stack(batch, keys).all_outputs(embedded)])

    def _stack(self, batch: Batch, keys: jax.Array | None) -> Stack:
        return Stack(self.config, self.execution, self.get_variable("params", "layers"), batch, keys)


def _inputs(batch: Batch) -> Batch:
    return {name: jnp.asarray(batch[name], jnp.int32) for name in INPUTS}


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return constrain(jnp.asarray(table)[ids], "batch")


def _new_layers(config: ModelConfig, key: jax.Array) -> Any:
    """Every layer's parameters, stacked. Flax finds their shapes by running a block on one token."""
    token = jnp.zeros((1, 1, config.hidden_size))
    hidden = Hidden(residual=token, normed=token)
    context = Context({name: jnp.zeros((1, 1), jnp.int32) for name in INPUTS})

    def new_layer(key: jax.Array) -> Any:
        return Block(config, parent=None).init(key, hidden, context)["params"]

    return jax.vmap(new_layer)(jax.random.split(key, config.num_hidden_layers))
