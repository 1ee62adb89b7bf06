import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.interop import families, huggingface, loader, publish
from bertjax.interop.bundle import Embedding, SavedTask


@pytest.mark.parametrize(
    "arguments",
    [
        {"hidden_act": "gelu", "layer_norm_eps": 1e-7},
        {"hidden_act": "gelu_erf", "vocab_size": 128, "heads": ()},
        {"causal": True, "heads": ("transform", "masked_lm")},
        {"modern": True, "local_window": 6, "global_every": 2, "rope_theta": 500.0},
        {"modern": True, "global_every": 5},
        {"modern": True, "causal": True},
        {"rotary": True},
        {
            "heads": ("pooler", "classifier"),
            "task": SavedTask("classification", tuple("abcdefghijkl"), {"max_length": 9}),
        },
        {"heads": ("pooler", "classifier"), "task": SavedTask("choice")},
        {"heads": ("transform", "span"), "task": SavedTask("span", settings={"allow_null": True}), "modern": True},
        {"heads": ("span",), "task": SavedTask("span"), "gated": True},
    ],
    ids=str,
)
def test_a_saved_model_loads_back_identical(make, assert_same, tmp_path, arguments):
    bundle = make(**arguments)
    huggingface.save(bundle, tmp_path)
    assert_same(loader.load(tmp_path), bundle)


def test_parts_of_any_name_and_shape_and_embedding_settings_load_back(make, assert_same, tmp_path):
    bundle = make(heads=(), task=SavedTask("tagging", ("O", "B-X")))
    extra = {"bilstm": {"a": {"kernel": np.eye(3, 5, dtype="f")}}, "classifier": {"kernel": np.eye(5, 2, dtype="f")}}
    bundle = dataclasses.replace(bundle, params=bundle.params | extra, embedding=Embedding("cls", True, 20, True))
    huggingface.save(bundle, tmp_path)
    assert_same(loader.load(tmp_path), bundle)


@pytest.mark.parametrize(
    "head",
    [
        {"classifier": {"kernel": np.ones((3, 2, 5), "f"), "temperature": np.float32(2)}},
        {"classifier": {"kernel": np.ones((16, 2), "f"), "bias": np.ones(2, "f")}},
        {"classifier": np.ones(7, "f")},
        {"projection": {"kernel": np.ones((16, 4), "f")}},
        {},
    ],
    ids=["any shape", "the usual shape", "one array", "another name", "none"],
)
def test_a_task_that_transformers_lacks_loads_back_with_whatever_head_it_has(make, assert_same, tmp_path, head):
    bundle = make(heads=("pooler",))
    bundle = dataclasses.replace(bundle, params=bundle.params | head, task=SavedTask("toy", ("a",), {"margin": 0.5}))
    assert "no transformers class has" in families.model_problem(bundle)
    publish.write(bundle, tmp_path / "model")
    loaded = loader.load(tmp_path / "model")
    assert_same(loaded, bundle)
    assert loaded.family == "bertjax"


@given(
    st.booleans(),
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("causal", "pre_norm", "gated", "use_bias", "rotary"), st.booleans()),
            **dict.fromkeys(("intermediate_bias", "projection_bias"), st.booleans()),
            "hidden_act": st.sampled_from(["gelu", "gelu_erf", "silu", "relu"]),
            "type_vocab_size": st.integers(0, 3),
            "local_window": st.integers(0, 8),
            "global_every": st.integers(1, 4),
            "rope_theta": st.floats(1, 1e6),
            **dict.fromkeys(("shared_layers", "absolute_positions", "attention_output_dropout"), st.booleans()),
            "embedding_size": st.sampled_from([0, 8, 16]),
            "position_offset": st.integers(0, 3),
            "relative_attention": st.sampled_from(["none", "scalar", "disentangled"]),
            "pooler_act": st.sampled_from(["tanh", "relu", "gelu_erf"]),
        },
    ),
)
def test_any_config_reads_back_equal_from_the_family_that_it_is_saved_as(make, modern, settings):
    bundle = make(modern=modern, **settings)
    fields = families.for_export(bundle).write_config(bundle)
    assert families.of_config(fields, "config.json").read_config(fields, "config.json") == bundle.config
    assert (fields["model_type"] == "bertjax") == (families.architecture_problem(bundle.config) is not None)
