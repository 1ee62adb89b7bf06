"""What `train` does: check, prepare, run the phases, export."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from bertjax.data.corpus import store
from bertjax.data.sampling.tfrecords import Records
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.objectives.base import MODEL, Objective
from bertjax.pretraining import feeds, history, preparation, recipe
from bertjax.pretraining.feeds import Feed
from bertjax.pretraining.inputs import Inputs, open_inputs
from bertjax.pretraining.placement import Placement
from bertjax.pretraining.recipe import Recipe
from bertjax.pretraining.settings import Settings
from bertjax.system import files, hosts
from bertjax.training import loop, sharding
from bertjax.training.workdir import Workdir, check_shared, claim

log = logging.getLogger(__name__)


def pretrain(settings: Settings, workdir_name: files.PathLike) -> None:
    inputs = open_inputs(settings, Workdir(files.path(workdir_name)), weights=True)
    settings = inputs.settings
    records = Records(inputs.sources) if inputs.holds_records() else None
    run_recipe = recipe.build(settings, inputs.model, None if records is None else records.length)
    objective = run_recipe.phases[-1].objective
    placement = Placement.here(settings.run, run_recipe)
    if problem := huggingface.architecture_problem(objective.model):
        log.warning("The finished model will load in bertjax but not in transformers: %s", problem)
    sources = inputs.sources
    fingerprints: dict[str, str | None] = {
        **objective.fingerprints(),
        "init": inputs.start_fingerprint(),
        "bert_config": "",  # Its contents are under model.*.
    }

    with claim(workdir_name) as workdir:
        if hosts.count() > 1 and hosts.first(lambda: files.is_writable(inputs.store)):
            check_shared(inputs.store, "data.store")
        source_fingerprints = store.fingerprints(inputs.store, sources)
        fingerprints["data.corpus"] = " ".join(source_fingerprints)
        fingerprints["data.vocab"] = inputs.tokenizer.fingerprint if inputs.tokenizer else None
        config = {**settings.as_written, "model": dataclasses.asdict(inputs.model)}
        workdir.check(config, fingerprints)
        if _is_finished(workdir, objective):
            log.info("This run is already finished; its model is in %s.", workdir.model)
            return

        tokenizer = inputs.tokenizer or preparation.learned_tokenizer(inputs, source_fingerprints)
        fingerprints["data.vocab"] = tokenizer.fingerprint
        workdir.record(config, fingerprints, notes={"phase_stops": [phase.stop for phase in run_recipe.phases]})
        if records is None:
            phase_feeds = feeds.from_text(inputs, source_fingerprints, tokenizer, run_recipe)
        else:
            phase_feeds = feeds.from_records(inputs, source_fingerprints, tokenizer, run_recipe, records)
        blueprint = inputs.continuing(Bundle(inputs.model, tokenizer, history=history.before(inputs)))
        hosts.first(lambda: huggingface.save(blueprint, workdir.blueprint))

        job = _job(inputs, run_recipe, placement, phase_feeds, workdir)
        params = sharding.fetch(loop.run(job, workdir, settings.run))
        hosts.first(lambda: _save(objective.export(params, tokenizer), inputs, run_recipe, workdir))
        log.info("Finished. The model is in %s.", workdir.model)


def _is_finished(workdir: Workdir, objective: Objective) -> bool:
    """Whether every model is there, whole. Otherwise the last checkpoint gives them again."""
    return hosts.first(lambda: all(huggingface.is_complete(workdir.path / name) for name in objective.folders))


def _job(
    inputs: Inputs, run_recipe: Recipe, placement: Placement, phase_feeds: Sequence[Feed], workdir: Workdir
) -> loop.Job:
    objective = run_recipe.phases[-1].objective
    shapes = objective.shapes()
    count = parameters.count(shapes, inputs.model)
    log.info(f"Model: {count:,} parameters, {placement.execution.dtype} products. Mesh: {placement.describe_mesh()}.")
    stages = []
    for feed in phase_feeds:
        log.info(placement.describe_phase(feed))
        begin = functools.partial(placement.work, feed, workdir.path / "attention.json")
        stages.append(loop.Stage(feed.phase.stop, begin, cost=feed.phase.step_flops()))
    return loop.Job(
        passes=objective.passes,
        mesh=placement.mesh,
        shapes=shapes,
        initial_params=lambda: objective.initial_params(inputs.start_params(), inputs.settings.run.seed),
        stages=stages,
        learning_rate=run_recipe.learning_rate,
        constants=objective.constants,
        evaluate_at_start=inputs.start is not None,
    )


def _save(models: dict[str, Bundle], inputs: Inputs, run_recipe: Recipe, workdir: Workdir) -> None:
    trained = history.after(inputs, run_recipe)
    for name in models.keys() - {MODEL}:
        huggingface.save(dataclasses.replace(models[name], history=trained), workdir.path / name)
    finished = dataclasses.replace(inputs.continuing(models[MODEL]), history=trained)
    huggingface.save(finished, workdir.model)  # Last, since it is the sign of the run's end.
