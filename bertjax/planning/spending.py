"""What `plan` says about money and the corpus: a run's cost and epochs, and the run that it suggests instead.

The suggested run is the largest that makes sense for a budget and a corpus. It rests on two rules of thumb, not on
measurements.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.planning.costs import Plan
from bertjax.pretraining import recipe

MOST_EPOCHS = 40  # What BERT's paper reports.
FEWEST_TOKENS_PER_PARAMETER = 100  # The paper's recipe gives BERT-Large 127.
_HEAD_SIZE = 64
_SIGNIFICANT_DIGITS = 3  # Of a suggested number of steps.


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokens: float
    epoch_tokens: float  # How many tokens of the batches, with special tokens and padding, make one pass over it.
    is_measured: bool

    @classmethod
    def stated(cls, tokens: float) -> "Corpus":
        return cls(tokens, epoch_tokens=tokens, is_measured=False)


@dataclasses.dataclass(frozen=True)
class Option:
    """One size of model, trained for as long as the limits allow."""

    name: str
    plan: Plan
    limited_by: str  # "budget" or "corpus".
    changes: dict[str, int]  # The config keys that give it.

    @property
    def tokens_per_parameter(self) -> float:
        return self.plan.recipe.token_slots() / self.plan.parameters

    @property
    def is_well_trained(self) -> bool:
        return self.tokens_per_parameter >= FEWEST_TOKENS_PER_PARAMETER


class Survey(NamedTuple):
    options: list[Option]  # Smallest first.
    left_out: dict[str, str]  # Why each other size is none.


@dataclasses.dataclass(frozen=True)
class Bill:
    plan: Plan
    corpus: Corpus | None
    price: float | None  # Of one chip for one hour.
    budget: float | None  # Only with a price.
    suggests: bool  # Whether to look for the largest sensible run, which needs a budget or a corpus.

    def lines(self) -> Iterator[str]:
        if (cost := self._cost(self.plan)) is not None:
            yield f"Cost: an estimated {cost:,.2f}, at your price of {self.price:g} a chip-hour{self._verdict(cost)}"
        if self.corpus:
            yield f"Epochs: about {self._epochs(self.plan):,.1f}, over {self.corpus.tokens:,.0f} tokens"
        else:
            yield (
                "Epochs: unknown. Give the corpus's size with --tokens, or have `prepare` make its token store on this "
                "machine"
            )
        if self.suggests:
            yield from self._suggestion_lines()

    def assumptions(self) -> Iterator[str]:
        if self.price:
            yield "Only the chips are paid for: not storage, the network, or hosts that are billed apart."
        if self.corpus and not self.corpus.is_measured:
            yield "Every row is full of the corpus's tokens, with no padding or special tokens."
        if self.suggests and self.corpus:
            yield f"More than {MOST_EPOCHS} epochs, the number in BERT's paper, add little."
        if self.suggests and not self.corpus:
            yield "The corpus is large enough for any of these runs. Give its size with --tokens."
        if self.suggests and self.plan.is_from_scratch:
            yield f"A model should train on at least {FEWEST_TOKENS_PER_PARAMETER} tokens for each of its parameters."
            yield "The config's batch size and learning rate suit every size. A larger model may need a lower rate."

    def figures(self) -> dict[str, Any]:
        """Returns the figures that `--json` prints."""
        figures: dict[str, Any] = {"estimate": self._figures_of(self.plan)}
        if self.suggests and self._survey.options:
            best = best_option(self._survey.options)
            figures["suggestion"] = self._figures_of(best.plan) | {"config": best.changes}
        return figures

    @functools.cached_property
    def _survey(self) -> Survey:
        limits = Limits(
            chip_hours=self.budget / self.price if self.budget and self.price else None,
            epoch_tokens=self.corpus.epoch_tokens if self.corpus else None,
        )
        return survey_sizes(self.plan, limits)

    def _cost(self, plan: Plan) -> float | None:
        return plan.chip_hours * self.price if self.price else None

    def _epochs(self, plan: Plan) -> float | None:
        return plan.recipe.token_slots() / self.corpus.epoch_tokens if self.corpus else None

    def _figures_of(self, plan: Plan) -> dict[str, Any]:
        return {
            "parameters": plan.parameters,
            "steps": plan.settings.steps,
            "tokens": plan.recipe.token_slots(),
            "hours": plan.hours,
            "chip_hours": plan.chip_hours,
            "cost": self._cost(plan),
            "epochs": self._epochs(plan),
        }

    def _verdict(self, cost: float) -> str:
        if self.budget is None:
            return ""
        return f". That is {'within' if cost <= self.budget else 'over'} the budget of {self.budget:,.2f}"

    def _suggestion_lines(self) -> Iterator[str]:
        if not self._survey.options:
            yield "\nNo run is small enough: the budget or the corpus does not reach one step of each phase."
            return
        yield "\nThe longest run of each size, estimated:"
        yield from _aligned([self._cells(option) for option in self._survey.options])
        yield from (f"  {name} is left out. {reason}" for name, reason in self._survey.left_out.items())
        best = best_option(self._survey.options)
        yield f"\nThe largest sensible run: {best.name}, for {best.plan.settings.steps:,} steps. Add to the command:"
        yield "  " + " ".join(f"--config.{key}={value}" for key, value in best.changes.items())
        if not best.is_well_trained and self.plan.is_from_scratch:
            yield (
                f"Even that gets only {best.tokens_per_parameter:,.1f} tokens a parameter, as the {best.limited_by} is "
                "too small to train a model from the start. Consider continuing a released one: configs/continue.py."
            )

    def _cells(self, option: Option) -> dict[str, str]:
        """One row of the table, by the column's title."""
        plan = option.plan
        cells = {
            "Size": f"{option.name} ({plan.model.num_hidden_layers} x {plan.model.hidden_size})",
            "Parameters": f"{plan.parameters / 1e6:,.1f}M",
            "Steps": f"{plan.settings.steps:,}",
            "Tokens a parameter": f"{option.tokens_per_parameter:,.0f}",
            "Hours": f"{plan.hours:,.1f}",
        }
        if self.corpus:
            cells["Epochs"] = f"{self._epochs(plan):,.1f}"
        if self.price:
            cells["Cost"] = f"{self._cost(plan):,.2f}"
        return cells | {"Limit": option.limited_by}


