"""What a step costs in arithmetic and in memory, and the accumulation that makes it fit.

Both are counted from the passes that a step makes through one or more encoders.

The byte counts of activations are fitted to the compilers' own figures: the GPU's for unrolled layers on a GPU, and
otherwise the TPU's for plain attention.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bertjax.model import parameters, pattern
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import process
from bertjax.training import sharding

HEADROOM = 0.8  # The share of a device's memory that an automatic choice may plan on.
_FEWEST_TOKENS_ON_A_CPU = 512  # In a micro-batch. With fewer, its products are slow.
_FLOPS_TO_COMPILE_A_LAYER = 5e11  # Two cores take about two seconds for either.
_FLOAT32 = 4  # Bytes.
_QUERY_BLOCK = 1024  # Plain attention holds the probabilities of at most this many queries at a time.


class Workload(NamedTuple):
    """How much there is in a batch, without its padding."""

    tokens: float
    token_pairs: float  # The sum of each example's length squared, which is what attention costs.
    predictions: float  # Positions at which the whole vocabulary is scored.


@dataclasses.dataclass(frozen=True)
class Pass:
    model: ModelConfig
    backward: bool = True  # False for a model that only runs forward, such as a teacher.
    scores_vocabulary: bool = True  # At the masked positions.
    scores_every_token: bool = False  # Whether it scores the vocabulary at all positions, besides any masked ones.
    relation_heads: int = 0  # Above 0, it ends with the last layer's queries, keys and values, and their relations.
    name: str = "model"  # In messages.

    def predictions(self, tokens: float, masked: float) -> float:
        """Returns at how many positions the pass scores the vocabulary."""
        at_masked = masked if self.scores_vocabulary else 0
        return at_masked + tokens if self.scores_every_token else at_masked

    def flops(self, workload: Workload) -> float:
        predictions = self.predictions(workload.tokens, workload.predictions)
        both_ways = self.model.training_flops(workload.tokens, workload.token_pairs, predictions)
        if self.relation_heads:
            both_ways += self._relation_flops(workload) - self._layer_flops(workload)
        return both_ways if self.backward else both_ways / 3

    def _layer_flops(self, workload: Workload) -> float:
        one_layer = dataclasses.replace(self.model, num_hidden_layers=1, embedding_size=0)
        return one_layer.training_flops(workload.tokens, workload.token_pairs, predictions=0)

    def _relation_flops(self, workload: Workload) -> float:
        """Three projections, each multiplied by itself. As in `training_flops`, a multiply-add counts six times."""
        hidden = self.model.hidden_size
        return 6 * 3 * (hidden**2 * workload.tokens + hidden * workload.token_pairs)


def step_flops(passes: Sequence[Pass], workload: Workload) -> float:
    return sum(one.flops(workload) for one in passes)


class BatchShape(NamedTuple):
    rows: int  # Of the global batch.
    length: int
    predictions: int = 0  # Positions in a row at which the vocabulary is scored.


class ParameterCounts(NamedTuple):
    kernels: float  # In the layers' matrices, which are cast to the working precision.
    others: float

    @property
    def total(self) -> float:
        return self.kernels + self.others

    def working_bytes(self, execution: Execution) -> float:
        return self.kernels * _working_size(execution) + self.others * _FLOAT32


def parameter_counts(model: ModelConfig, mesh: Mapping[str, int], stored: bool) -> ParameterCounts:
    """Parameters on one device, as they are `stored` or else as the model reads them."""
    kernels = others = 0.0
    for name, shape in _shapes(model).items():
        spec = sharding.parameter_spec(name, shape, mesh, stored)
        split_over = [axis for part in spec if part for axis in ([part] if isinstance(part, str) else part)]
        count = math.prod(shape) / math.prod(mesh[axis] for axis in split_over)
        if len(shape) == 3:
            kernels += count
        else:
            others += count
    return ParameterCounts(kernels, others)


def step_bytes(
    passes: Sequence[Pass], batch: BatchShape, execution: Execution, mesh: Mapping[str, int], accumulation: int
) -> float:
    """Bytes on one device."""
    rows = batch.rows / sharding.replicas(mesh) / accumulation
    weights = sum(_weight_bytes(one, execution, mesh, accumulation) for one in passes)
    return weights + rows * sum(_row_bytes(one, batch, execution, mesh["model"]) for one in passes)


def choose_accumulation(
    passes: Sequence[Pass],
    candidates: Mapping[int, BatchShape],
    execution: Execution,
    mesh: Mapping[str, int],
    device_bytes: float,
    only_to_fit: bool = False,
) -> int:
    """Returns the least accumulation that is expected to fit; or, if none fits, the most.

    `candidates` has the batch's shape for each number of micro-batches. On a CPU, unless `only_to_fit`, it prefers one
    whose working memory the allocator keeps between steps. Any more is faulted in again at every step.
    """
    needed = {count: step_bytes(passes, batch, execution, mesh, count) for count, batch in candidates.items()}
    fitting = sorted(count for count in candidates if needed[count] <= HEADROOM * device_bytes)
    if execution.platform == "cpu" and not only_to_fit:
        for count in fitting:
            tokens = candidates[count].rows * candidates[count].length / sharding.replicas(mesh) / count
            if tokens >= _FEWEST_TOKENS_ON_A_CPU and needed[count] - _state_bytes(passes, mesh) <= process.LARGEST_KEPT:
                return count
    return fitting[0] if fitting else max(candidates)


def tokens_per_compilation_on_a_cpu(model: ModelConfig) -> float:
    """Returns about how many tokens a CPU could train on while it compiles a step. Both are quicker with more cores."""
    flops = _FLOPS_TO_COMPILE_A_LAYER * (model.num_hidden_layers + 2)  # Two stand for all the rest.
    return flops / model.training_flops(tokens=1, token_pairs=0, predictions=0)


def _state_bytes(passes: Sequence[Pass], mesh: Mapping[str, int]) -> float:
    """The weights and their moments, which are no part of a step's working memory."""
    counts = (parameter_counts(one.model, mesh, stored=True).total * (3 if one.backward else 1) for one in passes)
    return _FLOAT32 * sum(counts)


