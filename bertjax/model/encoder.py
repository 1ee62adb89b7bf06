"""The BERT encoder: embeddings, then a stack of the blocks in `block.py`.

A row of a batch holds one example, or several packed end to end. A batch has four int arrays of shape [rows, length]:

    input_ids
    token_type_ids   sentence A or B
    example_ids      which of the row's examples a token belongs to, from 1, with 0 for padding
    position_ids     from 0 in each example

`keys` [rows] comes from `dropout.row_keys`, and `None` turns dropout off.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model import axes, dropout, readings
from bertjax.model.block import Block, Context, Hidden
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Batch, Norm, dense, random_normal
from bertjax.model.relative import RelativeTable
from bertjax.model.stack import Stack

INPUTS = ("input_ids", "token_type_ids", "example_ids", "position_ids")


class Encoder(nn.Module):
    """Its parameters are `embeddings`, `layers` and any `relative`. Under `layers`, the first axis is the layer."""

    config: ModelConfig
    execution: Execution = Execution()
    pads_vocabulary: bool = True  # As training does. A saved model's word table has a row for each piece and no more.

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.execution, self.pads_vocabulary)
        if self.config.has_attention_bias:
            self.relative = RelativeTable(self.config, self.execution)
        if self.is_initializing():
            self.put_variable("params", "layers", _new_layers(self.config, self.make_rng("params")))

    def __call__(self, batch: Batch, keys: jax.Array | None = None, positions: jax.Array | None = None) -> jax.Array:
        """The last layer's output, [rows, length, hidden]; or [rows, n, hidden] at indices `positions` [rows, n]."""
        batch = _inputs(batch)
        embedded = self._embed(batch, keys)
        output = self._stack(batch, keys).last_output(embedded, positions)
        self._sow_readings(output)
        return output.normed

    def all_layers(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        """[1 + layers, rows, length, hidden]: the embeddings, then each layer's normalised output."""
        batch = _inputs(batch)
        embedded = self._embed(batch, keys)
        outputs = self._stack(batch, keys).all_outputs(embedded)
        self._sow_readings(outputs[-1])
        return jnp.stack([embedded.normed, *(output.normed for output in outputs)])

    def last_projections(self, batch: Batch, keys: jax.Array | None = None) -> tuple[jax.Array, ...]:
        """The last layer's queries, keys and values as its dense layers give them, each [rows, length, hidden]."""
        batch = _inputs(batch)
        embedded = self._embed(batch, keys)
        last_input, projections = self._stack(batch, keys).last_projections(embedded)
        self._sow_readings(last_input)
        return projections

    def relative_table(self) -> jax.Array | None:
        return self.relative() if self.config.has_attention_bias else None

    def _embed(self, batch: Batch, keys: jax.Array | None) -> Hidden:
        embedded = self.embeddings(batch, dropout.site(keys, 0))
        return Hidden(embedded, embedded if self.config.embedding_norm else self.embeddings.norm(embedded))

    def _stack(self, batch: Batch, keys: jax.Array | None) -> Stack:
        layers: Any = self.get_variable("params", "layers")
        takes_readings = self.is_mutable_collection(readings.COLLECTION)
        return Stack(self.config, self.execution, layers, batch, keys, self.relative_table(), takes_readings)

    def _sow_readings(self, hidden: Hidden) -> None:
        if hidden.tally is not None:
            self.sow(readings.COLLECTION, "readings", hidden.tally.readings(self.config.num_hidden_layers))


class TextEncoder(nn.Module):
    """`Model.encoder`: the encoder on an ordinary padded batch, with its parameters as a saved model has them."""

    config: ModelConfig
    dtype: str = "float32"  # Of the matmuls.

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        """Returns float32 [texts, length, hidden] for `input_ids`, and any `attention_mask` and `token_type_ids`.

        `train` turns dropout on, and then `apply` needs `rngs={"dropout": key}`.
        """
        input_ids = jnp.asarray(batch["input_ids"])
        self.config.check_length(input_ids.shape[1], "length")
        encoder = Encoder(self.config, Execution(dtype=self.dtype), pads_vocabulary=False, parent=None)
        if self.is_initializing():
            token = {name: jnp.zeros((1, 1), jnp.int32) for name in INPUTS}
            for name, part in encoder.init(self.make_rng("params"), token)["params"].items():
                self.put_variable("params", name, part)

        def encode(params: Any, batch: Batch, key: jax.Array | None) -> jax.Array:
            ids = batch["input_ids"]
            mask = jnp.asarray(batch.get("attention_mask", jnp.ones_like(ids)), jnp.int32)
            inputs = {
                "input_ids": ids,
                "token_type_ids": batch.get("token_type_ids", jnp.zeros_like(ids)),
                "example_ids": mask,
                "position_ids": (jnp.cumsum(mask, axis=1) - 1) * mask,
            }
            keys = None if key is None else jax.random.bits(key, (len(ids),), jnp.uint32)
            hidden: Any = encoder.apply({"params": params}, inputs, keys)
            return hidden.astype(jnp.float32)

        arguments = self.variables["params"], dict(batch), self.make_rng("dropout") if train else None
        sharding = jax.typeof(input_ids).sharding
        if sharding.mesh.explicit_axes:  # `jax.make_mesh`'s default. The layers leave their layouts to the compiler.
            return jax.sharding.auto_axes(encode, out_sharding=sharding)(*arguments)
        return encode(*arguments)


class Embeddings(nn.Module):
    """[rows, length, hidden]. With an `embedding_size`, the tables have that width, and a dense layer follows."""

    config: ModelConfig
    execution: Execution
    pads_vocabulary: bool = True

    def setup(self) -> None:
        config, dtype = self.config, self.execution.dtype
        width = config.embedding_width
        pieces = config.padded_vocab_size if self.pads_vocabulary else config.vocab_size
        self.word = self.param("word", random_normal(config), (pieces, width))
        if config.position_rows:
            self.position = self.param("position", random_normal(config), (config.position_rows, width))
        if config.type_vocab_size:
            self.token_type = self.param("token_type", random_normal(config), (config.type_vocab_size, width))
        self.norm = Norm(config, dtype, width)
        if config.embedding_size:
            self.projection = dense(config, config.hidden_size, dtype, "projection")

    def __call__(self, batch: Batch, keys: jax.Array | None) -> jax.Array:
        config = self.config
        take = _take_with_one_hot_gradient if self.execution.one_hot_gradient else _take
        summed = self._with_types(_look_up_words(self.word, batch["input_ids"], take), batch["token_type_ids"])
        if config.position_rows:
            summed += _look_up(self.position, _position_rows(batch, config.position_offset), take)
        embedded = dropout.apply(
            self.norm(summed) if config.embedding_norm else summed, config.hidden_dropout_prob, keys
        )
        return self.projection(embedded) if config.embedding_size else embedded

    def _with_types(self, summed: jax.Array, type_ids: jax.Array) -> jax.Array:
        if self.config.type_vocab_size == 1:  # Both texts of a pair have the one type that there is.
            return summed + self.token_type[0]
        # A select's gradient is a plain sum, where a look-up's would scatter every token into the same two rows.
        for type_id in range(self.config.type_vocab_size):
            summed += jnp.where(type_ids[..., None] == type_id, self.token_type[type_id], 0)
        return summed


def _inputs(batch: Batch) -> Batch:
    return {name: jnp.asarray(batch[name], jnp.int32) for name in INPUTS}


def _new_layers(config: ModelConfig, key: jax.Array) -> Any:
    """Returns every layer's parameters, stacked. Flax finds their shapes by running a block on one token."""
    token = jnp.zeros((1, 1, config.hidden_size))
    hidden = Hidden(residual=token, normed=token)
    context = Context({name: jnp.zeros((1, 1), jnp.int32) for name in INPUTS})

    def new_layer(key: jax.Array) -> Any:
        return Block(config, parent=None).init(key, hidden, context)["params"]

    return jax.vmap(new_layer)(jax.random.split(key, config.stored_layers))


def _position_rows(batch: Batch, offset: int) -> jax.Array:
    """The row of the position table that each token reads.

    RoBERTa's offset is its padding id plus one. That piece reads the row of its own id and takes up no position,
    even in the middle of a text.
    """
    position_ids = batch["position_ids"]
    if not offset:
        return position_ids
    pad_id = offset - 1
    is_pad = batch["input_ids"] == pad_id
    pads_so_far = jnp.cumsum(is_pad, axis=1, dtype=jnp.int32)
    pads_before = jnp.where(is_pad, pads_so_far - 1, pads_so_far)
    example_starts = jnp.maximum(jnp.arange(position_ids.shape[1]) - position_ids, 0)
    pads_before_example = jnp.take_along_axis(pads_before, example_starts, axis=1, mode="promise_in_bounds")
    return jnp.where(is_pad, pad_id, offset + position_ids - (pads_before - pads_before_example))


def _take(table: jax.Array, ids: jax.Array, may_be_outside: bool = False) -> jax.Array:
    """The table's rows at `ids`. If an id `may_be_outside` the table, it gets zeros."""
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False) if may_be_outside else table[ids]


