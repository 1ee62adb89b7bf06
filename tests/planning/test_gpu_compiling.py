"""Whole steps and kernels, compiled for GPUs that are not here.

The CUDA plugin is in a folder of its own, which `make test-slow` fills. So each check is this file, run as a script.
"""

import dataclasses
import json
import os
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import programs

from bertjax.data import rows
from bertjax.model import dropout, parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS, Encoder
from bertjax.planning import compiling, costs, machines
from bertjax.planning.machines import CARDS, describe_gpus
from bertjax.training import sharding, step_cost
from bertjax.training.step_cost import Pass

PLUGIN = pathlib.Path(sys.prefix) / "gpu-compiler"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.large,
    pytest.mark.skipif(not (PLUGIN / "jax_plugins").is_dir(), reason="needs the CUDA plugin: make test-slow"),
]


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN), prepend=os.pathsep)
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")


def test_plan_prints_the_compilers_memory_and_the_collectives():
    flags = ["--config=configs/smoke.py", "--config.phases.1.length=128", "--gpu=h100-8", "--compile"]
    done = subprocess.run([sys.executable, "-m", "bertjax.plan", *flags], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert len(re.findall(r"compiled with plain attention: [\d.]+ GiB\n  collectives: \d+ all-", done.stdout)) == 2


@pytest.mark.parametrize("attention", ["auto", "gpu"])
@pytest.mark.parametrize("name", ["large", "modern_base", "electra_base", "embedder"])
def test_a_whole_step_compiles_for_eight_h100s_in_the_memory_that_was_planned(name, attention):
    for found in programs.from_script(__file__, name, attention):
        print(name, attention, found)
        assert found["has kernels"] == (attention == "gpu")
        assert 0.95 <= found["estimated"] / found["compiled"] <= 1.15
        assert found["compiled"] < machines.describe_gpus("h100").device.memory
        # Only an embedder compares rows, and so has to pass their vectors round.
        assert name == "embedder" or "all-to-all" not in found["collectives"]


@pytest.mark.parametrize("card", ["a100", "l4"])
def test_the_kernels_compile_in_each_precision_and_head_size(card):
    assert programs.from_script(__file__, card) == [5] * 4  # Attention has three kernels, and the norm two.


def figures(lowered, estimated):
    compiled = compiling.compile_without_devices(lowered, "gpu")
    return {
        "estimated": estimated,
        "compiled": compiling.memory(compiled),
        "has kernels": "xla.gpu.triton" in lowered.as_text(),
        "collectives": compiling.summarize(compiling.collectives(compiled)),
    }


def pretraining_steps(name, attention, machines):
    run, phases = programs.stock_phases(name, {"attention": attention})
    shape = sharding.mesh_shape(run.mesh, machines.device_count, phases[0].model)
    mesh = sharding.make_mesh(shape, machines.devices())
    for phase in phases:
        cost = costs.estimate(phase, run.execution("gpu"), machines, shape, run, mfu=0.4)
        yield figures(compiling.lower(phase, run.optimizer, cost.execution, mesh, cost.accumulation), cost.memory)


def embedders_step(attention, machines):
    """BERT-Base on 1,024 pairs, in 512 rows of 512 tokens."""
    model, batch = ModelConfig(), step_cost.BatchShape(rows=512, length=512)
    execution = dataclasses.replace(Execution.on("gpu"), attention="plain" if attention == "auto" else attention)
    mesh = sharding.make_mesh({"data": machines.device_count, "fsdp": 1, "model": 1}, machines.devices())
    lowered = programs.lower_embedder(model, execution, mesh, batch.rows, rows.Layout(batch.length, 8), pairs=1024)
    yield figures(
        lowered, step_cost.step_bytes([Pass(model, scores_vocabulary=False)], batch, execution, mesh.shape, 1)
    )


def kernel_count(machines, dtype, head_size):
    config = ModelConfig(128, 2 * head_size, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128)
    encoder = Encoder(config, Execution(dtype, attention="gpu"))
    mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "model": 1}, machines.devices())
    batch = dict.fromkeys(INPUTS, jax.ShapeDtypeStruct((2, 512), np.int32, sharding=sharding.batch_sharding(mesh)))

    def total(params, batch):
        return encoder.apply({"params": params}, batch, dropout.row_keys(0, 0, 2)).astype("float32").sum()

    with jax.set_mesh(mesh):
        lowered = jax.jit(jax.grad(total)).lower(parameters.shapes(Encoder(config)), batch)
    compiling.compile_without_devices(lowered, "gpu")
    return programs.triton_kernel_count(lowered.as_text())


def check(name, attention=None):
    if name in CARDS:
        card = describe_gpus(name)
        return [kernel_count(card, dtype, size) for dtype in ("bfloat16", "float32") for size in (64, 128)]
    machines = describe_gpus("h100-8")
    if name == "embedder":
        return list(embedders_step(attention, machines))
    return list(pretraining_steps(name, attention, machines))


if __name__ == "__main__":
    print(json.dumps(check(*sys.argv[1:])))
