"""Whether a workdir holds this run, and what becomes of one that has lost some of its files."""

import json
import shutil

import numpy as np
import pytest
from support import run_train, weights


@pytest.fixture
def copy(nano_finished, tmp_path):
    return shutil.copytree(nano_finished, tmp_path / "run")


def test_a_key_that_only_looks_like_a_free_one_is_compared(nano, copy, capsys):
    assert run_train(*nano, "--config.model.global_every=2", "--workdir", copy) == 1
    assert "model.global_every was 3 and is now 2" in capsys.readouterr().err


def test_a_key_that_the_stored_run_lacks_counts_as_what_its_release_did(nano, copy, capsys):
    stored = json.loads((copy / "config.json").read_text())
    del stored["model"]["local_window"]
    (copy / "config.json").write_text(json.dumps(stored))
    assert run_train(*nano, "--workdir", copy) == 0
    assert run_train(*nano, "--config.model.local_window=8", "--workdir", copy) == 1
    assert "model.local_window was 0 and is now 8" in capsys.readouterr().err


@pytest.mark.parametrize("lost", ["model/model.safetensors", "model/vocab.txt", "config.json"])
def test_a_lost_file_is_made_again(nano, nano_finished, copy, lost):
    (copy / lost).unlink()
    assert run_train(*nano, "--workdir", copy) == 0
    assert (copy / lost).read_bytes() == (nano_finished / lost).read_bytes()
    np.testing.assert_equal(weights(copy), weights(nano_finished))


def test_what_cannot_be_made_again_is_explained_and_nothing_is_overwritten(nano, nano_finished, copy, capsys):
    (copy / "model/tokenizer.json").unlink()
    shutil.rmtree(copy / "checkpoints")
    assert run_train(*nano, "--workdir", copy) == 1
    assert "so are the checkpoints" in capsys.readouterr().err
    assert (copy / "metrics.jsonl").read_bytes() == (nano_finished / "metrics.jsonl").read_bytes()

    for config in copy.glob("*config.json"):
        config.unlink()
    assert run_train(*nano, "--workdir", copy) == 1
    assert f"--config.init={copy}" in capsys.readouterr().err


def test_a_run_that_began_without_its_tokenizers_added_tokens_goes_on_so(nano, nano_finished, copy, tmp_path, capsys):
    vocabulary = shutil.copytree(nano_finished / "blueprint", tmp_path / "vocabulary")
    full = json.loads((vocabulary / "tokenizer.json").read_text())
    full["added_tokens"].append(full["added_tokens"][0] | {"id": full["model"]["vocab"]["ban"], "content": "ban"})
    (vocabulary / "tokenizer.json").write_text(json.dumps(full))
    shutil.rmtree(copy / "model")
    assert run_train(*nano, f"--config.data.vocab={vocabulary}", "--workdir", copy) == 0
    log = capsys.readouterr().err
    assert "goes on so" in log and "Resuming from step 12." in log
