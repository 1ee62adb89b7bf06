"""What a run works out when the config leaves it unset, and what it says of a model that is of no use."""

import dataclasses
import json
import logging
import shutil

import numpy as np
import pytest

import bertjax
from bertjax import config, evaluate, finetune
from bertjax.config import finetuning
from bertjax.finetuning import preparation, scoring, unset_keys
from bertjax.interop import loader
from bertjax.system import cli, files
from bertjax.tasks import TASKS
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import Text

AMHARIC = ["ፊልሙ በጣም ጥሩ ነው", "ፊልሙ በጣም መጥፎ ነው"]
FILLER = ["the", "cat", "sat", "on", "mats"]


def write_rows(file, labelled):
    """A distinct text for each (word, label), with that word in it."""
    rows = []
    for number, (word, label) in enumerate(labelled):
        filler = [FILLER[int(digit)] for digit in np.base_repr(number, 5).zfill(4)]
        rows.append(json.dumps({"text": " ".join([*filler[:2], word, *filler[2:]]), "label": label}) + "\n")
    file.write_text("".join(rows))
    return file


@pytest.fixture
def command(models, tmp_path, capsys):
    """Runs classify.py with only these keys set, and returns its exit code and its log."""

    def command(data, workdir="run", **keys):
        flags = [
            f"--config.{key}={value}" for key, value in {"init": models / "bert", "data.path": data, **keys}.items()
        ]
        code = cli.run(
            finetune.main, ["--config=configs/finetune/classify.py", f"--workdir={tmp_path / workdir}", *flags]
        )
        return code, capsys.readouterr().err

    return command


@pytest.fixture
def prepared(models, tmp_path):
    """A config's first trial and its inputs, just before training."""

    def prepared(data, name="classify", **keys):
        flags = {key: str(value) for key, value in {"init": models / "bert", "data.path": data, **keys}.items()}
        sweep, inputs = preparation.prepare(
            finetuning.check(config.load(f"configs/finetune/{name}.py", flags)), tmp_path
        )
        return sweep.trials[0], inputs

    return prepared


def test_text_that_the_vocabulary_cannot_spell_is_refused_before_training(command, tmp_path):
    rows = "".join(f"{AMHARIC[number % 2]} {'ጥ' * number},{number % 2}\n" for number in range(20))
    (tmp_path / "a.csv").write_text("text,label\n" + rows)
    code, log = command(tmp_path / "a.csv", max_length=32)
    assert code == 1 and "[UNK]" in log and "multilingual" in log and not (tmp_path / "run/checkpoints").exists()


@pytest.mark.parametrize("name", ["classify", pytest.param("conll", marks=pytest.mark.slow)])
def test_predict_counts_the_texts_that_the_model_cannot_read(trained, caplog, monkeypatch, name):
    model = bertjax.load(trained(name))
    monkeypatch.setattr(logging.getLogger("bertjax"), "handlers", [caplog.handler])  # A command replaces them.
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", False)
    caplog.clear()
    model.predict(["the good cat"])
    assert "[UNK]" not in caplog.text
    model.predict(["the good cat", *AMHARIC])
    assert "2 of 3 text(s) are mostly [UNK]" in caplog.text


def test_few_rows_and_a_rare_class_are_learned_with_no_flag_and_no_warning(command, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [("bad", "spam")] * 5 + [("good", "ham")] * 95)
    code, log = command(data)
    assert code == 0 and "warning" not in log, log
    assert files.read_json(tmp_path / "run/results.json")["dev"]["recall"] == 1
    stored = files.read_json(tmp_path / "run/config.json")
    assert (stored["learning_rate"], stored["epochs"], stored["max_length"]) == (1e-3, 10, 64)
    assert stored["class_weights"] == "0.5263,10" and "epochs=10.0: 3 epochs of 100 examples" in log
    assert files.read_json(tmp_path / "run/model/tokenizer_config.json")["model_max_length"] == 64

    with pytest.MonkeyPatch.context() as later_release:
        later_release.setattr(unset_keys, "_EPOCHS_AFTER_FITTING", 7)
        assert "already finished" in command(data)[1]


@pytest.mark.slow
def test_a_model_that_learned_nothing_is_a_failure_unless_its_run_was_cut_short(command, trained, toy, tmp_path):
    keys = {"max_length": 32, "batch_size": 16, "learning_rate": 1e-9}
    for _ in ("trained", "finished"):
        code, log = command(toy / "classify", **keys)
        assert code == 1 and "has learned nothing" in log and "--config.learning_rate=0.001" in log
    assert loader.load(tmp_path / "run").task
    code, log = command(toy / "classify", "short", steps=2, **keys)
    assert code == 0 and "warning: The model has learned nothing" in log


@pytest.mark.parametrize(("right", "total", "expected"), [(52, 100, "has learned nothing"), (60, 100, "beats a guess")])
def test_a_gain_within_the_luck_of_the_dev_set_is_no_gain(right, total, expected):
    cases = [Text(str(number), label="ab"[number % 2]) for number in range(total)]
    data = Splits({"train": cases, "dev": list(cases)}, ("a", "b"))
    assert expected in scoring.judge(TASKS["classification"], data, {"accuracy": right / total}).sentence


