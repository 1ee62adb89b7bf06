"""FineWeb-2's rules for web pages (Penedo et al., 2025), with limits that are taken from the corpus.

Each rule measures something of a document, and has the limits that were chosen for English. Other languages and other
kinds of text lie elsewhere, so a limit moves outwards to three interquartile ranges beyond the corpus's own quartile.
A document is thus dropped only if it is bad by the English rule and also far from what is usual in its corpus.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.cleaning.words import run_hashes, words_of
from bertjax.text import scripts


class Rule(NamedTuple):
    meaning: str
    low: float = -math.inf
    high: float = math.inf


RULES = {
    "too_short": Rule("Under 50 words", low=50),
    "own_lines_repeated": Rule("Many of its lines repeat each other", high=0.3),
    "own_text_repeated": Rule("Much of its text is in lines that repeat each other", high=0.1),
    "one_phrase": Rule("One run of two to four words makes up much of it", high=0.2),
    "phrases_repeated": Rule("Much of it repeats earlier runs of five words", high=0.15),
    "passages_repeated": Rule("Much of it repeats earlier runs of ten words", high=0.1),
    "few_stops": Rule("Few of its lines end like a sentence", low=0.12),
    "short_lines": Rule("It has many line breaks for its words", high=0.3),
    "few_letters": Rule("Many of its words have no letter", low=0.8),
    "word_length": Rule("Its words are very short or very long", low=3, high=10),
    "symbols": Rule("It has many hash signs or ellipses for its words", high=0.1),
    "bullets": Rule("Nearly all its lines begin with a bullet", high=0.9),
    "cut_lines": Rule("Many of its lines end in an ellipsis", high=0.3),
    "no_common_words": Rule("It lacks the corpus's commonest words", low=2),
}
_FEWEST_WORDS = RULES["too_short"].low  # The same for every corpus.
_COMMON_WORDS = 8
_FENCE = 3  # Interquartile ranges: Tukey's "far out".
_ELLIPSES = ("...", "…")
_BULLETS = ("•", "-", "*", "·", "▪")


@dataclasses.dataclass(frozen=True)
class WebLimits:
    common_words: list[str]
    by_rule: dict[str, list[float | None]]  # The lowest and the highest that pass. None is no limit.

    def broken_rule(self, lines: Sequence[str]) -> str | None:
        words = words_of("\n".join(lines))
        if len(words) < _FEWEST_WORDS:
            return "too_short"
        for name, value in _measure(lines, words, self.common_words).items():
            low, high = self.by_rule[name]
            if (low is not None and value < low) or (high is not None and value > high):
                return name
        return None


def limits_for(documents: Sequence[Sequence[str]]) -> WebLimits:
    """Returns the limits for a corpus, from a sample of its documents."""
    worded = [(lines, words) for lines in documents if len(words := words_of("\n".join(lines))) >= _FEWEST_WORDS]
    spread = collections.Counter(word for _, words in worded for word in dict.fromkeys(words) if _has_letter(word))
    common_words = [word for word, _ in spread.most_common(_COMMON_WORDS)]
    measured = [_measure(lines, words, common_words) for lines, words in worded]
    by_rule: dict[str, list[float | None]] = {}
    for name, (_, low, high) in RULES.items():
        if measured and name in measured[0]:
            first, third = np.quantile([values[name] for values in measured], [0.25, 0.75])
            reach = _FENCE * (third - first)
            low, high = min(low, first - reach), max(high, third + reach)
        by_rule[name] = [float(limit) if math.isfinite(limit) else None for limit in (low, high)]
    return WebLimits(common_words, by_rule)


def _measure(lines: Sequence[str], words: Sequence[str], common_words: Sequence[str]) -> dict[str, float]:
    text = "\n".join(lines)
    distinct = set(lines)
    runs = {length: hashes for length, hashes in run_hashes(words, 10) if length in (2, 3, 4, 5, 10)}
    commonest = [length * np.unique(runs[length], return_counts=True)[1].max() for length in (2, 3, 4)]
    counts = collections.Counter(words)
    return {
        "own_lines_repeated": 1 - len(distinct) / len(lines),
        "own_text_repeated": 1 - sum(map(len, distinct)) / sum(map(len, lines)),
        "one_phrase": max(commonest) / len(words),
        "phrases_repeated": _repeated_share(runs[5], 5),
        "passages_repeated": _repeated_share(runs[10], 10),
        "few_stops": sum(map(scripts.ends_sentence, lines)) / len(lines),
        "short_lines": len(lines) / len(words),
        "few_letters": sum(count for word, count in counts.items() if _has_letter(word)) / len(words),
        "word_length": sum(map(len, words)) / len(words),
        "symbols": max(text.count("#"), sum(map(text.count, _ELLIPSES))) / len(words),
        "bullets": sum(line.startswith(_BULLETS) for line in lines) / len(lines),
        "cut_lines": sum(line.endswith(_ELLIPSES) for line in lines) / len(lines),
        "no_common_words": sum(word in counts for word in common_words),
    }


def _repeated_share(runs: np.ndarray, length: int) -> float:
    """Returns the share of the words that are in a run which has come before."""
    is_repeat = np.ones(len(runs))
    is_repeat[np.unique(runs, return_index=True)[1]] = 0
    return float(np.mean(np.convolve(is_repeat, np.ones(length)) > 0))


def _has_letter(word: str) -> bool:
    return any(map(str.isalpha, word))
