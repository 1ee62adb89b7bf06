"""The fields that BERT's follow-ups add to the encoder. tests/interop/families compares each with transformers."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from bertjax.errors import UserError
from bertjax.model import dropout, parameters, relative
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.objectives import masked_lm
from bertjax.tasks import forwards
from bertjax.training import sharding, step, step_cost
from bertjax.training import state as train_state
from bertjax.training.optimizer import Optimizer
from bertjax.training.step_cost import Pass

SMALL = ModelConfig(len(support.PIECES), 16, 1, 2, 32, max_position_embeddings=32, initializer_range=0.2)
BUCKETS = {"relative_buckets": 8, "relative_distance": 12}
EVERY_VARIANT = dataclasses.replace(
    SMALL,
    num_hidden_layers=2,
    shared_layers=True,
    embedding_size=8,
    position_offset=2,
    relative_attention="disentangled",
    attention_output_dropout=False,
    **BUCKETS,
)


def new_params(config):
    return parameters.initialize(parameters.pretraining_shapes(config), config, 0)


@functools.cache
def one_step(config, data=1, fsdp=1, model=1, accumulation=1, **execution):
    """The loss and the gradient's norm, with dropout on."""
    mesh = sharding.make_mesh({"data": data, "fsdp": fsdp, "model": model}, jax.devices()[: data * fsdp * model])
    loss = masked_lm.make_loss(config, Execution(**execution))
    train_step = step.make_step(loss, Optimizer(), mesh, execution.get("dtype", "float32"), accumulation)
    with jax.set_mesh(mesh):
        state = train_state.initial(new_params(config), mesh)
        batch = sharding.put_local_rows(support.random_rows(), mesh)
        _, metrics = train_step(state, batch, step.Controls.of(0, 1e-3, 0))
    return [metrics.read()[name] for name in ("loss", "grad_norm")]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{}, {"data": 2, "model": 2}])
def test_the_embeddings_have_the_same_gradient_by_a_one_hot_product(mesh):
    np.testing.assert_allclose(one_step(SMALL, one_hot_gradient=True, **mesh), one_step(SMALL), rtol=1e-5)


