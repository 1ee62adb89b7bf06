import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import sklearn.metrics

import bertjax
from bertjax import finetune, report
from bertjax.errors import UserError
from bertjax.evaluating import labelled
from bertjax.interop import huggingface
from bertjax.interop.bundle import SavedTask
from bertjax.system import cli
from bertjax.tasks.classification import Classification
from bertjax.tasks.task import Text

WORDS = "the cat sat on mat hello".split()
TEXTS = [f"{first} {second}" for first in WORDS for second in WORDS]


@pytest.fixture(scope="module")
def released(make, tmp_path_factory):
    """A classifier from elsewhere, which records nothing about its data. Its bias splits the texts in two."""
    bundle = make(("pooler", "classifier"), SavedTask("classification", ("NEGATIVE", "POSITIVE")))
    chances = np.array([list(result["probabilities"].values()) for result in bertjax.Model(bundle).classify(TEXTS)])
    bundle.params["classifier"]["bias"] -= np.log(chances).mean(axis=0).astype(np.float32)
    folder = tmp_path_factory.mktemp("released") / "model"
    huggingface.save(bundle, folder)
    return folder


def test_a_released_model_is_scored_on_a_file_with_its_own_names(released, evaluate, tmp_path):
    gold = [index % 3 % 2 for index in range(len(TEXTS))]
    rows = [f"{text};{label}\n" for text, label in zip(TEXTS, gold, strict=True)]
    (tmp_path / "a.csv").write_text("Review;Stars\n" + "".join(rows))
    result, log = evaluate(released, "--data", tmp_path / "a.csv", "--text=review", "--config.data.label=stars")

    predicted = [int(found["label"] == "POSITIVE") for found in bertjax.load(released).classify(TEXTS)]
    assert 0 < sum(predicted) < len(TEXTS) == result["examples"]
    assert result["f1"] == pytest.approx(sklearn.metrics.f1_score(gold, predicted))
    counts = sklearn.metrics.confusion_matrix(gold, predicted).tolist()
    assert result["confusion_matrix"] == {"labels": ["0", "1"], "counts": counts}
    assert result["per_class"]["1"]["support"] == sum(gold)
    low, high = result["intervals"]["accuracy"]
    assert low < result["accuracy"] < high
    assert "'1' is 'POSITIVE'" in log


@pytest.mark.parametrize(
    ("label", "flags", "message"),
    [
        ("maybe", [], "line 2, has the label 'maybe', which is not among the model's"),
        ("", [], "has no labels"),
        ("0", ["--labels=a,b,c"], "one name for each of the model's 2 classes"),
        ("0", ["--characters=5"], "--characters has no meaning"),
        ("0", ["--config.steps=5"], "evaluate has no --config.steps"),
        ("0", ["--config.data.skip_bad_rows=perhaps"], "not True or False"),
        ("0", ["--resamples=-1"], "0 or more"),
        ("0", ["--max-length=900"], "max_length=900"),
    ],
)
def test_bad_input_is_refused(released, evaluate, tmp_path, label, flags, message):
    (tmp_path / "a.csv").write_text(f"text,label\nthe cat,{label}\n")
    result, log = evaluate(released, "--data", tmp_path / "a.csv", *flags)
    assert result is None and message in log


def test_weights_that_have_diverged_get_no_score(released, evaluate, tmp_path):
    bundle = bertjax.load(released).bundle
    head = bundle.params["classifier"] | {"kernel": np.full_like(bundle.params["classifier"]["kernel"], 3e38)}
    huggingface.save(dataclasses.replace(bundle, params=bundle.params | {"classifier": head}), tmp_path / "model")
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{text},0\n" for text in TEXTS))
    result, log = evaluate(tmp_path / "model", "--data", tmp_path / "a.csv")
    assert result is None and "not finite" in log


