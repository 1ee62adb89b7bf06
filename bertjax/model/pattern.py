"""Which keys each query sees, and which of its attention weights are dropped."""

import jax
import jax.numpy as jnp
from flax import struct

HIDDEN_SCORE = -1e9


class Pattern(struct.PyTreeNode):
    query_examples: jax.Array  # [rows, queries]: a query sees the keys of its own example.
    query_places: jax.Array  # [rows, queries]: its index in the row.
    key_examples: jax.Array  # [rows, keys]
    query_codes: jax.Array | None = None  # [rows, heads, queries], from `dropout.codes`; None without dropout.
    key_codes: jax.Array | None = None  # [rows, heads, keys]
    rate: float = struct.field(pytree_node=False, default=0.0)
    causal: bool = struct.field(pytree_node=False, default=False)
    window: int = struct.field(pytree_node=False, default=0)  # The greatest distance seen, or 0 for any.

    def visible(self, same_example: jax.Array, distance: jax.Array) -> jax.Array:
        """For any block of (query, key) pairs. `distance` is the query's index in the row less the key's."""
        visible = same_example
        if self.causal:
            visible &= distance >= 0
        if self.window:
            visible &= jnp.abs(distance) <= self.window
        return visible

    @property
    def boost(self) -> float:
        """What the weights that survive dropout are multiplied by."""
        return 1.0 if self.query_codes is None else 1 / (1 - self.rate)
