"""The device mesh, and where each parameter and each row of a batch lives on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertjax.errors import UserError
from bertjax.model import axes
from bertjax.model.config import ModelConfig

# The named axes of the matrices. "embed" is the one that `mesh.fsdp` splits. Everything else is small and replicated.
_MATRICES = {
    "embeddings/word": ("vocab", "embed"),
    "layers/query/kernel": (None, "embed", "heads"),
    "layers/key/kernel": (None, "embed", "heads"),
    "layers/value/kernel": (None, "embed", "heads"),
    "layers/attention_output/kernel": (None, "heads", "embed"),
    "layers/intermediate/kernel": (None, "embed", "mlp"),
    "layers/gate/kernel": (None, "embed", "mlp"),
    "layers/output/kernel": (None, "mlp", "embed"),
}


def mesh_shape(requested: Mapping[str, int], devices: int, model: ModelConfig) -> dict[str, int]:
    """Fills in the axis that is -1, and checks the sizes against the devices and the model."""
    shape = {axis: requested[axis] for axis in axes.MESH_AXES}
    if shape["data"] == -1 and -1 in (shape["fsdp"], shape["model"]):
        shape["data"] = 1  # Asking for the rest on another axis overrides the default.
    fixed = math.prod(size for size in shape.values() if size != -1)
    if min(shape.values()) >= -1 and fixed:
        shape = {axis: max(devices // fixed, 1) if size == -1 else size for axis, size in shape.items()}
    if min(shape.values()) < 1 or math.prod(shape.values()) != devices:
        asked = ", ".join(f"mesh.{axis}={requested[axis]}" for axis in axes.MESH_AXES)
        raise UserError(f"{asked} does not fit {devices} device(s). The sizes must multiply to that; one may be -1.")
    for axis, key in (("model", "num_attention_heads"), ("model", "intermediate_size"), ("fsdp", "hidden_size")):
        if getattr(model, key) % shape[axis]:
            raise UserError(f"model.{key}={getattr(model, key)} does not split over mesh.{axis}={shape[axis]}.")
    return shape


def replicas(shape: Mapping[str, int]) -> int:
    """How many ways a batch is split."""
    return shape["data"] * shape["fsdp"]


def check_batch(rows: int, shape: Mapping[str, int], accumulation: int, name: str = "batch_size") -> None:
    parts = replicas(shape) * accumulation
    if rows % parts:
        raise UserError(
            f"{name}={rows} does not split over the mesh's {replicas(shape)} data-parallel device(s) with "
            f"accumulation={accumulation}; the next size that does is {rows + -rows % parts}."
        )


def make_mesh(shape: Mapping[str, int], devices: Sequence[Any] | None = None) -> Mesh:
    """Over several slices, only the data axis crosses the slower network between them."""
    devices = list(jax.devices() if devices is None else devices)
    sizes = tuple(shape[axis] for axis in axes.MESH_AXES)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    elif sizes[0] % slices:
        raise UserError(f"mesh.data={sizes[0]} must be a multiple of the number of slices, {slices}.")
    else:
        inside = (sizes[0] // slices, *sizes[1:])
        grid = mesh_utils.create_hybrid_device_mesh(inside, (slices, 1, 1), devices, allow_split_physical_axes=True)
    return Mesh(grid, axes.MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def parameter_spec(name: str, shape: Sequence[int], mesh: Mapping[str, int], stored: bool) -> PartitionSpec:
    """A parameter's layout as the model reads it, or as it and its moments are `stored`.

    Stored matrices are also split over the data axis, so that each device updates only its share of the weights.
    """
    names = next((names for ending, names in _MATRICES.items() if name.endswith(ending)), ())
    parts: list[tuple[str, ...]] = [() if n is None else ("fsdp",) if n == "embed" else ("model",) for n in names]
    parts = [
        part if size % math.prod(map(mesh.__getitem__, part)) == 0 else ()
        for size, part in zip(shape, parts, strict=False)
    ]
    for index in sorted(range(len(names)), key=lambda index: names[index] != "embed") if stored else ():
        if names[index] and shape[index] % math.prod(mesh[axis] for axis in (*parts[index], "data")) == 0:
            parts[index] += ("data",)
            break
    # Spelled as `jit` spells its outputs, so that a step's result matches its input and nothing is traced twice.
    parts = [tuple(axis for axis in part if mesh[axis] > 1) for part in parts]
    while parts and not parts[-1]:
        parts.pop()
    return PartitionSpec(*(part or None for part in parts))


def tree_shardings(tree: Any, mesh: Mesh, stored: bool = True) -> Any:
    """Shardings for parameters, or for a whole training state."""

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return NamedSharding(mesh, parameter_spec(name, leaf.shape, mesh.shape, stored))

    return jax.tree.map_with_path(sharding, tree)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, axes.spec("batch"))


def local_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """The rows of a global batch that this host's devices hold, in order."""
    slices = batch_sharding(mesh).addressable_devices_indices_map((rows,)).values()
    return np.unique(np.concatenate([np.arange(rows)[index] for index in slices]))


def put_local_rows(batch: Mapping[str, np.ndarray], mesh: Mesh) -> dict[str, jax.Array]:
    """A global batch on the devices, from each host's `local_rows`."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), dict(batch))


def put_whole(tree: Any, shardings: Any) -> Any:
    """Arrays on the devices, from NumPy arrays that every host has in full. `shardings` is one, or a tree."""

    def put(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        # A copy, because a CPU device may adopt the memory that it is given, and a step then overwrites it.
        return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))

    return jax.tree.map(put, tree, jax.tree.broadcast(shardings, tree))


def fetch(tree: Any) -> Any:
    """NumPy arrays in full on every host. All hosts must call it."""

    def whole(array: jax.Array) -> np.ndarray:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = jax.jit(_identity, out_shardings=NamedSharding(array.sharding.mesh, PartitionSpec()))(array)  # type: ignore[attr-defined]
        return np.asarray(array)

    return jax.tree.map(whole, tree)


def _identity(array: jax.Array) -> jax.Array:
    return array
