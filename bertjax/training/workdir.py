"""A run's folder: who may use it, and whether it holds this run or another."""

import contextlib
import dataclasses
import logging
import pathlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from bertjax.data.corpus import listing
from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.system import cache, files, hosts, lock, process, runtime
from bertjax.text import kinds
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing
from bertjax.training import stored
from bertjax.training.stored import BEFORE_THE_KEY_EXISTED, FREE_KEYS, SET_BY_USER, SHIPPED_CONFIG

FORMAT_VERSION = 1
CONFIG = "config.json"

MODEL_DEFAULTS = {f"model.{name}": value for name, value in dataclasses.asdict(ModelConfig()).items()}

Fingerprints = Mapping[str, str | None]  # Of the files that a key names. None is not known yet.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: files.Path
    held: lock.Held = dataclasses.field(default_factory=lock.Held, compare=False)  # Set by `claim`.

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

    @property
    def _spare_config(self) -> files.Path:
        """Returns the path of the config's spare copy.

        Without its config, a run's checkpoints could not be told from another's.
        """
        return self.path / f".spare-{CONFIG}"

    def stored_config(self) -> dict[str, Any] | None:
        """What `record` last wrote, or None if no run has."""
        for file in (self.path / CONFIG, self._spare_config):
            if files.has_content(file):
                stored = files.read_json(file)
                if not isinstance(stored, dict) or "fingerprints" not in stored:
                    raise UserError(f"{self.path} holds files that are not a bertjax run's. Choose another --workdir.")
                files.check_version(stored.get("format_version"), FORMAT_VERSION, file)
                return stored
        return None

    def has_progress(self) -> bool:
        has_checkpoints = self.checkpoints.exists() and any(self.checkpoints.iterdir())
        return has_checkpoints or self.model.exists()

    def begun_runs(self) -> list["Workdir"]:
        """Returns those of a sweep's trials that have made progress, and then this run if it has."""
        trials = [Workdir(folder) for folder in sorted((self.path / "trials").glob("*")) if folder.is_dir()]
        return [run for run in (*trials, self) if run.has_progress() and run.stored_config()]

    def begun_run(self) -> "Workdir | None":
        """Returns this run if it has made progress, or for a sweep a trial that has. All trials start alike."""
        return next(iter(self.begun_runs()), None)

    def kept_tokenizer(self) -> Tokenizer | None:
        """The one that the run here trains with, if it has a blueprint."""
        file = kinds.find(self.blueprint)
        return kinds.read(file, Casing()) if file else None

    def tokenizer_as_begun(self, tokenizer: Tokenizer) -> Tokenizer:
        """Returns the tokenizer that the run here began with, if it has the pieces of `tokenizer`; otherwise that one.

        Another release may have read other rules from the same files.
        """
        run = self.begun_run()
        stored = run and run.stored_config()
        if not (run and stored):
            return tokenizer
        earlier = tokenizer.as_the_first_release_read_it()
        in_blueprint = run.kept_tokenizer()  # A sweep whose trials were deleted has none.
        kept = in_blueprint or earlier
        began_with_it = any(str(found).startswith(kept.fingerprint) for found in stored["fingerprints"].values())
        if not began_with_it or kept.pieces not in (tokenizer.pieces, earlier.pieces):
            return tokenizer
        if kept.fingerprint != tokenizer.fingerprint:
            log.info("This run began with other settings than its tokenizer's files now give, and goes on so.")
            return kept
        return kept if in_blueprint and kept.template != tokenizer.template else tokenizer

    def check(self, config: Mapping[str, Any], fingerprints: Fingerprints) -> None:
        """Refuses to continue another run's progress, naming what differs.

        `config` is plain data. A key that names files is compared by its entry in `fingerprints` instead, so that the
        files may move.
        """
        hosts.first(lambda: self._check(config, fingerprints))

    def record(
        self, config: Mapping[str, Any], fingerprints: Fingerprints, notes: Mapping[str, Any] | None = None
    ) -> None:
        """Checks, then writes config.json. `notes` are stored beside the keys, and never compared."""
        self.check(config, fingerprints)
        extras: dict[str, Any] = {
            "fingerprints": dict(fingerprints),
            "versions": runtime.installed_versions(),
            "format_version": FORMAT_VERSION,
        }
        if fetched := stored.commits_of_this_run():
            extras[stored.COMMITS_KEY] = sorted(fetched.items())

        def write() -> None:
            for file in (self._spare_config, self.path / CONFIG):
                files.write_json(file, {**config, **(notes or {}), **extras})

        hosts.first(write)

    def _check(self, config: Mapping[str, Any], fingerprints: Fingerprints) -> None:
        stored = self.stored_config()
        if not self.has_progress():
            return
        if stored is None and self.blueprint.exists():
            raise UserError(
                f"{self.path / CONFIG} is gone, so it cannot be told whether this command continues the run there. "
                "Put that file back, or start from the run's weights in another --workdir, with "
                f"--config.init={self.path}."
            )
        if stored is None:
            raise UserError(f"{self.path} holds files that are not a bertjax run's. Choose another --workdir.")
        if changed := differences(stored, config, fingerprints):
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(changed)}. Restore those settings to resume it, or "
                "choose another --workdir (with --config.init set to this one, to start from its weights)."
            )
        if not files.has_content(self.path / CONFIG):
            files.write_json(self.path / CONFIG, stored)


