"""Runs the encoder's blocks one after another. Every route through this file computes

    for layer in range(num_hidden_layers):
        hidden = block(params[layer], hidden)

With `shared_layers` there is one block's parameters, and every layer reads `params[0]`.
`Execution.scan` compiles the loop's body once instead of unrolling it. `Execution.remat` stores only each layer's
input for the backward pass, and computes the rest again.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bertjax.model import dropout, readings
from bertjax.model.block import Block, Context, Hidden
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Batch, gather
from bertjax.model.products import SAVE_COSTLY


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """All the layers, about to run on one batch."""

    config: ModelConfig
    execution: Execution
    params: Any  # A block's parameters, with the layer as each array's first axis, scanned or not.
    batch: Batch
    dropout_keys: jax.Array | None
    relative_table: jax.Array | None = None
    takes_readings: bool = False  # Whether `Hidden.tally` is kept.

    def last_output(self, embedded: Hidden, positions: jax.Array | None) -> Hidden:
        """The last layer's output. With `positions`, that layer is computed only there."""
        hidden = self._first_input(embedded)
        scanned = self._scanned_layers(last_is_apart=positions is not None)
        if scanned:
            hidden = self._scan(hidden, scanned)
        if scanned == self.config.num_hidden_layers:
            return hidden
        return self._unroll(hidden, scanned, positions)[-1]

    def all_outputs(self, embedded: Hidden) -> list[Hidden]:
        return self._unroll(self._first_input(embedded), first=0, positions=None)

    def last_projections(self, embedded: Hidden) -> tuple[Hidden, Any]:
        """The last layer's input and its `Block.projections`. The compiler removes the rest of that layer."""
        hidden = self._first_input(embedded)
        scanned = self._scanned_layers(last_is_apart=True)
        if scanned:
            hidden = self._scan(hidden, scanned)
        *_, last_input, _ = [hidden, *self._unroll(hidden, scanned, positions=None)]
        (params,) = self._params_from(self.config.num_hidden_layers - 1)
        block = Block(self.config, self.execution, parent=None)
        return last_input, block.apply({"params": params}, last_input.normed, method=Block.projections)

    def _first_input(self, embedded: Hidden) -> Hidden:
        if self.takes_readings:
            tally = readings.Tally.of_embeddings(embedded.normed, self.config.num_attention_heads)
            embedded = embedded._replace(tally=tally)
        if self.config.pre_norm:  # Its residual sums up every layer's updates, so it is kept in float32.
            return embedded._replace(residual=embedded.residual.astype(jnp.float32))
        return embedded

    def _run_layer(
        self, hidden: Hidden, params: Any, layer: int | jax.Array, window: int, positions: jax.Array | None
    ) -> Any:
        dropout_keys = dropout.site(self.dropout_keys, layer + 1)  # Site 0 is the embeddings'.
        block = Block(self.config, self.execution, window, parent=None)
        context = Context(self.batch, dropout_keys, positions, self.relative_table)
        if hidden.tally is None:
            return block.apply({"params": params}, hidden, context)
        output, sown = block.apply({"params": params}, hidden, context, mutable=readings.COLLECTION)
        (highest,) = jax.tree.leaves(sown)
        is_real = gather(self.batch["example_ids"], positions) > 0
        return output._replace(tally=hidden.tally.after_layer(layer, highest, is_real, output.normed))

    def _unroll(self, hidden: Hidden, first: int, positions: jax.Array | None) -> list[Hidden]:
        """The output of each layer from `first` on. Without remat, the compiler chooses what to store."""
        run_layer: Any = self._run_layer
        if self.execution.remat:
            run_layer = jax.checkpoint(run_layer, static_argnums=(2, 3))

        last = self.config.num_hidden_layers - 1
        outputs = []
        for layer, params in enumerate(self._params_from(first), first):
            wanted = positions if layer == last else None
            hidden = run_layer(hidden, params, layer, self.config.window(layer), wanted)
            outputs.append(hidden)
        return outputs

    def _params_from(self, first: int) -> list[Any]:
        """One tree for each layer from `first` on."""
        if self.config.shared_layers:
            (shared,) = _unstack(self.params)
            return [shared for _ in range(first, self.config.num_hidden_layers)]
        return _unstack(jax.tree.map(lambda leaf: leaf[first:], self.params))

    @property
    def _period(self) -> int:
        """Returns after how many layers the order of global and local ones repeats. That is a scan's body."""
        return self.config.global_every if self.config.local_window else 1

    def _scanned_layers(self, last_is_apart: bool) -> int:
        """How many layers, from the first, go into the scan. A last layer with another kind of output stays apart."""
        if not self.execution.scan:
            return 0
        alike = self.config.num_hidden_layers
        if last_is_apart:
            alike -= 1
        return alike - alike % self._period

    def _scan(self, hidden: Hidden, layers: int) -> Hidden:
        """The hidden states after the first `layers` layers."""
        period = self._period

        def run_in_period(hidden: Hidden, period_params: Any, first: jax.Array, offset: int) -> Hidden:
            if self.config.shared_layers:
                (params,) = _unstack(self.params)
            else:  # Indexed inside the checkpoint, or the scan would store a second copy of the weights.
                params = jax.tree.map(lambda leaf: leaf[offset], period_params)
            return self._run_layer(hidden, params, first + offset, self.config.window(offset), None)

        # Even without remat it needs a checkpoint, or the scan would store every intermediate value.
        policy = None if self.execution.remat else SAVE_COSTLY
        checkpointed = jax.checkpoint(run_in_period, policy=policy, prevent_cse=False, static_argnums=3)

        def run_period(carry: Any, inputs: tuple[Any, jax.Array]) -> tuple[Any, None]:
            period_params, first = inputs
            hidden = self._from_carry(carry)
            for offset in range(period):
                hidden = checkpointed(hidden, period_params, first, offset)
            return self._to_carry(hidden), None

        by_period = None
        if not self.config.shared_layers:
            by_period = jax.tree.map(lambda leaf: leaf[:layers].reshape(-1, period, *leaf.shape[1:]), self.params)
        firsts = jnp.arange(0, layers, period)
        carry, _ = jax.lax.scan(run_period, self._to_carry(hidden), (by_period, firsts))
        return self._from_carry(carry)

    def _to_carry(self, hidden: Hidden) -> Any:
        """Returns the hidden states as the scan carries them.

        Post-norm's two hidden states are one array, which a scan would store twice.
        """
        return hidden if self.config.pre_norm else (hidden.normed, hidden.tally)

    def _from_carry(self, carry: Any) -> Hidden:
        if self.config.pre_norm:
            return carry
        normed, tally = carry
        return Hidden(residual=normed, normed=normed, tally=tally)


def _unstack(stacked: Any) -> list[Any]:
    """One tree for each layer. The gradient of `unstack` is one concatenation, where slicing would pad each layer."""
    leaves, structure = jax.tree.flatten(stacked)
    unstacked = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, layer) for layer in zip(*unstacked, strict=True)]
