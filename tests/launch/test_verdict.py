"""How the workers read each other's exit codes."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("stage", "codes", "outcome"),
    [
        ("trainer", [0, 0, 0], "finished"),
        ("trainer", [0, 75, 0], None),
        ("trainer", [75, 75, -9], "failed"),
        ("trainer", [75, 1], "failed"),  # Even with a worker missing.
        ("trainer", [0, 0], "lost"),
        ("trainer", [-6, None, 75], "lost"),  # A shutdown excuses a peer's crash.
        ("check", [0, 0, 0], None),
        ("check", [75, 0, 0], None),
        ("check", [75, 1, 0], "failed"),
        ("installation", [0, 0, 0], None),
        ("installation", [0, 75, 0], "lost"),  # An installation that had to be stopped.
    ],
)
def test_verdict_on_three_hosts(monkeypatch, stage, codes, outcome):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "launch")
    worker = importlib.import_module("worker")
    result = worker.verdict({index: worker.Exit(code, 0) for index, code in enumerate(codes)}, 3, stage)
    assert (result and result.outcome) == outcome
