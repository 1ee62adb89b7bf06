"""Each full-size config, lowered for a TPU with jaxlib alone, as test_lowering.py does for large.py.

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
ABSENT_TEACHER = {"teacher": "gs://any/teacher", "data.corpus": "any", "phases.1.batch_scale": "1"}
NARROW = {"distill.method": "relations", "model.hidden_size": "384", "model.intermediate_size": "1536"}
# By name: the config, its flags, and how often each of these stacks of kernels is an argument that is split over the
# devices. One that is trained comes three times, with its moments, and a teacher's once.
RUNS = {
    "base": ("base", {}, {"12x768x3072": 3}),
    "unrolled": ("base", {"layers": "unrolled"}, {"12x768x3072": 3}),
    "large_wwm": ("large_wwm", {}, {"24x1024x4096": 3}),
    "large_lamb": ("large_lamb", {}, {"24x1024x4096": 3}),
    "roberta": ("roberta", {}, {"12x768x3072": 3}),
    "modern_base": ("modern_base", {}, {"22x768x1152": 6}),  # The gate's kernel has that shape too.
    "modern_large": ("modern_large", {}, {"28x1024x2624": 6}),
    "electra_small": ("electra_small", {}, {"12x256x1024": 3, "12x64x256": 3}),
    "electra_base": ("electra_base", {}, {"12x768x3072": 3, "12x256x1024": 3}),
    "electra_large": ("electra_large", {}, {"24x1024x4096": 3, "24x256x1024": 3}),
    "deberta_base": ("deberta_base", {}, {"12x768x3072": 3, "6x768x3072": 3}),
    "albert_base": ("albert_base", {}, {"1x768x3072": 3}),
    "outputs": ("distill", ABSENT_TEACHER, {"6x768x3072": 3, "12x768x3072": 1}),
    "relations": ("distill", ABSENT_TEACHER | NARROW, {"6x384x1536": 3, "12x768x3072": 1}),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lowered")
    environment = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={DEVICES}", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_the_step_lowers_for_a_tpu_with_every_network_sharded(lowered, name):
    _, _, stacks = RUNS[name]
    programs = [file.read_text() for file in lowered.glob(f"{name}.*.mlir")]
    assert programs
    for program in programs:
        assert f"mhlo.num_partitions = {DEVICES}" in program
        assert ("custom_call @tpu_custom_call" in program) == (name != "deberta_base")  # No kernel adds a bias.
        main = next(line for line in program.splitlines() if "func.func public @main" in line)
        arguments, _, _ = main.partition(") -> (")
        split = re.findall(r'tensor<([\dx]+)x\w+> {[^%]*sdy.sharding = #sdy.sharding<@\w+, \[[^%]*"data"', arguments)
        assert {shape: split.count(shape) for shape in stacks} == stacks


def test_a_scan_stacks_what_it_stores_and_unrolled_layers_do_not(lowered):
    scanned, unrolled = ((lowered / f"{name}.1.mlir").read_text() for name in ("base", "unrolled"))
    stack_of_activations = "tensor<11x256x128x3072xbf16>"
    assert stack_of_activations in scanned and stack_of_activations not in unrolled


def test_rows_of_8192_take_the_tiled_kernel_and_in_local_layers_bands(lowered):
    calls = [line for line in (lowered / "modern_base.2.mlir").read_text().splitlines() if "@tpu_custom_call" in line]
    tiled = [call for call in calls if "tiled_attention" in call]
    assert tiled and all("x8192x768xbf16>" in call for call in tiled)
    banded = [call for call in calls if call not in tiled]
    assert banded and all("x128x768xbf16>" in call and "x256x768xbf16>" in call for call in banded)


def lower(name, folder):
    import jax

    from bertjax import config
    from bertjax.config import pretraining
    from bertjax.planning import compiling, machines
    from bertjax.pretraining import inputs, recipe
    from bertjax.training import sharding

    file, flags, _ = RUNS[name]
    settings, model = inputs.resolve_without_fetching(pretraining.check(config.load(f"configs/{file}.py", flags)))
    tpu = machines.describe_slice("v4-128")
    mesh = sharding.make_mesh(sharding.mesh_shape(settings.run.mesh, tpu.device_count, model))
    attention = "plain" if model.has_attention_bias else "tpu"
    execution = dataclasses.replace(settings.run.execution("tpu"), attention=attention)
    for phase in recipe.build(settings, model).phases:
        accumulation = phase.accumulation(settings.run.accumulation, execution, mesh.shape, tpu.device.memory)
        assert phase.step_bytes(execution, mesh.shape, accumulation) < tpu.device.memory
        step, arguments = compiling.step_and_shapes(phase, settings.run.optimizer, execution, mesh, accumulation)
        with jax.set_mesh(mesh):
            exported = jax.export.export(step, platforms=["tpu"])(*arguments)
        (folder / f"{name}.{phase.number}.mlir").write_text(exported.mlir_module())


if __name__ == "__main__":
    for run in RUNS:
        lower(run, pathlib.Path(sys.argv[1]))
