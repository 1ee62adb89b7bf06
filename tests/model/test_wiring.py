"""What wired heads do before any training, and that a run starts from them."""

import dataclasses

import jax
import numpy as np
import pytest
import support

import bertjax
from bertjax.errors import UserError
from bertjax.model import parameters, wiring
from bertjax.model.config import ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.tasks import forwards

SMALL = ModelConfig(vocab_size=500, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64)
WIDER = dataclasses.replace(SMALL, hidden_size=192, num_attention_heads=3, initializer_range=0.05)
ROTARY = dataclasses.replace(WIDER, rotary=True, rope_theta=160000.0, gated=True, intermediate_bias=False)
# Two texts of ten pieces. The first five of the second are the last five of the first.
PIECES = np.array([[*range(10, 20), *range(15, 25)]])
BATCH = {
    "input_ids": PIECES,
    "token_type_ids": np.repeat([[0, 1]], 10, axis=1),
    "example_ids": np.ones_like(PIECES),
    "position_ids": np.arange(20)[None],
}


def random_params(config, seed=0):
    return parameters.initialize(parameters.pretraining_shapes(config), config, seed)


@pytest.mark.parametrize("config", [SMALL, WIDER, ROTARY], ids=["small", "wider", "rotary"])
def test_the_heads_look_at_a_copy_in_the_other_text_and_at_the_two_neighbours(config):
    weights_of = jax.jit(forwards.attention_weights, static_argnums=0)
    for seed in range(3):
        params = wiring.wire(random_params(config, seed), config)
        looks_at = np.asarray(weights_of(config, params, BATCH))[:, 0].argmax(-1)  # [layers, heads, queries]
        assert looks_at[0, 0, 5:15].tolist() == [*range(10, 15), *range(5, 10)]
        assert np.mean(looks_at[:, 1, 1:] == np.arange(19)) > 0.7
        assert np.mean(looks_at[:, 2, :-1] == np.arange(1, 20)) > 0.7


@pytest.mark.parametrize("config", [SMALL, ROTARY], ids=["small", "rotary"])
def test_the_first_layers_output_says_which_pieces_the_other_text_has(config):
    params = wiring.wire(random_params(config), config)
    layers = jax.jit(lambda: Encoder(config).apply({"params": params["encoder"]}, BATCH, method=Encoder.all_layers))()
    of_the_second_text = np.asarray(layers)[1, 0, 10:, 1]
    assert of_the_second_text[:5].max() < 0 < np.median(of_the_second_text[5:])


def test_the_given_parameters_are_left_alone():
    params = random_params(SMALL)
    wiring.wire(params, SMALL)
    assert parameters.checksum(params) == parameters.checksum(random_params(SMALL))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_attention_heads": 2}, "at least 3 attention heads"),
        ({"absolute_positions": False}, "a table of positions, or"),
        ({"rotary": True, "use_bias": False}, "biases in attention"),
        ({"rotary": True, "rope_theta": 100.0}, "rope_theta of at least"),
        ({"rotary": True, "local_window": 8}, "model.local_window=0"),
        ({"type_vocab_size": 0}, "model.type_vocab_size=2"),
        ({"embedding_size": 64}, "model.embedding_size=0"),
        ({"causal": True}, "model.causal=False"),
    ],
)
def test_a_model_that_cannot_be_wired_is_refused(change, cause):
    with pytest.raises(UserError, match=cause):
        wiring.check(dataclasses.replace(SMALL, **change))


@pytest.mark.slow
def test_a_run_starts_from_wired_heads_and_refuses_them_with_init(nano, tmp_path, capsys):
    flags = [*nano, "--config.wire_heads=True", "--config.model.num_attention_heads=4", "--config.learning_rate=0"]
    assert support.run_train(*flags, "--workdir", tmp_path / "run") == 0
    model = bertjax.load(tmp_path / "run")
    expected = wiring.wire(random_params(model.config), model.config)
    assert parameters.checksum(model.params["encoder"]["layers"]) == parameters.checksum(expected["encoder"]["layers"])

    assert support.run_train(*flags, f"--config.init={tmp_path / 'run'}", "--workdir", tmp_path / "next") == 1
    assert "from random weights alone, and this one has init" in capsys.readouterr().err
