"""The encoder with a task's head on top."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.head_config import ONE_LAYER, SEVERAL_LAYERS, Head, Output
from bertjax.model.heads import Transform, pool
from bertjax.model.layers import Batch, dense, gather, random_normal

# [rows, examples]: where each of a row's packed examples begins and ends.
POSITIONS = ("first_positions", "last_positions")


def membership(batch: Batch) -> jax.Array:
    """bool [rows, examples, length]: which tokens each of a row's examples has."""
    firsts, lasts = (jnp.asarray(batch[name])[..., None] for name in POSITIONS)
    places = jnp.arange(batch["input_ids"].shape[1])
    return (firsts <= places) & (places <= lasts)


class LSTM(nn.Module):
    """One direction over packed rows. The state is cleared wherever the example changes."""

    config: ModelConfig
    size: int
    dtype: str
    reverse: bool

    @nn.compact
    def __call__(self, inputs: jax.Array, example_ids: jax.Array) -> jax.Array:
        initial = random_normal(self.config)
        projected = nn.Dense(4 * self.size, dtype=self.dtype, kernel_init=initial, name="input")(inputs)
        recurrent = self.param("recurrent", initial, (self.size, 4 * self.size)).astype(self.dtype)
        continues = example_ids == jnp.roll(example_ids, -1 if self.reverse else 1, axis=1)

        def advance(state: tuple[jax.Array, jax.Array], token: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
            from_input, keeps_state = token
            cell, hidden = (jnp.where(keeps_state[:, None], part, 0) for part in state)
            gates = (from_input + hidden @ recurrent).astype(jnp.float32)
            write, forget, content, read = jnp.split(gates, 4, axis=-1)
            cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(content)
            hidden = (jax.nn.sigmoid(read) * jnp.tanh(cell)).astype(self.dtype)
            return (cell, hidden), hidden

        zeros = jnp.zeros((inputs.shape[0], self.size))
        by_time = projected.swapaxes(0, 1), continues.swapaxes(0, 1)
        _, outputs = jax.lax.scan(advance, (zeros, zeros.astype(self.dtype)), by_time, reverse=self.reverse)
        return outputs.swapaxes(0, 1)


class BiLSTM(nn.Module):
    config: ModelConfig
    head: Head
    dtype: str

    @nn.compact
    def __call__(self, hidden: jax.Array, example_ids: jax.Array, keys: jax.Array | None) -> jax.Array:
        for layer in range(self.head.bilstm_layers):
            inputs = dropout.apply(hidden, self.head.dropout, dropout.site(keys, layer))
            directions = [
                LSTM(self.config, self.head.bilstm_size // 2, self.dtype, name == "backward", name=f"{name}_{layer}")
                for name in ("forward", "backward")
            ]
            hidden = jnp.concatenate([direction(inputs, example_ids) for direction in directions], axis=-1)
        return hidden


class LayerSum(nn.Module):
    """A learned average of [layers, ...]. Its logits are called `bias` so that they start level and are not decayed."""

    @nn.compact
    def __call__(self, layers: jax.Array) -> jax.Array:
        weights = jax.nn.softmax(self.param("bias", nn.initializers.zeros, (len(layers),)))
        return jnp.tensordot(weights.astype(layers.dtype), layers, 1)


class TaskNetwork(nn.Module):
    """Float32 logits: [rows, examples, outputs] if the head pools, else [rows, length, outputs]."""

    config: ModelConfig
    output: Output
    head: Head
    execution: Execution = Execution()

    @property
    def pools(self) -> bool:
        return self.output.pools

    @property
    def output_name(self) -> str:
        return self.output.name

    @nn.compact
    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        config, head, execution = self.config, self.head, self.execution
        hidden = self._vectors(batch, keys)
        if self.output.size is None:
            return hidden.astype(jnp.float32)

        if head.features == "last" and not head.bilstm_layers:
            if config.pre_norm:
                hidden = Transform(config, execution, name="transform")(hidden)
            elif self.pools:
                hidden = pool(config, execution, hidden)
        if self.output.has_dropout:
            hidden = dropout.apply(hidden, head.dropout, dropout.site(keys, config.num_hidden_layers + 1))
        return dense(config, self.output.size, "float32", self.output.name, use_bias=True)(hidden)

    def _vectors(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        """One for each example if the head pools, else one for each token."""
        head = self.head
        firsts, lasts = (jnp.asarray(batch[name]) for name in POSITIONS)
        encoder_keys = None if head.freeze_encoder else keys
        reads_one_token = self.pools and head.pooling != "mean"
        if reads_one_token and not head.bilstm_layers:  # The encoder's last layer then computes only those tokens.
            return self._features(batch, encoder_keys, lasts if head.pooling == "last" else firsts)

        hidden = self._features(batch, encoder_keys, None)
        if head.bilstm_layers:
            bilstm_keys = dropout.site(keys, self.config.num_hidden_layers + 2)
            bilstm = BiLSTM(self.config, head, self.execution.dtype, name="bilstm")
            hidden = bilstm(hidden, batch["example_ids"], bilstm_keys)
        if reads_one_token:  # Each direction is read where it has seen the whole example.
            forward, backward = jnp.split(hidden, 2, axis=-1)
            return jnp.concatenate([gather(forward, lasts), gather(backward, firsts)], axis=-1)
        if self.pools:
            inside = membership(batch)
            return (inside / inside.sum(-1, keepdims=True)) @ hidden
        return hidden

    def _features(self, batch: Batch, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        encoder = Encoder(self.config, self.execution, name="encoder")
        features = self.head.features
        if features == "last":
            return encoder(batch, keys, positions)
        layers = encoder.all_layers(batch, keys)
        if features in ONE_LAYER:
            return gather(layers[ONE_LAYER[features]], positions)
        blocks = layers[1:][SEVERAL_LAYERS[features]]
        if features.startswith("sum"):
            return gather(LayerSum(name="layer_sum")(blocks), positions)
        return gather(jnp.concatenate(list(blocks), axis=-1), positions)
