"""A quick estimate of a training step's memory on one device, and the accumulation that makes it fit.

The byte counts of activations are fitted to the TPU compiler's own figures for plain attention.
"""

import functools
import math
from collections.abc import Mapping

from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.pretraining.recipe import Phase
from bertjax.training import sharding

HEADROOM = 0.8  # The share of a device's memory that an automatic choice may plan on.


def parameter_counts(model: ModelConfig, mesh: Mapping[str, int], stored: bool) -> tuple[float, float]:
    """Parameters on one device: those in the layers' kernels, and the rest."""
    counts = [0.0, 0.0]
    for name, shape in _shapes(model).items():
        spec = sharding.parameter_spec(name, shape, mesh, stored)
        used = [axis for part in spec if part for axis in ([part] if isinstance(part, str) else part)]
        counts[len(shape) != 3] += math.prod(shape) / math.prod(mesh[axis] for axis in used)
    return counts[0], counts[1]


def estimate(phase: Phase, execution: Execution, mesh: Mapping[str, int], accumulation: int) -> float:
    """Bytes on one device."""
    shape = (phase.batch_size, phase.rows.length, phase.rows.shapes()["masked_ids"][0])
    return step_bytes(phase.model, shape, execution, mesh, accumulation)


def step_bytes(
    model: ModelConfig, shape: tuple[int, int, int], execution: Execution, mesh: Mapping[str, int], accumulation: int
) -> float:
    """`estimate` for a global batch of (rows, length, masked predictions in a row)."""
    (batch_rows, length, predictions), split = shape, mesh["model"]
    width = 2 if execution.dtype == "bfloat16" else 4
    stored = parameter_counts(model, mesh, stored=True)
    kernels, others = parameter_counts(model, mesh, stored=False)
    # The state and any accumulated gradient; the kernels' gradients, split as they are made; the working copy.
    weights = (12 + 4 * (accumulation > 1)) * sum(stored) + width * stored[0] + width * kernels + 4 * others

    rows = batch_rows / sharding.replicas(mesh) / accumulation
    hidden, inner = model.hidden_size, model.intermediate_size * (1 + model.gated) / split
    # Bytes a token: what `layers.costly` marks, what else a layer holds while it runs, and its attention weights.
    marked = width * (4 * hidden / split + inner) + hidden * (12 + width if model.pre_norm else 3 * width)
    passing = width * (4 * hidden + 2 * inner)
    scores = model.num_attention_heads / split * min(length, 1024) * (4 + width)
    kept = 4 * hidden if execution.remat else marked if execution.scan else marked + passing + scores
    logits = predictions * model.padded_vocab_size / split * (4 + width)
    return weights + rows * (length * model.num_hidden_layers * kept + max(length * (passing + scores), logits))


def accumulation(phase: Phase, execution: Execution, mesh: Mapping[str, int], requested: int, limit: float) -> int:
    """Checks that the batch splits. For a request of 0, returns the fewest micro-batches that fit in `limit` bytes."""
    name = "batch_size" if phase.number == 1 else f"Phase {phase.number}'s batch_size"
    sharding.check_batch(phase.batch_size, mesh, requested or 1, name)
    rows = phase.batch_size // sharding.replicas(mesh)
    choices = [requested] if requested else [parts for parts in range(1, rows + 1) if rows % parts == 0]
    return next((n for n in choices if estimate(phase, execution, mesh, n) <= HEADROOM * limit), choices[-1])


@functools.cache
def _shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in parameters.flatten(parameters.pretraining_shapes(model)).items()}
