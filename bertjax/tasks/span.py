"""Answers as spans of a context, read through sliding windows, as in the original's run_squad.py."""

import bisect
import collections
import dataclasses
import functools
import itertools
import json
import logging
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data.labelled import squad
from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.labelled.squad import Question
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError, some
from bertjax.model.config import Head
from bertjax.system import progress
from bertjax.tasks import metrics, outcomes
from bertjax.tasks.batches import Item
from bertjax.tasks.metrics import softmax
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Guess, Predictor, Setup, Task, TaskSettings, plain
from bertjax.text.examples import Example, Span, lay_out

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

NO_ANSWER: Span = (0, 0)

# The files that run_squad.py writes, and the key of a prediction that each holds. Longer names come first.
_FILES = {"nbest_predictions.json": "nbest", "predictions.json": "answer", "null_odds.json": "null_odds"}
_START, _END = operator.itemgetter(0), operator.itemgetter(1)  # Of a span.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SpanSettings(TaskSettings):
    doc_stride: int = 128  # The step from one window of a context to the next.
    max_query_length: int = 64
    max_answer_length: int = 30
    n_best: int = 20
    allow_null: bool = False  # A question may have no answer, as in SQuAD 2.0.
    null_threshold: float = 0.0  # No answer is given when its score beats the best span's by more than this.
    tune_threshold: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("doc_stride", "max_query_length", "max_answer_length", "n_best")


class ContextWindow(NamedTuple):
    """A question, and as its second text the context's pieces from `start` to `end`."""

    example: Example
    start: int
    end: int

    @property
    def context(self) -> slice:
        """Returns where the context's pieces are in the example."""
        assert self.example.second is not None
        return self.example.second


class Pieces(NamedTuple):
    """A stretch of a context's pieces, with both its ends."""

    first: int
    last: int


class Logits(NamedTuple):
    """How likely one answer is."""

    start_logit: float
    end_logit: float

    @property
    def total(self) -> float:
        return self.start_logit + self.end_logit


class Candidate(NamedTuple):
    pieces: Pieces
    logits: Logits


