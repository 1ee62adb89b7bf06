"""Models whose only weights are a pytorch_model.bin."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from bertjax.errors import UserError
from bertjax.interop import hub, loader, tensors, torch_files
from bertjax.system import files

torch = pytest.importorskip("torch")


@pytest.fixture
def state(folder):
    """The folder's tensors, which it then no longer has."""
    arrays = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return {name: torch.tensor(array) for name, array in arrays.items()}


def test_a_pickle_gives_the_same_model(make, folder, state, assert_same):
    state["bert.embeddings.position_ids"] = torch.arange(80)
    state["cls.predictions.decoder.weight"] = state["bert.embeddings.word_embeddings.weight"]
    torch.save(state, folder / "pytorch_model.bin")
    assert_same(loader.load(folder / "pytorch_model.bin"), make())


def test_shards_in_bfloat16_are_read(make, folder, state):
    shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(shard_of.values()):
        torch.save({name: state[name].bfloat16() for name in state if shard_of[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    loaded = tensors.flatten(loader.load(folder).params)
    for name, array in tensors.flatten(make().params).items():
        np.testing.assert_allclose(loaded[name], array, rtol=2**-8)


def test_a_pickle_that_would_run_code_is_refused_and_does_not(folder, state, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(state | {"extra": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="not safe to open"):
        loader.load(folder)
    assert not (tmp_path / "made").exists()


def test_a_trainers_checkpoint_a_cut_file_and_the_oldest_format_are_refused(folder, state):
    file = folder / "pytorch_model.bin"
    torch.save({"model": state, "step": 3}, file)
    with pytest.raises(UserError, match="not a model's tensors by name"):
        loader.load(folder)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="truncated"):
        loader.load(folder)
    torch.save(state, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="before PyTorch 1.6"):
        loader.load(folder)


def test_a_pickle_is_downloaded_only_if_there_is_nothing_else_and_it_can_be_read(
    make, folder, state, assert_same, monkeypatch, tmp_path
):
    torch.save(state, folder / "pytorch_model.bin")
    cache = tmp_path / "cache"
    cache.mkdir()

    def fetch(name, patterns, beside=None):
        for file in (file for pattern in patterns for file in folder.glob(pattern)):
            shutil.copy(file, cache)
        return files.path(cache)

    monkeypatch.setattr(hub, "fetch", fetch)
    with monkeypatch.context() as old:
        old.setattr(torch_files.importlib.metadata, "version", lambda name: "2.5.1+cpu")
        with pytest.raises(UserError, match="pip install"):
            loader.load("owner/name")
    assert not (cache / "pytorch_model.bin").exists()
    assert_same(loader.load("owner/name"), make())
