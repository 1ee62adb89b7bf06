"""The encoder as a Flax module, on an ordinary batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import search

import bertjax

TEXTS = ["ban bels gir", "dot", ("kus lan", "mel nir pot"), "ban [MASK] gir ."]
ANY_TEXT = st.lists(st.sampled_from([*support.WORDS[:5], "bans", "?", "[MASK]"]), min_size=1, max_size=9).map(" ".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return search.save_start(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def model(folder):
    return bertjax.load(folder)


@pytest.fixture(scope="module")
def their_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def encode(model, params, batch):
    return jax.jit(model.encoder.apply)({"params": params}, batch)


@given(st.lists(ANY_TEXT | st.tuples(ANY_TEXT, ANY_TEXT), min_size=1, max_size=4), st.none() | st.integers(5, 16))
def test_a_batch_is_what_transformers_gives(model, their_tokenizer, texts, length):
    cutting = {"padding": "max_length", "truncation": True, "max_length": length} if length else {"padding": True}
    np.testing.assert_equal(
        model.tokenizer.batch(texts, length), dict(their_tokenizer(texts, return_tensors="np", **cutting))
    )


def test_the_vectors_are_transformers_whichever_side_is_padded(model, folder):
    import torch
    import transformers

    batch = model.tokenizer.batch(TEXTS)
    theirs = transformers.AutoModel.from_pretrained(folder)(
        **{name: torch.tensor(x).long() for name, x in batch.items()}
    )
    hidden, is_real = np.asarray(encode(model, model.params["encoder"], batch)), batch["attention_mask"] == 1
    np.testing.assert_allclose(hidden[is_real], theirs.last_hidden_state.detach().numpy()[is_real], atol=1e-5)

    shifts = (~is_real).sum(1)
    left = {name: np.stack(list(map(np.roll, values, shifts))) for name, values in batch.items()}
    on_the_left = np.asarray(encode(model, model.params["encoder"], left))
    np.testing.assert_allclose(on_the_left[left["attention_mask"] == 1], hidden[is_real], atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gradients_on_a_users_mesh_are_those_of_one_device_and_save_back(model, folder, axis_type, tmp_path):
    @jax.jit
    @jax.grad
    def gradient(params, batch):
        hidden = model.encoder.apply({"params": params}, batch, train=True, rngs={"dropout": jax.random.key(0)})
        return (jnp.sin(hidden) * batch["attention_mask"][..., None]).sum()

    params, batch = model.params["encoder"], model.tokenizer.batch(TEXTS)
    expected = gradient(params, batch)
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        found = gradient(params, jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data"))))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-4, rtol=1e-4), found, expected)

    changed = bertjax.load(folder)
    changed.params = changed.params | {"encoder": found, "mine": {"kernel": jnp.ones((2, 3), jnp.bfloat16)}}
    changed.save(tmp_path / "saved")
    np.testing.assert_equal(bertjax.load(tmp_path / "saved").params, changed.params)
    np.testing.assert_equal(changed.params["encoder"], jax.device_get(found))
    theirs = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(theirs.get_input_embeddings().weight.detach(), found["embeddings"]["word"])


def test_dropout_is_on_only_in_training_and_follows_its_key(model):
    def run(seed):
        variables, batch = {"params": model.params["encoder"]}, model.tokenizer.batch(TEXTS)
        return apply(variables, batch, rngs={"dropout": jax.random.key(seed)}, train=seed > 0)

    apply = jax.jit(model.encoder.apply, static_argnames="train")
    off, first, again, other = map(run, (0, 1, 1, 2))
    assert np.array_equal(first, again) and not np.allclose(first, other) and not np.allclose(first, off)


def test_new_parameters_have_the_saved_ones_shapes(model):
    shapes = jax.eval_shape(model.encoder.init, jax.random.key(0), model.tokenizer.batch(TEXTS))["params"]
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, model.params["encoder"])
    assert model.config.vocab_size != model.config.padded_vocab_size


def test_bad_batches_are_refused(model):
    for texts, length, message in [("ban", None, "one string"), ([7], None, "Text 1"), (["ban"], 2, "no room")]:
        with pytest.raises(bertjax.UserError, match=message):
            model.tokenizer.batch(texts, length)
    with pytest.raises(bertjax.UserError, match="length=42 is longer"):
        encode(model, model.params["encoder"], model.tokenizer.batch(["ban " * 40]))
