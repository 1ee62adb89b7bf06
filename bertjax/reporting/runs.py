"""The runs that a report is about, finished or not, and a chart for each number in their metrics.jsonl."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.interop import huggingface
from bertjax.pretraining import probes
from bertjax.reporting import charts
from bertjax.system import files, markup
from bertjax.system.markup import Html
from bertjax.training import metrics
from bertjax.training.metrics import PLACE_KEYS

Line = dict[str, Any]  # Of metrics.jsonl.
HELD_OUT = ("eval", "dev")

# The loop's own numbers, which come after the losses and scores.
_OF_THE_LOOP = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "max_attention_logit": "Largest attention logit",
    "log_partition": "Log-partition of the vocabulary's softmax",
    "update_ratio": "Size of an update against its weights, mean",
    "max_update_ratio": "Size of an update against its weights, largest",
    "skipped_steps": "Steps skipped as not finite",
    "tokens_per_second": "Tokens a second",
    "mfu": "MFU",
    "input_wait": "Share of time spent waiting for input",
}
_SPELLINGS = {"masked_lm": "masked-LM", "next_sentence": "next-sentence", "mrr": "MRR", "ndcg": "nDCG", "f1": "F1"}
_SPELLINGS["bits_per_byte"] = "bits a byte"


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    path: files.Path
    colour: str
    config: dict[str, Any]

    @functools.cached_property
    def logged(self) -> list[Line]:
        """A sweep logs nothing itself, so its best trial stands for it."""
        return self.best_trial.logged if self.best_trial else metrics.read(self.path / metrics.METRICS)

    @functools.cached_property
    def trials(self) -> list["Run"]:
        """Returns the trials of a sweep that have started."""
        started = list(_runs_in(self.path / "trials"))
        return [_read(path.name, path, colour) for path, colour in zip(started, itertools.cycle(charts.COLOURS))]

    @functools.cached_property
    def sweep(self) -> dict[str, Any]:
        """Returns the sweep's summary, which is empty until it has ended."""
        return self.optional("sweep.json")

    @functools.cached_property
    def model(self) -> Model:
        """The finished model, or else the latest weights."""
        return load(str(self.path))

    @property
    def best_trial(self) -> "Run | None":
        return next((trial for trial in self.trials if trial.name == self.sweep.get("best")), None)

    @property
    def is_fine_tuning(self) -> bool:
        return "task" in self.config

    @property
    def is_finished(self) -> bool:
        return huggingface.is_complete(self.path / "model")

    @property
    def latest_scores(self) -> dict[str, float]:
        """A fine-tuned model's own, which under `keep_best` are not the last step's."""
        if self.is_fine_tuning and (results := self.optional("results.json")):
            return results["dev"]
        evaluations = [line for line in self.logged if line["split"] in HELD_OUT]
        return {key: value for key, value in evaluations[-1].items() if key not in PLACE_KEYS} if evaluations else {}

    def optional(self, name: str) -> dict[str, Any]:
        """The contents of one of its JSON files, or nothing if the run has not written that."""
        return files.read_json(self.path / name) if files.has_content(self.path / name) else {}


def read(workdirs: Sequence[str]) -> list[Run]:
    """A folder of runs, such as GLUE's with one for each task, stands for all of them."""
    paths = []
    for name in workdirs:
        path = files.path(name)
        found = [path] if _config(path) else list(_runs_in(path))
        if not found:
            raise UserError(f"{name} is not the workdir of a run that has started: it has no config.json of bertjax's.")
        paths += found
    names = [path.name for path in paths]
    if len(set(names)) < len(names) or not all(names):
        names = list(map(str, paths))
    return [_read(*run) for run in zip(names, paths, itertools.cycle(charts.COLOURS))]


def draw_curves(runs: Sequence[Run], with_loop: bool = True) -> Html:
    """Draws the runs' curves.

    `with_loop` adds the learning rate, the speed and the like.
    """
    logged = dict.fromkeys(key for run in runs for line in _without_probes(run) for key in line)
    scores = [key for key in logged if key not in (*PLACE_KEYS, *_OF_THE_LOOP)]
    scores.sort(key=lambda key: (key != "loss", not key.endswith("loss")))  # The total, its terms, and then the rest.
    titles = {key: metric_title(key) for key in scores}
    if with_loop:
        titles |= _OF_THE_LOOP
    marks = [mark for run in runs for mark in _marks(run)]
    drawn = (
        charts.line_chart(heading, [line for run in runs for line in _lines(run, key)], marks)
        for key, heading in titles.items()
    )
    return markup.join(map(Html, drawn), "\n")


def metric_title(key: str) -> str:
    """A metric's name in words."""
    for written, spelled in _SPELLINGS.items():
        key = key.replace(written, spelled)
    words = key.replace("_", " ")
    return words if words.startswith("nDCG") else words[:1].upper() + words[1:]


def _read(name: str, path: files.Path, colour: str) -> Run:
    return Run(name, path, colour, _config(path))


def _runs_in(folder: files.Path) -> Iterator[files.Path]:
    if folder.is_dir():
        yield from (child for child in sorted(folder.iterdir(), key=str) if child.is_dir() and _config(child))


def _config(path: files.Path) -> dict[str, Any]:
    """Returns a run's stored config, which is empty if the folder is not a run's."""
    config = files.read_json(path / "config.json") if (path / "config.json").exists() else None
    return config if isinstance(config, dict) and "fingerprints" in config else {}


def _without_probes(run: Run) -> list[Line]:
    """Returns a run's lines but for those of its probes, which its verdict draws."""
    return [line for line in run.logged if not line["split"].startswith(probes.PREFIX)]


def _lines(run: Run, key: str) -> Iterator[charts.Curve]:
    """One for each split that has this metric. Where there are several, the held-out one stands out."""
    entries = [entry for entry in _without_probes(run) if isinstance(entry.get(key), int | float)]
    splits = dict.fromkeys(entry["split"] for entry in entries)
    for split in splits:
        points = [(entry["step"], entry[key]) for entry in entries if entry["split"] == split]
        faint = len(splits) > 1 and split not in HELD_OUT
        yield charts.Curve(f"{run.name} {split}", points, run.colour, dotted=split != "train", faint=faint)


def _marks(run: Run) -> Iterator[charts.Mark]:
    for before, after in itertools.pairwise(run.logged):
        if after["phase"] != before["phase"]:
            yield charts.Mark(before["step"], f"{run.name}: phase {before['phase']} ends", run.colour, dashes="6 4")
    for start in metrics.read(run.path / metrics.STARTS)[1:]:
        yield charts.Mark(start["step"], f"{run.name}: restarted at {start['step']}", run.colour, dashes="1 3")
