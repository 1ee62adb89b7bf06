"""What `plan` does: says whether a run fits a slice and what it will take, without a network or the corpus."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping

import jax
from ml_collections import ConfigDict

from bertjax.data.corpus import sources as corpus
from bertjax.errors import UserError
from bertjax.interop import hub, huggingface, loader
from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.planning import compiling, costs, slices
from bertjax.pretraining import preparation
from bertjax.pretraining import recipe as recipes
from bertjax.system import files
from bertjax.training import attention_choice, memory, sharding

_GIB = 2**30
_TOO_MUCH_TRAFFIC = 0.5  # Of the time that a step's arithmetic takes.

log = logging.getLogger(__name__)


def paths(config: ConfigDict) -> dict[str, list[str]]:
    """The files and names that a run reads or writes, by config key."""
    single = {"init": config.init, "data.store": config.data.store, "bert_config": config.bert_config}
    single["data.vocab"] = "" if config.init else config.data.vocab
    return {"data.corpus": corpus.names(config.data.corpus)} | {
        key: [name] * bool(name) for key, name in single.items()
    }


def plan(
    config: ConfigDict, tpu_name: str, workdir: str, mfu: float, compile_it: bool, say: Callable[[str], None]
) -> None:
    """Says the plan line by line. A run that cannot work on the slice ends in a `UserError`."""
    recipes.check_is_pretraining(config)
    corpus.required_names(config.data.corpus)
    attention_choice.check_name(config.attention)
    if not 0 < mfu <= 1:
        raise UserError(f"--mfu={mfu} is a share of the chips' peak, above 0 and up to 1.")
    tpu, model = slices.describe(tpu_name), _model(config)
    recipe = recipes.from_config(config, model)
    execution = Execution.on("tpu", config.precision, config.remat)
    try:
        mesh, found = _costs(config, recipe, execution, tpu, mfu)
    except UserError as error:
        raise UserError(f"{error}{_cheaper(config, recipe, execution, tpu, mfu)}") from None

    count = parameters.count(parameters.pretraining_shapes(model, config.next_sentence), model)
    say(f"Slice: {tpu.name}, {tpu.chips} chips, {tpu.device_count} devices of {tpu.device.memory / _GIB:.2f} GiB")
    say(f"Mesh: {', '.join(f'{axis}={size}' for axis, size in mesh.items())}")
    say(f"Model: {count:,} parameters, {execution.dtype} products{', rematerialised' * execution.remat}")
    if problem := huggingface.architecture_problem(model):
        log.warning("The finished model will load in bertjax but not in transformers: %s", problem)
    flops = hours = 0.0
    for phase, cost in zip(recipe.phases, found, strict=True):
        steps, rows = phase.stop - phase.start, phase.batch_size // sharding.replicas(mesh)
        flops, hours = flops + steps * cost.flops, hours + steps * cost.seconds / 3600
        say(
            f"\nPhase {phase.number}: {steps:,} steps of {phase.batch_size:,} rows of {phase.rows.length} tokens\n"
            f"  batch per device: {rows:,} rows, accumulation {cost.accumulation}\n"
            f"  a step, estimated: {cost.arithmetic * 1e3:,.1f} ms of arithmetic, "
            f"{cost.traffic * 1e3:,.1f} ms of gradient and optimizer traffic\n"
            f"  memory per device, estimated: {cost.memory / _GIB:.2f} of {tpu.device.memory / _GIB:.2f} GiB"
        )
        if compile_it:
            for line in _compile(config, recipe, phase, execution, tpu, mesh, cost.accumulation):
                say(line)
        elif cost.memory > tpu.device.memory:
            raise _does_not_fit(phase, execution, tpu, mesh, cost.accumulation)

    bound = ", bounded by traffic" * any(cost.traffic > cost.arithmetic for cost in found)
    say(
        f"\nIn all: {flops:.2e} FLOPs; an estimated {hours:,.1f} hours ({hours * tpu.chips:,.0f} chip-hours) "
        f"at {mfu:.0%} MFU{bound}\nEpochs: {_epochs(config, recipe, workdir)}"
    )
    if _is_too_large(recipe, found):
        log.warning(
            f"{tpu.name} is too large for this batch: with so few rows each, the chips spend much of a step moving "
            f"weights.{_cheaper(config, recipe, execution, tpu, mfu)}"
        )
    say(f"The run fits {tpu.name}.")


def _model(config: ConfigDict) -> ModelConfig:
    """As `train` resolves it, except that a model or vocabulary that is not on this machine is not fetched."""
    name = config.init or config.data.vocab
    if name and not files.is_remote(name):
        try:
            if not config.init:
                return preparation.resolve_model(config, None, len(loader.load_tokenizer(name)))
            return preparation.resolve_model(config, loader.load(name, weights=False).config, None)
        except hub.NotFetched:
            pass
    if config.init:
        log.warning("init=%s is not on this machine, so this plan is for the shape under model.* instead.", name)
    return preparation.resolve_model(config, None, None)


def _costs(
    config: ConfigDict, recipe: recipes.Recipe, execution: Execution, tpu: slices.Slice, mfu: float
) -> tuple[dict[str, int], list[costs.Cost]]:
    mesh = sharding.mesh_shape(config.mesh, tpu.device_count, recipe.phases[0].model)
    return mesh, [costs.estimate(phase, execution, tpu, mesh, config.accumulation, mfu) for phase in recipe.phases]


def _is_too_large(recipe: recipes.Recipe, found: list[costs.Cost]) -> bool:
    pairs = [(phase.stop - phase.start, cost) for phase, cost in zip(recipe.phases, found, strict=True)]
    return sum(steps * (cost.traffic - _TOO_MUCH_TRAFFIC * cost.arithmetic) for steps, cost in pairs) > 0


def _cheaper(config: ConfigDict, recipe: recipes.Recipe, execution: Execution, tpu: slices.Slice, mfu: float) -> str:
    for smaller in tpu.smaller():
        try:
            found = _costs(config, recipe, execution, smaller, mfu)[1]
        except UserError:
            continue
        if not _is_too_large(recipe, found) and all(cost.memory <= smaller.device.memory for cost in found):
            return f" {smaller.name} suits it and is cheaper; or use a larger batch, as configs/large_lamb.py does."
    return ""


def _compile(
    config: ConfigDict,
    recipe: recipes.Recipe,
    phase: recipes.Phase,
    execution: Execution,
    tpu: slices.Slice,
    mesh: Mapping[str, int],
    accumulation: int,
) -> Iterator[str]:
    # "auto" may end up with plain attention, which needs the most memory.
    execution = dataclasses.replace(execution, attention="plain" if config.attention == "auto" else config.attention)
    lowered = compiling.lower(phase, recipe.optimizer, execution, sharding.make_mesh(mesh, tpu.devices()), accumulation)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("The compiler says: %s", str(error).splitlines()[0])
        raise _does_not_fit(phase, execution, tpu, mesh, accumulation) from None
    used = compiling.memory(compiled) / _GIB
    yield f"  memory per device, compiled with {execution.attention} attention: {used:.2f} GiB"
    yield f"  collectives: {compiling.summarize(compiling.collectives(compiled))}"


def _does_not_fit(
    phase: recipes.Phase, execution: Execution, tpu: slices.Slice, mesh: Mapping[str, int], accumulation: int
) -> UserError:
    limit, remat = memory.HEADROOM * tpu.device.memory, dataclasses.replace(execution, remat=True)
    more = memory.accumulation(phase, execution, mesh, 0, tpu.device.memory)
    sharded = {**mesh, "data": 1, "fsdp": sharding.replicas(mesh)}
    most = phase.batch_size // sharding.replicas(mesh)
    options = {
        f"--config.accumulation={more} (0 chooses by itself)": more > accumulation
        and memory.estimate(phase, execution, mesh, more) <= limit,
        "--config.remat=True": not execution.remat and memory.estimate(phase, remat, mesh, accumulation) <= limit,
        "--config.mesh.fsdp=-1": mesh["data"] > 1 and memory.estimate(phase, execution, sharded, accumulation) <= limit,
    }
    ways = [way for way, works in options.items() if works]
    if not ways and memory.estimate(phase, remat, sharded, most) <= limit:
        ways = [f"--config.remat=True --config.mesh.fsdp=-1 --config.accumulation={most}"]
    advice = " or ".join(ways) or "a larger slice: accumulation, remat and sharding together are not enough"
    return UserError(f"Phase {phase.number} does not fit in the memory of {tpu.name}. Try {advice}.")


def _epochs(config: ConfigDict, recipe: recipes.Recipe, workdir: str) -> str:
    store = files.path(config.data.store or f"{workdir}/store")
    if not files.is_remote(store) and (store / "corpus.json").exists():
        report = files.read_json(store / "corpus.json")
        if [source["name"] for source in report["sources"]] == corpus.names(config.data.corpus):
            epochs = report["epochs"] * recipe.token_slots() / report["token_slots"]
            return f"about {epochs:,.1f}, over {report['tokens']:,} tokens"
    return "unknown until this corpus has a token store on this machine; `prepare` makes one, and reports them"
