"""How a model did on each case of a labelled file.

From that come its scores, their bootstrap intervals, figures for each class, and its worst mistakes.
"""

import abc
import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bertjax.data.labelled.conll import OUTSIDE, Entity, entities
from bertjax.tasks import metrics
from bertjax.tasks.metrics import Counts

Scores = dict[str, float]
CONFIDENCE = 0.95
RESAMPLES = 1000


class ClassScore(NamedTuple):
    precision: float
    recall: float
    f1: float
    support: int  # How often the class is the true one.
    predicted: int


class Confusion(NamedTuple):
    labels: list[str]
    counts: list[list[int]]  # A row for each true label, and a column for each predicted one.


class Mistake(NamedTuple):
    case: int  # Its index in the file.
    gold: str
    predicted: str
    size: float  # Larger is worse. `Outcomes.mistake_size` says what it measures.


class Outcomes(abc.ABC):
    mistake_size = "probability"  # That the model gave to its wrong prediction.

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of cases."""

    @abc.abstractmethod
    def scores_of(self, chosen: np.ndarray) -> Scores:
        """The scores of the cases with these indices, which may repeat."""

    def scores(self) -> Scores:
        return self.scores_of(np.arange(len(self)))

    def by_class(self) -> dict[str, ClassScore]:
        return {}

    def confusion(self) -> Confusion | None:
        return None

    def mistakes(self) -> Iterator[Mistake]:
        """Yields the wrong predictions, in the order of the file."""
        return iter(())


class Rescored(Outcomes):
    """For a task that only has a function of all its cases and predictions, which is called for each resample."""

    def __init__(self, cases: Sequence[Any], found: Sequence[Any], score: Callable[[list[Any], list[Any]], Scores]):
        self._cases, self._found, self._score = cases, found, score

    def __len__(self) -> int:
        return len(self._cases)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return self._score([self._cases[index] for index in chosen], [self._found[index] for index in chosen])


class Means(Outcomes):
    """Each score is the mean of one value for each case."""

    def __init__(self, values: Mapping[str, ArrayLike]):
        self._values = {name: np.asarray(each, np.float64) for name, each in values.items()}

    def __len__(self) -> int:
        return len(next(iter(self._values.values())))

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return {name: float(each[chosen].mean()) for name, each in self._values.items()}


class Ratios(Outcomes):
    """Each score is a sum over the cases, divided by the sum of their counts, such as of predictions or of bytes."""

    def __init__(self, sums: Mapping[str, np.ndarray], counts: np.ndarray):
        self._sums, self._counts = sums, counts

    def __len__(self) -> int:
        return len(self._counts)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        count = self._counts[chosen].sum()
        return {name: float(sums[chosen].sum() / count) for name, sums in self._sums.items()}


class Compared(Outcomes):
    """A model's outcomes beside a baseline's on the same cases.

    Both are resampled together, so a change has a far narrower interval than either score.
    """

    def __init__(self, own: Outcomes, baseline: Outcomes):
        self._own, self._baseline = own, baseline

    def __len__(self) -> int:
        return len(self._own)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        own, baseline = self._own.scores_of(chosen), self._baseline.scores_of(chosen)
        changes = {f"{name}_change": own[name] - baseline[name] for name in own}
        return own | {f"baseline_{name}": score for name, score in baseline.items()} | changes

    def by_class(self) -> dict[str, ClassScore]:
        return self._own.by_class()

    def confusion(self) -> Confusion | None:
        return self._own.confusion()


class Subset(Outcomes):
    """Some of the cases of other outcomes."""

    def __init__(self, whole: Outcomes, indices: Sequence[int]):
        self._whole, self._indices = whole, np.array(indices)

    def __len__(self) -> int:
        return len(self._indices)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return self._whole.scores_of(self._indices[chosen])


class Classes(Outcomes):
    """One class for each case."""

    def __init__(
        self, gold: Sequence[str], predicted: Sequence[str], labels: Sequence[str], confidences: Sequence[float]
    ):
        numbers = {label: number for number, label in enumerate(labels)}
        self._gold = np.array([numbers[label] for label in gold])
        self._predicted = np.array([numbers[label] for label in predicted])
        self._labels, self._confidences = labels, np.asarray(confidences)

    def __len__(self) -> int:
        return len(self._gold)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        gold, predicted = self._gold[chosen], self._predicted[chosen]
        error = metrics.calibration_error(self._confidences[chosen], gold == predicted)
        return metrics.classification(gold, predicted, len(self._labels)) | {"calibration_error": error}

    def by_class(self) -> dict[str, ClassScore]:
        return _by_class(self._labels, metrics.count_classes(self._gold, self._predicted, len(self._labels)))

    def confusion(self) -> Confusion:
        counts = np.zeros((len(self._labels), len(self._labels)), int)
        np.add.at(counts, (self._gold, self._predicted), 1)
        return Confusion(list(self._labels), counts.tolist())

    def mistakes(self) -> Iterator[Mistake]:
        for case in np.flatnonzero(self._gold != self._predicted).tolist():
            gold, predicted = self._labels[self._gold[case]], self._labels[self._predicted[case]]
            yield Mistake(case, gold, predicted, float(self._confidences[case]))


class LabelSets(Outcomes):
    """Any number of labels for each case."""

    def __init__(
        self,
        gold: Sequence[Collection[str]],
        predicted: Sequence[Collection[str]],
        labels: Sequence[str],
        probabilities: Sequence[Mapping[str, float]],
    ):
        self._gold = np.array([[label in own for label in labels] for own in gold])
        self._predicted = np.array([[label in own for label in labels] for own in predicted])
        self._labels, self._probabilities = labels, probabilities

    def __len__(self) -> int:
        return len(self._gold)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return metrics.multi_label(self._gold[chosen], self._predicted[chosen])

    def by_class(self) -> dict[str, ClassScore]:
        return _by_class(self._labels, metrics.count_label_sets(self._gold, self._predicted))

    def mistakes(self) -> Iterator[Mistake]:
        """A case's size is that of the wrong decision of which the model was surest."""
        for case, (gold, predicted) in enumerate(zip(self._gold, self._predicted, strict=True)):
            if (gold != predicted).any():
                present = np.array([self._probabilities[case][label] for label in self._labels])
                confidences = np.where(predicted, present, 1 - present)
                size = float(confidences[gold != predicted].max())
                yield Mistake(case, self._listed(gold), self._listed(predicted), size)

    def _listed(self, has_label: np.ndarray) -> str:
        return "; ".join(self._labels[number] for number in np.flatnonzero(has_label).tolist())


