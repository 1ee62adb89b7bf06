"""metrics.jsonl and its TensorBoard copy. Host 0 writes them; on the other hosts this does nothing."""

import bisect
import concurrent.futures
import json
import os
import pathlib
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from bertjax.system import files, hosts

_UPLOAD_SECONDS = 60


def read(file: files.Path) -> list[dict[str, Any]]:
    return [files.parse_json(line, where) for line, where in _lines(file)]


def _lines(file: files.Path) -> list[tuple[str, str]]:
    """The whole lines, and where each is. A trainer that was killed, or is still writing, may leave half a line."""
    lines, name = file.read_text().split("\n")[:-1] if file.exists() else [], str(file)
    return [(line, f"{name}, line {number},") for number, line in enumerate(lines, 1) if line.strip()]


class MetricsLog:
    """Opening it at `step` forgets whatever an earlier attempt logged after that step, so no line is repeated.

    An object store cannot append, so there the files grow locally and are uploaded in the background.
    """

    def __init__(self, workdir: files.Path, step: int):
        self._workdir, self._active = workdir, hosts.index() == 0
        if not self._active:
            return
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._staging = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None
        self._local = pathlib.Path(self._staging.name if self._staging else os.fspath(workdir))
        self._uploader, self._uploaded = concurrent.futures.ThreadPoolExecutor(1), time.monotonic()
        lines = _lines(workdir / "metrics.jsonl") if step else []
        kept = bisect.bisect(lines, step, key=lambda line: files.parse_json(*line)["step"])
        files.write_text(self._local / "metrics.jsonl", "".join(line + "\n" for line, _ in lines[:kept]))
        starts = [*read(workdir / "starts.jsonl"), {"step": step, "time": round(time.time())}]
        files.write_text(workdir / "starts.jsonl", "".join(json.dumps(row) + "\n" for row in starts))

        if not step:
            (workdir / "tensorboard").rmtree(missing_ok=True)
        (self._local / "tensorboard").mkdir(exist_ok=True)
        # Unlike SummaryWriter, this has no queue, so what it has flushed is on disk.
        self._tensorboard = EventsWriter(str(self._local / "tensorboard/events"), f".{len(starts):04}")
        if step:  # TensorBoard then drops what earlier files hold from that step on.
            restart = SessionLog(status=SessionLog.START)
            self._tensorboard.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))
        self._lines = (self._local / "metrics.jsonl").open("a", buffering=1)

    def write(self, split: str, step: int, phase: int, values: Mapping[str, float]) -> None:
        if not self._active:
            return
        row = {"split": split, "step": step, "phase": phase, **values}
        self._lines.write(json.dumps(row) + "\n")
        self._plot(row)
        if self._staging and time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            self._uploader.submit(self._upload)

    def flush(self) -> None:
        """Makes the lines so far durable. A checkpoint must not get ahead of its metrics."""
        if self._active:
            os.fsync(self._lines.fileno())
            if self._staging:
                self._uploader.submit(self._upload).result()

    def close(self) -> None:
        if self._active:
            self._tensorboard.close()
            self.flush()
            self._lines.close()
            self._uploader.shutdown()
            if self._staging:
                self._staging.cleanup()

    def _plot(self, row: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name in sorted(row.keys() - {"split", "step"}):
            event.summary.value.add(tag=f"{row['split']}/{name}", simple_value=row[name])
        self._tensorboard.write_event(event)
        self._tensorboard.flush()

    def _upload(self) -> None:
        for file in (self._local / "metrics.jsonl", *self._local.glob("tensorboard/*")):
            files.write_bytes(self._workdir / str(file.relative_to(self._local)), file.read_bytes())
