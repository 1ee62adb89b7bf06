import argparse
import itertools
import os
import shutil
import signal

import numpy as np
import pytest
import support
from support import metrics, run_train, weights

from bertjax.errors import EXIT_RETRY
from bertjax.system import cluster, lock
from bertjax.system.files import path
from bertjax.training import loop


@pytest.fixture
def unfinished(finished, tmp_path):
    """The finished run as it was just before its export."""
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("model"))


@pytest.mark.parametrize("how", ["truncate", "flip"])
def test_a_damaged_checkpoint_is_named_skipped_and_kept(micro, finished, unfinished, capsys, how):
    support.damage(unfinished / "checkpoints/12", how)
    before = {file: file.read_bytes() for file in (unfinished / "checkpoints/12").rglob("*") if file.is_file()}
    assert run_train(*micro, "--config.keep_checkpoints=1", "--workdir", unfinished) == 0
    log = capsys.readouterr().err
    assert "checkpoints/12 IS DAMAGED" in log and "Resuming from step 9." in log
    assert all(file.read_bytes() == content for file, content in before.items())
    assert sorted(os.listdir(unfinished / "checkpoints")) == ["12", "12-1", "12.damaged"]
    np.testing.assert_equal(weights(unfinished), weights(finished))
    assert metrics(unfinished) == metrics(finished)


def test_with_every_checkpoint_damaged_the_run_does_not_quietly_start_again(micro, unfinished, capsys):
    for checkpoint in list((unfinished / "checkpoints").iterdir()):
        support.damage(checkpoint, "truncate")
    assert run_train(*micro, "--workdir", unfinished) == 1
    assert "No checkpoint" in capsys.readouterr().err


def test_checkpoints_come_by_the_clock_and_by_sigterm_and_follow_the_retention_rule(micro, tmp_path, monkeypatch):
    controls_of, calls = loop.Controls.of, itertools.count(1)

    def stop_at_seven(*arguments):
        if next(calls) == 7:
            signal.raise_signal(signal.SIGTERM)
        return controls_of(*arguments)

    monkeypatch.setattr(loop.Controls, "of", stop_at_seven)
    flags = ["checkpoint_every=0", "checkpoint_minutes=1e-9", "keep_checkpoints=2", "keep_every=2"]
    assert run_train(*micro, *(f"--config.{flag}" for flag in flags), "--workdir", tmp_path) == EXIT_RETRY
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "4", "6", "7"]


def test_a_second_trainer_on_a_live_workdir_is_refused(micro, tmp_path, capsys):
    with lock.hold(path(tmp_path)):
        assert run_train(*micro, "--workdir", tmp_path) == 1
    assert "Another trainer is running" in capsys.readouterr().err


@pytest.mark.parametrize(
    "environment, tpu, joins",
    [
        ({}, False, False),
        ({"SLURM_NTASKS": "4"}, False, False),  # A batch script, outside srun.
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NODELIST": "a[1-4]"}, False, True),
        ({}, True, True),
        ({"JAX_PLATFORMS": "cpu"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, True),
    ],
)
def test_other_hosts_are_sought_only_where_there_may_be_some(monkeypatch, environment, tpu, joins):
    monkeypatch.setattr(cluster, "has_tpu", lambda: tpu)
    cluster.add_flags(parser := argparse.ArgumentParser())
    assert (cluster._settings(parser.parse_args([]), environment) is not None) == joins