class Numbers(Outcomes):
    """A score for each case, of which only the order and the correlation count."""

    mistake_size = "error"

    def __init__(self, gold: ArrayLike, predicted: ArrayLike):
        self._gold, self._predicted = np.asarray(gold, np.float64), np.asarray(predicted, np.float64)

    def __len__(self) -> int:
        return len(self._gold)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return metrics.regression(self._gold[chosen], self._predicted[chosen])

    def mistakes(self) -> Iterator[Mistake]:
        for case, (gold, predicted) in enumerate(zip(self._gold.tolist(), self._predicted.tolist(), strict=True)):
            if gold != predicted:
                yield Mistake(case, f"{gold:.4g}", f"{predicted:.4g}", abs(predicted - gold))


class Regression(Numbers):
    """Scores that are predicted on the labels' own scale, so that their errors count too."""

    def scores_of(self, chosen: np.ndarray) -> Scores:
        errors = self._predicted[chosen] - self._gold[chosen]
        sizes = {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}
        return super().scores_of(chosen) | sizes


class ChosenOptions(Means):
    """The index of one of its own choices for each case."""

    def __init__(
        self,
        gold: Sequence[Any],
        predicted: Sequence[int],
        choices: Sequence[Sequence[str]],
        confidences: Sequence[float],
    ):
        super().__init__({"accuracy": np.equal(gold, predicted)})
        self._gold, self._predicted, self._choices, self._confidences = gold, predicted, choices, confidences

    def mistakes(self) -> Iterator[Mistake]:
        for case, (gold, predicted) in enumerate(zip(self._gold, self._predicted, strict=True)):
            if gold != predicted:
                yield Mistake(case, self._choices[case][gold], self._choices[case][predicted], self._confidences[case])


