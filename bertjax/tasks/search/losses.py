"""The losses that compare texts over the whole batch. An embedder's are sums over widths, as in Matryoshka training.

They take outputs [rows, slots, size], and a batch with the arrays of the task's `comparison`. Those arrays name a
text by its slot, counted through all the rows, and are filled up with -1.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from bertjax.model import axes
from bertjax.model.layers import Batch
from bertjax.training.loss import Sum, Sums, cross_entropy

# The most scores of queries against documents that a device holds at a time. All of them would be the square of the
# batch's size.
_SCORES_AT_ONCE = 1 << 21
_NEVER = -1e9  # A logit with no probability. It is finite, since a padding query may have nothing else.


def in_batch_negatives(vectors: jax.Array, batch: Batch, widths: Sequence[int], scale: float) -> Sums:
    """Returns each query's cross-entropy over the batch's documents, and the accuracy at the first width.

    If a teacher has given `probabilities` to each query's `candidates`, it is the KL divergence from those instead.
    """
    documents = axes.constrain(_pick(vectors, batch["documents"]))
    is_document = batch["documents"] >= 0
    documents_by_width = [_unit_length(documents[:, :width]) for width in widths]

    @jax.checkpoint
    def sums_of(block: dict[str, jax.Array]) -> Sums:
        is_candidate = is_document & ~_marked(block["not_negatives"], len(documents))
        if "candidates" in block:
            is_candidate |= _marked(block["candidates"], len(documents))
        weights = (block["targets"] >= 0).astype(jnp.float32)
        by_width = []
        for width, candidates in zip(widths, documents_by_width, strict=True):
            # An accelerator's usual precision would lose the second digit of a logit.
            cosines = jnp.matmul(_unit_length(block["queries"][:, :width]), candidates.T, precision="highest")
            logits = jnp.where(is_candidate, scale * cosines, _NEVER)
            by_width.append(cross_entropy(logits, block["targets"], weights))
            if "candidates" in block:
                by_width[-1]["loss"] = Sum(_divergence(logits, block["candidates"], block["probabilities"]), 0)
        total = sum(sums["loss"].total for sums in by_width)
        return {"loss": Sum(total, weights.sum()), "accuracy": by_width[0]["accuracy"]}

    by_query = {
        name: batch[name] for name in batch.keys() & {"targets", "not_negatives", "candidates", "probabilities"}
    }
    by_query["queries"] = _pick(vectors, batch["queries"])
    blocks = {name: _in_blocks(array, len(documents)) for name, array in by_query.items()}
    return jax.tree.map(jnp.sum, jax.lax.map(sums_of, blocks))


def copied_vectors(
    vectors: jax.Array,
    batch: Batch,
    widths: Sequence[int],
    scale: float,
    queries: float,
    documents: float,
    contrast: float,
) -> Sums:
    """Returns 1 less the cosine with a teacher's vector, for queries and for documents, plus the in-batch loss.

    The last three arguments weigh those.
    """
    total = jnp.zeros(())
    for texts, wanted, weight in (
        ("queries", "query_vectors", queries),
        ("documents", "document_vectors", documents),
    ):
        own, is_text = _pick(vectors, batch[texts]), batch[texts] >= 0
        for width in widths:
            cosines = (_unit_length(own[:, :width]) * _unit_length(batch[wanted][:, :width])).sum(-1)
            total += weight * jnp.where(is_text, 1 - cosines, 0).sum() / is_text.sum()
    if contrast:
        total += contrast * in_batch_negatives(vectors, batch, widths, scale)["loss"].mean()
    return {"loss": Sum(total, jnp.ones(()))}


def cosent(vectors: jax.Array, batch: Batch, widths: Sequence[int], scale: float) -> Sums:
    """log(1 + the sum of exp(scale * (cosine of a - cosine of b))), over all pairs a and b of which b is scored higher.

    The pairs come in order of falling score. So those scored above one are the first few, whose sum is a running one.
    """
    firsts, seconds = _pick(vectors, batch["firsts"]), _pick(vectors, batch["seconds"])
    count_above = axes.constrain(batch["count_above"])
    total = jnp.zeros(())
    for width in widths:
        cosines = (_unit_length(firsts[:, :width]) * _unit_length(seconds[:, :width])).sum(-1)
        logits = axes.constrain(scale * cosines)
        running = jax.lax.cumlogsumexp(-logits)
        terms = jnp.where(count_above > 0, logits + running[count_above - 1], _NEVER)
        total += jax.nn.logsumexp(jnp.append(terms, 0.0))
    return {"loss": Sum(total, jnp.ones(()))}


def listwise(logits: jax.Array, batch: Batch) -> Sums:
    """A reranker's cross-entropy over each query's own documents, of which the first is the positive."""
    scores = axes.constrain(_pick(logits, batch["pairs"])[:, 0])
    lists = batch["lists"]  # [queries, documents]: indices into the pairs.
    by_query = jnp.where(lists >= 0, scores[jnp.maximum(lists, 0)], _NEVER)
    return cross_entropy(by_query, jnp.zeros(len(lists), int), (lists[:, 0] >= 0).astype(jnp.float32))


def _divergence(logits: jax.Array, candidates: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Sums KL(teacher, student) over the queries. The teacher gives all but the `candidates` no probability."""
    own = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(candidates, 0), axis=1)
    wanted = jnp.where(candidates >= 0, probabilities, 0)
    return (jax.scipy.special.xlogy(wanted, wanted) - wanted * own).sum()


def _pick(vectors: jax.Array, slots: jax.Array) -> jax.Array:
    return vectors.reshape(-1, vectors.shape[-1])[jnp.maximum(slots, 0)]


def _unit_length(vectors: jax.Array) -> jax.Array:
    squared_length = (vectors**2).sum(-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.maximum(squared_length, 1e-24))


def _marked(indices: jax.Array, count: int) -> jax.Array:
    """bool [queries, count], from each query's indices [queries, any number]."""

    def for_one(own: jax.Array) -> jax.Array:
        return jnp.zeros(count, bool).at[own].set(True, mode="drop", wrap_negative_indices=False)

    return jax.vmap(for_one)(indices)


def _in_blocks(by_query: jax.Array, documents: int) -> jax.Array:
    """[blocks, queries of a block, ...], filled up with -1. Each block is split over the devices."""
    mesh_shape = jax.sharding.get_abstract_mesh().shape
    replicas = math.prod(mesh_shape.get(axis, 1) for axis in axes.RULES["batch"])
    per_device = math.ceil(len(by_query) / replicas)
    count = math.ceil(per_device * documents / _SCORES_AT_ONCE)
    size = math.ceil(per_device / count) * replicas
    padding = [(0, count * size - len(by_query)), *[(0, 0)] * (by_query.ndim - 1)]
    padded = jnp.pad(by_query, padding, constant_values=-1)
    dealt = padded.reshape(size, count, *by_query.shape[1:]).swapaxes(0, 1)
    return axes.constrain(dealt, None, "batch")
