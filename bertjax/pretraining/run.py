"""What `train` does: check, prepare, run the phases, export."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from bertjax import probing
from bertjax.data.corpus import store
from bertjax.data.sampling.tfrecords import Records
from bertjax.interop import families, huggingface
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters, wiring
from bertjax.objectives.base import Objective
from bertjax.pretraining import averaging, batches, branching, export, preparation, probes, recipe, suitability
from bertjax.pretraining.batches import Feed
from bertjax.pretraining.branching import BRANCH_STEP, Parent
from bertjax.pretraining.export import BestStep
from bertjax.pretraining.inputs import Inputs, open_inputs, suited_to_corpus
from bertjax.pretraining.phase_steps import PhaseSteps
from bertjax.pretraining.placement import Placement
from bertjax.pretraining.recipe import Recipe, Settings
from bertjax.probing.probe import Probe
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer
from bertjax.training import loop, sharding, trackers
from bertjax.training.workdir import Fingerprints, Workdir, check_shared, claim

_DATA_ORDER = "data_order"  # In config.json.
_WORTH_AN_EARLY_SCORE = 100  # Steps before the first usual one.

log = logging.getLogger(__name__)


def pretrain(settings: Settings, workdir_name: files.PathLike) -> None:
    """Begins, resumes or branches a run, and exports its model."""
    trackers.check(settings.run.trackers)
    run = _open(settings, Workdir(files.path(workdir_name)))
    with claim(workdir_name) as workdir:
        corpus = _fingerprint_corpus(run.inputs)
        workdir.check(run.config, run.fingerprints(corpus))
        if _is_finished(workdir, run.objective):
            log.info("This run is already finished; its model is in %s.", workdir.model)
            return

        tokenizer = run.inputs.tokenizer or _learned_tokenizer(run.inputs, corpus, run.parent)
        run = _resume_or_branch(run, workdir, run.fingerprints(corpus, tokenizer))
        make_step = functools.partial(run.placement.make_step, attention_record=workdir.path / "attention.json")
        steps = PhaseSteps(make_step, run.placement.mesh)
        once_tokenised = functools.partial(_compile_first_step, run, steps, workdir)
        feeds = batches.open_feeds(run.inputs, corpus, tokenizer, run.recipe, run.records, once_tokenised)
        _write_blueprint(run, workdir, tokenizer)
        if run.parent:
            run.parent.hand_over(workdir, run.recipe, run.objective.shapes(), run.placement.mesh)

        trained = _train(run, feeds, steps, tokenizer, workdir)
        hosts.first(lambda: export.save_models(trained, tokenizer, run.inputs, run.recipe, workdir))
        log.info("Finished. The model is in %s.", workdir.model)


@dataclasses.dataclass(frozen=True)
class _Run:
    """What is known of a run before any long work."""

    inputs: Inputs
    recipe: Recipe
    placement: Placement
    parent: Parent | None  # The run that it branches off, until it has a checkpoint of its own.
    records: Records | None  # If its corpus is ready-made TFRecords.
    of_models: Fingerprints  # Those of `init`, and of the objective's other models.
    probes: Mapping[str, Probe]

    @property
    def objective(self) -> Objective:
        return self.recipe.phases[-1].objective

    @property
    def config(self) -> dict[str, Any]:
        """The keys as config.json has them."""
        return {**self.inputs.settings.as_written, "model": dataclasses.asdict(self.inputs.model)}

    def with_stops(self, stops: Sequence[int]) -> "_Run":
        """Returns the run with its phases ending at these steps, as a branch's may have to."""
        length = None if self.records is None else self.records.length
        return dataclasses.replace(self, recipe=recipe.build(self.inputs.settings, self.inputs.model, length, stops))

    def fingerprints(self, corpus: Sequence[str] | None = None, learned: Tokenizer | None = None) -> Fingerprints:
        """Returns the fingerprint of each key that names files. One that is not known yet is None."""
        tokenizer = self.inputs.tokenizer or learned
        return {
            **self.of_models,
            "bert_config": "",  # Its contents are under model.*.
            "data.corpus": None if corpus is None else " ".join(corpus),
            "data.vocab": tokenizer.fingerprint if tokenizer else None,
        }


