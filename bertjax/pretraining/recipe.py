"""A checked pre-training config, and the phases that follow from it once the model is known."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bertjax.data.corpus.layouts import Reading
from bertjax.data.corpus.sources import Selection
from bertjax.data.sampling.examples import PAIR_KINDS
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.model import wiring
from bertjax.model.config import Execution, ModelConfig
from bertjax.objectives.base import Companion, Objective
from bertjax.objectives.masked_lm import MaskedLM
from bertjax.text.tokenizer_kind import Casing
from bertjax.training import sharding, step_cost, stored
from bertjax.training.optimizer import Schedule
from bertjax.training.settings import ModelKeys, RunSettings

MIN_LENGTH, MAX_LENGTH = 8, 32767
_MOST_AVERAGED = 100


@dataclasses.dataclass(frozen=True)
class DataSettings:
    corpus: str
    reading: Reading
    selection: Selection
    store: str  # Empty for the workdir's own.

    vocab: str  # Empty to learn one.
    user_chose_vocab: bool  # Otherwise it is a shipped config's, and gives way to that of `init`.
    vocab_size: int
    tokenizer_kind: str  # Of a vocabulary that is learned.
    casing: Casing

    held_out: float
    score_repeats: bool
    eval_rows: int
    shuffle: bool
    parallel: bool


@dataclasses.dataclass(frozen=True)
class PhaseSettings:
    """With the run's values filled in where the phase has none of its own."""

    share: float
    batch_size: int
    peak_rate: float
    schedule: Schedule
    rows: RowRecipe
    rope_theta: float | None
    causal: bool  # Whether it reads left to right, in a model that will read both ways.
    weights: tuple[float, ...]  # Each source's share of the tokens, or none.


@dataclasses.dataclass(frozen=True)
class Average:
    """The `average.*` keys: the model is the mean of some checkpoints, spread over the last `span` of the steps."""

    checkpoints: int = 1
    span: float = 0.05

    def __post_init__(self) -> None:
        if not (1 <= self.checkpoints <= _MOST_AVERAGED and 0 < self.span < 1):
            raise UserError(
                f"average.checkpoints={self.checkpoints} must be from 1 to {_MOST_AVERAGED}, and "
                f"average.span={self.span} between 0 and 1."
            )

    def steps(self, last: int) -> list[int]:
        """Returns the steps that are averaged. They follow from the config alone, so that no restart changes them."""
        gap = max(round(self.span * last / max(self.checkpoints - 1, 1)), 1)
        return sorted(range(last, 0, -gap)[: self.checkpoints])


@dataclasses.dataclass(frozen=True)
class Settings:
    run: RunSettings
    data: DataSettings

    init: str
    bert_config: str
    resume_from: str
    model_keys: ModelKeys

    objective: type[Objective]
    objective_options: Mapping[str, Any]

    steps: int
    batch_size: int
    phases: tuple[PhaseSettings, ...]
    schedule_per_phase: bool

    as_written: Mapping[str, Any]  # All the keys as plain data, for the workdir's config.json.
    # Checks the config again, with these values of dotted keys.
    recheck: Callable[[Mapping[str, Any]], "Settings"] = dataclasses.field(compare=False, repr=False)
    unset: frozenset[str] = frozenset()  # Keys that the config leaves to be worked out. Until then they have stand-ins.
    keep_best: bool = False
    probes: tuple[str, ...] = ()
    average: Average = Average()
    has_begun: bool = False  # If so, its values are those that it began with, and none is to be worked out again.
    wire_heads: bool = False  # False too where the weights come from another model.
    chosen_by_user: frozenset[str] = frozenset()  # Dotted keys. The other values are a shipped config's.
    # By key, the models that the objective's keys name. Empty until `open_inputs` has opened them.
    companions: Mapping[str, Companion] = dataclasses.field(default_factory=dict)

    def with_keys(self, values: Mapping[str, Any]) -> "Settings":
        """Returns the settings of the same config with these keys set, as if it had been shipped with them."""
        return dataclasses.replace(self.recheck(values), companions=self.companions)


