import jax
import numpy as np
import pytest

from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.head_config import Head
from bertjax.model.task_heads import POSITIONS, TaskModel
from bertjax.tasks import batches, losses
from bertjax.tasks.base import Item, Tokens
from bertjax.training.loss import RowKeys

CONFIG = ModelConfig(20, 8, 1, 2, 8, max_position_embeddings=16, initializer_range=0.5)
INPUTS = [Tokens(np.random.default_rng(length).integers(20, size=length), 2) for length in (5, 3, 6)]


def build(config, kind, head):
    model = TaskModel(config, kind, 3, head)
    return model, parameters.initialize(parameters.shapes(model, *POSITIONS), config, 0)


@pytest.mark.parametrize(
    ("kind", "head", "label"),
    [
        ("classification", Head(pooling="mean"), lambda length: length % 3),
        ("classification", Head(bilstm_layers=1, bilstm_size=4), lambda length: length % 3),
        ("span", Head(), lambda length: [1, length - 1]),
        ("tagging", Head(bilstm_layers=1, bilstm_size=4), lambda length: np.arange(length) % 4 - 1),
    ],
)
def test_packed_items_have_the_loss_that_they_have_alone(kind, head, label):
    model, params = build(CONFIG, kind, head)
    loss, layout = jax.jit(losses.make_loss(model).sums), batches.Layout(16, 3)
    items = [Item((tokens,), label(len(tokens.ids))) for tokens in INPUTS]

    def total(packed):
        return np.array(loss(params, batches.labelled_arrays(items, packed, 1, layout), RowKeys(None, None))["loss"])

    np.testing.assert_allclose(total([[2, 0, 1]]), sum(total([[index]]) for index in range(3)), rtol=1e-5)


def test_each_choice_of_features_reads_the_layers_that_table_7_names():
    config = ModelConfig(20, 8, 5, 2, 8, max_position_embeddings=16, initializer_range=0.5)
    batch = batches.arrays([Item((INPUTS[0],), None)], [[0]], 1, batches.Layout(5, 1))
    encoder = build(config, "tagging", Head())[1]["encoder"]
    layers = np.asarray(Encoder(config).apply({"params": encoder}, batch, method=Encoder.all_layers))
    expected = {"embeddings": layers[0], "second_to_last": layers[4], "last": layers[5], "sum_all": layers[1:].mean(0)}
    expected |= {"sum_last_four": layers[2:].mean(0), "concat_last_four": np.concatenate(layers[2:], -1)}
    for name, features in expected.items():
        model, params = build(config, "tagging", Head(features=name))
        logits = model.apply({"params": params}, batch)
        np.testing.assert_allclose(logits, features @ params["classifier"]["kernel"], atol=1e-4, err_msg=name)
