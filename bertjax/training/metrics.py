"""Turns each step's metrics into the progress line, metrics.jsonl and its TensorBoard copy. Only host 0 writes."""

import bisect
import collections
import concurrent.futures
import contextlib
import contextvars
import datetime
import json
import logging
import math
import os
import pathlib
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from bertjax.errors import Outage
from bertjax.system import files, hosts
from bertjax.training import stability, step_cost
from bertjax.training.step_cost import Pass, Workload

METRICS, STARTS, TENSORBOARD = "metrics.jsonl", "starts.jsonl", "tensorboard"
PLACE_KEYS = ("split", "step", "phase")  # Of a line. Its other keys are measurements.
_UPLOAD_SECONDS = 60

Listener = Callable[[dict[str, Any]], object]
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
_NOT_LOGGED = (*Workload._fields, "request", "skipped_in_a_row")
# The host sees a step's end up to a few steps late, and then several at once. Over fewer steps, rates would be noise.
_FEWEST_STEPS = 20
_LONG_WAIT = 0.1  # Of the time. On a CPU, the line shows a wait for input only above this.

log = logging.getLogger(__name__)


class _Line(NamedTuple):
    text: str
    where: str

    def parse(self) -> dict[str, Any]:
        return files.parse_json(self.text, self.where)


def read(file: files.Path) -> list[dict[str, Any]]:
    return [line.parse() for line in _lines(file)]


