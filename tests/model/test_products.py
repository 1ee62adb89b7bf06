import jax
import jax.numpy as jnp
import pytest
from support.gradients import assert_same, draw

from bertjax.model import products

INPUTS = [array.astype(jnp.bfloat16) for array in draw((2, 5, 8), (8, 6))]


def test_a_bfloat16_dense_product_has_the_plain_ones_outputs_and_gradients():
    assert_same(products.dense_product, jnp.dot, INPUTS, 0.01)


@pytest.mark.parametrize(("platform", "result"), [("cpu", "f32"), ("tpu", "bf16"), ("cuda", "bf16")])
def test_only_a_cpu_gets_float32_results_from_the_three_bfloat16_products(platform, result):
    both_ways = jax.value_and_grad(lambda *inputs: products.dense_product(*inputs).sum(), argnums=(0, 1))
    program = jax.jit(both_ways).trace(*INPUTS).lower(lowering_platforms=(platform,)).as_text()
    types = [line.rpartition(" : ")[2] for line in program.splitlines() if "dot_general" in line]
    assert len(types) == 3
    assert all(signature.endswith(f"x{result}>") for signature in types)
