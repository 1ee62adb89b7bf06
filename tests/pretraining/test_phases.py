"""A left-to-right phase, a phase's own mix of sources, a falling masking rate, and the mean of checkpoints."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import TOKENIZER, finish, metrics, start, start_hosts, weights

import bertjax
from bertjax import config
from bertjax.config import pretraining
from bertjax.data.sampling import masking
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.pretraining import averaging, recipe
from bertjax.pretraining.export import Trained
from bertjax.system import files
from bertjax.training import checkpoints, sharding
from bertjax.training.workdir import Workdir

DETOUR = str(support.HERE / "detour.py")


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detour")
    _, corpus, *rest = support.write_inputs(folder)
    (folder / "second.txt").write_text(support.as_lines(support.documents(seed=1)))
    return [f"--config={DETOUR}", f"{corpus},{folder / 'second.txt'}", *rest]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert support.run_train(*flags, "--workdir", workdir) == 0
    return workdir


def phases_of(**keys):
    flags = {key.replace("__", "."): str(value) for key, value in ({"data__corpus": "a,b"} | keys).items()}
    return recipe.build(pretraining.check(config.load(DETOUR, flags)), ModelConfig()).phases


def test_a_left_to_right_phase_has_its_own_loss_and_the_model_reads_both_ways(unbroken):
    train = metrics(unbroken, "train")
    assert ["next_sentence_loss" in line for line in train] == [False] * 4 + [True] * 8
    evaluations = [(line["split"], line["step"]) for line in metrics(unbroken) if line["split"] != "train"]
    assert evaluations == [("eval_causal", 4), ("eval", 5), ("eval", 10), ("eval", 12)]
    assert not bertjax.load(unbroken).config.causal
    first, second = phases_of()
    assert first.model.causal and first.rows.masking is None and first.rows.examples == "documents"
    assert not second.model.causal and second.rows.examples == "pairs"


def test_each_phase_reads_its_own_mix(unbroken):
    shares = [source["share"] for source in json.loads((unbroken / "corpus.json").read_text())["sources"]]
    assert shares == pytest.approx([0.5, 0.5], abs=0.04)  # A third of all, and a quarter of two thirds.
    assert [phase.weights for phase in phases_of(phases__0__weights="", data__weights="2,5")] == [(2, 5), (1, 3)]


def test_the_rate_falls_in_one_line_through_the_masked_phases_and_a_phases_own_rate_stays():
    two = phases_of(phases__0__causal=False)
    rates = np.concatenate([phase.rows.masking.rates_at(np.arange(phase.steps)) for phase in two]) / 2**15
    np.testing.assert_allclose(rates, np.linspace(0.5, 0.15, 12), atol=1e-4)
    _, after_detour = phases_of()
    np.testing.assert_allclose(after_detour.rows.masking.rates_at(np.array([0, 7])) / 2**15, [0.5, 0.15], atol=1e-4)
    _, own = phases_of(phases__0__causal=False, phases__1__mask_rate=0.1)
    assert own.rows.masking == masking.Masking(0.1)


def test_a_falling_rate_masks_that_share_at_each_step_from_any_start_and_in_the_graph(tmp_path):
    _, phase = phases_of(phases__1__length=128)
    parts = support.open_parts(tmp_path, support.as_lines(support.documents()))
    source, rows = Pipeline(parts, TOKENIZER, phase.rows, 8, [0]), np.arange(8)
    batches = list(source.batches(0, 8, rows, parallel=False))
    shares = [batch["masked_weights"].sum() / np.count_nonzero(batch["example_ids"]) for batch in batches]
    np.testing.assert_allclose(shares, np.linspace(0.5, 0.15, 8), atol=0.01)
    later_half = [{name: array[4:] for name, array in batch.items()} for batch in batches[3:]]
    np.testing.assert_equal(list(source.batches(3, 8, rows[4:], parallel=True)), later_half)


@given(st.floats(0.01, 0.9), st.floats(0.01, 1), st.integers(0, 12), st.integers(0, 99))
def test_no_falling_rate_overflows_the_slots_of_the_first(rate, share, step, seed):
    falling = masking.Masking(rate, final_rate=rate * share, fall=rate * (1 - share) / 10)
    rows = support.random_rows(seed=seed) | {masking.RATES: falling.rates_at(np.full((8, 1), step))}
    masked = masking.mask(rows, falling, TOKENIZER, np.random.default_rng(seed))
    for positions, counted in zip(masked["masked_positions"], masked["masked_weights"] > 0, strict=True):
        assert (np.diff(positions[counted]) > 0).all() and not positions[~counted].any()


def test_the_averaged_checkpoints_are_kept_and_their_mean_is_taken_only_if_it_is_better(unbroken, tmp_path):
    assert checkpoints.kept_steps(files.path(unbroken / "checkpoints")) == [8, 10, 12]
    exported, last = (bertjax.load(name).params["encoder"]["layers"] for name in (unbroken, f"{unbroken}@12"))
    np.testing.assert_equal(exported, last)  # This run still gains so fast that the mean is worse.

    workdir = Workdir(files.path(shutil.copytree(unbroken, tmp_path / "run")))
    each = {step: checkpoints.params_at(workdir.checkpoints, step) for step in (8, 10, 12)}
    mesh, objective = sharding.make_mesh({"data": 4, "fsdp": 1, "model": 1}), phases_of()[-1].objective

    def mean_of(steps):
        losses = iter([1.0, 2.0])
        scores = lambda params: {"eval": {"masked_lm_loss": next(losses)}}  # noqa: E731
        return averaging.mean_if_better(Trained(12, each[12]), steps, objective, scores, mesh, workdir)

    found, expected = mean_of([8, 10, 12]), jax.tree.map(lambda *values: np.mean(values, axis=0), *each.values())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found.params, expected)
    assert found.averaged == (8, 10, 12) and found.scores == {"eval": {"masked_lm_loss": 1.0}}
    shutil.rmtree(tmp_path / "run/checkpoints/8/params")
    assert mean_of([6, 8, 10, 12]).averaged == (10, 12)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases__1__causal": True}, "phases.1.causal is the last phase"),
        ({"phases__0__mask_rate": 0.2}, "masks nothing"),
        ({"phases__1__weights": "1,2,3"}, "phases.1.weights=.* for each of 2 sources"),
        ({"phases__1__weights": "0,0"}, "no weight to any source"),
        ({"masking__final_rate": 0.6}, "must be from 0 to masking.rate"),
        ({"objective": "replaced_tokens"}, "needs objective=masked_lm"),
        ({"average__span": 0.9}, "reaches back into phases.0"),
        ({"average__checkpoints": 0}, "must be from 1 to 100"),
    ],
)
def test_phases_that_cannot_work_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        phases_of(**keys)


@pytest.mark.slow
def test_a_run_killed_in_every_kind_of_phase_ends_bit_identical_with_the_mean_as_its_model(flags, tmp_path):
    flags = [*flags, "--config.data.held_out=0"]  # So the mean is taken, whatever its loss.
    assert finish(start(flags, tmp_path / "whole"))[0] == [0]
    for fault in ("kill:4", "kill:7", "kill:11"):
        assert finish(start(flags, tmp_path / "broken", fault))[0] == [-signal.SIGKILL]
        assert fault != "kill:4" or bertjax.load(tmp_path / "broken").config.causal
    assert finish(start(flags, tmp_path / "broken"))[0] == [0]
    np.testing.assert_equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")

    each = [bertjax.load(f"{tmp_path}/whole@{step}").params["masked_lm"]["bias"] for step in (8, 10, 12)]
    np.testing.assert_allclose(
        bertjax.load(tmp_path / "whole").params["masked_lm"]["bias"], np.mean(each, 0), atol=1e-7
    )
    assert "the mean of the weights of steps" in (tmp_path / "whole/model/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [["--config.mesh.fsdp=2", "--config.mesh.model=2"], "two hosts"])
def test_meshes_change_nothing(flags, unbroken, tmp_path, mesh):
    if mesh == "two hosts":
        codes, logs = finish(*start_hosts(flags, tmp_path, 2, {}))
        assert codes == [0, 0], logs
    else:
        assert support.run_train(*flags, *mesh, "--config.accumulation=2", "--workdir", tmp_path) == 0
    for found, expected in zip(metrics(tmp_path), metrics(unbroken), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    for name, array in weights(unbroken).items():
        np.testing.assert_allclose(weights(tmp_path)[name], array, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_a_continued_run_is_judged_by_its_masked_loss_from_before_the_left_to_right_phase(flags, unbroken, tmp_path):
    assert support.run_train(*flags, f"--config.init={unbroken}@12", "--workdir", tmp_path) == 0
    start_line, before = metrics(tmp_path, "eval")[0], metrics(unbroken, "eval")[-1]
    assert start_line["step"] == 0 and start_line["masked_lm_loss"] == pytest.approx(before["masked_lm_loss"], abs=1e-5)
