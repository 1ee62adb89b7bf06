"""Giving a trained model more words: what `bertjax vocab --extend` does."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import loader, names, publish, tensors
from bertjax.interop.bundle import Bundle
from bertjax.system import files
from bertjax.text.kinds import ReadTexts
from bertjax.text.tokenizer import MAX_PIECES, Growable
from bertjax.text.tokenizer_kind import Casing

_SHOWN = 10  # New words in the last message.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WordList:
    file: files.PathLike  # One word a line.
    encoding: str = "utf-8"


@dataclasses.dataclass(frozen=True)
class Mining:
    """A corpus to find new words in."""

    read_texts: ReadTexts
    size: int  # Of the whole new vocabulary.


def write_extended(
    model: str, output: str, word_list: WordList | None, mining: Mining | None, fill_unused: bool, casing: Casing
) -> None:
    """Writes a MODEL with the listed words, and then with as many mined ones as there is room for."""
    bundle = loader.load(model, lowercase=casing.lowercase, strip_accents=casing.strip_accents)
    tokenizer = _growable(bundle)
    free_ids = tokenizer.unused_ids() if fill_unused else []
    words = read_words(word_list, tokenizer) if word_list else []
    if mining:
        room = mining.size - len(tokenizer) + len(free_ids)
        if mining.size < len(tokenizer) or room < max(len(words), 1):
            raise UserError(
                f"--size={mining.size} leaves too little room. It is the size of the whole new vocabulary, and "
                f"{model} has {len(tokenizer)} pieces; try --size={len(tokenizer) + len(words) + 1000}."
            )
        mined = mine_words(mining.read_texts(), tokenizer)
        words = list(dict.fromkeys(words + mined))[:room]
        if 0 < len(words) < room:
            log.info("There is room for %d words, but only %d new ones occur more than once.", room, len(words))
    if not words:
        raise UserError(f"There is nothing to add: {model} has every listed or repeated word as one token.")

    extended = extend(bundle, words, free_ids)
    publish.write(extended, output)
    shown = words if len(words) <= _SHOWN else [*words[:_SHOWN], "..."]
    log.info(
        "Wrote %s with %d pieces, %d of them new: %s. Continue pre-training it, so that the new rows are learned.",
        output,
        len(extended.tokenizer),
        len(words),
        ", ".join(shown),
    )


def read_words(word_list: WordList, tokenizer: Growable) -> list[str]:
    """The words of a list as the tokenizer normalises them, without those that it has already."""
    listed = []
    for number, line in files.read_lines(word_list.file, word_list.encoding):
        try:
            listed.append(tokenizer.normalize_word(line))
        except UserError as error:
            raise UserError(f"{word_list.file}, line {number}: {error}") from error
    words = [word for word in dict.fromkeys(listed) if word]
    if known := [word for word in words if tokenizer.has_word(word)]:
        log.info("%d of the words in %s are single tokens already, such as %r.", len(known), word_list.file, known[0])
    return [word for word in words if not tokenizer.has_word(word)]


def mine_words(texts: Iterable[str], tokenizer: Growable) -> list[str]:
    """Words seen at least twice that are not one token, with those that would save the most tokens first."""
    savings = {}
    for word, count in tokenizer.count_words(texts).items():
        if count > 1 and not tokenizer.has_word(word):
            tokens = len(tokenizer.encode_continuation(word))
            # An unknown word saves no token but gains a meaning, which is counted as one.
            savings[word] = count * max(tokens - 1, 1)
    return sorted(savings, key=lambda word: (-savings[word], word))


def extend(bundle: Bundle, words: Sequence[str], free_ids: Sequence[int] = ()) -> Bundle:
    """Puts new words at `free_ids`, and then after the last piece. Every other id and row stays as it is.

    A word's embedding and output bias start from the mean over the pieces that spelled it before.
    """
    old = _growable(bundle)
    reused = list(free_ids[: len(words)])
    pieces = len(old) + len(words) - len(reused)
    if pieces > MAX_PIECES:
        raise UserError(f"{pieces:,} pieces would be more than the limit of {MAX_PIECES:,}.")
    ids = [*reused, *range(len(old), pieces)]
    spellings = [old.encode_continuation(word) for word in words]

    vocab_size = max(pieces, bundle.config.vocab_size)  # A padded table has rows to spare.
    flat = tensors.flatten(bundle.params)
    for name in flat.keys() & names.BY_VOCABULARY:
        rows = flat[name]
        grown = np.zeros((vocab_size, *rows.shape[1:]), rows.dtype)
        grown[: len(rows)] = rows
        grown[ids] = [rows[spelling].mean(axis=0) for spelling in spellings]
        flat[name] = grown
    return dataclasses.replace(
        bundle,
        config=dataclasses.replace(bundle.config, vocab_size=vocab_size),
        tokenizer=old.with_words(dict(zip(ids, words, strict=True))),
        params=tensors.unflatten(flat),
    )


def _growable(bundle: Bundle) -> Growable:
    if not isinstance(bundle.tokenizer, Growable):
        raise UserError(f"Words cannot be added to this model's tokenizer, a {type(bundle.tokenizer).__name__}.")
    return bundle.tokenizer
