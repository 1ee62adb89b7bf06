"""Reads and checks a run's data and starting model, once for all its trials and before any training."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from bertjax.errors import UserError, printable, some
from bertjax.finetuning import search_inputs, teaching, unset_keys
from bertjax.finetuning.outputs import Baselines, Results
from bertjax.finetuning.settings import TRIALS, Sweep, TaskSpec
from bertjax.finetuning.simple_models import SimpleModels
from bertjax.finetuning.teaching import Teaching
from bertjax.inference.model import on_all_devices
from bertjax.interop import huggingface, loader, mean_layer, starting_model, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.task_classes import Scale
from bertjax.model import parameters
from bertjax.model.config import Head, HeadOptions
from bertjax.model.parameters import Params
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.system import files
from bertjax.tasks import splits
from bertjax.tasks.linear import LinearHeadTask, has_linear_head
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search.embedding import Embedder
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import TEACHER, Baseline, Start
from bertjax.tasks.texts import TextTask
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing
from bertjax.training import workdir

# Shares of the characters. Emoji make up under 1% of WNUT's tweets.
TOO_MANY_UNKNOWN = 1 / 3
MANY_UNKNOWN = 0.05
_SAMPLED_CASES = 500
_SAMPLED_CHARACTERS = 1000  # Of each text.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrialInputs:
    spec: TaskSpec  # Adapted to the starting model.
    data: Splits
    start: Start
    class_weights: tuple[float, ...]  # One for each label, or none.
    score_scale: Scale | None
    other_fingerprints: dict[str, str | None]  # Of the starting model as it was loaded, and of any corpus.
    teaching: Teaching | None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """The fingerprints of what a model learns from and is chosen by."""
        of_teacher = self.teaching.fingerprints if self.teaching else {}
        return {"data.path": self.data.fingerprint("train", "dev"), **self.other_fingerprints, **of_teacher}

    @functools.cached_property
    def simple(self) -> SimpleModels:
        assert isinstance(self.spec.task, LinearHeadTask)
        return SimpleModels(self.spec.task, self.spec, self.data, self.start, self.class_weights)

    @functools.cached_property
    def baselines(self) -> Baselines:
        """The scores of the baselines. All hosts ask for them together."""
        return {name: self._scores(found) for name, found in self.baseline_predictions.items()}

    @functools.cached_property
    def baseline_predictions(self) -> dict[str, dict[str, list[Prediction]]]:
        spec, data = self.spec, self.data
        methods = [
            *spec.task.baselines(self.start, spec.settings),
            *(self.simple.baselines() if spec.baselines else ()),
        ]
        if self.teaching and spec.baselines:
            methods.append(Baseline(TEACHER, self.teaching.predict))
        best: dict[str, dict[str, list[Prediction]]] = {}
        for name, predict in methods:
            scored = filter(data.has_labels, data.evaluated)
            found = {split: each for split in scored if (each := predict(data.cases[split]))}
            metric = spec.chosen_metric(data.labels)
            if found and (
                name not in best or self._scores(found)["dev"][metric] > self._scores(best[name])["dev"][metric]
            ):
                best[name] = found
        return best

    def _scores(self, found: dict[str, list[Prediction]]) -> Results:
        return {split: self.data.score(self.spec.task, split, each) for split, each in found.items()}


def prepare(sweep: Sweep, folder: files.PathLike) -> tuple[Sweep, TrialInputs]:
    """Returns the sweep with its unset keys filled in, and what its trials read."""
    spec, place = sweep.spec, workdir.Workdir(files.path(folder))
    folds = unset_keys.folds_asked_for(sweep)
    lessons, scale, of_search = None, None, None
    if corpus := search_inputs.find_corpus(spec):
        _check_methods(spec, ())
        model, fingerprint = _starting_model(spec, (), place)
        length = unset_keys.LONGEST if "max_length" in sweep.unset else spec.settings.max_length
        room = model.tokenizer.template.room(min(length, model.config.max_position_embeddings), is_pair=False)
        if not spec.has_begun:
            check_coverage(corpus.sample(), model.tokenizer)
        of_search = search_inputs.from_corpus(spec, corpus, model, room, place)
        data, cases = of_search.data, of_search.data.cases["train"]
    else:
        data = splits.read(spec.task, spec.data, _fingerprints_in(place), spec.score_overlap, folds)
        cases = data.cases["train"]
        spec.task.describe(cases, data.labels)
        unset_keys.class_weights(spec, data)  # Bad ones should not wait for a download.
        _check_methods(spec, data.labels)
        scale = spec.task.score_scale(cases, data.labels) if spec.standardize_scores else None
        if spec.teacher and type(spec.task) is Embedder:
            of_search = search_inputs.from_pairs(spec, data)
        else:
            lessons = teaching.prepare(spec, data)
        model, fingerprint = _starting_model(spec, cases, place)
        if not spec.has_begun:
            sampled = cases[:: len(cases) // _SAMPLED_CASES + 1]
            check_coverage((text for case in sampled for text in spec.task.texts_of(case)), model.tokenizer)

    def with_task(sweep: Sweep) -> Sweep:
        task = of_search.task if of_search else sweep.spec.task
        return dataclasses.replace(sweep, spec=dataclasses.replace(sweep.spec, task=task))

    sweep = with_task(unset_keys.fill(with_task(sweep), data, model, lessons.unlabelled if lessons else ()))
    start = Start(_for_head(model, sweep.spec), cases, _blueprint(place) if spec.has_begun else None, on_all_devices)
    task, settings, head = sweep.spec.task.adapt(start, sweep.spec.settings, sweep.spec.head)
    spec = dataclasses.replace(sweep.spec, task=task, settings=settings, head=head)
    if weights := unset_keys.class_weights(spec, data):
        listed = [f"{label!r} {weight:.3g}" for label, weight in zip(data.labels, weights, strict=True)]
        log.info("Class weights: %s.", some(listed, 30))
    model.config.check_length(settings.max_length, "max_length")
    fingerprints = {"init": fingerprint, **(of_search.fingerprints if of_search else {})}
    return sweep, TrialInputs(spec, data, start, weights, scale, fingerprints, lessons)


def _starting_model(spec: TaskSpec, cases: Sequence[Any], place: workdir.Workdir) -> tuple[Bundle, str]:
    """Returns the model with the run's tokenizer and dropout, and its fingerprint."""
    casing = Casing(spec.lowercase, spec.strip_accents)
    model = starting_model.load(spec.init, place, casing, for_classifier=isinstance(spec.task, TextTask))
    tokenizer = place.tokenizer_as_begun(spec.task.adapted_tokenizer(model.tokenizer, cases))
    fingerprint = f"{tokenizer.fingerprint}-{parameters.checksum(model.params)}"
    return dataclasses.replace(model, tokenizer=tokenizer, config=spec.model.applied_to(model.config)), fingerprint


