"""The device mesh, and where each parameter and each row of a batch lives on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bertjax.errors import UserError
from bertjax.model import axes
from bertjax.model.config import ModelConfig

# The named axes of the matrices, by the endings of their names. Everything else is small and replicated.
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
# The mesh axis that splits each of them: the one that splits the activations, and "fsdp" for the hidden axis.
_SPLIT_OVER = {"embed": "fsdp", "heads": "model", "mlp": "model", "vocab": "model"}


def mesh_shape(requested: Mapping[str, int], devices: int, model: ModelConfig) -> dict[str, int]:
    """Fills in the axis that is -1, and checks the sizes against the devices and the model."""
    shape = _fill_in(requested, devices)
    if min(shape.values()) < 1 or math.prod(shape.values()) != devices:
        asked = ", ".join(f"mesh.{axis}={requested[axis]}" for axis in axes.MESH_AXES)
        raise UserError(f"{asked} does not fit {devices} device(s). The sizes must multiply to that; one may be -1.")
    for axis, key in (("model", "num_attention_heads"), ("model", "intermediate_size"), ("fsdp", "hidden_size")):
        if getattr(model, key) % shape[axis]:
            raise UserError(f"model.{key}={getattr(model, key)} does not split over mesh.{axis}={shape[axis]}.")
    return shape


def _fill_in(requested: Mapping[str, int], devices: int) -> dict[str, int]:
    """Gives an axis of -1 the devices that the others leave."""
    shape = {axis: requested[axis] for axis in axes.MESH_AXES}
    if shape["data"] == -1 and -1 in (shape["fsdp"], shape["model"]):
        shape["data"] = 1  # Asking for the rest on another axis overrides the default.
    fixed = math.prod(size for size in shape.values() if size > 0)
    rest = max(devices // fixed, 1)
    return {axis: rest if size == -1 else size for axis, size in shape.items()}


def replicas(shape: Mapping[str, int]) -> int:
    """How many ways a batch is split."""
    return shape["data"] * shape["fsdp"]


def check_batch(rows: int, shape: Mapping[str, int], accumulation: int, name: str = "batch_size") -> None:
    """Refuses a batch of `rows` that does not split evenly. `name` is its config key."""
    multiple = replicas(shape) * accumulation
    if rows % multiple:
        raise UserError(
            f"{name}={rows} does not split over the mesh's {replicas(shape)} data-parallel device(s) with "
            f"accumulation={accumulation}; the next size that does is {rows + -rows % multiple}."
        )


def make_mesh(shape: Mapping[str, int], devices: Sequence[Any] | None = None) -> Mesh:
    """Returns the mesh. Over several TPU slices, only the data axis crosses the slower network between them.

    Any axis may cross the hosts of GPUs. A host's own cards go to the model axis first, and then to fsdp.
    """
    devices = list(jax.devices() if devices is None else devices)
    data, fsdp, model = shape["data"], shape["fsdp"], shape["model"]
    slices = len(set(map(_slice_index, devices)))
    if devices[0].platform == "gpu":  # JAX calls the cards that NVLink joins a slice.
        grid = np.reshape(sorted(devices, key=_slice_index), (data, fsdp, model))
    elif data % slices:
        raise UserError(f"mesh.data={data} must be a multiple of the number of slices, {slices}.")
    elif slices == 1:
        grid = mesh_utils.create_device_mesh((data, fsdp, model), devices, allow_split_physical_axes=True)
    else:
        within_slice = (data // slices, fsdp, model)
        across_slices = (slices, 1, 1)
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    return Mesh(grid, axes.MESH_AXES, axis_types=(AxisType.Auto,) * len(axes.MESH_AXES))


def _slice_index(device: Any) -> int:
    return getattr(device, "slice_index", 0)


def parameter_spec(name: str, shape: Sequence[int], mesh: Mapping[str, int], stored: bool) -> PartitionSpec:
    """A parameter's layout as the model reads it, or as it and its moments are `stored`.

    Stored matrices are also split over the data axis, so that each device updates only its share of the weights.
    """
    axis_names = _axis_names(name)
    splits: list[list[str]] = [[] for _ in axis_names]  # For each axis of the array, the mesh axes that split it.

    def try_split(index: int, mesh_axis: str) -> bool:
        ways = math.prod(mesh[axis] for axis in (*splits[index], mesh_axis))
        if shape[index] % ways:
            return False
        splits[index].append(mesh_axis)
        return True

    named = {axis_name: index for index, axis_name in enumerate(axis_names) if axis_name is not None}
    for axis_name, index in named.items():
        try_split(index, _SPLIT_OVER[axis_name])
    if stored and named:
        hidden_axis = named.pop("embed")
        for index in (hidden_axis, *named.values()):  # The first of these that has room takes the data axis.
            if try_split(index, "data"):
                break
    return _as_jit_spells_it(splits, mesh)


def _axis_names(name: str) -> tuple[str | None, ...]:
    for ending, axis_names in _MATRICES.items():
        if name.endswith(ending):
            return axis_names
    return ()


def _as_jit_spells_it(splits: list[list[str]], mesh: Mapping[str, int]) -> PartitionSpec:
    """Returns a partition spec in the form that `jit` gives its results.

    Without mesh axes of size 1 or trailing `None`s: a step's result then matches its input, and is traced once.
    """
    entries = []
    for mesh_axes in splits:
        larger_than_one = tuple(axis for axis in mesh_axes if mesh[axis] > 1)
        entries.append(larger_than_one or None)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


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
    index_by_device = batch_sharding(mesh).addressable_devices_indices_map((rows,))
    held = [np.arange(rows)[index] for index in index_by_device.values()]
    return np.unique(np.concatenate(held))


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

    def whole(array: Any) -> np.ndarray:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            replicated = NamedSharding(array.sharding.mesh, PartitionSpec())
            array = jax.jit(_identity, out_shardings=replicated)(array)
        return np.asarray(array)

    return jax.tree.map(whole, tree)


def _identity(array: jax.Array) -> jax.Array:
    """Returns its argument. It is not a lambda, so that `jit` finds it compiled from one call to the next."""
    return array


def with_layer_kernels_as(params: Any, dtype: str) -> Any:
    def cast(path: Any, leaf: jax.Array) -> jax.Array:
        is_layer_kernel = leaf.ndim == 3 and path[-1].key == "kernel"
        return leaf.astype(dtype) if is_layer_kernel and leaf.dtype != dtype else leaf

    return jax.tree.map_with_path(cast, params)


def working_copy(params: Any, mesh: Mesh, dtype: str, by_layer: bool = False) -> Any:
    """Parameters as the model reads them: the layers' kernels cast once, then gathered over the data axis.

    `by_layer` gathers each layer's kernels apart, so that an unrolled layer waits only for its own.
    """

    def gather(leaf: jax.Array, stored: Any, read: Any) -> jax.Array:
        # The encoder runs its last layer apart. Gathered apart too, the other layers need no copy to be cut out.
        pieces = [leaf]
        if leaf.ndim == 3 and len(leaf) > 1 and stored != read:
            pieces = jnp.split(leaf, len(leaf)) if by_layer else [leaf[:-1], leaf[-1:]]
        pieces = jax.lax.with_sharding_constraint(pieces, stored)
        pieces = jax.lax.with_sharding_constraint(pieces, read)
        return jnp.concatenate(pieces)

    as_stored = tree_shardings(params, mesh, stored=True)
    as_read = tree_shardings(params, mesh, stored=False)
    return jax.tree.map(gather, with_layer_kernels_as(params, dtype), as_stored, as_read)
