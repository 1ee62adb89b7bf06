"""Trackers: with a stand-in for a client, and with the real ones, offline and with their telemetry off."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
from support import metrics, run_train

from bertjax.errors import EXIT_RETRY
from bertjax.system import files
from bertjax.training import loop, tracker_process, trackers
from bertjax.training.metrics import MetricsLog
from bertjax.training.workdir import Workdir


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
    settings |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    settings |= {"DO_NOT_TRACK": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def replace_wandb(tmp_path, monkeypatch):
    """Puts a module with this source in the place of the client."""

    def replace(source):
        (tmp_path / "modules").mkdir()
        (tmp_path / "modules/wandb.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "modules")

    return replace


@pytest.fixture
def logged(monkeypatch):
    """The messages of trackers.py, whatever a command has done to the log."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(trackers.log, "handlers", [handler])
    return messages


def log_steps(folder, steps):
    folder.mkdir(exist_ok=True)
    workdir = Workdir(files.path(folder))
    with contextlib.closing(MetricsLog(workdir.path, 0)) as log, trackers.reporting(["wandb"], workdir, log, 0):
        for step in range(1, steps + 1):
            log.write("train", step, 1, {"loss": 1.0})


def test_an_unknown_or_missing_tracker_is_refused_before_any_work(nano, tmp_path, capsys, monkeypatch):
    assert run_train(*nano, "--config.trackers=comet", "--workdir", "run") == 1
    assert "'comet', which is not one of wandb, mlflow" in capsys.readouterr().err
    (tmp_path / "wandb").mkdir()  # As the client leaves it.
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "wandb", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        assert run_train(*nano, "--config.trackers=wandb", "--workdir", "run") == 1
    assert 'pip install ".[wandb]"' in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("source", "seconds", "message"),
    [
        ("import time; time.sleep(600)", 0.2, "wandb did not answer"),
        ("import os; os._exit(9)", 60, "has died (code 9)"),
        ("print('Hello'); input('Your key?')", 60, "may lack some lines (EOFError"),
    ],
)
def test_a_client_that_hangs_dies_or_asks_stops_nothing(
    tmp_path, monkeypatch, replace_wandb, logged, source, seconds, message
):
    replace_wandb(source)
    monkeypatch.setattr(trackers, "LAST_SECONDS", seconds)
    log_steps(tmp_path / "run", 3)
    assert len(metrics(tmp_path / "run")) == 3 and message in logged[-1]


def test_only_the_first_host_reports(tmp_path, monkeypatch, replace_wandb, logged):
    replace_wandb("raise ImportError")
    monkeypatch.setattr("bertjax.system.hosts.index", lambda: 1)
    with trackers.reporting(["wandb"], Workdir(files.path(tmp_path)), metrics_log=None, step=0):
        pass
    assert logged == [] and not (tmp_path / trackers.RUN_ID).exists()


def test_a_tracker_catches_up_after_an_outage_and_gets_each_whole_line_once(tmp_path, monkeypatch):
    file, ending = tmp_path / "metrics.jsonl", tracker_process.Ending()
    text = "".join(json.dumps({"split": "train", "step": step}) + "\n" for step in range(1, 6))
    file.write_text(text[:70])  # Two lines and a half.
    received, outcomes, warnings, failures = [], [], [], [False, True, True, False]

    class Flaky(tracker_process.Client):
        address = "here"

        def __init__(self, run):
            self.known = max(received, default=0)

        def lacks(self, line):
            return line["step"] > self.known

        def send(self, lines):
            with file.open("a") as growing:
                growing.write(text[file.stat().st_size :])
            if failures.pop(0):
                raise ConnectionError("down")
            received.extend(line["step"] for line in lines)
            if not failures:
                ending.reached.set()

        def finish(self, outcome):
            outcomes.append(outcome)

    def say(level, message):
        if level == logging.WARNING:
            warnings.append(message)

    monkeypatch.setitem(tracker_process.CLIENTS, "flaky", Flaky)
    monkeypatch.setattr(tracker_process, "_POLL_SECONDS", 0)
    monkeypatch.setattr(tracker_process, "_RETRY_SECONDS", 0)
    tracker_process.report("flaky", tracker_process.TrackedRun("id", "name", {}, str(file)), ending, say)
    assert (received, outcomes) == ([1, 2, 3, 4, 5], [tracker_process.STOPPED])
    assert len(warnings) == 1 and "ConnectionError: down" in warnings[0]


