"""The top of a pre-training run's report: is the model any good, and is the run worth going on with?"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bertjax import probing
from bertjax.errors import UserError
from bertjax.inference.model import Model
from bertjax.objectives.replaced_tokens import ReplacedTokens
from bertjax.pretraining import batches, probes
from bertjax.probing import bits
from bertjax.probing.probe import Probe
from bertjax.reporting import charts, forecast
from bertjax.reporting.runs import Line, Run, metric_title
from bertjax.system import markup
from bertjax.system.markup import Html, tag
from bertjax.tasks.outcomes import Compared, Interval, bootstrap_intervals
from bertjax.training.metrics import PLACE_KEYS

_LEVEL = 0.003  # A change in the loss below this share of it is none.
_LATELY = 0.25  # Of the steps.
# A loss above this share of the unigram loss shows no use of context, since a tenth of the targets are left to copy.
_BARELY = 0.9
_GREY = "#777777"

log = logging.getLogger(__name__)


class NamedModel(NamedTuple):
    name: str
    model: Model


class _Comparison(NamedTuple):
    """The run's model and the baseline, on the same cases."""

    metric: str
    own: float
    baseline: float
    change: Interval  # Of the first less the second.

    def verdict(self) -> str:
        if self.change.low <= 0 <= self.change.high:
            return "level with"
        return "ahead of" if (self.own < self.baseline) == (self.metric == bits.METRIC) else "behind"


def section(run: Run, baseline: NamedModel | None) -> Iterator[Html]:
    """Yields the verdict in a few sentences, and the curves that it rests on."""
    scored = [line for line in run.logged if line["split"] == "eval" and "loss" in line]
    metric = "masked_lm_loss" if scored and _has_words_to_guess(run, scored[-1]) else "loss"
    scored = [line for line in scored if line.get(metric) is not None]
    unigram = run.optional(batches.REPORT).get("unigram_loss") if metric == "masked_lm_loss" else None
    probed = _probe_lines(run)
    compared = _compare(run, baseline, probed) if baseline else {}

    yield tag("h2", f"Is {run.name} any good?")
    if run.config.get("objective") == ReplacedTokens.name:
        yield tag("p", tag("b", "Its loss cannot tell, since its task gets harder as its generator learns."))
    elif scored:
        yield tag("p", tag("b", _standing(scored, metric, unigram)), " ", _trend(run, scored, metric))
    else:
        yield tag("p", tag("b", "It has no held-out score to judge it by."))
    sentences = [_about_probe(split, lines) for split, lines in probed.items()]
    if baseline:
        sentences += [_about_baseline(split, comparison, baseline.name) for split, comparison in compared.items()]
    if sentences:
        yield tag("ul", *(tag("li", sentence) for sentence in sentences))
    if not (probed and baseline):
        yield markup.note("For more evidence, give the run some probes, and this report a --baseline.")

    levels = {} if unigram is None else {"guessing by frequency": unigram}
    if baseline and scored and "eval" in compared and metric == "masked_lm_loss":
        ratio = compared["eval"].baseline / compared["eval"].own
        levels["baseline, by bits a byte"] = scored[-1][metric] * ratio
    charts = [_chart(f"Held-out: {metric_title(metric)}", run, scored, metric, levels)]
    for split, lines in probed.items():
        levels = {"baseline": compared[split].baseline} if split in compared else {}
        key = _metric_of(lines[-1])
        charts.append(_chart(f"{split.removeprefix(probes.PREFIX)}: {metric_title(key)}", run, lines, key, levels))
    yield tag("div", *charts)


def _has_words_to_guess(run: Run, line: Line) -> bool:
    """Whether the masked-LM loss is the model's own, and not a generator's."""
    return "masked_lm_loss" in line and run.config.get("objective") != ReplacedTokens.name


def _standing(scored: Sequence[Line], metric: str, unigram: float | None) -> str:
    """Says where the last held-out loss stands, beside the starting model's and guessing by frequency."""
    first, last = scored[0], scored[-1]
    loss = f"Its held-out loss is {last[metric]:.2f} at step {last['step']:,}"
    if first["step"] == 0 and last is not first:
        change = "better" if last[metric] < first[metric] else "no better"
        return f"It is {change} on this text than the model that it started from. {loss}, and was {first[metric]:.2f}."
    if unigram is None or last["step"] == 0:
        return f"{loss}."
    if last[metric] > _BARELY * unigram:
        return f"It has learned little more than how common each piece is. {loss}, and that alone gives {unigram:.2f}."
    return f"It has learned to use context. {loss}, where guessing by frequency alone gives {unigram:.2f}."


