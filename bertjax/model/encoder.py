"""The BERT encoder.

A batch has four int arrays of shape [rows, length]: `input_ids`, `token_type_ids` (sentence A or B), `example_ids`
(which of the row's packed examples a token belongs to, from 1, with 0 for padding) and `position_ids` (from 0 in
each example). `keys` [rows] comes from `dropout.row_keys`, and `None` turns dropout off.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import attention, dropout
from bertjax.model.axes import constrain
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import ACTIVATE, SAVE_COSTLY, UNSET, Batch, costly, dense, gather, norm

# (the residual stream, its normalised form). After a post-norm layer the two are the same array.
Stream = tuple[jax.Array, jax.Array]


class Embeddings(nn.Module):
    config: ModelConfig
    execution: Execution

    def setup(self) -> None:
        config, width = self.config, self.config.hidden_size
        self.word = self.param("word", UNSET, (config.padded_vocab_size, width))
        if not config.rotary:
            self.position = self.param("position", UNSET, (config.max_position_embeddings, width))
        if config.type_vocab_size:
            self.token_type = self.param("token_type", UNSET, (config.type_vocab_size, width))
        self.norm = norm(config, self.execution.dtype, "norm")

    def __call__(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        summed = constrain(jnp.asarray(self.word)[batch["input_ids"]], "batch")
        # A select's gradient is a plain sum, where a look-up's would scatter every token into the same two rows.
        for index in range(self.config.type_vocab_size):
            summed += jnp.where(batch["token_type_ids"][..., None] == index, self.token_type[index], 0)
        if not self.config.rotary:
            summed += constrain(jnp.asarray(self.position)[batch["position_ids"]], "batch")
        return dropout.apply(self.norm(summed), self.config.hidden_dropout_prob, keys)


class Layer(nn.Module):
    """One block. With `positions` [rows, n], it computes its output at those positions only.

    Each norm follows its residual sum. Post-norm carries the normalised value on; pre-norm only reads from it,
    which makes `output_norm` the next layer's input norm, or the final one. So both have the same parameters.
    """

    config: ModelConfig
    execution: Execution
    window: int = 0

    @nn.compact
    def __call__(self, stream: Stream, batch: Batch, keys: jax.Array | None, positions: jax.Array | None) -> Stream:
        config, dtype = self.config, self.execution.dtype

        def add(residual: jax.Array, update: jax.Array, site: int, name: str) -> Stream:
            update, where = (
                constrain(update, "batch"),
                (config.hidden_dropout_prob, dropout.site(keys, site), positions),
            )
            if config.pre_norm:
                residual = costly(residual + dropout.apply(update, *where))
                return residual, norm(config, dtype, name)(residual)
            codes = dropout.codes_for(update, *where)
            normed = norm(config, dtype, name).of_sum(residual, update, codes, self.execution.attention)
            return normed, normed

        attended = self._attend(stream[1], batch, dropout.site(keys, 0), positions)
        update = dense(config, config.hidden_size, dtype, "attention_output")(attended)
        residual, normed = add(gather(stream[0], positions), update, 1, "attention_norm")

        inner = ACTIVATE[config.hidden_act](
            costly(dense(config, config.intermediate_size, dtype, "intermediate")(normed))
        )
        if config.gated:
            inner *= costly(dense(config, config.intermediate_size, dtype, "gate")(normed))
        update = dense(config, config.hidden_size, dtype, "output")(constrain(inner, "batch", None, "mlp"))
        return add(residual, update, 2, "output_norm")

    def _attend(self, hidden: jax.Array, batch: Batch, keys: jax.Array | None, positions: jax.Array | None) -> Any:
        config, (rows, length) = self.config, hidden.shape[:2]

        def project(name: str, inputs: jax.Array) -> jax.Array:
            outputs = costly(dense(config, config.hidden_size, self.execution.dtype, name)(inputs))
            return constrain(
                outputs.reshape(rows, -1, config.num_attention_heads, config.head_size), "batch", None, "heads"
            )

        query, key, value = (
            project("query", gather(hidden, positions)),
            project("key", hidden),
            project("value", hidden),
        )
        if config.rotary:
            theta = config.local_rope_theta if self.window else config.rope_theta
            query = attention.rotate(query, gather(batch["position_ids"], positions), theta)
            key = attention.rotate(key, batch["position_ids"], theta)

        places = jnp.broadcast_to(jnp.arange(length), (rows, length)) if positions is None else positions
        rate, codes = config.attention_probs_dropout_prob, (None, None)
        if keys is not None and rate:
            head_keys = dropout.fold(keys[:, None], jnp.arange(config.num_attention_heads))
            codes = dropout.codes(head_keys, places[:, None], length)  # type: ignore[assignment]
        # The original hides padding as a key but not as a query, so padded queries see the first example.
        examples = jnp.maximum(gather(batch["example_ids"], positions), 1)
        pattern = attention.Pattern(examples, places, batch["example_ids"], *codes, rate, config.causal, self.window)
        return attention.attend(query, key, value, pattern, self.execution.attention).reshape(
            rows, -1, config.hidden_size
        )


class Encoder(nn.Module):
    """Parameters of the layers are stacked along a first axis, whether or not they are scanned."""

    config: ModelConfig
    execution: Execution = Execution()

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.execution)
        if self.is_initializing():
            self.put_variable("params", "layers", self._new_layers(self.make_rng("params")))

    def __call__(self, batch: Batch, keys: jax.Array | None = None, positions: jax.Array | None = None) -> jax.Array:
        """The last layer's output, [rows, length, hidden]; or [rows, n, hidden] at `positions` [rows, n]."""
        return self._run(batch, keys, positions, keep_all=False)[-1]

    def all_layers(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """[1 + layers, rows, length, hidden]: the embeddings, then each layer's normalised output."""
        return jnp.stack(self._run(batch, keys, None, keep_all=True))

    def _run(
        self, batch: Batch, keys: jax.Array | None, positions: jax.Array | None, keep_all: bool
    ) -> list[jax.Array]:
        config, count = self.config, self.config.num_hidden_layers
        batch = {name: jnp.asarray(batch[name], jnp.int32) for name in INPUTS}
        stacked: Any = self.get_variable("params", "layers")

        def run_layer(stream: Stream, params: Any, index: Any, window: int, at: jax.Array | None = None) -> Stream:
            layer = Layer(config, self.execution, window, parent=None)
            return layer.apply({"params": params}, stream, batch, dropout.site(keys, index + 1), at)  # type: ignore[return-value]

        def run_scanned(stream: Stream, params: Any, first: jax.Array, offset: int) -> Stream:
            # Indexed inside the checkpoint, or the scan would store a second copy of the weights.
            params = jax.tree.map(lambda leaf: leaf[offset], params)
            return run_layer(stream, params, first + offset, config.window(offset))

        # Unrolled, the compiler chooses what to store. A scan with no policy would stack every intermediate value.
        remat = self.execution.remat
        run_scanned = jax.checkpoint(
            run_scanned, policy=None if remat else SAVE_COSTLY, prevent_cse=False, static_argnums=3
        )
        run_unrolled = jax.checkpoint(run_layer, static_argnums=(2, 3)) if remat else run_layer

        embedded = self.embeddings(batch, dropout.site(keys, 0))
        stream = (embedded.astype(jnp.float32) if config.pre_norm else embedded, embedded)
        outputs = [embedded]

        # The scan's body is one period of global and local layers. A last layer cut down to `positions` stays out.
        period = config.global_every if config.local_window else 1
        scanned = (count - (positions is not None)) // period * period if self.execution.scan and not keep_all else 0
        if scanned:

            def run_period(carried: Any, inputs: tuple[Any, jax.Array]) -> tuple[Any, None]:
                stream = carried if config.pre_norm else (carried, carried)
                for offset in range(period):
                    stream = run_scanned(stream, *inputs, offset)
                return stream if config.pre_norm else stream[1], None

            periods = jax.tree.map(lambda leaf: leaf[:scanned].reshape(-1, period, *leaf.shape[1:]), stacked)
            carried = stream if config.pre_norm else embedded
            carried, _ = jax.lax.scan(run_period, carried, (periods, jnp.arange(0, scanned, period)))
            stream = carried if config.pre_norm else (carried, carried)  # type: ignore[assignment]
            outputs.append(stream[1])
        for index, params in enumerate(_unstack(jax.tree.map(lambda leaf: leaf[scanned:], stacked)), scanned):
            stream = run_unrolled(
                stream, params, index, config.window(index), positions if index == count - 1 else None
            )
            outputs.append(stream[1])
        return outputs

    def _new_layers(self, key: jax.Array) -> Any:
        hidden = jnp.zeros((1, 1, self.config.hidden_size))
        batch = {name: jnp.zeros((1, 1), jnp.int32) for name in INPUTS}
        layer = Layer(self.config, Execution(), parent=None)
        keys = jax.random.split(key, self.config.num_hidden_layers)
        return jax.vmap(lambda key: layer.init(key, (hidden, hidden), batch, None, None)["params"])(keys)


INPUTS = ("input_ids", "token_type_ids", "example_ids", "position_ids")


def _unstack(stacked: Any) -> list[Any]:
    """One tree for each layer. The gradient of `unstack` is one concatenation, where slicing would pad each layer."""
    leaves, structure = jax.tree.flatten(stacked)
    if not leaves[0].shape[0]:
        return []
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
