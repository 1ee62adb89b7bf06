"""A run with only `init` and its data: a fitted head, cross-validation, baselines, calibration, spans and a teacher."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import support

import bertjax
from bertjax import config, evaluate, finetune, predict, report
from bertjax.config import finetuning
from bertjax.errors import UserError
from bertjax.finetuning import preparation, run
from bertjax.interop import huggingface, loader
from bertjax.interop.bundle import Embedding
from bertjax.system import cli, files

FILLER = ["the", "cat", "sat", "on", "mats"]
WRONG = 10  # The row whose label is a slip.


def sentence(word, number):
    filler = [FILLER[int(digit)] for digit in np.base_repr(number, 5).zfill(5)]
    return " ".join([*filler[:3], word, *filler[3:]])


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def reviews(numbers, label=lambda word: word):
    words = {number: ("good", "bad")[number % 2] for number in numbers}
    return [{"text": sentence(word, number), "label": label(word)} for number, word in words.items()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    rows = reviews(range(60))
    rows[WRONG]["label"] = "bad"
    write(folder / "train.jsonl", rows)
    write(folder / "test.jsonl", reviews(range(100, 140)))
    return folder


@pytest.fixture(scope="module")
def command(models):
    def command(data, workdir, name="classify", **keys):
        flags = [
            f"--config.{key}={value}" for key, value in {"init": models / "bert", "data.path": data, **keys}.items()
        ]
        return cli.run(finetune.main, [f"--config=configs/finetune/{name}.py", f"--workdir={workdir}", *flags])

    return command


@pytest.fixture(scope="module")
def finished(command, data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    assert command(data, workdir) == 0
    return workdir


@pytest.fixture
def chosen(models, tmp_path):
    """The config that a run would record."""

    def chosen(data, name="classify", **keys):
        flags = {key: str(value) for key, value in {"init": models / "bert", "data.path": data, **keys}.items()}
        sweep, _ = preparation.prepare(finetuning.check(config.load(f"configs/finetune/{name}.py", flags)), tmp_path)
        return sweep.trials[0].recorded

    return chosen


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_every_row_is_trained_on_and_scored_by_a_model_that_never_saw_it(finished, capsys):
    stored, results = (files.read_json(finished / name) for name in ("config.json", "results.json"))
    assert (stored["folds"], stored["fit_head"], stored["head"]["mean_layer"]) == (3, True, True)
    assert len((finished / "trained_on.txt").read_text().split()) == 60
    found = lines(finished / "dev_predictions.jsonl")
    assert len(found) == 60 and found[WRONG]["label"] == "good"
    assert results["test"]["accuracy"] == 1 > results["dev"]["accuracy"] > 0.9
    assert cli.run(evaluate.main, [f"--model={finished}", "--resamples=0"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == results["dev"]["accuracy"]


def test_the_result_stands_beside_its_baselines_in_the_log_and_the_report(finished, command, data, tmp_path, capsys):
    baselines = files.read_json(finished / "results.json")["baselines"]
    assert list(baselines) == ["guess", "tf_idf", "frozen_model"] and baselines["guess"]["test"]["accuracy"] == 0.5
    assert baselines["tf_idf"]["test"]["accuracy"] == 1 > baselines["tf_idf"]["dev"]["accuracy"]
    assert command(data, finished) == 0
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "accuracy is 1.000 (95% interval 1.000 to 1.000), which is level with TF-IDF" in last_line

    assert lines(finished / "suspect_labels.jsonl")[0]["where"].endswith(f"line {WRONG + 1}")
    assert cli.run(report.main, [str(finished), f"--output={tmp_path}/a.html"]) == 0
    page = (tmp_path / "a.html").read_text()
    assert last_line in page and sentence("good", WRONG) in page.partition("Training labels that look wrong")[2]


def test_the_saved_model_gives_the_calibrated_probabilities_and_a_margin(finished, data):
    found = bertjax.load(finished).classify([row["text"] for row in lines(data / "test.jsonl")])
    for own, stored in zip(found, lines(finished / "test_predictions.jsonl"), strict=True):
        assert own["probabilities"] == pytest.approx(stored["probabilities"], abs=1e-5)
        assert own["margin"] == pytest.approx(abs(2 * own["probabilities"]["good"] - 1))
    assert files.read_json(finished / "results.json")["test"]["calibration_error"] < 0.15


@pytest.mark.slow
def test_transformers_and_onnx_give_our_probabilities(finished, tmp_path):
    import transformers

    texts, model = [sentence("good", 7), "bad", "who ? " * 9], bertjax.load(finished)
    ours = [result["probabilities"]["good"] for result in model.classify(texts)]
    theirs = transformers.pipeline("text-classification", str(finished / "model"), top_k=None)(texts, batch_size=3)
    assert [{one["label"]: one["score"] for one in each}["good"] for each in theirs] == pytest.approx(ours, abs=1e-4)
    model.save(tmp_path / "onnx", to="onnx")
    served = bertjax.load(tmp_path / "onnx").classify(texts)
    assert [result["probabilities"]["good"] for result in served] == pytest.approx(ours, abs=1e-4)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_choices_and_weights(finished, command, data, tmp_path, monkeypatch, capsys):
    train_without, folds = run._FineTuning._train_without, []

    def dying_once(self, place, fold, is_held):
        folds.append(fold)
        if folds == [0, 1]:
            raise UserError("Killed.")
        return train_without(self, place, fold, is_held)

    monkeypatch.setattr(run._FineTuning, "_train_without", dying_once)
    assert command(data, tmp_path) == 1 and command(data, tmp_path) == 0
    np.testing.assert_equal(support.weights(tmp_path), support.weights(finished))
    for lost in ("model", "results.json"):  # After the last step; and after the export.
        shutil.rmtree(tmp_path / lost) if lost == "model" else (tmp_path / lost).unlink()
        assert command(data, tmp_path) == 0
        np.testing.assert_equal(support.weights(tmp_path), support.weights(finished))
        for name in ("results.json", "best.json", "dev_predictions.jsonl", "suspect_labels.jsonl"):
            assert (tmp_path / name).read_text() == (finished / name).read_text()
    assert folds == [0, 1, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "is_tuned"), [(1.0, False), (0.01, True)])
def test_the_encoder_is_tuned_only_where_that_is_better(command, models, tmp_path, rate, is_tuned):
    """Where the two words have one vector, no head can tell them apart. A rate of 1 ruins any encoder."""
    model = bertjax.load(models / "bert")
    before = model.params["encoder"]["embeddings"]["word"] = model.params["encoder"]["embeddings"]["word"].copy()
    if is_tuned:
        before[model.tokenizer.pieces.index("good")] = before[model.tokenizer.pieces.index("bad")]
    model.save(tmp_path / "start")
    data = write(tmp_path / "a.jsonl", reviews(range(60)))
    keys = {"learning_rate": rate, "epochs": 60, "folds": 3, "fit_head": True, "keep_best": True, "baselines": False}
    assert command(data, tmp_path / "run", init=tmp_path / "start", **keys) == 0
    assert bool(files.read_json(tmp_path / "run/best.json")["step"]) == is_tuned
    after = loader.load(tmp_path / "run").params["encoder"]["embeddings"]["word"]
    assert np.array_equal(before, after) != is_tuned
    assert files.read_json(tmp_path / "run/results.json")["dev"]["accuracy"] > 0.9
    assert cli.run(report.main, [str(tmp_path / "run")]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "keys", "label", "metric"),
    [
        ("bert", {"data.labels": "score"}, {"good": 2020, "bad": 1980}, "pearson"),
        ("bert", {"task.multi_label": True}, {"good": ["a", "b"], "bad": ["c"]}, "f1"),
        ("modern", {}, {"good": "a", "bad": "b"}, "accuracy"),
        ("bert", {"head.freeze_encoder": True, "sweep.restarts": 2}, {"good": "a", "bad": "b"}, "accuracy"),
    ],
)
def test_scores_several_labels_and_other_networks_are_fitted_too(
    command, models, tmp_path, variant, keys, label, metric
):
    write(tmp_path / "data/train.jsonl", reviews(range(60), label.get))
    write(tmp_path / "data/test.jsonl", reviews(range(100, 140), label.get))
    assert command(tmp_path / "data", tmp_path / "run", init=models / variant, **keys) == 0
    results = files.read_json(tmp_path / "run/results.json")
    assert (
        min(results["dev"][metric], results["test"][metric], results["baselines"]["frozen_model"]["test"][metric]) > 0.9
    )
    assert results["test"].get("rmse", 0) < 8 and (tmp_path / "run/verdict.json").exists()


def test_the_choices_follow_the_data_and_the_model_and_what_the_user_sets_stands(chosen, data, models, tmp_path):
    def methods(*arguments, **keys):
        found = chosen(*arguments, **keys)
        return found["folds"], found["fit_head"], found["head"]["mean_layer"], found["keep_best"]

    many = write(tmp_path / "many/a.jsonl", reviews(range(2100)))
    assert methods(many) == (0, False, False, True)
    assert methods(data, epochs=2) == methods(data, learning_rate=0.1) == (0, False, False, False)
    assert methods(data, keep_best=False) == (0, True, True, False)
    assert methods(data, **{"head.pooling": "cls"}) == (3, True, False, True)
    for pooling in ("mean", "cls"):
        embedder = dataclasses.replace(loader.load(models / "bert"), embedding=Embedding(pooling))
        huggingface.save(embedder, tmp_path / pooling)
        assert methods(many, init=tmp_path / pooling) == (0, True, pooling == "mean", True)
    assert methods(data, "sst2", **{"data.text": "text", "data.labels": "", "max_length": 64}) == (
        0,
        False,
        False,
        False,
    )

    assert chosen(data)["class_weights"] == "0.9677,1.034"  # 31 against 29 is chance,
    uneven = write(tmp_path / "uneven/a.jsonl", reviews(range(100)) + reviews(range(100, 300, 2)))
    assert chosen(uneven)["class_weights"] == ""  # and 50 against 150 is not.


def test_a_second_stage_keeps_the_mean_layer_and_a_tagger_does_without_it(finished, data, toy, tmp_path):
    def start(name, path):
        flags = {"init": str(finished), "data.path": str(path)}
        return preparation.prepare(finetuning.check(config.load(f"configs/finetune/{name}.py", flags)), tmp_path)[1]

    again, tagger = start("classify", data), start("conll", toy / "conll")
    np.testing.assert_equal(again.start.model.params, loader.load(finished).params)
    assert (again.start.model.config.num_hidden_layers, tagger.start.model.config.num_hidden_layers) == (2, 1)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("classify", {"folds": 1}, "folds=1 leaves nothing"),
        ("classify", {"folds": 500}, "different training example"),
        ("classify", {"fit_head": True, "task.long_text": "windows"}, "fit_head=True does not go with"),
        ("classify", {"data.unlabelled": "a.txt"}, "needs a model to label it"),
        ("classify", {"teacher": "TEACHER"}, "has the labels bad, good"),
        ("classify", {"teacher": "TEACHER", "data.unlabelled": "absent.txt"}, "does not exist"),
        ("classify", {"teacher": "TEACHER", "data.unlabelled": "dev.jsonl"}, "no text that the labelled files lack"),
        ("conll", {"teacher": "TEACHER"}, "has no tagging head"),
        ("conll", {"folds": 3}, "folds is for classifying"),
        ("swag", {"teacher": "TEACHER"}, "is for classifiers, taggers and embedders"),
        ("swag", {"calibrate": True}, "calibrate=True is for"),
    ],
)
def test_a_method_that_cannot_be_used_is_refused_before_training(chosen, finished, toy, name, keys, message):
    with pytest.raises(UserError, match=message):
        chosen(toy / name, name, **{key: finished if value == "TEACHER" else value for key, value in keys.items()})


@pytest.mark.slow
def test_a_student_learns_from_texts_that_only_its_teacher_labelled(finished, command, models, tmp_path, capsys):
    """Its own labels are on texts without the words that matter."""
    write(
        tmp_path / "data/train.jsonl",
        [row | {"text": sentence("who", number)} for number, row in enumerate(reviews(range(8)))],
    )
    test = write(tmp_path / "data/test.jsonl", reviews(range(100, 140)))
    (tmp_path / "more.txt").write_text("".join(row["text"] + "\n\n" for row in reviews(range(130, 400))))
    keys = {"init": models / "modern", "teacher": finished, "data.unlabelled": tmp_path / "more.txt", "epochs": 10}
    assert command(test.parent, tmp_path / "run", learning_rate=0.003, **keys) == 0
    assert "260 unlabelled texts, after 10 repeats" in capsys.readouterr().err
    results = files.read_json(tmp_path / "run/results.json")
    assert results["test"]["accuracy"] == results["baselines"]["teacher"]["test"]["accuracy"] == 1
    (tmp_path / "more.txt").write_text("good cat\n")
    assert command(test.parent, tmp_path / "run", learning_rate=0.003, **keys) == 1
    assert "data.unlabelled has other contents" in capsys.readouterr().err


@pytest.mark.slow
def test_spans_inside_words_are_learned_taught_and_found_in_a_long_file(command, tmp_path, capsys):
    def marked(number):
        text = "\r\n".join(sentence("ann lee", number * 7 + line) for line in range(12))
        ends = [index + 3 for index in range(len(text)) if text.startswith("mats", index)]
        return {"text": text, "label": [[end, end + 1, "PLURAL"] for end in ends]}

    data = write(tmp_path / "a.jsonl", map(marked, range(60)))
    assert command(data, tmp_path / "run", "conll", learning_rate=0.01, epochs=10) == 0
    assert "task.unit=pieces" in capsys.readouterr().err
    results = files.read_json(tmp_path / "run/results.json")
    assert results["dev"]["f1"] == results["baselines"]["tf_idf"]["dev"]["f1"] == 1
    assert cli.run(report.main, [str(tmp_path / "run")]) == 0
    assert (
        cli.run(evaluate.main, [f"--model={tmp_path}/run", f"--data={write(tmp_path / 'b.jsonl', [marked(90)])}"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["f1"] == 1

    unlabelled = write(tmp_path / "more.jsonl", [{"text": marked(number)["text"]} for number in range(100, 160)])
    keys = {"teacher": tmp_path / "run", "data.unlabelled": unlabelled, "learning_rate": 0.01, "epochs": 10}
    few = write(tmp_path / "few.jsonl", map(marked, range(200, 204)))
    assert command(few, tmp_path / "student", "conll", baselines=False, **keys) == 0
    (tmp_path / "long.txt").write_bytes(marked(99)["text"].encode())
    capsys.readouterr()
    assert (
        cli.run(predict.main, [f"--model={tmp_path}/student", f"--input={tmp_path}/long.txt", "--format=document"]) == 0
    )
    found = json.loads(capsys.readouterr().out)["entities"]
    assert [[one["start"], one["end"], one["type"]] for one in found] == marked(99)["label"]
    assert all(0.5 < one["probability"] <= 1 for one in found)
