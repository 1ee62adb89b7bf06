"""Which trained output layers a run keeps."""

import logging

import numpy as np
import pytest

from bertjax.finetuning import preparation
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model.config import Head, HeadOptions, ModelConfig
from bertjax.model.task_heads import TaskNetwork

CONFIG = ModelConfig(8, 4, 1, 2, 8)


def first_biases(trained, wanted, kind="classification"):
    """Those of a run that learns the labels `wanted`, from a classifier whose biases count up from 1."""

    def layer(labels):
        return {"kernel": np.tile(np.arange(len(labels)) + 1.0, (4, 1)), "bias": np.arange(len(labels)) + 1.0}

    start = Bundle(CONFIG, None, {"classifier": layer(trained)}, SavedTask("classification", trained))
    network = TaskNetwork(CONFIG, Head(len(wanted), pools=True), HeadOptions())
    found = preparation.initial_params(start, SavedTask(kind, wanted), network, {"classifier": layer(wanted)}, 0)
    kernel, bias = found["classifier"]["kernel"], found["classifier"]["bias"]
    assert (kernel == bias).all() == bias.any()
    return bias.tolist()


def test_the_same_labels_in_another_order_keep_their_outputs():
    assert first_biases(("a", "b", "c"), ("b", "c", "a")) == [2, 3, 1]


def test_a_single_score_is_kept_whatever_its_name():
    assert first_biases(("LABEL_0",), ("score",)) == [1]


@pytest.mark.parametrize(
    ("wanted", "kind", "reason"),
    [(("a", "c"), "classification", "is for other labels ('a', 'b')"), (("a", "b"), "tagging", "another kind of task")],
)
def test_any_other_layer_is_replaced_with_the_true_reason(caplog, wanted, kind, reason):
    with caplog.at_level(logging.INFO, "bertjax"):
        assert first_biases(("a", "b"), wanted, kind) == [0, 0]
    assert reason in caplog.text and "has no classifier" not in caplog.text