@dataclasses.dataclass(frozen=True)
class Phase:
    """Consecutive steps at one length."""

    number: int  # From 1.
    start: int  # Steps done before it.
    stop: int
    batch_size: int
    peak_rate: float
    schedule: Schedule
    objective: Objective
    weights: tuple[float, ...] = ()
    is_detour: bool = False  # Whether it reads left to right, in a model that will read both ways.

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> RowRecipe:
        return self.objective.rows

    @property
    def model(self) -> ModelConfig:
        """The network of this phase. Phases differ at most in the rotary base, and in reading left to right."""
        return self.objective.model

    @property
    def batch_shape(self) -> step_cost.BatchShape:
        predictions, _ = self.rows.shapes()["masked_ids"]
        return step_cost.BatchShape(self.batch_size, self.rows.length, predictions)

    def step_flops(self) -> float:
        """Returns the arithmetic of one step whose rows are all full."""
        length = self.rows.length
        predicted_share = self.rows.masking.rate if self.rows.masking else 1.0
        row = step_cost.Workload(tokens=length, token_pairs=length**2, predictions=predicted_share * length)
        return self.batch_size * step_cost.step_flops(self.objective.passes, row)

    def step_bytes(self, execution: Execution, mesh: Mapping[str, int], accumulation: int) -> float:
        """An estimate, for one device."""
        return step_cost.step_bytes(self.objective.passes, self.batch_shape, execution, mesh, accumulation)

    def accumulation(self, requested: int, execution: Execution, mesh: Mapping[str, int], device_bytes: float) -> int:
        """Checks that the mesh suits it. For a request of 0, returns the fewest micro-batches that should fit."""
        for one in self.objective.passes:
            _check_splits(one, mesh)
        name = "batch_size" if self.number == 1 else f"Phase {self.number}'s batch_size"
        sharding.check_batch(self.batch_size, mesh, requested or 1, name)
        if requested or self.objective.loss(execution).couples_rows:
            return requested or 1
        rows = self.batch_size // sharding.replicas(mesh)
        candidates = {count: self.batch_shape for count in range(1, rows + 1) if rows % count == 0}
        return step_cost.choose_accumulation(self.objective.passes, candidates, execution, mesh, device_bytes)


@dataclasses.dataclass(frozen=True)
class Recipe:
    phases: list[Phase]
    schedule_per_phase: bool

    def phase_at(self, step: int) -> Phase:
        """Returns the phase that took the run to `step`."""
        return next(phase for phase in self.phases if step <= phase.stop)

    def token_slots(self, steps: int | None = None) -> int:
        """Returns the tokens, padding included, in the batches of the first `steps`, or of all."""
        stop = self.phases[-1].stop if steps is None else steps
        return sum(
            max(min(phase.stop, stop) - phase.start, 0) * phase.batch_size * phase.rows.length for phase in self.phases
        )

    def learning_rate(self, step: int) -> float:
        """One schedule spans the whole run, and carries on across a boundary, unless each phase has its own."""
        phase = next(phase for phase in self.phases if step < phase.stop)
        if self.schedule_per_phase:
            return phase.peak_rate * phase.schedule(step - phase.start, phase.steps)
        return phase.peak_rate * phase.schedule(step, self.phases[-1].stop)

    def cooldown_starts(self) -> set[int]:
        """Returns the number of steps done when each cooldown begins. A run is best extended from there."""
        schedule = self.phases[0].schedule  # Phases differ only in their warm-up.
        if schedule.decay != "stable":
            return set()
        spans = [(0, self.phases[-1].stop)]
        if self.schedule_per_phase:
            spans = [(phase.start, phase.steps) for phase in self.phases]
        return {start + int((1 - schedule.cooldown) * steps + 1e-6) for start, steps in spans}


def build(
    settings: Settings, model: ModelConfig, records_length: int | None = None, stops: Sequence[int] = ()
) -> Recipe:
    """Returns the run's recipe. Ready-made TFRecords have one length, so they make a single phase.

    `stops` are the steps at which the phases end, if not as their shares say.
    """
    wanted = settings.phases[:1] if records_length else settings.phases
    if settings.steps < len(wanted):
        raise UserError(f"steps={settings.steps} is fewer than the {len(wanted)} phases; each takes at least one step.")
    if settings.wire_heads:
        wiring.check(model)
    _check_detours(settings, model, has_records=bool(records_length))
    stops = stops or stored.phase_stops([phase.share for phase in wanted], settings.steps)
    spans = [range(start, stop) for start, stop in itertools.pairwise([0, *stops])]
    falling = [span for phase, span in zip(wanted, spans, strict=True) if _has_falling_rate(phase)]

    built = []
    for index, (phase, span) in enumerate(zip(wanted, spans, strict=True)):
        rows = dataclasses.replace(phase.rows, length=records_length or phase.rows.length)
        own_model = dataclasses.replace(model, rope_theta=phase.rope_theta or model.rope_theta)
        is_detour = phase.causal and not model.causal
        if is_detour:
            own_model = dataclasses.replace(own_model, causal=True)
            examples = "documents" if rows.examples in PAIR_KINDS else rows.examples
            rows = dataclasses.replace(rows, examples=examples, next_sentence=False)
        elif _has_falling_rate(phase):
            rows = _with_falling_rate(rows, span, range(falling[0].start, falling[-1].stop))
        _check_rows(rows, model, key="The records' length" if records_length else f"phases.{index}.length")
        objective = settings.objective(own_model, rows, settings.objective_options, settings.companions)
        objective.check()
        _refuse_unused_keys(objective, settings)
        timing = (span.start, span.stop, phase.batch_size, phase.peak_rate, phase.schedule)
        built.append(Phase(index + 1, *timing, objective, phase.weights, is_detour))
    recipe = Recipe(built, settings.schedule_per_phase)
    _check_average(settings.average, recipe)
    return recipe


