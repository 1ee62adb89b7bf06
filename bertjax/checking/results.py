"""What a check is given and what it finds, and how the results are printed, written and kept through a crash.

`check` writes in one folder alone: a hidden one inside the workdir, which is removed at the end.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import pathlib
import platform
import re
import textwrap
import traceback
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from bertjax.errors import Outage, UserError
from bertjax.system import runtime

if TYPE_CHECKING:
    from bertjax.pretraining.inputs import Inputs
    from bertjax.pretraining.placement import Placement
    from bertjax.pretraining.recipe import Recipe, Settings


PASS, SKIPPED, WARN, FAIL = "pass", "skipped", "warn", "fail"
_BEST_TO_WORST = (PASS, SKIPPED, WARN, FAIL)
_PACKAGE = pathlib.Path(__file__).parents[1]
_RUNTIME_STATUS = re.compile(
    r"\b(RESOURCE_EXHAUSTED|INTERNAL|UNAVAILABLE|UNIMPLEMENTED|INVALID_ARGUMENT|FAILED_PRECONDITION|DEADLINE_EXCEEDED"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|ABORTED)\b"
)
_COLUMN = 22  # Where a printed detail starts.
_START_BYTES = 100  # Enough of a file to tell whether it is a report.


log = logging.getLogger(__name__)


class CheckResult(NamedTuple):
    """`detail` goes into bug reports, so it is made of our own words and figures alone.

    An error's message may hold a path, a host's name or the user's text. It goes in `cause`, which is only printed.
    """

    status: str
    detail: str
    cause: str = ""


def from_error(error: BaseException, advice: str, status: str = FAIL) -> CheckResult:
    facts = [type(error).__name__]
    if isinstance(error, OSError) and error.errno:
        facts.append(os.strerror(error.errno))
    if runtime_status := _RUNTIME_STATUS.search(str(error)):
        facts.append(runtime_status.group())
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if pathlib.Path(frame.filename).is_relative_to(_PACKAGE)]
    if own_frames:
        facts.append(f"at {pathlib.Path(own_frames[-1].filename).name}:{own_frames[-1].lineno}")
    return CheckResult(status, f"{advice} ({', '.join(facts)})", cause=str(error)[:2000])


def missing_package(error: ModuleNotFoundError) -> CheckResult:
    package, _, _ = (error.name or "a package").partition(".")
    return CheckResult(SKIPPED, f"It needs {package}, which is not installed. In the checkout, run `pip install .`.")


def together(parts: Sequence[CheckResult]) -> CheckResult:
    """One finding from several, with a line for each and the worst status."""
    status = max((part.status for part in parts), key=_BEST_TO_WORST.index)
    causes = [part.cause for part in parts if part.cause]
    return CheckResult(status, "\n".join(part.detail for part in parts), "\n".join(causes))


def worst_of_hosts(by_host: Sequence[CheckResult]) -> CheckResult:
    """Returns the worst of the hosts' results. It names the hosts that found it, unless all did."""
    worst = max(by_host, key=lambda finding: _BEST_TO_WORST.index(finding.status))
    alike = [str(host) for host, finding in enumerate(by_host) if finding.status == worst.status]
    if len(alike) == len(by_host):
        return worst
    return worst._replace(detail=f"On host {', '.join(alike)}: {worst.detail}")


class Journal:
    """Notes in a file. On several hosts the checks run in a child process, and its parent reads what it has left."""

    def __init__(self, file: IO[bytes]):
        self._file = file

    def begin(self, name: str) -> None:
        self._note({"begun": name})

    def record(self, name: str, finding: CheckResult) -> None:
        """A later finding replaces an earlier one of the same name."""
        self._note({"name": name, "finding": finding._asdict()})

    def record_devices(self, devices: dict[str, Any]) -> None:
        self._note({"devices": devices})

    def last_begun(self) -> str:
        return self._last("begun", "start")

    def devices(self) -> dict[str, Any]:
        return self._last("devices", {})

    def findings(self) -> dict[str, CheckResult]:
        return {note["name"]: CheckResult(**note["finding"]) for note in self._notes() if "finding" in note}

    def _note(self, note: dict[str, Any]) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(note).encode() + b"\n")

    def _notes(self) -> list[dict[str, Any]]:
        self._file.seek(0)
        return [json.loads(line) for line in self._file.read().splitlines()]

    def _last(self, key: str, default: Any) -> Any:
        return next((note[key] for note in reversed(self._notes()) if key in note), default)


