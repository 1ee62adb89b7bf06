"""Training state in Orbax checkpoints. This is the only module that knows Orbax.

`checkpoints/STEP/` is complete once it holds Orbax's commit file; nothing is renamed. An empty file beside it marks a
folder that is being written or deleted (`STEP.incomplete`), one that failed to load (`STEP.damaged`), or one that was
saved after its run had begun to diverge (`STEP.diverged`). The last two are kept for inspection.
"""

import contextlib
import errno
import functools
import logging
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from bertjax.errors import Outage, Retry, UserError, some
from bertjax.model.parameters import Params
from bertjax.system import bucket, files, hosts
from bertjax.training import sharding
from bertjax.training.state import Skips, State

FORMAT_VERSION = 1

_COMMIT_FILE = "commit_success.txt"
_NAME = re.compile(r"(\d+)(-\d+)?")  # A step that is saved again, beside a copy that is set aside, gets a suffix.
_INCOMPLETE, _DAMAGED, _DIVERGED = "incomplete", "damaged", "diverged"
_DENIED = re.compile("PERMISSION_DENIED|UNAUTHENTICATED|PermissionDenied|Unauthenticated|PermissionError")
# TensorStore starts its messages with a status. These say something about the machine, and nothing about the files.
_NOT_DAMAGE = re.compile(f"{_DENIED.pattern}|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED|ABORTED|OS error (?!2:)")

Trees = dict[str, Any]  # What a checkpoint holds: "params" and "moments". One that was read has "skips" too.
ShapesFor = Callable[[Any], Trees]  # From Orbax's metadata to the shapes to load.
OnHosts = Callable[[Callable[[], str]], list[str]]  # Calls a function on every host that is reading.

_ONE_AT_A_TIME = threading.Lock()
_unfinished_saves: weakref.WeakSet[Any] = weakref.WeakSet()  # Orbax's responses.

log = logging.getLogger(__name__)


class _Saving(NamedTuple):
    step: int
    path: files.Path
    response: Any  # Orbax's.


class _Damaged(Exception):
    pass


