"""What a run loads and compiles before its steps. Each runs in a process of its own, whose caches are empty."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys, threading
import jax
from bertjax import train
from bertjax.system import cli

compiled, found = [], []

def note(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration") and "train_step" in fun_name:
        compiled.append(threading.current_thread() is threading.main_thread())

jax.monitoring.register_event_duration_secs_listener(note)
jax.monitoring.register_event_listener(lambda event, **_: found.append(event.endswith("cache_hits")))
assert cli.run(train.main, sys.argv[1:]) == 0
heavy = sorted({"tensorflow", "torch"} & sys.modules.keys())
print(json.dumps({"on the main thread": compiled, "found in the cache": sum(found), "loaded": heavy}))
"""


@pytest.mark.slow
def test_each_phase_compiles_once_and_ahead_and_a_later_run_finds_it(micro, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["BERTJAX_CACHE_DIR"] = str(tmp_path / "cache")

    def train(name):
        command = [sys.executable, "-c", SCRIPT, *micro, f"--workdir={tmp_path / name}"]
        return json.loads(subprocess.check_output(command, env=environment))

    assert train("first") == {"on the main thread": [False, False], "found in the cache": 0, "loaded": []}
    assert train("second")["found in the cache"] >= 2
