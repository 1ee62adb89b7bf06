"""Each head as a pure function for `runner.Runner`. Those that compare equal share their compilations."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.interop.bundle import Embedding
from bertjax.model import heads
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import ACTIVATE, Batch, gather
from bertjax.model.parameters import Params
from bertjax.model.task_heads import TaskNetwork, membership


@dataclasses.dataclass(frozen=True)
class TaskLogits:
    network: TaskNetwork

    @property
    def pools(self) -> bool:
        return self.network.pools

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

    def piece_logits(self, params: Params, hidden: jax.Array) -> Any:
        """The masked-LM head on the last layer's vectors, over the padded vocabulary."""
        transformed = heads.Transform(self.config, self.execution).apply({"params": params["transform"]}, hidden)
        table = params["encoder"]["embeddings"]["word"]
        return heads.VocabularyProjection(self.config).apply({"params": params["masked_lm"]}, transformed, table)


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
        vectors = self._pooled(params, self.inputs(batch))
        for layer in self.embedding.dense:
            vectors = ACTIVATE[layer.activation](vectors @ layer.kernel + layer.bias)
        if self.embedding.normalize:
            vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[..., : self.embedding.truncate_dim]

    def _pooled(self, params: Params, batch: Batch) -> Any:
        encode: Any = functools.partial(Encoder(self.config, self.execution).apply, {"params": params["encoder"]})
        firsts = jnp.minimum(batch["first_positions"] + self.skipped, batch["last_positions"])
        if self.embedding.poolings == ["cls"]:  # The last layer then computes only those tokens.
            return encode(batch, positions=firsts).astype(jnp.float32)

        hidden = encode(batch).astype(jnp.float32)
        inside = membership({**batch, "first_positions": firsts})
        counts = inside.sum(-1, keepdims=True)
        ranks = inside * (batch["position_ids"][:, None] + 1)
        by_name = {
            "cls": lambda: gather(hidden, firsts),
            "lasttoken": lambda: gather(hidden, batch["last_positions"]),
            "max": lambda: jnp.where(inside[..., None], hidden[:, None], -jnp.inf).max(axis=2),
            "mean": lambda: (inside / counts) @ hidden,
            "mean_sqrt_len_tokens": lambda: (inside / jnp.sqrt(counts)) @ hidden,
            "weightedmean": lambda: (ranks / ranks.sum(-1, keepdims=True)) @ hidden,
        }
        return jnp.concatenate([by_name[name]() for name in self.embedding.poolings], axis=-1)


@dataclasses.dataclass(frozen=True)
class NextSentenceLogits(_Pretrained):
    """[rows, examples, 2]: that the second text does and does not follow the first."""

    pools = True

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        inputs = {**self.inputs(batch), "cls_positions": batch["first_positions"]}
        outputs: Any = heads.PreTraining(self.config, self.execution).apply({"params": params}, inputs)
        return outputs["next_sentence"]


@dataclasses.dataclass(frozen=True)
class NextSentence(NextSentenceLogits):
    """The same as probabilities."""

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        return jax.nn.softmax(super().__call__(params, batch))


@dataclasses.dataclass(frozen=True)
class PieceLogits(LastLayer):
    """[rows, length, vocabulary]: the masked-LM head at every token."""

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        return self.piece_logits(params, super().__call__(params, batch))[..., : self.config.vocab_size]


@dataclasses.dataclass(frozen=True)
class ReplacedLogits(LastLayer):
    """[rows, length]: ELECTRA's discriminator."""

    def __call__(self, params: Params, batch: Batch) -> Any:
        head = heads.Discriminator(self.config, self.execution)
        return head.apply({"params": params["discriminator"]}, super().__call__(params, batch))


@dataclasses.dataclass(frozen=True)
class BestPieces(_Pretrained):
    """The masked-LM head alone: the last layer's vectors [rows, n, hidden] to (probabilities, ids) [rows, n, count]."""

    pieces: int  # The tokenizer's. The table may have more rows.
    count: int

    def __call__(self, params: Params, hidden: jax.Array) -> Any:
        logits = self.piece_logits(params, hidden)
        return jax.lax.top_k(jax.nn.softmax(logits[..., : self.pieces]), self.count)