def _trend(run: Run, scored: Sequence[Line], metric: str) -> str:
    """Says whether the run still gains, and what twice the tokens would probably give."""
    last = scored[-1]
    earlier = [line for line in scored if 0 < line["step"] <= (1 - _LATELY) * last["step"]]
    if not earlier:
        return "It is too early to say whether it still gains."
    change = last[metric] - earlier[-1][metric]
    since = f"since step {earlier[-1]['step']:,}"
    if change > _LEVEL * last[metric]:
        return f"It is getting worse: the loss has risen by {change:.2f} {since}. Add text, or lower the learning rate."
    if change > -_LEVEL * last[metric]:
        return f"It has stopped gaining: the loss has been level {since}. More steps of this recipe would add little."
    trend = f"It {'was still gaining at the end' if run.is_finished else 'still gains'}: {-change:.2f} {since}."
    estimate = forecast.at_twice_the_steps(run.logged, metric)
    if estimate is None:
        return f"{trend} There are too few held-out scores to estimate what more tokens would give."
    low, high = estimate
    return f"{trend} Twice the tokens would probably give {low:.2f} to {high:.2f}. That is an estimate from the curve."


def _probe_lines(run: Run) -> dict[str, list[Line]]:
    """Returns the lines of each probe that have a score, by its split."""
    found: dict[str, list[Line]] = {}
    for line in run.logged:
        if line["split"].startswith(probes.PREFIX) and line[_metric_of(line)] is not None:
            found.setdefault(line["split"], []).append(line)
    return found


def _metric_of(line: Line) -> str:
    return next(key for key in line if key not in PLACE_KEYS)


def _about_probe(split: str, lines: Sequence[Line]) -> str:
    first, last, metric = lines[0], lines[-1], _metric_of(lines[-1])
    sentence = f"On {split.removeprefix(probes.PREFIX)}: {metric_title(metric)} {last[metric]:.3f}"
    if first is last or metric not in first:
        return f"{sentence}."
    origin = "in the starting model" if first["step"] == 0 else f"at step {first['step']:,}"
    return f"{sentence}, from {first[metric]:.3f} {origin}."


def _about_baseline(split: str, comparison: _Comparison, name: str) -> str:
    where = "held-out text" if split == "eval" else split.removeprefix(probes.PREFIX)
    figures = f"{metric_title(comparison.metric)} {comparison.own:.3f} against {comparison.baseline:.3f}"
    sentence = f"On {where} it is {comparison.verdict()} {name}. {figures}."
    if split == "eval":
        sentence += " The text is as this run's tokenizer spells it, which favours this run."
    return sentence


def _compare(run: Run, baseline: NamedModel, probed: dict[str, list[Line]]) -> dict[str, _Comparison]:
    """Scores the run's latest weights and the baseline on the held-out text and on each probe, by split."""
    try:
        model = run.model
    except UserError as error:
        log.warning("%s cannot be compared with the baseline yet: %s", run.name, error)
        return {}
    compared = {}
    for split, probe in _probes_as_scored(run, probed):
        lacks_a_head = probe.needs_head and not all("masked_lm" in one.parts for one in (model, baseline.model))
        if lacks_a_head or (probe.metric == bits.METRIC and model.config.causal != baseline.model.config.causal):
            log.warning("The two models cannot be compared on %s, since they do not guess words alike.", split)
            continue
        both = Compared(probe.score(model), probe.score(baseline.model))
        scores, change = both.scores(), bootstrap_intervals(both)[f"{probe.metric}_change"]
        compared[split] = _Comparison(probe.metric, scores[probe.metric], scores[f"baseline_{probe.metric}"], change)
    if not compared:
        log.warning("%s has no held-out text or probe to score the baseline on. Use `bertjax evaluate`.", run.name)
    return compared


def _probes_as_scored(run: Run, probed: dict[str, list[Line]]) -> Iterator[tuple[str, Probe]]:
    """Yields the held-out text, and the sample of each probe that the run scored, if its file is still there."""
    if passages := [text for text in run.optional(batches.HELD_OUT).get("passages", ()) if text.strip()]:
        yield "eval", bits.BitsPerByte(passages)
    for path in map(str, run.config.get("probes", ())):
        try:
            ((name, probe),) = probing.open_probes([path]).items()
        except UserError as error:
            log.warning("%s", error)
            continue
        lines = probed.get(probes.PREFIX + name)
        yield probes.PREFIX + name, probe.sample(lines[-1][probes.SHARE]) if lines else probe


def _chart(title: str, run: Run, lines: Sequence[Line], metric: str, levels: dict[str, float]) -> Html:
    """Draws a score's curve, with a level line for each figure to compare it with."""
    points = [(line["step"], line[metric]) for line in lines if metric in line]
    if not points:
        return Html()
    if points[0][0] == 0:
        levels = {"the starting model": points[0][1]} | levels
    colours = [_GREY, *(colour for colour in charts.COLOURS if colour != run.colour)]
    own = charts.Curve(run.name, points, run.colour, dotted=True)
    flat = [
        dataclasses.replace(own, label=label, points=[(0, level), (points[-1][0], level)], colour=colour, dotted=False)
        for (label, level), colour in zip(levels.items(), colours, strict=False)
    ]
    return Html(charts.line_chart(title, [own, *flat], legend=True))
