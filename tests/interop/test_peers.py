"""The same weights in bertjax and in transformers."""

import dataclasses

import jax
import numpy as np
import pytest

import bertjax
from bertjax import tasks
from bertjax.interop import hub, huggingface, loader, tensors
from bertjax.interop.bundle import SavedTask
from bertjax.model import parameters
from bertjax.model.config import Execution, HeadOptions
from bertjax.model.heads import PreTraining
from bertjax.model.task_heads import TaskNetwork
from bertjax.tasks import TASKS
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TINY = "google/bert_uncased_L-2_H-128_A-2"
PAIRS = [("Émile went to the store.", "He bought a gallon of milk."), ("Penguins cannot fly.", "Why?")]


def our_batch(inputs):
    ids = np.asarray(inputs["input_ids"])
    return {
        "input_ids": ids,
        "token_type_ids": np.asarray(inputs.get("token_type_ids", 0 * ids)),
        "example_ids": np.asarray(inputs["attention_mask"]),
        "position_ids": np.indices(ids.shape)[1],
    }


def apply(model, params, batch):
    padded = parameters.resize_vocabulary(params, model.config.padded_vocab_size)
    return jax.device_get(jax.jit(model.apply)({"params": padded}, batch))


def pretraining_logits(config, params, inputs):
    """Masked-LM logits at every real token, and next-sentence logits if the model has them."""
    batch = our_batch(inputs)
    batch["masked_positions"] = batch["position_ids"]
    if "next_sentence" in params:
        batch["cls_positions"] = batch["position_ids"][:, :1]
    outputs = apply(PreTraining(config, Execution(scan=True)), params, batch)
    return outputs["masked_lm"][batch["example_ids"] > 0, : config.vocab_size], outputs.get("next_sentence")


def their_outputs(model, inputs):
    with torch.no_grad():
        return model.eval()(**inputs)


def open_export(folder):
    """The class that the config names, which must find a use for every tensor and a tensor for every use."""
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def padded_pairs(folder):
    pairs = [("the cat sat on the mat . " * 4, "hello Émile , xyz"), ("Hello", "cat")]
    return transformers.AutoTokenizer.from_pretrained(folder)(pairs, padding=True, return_tensors="pt")


def assert_close(ours, theirs, tolerance=1e-4):
    difference = np.abs(ours - np.asarray(theirs)).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < tolerance


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        (TINY, 1e-4),
        pytest.param("google-bert/bert-base-uncased", 1e-4, marks=[pytest.mark.slow, pytest.mark.large]),
        pytest.param("google-bert/bert-base-cased", 1e-4, marks=[pytest.mark.slow, pytest.mark.large]),
        pytest.param("google-bert/bert-base-multilingual-cased", 1e-4, marks=[pytest.mark.slow, pytest.mark.large]),
        pytest.param("google-bert/bert-large-uncased", 1e-3, marks=[pytest.mark.slow, pytest.mark.large]),
    ],
)
def test_released_models_give_the_same_ids_and_logits(name, tolerance):
    model = bertjax.load(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PAIRS, padding=True, return_tensors="pt")
    real = inputs["attention_mask"] > 0
    assert (
        sum((result["input_ids"] for result in model.predict(PAIRS, "tokens")), []) == inputs.input_ids[real].tolist()
    )
    masked_lm, next_sentence = pretraining_logits(model.config, model.params, inputs)
    # In float64, because transformers' own float32 rounding takes up to two thirds of the tolerance.
    expected = their_outputs(transformers.BertForPreTraining.from_pretrained(name).double(), inputs)
    assert_close(masked_lm, expected.prediction_logits[real], tolerance)
    assert_close(next_sentence[:, 0], expected.seq_relationship_logits, tolerance)


@pytest.mark.slow
@pytest.mark.large
def test_modernbert_base_gives_the_same_logits_beyond_its_window():
    name = "answerdotai/ModernBERT-base"
    texts = [" ".join(PAIRS[0] + PAIRS[1]) * 7]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    folder = hub.fetch(name, ("config.json", *tensors.PATTERNS))
    config = loader.read_config(folder / "config.json")
    assert inputs.input_ids.shape[1] > config.local_window
    logits, _ = pretraining_logits(config, huggingface.read_params(folder, config, None, name), inputs)
    expected = their_outputs(transformers.AutoModelForMaskedLM.from_pretrained(name), inputs)
    # This model magnifies rounding: transformers' own float32 and float64 logits differ by 3e-4 on ordinary prose.
    assert_close(logits, expected.logits[0], 2e-3)
    assert np.abs(logits - expected.logits[0].numpy()).mean() < 3e-5


