"""What a workdir records of its run: config keys, Hugging Face commits, the ends of phases, and names of steps.

Nothing here imports JAX.
"""

import bisect
import contextlib
import contextvars
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.system import files

# Stored beside the keys, to say where their values came from. Runs that began before these existed have neither.
SET_BY_USER = "set_by_user"
SHIPPED_CONFIG = "shipped_config"
# A resumed run may change these, as none of them alters the result beyond rounding.
FREE_KEYS = frozenset(
    "mesh.data mesh.fsdp mesh.model accumulation remat attention precision data.store data.parallel log_every "
    "eval_every checkpoint_every checkpoint_minutes keep_checkpoints keep_every hang_minutes profile_steps "
    "trackers layers max_skipped_steps probes".split()
)
# Keys that the first release did not store, each with the value that says what it did. A new key needs a line here.
# A new field of `ModelConfig` does not, since its default is what earlier releases did.
BEFORE_THE_KEY_EXISTED: dict[str, Any] = {
    # Pre-training.
    "objective": "masked_lm",
    "data.tokenizer": "wordpiece",
    "masking.ngram": 1,
    "masking.final_rate": 0.0,
    "average.checkpoints": 1,
    "average.span": 0.05,
    "resume_from": "",
    "wire_heads": False,
    "z_loss": 0.0,
    "data.all_files": True,
    "data.score_repeats": True,
    "generator.width": 0.25,
    "generator.depth": 1.0,
    "generator.sharing": "tied",
    "generator.init": "",
    "discriminator_weight": 50.0,
    "teacher": "",
    "distill.method": "outputs",
    "distill.copy_layers": True,
    "distill.temperature": 2.0,
    "distill.soft_weight": 5.0,
    "distill.masked_lm_weight": 2.0,
    "distill.cosine_weight": 1.0,
    "distill.relation_heads": 0,
    "distill.teacher_layer": 0,
    # Both.
    "keep_best": False,
    # Fine-tuning.
    "class_weights": "",
    "layer_decay": 1.0,
    "fit_head": False,
    "folds": 0,
    "calibrate": False,
    "baselines": False,
    "head.mean_layer": False,
    "task.unit": "words",
    "task.joint": False,
    "data.unlabelled": "",
    "data.layout": "auto",
    "task.queries": "dropout",
    "task.multi_label": False,
    "task.label_threshold": 0.5,
    "task.long_text": "truncate",
    "task.max_windows": 32,
    "task.loss": "pointwise",
    "task.score_overlap": True,
    "task.standardize_scores": False,
    "data.header_row": 0,
    "data.sheet": "",
    "data.negatives": "(unchecked)",
    "data.skip_unlabelled": False,
    "data.label_separator": "",
    "data.word_column": 0,
    "data.tag_column": 0,
}
COMMITS_KEY = "commits"  # In a workdir's config.json: a list of [name, commit].
_of_this_run: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("commits", default=None)
_AT_STEP = re.compile(r"(.+)@([0-9]{1,18})")


def commits_of_this_run() -> dict[str, str] | None:
    """Returns the commits by model name, to which a download adds its own. None outside a run."""
    return _of_this_run.get()


@contextlib.contextmanager
def keeping_to_commits(stored: Iterable[tuple[str, str]]) -> Iterator[None]:
    """Surrounds a run, so that it reads each Hugging Face model at one commit, whatever its owner pushes later."""
    token = _of_this_run.set(dict(stored))
    try:
        yield
    finally:
        _of_this_run.reset(token)


class NamedStep(NamedTuple):
    path: files.Path
    step: int | None  # None if the name is a plain path.


def parse_step_name(name: str) -> NamedStep:
    """A file or folder whose own name ends in something like @100 is just that."""
    whole = files.path(name)
    found = _AT_STEP.fullmatch(name)
    if found is None or whole.exists():
        return NamedStep(whole, None)
    folder, step = found.groups()
    return NamedStep(files.path(folder), int(step))


def phase_stops(shares: Sequence[float], steps: int) -> list[int]:
    """The number of steps done at the end of each phase. Every phase gets at least one."""
    totals = list(itertools.accumulate(shares))
    found: list[int] = []
    for index, total in enumerate(totals):
        earliest = found[-1] + 1 if found else 1
        latest = steps - (len(shares) - 1 - index)
        found.append(min(max(round(steps * total / totals[-1]), earliest), latest))
    return found


def stored_stops(stored: Mapping[str, Any]) -> list[int]:
    """Returns the last step of each phase of a stored run. The first release did not store them."""
    return stored.get("phase_stops") or phase_stops([phase["share"] for phase in stored["phases"]], stored["steps"])


def phase_index(step: int, phase_stops: Sequence[int]) -> int:
    """The phase that took the run to `step`. The last step of a phase belongs to that phase."""
    return bisect.bisect_left(phase_stops, step)


def stops_after(step: int, earlier: Sequence[int], wanted: Sequence[int]) -> list[int]:
    """The stops nearest to `wanted` for a run that got to `step` with the `earlier` ones.

    What has happened stays: the phases before that of `step` end where they did, and that one lasts at least until
    `step`. The last of `wanted` must leave a step for each later phase.
    """
    current = phase_index(step, earlier)
    found = [*earlier[:current], max(wanted[current], step)]
    for stop in wanted[current + 1 :]:
        found.append(max(stop, found[-1] + 1))
    return found