@pytest.mark.parametrize(
    ("own", "listed", "used", "expected"),
    [
        ("NEG POS", "", "POS", "NEG POS"),
        ("NEG POS", "", "pos neg", "neg pos"),
        ("NEG POS", "POS,NEG", "POS", None),
        ("POS NEG", "", "0 1", "1 0"),
        ("LABEL_0 LABEL_1", "", "0 1", "0 1"),
        ("contradiction entailment", "", "0 1", None),
        ("LABEL_0 LABEL_1", "bad,good", "good", "bad good"),
        ("1 0", "", "0 1", "1 0"),
        ("1 2", "", "0 1", None),
        ("NEG POS", "", "1 2", None),
        ("NEG POS", "", "pos Pos", None),
    ],
)
def test_classes_are_matched_by_name_then_by_number(own, listed, used, expected):
    def match():
        cases = [Text("", label=label) for label in used.split()]
        return labelled._classes_in_the_file(Classification(), labelled._classes_as_given(own.split(), listed), cases)

    if expected:
        assert match() == tuple(expected.split())
    else:
        with pytest.raises(UserError, match="--labels"):
            match()


def test_the_first_releases_run_gets_its_dev_score_again(shared, evaluate, monkeypatch):
    """Its dev set was held out of its one file, in a way that has since changed."""
    monkeypatch.chdir(shared / "released/a26db0f")
    with open("classifier/results.json") as file:
        stored = json.load(file)["dev"]
    result, _ = evaluate("classifier", "--resamples=0")
    assert {name: result[name] for name in stored} == stored and "intervals" not in result
    of_its_file, log = evaluate("classifier/model", "--data=./reviews.tsv")
    assert "The model was trained on" in log and of_its_file["examples"] <= result["examples"]
    monkeypatch.chdir(shared)
    assert "Give a file with --data" in evaluate("released/a26db0f/classifier")[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classify", "stsb", "swag", "conll", "squad2", "multi_label"])
def test_every_task_gets_its_runs_dev_score_again_and_a_report(arguments, toy, evaluate, tmp_path, name):
    data = shutil.copytree(toy / name.replace("multi_label", "classify"), tmp_path / "data")
    lines = (data / "dev.jsonl").read_text().splitlines(keepends=True)
    lines[:8] = [re.sub("good|bad|Ann|Lee", "sat", line) for line in lines[:8]]  # So that it makes mistakes.
    (data / "dev.jsonl").write_text("".join(lines))
    keys = {"data.path": data, "task.score_overlap": True}  # A model on its own cannot tell what it was trained on.
    if name == "multi_label":
        name = "classify"
        (data / "test.jsonl").unlink()
        for file in list(data.iterdir()):
            rows = map(json.loads, file.read_text().splitlines())
            cells = [f"{row['text']},{row['label']};{'cats' if 'cat' in row['text'] else ''}\n" for row in rows]
            file.with_suffix(".csv").write_text("review,tags\n" + "".join(cells))
            file.unlink()
        keys |= {"data.text": "review", "data.label": "tags", "task.multi_label": True}
    workdir = tmp_path / "run"
    assert cli.run(finetune.main, arguments(name, workdir, **keys)) == 0
    stored = json.loads((workdir / "results.json").read_text())["dev"]
    assert any(0 < abs(score) < 1 for score in stored.values())

    moved = (workdir / "model").rename(tmp_path / "alone")
    (dev,) = data.glob("dev.*")
    results = [evaluate(moved, "--data", dev)[0]]
    moved.rename(workdir / "model")
    results += [evaluate(workdir)[0], evaluate(workdir, "--data", data)[0]]
    for result in results:
        for key, score in stored.items():  # Rounding decides the ranks of pairs that score alike.
            assert result[key] == pytest.approx(score, abs=1e-3 if key == "spearman" else 1e-5), key
        assert result["intervals"].keys() == stored.keys()

    assert cli.run(report.main, [str(workdir)]) == 0
    page = (workdir / "report.html").read_text()
    assert "bootstrap interval" in page and "The worst" in page and dev.name in page
