"""Prediction with a fine-tuned head: classify, answer, choose and tag. `ensemble` names more models to average with."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bertjax.data.labelled import conll, squad, tables
from bertjax.data.labelled.sources import Data
from bertjax.errors import UserError, some
from bertjax.inference import batching
from bertjax.inference.records import Record
from bertjax.tasks import base, choice, classification, metrics, span, tagging
from bertjax.tasks.base import Prediction

if TYPE_CHECKING:
    from bertjax.inference.model import Model

# For a model from elsewhere, which does not say what it was trained at.
_USUAL_LENGTHS = {"span": 384}
_CHARACTERS_PER_TOKEN = 4
_CHOICE_COLUMNS = Data(text="text,sent1,context", text_pair="sent2", label="")


def classify(
    model: "Model", inputs: Iterable[Record], max_length: int | None = None, ensemble: Sequence["Model"] = ()
) -> Iterator[Prediction]:
    members = _members("classification", [model, *ensemble], max_length)

    def predict(records: list[Record]) -> list[Prediction]:
        return classification.predict([classification.Example(*record.texts()) for record in records], members)

    return _truncating(model, members, inputs, predict, lambda record: record)


def choose(
    model: "Model", inputs: Iterable[Record], max_length: int | None = None, ensemble: Sequence["Model"] = ()
) -> Iterator[Prediction]:
    members = _members("choice", [model, *ensemble], max_length)

    def longest_pair(record: Record) -> Record:
        example = as_choice(record)
        return Record(record.where, {"text": example.text, "text_pair": max(example.choices, key=len)})

    return _truncating(
        model, members, inputs, lambda rows: choice.predict([*map(as_choice, rows)], members), longest_pair
    )


def answer(
    model: "Model",
    inputs: Iterable[Record],
    max_length: int | None = None,
    ensemble: Sequence["Model"] = (),
    top_k: int | None = None,
    null_threshold: float | None = None,
) -> Iterator[Prediction]:
    """`top_k` adds the list `nbest`. `null_threshold` lets any model give no answer, and replaces a stored one."""
    if top_k is not None and top_k < 1:
        raise UserError(f"top_k={top_k} must be at least 1.")
    if null_threshold is not None and math.isnan(null_threshold):
        raise UserError("null_threshold must be a number.")
    changes: dict[str, Any] = {} if null_threshold is None else {"allow_null": True, "null_threshold": null_threshold}
    if top_k and top_k > base.Settings.n_best:
        changes["n_best"] = top_k
    members = _members("span", [model, *ensemble], max_length, **changes)

    def results() -> Iterator[Prediction]:
        for questions in _windows(model, map(as_question, inputs), lambda q: len(q.question) + len(q.context)):
            for prediction in span.predict(questions, members):
                nbest = prediction.pop("nbest")
                yield prediction | {"nbest": nbest[:top_k]} if top_k else prediction

    return results()


def tag(
    model: "Model", inputs: Iterable[Record], max_length: int | None = None, ensemble: Sequence["Model"] = ()
) -> Iterator[Prediction]:
    """An input with a list of `words` instead of a `text` also gets their `tags`, and offsets into them joined."""
    members = _members("tagging", [model, *ensemble], max_length)

    def results() -> Iterator[Prediction]:
        for window in _windows(model, map(as_words, inputs), lambda entry: len(entry[0])):
            spans = [tagging.split_words(text, model.tokenizer) if given is None else given for text, given in window]
            sentences = [
                conll.Sentence(tuple(text[start:end] for start, end in places))
                for (text, _), places in zip(window, spans, strict=True)
            ]
            for (text, given), places, predicted in zip(
                window, spans, tagging.predict(sentences, members), strict=True
            ):
                found = [
                    (e.type, places[e.start][0], places[e.end - 1][1]) for e in metrics.entities(predicted["tags"])
                ]
                entities = [{"type": kind, "text": text[a:b], "start": a, "end": b} for kind, a, b in found]
                yield {"entities": entities} | ({} if given is None else {"tags": predicted["tags"]})

    return results()


def as_choice(record: Record) -> choice.Example:
    row = tables.row(record.where, dict(record.fields))
    try:
        return choice.from_row(row, _CHOICE_COLUMNS)
    except UserError as error:
        raise UserError(f'{record.where} should be JSON like {{"text": "...", "choices": ["...", "..."]}}.') from error


def as_question(record: Record) -> squad.Question:
    if "question" not in record.fields and "text_pair" in record.fields:
        return squad.Question(record.string("text"), record.string("text_pair"))
    return squad.Question(record.string("question"), record.string("context"))


def as_words(record: Record) -> tuple[str, list[tuple[int, int]] | None]:
    """The text, and where its words are if the input has already split it."""
    if "text" in record.fields or (words := record.fields.get("words", record.fields.get("tokens"))) is None:
        return record.string("text"), None
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise UserError(f"{record.where}: 'words' must be a list of strings, not {words!r:.60}.")
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _members(kind: str, models: Sequence["Model"], max_length: int | None, **changes: Any) -> list[base.Model]:
    members: list[base.Model] = []
    for number, model in enumerate(models, 1):
        task, name = model.bundle.task, f"Model {number}" if len(models) > 1 else "This model"
        if task is None or task.kind != kind:
            raise UserError(f"{name} has no {kind} head. Fine-tune it first, or use --task {model.default_task}.")
        if members and sorted(task.labels) != sorted(members[0].setup.labels):
            raise UserError(
                f"{name} has the labels {some(task.labels)}, and model 1 has {some(members[0].setup.labels)}. "
                "The models of an ensemble need the same labels."
            )
        length = model.length_limit(max_length, task.settings.get("max_length", _USUAL_LENGTHS.get(kind)))
        settings = base.pick(base.Settings, task.settings, max_length=length, **changes)
        setup = base.Setup(model.tokenizer, task.labels, settings, model.config.causal)
        members.append(base.Model(setup, model.network.task_logits))
    # The ensemble's null odds are its members' mean, so its threshold is the mean of theirs.
    threshold = sum(member.setup.settings.null_threshold for member in members) / len(members)
    first = members[0].setup
    first = dataclasses.replace(first, settings=dataclasses.replace(first.settings, null_threshold=threshold))
    return [members[0]._replace(setup=first), *members[1:]]


def _windows(model: "Model", items: Iterable[Any], characters: Callable[[Any], int]) -> Iterator[list[Any]]:
    return batching.windows(items, lambda item: 2 + characters(item) // _CHARACTERS_PER_TOKEN, model.window_tokens)


def _truncating(
    model: "Model",
    members: Sequence[base.Model],
    inputs: Iterable[Record],
    predict: Callable[[list[Record]], list[Prediction]],
    measured: Callable[[Record], Record],
) -> Iterator[Prediction]:
    """`predict` on a window of records at a time, reporting the `measured` ones that are too long, as all tasks do."""
    inputs, originals = itertools.tee(inputs)
    examples = model.examples(map(measured, inputs), members[0].setup.settings.max_length)
    return model.results(examples, lambda window: predict(list(itertools.islice(originals, len(window)))))
