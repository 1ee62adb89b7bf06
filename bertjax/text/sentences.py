"""Rule-based sentence splitting for scripts with and without spaces."""

import re

_CLOSERS = "\"'”’»)\\]」』）】》"
_ABBREVIATIONS = frozenset(
    "Mr Mrs Ms Messrs Dr Prof St Mt Ft Gen Col Capt Lt Sgt Maj Rev Hon Gov Sen Rep Pres Sr Jr Sra Mme Mlle "
    "No Nos Nr Vol vol Fig fig Eq pp ca cf vs al approx bzw Jan Feb Aug Sept Oct Nov Dec".split()
)
# A Latin stop needs a space after it. Chinese, Japanese, Devanagari, Arabic, Armenian and Ethiopic stops do not.
_STOP = re.compile(rf"[.!?。！？｡।॥؟۔։።](?:(?<=[.!?])[{_CLOSERS}]{{0,4}}\s++|(?<![.!?])[。！？{_CLOSERS}]{{0,4}}\s*+)")
_ENDS_SENTENCE = re.compile(rf"[.!?:。！？｡।॥؟۔։።][{_CLOSERS}_*]{{0,4}}$")


def split(paragraph: str) -> list[str]:
    """The sentences of a paragraph. Only whitespace is lost between them."""
    sentences, start = [], 0
    has_capitals = not paragraph.islower()
    for stop in _STOP.finditer(paragraph):
        at, end = stop.span()
        if has_capitals and paragraph[at] in ".!?" and paragraph[end : end + 1].islower():
            continue
        if paragraph[at] == "." and _is_abbreviation(paragraph[max(at - 8, start) : at]):
            continue
        sentences.append(paragraph[start:end].strip())
        start = end
    if rest := paragraph[start:].strip():
        sentences.append(rest)
    return sentences


def ends_sentence(line: str) -> bool:
    return _ENDS_SENTENCE.search(line[-5:]) is not None


def _is_abbreviation(before: str) -> bool:
    """Whether the text before a full stop ends in an initial, a dotted form such as "U.S", or a title."""
    word = before.rpartition(" ")[2].lstrip("(\"'“‘")
    letter = word.rpartition(".")[2]
    return word in _ABBREVIATIONS or (len(letter) == 1 and letter.lower() != letter.upper())
