"""The encoder with a task's head on top."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import dropout
from bertjax.model.config import ONE_LAYER, POOLINGS, SEVERAL_LAYERS, Execution, Head, HeadOptions, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.heads import Transform, pool
from bertjax.model.layers import Batch, dense, gather, random_normal

# [rows, examples]: where each of a row's packed examples begins and ends.
POSITIONS = ("first_positions", "last_positions")

# Runs the encoder. Given indices [rows, n] it returns the vectors of those tokens, and given None those of all.
Encode = Callable[[jax.Array | None], jax.Array]


def membership(batch: Batch) -> jax.Array:
    """bool [rows, examples, length]: which tokens each of a row's examples has."""
    firsts, lasts = (jnp.asarray(batch[name])[..., None] for name in POSITIONS)
    places = jnp.arange(batch["input_ids"].shape[1])
    return (firsts <= places) & (places <= lasts)


def pool_tokens(encode: Encode, batch: Batch, poolings: Sequence[str], skipped: int = 0) -> jax.Array:
    """Returns one vector for each example, [rows, examples, width]. Training and serving both pool here.

    `poolings` have sentence-transformers' names, and several are put end to end. The first `skipped` tokens of each
    example are left out.
    """
    firsts, lasts = (jnp.asarray(batch[name]) for name in POSITIONS)
    if skipped:
        firsts = jnp.minimum(firsts + skipped, lasts)
    one_token = {"cls": firsts, "lasttoken": lasts}
    if len(poolings) == 1 and poolings[0] in one_token:  # The last layer then computes only those tokens.
        return encode(one_token[poolings[0]])

    hidden = encode(None)
    inside = membership({**batch, "first_positions": firsts})

    def pooled(name: str) -> jax.Array:
        if name in one_token:
            return gather(hidden, one_token[name])
        if name == "max":
            return jnp.where(inside[..., None], hidden[:, None], -jnp.inf).max(axis=2)
        weights = inside * (batch["position_ids"][:, None] + 1) if name == "weightedmean" else inside
        total = weights.sum(-1, keepdims=True)
        return (weights / (jnp.sqrt(total) if name == "mean_sqrt_len_tokens" else total)) @ hidden

    return jnp.concatenate([pooled(name) for name in poolings], axis=-1)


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
    options: HeadOptions
    dtype: str

    @nn.compact
    def __call__(self, hidden: jax.Array, example_ids: jax.Array, keys: jax.Array | None) -> jax.Array:
        for layer in range(self.options.bilstm_layers):
            inputs = dropout.apply(hidden, self.options.dropout, dropout.site(keys, layer))
            directions = [
                LSTM(self.config, self.options.bilstm_size // 2, self.dtype, name == "backward", name=f"{name}_{layer}")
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
    """Float32 logits: [rows, examples, ...] if the head pools, else [rows, length, ...]."""

    config: ModelConfig
    head: Head
    options: HeadOptions
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        config, head, options = self.config, self.head, self.options
        if not head.has_weights:
            return self._vectors(batch, keys).astype(jnp.float32)
        is_usual = head.layer is None and options.features == "last" and not options.bilstm_layers
        if is_usual and head.pools and options.pooling == "late":
            tokens = self._before_output(self._features(batch, None if options.freeze_encoder else keys, None))
            hidden = pool_tokens(lambda _: tokens, batch, ["mean"])
        else:
            hidden = self._vectors(batch, keys)
            hidden = self._before_output(hidden) if is_usual else hidden
        if head.has_dropout:
            hidden = dropout.apply(hidden, options.dropout, dropout.site(keys, config.num_hidden_layers + 1))
        if head.size is None:
            return head.layer.copy(name=head.name)(hidden.astype(jnp.float32))
        return dense(config, head.size, "float32", head.name, use_bias=True)(hidden)

    def _before_output(self, hidden: jax.Array) -> jax.Array:
        """Applies what the model's class in transformers has between the encoder and the output layer."""
        if self.config.pre_norm and not self.config.untied_head:  # ModernBERT's.
            return Transform(self.config, self.execution, name="transform")(hidden)
        return pool(self.config, self.execution, hidden) if self.head.pools else hidden

    def _vectors(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        """Returns a vector for each example if the head pools, and otherwise one for each token."""
        options = self.options
        poolings = [POOLINGS[options.pooling]]
        encode = functools.partial(self._features, batch, None if options.freeze_encoder else keys)
        if not options.bilstm_layers:
            return pool_tokens(encode, batch, poolings) if self.head.pools else encode(None)

        bilstm = BiLSTM(self.config, options, self.execution.dtype, name="bilstm")
        hidden = bilstm(encode(None), batch["example_ids"], dropout.site(keys, self.config.num_hidden_layers + 2))
        if not self.head.pools:
            return hidden
        if poolings == ["mean"]:
            return pool_tokens(lambda _: hidden, batch, poolings)
        forward, backward = jnp.split(hidden, 2, axis=-1)  # Each direction is read where it has seen the whole example.
        firsts, lasts = (jnp.asarray(batch[name]) for name in POSITIONS)
        return jnp.concatenate([gather(forward, lasts), gather(backward, firsts)], axis=-1)

    def _features(self, batch: Batch, keys: jax.Array | None, positions: jax.Array | None) -> jax.Array:
        encoder = Encoder(self.config, self.execution, name="encoder")
        features = self.options.features
        if features == "last":
            return encoder(batch, keys, positions)
        layers = encoder.all_layers(batch, keys)
        if features in ONE_LAYER:
            return gather(layers[ONE_LAYER[features]], positions)
        blocks = layers[1:][SEVERAL_LAYERS[features]]
        if features.startswith("sum"):
            return gather(LayerSum(name="layer_sum")(blocks), positions)
        return gather(jnp.concatenate(list(blocks), axis=-1), positions)
