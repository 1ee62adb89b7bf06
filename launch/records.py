"""What a launch keeps in the workdir. The launcher and the workers talk only through these objects.

A launch is the life of one slice. Its folder, WORKDIR/launch/<time>-<job's fingerprint>, holds:

    code.tar.gz                             the checkout and job.json
    check-wanted                            there if this slice is to run `check` before the trainer
    check-passed, check.json                that it did, and what `check` reported
    started/<position>                      the hosts that need no further ssh, by their place in the slice's list
    logs/<worker>.log                       everything a worker printed
    exits/<round>/<worker>_<code>_<step>    in the name, so that one listing reads every worker's
    heartbeat.json                          worker 0's sign of life
    result.json                             how the launch ended

A worker's number is the one that JAX gives its host, so worker 0 is the one whose trainer logs the progress.
"""

import calendar
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import gcloud

# Outcomes. Only a lost slice is replaced.
FINISHED, FAILED, STOPPED, LOST = "finished", "failed", "stopped", "lost"

# Stages, as messages name them.
INSTALLATION, CHECK, TRAINER = "installation", "check", "trainer"

_TIME_FORMAT = "%Y%m%d-%H%M%S"
_CHECKPOINT = re.compile(r"(\d+)(-\d+)?")


class Result(NamedTuple):
    outcome: str
    reason: str
    worker: int | None = None  # Whose log explains a failure.


class Exit(NamedTuple):
    code: int | None  # None from a worker that is shutting down.
    step: int  # The newest checkpoint that the worker saw.


class Round(NamedTuple):
    """One command that all the workers run together."""

    stage: str
    attempt: int  # From 1 in each stage.


class Heartbeat(NamedTuple):
    time: float
    attempt: int
    log_bytes: int
    stage: str
    can_release: bool = False  # Whether Google has confirmed that the workers may delete their slice.
    release_problem: str = "its code does not test that"


def commit_pattern(workdir: str) -> str:
    return f"{workdir}/checkpoints/*/commit_success.txt"


def newest_step(workdir: str) -> int:
    """Returns the step of the newest checkpoint that is complete and not marked as damaged, or 0."""
    committed = [url.split("/")[-2] for url in gcloud.matches(commit_pattern(workdir))]
    if not committed:
        return 0
    beside = gcloud.names(f"{workdir}/checkpoints")
    sound = [_CHECKPOINT.fullmatch(name) for name in committed if f"{name}.damaged" not in beside]
    return max((int(match[1]) for match in sound if match), default=0)


@dataclass(frozen=True)
class Launch:
    workdir: str
    id: str

    @classmethod
    def new(cls, workdir: str, fingerprint: str) -> "Launch":
        now = time.time()
        stamp = time.strftime(_TIME_FORMAT, time.gmtime(now))
        return cls(workdir, f"{stamp}-{int(now % 1 * 1000):03d}-{fingerprint}")

    @classmethod
    def newest(cls, workdir: str) -> "Launch | None":
        ids = gcloud.names(f"{workdir}/launch")
        return cls(workdir, max(ids)) if ids else None

    @classmethod
    def from_mark(cls, description: str) -> "Launch | None":
        """Returns the launch that made a cloud resource, or None if something else did."""
        words = description.split(" ", 4)
        return cls(words[4], words[2]) if len(words) == 5 and words[:2] == ["bertjax", "launch"] else None

    @property
    def mark(self) -> str:
        """The description of every cloud resource that this launch creates."""
        return f"bertjax launch {self.id} of {self.workdir}"

    @property
    def fingerprint(self) -> str:
        return self.id.rpartition("-")[2]

    @property
    def age(self) -> float:
        """Seconds since just before the slice was asked for."""
        stamp = self.id.rsplit("-", 2)[0]
        return time.time() - calendar.timegm(time.strptime(stamp, _TIME_FORMAT))

    @property
    def passed_checks_pattern(self) -> str:
        """Matches the record of a passed check in any launch of the same job."""
        return f"{self.workdir}/launch/*-{self.fingerprint}/check-passed"

    @property
    def folder_on_worker(self) -> str:
        return f"bertjax-{self.id}"

    def url(self, name: str) -> str:
        return f"{self.workdir}/launch/{self.id}/{name}"

    def log_url(self, worker: int) -> str:
        return self.url(f"logs/{worker}.log")

    def started(self) -> set[int]:
        return {int(name) for name in gcloud.names(self.url("started"))}

    def write_started(self, position: int) -> None:
        gcloud.write(self.url(f"started/{position}"), b"\n")

    def job_passed_check(self) -> bool:
        return bool(gcloud.matches(self.passed_checks_pattern))

    def wants_check(self) -> bool:
        return bool(gcloud.matches(self.url("check-wanted")))

    def write_check_wanted(self) -> None:
        gcloud.write(self.url("check-wanted"), b"\n")

    def write_check_passed(self) -> None:
        gcloud.write(self.url("check-passed"), b"\n")

    def exits(self, round: Round) -> dict[int, Exit]:
        exits = {}
        for name in gcloud.names(self._exits_url(round)):
            worker, code, step = name.split("_")
            exits[int(worker)] = Exit(None if code == "None" else int(code), int(step))
        return exits

    def write_exit(self, round: Round, worker: int, exit: Exit) -> None:
        gcloud.write(f"{self._exits_url(round)}/{worker}_{exit.code}_{exit.step}", b"\n")

    def _exits_url(self, round: Round) -> str:
        return self.url(f"exits/{round.stage}-{round.attempt}")

    def heartbeat(self) -> Heartbeat | None:
        data = gcloud.read(self.url("heartbeat.json"))
        if not data:
            return None
        fields = json.loads(data)
        # Workers that record no stage call the installation attempt 0.
        fields.setdefault("stage", TRAINER if fields["attempt"] else INSTALLATION)
        return Heartbeat(**fields)

    def write_heartbeat(self, beat: Heartbeat) -> None:
        gcloud.write(self.url("heartbeat.json"), json.dumps(beat._asdict()).encode())

    def result(self) -> Result | None:
        data = gcloud.read(self.url("result.json"))
        return Result(**json.loads(data)) if data else None

    def write_result(self, result: Result) -> None:
        # The first word stands: workers that `down` is deleting must not turn "stopped" into "lost".
        with suppress(gcloud.AlreadyExists):
            gcloud.write(self.url("result.json"), json.dumps(result._asdict()).encode(), "--no-clobber")
