"""A model's weights on the device, and the compiled functions that prediction needs. Dropout is always off."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.errors import UserError
from bertjax.inference import batching
from bertjax.interop.bundle import Bundle
from bertjax.model import heads, parameters
from bertjax.model.axes import MESH_AXES
from bertjax.model.config import Execution
from bertjax.model.encoder import Encoder
from bertjax.model.head_config import Head
from bertjax.model.task_heads import POSITIONS, TaskModel
from bertjax.tasks.base import Tokens, pick
from bertjax.tasks.forward import make_forward
from bertjax.training import sharding

# (parameters, batch) -> one array. It must be hashable, and is compiled once for each shape of batch.
Function = Callable[..., Any]

_MASKS_AT_ONCE = 32


class Network:
    def __init__(self, bundle: Bundle):
        self.config, self.execution = bundle.config, Execution(scan=True)
        self.params = jax.device_put(parameters.resize_vocabulary(bundle.params, self.config.padded_vocab_size))
        self.batch_tokens = 1024 if jax.default_backend() == "cpu" else 8192
        self._pieces = len(bundle.tokenizer)
        self._task = bundle.task
        self._compile = functools.cache(_compile)

    def run(
        self, function: Function, examples: Sequence[batching.Example], *static: Any, pack: bool = False
    ) -> list[np.ndarray]:
        """`batching.run` for `function(params, batch, *static)`."""
        compiled = self._compile(function, *static)

        def on_batch(batch: batching.Batch) -> jax.Array:
            if self.config.type_vocab_size < 2:
                batch["token_type_ids"][:] = 0
            return compiled(self.params, batch)

        return batching.run(on_batch, examples, self.batch_tokens, pack)

    def last_layer(self, examples: Sequence[batching.Example]) -> list[np.ndarray]:
        """[length, hidden] for each example."""
        return self.run(self._last_layer, examples, pack=True)

    def layers(self, examples: Sequence[batching.Example], indices: tuple[int, ...]) -> list[np.ndarray]:
        """[length, indices, hidden] for each example. The first block is 0, and the last is -1."""
        return self.run(self._layers, examples, indices, pack=True)

    def next_sentence(self, examples: Sequence[batching.Example]) -> list[np.ndarray]:
        """The probabilities that the second text does and does not follow the first."""
        return self.run(self._next_sentence, examples)

    def best_pieces(self, hidden: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """(probabilities, ids) of the `count` likeliest pieces for each of the last layer's vectors [n, hidden]."""
        compiled = self._compile(self._best_pieces, min(count, self._pieces))
        padded = np.pad(hidden, [(0, -len(hidden) % _MASKS_AT_ONCE), (0, 0)])
        chunks = [compiled(self.params, chunk) for chunk in padded.reshape(-1, 1, _MASKS_AT_ONCE, hidden.shape[1])]
        return [best for chunk in jax.device_get(chunks) for best in zip(*chunk, strict=True)][: len(hidden)]

    def task_logits(self, inputs: Sequence[Tokens]) -> list[np.ndarray]:
        """What the fine-tuned head gives for each input, computed as `finetune` computes it."""
        with jax.default_matmul_precision("float32"):
            return self._task_forward(self.params, inputs)

    @functools.cached_property
    def _task_forward(self) -> Callable[..., list[np.ndarray]]:
        assert self._task
        model = TaskModel(
            self.config, self._task.kind, len(self._task.labels), pick(Head, self._task.settings), self.execution
        )
        if missing := sorted(parameters.shapes(model, *POSITIONS).keys() - self.params.keys()):
            raise UserError(f"The model's head needs {missing[0]} weights, and it has none. Fine-tune it again.")
        return make_forward(model, sharding.make_mesh(dict.fromkeys(MESH_AXES, 1), jax.local_devices()[:1]))

    def _last_layer(self, params: Any, batch: batching.Batch) -> Any:
        return Encoder(self.config, self.execution).apply({"params": params["encoder"]}, batch)

    def _layers(self, params: Any, batch: batching.Batch, indices: tuple[int, ...]) -> jax.Array:
        encoder = Encoder(self.config, self.execution)
        stack: Any = encoder.apply({"params": params["encoder"]}, batch, method=Encoder.all_layers)
        return jnp.stack([stack[1:][index] for index in indices], axis=2)

    def _next_sentence(self, params: Any, batch: batching.Batch) -> jax.Array:
        inputs = batch | {"cls_positions": np.zeros((len(batch["input_ids"]), 1), np.int32)}
        outputs: Any = heads.PreTraining(self.config, self.execution).apply({"params": params}, inputs)
        return jax.nn.softmax(outputs["next_sentence"][:, 0])

    def _best_pieces(self, params: Any, hidden: jax.Array, count: int) -> Any:
        transformed = heads.Transform(self.config, self.execution).apply({"params": params["transform"]}, hidden)
        logits: Any = heads.VocabularyProjection(self.config).apply(
            {"params": params["masked_lm"]}, transformed, params["encoder"]["embeddings"]["word"]
        )
        return jax.lax.top_k(jax.nn.softmax(logits[0, :, : self._pieces]), count)


def _compile(function: Function, *static: Any) -> Function:
    def exact(params: Any, inputs: Any) -> Any:
        with jax.default_matmul_precision("float32"):  # Accelerators would otherwise round the factors.
            return function(params, inputs, *static)

    return jax.jit(exact)
