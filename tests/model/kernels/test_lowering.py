"""The GPU's kernels, lowered to Triton with jaxlib alone. That checks what the interpreter lets pass, such as sizes."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from support import programs

from bertjax.model import axes, dropout, parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS, Encoder


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(
    ("card", "dtype", "mesh_sizes"),
    [("NVIDIA H100 80GB HBM3", "bfloat16", (2, 1, 2)), ("NVIDIA L4", "float32", (1, 1, 1))],
)
def test_a_layer_lowers_with_its_five_kernels(card, dtype, mesh_sizes):
    # No size is a power of two, which is all that Triton takes.
    config = ModelConfig(
        vocab_size=50, hidden_size=96, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24
    )
    params = parameters.shapes(Encoder(config))
    encoder = Encoder(config, Execution(dtype, attention="gpu"))
    batch = dict.fromkeys(INPUTS, jax.ShapeDtypeStruct((2, 300), np.int32))

    def total(params, batch):
        return encoder.apply({"params": params}, batch, dropout.row_keys(0, 0, 2)).astype("float32").sum()

    device = AbstractDevice(card, None, "gpu")
    mesh = AbstractMesh(mesh_sizes, axes.MESH_AXES, (AxisType.Auto,) * 3, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(jax.grad(total)).trace(params, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert programs.triton_kernel_count(program) == 5  # Attention has three kernels, and the norm two.
