"""BERT-Large's whole step, lowered for a TPU with jaxlib alone.

Lowering runs Pallas's checks and gives the program that the TPU's compiler would get. That is less than compiling it.
The 64 devices of a v4-128 are simulated, which takes a process of its own: this file, run as a script.
"""

import dataclasses
import os
import pathlib
import re
import subprocess
import sys

import pytest

DEVICES = 64


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowered")
    environment = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={DEVICES}"}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return {file.stem: file.read_text() for file in folder.iterdir()}


@pytest.mark.parametrize(("name", "length"), [("128", 128), ("512", 512), ("causal", 128), ("falling", 512)])
def test_the_large_step_lowers_for_a_tpu_with_its_kernel_and_its_shardings(programs, name, length):
    program = programs[name]
    assert f"mhlo.num_partitions = {DEVICES}" in program

    kernel_calls = [line for line in program.splitlines() if "custom_call @tpu_custom_call" in line]
    assert {re.search(r'kernel_name = "(\w+)"', call)[1] for call in kernel_calls} == {
        "attention_forward",
        "attention_backward",
    }
    for call in kernel_calls:
        assert re.search(rf"tensor<4x[\dx]*{length}x[\dx]*bf16>", call)  # A device's 4 rows of the 256.

    main = next(line for line in program.splitlines() if "func.func public @main" in line)
    arguments, _, _ = main.partition(") -> (")
    split = re.findall(r'tensor<([\dx]+)x\w+> {[^%]*sdy.sharding = #sdy.sharding<@\w+, \[[^%]*"data"', arguments)
    assert split.count("24x1024x4096") == 3  # The weights and both moments.
    assert f"256x{length}" in split


def lower_large(folder):
    import jax

    from bertjax import config
    from bertjax.config import pretraining
    from bertjax.planning import compiling, machines
    from bertjax.pretraining import inputs, recipe
    from bertjax.training import sharding

    settings = pretraining.check(config.load("configs/large.py"))
    model = inputs.resolve_model(settings, None, None)
    tpu = machines.describe_slice("v4-128")
    mesh = sharding.make_mesh(sharding.mesh_shape(settings.run.mesh, tpu.device_count, model))
    execution = dataclasses.replace(settings.run.execution("tpu"), attention="tpu")
    detour = settings.with_keys({"phases.0.causal": True, "masking.rate": 0.3, "masking.final_rate": 0.15})
    phases = [*recipe.build(settings, model).phases, *recipe.build(detour, model).phases]
    for name, phase in zip(("128", "512", "causal", "falling"), phases, strict=True):
        accumulation = phase.accumulation(settings.run.accumulation, execution, mesh.shape, tpu.device.memory)
        step, arguments = compiling.step_and_shapes(phase, settings.run.optimizer, execution, mesh, accumulation)
        with jax.set_mesh(mesh):
            exported = jax.export.export(step, platforms=["tpu"])(*arguments)
        (folder / f"{name}.mlir").write_text(exported.mlir_module())


if __name__ == "__main__":
    lower_large(pathlib.Path(sys.argv[1]))
