"""Each head as a pure function for `runner.Runner`. Those that compare equal share their compilations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model import heads
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.head_config import Head, Output
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.task_heads import TaskNetwork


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
    """[rows, examples, hidden]"""

    pooling: str
    normalize: bool
    pools = True

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        network = TaskNetwork(self.config, Output(size=None, pools=True), Head(self.pooling), self.execution)
        vectors: Any = network.apply({"params": params}, self.inputs(batch))
        if not self.normalize:
            return vectors
        return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


@dataclasses.dataclass(frozen=True)
class NextSentence(_Pretrained):
    """[rows, examples, 2]: the probabilities that the second text does and does not follow the first."""

    pools = True

    def __call__(self, params: Params, batch: Batch) -> jax.Array:
        inputs = {**self.inputs(batch), "cls_positions": batch["first_positions"]}
        outputs: Any = heads.PreTraining(self.config, self.execution).apply({"params": params}, inputs)
        return jax.nn.softmax(outputs["next_sentence"])


@dataclasses.dataclass(frozen=True)
class BestPieces(_Pretrained):
    """The masked-LM head alone: the last layer's vectors [rows, n, hidden] to (probabilities, ids) [rows, n, count]."""

    pieces: int  # The tokenizer's. The table may have more rows.
    count: int

    def __call__(self, params: Params, hidden: jax.Array) -> Any:
        transformed = heads.Transform(self.config, self.execution).apply({"params": params["transform"]}, hidden)
        table = params["encoder"]["embeddings"]["word"]
        logits: Any = heads.VocabularyProjection(self.config).apply({"params": params["masked_lm"]}, transformed, table)
        return jax.lax.top_k(jax.nn.softmax(logits[..., : self.pieces]), self.count)
