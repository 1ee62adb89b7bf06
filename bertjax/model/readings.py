"""What training reads off the encoder as it runs: its largest attention logit, and where values stop being finite.

The encoder takes readings only under `apply`, so prediction and exports have none of this.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bertjax.model.axes import constrain

COLLECTION = "intermediates"  # Flax's, for values that a module sows.

_NOWHERE = 2**30


class Readings(NamedTuple):
    """Of one batch. Those of several combine by their maximum."""

    max_attention_logit: jax.Array  # Over the heads and the real tokens of all layers.
    # [1 + layers], for the embeddings and then each layer: 1 at the first whose output is not finite, and otherwise 0.
    first_not_finite: jax.Array


class Tally(NamedTuple):
    """Readings on their way through the layers. They stay apart by row and head, so no layer needs another device."""

    max_attention_logit: jax.Array  # [rows, heads]
    first_not_finite: jax.Array  # [rows]: an index into `Readings.first_not_finite`, or beyond it.

    @classmethod
    def of_embeddings(cls, embedded: jax.Array, heads: int) -> "Tally":
        no_logits = constrain(jnp.full((len(embedded), heads), -jnp.inf, jnp.float32), "batch", "heads")
        return cls(no_logits, _unless_finite(embedded, 0))

    def after_layer(self, layer: Any, highest: jax.Array, is_real: jax.Array, output: jax.Array) -> "Tally":
        """Returns the tally with one more layer's readings.

        `highest` is that of `attention.attend_with_highest`, and `is_real` [rows, queries] is False at padding.
        """
        largest = jnp.where(is_real[..., None], jax.lax.stop_gradient(highest), -jnp.inf).max(axis=1)
        return Tally(
            jnp.maximum(self.max_attention_logit, largest),
            jnp.minimum(self.first_not_finite, _unless_finite(output, 1 + layer)),
        )

    def readings(self, layers: int) -> Readings:
        is_first = jnp.arange(1 + layers) == self.first_not_finite.min()
        return Readings(self.max_attention_logit.max(), is_first.astype(jnp.float32))


def apply(network: nn.Module, params: Any, *arguments: Any, **options: Any) -> tuple[Any, Readings]:
    """Returns the result of `network.apply`, and the readings of the one encoder that it runs."""
    outputs, sown = network.apply({"params": params}, *arguments, mutable=COLLECTION, **options)
    (readings,) = jax.tree.leaves(sown, is_leaf=lambda node: isinstance(node, Readings))
    return outputs, readings


def _unless_finite(normed: jax.Array, index: Any) -> jax.Array:
    """Returns `index` for each row that is not finite. A norm spreads that to all features, so one will do."""
    return jnp.where(jnp.isfinite(normed[..., 0]).all(axis=1), _NOWHERE, index).astype(jnp.int32)
