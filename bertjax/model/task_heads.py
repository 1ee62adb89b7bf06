"""The encoder with a task's head on top."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.head_config import ONE_LAYER, SEVERAL_LAYERS, Head
from bertjax.model.heads import Transform, pool
from bertjax.model.layers import UNSET, Batch, dense, gather

# [rows, inputs]: where each of a row's packed inputs begins and ends.
POSITIONS = ("first_positions", "last_positions")


class LSTM(nn.Module):
    """One direction over packed rows. The state is cleared wherever the example changes."""

    size: int
    dtype: str
    reverse: bool

    @nn.compact
    def __call__(self, inputs: jax.Array, example_ids: jax.Array) -> jax.Array:
        projected = nn.Dense(4 * self.size, dtype=self.dtype, kernel_init=UNSET, name="input")(inputs)
        recurrent = self.param("recurrent", UNSET, (self.size, 4 * self.size)).astype(self.dtype)
        continues = example_ids == jnp.roll(example_ids, -1 if self.reverse else 1, axis=1)

        def advance(state: tuple[jax.Array, jax.Array], token: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
            cell, hidden = (jnp.where(token[1][:, None], part, 0) for part in state)
            gates = (token[0] + hidden @ recurrent).astype(jnp.float32)
            write, forget, content, read = jnp.split(gates, 4, axis=-1)
            cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(content)
            hidden = (jax.nn.sigmoid(read) * jnp.tanh(cell)).astype(self.dtype)
            return (cell, hidden), hidden

        zeros = jnp.zeros((inputs.shape[0], self.size))
        by_time = projected.swapaxes(0, 1), continues.swapaxes(0, 1)
        return jax.lax.scan(advance, (zeros, zeros.astype(self.dtype)), by_time, reverse=self.reverse)[1].swapaxes(0, 1)


class BiLSTM(nn.Module):
    head: Head
    dtype: str

    @nn.compact
    def __call__(self, hidden: jax.Array, example_ids: jax.Array, keys: jax.Array | None) -> jax.Array:
        for layer in range(self.head.bilstm_layers):
            inputs = dropout.apply(hidden, self.head.dropout, dropout.site(keys, layer))
            directions = [
                LSTM(self.head.bilstm_size // 2, self.dtype, name == "backward", name=f"{name}_{layer}")
                for name in ("forward", "backward")
            ]
            hidden = jnp.concatenate([direction(inputs, example_ids) for direction in directions], axis=-1)
        return hidden


class LayerSum(nn.Module):
    """A learned average of [layers, ...]. Its logits are called `bias` so that they start level and are not decayed."""

    @nn.compact
    def __call__(self, layers: jax.Array) -> jax.Array:
        weights = jax.nn.softmax(self.param("bias", UNSET, (len(layers),)))
        return jnp.tensordot(weights.astype(layers.dtype), layers, 1)


class TaskModel(nn.Module):
    """Float32 logits: [rows, inputs, outputs] for classification and choice, else [rows, length, outputs]."""

    config: ModelConfig
    kind: str
    labels: int
    head: Head
    execution: Execution = Execution()

    @property
    def pools(self) -> bool:
        return self.kind in ("classification", "choice")

    @property
    def output_name(self) -> str:
        return "span" if self.kind == "span" else "classifier"

    @nn.compact
    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        config, head, execution = self.config, self.head, self.execution
        firsts, lasts = (jnp.asarray(batch[name]) for name in POSITIONS)
        one_token = self.pools and head.pooling != "mean"
        wanted = (lasts if head.pooling == "last" else firsts) if one_token and not head.bilstm_layers else None
        hidden = self._features(batch, None if head.freeze_encoder else keys, wanted)

        if head.bilstm_layers:
            bilstm_keys = dropout.site(keys, config.num_hidden_layers + 2)
            hidden = BiLSTM(head, execution.dtype, name="bilstm")(hidden, batch["example_ids"], bilstm_keys)
            if one_token:  # Each direction is read where it has seen the whole input.
                forward, backward = jnp.split(hidden, 2, axis=-1)
                hidden = jnp.concatenate([gather(forward, lasts), gather(backward, firsts)], axis=-1)
        if self.pools and not one_token:
            places = jnp.arange(hidden.shape[1])
            inside = (firsts[..., None] <= places) & (places <= lasts[..., None])
            hidden = (inside / inside.sum(-1, keepdims=True)) @ hidden
        if head.features == "last" and not head.bilstm_layers:
            if config.pre_norm:
                hidden = Transform(config, execution, name="transform")(hidden)
            elif self.pools:
                hidden = pool(config, execution, hidden)

        if self.kind != "span":  # The original's span head has no dropout.
            hidden = dropout.apply(hidden, head.dropout, dropout.site(keys, config.num_hidden_layers + 1))
        outputs = {"span": 2, "choice": 1}.get(self.kind, self.labels)
        return dense(config, outputs, "float32", self.output_name, use_bias=True)(hidden)

    def _features(self, batch: Batch, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        encoder, features = Encoder(self.config, self.execution, name="encoder"), self.head.features
        if features == "last":
            return encoder(batch, keys, positions)
        layers = encoder.all_layers(batch, keys)
        if features in ONE_LAYER:
            return gather(layers[ONE_LAYER[features]], positions)
        layers = layers[1:][SEVERAL_LAYERS[features]]
        joined = LayerSum(name="layer_sum")(layers) if features.startswith("sum") else jnp.concatenate(list(layers), -1)
        return gather(joined, positions)
