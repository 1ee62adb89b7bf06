import contextlib
import struct

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from bertjax.system import files
from bertjax.training import metrics


def events(file):
    data = file.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_a_resume_forgets_later_steps_and_does_not_write_earlier_ones_again(tmp_path):
    for start, stop, loss in ((0, 5, 1.0), (3, 6, 2.0)):
        with contextlib.closing(metrics.MetricsLog(files.path(tmp_path), start)) as log:
            for step in range(start + 1, stop + 1):
                log.write("train", step, 1, {"loss": loss})

    rows = metrics.read(files.path(tmp_path / "metrics.jsonl"))
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]
    _, restart, *logged = events(max((tmp_path / "tensorboard").iterdir()))
    assert (restart.step, restart.session_log.status) == (4, SessionLog.START)
    values = [(event.step, value.tag, value.simple_value) for event in logged for value in event.summary.value]
    assert values == [(step, *value) for step in (4, 5, 6) for value in (("train/loss", 2), ("train/phase", 1))]
