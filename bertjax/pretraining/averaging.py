"""The mean of a run's last checkpoints, which has less of the last steps' noise than any one of them."""

import logging
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.errors import UserError
from bertjax.model.parameters import Params
from bertjax.objectives.base import Objective
from bertjax.pretraining.export import Trained
from bertjax.system import hosts
from bertjax.training import checkpoints, loop, state
from bertjax.training.workdir import Workdir

log = logging.getLogger(__name__)


def mean_if_better(
    last: Trained, steps: Sequence[int], objective: Objective, evaluate: loop.Evaluate, mesh: Mesh, workdir: Workdir
) -> Trained:
    """Returns the mean of the weights at `steps`, or `last` if that has the lower held-out loss. All hosts call it."""
    earlier = hosts.first(lambda: [step for step in steps[:-1] if _is_readable(workdir, step)])
    if not earlier:
        return last
    total = jax.tree.map(lambda values: values.astype(np.float64), last.params)
    for step in earlier:
        total = jax.tree.map(np.add, total, checkpoints.params_at(workdir.checkpoints, step))
    mean = jax.tree.map(lambda values: (values / (len(earlier) + 1)).astype(np.float32), total)

    def scores_of(params: Params | None) -> dict[str, dict[str, float]]:
        assert params
        with jax.set_mesh(mesh):
            return evaluate(state.put(params | objective.constants, mesh))

    scores, metric = scores_of(mean), objective.judged_by
    what = f"The mean of {len(earlier) + 1} checkpoints, from step {earlier[0]:,} on,"
    if metric and "eval" in scores:
        own, of_last = scores["eval"][metric], scores_of(last.params)["eval"][metric]
        what += f" has a held-out {metric} of {own:.4f}, and the last step {of_last:.4f}. It"
        if not own <= of_last:
            log.info("%s is worse, so the last step is the model.", what)
            return last
    log.info("%s is the model.", what)
    return Trained(last.step, mean, averaged=(*earlier, last.step), scores=scores)


def _is_readable(workdir: Workdir, step: int) -> bool:
    """Whether a step's checkpoint is there and whole. A branch lacks those from before it began."""
    try:
        checkpoints.params_at(workdir.checkpoints, step)
    except UserError:
        log.warning("The checkpoint of step %d is missing or damaged, so it is left out of the mean.", step)
        return False
    return True