@pytest.mark.slow
def test_a_mesh_and_a_scan_change_nothing_beyond_rounding():
    np.testing.assert_allclose(one_step(EVERY_VARIANT, fsdp=2, model=2, scan=True), one_step(EVERY_VARIANT), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scalar", "disentangled"])
@pytest.mark.parametrize(
    ("how", "tolerance"),
    [({"data": 2, "accumulation": 2, "remat": True}, 1e-5), ({"dtype": "bfloat16", "scan": True}, 0.03)],
    ids=str,
)
def test_accumulation_remat_and_bfloat16_change_nothing_beyond_rounding(kind, how, tolerance):
    config = dataclasses.replace(EVERY_VARIANT, relative_attention=kind)
    np.testing.assert_allclose(one_step(config, **how), one_step(config), rtol=tolerance)


@pytest.mark.parametrize("kind", ["scalar", "disentangled"])
def test_the_step_lowers_for_a_tpu(kind):
    config = dataclasses.replace(EVERY_VARIANT, relative_attention=kind)
    encoder = Encoder(config, Execution.on("tpu"))

    def total(params, batch):
        return encoder.apply({"params": params}, batch).astype(np.float32).sum()

    traced = jax.jit(jax.grad(total)).trace(new_params(config)["encoder"], support.random_rows())
    assert "stablehlo.gather" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_kernel_declines_a_model_whose_attention_has_a_bias():
    assert EVERY_VARIANT.has_attention_bias and not SMALL.has_attention_bias
    encoder = Encoder(EVERY_VARIANT, Execution(attention="tpu"))
    with pytest.raises(NotImplementedError, match="cannot add a bias"):
        jax.eval_shape(encoder.apply, {"params": new_params(EVERY_VARIANT)["encoder"]}, support.random_rows())


def test_a_model_with_one_token_type_reads_every_token_as_that_type():
    config = dataclasses.replace(SMALL, type_vocab_size=1)
    pairs = support.random_rows()
    assert pairs["token_type_ids"].any()
    forward = functools.partial(jax.jit(Encoder(config).apply), {"params": new_params(config)["encoder"]})
    np.testing.assert_array_equal(forward(pairs), forward(pairs | {"token_type_ids": 0 * pairs["token_type_ids"]}))


def test_dropout_after_attention_can_be_left_out():
    """With a feed-forward output of zero, that dropout is the only one in the block that has anything to drop."""
    config = dataclasses.replace(SMALL, attention_probs_dropout_prob=0.0)
    params = new_params(config)["encoder"]
    params["layers"]["output"]["kernel"][:] = 0
    params["layers"]["attention_output"]["bias"][:] = np.arange(16)
    params["embeddings"]["norm"]["scale"][:] = 0

    def dropout_matters(config):
        forward = functools.partial(Encoder(config).apply, {"params": params}, support.random_rows())
        with_dropout, without = jax.jit(lambda: (forward(dropout.row_keys(0, 0, 8)), forward()))()
        return not np.allclose(with_dropout, without, atol=1e-5)

    assert dropout_matters(config)
    assert not dropout_matters(dataclasses.replace(config, attention_output_dropout=False))


def test_init_gives_the_kind_of_values_that_a_run_starts_from():
    config = dataclasses.replace(EVERY_VARIANT, hidden_size=64, embedding_size=32, pre_norm=True)
    variables = jax.jit(Encoder(config).init)(jax.random.key(0), support.random_rows())
    found, expected = parameters.flatten(variables["params"]), parameters.flatten(new_params(config)["encoder"])
    assert found.keys() == expected.keys()
    for name in found:
        real = slice(config.vocab_size) if name == "embeddings/word" else slice(None)
        assert np.std(found[name][real]) == pytest.approx(np.std(expected[name][real]), rel=0.25), name
        assert np.mean(found[name][real]) == pytest.approx(np.mean(expected[name][real]), abs=0.06), name


def test_the_attention_that_a_report_shows_has_the_relative_bias():
    config = dataclasses.replace(EVERY_VARIANT, relative_attention="scalar")
    params = new_params(config)["encoder"]
    params["relative"]["table"][0] = 50  # The bucket of a token with itself.
    batch = support.random_rows()
    weights = jax.jit(functools.partial(forwards.attention_weights, config))({"encoder": params}, batch)
    to_itself = np.einsum("lbhqq->bqlh", weights)[batch["example_ids"] > 0]
    np.testing.assert_allclose(to_itself, 1, atol=1e-4)


def test_the_released_models_buckets_are_transformers():
    torch = pytest.importorskip("torch")
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    distances = np.arange(-3000, 3001)

    def ours(kind, buckets, farthest):
        config = ModelConfig(relative_attention=kind, relative_buckets=buckets, relative_distance=farthest)
        return relative.bucket_of_each_distance(config)[distances.clip(-farthest, farthest) + farthest]

    mpnet = MPNetEncoder.relative_position_bucket(torch.tensor(-distances))
    np.testing.assert_array_equal(ours("scalar", 32, 128), mpnet)
    deberta = make_log_bucket_position(torch.tensor(distances), 256, 512).long()
    np.testing.assert_array_equal(ours("disentangled", 512, 512), (deberta + 256).clamp(0, 511))


@given(st.sampled_from(["scalar", "disentangled"]), st.integers(2, 64), st.integers(2, 600))
def test_buckets_lie_in_the_table_and_near_distances_have_one_each(kind, exact, beyond):
    config = ModelConfig(relative_attention=kind, relative_buckets=4 * exact, relative_distance=exact + beyond)
    buckets = relative.bucket_of_each_distance(config)
    assert buckets.min() >= 0 and buckets.max() == config.relative_buckets - 1
    near = buckets[beyond + 1 : -beyond - 1]
    assert len(set(near)) == len(near) == 2 * exact - 1


@pytest.mark.parametrize(
    "settings",
    [{"relative_attention": "t5"}, {"relative_buckets": 30}, {"relative_distance": 9}, {"pooler_act": "mish"}],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(settings):
    ((key, value),) = settings.items()
    with pytest.raises(UserError, match=f"model.{key}={value!r}"):
        ModelConfig(**settings)


def test_memory_counts_shared_weights_once_and_their_activations_at_every_depth():
    mesh, execution = {"data": 1, "fsdp": 1, "model": 1}, Execution(scan=True)

    def bytes_of(rows, **fields):
        model = dataclasses.replace(SMALL, **{"num_hidden_layers": 6} | fields)
        return step_cost.step_bytes([Pass(model)], step_cost.BatchShape(rows, 32), execution, mesh, accumulation=1)

    assert bytes_of(0, shared_layers=True) == bytes_of(0, num_hidden_layers=1) < bytes_of(0)
    assert bytes_of(8, shared_layers=True) - bytes_of(0, shared_layers=True) == bytes_of(8) - bytes_of(0)
    assert bytes_of(0, embedding_size=4) < bytes_of(0)
    assert bytes_of(8) < bytes_of(8, relative_attention="scalar") < bytes_of(8, relative_attention="disentangled")
