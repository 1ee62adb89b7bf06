"""The words by which documents are compared, in any script."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from bertjax.text.scripts import UNSPACED

_ODD = np.uint64(0x9E3779B97F4A7C15)


def words_of(text: str) -> list[str]:
    """Returns a text's words, without case or punctuation. In a script without spaces, each character is one."""
    if text.isascii():
        return text.lower().translate(_ascii_spaces()).split()
    text = unicodedata.normalize("NFKC", text).casefold()
    return _word().findall(UNSPACED.sub(r" \g<0> ", text))


def hash_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def run_hashes(words: Sequence[str], longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each length up to `longest` that the words have, with the hash of each run of that many of them."""
    of_words = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, words)), np.uint64, len(words))
    hashes = of_words
    for length in range(1, min(longest, len(words)) + 1):
        yield length, hashes
        hashes = hashes[:-1] * _ODD + of_words[length:]


@functools.cache
def _word() -> re.Pattern[str]:
    """Python's \\w leaves out marks, and so would cut a Hindi word at each vowel sign and lose the sign."""
    marks = [chr(code) for code in range(0x10000) if unicodedata.category(chr(code)).startswith("M")]
    return re.compile(f"[\\w{''.join(marks)}]+")


@functools.cache
def _ascii_spaces() -> dict[int, str]:
    """The quick way to the same words, for ASCII."""
    return {code: chr(code) if re.match(r"\w", chr(code)) else " " for code in range(128)}
