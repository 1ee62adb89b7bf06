"""A fine-tuning run's part of the page: a sweep's trials, the scores, the confusion matrix and the worst mistakes."""

import collections
import heapq
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.errors import UserError
from bertjax.finetuning import scoring
from bertjax.finetuning.comparison import TITLES
from bertjax.finetuning.outputs import BASELINES, RESULTS, SUSPECTS, VERDICT, RecordedRun
from bertjax.reporting import runs
from bertjax.reporting.runs import Run
from bertjax.system import files, markup
from bertjax.system.markup import Html, tag
from bertjax.tasks import outcomes
from bertjax.tasks.outcomes import Confusion, Outcomes, Scores, bootstrap_intervals
from bertjax.tasks.task import Text

MISTAKES_SHOWN = 25
_LARGEST_MATRIX = 30  # Classes. With more, the commonest confusions are listed.
_LONGEST_TEXT = 600  # Characters.
_RIGHT, _WRONG = "0,114,178", "213,94,0"  # Red, green and blue.

log = logging.getLogger(__name__)


def section(run: Run, data_path: str | None) -> Iterator[Html]:
    yield tag("h2", run.name)
    if run.trials:
        yield from _sweep_section(run)
    results = {split: scores for split, scores in run.optional(RESULTS).items() if split != BASELINES}
    if not results:
        yield markup.note("Scores and mistakes will be here when the run has finished.")
        return
    yield from _baselines(run)
    if folds := run.config.get("folds"):
        method = "stayed frozen" if run.optional("best.json").get("step") == 0 else "was trained on every example"
        yield markup.note(f"The run was judged by cross-validation in {folds} folds, and its encoder {method}.")
    elif best := run.optional("best.json"):
        kept = f"The model is that of step {best['step']:,}, which had the best dev {best['metric']}."
        yield markup.note(f"{kept} So its dev scores are a little too high.")
    recorded = RecordedRun(run.path, run.config)
    try:
        data = recorded.splits(data_path)
        cases, outcomes = recorded.dev_outcomes(data)
    except UserError as error:
        reason = (
            f"The confusion matrix and the mistakes need the run's dev set and its predictions. {error} Run `report` "
            "from the folder that the run was started in, or say where the data now is with --data."
        )
        log.warning("%s: %s", run.name, reason)
        yield from _scores(results, intervals={})
        yield markup.note(reason)
        return

    # A release that scored in another way has stored a score that these intervals are not about.
    scores = outcomes.scores()
    intervals = bootstrap_intervals(outcomes)
    same = [name for name, stored in results["dev"].items() if np.isclose(scores.get(name, np.nan), stored)]
    yield from _scores(results, {name: intervals[name] for name in same})
    if left_out := len(data.cases["dev"]) - len(cases):
        yield markup.note(f"{left_out:,} dev example(s) repeat a training example, and are not scored.")
    if found := scoring.judge(recorded.task, data, scores):
        yield tag("p", found.sentence, css_class="note" if found.has_learned else "warning")
    yield from _by_class(outcomes)
    if confusion := outcomes.confusion():
        yield from _matrix(confusion) if len(confusion.labels) <= _LARGEST_MATRIX else _commonest(confusion)
    yield from _mistakes(cases, outcomes)
    yield from _suspects(run)


def _baselines(run: Run) -> Iterator[Html]:
    verdict, stored = run.optional(VERDICT), run.optional(RESULTS)
    if not verdict:
        return
    split, metric = verdict["split"], verdict["metric"]
    scores = {"this model": stored, **stored.get(BASELINES, {})}
    rows = [[TITLES.get(name, name), f"{found[split][metric]:.4f}"] for name, found in scores.items()]
    yield tag("h3", "Beside simpler methods")
    leads = verdict["leads"].values() if "leads" in verdict else [verdict["lead"]]  # A search model has two.
    yield tag("p", verdict["sentence"], css_class="warning" if any(high < 0 for _, high in leads) else "note")
    yield markup.table(("Method", f"{runs.metric_title(metric)} on {split}"), rows)


def _suspects(run: Run) -> Iterator[Html]:
    file = run.path / SUSPECTS
    found = [row for _, row in files.parse_json_lines(files.read_lines(file), str(file))] if file.exists() else []
    if not found:
        return
    rows = []
    for suspect in found[:MISTAKES_SHOWN]:
        case = Text(suspect["text"], suspect.get("text_pair"), suspect["label"], suspect["where"])
        where = tag("span", case.where, css_class="note")
        rows.append([_texts(case), suspect["label"], suspect["predicted"], f"{suspect['probability']:.3g}", where])
    yield tag("h3", "Training labels that look wrong")
    yield markup.note(
        f"Each was judged by a model that had not seen it, and that may itself be wrong. {SUSPECTS} has {len(found)}."
    )
    yield markup.table(("Text", "Label", "Predicted", "Probability", "Where"), rows)


def _scores(results: Mapping[str, Scores], intervals: Mapping[str, outcomes.Interval]) -> Iterator[Html]:
    names = dict.fromkeys(name for scores in results.values() for name in scores)

    def cell(split: str, name: str) -> str:
        if name not in results[split]:
            return ""
        score = tag("b", f"{results[split][name]:.4f}")
        if split != "dev" or name not in intervals:
            return score
        return markup.join([score, f" ({intervals[name].low:.3f} to {intervals[name].high:.3f})"])

    yield tag("h3", "Scores")
    rows = ([split, *(cell(split, name) for name in names)] for split in results)
    yield markup.table(("Split", *map(runs.metric_title, names)), rows)
    if intervals:
        yield markup.note(f"In brackets is a {outcomes.CONFIDENCE:.0%} bootstrap interval over the dev examples.")


