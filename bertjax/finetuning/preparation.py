"""Reads and checks a run's data and starting model, once for all its trials and before any training."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bertjax.errors import UserError, printable, some
from bertjax.finetuning import unset_keys
from bertjax.finetuning.outputs import Baselines
from bertjax.finetuning.settings import TRIALS, Sweep, TaskSpec
from bertjax.inference.model import on_all_devices
from bertjax.interop import huggingface, loader, starting_model, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.task_classes import Scale
from bertjax.model import parameters
from bertjax.model.parameters import Params
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.system import files
from bertjax.tasks import splits
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import Start, Task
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

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """The fingerprints of what a model learns from and is chosen by."""
        model = self.start.model
        return {
            "data.path": self.data.fingerprint("train", "dev"),
            "init": f"{model.tokenizer.fingerprint}-{parameters.checksum(model.params)}",
        }

    @functools.cached_property
    def baselines(self) -> Baselines:
        """The scores of the task's baselines. All hosts ask for them together."""
        spec, data = self.spec, self.data
        best: Baselines = {}
        for name, predict in spec.task.baselines(self.start, spec.settings):
            found = {split: predict(data.cases[split]) for split in filter(data.has_labels, data.evaluated)}
            scores = {split: data.score(spec.task, split, each) for split, each in found.items() if each}
            metric = spec.chosen_metric(data.labels)
            if scores and (name not in best or scores["dev"][metric] > best[name]["dev"][metric]):
                best[name] = scores
        return best


def prepare(sweep: Sweep, folder: files.PathLike) -> tuple[Sweep, TrialInputs]:
    """Returns the sweep with its unset keys filled in, and what its trials read."""
    spec, place = sweep.spec, workdir.Workdir(files.path(folder))
    data = splits.read(spec.task, spec.data, _fingerprints_in(place), spec.score_overlap)
    cases = data.cases["train"]
    spec.task.describe(cases, data.labels)
    unset_keys.class_weights(spec, data)  # Bad ones should not wait for a download.
    scale = spec.task.score_scale(cases, data.labels) if spec.standardize_scores else None

    model = starting_model.load(spec.init, place, Casing(spec.lowercase, spec.strip_accents))
    tokenizer = place.tokenizer_as_begun(spec.task.adapted_tokenizer(model.tokenizer, cases))
    model = dataclasses.replace(model, tokenizer=tokenizer, config=spec.model.applied_to(model.config))
    if not spec.has_begun:
        check_coverage(spec.task, cases, tokenizer)

    sweep = unset_keys.fill(sweep, data, model)
    start = Start(model, cases, _blueprint(place) if spec.has_begun else None, on_all_devices)
    task, settings, head = sweep.spec.task.adapt(start, sweep.spec.settings, sweep.spec.head)
    spec = dataclasses.replace(sweep.spec, task=task, settings=settings, head=head)
    if weights := unset_keys.class_weights(spec, data):
        listed = [f"{label!r} {weight:.3g}" for label, weight in zip(data.labels, weights, strict=True)]
        log.info("Class weights: %s.", some(listed, 30))
    model.config.check_length(settings.max_length, "max_length")
    return sweep, TrialInputs(spec, data, start, weights, scale)


def check_coverage(task: Task, cases: Sequence[Any], tokenizer: Tokenizer) -> None:
    """Refuses text that the model's vocabulary cannot spell.

    It counts characters, since one unknown piece may stand for a whole phrase in a script without spaces.
    """
    unknown: list[str] = []
    total = 0
    for case in cases[:: len(cases) // _SAMPLED_CASES + 1]:
        for whole in task.texts_of(case):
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