class Checkpoints:
    """Keeps the newest `keep` checkpoints, and those at multiples of `keep_every`. All hosts call every method.

    `milestones` gives more steps to keep, for a run whose newest checkpoint is of the step that it is called with.
    """

    def __init__(
        self,
        folder: files.Path,
        keep: int,
        keep_every: int = 0,
        milestones: Callable[[int], Collection[int]] = lambda step: (),
    ):
        self._folder = folder
        self._keep = keep
        self._keep_every = keep_every
        self._milestones = milestones
        self._saving: _Saving | None = None
        self._failures = 0  # Saves in a row that a bucket has lost.
        self.latest_step: int | None = None
        # The newest checkpoint up to this step is kept too, since later weights may have begun to diverge.
        self.trusted_step: float = np.inf

    def restore(self, shapes: State) -> tuple[int, State] | None:
        """The newest sound checkpoint, laid out as `shapes` says and without constants. None if there is none."""
        names = hosts.first(self._tidy)
        for name in names:
            path = self._folder / name
            try:
                trees = _read(path, lambda _: _trees(shapes), hosts.each)
            except _Damaged as damage:
                log.warning(
                    "THE CHECKPOINT %s IS DAMAGED: %s. It is left in place; trying the one before.", path, damage
                )
                hosts.first(_marker(path, _DAMAGED).touch)
                continue
            hosts.first(functools.partial(_take_back, path))
            self.latest_step = _step(name)
            return self.latest_step, _state(trees, shapes)
        if names:
            raise UserError(f"No checkpoint in {self._folder} can be loaded. Move that folder away to start again.")
        return None

    def copy_from(self, other: files.Path, step: int, shapes: State) -> None:
        """Saves here the checkpoint of `step` in the folder `other`, once it is verified. Nothing changes there."""
        hosts.first(self._tidy)
        path = other / hosts.first(lambda: _name_of(other, step))
        state = _state(_read_named(path, lambda _: _trees(shapes), hosts.each), shapes)
        self.save(step, state)
        self.finish(step, state)

    def save(self, step: int, state: State) -> bool:
        """Starts saving in the background. Returns False, and saves nothing, if any value is not finite."""
        self.wait()
        trees = _trees(state)
        checksums, finite = _inspect(trees)
        if not finite:
            return False
        metadata = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "checksum": _total(checksums),
            "params_checksum": int(checksums["params"]),
            "skipped_steps": int(state.skips.total),
            "skipped_in_a_row": int(state.skips.in_a_row),
        }
        path = self._folder / hosts.first(lambda: self._begin(step))
        with self._surviving_failure(path), _context():
            response = ocp.save_checkpointables_async(str(path), trees, custom_metadata=metadata)
            self._saving = _Saving(step, path, response)
            _unfinished_saves.add(response)
        return True

    def wait(self) -> None:
        """Waits for the save in progress, and only then removes older checkpoints."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        with self._surviving_failure(saving.path):
            saving.response.result()
            self.latest_step = saving.step
            self._failures = 0
        if self.latest_step == saving.step:
            hosts.first(lambda: self._commit(saving.path))

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Lets a save in progress end before an error leaves the run, or a retry in this process would collide with it.

        One of several hosts does not wait, since a peer that the save needs may be gone.
        """
        try:
            yield
        except (Exception, Retry):
            if self._saving and hosts.count() == 1:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._saving.response.result()
            raise

    def finish(self, step: int, state: State) -> None:
        """Waits until the save of `state` has succeeded, since no later one will make up for it."""
        self.wait()
        while self.latest_step != step:
            time.sleep(bucket.WAITS[self._failures - 1])
            self.save(step, state)
            self.wait()

    def set_aside_untrusted(self) -> int | None:
        """Marks the checkpoints after `trusted_step` as diverged, and returns the step of the newest other one."""
        self.wait()

        def mark() -> int | None:
            for name in _sound(self._folder):
                if _step(name) <= self.trusted_step:
                    return _step(name)
                _marker(self._folder / name, _DIVERGED).touch()
            return None

        return hosts.first(mark)

    def _begin(self, step: int) -> str:
        name, attempt = str(step), 0
        while (self._folder / name).exists():
            attempt += 1
            name = f"{step}-{attempt}"
        files.write_bytes(_marker(self._folder / name, _INCOMPLETE), b"")
        return name

    def _commit(self, path: files.Path) -> None:
        _marker(path, _INCOMPLETE).unlink(missing_ok=True)
        sound = _sound(self._folder)
        trusted = [name for name in sound if _step(name) <= self.trusted_step]
        milestones = self._milestones(_step(path.name))
        for name in sound[self._keep :]:
            is_milestone = _step(name) in milestones or (self._keep_every and _step(name) % self._keep_every == 0)
            if not is_milestone and name not in trusted[:1]:
                _delete(self._folder / name)

    def _tidy(self) -> list[str]:
        """Clears what an interrupted save or deletion left, and returns the checkpoints in the order to try them."""
        for marker in list(self._folder.glob(f"*.{_INCOMPLETE}")):
            path = self._folder / marker.stem
            if not (path / _COMMIT_FILE).exists():
                path.rmtree(missing_ok=True)
            marker.unlink(missing_ok=True)
        return _in_order_of_trust(self._folder)

    @contextlib.contextmanager
    def _surviving_failure(self, path: files.Path) -> Iterator[None]:
        """A lone host trains on when a bucket fails inside Orbax. One of several cannot: its peers wait in there.

        Our own requests around the save are retried one by one, and an outage that outlasts them ends the run.
        """
        try:
            yield
        except Exception as error:  # Orbax, TensorStore and TensorFlow have no common error type.
            if isinstance(error, TimeoutError | RuntimeError) and hosts.count() > 1:  # A lost peer, not the storage.
                raise
            if not files.is_remote(path) or _DENIED.search(_brief(error)):
                raise UserError(
                    f"Could not save {path}: {_brief(error)}. Earlier checkpoints are intact; free some space or fix "
                    "the storage, then run the same command to resume."
                ) from error
            self._failures += 1
            if hosts.count() > 1 or self._failures > len(bucket.WAITS):
                raise Outage(f"Could not save {path}: {_brief(error)}. Earlier checkpoints are intact.") from error
            log.warning("Could not save %s, and will try again: %s.", path, _brief(error))


def latest_params(checkpoints: files.PathLike) -> tuple[int, Params]:
    """The step and the NumPy parameters of the newest sound checkpoint. It changes nothing in the folder."""
    folder = files.absolute(checkpoints)
    for name in _in_order_of_trust(folder):
        if _marker(folder / name, _DIVERGED).exists():
            raise UserError(
                f"{folder.parent} has no checkpoint from before its run diverged. To use a later one all the same, "
                f"name it, as in {folder.parent}@{_step(name)}."
            )
        try:
            trees = _read(folder / name, _as_numpy, _on_this_host)
        except _Damaged as damage:
            log.warning("The checkpoint %s is damaged: %s. Trying the one before.", folder / name, damage)
            continue
        log.info("Using the weights of step %d in %s.", _step(name), folder)
        return _step(name), trees["params"]
    raise UserError(f"{folder} holds no checkpoint that can be loaded yet.")