def write(file: files.Path, rows: Iterable[Mapping[str, Any]]) -> None:
    files.write_text(file, "".join(json.dumps(row) + "\n" for row in rows))


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Passes `listener` each new line of metrics, from every run that this thread trains meanwhile."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class MetricsLog:
    """Opening it at `step` forgets whatever an earlier attempt logged after that step, so no line is repeated.

    An object store cannot append, so there the files grow locally and are uploaded in the background.
    """

    _file: BinaryIO
    _uploaded: float  # When the last upload began.

    def __init__(self, workdir: files.Path, step: int):
        self.listener_failure: BaseException | None = None  # What the listener raised. It is not called after that.
        self._listener = _listener.get()
        self._workdir = workdir
        self._active = hosts.index() == 0
        hosts.first(lambda: self._open(step))

    @property
    def local_file(self) -> pathlib.Path:
        """Returns the file on host 0 that grows line by line, until `close`."""
        return self._local / METRICS

    def earlier_losses(self) -> list[tuple[int, float]]:
        """(step, loss) of the run's first training line, and of the last hundred lines before this attempt.

        Skipped steps are left out.
        """
        first = next(filter(_is_of_an_update, map(_Line.parse, self._earlier)), None)
        rows = [first, *map(_Line.parse, self._earlier[-100:])] if first else []
        return [(row["step"], row["loss"]) for row in rows if _is_of_an_update(row)]

    def write(self, split: str, step: int, phase: int, values: Mapping[str, float]) -> None:
        """Appends a line of metrics. JSON has no NaN and no infinity, so such a value is written as null."""
        if not self._active:
            return
        row: dict[str, Any] = {"split": split, "step": step, "phase": phase}
        row |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        with files.naming(self._local / METRICS):
            self._file.write(json.dumps(row).encode() + b"\n")
            self._plot(row)
        if self._staging and time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            self._uploader.submit(self._upload)
        if self._listener and not self.listener_failure:
            try:
                self._listener(row)
            except BaseException as error:  # It is raised again once the run is saved.
                self.listener_failure = error

    def flush(self) -> None:
        """Makes the lines so far durable, so that a checkpoint does not get ahead of its metrics."""
        if self._active:
            os.fsync(self._file.fileno())
            if self._staging:
                self._uploader.submit(self._upload).result()

    def close(self) -> None:
        if self._active:
            with files.naming(self._local / TENSORBOARD):
                self._tensorboard.close()
            self.flush()
            self._file.close()
            self._uploader.shutdown()
            if self._staging:
                self._staging.cleanup()

    def _open(self, step: int) -> None:
        workdir = self._workdir
        self._staging = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None
        self._local = pathlib.Path(self._staging.name if self._staging else os.fspath(workdir))
        self._uploader = concurrent.futures.ThreadPoolExecutor(1)
        self._uploaded = time.monotonic()

        lines = _lines(workdir / METRICS) if step else []
        self._earlier = lines[: bisect.bisect(lines, step, key=lambda line: line.parse()["step"])]
        files.write_text(self._local / METRICS, "".join(line.text + "\n" for line in self._earlier))
        starts = [*read(workdir / STARTS), {"step": step, "time": round(time.time())}]
        write(workdir / STARTS, starts)
        self._open_tensorboard(step, attempt=len(starts))
        self._file = (self._local / METRICS).open("ab", buffering=0)

    def _open_tensorboard(self, step: int, attempt: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not step:
            (self._workdir / TENSORBOARD).rmtree(missing_ok=True)
        (self._local / TENSORBOARD).mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names. Its own writer has a queue, which a kill would lose.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{attempt:04}"
        self._tensorboard = RecordWriter((self._local / TENSORBOARD / name).open("wb", buffering=0))
        self._tensorboard.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        if step:  # TensorBoard then drops what earlier files hold from that step on.
            restart = SessionLog(status=SessionLog.START)
            event = Event(wall_time=time.time(), step=step + 1, session_log=restart)
            self._tensorboard.write(event.SerializeToString())

    def _plot(self, row: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name in sorted(row.keys() - {"split", "step"}):
            if row[name] is not None:
                event.summary.value.add(tag=f"{row['split']}/{name}", simple_value=row[name])
        self._tensorboard.write(event.SerializeToString())

    def _upload(self) -> None:
        try:
            for file in (self._local / METRICS, *self._local.glob(f"{TENSORBOARD}/*")):
                files.write_bytes(self._workdir / str(file.relative_to(self._local)), file.read_bytes())
        except (OSError, Outage) as error:  # The next upload holds these lines too, and a checkpoint matters more.
            log.warning("The metrics were not uploaded: %s", error)


class _Totals(NamedTuple):
    """From the start until the end of a step."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    tokens: float = 0.0
    flops: float = 0.0

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals._make(now - then for now, then in zip(self, earlier, strict=True))


class Progress:
    """Rates cover the steps since the last line, or the last `_FEWEST_STEPS` if those are more.

    The first step includes start-up, so it has a line to itself. Evaluation and the start of a save are left out.
    """

    def __init__(self, step_passes: Sequence[Pass], peak_flops: float | None, last_step: int):
        """`peak_flops` is None for a CPU, which has no rate that a share could be taken of."""
        self._passes = step_passes
        self._peak_flops = peak_flops
        self._last_step = last_step
        self._started = time.monotonic()
        self._at_last_line = _Totals()
        self._recent = collections.deque([_Totals()], _FEWEST_STEPS + 1)

    def add(self, metrics: Mapping[str, float], input_wait: float, ended: float) -> None:
        """Records a step's tokens and time. `ended` is when the step was first seen to be done."""
        workload = Workload(*(metrics[name] for name in Workload._fields))
        before = self._recent[-1]
        after = _Totals(
            steps=before.steps + 1,
            seconds=ended - self._started,
            waited=before.waited + input_wait,
            tokens=before.tokens + workload.tokens,
            flops=before.flops + step_cost.step_flops(self._passes, workload),
        )
        if after.steps == 1:
            self._recent.clear()
        self._recent.append(after)

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def line(self, step: int, metrics: Mapping[str, float], steps_left: float | None) -> dict[str, float]:
        """Logs a line for the step that was last added, and returns its values.

        `steps_left` is in steps that cost as much as that one.
        """
        covered = self._recent[-1].since(min(self._at_last_line, self._recent[0]))
        self._at_last_line = self._recent[-1]
        seconds = max(covered.seconds, 1e-6)
        values = {name: value for name, value in metrics.items() if _is_logged(name)}
        values["skipped_steps"] = int(values["skipped_steps"])
        values["tokens_per_second"] = covered.tokens / seconds
        values["mfu"] = covered.flops / seconds / self._peak_flops if self._peak_flops else math.nan
        values["input_wait"] = min(covered.waited / seconds, 1.0)
        if steps_left is None:
            ending = "includes start-up"
        else:
            ending = f"{datetime.timedelta(seconds=round(steps_left * seconds / covered.steps))} left"
        if values["skipped_steps"]:
            ending += f"  {values['skipped_steps']:,} skipped"
        speed = f"{values['tokens_per_second']:,.0f} tokens/s"
        if self._peak_flops:
            speed += f"  MFU {values['mfu']:.1%}"
        if self._peak_flops or (values["input_wait"] > _LONG_WAIT and steps_left is not None):
            speed += f"  input wait {values['input_wait']:.1%}"
        log.info(
            f"step {step:,}/{self._last_step:,}  loss {values['loss']:.4f}  rate {values['learning_rate']:.2e}  "
            f"{speed}  {ending}"
        )
        return values


def _lines(file: files.Path) -> list[_Line]:
    """The whole lines. A trainer that was killed, or is still writing, may leave half of one."""
    texts = file.read_text().split("\n")[:-1] if file.exists() else []
    name = str(file)
    return [_Line(text, f"{name}, line {number},") for number, text in enumerate(texts, 1) if text.strip()]


def _is_of_an_update(row: Mapping[str, Any]) -> bool:
    """Whether it is the line of a training step that was not skipped."""
    return row["split"] == "train" and None not in (row["loss"], row.get("grad_norm", 0))


def _is_logged(name: str) -> bool:
    return name not in _NOT_LOGGED and not name.startswith(stability.NOT_FINITE)
