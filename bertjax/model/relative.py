"""Relative positions: a bias on attention's scores that depends on how far the key is from the query.

Distances fall into buckets. Near ones have a bucket each, and far ones share buckets that widen logarithmically. One
table, with a row for each bucket, serves every layer. `ModelConfig.relative_attention` says what a row holds:

    "scalar"         MPNet's: a number for each head, which is added to the score.
    "disentangled"   DeBERTa's: a vector, which each layer projects to a query and a key as it would a token.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Norm, random_normal

Projection = Callable[[jax.Array], jax.Array]


class RelativeTable(nn.Module):
    """[buckets, heads] if scalar, or [buckets, hidden] if disentangled."""

    config: ModelConfig
    execution: Execution

    @nn.compact
    def __call__(self) -> jax.Array:
        config = self.config
        if config.relative_attention == "scalar":
            return self.param("table", random_normal(config), (config.relative_buckets, config.num_attention_heads))
        table = self.param("table", random_normal(config), (config.relative_buckets, config.hidden_size))
        return Norm(config, self.execution.dtype, name="norm")(table)


def scale_query(query: jax.Array) -> jax.Array:
    """A disentangled score sums three products where BERT's has one, so its queries are scaled down to match."""
    # In bfloat16 the factor itself would be rounded, which biases every score the same way.
    return (query.astype(jnp.float32) * 3**-0.5).astype(query.dtype)


def bias(
    config: ModelConfig,
    table: jax.Array,
    query: jax.Array,
    key: jax.Array,
    query_places: jax.Array | None,
    to_query: Projection,
    to_key: Projection,
) -> jax.Array:
    """Returns what relative positions add to the attention scores.

    [rows or 1, heads, queries, keys]. `to_query` and `to_key` are the layer's own dense layers.
    """
    _, length, heads, size = key.shape
    pair_buckets = _buckets(config, query_places, length)
    if config.relative_attention == "scalar":
        return jnp.moveaxis(jnp.asarray(table)[pair_buckets], -1, 1)
    bucket_queries = scale_query(to_query(table)).reshape(-1, heads, size)
    bucket_keys = to_key(table).reshape(-1, heads, size)
    return _disentangled_bias(query, key, bucket_queries, bucket_keys, pair_buckets)


def _buckets(config: ModelConfig, query_places: jax.Array | None, length: int) -> jax.Array:
    """The bucket of each pair, [rows or 1, queries, keys]. `None` means a query at every place of the row.

    Places in the row will do for positions, since a query sees only the keys of its own example.
    """
    key_places = jnp.arange(length)
    if query_places is None:
        query_places = key_places[None]
    farthest = config.relative_distance
    distances = jnp.clip(query_places[:, :, None] - key_places, -farthest, farthest)
    return jnp.asarray(bucket_of_each_distance(config))[distances + farthest]


def _disentangled_bias(
    query: jax.Array, key: jax.Array, bucket_queries: jax.Array, bucket_keys: jax.Array, pair_buckets: jax.Array
) -> jax.Array:
    """[rows, heads, queries, keys]: the query with the bucket's key, plus the bucket's query with the key.

    `query` and `key` are [rows, tokens, heads, size], and the buckets' are [buckets, heads, size].
    """
    for_each_head = pair_buckets[:, None]
    by_query = jnp.einsum("bqhd,nhd->bhqn", query, bucket_keys, preferred_element_type=jnp.float32)
    by_key = jnp.einsum("nhd,bkhd->bhnk", bucket_queries, key, preferred_element_type=jnp.float32)
    content_to_position = jnp.take_along_axis(by_query, for_each_head, axis=3, mode="promise_in_bounds")
    position_to_content = jnp.take_along_axis(by_key, for_each_head, axis=2, mode="promise_in_bounds")
    return (content_to_position + position_to_content) * query.shape[-1] ** -0.5


def bucket_of_each_distance(config: ModelConfig) -> np.ndarray:
    """Returns the bucket of each query's place less a key's, from `-relative_distance` to plus that.

    It is worked out on the host, so that a device's rounding of a logarithm cannot move a bucket's edge.
    """
    farthest = config.relative_distance
    distances = np.arange(-farthest, farthest + 1)
    sizes = np.abs(distances)
    each_side = config.relative_buckets // 2
    exact = each_side // 2  # Distances below this have a bucket each.

    if config.relative_attention == "scalar":
        far = exact + np.floor(_log_steps(sizes, exact, farthest, each_side - exact))
        within_side = np.where(sizes < exact, sizes, np.minimum(far, each_side - 1))
        found = np.where(distances < 0, each_side + within_side, within_side)
    else:
        far = exact + np.ceil(_log_steps(sizes, exact, farthest - 1, exact - 1))
        signed = np.sign(distances) * np.where(sizes <= exact, sizes, far)
        found = np.clip(each_side + signed, 0, config.relative_buckets - 1)
    return found.astype(np.int32)


def _log_steps(sizes: np.ndarray, start: int, end: int, steps: int) -> np.ndarray:
    """Returns where each size lies on a logarithmic scale that reads 0 at `start` and `steps` at `end`."""
    found = steps * np.log(np.maximum(sizes, start) / start) / np.log(end / start)
    return found.round(9)  # A size on a bucket's edge gives a whole number.
