"""`keep_best`, `class_weights`, `layer_decay`, `task.multi_label` and `task.long_text`, from a file to an export."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import bertjax
from bertjax import finetune, predict
from bertjax.errors import UserError
from bertjax.finetuning import unset_keys
from bertjax.finetuning.keep_best import BestWeights
from bertjax.interop import loader, tensors
from bertjax.system import cli, files
from bertjax.tasks import windows

slow = pytest.mark.slow
ALL_OPTIONS = {"task.multi_label": True, "task.long_text": "windows", "class_weights": "balanced", "keep_best": True}
ALL_OPTIONS |= {"layer_decay": 0.9, "max_length": 16, "learning_rate": 0.004, "epochs": 16}
LONG = "the cat sat on " * 8 + "ann"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def mentions(tmp_path_factory):
    """Texts of up to four windows, labelled with which of two words they hold."""
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("mentions")
    for split, count in (("train", 160), ("dev", 40)):
        rows = ["text,label"]
        for _ in range(count):
            words = generator.choice(["the", "cat", "sat", "on"], generator.integers(2, 44)).tolist()
            present = [word for word in ("ann", "good") if generator.random() < 0.4]
            for word in present:
                words.insert(generator.integers(len(words) + 1), word)
            rows.append(f"{' '.join(words)},{';'.join(present)}")
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")
    return folder


@pytest.fixture(scope="module")
def spotter(arguments, mentions, tmp_path_factory):
    """The workdir of a run with every option."""
    workdir = tmp_path_factory.mktemp("spotter")
    assert cli.run(finetune.main, arguments("classify", workdir, **ALL_OPTIONS, **{"data.path": mentions})) == 0
    return workdir


def test_a_run_with_every_option_learns_keeps_its_best_epoch_and_predicts_alike_when_loaded(spotter, mentions, caplog):
    scores = {line["step"]: line["f1"] for line in lines(spotter / "metrics.jsonl") if line["split"] == "eval"}
    kept = files.read_json(spotter / "best.json")
    assert list(scores) == list(range(10, 161, 10)) and kept["step"] == max(scores, key=scores.get) < 160
    assert files.read_json(spotter / "results.json")["dev"]["f1"] == kept["score"] > 0.95
    assert files.read_json(spotter / "model/config.json")["problem_type"] == "multi_label_classification"

    model = bertjax.load(spotter)
    texts = [line.split(",")[0] for line in (mentions / "dev.csv").read_text().splitlines()[1:]]
    *found, late, endless, _ = model.classify([*texts, LONG, "cat " * 400, ("the cat", "good")])
    for ours, expected in zip(found, lines(spotter / "dev_predictions.jsonl"), strict=True):
        assert ours == expected | {"probabilities": pytest.approx(expected["probabilities"], abs=1e-4)}
    assert (late["labels"], late["windows"]) == (["ann"], 3)
    assert (endless["windows"], endless["truncated"]) == (32, 400 - 31 * 12 - 14)
    assert "1 of 43 input texts (2.3%) are truncated" in caplog.text and "Input 43 is a pair" in caplog.text


def test_a_model_of_pairs_says_so_when_it_is_given_single_texts(trained, caplog, monkeypatch):
    model = bertjax.load(trained("classify"))
    monkeypatch.setattr(logging.getLogger("bertjax"), "handlers", [caplog.handler])  # A command replaces them.
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", False)
    settings = model.bundle.task.settings
    assert settings["takes_pairs"] is False and settings["columns"]["text"] == "text"
    settings["takes_pairs"] = True
    model.classify([("the cat", "good"), "good", "bad"])
    assert caplog.text.count("was trained on pairs") == 1 and "Input 2 is a single text" in caplog.text


def test_a_model_of_single_texts_reads_no_second_column(trained, tmp_path):
    for name, content in {"one": "text\nthe cat\n", "two": "text,text_pair\nthe cat,good\n"}.items():
        (tmp_path / f"{name}.csv").write_text(content)
        flags = [f"--input={tmp_path}/{name}.csv", f"--output={tmp_path}/{name}.jsonl"]
        assert cli.run(predict.main, [f"--model={trained('classify')}", *flags]) == 0
    assert lines(tmp_path / "two.jsonl") == lines(tmp_path / "one.jsonl")


def test_the_best_step_outlives_its_process_but_not_a_fresh_start(tmp_path, caplog):
    def consider(best, step, score):
        best.consider(step, {"layer": {"bias": jax.device_put(np.full(2, step, np.float32))}}, {"eval": {"f1": score}})

    def begun(done):
        best = BestWeights(files.path(tmp_path), "f1")
        best.begin(done, first_evaluation=10)
        return best

    first = begun(0)
    for step, score in ((10, 0.2), (20, 0.7), (30, float("nan"))):
        consider(first, step, score)
    resumed = begun(10)
    for step, score in ((20, 0.7), (30, 0.7), (40, 0.5)):
        consider(resumed, step, score)
    record, params = resumed.finish()
    assert record == (20, "f1", 0.7) and params["layer"]["bias"].tolist() == [20, 20]

    (tmp_path / "best.safetensors").write_bytes(b"half")
    with pytest.raises(UserError, match="damaged"):
        begun(10)
    with pytest.raises(UserError, match="is gone"):
        begun(0).finish()
    begun(10)
    assert "only among the steps after 10" in caplog.text


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("1,2.5,3", (1, 2.5, 3)),
        ("a:b:4, spam=2", (1, 2, 4)),
        ("1,2", "2 number"),
        ("spam:0", "not a number above 0"),
        ("balance", "takes balanced"),
        ("eggs:2", "not one of the classes"),
        ("spam:2,spam:3", "twice"),
        ("spam:2,3", "some weights only"),
    ],
)
def test_given_weights_are_read_by_name_or_in_order(written, expected):
    labels = ("ham", "spam", "a:b")
    if isinstance(expected, tuple):
        assert unset_keys.parse_class_weights(written, labels) == expected
        return
    with pytest.raises(UserError, match=expected):
        unset_keys.parse_class_weights(written, labels)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("conll", {"task.multi_label": True}, "means nothing to task.kind=tagging"),
        ("squad2", {"task.long_text": "truncate"}, "means nothing to task.kind=span"),
        ("swag", {"task.long_text": "windows"}, "means nothing to task.kind=choice"),
        ("swag", {"class_weights": "balanced"}, "only for classifying"),
        ("stsb", {"class_weights": "balanced"}, "only for classifying"),
        ("classify", {"task.n_best": 5}, "means nothing to task.kind=classification"),
        ("classify", {"task.max_windows": 4}, "without task.long_text=windows"),
        ("classify", {"task.label_threshold": 0.3}, "without task.multi_label=True"),
        ("classify", {"task.long_text": "head"}, "not one of truncate, windows"),
        ("classify", {"layer_decay": 0}, "above 0 and at most 1"),
        ("classify", {"layer_decay": 0.9, "head.freeze_encoder": True}, "do not learn at all"),
        ("classify", {"keep_best": True, "task.metric": "spearman"}, "not one of this task's"),
    ],
)
def test_a_key_that_cannot_be_used_is_refused(arguments, tmp_path, capsys, name, keys, message):
    assert cli.run(finetune.main, arguments(name, tmp_path, **keys)) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


def test_the_steps_that_keep_best_chose_among_are_part_of_the_run(spotter, arguments, mentions, capsys):
    keys = ALL_OPTIONS | {"data.path": mentions, "eval_every": 7}
    assert cli.run(finetune.main, arguments("classify", spotter, **keys)) == 1
    assert "eval_every under keep_best was 0 and is now 7" in capsys.readouterr().err


_KILLED_NEAR_THE_END = """
import itertools, os, signal, sys
from bertjax import finetune, predict
from bertjax.finetuning.scoring import Scorer