@contextlib.contextmanager
def keeping_to_its_commits(name: files.PathLike) -> Iterator[None]:
    """Surrounds a run, so that it reads each Hugging Face model at the commit that it began with."""
    path = files.path(name)
    runs = Workdir(path).begun_runs()
    if not runs and (path / listing.MARKER).exists():  # A sweep over GLUE has a workdir for each task.
        runs = [run for child in path.iterdir() if child.is_dir() for run in Workdir(child).begun_runs()]
    configs = [run.stored_config() or {} for run in runs]
    with stored.keeping_to_commits(pair for config in configs for pair in config.get(stored.COMMITS_KEY, ())):
        yield


@contextlib.contextmanager
def claim(name: files.PathLike) -> Iterator[Workdir]:
    """Locks a workdir for all hosts, checks that they share it, and has compiled programs kept."""
    path = files.absolute(name)
    with contextlib.ExitStack() as stack:
        held = lock.Held()
        hosts.first(lambda: stack.enter_context(lock.hold(path, held)))
        hosts.first(lambda: listing.mark_as_own(path))
        if hosts.count() > 1:
            check_shared(path, "--workdir")
        if not process.is_guest():  # JAX has one such folder for the whole process.
            keep_compiled_programs(path / "compilation_cache")
        yield Workdir(path, held)


def keep_compiled_programs(folder: files.Path) -> None:
    """Has JAX keep compiled programs, unless the user has named a folder for them.

    The runs on a machine share its cache. One on several, or in a bucket, may restart elsewhere, so it uses `folder`.
    """
    is_on_one_machine = hosts.count() == 1 and not files.is_remote(folder)
    if is_on_one_machine and not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        cache.keep_compiled_programs()
    chosen = jax.config.jax_compilation_cache_dir or str(folder)  # type: ignore[attr-defined]
    jax.config.update("jax_compilation_cache_dir", chosen)
    if files.is_remote(chosen):  # On a GPU, XLA would keep files of its own there, and it cannot write to a bucket.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    elif chosen == str(folder):
        cache.drop_damaged_programs(pathlib.Path(folder))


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


def differences(
    stored: Mapping[str, Any],
    config: Mapping[str, Any],
    fingerprints: Fingerprints,
    may_change: Callable[[str], bool] = FREE_KEYS.__contains__,
) -> list[str]:
    """A sentence for each key in which `config` differs from a `stored` config.json."""
    before = BEFORE_THE_KEY_EXISTED | flatten(stored)
    now = flatten(config)
    found = []
    for key, value in now.items():
        if key in fingerprints or key in (SET_BY_USER, SHIPPED_CONFIG) or may_change(key):
            continue
        if key not in before and key in MODEL_DEFAULTS and value is None:  # Unset, so it is the starting model's.
            continue
        earlier = before.get(key, MODEL_DEFAULTS.get(key))
        if earlier != value:
            found.append(f"{key} was {earlier!r} and is now {value!r}")
    for key, fingerprint in fingerprints.items():
        if fingerprint is not None and stored["fingerprints"].get(key, "") != fingerprint:
            found.append(f"{key} has other contents (it was {before.get(key)!r} and is now {now.get(key)!r})")
    return found


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Values by dotted key. A list of sections, such as the phases, also gives its `count`."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"count": len(value), **{str(index): item for index, item in enumerate(value)}}
    if not isinstance(value, Mapping):
        return {key.lstrip("."): value}
    flat: dict[str, Any] = {}
    for name, item in value.items():
        flat |= flatten(item, f"{key}.{name}")
    return flat
