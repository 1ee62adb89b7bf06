"""metrics.jsonl and its TensorBoard copy. Host 0 writes them; on the other hosts this does nothing."""

import concurrent.futures
import json
import os
import pathlib
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from bertjax import files, hosts

_UPLOAD_SECONDS = 60


def read(file: files.Path) -> list[dict[str, Any]]:
    """The whole lines of a metrics file. A trainer that was killed, or is still writing, may leave half a line."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [files.parse_json(line, f"{file}, line {number},") for number, line in enumerate(lines, 1) if line.strip()]


class MetricsLog:
    """Opening it at `step` forgets whatever an earlier attempt logged after that step, so no line is repeated.

    An object store cannot append, so there the files grow locally and are uploaded in the background.
    """

    def __init__(self, workdir: files.Path, step: int):
        self._workdir, self._active = workdir, hosts.index() == 0
        if not self._active:
            return
        from tensorboardX import SummaryWriter

        self._staging = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None
        self._local = pathlib.Path(self._staging.name if self._staging else os.fspath(workdir))
        self._uploader, self._uploaded = concurrent.futures.ThreadPoolExecutor(1), time.monotonic()
        kept = [row for row in read(workdir / "metrics.jsonl") if step and row["step"] <= step]
        files.write_text(self._local / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept))
        starts = [*read(workdir / "starts.jsonl"), {"step": step, "time": round(time.time())}]
        files.write_text(workdir / "starts.jsonl", "".join(json.dumps(row) + "\n" for row in starts))

        # TensorBoard gets the kept lines afresh, so that it always shows just what metrics.jsonl holds.
        (workdir / "tensorboard").rmtree(missing_ok=True)
        self._tensorboard = SummaryWriter(str(self._local / "tensorboard"), flush_secs=30, max_queue=1000)
        self._uploader.submit(self._plot, *kept)
        self._lines = (self._local / "metrics.jsonl").open("a", buffering=1)

    def write(self, split: str, step: int, phase: int, values: Mapping[str, float]) -> None:
        if not self._active:
            return
        row = {"split": split, "step": step, "phase": phase, **values}
        self._lines.write(json.dumps(row) + "\n")
        self._uploader.submit(self._plot, row)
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
            self._uploader.submit(self._tensorboard.close).result()
            self.flush()
            self._lines.close()
            self._uploader.shutdown()
            if self._staging:
                self._staging.cleanup()

    def _plot(self, *rows: Mapping[str, Any]) -> None:
        for row in rows:
            for name in row.keys() - {"split", "step"}:
                self._tensorboard.add_scalar(f"{row['split']}/{name}", row[name], row["step"])

    def _upload(self) -> None:
        for file in (self._local / "metrics.jsonl", *self._local.glob("tensorboard/*")):
            files.write_bytes(self._workdir / str(file.relative_to(self._local)), file.read_bytes())
