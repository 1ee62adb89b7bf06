"""The Transformer block: self-attention, add and norm, feed-forward, add and norm."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import attention, dropout, readings, relative
from bertjax.model.axes import constrain
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import ACTIVATE, Batch, Dense, Norm, dense, gather, output_scale
from bertjax.model.pattern import Pattern
from bertjax.model.products import stored_for_backward

# The block's dropout sites. Their numbers go into the hash, so changing one changes every run's masks.
_ON_PROBABILITIES = 0
_AFTER_ATTENTION = 1
_AFTER_FEED_FORWARD = 2


class Hidden(NamedTuple):
    """The hidden states, [rows, length, hidden]. In BERT the two are one array; only pre-norm keeps them apart."""

    residual: jax.Array  # What the next sublayer's output is added to.
    normed: jax.Array  # What the next sublayer reads.
    tally: readings.Tally | None = None  # The stack keeps it, in training.


class Context(NamedTuple):
    """What a block needs to know besides the hidden states."""

    batch: Batch
    dropout_keys: jax.Array | None = None  # [rows], for this layer. `None` turns dropout off.
    positions: jax.Array | None = None  # [rows, n]: compute the output only at these indices. `None` means at all.
    relative_table: jax.Array | None = None  # For a model with relative attention.


class Block(nn.Module):
    """One layer of the encoder."""

    config: ModelConfig
    execution: Execution = Execution()
    window: int = 0  # How far it attends to each side, or 0 for no limit.

    def __call__(self, hidden: Hidden, context: Context) -> Hidden:
        attended = self.self_attention(hidden.normed, context)
        residual = gather(hidden.residual, context.positions)
        hidden = self.add_and_norm(residual, attended, self.attention_norm, context, _AFTER_ATTENTION)

        transformed = self.feed_forward(hidden.normed)
        return self.add_and_norm(hidden.residual, transformed, self.output_norm, context, _AFTER_FEED_FORWARD)

    def setup(self) -> None:
        config, dtype = self.config, self.execution.dtype

        def layer(name: str, width: int = config.hidden_size) -> Dense:
            scale = output_scale(config) if name.endswith("output") else 1.0
            return dense(config, width, dtype, name, config.has_bias(name), scale)

        self.query = layer("query")
        self.key = layer("key", config.key_value_width)
        self.value = layer("value", config.key_value_width)
        self.attention_output = layer("attention_output")
        self.attention_norm = Norm(config, dtype)

        self.intermediate = layer("intermediate", config.intermediate_size)
        if config.gated:
            self.gate = layer("gate", config.intermediate_size)
        self.output = layer("output")
        self.output_norm = Norm(config, dtype)

    @property
    def _implementation(self) -> str:
        return self.execution.of(self.config).attention

    def self_attention(self, inputs: jax.Array, context: Context) -> jax.Array:
        query, key, value = self.project(inputs, context)
        bias = self.position_bias(query, key, context)
        pattern = self._pattern(context)
        heads, highest = attention.attend_with_highest(query, key, value, pattern, self._implementation, bias)
        self.sow(readings.COLLECTION, "highest", highest)
        joined = heads.reshape(len(heads), -1, self.config.hidden_size)
        return self.attention_output(joined)

    def feed_forward(self, inputs: jax.Array) -> jax.Array:
        activate = ACTIVATE[self.config.hidden_act]
        inner = activate(stored_for_backward(self.intermediate(inputs)))
        if self.config.gated:
            inner *= stored_for_backward(self.gate(inputs))
        return self.output(constrain(inner, "batch", None, "mlp"))

    def add_and_norm(self, residual: jax.Array, update: jax.Array, norm: Norm, context: Context, site: int) -> Hidden:
        """norm(residual + dropout(update)).

        BERT's post-norm adds the next update to that result. Pre-norm adds it to the sum before the norm, so its
        `output_norm` acts as the next layer's input norm, or as the final one. Both thus have the same parameters.
        """
        update = constrain(update, "batch")
        rate = self.config.hidden_dropout_prob
        dropout_keys = dropout.site(context.dropout_keys, site)
        if site == _AFTER_ATTENTION and not self.config.attention_output_dropout:
            dropout_keys = None
        if site == _AFTER_ATTENTION and self.config.attention_output_dropout_prob:
            rate = self.config.attention_output_dropout_prob
        if self.config.pre_norm:
            summed = stored_for_backward(residual + dropout.apply(update, rate, dropout_keys, context.positions))
            return Hidden(residual=summed, normed=norm(summed))

        # The same three steps in one call, so that a kernel can do them in one pass.
        codes = dropout.codes_for(update, rate, dropout_keys, context.positions)
        normed = norm.of_sum(residual, update, codes, self._implementation)
        return Hidden(residual=normed, normed=normed)

    def project(self, inputs: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, [rows, length, heads, size]. There are queries only at `context.positions`."""
        config = self.config
        query = self._split_heads(self.query(gather(inputs, context.positions)))
        key = self._split_heads(self._for_each_head(self.key(inputs)))
        value = self._split_heads(self._for_each_head(self.value(inputs)))
        if config.rotary:
            theta = config.local_rope_theta if self.window else config.rope_theta
            position_ids = context.batch["position_ids"]
            query = attention.rotate(query, gather(position_ids, context.positions), theta)
            key = attention.rotate(key, position_ids, theta)
        if config.relative_attention == "disentangled":
            query = relative.scale_query(query)
        return query, key, value

    def projections(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values before they are split into heads or given positions."""
        return self.query(inputs), self._for_each_head(self.key(inputs)), self._for_each_head(self.value(inputs))

    def position_bias(self, query: jax.Array, key: jax.Array, context: Context) -> jax.Array | None:
        """What relative positions add to the scores. BERT has none."""
        if context.relative_table is None:
            return None
        return relative.bias(self.config, context.relative_table, query, key, context.positions, self.query, self.key)

    def _for_each_head(self, projected: jax.Array) -> jax.Array:
        """Repeats keys or values that a group of heads shares, so that attention need not know of groups."""
        config = self.config
        if not config.key_value_heads:
            return projected
        rows, length, _ = projected.shape
        shared = projected.reshape(rows, length, config.key_value_heads, 1, config.head_size)
        copies = config.num_attention_heads // config.key_value_heads
        return jnp.broadcast_to(shared, (*shared.shape[:3], copies, config.head_size)).reshape(rows, length, -1)

    def _split_heads(self, projected: jax.Array) -> jax.Array:
        shape = (len(projected), -1, self.config.num_attention_heads, self.config.head_size)
        return constrain(stored_for_backward(projected).reshape(shape), "batch", None, "heads")

    def _pattern(self, context: Context) -> Pattern:
        config = self.config
        example_ids = context.batch["example_ids"]
        rows, length = example_ids.shape
        places = context.positions
        if places is None:
            places = jnp.broadcast_to(jnp.arange(length), (rows, length))

        query_codes = key_codes = None
        dropout_keys = dropout.site(context.dropout_keys, _ON_PROBABILITIES)
        if dropout_keys is not None and config.attention_probs_dropout_prob:
            head_keys = dropout.fold(dropout_keys[:, None], jnp.arange(config.num_attention_heads))
            query_codes, key_codes = dropout.codes(head_keys, places[:, None], length)

        return Pattern(
            # The original hides padding as a key but not as a query, so padded queries see the first example.
            query_examples=jnp.maximum(gather(example_ids, context.positions), 1),
            query_places=places,
            key_examples=example_ids,
            query_codes=query_codes,
            key_codes=key_codes,
            rate=config.attention_probs_dropout_prob,
            causal=config.causal,
            window=self.window,
            every_place=context.positions is None,
        )