def _weight_bytes(one: Pass, execution: Execution, mesh: Mapping[str, int], accumulation: int) -> float:
    stored = parameter_counts(one.model, mesh, stored=True)
    working_copy = parameter_counts(one.model, mesh, stored=False).working_bytes(execution)
    if not one.backward:
        return _FLOAT32 * stored.total + working_copy
    copies = 4 if accumulation > 1 else 3  # The weights, two moments, and any accumulated gradient.
    kernel_gradients = _working_size(execution) * stored.kernels  # Split over the devices as they are made.
    if _is_unrolled_on_a_gpu(execution):  # There they are summed over the devices late, in a few large collectives.
        kernel_gradients = working_copy
    return copies * _FLOAT32 * stored.total + kernel_gradients + working_copy


def _row_bytes(one: Pass, batch: BatchShape, execution: Execution, model_shards: int) -> float:
    """The activations of one row."""
    model, size = one.model, _working_size(execution)
    hidden = model.hidden_size
    inner = model.intermediate_size * (2 if model.gated else 1) / model_shards

    # Bytes for one token in one layer: what a scanned layer stores for the backward pass, and what else it holds
    # while it runs.
    residuals = hidden * (3 * _FLOAT32 + size if model.pre_norm else 3 * size)
    saved = size * (4 * hidden / model_shards + inner) + residuals
    probabilities = model.num_attention_heads / model_shards * min(batch.length, _QUERY_BLOCK) * (_FLOAT32 + size)
    temporary = size * (4 * hidden + 2 * inner) + probabilities + _bias_bytes(model, batch.length) / model_shards

    if not one.backward:
        kept = 0.0
    elif execution.remat:
        kept = _FLOAT32 * hidden
    elif execution.scan:
        kept = saved
    elif _is_unrolled_on_a_gpu(execution):
        kept, temporary = _token_bytes_on_a_gpu(model, batch.length, execution.of(model), model_shards)
    else:
        kept = saved + temporary
    predictions = one.predictions(batch.length, batch.predictions)
    logits = predictions * model.padded_vocab_size / model_shards * (_FLOAT32 + size)
    # One kind of relation at a time, with its softmax. Counted from the arrays, and not fitted.
    relations = 2 * one.relation_heads * batch.length**2 * _FLOAT32
    return batch.length * model.num_hidden_layers * kept + max(batch.length * temporary, logits, relations)


def _is_unrolled_on_a_gpu(execution: Execution) -> bool:
    return execution.platform == "gpu" and not (execution.scan or execution.remat)


def _token_bytes_on_a_gpu(
    model: ModelConfig, length: int, execution: Execution, model_shards: int
) -> tuple[float, float]:
    """Returns what the average layer keeps of one token for the backward pass, and the most that one holds besides."""
    size, hidden = _working_size(execution), model.hidden_size
    inner = model.intermediate_size * (2 if model.gated else 1)
    # Only the original's GELU has a hand-written gradient, which needs one array fewer.
    feed_forward = 2 * inner + (0 if model.hidden_act == "gelu" else model.intermediate_size)
    residuals = hidden * (2 * _FLOAT32 + 3 * size if model.pre_norm else 5 * size)
    dense = size * (4 * hidden + feed_forward) / model_shards + residuals
    # Plain attention keeps its scores and its probabilities. A kernel keeps neither.
    for_each_key = 0.0 if execution.attention in ("gpu", "cudnn") else model.num_attention_heads * (_FLOAT32 + size)

    attention, temporary = 0.0, _bias_bytes(model, length)
    for layer in range(model.num_hidden_layers if execution.attention != "gpu" else 0):  # Our kernel needs no bands.
        band = pattern.band_width(model.window(layer))
        if model.window(layer) and length >= 2 * band:  # Neighbouring bands each have a copy of keys and values.
            attention += band * for_each_key + 2 * size * hidden * (band / pattern.BLOCK - 1)
        elif length <= _QUERY_BLOCK:
            attention += length * for_each_key
        else:  # Computed again in the backward pass, a block of queries at a time, with their gradients.
            temporary = max(temporary, 3 * _QUERY_BLOCK * for_each_key)
    if execution.attention == "cudnn":  # The mask, as a bias that the layers share.
        temporary += size * length * model_shards
    return dense + attention / model.num_hidden_layers / model_shards, temporary / model_shards


def _bias_bytes(model: ModelConfig, length: int) -> float:
    """What relative attention holds for one token while a layer runs. Counted from the arrays, and not fitted."""
    if not model.has_attention_bias:
        return 0
    for_each_head = length  # The bias, or its gradient.
    if model.relative_attention == "disentangled":  # Its second term, and the token's two products with each bucket.
        for_each_head += length + 2 * model.relative_buckets
    return model.num_attention_heads * for_each_head * _FLOAT32


def _working_size(execution: Execution) -> int:
    return 2 if execution.dtype == "bfloat16" else _FLOAT32


@functools.cache
def _shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in parameters.flatten(parameters.pretraining_shapes(model)).items()}
