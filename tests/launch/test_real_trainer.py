"""The launcher with the real `plan` and the real trainer, so that the stand-ins cannot drift from them."""

import shlex
import shutil
import sys

import pytest

from tests.launch.conftest import LAUNCH, write

# The trainer gets the fake bucket's folder in place of its gs:// name, and an interpreter that has its dependencies.
TRAIN = f"""
import os, sys
flags = [flag.replace("gs://", os.environ["FAKE_CLOUD"] + "/buckets/") for flag in sys.argv[1:]]
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "bertjax.real_train", *flags])
"""


@pytest.mark.slow
def test_a_real_run_is_checked_preempted_resumed_and_finished(cloud):
    for name in ("bertjax", "configs"):
        shutil.copytree(LAUNCH.parent / name, cloud.checkout / name, dirs_exist_ok=True)
    (cloud.checkout / "bertjax/train.py").rename(cloud.checkout / "bertjax/real_train.py")
    write(cloud.checkout / "bertjax/train.py", TRAIN)
    write(cloud.checkout / ".venv/bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', 0o755)
    run, workdir = {"tpu": "v4-8", "config": "configs/smoke.py"}, cloud.folder / "buckets/bucket/run"

    assert "does not split" in cloud.up("--config.batch_size=6", code=1, **run)
    assert "cannot see" in cloud.up("--config.data.corpus=/on/the/laptop", code=1, **run)
    assert not cloud.calls("create")

    up = cloud.start_up("--config.checkpoint_every=5", "--config.phases.1.length=128", **run)
    cloud.wait_for((workdir / "checkpoints/10").exists)
    cloud.preempt("queued", node="PREEMPTED")
    assert "Resuming from step" in cloud.end(up, 0)
    assert (workdir / "model/model.safetensors").exists()
    assert len(cloud.calls("create")) == 2 and cloud.resources() == []