evaluate, calls = Scorer.evaluate, itertools.count(1)
Scorer.evaluate = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 15 else evaluate(*given)
finetune.main(sys.argv[1:])
"""


@slow
def test_keep_best_survives_a_kill_and_the_loss_of_the_model(spotter, arguments, mentions, tmp_path, capsys):
    command = arguments("classify", tmp_path, **ALL_OPTIONS, **{"data.path": mentions}, checkpoint_every=5)
    killed = subprocess.run([sys.executable, "-c", _KILLED_NEAR_THE_END, *command])
    assert killed.returncode == -signal.SIGKILL
    for _ in ("resumed", "rebuilt"):
        assert cli.run(finetune.main, command) == 0
        resumed_at = int(capsys.readouterr().err.partition("Resuming from step ")[2].partition(".")[0])
        assert files.read_json(tmp_path / "best.json")["step"] <= resumed_at
        np.testing.assert_equal(loader.load(tmp_path).params, loader.load(spotter).params)
        assert lines(tmp_path / "dev_predictions.jsonl") == lines(spotter / "dev_predictions.jsonl")
        shutil.rmtree(tmp_path / "model")


@slow
def test_devices_and_accumulation_never_part_a_texts_windows(arguments, mentions, tmp_path):
    keys = ALL_OPTIONS | {"data.path": mentions, "epochs": 1, "learning_rate": 1e-3}
    one_device = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=1"}
    command = [sys.executable, "-m", "bertjax.finetune", *arguments("classify", tmp_path / "one", **keys)]
    subprocess.run(command, env=one_device, check=True)
    assert cli.run(finetune.main, arguments("classify", tmp_path / "four", **keys, accumulation=2)) == 0
    one, four = (tensors.flatten(loader.load(tmp_path / name).params) for name in ("one", "four"))
    for name in one:
        np.testing.assert_allclose(one[name], four[name], atol=2e-4, err_msg=name)


@slow
def test_transformers_and_onnx_give_the_same_probabilities_by_the_manuals_recipe(spotter, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = bertjax.load(spotter)
    short, long = model.classify(["good cat", LONG])

    by_pipeline = transformers.pipeline("text-classification", str(spotter / "model"), top_k=None)(["good cat"])[0]
    assert {one["label"]: one["score"] for one in by_pipeline} == pytest.approx(short["probabilities"], abs=1e-4)

    settings = files.read_json(spotter / "model/config.json")["bertjax"]["task"]["settings"]
    overlap = settings["max_length"] - 2 - settings["doc_stride"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(spotter / "model")
    options = {"truncation": True, "padding": True, "return_overflowing_tokens": True, "return_tensors": "pt"}
    batch = tokenizer(LONG, max_length=settings["max_length"], stride=overlap, **options)
    del batch["overflow_to_sample_mapping"]
    with torch.no_grad():
        by_torch = transformers.AutoModelForSequenceClassification.from_pretrained(spotter / "model")(**batch).logits

    model.save(tmp_path / "onnx", to="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/onnx/model.onnx")
    (by_onnx,) = session.run(None, {name: values.numpy() for name, values in batch.items()})
    for logits in (by_torch.numpy(), by_onnx):
        probabilities = 1 / (1 + np.exp(-windows.pool(logits, are_scores=False)))
        np.testing.assert_allclose(probabilities, list(long["probabilities"].values()), atol=1e-4)
