"""The choice among a step's alternatives. A CPU stands in for a TPU, and no clock is read."""

import dataclasses
import types

import numpy as np
import pytest
import support

from bertjax.model.config import Execution
from bertjax.pretraining import alternatives, placement
from bertjax.system import files
from bertjax.training import autotune, compiler_options


@pytest.fixture
def scans_by_default(monkeypatch):
    on = Execution.on
    monkeypatch.setattr(Execution, "on", lambda *arguments: dataclasses.replace(on(*arguments), scan=True))


def train(flags, workdir):
    """The choices that the run recorded."""
    assert support.run_train(*flags, "--workdir", workdir) == 0
    record = workdir / "attention.json"
    return list(files.read_json(files.path(record)).values()) if record.exists() else []


@pytest.mark.slow
@pytest.mark.parametrize(("unrolled_seconds", "expected"), [(0.8, "unrolled"), (0.99, "scanned")])
def test_a_long_phase_times_both_once_and_trains_alike(
    nano, nano_finished, tmp_path, monkeypatch, scans_by_default, unrolled_seconds, expected
):
    losses = []

    def seconds(runs):
        losses.append([run().read()["loss"] for run in runs.values()])
        return {"scanned": 1.0, "unrolled": unrolled_seconds}

    monkeypatch.setattr(autotune, "time_runs", seconds)
    monkeypatch.setattr(placement, "_SECONDS_TO_REPAY_TRIALS", 0)
    assert train(nano, tmp_path) == [expected]
    ((scanned, unrolled),) = losses  # The second phase has the first one's shape, and finds it in the record.
    assert scanned == pytest.approx(unrolled, abs=1e-5)
    found, usual = ([line["loss"] for line in support.metrics(run, "train")] for run in (tmp_path, nano_finished))
    np.testing.assert_allclose(found, usual, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["short", "too large", "named"])
def test_nothing_is_timed_where_unrolling_is_out_of_the_question(nano, tmp_path, monkeypatch, scans_by_default, reason):
    if reason != "short":
        monkeypatch.setattr(placement, "_SECONDS_TO_REPAY_TRIALS", 0)
    if reason == "too large":
        monkeypatch.setattr(placement.hardware, "memory", lambda device: 1.0)
    layers = "scanned" if reason == "named" else "auto"
    assert train([*nano, f"--config.layers={layers}", "--config.accumulation=1"], tmp_path) == []


@pytest.mark.slow
def test_a_faster_alternative_is_taken_and_one_that_the_compiler_refuses_is_not(
    nano, nano_finished, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(alternatives, "for_a_tpu", lambda mesh: [alternatives.OVERLAPPED, alternatives.ONE_HOT])
    monkeypatch.setattr(compiler_options, "for_step", lambda device, on: {"xla_none": "true"} if on else None)
    monkeypatch.setattr(autotune, "time_runs", lambda runs: {"scatter": 1.0, "one-hot": 0.9})
    monkeypatch.setattr(placement, "_SECONDS_TO_REPAY_TRIALS", 0)
    assert train(nano, tmp_path) == ["one-hot"]
    assert "Collectives: the compiler refuses overlapped" in capsys.readouterr().err
    found, usual = ([line["loss"] for line in support.metrics(run, "train")] for run in (tmp_path, nano_finished))
    np.testing.assert_allclose(found, usual, atol=1e-4)


@pytest.mark.parametrize(("kind", "fuses"), [("TPU v5 lite", True), ("TPU v6 lite", True), ("TPU v5", False)])
def test_collectives_are_fused_only_on_the_chips_that_allow_it(kind, fuses):
    chip = types.SimpleNamespace(platform="tpu", device_kind=kind)
    options = compiler_options.for_step(chip, overlaps_collectives=True)
    assert "xla_enable_async_all_gather" in options and ("xla_tpu_enable_async_collective_fusion" in options) == fuses
    assert compiler_options.for_step(chip, overlaps_collectives=False) is None