class Size(NamedTuple):
    layers: int
    width: int


# The sizes at which BERT was released.
SIZES = {
    "Tiny": Size(2, 128),
    "Mini": Size(4, 256),
    "Small": Size(4, 512),
    "Medium": Size(8, 512),
    "Base": Size(12, 768),
    "Large": Size(24, 1024),
}


@dataclasses.dataclass(frozen=True)
class Limits:
    chip_hours: float | None  # What the budget buys.
    epoch_tokens: float | None  # How many tokens of the batches make one pass over the corpus.


def survey_sizes(plan: Plan, limits: Limits) -> Survey:
    """Tries the config's own model, and each usual size."""
    own = plan.model
    sizes: dict[str, Size | None] = {"as configured": None}
    if plan.is_from_scratch and not plan.settings.bert_config:
        sizes |= {name: size for name, size in SIZES.items() if size != Size(own.num_hidden_layers, own.hidden_size)}
    options, left_out = [], {}
    for name, size in sizes.items():
        try:
            option = _longest(name, plan, _resized(own, size) if size else own, limits)
        except UserError as error:  # The mesh or the objective rules this size out.
            left_out[name] = str(error)
            continue
        if option is None:
            left_out[name] = "The budget or the corpus does not reach one step of each phase."
        elif not option.plan.fits:
            left_out[name] = "It does not fit in memory."
        else:
            options.append(option)
    return Survey(sorted(options, key=lambda option: option.plan.parameters), left_out)


def best_option(found: Sequence[Option]) -> Option:
    """The largest that is well trained or, if none is, the one that comes nearest."""
    if well_trained := [option for option in found if option.is_well_trained]:
        return max(well_trained, key=lambda option: option.plan.parameters)
    return max(found, key=lambda option: option.tokens_per_parameter)


def _aligned(rows: list[dict[str, str]]) -> Iterator[str]:
    titles = {title: title for title in rows[0]}
    widths = {title: max(len(row[title]) for row in (titles, *rows)) for title in titles}
    for row in (titles, *rows):
        yield "  " + "  ".join(cell.rjust(widths[title]) for title, cell in row.items())


def _resized(model: ModelConfig, size: Size) -> ModelConfig:
    """The feed-forward layer keeps its ratio to the width, which differs between architectures."""
    return dataclasses.replace(
        model,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        num_attention_heads=size.width // _HEAD_SIZE,
        intermediate_size=model.intermediate_size * size.width // model.hidden_size,
    )


def _longest(name: str, plan: Plan, model: ModelConfig, limits: Limits) -> Option | None:
    """Returns the longest run within the limits, or None if they leave less than a step for each phase."""

    def with_steps(steps: int) -> Plan:
        settings = dataclasses.replace(plan.settings, steps=steps)
        return Plan.make(settings, model, recipe.build(settings, model), plan.machines, plan.mfu)

    def times_allowed(run: Plan) -> dict[str, float]:
        """How many times over each limit would allow this run."""
        times = {}
        if limits.chip_hours is not None:
            times["budget"] = limits.chip_hours / run.chip_hours
        if limits.epoch_tokens is not None:
            times["corpus"] = MOST_EPOCHS * limits.epoch_tokens / run.recipe.token_slots()
        return times

    # Phases get whole steps, so cost is in proportion to steps only in a long run, and the first guess may be too high.
    steps = 1_000_000
    run = with_steps(steps)
    while True:
        times = times_allowed(run)
        limited_by = min(times, key=times.__getitem__)
        steps = _rounded_down(steps * times[limited_by])
        if steps < len(plan.recipe.phases):
            return None
        run = with_steps(steps)
        if min(times_allowed(run).values()) >= 1:
            return Option(name, run, limited_by, _changes(plan.model, model) | {"steps": steps})


def _changes(before: ModelConfig, after: ModelConfig) -> dict[str, int]:
    old = dataclasses.asdict(before)
    return {f"model.{key}": value for key, value in dataclasses.asdict(after).items() if value != old[key]}


def _rounded_down(steps: float) -> int:
    whole = math.floor(steps)
    unit = 10 ** max(len(str(whole)) - _SIGNIFICANT_DIGITS, 0)
    return whole // unit * unit
