"""The process that reports one run to one tracker. trackers.py starts it as a script, so it imports nothing of ours.

Standard input has a line with the `TrackedRun`, and later one with its outcome. Standard output has lines for the
trainer's log. The tracker is asked how far it has got, and is sent the rest of metrics.jsonl. So one that was out of
reach, or was added to a run halfway, catches up; and the steps that a killed run repeats are not reported twice.
"""

import abc
import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"

_DEFAULT_PROJECT = "bertjax"
_POLL_SECONDS = 2.0
_RETRY_SECONDS = 300.0
_ORPHAN_SECONDS = 60.0  # After the trainer has gone, a client that hangs has nobody else to end it.

Line = dict[str, Any]  # Of metrics.jsonl.
Say = Callable[[int, str], None]  # A logging level and a message.


class TrackedRun(NamedTuple):
    id: str  # The same whenever the run resumes.
    name: str
    config: dict[str, Any]  # By dotted key.
    metrics_file: str


class Client(abc.ABC):
    """A connection to a run in a tracker. Making one finds that run, or else creates it."""

    address: str  # Where the user finds it.

    @abc.abstractmethod
    def __init__(self, run: TrackedRun): ...

    @abc.abstractmethod
    def lacks(self, line: Line) -> bool:
        """Whether the line comes after those that the tracker had when the connection was made."""

    @abc.abstractmethod
    def send(self, lines: Sequence[Line]) -> None: ...

    @abc.abstractmethod
    def finish(self, outcome: str) -> None: ...


class WandbClient(Client):
    def __init__(self, run: TrackedRun):
        import wandb

        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
            name=os.environ.get("WANDB_NAME") or run.name,
            settings=wandb.Settings(console="off"),  # This process's output is not the trainer's.
        )
        self._run.config.update(run.config, allow_val_change=True)
        self._first_step = self._run.step
        self.address = self._run.url or f"the offline folder {os.path.dirname(self._run.dir)}"

    def lacks(self, line: Line) -> bool:
        return line["step"] >= self._first_step

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:  # The lines of one step become one row, which is complete when a later step is logged.
            self._run.log(_values(line), step=line["step"])

    def finish(self, outcome: str) -> None:
        if outcome == STOPPED:  # Without this, W&B shows any code but 0 as a failure.
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome == FINISHED else 1)


class MlflowClient(Client):
    _STATUS = {FINISHED: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}
    _ID_TAG = "bertjax_id"  # MLflow chooses a run's id itself.
    _NOT_IN_NAMES = re.compile(r"[^\w\-. /]")

    def __init__(self, run: TrackedRun):
        import mlflow

        self._client = mlflow.MlflowClient()
        experiment = self._experiment()
        found = self._client.search_runs([experiment], f"tags.{self._ID_TAG} = '{run.id}'")
        if found:
            theirs = found[0]
        else:
            theirs = self._client.create_run(experiment, tags={self._ID_TAG: run.id}, run_name=run.name)
        self._id = theirs.info.run_id
        self._client.update_run(self._id, status="RUNNING")

        # MLflow refuses to change a parameter, so a key that a resumed run has changed keeps its first value.
        new_keys = run.config.keys() - theirs.data.params.keys()
        self._client.log_batch(self._id, params=[mlflow.entities.Param(key, str(run.config[key])) for key in new_keys])
        self._last_steps = {
            name: max(point.step for point in self._client.get_metric_history(self._id, name))
            for name in theirs.data.metrics
            if name.endswith("/phase")  # Every line has it.
        }
        self.address = f"run {self._id} of experiment {experiment}"

    def lacks(self, line: Line) -> bool:
        return line["step"] > self._last_steps.get(self._name(f"{line['split']}/phase"), -1)

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        milliseconds = round(1000 * time.time())
        points = [
            Metric(self._name(name), value, milliseconds, line["step"])
            for line in lines
            for name, value in _values(line).items()
        ]
        self._client.log_batch(self._id, metrics=points)  # It splits them to fit the limit of a request.

    def finish(self, outcome: str) -> None:
        self._client.set_terminated(self._id, self._STATUS[outcome])

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # `mlflow.set_experiment` sets it too.
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _name(self, name: str) -> str:
        return self._NOT_IN_NAMES.sub("_", name)


# By the name of the package, which is also that of bertjax's extra.
CLIENTS: dict[str, type[Client]] = {"wandb": WandbClient, "mlflow": MlflowClient}


class Ending:
    """Set when training has ended. A trainer that was killed never says how, and has been stopped."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.outcome = STOPPED


def report(name: str, run: TrackedRun, ending: Ending, say: Say) -> None:
    """Returns when training has ended. After a failure it tries again now and then, and once more at the end."""
    last_problem = ""
    while True:
        is_last_try = ending.reached.is_set()
        try:
            client = CLIENTS[name](run)
            say(logging.INFO, f"Reporting to {name}: {client.address}.")
            _follow(client, run, ending)
            client.finish(ending.outcome)
            return
        except Exception as error:  # Whatever a client or its server does.
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
        if is_last_try:
            say(logging.WARNING, f"{name} may lack some lines ({problem}). metrics.jsonl has them all.")
            return
        if problem != last_problem:
            say(logging.WARNING, f"Could not report to {name} ({problem}). Training goes on; it will be tried again.")
        last_problem = problem
        ending.reached.wait(_RETRY_SECONDS)


def _follow(client: Client, run: TrackedRun, ending: Ending) -> None:
    with open(run.metrics_file, "rb") as file:
        unfinished_line = b""
        while True:
            has_ended = ending.reached.is_set()  # Asked before reading, so that the last read misses nothing.
            *whole, unfinished_line = (unfinished_line + file.read()).split(b"\n")
            if lines := [line for line in map(json.loads, whole) if client.lacks(line)]:
                client.send(lines)
            if has_ended:
                return
            ending.reached.wait(_POLL_SECONDS)


def _values(line: Line) -> dict[str, float]:
    """Returns a line's values under TensorBoard's names, such as train/loss. A null was not finite."""
    names = [name for name, value in line.items() if name not in ("split", "step") and value is not None]
    return {f"{line['split']}/{name}": line[name] for name in names}


def _main(name: str) -> None:
    # Clients and their own child processes get neither pipe, so they can print anything, and never ask for a password.
    from_trainer = os.fdopen(os.dup(sys.stdin.fileno()))
    to_trainer = os.dup(sys.stdout.fileno())
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, sys.stdin.fileno())
    os.dup2(nowhere, sys.stdout.fileno())

    run = TrackedRun(**json.loads(from_trainer.readline()))
    ending = Ending()

    def wait_for_the_end() -> None:
        ending.outcome = from_trainer.readline().strip() or STOPPED
        ending.reached.set()
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    def say(level: int, message: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # The trainer was killed, and its last lines are still to be sent.
            os.write(to_trainer, f"{json.dumps([level, message])}\n".encode())

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    report(name, run, ending, say)


if __name__ == "__main__":
    _main(sys.argv[1])
