"""Training state in Orbax checkpoints. This is the only module that knows Orbax.

`checkpoints/STEP/` is complete once it holds Orbax's commit file; nothing is renamed. `STEP.incomplete` beside it
marks a folder that is being written or deleted, and `STEP.damaged` one that failed to load and is kept for inspection.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

from bertjax.errors import UserError
from bertjax.model.parameters import Params
from bertjax.system import files, hosts
from bertjax.training.step import State, all_params

FORMAT_VERSION = 1

_COMMIT_FILE = "commit_success.txt"
_NAME = re.compile(r"(\d+)(-\d+)?")  # A step saved again beside a damaged copy gets a suffix.

log = logging.getLogger(__name__)


class Checkpoints:
    """Keeps the newest `keep` checkpoints, and those at multiples of `keep_every`. All hosts call every method."""

    def __init__(self, folder: files.Path, keep: int, keep_every: int = 0):
        self._folder, self._keep, self._keep_every = folder, keep, keep_every
        self._saving: tuple[int, files.Path, Any] | None = None
        self.latest_step: int | None = None

    def restore(self, shapes: State) -> tuple[int, State] | None:
        """The newest checkpoint that loads, laid out as `shapes` says. None if the run has saved nothing."""
        names = hosts.first(self._tidy)
        for name in names:
            path = self._folder / name
            try:
                state = _load(path, shapes)
            except _Damaged as damage:
                log.warning(
                    "THE CHECKPOINT %s IS DAMAGED: %s. It is left in place; trying the one before.", path, damage
                )
                hosts.first(_marker(path, "damaged").touch)
                continue
            self.latest_step = _step(name)
            return self.latest_step, state
        if names:
            raise UserError(f"No checkpoint in {self._folder} can be loaded. Move that folder away to start again.")
        return None

    def save(self, step: int, state: State) -> bool:
        """Starts saving in the background. Returns False, and saves nothing, if any value is not finite."""
        self.wait()
        parts = _parts(state)
        checksum, finite = _inspect(parts)
        if not finite:
            return False
        with _saving(self._folder / str(step)):
            path = self._folder / hosts.first(lambda: self._begin(step))
            metadata = {"format_version": FORMAT_VERSION, "step": step, "checksum": int(checksum)}
            with _context():
                self._saving = step, path, ocp.save_checkpointables_async(path, parts, custom_metadata=metadata)
        return True

    def wait(self) -> None:
        """Waits for the save in progress, and only then removes older checkpoints."""
        if self._saving:
            (step, path, response), self._saving = self._saving, None
            with _saving(path):
                response.result()
            self.latest_step = step
            if hosts.index() == 0:
                _marker(path, "incomplete").unlink()
                self._prune()

    def _begin(self, step: int) -> str:
        name, attempt = str(step), 0
        while (self._folder / name).exists():
            attempt += 1
            name = f"{step}-{attempt}"
        self._folder.mkdir(parents=True, exist_ok=True)
        _marker(self._folder / name, "incomplete").touch()
        return name

    def _tidy(self) -> list[str]:
        """Clears what an interrupted save or deletion left, and returns the checkpoints, newest first."""
        for marker in list(self._folder.glob("*.incomplete")):
            path = self._folder / marker.stem
            if not (path / _COMMIT_FILE).exists():
                path.rmtree(missing_ok=True)
            marker.unlink()
        return _newest_first(self._folder)

    def _prune(self) -> None:
        sound = [name for name in _newest_first(self._folder) if not _marker(self._folder / name, "damaged").exists()]
        for name in sound[self._keep :]:
            if not (self._keep_every and _step(name) % self._keep_every == 0):
                path = self._folder / name
                _marker(path, "incomplete").touch()
                (path / _COMMIT_FILE).unlink(missing_ok=True)
                path.rmtree()
                _marker(path, "incomplete").unlink()


def latest_params(checkpoints: files.PathLike) -> Params:
    """The parameters in the newest checkpoint that loads, as NumPy arrays. It changes nothing in the folder."""
    folder = files.absolute(checkpoints)
    for name in _newest_first(folder):
        if not (folder / name / _COMMIT_FILE).exists():
            continue
        try:
            with _context(alone=True):
                metadata = _metadata(folder / name)
                shapes = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), metadata.metadata["params"])
                params = ocp.load_checkpointables(folder / name, {"params": shapes})["params"]
        except UserError:
            raise
        except Exception as error:
            log.warning("The checkpoint %s is damaged: %s. Trying the one before.", folder / name, _brief(error))
            continue
        log.info("Using the weights of step %d in %s.", _step(name), folder)
        return params
    raise UserError(f"{folder} holds no checkpoint that can be loaded yet.")


class _Damaged(Exception):
    pass


def _load(path: files.Path, shapes: State) -> State:
    loaded: dict[str, Any] = {}

    def attempt() -> str:
        try:
            with _context(alone=True):  # With barriers, a host that cannot read its part would strand the others.
                loaded.update(_metadata(path).custom_metadata)
                loaded["parts"] = ocp.load_checkpointables(path, _parts(shapes))
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore have no common error type.
            return _brief(error)
        return ""

    if problem := max(hosts.each(attempt)):
        raise _Damaged(problem)
    if int(_inspect(loaded["parts"])[0]) != loaded["checksum"]:
        raise _Damaged("its contents do not match their checksum")
    params = loaded["parts"]["params"]
    state = {group: {name: params[name] for name in shapes[group]} for group in ("params", "frozen")}
    return state | {"moments": loaded["parts"]["moments"]}


def _metadata(path: files.Path) -> Any:
    metadata = ocp.checkpointables_metadata(path)
    files.check_version(metadata.custom_metadata["format_version"], FORMAT_VERSION, path)  # type: ignore[index,call-overload]
    return metadata


def _parts(state: State) -> dict[str, Any]:
    return {"params": all_params(state), "moments": state["moments"]}


@jax.jit
def _inspect(parts: Any) -> tuple[jax.Array, jax.Array]:
    """The sum of all values' bits, which wraps around and so is the same on any mesh; and whether all are finite."""
    leaves = jax.tree.leaves(parts)
    sums = [jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in leaves]
    return jnp.stack(sums).sum(), jnp.isfinite(sum((leaf * 0).sum() for leaf in leaves))


def _context(alone: bool = False) -> Any:
    context = ocp.Context()
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    if alone and hosts.count() > 1:
        context.multiprocessing.primary_host = hosts.index()
        context.multiprocessing.active_processes = {hosts.index()}
    return context


@contextlib.contextmanager
def _saving(path: files.Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        if isinstance(error, TimeoutError):
            raise
        raise UserError(
            f"Could not save {path}: {_brief(error)}. Earlier checkpoints are intact; free some space or fix the "
            "storage, then run the same command to resume."
        ) from error


def _newest_first(folder: files.Path) -> list[str]:
    names = [path.name for path in folder.iterdir() if _NAME.fullmatch(path.name)] if folder.exists() else []
    return sorted(names, key=lambda name: (_step(name), name), reverse=True)


def _step(name: str) -> int:
    return int(name.partition("-")[0])


def _marker(path: files.Path, kind: str) -> files.Path:
    return path.with_name(f"{path.name}.{kind}")


def _brief(error: Exception) -> str:
    return " ".join(str(error).split(" [")[0].split())[:400].rstrip(".") or type(error).__name__
