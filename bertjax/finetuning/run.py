"""One trial: labelled data and a model in; a fine-tuned model, its scores and its predictions out."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bertjax.data import rows
from bertjax.errors import UserError
from bertjax.finetuning import comparison, cross_validation, preparation
from bertjax.finetuning.keep_best import SUMMARY, BestScore, BestWeights
from bertjax.finetuning.outputs import RESULTS, Outputs, Results, read_results
from bertjax.finetuning.preparation import TrialInputs
from bertjax.finetuning.scoring import Scorer
from bertjax.finetuning.settings import Trial
from bertjax.inference.runner import Runner
from bertjax.interop import families, huggingface, loader, model_card, task_classes
from bertjax.interop.bundle import Bundle, Change, SavedTask
from bertjax.model import axes, dropout, parameters, readings
from bertjax.model.config import Execution
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.system import files, hardware, hosts
from bertjax.tasks.batches import Batches, BatchPlan, Item
from bertjax.tasks.forwards import TaskLogits
from bertjax.tasks.task import INITIAL_MODEL, Setup, Task
from bertjax.training import autotune, loop, sharding, state, step_cost, workdir
from bertjax.training.interruptions import HostRequest, requests_on
from bertjax.training.loss import Halves, Loss, RowKeys, Sums
from bertjax.training.step import Controls, Step, make_step
from bertjax.training.step_cost import Pass

_STEPS_TO_CHOOSE_AMONG = 5  # For `keep_best`, in a run of no more than one epoch.

log = logging.getLogger(__name__)


def run(inputs: TrialInputs, trial: Trial, folder: files.PathLike) -> Results:
    """Does whatever is left to do in the workdir `folder`."""
    finetuning = _FineTuning(inputs, trial)
    with workdir.claim(folder) as place:
        place.check(trial.recorded, inputs.fingerprints)
        outputs = Outputs(place.path, inputs.spec, inputs.data)

        if not hosts.first(lambda: huggingface.is_complete(place.model)):
            params = finetuning.calibrated(finetuning.unless_worse(finetuning.train(place), place))
            results = finetuning.scorer.write_outputs(params, outputs)
            finetuning.export(params, results, place.model)
            log.info("Wrote %s and %s.", place.path / RESULTS, place.model)
            return results

        if fault := hosts.first(outputs.fault):
            log.info("%s is trained, but %s. Scoring its model again.", place.path, fault)
            params = finetuning.exported_params(place.model)
            if inputs.data.folds:
                finetuning.cross_validate(place)
                finetuning.calibrated(params)  # For the stored logits. The exported head has its temperature.
            return finetuning.scorer.write_outputs(params, outputs)

        log.info("%s is already finished.", place.path)
        if not hosts.first(lambda: outputs.has_fingerprints):
            hosts.first(outputs.write_fingerprints)
        results, _ = hosts.first(lambda: read_results(place.path))
        return results


def make_loss(task: Task, network: TaskNetwork, setup: Setup) -> Loss:
    def forward(params: Params, batch: Batch, keys: RowKeys) -> tuple[jax.Array, readings.Readings]:
        run = _apply_to_groups if batch["input_ids"].ndim == 3 else readings.apply
        return run(network, params, batch, keys.dropout)

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        logits, of_encoder = forward(params, batch, keys)
        return task.loss(logits, batch, setup) | {"encoder": of_encoder}

    halves = Halves(lambda *inputs: forward(*inputs)[0], lambda outputs, batch: task.loss(outputs, batch, setup))
    return Loss(sums, weights={"loss": 1.0}, couples_rows=task.couples_rows, halves=halves)


class _FineTuning:
    """A trial's network on this machine's devices."""

    def __init__(self, inputs: TrialInputs, trial: Trial):
        spec, encoder, labels = inputs.spec, inputs.start.model.config, inputs.data.labels
        self.inputs = inputs
        self.trial = trial
        self.task = spec.task
        self.setup = Setup(
            inputs.start.model.tokenizer,
            labels,
            spec.settings,
            encoder.causal,
            inputs.class_weights,
            inputs.score_scale,
        )
        self.cases: Sequence[Any] = inputs.data.cases["train"]  # `train` adds any mined negatives.
        self.best_metric = spec.chosen_metric(labels) if trial.keep_best and not inputs.data.folds else None
        self.kept_step: int | None = None  # Known once a run with `keep_best` has trained.
        self.temperature: float | None = None
        self._compiled: tuple[Step, int] | None = None
        if trial.run.optimizer.layer_decay < 1 and encoder.shared_layers:
            raise UserError("layer_decay gives each layer its own rate, and this model's layers share their weights.")
        self.mesh = sharding.make_mesh(sharding.mesh_shape(trial.run.mesh, jax.device_count(), encoder))
        execution = trial.run.execution(jax.default_backend())
        self.network = TaskNetwork(encoder, self.task.head(labels), spec.head, execution)
        self.shapes = parameters.shapes(self.network, *POSITIONS)
        self.passes = [Pass(encoder, scores_vocabulary=False)]
        runner = Runner(self.mesh, execution.dtype)
        self.scorer = Scorer(inputs, self.setup, runner, TaskLogits(self.network))

    def train(self, place: workdir.Workdir) -> Params:
        """The parameters of the last step or the best, on the devices. It goes on from the newest checkpoint."""
        trial = self.trial
        self.cases = self.task.training_cases(self.inputs.start, self.inputs.spec.settings, trial.batch_size, place)
        batches = self._batches
        place.record(trial.recorded, self.inputs.fingerprints)
        hosts.first(lambda: self._write_blueprint(place))
        if obstacle := families.model_problem(self._bundle(jax.tree.map(_placeholder, self.shapes))):
            log.warning("The fine-tuned model will load in bertjax only: %s.", obstacle)

        tunes = self.cross_validate(place) if self.inputs.data.folds else not self.inputs.spec.only_fits
        if not tunes:
            self.kept_step = 0
            return state.put(self._initial_params(), self.mesh)

        best = BestWeights(place.path, self.best_metric) if self.best_metric else None
        if best and self._eval_every >= batches.steps > 1:
            log.warning("keep_best has only the last step to choose. Set eval_every below %d.", batches.steps)
        job = loop.Job(
            passes=self.passes,
            mesh=self.mesh,
            shapes=self.shapes,
            initial_params=self._initial_params,
            stages=[loop.Stage(batches.steps, functools.partial(self._begin, batches, place, best))],
            learning_rate=lambda step: trial.learning_rate * trial.schedule(step, batches.steps),
            frozen=self._frozen,
            evaluate_start=self.scorer.evaluate if best and self.inputs.spec.fit_head else None,
            # A fitted head's first loss may be far below a later batch's.
            stops_blow_ups=self.task.loss_has_scale(self.setup.labels) and not self.inputs.spec.fit_head,
        )
        last = loop.run(job, place, dataclasses.replace(trial.run, eval_every=self._eval_every))
        if best is None:
            return last
        record, params = best.finish()
        log.info(
            "Keeping step %d of %d, whose dev %s is %.4f.", record.step, batches.steps, record.metric, record.score
        )
        self.kept_step = record.step
        if record.step == batches.steps:
            return last
        self.scorer.forget()
        return state.put(params, self.mesh)

    def cross_validate(self, place: workdir.Workdir) -> bool:
        """Gives the scorer its logits for the training set. Returns whether the encoder is to be tuned."""
        train_without = functools.partial(self._train_without, place)
        judged = cross_validation.judge(self.inputs, self.trial, self.setup, place, train_without)
        self.scorer.out_of_fold = judged.out_of_fold
        if self.trial.keep_best:
            metric = self.inputs.spec.chosen_metric(self.setup.labels)
            record = BestScore(self._batches.steps if judged.tunes_encoder else 0, metric, judged.score)
            hosts.first(lambda: files.write_json(place.path / SUMMARY, record._asdict()))
        return judged.tunes_encoder

    def calibrated(self, params: Params) -> Params:
        """Returns the parameters with a temperature folded into the head, if the run is to have one."""
        if not self.inputs.spec.calibrate:
            return params
        temperature = self.temperature = self.scorer.calibrate(params)
        name = self.network.head.name
        return params | {name: jax.tree.map(lambda values: values / temperature, params[name])}

    def unless_worse(self, trained: Params, place: workdir.Workdir) -> Params:
        """Returns the trained parameters; or the initial ones, if those were trained for the task and score higher."""
        initial_model = self.inputs.baselines.get(INITIAL_MODEL)
        if initial_model is None:
            return trained
        metric = self.inputs.spec.chosen_metric(self.setup.labels)
        before, after = initial_model["dev"][metric], self.scorer.dev_scores(trained)[metric]
        if after >= before - comparison.ROUNDING:
            return trained

        # Under this run's length, pooling or prompts, the initial weights may do worse than under their own.
        initial = state.put(self._initial_params(), self.mesh)
        at_step_0 = self.scorer.evaluate(initial)["eval"][metric]
        compared = f"dev {metric} is {after:.4f}, and the initial model has {before:.4f}"
        if at_step_0 <= after:
            log.warning("This model is worse than the initial one: %s. Leave its length and pooling unset.", compared)
            self.scorer.forget()
            return trained
        log.warning(
            "Training made the model worse: %s. So the initial weights are exported. Try a lower learning_rate, or "
            "more queries. The trained ones are %s@%d.",
            *(compared, place.path, self._batches.steps),
        )
        self.kept_step = 0
        hosts.first(lambda: files.write_json(place.path / SUMMARY, BestScore(0, metric, at_step_0)._asdict()))
        return initial

    def export(self, params: Params, results: Results, folder: files.Path) -> None:
        trained = parameters.resize_vocabulary(sharding.fetch(params), self.network.config.vocab_size)
        trained = task_classes.fold_scale(trained, self.setup.score_scale)
        history = self.inputs.start.model.history.then(self._for_the_card(results))
        hosts.first(lambda: huggingface.save(dataclasses.replace(self._bundle(trained), history=history), folder))

    def exported_params(self, folder: files.Path) -> Params:
        """Puts the exported weights on the devices. Users often delete the last checkpoint, but not these."""
        params = task_classes.unfold_scale(loader.load(folder).params, self.setup.score_scale)
        return state.put(parameters.resize_vocabulary(params, self.network.config.padded_vocab_size), self.mesh)

    def _write_blueprint(self, place: workdir.Workdir) -> None:
        """The checkpoints of a run that has begun need the one that is there, so a full disk must not cost it."""
        if not (place.has_progress() and files.has_content(place.blueprint / huggingface.CONFIG)):
            huggingface.save(self._bundle({}), place.blueprint)

    def _bundle(self, params: Params) -> Bundle:
        settings = dataclasses.asdict(self.scorer.setup.settings) | dataclasses.asdict(self.network.options)
        settings |= self.task.saved_facts(self.inputs.data.cases["train"], self.inputs.spec.data)
        if self.setup.score_scale:
            settings[task_classes.SCALE_KEY] = list(self.setup.score_scale)
        saved = SavedTask(self.inputs.spec.task.kind, self.setup.labels, settings)
        start = self.inputs.start.model
        bundle = Bundle(self.network.config, start.tokenizer, params, saved, family=start.family, history=start.history)
        return self.task.exported(bundle)

    def _for_the_card(self, results: Results) -> Change:
        """Returns the card's entry for this run. It has only dev scores, since the test data may change."""
        trial = self.trial
        recipe = {
            "task": self.inputs.spec.task.kind,
            "training examples": len(self.inputs.data.cases["train"]),
            "steps": self._batches.steps,
            "batch_size": trial.batch_size,
            "max_length": self.setup.settings.max_length,
            "learning_rate": trial.learning_rate,
            "schedule": dataclasses.asdict(trial.schedule),
            "optimizer": dataclasses.asdict(trial.run.optimizer),
            "head": dataclasses.asdict(self.network.options),
            "seed": trial.run.seed,
            **self.task.card_recipe(self.setup.settings),
        }
        if self.kept_step is not None:
            recipe["kept step"] = self.kept_step
        if self.inputs.spec.fit_head:
            recipe["head fitted to the frozen encoder first"] = True
        if self.inputs.data.dev_is_train:
            recipe["folds, out of which dev was scored"] = self.inputs.spec.folds
        if self.inputs.teaching:
            recipe["unlabelled texts that a teacher answered"] = len(self.inputs.teaching.unlabelled)
        if self.temperature:
            recipe["temperature"] = self.temperature
        if self.setup.class_weights:
            recipe["class_weights"] = [round(weight, 4) for weight in self.setup.class_weights]
        has_chosen = self.kept_step is not None
        tuned = self.scorer.setup.settings != self.setup.settings
        if chosen := [name for name, is_so in (("the step", has_chosen), ("the threshold", tuned)) if is_so]:
            recipe[model_card.CHOSEN_ON_DEV] = chosen
        if self.inputs.spec.score_overlap and (repeats := self.inputs.data.repeats.get("dev")):
            recipe["scored dev examples that repeat a training example"] = len(repeats)
        scores = {f"dev {name}": round(float(value), 4) for name, value in results["dev"].items()}
        return Change("Fine-tuning", recipe, 0 if self.kept_step == 0 else self._batches.tokens, scores)

    @functools.cached_property
    def _items(self) -> list[Item]:
        teaching = self.inputs.teaching
        items = teaching.items(self.setup) if teaching else self.task.items(self.cases, self.setup)
        if not items:
            raise UserError("Nothing in the training set can be trained on.")
        return items

    @functools.cached_property
    def _batches(self) -> Batches:
        return self._batches_of(self._items)

    def _batches_of(self, items: Sequence[Item], layout: rows.Layout | None = None) -> Batches:
        trial = self.trial
        total = trial.steps * trial.batch_size if trial.steps else round(trial.epochs * self.task.items_in_epoch(items))
        if not total:
            raise UserError(f"epochs={trial.epochs} is too few to train on even one of {len(items):,} examples.")
        encoder = self.network.config
        plan = BatchPlan(total, trial.batch_size, trial.run.seed, encoder.hidden_size, trial.pack, layout)
        if jax.default_backend() == "cpu":
            plan = plan._replace(tokens_per_compilation=step_cost.tokens_per_compilation_on_a_cpu(encoder))
        return self.task.batches(items, plan, self.setup)

    @property
    def _frozen(self) -> tuple[str, ...]:
        return ("encoder",) if self.network.options.freeze_encoder else ()

    @property
    def _eval_every(self) -> int:
        """Returns the steps between evaluations. `keep_best` needs some, so by default it takes an epoch."""
        if not self.best_metric or self.trial.run.eval_every:
            return self.trial.run.eval_every
        epoch, steps = math.ceil(self.task.items_in_epoch(self._items) / self.trial.batch_size), self._batches.steps
        return epoch if epoch < steps else math.ceil(steps / _STEPS_TO_CHOOSE_AMONG)

    def _initial_params(self, without_fold: int | None = None) -> Params:
        start, spec = self.inputs.start.model, self.inputs.spec
        task = self._bundle({}).task or SavedTask(spec.task.kind)  # As it will be saved.
        if not spec.fit_head:
            return preparation.initial_params(start, task, self.network, self.shapes, self.trial.run.seed)
        frozen = self.inputs.simple.frozen
        fitted = frozen.model if without_fold is None else frozen.by_fold[without_fold]
        softened = fitted.divided_by(self.inputs.simple.starting_temperature)
        head = {self.network.head.name: {"kernel": np.float32(softened.kernel), "bias": np.float32(softened.bias)}}
        given = task_classes.unfold_scale(start.params | head, self.setup.score_scale)
        return parameters.start_from(given, self.shapes, self.network.config, self.trial.run.seed)

    def _train_without(self, place: workdir.Workdir, fold: int, is_held: np.ndarray) -> np.ndarray:
        """Returns a fold's logits, after training on the other folds. The run's own compiled step serves for it."""
        trial = self.trial
        batches = self._batches_of(list(itertools.compress(self._items, ~is_held)), self._batches.layout)
        with jax.set_mesh(self.mesh):
            step, multiple = self._step(place)
            no_requests = requests_on(self.mesh)[HostRequest.NONE]
            row_count = int(max(each.row_counts(multiple).max() for each in (batches, self._batches)))
            current = state.initial(self._initial_params(fold), self.mesh, self._frozen)
            for index, batch in enumerate(batches.from_step(0, row_count)):
                place.held.check()
                rate = trial.learning_rate * trial.schedule(index, batches.steps)
                on_devices = sharding.put_whole(batch, sharding.batch_sharding(self.mesh))
                current, metrics = step(current, on_devices, Controls.of(index, rate, trial.run.seed, no_requests))
                metrics.read()
        return self.scorer.outputs(current.params, list(itertools.compress(self.cases, is_held)))

    def _begin(self, batches: Batches, place: workdir.Workdir, best: BestWeights | None, done: int) -> loop.Work:
        if best:
            best.begin(done, first_evaluation=self._eval_every)
        step, multiple = self._step(place)
        put = functools.partial(sharding.put_whole, shardings=sharding.batch_sharding(self.mesh))
        on_devices = map(put, batches.from_step(done, multiple))
        return loop.Work(step, on_devices, self.scorer.evaluate, after_evaluation=best.consider if best else None)

    def _step(self, place: workdir.Workdir) -> tuple[Step, int]:
        """Returns the step, and the number that a batch's rows must be a multiple of."""
        if self._compiled:
            return self._compiled
        settings, mesh, batches = self.trial.run, self.mesh, self._batches
        replicas, length = sharding.replicas(mesh.shape), batches.layout.length

        def most_rows(accumulation: int) -> int:
            return int(batches.row_counts(replicas * accumulation).max()) * batches.rows_per_group

        execution = settings.execution(jax.default_backend(), self.passes)
        accumulation = self._accumulation(execution)
        tried_rows, record = most_rows(accumulation) // accumulation, place.path / "attention.json"
        attention = autotune.choose_attention(
            settings.attention, self.network.config, execution, mesh, tried_rows, length, record
        )
        execution = dataclasses.replace(execution, attention=attention)
        accumulation = self._accumulation(execution)  # A kernel stores no scores, so it may need fewer.
        multiple = replicas * accumulation
        log.info(
            "%d steps of %d, packed into at most %d rows of %d that are %.0f%% full, on %d device(s) of %d host(s), "
            "in %d micro-batch(es).",
            *(batches.steps, self.trial.batch_size, most_rows(accumulation), length, 100 * batches.fill(multiple)),
            *(mesh.size, hosts.count(), accumulation),
        )
        network = self.network.clone(execution=execution)
        loss = make_loss(self.task, network, self.setup)
        self._compiled = make_step(loss, settings.optimizer, mesh, execution.dtype, accumulation), multiple
        return self._compiled

    def _accumulation(self, execution: Execution) -> int:
        """Returns the micro-batches in a step. Empty rows make any number divide the batch."""
        if self.trial.run.accumulation:
            return self.trial.run.accumulation
        batches, replicas = self._batches, sharding.replicas(self.mesh.shape)
        most_rows = int(batches.row_counts(replicas).max())
        device_bytes = min(hosts.each(lambda: hardware.memory(self.mesh.local_devices[0])))
        shapes = {
            count: step_cost.BatchShape(
                rows.round_up(most_rows, replicas * count) * batches.rows_per_group, batches.layout.length
            )
            for count in range(1, most_rows // replicas + 1)
        }
        return step_cost.choose_accumulation(
            self.passes, shapes, execution, self.mesh.shape, device_bytes, self.task.couples_rows
        )


def _placeholder(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.broadcast_to(np.float32(0), leaf.shape)


def _apply_to_groups(
    network: TaskNetwork, params: Params, batch: Batch, keys: jax.Array | None
) -> tuple[jax.Array, readings.Readings]:
    """Runs a batch [groups, rows, length], with a key for each group. Its logits are [groups, examples, outputs]."""
    groups, height, _ = batch["input_ids"].shape
    by_row = {name: axes.constrain(batch[name].reshape(groups * height, -1), "batch") for name in rows.ARRAYS}
    row_keys = None if keys is None else dropout.fold(keys[:, None], np.arange(height)).reshape(-1)
    logits, of_encoder = readings.apply(network, params, by_row, row_keys)
    return logits.reshape(groups, -1, logits.shape[-1]), of_encoder
