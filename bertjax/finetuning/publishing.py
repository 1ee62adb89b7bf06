"""Copies a sweep's best trial up into the sweep's own workdir, without ever breaking the model that is there."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from bertjax.finetuning import keep_best, outputs
from bertjax.finetuning.outputs import Outputs
from bertjax.interop import huggingface, loader, model_card
from bertjax.system import files
from bertjax.training.workdir import Workdir

SUMMARY = "sweep.json"


def publish(trial: Outputs, place: Workdir, summary: Mapping[str, Any]) -> None:
    """Copies up the outputs of the trial that `summary` calls the best, and writes `summary` with them.

    If the choice is as it was, the card that is there stays, with whatever its owner has added.
    """
    contents = dict(_contents(trial, place, len(summary["trials"])))
    before, card = stored_summary(place), place.model / model_card.FILE
    if (
        before
        and before["best"] == summary["best"]
        and len(before["trials"]) == len(summary["trials"])
        and card.exists()
    ):
        contents.pop(card, None)
    contents[place.path / SUMMARY] = (json.dumps(summary, indent=2, ensure_ascii=False) + "\n").encode()
    _replace_all(contents)


def stored_summary(place: Workdir) -> dict[str, Any]:
    """Returns the sweep's stored summary, which is empty until it has ended."""
    return files.read_json(place.path / SUMMARY) if files.has_content(place.path / SUMMARY) else {}


def _replace_all(contents: Mapping[files.Path, bytes]) -> None:
    """Writes those of the files that differ. All are written before any is put in place, so a full disk changes none.

    They are put in place in their order.
    """
    with contextlib.ExitStack() as stack:
        for file, content in reversed(list(contents.items())):
            if not file.exists() or file.read_bytes() != content:
                stream = stack.enter_context(files.replacing(file))
                stream.write(content)
                stream.flush()


def _contents(trial: Outputs, place: Workdir, trial_count: int) -> Iterator[tuple[files.Path, bytes]]:
    """A model's config marks it as complete, so that comes last."""
    optional = (keep_best.SUMMARY, outputs.TRAINED_ON, outputs.VERDICT, outputs.SUSPECTS)
    for name in (*(name for name in optional if (trial.folder / name).exists()), *trial.names()):
        yield place.path / name, (trial.folder / name).read_bytes()
    model = Workdir(trial.folder).model
    for file in sorted(files.walk(model), key=lambda file: file == model / huggingface.CONFIG):
        is_card = file == model / model_card.FILE and trial_count > 1
        content = _card_of_the_best(model, trial_count) if is_card else file.read_bytes()
        yield place.model / str(file.relative_to(model)), content


def _card_of_the_best(model: files.Path, trial_count: int) -> bytes:
    """A trial's card, which now says that its dev score also chose it."""
    bundle = loader.load(model)
    if not bundle.history.changes:  # The card was edited.
        return (model / model_card.FILE).read_bytes()
    *earlier, last = bundle.history.changes
    chosen = [*last.recipe.get(model_card.CHOSEN_ON_DEV, ()), f"the best of {trial_count} trials"]
    last = dataclasses.replace(last, recipe=last.recipe | {model_card.CHOSEN_ON_DEV: chosen})
    history = dataclasses.replace(bundle.history, changes=(*earlier, last))
    with tempfile.TemporaryDirectory() as scratch:
        model_card.write(dataclasses.replace(bundle, history=history), files.path(scratch))
        return (files.path(scratch) / model_card.FILE).read_bytes()
