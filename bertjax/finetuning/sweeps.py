"""The paper's protocol: a grid of trials with the best chosen on dev, and that for each of GLUE's tasks."""

import collections
import dataclasses
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.errors import Diverged, UserError
from bertjax.finetuning import outputs, preparation, publishing, scoring, settings, unset_keys
from bertjax.finetuning import run as one_trial
from bertjax.finetuning.outputs import RESULTS, Outputs, Results
from bertjax.finetuning.preparation import TrialInputs
from bertjax.finetuning.settings import TRIALS, Glue, Sweep, Trial
from bertjax.interop import huggingface
from bertjax.system import files, hosts
from bertjax.tasks import splits
from bertjax.training import trackers, workdir

_DIVERGED = "diverged.json"  # In a trial's workdir, so that a sweep that is run again does not repeat the failure.
_VARIED = ("learning_rate", "batch_size", "epochs", "seed")

log = logging.getLogger(__name__)


class _AllDiverged(UserError):
    """A sweep has no model to offer."""


class _Column(NamedTuple):
    """Of GLUE's table."""

    title: str
    metric: str


def run(plan: Sweep | Glue, folder: files.PathLike) -> None:
    plan = settings.as_the_first_release_began_it(plan, files.path(folder))
    if isinstance(plan, Glue):
        _glue(plan, folder)
        return
    _sweep(plan, folder)


def summarise_seeds(trials: Sequence[Trial], results: Mapping[str, Results]) -> dict[str, dict[str, Any]]:
    """Returns, for each setting that two or more seeds finished, their number and the spread of each split's metrics.

    `results` are by trial name, and leave out the trials that diverged.
    """
    by_setting = collections.defaultdict(list)
    for trial in trials:
        by_setting[trial.setting].append(results.get(trial.name))
    summary = {}
    for setting, outcomes in by_setting.items():
        runs = [outcome for outcome in outcomes if outcome is not None]
        if len(runs) < 2:
            continue
        by_split = {
            split: {metric: _spread([run[split][metric] for run in runs]) for metric in scores}
            for split, scores in runs[0].items()
        }
        summary[setting] = {"seeds": len(runs), "diverged": len(outcomes) - len(runs), **by_split}
    return summary


def _sweep(sweep: Sweep, folder: files.PathLike) -> Results:
    """Runs each trial in trials/, unless it is the only one, and copies the best one's outputs up."""
    trackers.check(sweep.trials[0].run.trackers)
    sweep, inputs = preparation.prepare(sweep, folder)
    # The grid is no part of a trial, so that it may grow or shrink around the finished ones.
    trials = [_forgetting(trial, "sweep") for trial in sweep.trials]
    if len(trials) == 1 and not hosts.first((files.path(folder) / TRIALS).exists):
        results = one_trial.run(inputs, trials[0], folder)
    else:
        with workdir.claim(folder) as place:
            results = _best_of(trials, inputs, place)
    for split, scores in results.items():
        log.info("%s: %s", split, _listed(scores))
    _, others = hosts.first(lambda: outputs.read_results(files.path(folder)))
    for method, by_split in others.items():
        for split, scores in by_split.items():
            log.info("%s, %s: %s", split, method, _listed(scores))
    inputs.spec.task.review_scores(results["dev"], {method: found.get("dev", {}) for method, found in others.items()})
    _give_verdict(sweep, inputs, results, folder)
    file = files.path(folder) / outputs.VERDICT
    verdict: Any = hosts.first(lambda: files.read_json(file) if file.exists() else {})
    if verdict.get("worse_than_start") and sweep.must_learn:
        raise UserError(f"{verdict['sentence']} The trained one is in {folder}, to look into.")
    if verdict:
        log.log(logging.WARNING if verdict.get("worse_than_start") else logging.INFO, "%s", verdict["sentence"])
    return results


def _best_of(trials: Sequence[Trial], inputs: TrialInputs, place: workdir.Workdir) -> Results:
    """Runs the trials, and publishes the best of them and of those that the workdir has from earlier grids."""
    inputs.spec.chosen_metric(inputs.data.labels)
    # The metric is no part of a trial either, unless it chooses the step that the trial keeps.
    trials = [trial if trial.keep_best else _forgetting(trial, "task.metric") for trial in trials]
    hosts.first(lambda: _refuse_single_run(place))
    place.record(_forgetting(trials[0], *_VARIED).recorded, inputs.fingerprints)
    trials += _from_earlier_grids(trials, inputs, place)
    results, failures = {}, {}
    for number, trial in enumerate(trials, 1):
        log.info("Run %d of %d: %s", number, len(trials), trial.name)
        outcome = _attempt(inputs, trial, place.path / TRIALS / trial.name)
        if isinstance(outcome, str):
            log.warning("%s diverged, and is left out. %s.", trial.name, outcome)
            failures[trial.name] = outcome
        else:
            results[trial.name] = outcome

    published = hosts.first(lambda: _published(inputs, place))
    candidates = published | results  # Of equal scores the first stands, so a tie changes no model.
    metric = _metric(inputs, candidates)
    best = max(candidates, key=lambda name: candidates[name]["dev"][metric], default=None)
    summary: dict[str, Any] = {"metric": metric, "best": best, "trials": results | candidates, "failed": failures}
    if over_seeds := summarise_seeds(trials, results):
        summary["over_seeds"] = over_seeds
        _log_seeds(over_seeds, metric)
    if best in results:
        chosen = Outputs(place.path / TRIALS / best, inputs.spec, inputs.data)
        hosts.first(lambda: publishing.publish(chosen, place, summary))
    else:
        hosts.first(lambda: files.write_json(place.path / publishing.SUMMARY, summary))
    if best is None:
        raise _AllDiverged(f"Every trial in {place.path} diverged. Add lower rates to sweep.learning_rates.")
    tied = [name for name in candidates if candidates[name]["dev"][metric] == candidates[best]["dev"][metric]]
    log.info(
        "The best dev %s is that of %s%s.", metric, best, f", the first of {len(tied)} that tie" if tied[1:] else ""
    )
    return candidates[best]


