"""The kernels against plain attention, in Pallas's interpreter."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from support.attention import problem

from bertjax.model import attention
from bertjax.model.kernels import fused_attention, tiles, tpu_tiled_attention
from bertjax.model.pattern import bands_pay
from bertjax.training import sharding

slow = pytest.mark.slow


@jax.jit(static_argnums=0)
def output_and_gradients(name, inputs, pattern, output_grad):
    """The name `None` asks for the definition."""

    def attend(query, key, value):
        if name:
            return attention.attend_with_highest(query, key, value, pattern, name)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) / query.shape[-1] ** 0.5
        return attention.plain(query, key, value, pattern), pattern.mask(scores).max(-1).mT

    output, backward, highest = jax.vjp(attend, *inputs, has_aux=True)
    is_real = output_grad != 0
    # Multiplied, so that a NaN at padding shows.
    return output * is_real, highest * is_real.any(-1), *backward(output_grad)


def assert_agrees(name, arguments, tolerance=2e-5, run=output_and_gradients):
    for found, expected in zip(run(name, *arguments), output_and_gradients(None, *arguments), strict=True):
        assert found.dtype == expected.dtype
        expected = np.asarray(expected, np.float32)
        np.testing.assert_allclose(np.asarray(found, np.float32), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", attention.KERNELS)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"rate": 0.0, "packed": False}, id="bare"),
        pytest.param({"keys": 384}, id="dropout and packing"),
        pytest.param({"keys": 200, "queries": 23, "heads": 3, "size": 48, "window": 9, "causal": True}, id="ragged"),
        pytest.param({"packed": False}, id="dropout", marks=slow),
        pytest.param({"rate": 0.0}, id="packing", marks=slow),
        pytest.param({"causal": True}, id="causal", marks=slow),
        pytest.param({"keys": 256, "window": 4}, id="window", marks=slow),
        pytest.param({"keys": 512, "heads": 4}, id="groups of heads", marks=slow),
        pytest.param({"keys": 640, "rows": 1}, id="chunks of queries", marks=slow),
        pytest.param({"queries": 131, "size": 128}, id="more queries than keys", marks=slow),
    ],
)
def test_kernel_agrees_with_plain_attention_in_outputs_and_gradients(name, settings):
    assert_agrees(name, problem(**settings))


@pytest.mark.parametrize("name", attention.KERNELS)
def test_kernel_agrees_in_bfloat16_with_rows_and_heads_split_over_a_mesh(name):
    arguments = problem(heads=4, dtype="bfloat16")
    with jax.set_mesh(sharding.make_mesh({"data": 2, "fsdp": 1, "model": 2})):
        assert_agrees(name, arguments, tolerance=0.02)


@pytest.mark.parametrize("name", ["plain", "tpu", pytest.param("gpu", marks=slow)])
def test_bands_agree_with_attention_over_the_whole_row(name):
    inputs, pattern, output_grad = problem(keys=530, size=16, window=64, every_place=True)
    assert bands_pay(pattern)
    assert_agrees(name, (inputs, pattern, output_grad))


@slow
@pytest.mark.parametrize("settings", [{"window": 65, "causal": True}, {"window": 3, "rate": 0.0, "packed": False}])
def test_bands_agree_with_other_windows_and_on_a_mesh(settings):
    arguments = problem(keys=800, size=16, every_place=True, **settings)
    with jax.set_mesh(sharding.make_mesh({"data": 2, "fsdp": 1, "model": 2})):
        assert_agrees("plain", arguments)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"keys": 1100}, id="dropout and packing"),
        pytest.param({"keys": 1030, "queries": 77, "heads": 3, "window": 99, "causal": True}, id="few queries"),
        pytest.param({"keys": 1024, "queries": 300, "rate": 0.0, "packed": False}, id="bare", marks=slow),
    ],
)
def test_a_cpus_tiles_agree_with_plain_attention(settings):
    assert_agrees(attention.IN_TILES, problem(size=16, **settings))


@slow
def test_a_cpus_tiles_agree_in_bfloat16_on_a_mesh():
    with jax.set_mesh(sharding.make_mesh({"data": 2, "fsdp": 1, "model": 2})):
        assert_agrees(attention.IN_TILES, problem(keys=1024, heads=4, dtype="bfloat16"), tolerance=0.02)


@pytest.mark.parametrize("settings", [{"keys": 61, "queries": 13, "causal": True}, {"window": 9}])
def test_cudnn_is_given_a_mask_under_which_it_agrees_with_plain_attention(settings, monkeypatch):
    """XLA's implementation of the same function stands in for cuDNN."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *arrays, implementation, **rest: real(*arrays, **rest))
    arguments = problem(rate=0.0, **settings)
    (output, ceiling, *grads), (plain, highest, *plain_grads) = (
        output_and_gradients(name, *arguments) for name in (attention.CUDNN, None)
    )
    for found, expected in zip([output, *grads], [plain, *plain_grads], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.all(highest - 1e-4 <= ceiling) and np.all(ceiling <= highest + np.log(128))
    with pytest.raises(NotImplementedError, match="dropout"):
        output_and_gradients(attention.CUDNN, *problem())


def test_padding_at_a_rows_end_does_not_join_its_examples_tiles(monkeypatch):
    examples = np.repeat([[1, 2, 3, 4, 0]], [256, 256, 256, 200, 56], axis=1)
    inputs, pattern, _ = problem(rows=1, keys=1024, rate=0.0)
    pattern = pattern.replace(query_examples=np.maximum(examples, 1), key_examples=examples)
    seen = []

    def watched(kernel, scale, query, key, value, pattern):
        seen.append(pattern)
        return query, query[..., 0].mT

    monkeypatch.setattr(fused_attention, "_fused", watched)
    attention.attend(*inputs, pattern, "gpu")
    np.testing.assert_array_equal(tiles.needed(*seen, 256, 256)[0], np.eye(4, dtype=bool))


def test_modernberts_window_computes_a_thirtieth_of_the_scores_of_a_long_row():
    inputs, pattern, _ = problem(rows=1, keys=8192, heads=1, rate=0.0, window=64, every_place=True)
    lowered = jax.jit(attention.attend, static_argnums=4).lower(*inputs, pattern, "plain")
    whole_row = 2 * 2 * 8192**2 * 64  # Two products, of two operations for each pair and feature.
    assert lowered.cost_analysis()["flops"] / whole_row == pytest.approx(256 / 8192, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"keys": 1100, "rows": 1}, id="dropout and packing"),
        pytest.param({"keys": 1600, "queries": 600, "heads": 3, "size": 48, "window": 99}, id="ragged", marks=slow),
        pytest.param({"keys": 1536, "rate": 0.0, "causal": True, "size": 128}, id="causal", marks=slow),
        pytest.param({"keys": 2100, "heads": 4}, id="two slabs", marks=slow),
    ],
)
def test_the_tpu_kernel_for_long_rows_agrees_with_plain_attention(settings):
    assert_agrees("tpu", problem(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"keys": 200, "queries": 23, "heads": 3, "size": 48, "window": 9, "causal": True}, id="whole row"),
        pytest.param({"keys": 1100, "queries": 300, "rows": 1, "heads": 1, "size": 128, "packed": False}, id="tiles"),
        pytest.param({"keys": 640}, id="chunks of queries", marks=slow),
        pytest.param({"keys": 1600, "queries": 600, "rows": 1, "window": 99}, id="skipped tiles", marks=slow),
    ],
)
def test_the_tpu_kernels_agree_on_a_simulated_tpu(settings, monkeypatch, capsys):
    """Unlike the usual interpreter, it copies blocks as a TPU does, and shuffles the parallel steps over two cores."""
    simulated = pltpu.InterpretParams(
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
        num_cores_or_threads=2,
        random_seed=1,
    )
    launched = []

    def launch(function, *arrays, **options):
        launched.append(function.__name__)
        return function(*arrays, **options, interpret=simulated)

    monkeypatch.setattr(fused_attention, "launch", launch)
    traced_anew = jax.jit(lambda *arguments: output_and_gradients.__wrapped__(*arguments), static_argnums=0)
    assert_agrees("tpu", problem(**settings), run=traced_anew)
    assert launched == ["forward", "backward"]
    assert "RACE DETECTED" not in capsys.readouterr().out


@hypothesis.given(
    st.lists(st.integers(1, 1500), min_size=1, max_size=5), st.booleans(), st.sampled_from([0, 1, 600]), st.booleans()
)
def test_long_rows_sweep_the_tiles_in_which_a_query_sees_a_key_and_no_others(lengths, causal, window, holds_queries):
    tile, count = tpu_tiled_attention.TILE, 4
    places = np.arange(count * tile, dtype=np.int16)
    examples = np.pad(np.repeat(np.arange(len(lengths)) + 1, lengths), (0, len(places)))[: len(places)]
    pattern = attention.Pattern(examples[None], places[None], examples[None], causal=causal, window=window)
    same_example = (examples[:, None] == examples) & (examples > 0)
    visible = np.asarray(pattern.visible(same_example, places[:, None] - places))
    needed = visible.reshape(count, tile, count, tile).any(axis=(1, 3))

    (firsts,), (lasts,) = jax.jit(tiles.sweeps, static_argnums=(1, 2, 3))(pattern, tile, tile, holds_queries)
    for first, last, wanted in zip(firsts, lasts, needed if holds_queries else needed.T, strict=True):
        assert list(range(first, last + 1)) == (np.flatnonzero(wanted).tolist() or [0])
