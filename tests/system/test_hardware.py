from unittest import mock

import jax
import pytest
import support

from bertjax.config import pretraining
from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.pretraining import recipe
from bertjax.pretraining.placement import Placement
from bertjax.system import hardware


@pytest.mark.parametrize(
    ("flags", "width", "asked", "trains_in"),
    [
        ("avx512_bf16 amx_bf16 amx_tile", 192, "auto", "bfloat16"),
        ("avx512_bf16", 768, "auto", "bfloat16"),
        ("avx512_bf16", 768, "float32", "float32"),
        ("avx512_bf16", 128, "auto", "float32"),
        ("avx2 avx512f", 768, "auto", "float32"),
        ("asimd bf16", 768, "auto", "float32"),
    ],
)
def test_a_cpu_trains_a_wide_model_in_bfloat16_if_it_has_the_units_and_scores_it_in_float32(
    tmp_path, monkeypatch, flags, width, asked, trains_in
):
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flags}\n" * 2)
    monkeypatch.setattr(hardware, "_PROCESSOR", tmp_path / "cpuinfo")
    settings = pretraining.check(support.load_config(support.NANO, data__corpus="any", precision=asked))
    model = ModelConfig(hidden_size=width, num_attention_heads=4, num_hidden_layers=1)
    placement = Placement.here(settings.run, recipe.build(settings, model))
    assert (placement.execution.dtype, placement.scoring.dtype) == (trains_in, "float32")


@pytest.mark.parametrize(
    ("capability", "asked", "dtype"),
    [
        ("7.5", "auto", "float32"),
        ("7.5", "bfloat16", "bfloat16"),
        ("8.0", "auto", "bfloat16"),
        ("12.0", "auto", "bfloat16"),
        ("gfx90a", "auto", "bfloat16"),
    ],
)
def test_a_gpu_that_emulates_bfloat16_trains_in_float32(monkeypatch, capability, asked, dtype):
    settings = pretraining.check(support.load_config("configs/smoke.py", precision=asked))
    monkeypatch.setattr(jax, "local_devices", lambda: [mock.Mock(compute_capability=capability)])
    assert settings.run.execution("gpu").dtype == dtype


def test_a_gpu_whose_allocator_keeps_no_figures_has_its_published_memory_or_names_the_cause():
    gpu = mock.Mock(platform="gpu", device_kind="NVIDIA H200", memory_stats=lambda: None)
    assert hardware.memory(gpu) == 141e9
    gpu.device_kind = "NVIDIA Unheard Of"
    with pytest.raises(UserError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        hardware.memory(gpu)
