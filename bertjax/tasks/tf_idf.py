"""The features of the baseline that needs no encoder: TF-IDF of words and of runs of characters.

Each function learns its vocabulary from a training set, and returns a function that gives a sparse row for each input.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy

_WORD = r"\w+|\S|^$"  # An empty text is one empty word, so that a vocabulary is never empty.
_MOST_WEIGHTS = 1_000_000  # Terms times outputs, which is what a fit's time and memory follow.
_MOST_CHARACTERS = 2000  # Of a text, that are cut into runs. Its words are all counted.

Pair = tuple[str, str]


def of_texts(train: Sequence[str], outputs: int) -> Callable[[Sequence[str]], Any]:
    vectorizers = _fitted(train, _MOST_WEIGHTS // outputs)
    return lambda texts: scipy.sparse.hstack([each.transform(texts) for each in vectorizers], "csr") / np.sqrt(2)


def of_pairs(train: Sequence[Pair], outputs: int) -> Callable[[Sequence[Pair]], Any]:
    """A pair has its texts' cosines, the terms that they share, and those of each alone."""
    vectorizers = _fitted([text for pair in train for text in pair], _MOST_WEIGHTS // (3 * outputs))

    def features(pairs: Sequence[Pair]) -> Any:
        blocks = []
        for vectorizer in vectorizers:
            first, second = (vectorizer.transform(side) for side in zip(*pairs, strict=True))
            shared = first.multiply(second)
            # The few cosines say the most, so the many terms are made small, which gives them a heavier penalty.
            blocks += [scipy.sparse.csr_matrix(shared.sum(axis=1)), shared / 10, first / 10, second / 10]
        return scipy.sparse.hstack(blocks, "csr")

    return features


def of_words(train: Sequence[Sequence[str]], outputs: int) -> Callable[[Sequence[Sequence[str]]], Any]:
    """The inputs are sentences. Each word has a row, with its spelling and the words on either side."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer=list, max_features=_MOST_WEIGHTS // outputs, dtype=np.float32)
    vectorizer.fit(_terms_of_words(train))
    return lambda sentences: vectorizer.transform(_terms_of_words(sentences))


def _fitted(texts: Sequence[str], most_terms: int) -> list[Any]:
    from sklearn.feature_extraction.text import TfidfVectorizer

    shared = {"sublinear_tf": True, "max_features": most_terms // 2, "dtype": np.float32}
    words = TfidfVectorizer(token_pattern=_WORD, ngram_range=(1, 2), **shared)
    runs = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), preprocessor=_beginning, **shared)
    return [words.fit(texts), runs.fit(texts)]


def _beginning(text: str) -> str:
    return text[:_MOST_CHARACTERS].lower().strip() or "."


def _terms_of_words(sentences: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    for words in sentences:
        for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
            padded = f" {word[:_MOST_CHARACTERS]} "
            runs = [padded[start : start + size] for size in (2, 3, 4) for start in range(len(padded) - size + 1)]
            yield [*runs, f"word={word.lower()}", f"before={before.lower()}", f"after={after.lower()}"]
