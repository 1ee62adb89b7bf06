"""The means of a loss over a fixed set of rows."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.model import axes
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.training import sharding
from bertjax.training.step import Loss, Sums, means, working_copy


def evaluate(
    loss: Loss, params: Params, rows: Mapping[str, np.ndarray], mesh: Mesh, batch_size: int
) -> dict[str, float]:
    """Every host has all the `rows`. The last batch is filled with zeros, which must carry no weight."""
    count, replicas = len(rows["input_ids"]), sharding.replicas(mesh.shape)
    batch_size = min(batch_size, math.ceil(count / replicas) * replicas)
    results = []
    for start in range(0, count, batch_size):
        batch = {name: array[start : start + batch_size] for name, array in rows.items()}
        batch = {name: np.pad(array, [(0, batch_size - len(array)), (0, 0)]) for name, array in batch.items()}
        results.append(_sums(loss, mesh, params, sharding.put_whole(batch, sharding.batch_sharding(mesh))))
        jax.block_until_ready(results[-2:-1])  # One batch ahead keeps the devices busy; each further one holds memory.
    totals: Any = jax.tree.map(lambda *values: math.fsum(values), *jax.device_get(results))
    return means(totals)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sums(loss: Loss, mesh: Mesh, params: Params, batch: Batch) -> Sums:
    return jax.tree.map(axes.constrain, loss(working_copy(params, mesh, "float32"), batch, None))
