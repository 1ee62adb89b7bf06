"""What `train` does: check, prepare, run the phases, export."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bertjax import config as configs
from bertjax.data.corpus import store
from bertjax.data.sampling import pipeline
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.tfrecords import Records
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import Execution
from bertjax.model.parameters import Params
from bertjax.objectives import masked_lm
from bertjax.pretraining import preparation
from bertjax.pretraining import recipe as recipes
from bertjax.system import files, hardware, hosts
from bertjax.text.tokenizer import Tokenizer
from bertjax.training import attention_choice, evaluation, loop, memory, sharding, step
from bertjax.training.workdir import Workdir, check_shared, claim

_FEWEST_EVAL_ROWS = 128

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Feed:
    """One phase's data."""

    batches: Callable[[int, np.ndarray], Iterator[Rows]]  # (steps done in the run, this host's rows)
    held_out: Callable[[], dict[str, Rows]]
    contents: str


def pretrain(config: ConfigDict, workdir_name: str) -> None:
    inputs = preparation.open_inputs(config, files.path(workdir_name), weights=True)
    records = Records(inputs.sources) if inputs.holds_records() else None
    recipe = recipes.from_config(config, inputs.model, None if records is None else records.length)

    attention_choice.check_name(config.attention)
    mesh = sharding.make_mesh(sharding.mesh_shape(config.mesh, jax.device_count(), inputs.model))
    device = mesh.local_devices[0]
    execution = Execution.on(device.platform, config.precision, config.remat)
    limit = min(hosts.each(lambda: hardware.memory(device)))
    accumulations = [
        memory.accumulation(phase, execution, mesh.shape, config.accumulation, limit) for phase in recipe.phases
    ]
    final_model = recipe.phases[-1].model
    if problem := huggingface.architecture_problem(final_model):
        log.warning("The finished model will load in bertjax but not in transformers: %s", problem)
    sources = inputs.sources

    with claim(workdir_name) as workdir:
        if hosts.count() > 1:
            check_shared(inputs.store, "data.store")
        settings = configs.as_dict(config) | {"model": dataclasses.asdict(inputs.model)}
        prints = store.fingerprints(inputs.store, sources)
        fingerprints = {
            "data.corpus": " ".join(prints),
            "data.vocab": inputs.tokenizer.fingerprint if inputs.tokenizer else None,
            "init": parameters.checksum(inputs.init.params) if inputs.init else "",
            "bert_config": "",  # Its contents are under model.*.
        }
        workdir.check(settings, fingerprints)
        if workdir.is_finished():
            log.info("This run is already finished; its model is in %s.", workdir.model)
            return
        tokenizer = inputs.tokenizer or preparation.learned_tokenizer(config, inputs, prints)
        workdir.record(settings, fingerprints | {"data.vocab": tokenizer.fingerprint})
        if records is not None:
            records.index(inputs.store / f"records-{'-'.join(prints)[:64]}-{tokenizer.fingerprint}", len(tokenizer))
            feeds = [_records_feed(config, recipe.phases[0], records)]
        else:
            feeds = _text_feeds(config, inputs, prints, tokenizer, recipe, workdir)
        hosts.first(lambda: huggingface.save(Bundle(inputs.model, tokenizer), workdir.blueprint))

        shapes = parameters.pretraining_shapes(inputs.model, config.next_sentence)
        log.info(
            f"Model: {parameters.count(shapes, inputs.model):,} parameters, {execution.dtype} products. "
            f"Mesh: {', '.join(f'{axis}={size}' for axis, size in mesh.shape.items())} on {mesh.size} x "
            f"{device.device_kind}, {hosts.count()} host(s)."
        )
        phases = []
        for phase, feed, accumulation in zip(recipe.phases, feeds, accumulations, strict=True):
            log.info(_describe(phase, feed, mesh, accumulation))
            begin = functools.partial(_begin, config, recipe, phase, feed, accumulation, mesh, workdir)
            length = phase.rows.length
            cost = phase.batch_size * phase.model.training_flops(length, length**2, 0.15 * length)
            phases.append(loop.Stage(phase.stop, begin, cost))
        initial = functools.partial(
            parameters.start_from, inputs.init.params if inputs.init else None, shapes, inputs.model, config.seed
        )
        job = loop.Job(
            inputs.model, mesh, shapes, initial, phases, recipe.learning_rate, evaluate_at_start=bool(inputs.init)
        )
        params = parameters.resize_vocabulary(sharding.fetch(loop.run(job, workdir, config)), inputs.model.vocab_size)
        hosts.first(lambda: huggingface.save(Bundle(final_model, tokenizer, params), workdir.model))
        log.info("Finished. The model is in %s.", workdir.model)