def show(name: str, finding: CheckResult) -> None:
    lines = f"{finding.detail}\n{finding.cause}".strip()
    indented = textwrap.indent(lines, " " * _COLUMN).lstrip()
    print(f"{finding.status:9}{name}".ljust(_COLUMN) + indented, flush=True)


def check_writable(output: str) -> None:
    """Raises now what `write` would raise after all the checks, and refuses to replace anything but a report."""
    if "://" in output:
        return  # A bucket's client would not survive the fork that comes next. `write` looks there.
    file = pathlib.Path(output).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.open("a").close()
    if file.is_file():
        with file.open("rb") as stream:
            _refuse_other_file(output, stream.read(_START_BYTES))


def write(output: str, journal: Journal) -> None:
    host = {
        "system": platform.system(),
        "machine": platform.machine(),
        "cores": os.cpu_count(),
        "ram_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
    checks = [
        {"name": name, "status": finding.status, "detail": finding.detail}
        for name, finding in journal.findings().items()
    ]
    content = {"checks": checks, "versions": runtime.installed_versions(), "hardware": host | journal.devices()}
    try:
        from bertjax.system import files
    except ModuleNotFoundError:  # Without etils there are only local files.
        pathlib.Path(output).expanduser().write_text(json.dumps(content, indent=2) + "\n")
        return
    if files.is_remote(output) and files.path(output).exists():
        _refuse_other_file(output, files.read_range(output, 0, _START_BYTES))
    files.write_json(output, content)


@dataclasses.dataclass(frozen=True)
class CheckRequest:
    workdir: str | None
    output: str | None
    attention: str = "auto"
    settings: Settings | None = None
    why_no_settings: str = ""


@dataclasses.dataclass(frozen=True)
class ConfiguredRun:
    """The config's run, as `train` would lay it on these devices."""

    inputs: Inputs
    recipe: Recipe
    placement: Placement


@dataclasses.dataclass
class CheckContext:
    request: CheckRequest
    journal: Journal
    scratch: str | None  # The folder to write in. The workdir's check makes it the same on all hosts.
    own_run: ConfiguredRun | None = None  # From the config's check.
    step_seconds: dict[int, float] = dataclasses.field(default_factory=dict)  # By phase, from the step's check.


@contextlib.contextmanager
def reserve_scratch(workdir: str | None) -> Iterator[str | None]:
    """Names the folder without making it. Afterwards it is gone, and so is a workdir that was made only for it."""
    if workdir is None:
        yield None
        return
    is_remote = "://" in workdir
    if not is_remote:
        workdir = os.path.abspath(os.path.expanduser(workdir))
    folder = f"{workdir.rstrip('/')}/.check-{uuid.uuid4().hex}"
    absent_parents = [] if is_remote else [path for path in pathlib.Path(folder).parents if not os.path.exists(path)]
    try:
        yield folder
    finally:
        if is_remote or os.path.exists(folder):
            _remove(folder)
        for parent in absent_parents:
            with contextlib.suppress(OSError):  # It was never made, or something else has come into it.
                parent.rmdir()


def _refuse_other_file(output: str, start: bytes) -> None:
    if start and not re.match(rb'{\s*"checks":', start):
        raise UserError(f"{output} exists and is not a check's report, so it is left alone. Choose another --output.")


def _remove(folder: str) -> None:
    try:
        from bertjax.system import files

        files.path(folder).rmtree(missing_ok=True)
    except ModuleNotFoundError:  # Then nothing was written either.
        pass
    except (OSError, Outage) as error:
        log.warning("Could not remove %s; delete it if it is there (%s).", folder, error)