def _check_methods(spec: TaskSpec, labels: Sequence[str]) -> None:
    """Refuses a method that the user has asked for and the task does not have."""
    if spec.fit_head and (obstacle := unset_keys.why_no_head_fits(spec, labels)):
        raise UserError(f"fit_head=True does not go with {obstacle}. Leave it unset.")
    if spec.baselines and not has_linear_head(spec.task):
        raise UserError(f"baselines=True means nothing to task.kind={spec.task.kind}. Leave it unset.")
    if spec.calibrate and not (has_linear_head(spec.task) and len(labels) > 1):
        raise UserError("calibrate=True is for a classifier's or a tagger's probabilities. Leave it unset.")


def _for_head(model: Bundle, spec: TaskSpec) -> Bundle:
    """Returns the starting model with all that lies between its own last layer and a head that is to be fitted."""
    if not spec.head.mean_layer:
        model = mean_layer.removed_from(model)
    adds_layer = spec.head.mean_layer and not mean_layer.is_in(model)
    if adds_layer and not (mean_layer.suits(model.config) and isinstance(spec.task, TextTask)):
        raise UserError("head.mean_layer is for a classifier of texts, on a network like BERT's. Leave it unset.")
    if adds_layer:
        model = mean_layer.added_to(model)
    if not (adds_layer or spec.fit_head):
        return model
    network = TaskNetwork(model.config, Head(size=1), HeadOptions())
    between = {name: part for name, part in parameters.shapes(network, *POSITIONS).items() if name == "transform"}
    missing = parameters.initialize(
        {name: between[name] for name in between.keys() - model.params.keys()}, model.config, 0
    )
    kept = {name: part for name, part in model.params.items() if name != "classifier"}
    pooler = {} if between else {"pooler": mean_layer.plain_pooler(model.config)}
    return dataclasses.replace(model, params=kept | missing | pooler)


