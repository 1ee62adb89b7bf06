"""The model's named axes, and the mesh axes that each is split over.

"data" splits the batch. "fsdp" splits the batch too, and the weights, which are gathered when they are used.
"model" splits each matmul, by attention heads, feed-forward features ("mlp") or vocabulary.
"""

import math
from collections.abc import Mapping

import jax
from jax.sharding import PartitionSpec

MESH_AXES = ("data", "fsdp", "model")
RULES = {"batch": ("data", "fsdp"), "heads": "model", "mlp": "model", "vocab": "model"}


def spec(*names: str | None) -> PartitionSpec:
    """The layout of an array whose axes have these names. `None` is an axis that is not split."""
    return PartitionSpec(*(None if name is None else RULES[name] for name in names))


def ways(name: str) -> int:
    """Into how many parts an axis of this name is split under `jax.set_mesh`."""
    mesh_shape, split_over = _our_mesh_shape(), RULES[name]
    return math.prod(mesh_shape.get(axis, 1) for axis in ([split_over] if isinstance(split_over, str) else split_over))


def constrain(array: jax.Array, *names: str | None) -> jax.Array:
    """Pins an activation's layout under `jax.set_mesh`. Axes after the last name are not split."""
    if math.prod(_our_mesh_shape().values()) <= 1:
        return array
    return jax.lax.with_sharding_constraint(array, spec(*names))


def _our_mesh_shape() -> Mapping[str, int]:
    """The present mesh's sizes. Under a user's mesh with other axes it is empty, and the compiler lays arrays out."""
    shape = jax.sharding.get_abstract_mesh().shape
    return shape if shape.keys() >= set(MESH_AXES) else {}