def _has_falling_rate(phase: PhaseSettings) -> bool:
    return bool(phase.rows.masking and phase.rows.masking.final_rate and not phase.causal)


def _with_falling_rate(rows: RowRecipe, steps: range, whole_fall: range) -> RowRecipe:
    """Returns a phase's rows with its part of the line from `masking.rate` to `masking.final_rate`."""
    assert rows.masking
    rate, final_rate = rows.masking.rate, rows.masking.final_rate
    fall = (rate - final_rate) / max(len(whole_fall) - 1, 1)
    first_rate = max(rate - fall * (steps.start - whole_fall.start), final_rate)
    return dataclasses.replace(rows, masking=dataclasses.replace(rows.masking, rate=first_rate, fall=fall))


def _check_detours(settings: Settings, model: ModelConfig, has_records: bool) -> None:
    """Refuses left-to-right phases, and a falling masking rate, in a run that cannot have them."""
    phases = settings.phases
    has_detour = any(phase.causal for phase in phases) and not model.causal
    if has_records and (has_detour or any(map(_has_falling_rate, phases))):
        raise UserError("TFRecords are masked already, so masking.final_rate and a causal phase need the text itself.")
    if has_detour and not issubclass(settings.objective, MaskedLM):
        raise UserError(f"A causal phase needs objective=masked_lm, and this run has {settings.objective.name}.")
    if has_detour and phases[-1].causal:
        raise UserError(
            f"phases.{len(phases) - 1}.causal is the last phase, so the model would never learn to read both ways. "
            "Put a phase of masked LM after it. For a left-to-right model, set model.causal=True instead."
        )


def _check_average(average: Average, recipe: Recipe) -> None:
    last = recipe.phases[-1]
    for step in average.steps(last.stop):
        if (phase := recipe.phase_at(step)).model != last.model:
            raise UserError(
                f"average.span={average.span} reaches back into phases.{phase.number - 1}, which reads left to right "
                "or has another rope_theta, so its weights do not mix with the last ones. Choose a smaller span."
            )


def _check_rows(rows: RowRecipe, model: ModelConfig, key: str) -> None:
    model.check_length(rows.length, key)
    if not MIN_LENGTH <= rows.length <= MAX_LENGTH:
        raise UserError(f"{key}={rows.length} is outside the limits of {MIN_LENGTH} to {MAX_LENGTH}.")
    if rows.examples in PAIR_KINDS and model.type_vocab_size == 1:
        raise UserError(f"data.examples={rows.examples} needs two token types, and model.type_vocab_size is 1.")


def _refuse_unused_keys(objective: Objective, settings: Settings) -> None:
    for pattern, reason in objective.unused_keys().items():
        for key in sorted(fnmatch.filter(settings.chosen_by_user, pattern)):
            raise UserError(f"{key} would have no effect: {reason}. Leave that key unset.")


def _check_splits(one: step_cost.Pass, mesh: Mapping[str, int]) -> None:
    """The mesh was made to suit the model. A generator or a teacher has sizes of its own."""
    for axis, key in (("model", "num_attention_heads"), ("model", "intermediate_size"), ("fsdp", "hidden_size")):
        size = getattr(one.model, key)
        if size % mesh[axis]:
            raise UserError(
                f"The {one.name} has {key}={size}, which does not split over mesh.{axis}={mesh[axis]}. "
                "Give those devices to mesh.data instead."
            )
