"""Embedders that learn from a corpus alone or from a teacher, from the command to the verdict."""

import dataclasses
import json
import random

import numpy as np
import pytest
import support
from support import search

import bertjax
from bertjax import evaluate, report
from bertjax.interop import huggingface, loader
from bertjax.interop.bundle import CrossEncoder, Embedding, SavedTask
from bertjax.system import cli, files

DOCUMENTS = search.documents(200)
TEXTS = [document["text"] for document in DOCUMENTS]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return search.save_start(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    return search.write(folder, first=DOCUMENTS[:120], second=DOCUMENTS[120:])


def save_embedder(folder, width):
    config = dataclasses.replace(search.CONFIG, hidden_size=width, num_hidden_layers=2)
    bundle = loader.load(search.save_start(folder / "encoder", config))
    huggingface.save(dataclasses.replace(bundle, embedding=Embedding("mean", True, 24)), folder / "teacher")
    return folder / "teacher"


def vectors(model, texts):
    return bertjax.load(model).embed(texts)


def likeness(model, teacher):
    """How well two models' cosines between the documents agree."""
    own, wanted = (vectors(name, TEXTS[:60]) for name in (model, teacher))
    own = own / np.linalg.norm(own, axis=1, keepdims=True)
    return np.corrcoef(*((each @ each.T)[np.triu_indices(60, 1)] for each in (own, wanted)))[0, 1]


@pytest.mark.slow
def test_a_run_on_documents_learns_and_says_how_little_that_proves(start, corpus, tmp_path, capsys):
    assert search.train(tmp_path, "embed", start, corpus, epochs=20) == 0
    verdict, results = files.read_json(tmp_path / "verdict.json"), files.read_json(tmp_path / "results.json")
    assert verdict["made_up_queries"] and verdict["leads"].keys() == {"initial_model", "bm25"}
    assert "prove little" in verdict["sentence"] and verdict["sentence"] in capsys.readouterr().err
    assert results["dev"]["mrr_at_10"] > results["baselines"]["initial_model"]["dev"]["mrr_at_10"]
    first, *_, last = (line["loss"] for line in support.metrics(tmp_path, "train"))
    assert last < first / 3
    assert 'dev queries: "made up"' in (tmp_path / "model/README.md").read_text()
    assert cli.run(report.main, [str(tmp_path)]) == 0
    assert cli.run(evaluate.main, ["--model", str(tmp_path)]) == 1 and "real queries" in capsys.readouterr().err

    assert search.train(tmp_path, "embed", start, corpus, epochs=20) == 0
    assert "already finished" in capsys.readouterr().err
    assert search.train(tmp_path, "embed", start, corpus / "first.jsonl", epochs=20) == 1


@pytest.mark.slow
def test_a_dev_file_of_lone_texts_is_no_proof_either(start, corpus, tmp_path):
    dev = search.write(tmp_path / "lone", dev=[{"text": text} for text in TEXTS[120:]]) / "dev.jsonl"
    assert search.train(tmp_path / "run", "embed", start, corpus / "first.jsonl", epochs=2, data__dev=dev) == 0
    verdict = files.read_json(tmp_path / "run/verdict.json")
    assert verdict["made_up_queries"] and "Training helped" not in verdict["sentence"]


@pytest.mark.slow
def test_real_queries_judge_a_run_and_every_passage_is_trained_on(start, corpus, tmp_path, capsys):
    rng = random.Random(0)
    real = [{"query": " ".join(rng.sample(text.split(), 5)), "positive": text} for text in TEXTS[:80]]
    dev = search.write(tmp_path / "real", dev=real) / "dev.jsonl"
    assert search.train(tmp_path / "run", "embed", start, corpus, epochs=20, data__dev=dev) == 0
    assert files.read_json(tmp_path / "run/verdict.json")["sentence"].endswith("Training helped.")
    assert "training examples: 200" in (tmp_path / "run/model/README.md").read_text()
    assert cli.run(evaluate.main, ["--model", str(tmp_path / "run"), "--resamples=0"]) == 0
    assert json.loads(capsys.readouterr().out)["examples"] == 80

    assert search.train(tmp_path / "ruined", "embed", tmp_path / "run", corpus, learning_rate=1, data__dev=dev) == 0
    assert "did not help" in files.read_json(tmp_path / "ruined/verdict.json")["sentence"]
    np.testing.assert_equal(loader.load(tmp_path / "ruined").params, loader.load(tmp_path / "run").params)

    # No weights can make up for reading only the first words.
    flags = search.flags(
        "embed", tmp_path / "run", corpus, learning_rate=1e-9, max_length=8, data__dev=dev, batch_size=200
    )
    flags.remove("--config.epochs=8")
    assert cli.run(search.finetune.main, [*flags, f"--workdir={tmp_path / 'short'}"]) == 1
    assert "worse than the starting one" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 32])
