"""The tasks' official metrics, as fractions of 1. A correlation with a constant is 0."""

import collections
import re
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

_CALIBRATION_BINS = 15
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CHINESE_CHARACTER = re.compile("([\u4e00-\u9fa5])")  # The range that MLQA's scorer uses.


class AnswerScore(NamedTuple):
    exact_match: float
    f1: float


class Counts(NamedTuple):
    """For each class: how often it was predicted rightly, was the true one, and was predicted at all."""

    right: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.right / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.right / np.maximum(self.actual, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / np.maximum(self.actual + self.predicted, 1)


def count_classes(gold: ArrayLike, predicted: ArrayLike, classes: int) -> Counts:
    gold, predicted = np.asarray(gold), np.asarray(predicted)
    return Counts(
        right=np.bincount(gold[gold == predicted], minlength=classes),
        actual=np.bincount(gold, minlength=classes),
        predicted=np.bincount(predicted, minlength=classes),
    )


def count_label_sets(gold: np.ndarray, predicted: np.ndarray) -> Counts:
    """Counts each label's hits and misses. Both arrays are bool [texts, labels]."""
    return Counts(right=(gold & predicted).sum(0), actual=gold.sum(0), predicted=predicted.sum(0))


def classification(gold: ArrayLike, predicted: ArrayLike, classes: int) -> dict[str, float]:
    """Returns a classifier's scores.

    With two classes, `f1`, `precision` and `recall` are the second's. With more, means over those that occur.
    `macro_f1` is that mean for two classes too.
    """
    counts = count_classes(gold, predicted, classes)
    occurring = np.flatnonzero(counts.actual + counts.predicted)
    scored = [1] if classes == 2 else occurring
    actual, guessed = counts.actual.astype(np.float64), counts.predicted.astype(np.float64)
    right, total = counts.right.sum(), actual.sum()
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    return {
        "accuracy": float(right / total),
        "f1": float(counts.f1[scored].mean()),
        "macro_f1": float(counts.f1[occurring].mean()),
        "matthews": float((right * total - actual @ guessed) / spread) if spread else 0.0,
        "precision": float(counts.precision[scored].mean()),
        "recall": float(counts.recall[scored].mean()),
    }


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """Returns the expected calibration error of Guo et al. (2017).

    It is the mean gap between how sure the predictions are and how often they are right, over bins of equal width.
    """
    bins = np.fmin(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_right)).sum() / len(bins))


def multi_label(gold: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Returns the scores of several labels a text. Both arrays are bool [texts, labels].

    `f1`, `precision` and `recall` are over all decisions together, and `macro_f1` is the mean of every label's F1.
    `accuracy` is the share of texts that get exactly their own labels.
    """
    gold, predicted = np.asarray(gold, bool), np.asarray(predicted, bool)
    counts = count_label_sets(gold, predicted)
    return micro_averages(counts) | {
        "macro_f1": float(counts.f1.mean()),
        "accuracy": float((gold == predicted).all(axis=1).mean()),
    }


def regression(gold: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    both = np.array([gold, predicted], np.float64)
    return {"pearson": _pearson(*both), "spearman": _pearson(*map(_ranks, both))}


def answer(predicted: str, gold: Sequence[str], question: str = "") -> AnswerScore:
    """SQuAD's exact match and F1 for one question, against the closest gold answer. No answers means unanswerable.

    Chinese has no spaces between its words, so there each character counts as one, as in MLQA.
    """
    words_of = _chinese_words if _is_chinese(" ".join([question, *gold])) else _english_words
    guess = words_of(predicted)
    # The 2.0 scorer ignores gold answers that are only punctuation, such as ".", and the 1.1 scorer gives them no F1.
    truths = [words for words in map(words_of, gold) if words] or [[]]
    return AnswerScore(float(guess in truths), max(_overlap(guess, truth) for truth in truths))


def mean_answer_scores(scores: np.ndarray, answerable: np.ndarray) -> dict[str, float]:
    """Returns the mean scores of some questions.

    `scores` has an `AnswerScore` a row. If only some questions have an answer, each kind gets its own means too.
    """
    groups = {"": np.ones_like(answerable)}
    if answerable.any() and not answerable.all():
        groups |= {"answerable_": answerable, "unanswerable_": ~answerable}
    return {
        prefix + name: float(scores[chosen, column].mean())
        for prefix, chosen in groups.items()
        for column, name in enumerate(AnswerScore._fields)
    }


def micro_averages(counts: Counts) -> dict[str, float]:
    """The scores of all the classes taken as one."""
    pooled = Counts(counts.right.sum(), counts.actual.sum(), counts.predicted.sum())
    return {"f1": float(pooled.f1), "precision": float(pooled.precision), "recall": float(pooled.recall)}


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _is_chinese(text: str) -> bool:
    """An English question may quote a few characters, and is still scored as SQuAD's own scorer would."""
    others, characters = _CHINESE_CHARACTER.subn(" ", text)
    return characters > 0 and characters >= len(re.findall(r"[^\W\d]+", others))


def _english_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _chinese_words(text: str) -> list[str]:
    """Returns each Chinese character, and the words of other scripts among them, without punctuation."""
    kept = (letter for letter in text.lower() if not unicodedata.category(letter).startswith("P"))
    return _CHINESE_CHARACTER.sub(r" \1 ", "".join(kept).translate(_NO_PUNCTUATION)).split()


def _overlap(guess: list[str], truth: list[str]) -> float:
    if not guess or not truth:
        return float(guess == truth)
    shared = (collections.Counter(guess) & collections.Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth))


def softmax(logits: np.ndarray) -> np.ndarray:
    return scipy.special.softmax(logits.astype(np.float64), axis=-1)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Returns each value's rank. Ties share the mean of theirs. SciPy's takes a second to import."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[groups]