def check_coverage(texts: Iterable[str], tokenizer: Tokenizer) -> None:
    """Refuses text that the model's vocabulary cannot spell.

    It counts characters, since one unknown piece may stand for a whole phrase in a script without spaces.
    """
    unknown: list[str] = []
    total = 0
    for whole in texts:
        text = whole[:_SAMPLED_CHARACTERS]
        total += len("".join(text.split()))
        pieces = zip(*tokenizer.encode_trimmed(text), strict=True)
        unknown += [text[start:end] for piece, (start, end) in pieces if piece == tokenizer.unk_id]
    share = min(sum(map(len, unknown)) / max(total, 1), 1)
    if share <= MANY_UNKNOWN:
        return
    message = (
        f"{share:.0%} of the training text, such as {printable(unknown[0][:30])!r}, is not in the vocabulary of the "
        f"initial model, which reads it as {tokenizer.pieces[tokenizer.unk_id]}. Start from a model that knows this "
        "script, such as the multilingual --config.init=FacebookAI/xlm-roberta-base."
    )
    if share > TOO_MANY_UNKNOWN:
        raise UserError(message)
    log.warning("%s", message)


def initial_params(start: Bundle, task: SavedTask, network: TaskNetwork, shapes: Params, seed: int) -> Params:
    """Returns the parts of `start` that fit `task`, and random parameters for the rest.

    A trained output layer is kept for the same kind of task with the same labels, so that training can go in stages.
    """
    config, output = network.config, network.head.name
    given = {name: part for name, part in start.params.items() if name in shapes}
    replaced = {}  # Why, by part.
    if output in given:
        if reason := _other_task(start.task, task):
            replaced[output] = reason
        elif start.task and network.head.layer is not None:  # Its outputs cannot be put in another order.
            if start.task.labels != task.labels:
                replaced[output] = "has its labels in another order"
        elif start.task and len(task.labels) > 1:
            given[output] = _reordered(given[output], start.task.labels, task.labels)
        elif new_scale := task_classes.stored_scale(task):
            given = task_classes.unfold_scale(given, task_classes.stored_scale(start.task) or new_scale)
    for name in given.keys() - {"encoder"}:  # The encoder's vocabulary is not padded yet.
        if jax.tree.map(np.shape, given[name]) != jax.tree.map(np.shape, shapes[name]):
            replaced.setdefault(name, "has another shape")

    for name, reason in sorted(replaced.items()):
        log.info("The initial model's %s %s, so a new one starts from random values.", name, reason)
    if output in given and output not in replaced:
        log.info("The initial model's trained %s is kept.", output)
    fresh = parameters.initialize({name: shapes[name] for name in replaced}, config, seed)
    if network.head.layer is not None and (output in replaced or output not in given):
        fresh[output] = parameters.initialize_part(network, output, seed, *POSITIONS)
        if network.options.features == "last" and not network.options.bilstm_layers:
            _check_layer(network.head.layer, fresh[output], config.hidden_size)
    return parameters.start_from(given | fresh, shapes, config, seed)


def _fingerprints_in(place: workdir.Workdir) -> list[str]:
    """Returns the fingerprints that a workdir's run or sweep began with, if it has made progress."""
    stored = place.stored_config()
    has_work = place.has_progress() or (place.path / TRIALS).exists()
    return list(stored["fingerprints"].values()) if stored and has_work else []


def _blueprint(place: workdir.Workdir) -> Bundle | None:
    run = place.begun_run()
    return loader.load(run.blueprint, weights=False) if run and (run.blueprint / huggingface.CONFIG).exists() else None


def _other_task(trained: SavedTask | None, wanted: SavedTask) -> str:
    """Why an output layer that learned one task is of no use for another, or "" if it is of use."""
    if trained is None or trained.kind != wanted.kind:
        return "is for another kind of task"
    is_one_score = len(trained.labels) == len(wanted.labels) == 1  # Its name means nothing.
    if is_one_score or sorted(trained.labels) == sorted(wanted.labels):
        return ""
    return f"is for other labels ({some([repr(label) for label in trained.labels])})"


def _reordered(layer: Params, labels: Sequence[str], wanted: Sequence[str]) -> Params:
    order = [labels.index(label) for label in wanted]
    return {name: np.ascontiguousarray(values[..., order]) for name, values in layer.items()}


def _check_layer(layer: Any, params: Params, width: int) -> None:
    """Refuses a task's own layer if it mixes positions. Its result would depend on what else is packed into a row."""
    vectors = np.random.default_rng(0).standard_normal((3, 3, width), np.float32)
    others_changed = -vectors
    others_changed[1, 1] = vectors[1, 1]
    before, after = (layer.apply({"params": params}, given)[1, 1] for given in (vectors, others_changed))
    if not np.allclose(before, after, atol=1e-4):
        raise UserError(
            f"The head's layer, {type(layer).__name__}, must treat each vector alone, since a row holds several "
            "examples. Compare a text's tokens in the task's `loss` and `predict` instead."
        )
