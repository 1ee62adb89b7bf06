"""Mean pooling as one more layer."""

import dataclasses

import numpy as np
import pytest

from bertjax.inference.model import Model
from bertjax.interop import mean_layer
from bertjax.interop.bundle import SavedTask
from bertjax.model import parameters

NETWORKS = [
    {},
    pytest.param({"rotary": True, "gated": True}, marks=pytest.mark.slow),
    pytest.param({"relative_attention": "disentangled"}, marks=pytest.mark.slow),
    pytest.param({"embedding_size": 8, "attention_output_dropout": False}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("fields", NETWORKS)
def test_the_first_token_then_has_the_normalised_mean(make, fields):
    config = dataclasses.replace(make().config, initializer_range=0.3, **fields)
    params = parameters.initialize(parameters.pretraining_shapes(config), config, 0)
    model = dataclasses.replace(make(), config=config, params=parameters.resize_vocabulary(params, config.vocab_size))
    texts = ["the cat sat on the mat .", "hello"]
    assert mean_layer.suits(config)
    mean = Model(model).embed(texts, pooling="mean")
    expected = (mean - mean.mean(axis=1, keepdims=True)) / mean.std(axis=1, keepdims=True)
    np.testing.assert_allclose(Model(mean_layer.added_to(model)).embed(texts, pooling="cls"), expected, atol=0.02)


def test_it_comes_off_again_and_is_not_offered_where_attention_cannot_be_even(make):
    model = make(heads=())
    classifier = dataclasses.replace(
        mean_layer.added_to(model), task=SavedTask("classification", (), {"mean_layer": True})
    )
    restored = mean_layer.removed_from(classifier)
    assert restored.config == model.config
    np.testing.assert_equal(restored.params, model.params)
    for fields in ({"causal": True}, {"shared_layers": True}, {"relative_attention": "scalar"}, {"pre_norm": True}):
        assert not mean_layer.suits(dataclasses.replace(model.config, **fields))
