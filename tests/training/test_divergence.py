import re

import hypothesis
import hypothesis.strategies as st
from support import metrics, run_train

from bertjax.interop import loader


def test_a_run_that_blows_up_stops_early_and_names_a_checkpoint_from_before(nano, tmp_path, capsys):
    flags = ["steps=60", "phases.0.share=0.1", "phases.1.rate_scale=1e4", "checkpoint_every=1", "keep_checkpoints=1"]
    assert run_train(*nano, *(f"--config.{flag}" for flag in flags), "--workdir", tmp_path) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    losses = {row["step"]: row["loss"] for row in metrics(tmp_path, "train")}
    kept = int(re.search(r"blown up.*checkpoint, of step (\d+)", message)[1])
    assert max(losses) < 20 and losses[kept + 1] < 10 < losses[kept + 2]
    assert (tmp_path / f"checkpoints/{kept}/commit_success.txt").exists()
    assert abs(loader.load(tmp_path).params["encoder"]["embeddings"]["word"]).max() < 1


def test_a_run_that_blows_up_in_its_last_steps_writes_no_model(nano, tmp_path, capsys):
    assert run_train(*nano, "--config.phases.1.rate_scale=1e4", "--workdir", tmp_path) == 1
    assert "from step 10 to the end" in capsys.readouterr().err and not (tmp_path / "model").exists()


@hypothesis.given(st.floats(0.01, 12), st.lists(st.floats(0, 24), max_size=50), st.floats(100, 1e30))
def test_spikes_are_not_a_blow_up_and_a_lasting_rise_is(first, later, huge):
    from bertjax.training.stability import LossWatch

    watch = LossWatch(stops_blow_ups=True)
    for step, loss in enumerate([first, *later, huge, huge, first], 1):
        watch.add(step, loss)
        assert not watch.has_blown_up
    for more in range(1, 6):
        watch.add(step + more, huge)
    assert watch.has_blown_up and watch.trusted_step == step - 1
