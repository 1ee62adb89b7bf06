import dataclasses
import json

import jax
import numpy as np
import pytest
import support

from bertjax import config as configs
from bertjax.config import common
from bertjax.interop import loader
from bertjax.model import dropout, parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.heads import PreTraining
from bertjax.objectives import masked_lm
from bertjax.tasks import forwards
from bertjax.training.loss import RowKeys

SMALL = ModelConfig(len(support.PIECES), 16, 2, 2, 32, initializer_range=0.2)
MODERN = dataclasses.replace(
    SMALL, num_hidden_layers=3, pre_norm=True, rotary=True, gated=True, use_bias=False, local_window=6, global_every=2
)


def new_params(config):
    return parameters.initialize(parameters.pretraining_shapes(config), config, 0)


def loss_and_gradients(config, params, batch, keys=None, execution=Execution()):  # noqa: B008
    loss = masked_lm.make_loss(config, execution)
    return jax.jit(
        jax.value_and_grad(lambda params: loss.metrics(loss.sums(params, batch, RowKeys(keys, None)))["loss"])
    )(params)


def assert_close(found, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), found, expected)


@pytest.mark.parametrize("name, count", [("base.py", 110_106_428), ("large.py", 336_226_108)])
def test_the_papers_models_have_their_number_of_parameters(name, count):
    model = common.model_keys(configs.stock(name)).new_model()
    assert parameters.count(parameters.pretraining_shapes(model), model) == count


def test_outputs_and_gradients_match_the_original(shared):
    folder = shared / "reference/original"
    start, expected, records = (
        loader.load(str(folder / "initial")),
        np.load(folder / "first_batch.npz"),
        np.load(folder / "examples.npz"),
    )
    config, params = start.config, parameters.resize_vocabulary(start.params, start.config.padded_vocab_size)
    batch = {name.replace("_lm_", "_"): records[name][:8] for name in records}
    batch |= {"token_type_ids": batch["segment_ids"], "example_ids": batch["input_mask"]}
    batch |= {"position_ids": np.tile(np.arange(64), (8, 1)), "cls_positions": np.zeros((8, 1), int)}
    batch |= {
        "next_sentence_labels": batch["next_sentence_labels"].reshape(8, 1),
        "next_sentence_weights": np.ones((8, 1)),
    }

    @jax.jit
    def forward(params):
        outputs = PreTraining(config).apply({"params": params}, batch)
        return {
            "sequence_output": Encoder(config).apply({"params": params["encoder"]}, batch),
            "pooled_output": outputs["pooled"][:, 0],
            "masked_lm_log_probs": jax.nn.log_softmax(outputs["masked_lm"]).reshape(80, -1)[:, :1003],
            "next_sentence_log_probs": jax.nn.log_softmax(outputs["next_sentence"][:, 0]),
        }

    outputs = forward(params)
    assert_close(outputs, {name: expected[name] for name in outputs}, 1e-5)
    loss, gradients = loss_and_gradients(config, params, batch)
    first = json.loads((folder / "losses.jsonl").read_text().splitlines()[0])
    assert loss == pytest.approx(first["masked_lm_loss"] + first["next_sentence_loss"], abs=1e-5)
    found = support.as_original(dataclasses.replace(start, params=parameters.resize_vocabulary(gradients, 1003)))
    assert len(found) == 46
    assert_close(found, {name: expected[f"grad/{name}"] for name in found}, 1e-6)


@pytest.mark.parametrize("config", [SMALL, MODERN], ids=["bert", "modern"])
def test_packed_rows_give_the_loss_and_gradients_of_their_examples_alone(config):
    packed, singles = support.random_rows(rows=3), []
    for row, slot in zip(*np.nonzero(packed["next_sentence_weights"]), strict=True):
        start, mine = packed["cls_positions"][row, slot], packed["example_ids"][row] == slot + 1
        single = {name: np.roll(packed[name][row] * mine, -start) for name in ("input_ids", "token_type_ids")}
        single |= {"example_ids": np.roll(mine, -start), "position_ids": np.arange(32), "cls_positions": [0]}
        single |= {
            name: packed[name][row, slot : slot + 1] for name in ("next_sentence_labels", "next_sentence_weights")
        }
        weights = packed["masked_weights"][row] * mine[packed["masked_positions"][row]]
        single |= {"masked_weights": weights, "masked_ids": packed["masked_ids"][row]}
        singles.append(single | {"masked_positions": (packed["masked_positions"][row] - start) % 32})
    assert len(singles) > 4
    alone, params = {name: np.array([single[name] for single in singles]) for name in packed}, new_params(config)
    assert_close(loss_and_gradients(config, params, packed), loss_and_gradients(config, params, alone), 1e-5)


