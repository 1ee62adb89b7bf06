"""What each platform's compiler is told when it builds the training step."""

from typing import Any

# Large matmuls go to cuBLAS anyway, and searching for Triton's alternatives slows compilation.
_ON_A_GPU = {"xla_gpu_enable_triton_gemm": False}
# These two are the flags that MaxText passes for dense models.
_OVERLAP_ON_A_TPU = (
    "xla_enable_async_all_gather",
    "xla_tpu_overlap_compute_collective_tc",
    "xla_tpu_enable_data_parallel_all_reduce_opt",
    "xla_tpu_data_parallel_opt_different_sized_ops",
)
_COLLECTIVE_FUSION = (
    "xla_tpu_enable_async_collective_fusion",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_async_collective_fusion_multiple_steps",
)
_FUSE_COLLECTIVES = ("TPU v5 lite", "TPU v5e", "TPU v6 lite", "TPU v6e")  # A v5p's compiler refuses to.


def for_step(device: Any, overlaps_collectives: bool) -> dict[str, Any] | None:
    if device.platform == "gpu":
        return _ON_A_GPU
    if device.platform != "tpu" or not overlaps_collectives:
        return None
    fusion = _COLLECTIVE_FUSION if device.device_kind in _FUSE_COLLECTIVES else ()
    return dict.fromkeys((*_OVERLAP_ON_A_TPU, *fusion), "true")
