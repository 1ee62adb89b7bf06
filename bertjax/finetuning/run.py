"""One fine-tuning run: labelled data and a model in; a task model, its scores and its predictions out."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bertjax.config import as_dict, common
from bertjax.data.labelled.sources import Data
from bertjax.errors import UserError
from bertjax.interop import config_files, huggingface, loader
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.head_config import Head
from bertjax.model.parameters import Params
from bertjax.model.task_heads import POSITIONS, TaskModel
from bertjax.system import files, hardware, hosts
from bertjax.tasks import base, batches, losses, outputs, span, splits
from bertjax.tasks.base import pick
from bertjax.tasks.forward import make_forward
from bertjax.tasks.splits import TASKS, Splits
from bertjax.training import attention_choice, loop, memory, sharding, workdir
from bertjax.training.optimizer import Optimizer, Schedule
from bertjax.training.passes import Pass
from bertjax.training.step import make_step

RESULTS = "results.json"

Results = dict[str, dict[str, float]]  # Metrics by split.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What every run of a sweep shares."""

    data: Splits
    start: Bundle

    @classmethod
    def load(cls, config: ConfigDict) -> "Inputs":
        common.run_settings(config)
        if not config.init:
            raise UserError("init is empty. Name the model to fine-tune with --config.init=MODEL.")
        data = splits.read(config.task.kind, pick(Data, config.data))
        start = loader.load(config.init, lowercase=config.data.lowercase, strip_accents=config.data.strip_accents)
        start.config.check_length(config.max_length, "max_length")
        return cls(data, start)

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        checksum = parameters.checksum(self.start.params)
        return {"data.path": self.data.fingerprint(), "init": f"{self.start.tokenizer.fingerprint}-{checksum}"}


def run(config: ConfigDict, inputs: Inputs, folder: files.PathLike) -> Results:
    data, start, kind = inputs.data, inputs.start, config.task.kind
    encoder = common.model_keys(config).applied_to(start.config)
    head = _head(config, encoder)
    settings = pick(base.Settings, config.task, max_length=config.max_length)
    setup = base.Setup(start.tokenizer, data.labels, settings, encoder.causal)
    mesh = sharding.make_mesh(sharding.mesh_shape(config.mesh, jax.device_count(), encoder))
    execution = Execution.on(jax.default_backend(), config.precision, config.remat)
    model = TaskModel(encoder, kind, len(data.labels), head, execution)
    shapes = parameters.shapes(model, *POSITIONS)
    optimizer, schedule = Optimizer(**config.optimizer), Schedule(config.warmup, config.decay, config.cooldown)

    def bundle(params: Params, settings: base.Settings) -> Bundle:
        task = SavedTask(kind, data.labels, dataclasses.asdict(settings) | dataclasses.asdict(head))
        return Bundle(encoder, start.tokenizer, params, task)

    with workdir.claim(folder) as place:
        place.check(as_dict(config), inputs.fingerprints)
        if place.is_finished():
            log.info("%s is already finished.", place.path)
            return hosts.first(lambda: files.read_json(place.path / RESULTS))
        stream = _stream(config, TASKS[kind].items(data.examples["train"], setup), encoder)
        place.record(as_dict(config), inputs.fingerprints)
        hosts.first(lambda: huggingface.save(bundle({}, settings), place.blueprint))
        if problem := config_files.model_problem(bundle(jax.tree.map(_placeholder, shapes), settings)):
            log.warning("The fine-tuned model will load in bertjax only: %s.", problem)

        scorer = _Scorer(config, data, setup, make_forward(model, mesh))
        begin = functools.partial(_begin, config, model, optimizer, mesh, stream, scorer, place)
        job = loop.Job(
            passes=[Pass(encoder)],
            mesh=mesh,
            shapes=shapes,
            initial_params=lambda: _initial_params(start, model, shapes, data.labels, config.seed),
            stages=[loop.Stage(stream.steps, begin)],
            learning_rate=lambda step: config.learning_rate * schedule(step, stream.steps),
            stops_blow_ups=len(data.labels) != 1,
            frozen=("encoder",) * head.freeze_encoder,
        )
        params = loop.run(job, place, common.run_settings(config))

        results = scorer.write_all(params, place.path)
        trained = parameters.resize_vocabulary(sharding.fetch(params), encoder.vocab_size)
        hosts.first(lambda: huggingface.save(bundle(trained, scorer.setup.settings), place.model))
        log.info("Wrote %s and %s.", place.path / RESULTS, place.model)
        return results


