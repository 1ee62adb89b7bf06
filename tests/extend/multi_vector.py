"""A multi-vector embedder, as in ColBERT: a vector for each token, and each query token finds its best match."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from bertjax.extend import Head, Item, ResultColumn, SearchTask, VectorSearcher, cross_entropy, membership, register
from bertjax.task_config import defaults

WIDTH = 8


class TokenVectors(nn.Module):
    @nn.compact
    def __call__(self, hidden):
        vectors = nn.Dense(WIDTH, use_bias=False)(hidden)
        return vectors / jnp.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-12)


def best_matches(queries, documents):
    """[queries, documents], from vectors [texts, tokens, WIDTH] that are zero at padding."""
    cosines = jnp.einsum("qiw,djw->qdij", queries, documents)
    return jnp.where(documents.any(-1)[None, :, None], cosines, -1).max(-1).sum(-1)


class MultiVector(SearchTask):
    kind = "multi_vector"
    couples_rows = True
    result_columns = {"vectors": ResultColumn(element=[np.float32])}

    def items(self, cases, setup):
        return [Item((setup.example(pair.query), setup.example(pair.label)), 0) for pair in cases]

    def head(self, labels):
        return Head(layer=TokenVectors(), pools=False, name="token_vectors", has_dropout=False, outputs=("vectors",))

    def loss(self, logits, batch, setup):
        by_example = (membership(batch)[..., None] * logits[:, None]).reshape(-1, *logits.shape[1:])
        weights = batch["weights"].ravel()
        scores = jnp.where(weights > 0, 3 * best_matches(by_example[0::2], by_example[1::2]), -1e9)
        return cross_entropy(scores, jnp.arange(len(weights)), weights)

    def searcher(self, predictor):
        def embed(texts):
            found = predictor.logits([predictor.setup.example(text) for text in texts])
            length = predictor.setup.settings.max_length
            return np.stack([np.pad(vectors, [(0, length - len(vectors)), (0, 0)]) for vectors in found])

        return VectorSearcher(embed, embed, lambda queries, documents: np.array(best_matches(queries, documents)))

    def results(self, parsed, predictors):
        (predictor,) = predictors
        found = predictor.logits([predictor.setup.example(case.text) for case in parsed])
        return [{"vectors": vectors.tolist()} for vectors in found]


def get_config():
    return defaults(register(MultiVector))