class SpanAnswers(Task[Question]):
    kind = "span"
    name = "answer"
    settings_class = SpanSettings
    unset_keys = ()
    parts = ("span",)
    options = (*Task.options, "top_k", "null_threshold")
    input_columns = InputColumns("question", "context", other_first_fields="text", splits_lines=True)
    result_columns = {"answer": ResultColumn("predicted_answer")}
    truncates = False
    usual_length = 384
    has_label_column = False

    def read(self, source: TableSource, data: ReadOptions) -> list[Question]:
        return squad.read(source, data)

    def split_key(self, case: Question) -> str:
        """The questions about one context stay in one split."""
        return plain(case.context)

    def items(self, cases: Sequence[Question], setup: Setup) -> list[Item]:
        """One item for each window. A window that lacks the whole answer is taught to point at no answer."""
        _check_unanswerable(cases, setup.settings)
        items, skipped = [], []
        cuts = progress.logged(windows(cases, setup), "Tokenising questions", len(cases))
        for question, (cut, offsets) in zip(cases, cuts, strict=True):
            answer = _first_answer(question, offsets)
            if question.label and answer is None:
                skipped.append(question.id)
            else:
                items += [Item((window.example,), _label(window, answer, setup)) for window in cut]
        if skipped:
            log.warning(
                "Training skips %d question(s) whose answer is not in the context: %s.", len(skipped), some(skipped)
            )
        return items

    def head(self, labels: Sequence[str]) -> Head:
        """Returns the original's head, which has no dropout."""
        return Head(2, pools=False, name="span", has_dropout=False, outputs=("start_logits", "end_logits"))

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        """The mean of the start's and the end's cross-entropy, each over the tokens of its own window."""
        import jax.numpy as jnp

        from bertjax.model.task_heads import membership
        from bertjax.training.loss import cross_entropy

        inside = membership(batch)  # [rows, windows, length]
        by_window = jnp.where(inside[:, :, None], logits.mT[:, None], -1e9)  # [rows, windows, 2, length]
        positions = batch["first_positions"][..., None] + batch["labels"]  # [rows, windows, 2]
        return cross_entropy(by_window, positions, batch["weights"][..., None].repeat(2, -1))

    def predict(self, cases: Sequence[Question], predictors: Sequence[Predictor]) -> list[Prediction]:
        """Besides `predict`'s keys, each has `nbest` and, if it may have no answer, `null_odds`."""
        allow_null = predictors[0].setup.settings.allow_null
        # An ensemble's null odds are its members' mean, so its threshold is the mean of theirs.
        threshold = sum(predictor.setup.settings.null_threshold for predictor in predictors) / len(predictors)
        each = [_decode(cases, predictor) for predictor in predictors]
        predictions = []
        for question, *decoded in zip(cases, *each, strict=True):
            prediction: Prediction = {"nbest": _nbest(question.context, decoded, allow_null)}
            if allow_null:
                prediction["null_odds"] = float(np.mean([_null_odds(answers) for answers in decoded]))
            predictions.append(choose(prediction, threshold))
        return predictions

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("f1", "exact_match")

    def compare(
        self, cases: Sequence[Question], found: Sequence[Prediction], labels: Sequence[str]
    ) -> outcomes.Outcomes:
        return outcomes.Answers(
            gold=[_gold(question) for question in cases],
            predicted=[prediction["answer"] for prediction in found],
            questions=[question.question for question in cases],
            confidences=[prediction["probability"] for prediction in found],
        )

    def tune(self, cases: Sequence[Question], found: Sequence[Prediction], settings: SpanSettings) -> SpanSettings:
        if not settings.allow_null:
            return settings
        threshold = best_threshold(cases, found)
        log.info("The null threshold with the best dev F1 is %.4f.", threshold)
        return dataclasses.replace(settings, null_threshold=threshold)

    def decide(self, found: list[Prediction], settings: SpanSettings) -> list[Prediction]:
        return [choose(prediction, settings.null_threshold) for prediction in found]

    def guess(self, cases: Sequence[Question], labels: Sequence[str]) -> Guess:
        return Guess("giving no answer", "exact_match", lambda _: {"answer": "", "probability": 1.0})

    def prediction_files(self, split: str, settings: SpanSettings) -> list[str]:
        prefix = "" if split == "dev" else f"{split}_"
        return [prefix + name for name, key in _FILES.items() if settings.allow_null or key != "null_odds"]

    def file_text(self, name: str, cases: Sequence[Question], found: Sequence[Prediction]) -> str:
        key = _key_of_file(name)
        by_id = {question.id: prediction[key] for question, prediction in zip(cases, found, strict=True)}
        return json.dumps(by_id, indent=2)

    def from_files(self, cases: Sequence[Question], texts: Mapping[str, str]) -> list[Prediction]:
        by_key = {_key_of_file(name): json.loads(text) for name, text in texts.items()}
        predictions = []
        for question in cases:
            answer, nbest = by_key["answer"][question.id], by_key["nbest"][question.id]
            probability = next((entry["probability"] for entry in nbest if entry["text"] == answer), 0.0)
            predictions.append({"answer": answer, "probability": probability})
        return predictions

    def parse(self, given: Input) -> Question:
        if "question" not in given.fields and "text_pair" in given.fields:
            return Question(given.string("text"), given.string("text_pair"))
        return Question(given.string("question"), given.string("context"))

    def input_texts(self, parsed: Question) -> list[str]:
        return [parsed.question, parsed.context]

    def with_options(self, settings: SpanSettings, **options: Any) -> SpanSettings:
        """Returns the settings under `predict`'s options.

        `top_k` adds the list `nbest`. `null_threshold` lets any model give no answer, and replaces a stored one.
        """
        top_k, threshold = options.get("top_k"), options.get("null_threshold")
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k={top_k} must be at least 1.")
        if top_k is not None and top_k > SpanSettings.n_best:
            settings = dataclasses.replace(settings, n_best=top_k)
        if threshold is not None and math.isnan(threshold):
            raise UserError("null_threshold must be a number.")
        if threshold is not None:
            settings = dataclasses.replace(settings, allow_null=True, null_threshold=threshold)
        return settings

    def results(self, parsed: Sequence[Question], predictors: Sequence[Predictor], **options: Any) -> list[Prediction]:
        predictions = self.predict(parsed, predictors)
        for prediction in predictions:
            nbest = prediction.pop("nbest")
            if "top_k" in options:
                prediction["nbest"] = nbest[: options["top_k"]]
        return predictions