def _by_class(outcomes: Outcomes) -> Iterator[Html]:
    rows = [
        [label, f"{own.precision:.3f}", f"{own.recall:.3f}", f"{own.f1:.3f}", f"{own.support:,}", f"{own.predicted:,}"]
        for label, own in outcomes.by_class().items()
    ]
    if rows:
        yield tag("h3", "Each class on dev")
        yield markup.table(("Class", "Precision", "Recall", "F1", "In the data", "Predicted"), rows)


def _matrix(confusion: Confusion) -> Iterator[Html]:
    rows = []
    for label, counts in zip(confusion.labels, confusion.counts, strict=True):
        cells = [tag("b", label)]
        for predicted, count in zip(confusion.labels, counts, strict=True):
            colour = _RIGHT if predicted == label else _WRONG
            depth = 0.6 * count / max(sum(counts), 1)
            cells.append(tag("span", f"{count:,}", css_class="count", style=f"background:rgba({colour},{depth:.2f})"))
        rows.append(cells)
    yield tag("h3", "Confusion matrix")
    yield markup.note("A row is a true class and a column a predicted one. A cell is as dark as its share of its row.")
    yield markup.table(("", *confusion.labels), rows)


def _commonest(confusion: Confusion) -> Iterator[Html]:
    pairs = (
        (count, label, predicted)
        for label, counts in zip(confusion.labels, confusion.counts, strict=True)
        for predicted, count in zip(confusion.labels, counts, strict=True)
        if count and predicted != label
    )
    rows = [[label, predicted, f"{count:,}"] for count, label, predicted in heapq.nlargest(MISTAKES_SHOWN, pairs)]
    yield tag("h3", "Commonest confusions")
    yield markup.table(("True class", "Predicted", "Examples"), rows)


def _mistakes(cases: Sequence[Any], outcomes: Outcomes) -> Iterator[Html]:
    mistakes = list(outcomes.mistakes())
    if not mistakes:
        return
    worst = heapq.nlargest(MISTAKES_SHOWN, mistakes, key=lambda mistake: mistake.size)
    rows = []
    for mistake in worst:
        case = cases[mistake.case]
        sides = [mistake.gold or "(none)", mistake.predicted or "(none)"]
        rows.append([_texts(case), *sides, f"{mistake.size:.3g}", tag("span", case.where, css_class="note")])
    yield tag("h3", "Most confident mistakes" if outcomes.mistake_size == "probability" else "Largest mistakes")
    yield markup.note(f"The worst {len(worst)} of {len(mistakes):,}. Look among them for wrong labels in the data.")
    yield markup.table(("Text", "True", "Predicted", outcomes.mistake_size.capitalize(), "Where"), rows)


def _texts(case: Any) -> Html:
    """What the model read: the fields of a case that come before its label."""
    lines = []
    for name in case._fields[: case._fields.index("label")]:
        value = getattr(case, name)
        if name == "words":
            value = " ".join(value)
        if isinstance(value, str) and name != "id":
            shortened = value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "\N{HORIZONTAL ELLIPSIS}"
            lines.append(tag("div", shortened))
    return markup.join(lines)


def _sweep_section(run: Run) -> Iterator[Html]:
    """Yields the table of trials. It is read from their own folders, so a sweep may still be running."""
    finished = {trial.name: results["dev"] for trial in run.trials if (results := trial.optional(RESULTS))}
    names = list(dict.fromkeys(name for scores in finished.values() for name in scores))
    rows = []
    for trial in run.trials:
        scores = finished.get(trial.name, {})
        cells = [f"{scores[name]:.4f}" if name in scores else "" for name in names]
        rows.append([tag("b", trial.name, style=f"color:{trial.colour}"), _state(run, trial), *cells])
    yield tag("h3", "Trials, with their dev scores")
    yield markup.table(("Trial", "State", *map(runs.metric_title, names)), rows)
    yield from _over_seeds(finished, names)
    yield tag("div", runs.draw_curves(run.trials, with_loop=False))
    if run.best_trial:
        yield markup.note(
            f"What follows is about {run.best_trial.name}. It was chosen by its dev {run.sweep['metric']}, so its dev "
            "scores are a little too high."
        )


def _state(run: Run, trial: Run) -> str:
    if trial is run.best_trial:
        return tag("b", "best")
    if diverged := trial.optional("diverged.json"):
        return f"diverged: {diverged['reason']}"
    return "finished" if trial.is_finished else "unfinished"


def _over_seeds(finished: Mapping[str, Scores], names: list[str]) -> Iterator[Html]:
    by_setting = collections.defaultdict(list)
    for trial_name, scores in finished.items():
        setting, _, _ = trial_name.rpartition("-seed")
        by_setting[setting].append(scores)
    rows = [
        [setting, str(len(seeds)), *(_spread([scores[name] for scores in seeds if name in scores]) for name in names)]
        for setting, seeds in by_setting.items()
        if len(seeds) > 1
    ]
    if rows:
        yield tag("h3", "Mean and standard deviation over seeds")
        yield markup.table(("Setting", "Seeds", *map(runs.metric_title, names)), rows)


def _spread(values: list[float]) -> str:
    """A trial from an earlier release lacks the newer metrics."""
    if len(values) < 2:
        return ""
    return f"{statistics.fmean(values):.4f} \N{PLUS-MINUS SIGN} {statistics.stdev(values):.4f}"
