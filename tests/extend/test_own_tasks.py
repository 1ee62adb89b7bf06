"""Tasks that the package has never heard of, each in one config file that imports only public names."""

import ast
import json
import pathlib
import random
import shutil

import flax.linen as nn
import numpy as np
import pyarrow.parquet
import pytest
from support import search

import bertjax
from bertjax import convert, evaluate, extend, finetune, predict, report, tasks
from bertjax.interop.onnx import model_file
from bertjax.system import cli

HERE = pathlib.Path(__file__).parent


def marked(count, seed):
    """Texts in which the first two cues, side by side, are a name."""
    rng, name = random.Random(seed), " ".join(search.CUES[:2])
    texts = [
        " ".join([*rng.sample(search.FILLER, rng.randint(1, 3)), name, rng.choice(search.FILLER)]) for _ in range(count)
    ]
    return [{"text": text, "spans": [[text.index(name), text.index(name) + len(name)]]} for text in texts]


# Each file's data, its metric, its column in a table, and its outputs in ONNX.
OWN = {
    "multi_vector": (search.pairs, "mrr_at_10", "vectors", ["vectors"]),
    "span_scores": (marked, "exact", "predicted_spans", ["starts", "ends"]),
}


@pytest.fixture(autouse=True)
def forgetting(monkeypatch):
    """A function that forgets the user's tasks, as a new process would."""
    ours = dict(tasks.TASKS)

    def forget():
        monkeypatch.setattr(tasks, "TASKS", dict(ours))

    forget()
    return forget


@pytest.fixture
def command(forgetting, capsys):
    def run(module, *words, code=0):
        forgetting()
        ended = cli.run(module.main, list(map(str, words)))
        printed = capsys.readouterr()
        assert ended == code, printed.err
        return printed

    return run


