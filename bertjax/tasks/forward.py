"""Runs a task model over any number of inputs, and gives each input's logits back in order."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.task_heads import TaskModel
from bertjax.tasks import batches
from bertjax.tasks.base import Item, Tokens
from bertjax.training import sharding
from bertjax.training.step import working_copy

_TOKENS_PER_DEVICE = 2048
_PACKED_TOGETHER = 512
_TOKENS_PER_SLOT = 8


def make_forward(model: TaskModel, mesh: Mesh) -> Callable[[Params, Sequence[Tokens]], list[np.ndarray]]:
    """The result takes parameters that are on the mesh. Every host calls it with the same inputs and gets them all."""

    @jax.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
    def apply(params: Params, batch: Batch) -> Any:
        return model.apply({"params": working_copy(params, mesh, model.execution.dtype)}, batch)

    def forward(params: Params, inputs: Sequence[Tokens]) -> list[np.ndarray]:
        items = [Item((tokens,), None) for tokens in inputs]
        packed, rows, layout = _plan([len(tokens.ids) for tokens in inputs], sharding.replicas(mesh.shape))
        found: dict[int, np.ndarray] = {}
        running: collections.deque[tuple[batches.Rows, jax.Array]] = collections.deque()
        with jax.set_mesh(mesh):
            for start in range(0, len(packed), rows):
                batch = batches.arrays(items, packed[start : start + rows], rows, layout)
                on_devices = sharding.put_whole(batch, sharding.batch_sharding(mesh))
                running.append((packed[start : start + rows], apply(params, on_devices)))
                while len(running) > (start + rows < len(packed)):  # The next batch is built while this one runs.
                    found.update(unpack(*running.popleft(), inputs))
        return [found[index] for index in range(len(inputs))]

    def unpack(packed: batches.Rows, logits: jax.Array, inputs: Sequence[Tokens]) -> Iterator[tuple[int, np.ndarray]]:
        for members, row in zip(packed, np.asarray(logits), strict=False):
            ends = np.cumsum([len(inputs[index].ids) for index in members])
            yield from zip(members, row if model.pools else np.split(row, ends), strict=False)

    return forward


def _plan(sizes: Sequence[int], replicas: int) -> tuple[batches.Rows, int, batches.Layout]:
    """All the rows, how many make a batch, and their layout. Shapes are rounded, so that few are ever compiled."""
    length = batches.round_up(max(sizes, default=1), 128)
    layout = batches.Layout(length, length // _TOKENS_PER_SLOT)
    packed = [
        [start + index for index in row]
        for start in range(0, len(sizes), _PACKED_TOGETHER)
        for row in batches.pack(sizes[start : start + _PACKED_TOGETHER], layout)
    ]
    rows_per_device = 1 if len(packed) <= 2 * replicas else max(_TOKENS_PER_DEVICE // length, 1)
    return packed, rows_per_device * replicas, layout
