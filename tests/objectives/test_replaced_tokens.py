import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import support
from support import objectives
from support.objectives import DEBERTA, ELECTRA

from bertjax.errors import UserError
from bertjax.interop import families, huggingface, loader
from bertjax.model import dropout, parameters
from bertjax.model.config import ModelConfig
from bertjax.objectives import replaced_tokens


def test_samples_follow_the_softmax_and_are_independent():
    chances = np.array([0.5, 0.3, 0.15, 0.049, 0.001, 0])
    rows, positions = 4000, 25

    @jax.jit
    def draw(logits):
        places = np.broadcast_to(np.arange(positions), (rows, positions))
        return replaced_tokens.sample(logits, places, dropout.row_keys(0, 0, rows))

    logits = np.log(chances, out=np.full(6, -1e9), where=chances > 0).astype(np.float32)
    samples = np.asarray(draw(np.broadcast_to(logits, (rows, positions, 6))))
    errors = np.sqrt(chances * (1 - chances) / samples.size)
    assert (np.abs(np.bincount(samples.ravel(), minlength=6) / samples.size - chances) <= 4 * errors).all()
    for first, second in ((samples[:, 1:], samples[:, :-1]), (samples[1:], samples[:-1])):
        assert (first == second).mean() == pytest.approx((chances**2).sum(), abs=0.007)


@hypothesis.given(st.integers(1, 16), st.sampled_from([0, 128]), st.floats(0.05, 1), st.floats(0.1, 1))
def test_a_generator_always_has_the_models_embeddings(heads, embedding_size, width, depth):
    model = ModelConfig(hidden_size=64 * heads, num_attention_heads=heads, embedding_size=embedding_size)
    try:
        found = replaced_tokens.scaled_down(model, width, depth)
    except UserError as error:
        assert "generator.width" in str(error) and round(width * model.hidden_size) > 128
        return
    assert (found.embedding_width, found.vocab_size) == (model.embedding_width, model.vocab_size)
    assert 1 <= found.num_hidden_layers <= 12 and found.hidden_size <= model.hidden_size


@pytest.mark.parametrize("keys", [ELECTRA, DEBERTA], ids=["tied", "disentangled"])
def test_a_run_goes_on_from_both_exported_networks(keys, tmp_path):
    first = objectives.resolve(tmp_path, keys)
    trained = parameters.resize_vocabulary(objectives.randomized(first.shapes()), first.model.vocab_size)
    for name, bundle in first.export(trained, support.TOKENIZER).items():
        assert families.model_problem(bundle) is None
        huggingface.save(bundle, tmp_path / name)

    kept = {key: keys[key] for key in keys.keys() - {"generator.width", "generator.depth"}}
    second = objectives.resolve(tmp_path, kept | {"init": tmp_path / "model", "generator.init": tmp_path / "generator"})
    started = second.initial_params(loader.load(tmp_path / "model").params, seed=0)
    assert jax.tree.map(np.shape, started) == jax.tree.map(np.shape, second.shapes())
    unpadded = parameters.resize_vocabulary(started, first.model.vocab_size)
    jax.tree.map(lambda found, expected: np.testing.assert_allclose(found, expected, atol=1e-6), unpadded, trained)
    assert list(second.fingerprints()) == ["generator.init"]


def test_a_new_run_starts_with_no_delta_and_two_different_networks(tmp_path):
    params = objectives.resolve(tmp_path, DEBERTA).initial_params(None, seed=0)
    model, whole_generator = parameters.discriminator_params(params), parameters.generator_params(params)
    np.testing.assert_equal(model["encoder"]["embeddings"]["word"], whole_generator["encoder"]["embeddings"]["word"])
    first_queries = [network["encoder"]["layers"]["query"]["kernel"][0] for network in (model, whole_generator)]
    assert not np.allclose(*first_queries)


def test_a_bert_trained_on_replaced_tokens_stays_a_bert(tmp_path):
    objective = objectives.resolve(tmp_path, {"objective": "replaced_tokens", "generator.width": 0.5})
    bundle = objective.export(objective.initial_params(None, seed=0), support.TOKENIZER)["model"]
    huggingface.save(bundle, tmp_path / "model")
    loaded = loader.load(tmp_path / "model")
    assert loaded.family == "bert"
    np.testing.assert_equal(loaded.params, bundle.params)


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"generator.sharing": "both"}, "generator.sharing='both' is not one of tied, disentangled"),
        ({"generator.depth": 0.1}, "give a generator of 0 layer"),
        ({"generator.width": 0.55}, "width of 9, which does not split.*multiple of 0.25"),
        ({"discriminator_weight": 0}, "would learn nothing"),
        ({"model.causal": True}, "model.causal=False"),
        ({"next_sentence": True}, "next_sentence would have no effect: objective=replaced_tokens has no task on pairs"),
        ({"teacher": "any"}, "teacher is a key of objective=distill"),
        ({"objective": "masked_lm"}, "generator is a key of objective=replaced_tokens"),
    ],
    ids=str,
)
def test_bad_keys_are_refused(keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        objectives.resolve(tmp_path, ELECTRA | keys)


def test_a_generator_that_cannot_share_the_embeddings_is_refused_before_any_work(nano, teacher, tmp_path, capsys):
    def refusal(keys):
        flags = objectives.as_flags({"objective": "replaced_tokens", "generator.init": teacher} | keys)
        assert support.run_train(*nano, *flags, "--workdir", tmp_path / "run") == 1
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    assert "its embedding_width is 16, and the model's is 8. Name the generator" in refusal({"model.hidden_size": 8})
    assert "its type_vocab_size is 2, and the model's is 0" in refusal({"model.type_vocab_size": 0})
    assert "generator.width would have no effect: generator.init brings" in refusal({"generator.width": 0.5})
    rotary = dataclasses.replace(objectives.TEACHER, rotary=True, max_position_embeddings=16)
    short = objectives.save_model(tmp_path / "short", rotary)
    assert "reads 16 tokens, and the model 32" in refusal({"generator.init": short, "model.rotary": True})
