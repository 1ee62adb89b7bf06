import os
import shutil
import signal

import numpy as np
import pytest
import support
from support import metrics, run_train, weights

from bertjax.errors import EXIT_RETRY
from bertjax.system import lock
from bertjax.system.files import path
from bertjax.training import checkpoints, loop


@pytest.fixture
def unfinished(nano_finished, tmp_path):
    """The finished run as it was just before its export."""
    return shutil.copytree(nano_finished, tmp_path / "run", ignore=shutil.ignore_patterns("model"))


@pytest.mark.parametrize("how", ["truncate", "flip"])
def test_a_damaged_checkpoint_is_named_skipped_and_kept(nano, nano_finished, unfinished, capsys, how):
    support.damage(unfinished / "checkpoints/12", how)
    before = {file: file.read_bytes() for file in (unfinished / "checkpoints/12").rglob("*") if file.is_file()}
    assert run_train(*nano, "--config.keep_checkpoints=1", "--workdir", unfinished) == 0
    log = capsys.readouterr().err
    assert "checkpoints/12 IS DAMAGED" in log and "Resuming from step 9." in log
    assert all(file.read_bytes() == content for file, content in before.items())
    assert sorted(os.listdir(unfinished / "checkpoints")) == ["12", "12-1", "12.damaged"]
    np.testing.assert_equal(weights(unfinished), weights(nano_finished))
    assert metrics(unfinished) == metrics(nano_finished)


def test_with_every_checkpoint_damaged_the_run_does_not_quietly_start_again(nano, unfinished, capsys):
    for checkpoint in list((unfinished / "checkpoints").iterdir()):
        support.damage(checkpoint, "truncate")
    assert run_train(*nano, "--workdir", unfinished) == 1
    assert "No checkpoint" in capsys.readouterr().err


def test_checkpoints_come_by_the_clock_and_by_sigterm_and_follow_the_retention_rule(nano, tmp_path, monkeypatch):
    controls_of = loop.Controls.of

    def stop_at_seven(done, *rest):
        if done + 1 == 7:
            signal.raise_signal(signal.SIGTERM)
        return controls_of(done, *rest)

    monkeypatch.setattr(loop.Controls, "of", stop_at_seven)
    flags = ["checkpoint_every=0", "checkpoint_minutes=1e-9", "keep_checkpoints=2", "keep_every=2"]
    assert run_train(*nano, *(f"--config.{flag}" for flag in flags), "--workdir", tmp_path) == EXIT_RETRY
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "4", "6", "7"]


def test_a_signal_during_the_last_step_is_not_lost(nano, unfinished, monkeypatch, capsys):
    shutil.rmtree(unfinished / "checkpoints/12")
    finish = checkpoints.Checkpoints.finish

    def signalled_meanwhile(*arguments):
        signal.raise_signal(signal.SIGTERM)
        finish(*arguments)

    monkeypatch.setattr(checkpoints.Checkpoints, "finish", signalled_meanwhile)
    assert run_train(*nano, "--workdir", unfinished) == EXIT_RETRY
    assert "with step 12 saved" in capsys.readouterr().err


def test_a_second_trainer_on_a_live_workdir_is_refused(nano, tmp_path, capsys):
    with lock.hold(path(tmp_path)):
        assert run_train(*nano, "--workdir", tmp_path) == 1
    assert "Another trainer is running" in capsys.readouterr().err