def _open(settings: Settings, workdir: Workdir) -> _Run:
    """Opens what the config names, and refuses whatever does not suit the corpus, the devices or the parent run."""
    parent = branching.find_parent(settings.resume_from, workdir)
    # A branch reads `init` and the vocabulary as its parent would if that were resumed.
    opened = open_inputs(settings, parent.workdir if parent else workdir, weights=True)
    if not (opened.settings.unset or opened.holds_records()):  # A mistake in the config need not wait for the corpus.
        Placement.here(settings.run, recipe.build(opened.settings, opened.model))

    inputs = suited_to_corpus(dataclasses.replace(opened, workdir=workdir), jax.device_count())
    records = Records(inputs.sources) if inputs.holds_records() else None
    phases = recipe.build(inputs.settings, inputs.model, None if records is None else records.length)
    suitability.check_known_corpus(inputs.settings, phases)
    placement = Placement.here(inputs.settings.run, phases)
    of_models = {**phases.phases[-1].objective.fingerprints(), "init": opened.start_fingerprint()}
    run = _Run(inputs, phases, placement, parent, records, of_models, probing.open_probes(settings.probes))
    probes.check(run.probes, phases)
    if problem := families.architecture_problem(run.objective.model):
        log.warning("The finished model will load in bertjax but not in transformers: %s", problem)
    inputs.check_corpus()
    if parent is None:
        return run
    parent.check(run.config, run.fingerprints())
    return run.with_stops(parent.stops_for(phases))


def _fingerprint_corpus(inputs: Inputs) -> list[str]:
    if hosts.count() > 1 and hosts.first(lambda: files.is_writable(inputs.store)):
        check_shared(inputs.store, "data.store")
    return store.fingerprints(inputs.store, inputs.sources)


def _resume_or_branch(run: _Run, workdir: Workdir, fingerprints: Fingerprints) -> _Run:
    """Takes up what the run's last start or its parent recorded, and writes config.json."""
    settings, parent = run.inputs.settings, run.parent
    earlier = parent.config if parent else hosts.first(lambda: _config_if_begun(workdir))
    if parent:
        parent.check(run.config, fingerprints)  # Again, now that the corpus and the vocabulary are known.
        if not settings.data.store:
            parent.hand_over_store(run.inputs.store)
    elif settings.resume_from:
        run = run.with_stops(earlier["phase_stops"])

    notes: dict[str, Any] = {"phase_stops": [phase.stop for phase in run.recipe.phases]}
    if (branch_step := parent.step if parent else earlier.get(BRANCH_STEP)) is not None:
        notes[BRANCH_STEP] = branch_step
    if run.records is None:
        notes[_DATA_ORDER] = batches.ORDER_VERSION
        _warn_of_another_order(earlier)
    workdir.record(run.config, fingerprints, notes)
    return run


def _write_blueprint(run: _Run, workdir: Workdir, tokenizer: Tokenizer) -> None:
    blueprint = run.inputs.continuing(Bundle(run.inputs.model, tokenizer, history=run.inputs.history))
    hosts.first(lambda: huggingface.save(blueprint, workdir.blueprint))


def _learned_tokenizer(inputs: Inputs, source_fingerprints: Sequence[str], parent: Parent | None) -> Tokenizer:
    """A branch never learns one. It has its parent's, whichever store that was learned into."""
    holder = parent.workdir if parent else inputs.workdir
    inherited = holder.kept_tokenizer() if inputs.settings.resume_from else None
    return inherited or preparation.learned_tokenizer(inputs, source_fingerprints)


def _config_if_begun(workdir: Workdir) -> Mapping[str, Any]:
    """The config.json of the run's last start, or nothing if that saved no step."""
    return (workdir.stored_config() or {}) if workdir.has_progress() else {}


def _warn_of_another_order(earlier: Mapping[str, Any]) -> None:
    """Warns if this run began under a release that ordered the data differently. The first release stored no order."""
    if earlier and earlier.get(_DATA_ORDER, 1) != batches.ORDER_VERSION and hosts.index() == 0:
        log.warning(
            "This run began under another release of bertjax. The order of the data has changed, so from here it "
            "reads other batches than it would have. The held-out text is the same."
        )


