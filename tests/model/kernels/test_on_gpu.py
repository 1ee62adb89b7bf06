"""The GPU's kernels as compiled for one. The other tests confine JAX to the CPU, so this starts its own process."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest

HAS_PLUGIN = any(entry.name.startswith("xla_cuda") for entry in importlib.metadata.entry_points(group="jax_plugins"))

SCRIPT = """
import sys
import jax
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import files
from bertjax.training import autotune, sharding

mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "model": 1}, jax.devices()[:1])
config = ModelConfig(local_window=64, attention_probs_dropout_prob=0.1 if sys.argv[3] == "gpu" else 0.0)
print(autotune.choose_attention(sys.argv[3], config, Execution(sys.argv[1]), mesh, 4, 400, files.path(sys.argv[2])))
"""


@pytest.mark.slow
@pytest.mark.skipif(not (HAS_PLUGIN and shutil.which("nvidia-smi")), reason="needs an NVIDIA GPU and jax[cuda13]")
@pytest.mark.parametrize(("name", "dtype"), [("gpu", "bfloat16"), ("gpu", "float32"), ("cudnn", "bfloat16")])
def test_gpu_kernels_compile_and_agree_with_the_plain_layer(name, dtype, tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-c", SCRIPT, dtype, tmp_path / "attention.json", name]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == f"{name}\n", result.stderr
