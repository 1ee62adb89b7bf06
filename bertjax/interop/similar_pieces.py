"""Writes each new piece as a mix of known ones that are used like it, as FOCUS does (Dobler and de Melo, 2023).

FOCUS compares fastText vectors. These come from counting neighbours, which needs no training and takes seconds.
"""

import numpy as np
import scipy

_GAPS = (1, 2)  # How far a neighbour may be.
_WIDTH = 100
_SMOOTHING = 0.75  # The usual power of a neighbour's count, without which rare ones would weigh too much.
_CANDIDATES = 256  # Of the known pieces, for one new one. Sparsemax gives all but a few dozen no weight.
_ROWS_AT_ONCE = 1024


def vectors_of(ids: np.ndarray, pieces: int) -> np.ndarray:
    """Returns a unit vector for each piece, from the positive PMI of its left and right neighbours in a text."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    firsts, seconds = np.concatenate([ids[:-gap] for gap in _GAPS]), np.concatenate([ids[gap:] for gap in _GAPS])
    near = scipy.sparse.csr_array((np.ones(len(firsts), np.float32), (firsts, seconds)), (pieces, pieces))
    together = scipy.sparse.hstack([near, near.T]).tocoo()
    neighbours = together.sum(axis=0) ** _SMOOTHING
    expected = together.sum(axis=1)[together.row] * neighbours[together.col] / neighbours.sum()
    together.data = np.maximum(np.log(together.data / expected), 0)
    vectors, strengths, _ = randomized_svd(together.tocsr(), min(_WIDTH, pieces), random_state=0)
    return normalize(vectors * np.sqrt(strengths))


def weights(new: np.ndarray, known: np.ndarray) -> scipy.sparse.csr_array:
    """Returns [new, known]: the sparsemax of each new vector's cosines to the known ones."""
    count = min(_CANDIDATES, len(known))
    chunks = []
    for start in range(0, len(new), _ROWS_AT_ONCE):
        cosines = new[start : start + _ROWS_AT_ONCE] @ known.T
        nearest = -np.sort(np.partition(-cosines, count - 1)[:, :count])
        thresholds = ((np.cumsum(nearest, axis=1) - 1) / np.arange(1, count + 1)).max(axis=1, keepdims=True)
        shares = np.maximum(cosines - thresholds, 0)
        chunks.append(scipy.sparse.csr_array(shares / shares.sum(axis=1, keepdims=True), dtype=np.float32))
    return scipy.sparse.vstack(chunks, format="csr")