def _is_finished(workdir: Workdir, objective: Objective) -> bool:
    """Whether every model is there, whole. Otherwise the last checkpoint gives them again."""
    return hosts.first(lambda: all(huggingface.is_complete(workdir.path / name) for name in objective.folders))


def _compile_first_step(run: _Run, steps: PhaseSteps, workdir: Workdir) -> None:
    """Has a new run's first step compile while its rows are counted. A resumed run's phase is not yet known."""
    if not (run.parent or hosts.first(workdir.has_progress)):
        steps.compile_ahead(run.recipe.phases[0])


def _train(
    run: _Run, feeds: Sequence[Feed], steps: PhaseSteps, tokenizer: Tokenizer, workdir: Workdir
) -> export.Trained:
    """Takes the steps that are left, and returns the weights to export."""
    inputs, objective, placement, settings = run.inputs, run.objective, run.placement, run.inputs.settings
    metric = objective.judged_by if inputs.start and settings.keep_best else None
    best = BestStep(metric, workdir) if metric else None
    shapes = objective.shapes()
    count = parameters.count(shapes, inputs.model)
    log.info(f"Model: {count:,} parameters, {placement.execution.dtype} products. Mesh: {placement.describe_mesh()}.")
    eval_every, dtype = settings.run.eval_every, placement.scoring.dtype
    score_probes = probes.RunProbes(run.probes, tokenizer, run.recipe, eval_every, placement.mesh, dtype)

    def evaluation(feed: Feed) -> loop.Evaluate:
        held_out = placement.evaluation(feed)
        return lambda params: held_out(params) | score_probes(feed.phase.model, params)

    def begin(feed: Feed, done: int) -> loop.Work:
        work = placement.work(feed, steps.step(feed.phase), done, evaluation(feed))
        return dataclasses.replace(work, after_evaluation=best.record) if best else work

    averaged = settings.average.steps(settings.steps)
    kept = run.recipe.cooldown_starts() | set(averaged[:-1])
    stages = []
    for feed in feeds:
        log.info(placement.describe_phase(feed))
        # A GPU's compiler times candidates on the card, so it must not run beside training.
        prepare = None if placement.execution.platform == "gpu" else functools.partial(steps.compile_ahead, feed.phase)
        stages.append(loop.Stage(feed.phase.stop, functools.partial(begin, feed), feed.phase.step_flops(), prepare))
    first_masked = next(feed for feed in feeds if not feed.phase.is_detour)
    job = loop.Job(
        passes=objective.passes,
        mesh=placement.mesh,
        shapes=shapes,
        initial_params=functools.partial(_initial_params, inputs, objective),
        stages=stages,
        learning_rate=run.recipe.learning_rate,
        constants=objective.constants,
        evaluate_start=evaluation(first_masked) if inputs.start else None,
        early_evaluation=_early_step(settings),
        milestones=lambda step: kept | best.until(step) if best else kept,
        key_to_go_back="--config.resume_from",
    )
    params = sharding.fetch(loop.run(job, workdir, settings.run))
    if best and (step := best.to_export(job.last_step)) != job.last_step:
        return export.Trained(step, None)
    last = export.Trained(job.last_step, params)
    if len(averaged) == 1:
        return last
    return averaging.mean_if_better(last, averaged, objective, placement.evaluation(feeds[-1]), placement.mesh, workdir)


def _early_step(settings: Settings) -> int:
    """Returns a step soon after the start to evaluate at, so that a run that learns nothing shows it, or 0."""
    first_usual = min(settings.run.eval_every, settings.steps)
    return first_usual // 10 if first_usual >= _WORTH_AN_EARLY_SCORE else 0


def _initial_params(inputs: Inputs, objective: Objective) -> parameters.Params:
    params = objective.initial_params(inputs.start_params(), inputs.settings.run.seed)
    return wiring.wire(params, objective.model) if inputs.settings.wire_heads else params
