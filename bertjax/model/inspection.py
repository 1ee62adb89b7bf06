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
    example_ids = batch["example_ids"]
    places = jnp.broadcast_to(jnp.arange(example_ids.shape[1]), example_ids.shape)

    def of_layer(layer: int) -> jax.Array:
        block = Block(config, window=config.window(layer))
        params = jax.tree.map(operator.itemgetter(layer), encoder["layers"])
        projected: Any = block.apply({"params": params}, inputs[layer], Context(batch), method=Block.project)
        query, key, _ = projected
        pattern = Pattern(example_ids, places, example_ids, causal=config.causal, window=block.window)
        return attention.probabilities(query, key, pattern)

    return jnp.stack([of_layer(layer) for layer in range(config.num_hidden_layers)])