@dataclasses.dataclass
class _Scorer:
    config: ConfigDict
    data: Splits
    setup: base.Setup  # With the null threshold last chosen on dev, if that is tuned.
    forward: Callable[[Params, Sequence[base.Tokens]], list[np.ndarray]]
    dev: list[base.Prediction] | None = None  # From the last evaluation, which the loop makes after its last step.

    def evaluate(self, params: Params) -> Results:
        self.dev = self._predict(params, "dev")
        if self.config.task.tune_threshold and "null_odds" in self.dev[0]:
            threshold = span.best_threshold(self.data.examples["dev"], self.dev)
            log.info("The null threshold with the best dev F1 is %.4f.", threshold)
            self.dev = [span.choose(prediction, threshold) for prediction in self.dev]
            settings = dataclasses.replace(self.setup.settings, null_threshold=threshold)
            self.setup = dataclasses.replace(self.setup, settings=settings)
        return {"eval": self._score("dev", self.dev)}

    def write_all(self, params: Params, folder: files.Path) -> Results:
        if self.dev is None:  # The run was resumed from its last step.
            self.evaluate(params)
        others = [split for split in self.data.examples if split not in ("train", "dev")]
        predictions = {"dev": self.dev or []} | {split: self._predict(params, split) for split in others}
        labelled = [split for split in predictions if self.data.examples[split][0].label is not None]
        results = {split: self._score(split, predictions[split]) for split in labelled}

        def write() -> None:
            for split, predicted in predictions.items():
                outputs.write(folder, self.config.task.kind, split, self.data.examples[split], predicted)
                if self.config.task.glue:
                    outputs.write_submission(folder, self.config.task.glue, split, predicted)
            files.write_json(folder / RESULTS, results)

        hosts.first(write)
        return results

    def _predict(self, params: Params, split: str) -> list[base.Prediction]:
        model = base.Model(self.setup, functools.partial(self.forward, params))
        return TASKS[self.config.task.kind].predict(self.data.examples[split], [model])

    def _score(self, split: str, predictions: Sequence[base.Prediction]) -> dict[str, float]:
        return TASKS[self.config.task.kind].score(self.data.examples[split], predictions, self.data.labels)


def _head(config: ConfigDict, encoder: ModelConfig) -> Head:
    """A left-to-right model's [CLS] sees nothing, and ModernBERT's recipe never trains it to stand for a text."""
    pooling = config.head.pooling
    if pooling == "auto":
        pooling = "last" if encoder.causal else "mean" if encoder.pre_norm else "cls"
    if pooling == "cls" and encoder.causal:
        raise UserError("head.pooling=cls would read a token that sees nothing in a left-to-right model. Use last.")
    return pick(Head, config.head, pooling=pooling)


def _stream(config: ConfigDict, items: Sequence[base.Item], encoder: ModelConfig) -> batches.Stream:
    if not items:
        raise UserError("Nothing in the training set can be trained on.")
    total = config.steps * config.batch_size if config.steps else round(config.epochs * len(items))
    if not total:
        raise UserError(f"epochs={config.epochs} is too few to train on even one of {len(items):,} examples.")
    return batches.Stream(items, total, config.batch_size, config.seed, encoder.hidden_size, config.data.pack)


def _begin(
    config: ConfigDict,
    model: TaskModel,
    optimizer: Optimizer,
    mesh: Mesh,
    stream: batches.Stream,
    scorer: _Scorer,
    place: workdir.Workdir,
    done: int,
) -> loop.Work:
    accumulation = config.accumulation or _accumulation(model, mesh, stream)
    multiple = sharding.replicas(mesh.shape) * accumulation
    rows, length = int(stream.rows(multiple).max()), stream.layout.length
    log.info(
        "%d steps of %d, packed into at most %d rows of %d that are %.0f%% full, on %d device(s) of %d host(s), "
        "in %d micro-batch(es).",
        *(stream.steps, config.batch_size, rows, length, 100 * stream.fill(multiple), mesh.size, hosts.count()),
        accumulation,
    )
    attention = attention_choice.choose(
        config.attention,
        model.config,
        model.execution,
        mesh,
        rows // accumulation,
        length,
        place.path / "attention.json",
    )
    execution = dataclasses.replace(model.execution, attention=attention)
    loss = losses.make_loss(model.clone(execution=execution))
    step = make_step(loss, optimizer, mesh, execution.dtype, accumulation)
    put = functools.partial(sharding.put_whole, shardings=sharding.batch_sharding(mesh))
    return loop.Work(step, map(put, stream.batches(done, multiple)), scorer.evaluate)


def _accumulation(model: TaskModel, mesh: Mesh, stream: batches.Stream) -> int:
    """The fewest micro-batches that are expected to fit in memory."""
    replicas = sharding.replicas(mesh.shape)
    rows = int(stream.rows(replicas).max())
    limit = memory.HEADROOM * min(hosts.each(lambda: hardware.memory(mesh.local_devices[0])))

    def fits(parts: int) -> bool:
        shape = memory.BatchShape(batches.round_up(rows, replicas * parts), stream.layout.length)
        return memory.step_bytes([Pass(model.config)], shape, model.execution, mesh.shape, parts) <= limit

    return next(filter(fits, range(1, rows // replicas)), rows // replicas)


def _initial_params(start: Bundle, model: TaskModel, shapes: Params, labels: Sequence[str], seed: int) -> Params:
    """Each part of `start` that fits. Its output layer is kept only for the same task, which is training in stages."""
    same_task = start.task and (start.task.kind, start.task.labels) == (model.kind, tuple(labels))

    def fits(name: str) -> bool:
        if name == model.output_name and not same_task:
            return False
        return name == "encoder" or jax.tree.map(np.shape, start.params[name]) == jax.tree.map(np.shape, shapes[name])

    kept = {name: part for name, part in start.params.items() if name in shapes and fits(name)}
    return parameters.start_from(kept, shapes, model.config, seed)


def _placeholder(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.broadcast_to(np.float32(0), leaf.shape)