_take_with_one_hot_gradient = jax.custom_jvp(_take, nondiff_argnums=(2,))


@_take_with_one_hot_gradient.defjvp
def _one_hot_derivative(may_be_outside: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (table, ids), (table_tangent, _) = primals, tangents
    return _take(table, ids, may_be_outside), jax.nn.one_hot(ids, len(table), dtype=table.dtype) @ table_tangent


def _look_up(table: jax.Array, ids: jax.Array, take: Callable[..., jax.Array]) -> jax.Array:
    """The table's rows at `ids` [rows, length].

    On a mesh, each device scatters its own tokens into a gradient of the whole table, and those are summed. Left to
    itself the compiler splits that gradient by feature instead, and every device then scatters the whole global batch.
    """
    table = jnp.asarray(table)
    if axes.ways("batch") == 1 or len(ids) % axes.ways("batch"):
        return axes.constrain(take(table, ids), "batch")
    by_row = axes.spec("batch")
    return jax.shard_map(take, in_specs=(axes.spec(), by_row), out_specs=by_row)(table, ids)


def _look_up_words(table: jax.Array, ids: jax.Array, take: Callable[..., jax.Array]) -> jax.Array:
    """`_look_up` in a table whose rows may be split over devices. Each device gives the rows that it has, and zeros."""
    if axes.ways("vocab") == 1 or len(table) % axes.ways("vocab") or len(ids) % axes.ways("batch"):
        return _look_up(table, ids, take)
    mesh_axis = axes.RULES["vocab"]

    def in_own_rows(own_rows: jax.Array, ids: jax.Array) -> jax.Array:
        own_ids = ids - jax.lax.axis_index(mesh_axis) * len(own_rows)
        return jax.lax.psum(take(own_rows, own_ids, may_be_outside=True), mesh_axis)

    by_row = axes.spec("batch")
    return jax.shard_map(in_own_rows, in_specs=(axes.spec("vocab"), by_row), out_specs=by_row)(table, ids)
