"""A look inside the encoder, for reports."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model import attention
from bertjax.model.block import Block, Context
from bertjax.model.config import ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.pattern import Pattern


def attention_weights(config: ModelConfig, encoder: Params, batch: Batch) -> jax.Array:
    """Every layer's attention probabilities, [layers, rows, heads, queries, keys], without dropout."""
    inputs: Any = Encoder(config).apply({"params": encoder}, batch, method=Encoder.all_layers)
    table: Any = Encoder(config).apply({"params": encoder}, method=Encoder.relative_table)
    context = Context(batch, relative_table=table)
    example_ids = batch["example_ids"]
    places = jnp.broadcast_to(jnp.arange(example_ids.shape[1]), example_ids.shape)

    def of_layer(layer: int) -> jax.Array:
        params = jax.tree.map(operator.itemgetter(0 if config.shared_layers else layer), encoder["layers"])
        block = Block(config, window=config.window(layer)).bind({"params": params})
        query, key, _ = block.project(inputs[layer], context)
        pattern = Pattern(example_ids, places, example_ids, causal=config.causal, window=block.window)
        return attention.probabilities(query, key, pattern, block.position_bias(query, key, context))

    return jnp.stack([of_layer(layer) for layer in range(config.num_hidden_layers)])
