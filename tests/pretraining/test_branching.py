"""`resume_from`. The usual parent has 8 steps in its first phase and 4 in its second, and keeps 6, 8, 9 and 12."""

import json
import shutil

import numpy as np
import pytest
import support
from support import metrics, run_train, weights

from bertjax.errors import EXIT_RETRY, Retry
from bertjax.pretraining import batches
from bertjax.training import checkpoints


def flags_for(**keys):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def phases_of(workdir):
    return [row["phase"] for row in metrics(workdir, "train")]


def test_a_branch_with_the_same_config_repeats_its_parent_and_leaves_it_alone(nano, nano_finished, tmp_path, capsys):
    before = contents(nano_finished)
    assert run_train(*nano, f"--config.resume_from={nano_finished}@6", "--workdir", tmp_path) == 0
    log = capsys.readouterr().err
    assert "Resuming from step 6." in log and "learning rate goes" not in log and "order of the data" not in log
    np.testing.assert_equal(weights(tmp_path), weights(nano_finished))
    assert metrics(tmp_path) == metrics(nano_finished)
    assert "resumed from another run at step: 6" in (tmp_path / "model/README.md").read_text()
    assert contents(nano_finished) == before


def test_the_checkpoint_from_before_the_cooldown_is_saved_and_kept(nano, tmp_path):
    flags = flags_for(decay="stable", cooldown=0.55, keep_checkpoints=1)
    assert run_train(*nano, *flags, "--workdir", tmp_path) == 0
    assert checkpoints.kept_steps(support.path(tmp_path / "checkpoints")) == [5, 12]
    rates = [row["learning_rate"] for row in metrics(tmp_path, "train")]
    assert rates[4] == 3e-3 > rates[6]


@pytest.mark.parametrize(
    ("step", "keys", "message"),
    [
        ("@6", {"seed": 1}, "seed was 0 and is now 1"),
        ("@6", {"batch_size": 16}, "batch_size was 32 and is now 16"),
        ("@6", {"masking__rate": 0.3}, "masking.rate was 0.15"),
        ("@6", {"data__held_out": 0.1}, "data.held_out was 0"),
        ("@6", {"model__intermediate_size": 64}, "model.intermediate_size was 32"),
        ("@6", {"optimizer__name": "lamb"}, "optimizer.name was 'bert_adam'"),
        ("@6", {"phases__0__length": 32}, "phases.0.length was 16"),
        ("@9", {"phases__1__batch_scale": 0.5}, "phases.1.batch_scale was 1.0"),
        ("", {}, "steps=12 counts the 12 steps"),
        ("@6", {"steps": 6}, "must be at least 7"),
        ("@7", {}, "It keeps those of steps 6, 8, 9, 12"),
        ("/model", {}, "not the workdir of a pre-training run"),
        ("-other@6", {}, "does not exist"),
    ],
)
def test_what_cannot_go_on_is_refused_before_any_work(nano, nano_finished, tmp_path, capsys, step, keys, message):
    flags = flags_for(resume_from=f"{nano_finished}{step}", **keys)
    assert run_train(*nano, *flags, "--workdir", tmp_path / "branch") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "branch").exists()


def test_another_corpus_and_the_parents_own_workdir_are_refused(nano, nano_finished, tmp_path, capsys):
    before = contents(nano_finished)
    (tmp_path / "other.txt").write_text(support.as_lines(support.documents(seed=1)))
    branch = [*nano, f"--config.resume_from={nano_finished}@6"]
    other_corpus = flags_for(data__corpus=tmp_path / "other.txt", data__store="")
    assert run_train(*branch, *other_corpus, "--workdir", tmp_path / "branch") == 1
    assert "data.corpus has other contents" in capsys.readouterr().err
    assert run_train(*branch, "--workdir", nano_finished) == 1
    assert "give another --workdir" in capsys.readouterr().err
    assert contents(nano_finished) == before


@pytest.mark.slow
@pytest.mark.parametrize("step", [6, 8])  # Within the first phase, and at its end.
def test_a_run_extended_before_its_cooldown_ends_like_one_that_was_that_long(micro, tmp_path, capsys, step):
    stable = [*micro, *flags_for(decay="stable", cooldown=0.25, keep_checkpoints=9)]
    short, long = flags_for(steps=12, warmup=0.25), flags_for(steps=24, warmup=0.125)  # Both warm up for 3 steps.
    assert run_train(*stable, *short, "--workdir", tmp_path / "short") == 0
    assert run_train(*stable, *long, "--workdir", tmp_path / "long") == 0
    assert run_train(*stable, *long, f"--config.resume_from={tmp_path}/short@{step}", "--workdir", tmp_path / "on") == 0

    assert "learning rate goes" not in capsys.readouterr().err
    expected = (tmp_path / "long/model/model.safetensors").read_bytes()
    assert (tmp_path / "on/model/model.safetensors").read_bytes() == expected
    assert metrics(tmp_path / "on", "train") == metrics(tmp_path / "long", "train")


