import dataclasses
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from bertjax.errors import UserError
from bertjax.interop import hub, huggingface, loader, tensors
from bertjax.interop.bundle import Embedding, SavedTask
from bertjax.model import parameters
from bertjax.system import files

WORDS = "bert.embeddings.word_embeddings.weight"
QUERY = "bert.encoder.layer.1.attention.self.query.weight"


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without(*unwanted):
    return lambda stored: {name: value for name, value in stored.items() if not name.startswith(unwanted)}


@pytest.mark.parametrize(
    "change",
    [
        lambda s: {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for n, v in s.items()},
        lambda s: {name.removeprefix("bert."): value for name, value in s.items()},
        lambda s: {f"module.{name}": value for name, value in s.items()},
        lambda s: s | {"bert.embeddings.position_ids": np.arange(80), "some_head.weight": np.ones(3)},
        lambda s: s | {"cls.predictions.decoder.weight": s[WORDS]},
        lambda s: {n.replace(WORDS, "cls.predictions.decoder.weight"): v for n, v in s.items()},
        lambda s: {n.replace("predictions.bias", "predictions.decoder.bias"): v for n, v in s.items()},
    ],
    ids=["gamma", "no prefix", "wrapped", "buffer and head", "tied copy", "only the tied copy", "tied bias"],
)
def test_known_alternative_names_are_mapped(make, assert_same, folder, change):
    edit_tensors(folder, change)
    assert_same(loader.load(folder), make())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_shards_load_as_float32_and_a_lost_one_is_named(make, folder, dtype):
    stored = load_file(folder / "model.safetensors")
    shards = {name: f"model-0000{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({name: stored[name].astype(dtype) for name in stored if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    files.write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    loaded = tensors.flatten(loader.load(folder).params)
    np.testing.assert_equal(loaded, {n: v.astype(dtype).astype("f") for n, v in tensors.flatten(make().params).items()})

    (folder / "model-00001.safetensors").unlink()
    with pytest.raises(UserError, match="lacks model-00001"):
        loader.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(QUERY), rf"Missing \(1\): {QUERY}"),
        (lambda s: without(QUERY)(s) | {"q.weight": s[QUERY]}, rf"(?s)Missing.*{QUERY}.*Extra \(1\): q.weight"),
        (lambda s: {f"net.{name}": value for name, value in s.items()}, r"(?s)Missing \(37\).*Extra \(46\): net\."),
        (lambda s: s | {QUERY: s[QUERY][:3]}, r"query.weight is \[3, 16\], not \[16, 16\]"),
        (lambda s: s | {WORDS: s[WORDS][:-1]}, "vocab --extend"),
        (lambda s: s | {QUERY: s[QUERY].astype(np.int8)}, "quantised"),
        (without("cls.predictions.transform"), "Missing.*cls.predictions.transform"),
    ],
)
def test_tensors_that_do_not_fit_are_listed(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(UserError, match=message):
        loader.load(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 4}, r"Missing \(32\): bert.encoder.layer.2"),
        ({"num_hidden_layers": 1}, r"Extra \(16\): bert.encoder.layer.1"),
        ({"model_type": "longformer"}, "'longformer' model.*transformers"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "16"}, "hidden_size"),
        ({"vocab_size": 70}, "74 entries.*70 rows.*vocab --extend"),
        ({"bertjax": {"format_version": 99}}, "version 99"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, edit_json, fields, message):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(UserError, match=message):
        loader.load(folder)


def test_heads_that_would_be_misread_are_left_out_openly(make, folder, edit_json, caplog):
    edit_tensors(folder, lambda stored: stored | {"cls.predictions.decoder.weight": -stored[WORDS]})
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert "masked_lm" not in loader.load(folder).params and "not tied" in caplog.text

    huggingface.save(make(("pooler", "classifier"), SavedTask("classification", ("a", "b"))), folder)
    edit_json(folder / "config.json", problem_type="multi_label_classification")
    assert loader.load(folder).task.settings["multi_label"]
    edit_json(folder / "config.json", problem_type="regression")
    assert loader.load(folder).task is None and "not exclusive" in caplog.text


def test_damaged_and_half_written_folders_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match="model.safetensors.*truncated"):
        loader.load(folder)
    weights.unlink()
    with pytest.raises(UserError, match="has no weights"):
        loader.load(folder)
    (folder / "config.json").unlink()
    with pytest.raises(UserError, match="not a complete one"):
        loader.load(folder)
    with pytest.raises(UserError, match="does not exist"):
        loader.load(folder / "nothing")


def test_another_architecture_is_refused_before_its_weights_are_fetched(folder, edit_json, monkeypatch):
    edit_json(folder / "config.json", model_type="gpt2")
    fetched = []
    monkeypatch.setattr(hub, "fetch", lambda name, patterns, **_: fetched.extend(patterns) or files.path(folder))
    with pytest.raises(UserError, match="owner/name is a 'gpt2' model"):
        loader.load("owner/name")
    assert "config.json" in fetched and "model.safetensors" not in fetched


def test_a_workdir_gives_its_model_or_else_its_latest_checkpoint(make, assert_same, tmp_path, monkeypatch):
    from bertjax.training import checkpoints

    running, finished = make(), make(heads=())
    saved = {str(tmp_path / "checkpoints"): (5, parameters.resize_vocabulary(running.params, 128))}
    monkeypatch.setattr(checkpoints, "latest_params", lambda folder: saved[str(folder)])
    (tmp_path / "config.json").write_text('{"steps": 10}')
    huggingface.save(dataclasses.replace(running, params={}), tmp_path / "blueprint")
    assert_same(loader.load(tmp_path), running)
    assert loader.load_tokenizer(tmp_path).fingerprint == running.tokenizer.fingerprint
    huggingface.save(finished, tmp_path / "model")
    assert_same(loader.load(tmp_path), finished)


def test_gelu_is_tanh_in_the_original_config_and_erf_in_hugging_faces(tmp_path):
    fields = {"hidden_size": 24, "hidden_act": "gelu", "directionality": "bidi"}
    for extra, activation in [({}, "gelu"), ({"model_type": "bert"}, "gelu_erf")]:
        (tmp_path / "c.json").write_text(json.dumps(fields | extra))
        assert loader.read_config(tmp_path / "c.json").hidden_act == activation


def test_remote_folders_are_read_and_written_without_renaming(make, assert_same, bucket, monkeypatch):
    from support.fake_bucket import URL

    from bertjax.interop import publish

    monkeypatch.setattr(type(files.path(URL)), "rename", None)
    monkeypatch.setattr(type(files.path(".")), "rename", None)
    publish.write(make(), f"{URL}/model")
    assert_same(loader.load(f"{URL}/model"), make())


def test_a_folder_is_complete_only_with_every_file_that_was_written(make, tmp_path):
    huggingface.save(dataclasses.replace(make(), embedding=Embedding()), tmp_path)
    (tmp_path / "README.md").unlink()  # The first release wrote no card.
    written = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(written) == 8
    for file in written:
        assert huggingface.is_complete(tmp_path)
        content = file.read_bytes()
        file.write_bytes(b"")
        assert not huggingface.is_complete(tmp_path)
        file.unlink()
        assert not huggingface.is_complete(tmp_path)
        file.write_bytes(content)
