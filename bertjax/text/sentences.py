"""Rule-based sentence splitting for scripts with and without spaces."""

import re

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


def split(paragraph: str) -> list[str]:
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


def _is_abbreviation(before: str) -> bool:
    """Whether the text before a full stop ends in an initial, a dotted form such as "U.S", or a title."""
    _, _, word = before.rpartition(" ")
    word = word.lstrip("(\"'“‘")
    _, _, after_last_dot = word.rpartition(".")
    is_one_letter = len(after_last_dot) == 1 and after_last_dot.lower() != after_last_dot.upper()
    return is_one_letter or word in _ABBREVIATIONS