def _from_earlier_grids(trials: Sequence[Trial], inputs: TrialInputs, place: workdir.Workdir) -> Iterator[Trial]:
    """The workdir's other finished trials, which differ from these only in the keys that a sweep varies."""
    template = trials[0]
    shared = _forgetting(template, *_VARIED).recorded

    def varied_values() -> dict[str, dict[str, Any]]:
        found = {}
        for run in place.begun_runs():
            stored = run.stored_config() or {}
            is_alike = not workdir.differences(stored, shared, inputs.fingerprints)
            if run.path != place.path and is_alike and huggingface.is_complete(run.model):
                found[run.path.name] = {key: stored[key] for key in _VARIED}
        return found

    names = {trial.name for trial in trials}
    for name, values in hosts.first(varied_values).items():
        recorded = {**template.recorded, **values}
        run = dataclasses.replace(template.run, seed=values.pop("seed"))
        trial = dataclasses.replace(template, **values, run=run, recorded=recorded)
        if trial.name == name and name not in names:
            yield trial


def _published(inputs: TrialInputs, place: workdir.Workdir) -> dict[str, Results]:
    """The results of the model that is copied up now, by its trial's name. That trial may since have been deleted."""
    summary = publishing.stored_summary(place)
    best = summary.get("best")
    if best is None or not huggingface.is_complete(place.model):
        return {}
    is_deleted = not huggingface.is_complete(workdir.Workdir(place.path / TRIALS / best).model)
    if is_deleted and (fault := Outputs(place.path, inputs.spec, inputs.data).fault()):
        raise UserError(
            f"{place.path} has the model of {best}, but {fault}, and that trial's folder is gone. Score the model with "
            f"`bertjax evaluate`, or delete {place.model} to have the best of the other trials."
        )
    return {best: summary["trials"][best]}


def _metric(inputs: TrialInputs, results: Mapping[str, Results]) -> str:
    spec, data = inputs.spec, inputs.data
    preferred = spec.task.preferred_metric(data.cases["train"], data.labels)
    if not spec.metric and all(preferred in found["dev"] for found in results.values()):
        return preferred
    metric = spec.chosen_metric(data.labels)
    if lacking := [name for name, found in results.items() if metric not in found["dev"]]:
        raise UserError(f"An earlier release scored {lacking[0]} without {metric}. Choose another task.metric.")
    return metric


def _give_verdict(sweep: Sweep, inputs: TrialInputs, results: Results, folder: files.PathLike) -> None:
    found = scoring.judge(inputs.spec.task, inputs.data, results["dev"])
    if found is None:
        return
    if found.has_learned:
        log.info("%s", found.sentence)
        return
    rate = unset_keys.suitable_rate(inputs.spec, inputs.start.model, inputs.data.labels)
    is_tried = any(trial.learning_rate == rate for trial in sweep.trials)
    cures = "more examples, more epochs or a larger model" if is_tried else f"--config.learning_rate={rate:g}"
    message = f"{found.sentence} Check the columns and the labels, and try {cures} in another --workdir."
    if found.is_sure and sweep.must_learn:
        raise UserError(f"{message} The model and its predictions are in {folder}, to look into.")
    log.warning("%s", message)