def _begin(
    config: ConfigDict,
    recipe: recipes.Recipe,
    phase: recipes.Phase,
    feed: Feed,
    accumulation: int,
    mesh: Mesh,
    workdir: Workdir,
    done: int,
) -> loop.Work:
    rows, length = phase.batch_size // accumulation, phase.rows.length
    plain = Execution.on(mesh.local_devices[0].platform, config.precision, config.remat)
    attention = attention_choice.choose(
        config.attention, phase.model, plain, mesh, rows, length, workdir.path / "attention.json"
    )
    loss = masked_lm.make_loss(phase.model, dataclasses.replace(plain, attention=attention))
    batches = feed.batches(done, sharding.local_rows(mesh, phase.batch_size))
    held_out = feed.held_out()

    def evaluate(params: Params) -> dict[str, dict[str, float]]:
        plain_loss = masked_lm.make_loss(phase.model, plain)
        return {split: evaluation.evaluate(plain_loss, params, data, mesh, rows) for split, data in held_out.items()}

    return loop.Work(
        step.make_step(loss, recipe.optimizer, mesh, plain.dtype, accumulation),
        (sharding.put_local_rows(batch, mesh) for batch in batches),
        evaluate,
    )


def _text_feeds(
    config: ConfigDict,
    inputs: preparation.Inputs,
    prints: list[str],
    tokenizer: Tokenizer,
    recipe: recipes.Recipe,
    workdir: Workdir,
) -> list[Feed]:
    parts, pipelines = preparation.open_pipelines(config, inputs, prints, tokenizer, recipe, workdir.path)
    # A trial of a few steps should not spend longer on evaluation than on training.
    most = min(config.data.eval_rows, max(config.steps * config.batch_size, _FEWEST_EVAL_ROWS))
    usual = min(pipeline.EVAL_LENGTH, inputs.model.max_position_embeddings)

    def feed(phase: recipes.Phase, source: pipeline.Pipeline) -> Feed:
        lengths = {"eval": usual} | (
            {f"eval_{phase.rows.length}": phase.rows.length} if phase.rows.length > usual else {}
        )
        return Feed(
            lambda done, rows: source.batches(done - phase.start, phase.stop - phase.start, rows, config.data.parallel),
            lambda: {
                split: pipeline.evaluation_rows(parts, tokenizer, phase.rows, length, math.ceil(most * usual / length))
                for split, length in lengths.items()
                if parts.held_out
            },
            f"{'packed with about' if phase.rows.per_row > 1 else 'holding'} "
            f"{round(source.per_row.examples * phase.batch_size):,} examples, {source.per_row.fill:.1%} full",
        )

    return [feed(*pair) for pair in zip(recipe.phases, pipelines, strict=True)]


def _records_feed(config: ConfigDict, phase: recipes.Phase, records: Records) -> Feed:
    seed = config.seed if config.data.shuffle else None
    return Feed(
        lambda done, rows: records.batches(done, phase.stop, phase.batch_size, rows, seed, config.next_sentence),
        dict,
        f"from {len(records):,} ready-made records ({phase.stop * phase.batch_size / len(records):,.2f} epochs, "
        f"{'shuffled' if config.data.shuffle else 'in order'}, nothing held out)",
    )


def _describe(phase: recipes.Phase, feed: Feed, mesh: Mesh, accumulation: int) -> str:
    return (
        f"Phase {phase.number}: steps {phase.start + 1:,} to {phase.stop:,}. A step is {phase.batch_size:,} rows of "
        f"{phase.rows.length} tokens {feed.contents}; "
        f"{len(sharding.local_rows(mesh, phase.batch_size)):,} rows a host, "
        f"{phase.batch_size // sharding.replicas(mesh.shape):,} a device, in {accumulation} micro-batch(es)."
    )
