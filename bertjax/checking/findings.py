"""What one check found."""

import os
import pathlib
import re
import traceback
from collections.abc import Sequence
from typing import NamedTuple

PASS, SKIPPED, WARN, FAIL = "pass", "skipped", "warn", "fail"
_BEST_TO_WORST = (PASS, SKIPPED, WARN, FAIL)

_PACKAGE = pathlib.Path(__file__).parents[1]
_RUNTIME_STATUS = re.compile(
    r"\b(RESOURCE_EXHAUSTED|INTERNAL|UNAVAILABLE|UNIMPLEMENTED|INVALID_ARGUMENT|FAILED_PRECONDITION|DEADLINE_EXCEEDED"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|ABORTED)\b"
)


class Finding(NamedTuple):
    """`detail` goes into bug reports, so it is made of our own words and figures alone.

    An error's message may hold a path, a host's name or the user's text. It goes in `cause`, which is only printed.
    """

    status: str
    detail: str
    cause: str = ""


def from_error(error: BaseException, advice: str, status: str = FAIL) -> Finding:
    facts = [type(error).__name__]
    if isinstance(error, OSError) and error.errno:
        facts.append(os.strerror(error.errno))
    if runtime_status := _RUNTIME_STATUS.search(str(error)):
        facts.append(runtime_status.group())
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if pathlib.Path(frame.filename).is_relative_to(_PACKAGE)]
    if own_frames:
        facts.append(f"at {pathlib.Path(own_frames[-1].filename).name}:{own_frames[-1].lineno}")
    return Finding(status, f"{advice} ({', '.join(facts)})", cause=str(error)[:2000])


def missing_package(error: ModuleNotFoundError) -> Finding:
    package, _, _ = (error.name or "a package").partition(".")
    return Finding(SKIPPED, f"It needs {package}, which is not installed. In the checkout, run `pip install .`.")


def together(parts: Sequence[Finding]) -> Finding:
    """One finding from several, with a line for each and the worst status."""
    status = max((part.status for part in parts), key=_BEST_TO_WORST.index)
    causes = [part.cause for part in parts if part.cause]
    return Finding(status, "\n".join(part.detail for part in parts), "\n".join(causes))


def worst_of_hosts(by_host: Sequence[Finding]) -> Finding:
    """It names the hosts that found it, unless all did."""
    worst = max(by_host, key=lambda finding: _BEST_TO_WORST.index(finding.status))
    alike = [str(host) for host, finding in enumerate(by_host) if finding.status == worst.status]
    if len(alike) == len(by_host):
        return worst
    return worst._replace(detail=f"On host {', '.join(alike)}: {worst.detail}")