@pytest.mark.slow
def test_a_finished_run_grows_in_its_last_phase_and_outlives_its_parent(nano, tmp_path, capsys, monkeypatch):
    """With a vocabulary that the parent learned, and a store in its workdir."""
    own = [*nano, *flags_for(data__vocab="", data__vocab_size=90, data__store="")]
    parent, whole, broken = tmp_path / "parent", tmp_path / "whole", tmp_path / "broken"
    assert run_train(*own, "--workdir", parent) == 0
    capsys.readouterr()
    longer = [*own, *flags_for(resume_from=parent, steps=24, keep_checkpoints=9)]
    assert run_train(*longer, "--workdir", whole) == 0
    log = capsys.readouterr().err
    assert "Tokenising" not in log and "learning rate goes from 2.50e-04 at step 12 to 1.50e-03" in log
    assert phases_of(whole) == [1] * 8 + [2] * 16

    def stop_while_saving(self, step, state):
        self._begin(step)
        raise Retry("Stopped by SIGTERM.")

    with monkeypatch.context() as patch:  # A start that got no checkpoint must not go on from step 0.
        patch.setattr(checkpoints.Checkpoints, "save", stop_while_saving)
        assert run_train(*longer, "--workdir", broken) == EXIT_RETRY
    assert run_train(*longer, "--workdir", broken) == 0
    np.testing.assert_equal(weights(broken), weights(whole))

    shutil.rmtree(parent)
    for lost in ("model", "checkpoints/24", "checkpoints/21", "checkpoints/18"):
        shutil.rmtree(broken / lost)
    broken.rename(parent)
    assert run_train(*longer, "--workdir", parent) == 0
    assert "Resuming from step 15." in capsys.readouterr().err
    np.testing.assert_equal(weights(parent), weights(whole))
    assert (parent / "model/README.md").read_text() == (whole / "model/README.md").read_text()


@pytest.mark.slow
def test_a_short_branch_goes_straight_to_a_next_phase_of_its_own(nano, nano_finished, tmp_path):
    keys = flags_for(resume_from=f"{nano_finished}@6", steps=8, phases__1__length=32, learning_rate=1e-3)
    assert run_train(*nano, *keys, "--workdir", tmp_path) == 0
    assert phases_of(tmp_path) == [1] * 6 + [2] * 2
    assert [row["learning_rate"] for row in metrics(tmp_path)[6:]] == pytest.approx([1e-3 * 2 / 8, 1e-3 * 1 / 8])


@pytest.mark.slow
def test_a_run_that_blew_up_goes_back_as_its_message_says(nano, tmp_path, capsys):
    usual = [*nano, *flags_for(steps=30, phases__0__share=0.2, checkpoint_every=1, keep_checkpoints=1)]
    assert run_train(*usual, "--config.phases.1.rate_scale=1e4", "--workdir", tmp_path / "a") == 1
    (advised,) = [word for word in capsys.readouterr().err.split() if word.startswith("--config.resume_from=")]
    assert run_train(*usual, advised, "--workdir", tmp_path / "b") == 0
    assert max(row["loss"] for row in metrics(tmp_path / "b")) < 10


@pytest.mark.slow
def test_another_order_of_the_data_is_announced_once(nano, nano_finished, tmp_path, capsys):
    old = shutil.copytree(nano_finished, tmp_path / "old")
    stored = json.loads((old / "config.json").read_text())
    (old / "config.json").write_text(json.dumps(stored | {"data_order": batches.ORDER_VERSION - 1}))

    def notices(*flags):
        assert run_train(*nano, *flags) == 0
        return capsys.readouterr().err.count("order of the data")

    assert notices("--workdir", old) == 0  # It is finished.
    assert notices(f"--config.resume_from={old}@9", "--workdir", tmp_path / "branch") == 1
    for expected in (1, 0):
        shutil.rmtree(old / "model")
        assert notices("--workdir", old) == expected


@pytest.mark.slow
def test_two_hosts_branch_off_together(micro, finished, tmp_path):
    flags = [*micro, f"--config.resume_from={finished}@9"]
    codes, logs = support.finish(*support.start_hosts(flags, tmp_path, 2, {}))
    assert codes == [0, 0] and "Resuming from step 9." in logs[0], logs
    for name, array in weights(finished).items():
        np.testing.assert_allclose(weights(tmp_path)[name], array, atol=1e-4, err_msg=name)


def test_a_shard_that_is_damaged_in_the_parent_is_rebuilt_in_the_branch(nano, nano_finished, tmp_path, capsys):
    parent = shutil.copytree(nano_finished, tmp_path / "parent")
    shutil.copytree(nano[-1].partition("=")[2], parent / "store")
    for shard in parent.glob("store/tokens-*/*.tokens"):
        shard.write_bytes(b"XXXX" + shard.read_bytes()[4:])
    flags = [*nano, *flags_for(resume_from=f"{parent}@9", data__store=""), "--workdir", tmp_path / "branch"]
    assert run_train(*flags) == 1 and "Run the command again to rebuild it" in capsys.readouterr().err
    assert run_train(*flags) == 0
    np.testing.assert_equal(weights(tmp_path / "branch"), weights(nano_finished))