def params_at(checkpoints: files.PathLike, step: int) -> Params:
    """The NumPy parameters of that very step. It changes nothing in the folder."""
    folder = files.absolute(checkpoints)
    return _read_named(folder / _name_of(folder, step), _as_numpy, _on_this_host)["params"]


def kept_steps(folder: files.Path) -> list[int]:
    """The steps that have a whole checkpoint, from the oldest. Those that are set aside count too."""
    return sorted({_step(name) for name in _in_order_of_trust(folder)})


def newest_sound_step(folder: files.Path) -> int | None:
    return max(map(_step, _sound(folder)), default=None)


def check_kept(folder: files.Path, step: int) -> None:
    """Refuses a step that has no checkpoint in a workdir's `folder` of them."""
    steps = kept_steps(folder)
    if step in steps:
        return
    kept = f"It keeps those of steps {some(steps, limit=200)}" if steps else "It has none at all"
    raise UserError(
        f"{folder.parent} has no checkpoint of step {step}. {kept}. "
        "The keys keep_checkpoints and keep_every say which ones a run keeps."
    )


def _name_of(folder: files.Path, step: int) -> str:
    check_kept(folder, step)
    return next(name for name in _in_order_of_trust(folder) if _step(name) == step)


def _as_numpy(metadata: Any) -> Trees:
    # The first release stored one checksum only, which covers the moments too.
    wanted = ["params"] if "params_checksum" in metadata.custom_metadata else ["params", "moments"]
    stored = {name: dict(metadata.metadata[name]) for name in wanted}
    return jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), stored)


def _on_this_host(attempt: Callable[[], str]) -> list[str]:
    return [attempt()]


def _read_named(path: files.Path, shapes_for: ShapesFor, on_hosts: OnHosts) -> Trees:
    """`_read` for a checkpoint that the user asked for, so that no other may stand in for it."""
    if _marker(path, _DIVERGED).exists():
        log.warning("%s was saved after its run had begun to diverge.", path)
    try:
        return _read(path, shapes_for, on_hosts)
    except _Damaged as damage:
        others = [step for step in kept_steps(path.parent) if step != _step(path.name)]
        advice = f"Name another step: {some(others, limit=200)}." if others else "The run has no other."
        raise UserError(f"The checkpoint {path} is damaged: {damage}. {advice}") from damage


def _read(path: files.Path, shapes_for: ShapesFor, on_hosts: OnHosts) -> Trees:
    """The one reader: loads the trees that `shapes_for(metadata)` describes, and verifies their checksum."""
    try:
        return _read_and_verify(path, shapes_for, on_hosts, from_copy=False)
    except _Damaged:
        if not files.is_remote(path):
            raise
        # Orbax takes some failed requests for missing files, so only a copy can tell an outage from damage.
        return _read_and_verify(path, shapes_for, on_hosts, from_copy=True)


def _read_and_verify(path: files.Path, shapes_for: ShapesFor, on_hosts: OnHosts, from_copy: bool) -> Trees:
    trees: Trees = {}
    stored: dict[str, Any] = {}

    def load() -> str:
        """Returns what is wrong with the files, if anything."""
        with _local_copy(path) if from_copy else contextlib.nullcontext(path) as folder:
            try:
                with _context(alone=True):  # With barriers, a host that cannot read its share would strand the others.
                    metadata: Any = ocp.checkpointables_metadata(str(folder))
                    stored.update(metadata.custom_metadata)
                    files.check_version(stored["format_version"], FORMAT_VERSION, path)
                    trees.update(ocp.load_checkpointables(str(folder), shapes_for(metadata)))
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore have no common error type.
                if not files.is_remote(folder) and _is_the_machines_fault(error):
                    raise UserError(f"Could not load {path}, though it may be sound: {_brief(error)}.") from error
                return _brief(error)
        return ""

    for damage in on_hosts(load):
        if damage:
            raise _Damaged(damage)
    checksums, _ = _inspect(trees)
    if _total(checksums) != stored["checksum" if "moments" in trees else "params_checksum"]:
        raise _Damaged("its contents do not match their checksum")
    # Releases that stored no counts never skipped a step.
    return trees | {"skips": Skips(stored.get("skipped_steps", 0), stored.get("skipped_in_a_row", 0))}


