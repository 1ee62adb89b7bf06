"""`resume_from`: a run that branches off another, its parent, at one of the parent's checkpoints.

The branch takes the weights, the optimizer's moments and the step, and with the step its place in the data. It copies
all that it needs when it first starts. From then on it is an ordinary run, and the parent may be deleted.
"""

import dataclasses
import hashlib
import logging
import math
import os
import re
import shutil
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.errors import UserError
from bertjax.model.parameters import Params
from bertjax.pretraining.recipe import Recipe
from bertjax.system import files, hosts
from bertjax.training import checkpoints, metrics, state, stored
from bertjax.training.stored import FREE_KEYS
from bertjax.training.workdir import Fingerprints, Workdir, differences

BRANCH_STEP = "branch_step"  # In a branch's config.json: the step that it took from its parent.

# Besides the free keys, these leave the meaning of the weights, the moments and the place in the data as it was.
_OWN_KEYS = frozenset(
    "resume_from steps learning_rate warmup decay cooldown schedule_per_phase phases.count data.eval_rows z_loss "
    "optimizer.beta1 optimizer.beta2 optimizer.epsilon optimizer.weight_decay optimizer.clip_norm "
    "average.checkpoints average.span".split()
)
_OWN_PHASE_KEYS = ("share", "rate_scale", "warmup")
_PHASE_KEY = re.compile(r"phases\.(\d+)\.(.+)")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Parent:
    workdir: Workdir
    step: int
    config: Mapping[str, Any]  # Its config.json.

    @property
    def name(self) -> str:
        return f"{self.workdir.path}@{self.step}"

    @property
    def _stops(self) -> list[int]:
        return stored.stored_stops(self.config)

    @property
    def _phase(self) -> int:
        """The index of the phase that `step` is in."""
        return stored.phase_index(self.step, self._stops)

    def check(self, config: Mapping[str, Any], fingerprints: Fingerprints) -> None:
        """Refuses a branch that differs from its parent in more than how it goes on, naming what differs."""
        if changed := differences(self.config, config, fingerprints, self._may_change):
            raise UserError(
                f"This run cannot resume from {self.name}: {'; '.join(changed)}. With resume_from, the model, the "
                "optimizer and all that decides the batches stay the same; steps, the learning rate, its schedule and "
                f"later phases may change. To take only the weights, use --config.init={self.name} instead."
            )

    def stops_for(self, recipe: Recipe) -> list[int]:
        """Returns where the branch's phases end: as their shares say, as far as the steps that are done allow."""
        wanted = [phase.stop for phase in recipe.phases]
        if len(wanted) <= self._phase:
            raise UserError(f"{self.name} is in phase {self._phase + 1}, and this run has only {len(wanted)} phase(s).")
        later_phases = len(wanted) - 1 - self._phase
        fewest_steps = self.step + max(later_phases, 1)
        if wanted[-1] < fewest_steps:
            raise UserError(
                f"steps={wanted[-1]} counts the {self.step} steps that {self.name} has done, so it must be at least "
                f"{fewest_steps}. To go back further, name an earlier step with resume_from=WORKDIR@STEP."
            )
        stops = stored.stops_after(self.step, self._stops, wanted)
        if stops != wanted:
            log.info("The steps that are done keep their phases, so these end at %s, not at %s.", stops, wanted)
        return stops

    def hand_over_store(self, store: files.Path) -> None:
        """Copies the store in the parent's workdir, if it has one, so that no text is tokenised again.

        A copy that is cut short is completed by the next start, before anything reads it. A whole one is never made
        again, since that would bring back the record of a shard that has since been found damaged.
        """
        theirs = self.workdir.path / "store"
        done = store / f".copied-{hashlib.sha256(os.fsencode(theirs)).hexdigest()[:16]}"

        def copy() -> None:
            if not theirs.exists() or done.exists():
                return
            log.info("Copying the token store of %s.", self.workdir.path)
            for file in files.walk(theirs):
                target = store / str(file.relative_to(theirs))
                if not (target.exists() or file.name.startswith(".copied-")):
                    with file.open("rb") as content, files.replacing(target) as stream:
                        shutil.copyfileobj(content, stream)
            files.write_bytes(done, b"")

        hosts.first(copy)

    def hand_over(self, workdir: Workdir, recipe: Recipe, shapes: Params, mesh: Mesh) -> None:
        """Gives the branch the metrics so far, and then the checkpoint, which is the sign that it has everything."""
        log.info("Taking the weights and moments of %s.", self.name)

        def copy_metrics() -> None:
            lines = [line for line in metrics.read(self.workdir.path / metrics.METRICS) if line["step"] <= self.step]
            metrics.write(workdir.path / metrics.METRICS, lines)
            _compare_rates([line for line in lines if line["split"] == "train"], recipe, self.step)

        hosts.first(copy_metrics)
        with jax.set_mesh(mesh):
            own = checkpoints.Checkpoints(workdir.checkpoints, keep=1)
            own.copy_from(self.workdir.checkpoints, self.step, state.shapes(shapes, mesh))

    def _may_change(self, key: str) -> bool:
        of_a_phase = _PHASE_KEY.fullmatch(key)
        if of_a_phase is None:
            return key in FREE_KEYS or key in _OWN_KEYS
        index, name = of_a_phase.groups()
        return name in _OWN_PHASE_KEYS or int(index) > self._phase


