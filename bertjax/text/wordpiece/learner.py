"""Learns a WordPiece vocabulary. SentencePiece proposes the pieces; BERT's own tokenizer decides which earn a place."""

import collections
import io
import logging
import re
import string
from collections.abc import Iterable

from bertjax.errors import UserError
from bertjax.text.wordpiece.tokenizer import (
    CHINESE,
    MAX_WORD_CHARACTERS,
    SPECIAL_TOKENS,
    Normalizer,
    WordPiece,
    is_punctuation,
)
from bertjax.text.wordpiece.vocabulary import MAX_PIECES

MIN_PIECES = 16
MANY_STRIPPED = 0.03  # A share of the words that English, with its few loan words and names, stays well under.

_MAX_WORDS = 200_000  # The most frequent distinct words, from which merges are learned.
_RARE = 1e-6  # A character in fewer than this share of the words gets no piece.
_CANDIDATES = 1.25  # Proposed for each place, since greedy matching never uses many of BPE's intermediate pieces.

log = logging.getLogger(__name__)


def check_size(size: int) -> None:
    if not MIN_PIECES <= size <= MAX_PIECES:
        raise UserError(f"A vocabulary size of {size} is outside the limits of {MIN_PIECES} to {MAX_PIECES:,}.")


def count_words(texts: Iterable[str], normalizer: Normalizer) -> collections.Counter[str]:
    chunks = collections.Counter(chunk.group() for text in texts for chunk in normalizer.chunks(text))
    words: collections.Counter[str] = collections.Counter()
    for chunk, count in chunks.items():
        for word, _ in normalizer.split_chunk(chunk):
            if len(word) <= MAX_WORD_CHARACTERS:
                words[word] += count
    return words


def count_stripped(texts: Iterable[str]) -> tuple[int, int]:
    """How many of the words accent stripping would change, and how many there are."""
    words, stripping = count_words(texts, Normalizer(False, False)), Normalizer(False, True)
    return sum(n for word, n in words.items() if not word.isascii() and stripping.words(word) != [word]), words.total()


def learn(texts: Iterable[str], size: int, normalizer: Normalizer) -> list[str]:
    """Exactly `size` pieces: the special tokens, single characters, then longer pieces by how often they are used."""
    check_size(size)
    words = count_words(texts, normalizer)
    if not words:
        raise UserError("The corpus has no words to learn a vocabulary from.")
    pieces = [*SPECIAL_TOKENS, *_alphabet(words, size - len(SPECIAL_TOKENS), normalizer)]
    if room := size - len(pieces):
        common = [(word, count) for word, count in words.most_common(_MAX_WORDS) if len(word) > 1]
        proposed = _propose(common, int(room * _CANDIDATES))
        tokenizer, uses = WordPiece([*pieces, *proposed], normalizer), collections.Counter[int]()
        for word, count in common:
            for piece_id, _, _ in tokenizer.word_pieces(word):
                uses[piece_id] += count
        pieces += sorted(proposed, key=lambda piece: -uses[tokenizer.ids[piece]])[:room]
    if len(pieces) < size:
        log.warning("This text gives only %d pieces; [unused] entries fill the vocabulary to %d.", len(pieces), size)
    return pieces + [f"[unused{index}]" for index in range(size - len(pieces))]


def _alphabet(words: collections.Counter[str], room: int, normalizer: Normalizer) -> list[str]:
    """Characters in the forms that the words need, as "x" and "##x". With room to spare, the other forms and ASCII."""
    forms: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        forms[word[0]] += count
        for character in word[1:]:
            forms["##" + character] += count
    rare = _RARE * words.total()
    needed = [form for form, count in forms.most_common() if count >= rare]
    if len(needed) > room:
        log.warning("The text needs %d pieces for its characters alone, so some will be [UNK].", len(needed))
    spare = []
    for character in dict.fromkeys([*"".join(normalizer.words(string.printable)), *(form[-1] for form in needed)]):
        stands_alone = is_punctuation(character) or (normalizer.split_chinese and re.match(f"[{CHINESE}]", character))
        spare += [character] if stands_alone else [character, "##" + character]
    return list(dict.fromkeys(needed + spare))[: max(min(len(needed), room), room * 2 // 3)]


def _propose(words: list[tuple[str, int]], count: int) -> list[str]:
    """Up to `count` pieces of two or more characters, in the order that BPE merged them."""
    import sentencepiece

    words = [(word, uses) for word, uses in words if "▁" not in word and "▅" not in word]  # SentencePiece's own marks.
    if not words:
        return []
    model, characters = io.BytesIO(), len({character for word, _ in words for character in word})
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{uses}" for word, uses in words),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=count + 2 * characters + 4,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        split_by_unicode_script=False,
        split_by_number=False,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    found = [learned.id_to_piece(index) for index in range(3, learned.get_piece_size())]  # After <unk>, <s> and </s>.
    return [piece[1:] if piece[0] == "▁" else "##" + piece for piece in found if len(piece.lstrip("▁")) > 1]