@pytest.mark.parametrize("name", OWN)
def test_the_files_import_only_public_names(name):
    nodes = ast.walk(ast.parse((HERE / f"{name}.py").read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and "bertjax" in node.module}
    assert modules == {"bertjax.extend", "bertjax.task_config"}


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_it_trains_resumes_evaluates_predicts_to_a_table_and_exports_to_onnx(name, command, tmp_path):
    make_rows, metric, column, outputs = OWN[name]
    own = f"--config={shutil.copy(HERE / f'{name}.py', tmp_path)}"
    data = search.write(tmp_path / "data", train=make_rows(96, 0), dev=make_rows(24, 1))
    keys = {"epochs": 15, "checkpoint_every": 60, "keep_checkpoints": 3}
    flags = [*search.flags("embed", search.save_start(tmp_path / "start"), data, **keys), own]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    command(finetune, *flags, "--workdir", whole)
    scores = search.dev_scores(whole)
    assert scores[metric] > 0.9

    shutil.copytree(whole / "checkpoints/60", resumed / "checkpoints/60")
    shutil.copy(whole / "config.json", resumed)
    assert "Resuming from step 60." in command(finetune, *flags, "--workdir", resumed).err
    np.testing.assert_equal(bertjax.load(resumed).params, bertjax.load(whole).params)

    assert "--config FILE" in command(evaluate, "--model", whole, code=1).err
    evaluated = json.loads(command(evaluate, "--model", whole, "--data", data / "dev.jsonl", own).out)
    assert evaluated[metric] == pytest.approx(scores[metric]) and metric in evaluated["intervals"]
    command(report, whole, own)

    texts = [row["text"] for row in marked(3, 2)]
    (tmp_path / "in.csv").write_text("id,text\n" + "".join(f"{number},{text}\n" for number, text in enumerate(texts)))
    command(convert, whole, tmp_path / "onnx", "--to=onnx", own)
    assert list(model_file.open_session(tmp_path / "onnx" / model_file.FLOAT32).ranks) == outputs
    expected = [result[column.removeprefix("predicted_")] for result in bertjax.load(whole).predict(texts)]
    for model in (whole, tmp_path / "onnx"):
        command(predict, "--model", model, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.parquet", own)
        table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
        assert list(table) == ["id", "text", column, "truncated"]
        for found, wanted in zip(table[column], expected, strict=True):
            assert len(wanted)
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    command(predict, "--model", whole, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv", own)
    assert (tmp_path / "out.csv").read_text().startswith(f"id,text,{column},truncated\n0,{texts[0]},")


@pytest.fixture
def span_scores():
    bertjax.config.load(str(HERE / "span_scores.py"))
    return type(tasks.find("span_scores"))


def test_a_tasks_settings_are_config_keys():
    assert bertjax.config.load(str(HERE / "span_scores.py"), {"task.cutoff": "0.5"}).task.cutoff == 0.5


def test_a_task_that_would_hide_ours_or_cannot_be_scored_is_refused(span_scores):
    with pytest.raises(bertjax.UserError, match="Mine needs a kind of its own"):
        extend.register(type("Mine", (span_scores,), {"kind": "tagging"}))
    with pytest.raises(bertjax.UserError, match="Mine needs a method `score`"):
        extend.register(type("Mine", (span_scores,), {"score": extend.Task.score}))
    with pytest.raises(bertjax.UserError, match="Mine lacks the methods head, items, loss, metrics, predict, read"):
        extend.register(type("Mine", (extend.Task,), {"kind": "mine"}))
    with pytest.raises(bertjax.UserError, match="takes a subclass"):
        extend.register(span_scores())


def test_a_layer_that_would_mix_a_rows_examples_is_refused(span_scores, tmp_path):
    class Mixing(span_scores):
        def head(self, labels):
            return extend.Head(layer=nn.Conv(8, 3), pools=False)

    config = bertjax.task_config.defaults(extend.register(Mixing))
    config.init = str(search.save_start(tmp_path / "start"))
    config.data.path = search.write(tmp_path / "data", train=marked(20, 0))
    with pytest.raises(bertjax.UserError, match="must treat each vector alone"):
        bertjax.fit(config, tmp_path / "run")


class Graded(extend.Task):
    """Classes for pairs of texts, written as a beginner would."""

    kind = "graded"

    def read(self, source, data):
        rows = extend.read_table(source, data)
        return [extend.Text(*map(row.get, (data.text, data.text_pair, data.label)), row.where) for row in rows]

    def find_labels(self, splits, data):
        return tuple(data.labels.split(","))

    def items(self, cases, setup):
        return [extend.Item((setup.example(*case[:2]),), setup.labels.index(case.label)) for case in cases]

    def head(self, labels):
        return extend.Head(size=len(labels))

    def loss(self, logits, batch, setup):
        return extend.cross_entropy(logits, batch["labels"], batch["weights"])

    def predict(self, cases, predictors):
        logits = predictors[0].logits([predictors[0].setup.example(*case[:2]) for case in cases])
        return [{"first": float(own[0])} for own in logits]

    def metrics(self, labels):
        return ("mean",)

    def score(self, cases, found, labels):
        return {"mean": float(np.mean([own["first"] for own in found]))}


def fit_graded(folder, task=Graded, **data):
    rows = [{"a": row["query"], "b": row["positive"], "grade": "low"} for row in search.pairs(30, 0)]
    config = bertjax.task_config.defaults(extend.register(task))
    config.update(init=str(search.save_start(folder / "start")), steps=1)
    config.data.update(path=str(search.write(folder / "data", train=rows[:20], dev=rows[20:])), text="a", text_pair="b")
    config.data.update(label="grade", labels="low,high")
    config.data.update(data)
    return bertjax.fit(config, folder / "run")


def test_a_model_remembers_its_columns_and_that_it_takes_pairs(tmp_path, capsys):
    model = fit_graded(tmp_path)
    assert "2 labels: 'low', 'high'." in capsys.readouterr().err
    dev, run = tmp_path / "data/dev.jsonl", f"--model={tmp_path / 'run'}"
    assert cli.run(predict.main, [run, f"--input={dev}"]) == 0
    found = [json.loads(line)["first"] for line in capsys.readouterr().out.splitlines()]
    pairs = [(row["a"], row["b"]) for row in map(json.loads, dev.read_text().splitlines())]
    assert found == pytest.approx([result["first"] for result in model.predict(pairs)])
    assert cli.run(evaluate.main, [run, f"--data={dev}"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(search.dev_scores(tmp_path / "run")["mean"])


@pytest.mark.parametrize(
    ("methods", "data", "message"),
    [
        ({}, {"text_pair": "bb"}, "has no 'bb'.*data.text_pair"),
        ({}, {"label": "grades"}, "has no labels.*data.label"),
        ({}, {"labels": "medium,high"}, "line 1, has the label 'low', which is not one of medium, high"),
        ({"find_labels": lambda self, splits, data: data.labels}, {}, "returned the string 'low,high'"),
    ],
)
def test_a_beginners_mistakes_are_refused_before_training(tmp_path, methods, data, message):
    with pytest.raises(bertjax.UserError, match=message):
        fit_graded(tmp_path, type("Mine", (Graded,), methods), **data)
