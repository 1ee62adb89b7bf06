"""What a launch keeps in the workdir. The launcher and the workers talk only through these objects.

A launch is the life of one slice. Its folder, WORKDIR/launch/<time>-<job's fingerprint>, holds:

    code.tar.gz                               the checkout and job.json
    started/<worker>                          the workers that need no further ssh
    logs/<worker>.log                         everything a worker printed
    exits/<attempt>/<worker>_<code>_<step>    in the name, so that one listing reads every worker's
    heartbeat.json                            worker 0's sign of life
    result.json                               how the launch ended
"""

import json
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import gcloud

# Outcomes. Only a lost slice is replaced.
FINISHED, FAILED, STOPPED, LOST = "finished", "failed", "stopped", "lost"


class Result(NamedTuple):
    outcome: str
    reason: str
    worker: int | None = None  # Whose log explains a failure.


class Exit(NamedTuple):
    code: int | None  # None from a worker that is shutting down.
    step: int  # The newest checkpoint that the worker saw.


def newest_step(workdir: str) -> int:
    """Returns the step of the newest checkpoint, or 0."""
    return max((int(name) for name in gcloud.names(f"{workdir}/checkpoints") if name.isdecimal()), default=0)


@dataclass(frozen=True)
class Launch:
    workdir: str
    id: str

    @classmethod
    def new(cls, workdir: str, fingerprint: str) -> "Launch":
        now = time.time()
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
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
    def folder_on_worker(self) -> str:
        return f"bertjax-{self.id}"

    def url(self, name: str) -> str:
        return f"{self.workdir}/launch/{self.id}/{name}"

    def log_url(self, worker: int) -> str:
        return self.url(f"logs/{worker}.log")

    def started(self) -> set[int]:
        return {int(name) for name in gcloud.names(self.url("started"))}

    def write_started(self, worker: int) -> None:
        gcloud.write(self.url(f"started/{worker}"), b"\n")

    def exits(self, attempt: int) -> dict[int, Exit]:
        rows = (name.split("_") for name in gcloud.names(self.url(f"exits/{attempt}")))
        return {int(worker): Exit(None if code == "None" else int(code), int(step)) for worker, code, step in rows}

    def write_exit(self, attempt: int, worker: int, exit: Exit) -> None:
        gcloud.write(self.url(f"exits/{attempt}/{worker}_{exit.code}_{exit.step}"), b"\n")

    def heartbeat(self) -> dict[str, Any]:
        return json.loads(gcloud.read(self.url("heartbeat.json")) or b"{}")

    def write_heartbeat(self, attempt: int, log_bytes: int) -> None:
        beat = {"time": time.time(), "attempt": attempt, "log_bytes": log_bytes}
        gcloud.write(self.url("heartbeat.json"), json.dumps(beat).encode())

    def result(self) -> Result | None:
        data = gcloud.read(self.url("result.json"))
        return Result(**json.loads(data)) if data else None

    def write_result(self, result: Result) -> None:
        # The first word stands: workers that `down` is deleting must not turn "stopped" into "lost".
        gcloud.write(self.url("result.json"), json.dumps(result._asdict()).encode(), "--no-clobber")
