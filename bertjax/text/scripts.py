"""What a text's writing system means for its tokenizer, and where its sentences end."""

import re
from collections.abc import Sequence

from bertjax.text.wordpiece.tokenizer import CHINESE

_CLOSERS = "\"'”’»)\\]」』）】》"
_ABBREVIATIONS = frozenset(
    "Mr Mrs Ms Messrs Dr Prof St Mt Ft Gen Col Capt Lt Sgt Maj Rev Hon Gov Sen Rep Pres Sr Jr Sra Mme Mlle "
    "No Nos Nr Vol vol Fig fig Eq pp ca cf vs al approx bzw Jan Feb Aug Sept Oct Nov Dec".split()
)
_LATIN_STOPS = ".!?"
_OTHER_STOPS = "。！？｡।॥؟۔։።"  # Chinese, Japanese, Devanagari, Arabic, Armenian and Ethiopic.
# A stop, up to four closing quotes or brackets, and the spaces after them. Only a Latin stop needs a space.
# The pattern opens with one class of all the stops, which is what `re` scans for fastest.
_AFTER_LATIN_STOP = rf"(?<=[{_LATIN_STOPS}])[{_CLOSERS}]{{0,4}}\s++"
_AFTER_OTHER_STOP = rf"(?<![{_LATIN_STOPS}])[。！？{_CLOSERS}]{{0,4}}\s*+"
_STOP = re.compile(f"[{_LATIN_STOPS}{_OTHER_STOPS}](?:{_AFTER_LATIN_STOP}|{_AFTER_OTHER_STOP})")
_ENDS_SENTENCE = re.compile(rf"[{_LATIN_STOPS}:{_OTHER_STOPS}][{_CLOSERS}_*]{{0,4}}$")
_ENDING_CHARACTERS = 5  # A stop and four closers.
_ABBREVIATION_CHARACTERS = 8  # Looked at before a full stop.

# Scripts that put no space between words: Thai, Lao, Burmese, Khmer, and Chinese and Japanese with their punctuation.
UNSPACED = re.compile(f"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\uff01-\uff9f{CHINESE}]")

# Of all characters. Turkish has some 4% of dotless ı, and English only a few in names.
_MANY_DOTLESS = 0.0002


def split_sentences(paragraph: str) -> list[str]:
    """The sentences of a paragraph. Only whitespace is lost between them."""
    sentences = []
    start = 0
    has_capitals = not paragraph.islower()
    for stop in _STOP.finditer(paragraph):
        stop_start, stop_end = stop.span()
        mark = paragraph[stop_start]
        following = paragraph[stop_end : stop_end + 1]
        if has_capitals and mark in _LATIN_STOPS and following.islower():
            continue
        before = paragraph[max(stop_start - _ABBREVIATION_CHARACTERS, start) : stop_start]
        if mark == "." and _is_abbreviation(before):
            continue
        sentences.append(paragraph[start:stop_end].strip())
        start = stop_end
    if rest := paragraph[start:].strip():
        sentences.append(rest)
    return sentences


def ends_sentence(line: str) -> bool:
    return _ENDS_SENTENCE.search(line[-_ENDING_CHARACTERS:]) is not None


def unspaced_share(text: str) -> float:
    """The share of a text's letters that are in scripts with no space between words."""
    letters = "".join(filter(str.isalpha, text))
    return len(UNSPACED.findall(letters)) / max(len(letters), 1)


def has_turkish_i(texts: Sequence[str]) -> bool:
    """Whether the small form of I is ı in a good part of these texts, as in Turkish and Azerbaijani.

    Every tokenizer library lower-cases I to i, which makes one word of "ILIK" (warm) and "ilik" (marrow).
    """
    return sum(text.count("ı") for text in texts) > _MANY_DOTLESS * sum(map(len, texts))


def _is_abbreviation(before: str) -> bool:
    """Whether the text before a full stop ends in an initial, a dotted form such as "U.S", or a title."""
    _, _, word = before.rpartition(" ")
    word = word.lstrip("(\"'“‘")
    _, _, after_last_dot = word.rpartition(".")
    is_one_letter = len(after_last_dot) == 1 and after_last_dot.lower() != after_last_dot.upper()
    return is_one_letter or word in _ABBREVIATIONS
