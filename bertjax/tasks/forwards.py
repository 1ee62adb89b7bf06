"""What prediction computes, as pure functions of parameters and a batch. Equal ones share their compilations."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bertjax.interop.bundle import Embedding
from bertjax.model import attention, heads
from bertjax.model.block import Block, Context
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.pattern import Pattern
from bertjax.model.task_heads import TaskNetwork, pool_tokens
from bertjax.tasks.predicting import PieceScores


@dataclasses.dataclass(frozen=True)
class TaskLogits:
    network: TaskNetwork

    @property
    def pools(self) -> bool:
        return self.network.head.pools

    def __call__(self, params: Params, batch: Batch) -> Any:
        return self.network.apply({"params": params}, batch)


@dataclasses.dataclass(frozen=True)
class _Pretrained:
    config: ModelConfig
    execution: Execution

    def inputs(self, batch: Batch) -> Batch:
        """A model with one token type reads both texts of a pair as that type."""
        if self.config.type_vocab_size >= 2:
            return batch
        return {**batch, "token_type_ids": jnp.zeros_like(batch["token_type_ids"])}


@dataclasses.dataclass(frozen=True)
class LastLayer(_Pretrained):
    """[rows, length, hidden]"""

    pools = False

    def __call__(self, params: Params, batch: Batch) -> Any:
        return Encoder(self.config, self.execution).apply({"params": params["encoder"]}, self.inputs(batch))


@dataclasses.dataclass(frozen=True)
class Layers(_Pretrained):
    """[rows, length, indices, hidden]. The first block is 0, and the last is -1."""

    indices: tuple[int, ...]
    pools = False

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        encoder = Encoder(self.config, self.execution)
        stack: Any = encoder.apply({"params": params["encoder"]}, self.inputs(batch), method=Encoder.all_layers)
        blocks = stack[1:]
        return jnp.stack([blocks[index] for index in self.indices], axis=2)


@dataclasses.dataclass(frozen=True)
class TextVectors(_Pretrained):
    """[rows, examples, width], by the steps of sentence-transformers and in their order."""

    embedding: Embedding
    skipped: int = 0  # How many of each example's first tokens are left out of the pooling.
    pools = True

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        encoder, batch = Encoder(self.config, self.execution), self.inputs(batch)
        encode: Any = functools.partial(encoder.apply, {"params": params["encoder"]}, batch, None)
        pooled = pool_tokens(encode, batch, self.embedding.poolings, self.skipped)
        vectors = self.embedding.project(pooled.astype(jnp.float32))
        if self.embedding.normalize:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[..., : self.embedding.truncate_dim]


@dataclasses.dataclass(frozen=True)
class NextSentenceLogits(_Pretrained):
    """[rows, examples, 2]: that the second text does and does not follow the first."""

    pools = True

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        inputs = {**self.inputs(batch), "cls_positions": batch["first_positions"]}
        outputs: Any = heads.PreTraining(self.config, self.execution).apply({"params": params}, inputs)
        return outputs["next_sentence"]


@dataclasses.dataclass(frozen=True)
class PieceLogits(LastLayer):
    """[rows, length, vocabulary]: the masked-LM head at every token."""

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        logits = heads.vocabulary_logits(self.config, self.execution, params, super().__call__(params, batch))
        return logits[..., : self.config.vocab_size]


@dataclasses.dataclass(frozen=True)
class ReplacedLogits(LastLayer):
    """[rows, length]: ELECTRA's discriminator."""

    def __call__(self, params: Params, batch: Batch) -> Any:
        head = heads.Discriminator(self.config, self.execution)
        return head.apply({"params": params["discriminator"]}, super().__call__(params, batch))


@dataclasses.dataclass(frozen=True)
class MaskedLMScores(_Pretrained):
    """The masked-LM head alone, since it is the widest layer: vectors [rows, n, hidden] and targets [rows, n] in."""

    pieces: int  # The tokenizer's. The table may have more rows.
    count: int

    def __call__(self, params: Params, inputs: tuple[jax.Array, jax.Array]) -> PieceScores:
        hidden, targets = inputs
        logits = heads.vocabulary_logits(self.config, self.execution, params, hidden)[..., : self.pieces]
        probabilities, ids = jax.lax.top_k(jax.nn.softmax(logits), self.count)
        return PieceScores(probabilities, ids, optax.softmax_cross_entropy_with_integer_labels(logits, targets))


def attention_weights(config: ModelConfig, params: Params, batch: Batch) -> jax.Array:
    """Returns every layer's attention probabilities, [layers, rows, heads, queries, keys], without dropout."""
    encoder = params["encoder"]
    inputs: Any = Encoder(config).apply({"params": encoder}, batch, method=Encoder.all_layers)
    table: Any = Encoder(config).apply({"params": encoder}, method=Encoder.relative_table)
    context = Context(batch, relative_table=table)
    example_ids = batch["example_ids"]
    places = jnp.broadcast_to(jnp.arange(example_ids.shape[1]), example_ids.shape)

    def of_layer(layer: int) -> jax.Array:
        own = jax.tree.map(operator.itemgetter(0 if config.shared_layers else layer), encoder["layers"])
        block = Block(config, window=config.window(layer)).bind({"params": own})
        query, key, _ = block.project(inputs[layer], context)
        pattern = Pattern(example_ids, places, example_ids, causal=config.causal, window=block.window)
        return attention.probabilities(query, key, pattern, block.position_bias(query, key, context))

    return jnp.stack([of_layer(layer) for layer in range(config.num_hidden_layers)])
