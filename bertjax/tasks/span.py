"""Answers as spans of a context, read through sliding windows, as in the original's run_squad.py."""

import bisect
import collections
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.labelled import squad
from bertjax.data.labelled.sources import Data
from bertjax.data.labelled.squad import Question
from bertjax.errors import UserError, some
from bertjax.tasks import base, metrics
from bertjax.tasks.base import Item, Model, Prediction, Setup, Tokens
from bertjax.text.tokenizer import Span

NO_ANSWER: Span = (0, 0)

read = squad.read
log = logging.getLogger(__name__)


class Window(NamedTuple):
    tokens: Tokens
    start: int  # It holds the context's pieces from `start` to `end`, from position `tokens.first`.
    end: int


class Candidate(NamedTuple):
    start_logit: float
    end_logit: float


def find_labels(splits: Mapping[str, Sequence[Question]], data: Data) -> tuple[str, ...]:
    return ()


def windows(questions: Sequence[Question], setup: Setup) -> Iterator[tuple[list[Window], list[Span]]]:
    """For each question, windows that together hold all of its context, and the context's pieces' offsets."""
    tokenizer, settings = setup.tokenizer, setup.settings
    encode_context = functools.lru_cache(1)(tokenizer.encode)  # Questions come grouped by context.
    for question in questions:
        context = encode_context(question.context)
        asked = tokenizer.encode(question.question).ids[
            : min(settings.max_query_length, (settings.max_length - 3) // 2)
        ]
        room = settings.max_length - 3 - len(asked)
        step = min(room, settings.doc_stride)
        bounds = [
            (start, min(start + room, len(context.ids)))
            for start in range(0, max(len(context.ids) - room, 0) + step, step)
        ]
        yield [Window(base.join(tokenizer, asked, context.ids[a:b]), a, b) for a, b in bounds], context.offsets


def items(questions: Sequence[Question], setup: Setup) -> list[Item]:
    """One item for each window. A window that lacks the whole answer is taught to point at no answer."""
    unanswerable = [question for question in questions if not question.label]
    if unanswerable and not setup.settings.allow_null:
        raise UserError(
            f"{unanswerable[0].where}, has no answer ({len(unanswerable):,} questions have none). "
            "Use configs/finetune/squad2.py, or set --config.task.allow_null=True."
        )
    if setup.settings.allow_null and not unanswerable:
        log.warning("task.allow_null is set, but every training question has an answer.")
    result, skipped = [], []
    for question, (cut, offsets) in zip(questions, windows(questions, setup), strict=True):
        pieces = next(filter(None, (_answer_pieces(answer, offsets) for answer in question.label or ())), None)
        if question.label and not pieces:
            skipped.append(question.id)
            continue
        for window in cut:
            label = [_null_position(window, setup)] * 2
            if pieces and window.start <= pieces[0] and pieces[1] < window.end:
                label = [piece - window.start + window.tokens.first for piece in pieces]
            result.append(Item((window.tokens,), label))
    if skipped:
        log.warning(
            "Training skips %d question(s) whose answer is not in the context: %s.", len(skipped), some(skipped)
        )
    return result


def predict(questions: Sequence[Question], models: Sequence[Model]) -> list[Prediction]:
    """Besides `predict`'s keys, each has `nbest` and, if it may have no answer, `null_odds`.

    An ensemble averages its members' probabilities for each span of characters, so they may tokenise differently.
    """
    settings = models[0].setup.settings
    predictions = []
    for question, *decoded in zip(questions, *(_decode(questions, model) for model in models), strict=True):
        probabilities: dict[Span, float] = collections.defaultdict(float)
        logits = collections.defaultdict(list)
        for candidates in decoded:
            candidates = {s: c for s, c in candidates.items() if s != NO_ANSWER or settings.allow_null} or candidates
            shares = base.softmax(np.array([sum(candidate) for candidate in candidates.values()]))
            for (span, candidate), share in zip(candidates.items(), shares.tolist(), strict=True):
                probabilities[span] += share / len(models)
                logits[span].append(candidate)
        nbest = [
            {"text": question.context[span[0] : span[1]], "probability": probabilities[span]}
            | Candidate(*np.mean(logits[span], 0).tolist())._asdict()
            | {"start": span[0], "end": span[1]}
            for span in sorted(probabilities, key=lambda span: -probabilities[span])
        ]
        prediction: Prediction = {"nbest": nbest}
        if settings.allow_null:
            prediction["null_odds"] = float(np.mean([_null_odds(candidates) for candidates in decoded]))
        predictions.append(choose(prediction, settings.null_threshold))
    return predictions


def choose(prediction: Prediction, threshold: float) -> Prediction:
    """The prediction with its answer taken from its n-best list, under this null threshold."""
    wants_null = prediction.get("null_odds", -np.inf) > threshold
    best = next((e for e in prediction["nbest"] if (not e["text"]) == wants_null), prediction["nbest"][0])
    chosen = {"answer": best["text"], "start": best["start"], "end": best["end"], "probability": best["probability"]}
    return chosen | {key: value for key, value in prediction.items() if key not in chosen}


def best_threshold(questions: Sequence[Question], predictions: Sequence[Prediction]) -> float:
    """The null threshold with the highest F1, midway between two questions' odds."""
    gains: dict[float, float] = collections.defaultdict(float)  # From answering the questions that have these odds.
    for question, prediction in zip(questions, predictions, strict=True):
        gold = [answer.text for answer in question.label or ()]
        answered = metrics.answer(choose(prediction, np.inf)["answer"], gold)[1]
        gains[prediction["null_odds"]] += answered - metrics.answer("", gold)[1]
    odds = sorted(gains)
    thresholds = [odds[0] - 1, *((low + high) / 2 for low, high in itertools.pairwise(odds)), odds[-1] + 1]
    return thresholds[int(np.argmax(np.cumsum([0, *(gains[value] for value in odds)])))]


def score(questions: Sequence[Question], predictions: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
    gold = {question.id: [answer.text for answer in question.label or ()] for question in questions}
    return metrics.answers(gold, {id_: prediction["answer"] for id_, prediction in zip(gold, predictions, strict=True)})


def original_files(questions: Sequence[Question], predictions: Sequence[Prediction]) -> dict[str, dict[str, Any]]:
    """The contents of the files that run_squad.py writes, by name."""
    keys = {"predictions.json": "answer", "nbest_predictions.json": "nbest", "null_odds.json": "null_odds"}
    return {
        name: {question.id: prediction[key] for question, prediction in zip(questions, predictions, strict=True)}
        for name, key in keys.items()
        if key in predictions[0]
    }


def _null_position(window: Window, setup: Setup) -> int:
    """[CLS], except in a left-to-right model, where only the last token has seen the text."""
    return len(window.tokens.ids) - 1 if setup.causal else 0


def _null_odds(candidates: Mapping[Span, Candidate]) -> float:
    null = sum(candidates[NO_ANSWER])
    return null - max((sum(candidate) for span, candidate in candidates.items() if span != NO_ANSWER), default=null)


def _answer_pieces(answer: squad.Answer, offsets: Sequence[Span]) -> tuple[int, int] | None:
    """The first and last of the pieces that overlap an answer."""
    if answer.start is None:
        return None
    first = bisect.bisect_right(offsets, answer.start, key=lambda span: span[1])
    last = bisect.bisect_left(offsets, answer.start + len(answer.text), key=lambda span: span[0]) - 1
    return (first, last) if first <= last else None


def _decode(questions: Sequence[Question], model: Model) -> Iterator[dict[Span, Candidate]]:
    """For each question, its best spans with different texts, and `NO_ANSWER`."""
    settings = model.setup.settings
    prepared = list(windows(questions, model.setup))
    all_logits = iter(model.logits([window.tokens for cut, _ in prepared for window in cut]))
    for question, (cut, offsets) in zip(questions, prepared, strict=True):
        owners = _best_windows(cut)
        spans: list[tuple[Any, ...]] = []  # (first piece, last piece, start logit, end logit)
        nulls = []
        for index, (window, logits) in enumerate(zip(cut, all_logits, strict=False)):
            nulls.append(Candidate(*logits[_null_position(window, model.setup)].tolist()))
            inside = logits[window.tokens.first : -1]
            starts, ends = np.argsort(-inside, axis=0, kind="stable")[: settings.n_best].T
            starts = starts[owners[window.start + starts] == index]
            lengths = ends - starts[:, None]
            rows, columns = np.nonzero((lengths >= 0) & (lengths < settings.max_answer_length))
            starts, ends = starts[rows], ends[columns]
            found = window.start + starts, window.start + ends, inside[starts, 0], inside[ends, 1]
            spans += zip(*(values.tolist() for values in found), strict=True)
        if not spans and offsets:  # No likely end follows a likely start, so fall back on the likeliest single piece.
            piece = int(inside.sum(1).argmax())
            spans = [(window.start + piece, window.start + piece, *inside[piece].tolist())]
        best: dict[str, tuple[Span, Candidate]] = {}
        for first, last, *scores in sorted(spans, key=lambda span: -span[2] - span[3]):
            start, end = offsets[first][0], offsets[last][1]
            best.setdefault(question.context[start:end], ((start, end), Candidate(*scores)))
            if len(best) == settings.n_best:
                break
        yield dict(best.values()) | {NO_ANSWER: min(nulls, key=sum)}


def _best_windows(cut: Sequence[Window]) -> np.ndarray:
    """For each piece of a context, the window in which it has the most text on both sides."""
    best, owners = np.full(cut[-1].end, -1.0), np.zeros(cut[-1].end, int)
    for index, (_, start, end) in enumerate(cut):
        left = np.arange(end - start)
        context = np.minimum(left, left[::-1]) + 0.01 * (end - start)
        owners[start:end][context > best[start:end]] = index
        best[start:end] = np.maximum(best[start:end], context)
    return owners