@pytest.mark.slow
@pytest.mark.large
def test_sentence_embeddings_match_sentence_transformers(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    texts = [*PAIRS[0], "", "Longer than the folder's own limit of 256 tokens. " * 25, *PAIRS[1]]
    model = bertjax.load(name)
    assert tasks.default_name(model.bundle, model.parts) == "embed"
    assert_close(model.embed(texts), peer.encode(texts), 1e-5)

    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    assert loader.load(tmp_path / "theirs", weights=False).embedding == model.bundle.embedding
    model.save(tmp_path / "ours")
    assert_close(type(peer)(str(tmp_path / "ours"), device="cpu").encode(texts[:2]), peer.encode(texts[:2]), 1e-6)


def test_predict_agrees_with_transformers_on_masks_next_sentences_and_layers():
    model, peer = bertjax.load(TINY), transformers.BertForPreTraining.from_pretrained(TINY, output_hidden_states=True)
    pairs = [("The [MASK] sat on the mat.", "It was[MASK]."), *PAIRS]
    inputs = transformers.AutoTokenizer.from_pretrained(TINY)(pairs, padding=True, return_tensors="pt")
    expected = their_outputs(peer, inputs)

    best = expected.prediction_logits[inputs.input_ids == 103].softmax(-1).topk(5)
    masks = model.predict(pairs)[0]["masks"]
    assert [[guess["token"] for guess in mask] for mask in masks] == list(map(model.tokenizer.tokens, best.indices))
    assert_close(np.array([[guess["probability"] for guess in mask] for mask in masks]), best.values)

    follows = [result["probabilities"]["is_next"] for result in model.predict(PAIRS, "next-sentence")]
    assert_close(np.array(follows), expected.seq_relationship_logits.softmax(-1)[1:, 0])

    result = model.predict(PAIRS, "features", layers=[-1, 0])[1]
    assert result["linex_index"] == 1 and result["features"][1]["token"] == "penguins"
    for place, (index, state) in enumerate([(-1, 2), (0, 1)]):
        layers = [feature["layers"][place] for feature in result["features"]]
        assert layers[0]["index"] == index
        assert_close(np.array([layer["values"] for layer in layers]), expected.hidden_states[state][2, : len(layers)])


@pytest.mark.parametrize(
    "arguments",
    [
        {"layer_norm_eps": 1e-3},
        {"causal": True, "heads": ("transform", "masked_lm")},
        {
            "modern": True,
            "heads": ("transform", "masked_lm"),
            "num_hidden_layers": 4,
            "local_window": 8,
            "rope_theta": 500.0,
            "local_rope_theta": 30.0,
        },
    ],
    ids=["bert", "left to right", "modern"],
)
def test_an_export_gives_the_same_logits_and_comes_back_from_transformers(make, assert_same, tmp_path, arguments):
    bundle = make(**arguments)
    huggingface.save(bundle, tmp_path)
    peer, inputs = open_export(tmp_path), padded_pairs(tmp_path)
    logits, _ = pretraining_logits(bundle.config, bundle.params, inputs)
    assert_close(logits, their_outputs(peer, inputs)[0][inputs["attention_mask"] > 0])

    peer.save_pretrained(tmp_path / "again", max_shard_size="10KB")
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert_same(loader.load(tmp_path / "again"), bundle)


@pytest.mark.slow
def test_a_new_modernbert_starts_from_weights_as_large_as_those_of_transformers(make, tmp_path):
    huggingface.save(make(("transform", "masked_lm"), modern=True, hidden_size=64, num_hidden_layers=3), tmp_path)
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(tmp_path, initializer_cutoff_factor=2.0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    theirs = loader.load(tmp_path)
    ours = parameters.flatten(parameters.initialize(theirs.params, theirs.config, seed=0))
    for name, values in parameters.flatten(theirs.params).items():
        assert ours[name].std() == pytest.approx(values.std(), rel=0.1), name


@pytest.mark.parametrize("modern", [False, True], ids=["bert", "modern"])
@pytest.mark.parametrize("kind", ["classification", "choice", "tagging", "span"])
def test_task_heads_mean_the_same_in_transformers(make, assert_same, edit_json, tmp_path, kind, modern):
    pooling = "mean" if modern and kind == "classification" else "cls"
    labels = ("b", "c", "a") if kind in ("classification", "tagging") else ()
    task = SavedTask(kind, labels, {"pooling": "mean"} if pooling == "mean" else {})
    model = TaskNetwork(
        make(modern=modern, num_hidden_layers=1).config, TASKS[kind].head("abc"), HeadOptions(pooling=pooling)
    )
    heads = (model.head.name, "transform" if modern else "pooler" * model.head.pools)
    bundle = make(heads, task, modern, num_hidden_layers=1)
    huggingface.save(bundle, tmp_path)

    inputs = padded_pairs(tmp_path)
    batch = our_batch(inputs)
    batch |= {"first_positions": np.zeros((2, 1), int), "last_positions": batch["example_ids"].sum(1)[:, None] - 1}
    ours = apply(model, bundle.params, batch)
    outputs = their_outputs(open_export(tmp_path), {n: v[None] if kind == "choice" else v for n, v in inputs.items()})
    theirs = np.stack(outputs[:2], axis=-1) if kind == "span" else outputs.logits.numpy().reshape(ours.shape)
    real = np.s_[:] if model.head.pools else batch["example_ids"] > 0
    assert_close(ours[real], theirs[real])

    edit_json(tmp_path / "config.json", bertjax={"format_version": 1})  # As if transformers had made it.
    assert_same(loader.load(tmp_path), bundle)


@pytest.mark.parametrize(
    "arguments",
    [
        {"rotary": True},
        {"heads": ("classifier",), "task": SavedTask("tagging", ("O",), {"features": "embeddings"})},
        {"heads": ("pooler", "classifier"), "task": SavedTask("choice", settings={"pooling": "last"}), "causal": True},
    ],
    ids=str,
)
def test_transformers_refuses_what_it_would_misread(make, tmp_path, caplog, arguments):
    huggingface.save(make(**arguments), tmp_path)
    assert "bertjax only" in caplog.text
    with pytest.raises(ValueError, match="bertjax"):
        transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("modern", [False, True], ids=["bert", "modern"])
@pytest.mark.parametrize("settings", [(False, False, True), (True, False, False), (True, True, True)], ids=str)
def test_case_accent_and_chinese_settings_reach_autotokenizer(make, tmp_path, settings, modern):
    bundle, text = make(modern=modern), "Hello Émile 中文 cats."
    tokenizer = WordPiece(bundle.tokenizer.pieces, Normalizer(*settings))
    huggingface.save(dataclasses.replace(bundle, tokenizer=tokenizer, params={}), tmp_path)
    expected = [tokenizer.cls_id, *tokenizer.encode(text).ids, tokenizer.sep_id]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == expected
    plain = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert plain(text).input_ids == expected
