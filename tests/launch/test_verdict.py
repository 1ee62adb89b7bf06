"""How the workers read each other's exit codes."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("attempt", "codes", "outcome"),
    [
        (1, [0, 0, 0], "finished"),
        (1, [0, 75, 0], None),
        (1, [75, 75, -9], "failed"),
        (1, [75, 1], "failed"),  # Even with a worker missing.
        (1, [0, 0], "lost"),
        (1, [-6, None, 75], "lost"),  # A shutdown excuses a peer's crash.
        (0, [0, 0, 0], None),
        (0, [0, 75, 0], "lost"),  # An installation that had to be stopped.
    ],
)
def test_verdict_on_three_hosts(monkeypatch, attempt, codes, outcome):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "launch")
    worker = importlib.import_module("worker")
    result = worker.verdict({index: worker.Exit(code, 0) for index, code in enumerate(codes)}, 3, attempt)
    assert (result and result.outcome) == outcome