def test_a_student_learns_the_vectors_of_a_teacher_of_any_width(start, corpus, tmp_path, width):
    teacher = save_embedder(tmp_path, width)
    # The starting model searches better than this teacher, so its dev set must be one that says nothing.
    dev = search.write(tmp_path / "real", dev=[{"query": TEXTS[0] + " .", "positive": TEXTS[0], "negative": "."}])
    assert (
        search.train(tmp_path / "run", "embed", start, corpus, teacher=teacher, epochs=40, data__dev=dev / "dev.jsonl")
        == 0
    )
    assert likeness(tmp_path / "run", teacher) > 0.6 > 0.35 > likeness(start, teacher)
    assert "teacher" in files.read_json(tmp_path / "run/results.json")["baselines"]


@pytest.mark.slow
def test_translations_get_the_teachers_vectors_of_their_originals(start, tmp_path):
    teacher, rng = save_embedder(tmp_path, 16), random.Random(0)
    ours, theirs = support.WORDS[:12], support.WORDS[12:24]
    drawn = [rng.sample(range(12), 4) for _ in range(430)]
    rows = [
        {"text": " ".join(ours[n] for n in each), "translation": " ".join(theirs[n] for n in each)} for each in drawn
    ]
    data = search.write(tmp_path / "data", train=rows[:400])
    assert search.train(tmp_path / "run", "embed", start, data, teacher=teacher, epochs=30) == 0
    own = vectors(tmp_path / "run", [row["translation"] for row in rows[400:]])
    originals, translated = (vectors(teacher, [row[name] for row in rows[400:]]) for name in ("text", "translation"))
    assert (own * originals).sum(1).mean() > max(0.95, (own * translated).sum(1).mean())
    assert np.mean((own @ originals.T).argmax(1) == np.arange(30)) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("form", ["corpus", "pairs"])
def test_a_student_learns_from_a_rerankers_logits_whatever_its_activation(start, corpus, tmp_path, form):
    plain = loader.load(start)
    head = {"kernel": np.random.default_rng(0).standard_normal((16, 1), np.float32), "bias": np.zeros(1, np.float32)}
    params = {"encoder": plain.params["encoder"], "pooler": plain.params["pooler"], "classifier": head}
    reranker = dataclasses.replace(plain, params=params, task=SavedTask("classification", ("LABEL_0",)))
    rows = [row | {"negative": TEXTS[index]} for index, row in enumerate(search.pairs(96, seed=0))]
    data = corpus if form == "corpus" else search.write(tmp_path / "pairs", train=rows)
    losses = []
    for name in ("activation.Sigmoid", "linear.Identity"):
        huggingface.save(
            dataclasses.replace(reranker, cross_encoder=CrossEncoder(f"torch.nn.modules.{name}")), tmp_path / name
        )
        assert search.train(tmp_path / f"{name}-run", "embed", start, data, teacher=tmp_path / name, log_every=1) == 0
        losses.append([line["loss"] for line in support.metrics(tmp_path / f"{name}-run", "train")])
    assert losses[0] == losses[1] and np.mean(losses[0][-10:]) < 0.95 * np.mean(losses[0][:10])


@pytest.mark.parametrize(
    "documents, keys, message",
    [
        (5, {}, "has 5 different passage(s)"),
        (50, {"task.queries": "questions"}, "is not one of crops"),
        (50, {"teacher": "START"}, "neither an embedder nor a reranker"),
        (50, {"teacher": "START", "task.queries": "dropout"}, "needs a corpus, queries with positives, or"),
        (50, {"batch_size": 1}, "too small to hold a negative"),
        (50, {"data.layout": "rows"}, "is not one of auto"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_training(start, tmp_path, capsys, documents, keys, message):
    corpus = search.write(tmp_path / "corpus", documents=DOCUMENTS[:documents]) / "documents.jsonl"
    keys = {key: start if value == "START" else value for key, value in keys.items()}
    assert search.train(tmp_path / "run", "embed", start, corpus, **keys) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run/checkpoints").exists()
