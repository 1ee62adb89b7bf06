"""How many micro-batches a step is cut into."""

import dataclasses

from bertjax.model.config import Execution, ModelConfig
from bertjax.training import step_cost
from bertjax.training.step_cost import BatchShape, Pass

ONE_DEVICE = {"data": 1, "fsdp": 1, "model": 1}
LARGE = ModelConfig(num_hidden_layers=24, hidden_size=1024, num_attention_heads=16, intermediate_size=4096)


def choose(model, rows, length, execution, device_bytes=80e9, **options):
    candidates = {count: BatchShape(rows, length, length // 6) for count in range(1, rows + 1) if rows % count == 0}
    return step_cost.choose_accumulation([Pass(model)], candidates, execution, ONE_DEVICE, device_bytes, **options)


def test_a_gpus_kernel_needs_fewer_than_plain_attention():
    plain = Execution.on("gpu")
    assert choose(LARGE, 256, 512, dataclasses.replace(plain, attention="gpu")) < choose(LARGE, 256, 512, plain)


def test_a_cpu_keeps_its_working_memory_small_enough_to_be_reused():
    on_a_cpu = Execution.on("cpu", "bfloat16")
    assert choose(ModelConfig(), 8, 512, on_a_cpu) == 4
    assert choose(ModelConfig(), 8, 512, on_a_cpu, only_to_fit=True) == 1
    assert choose(ModelConfig(), 4, 128, on_a_cpu) == 1
    assert choose(LARGE, 8, 512, on_a_cpu) == 1  # Its gradients alone are too large, so nothing would be gained.


def test_what_does_not_fit_goes_a_row_at_a_time():
    assert choose(LARGE, 8, 512, Execution.on("gpu"), device_bytes=1e9) == 8
