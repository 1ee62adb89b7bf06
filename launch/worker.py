"""Runs on every host of a slice: installs, trains, retries, and releases the slice, with no help from the launcher.

Usage: python3 launch/worker.py LAUNCH_ID WORKER HOSTS, beside the job.json of an unpacked bundle.

Attempt 0 is the installation, and each later attempt is one start of the trainer. After each, every worker reports its
exit code to the workdir and reads the others', so that all take the same decision. Runs under the image's Python 3.10.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gcloud
from gcloud import LaunchError
from records import FAILED, FINISHED, LOST, Exit, Launch, Result, newest_step

RETRY = 75
INSTALL = ["sh", "launch/install.sh"]
STARTED = "bertjax worker started"
LOG = Path("worker.log")


def log(message: str) -> None:
    gcloud.say(f"[worker {time.strftime('%Y-%m-%d %H:%M:%S')}] {message}")


@contextmanager
def tolerating_outage() -> Iterator[None]:
    """Trouble with the bucket must stop neither the training nor the release of the slice."""
    try:
        yield
    except LaunchError as error:
        log(f"Warning: {error}")


def verdict(exits: dict[int, Exit], hosts: int, attempt: int) -> Result | None:
    """Returns how an attempt ends the launch, or None if another should follow."""
    # A host that goes down can crash its peers in any way. A real failure will show again on the next slice.
    if leaving := sorted(worker for worker, exit in exits.items() if exit.code is None):
        return Result(LOST, f"worker {leaving[0]} was shut down")
    if failed := sorted(worker for worker, exit in exits.items() if exit.code not in (0, RETRY)):
        code = exits[failed[0]].code or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return Result(FAILED, f"the {'trainer' if attempt else 'installation'} {how} on worker {failed[0]}", failed[0])
    if missing := sorted(set(range(hosts)) - set(exits)):
        return Result(LOST, f"worker {missing[0]} stopped answering")
    succeeded = all(exit.code == 0 for exit in exits.values())
    if attempt == 0:
        return None if succeeded else Result(LOST, "the installation did not finish on every worker")
    return Result(FINISHED, "the trainer finished on every worker") if succeeded else None


class Worker:
    def __init__(self, launch_id: str, index: int, hosts: int) -> None:
        self.index, self.hosts = index, hosts
        self.job = json.loads(Path("job.json").read_text())
        self.launch = Launch(self.job["workdir"], launch_id)
        self.poll, self.patience = self.job["poll"], self.job["patience"]
        self.attempt = self.uploaded = 0
        self.leaving = False

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "leaving", True))
        if self.index == 0:
            try:
                gcloud.run(self.job["describe"])
            except LaunchError as error:
                log(f"Warning: this slice probably cannot release itself, so keep `up` running. {error}")
        best_step = stalls = 0
        while True:
            exits = self.exchange(self.supervise(self.job["command"] if self.attempt else INSTALL))
            result = verdict(exits, self.hosts, self.attempt)
            step = max(exit.step for exit in exits.values())
            stalls = stalls + 1 if self.attempt and step <= best_step else 0
            best_step = max(best_step, step)
            if not result and stalls > self.job["retries"]:
                result = Result(FAILED, f"the trainer asked for a retry {stalls} times with no new checkpoint", 0)
            if result:
                break
            self.attempt += 1
        log(f"{result.outcome.capitalize()}: {result.reason}.")
        if self.index == min((worker for worker, exit in exits.items() if exit.code is not None), default=None):
            self.release(result)

    def supervise(self, command: list[str]) -> int | None:
        """Runs a command to its end, stopping it if the other workers have left it behind."""
        log(f"Attempt {self.attempt}: {command}")
        try:
            child = subprocess.Popen(command, env={**os.environ, "PYTHONUNBUFFERED": "1"})
        except OSError as error:
            log(str(error))
            return 127
        stop_at, signalled = float("inf"), False
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(self.poll)
                break
            with tolerating_outage():
                self.publish()
                if exits := self.launch.exits(self.attempt):
                    # The peers of a host that has failed or gone may hang on it for ever, and bill meanwhile.
                    hopeless = any(exit.code not in (0, RETRY) for exit in exits.values())
                    stop_at = min(stop_at, time.monotonic() + (0 if hopeless else self.patience))
            if not signalled and (self.leaving or time.monotonic() >= stop_at):
                log("Stopping it, since " + ("this host is shutting down." if self.leaving else "a peer has ended."))
                child.terminate()
                stop_at, signalled = time.monotonic() + self.patience / 5, True
            elif signalled and time.monotonic() >= stop_at:
                child.kill()
        code = child.returncode
        log(f"Attempt {self.attempt} ended with code {code}.")
        if self.leaving:
            return None
        # SIGTERM kills a trainer that has not yet set its handler.
        return RETRY if code == -signal.SIGTERM or (signalled and code < 0) else code

    def exchange(self, code: int | None) -> dict[int, Exit]:
        """Reports this worker's exit, and returns those of all the workers that report in time."""
        exits, reported = {self.index: Exit(code, 0)}, False
        deadline = time.monotonic() + 2 * self.patience  # Long enough for a peer to stop its own hung trainer.
        while True:
            with tolerating_outage():
                self.publish()  # Before the report, after which the slice may be deleted at any moment.
                if not reported:
                    self.launch.write_exit(self.attempt, self.index, Exit(code, newest_step(self.launch.workdir)))
                    reported = True
                exits.update(self.launch.exits(self.attempt))
            if self.leaving:
                exits[self.index] = Exit(None, 0)
            complete = reported and len(exits) == self.hosts
            if complete or any(exit.code is None for exit in exits.values()) or time.monotonic() > deadline:
                return exits
            time.sleep(self.poll)

    def publish(self) -> None:
        if LOG.stat().st_size != self.uploaded:
            text = LOG.read_bytes()
            gcloud.write(self.launch.log_url(self.index), text)
            self.uploaded = len(text)
        if self.index == 0:
            self.launch.write_heartbeat(self.attempt, self.uploaded)

    def release(self, result: Result) -> None:
        log("Releasing the slice.")
        for _ in range(3):
            with tolerating_outage():
                self.publish()
                self.launch.write_result(result)
                break
            time.sleep(self.poll)
        for _ in range(3):
            with tolerating_outage():
                gcloud.run(self.job["delete"])  # Google completes this although the caller goes down with the slice.
                return
            time.sleep(self.poll)
        log("Could not release the slice. It bills until `up` or `down` deletes it.")
        with tolerating_outage():
            self.publish()


def detach(worker: Worker) -> None:
    """Leaves exactly one `serve` running on this host, however often gcloud repeats the ssh command."""
    if os.fork():
        return
    os.setsid()
    try:
        # Claimed after the fork, so that a dropped connection cannot leave a claim with nothing behind it.
        output = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
    except FileExistsError:
        os._exit(0)
    # ssh stays open for as long as any process holds its streams.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    worker.serve()
    os._exit(0)


def main() -> None:
    worker = Worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    detach(worker)
    try:
        worker.launch.write_started(worker.index)
    except LaunchError as error:
        sys.exit(f"The slice's service account cannot write to {worker.launch.workdir}: {error}")
    print(STARTED)


if __name__ == "__main__":
    main()
