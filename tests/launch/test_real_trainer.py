"""The launcher with the real `plan`, `check` and trainer, so that the stand-ins cannot drift from them."""

import shlex
import shutil
import sys

import pytest

from tests.launch.conftest import ROOT, write

# A command gets the fake bucket's folder in place of its gs:// name, and an interpreter that has its dependencies.
WRAPPER = f"""
import os, sys
flags = [flag.replace("gs://", os.environ["FAKE_CLOUD"] + "/buckets/") for flag in sys.argv[1:]]
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", __spec__.name.replace(".", ".real_"), *flags])
"""


@pytest.mark.slow
def test_a_real_run_is_checked_preempted_resumed_and_finished(cloud):
    for name in ("bertjax", "configs"):
        shutil.copytree(ROOT / name, cloud.checkout / name, dirs_exist_ok=True)
    for name in ("check.py", "train.py"):
        (cloud.checkout / "bertjax" / name).rename(cloud.checkout / "bertjax" / f"real_{name}")
        write(cloud.checkout / "bertjax" / name, WRAPPER)
    write(cloud.checkout / ".venv/bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', 0o755)
    run, workdir = {"tpu": "v4-8", "config": "configs/smoke.py"}, cloud.folder / "buckets/bucket/run"

    assert "does not split" in cloud.up("--config.batch_size=6", code=1, **run)
    assert "cannot see" in cloud.up("--config.data.corpus=/on/the/laptop", code=1, **run)
    assert not cloud.calls("create")

    up = cloud.start_up("--config.checkpoint_every=5", "--config.phases.1.length=128", **run)
    cloud.wait_for_checkpoint(10, seconds=900)
    cloud.preempt("queued", node="PREEMPTED")
    assert "Resuming from step" in cloud.end(up, 0, seconds=900)
    assert (workdir / "model/model.safetensors").exists()
    assert len(cloud.calls("create")) == 2 and cloud.resources() == []
    assert len(list(workdir.glob("launch/*/check.json"))) == 1
