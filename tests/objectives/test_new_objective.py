"""An objective that the package has never heard of, with keys, constants and a second model of its own."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import metrics, run_train, weights

from bertjax import extend, objectives, plan
from bertjax.interop import loader
from bertjax.model import dropout, parameters
from bertjax.model.heads import PreTraining
from bertjax.objectives.masked_lm import MaskedLM
from bertjax.system import cli
from bertjax.training import step
from bertjax.training.loss import Loss, Sum
from bertjax.training.optimizer import Optimizer
from bertjax.training.step_cost import Pass

CONFIG = """
from support.nano import get_config as nano
def get_config():
    config = nano()
    with config.unlocked():
        config.mentor = ""
    config.objective = "imitation"
    config.data.update(held_out=0.01, eval_rows=8)
    config.model.max_position_embeddings = 16
    return config
"""


class Imitation(MaskedLM):
    """Masked words, plus a mentor's logits at a random half of the rows. It exports a second model too."""

    name = "imitation"
    keys = ("mentor",)
    folders = ("model", "encoder")

    @functools.cached_property
    def mentor(self):
        return loader.load(self.options["mentor"])

    @functools.cached_property
    def constants(self):
        return {"mentor": parameters.resize_vocabulary(self.mentor.params, self.model.padded_vocab_size)}

    @property
    def passes(self):
        return [Pass(self.model), Pass(self.mentor.config, backward=False)]

    def fingerprints(self):
        return {"mentor": parameters.checksum(self.mentor.params)}

    def loss(self, execution):
        return imitation_loss(super().loss(execution), self.model, self.mentor.config)

    def export(self, params, tokenizer):
        return super().export(params, tokenizer) | {
            "encoder": super().export({"encoder": params["encoder"]}, tokenizer)["model"]
        }


@functools.cache
def imitation_loss(masked_lm, student, mentor):
    def sums(params, batch, keys):
        ours = PreTraining(student).apply({"params": params}, batch)["masked_lm"]
        theirs = PreTraining(mentor).apply({"params": params["mentor"]}, batch)["masked_lm"]
        is_drawn = dropout.fold(keys.sampling, 0) % 2 == 1
        errors = jnp.where(is_drawn[:, None], ((ours - theirs) ** 2).mean(-1), 0)
        gap = Sum((errors * batch["masked_weights"]).sum(), batch["masked_weights"].sum())
        return masked_lm.sums(params, batch, keys) | {"gap": gap}

    return Loss(sums, {"masked_lm_loss": 0.5, "gap": 100.0})


@pytest.fixture
def flags(nano, nano_finished, tmp_path, monkeypatch):
    monkeypatch.setattr(objectives, "OBJECTIVES", dict(objectives.OBJECTIVES))
    assert extend.register(Imitation) == "imitation"
    (tmp_path / "imitation.py").write_text(CONFIG)
    shutil.copytree(nano_finished / "model", tmp_path / "mentor")
    return [*nano, f"--config={tmp_path}/imitation.py", f"--config.mentor={tmp_path}/mentor"]


@pytest.mark.slow
def test_a_new_objective_trains_evaluates_resumes_and_exports(flags, tmp_path, capsys):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert run_train(*flags, "--workdir", whole) == 0
    for row in metrics(whole):
        assert row["gap"] > 0 and row["loss"] == pytest.approx(0.5 * row["masked_lm_loss"] + 100 * row["gap"], rel=1e-5)
    first, *_, last = metrics(whole, "eval")
    assert last["gap"] < first["gap"]
    assert list(loader.load(whole / "encoder").params) == ["encoder"] and "mentor" not in loader.load(whole).params
    assert "mentor" not in (whole / "checkpoints/12/params/_METADATA").read_text()

    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("model", "encoder", "12"))
    assert run_train(*flags, "--workdir", resumed) == 0
    assert "Resuming from step 9." in capsys.readouterr().err
    np.testing.assert_equal(weights(resumed), weights(whole))
    assert metrics(resumed) == metrics(whole)

    assert run_train(*flags, f"--config.mentor={whole}", "--workdir", resumed) == 1
    assert "mentor has other contents" in capsys.readouterr().err
    assert run_train(*flags, "--config.objective=masked_lm", "--workdir", tmp_path / "other") == 1
    assert "mentor is a key of objective=imitation" in capsys.readouterr().err
    assert json.loads((whole / "config.json").read_text())["objective"] == "imitation"


def test_plan_counts_every_pass(flags, nano, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # So that what the command sets is undone.

    def flops(flags):
        assert cli.run(plan.main, [*flags, "--tpu=v5e-4"]) == 0
        return float(capsys.readouterr().out.partition("In all: ")[2].split()[0])

    assert flops(flags) == pytest.approx(flops(nano) * 4 / 3, rel=0.01)


def test_accumulation_is_refused_for_a_loss_that_compares_rows():
    mesh = jax.make_mesh((1,), ("data",))
    with pytest.raises(ValueError, match="accumulation=2 would change"):
        step.make_step(Loss(None, {}, couples_rows=True), Optimizer(), mesh, accumulation=2)
