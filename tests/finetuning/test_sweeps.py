"""Grids of trials, and what a config file's keys mean in them."""

import errno
import json
import shutil

import pytest

from bertjax import config, finetune
from bertjax.config import finetuning
from bertjax.finetuning import settings
from bertjax.system import cli, files

GOOD = "rate0.01-batch16-epochs10-seed0"
OUTPUTS = ("model/model.safetensors", "results.json", "test_predictions.jsonl")


@pytest.fixture
def sweep(arguments, trained, tmp_path, capsys):
    """Runs a sweep over these rates in `tmp_path`, in which the trial at 0.01 is already done."""
    shutil.copytree(trained("classify"), tmp_path / "trials" / GOOD)

    def sweep(rates, expected_code=0):
        code = cli.run(finetune.main, arguments("classify", tmp_path, **{"sweep.learning_rates": rates}))
        log = capsys.readouterr().err
        assert code == expected_code, log
        return log, json.loads((tmp_path / "sweep.json").read_text())

    return sweep


def config_file(folder, start, *lines):
    body = "".join(f"    {line}\n" for line in (f"config = {start}", *lines, "return config"))
    imports = "from bertjax.config import stock\nfrom bertjax.task_config import defaults\n"
    (folder / "mine.py").write_text(f"{imports}def get_config():\n{body}")
    return str(folder / "mine.py")


def test_a_diverged_trial_is_recorded_and_the_sweep_goes_on(sweep, tmp_path):
    _, summary = sweep("1e8,0.01")
    assert summary["best"] == GOOD and list(summary["failed"]) == ["rate1e+08-batch16-epochs10-seed0"]
    assert (tmp_path / "model/model.safetensors").exists()

    for finished in ("model", f"trials/{GOOD}"):
        shutil.rmtree(tmp_path / finished)
    log, _ = sweep("1e8", expected_code=1)
    assert "Every trial" in log and "steps of" not in log


def test_finished_trials_outlive_changes_to_the_grid_and_the_best_of_all_is_kept(sweep, tmp_path):
    log, summary = sweep("0.01,1e-9")
    assert log.count("already finished") == 1 and len(summary["trials"]) == 2
    assert "The same dev set chose the best of 2 trials" in (tmp_path / "model/README.md").read_text()
    best = {name: (tmp_path / "trials" / GOOD / name).read_bytes() for name in OUTPUTS}

    (tmp_path / "model/model.safetensors").unlink()
    for _ in ("with its trial", "without"):
        _, summary = sweep("1e-9")
        assert summary["best"] == GOOD and {name: (tmp_path / name).read_bytes() for name in OUTPUTS} == best
        shutil.rmtree(tmp_path / "trials" / GOOD, ignore_errors=True)


def test_a_full_disk_never_breaks_a_sweeps_model(sweep, trained, tmp_path, monkeypatch):
    replacing = files.replacing

    def full(name):
        if str(name).endswith("model.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replacing(name)

    def contents():
        return {file: file.read_bytes() for file in [*(tmp_path / "model").iterdir(), tmp_path / "results.json"]}

    shutil.rmtree(tmp_path / "trials" / GOOD)
    sweep("1e-9,2e-9")
    before = contents()
    monkeypatch.setattr(files, "replacing", full)
    sweep("1e-9,2e-9")
    shutil.copytree(trained("classify"), tmp_path / "trials" / GOOD)
    _, summary = sweep("1e-9,0.01", expected_code=1)
    assert contents() == before and summary["best"] != GOOD


def test_a_sweep_never_replaces_a_single_runs_model(arguments, trained, tmp_path, capsys):
    workdir = shutil.copytree(trained("classify"), tmp_path / "run")
    assert cli.run(finetune.main, arguments("classify", workdir, **{"sweep.restarts": 2})) == 1
    assert "holds a single run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "lines",
    [
        ['stock("finetune/glue.py")', 'config.data.text = "review"'],
        ['defaults(text="review")'],
    ],
    ids=["assigned", "argument"],
)
def test_a_glue_sweep_follows_a_config_files_data_keys(tmp_path, capsys, lines):
    (tmp_path / "SST-2").mkdir()
    (tmp_path / "SST-2/train.tsv").write_text("sentence\tlabel\ngood\t1\nbad\t0\n")
    file = config_file(tmp_path, *lines, 'config.sweep.glue_tasks = ("sst2",)', 'config.init = "/no/such/model"')
    flags = ["--config", file, f"--config.data.path={tmp_path}", "--workdir", str(tmp_path / "run")]
    assert cli.run(finetune.main, flags) == 1
    assert "has no column called 'review'" in capsys.readouterr().err


