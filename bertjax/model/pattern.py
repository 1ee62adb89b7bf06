"""Which keys each query sees, and which of its attention probabilities are dropped.

Attention with a window is computed only where the window reaches. A row is cut into blocks of queries. Each block gets
the *band* of keys around it, and the two become a short row of their own, which any implementation of attention can
take. Time and memory are then linear in the row's length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from bertjax.model import dropout

MASKED_SCORE = -1e9  # Replaces the score of a key that the query does not see.
BLOCK = 128  # Queries. Kernels work in multiples of it, so a band is one too.


class Pattern(struct.PyTreeNode):
    """Attention's mask and its dropout, as vectors from which any block of the two matrices can be computed.

    A token's "place" is its index in the row, where its position id counts from the start of its example.
    """

    query_examples: jax.Array  # [rows, queries]: a query sees the keys of its own example.
    query_places: jax.Array  # [rows, queries]. The keys are the whole row, in order.
    key_examples: jax.Array  # [rows, keys]
    query_codes: jax.Array | None = None  # [rows, heads, queries], from `dropout.codes`; None without dropout.
    key_codes: jax.Array | None = None  # [rows, heads, keys]
    rate: float = struct.field(pytree_node=False, default=0.0)  # Of dropout.
    causal: bool = struct.field(pytree_node=False, default=False)
    window: int = struct.field(pytree_node=False, default=0)  # The greatest distance seen, or 0 for any.
    every_place: bool = struct.field(pytree_node=False, default=False)  # The queries too are the whole row, in order.

    def visible(self, same_example: jax.Array, distance: jax.Array) -> jax.Array:
        """Whether each query of a block sees each key. `distance` is the query's place less the key's."""
        visible = same_example
        if self.causal:
            visible &= distance >= 0
        if self.window:
            visible &= jnp.abs(distance) <= self.window
        return visible

    def mask(self, scores: jax.Array) -> jax.Array:
        """`scores` [rows, heads, queries, keys], with `MASKED_SCORE` wherever the query does not see the key."""
        return jnp.where(self.sees(), scores, MASKED_SCORE)

    def sees(self) -> jax.Array:
        """Returns bool [rows, 1, queries, keys]."""
        same_example = self.query_examples[:, :, None] == self.key_examples[:, None, :]
        distance = self.query_places[:, :, None] - jnp.arange(self.key_examples.shape[1])
        return self.visible(same_example, distance)[:, None]

    def drop(self, probabilities: jax.Array) -> jax.Array:
        """Dropout on [rows, heads, queries, keys]."""
        if self.query_codes is None:
            return probabilities
        return dropout.drop(probabilities, self.query_codes, self.key_codes, self.rate)

    @property
    def boost(self) -> float:
        """What the probabilities that survive dropout are multiplied by."""
        return 1.0 if self.query_codes is None else 1 / (1 - self.rate)


Attend = Callable[[jax.Array, jax.Array, jax.Array, Pattern], Any]  # Gives arrays [rows, queries, ...].


def band_width(window: int) -> int:
    """The keys in a band: a block's own, and at least `window` on each side."""
    beside = 2 * window
    return BLOCK + beside + -beside % BLOCK


def bands_pay(pattern: Pattern) -> bool:
    """Whether bands can serve the pattern, and would leave out at least half of its scores."""
    if not (pattern.window and pattern.every_place):
        return False
    _, length = pattern.key_examples.shape
    is_known = isinstance(length, int)  # An export to ONNX leaves it open.
    return is_known and length >= 2 * band_width(pattern.window)


def attend_in_bands(attend_rows: Attend, query: jax.Array, key: jax.Array, value: jax.Array, pattern: Pattern) -> Any:
    """What `attend_rows` gives on the whole rows, for every query that sees a key."""
    rows, length, _, _ = query.shape
    band = band_width(pattern.window)

    def blocks(array: Any, axis: int = 1) -> Any:
        return _as_rows(array, axis, BLOCK)

    def bands(array: Any, axis: int = 1, outside: int = 0) -> Any:
        return _as_rows(array, axis, band, outside)

    query_examples = blocks(pattern.query_examples)
    places_in_band = (band - BLOCK) // 2 + jnp.arange(BLOCK)
    short_pattern = pattern.replace(
        query_examples=query_examples,
        query_places=jnp.broadcast_to(places_in_band, query_examples.shape),
        key_examples=bands(pattern.key_examples, outside=-1),  # Of no example, so no query sees them.
        query_codes=blocks(pattern.query_codes, axis=2),
        key_codes=bands(pattern.key_codes, axis=2),
        every_place=False,
    )
    outputs = attend_rows(blocks(query), bands(key), bands(value), short_pattern)
    return jax.tree.map(lambda output: output.reshape(rows, -1, *output.shape[2:])[:, :length], outputs)


def _as_rows(array: jax.Array | None, axis: int, span: int, outside: int = 0) -> jax.Array | None:
    """One row for each block of `axis`, holding the `span` places around that block. `outside` fills in at the ends."""
    if array is None:
        return None
    length = array.shape[axis]
    beside = (span - BLOCK) // 2
    padding = [(0, 0)] * array.ndim
    padding[axis] = (beside, beside + -length % BLOCK)
    padded = jnp.pad(array, padding, constant_values=outside)
    pieces = padded.reshape(*array.shape[:axis], -1, BLOCK, *array.shape[axis + 1 :])

    # A span is a few neighbouring pieces. Slices have a cheap gradient, where a gather's would be a scatter.
    block_count = -(-length // BLOCK)
    shifted = [jax.lax.slice_in_dim(pieces, first, first + block_count, axis=axis) for first in range(span // BLOCK)]
    spans = jnp.moveaxis(jnp.concatenate(shifted, axis=axis + 1), axis, 1)
    return spans.reshape(-1, *spans.shape[2:])
