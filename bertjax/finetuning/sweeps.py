"""The paper's protocol: a grid of runs with the best chosen on dev, and that for each of GLUE's tasks."""

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping

from ml_collections import ConfigDict

from bertjax.config import as_dict, stock
from bertjax.data.labelled.sources import Data
from bertjax.errors import UserError
from bertjax.finetuning import run as finetuning
from bertjax.finetuning.run import RESULTS, Inputs, Results
from bertjax.interop import huggingface
from bertjax.system import files, hosts
from bertjax.tasks import outputs, splits
from bertjax.tasks.base import pick
from bertjax.training import workdir

GLUE_TASKS = ("mnli", "qqp", "qnli", "sst2", "cola", "stsb", "mrpc", "rte", "wnli")

_AXES = {"learning_rate": "learning_rates", "batch_size": "batch_sizes", "epochs": "epochs"}
_METRICS = {
    "classification": ("accuracy", "f1", "matthews"),
    "regression": ("spearman", "pearson"),
    "span": ("f1", "exact_match"),
    "choice": ("accuracy",),
    "tagging": ("f1", "precision", "recall"),
}

log = logging.getLogger(__name__)


def run(config: ConfigDict, folder: files.PathLike) -> None:
    if config.sweep.glue_tasks:
        _glue(config, folder)
        return
    for split, scores in _best_of_grid(config, folder).items():
        log.info("%s: %s", split, "  ".join(f"{name} {value:.4f}" for name, value in scores.items()))


def _best_of_grid(config: ConfigDict, folder: files.PathLike) -> Results:
    """Each run has a workdir in trials/. The best one's model, results and predictions are copied up."""
    trials = dict(_trials(config))
    inputs = Inputs.load(config)
    if len(trials) == 1:
        return finetuning.run(trials.popitem()[1], inputs, folder)
    metric = _metric(config, inputs.data.labels)
    with workdir.claim(folder) as place:
        place.record(as_dict(config), inputs.fingerprints)
        results = {}
        for number, (name, trial) in enumerate(trials.items(), 1):
            log.info("Run %d of %d: %s", number, len(trials), name)
            results[name] = finetuning.run(trial, inputs, place.path / "trials" / name)
        best = max(results, key=lambda name: results[name]["dev"][metric])
        log.info("The best dev %s is that of %s.", metric, best)

        def publish() -> None:
            source = place.path / "trials" / best
            files.write_json(place.path / "sweep.json", {"metric": metric, "best": best, "trials": results})
            for pattern in ("*predictions.json*", "*null_odds.json", RESULTS, f"{outputs.SUBMISSION}/*", "model/*"):
                _copy(source, place.path, pattern)

        hosts.first(publish)
    return results[best]


def _trials(config: ConfigDict) -> Iterator[tuple[str, ConfigDict]]:
    axes = {}
    for key, name in _AXES.items():
        # A flag for one value outranks a grid that came with the config file.
        values = () if key in config.flags and f"sweep.{name}" not in config.flags else config.sweep[name]
        whole = key == "batch_size"
        if not all(isinstance(value, int if whole else int | float) and 0 < value < 1e9 for value in values):
            raise UserError(f"sweep.{name}={values} must be positive {'whole ' * whole}numbers, with commas between.")
        axes[key] = values or (config[key],)
    if config.sweep.restarts < 1:
        raise UserError(f"sweep.restarts={config.sweep.restarts} counts the runs of each setting, so it is at least 1.")
    axes["seed"] = [(config.seed + restart) % 2**32 for restart in range(config.sweep.restarts)]
    for values in itertools.product(*axes.values()):
        trial = copy.deepcopy(config)
        trial.update(dict(zip(axes, values, strict=True)))
        yield "rate{:g}-batch{}-epochs{:g}-seed{}".format(*values), trial


def _metric(config: ConfigDict, labels: tuple[str, ...]) -> str:
    allowed = _METRICS["regression" if len(labels) == 1 else config.task.kind]
    if config.task.metric not in ("", *allowed):
        raise UserError(f"task.metric={config.task.metric!r} is not one of this task's: {', '.join(allowed)}.")
    return config.task.metric or allowed[0]


def _glue(config: ConfigDict, folder: files.PathLike) -> None:
    if unknown := [task for task in config.sweep.glue_tasks if task not in GLUE_TASKS]:
        raise UserError(f"sweep.glue_tasks has {unknown[0]!r}, which is not one of {', '.join(GLUE_TASKS)}.")
    if not config.data.path:
        raise UserError("data.path is empty. Give the folder that holds CoLA/, SST-2/ and the rest, or tfds:glue.")
    tasks = {name: _glue_task(config, name) for name in config.sweep.glue_tasks}
    for task in tasks.values():  # A bad file in the last task should not wait for the others to train.
        splits.read(task.task.kind, pick(Data, task.data))
    with workdir.claim(folder) as place:
        results = {name: _best_of_grid(task, place.path / name) for name, task in tasks.items()}
        table = _table(config.init, tasks, results)

        def publish() -> None:
            for name in tasks:
                _copy(place.path / name, place.path, f"{outputs.SUBMISSION}/*")
            files.write_json(place.path / RESULTS, results)
            files.write_text(place.path / "glue.md", table)

        hosts.first(publish)
    log.info("GLUE dev scores, also in %s:\n%s", place.path / "glue.md", table)


def _glue_task(config: ConfigDict, name: str) -> ConfigDict:
    """`config`, with one task's own `task.*` and `data.*` keys wherever no flag has set them."""
    own, merged = stock(f"finetune/{name}.py"), copy.deepcopy(config)
    for section in ("task", "data"):
        merged[section].update({k: v for k, v in own[section].items() if f"{section}.{k}" not in config.flags})
    dataset, at, data_dir = config.data.path.partition("@")
    in_tfds = dataset.startswith("tfds:")
    merged.data.path = f"{dataset}/{name}{at}{data_dir}" if in_tfds else f"{config.data.path}/{own.task.glue}"
    merged.sweep.glue_tasks = ()
    return merged


def _table(model: str, tasks: Mapping[str, ConfigDict], results: Mapping[str, Results]) -> str:
    """As the paper's Table 1, in whose average MNLI's two sets each count once."""
    scores = {
        task.task.glue: [100 * found[task.task.metric] for split, found in results[name].items() if "dev" in split]
        for name, task in tasks.items()
    }
    counted = [score for values in scores.values() for score in values]
    scores["Average"] = [sum(counted) / len(counted)]
    cells = ["/".join(f"{score:.1f}" for score in values) for values in scores.values()]
    rows = [["Model", *scores], ["---"] * (len(scores) + 1), [model, *cells]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _copy(source: files.Path, destination: files.Path, pattern: str) -> None:
    # A model's config marks it as complete, so that goes last.
    for file in sorted(source.glob(pattern), key=lambda file: file.name == huggingface.CONFIG):
        files.write_bytes(destination / str(file.relative_to(source)), file.read_bytes())
