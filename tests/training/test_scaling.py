"""With the same rows on each device, a device's work does not depend on how many there are.

Steps are compiled for simulated devices and never run. That takes a process of its own: this file, run as a script.
"""

import dataclasses
import json
import math
import re
import sys

import jax
import pytest
from support import programs

from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS, Embeddings, Encoder
from bertjax.planning import compiling
from bertjax.training import sharding, state

# Rows on a device. No other size here is a multiple of 13, so that factor marks the arrays that hold rows.
MARK = 13
ROWS = 2 * MARK
DEVICE_COUNTS = (8, 64, 256)

SMALL = {"model.num_hidden_layers": 2, "model.hidden_size": 256, "model.num_attention_heads": 4}
SMALL |= {"model.intermediate_size": 512, "phases.0.length": 128}
STUDENT = {"teacher": "gs://any/teacher", "data.corpus": "any", "model.num_hidden_layers": 2, "layers": "scanned"}
RUNS = {
    "masked_lm": ("base", SMALL),
    "left to right": ("ablations/left_to_right", SMALL),
    "modern": ("modern_base", SMALL | {"phases.0.length": 512, "model.num_hidden_layers": 3}),
    # At its own size. Its word table, 128 wide, does not split over 256 devices, so there each updates all of it.
    "albert": ("albert_base", {"model.num_hidden_layers": 2}),
    "electra": ("electra_base", SMALL | {"generator.width": 1.0}),
    "deberta": ("deberta_base", SMALL),
    "distilled outputs": ("distill", STUDENT),
    "distilled relations": ("distill", STUDENT | {"distill.method": "relations"}),
    "accumulated": ("base", SMALL | {"accumulation": 2, "layers": "scanned", "remat": True, "precision": "float32"}),
    "fsdp": ("base", SMALL | {"mesh.fsdp": -1}),
    "every axis": ("base", SMALL | {"mesh.fsdp": 2, "mesh.model": 2}),
    "muon": ("base", SMALL | {"optimizer.name": "muon"}),
}


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", RUNS)
def test_a_devices_work_is_level_from_8_to_256_devices(name):
    flags = f"--xla_force_host_platform_device_count={max(DEVICE_COUNTS)} --xla_backend_optimization_level=0"
    few, *others = programs.from_script(__file__, name, XLA_FLAGS=flags)
    print(name, [(found["flops"], found["bytes accessed"]) for found in (few, *others)])
    for many in others:
        assert few["row shapes"] and many["row shapes"] == few["row shapes"]  # Those of collectives too.
        for count in ("flops", "bytes accessed"):  # A little may go, since the devices share the optimizer's work.
            assert 0.9 * few[count] < many[count] < (1.02 if name == "albert" else 1.01) * few[count], count


def test_a_device_scatters_only_its_own_tokens_into_the_embeddings_gradient():
    config = ModelConfig(vocab_size=2048, hidden_size=32, num_attention_heads=1)
    embeddings = Embeddings(config, Execution())
    mesh = sharding.make_mesh({"data": 4, "fsdp": 1, "model": 1})
    stored = state.shapes({"embeddings": parameters.shapes(Encoder(config))["embeddings"]}, mesh).trained
    batch = dict.fromkeys(INPUTS, jax.ShapeDtypeStruct((4 * MARK, 8), "int32", sharding=sharding.batch_sharding(mesh)))

    def total(working, batch):
        return (embeddings.apply({"params": working["embeddings"]}, batch, None) ** 3).sum()

    def gradient(params, batch):  # As in the step: taken for the whole table, and then split as that is stored.
        grads = jax.grad(total)(sharding.working_copy(params, mesh, "float32"), batch)
        return jax.lax.with_sharding_constraint(grads, sharding.tree_shardings(stored, mesh))

    with jax.set_mesh(mesh):
        shapes = row_shapes(jax.jit(gradient).lower(stored, batch).compile())
    assert max(map(max, shapes)) == MARK * 8  # One device's tokens.


def row_shapes(compiled):
    """The shapes of a device's arrays that hold rows, whatever their layout."""
    shapes = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"\w\[([\d,]+)\]", compiled.as_text())}
    with_rows = [shape for shape in shapes if math.prod(shape) % MARK == 0]
    return sorted({tuple(sorted(size for size in shape if size > 1)) for shape in with_rows})


def figures(name, device_count):
    run, (phase, *_) = programs.stock_phases(*RUNS[name])
    mesh = sharding.make_mesh(sharding.mesh_shape(run.mesh, device_count, phase.model), jax.devices()[:device_count])
    phase = dataclasses.replace(phase, batch_size=ROWS * sharding.replicas(mesh.shape))
    compiled = compiling.lower(phase, run.optimizer, run.execution("gpu"), mesh, run.accumulation or 1).compile()
    costs = compiled.cost_analysis()
    return {"row shapes": row_shapes(compiled), "flops": costs["flops"], "bytes accessed": costs["bytes accessed"]}


if __name__ == "__main__":
    print(json.dumps([figures(sys.argv[1], count) for count in DEVICE_COUNTS]))