def test_a_config_files_model_key_is_refused_if_the_model_contradicts_it(arguments, tmp_path, capsys):
    file = config_file(tmp_path, 'stock("finetune/classify.py")', "config.model.max_position_embeddings = 128")
    assert cli.run(finetune.main, [*arguments("classify", tmp_path / "run"), "--config", file]) == 1
    assert "model.max_position_embeddings=128 contradicts" in capsys.readouterr().err


def test_one_rate_outranks_a_grid_from_a_lower_place(tmp_path):
    def rates(*lines, **flags):
        file = config_file(tmp_path, 'stock("finetune/glue.py")', 'config.data.path = "glue"', *lines)
        return [trial.learning_rate for trial in finetuning.check(config.load(file, flags)).sweeps["rte"].trials]

    own_grid = "config.sweep.learning_rates = (0.1, 0.2)"
    assert rates() == [5e-5, 4e-5, 3e-5, 2e-5]
    assert rates("config.learning_rate = 0.5") == rates(learning_rate="0.5") == [0.5]
    assert rates(own_grid, learning_rate="0.5") == [0.5]
    assert rates(own_grid, "config.learning_rate = 0.5") == [0.1, 0.2]


def test_a_sweep_reports_the_mean_and_spread_of_each_setting_over_its_seeds(arguments, trained, tmp_path, capsys):
    for seed, accuracy in enumerate((0.5, 0.9, 0.7)):
        trial = shutil.copytree(trained("classify"), tmp_path / "trials" / GOOD.replace("seed0", f"seed{seed}"))
        files.write_json(trial / "config.json", files.read_json(trial / "config.json") | {"seed": seed})
        files.write_json(trial / "results.json", {"dev": {"accuracy": accuracy}})
    assert cli.run(finetune.main, arguments("classify", tmp_path, **{"sweep.restarts": 3})) == 0
    assert "over 3 seeds has mean 0.7000 and standard deviation 0.2000" in capsys.readouterr().err
    spread = pytest.approx({"mean": 0.7, "std": 0.2, "min": 0.5, "max": 0.9})
    expected = {"rate0.01-batch16-epochs10": {"seeds": 3, "diverged": 0, "dev": {"accuracy": spread}}}
    assert files.read_json(tmp_path / "sweep.json")["over_seeds"] == expected


def test_a_sweep_of_the_first_release_keeps_the_grid_and_keys_that_it_began_with(tmp_path, caplog):
    own = ("config.learning_rate = 0.5", 'config.task.metric = "f1"', 'config.data.path = "glue"')
    file = config_file(tmp_path, 'stock("finetune/glue.py")', *own)

    def followed(**flags):
        plan = settings.as_the_first_release_began_it(
            finetuning.check(config.load(file, flags)), files.path(tmp_path / "run")
        )
        return [trial.learning_rate for trial in plan.sweeps["rte"].trials], plan.sweeps["rte"].spec.metric

    stored = {"fingerprints": {}, "format_version": 1}
    (tmp_path / "run/mnli/trials").mkdir(parents=True)
    files.write_json(tmp_path / "run/mnli/config.json", stored)
    assert followed() == ([0.5], "f1") and not caplog.text

    files.write_json(tmp_path / "run/mnli/config.json", stored | {"sweep": {"restarts": 1}})
    assert followed() == ([5e-5, 4e-5, 3e-5, 2e-5], "accuracy") and "earlier release" in caplog.text
    files.write_json(tmp_path / "run/mnli/config.json", stored)  # As that start rewrites it.
    assert followed() == ([5e-5, 4e-5, 3e-5, 2e-5], "accuracy")
    assert followed(learning_rate="0.5") == ([0.5], "accuracy")
