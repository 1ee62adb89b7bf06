"""Made-up queries: parts of a passage that must find it. Passages that share many words are each other's negatives."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from bertjax.tasks.search.corpus import StoredPassage
from bertjax.tasks.search.pair_files import Pair
from bertjax.text.tokenizer import Tokenizer

CROPS, SENTENCES, TITLES = KINDS = ("crops", "sentences", "titles")
SHORTEST, LONGEST = 5, 24  # The words of a crop.
_LONGEST_SENTENCE = 48  # Tokens.
_DROPPED = 0.1  # The share of a crop's words that is left out.
_COMPARED_AT_ONCE = 2048


def pairs(
    passage: StoredPassage, kind: str, count: int, removal: float, tokenizer: Tokenizer, rng: np.random.Generator
) -> list[Pair]:
    """Returns `count` queries with their one positive. Each is taken out of it with the chance `removal`.

    Half of the passage always stays. A passage that has no title, or only one sentence, gives crops.
    """
    ids = passage.ids
    is_kept = np.ones(len(ids), bool)
    queries = []
    for number in range(count):
        if len(passage.starts) > 1 and (
            kind == SENTENCES or (kind == TITLES and passage.opens_document and not number)
        ):
            sentence = rng.integers(len(passage.starts)) if kind == SENTENCES else 0
            start, end = (*passage.starts, len(ids))[sentence : sentence + 2]
            places = np.arange(start, min(end, start + _LONGEST_SENTENCE))
        else:
            places = _crop(tokenizer.starts_word[ids], rng)
        queries.append(text_of(ids[places], tokenizer))
        if rng.random() < removal and 2 * (is_kept.sum() - len(places)) >= len(ids):
            is_kept[places] = False
    positive = text_of(ids[is_kept], tokenizer)
    return [Pair(query, positive) for query in queries]


def text_of(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    return tokenizer.decode(ids[ids != tokenizer.unk_id].tolist()).strip()


def in_groups(passages: Sequence[StoredPassage], size: int, rng: np.random.Generator) -> list[StoredPassage]:
    """Returns the passages in a random order, in which each run of `size` shares rare pieces."""
    shuffled = [passages[index] for index in rng.permutation(len(passages))]
    if size == 1:
        return shuffled
    at_once = max(_COMPARED_AT_ONCE // size, 1) * size
    blocks = (shuffled[start : start + at_once] for start in range(0, len(shuffled), at_once))
    groups = [[block[index] for index in group] for block in blocks for group in _neighbours(block, size)]
    # The last groups of a block are made of what the others left, so they are not alike.
    groups = sorted((groups[index] for index in rng.permutation(len(groups))), key=lambda group: len(group) < size)
    return [passage for group in groups for passage in group]


def _crop(starts_word: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the places of a run of whole words, at most half of them, with a few left out."""
    words = np.cumsum(starts_word) - starts_word[0]
    if words[-1] < 1:  # As in a script without spaces.
        words = np.arange(len(starts_word))
    count = words[-1] + 1
    longest = min(LONGEST, (count + 1) // 2)
    length = rng.integers(min(SHORTEST, (longest + 1) // 2), longest + 1)
    chosen = rng.integers(count - length + 1) + np.arange(length)
    is_kept = rng.random(length) >= _DROPPED
    is_chosen = np.zeros(count, bool)
    is_chosen[chosen[is_kept] if is_kept.any() else chosen] = True
    return np.flatnonzero(is_chosen[words])[: 2 * LONGEST]


def _neighbours(passages: Sequence[StoredPassage], size: int) -> Iterator[list[int]]:
    """Yields each passage that is still free, with the free ones that are nearest to it by TF-IDF."""
    pieces = [np.unique(passage.ids).astype(np.int64) for passage in passages]
    columns, ends = np.concatenate(pieces), np.cumsum([0, *map(len, pieces)])
    rarity = np.log((1 + len(passages)) / np.bincount(columns).clip(1))
    vectors = scipy.sparse.csr_array((rarity[columns], columns, ends))
    products = (vectors @ vectors.T).toarray()
    cosines = (products / np.sqrt(products.diagonal())).round(6)  # Rounded, so that every machine finds the same.
    free = np.ones(len(passages), bool)
    for first in range(len(passages)):
        if free[first]:
            free[first] = False
            others = np.flatnonzero(free)
            nearest = others[np.argsort(-cosines[first, others], kind="stable")[: size - 1]]
            free[nearest] = False
            yield [first, *nearest.tolist()]