class Answers(Outcomes):
    """A span of text for each question. An unanswerable one has no gold answers, and "" is the right prediction."""

    def __init__(
        self,
        gold: Sequence[Sequence[str]],
        predicted: Sequence[str],
        questions: Sequence[str],
        confidences: Sequence[float],
    ):
        self._gold, self._predicted, self._confidences = gold, predicted, confidences
        self._each = [metrics.answer(*case) for case in zip(predicted, gold, questions, strict=True)]
        self._scores = np.array(self._each)
        self._answerable = np.array([bool(answers) for answers in gold])

    def __len__(self) -> int:
        return len(self._gold)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return metrics.mean_answer_scores(self._scores[chosen], self._answerable[chosen])

    def mistakes(self) -> Iterator[Mistake]:
        """An answer that shares a word with a gold one is partly right, and is not listed."""
        for case, score in enumerate(self._each):
            if not score.f1:
                gold = "; ".join(dict.fromkeys(self._gold[case]))
                yield Mistake(case, gold, self._predicted[case], self._confidences[case])


class Spans(Outcomes):
    """Entities by their offsets in each text. One is right if its type and both ends are. The classes are the types."""

    mistake_size = "entities missed or wrong"

    def __init__(
        self, gold: Sequence[Sequence[Entity]], predicted: Sequence[Sequence[Entity]], texts: Sequence[Sequence[str]]
    ):
        self._gold, self._predicted, self._texts = gold, predicted, texts
        self._types = sorted({entity.type for found in (*self._gold, *self._predicted) for entity in found})
        right = [set(actual) & set(found) for actual, found in zip(self._gold, self._predicted, strict=True)]
        # Each field is [sentences, types].
        self._counts = Counts(self._count(right), self._count(self._gold), self._count(self._predicted))

    def __len__(self) -> int:
        return len(self._gold)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        return metrics.micro_averages(Counts(*(counts[chosen] for counts in self._counts)))

    def by_class(self) -> dict[str, ClassScore]:
        return _by_class(self._types, Counts(*(counts.sum(axis=0) for counts in self._counts)))

    def confusion(self) -> Confusion:
        """Returns the confusion matrix of entity types.

        Two entities are matched if they have the same words. One with no match is counted against O.
        """
        pairs: collections.Counter[tuple[str, str]] = collections.Counter()
        for gold, predicted in zip(self._gold, self._predicted, strict=True):
            actual = {(entity.start, entity.end): entity.type for entity in gold}
            found = {(entity.start, entity.end): entity.type for entity in predicted}
            pairs.update((actual.get(span, OUTSIDE), found.get(span, OUTSIDE)) for span in actual | found)
        labels = [*self._types, OUTSIDE]
        return Confusion(labels, [[pairs[row, column] for column in labels] for row in labels])

    def mistakes(self) -> Iterator[Mistake]:
        for case, (gold, predicted) in enumerate(zip(self._gold, self._predicted, strict=True)):
            if differing := set(gold) ^ set(predicted):
                yield Mistake(case, self._listed(case, gold), self._listed(case, predicted), len(differing))

    def _count(self, by_sentence: Sequence[Collection[Entity]]) -> np.ndarray:
        counts = np.zeros((len(by_sentence), len(self._types)), int)
        for sentence, found in enumerate(by_sentence):
            for entity in found:
                counts[sentence, self._types.index(entity.type)] += 1
        return counts

    def _listed(self, case: int, found: Sequence[Entity]) -> str:
        text = self._texts[case]
        between = "" if isinstance(text, str) else " "
        return "; ".join(f"{between.join(text[entity.start : entity.end])} ({entity.type})" for entity in found)


class Entities(Spans):
    """A tag for each word of a sentence."""

    def __init__(
        self, gold: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]], words: Sequence[Sequence[str]]
    ):
        super().__init__(list(map(entities, gold)), list(map(entities, predicted)), words)


class Interval(NamedTuple):
    low: float
    high: float


def bootstrap_intervals(outcomes: Outcomes, resamples: int = RESAMPLES) -> dict[str, Interval]:
    """The percentile bootstrap over cases, for each score. The same outcomes always give the same intervals."""
    generator = np.random.default_rng(0)
    drawn = collections.defaultdict(list)
    for _ in range(resamples):
        chosen = generator.integers(len(outcomes), size=len(outcomes))
        for name, score in outcomes.scores_of(chosen).items():
            drawn[name].append(score)
    tail = (1 - CONFIDENCE) / 2
    return {name: Interval(*np.quantile(scores, [tail, 1 - tail]).tolist()) for name, scores in drawn.items()}


def _by_class(labels: Sequence[str], counts: Counts) -> dict[str, ClassScore]:
    columns = (counts.precision, counts.recall, counts.f1, counts.actual, counts.predicted)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {label: ClassScore(*row) for label, row in zip(labels, rows, strict=True)}
