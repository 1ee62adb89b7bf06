"""A fine-tuned model on a labelled file, read and scored as `finetune` reads and scores a dev set."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from bertjax import tasks
from bertjax.data.labelled import sources
from bertjax.data.labelled.conll import entities
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.evaluating.request import Evaluated, EvaluationRequest
from bertjax.finetuning import outputs
from bertjax.finetuning.outputs import RecordedRun
from bertjax.inference.model import Model
from bertjax.interop.bundle import SavedTask
from bertjax.probing.probe import NotFinite
from bertjax.system import files, progress
from bertjax.tasks import predicting, splits
from bertjax.tasks.predicting import UnknownCount
from bertjax.tasks.tagging import Tagging
from bertjax.tasks.task import Task, from_fields, log_truncation
from bertjax.tasks.texts import TextTask
from bertjax.text.examples import Example

OPTIONS = ()
_CHUNK_TOKENS = 1 << 15
_COLUMN_KEYS = ("text", "text_pair", "label", "choices", "columns")  # Those of a run's keys that suit other files too.
_NUMBERS = dict.fromkeys(("negative", "neg", "no", "false"), "0") | dict.fromkeys(
    ("positive", "pos", "yes", "true"), "1"
)

log = logging.getLogger(__name__)


def applies(model: Model, request: EvaluationRequest) -> bool:
    return model.bundle.task is not None


def evaluate(model: Model, request: EvaluationRequest) -> Evaluated:
    saved = model.bundle.task
    assert saved
    run = RecordedRun.of_model(request.model_name)
    if request.path is None and run and run.config.get("folds"):
        own_dev_set(run, request)
        if (data := run.splits()).dev_is_train:
            log.info("This model was trained on every example, so these are its run's predictions out of fold.")
            return Evaluated(saved.kind, run.dev_outcomes(data)[1], {"folds": run.config["folds"]})
    task = tasks.of_model(model.bundle)
    (predictor,) = task.predictors([model], request.max_length)
    given_names = _classes_as_given(saved.labels, request.data.labels)
    cases, left_out = _read(task, saved, given_names, request)
    labels = _classes_in_the_file(task, given_names, cases)

    setup = dataclasses.replace(predictor.setup, labels=labels)
    unknown = UnknownCount(setup.tokenizer)
    logits = unknown.watching(functools.partial(_checked_logits, predictor.logits))
    predictor = predictor._replace(setup=setup, logits=logits)
    found = task.predict(cases, [predictor])  # Of all, since a tagger reads a sentence with its neighbours.
    cases, found = without(left_out, cases), without(left_out, found)
    unknown.report()
    truncated = sum(1 for prediction in found if prediction.get("truncated"))
    log_truncation(truncated, len(found), "scored", setup.settings)
    facts = {"max_length": setup.settings.max_length}
    if truncated:
        facts["truncated"] = truncated
    if unknown.unreadable:
        facts["mostly_unknown"] = unknown.unreadable
    if left_out:
        facts["left_out"] = len(left_out)
    return Evaluated(saved.kind, task.compare(cases, found, labels), facts)


def trained_on_among(cases: Sequence[Any], run: RecordedRun | None, source: TableSource) -> set[int]:
    """Returns the indices of the cases to leave out of the scores, because the run trained on the same texts.

    None is left out under GLUE's protocol, nor of the training set itself, whose score can only be meant as that.
    """
    if run is None:
        return set()
    digests = run.training_digests()
    if digests is None:
        log.info("The run's training data is not to be found from here, so %s was not checked against it.", source)
        return set()
    task = run.task
    seen = {index for index, case in enumerate(cases) if outputs.digest(task, case) in digests}
    if not seen:
        return seen
    counts = f"The model was trained on {len(seen):,} of the {len(cases):,} examples of {source}"
    if len(seen) == len(cases):
        log.warning("%s, so these scores are too high. Leave --data out for its dev set.", counts)
        return set()
    level = logging.WARNING if len(seen) > splits.SMALL_OVERLAP * len(cases) else logging.INFO
    if run.config["task"].get("score_overlap", run.config["task"].get("glue")):
        log.log(level, "%s. They are scored too, as the run scored its own.", counts)
        return set()
    log.log(level, "%s. They are left out of the scores.", counts)
    return seen


def without(left_out: Collection[int], values: Sequence[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if index not in left_out]


def own_dev_set(run: RecordedRun | None, request: EvaluationRequest) -> tuple[list[Any], Collection[int]]:
    """Returns a run's dev set, and the indices of the cases that it did not score."""
    if run is None:
        raise UserError(f"Give a labelled file with --data. {request.model_name} is not a fine-tuning run's workdir.")
    if request.data_keys:
        raise UserError(
            f"Without --data, the run's dev set is read as the run read it: {some([*request.data_keys])} cannot be set."
        )
    try:
        own = run.splits()
    except UserError as error:
        raise UserError(f"The run's own dev set cannot be read from here. {error} Give a file with --data.") from error
    return own.cases["dev"], own.unscored("dev")


def _read(
    task: Task, saved: SavedTask, labels: Sequence[str], request: EvaluationRequest
) -> tuple[list[Any], Collection[int]]:
    """Returns the cases, and the indices of those that are not to be scored."""
    run = RecordedRun.of_model(request.model_name)
    if request.path is None:
        return own_dev_set(run, request)

    data = _usual_reading(saved, run, is_own_data=_place(request.path) in _files_of(run))
    data = from_fields(
        ReadOptions, dataclasses.asdict(data) | dict(request.data_keys), path=request.path, labels=",".join(labels)
    )
    source = sources.single(data)
    cases = splits.read_one(task, source, data)
    return cases, trained_on_among(cases, run, source)


