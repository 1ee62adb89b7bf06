"""Reports a run's metrics to Weights & Biases or MLflow, from the first host.

Each tracker has a process of its own, tracker_process.py, which follows metrics.jsonl as it grows. So training never
waits for a tracker, and a client cannot touch the trainer's signal handlers, logging or memory.
"""

import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.errors import Retry, UserError
from bertjax.system import files, hosts
from bertjax.training import tracker_process
from bertjax.training.metrics import MetricsLog
from bertjax.training.tracker_process import CLIENTS, FAILED, FINISHED, STOPPED
from bertjax.training.workdir import Workdir, flatten

RUN_ID = "tracker.json"
LAST_SECONDS = 30.0  # How long the trackers get for their last lines, once training has ended and is saved.

log = logging.getLogger(__name__)


def check(names: Sequence[str]) -> None:
    """Refuses a tracker that is unknown, or whose client the first host lacks. All hosts must call it."""
    for name in names:
        if name not in CLIENTS:
            raise UserError(f"trackers has {name!r}, which is not one of {', '.join(CLIENTS)}.")
    if names:
        hosts.first(lambda: _check_installed(names))


@contextlib.contextmanager
def reporting(names: Sequence[str], workdir: Workdir, metrics_log: MetricsLog, step: int) -> Iterator[None]:
    """Reports the lines that `metrics_log` has, and those that it gets meanwhile. `step` is where training begins."""
    trackers = _start(names, workdir, metrics_log, step) if hosts.index() == 0 else []
    outcome = FAILED
    try:
        yield
        outcome = FINISHED
    except (Retry, KeyboardInterrupt):
        outcome = STOPPED
        raise
    finally:
        deadline = time.monotonic() + LAST_SECONDS
        for tracker in trackers:
            tracker.end(outcome)
        for tracker in trackers:
            tracker.wait_until(deadline)


class _Tracker:
    """The trainer's end of a tracker's process."""

    def __init__(self, name: str, run: tracker_process.TrackedRun):
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-P", tracker_process.__file__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            text=True,
            start_new_session=True,  # So that Ctrl-C reaches only the trainer, which then says how the run ended.
        )
        self._outcome = FAILED
        self._has_ended = threading.Event()
        self._was_killed = False
        self._speaker = threading.Thread(target=self._speak, args=(run,), daemon=True)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._speaker.start()
        self._listener.start()

    def end(self, outcome: str) -> None:
        self._outcome = outcome
        self._has_ended.set()

    def wait_until(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._was_killed = True
            self._process.kill()
            self._process.wait()
            log.warning("%s did not answer, so it may lack some lines. metrics.jsonl has them all.", self._name)
        self._speaker.join(1)
        self._listener.join(1)

    def _speak(self, run: tracker_process.TrackedRun) -> None:
        """Writes to the tracker's process. It runs on a thread, since a write waits when that does not read."""
        pipe: Any = self._process.stdin
        with contextlib.suppress(OSError), pipe:  # The process has died, which `_listen` reports.
            print(json.dumps(run._asdict()), file=pipe, flush=True)
            self._has_ended.wait()
            print(self._outcome, file=pipe)

    def _listen(self) -> None:
        pipe: Any = self._process.stdout
        with pipe:
            for line in pipe:
                level, message = json.loads(line)
                log.log(level, "%s", message)
        code = self._process.wait()
        if code and not self._was_killed:
            log.warning("The process that reports to %s has died (code %d). Training goes on.", self._name, code)


def _check_installed(names: Sequence[str]) -> None:
    for name in names:
        found = importlib.util.find_spec(name)
        if found is None or found.origin is None:  # A mere folder, such as the wandb/ that its client leaves behind.
            raise UserError(
                f'trackers has {name}, which is not installed. In the checkout, run `pip install ".[{name}]"`.'
            )


def _start(names: Sequence[str], workdir: Workdir, metrics_log: MetricsLog, step: int) -> list[_Tracker]:
    trackers = []
    try:
        if step == 0:  # An earlier attempt that saved nothing may have had another config, and its lines are gone.
            (workdir.path / RUN_ID).unlink(missing_ok=True)
        if names:
            run = _describe(workdir, metrics_log)
            for name in dict.fromkeys(names):
                trackers.append(_Tracker(name, run))
    except (OSError, UserError) as error:
        log.warning("Could not start reporting to %s: %s. Training goes on.", " and ".join(names), error)
    return trackers


def _describe(workdir: Workdir, metrics_log: MetricsLog) -> tracker_process.TrackedRun:
    file = workdir.path / RUN_ID
    if not files.has_content(file):
        files.write_json(file, {"id": uuid.uuid4().hex})
    path = workdir.path
    is_trial = path.parent.name == "trials"
    return tracker_process.TrackedRun(
        id=files.read_json(file)["id"],
        name=f"{path.parent.parent.name}/{path.name}" if is_trial else path.name,
        config=flatten(workdir.stored_config() or {}),
        metrics_file=str(metrics_log.local_file),
    )
