"""Gives a model another tokenizer. Each new piece's rows are a weighted mean of the rows of some old pieces."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import scipy

from bertjax.data.corpus import tokenize
from bertjax.interop import names, tensors
from bertjax.interop.bundle import Bundle, Change
from bertjax.text.tokenizer import Tokenizer

# [new pieces, old pieces]. A row adds up to 1, or is empty. In quotes, so that `train` need not load scipy.sparse.
Mix: TypeAlias = "scipy.sparse.csr_array"
_SENTENCES_AT_ONCE = 20_000


def reserved_ids(bundle: Bundle) -> list[int]:
    """Returns the ids of the pieces that any vocabulary for this model must have, in the order that it must.

    They are the special tokens, and all up to RoBERTa's padding id, from which that model counts its positions.
    """
    tokenizer = bundle.tokenizer
    first = range(min(bundle.config.position_offset, len(tokenizer)))
    return sorted({*first, tokenizer.unk_id, *np.flatnonzero(tokenizer.is_special).tolist()})


def encode(tokenizer: Tokenizer, sentences: Sequence[str]) -> Iterable[np.ndarray]:
    """Yields the ids of running text, some sentences at a time."""
    encoder = tokenize.sentence_encoder(tokenizer)
    for start in range(0, len(sentences), _SENTENCES_AT_ONCE):
        some = sentences[start : start + _SENTENCES_AT_ONCE]
        yield encoder([tokenize.EncodedSentence(text, opens_document=False) for text in some]).ids


def count(tokenizer: Tokenizer, sentences: Sequence[str]) -> np.ndarray:
    """Returns how often each piece occurs."""
    counts = np.zeros(len(tokenizer), np.int64)
    for ids in encode(tokenizer, sentences):
        counts += np.bincount(ids, minlength=len(tokenizer))
    return counts


def means_of(old_ids: Sequence[Sequence[int]], old_pieces: int) -> Mix:
    """Returns the mix in which each new piece is the plain mean of its list of old ones."""
    rows = [row for row, ids in enumerate(old_ids) for _ in ids]
    columns = [index for ids in old_ids for index in ids]
    weights = [1 / len(ids) for ids in old_ids for _ in ids]
    return scipy.sparse.csr_array((weights, (rows, columns)), shape=(len(old_ids), old_pieces), dtype=np.float32)


def with_tokenizer(bundle: Bundle, tokenizer: Tokenizer, mix: Mix, change: Change) -> Bundle:
    """Returns the model with this tokenizer. A piece that is made of no old one gets random rows like the old ones."""
    unmade = mix.sum(axis=1) == 0
    generator = np.random.default_rng(0)
    flat = tensors.flatten(bundle.params)
    for name in sorted(flat.keys() & names.BY_VOCABULARY):
        old = flat[name][: len(bundle.tokenizer)]
        flat[name] = mix @ old
        if unmade.any():
            flat[name][unmade] = generator.normal(old.mean(axis=0), old.std(axis=0), flat[name][unmade].shape)
    return dataclasses.replace(
        bundle,
        config=dataclasses.replace(bundle.config, vocab_size=len(tokenizer)),
        tokenizer=tokenizer,
        params=tensors.unflatten(flat),
        history=bundle.history.then(change),
    )


def parameter_count(bundle: Bundle) -> int:
    return sum(array.size for array in tensors.flatten(bundle.params).values())
