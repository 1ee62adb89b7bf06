"""What sentence-transformers stores is followed and carried on, or else refused by name."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax
from bertjax import convert, predict
from bertjax.errors import UserError
from bertjax.interop import huggingface, loader
from bertjax.interop.bundle import CrossEncoder, DenseStep, Embedding, SavedTask
from bertjax.interop.sentence_transformers import is_complete, read_embedding, write_embedding
from bertjax.system import files

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"query": "the cat ", "document": ""}
TEXTS = ["hello", "the cat sat on the mat . " * 3, "Émile sat"]
SIGMOID = "torch.nn.modules.activation.Sigmoid"
SCORE = SavedTask("classification", ("score",))


def dense(inputs, outputs, activation="tanh"):
    rng = np.random.default_rng(0)
    kernel, bias = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((inputs, outputs), outputs))
    return DenseStep(kernel, bias, activation)


@st.composite
def embeddings(draw):
    poolings = draw(st.lists(st.sampled_from(POOLINGS), min_size=1, max_size=3))
    prompts = draw(st.dictionaries(st.text(min_size=1), st.text(min_size=1), max_size=2))
    layers = (dense(4 * len(poolings), 3, draw(st.sampled_from(["linear", "relu"]))), dense(3, 2))
    return Embedding(
        pooling=" and ".join(poolings),
        normalize=draw(st.booleans()),
        max_length=draw(st.integers(8, 99)),
        lowercase=draw(st.booleans()),
        dense=layers[: draw(st.integers(0, 2))],
        truncate_dim=draw(st.none() | st.integers(1, 9)),
        prompts=prompts,
        default_prompt=draw(st.sampled_from([None, *prompts])),
        include_prompt=draw(st.booleans()),
        similarity=draw(st.sampled_from(["cosine", "dot"])),
    )


@settings(max_examples=15, derandomize=True, deadline=None)
@given(embeddings())
def test_any_settings_read_back_as_they_were_written(tmp_path_factory, embedding):
    folder = files.path(tmp_path_factory.mktemp("settings"))
    write_embedding(embedding, folder, 4)
    assert read_embedding(folder, 4) == embedding and is_complete(folder)


@pytest.fixture
def embedder(make, tmp_path):
    embedding = Embedding("mean", True, 30, dense=(dense(16, 8),), truncate_dim=5, prompts=PROMPTS, similarity="dot")
    huggingface.save(dataclasses.replace(make(()), embedding=embedding), tmp_path / "source")
    return tmp_path / "source"


def test_prompts_dense_layers_and_truncation_are_followed(embedder, command, tmp_path):
    model = bertjax.load(embedder)
    own = model.bundle.embedding
    tokens = model.predict("the cat hello", "features", layers=[-1])[0]["features"]
    mean = np.mean([token["layers"][0]["values"] for token in tokens], axis=0)
    projected = np.tanh(mean @ own.dense[0].kernel + own.dense[0].bias)
    expected = (projected / np.linalg.norm(projected))[:5]

    (tmp_path / "in.txt").write_text("hello\n")
    code, output, _ = command(predict, "--model", embedder, "--input", tmp_path / "in.txt", "--prompt", "query")
    assert code == 0
    np.testing.assert_allclose(json.loads(output)["embedding"], expected, atol=1e-5)
    unit = model.embed("the cat hello", prompt="document", normalize=True)[0]
    np.testing.assert_allclose(unit, expected / np.linalg.norm(expected), atol=1e-5)
    assert model.embed([]).shape == (0, 5)
    with pytest.raises(UserError, match="no prompt 'passage'. It has 'query', 'document'"):
        model.embed("hello", prompt="passage")

    model.bundle = dataclasses.replace(model.bundle, embedding=dataclasses.replace(own, default_prompt="query"))
    np.testing.assert_allclose(model.embed("hello")[0], expected, atol=1e-5)
    np.testing.assert_allclose(model.embed("the cat hello", prompt="")[0], expected, atol=1e-5)
    np.testing.assert_allclose(model.embed("the cat hello", pooling="mean", normalize=False)[0], mean, atol=1e-5)


def test_a_trained_prompt_is_never_left_out_unasked(embedder):
    model = bertjax.load(embedder)
    prompted = model.embed("hello", prompt="query")
    unlike = dataclasses.replace(model.bundle.embedding, prompts=PROMPTS | {"document": "on "})
    model.bundle = dataclasses.replace(model.bundle, embedding=unlike)
    with pytest.raises(UserError, match="Say which these texts are, with --prompt 'query' or --prompt 'document'"):
        model.embed("hello")
    alike = dataclasses.replace(model.bundle.embedding, prompts=dict.fromkeys(PROMPTS, PROMPTS["query"]))
    model.bundle = dataclasses.replace(model.bundle, embedding=alike)
    np.testing.assert_array_equal(model.embed("hello"), prompted)


def test_e5_gets_the_prefixes_that_only_its_card_names_and_never_gets_two(make, tmp_path):
    huggingface.save(dataclasses.replace(make(()), embedding=Embedding()), tmp_path)
    (tmp_path / "README.md").write_text('# Each input text should start with "query: " or "passage: ".')
    model = bertjax.load(tmp_path)
    typed = model.embed(["query: hello", "passage: hello"], prompt="")
    with pytest.raises(UserError, match="trained with 'query: ' before each query and 'passage: '"):
        model.embed("hello")
    np.testing.assert_allclose([model.embed("hello", prompt=name)[0] for name in PROMPTS], typed, atol=1e-6)
    for prompt in (None, "query"):
        np.testing.assert_array_equal(model.embed(["query: hello", "passage: hello"], prompt=prompt), typed)


def test_convert_says_identical_only_when_it_kept_everything(embedder, command, tmp_path):
    code, _, log = command(convert, embedder, tmp_path / "out", "--to", "huggingface")
    assert code == 0 and "loads back identical" in log
    assert loader.load(tmp_path / "out").embedding == loader.load(embedder).embedding

    (embedder / "2_Dense/model.safetensors").unlink()
    assert not huggingface.is_complete(embedder)
    code, _, log = command(convert, embedder, tmp_path / "less", "--to", "huggingface")
    assert code == 0 and "a Dense module without model.safetensors" in log and "back identical" not in log
    assert not (tmp_path / "less/modules.json").exists()


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name='x'"),
        ("config_sentence_transformers.json", {"truncate_dim": "8"}, "truncate_dim='8'"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "must be texts"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length=8"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "config_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling by median"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "does not fit the 32 numbers"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", {"activation_function": "my.Swish"}, "my.Swish"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(embedder, edit_json, file, fields, message):
    edit_json(embedder / file, **fields)
    with pytest.raises(UserError, match=message):
        bertjax.load(embedder).embed("hello")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("models.Normalize", "models.LayerNorm", "a LayerNorm module"),
        ("sentence_transformers.models.Pooling", "custom.Pooling", "a custom.Pooling module"),
        ("models.Transformer", "models.Normalize", "the modules Normalize, Pooling, Dense, Normalize"),
        ("1_Pooling", "../1_Pooling", "leads out of"),
    ],
)
def test_other_modules_are_refused_by_name(embedder, old, new, message):
    (embedder / "modules.json").write_text((embedder / "modules.json").read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        bertjax.load(embedder).embed("hello")


def test_a_cross_encoders_activation_is_followed_and_carried(make, edit_json, tmp_path):
    source = tmp_path / "source"
    huggingface.save(make(("pooler", "classifier"), SCORE), source)
    plain = bertjax.load(source)
    edit_json(source / "config.json", sbert_ce_default_activation_function=SIGMOID)
    bertjax.load(source).save(tmp_path / "out")
    squashed = bertjax.load(tmp_path / "out")
    squashed._network = plain.network
    (raw,), (found,) = (model.classify([("hello", "the cat")]) for model in (plain, squashed))
    assert found["score"] == pytest.approx(1 / (1 + np.exp(-raw["score"])))

    refused = [CrossEncoder("torch.nn.Softplus", 20), CrossEncoder(SIGMOID, None, PROMPTS, "query")]
    for reranker, message in zip(refused, ("Softplus", "a default prompt"), strict=True):
        bertjax.Model(dataclasses.replace(plain.bundle, cross_encoder=reranker)).save(tmp_path / message)
        model = bertjax.load(tmp_path / message)
        assert model.bundle.cross_encoder == reranker and huggingface.is_complete(tmp_path / message)
        with pytest.raises(UserError, match=message):
            model.classify("hello")


@pytest.mark.slow
@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", ["cls", "mean", POOLINGS, POOLINGS[::-1]])
def test_embeddings_match_sentence_transformers_before_and_after_convert(folder, tmp_path, pooling, include_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pool = modules.Pooling(16, pooling, include_prompt)
    steps = [modules.Transformer(str(folder), max_seq_length=16), pool, modules.Dropout(0.5)]
    steps += [modules.Dense(pool.pooling_output_dimension, 12, bias=False), modules.Normalize()]
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 7, "similarity_fn_name": "dot"}
    peer = SentenceTransformer(modules=steps, device="cpu", **options)
    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    model = bertjax.load(tmp_path / "theirs")
    model.save(tmp_path / "ours")
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert (again.prompts, again.similarity_fn_name) == (peer.prompts, "dot")
    for prompt in (None, "document"):
        expected = peer.encode(TEXTS, prompt_name=prompt)
        np.testing.assert_allclose(model.embed(TEXTS, prompt=prompt), expected, atol=1e-5)
        np.testing.assert_allclose(again.encode(TEXTS, prompt_name=prompt), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [None, PROMPTS])
@pytest.mark.parametrize("activation", ["Sigmoid", "Identity", "Tanh"])
def test_scores_match_a_cross_encoder_before_and_after_convert(make, tmp_path, activation, prompts):
    import sentence_transformers
    import torch

    huggingface.save(make(("pooler", "classifier"), SCORE), tmp_path / "start")
    options = {"activation_fn": getattr(torch.nn, activation)(), "max_length": 12, "prompts": prompts}
    peer = sentence_transformers.CrossEncoder(str(tmp_path / "start"), device="cpu", **options)
    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    model = bertjax.load(tmp_path / "theirs")
    model.save(tmp_path / "ours")
    again = sentence_transformers.CrossEncoder(str(tmp_path / "ours"), device="cpu")
    pairs = [("hello", text) for text in TEXTS]
    np.testing.assert_allclose([result["score"] for result in model.classify(pairs)], peer.predict(pairs), atol=1e-5)
    np.testing.assert_allclose(again.predict(pairs), peer.predict(pairs), atol=1e-6)
    assert again.prompts == peer.prompts
