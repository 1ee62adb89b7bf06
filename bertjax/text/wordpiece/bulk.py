"""`WordPiece` for corpora. It gives the same ids without their offsets, and several times as fast.

Nine in ten of the strings between two spaces have been seen before, so their ids are looked up, in a loop that stays
inside Python's built-in functions. Ids are kept as bytes, which join fastest.
"""

import array
from collections.abc import Callable, Iterable

import numpy as np

from bertjax.text.wordpiece import tokenizer as rules

_MOST_KEPT = 1 << 18  # Entries of one table: about 40 MB.
_LONGEST_KEPT = 32  # Characters. A longer string seldom comes again.
_ID = np.dtype(np.intc)


class BulkEncoder:
    """For a tokenizer without added tokens."""

    def __init__(self, tokenizer: rules.WordPiece):
        self._tokenizer = tokenizer
        self._normalizer = tokenizer.normalizer
        self._ids_of_string = _IdTable(self._encode_string).__getitem__
        self._ids_of_word = _IdTable(self._encode_word).__getitem__
        self._without_invisible = _Translation(lambda character: "" if rules.is_invisible(character) else character)
        self._punctuation_apart = _Translation(
            lambda character: f" {character} " if rules.is_punctuation(character) else character
        )

    def encode(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, end to end, and how many each text has."""
        encoded = [b"".join(map(self._ids_of_string, text.split(" "))) for text in texts]
        sizes = np.fromiter(map(len, encoded), int, len(encoded))
        return np.frombuffer(b"".join(encoded), _ID), sizes // _ID.itemsize

    def _encode_string(self, string: str) -> bytes:
        """Returns the ids of what stands between two plain spaces. That may still be several words."""
        if string.isascii() and string.isprintable():
            return self._encode_visible(string)
        chunks = [match.group() for match in self._normalizer.chunks(string)]
        if chunks == [string]:
            return self._encode_visible(string.translate(self._without_invisible))
        return b"".join(map(self._ids_of_string, chunks))

    def _encode_visible(self, chunk: str) -> bytes:
        folded = self._normalizer.fold(chunk)
        if folded.isascii() and folded.isalnum():
            return self._ids_of_word(folded)
        return b"".join(map(self._ids_of_word, folded.translate(self._punctuation_apart).split(" ")))

    def _encode_word(self, word: str) -> bytes:
        return array.array(_ID.char, [piece_id for piece_id, _, _ in self._tokenizer.word_pieces(word)]).tobytes()


class _IdTable(dict[str, bytes]):
    """Encodes a string that it lacks. When full it starts afresh, which costs less than tracking what was used."""

    def __init__(self, encode: Callable[[str], bytes]):
        self._encode = encode

    def __missing__(self, string: str) -> bytes:
        ids = self._encode(string)
        if len(string) <= _LONGEST_KEPT:
            if len(self) >= _MOST_KEPT:
                self.clear()
            self[string] = ids
        return ids


class _Translation(dict[int, str]):
    """A table for `str.translate`, which is filled as characters are met."""

    def __init__(self, replace: Callable[[str], str]):
        self._replace = replace

    def __missing__(self, code: int) -> str:
        self[code] = self._replace(chr(code))
        return self[code]
