"""What `report` does: lays out one HTML page about some runs. The page has no script, and loads nothing."""

import os
from collections.abc import Sequence

from bertjax.errors import UserError
from bertjax.inference.model import load
from bertjax.interop import loader
from bertjax.reporting import fine_tuned, pretrained, runs, verdict
from bertjax.reporting.runs import Run
from bertjax.system import files, markup
from bertjax.system.markup import Html, tag

_LEGEND = "Lines with dots are held-out data. A dashed rule ends a phase, and a dotted rule marks a restart."
_TITLE = "bertjax report"


def write(workdirs: Sequence[str], output: str, data_path: str | None = None, baseline: str | None = None) -> None:
    """Writes the report of some runs as one page.

    `data_path` is where the fine-tuned runs' data now is, if it has moved. `baseline` is a model to compare
    pre-training runs with.
    """
    _refuse_other_file(files.path(output))
    found = runs.read(workdirs)
    pretraining = [run for run in found if not run.is_fine_tuning]
    fine_tuning = [run for run in found if run.is_fine_tuning]
    if baseline and not pretraining:
        raise UserError("--baseline is for a pre-training run, and these are all fine-tuned. Leave it out.")
    other = verdict.NamedModel(baseline, load(baseline)) if baseline else None
    body = [tag("h1", _TITLE)]
    for run in pretraining:
        body += verdict.section(run, other)
    body.append(_overview(found))
    for group in (pretraining, fine_tuning):  # Their losses and steps are on different scales.
        if any(run.logged for run in group):
            body += [markup.note(_LEGEND), tag("div", runs.draw_curves(group))]
    for run in found:
        body += fine_tuned.section(run, data_path) if run.is_fine_tuning else pretrained.section(run)
    files.write_bytes(output, markup.page(_TITLE, body))


def _refuse_other_file(output: files.Path) -> None:
    is_file = output.is_file() if files.is_remote(output) else os.path.isfile(output)  # Not a pipe or a device.
    title, size = tag("title", _TITLE).encode(), len(markup.page(_TITLE, []))
    if is_file and files.has_content(output) and title not in files.read_range(output, 0, size):
        raise UserError(f"{output} exists and is not a report, so it is left alone. Choose another --output.")


def _overview(found: Sequence[Run]) -> Html:
    return markup.table(("Run", "State", "Step", "Model", "Latest evaluation"), map(_summary, found))


def _summary(run: Run) -> list[str]:
    state = "finished" if run.is_finished else "unfinished"
    if run.trials:
        state += f" sweep of {len(run.trials)} trials"
    last_step = max((line["step"] for line in run.logged), default=0)
    scores = [f"{key} {value:.3f}" for key, value in run.latest_scores.items()]
    name = tag("b", run.name, style=f"color:{run.colour}")
    return [name, state, f"{last_step:,}", _model(run), ", ".join(scores)]


def _model(run: Run) -> str:
    """Its layers and width. A fine-tuning config leaves those to the model that it starts from."""
    keys = run.config["model"]
    if not run.is_fine_tuning:
        return f"{keys['num_hidden_layers']} x {keys['hidden_size']}"
    origin = f"{run.config['task']['kind']}, from {run.config['init']}"
    try:
        config = loader.load((run.trials[0] if run.trials else run).path, weights=False).config
    except UserError:  # The run has only just begun.
        return origin
    return f"{config.num_hidden_layers} x {config.hidden_size}, {origin}"