def _forgetting(trial: Trial, *keys: str) -> Trial:
    """The trial, without these keys among those that tell it from another."""

    def without(section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {
            name: without(value, f"{prefix}{name}.") if isinstance(value, Mapping) else value
            for name, value in section.items()
            if prefix + name not in keys
        }

    return dataclasses.replace(trial, recorded=without(trial.recorded, ""))


def _refuse_single_run(place: workdir.Workdir) -> None:
    has_progress = place.model.exists() or (place.checkpoints.exists() and any(place.checkpoints.iterdir()))
    if place.blueprint.exists() and has_progress:
        raise UserError(
            f"{place.path} holds a single run, whose model a sweep would replace. Choose another --workdir. To keep "
            f"that run as one of the trials, move it to {TRIALS}/rateR-batchB-epochsE-seedS there."
        )


def _attempt(inputs: TrialInputs, trial: Trial, folder: files.Path) -> Results | str:
    """A trial's results, or else how it diverged. Any other error would meet the other trials too, so it is raised."""
    marker = folder / _DIVERGED
    identity = {"config": trial.recorded, "fingerprints": inputs.fingerprints}
    earlier = hosts.first(lambda: files.read_json(marker) if marker.exists() else None)
    if earlier and earlier["trial"] == identity:
        return earlier["reason"]
    if earlier:
        hosts.first(marker.unlink)
    try:
        return one_trial.run(inputs, trial, folder)
    except Diverged as divergence:
        reason = divergence.reason
        hosts.first(lambda: files.write_json(marker, {"reason": reason, "trial": identity}))
        return reason


def _glue(glue: Glue, folder: files.PathLike) -> None:
    metrics = {}
    for name, sweep in glue.sweeps.items():  # A bad file in the last task should not wait for the others to train.
        data = splits.read(sweep.spec.task, sweep.spec.data, score_overlap=sweep.spec.score_overlap)
        metrics[name] = sweep.spec.chosen_metric(data.labels)
        unset_keys.class_weights(sweep.spec, data)
    with workdir.claim(folder) as place:
        results = {}
        for name, sweep in glue.sweeps.items():
            try:
                results[name] = _sweep(sweep, place.path / name)
            except (Diverged, _AllDiverged) as error:
                log.warning("%s has no model. %s", name, error)
        failed = [name for name in glue.sweeps if name not in results]
        columns = {name: _Column(sweep.spec.glue, metrics[name]) for name, sweep in glue.sweeps.items()}
        for name, (title, metric, found) in hosts.first(lambda: _other_tasks(glue, place)).items():
            columns[name], results[name] = _Column(title, metric), found
        table = _table(next(iter(glue.sweeps.values())).spec.init, columns, results)

        def publish() -> None:
            for name in results:
                for file in (place.path / name).glob(f"{outputs.SUBMISSION}/*"):
                    _copy(file, place.path / outputs.SUBMISSION / file.name)
            files.write_json(place.path / RESULTS, results)
            files.write_text(place.path / "glue.md", table)

        hosts.first(publish)
    log.info("GLUE dev scores, also in %s:\n%s", place.path / "glue.md", table)
    if failed:
        raise UserError(f"Every trial of {', '.join(failed)} diverged. Try lower rates in sweep.learning_rates.")


def _other_tasks(glue: Glue, place: workdir.Workdir) -> dict[str, tuple[str, str, Results]]:
    """GLUE's name, the metric and the results of each other task that was finished here from the same model."""
    present = workdir.Workdir(place.path / next(iter(glue.sweeps))).stored_config() or {}
    listed = files.read_json(place.path / RESULTS) if files.has_content(place.path / RESULTS) else {}
    found = {}
    for name, results in listed.items():
        stored = workdir.Workdir(place.path / name).stored_config()
        if name in glue.sweeps or not stored or stored["fingerprints"]["init"] != present["fingerprints"]["init"]:
            continue
        metric = (publishing.stored_summary(workdir.Workdir(place.path / name)) or stored["task"]).get("metric")
        found[name] = (stored["task"]["glue"], metric or next(iter(results["dev"])), results)
    return found


def _table(model: str, columns: Mapping[str, _Column], results: Mapping[str, Results]) -> str:
    """Returns the scores laid out as the paper's Table 1, whose average counts both of MNLI's sets."""
    header, cells, all_scores = [], [], []
    for name, (title, metric) in columns.items():
        scores = [100 * found[metric] for split, found in results.get(name, {}).items() if "dev" in split]
        header.append(title)
        cells.append("/".join(f"{score:.1f}" for score in scores) or "diverged")
        all_scores += scores
    average = f"{sum(all_scores) / len(all_scores):.1f}" if len(results) == len(columns) else "none"
    lines = [["Model", *header, "Average"], ["---"] * (len(header) + 2), [model, *cells, average]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _copy(source: files.Path, destination: files.Path) -> None:
    files.write_bytes(destination, source.read_bytes())


def _log_seeds(summary: Mapping[str, Mapping[str, Any]], metric: str) -> None:
    for setting, entry in summary.items():
        spread = entry["dev"][metric]
        left_out = f" Another {entry['diverged']} diverged." if entry["diverged"] else ""
        log.info(
            "%s: dev %s over %d seeds has mean %.4f and standard deviation %.4f, from %.4f to %.4f.%s",
            *(setting, metric, entry["seeds"], spread["mean"], spread["std"], spread["min"], spread["max"], left_out),
        )


def _spread(values: Sequence[float]) -> dict[str, float]:
    """The standard deviation is that of a sample."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values), "min": min(values), "max": max(values)}


def _listed(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
