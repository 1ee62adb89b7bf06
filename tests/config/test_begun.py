"""A run that has begun keeps its recipe when a later release changes the defaults."""

import json
import shutil

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from bertjax import config
from bertjax.config import begun, finetuning, keys, pretraining
from bertjax.system import files
from bertjax.training import workdir
from bertjax.training.stored import SET_BY_USER, SHIPPED_CONFIG

CORPUS = {"data.corpus": "any"}
LATER_DEFAULTS = {
    "steps": 77,
    "learning_rate": 0.5,
    "decay": "stable",
    "wire_heads": True,
    "data.vocab": "another",
    "masking.rate": 0.4,
    "optimizer.name": "muon",
    "model.hidden_size": 128,
    "model.gated": True,
    "model.intermediate_bias": False,
    "phases.1.length": 256,
}


def begin(folder, recorded):
    """A workdir in which a run with this config has saved a step."""
    (folder / "checkpoints/1").mkdir(parents=True, exist_ok=True)
    files.write_json(folder / "config.json", {**recorded, "fingerprints": {}, "format_version": 1})
    return folder


def in_a_later_release(loaded, defaults):
    chosen = keys.chosen_by_user(loaded)
    for key in keys.all_keys(loaded):
        if key.dotted in defaults.keys() - chosen:
            key.section[key.name] = defaults[key.dotted]
    return keys.mark_as_shipped(loaded, except_for=chosen)


def differences(folder, recorded):
    return workdir.differences(files.read_json(folder / "config.json"), recorded, {})


@given(changed=st.sets(st.sampled_from(sorted(LATER_DEFAULTS))), phases=st.integers(1, 3), is_old=st.booleans())
def test_no_change_of_defaults_makes_it_another_run(tmp_path_factory, changed, phases, is_old):
    flags = CORPUS | {"batch_size": "4"}
    recorded = dict(pretraining.check(config.load("configs/smoke.py", flags)).as_written)
    if is_old:
        del recorded[SET_BY_USER], recorded[SHIPPED_CONFIG]
        recorded["model"] = {key: value for key, value in recorded["model"].items() if key != "intermediate_bias"}
    folder = begin(tmp_path_factory.mktemp("run"), recorded)
    later = config.load("configs/smoke.py", flags)
    later.phases = (*later.phases, config.phase(64))[:phases]
    later = in_a_later_release(keys.mark_as_shipped(later), {key: LATER_DEFAULTS[key] for key in changed})

    settings = pretraining.check(later, folder)

    assert differences(folder, settings.as_written) == []
    assert settings.has_begun and settings.as_written[SET_BY_USER] == ["batch_size", "data.corpus"]


@pytest.mark.parametrize(
    ("name", "flags", "named"),
    [
        ("smoke.py", {"steps": "5", "warmup": "0.3"}, "warmup was 0.1 and is now 0.3"),
        ("smoke.py", {}, "steps was 5 and is now 100"),
        ("large.py", {"steps": "5"}, "model.hidden_size was 64 and is now 1024"),
    ],
    ids=["a new flag", "a flag left out", "another config"],
)
def test_what_the_user_changes_is_still_another_run(tmp_path, name, flags, named):
    begin(tmp_path, pretraining.check(config.load("configs/smoke.py", CORPUS | {"steps": "5"})).as_written)
    settings = pretraining.check(config.load(f"configs/{name}", CORPUS | flags), tmp_path)
    assert named in differences(tmp_path, settings.as_written)


def test_a_branch_takes_its_parents_recipe_and_free_keys_follow_the_config(tmp_path):
    parent = begin(tmp_path / "parent", pretraining.check(config.load("configs/smoke.py", CORPUS)).as_written)
    branch = config.load("configs/smoke.py", CORPUS | {"resume_from": f"{parent}@1", "steps": "200"})
    settings = pretraining.check(in_a_later_release(branch, LATER_DEFAULTS | {"log_every": 3}), tmp_path / "branch")
    assert (settings.steps, settings.run.optimizer.name, settings.run.log_every) == (200, "bert_adam", 3)


def test_a_sweep_keeps_what_its_trials_share_and_its_grid_may_grow(tmp_path):
    def trials(rates, defaults):
        loaded = config.load("configs/finetune/rte.py", {"sweep.learning_rates": rates, "sweep.restarts": "2"})
        return finetuning.check(in_a_later_release(loaded, defaults), workdir=tmp_path).trials

    first = trials("0.1,0.2", {})
    for trial in first[1::2]:
        begin(tmp_path / "trials" / trial.name, trial.recorded)
    grown = trials("0.1,0.2,0.3", {"batch_size": 8, "epochs": 9.0, "max_length": 64})
    assert [trial.name for trial in grown[:4]] == [trial.name for trial in first]
    assert {(trial.batch_size, trial.epochs, trial.recorded["max_length"]) for trial in grown} == {(32, 3, 128)}


def test_a_start_that_saved_no_step_binds_no_later_one(tmp_path):
    loaded = config.load("configs/smoke.py", CORPUS)
    shutil.rmtree(begin(tmp_path, begun.to_store(loaded)) / "checkpoints")
    assert pretraining.check(in_a_later_release(loaded, LATER_DEFAULTS), tmp_path).steps == 77


def test_a_run_resumes_after_its_starting_model_has_gone(nano, nano_finished, tmp_path, capsys):
    run = shutil.copytree(nano_finished, tmp_path / "run")
    shutil.rmtree(run / "model")
    stored = json.loads((run / "config.json").read_text())
    stored["init"], stored["fingerprints"]["init"] = str(tmp_path / "deleted"), "123"
    files.write_json(run / "config.json", stored)

    assert support.run_train(*nano, f"--config.init={tmp_path / 'deleted'}", "--workdir", run) == 0
    assert "Resuming from step 12." in capsys.readouterr().err
    assert support.run_train(*nano, f"--config.init={tmp_path / 'mistyped'}", "--workdir", run) == 1


def test_a_run_goes_on_keeping_its_checkpoints_unless_it_is_told_otherwise(tmp_path):
    def check(**flags):
        return pretraining.check(config.load("configs/smoke.py", CORPUS | flags), tmp_path)

    begin(tmp_path, check(keep_every="10", keep_checkpoints="7").as_written)
    assert (check().run.keep_every, check().run.keep_checkpoints) == (10, 7)
    assert check(keep_every="0").run.keep_every == 0