@pytest.mark.parametrize("config", [SMALL, MODERN], ids=["bert", "modern"])
def test_scanning_and_computing_only_some_positions_change_nothing_with_dropout_on(config):
    batch, params, keys = (
        support.random_rows(rows=2),
        {"params": new_params(config)["encoder"]},
        dropout.row_keys(1, 2, 2),
    )
    whole = jax.jit(Encoder(config).apply)(params, batch, keys)
    some = jax.jit(Encoder(config, Execution(scan=True)).apply)(params, batch, keys, batch["masked_positions"])
    assert_close(some, np.take_along_axis(whole, batch["masked_positions"][..., None], 1), 1e-5)


def test_in_a_left_to_right_model_no_output_depends_on_a_later_token():
    config = dataclasses.replace(SMALL, causal=True)
    params, row = new_params(config)["encoder"], np.arange(12)[None]
    batch = {"input_ids": row, "position_ids": row, "token_type_ids": row * 0, "example_ids": row * 0 + 1}

    def outputs(table):  # Token i is the only one that reads row i of the table.
        return Encoder(config).apply(
            {"params": params | {"embeddings": params["embeddings"] | {"word": table}}}, batch
        )[0, :, 0]

    depends = np.abs(jax.jit(jax.jacrev(outputs))(params["embeddings"]["word"])).sum(-1)[:, :12] > 0
    np.testing.assert_array_equal(depends, np.tri(12, dtype=bool))


def test_attention_maps_respect_the_local_window():
    row = np.arange(10)[None]
    batch = {"input_ids": row, "position_ids": row, "token_type_ids": row * 0, "example_ids": row * 0 + 1}
    weights = jax.jit(forwards.attention_weights, static_argnums=0)(MODERN, new_params(MODERN), batch)
    assert_close(weights.sum(-1), np.ones((3, 1, 2, 10)), 1e-5)
    assert (weights[0] > 0).all()
    np.testing.assert_array_equal(weights[1, 0, 0] > 0, abs(row - row.T) <= 3)


def test_initial_values_follow_the_original():
    config = dataclasses.replace(SMALL, hidden_size=128, initializer_range=0.02)
    flat = parameters.flatten(new_params(config))
    kernel = flat["encoder/layers/query/kernel"]
    assert kernel.std() == pytest.approx(0.0176, rel=0.02) and np.abs(kernel).max() <= 0.04
    assert not np.array_equal(kernel, flat["encoder/layers/key/kernel"]) and not np.array_equal(*kernel)
    assert (flat["transform/norm/scale"] == 1).all() and not flat["pooler/bias"].any()
    assert not flat["encoder/embeddings/word"][config.vocab_size :].any()


def test_dropout_has_its_rate_and_is_independent_across_every_coordinate():
    def kept(seed=0, step=0, layer=0):
        return np.asarray(
            dropout.apply(np.ones((8, 128, 256)), 0.1, dropout.site(dropout.row_keys(seed, step, 8), layer))
        )

    values = kept()
    mask = values > 0
    assert mask.mean() == pytest.approx(0.9, abs=0.002) and values.max() == pytest.approx(1 / 0.9)
    others = [
        kept(seed=1),
        kept(step=1),
        kept(step=2**31 - 1),
        kept(layer=1),
        *(np.roll(values, 1, axis) for axis in range(3)),
    ]
    for other in others:
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.008
    # Lines and columns drop as many as independent draws would, and no two lines are alike.
    assert mask.sum(2).var() == pytest.approx(256 * 0.09, rel=0.15) and mask.sum(1).var() == pytest.approx(
        128 * 0.09, rel=0.15
    )
    assert np.corrcoef(mask[0])[np.triu_indices(128, 1)].std() == pytest.approx(256**-0.5, rel=0.1)