def windows(questions: Sequence[Question], setup: Setup) -> Iterator[tuple[list[ContextWindow], list[Span]]]:
    """Yields for each question the windows that hold all of its context, and the offsets of its pieces."""
    tokenizer, settings = setup.tokenizer, setup.settings
    both_texts = setup.room(is_pair=True)
    longest_question = min(settings.max_query_length, both_texts // 2)
    encode_context = functools.lru_cache(1)(tokenizer.encode_trimmed)  # Questions come grouped by context.
    for question in questions:
        context = encode_context(question.context)
        asked = tokenizer.encode(question.question).ids[:longest_question]
        room = both_texts - len(asked)
        step = min(room, settings.doc_stride)
        overhang = max(len(context.ids) - room, 0)
        cut = []
        for start in range(0, overhang + step, step):
            end = min(start + room, len(context.ids))
            cut.append(ContextWindow(lay_out(tokenizer.template, asked, context.ids[start:end]), start, end))
        yield cut, context.offsets


def choose(prediction: Prediction, threshold: float) -> Prediction:
    """The prediction with its answer taken from its n-best list, under this null threshold."""
    wants_null = prediction.get("null_odds", -np.inf) > threshold
    wanted = (entry for entry in prediction["nbest"] if (entry["text"] == "") == wants_null)
    best = next(wanted, prediction["nbest"][0])
    chosen = {"answer": best["text"], "start": best["start"], "end": best["end"], "probability": best["probability"]}
    return chosen | {key: value for key, value in prediction.items() if key not in chosen}


def best_threshold(questions: Sequence[Question], predictions: Sequence[Prediction]) -> float:
    """The null threshold with the highest F1, midway between two questions' odds."""
    gains: dict[float, float] = collections.defaultdict(float)  # From answering the questions that have these odds.
    for question, prediction in zip(questions, predictions, strict=True):
        answered = metrics.answer(choose(prediction, np.inf)["answer"], _gold(question), question.question)
        unanswered = metrics.answer("", _gold(question), question.question)
        gains[prediction["null_odds"]] += answered.f1 - unanswered.f1
    odds = sorted(gains)
    midpoints = [(low + high) / 2 for low, high in itertools.pairwise(odds)]
    thresholds = [odds[0] - 1, *midpoints, odds[-1] + 1]
    total_gains = np.cumsum([0, *(gains[value] for value in odds)])
    return thresholds[int(total_gains.argmax())]


def _key_of_file(name: str) -> str:
    return next(key for ending, key in _FILES.items() if name.endswith(ending))


def _gold(question: Question) -> list[str]:
    return [answer.text for answer in question.label or ()]


def _check_unanswerable(questions: Sequence[Question], settings: SpanSettings) -> None:
    unanswerable = [question for question in questions if not question.label]
    if unanswerable and not settings.allow_null:
        raise UserError(
            f"{unanswerable[0].where}, has no answer ({len(unanswerable):,} questions have none). "
            "Use configs/finetune/squad2.py, or set --config.task.allow_null=True."
        )
    if settings.allow_null and not unanswerable:
        log.warning("task.allow_null is set, but every training question has an answer.")


def _first_answer(question: Question, offsets: Sequence[Span]) -> Pieces | None:
    """The pieces that overlap the first of a question's answers that is in its context."""
    for answer in question.label or ():
        if answer.start is None:
            continue
        first = bisect.bisect_right(offsets, answer.start, key=_END)
        last = bisect.bisect_left(offsets, answer.start + len(answer.text), key=_START) - 1
        if first <= last:
            return Pieces(first, last)
    return None


def _label(window: ContextWindow, answer: Pieces | None, setup: Setup) -> list[int]:
    """The positions that the window's start and end should point at."""
    if answer is None or answer.first < window.start or answer.last >= window.end:
        null = _null_position(window, setup)
        return [null, null]
    shift = window.context.start - window.start
    return [answer.first + shift, answer.last + shift]


def _null_position(window: ContextWindow, setup: Setup) -> int:
    """The first token, except in a left-to-right model, where only the last has seen the text."""
    return window.example.length - 1 if setup.causal else 0


def _nbest(context: str, decoded: Sequence[Mapping[Span, Logits]], allow_null: bool) -> list[Prediction]:
    """An ensemble averages its members' probabilities for each span of characters, so they may tokenise differently."""
    probabilities: dict[Span, float] = collections.defaultdict(float)
    logits = collections.defaultdict(list)
    for answers in decoded:
        if not allow_null and len(answers) > 1:
            answers = {span: own for span, own in answers.items() if span != NO_ANSWER}
        shares = softmax(np.array([own.total for own in answers.values()]))
        for (span, own), share in zip(answers.items(), shares.tolist(), strict=True):
            probabilities[span] += share / len(decoded)
            logits[span].append(own)
    nbest = []
    for span in sorted(probabilities, key=probabilities.__getitem__, reverse=True):
        start, end = span
        mean = Logits(*np.mean(logits[span], axis=0).tolist())
        entry = {"text": context[start:end], "probability": probabilities[span]}
        nbest.append(entry | mean._asdict() | {"start": start, "end": end})
    return nbest


def _null_odds(answers: Mapping[Span, Logits]) -> float:
    null = answers[NO_ANSWER].total
    return null - max((logits.total for span, logits in answers.items() if span != NO_ANSWER), default=null)


def _decode(questions: Sequence[Question], predictor: Predictor) -> Iterator[dict[Span, Logits]]:
    """Yields for each question its best spans with different texts, and `NO_ANSWER`."""
    setup = predictor.setup
    prepared = list(windows(questions, setup))
    all_logits = iter(predictor.logits([window.example for cut, _ in prepared for window in cut]))
    for question, (cut, offsets) in zip(questions, prepared, strict=True):
        owners = _best_windows(cut)
        candidates: list[Candidate] = []
        nulls = []
        for index, window in enumerate(cut):
            logits = next(all_logits)
            nulls.append(Logits(*logits[_null_position(window, setup)].tolist()))
            of_context = logits[window.context]
            may_start = owners[window.start : window.end] == index
            candidates += _candidates(window, of_context, may_start, setup.settings)
        if not candidates and offsets:  # No likely end follows a likely start, so take the likeliest single piece.
            best = int(of_context.sum(axis=1).argmax())
            piece = window.start + best
            candidates = [Candidate(Pieces(piece, piece), Logits(*of_context[best].tolist()))]
        answers = _distinct(candidates, question.context, offsets, setup.settings.n_best)
        yield answers | {NO_ANSWER: min(nulls, key=lambda null: null.total)}


def _candidates(
    window: ContextWindow, logits: np.ndarray, may_start: np.ndarray, settings: SpanSettings
) -> Iterator[Candidate]:
    """Yields each likely start with each likely end that closely follows it. `logits` are [pieces, 2]."""
    starts, ends = np.argsort(-logits, axis=0, kind="stable")[: settings.n_best].T
    starts = starts[may_start[starts]]
    distances = ends - starts[:, None]
    start_indices, end_indices = np.nonzero((distances >= 0) & (distances < settings.max_answer_length))
    start_logits, end_logits = logits.T.tolist()
    for first, last in zip(starts[start_indices].tolist(), ends[end_indices].tolist(), strict=True):
        pieces = Pieces(window.start + first, window.start + last)
        yield Candidate(pieces, Logits(start_logits[first], end_logits[last]))


def _distinct(candidates: Sequence[Candidate], context: str, offsets: Sequence[Span], count: int) -> dict[Span, Logits]:
    """The best `count` that have different texts, by their characters."""
    best: dict[Span, Logits] = {}
    seen = set()
    for pieces, logits in sorted(candidates, key=lambda candidate: -candidate.logits.total):
        start, _ = offsets[pieces.first]
        _, end = offsets[pieces.last]
        if context[start:end] not in seen:
            seen.add(context[start:end])
            best[start, end] = logits
        if len(best) == count:
            break
    return best


def _best_windows(cut: Sequence[ContextWindow]) -> np.ndarray:
    """Returns for each piece of a context the window in which it has the most text on both sides."""
    best = np.full(cut[-1].end, -1.0)
    owners = np.zeros(cut[-1].end, int)
    for index, (_, start, end) in enumerate(cut):
        left = np.arange(end - start)
        surroundings = np.minimum(left, left[::-1]) + 0.01 * (end - start)
        owners[start:end][surroundings > best[start:end]] = index
        best[start:end] = np.maximum(best[start:end], surroundings)
    return owners