def wandb_records(file):
    """An offline run is a log in LevelDB's format, after a header of 7 bytes."""
    from wandb.proto import wandb_internal_pb2

    block, whole, last = 32768, 1, 4
    data, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if block - place % block < 7:
            place += block - place % block
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (whole, last):
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wandb_history(file):
    for record in wandb_records(file):
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_a_resumed_run_is_one_run_in_both_real_trackers(micro, finished, tmp_path, monkeypatch, capsys):
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("wandb")
    monkeypatch.setattr(trackers, "LAST_SECONDS", 600)
    flags = [*micro, "--config.trackers=wandb,mlflow", "--workdir", tmp_path / "my run"]
    controls_of = loop.Controls.of

    def preempted_in_step_5(step, *rest):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        return controls_of(step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Controls, "of", preempted_in_step_5)
        assert run_train(*flags) == EXIT_RETRY
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("bertjax").experiment_id
    assert [run.info.status for run in client.search_runs([experiment])] == ["KILLED"]
    assert run_train(*flags, "--config.keep_checkpoints=5") == 0

    log = capsys.readouterr().err
    assert log.count("Reporting to") == 4 and "lack" not in log and "Could not" not in log, log
    assert metrics(tmp_path / "my run") == metrics(finished)
    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.info.run_name, run.data.params["phases.1.length"]) == ("FINISHED", "my run", "32")
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name  # It holds the run's id.
    for split in ("train", "eval"):
        name, expected = f"{split}/loss", [(row["step"], row["loss"]) for row in metrics(finished, split)]
        assert (
            sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)) == expected
        )
        assert [(row["_step"], row[name]) for row in wandb_history(second) if name in row] == expected


def test_a_killed_trainers_tracker_gets_the_last_lines_and_leaves(tmp_path, replace_wandb):
    replace_wandb(
        "from unittest import mock\n"
        "Settings, init = dict, mock.Mock(return_value=mock.Mock(step=2))\n"
        "init().finish = lambda exit_code: open('sent', 'w').write(str([init().log.call_args_list, exit_code]))\n"
    )
    lines = [{"split": "dev", "step": step, "f1": 0.5} for step in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run = tracker_process.TrackedRun("id", "name", {}, "metrics.jsonl")
    command = [sys.executable, "-P", tracker_process.__file__, "wandb"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "modules")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.close()
        process.stdin.write(json.dumps(run._asdict()).encode() + b"\n")
    assert (process.returncode, (tmp_path / "sent").read_text()) == (0, "[[call({'dev/f1': 0.5}, step=2)], 1]")


@pytest.mark.parametrize(
    ("outcome", "calls"),
    [
        (tracker_process.FINISHED, [mock.call.finish(exit_code=0)]),
        (tracker_process.STOPPED, [mock.call.mark_preempting(), mock.call.finish(exit_code=1)]),
        (tracker_process.FAILED, [mock.call.finish(exit_code=1)]),
    ],
)
def test_wandb_is_told_a_preempted_run_from_a_failed_one(monkeypatch, outcome, calls):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    wandb.init().url = "address"
    tracker_process.WandbClient(tracker_process.TrackedRun("id", "name", {}, "metrics.jsonl")).finish(outcome)
    assert wandb.init().mock_calls[-len(calls) :] == calls
    assert wandb.init().mark_preempting.called == (outcome == tracker_process.STOPPED)
