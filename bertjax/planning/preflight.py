"""What `plan` does: says whether a run fits its hardware and what it will take, without a network or the corpus."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

from bertjax.data.corpus import sources
from bertjax.errors import UserError
from bertjax.interop import families
from bertjax.model.config import Execution
from bertjax.planning import compiling, costs, spending
from bertjax.planning.costs import Plan
from bertjax.planning.machines import Machines, Slice
from bertjax.planning.spending import Corpus
from bertjax.pretraining import batches, inputs, recipe, suitability
from bertjax.pretraining.recipe import Phase, Settings
from bertjax.system import files
from bertjax.training import sharding, step_cost

_GIB = 2**30

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PlanRequest:
    """The flags of `plan`."""

    machines: Machines
    workdir: str
    mfu: float
    compile: bool = False
    price: float | None = None  # Of one chip for one hour.
    budget: float | None = None
    tokens: float | None = None  # In the corpus.

    def __post_init__(self) -> None:
        if not 0 < self.mfu <= 1:
            raise UserError(f"--mfu={self.mfu} is a share of the chips' peak, above 0 and up to 1.")
        for name in ("price", "budget", "tokens"):
            value = getattr(self, name)
            if value is not None and not 1e-9 < value < 1e18:
                raise UserError(f"--{name}={value:g} must be a number above 0, and below 1e18.")
        if self.budget is not None and self.price is None:
            raise UserError("--budget needs --price: what one chip costs you for one hour. bertjax knows no prices.")


def paths(settings: Settings) -> dict[str, list[str]]:
    """The files and names that a run reads or writes, by config key."""
    companions = settings.objective.companion_names(settings.objective_options)
    brings_vocabulary = settings.init or settings.objective_options.get("teacher")
    single = {
        "init": settings.init,
        "resume_from": settings.resume_from,
        "data.store": settings.data.store,
        "bert_config": settings.bert_config,
        "data.vocab": "" if brings_vocabulary else settings.data.vocab,
        **companions,
    }
    listed = {key: [name] if name else [] for key, name in single.items()}
    return {"data.corpus": sources.names(settings.data.corpus)} | listed


def plan(settings: Settings, request: PlanRequest, say: Callable[[str], None]) -> dict[str, Any]:
    """Says the plan line by line, and returns its main figures. A run that cannot work ends in a `UserError`."""
    machines = request.machines
    settings, model = inputs.resolve_without_fetching(settings)
    run_recipe = recipe.build(settings, model)
    if not (request.budget or request.tokens):
        suitability.check_known_corpus(settings, run_recipe)

    def plan_on(chosen: Machines) -> Plan:
        return Plan.make(settings, model, run_recipe, chosen, request.mfu)

    try:
        found = plan_on(machines)
    except UserError as error:
        raise UserError(f"{error}{_fewer_chips(plan_on, machines)}") from None

    say(_describe_setup(found))
    if problem := families.architecture_problem(model):
        log.warning("The finished model will load in bertjax but not in transformers: %s", problem)
    for phase, cost in zip(run_recipe.phases, found.phase_costs, strict=True):
        say(_describe_phase(found, phase, cost))
        if request.compile:
            for line in _compile(found, phase, cost):
                say(line)
        elif cost.memory > machines.device.memory:
            raise _does_not_fit(found, phase, cost.accumulation)

    say(_describe_total(found))
    corpus = Corpus.stated(request.tokens) if request.tokens else _stored_corpus(settings, request.workdir)
    bill = spending.Bill(found, corpus, request.price, request.budget, suggests=bool(request.budget or request.tokens))
    for line in bill.lines():
        say(line)
    say("\nAssumed, and not measured:")
    for assumption in [*_assumptions(found), *bill.assumptions()]:
        say(f"  {assumption}")
    if found.has_too_many_chips and machines.chips > 1:
        log.warning(
            f"{machines.name} is too large for this batch: with so few rows each, the chips spend much of a step "
            f"moving weights.{_fewer_chips(plan_on, machines)}"
        )
    say(f"\nThe run fits {machines.name}.")
    return bill.figures()


def _describe_setup(found: Plan) -> str:
    machines = found.machines
    each = f"of {machines.device.memory / _GIB:.2f} GiB"
    if isinstance(machines, Slice):
        hardware = f"Slice: {machines.name}, {machines.chips} chips, {machines.device_count} devices {each}"
    else:
        hardware = f"GPUs: {machines.name}, {machines.device_count} device(s) {each}"
    remat = ", rematerialised" if found.execution.remat else ""
    return (
        f"{hardware}\n"
        f"Mesh: {', '.join(f'{axis}={size}' for axis, size in found.mesh.items())}\n"
        f"Model: {found.parameters:,} parameters, {found.execution.dtype} products{remat}"
    )


def _describe_phase(found: Plan, phase: Phase, cost: costs.Cost) -> str:
    device_rows = phase.batch_size // sharding.replicas(found.mesh)
    return (
        f"\nPhase {phase.number}: {phase.steps:,} steps of {phase.batch_size:,} rows of {phase.rows.length} tokens\n"
        f"  batch per device: {device_rows:,} rows, accumulation {cost.accumulation}\n"
        f"  a step, estimated: {cost.arithmetic * 1e3:,.1f} ms of arithmetic, "
        f"{cost.traffic * 1e3:,.1f} ms of gradient and optimizer traffic\n"
        f"  memory per device, estimated: {cost.memory / _GIB:.2f} of {found.machines.device.memory / _GIB:.2f} GiB"
    )


def _describe_total(found: Plan) -> str:
    flops = found.total(lambda cost: cost.flops)
    bound = ", bounded by traffic" if any(cost.traffic > cost.arithmetic for cost in found.phase_costs) else ""
    return (
        f"\nIn all: {flops:.2e} FLOPs; an estimated {found.hours:,.1f} hours ({found.chip_hours:,.0f} chip-hours) "
        f"at an assumed {found.mfu:.0%} MFU{bound}"
    )


def _assumptions(found: Plan) -> list[str]:
    machines = found.machines
    peak = machines.device.flops * machines.device_count / machines.chips
    return [
        f"Each chip does {found.mfu:.0%} of its bfloat16 peak of {peak / 1e12:,.0f} TFLOP/s (--mfu). A small model "
        "gets less.",
        "No time goes on starting, tokenising, compiling, evaluating, or redoing steps after an interruption.",
        *machines.assumptions(),
    ]


def _fewer_chips(plan_on: Callable[[Machines], Plan], machines: Machines) -> str:
    for smaller in machines.smaller():
        try:
            found = plan_on(smaller)
        except UserError:
            continue
        if found.fits and not found.has_too_many_chips:
            return f" {smaller.name} suits it and is cheaper; or use a larger batch, as configs/large_lamb.py does."
    return ""


def _compile(found: Plan, phase: Phase, cost: costs.Cost) -> Iterator[str]:
    machines, execution, accumulation = found.machines, cost.execution, cost.accumulation
    mesh = sharding.make_mesh(found.mesh, machines.devices())
    lowered = compiling.lower(phase, found.settings.run.optimizer, execution, mesh, accumulation)
    try:
        compiled = compiling.compile_without_devices(lowered, machines.platform)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning("The compiler says: %s", str(error).splitlines()[0])
        raise _does_not_fit(found, phase, accumulation) from None
    used = compiling.memory(compiled)
    yield f"  memory per device, compiled with {execution.attention} attention: {used / _GIB:.2f} GiB"
    yield f"  collectives: {compiling.summarize(compiling.collectives(compiled))}"
    if used > machines.device.memory:  # Unlike a TPU's compiler, a GPU's does not refuse such a program.
        raise _does_not_fit(found, phase, accumulation)


def _does_not_fit(found: Plan, phase: Phase, accumulation: int) -> UserError:
    execution, mesh, device_bytes = found.execution, found.mesh, found.machines.device.memory
    with_remat = dataclasses.replace(execution, remat=True)
    with_fsdp = {**mesh, "data": 1, "fsdp": sharding.replicas(mesh)}
    automatic = phase.accumulation(0, execution, mesh, device_bytes)
    row_by_row = phase.batch_size // sharding.replicas(mesh)

    def fits(execution: Execution, mesh: dict[str, int], accumulation: int) -> bool:
        return phase.step_bytes(execution, mesh, accumulation) <= step_cost.HEADROOM * device_bytes

    ways = []
    if automatic > accumulation and fits(execution, mesh, automatic):
        ways.append(f"--config.accumulation={automatic} (0 chooses by itself)")
    if not execution.remat and fits(with_remat, mesh, accumulation):
        ways.append("--config.remat=True")
    if mesh["data"] > 1 and fits(execution, with_fsdp, accumulation):
        ways.append("--config.mesh.fsdp=-1")
    if not ways and fits(with_remat, with_fsdp, row_by_row):
        ways.append(f"--config.remat=True --config.mesh.fsdp=-1 --config.accumulation={row_by_row}")
    advice = " or ".join(ways) or "more chips: accumulation, remat and sharding together are not enough"
    return UserError(f"Phase {phase.number} does not fit in the memory of {found.machines.name}. Try {advice}.")


def _stored_corpus(settings: Settings, workdir: str) -> Corpus | None:
    file = files.path(settings.data.store or f"{workdir}/store") / batches.REPORT
    if files.is_remote(file) or not file.exists():
        return None
    report = files.read_json(file)
    if [source["name"] for source in report["sources"]] != sources.names(settings.data.corpus):
        return None
    return Corpus(report["tokens"], epoch_tokens=report["token_slots"] / report["epochs"], is_measured=True)