def _usual_reading(saved: SavedTask, run: RecordedRun | None, is_own_data: bool) -> ReadOptions:
    """How the model's own training data was read. Its encoding, say, tells nothing about another file's."""
    if run and is_own_data:
        data = run.data
    elif run:
        data = from_fields(ReadOptions, {key: getattr(run.data, key) for key in _COLUMN_KEYS})
    else:
        data = from_fields(ReadOptions, saved.settings.get("columns", {}))

    # The first release recorded no `takes_pairs`, and read a second text only from a column that it was given.
    takes_pairs = saved.settings.get("takes_pairs", bool(data.text_pair) if run else None)
    if takes_pairs is False and saved.kind == "classification":
        data = dataclasses.replace(data, text_pair="none")
    elif takes_pairs:
        data = dataclasses.replace(data, text_pair=_or_plainly(data.text_pair, "text_pair"))
    if not saved.settings.get("multi_label"):  # There, a list of names is a column for each label.
        data = dataclasses.replace(data, label=_or_plainly(data.label, "label"))
    return dataclasses.replace(data, text=_or_plainly(data.text, "text"))


def _or_plainly(columns: str, plain_name: str) -> str:
    """Lets a file use a column's usual name in place of the one that the training data had."""
    return columns if plain_name in names(columns) else f"{columns},{plain_name}".lstrip(",")


def _files_of(run: RecordedRun | None) -> set[str]:
    """Returns the paths of a run's data and of each split, or none if they cannot be found from here."""
    if run is None:
        return set()
    try:
        found = sources.find(run.data)
    except UserError:
        return set()
    return {_place(run.data.path), *map(_place, found.values())}


def _place(source: TableSource | str) -> str:
    """The same for two ways of naming one file."""
    name = str(source)
    return name if name.startswith("tfds:") else str(files.absolute(name))


def _checked_logits(
    logits: Callable[[Sequence[Example]], list[np.ndarray]], examples: Sequence[Example]
) -> list[np.ndarray]:
    """A class would be chosen even among NaNs, and get a score that looks real."""
    outputs: list[np.ndarray] = []
    waiting = progress.logged(examples, "Scoring", len(examples))
    for chunk in predicting.in_chunks(waiting, lambda example: example.length, _CHUNK_TOKENS):
        outputs += logits(chunk)
        if not all(np.isfinite(values).all() for values in outputs[-len(chunk) :]):
            raise NotFinite
    return outputs


def _classes_as_given(own: Sequence[str], listed: str) -> tuple[str, ...]:
    """The model's classes under the names of `--labels`, if that is given."""
    given = names(listed)
    if not given or given == list(own):
        return tuple(own)
    if sorted(given) == sorted(own):
        raise UserError(
            f"--labels has the model's own classes in another order than its own, which is {some(own)}. Leave --labels "
            "out if the file means the same by them. If it does not, rename them in the file."
        )
    if len(set(given)) != len(given) or len(given) != len(own):
        raise UserError(
            f"--labels needs one name for each of the model's {len(own)} classes, in its order: {some(own)}."
        )
    return tuple(given)


def _classes_in_the_file(task: Task, own: tuple[str, ...], cases: Sequence[Any]) -> tuple[str, ...]:
    """Returns the model's classes as the file spells them. A released model may say NEGATIVE where a file says 0.

    Refuses a file with a class that the model does not have.
    """
    if isinstance(task, Tagging):
        _check_entity_types(own, {kind for case in cases for kind in task.classes_of(case)})
    if len(own) < 2 or not isinstance(task, TextTask):
        return own

    first_places: dict[str, str] = {}
    for case in cases:
        for label in case.label if isinstance(case.label, tuple) else [case.label]:
            first_places.setdefault(label, case.where)
    if first_places.keys() <= set(own):
        return own
    for spelling in (_in_the_files_case(own, list(first_places)), _by_number(own)):
        if len(set(spelling)) == len(own) and first_places.keys() <= set(spelling):
            pairs = [f"{theirs!r} is {ours!r}" for theirs, ours in zip(spelling, own, strict=True)]
            log.info("The file's classes are the model's thus: %s.", some(pairs))
            return spelling
    unknown = next(label for label in first_places if label not in own)
    raise UserError(
        f"{first_places[unknown]}, has the label {unknown!r}, which is not among the model's: {some(own)}. If the file "
        "has other names for those classes, list them in that order with --labels A,B."
    )


def _in_the_files_case(own: Sequence[str], used: Sequence[str]) -> tuple[str, ...]:
    spellings = {label.casefold(): label for label in used}
    return tuple(spellings.get(label.casefold(), label) for label in own)


def _by_number(own: Sequence[str]) -> tuple[str, ...]:
    """The numbers that the classes' names stand for, if they all do. Their order in the model says nothing."""
    numbers = [_NUMBERS.get(label.casefold(), label.removeprefix("LABEL_")) for label in own]
    return tuple(numbers) if all(number.isdecimal() for number in numbers) else ()


def _check_entity_types(own: Sequence[str], used: set[str]) -> None:
    """A type that the model lacks can still be scored, as one that it always misses."""
    known = {entity.type for entity in entities(own)}
    if used and not used & known:
        raise UserError(
            f"The file's types of entity ({some(sorted(used))}) are none of the model's, whose tags are {some(own)}. "
            "If the file has other names for those tags, list them in that order with --labels A,B."
        )
    if missing := sorted(used - known):
        log.warning("The model has no tag for %s, so every such entity counts as missed.", some(missing))