def _is_the_machines_fault(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return True
    return isinstance(error, MemoryError) or bool(_NOT_DAMAGE.search(_brief(error)))


@contextlib.contextmanager
def _local_copy(path: files.Path) -> Iterator[files.Path]:
    with tempfile.TemporaryDirectory(prefix="bertjax-") as scratch:
        copy = files.path(scratch) / path.name
        for file in files.walk(path):
            with file.open("rb") as source, files.replacing(copy / str(file.relative_to(path))) as target:
                shutil.copyfileobj(source, target)
        yield copy


def _trees(state: State) -> Trees:
    return {"params": state.params, "moments": state.moments}


def _state(trees: Trees, shapes: State) -> State:
    return State(
        trained={part: trees["params"][part] for part in shapes.trained},
        moments=trees["moments"],
        frozen={part: trees["params"][part] for part in shapes.frozen},
        constants={},
        skips=jax.tree.map(
            lambda count, like: sharding.put_whole(np.int32(count), like.sharding), trees["skips"], shapes.skips
        ),
    )


@jax.jit
def _inspect(trees: Trees) -> tuple[dict[str, jax.Array], jax.Array]:
    """Returns each tree's checksum, and whether all values are finite.

    A checksum is the sum of all values' bits, which wraps around and so is the same on any mesh.
    """

    def checksum(tree: Any) -> jax.Array:
        sums = [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(tree)]
        return jnp.stack(sums).sum()

    zero_or_nan = sum((leaf * 0).sum() for leaf in jax.tree.leaves(trees))
    return {name: checksum(tree) for name, tree in trees.items()}, jnp.isfinite(zero_or_nan)


def _total(checksums: dict[str, jax.Array]) -> int:
    return sum(map(int, checksums.values())) % 2**32


@contextlib.contextmanager
def _context(alone: bool = False) -> Iterator[None]:
    """Surrounds a call to Orbax. It numbers its operations for the whole process, so two threads' runs take turns."""
    context = ocp.Context()
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    if alone and hosts.count() > 1:
        context.multiprocessing.primary_host = hosts.index()
        context.multiprocessing.active_processes = {hosts.index()}
    with _ONE_AT_A_TIME:
        for response in list(_unfinished_saves):
            with contextlib.suppress(Exception):  # The run that began it reports its failure.
                response.result()
        with context:
            yield


def _in_order_of_trust(folder: files.Path) -> list[str]:
    """The sound checkpoints; then, as a last resort, those that are set aside."""
    set_aside = [name for name, marks in _listing(folder).items() if marks and _INCOMPLETE not in marks]
    return _sound(folder) + set_aside


def _sound(folder: files.Path) -> list[str]:
    """The complete checkpoints that are marked neither damaged nor diverged, newest first."""
    return [
        name
        for name, marks in _listing(folder).items()
        if not marks or (marks == {_INCOMPLETE} and (folder / name / _COMMIT_FILE).exists())
    ]


def _listing(folder: files.Path) -> dict[str, set[str]]:
    """Returns each checkpoint's name and markers, newest first."""
    entries = {path.name for path in folder.iterdir()} if folder.exists() else set()
    names = sorted(filter(_NAME.fullmatch, entries), key=lambda name: (_step(name), len(name), name), reverse=True)
    kinds = (_INCOMPLETE, _DAMAGED, _DIVERGED)
    return {name: {kind for kind in kinds if f"{name}.{kind}" in entries} for name in names}


def _take_back(path: files.Path) -> None:
    """Makes a checkpoint that was set aside an ordinary one again, since the run is resuming from it."""
    if _marker(path, _DIVERGED).exists():
        log.warning("There is no checkpoint from before this run diverged, so it will probably diverge again.")
    for kind in (_DAMAGED, _DIVERGED):
        _marker(path, kind).unlink(missing_ok=True)


def _delete(path: files.Path) -> None:
    _marker(path, _INCOMPLETE).touch()
    (path / _COMMIT_FILE).unlink(missing_ok=True)
    path.rmtree(missing_ok=True)
    _marker(path, _INCOMPLETE).unlink(missing_ok=True)


def _step(name: str) -> int:
    return int(name.partition("-")[0])


def _marker(path: files.Path, kind: str) -> files.Path:
    return path.with_name(f"{path.name}.{kind}")


def _brief(error: BaseException) -> str:
    """The innermost cause, without the request's details that TensorStore appends in brackets."""
    while error.__cause__:
        error = error.__cause__
    message = " ".join(str(error).split())
    system_error = re.search(r"OS error \d+: [^\]]*", message)
    summary, _, _ = message.partition(" [")
    brief = f"{type(error).__name__}: {summary[:400].rstrip('.')}"
    return f"{brief}: {system_error.group()}" if system_error else brief
