"""A run's folder: who may use it, and whether it holds this run or another."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from bertjax.errors import UserError
from bertjax.system import files, hosts, lock

FORMAT_VERSION = 1

# A resumed run may change these, as none of them alters the result beyond rounding.
_FREE = re.compile(
    r"mesh\..*|.*_every|.*_minutes|accumulation|remat|attention|precision|keep_checkpoints|profile_steps"
    r"|data\.(store|parallel)|versions\..*|format_version"
)
_LIBRARIES = ("bertjax", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "tensorflow")


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: files.Path

    @property
    def model(self) -> files.Path:
        return self.path / "model"

    @property
    def blueprint(self) -> files.Path:
        """The model's folder without its weights, which makes an unfinished run loadable."""
        return self.path / "blueprint"

    @property
    def checkpoints(self) -> files.Path:
        return self.path / "checkpoints"

    def is_finished(self) -> bool:
        return hosts.first((self.model / "config.json").exists)

    def check(self, config: Mapping[str, Any], fingerprints: Mapping[str, str | None]) -> None:
        """Refuses to continue another run's progress, naming what differs.

        `config` is plain data. A key that names files is compared by its entry in `fingerprints` instead, so that the
        files may move; an entry of None is not known yet and is skipped. So are keys that the stored run predates.
        """
        hosts.first(lambda: self._check(config, fingerprints))

    def record(self, config: Mapping[str, Any], fingerprints: Mapping[str, str | None]) -> None:
        """Checks, then writes config.json."""
        self.check(config, fingerprints)
        extras = {"fingerprints": dict(fingerprints), "versions": _versions(), "format_version": FORMAT_VERSION}
        hosts.first(lambda: files.write_json(self.path / "config.json", {**config, **extras}))

    def _check(self, config: Mapping[str, Any], fingerprints: Mapping[str, str | None]) -> None:
        file = self.path / "config.json"
        has_progress = self.model.exists() or (self.checkpoints.exists() and any(self.checkpoints.iterdir()))
        if not file.exists() and not has_progress:
            return
        stored = files.read_json(file) if file.exists() else None
        if not isinstance(stored, dict) or "fingerprints" not in stored:
            raise UserError(f"{self.path} holds files that are not a bertjax run's. Choose another --workdir.")
        files.check_version(stored.get("format_version"), FORMAT_VERSION, file)
        before, now = _flatten(stored), _flatten(config)
        differences = [
            f"{key} was {before[key]!r} and is now {value!r}"
            for key, value in now.items()
            if key not in fingerprints and not _FREE.fullmatch(key) and before.get(key, value) != value
        ] + [
            f"{key} has other contents (it was {before.get(key)!r} and is now {now.get(key)!r})"
            for key, value in fingerprints.items()
            if value is not None and stored["fingerprints"].get(key, value) != value
        ]
        if differences and has_progress:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(differences)}. Restore those settings to resume it, or "
                "choose another --workdir (with --config.init set to this one, to start from its weights)."
            )


@contextlib.contextmanager
def claim(name: files.PathLike) -> Iterator[Workdir]:
    """Locks a workdir for all hosts, checks that they share it, and keeps compiled programs in it."""
    path = files.absolute(name)
    with contextlib.ExitStack() as stack:
        hosts.first(lambda: stack.enter_context(lock.hold(path)))
        if hosts.count() > 1:
            check_shared(path, "--workdir")
        if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            jax.config.update("jax_compilation_cache_dir", str(path / "compilation_cache"))
        yield Workdir(path)


def check_shared(folder: files.Path, key: str) -> None:
    token = hosts.first(lambda: uuid.uuid4().hex)
    file = folder / f".shared-{token}"
    hosts.first(lambda: files.write_text(file, token))

    def sees_it() -> bool:
        for _ in range(10):  # A network file system may need a moment.
            if file.exists():
                return True
            time.sleep(0.5)
        return False

    blind = [str(host) for host, seen in enumerate(hosts.each(sees_it)) if not seen]
    hosts.first(file.unlink)
    if blind:
        raise UserError(
            f"Host {', '.join(blind)} cannot see what host 0 writes in its {key}. All hosts must share that folder: "
            "use a gs:// path or a network file system."
        )


def _flatten(value: Any, key: str = "") -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"count": len(value), **{str(index): item for index, item in enumerate(value)}}
    if not isinstance(value, Mapping):
        return {key.lstrip("."): value}
    return {name: leaf for part, item in value.items() for name, leaf in _flatten(item, f"{key}.{part}").items()}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions
