"""A workdir whose run has not finished, as a MODEL."""

import json
import shutil

import numpy as np
import pytest
import support

from bertjax.errors import UserError
from bertjax.interop import loader


@pytest.mark.parametrize("fault", ["marker", "other checksum"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(nano_finished, tmp_path, fault):
    run = shutil.copytree(nano_finished, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    before = shutil.copytree(run, tmp_path / "before", ignore=shutil.ignore_patterns("12"))
    if fault == "marker":
        (run / "checkpoints/12.damaged").touch()
    else:  # Every file is well formed, so only the checksum can tell.
        shutil.rmtree(run / "checkpoints/12/params")
        shutil.copytree(run / "checkpoints/6/params", run / "checkpoints/12/params")
    np.testing.assert_equal(loader.load(run).params, loader.load(before).params)


def test_a_step_after_the_workdirs_name_gives_that_checkpoint(nano_finished, tmp_path):
    until_8 = shutil.copytree(nano_finished, tmp_path / "until 8", ignore=shutil.ignore_patterns("model", "9", "12"))
    at_8, finished = loader.load(f"{nano_finished}@8"), loader.load(nano_finished)
    np.testing.assert_equal(at_8.params, loader.load(until_8).params)
    at_12 = loader.load(f"{nano_finished}/@12").params
    at_12["encoder"]["embeddings"]["position"] = np.tile(at_12["encoder"]["embeddings"]["position"][:16], (2, 1))
    np.testing.assert_equal(at_12, finished.params)  # An export has copies of the 16 positions that the run read.
    assert (at_8.params["pooler"]["kernel"] != finished.params["pooler"]["kernel"]).any()
    assert "step 8" in at_8.history.changes[-1].title
    assert loader.load_tokenizer(f"{nano_finished}@8").fingerprint == finished.tokenizer.fingerprint
    assert loader.format_of(f"{nano_finished}@8") == "workdir"

    shutil.copytree(nano_finished / "model", tmp_path / "until 8@8")  # A folder of that very name comes first.
    np.testing.assert_equal(loader.load(f"{until_8}@8").params, finished.params)


def test_no_other_checkpoint_stands_in_for_a_step_that_was_named(nano_finished, tmp_path):
    run = shutil.copytree(nano_finished, tmp_path / "run")
    support.damage(run / "checkpoints/9", "truncate")
    refusals = {
        f"{run}@7": "no checkpoint of step 7. It keeps those of steps 6, 8, 9, 12",
        f"{run}@9": "damaged.*another step: 6, 8, 12",
        f"{run}/model@8": "not the workdir of one run",
        f"{run}-other@8": "does not exist",
    }
    for name, message in refusals.items():
        with pytest.raises(UserError, match=message):
            loader.load(name)
    assert not list(run.glob("checkpoints/*.damaged"))


def test_a_checkpoint_loads_with_the_rotary_base_of_its_own_phase(shared, tmp_path):
    stored = shared / "released/a26db0f/modern"
    run = shutil.copytree(
        stored, tmp_path / "run", ignore=shutil.ignore_patterns("model"), copy_function=shutil.copyfile
    )
    config = json.loads((run / "config.json").read_text())
    config["phases"][-1]["rope_theta"] = 777.0
    (run / "config.json").write_text(json.dumps(config))
    assert loader.load(run).config.rope_theta == 777
    (run / "config.json").write_text(json.dumps(config | {"steps": 400}))  # Step 40 is then in the first phase.
    assert loader.load(run).config.rope_theta == 10_000
    (run / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade bertjax"):
        loader.load(run)


@pytest.mark.slow
def test_the_last_step_of_a_phase_belongs_to_that_phase(nano, tmp_path):
    rotary = ["--config.model.rotary=True", "--config.phases.0.rope_theta=50", "--config.phases.1.rope_theta=60"]
    assert support.run_train(*nano, *rotary, "--workdir", tmp_path) == 0
    shutil.rmtree(tmp_path / "model")
    for step, base in ((12, 60), (9, 60), (8, 50)):
        assert loader.load(f"{tmp_path}@{step}").config.rope_theta == base
        assert loader.load(tmp_path).config.rope_theta == base
        shutil.rmtree(tmp_path / f"checkpoints/{step}")


def test_weights_that_had_begun_to_diverge_are_used_only_by_name(nano_finished, tmp_path):
    run = shutil.copytree(nano_finished, tmp_path / "run", ignore=shutil.ignore_patterns("model", "6", "8", "9"))
    (run / "checkpoints/12.diverged").touch()
    with pytest.raises(UserError, match="before its run diverged.*run@12"):
        loader.load(run)
    assert loader.load(f"{run}@12").params
