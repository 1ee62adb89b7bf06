"""The pre-training heads on top of the encoder."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import products
from bertjax.model.axes import constrain
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import ACTIVATE, Batch, Norm, dense, output_scale, random_normal


class Transform(nn.Module):
    """Dense, activation, norm: what precedes the vocabulary projection, at the width of the word embeddings."""

    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        config, dtype = self.config, self.execution.dtype
        hidden = dense(config, config.embedding_width, dtype, "dense", scale=output_scale(config))(hidden)
        hidden = ACTIVATE[config.hidden_act](hidden)
        return Norm(config, dtype, config.embedding_width, name="norm")(hidden)


class OutputEmbeddings(nn.Module):
    """An untied head's table. It has the name of the encoder's, since it is padded and sharded in the same way."""

    config: ModelConfig

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("word", random_normal(self.config), (self.config.padded_vocab_size, self.config.hidden_size))


class VocabularyProjection(nn.Module):
    """Float32 logits from the word embeddings, which it shares unless it is untied. Padded ids get no probability."""

    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, table: jax.Array) -> jax.Array:
        size = self.config.padded_vocab_size
        if self.config.untied_head:
            table, bias = OutputEmbeddings(self.config, name="embeddings")(), jnp.zeros(size)
        else:
            bias = self.param("bias", nn.initializers.zeros, (size,))
        tokens = hidden.reshape(-1, hidden.shape[-1])
        logits = _logits(tokens, table.astype(hidden.dtype)).reshape(*hidden.shape[:-1], size)
        is_real = jnp.arange(size) < self.config.vocab_size
        logits += jnp.where(is_real, bias, -1e9)
        return constrain(logits, "batch", None, "vocab")


@jax.custom_vjp
def _logits(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """[predictions, hidden] and [vocabulary, hidden] give [predictions, vocabulary]."""
    return jnp.einsum("ph,vh->pv", hidden, table, preferred_element_type=jnp.float32)


def _logits_forward(hidden: jax.Array, table: jax.Array) -> tuple[jax.Array, Any]:
    return _logits(hidden, table), (hidden, table)


def _logits_backward(saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The derived gradient would inherit float32 from the logits, and so would its two matmuls."""
    hidden, table = saved
    grad = grad.astype(hidden.dtype)
    return products.einsum("pv,vh->ph", grad, table), products.einsum("pv,ph->vh", grad, hidden)


_logits.defvjp(_logits_forward, _logits_backward)


def vocabulary_logits(config: ModelConfig, execution: Execution, params: Any, hidden: Any) -> Any:
    """The masked-LM head on `hidden` [rows, n, hidden]. `params` are those of `PreTraining`."""
    if not config.untied_head:
        hidden = Transform(config, execution).apply({"params": params["transform"]}, hidden)
    table = params["encoder"]["embeddings"]["word"]
    return VocabularyProjection(config).apply({"params": params["masked_lm"]}, hidden, table)


def pool(config: ModelConfig, execution: Execution, hidden: jax.Array) -> jax.Array:
    """The pooler on [CLS] vectors. Call it inside a compact module, which gains the parameters `pooler`."""
    pooler = dense(config, config.hidden_size, execution.dtype, "pooler", use_bias=True)
    return ACTIVATE[config.pooler_act](pooler(hidden))


class Discriminator(nn.Module):
    """ELECTRA's head, the part `discriminator`: a float32 logit for each token, above 0 if it looks replaced."""

    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        config = self.config
        hidden = dense(config, config.hidden_size, self.execution.dtype, "dense", use_bias=True)(hidden)
        hidden = ACTIVATE[config.hidden_act](hidden)
        return dense(config, 1, "float32", "prediction", use_bias=True)(hidden)[..., 0]


class TokenDetection(nn.Module):
    """The encoder with ELECTRA's head: logits [rows, length]."""

    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        hidden = Encoder(self.config, self.execution, name="encoder")(batch, keys)
        return Discriminator(self.config, self.execution, name="discriminator")(hidden)


class PreTraining(nn.Module):
    """The encoder with the heads that the batch asks for.

    `masked_positions` [rows, predictions] gives `masked_lm` logits [rows, predictions, padded vocabulary].
    `cls_positions` [rows, examples] gives `pooled` [rows, examples, hidden] and `next_sentence` logits
    [rows, examples, 2], where class 0 is the true next sentence.
    """

    config: ModelConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, batch: Batch, keys: jax.Array | None = None) -> dict[str, jax.Array]:
        config, execution = self.config, self.execution
        encoder = Encoder(config, execution, name="encoder")

        # The last layer is computed only where a head reads it: at the masked positions, then at each [CLS].
        wanted = [batch[name] for name in ("masked_positions", "cls_positions") if name in batch]
        hidden = encoder(batch, keys, jnp.concatenate(wanted, axis=1, dtype=jnp.int32))

        outputs = {}
        if "masked_positions" in batch:
            predictions = batch["masked_positions"].shape[1]
            masked = hidden[:, :predictions]
            if not config.untied_head:
                masked = Transform(config, execution, name="transform")(masked)
            projection = VocabularyProjection(config, name="masked_lm")
            outputs["masked_lm"] = projection(masked, encoder.embeddings.word)
        if "cls_positions" in batch:
            examples = batch["cls_positions"].shape[1]
            outputs["pooled"] = pool(config, execution, hidden[:, -examples:])
            classifier = dense(config, 2, "float32", "next_sentence", use_bias=True)
            outputs["next_sentence"] = classifier(outputs["pooled"])
        return outputs
