"""A pre-training config, checked once and turned into phases and a schedule."""

import dataclasses
import itertools

from ml_collections import ConfigDict

from bertjax.data.sampling import examples
from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.pipeline import RowRecipe
from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.training.optimizer import Optimizer, Schedule

MIN_LENGTH, MAX_LENGTH = 8, 32767


@dataclasses.dataclass(frozen=True)
class Phase:
    number: int  # From 1.
    start: int
    stop: int
    batch_size: int
    peak_rate: float
    schedule: Schedule
    rows: RowRecipe
    model: ModelConfig  # Phases differ at most in the rotary base.


@dataclasses.dataclass(frozen=True)
class Recipe:
    phases: list[Phase]
    optimizer: Optimizer
    schedule_per_phase: bool

    def token_slots(self) -> int:
        return sum((phase.stop - phase.start) * phase.batch_size * phase.rows.length for phase in self.phases)

    def learning_rate(self, step: int) -> float:
        """One schedule spans the whole run, and carries on across a boundary, unless each phase has its own."""
        phase = next(phase for phase in self.phases if step < phase.stop)
        if self.schedule_per_phase:
            return phase.peak_rate * phase.schedule(step - phase.start, phase.stop - phase.start)
        return phase.peak_rate * phase.schedule(step, self.phases[-1].stop)


def check_is_pretraining(config: ConfigDict) -> None:
    if "phases" not in config:
        raise UserError("This is a fine-tuning config. Run it with `bertjax finetune`.")


def from_config(config: ConfigDict, model: ModelConfig, records_length: int | None = None) -> Recipe:
    """Ready-made records have one length, so they make a single phase."""
    _check_objective(config, model)
    settings = list(config.phases)[: 1 if records_length else None]
    if not settings or not all(phase.share > 0 for phase in settings):
        raise UserError("A run needs at least one phase, and each phase a share above 0.")
    if config.steps < len(settings):
        raise UserError(f"steps={config.steps} is fewer than the {len(settings)} phases; each takes at least one step.")
    shares = list(itertools.accumulate(phase.share for phase in settings))
    phases: list[Phase] = []
    for index, phase in enumerate(settings):
        key, start = f"phases.{index}", phases[-1].stop if phases else 0
        stop = min(
            max(round(config.steps * shares[index] / shares[-1]), start + 1), config.steps - len(settings) + index + 1
        )
        length = records_length or phase.length
        model.check_length(length, "The records' length" if records_length else f"{key}.length")
        if not MIN_LENGTH <= length <= MAX_LENGTH:
            raise UserError(f"{key}.length={length} is outside the limits of {MIN_LENGTH} to {MAX_LENGTH}.")
        if phase.warmup is not None and not config.schedule_per_phase:
            raise UserError(f"{key}.warmup needs schedule_per_phase=True; otherwise one schedule spans the run.")
        masking = Masking(**config.masking.to_dict() | ({} if phase.mask_rate is None else {"rate": phase.mask_rate}))
        data = config.data
        phases.append(
            Phase(
                number=index + 1,
                start=start,
                stop=stop,
                batch_size=max(round(config.batch_size * phase.batch_scale), 1),
                peak_rate=config.learning_rate * phase.rate_scale,
                schedule=Schedule(
                    config.warmup if phase.warmup is None else phase.warmup, config.decay, config.cooldown
                ),
                rows=RowRecipe(
                    length,
                    None if model.causal else masking,
                    data.examples,
                    data.short_seq_prob,
                    data.pack,
                    config.next_sentence,
                ),
                model=dataclasses.replace(model, rope_theta=phase.rope_theta or model.rope_theta),
            )
        )
    return Recipe(phases, Optimizer(**config.optimizer), config.schedule_per_phase)


def _check_objective(config: ConfigDict, model: ModelConfig) -> None:
    data = config.data
    if data.examples not in examples.KINDS:
        raise UserError(f"data.examples={data.examples!r} is not one of {', '.join(examples.KINDS)}.")
    if config.next_sentence and (data.examples != "pairs" or model.causal):
        raise UserError("next_sentence=True needs data.examples=pairs and a model that is not causal. Set it to False.")
    if data.examples == "pairs" and model.type_vocab_size == 1:
        raise UserError("data.examples=pairs needs two token types, and model.type_vocab_size is 1.")
    if data.short_seq_prob > 1 or data.held_out > 0.5:
        raise UserError(
            f"data.short_seq_prob={data.short_seq_prob} may be up to 1, and data.held_out={data.held_out} up to 0.5."
        )
