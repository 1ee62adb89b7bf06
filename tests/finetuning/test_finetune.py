"""The command, on toy tasks and four simulated devices."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import bertjax
from bertjax import finetune, predict, tasks
from bertjax.interop import loader, tensors
from bertjax.system import cli
from bertjax.text.examples import lay_out_encodings

slow = pytest.mark.slow
METRICS = {"classify": "accuracy", "stsb": "pearson", "squad2": "f1", "swag": "accuracy", "conll": "f1"}
CLASSES = {"classify": "SequenceClassification", "stsb": "SequenceClassification", "squad2": "QuestionAnswering"}
CLASSES |= {"swag": "MultipleChoice", "conll": "TokenClassification"}


def read(file):
    text = file.read_text()
    return [json.loads(line) for line in text.splitlines()] if file.suffix == ".jsonl" else json.loads(text)


def assert_same_weights(first, second):
    first, second = (tensors.flatten(loader.load(workdir).params) for workdir in (first, second))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("variant", ["bert", pytest.param("modern", marks=slow), pytest.param("causal", marks=slow)])
@pytest.mark.parametrize(
    "name", ["classify", "squad2", "conll", *(pytest.param(name, marks=slow) for name in ("swag", "stsb"))]
)
def test_every_head_learns_its_task(trained, name, variant):
    results = read(trained(name, variant) / "results.json")
    assert list(results) == ["dev"] and results["dev"][METRICS[name]] > 0.9


@slow
@pytest.mark.parametrize("variant", ["bert", "modern"])
@pytest.mark.parametrize("name", CLASSES)
def test_a_fine_tuned_model_gives_the_same_logits_in_transformers(trained, name, variant):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder = trained(name, variant) / "model"
    peer, loading = getattr(transformers, f"AutoModelFor{CLASSES[name]}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    model = bertjax.load(folder)
    if model.bundle.task.labels:
        assert tuple(peer.config.id2label.values()) == model.bundle.task.labels

    pairs = [("the cat", "good mats"), ("who?", "Ann Lee sat on the bad mat")]
    inputs = [lay_out_encodings(model.tokenizer.template, [*map(model.tokenizer.encode, pair)]) for pair in pairs]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for pair, ours in zip(
        pairs,
        model.network.task_logits(tasks.of_model(model.bundle).head(model.bundle.task.labels), inputs),
        strict=True,
    ):
        encoded = {
            key: value[None] if name == "swag" else value
            for key, value in tokenizer(*pair, return_tensors="pt").items()
        }
        with torch.no_grad():
            out = peer.eval()(**encoded)
        theirs = torch.stack([out.start_logits, out.end_logits], -1) if name == "squad2" else out.logits
        np.testing.assert_allclose(ours, theirs[0], atol=1e-4)


def test_predict_repeats_the_runs_predictions_in_order(trained, toy, tmp_path):
    workdir = trained("classify")
    command = [
        "--model",
        str(workdir),
        "--input",
        str(toy / "classify/dev.jsonl"),
        "--output",
        str(tmp_path / "o.jsonl"),
    ]
    assert cli.run(predict.main, command) == 0
    found, expected = read(tmp_path / "o.jsonl"), read(workdir / "dev_predictions.jsonl")
    assert [line["label"] for line in found] == [row["label"] for row in read(toy / "classify/dev.jsonl")]
    assert [line["probabilities"] for line in found] == [pytest.approx(e["probabilities"], rel=1e-3) for e in expected]
    assert len(read(workdir / "test_predictions.jsonl")) == 5


def test_spans_are_written_as_the_original_writes_them(trained):
    workdir = trained("squad2")
    answers, nbest, odds = (
        read(workdir / f"{name}.json") for name in ("predictions", "nbest_predictions", "null_odds")
    )
    assert list(answers) == list(nbest) == list(odds) == [f"q{index}" for index in range(37)]
    assert {"text", "probability", "start_logit", "end_logit"} <= nbest["q1"][0].keys()
    model = bertjax.load(workdir)
    threshold = model.bundle.task.settings["null_threshold"]
    assert threshold and all((answers[id_] == "") == (odds[id_] > threshold) for id_ in answers)
    context = "the cat sat on mats " * 20 + "Ann  Lee sat"
    found, nothing = model.answer([("Who?", context), ("Who?", "the cat sat")])
    assert (found["answer"], found["start"], found["end"], nothing["answer"]) == ("Ann  Lee", 400, 408, "")
    assert model.answer([("Who?", "the cat sat")], null_threshold=1e9)[0]["answer"]


def test_tags_come_back_as_slices_of_text_of_any_length(trained):
    text = "the mats sat  Ann\tLée on " * 12
    found, empty, split = bertjax.load(trained("conll")).tag([text, "", {"words": ["on", "Ann", "Lee", "sat"]}])
    assert [entity["start"] for entity in found["entities"]] == list(range(14, len(text), 25))
    assert 0.5 < found["entities"][0].pop("probability") <= 1
    assert found["entities"][0] == {"type": "PER", "text": "Ann\tLée", "start": 14, "end": 21}
    assert empty == {"entities": [], "margin": 1} and split["tags"] == ["O", "B-PER", "I-PER", "O"]


@pytest.mark.slow
def test_any_number_of_choices_can_be_offered(trained):
    offers = [["the bad cat", "the good cat"], ["on bad mats"] * 3 + ["on good mats", "sat bad on"]]
    found = bertjax.load(trained("swag")).choose([{"text": "the cat sat", "choices": choices} for choices in offers])
    assert [(result["label"], len(result["probabilities"])) for result in found] == [(1, 2), (3, 5)]


def test_a_head_is_never_used_for_another_task(trained, models):
    classifier = bertjax.load(trained("classify"))
    with pytest.raises(bertjax.UserError, match="no tagging head"):
        classifier.tag(["the cat"])
    with pytest.raises(bertjax.UserError, match="Model 2 has no classification head"):
        classifier.classify(["the cat"], ensemble=[bertjax.load(trained("swag"))])
    with pytest.raises(bertjax.UserError, match="classifier weights"):
        bertjax.load(models / "bert").classify(["the cat"])


def test_a_rerun_is_finished_even_if_the_data_moved_and_another_run_is_refused(
    trained, arguments, toy, tmp_path, capsys
):
    workdir, moved = trained("classify"), shutil.copytree(toy / "classify", tmp_path / "moved")
    assert cli.run(finetune.main, arguments("classify", workdir, **{"data.path": moved})) == 0
    assert "already finished" in capsys.readouterr().err
    with (moved / "train.jsonl").open("a") as file:
        file.write('{"text": "good", "label": "positive"}')
    assert cli.run(finetune.main, arguments("classify", workdir, epochs=2, **{"data.path": moved})) == 1
    error = capsys.readouterr().err
    assert "epochs was 10" in error and "data.path has other contents" in error


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_length": 65}, "max_length=65 is longer than model.max_position_embeddings=64"),
        ({"data.path": ""}, "--config.data.path=FOLDER"),
        ({"head.features": "top"}, "head.features='top' is not one of"),
        ({"sweep.learning_rates": "fast"}, "sweep.learning_rates"),
        ({"sweep.restarts": 2, "task.metric": "spearman"}, "task.metric='spearman'"),
        ({"optimizer.name": "sgd"}, "optimizer.name='sgd'"),
        ({"epochs": 0}, "epochs=0.0 is too few"),
    ],
)
def test_bad_settings_are_refused_before_training(arguments, tmp_path, capsys, keys, message):
    assert cli.run(finetune.main, arguments("classify", tmp_path, **keys)) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


@slow
def test_devices_hosts_accumulation_and_a_resume_change_nothing(arguments, tmp_path):
    def command(workdir, **keys):
        return arguments("swag", tmp_path / workdir, epochs=1, learning_rate=1e-3, **keys)

    def spawn(devices, *words):
        environment = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
        return subprocess.Popen([sys.executable, "-m", "bertjax.finetune", *words], env=environment)

    assert spawn(1, *command("one", checkpoint_every=3, keep_checkpoints=5)).wait() == 0

    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", "2", "--process-id"]
    processes = [spawn(1, *command("hosts"), *cluster, str(index)) for index in range(2)]
    assert [process.wait() for process in processes] == [0, 0]

    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "one/config.json", tmp_path / "resumed")
    shutil.copytree(tmp_path / "one/checkpoints/3", tmp_path / "resumed/checkpoints/3")
    assert cli.run(finetune.main, command("resumed", accumulation=2, **{"mesh.model": 2})) == 0
    assert read(tmp_path / "resumed/starts.jsonl")[0]["step"] == 3

    expected = [line["probabilities"] for line in read(tmp_path / "one/dev_predictions.jsonl")]
    for other in (tmp_path / "hosts", tmp_path / "resumed"):
        assert_same_weights(tmp_path / "one", other)
        np.testing.assert_allclose(
            [line["probabilities"] for line in read(other / "dev_predictions.jsonl")], expected, atol=1e-4
        )


@slow
def test_a_second_stage_keeps_the_head_only_for_the_same_task(trained, arguments, tmp_path):
    first = trained("squad2")
    assert cli.run(finetune.main, arguments("squad2", tmp_path / "a", init=first, steps=1, learning_rate=0)) == 0
    assert_same_weights(first, tmp_path / "a")
    keys = {"init": trained("classify"), "steps": 1, "learning_rate": 0, "data.labels": "positive,négatif"}
    assert cli.run(finetune.main, arguments("classify", tmp_path / "b", **keys)) == 0
    before, after = (loader.load(workdir).params["classifier"] for workdir in (keys["init"], tmp_path / "b"))
    np.testing.assert_equal(after, {name: values[..., ::-1] for name, values in before.items()})
    keys["data.labels"] = "positive,négatif,other"
    assert cli.run(finetune.main, arguments("classify", tmp_path / "c", **keys)) == 0
    assert not loader.load(tmp_path / "c").params["classifier"]["bias"].any()


@slow
def test_the_feature_based_approach_trains_only_what_is_above_the_encoder(arguments, models, toy, tmp_path):
    keys = {"data.path": toy / "conll", "head.bilstm_size": 64, "head.features": "sum_all", "epochs": 20}
    assert cli.run(finetune.main, arguments("conll_features", tmp_path, **keys)) == 0
    model = bertjax.load(tmp_path)
    np.testing.assert_equal(model.params["encoder"], loader.load(models / "bert").params["encoder"])
    assert model.tag(["the Ann Lee sat"])[0]["entities"][0]["text"] == "Ann Lee"


@slow
def test_the_glue_protocol_keeps_each_tasks_best_run(arguments, toy, tmp_path):
    shutil.copytree(toy / "stsb", tmp_path / "glue/STS-B")
    keys = {"data.path": tmp_path / "glue", "sweep.glue_tasks": "stsb", "sweep.learning_rates": "1e-9,0.01"}
    workdir = tmp_path / "run"
    assert cli.run(finetune.main, arguments("glue", workdir, **keys, **{"sweep.restarts": 2})) == 0
    sweep = read(workdir / "stsb/sweep.json")
    scores = {name: results["dev"]["spearman"] for name, results in sweep["trials"].items()}
    best = read(workdir / "results.json")["stsb"]["dev"]["spearman"]
    assert len(set(scores.values())) > 2 and sweep["best"].startswith("rate0.01-") and best == max(scores.values())
    assert_same_weights(workdir / "stsb", workdir / "stsb/trials" / sweep["best"])
    assert f"| {100 * best:.1f} | {100 * best:.1f} |" in (workdir / "glue.md").read_text()
    header, *lines = (line.split("\t") for line in (workdir / "submission/STS-B.tsv").read_text().splitlines())
    assert header == ["index", "prediction"] and [row[0] for row in lines] == list("01234") and lines[1][1] == "0.000"
