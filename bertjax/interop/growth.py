"""Giving a trained model more words."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import tensors
from bertjax.interop.bundle import Bundle
from bertjax.system import files
from bertjax.text.wordpiece import learner, vocabulary
from bertjax.text.wordpiece.tokenizer import MAX_WORD_CHARACTERS, WordPiece

_UNUSED = re.compile(r"\[unused\d+\]")

log = logging.getLogger(__name__)


def read_words(file: files.PathLike, tokenizer: WordPiece, encoding: str = "utf-8") -> list[str]:
    """The words of a list, one a line, as the tokenizer normalises them, without those that it has already."""
    words: dict[str, None] = {}
    for number, line in files.read_lines(file, encoding):
        parts = tokenizer.normalizer.words(line)
        if len(parts) > 1:
            raise UserError(
                f"{file}, line {number}: {line.strip()!r:.80} can never be one token, as BERT first splits text at "
                f"spaces, punctuation and Chinese characters. List its parts instead: {' '.join(parts):.80}"
            )
        if parts and len(parts[0]) > MAX_WORD_CHARACTERS:
            raise UserError(f"{file}, line {number}: a word of over {MAX_WORD_CHARACTERS} characters is always [UNK].")
        words |= dict.fromkeys(parts)
    if known := [word for word in words if word in tokenizer.ids]:
        log.info("%d of the words in %s are single tokens already, such as %r.", len(known), file, known[0])
    return [word for word in words if word not in tokenizer.ids]


def mine_words(texts: Iterable[str], tokenizer: WordPiece) -> list[str]:
    """Words seen at least twice that are not one token, with those that would save the most tokens first."""
    # An unknown word saves no token but gains a meaning, which is counted as one.
    savings = {
        word: count * max(len(tokenizer.encode(word).ids) - 1, 1)
        for word, count in learner.count_words(texts, tokenizer.normalizer).items()
        if count > 1 and word not in tokenizer.ids
    }
    return sorted(savings, key=lambda word: (-savings[word], word))


def unused_ids(tokenizer: WordPiece) -> list[int]:
    return [index for index, piece in enumerate(tokenizer.pieces) if _UNUSED.fullmatch(piece)]


def extend(bundle: Bundle, words: Sequence[str], slots: Sequence[int] = ()) -> Bundle:
    """Puts new words at the ids in `slots`, and then after the last piece. Every other id and row stays as it is.

    A word's embedding and output bias start from the mean over the pieces that spelled it before.
    """
    old = bundle.tokenizer
    ids = [*slots, *range(len(old), len(old) + len(words))][: len(words)]
    by_id = dict(enumerate(old.pieces)) | dict(zip(ids, words, strict=True))
    if len(by_id) > vocabulary.MAX_PIECES:
        raise UserError(f"{len(by_id):,} pieces would be more than the limit of {vocabulary.MAX_PIECES:,}.")
    size = max(len(by_id), bundle.config.vocab_size)  # A padded table has rows to spare.
    flat = tensors.flatten(bundle.params)
    for name in flat.keys() & {"encoder/embeddings/word", "masked_lm/bias"}:
        rows = flat[name]
        flat[name] = np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])
        flat[name][ids] = [rows[old.encode(word).ids].mean(axis=0) for word in words]
    return dataclasses.replace(
        bundle,
        config=dataclasses.replace(bundle.config, vocab_size=size),
        tokenizer=WordPiece(by_id.values(), old.normalizer),
        params=tensors.unflatten(flat),
    )
