"""The pre-training heads on top of the encoder."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model.axes import constrain
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import ACTIVATE, UNSET, Batch, dense, norm


class Transform(nn.Module):
    """Dense, activation, norm: what precedes the vocabulary projection."""

    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        config, dtype = self.config, self.execution.dtype
        return norm(config, dtype, "norm")(
            ACTIVATE[config.hidden_act](dense(config, config.hidden_size, dtype, "dense")(hidden))
        )


class VocabularyProjection(nn.Module):
    """Float32 logits from the word embeddings, which it shares. Padded ids get no probability."""

    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, table: jax.Array) -> jax.Array:
        size = self.config.padded_vocab_size
        bias = self.param("bias", UNSET, (size,))
        logits = _scores(hidden.reshape(-1, hidden.shape[-1]), table.astype(hidden.dtype))
        logits = logits.reshape(*hidden.shape[:-1], size)
        return constrain(
            logits + jnp.where(jnp.arange(size) < self.config.vocab_size, bias, -1e9), "batch", None, "vocab"
        )


@jax.custom_vjp
def _scores(hidden: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.einsum("ph,vh->pv", hidden, table, preferred_element_type=jnp.float32)


def _scores_backward(saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The derived gradient would inherit float32 from the logits, and so would its two products."""
    hidden, table = saved
    grad = grad.astype(hidden.dtype)
    return grad @ table, jnp.einsum("pv,ph->vh", grad, hidden)


_scores.defvjp(lambda *inputs: (_scores(*inputs), inputs), _scores_backward)


def pool(config: ModelConfig, execution: Execution, hidden: jax.Array) -> jax.Array:
    """The pooler on [CLS] vectors. Call it inside a compact module, which gains the parameters `pooler`."""
    return jnp.tanh(dense(config, config.hidden_size, execution.dtype, "pooler", use_bias=True)(hidden))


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
        wanted = [
            jnp.asarray(batch[name], jnp.int32) for name in ("masked_positions", "cls_positions") if name in batch
        ]
        encoder = Encoder(config, execution, name="encoder")
        hidden = encoder(batch, keys, jnp.concatenate(wanted, axis=1))
        outputs = {}
        if "masked_positions" in batch:
            predicted = Transform(config, execution, name="transform")(hidden[:, : wanted[0].shape[1]])
            outputs["masked_lm"] = VocabularyProjection(config, name="masked_lm")(predicted, encoder.embeddings.word)
        if "cls_positions" in batch:
            outputs["pooled"] = pool(config, execution, hidden[:, -wanted[-1].shape[1] :])
            outputs["next_sentence"] = dense(config, 2, "float32", "next_sentence", use_bias=True)(outputs["pooled"])
        return outputs
