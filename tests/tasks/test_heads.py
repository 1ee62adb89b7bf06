import types

import jax
import numpy as np
import pytest

from bertjax.data import rows
from bertjax.finetuning.run import make_loss
from bertjax.model import parameters
from bertjax.model.config import HeadOptions, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.tasks import TASKS, batches
from bertjax.tasks.batches import Item, Tags
from bertjax.text.examples import Example
from bertjax.training.loss import RowKeys

CONFIG = ModelConfig(20, 8, 1, 2, 8, max_position_embeddings=16, initializer_range=0.5)
LABELS = ("a", "b", "c")
EXAMPLES = [
    Example(np.random.default_rng(length).integers(20, size=length).tolist(), slice(0, 2), slice(2, length), 1)
    for length in (5, 3, 6)
]


def build(config, kind, head):
    model = TaskNetwork(config, TASKS[kind].head(LABELS), head)
    return model, parameters.initialize(parameters.shapes(model, *POSITIONS), config, 0)


@pytest.mark.parametrize(
    ("kind", "head", "label"),
    [
        ("classification", HeadOptions(pooling="mean"), lambda length: length % 3),
        ("classification", HeadOptions(bilstm_layers=1, bilstm_size=4), lambda length: length % 3),
        ("span", HeadOptions(), lambda length: [1, length - 1]),
        ("tagging", HeadOptions(bilstm_layers=1, bilstm_size=4), lambda length: Tags(np.arange(length) % 4 - 1)),
    ],
)
def test_packed_items_have_the_loss_that_they_have_alone(kind, head, label):
    model, params = build(CONFIG, kind, head)
    sums = jax.jit(make_loss(TASKS[kind], model, types.SimpleNamespace(labels=LABELS, class_weights=())).sums)
    items = [Item((example,), label(example.length)) for example in EXAMPLES]

    def total(*indices):
        batch = batches.labelled_arrays([[items[index] for index in indices]], 1, rows.Layout(16, 3))
        return np.array(sums(params, batch, RowKeys(None, None))["loss"])

    np.testing.assert_allclose(total(2, 0, 1), total(0) + total(1) + total(2), rtol=1e-5)


@pytest.mark.slow
def test_each_choice_of_features_reads_the_layers_that_table_7_names():
    config = ModelConfig(20, 8, 5, 2, 8, max_position_embeddings=16, initializer_range=0.5)
    batch = rows.arrays([EXAMPLES[:1]], 1, rows.Layout(5, 1))
    encoder = build(config, "tagging", HeadOptions())[1]["encoder"]
    layers = np.asarray(Encoder(config).apply({"params": encoder}, batch, method=Encoder.all_layers))
    expected = {"embeddings": layers[0], "second_to_last": layers[4], "last": layers[5], "sum_all": layers[1:].mean(0)}
    expected |= {"sum_last_four": layers[2:].mean(0), "concat_last_four": np.concatenate(layers[2:], -1)}
    for name, features in expected.items():
        model, params = build(config, "tagging", HeadOptions(features=name))
        logits = model.apply({"params": params}, batch)
        np.testing.assert_allclose(logits, features @ params["classifier"]["kernel"], atol=1e-4, err_msg=name)
