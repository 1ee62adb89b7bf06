import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.inference import runner
from bertjax.inference.runner import Network
from bertjax.interop.bundle import Embedding
from bertjax.text.examples import Example, lay_out
from bertjax.training import sharding

LENGTHS = st.lists(st.integers(1, 512), max_size=80)


@given(LENGTHS, st.sampled_from([1, 4]))
def test_plans_hold_each_example_once_and_come_in_few_shapes(lengths, replicas):
    def shapes(plan):
        batches = list(plan(lengths, replicas))
        packed = [row for batch in batches for row in batch.rows]
        assert sorted(index for row in packed for index in row.members) == list(range(len(lengths)))
        assert all(sum(lengths[index] for index in row.members) <= row.layout.length for row in packed)
        assert all(len(batch.rows) <= batch.row_count and batch.row_count % replicas == 0 for batch in batches)
        return {(batch.row_count // replicas, row.layout.length) for batch in batches for row in batch.rows}

    assert len(shapes(runner.one_shape)) <= 1
    allowed = {(count, length) for length in (64, 128, 256, 512) for count in (1, 1024 // length)}
    assert shapes(functools.partial(runner.short_rows, tokens_per_device=1024)) <= allowed


@pytest.mark.parametrize("pools", [False, True])
def test_outputs_come_back_in_order_from_many_batches(pools):
    class Ids:
        def __call__(self, params, batch):
            ids = batch["input_ids"]
            return jax.numpy.take_along_axis(ids, batch["last_positions"], axis=1) if pools else ids

    Ids.pools = pools
    lengths = np.random.default_rng(0).integers(1, 128, 400).tolist()
    examples = [Example([index] * length, slice(0, length)) for index, length in enumerate(lengths)]
    mesh = sharding.make_mesh({"data": 2, "fsdp": 1, "model": 2})
    found = runner.Runner(mesh).run(Ids(), {}, examples)
    expected = list(range(400)) if pools else [example.input_ids for example in examples]
    assert [output.tolist() for output in found] == expected


def test_pooling_on_any_mesh_and_in_any_precision_agrees_with_numpy(make):
    bundle = make(num_hidden_layers=1)
    examples = [lay_out(bundle.tokenizer.template, range(10, 10 + length)) for length in (3, 40, 0, 9)]
    expected = [hidden[:, 0].mean(axis=0) for hidden in Network(bundle).layers(examples, (-1,))]
    mesh = sharding.make_mesh({"data": 1, "fsdp": 2, "model": 2})
    for dtype, tolerance in (("float32", 1e-5), ("bfloat16", 0.05)):
        found = Network(bundle, mesh, dtype).text_vectors(examples, Embedding("mean"))
        np.testing.assert_allclose(found, expected, atol=tolerance)
    assert not np.allclose(found, expected, atol=1e-5)