def find_parent(resume_from: str, workdir: Workdir) -> Parent | None:
    """Returns the run to branch from, or None if there is none or it is not needed. All hosts must call it."""
    if not resume_from:
        return None
    path, named_step = stored.parse_step_name(resume_from)
    parent = Workdir(files.absolute(path))
    is_own_workdir = parent.path == files.absolute(workdir.path)
    own_config = hosts.first(workdir.stored_config) or {}
    was_moved_there = own_config.get("resume_from") == resume_from  # A branch may take its parent's place.
    if is_own_workdir and not was_moved_there:
        raise UserError(
            f"resume_from={resume_from} is this run's own workdir. It starts a new run and leaves the old one as it "
            "is, so give another --workdir. To go on with a run that was stopped, leave resume_from out."
        )
    if hosts.first(lambda: bool(checkpoints.kept_steps(workdir.checkpoints)) or workdir.model.exists()):
        return None
    config = hosts.first(lambda: _config_of(parent))
    return Parent(parent, hosts.first(lambda: _step_of(parent, named_step)), config)


def _config_of(parent: Workdir) -> dict[str, Any]:
    if not parent.path.exists():
        raise UserError(f"resume_from names {parent.path}, which does not exist.")
    stored = parent.stored_config() if parent.blueprint.exists() else None
    if stored is None or "phases" not in stored:
        raise UserError(
            f"resume_from names {parent.path}, which is not the workdir of a pre-training run. To start from a "
            "model's weights, use --config.init."
        )
    return stored


def _step_of(parent: Workdir, named: int | None) -> int:
    step = checkpoints.newest_sound_step(parent.checkpoints) if named is None else named
    if step is None:
        raise UserError(
            f"resume_from names {parent.path}, which has no sound checkpoint. If it has a model, --config.init starts "
            "from those weights."
        )
    checkpoints.check_kept(parent.checkpoints, step)
    return step


def _compare_rates(lines: list[dict[str, Any]], recipe: Recipe, step: int) -> None:
    """Says so if the branch's schedule is not the one that the steps so far were taken under."""
    for line in lines:
        own_rate = recipe.learning_rate(line["step"] - 1)
        if not math.isclose(own_rate, line["learning_rate"], rel_tol=1e-9):
            last = lines[-1]
            log.info(
                f"The learning rate goes from {last['learning_rate']:.2e} at step {last['step']:,} to "
                f"{recipe.learning_rate(step):.2e}. This run's own schedule would have differed from step "
                f"{line['step']:,} on, so it will not end as it would have from the start. Note that warmup and "
                "cooldown are shares of steps."
            )
            return
