"""Whether the workdir takes a write, a checkpoint and a restore, and has room for the run."""

import os
import shutil

import jax
import numpy as np

from bertjax.checking import against_cpu, devices
from bertjax.checking.results import FAIL, PASS, WARN, CheckContext, CheckResult, ConfiguredRun
from bertjax.system import cache, files, hosts
from bertjax.training import sharding, state, workdir

_GB = 1e9
_PROBE_BYTES = 1 << 20
_LITTLE_ROOM = 1 * _GB


def check_write(context: CheckContext) -> CheckResult:
    context.scratch = hosts.first(lambda: context.scratch)
    folder = scratch_folder(context)

    def write_and_read() -> bool:
        file = folder / f"host-{hosts.index()}"
        content = os.urandom(_PROBE_BYTES)
        files.write_bytes(file, content)
        is_intact = file.read_bytes() == content
        file.unlink()
        return is_intact

    if hosts.count() > 1:  # First, so that no host makes a folder that host 0 cannot remove.
        workdir.check_shared(folder, "--workdir")
    if not all(hosts.each(write_and_read)):
        return CheckResult(FAIL, "A file came back changed. Choose a --workdir on other storage.")
    return CheckResult(PASS, "Each host wrote, read and deleted a file.")


def check_checkpoint(context: CheckContext) -> CheckResult:
    from bertjax.training.checkpoints import Checkpoints  # Only this check needs Orbax.

    mesh = devices.whole_mesh()
    params = against_cpu.initial_params()
    with jax.set_mesh(mesh):
        saved = state.initial(params, mesh)
        checkpoints = Checkpoints(scratch_folder(context) / "checkpoints", keep=1)
        checkpoints.save(1, saved)
        checkpoints.finish(1, saved)
        restored = checkpoints.restore(state.shapes(params, mesh))
        if restored is not None:
            _, found = restored
            if jax.tree.all(jax.tree.map(np.array_equal, sharding.fetch(found.params), params)):
                return CheckResult(PASS, f"A small model, split over {mesh.size} device(s), was saved and restored.")
    return CheckResult(FAIL, "A checkpoint did not come back as it was saved. Choose a --workdir on other storage.")


def check_room(context: CheckContext) -> CheckResult:
    folder = scratch_folder(context)
    if files.is_remote(folder):
        return _room_for_the_cache()
    free = shutil.disk_usage(folder).free
    found = f"{free / _GB:,.1f} GB are free."
    advice = "Free some space, or choose another --workdir."
    if context.own_run is None:
        return CheckResult(WARN, f"{found} {advice}") if free < _LITTLE_ROOM else CheckResult(PASS, found)

    model = _model_bytes(context.own_run)
    checkpoint = 3 * model  # With Adam's two moments.
    needed = _most_checkpoints(context.own_run) * checkpoint + model
    found += f" The run's checkpoints and model take up to {needed / _GB:,.2f} GB, besides its token store."
    if free < checkpoint:
        return CheckResult(FAIL, f"{found} Not even one checkpoint fits. {advice}")
    if free < needed:
        return CheckResult(WARN, f"{found} {advice}")
    return CheckResult(PASS, found)


def scratch_folder(context: CheckContext) -> files.Path:
    assert context.scratch is not None
    return files.path(context.scratch)


def _room_for_the_cache() -> CheckResult:
    """A bucket does not fill up, but each host keeps a copy of the token store that is in it."""
    nearest = next(folder for folder in (cache.folder(), *cache.folder().parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    found = f"{free / _GB:,.1f} GB are free for this host's copy of the token store, of up to {cache.limit() / _GB:g}."
    if free < cache.limit():
        return CheckResult(WARN, f"{found} Lower BERTJAX_CACHE_GB, or point BERTJAX_CACHE_DIR at a larger disk.")
    return CheckResult(PASS, found)


def _model_bytes(own: ConfiguredRun) -> int:
    shapes = own.recipe.phases[-1].objective.shapes()
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _most_checkpoints(own: ConfiguredRun) -> int:
    settings = own.inputs.settings
    milestones = settings.steps // settings.run.keep_every if settings.run.keep_every else 0
    return settings.run.keep_checkpoints + milestones + 1  # An old one is removed only after the next is saved.
