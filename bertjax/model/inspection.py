"""A look inside the encoder, for reports."""

import jax
import jax.numpy as jnp

from bertjax.model import attention
from bertjax.model.config import ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.pattern import Pattern


def attention_weights(config: ModelConfig, encoder: Params, batch: Batch) -> jax.Array:
    """[layers, rows, heads, queries, keys], without dropout."""
    inputs = Encoder(config).apply({"params": encoder}, batch, method=Encoder.all_layers)
    (rows, length), heads = batch["input_ids"].shape, config.num_attention_heads
    places = jnp.broadcast_to(jnp.arange(length), (rows, length))
    # Attending to values that are one-hot in their position gives the weights themselves.
    one_hot = jnp.broadcast_to(jnp.eye(length)[None, :, None], (rows, length, heads, length))

    def of_layer(layer: int) -> jax.Array:
        window = config.window(layer)

        def project(name: str) -> jax.Array:
            dense = encoder["layers"][name]
            outputs = inputs[layer] @ dense["kernel"][layer] + (dense["bias"][layer] if config.use_bias else 0)  # type: ignore[index]
            outputs = outputs.reshape(rows, length, heads, -1)
            theta = config.local_rope_theta if window else config.rope_theta
            return attention.rotate(outputs, batch["position_ids"], theta) if config.rotary else outputs

        pattern = Pattern(batch["example_ids"], places, batch["example_ids"], causal=config.causal, window=window)
        return attention.plain(project("query"), project("key"), one_hot, pattern).swapaxes(1, 2)

    return jnp.stack([of_layer(layer) for layer in range(config.num_hidden_layers)])