@pytest.mark.slow
def test_scores_on_any_scale_are_learned_and_come_back_on_it(command, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [("good", 2020), ("bad", 1980)] * 50)
    keys = {"data.labels": "score", "max_length": 32, "batch_size": 16, "learning_rate": 0.005, "epochs": 10}
    assert command(data, **keys)[0] == 0
    inputs, expected = ["the cat good sat on", "the cat bad sat on"], pytest.approx([2020, 1980], abs=5)
    assert [result["score"] for result in bertjax.load(tmp_path / "run").classify(inputs)] == expected
    results = files.read_json(tmp_path / "run/results.json")["dev"]
    assert results["mae"] <= results["rmse"] < 5

    (tmp_path / "run/results.json").unlink()
    assert command(data, **keys)[0] == 0
    assert files.read_json(tmp_path / "run/results.json")["dev"]["rmse"] == pytest.approx(results["rmse"], abs=0.01)
    second_stage = keys | {"init": tmp_path / "run", "learning_rate": 0}
    assert command(data, "second", **second_stage)[0] == 0
    shutil.rmtree(tmp_path / "run/model")
    for unfinished_or_kept in ("run", "second"):
        assert [result["score"] for result in bertjax.load(tmp_path / unfinished_or_kept).classify(inputs)] == expected


@pytest.mark.parametrize(("width", "expected"), [(128, 3e-4), (256, 1e-4), (384, 6e-5), (768, 2e-5), (1024, 1e-5)])
def test_the_rate_follows_the_models_width(prepared, toy, width, expected):
    _, inputs = prepared(toy / "classify")
    start = dataclasses.replace(
        inputs.start.model, config=dataclasses.replace(inputs.start.model.config, hidden_size=width)
    )
    assert unset_keys.suitable_rate(inputs.spec, start) == expected


def test_what_the_user_sets_stands_and_glue_keeps_the_papers_values(prepared, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [("bad", 1)] * 5 + [("good", 0)] * 95)
    trial, inputs = prepared(data, keep_best=True)
    assert inputs.class_weights and inputs.spec.metric == trial.recorded["task"]["metric"] == "macro_f1"
    trial, inputs = prepared(data, learning_rate=0.5, epochs=2, max_length=20, class_weights="")
    assert (trial.learning_rate, trial.epochs, inputs.spec.settings.max_length) == (0.5, 2, 20)
    assert not inputs.class_weights

    trial, inputs = prepared(data, "sst2", **{"data.text": "text", "max_length": 64})
    assert (trial.learning_rate, trial.epochs, inputs.class_weights) == (2e-5, 3, ())
    assert inputs.spec.score_overlap and not inputs.spec.standardize_scores


def test_rare_labels_among_several_weigh_more(prepared, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [("bad", ["rare"])] * 10 + [("good", ["common"])] * 90)
    assert prepared(data, **{"task.multi_label": True})[1].class_weights == (1, 3)


def test_a_second_stage_keeps_the_pooling_that_its_head_was_trained_with(prepared, trained, toy, tmp_path):
    model = bertjax.load(trained("classify"))
    model.bundle.task.settings["pooling"] = "mean"
    model.save(tmp_path / "first")
    assert prepared(toy / "classify", init=tmp_path / "first")[1].spec.head.pooling == "mean"


def test_what_was_trained_on_is_not_scored_in_any_file(trained, toy, tmp_path, capsys):
    def evaluated(lines):
        (tmp_path / "copy.jsonl").write_text("".join(lines))
        assert cli.run(evaluate.main, [f"--model={workdir}", f"--data={tmp_path}/copy.jsonl", "--resamples=0"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    workdir = shutil.copytree(trained("classify"), tmp_path / "run")
    stored = files.read_json(workdir / "config.json")
    files.write_json(workdir / "config.json", stored | {"data": stored["data"] | {"path": "moved"}})
    capsys.readouterr()
    train = (toy / "classify/train.jsonl").read_text().splitlines(keepends=True)
    assert "so these scores are too high" in evaluated(train)[1]
    result, _ = evaluated([*train, '{"text": "good good", "label": "négatif"}\n'])
    assert (result["examples"], result["left_out"], result["accuracy"]) == (1, 101, 0)


def test_rows_that_repeat_training_rows_are_predicted_and_not_scored(trained, arguments, toy, tmp_path):
    data, workdir = shutil.copytree(toy / "classify", tmp_path / "data"), tmp_path / "run"
    shutil.copytree(trained("classify"), workdir)
    (data / "test.jsonl").write_text((data / "train.jsonl").read_text() + '{"text": "good good", "label": "négatif"}\n')
    assert cli.run(finetune.main, arguments("classify", workdir, **{"data.path": data})) == 0
    assert files.read_json(workdir / "results.json")["test"]["accuracy"] == 0
    assert len((workdir / "test_predictions.jsonl").read_text().splitlines()) == 102
