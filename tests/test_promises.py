"""The two promises, against what each release offered and stored.

These tests use only what a release made public, so that they outlive any rearrangement of the code.
"""

import dataclasses
import json
import pathlib
import pkgutil
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import bertjax
from bertjax import __main__ as entry_point
from bertjax.config import stock

ROOT = pathlib.Path(__file__).parents[1]
RELEASES = ["a26db0f"]


@pytest.fixture(params=RELEASES)
def release(request, shared, tmp_path, monkeypatch):
    """A writable copy of a release's folder, which is also the current folder."""
    copy = shutil.copytree(shared / "released" / request.param, tmp_path / "release", copy_function=shutil.copyfile)
    for folder in (copy, *filter(pathlib.Path.is_dir, copy.rglob("*"))):
        folder.chmod(0o755)
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def surface(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `bertjax WORDS...`, which must succeed, and returns all that it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["bertjax", *words])
        try:
            code = entry_point.main()
        except SystemExit as stop:
            code = stop.code
        printed = "".join(capsys.readouterr())
        assert code == 0, printed
        return printed

    return run


def flags_in(help_text):
    return set(re.findall(r"--[a-z][-a-z]*", help_text))


def train_losses(workdir):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["loss"] for row in rows if row["split"] == "train"}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_release_is_tested(shared):
    assert sorted(folder.name for folder in (shared / "released").iterdir() if folder.is_dir()) == sorted(RELEASES)


def test_released_names_and_attributes_still_exist(surface):
    for name in surface["names"]:
        assert callable(pkgutil.resolve_name(name)), name
    model = bertjax.load("finished")
    for class_name, instance in {"Model": model, "ModelConfig": model.config, "Tokenizer": model.tokenizer}.items():
        assert isinstance(instance, getattr(bertjax, class_name))
        assert [name for name in surface["attributes"][class_name] if not hasattr(instance, name)] == []


def test_a_program_written_against_the_first_release_still_runs(release, expected):
    model = bertjax.load("finished", lowercase=True, strip_accents=True)
    text = expected["texts"][0]

    tokenizer = bertjax.Tokenizer(model.tokenizer.pieces, model.tokenizer.normalizer)
    ids, offsets = tokenizer.encode(text)
    assert (
        tokenizer.fingerprint
        == json.loads((release / "finished/config.json").read_text())["fingerprints"]["data.vocab"]
    )
    assert tokenizer.decode(ids) == "panthers savunması sadece 308 sayı verdi ."
    assert (
        tokenizer.tokens([piece for piece, _, _ in tokenizer.word_pieces("panthers")])[0]
        == text[: offsets[0][1]].lower()
    )

    config = dataclasses.replace(model.config, local_window=8)
    assert (config.window(0), config.window(1), config.head_size, config.padded_vocab_size) == (0, 4, 8, 512)
    assert bertjax.ModelConfig().training_flops(128, 128**2, 20) == pytest.approx(6.992e10, rel=1e-3)
    with pytest.raises(bertjax.UserError, match="length=513"):
        config.check_length(513, "length")

    assert (model.default_task, model.length_limit(None), model.length_limit(9)) == ("fill-mask", 512, 9)
    (filled,) = model.predict(["sadece [MASK] verdi"], top_k=2)
    assert [set(guess) for guess in filled["masks"][0]] == [{"token", "probability"}] * 2
    (cut,) = model.stream([text], "tokens", max_length=5)
    assert (cut["input_ids"][1:-1], cut["truncated"]) == (ids[:3], len(ids) - 3)
    model.save("copy", to="tf1")
    np.testing.assert_allclose(bertjax.load("copy").embed(text), model.embed(text), atol=1e-6)


def test_released_flags_are_still_accepted(surface, command):
    for name, flags in surface["flags"].items():
        assert set(flags) <= flags_in(command(name, "--help")), name
    for verb, flags in surface["launcher"].items():
        help_text = subprocess.check_output([sys.executable, ROOT / "launch/tpu.py", verb, "--help"], text=True)
        assert set(flags) <= flags_in(help_text), verb


def test_released_configs_and_keys_still_exist(surface):
    configs = {name: stock(name) for name in surface["configs"]}
    for name, keys in surface["keys"].items():
        for key in keys:
            value = configs[name]
            for part in key.split("."):
                assert part.isdecimal() or part in value, (name, key)
                value = value[int(part) if part.isdecimal() else part]


@pytest.mark.parametrize("name", ["finished", "modern", "classifier", "unfinished"])
def test_stored_models_give_their_results(expected, name):
    model = bertjax.load(name)
    np.testing.assert_allclose(model.embed(expected["texts"]), expected["results"][name], rtol=0, atol=1e-5)
    if name == "classifier":
        for found, stored in zip(model.classify(expected["texts"]), expected["results"]["classify"], strict=True):
            assert found["label"] == stored["label"]
            assert found["probabilities"] == pytest.approx(stored["probabilities"], abs=1e-5)


@pytest.mark.parametrize("name", ["finished", "modern", "classifier"])
def test_a_finished_run_says_so_and_stays_as_it_was(release, expected, command, name):
    before = contents(release / name)
    mesh = "--config.mesh.model=2"  # The tests have four devices, and one stored run has batches of two rows.
    assert "already finished" in command(*expected["commands"][name], mesh, "--workdir", name)
    assert before.items() <= contents(release / name).items()


def test_an_unfinished_run_resumes_with_its_weights_and_moments(release, expected, command):
    (folder,) = (release / "unfinished/checkpoints").iterdir()
    step, before = int(folder.name), ocp.load_checkpointables(folder, numpy_shapes(folder))
    store = contents(next(release.glob("unfinished/store/tokens-*")))
    keep_next = [f"--config.{key}={step + 1}" for key in ("checkpoint_every", "keep_every")]

    log = command(*expected["commands"]["unfinished"], *keep_next, "--workdir", "unfinished")

    assert f"Resuming from step {step}." in log and "Tokenising" not in log
    assert store.items() <= contents(release / "unfinished/store").items()
    following = folder.with_name(str(step + 1))
    assert_one_adam_step_apart(before, ocp.load_checkpointables(following, numpy_shapes(following)))
    notices = log.count("order of the data")
    assert notices <= 1
    if not notices:
        assert train_losses(release / "unfinished") == pytest.approx(train_losses(release / "finished"), abs=2e-3)


def numpy_shapes(checkpoint):
    stored = ocp.checkpointables_metadata(checkpoint).metadata
    return jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), stored)


def assert_one_adam_step_apart(before, after):
    """Whatever the batch was, one gradient must explain the change in both moments, and the weights stay close."""

    def flat(tree):
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)]).astype(np.float64)

    gradient = (flat(after["moments"]["mean"]) - 0.9 * flat(before["moments"]["mean"])) / 0.1
    variance = 0.999 * flat(before["moments"]["variance"]) + 0.001 * gradient**2
    np.testing.assert_allclose(flat(after["moments"]["variance"]), variance, rtol=1e-3, atol=1e-15)
    assert 0 < np.abs(flat(after["params"]) - flat(before["params"])).max() < 0.02
