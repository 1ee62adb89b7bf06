"""Embedders and rerankers, from the command to the saved model."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import support
from support import search

import bertjax
from bertjax import evaluate, predict
from bertjax.interop import huggingface
from bertjax.interop.onnx import model_file
from bertjax.system import cli

QUERY_PROMPT, DOCUMENT_PROMPT = ", ", ". "
EMBEDDER_KEYS = {"task.widths": 8, "task.query_prompt": QUERY_PROMPT, "task.document_prompt": DOCUMENT_PROMPT}
DEV = search.pairs(24, seed=1)
QUERIES, DOCUMENTS = [row["query"] for row in DEV], [row["positive"] for row in DEV[:12]]
NO_DROPOUT = {"model.hidden_dropout_prob": 0, "model.attention_probs_dropout_prob": 0}
FOR_A_RERANKER = NO_DROPOUT | {"head.dropout": 0, "epochs": 100}  # Matching inside one layer is slow to learn.
SIMCSE = {"task.queries": "dropout"}
LONG = " ".join(support.WORDS)
# `finetune` on one device, killed before a step if one is given.
ONE_HOST = """
import os, signal, sys
os.environ["XLA_FLAGS"] = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=1")
from bertjax import finetune
from bertjax.system import cli
from bertjax.training import checkpoints, loop
supervisor, controls_of, save = os.getpid(), loop.Controls.of, checkpoints.Checkpoints.save
def controls(step, *rest):
    if str(step) == sys.argv[1]:
        os.kill(supervisor, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return controls_of(step, *rest)
def save_and_wait(self, *arguments):
    saved = save(self, *arguments)
    self.wait()
    return saved
loop.Controls.of, checkpoints.Checkpoints.save = controls, save_and_wait
sys.exit(cli.run(finetune.main, sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A starting model, and a folder of pairs."""
    folder = tmp_path_factory.mktemp("search")
    return search.save_start(folder / "start"), search.write(folder / "pairs", train=search.pairs(96, seed=0), dev=DEV)


@pytest.fixture(scope="module")
def embedder(given, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("embedder")
    assert search.train(workdir, "embed", *given, accumulation=2, epochs=40, **EMBEDDER_KEYS) == 0
    return workdir


@pytest.fixture(scope="module")
def reranker(given, embedder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reranker")
    keys = {"task.miner": embedder, "task.hard_negatives": 8, "task.candidates": 12}
    assert search.train(workdir, "rerank", *given, batch_size=32, **FOR_A_RERANKER, **keys) == 0
    return workdir


@pytest.fixture
def evaluated(capsys):
    def evaluated(model, *flags):
        capsys.readouterr()
        code = cli.run(evaluate.main, list(map(str, ["--model", model, "--resamples=0", *flags])))
        printed = capsys.readouterr()
        return json.loads(printed.out) if code == 0 else printed.err

    return evaluated


def assert_repeats(result, workdir):
    expected = search.dev_scores(workdir)
    for name, score in expected.items():  # Rounding decides the ranks of pairs that score alike.
        assert result[name] == pytest.approx(score, abs=1e-3 if name == "spearman" else 1e-5), name


def test_an_embedder_learns_and_evaluate_repeats_its_score_beside_the_starting_models(embedder, given, evaluated):
    result = evaluated(embedder)
    assert_repeats(result, embedder)
    assert (result["task"], result["examples"], result["documents"]) == ("retrieval", 24, 12)
    assert result["baseline"]["model"] == str(given[0])
    assert result["recall_at_1"] > 0.9 and result["baseline"]["recall_at_1"] < 0.4


def test_a_beir_folder_scores_as_the_same_pairs_in_a_table(embedder, evaluated, tmp_path):
    corpus = [{"_id": f"d{index}", "text": text} for index, text in enumerate(DOCUMENTS)]
    search.write(tmp_path, corpus=corpus, queries=[{"_id": index, "text": text} for index, text in enumerate(QUERIES)])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("".join(f"{index}\td{index % 12}\t1\n" for index in range(24)))
    result = evaluated(embedder, "--data", tmp_path, "--baseline=bm25")
    assert_repeats(result, embedder)
    assert result["baseline"]["recall_at_1"] < 0.4
    assert "--candidates is for a reranker" in evaluated(embedder, "--candidates=5")
    assert "must be from 1 to 16" in evaluated(embedder, "--width=17")


@pytest.mark.parametrize(
    "config, keys, message",
    [
        ("embed", {"batch_size": 1}, "batch_size=1 is too small to hold a negative"),
        ("embed", {"task.widths": "8,17"}, "task.widths has 17, and this model's vectors have 16"),
        ("embed", {"task.widths": "8.5"}, "must be whole numbers"),
        ("embed", {"task.margin": 1}, "must be below 1"),
        ("embed", {"task.scale": 0}, "must be above 0"),
        ("embed", {"head.freeze_encoder": True}, "does not suit an embedder"),
        ("embed", {"task.document_prompt": LONG}, "all become the same tokens"),
        (
            "embed",
            {"data.text": "query", "data.text_pair": "none", "task.hard_negatives": 1, **SIMCSE},
            "needs a training set of",
        ),
        ("rerank", {"data.text": "query", "data.text_pair": "none"}, "cannot learn from lone texts"),
        ("rerank", {"task.hard_negatives": 0}, "learns from negatives too"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_training(given, config, keys, message, tmp_path, capsys):
    assert search.train(tmp_path, config, *given, **keys) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_sentence_transformers_and_onnx_give_an_embedders_vectors(embedder, evaluated, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, peer = bertjax.load(embedder), SentenceTransformer(str(embedder / "model"), device="cpu")
    texts = [*DOCUMENTS, LONG]
    np.testing.assert_allclose(model.embed(texts, prompt="query"), peer.encode_query(texts), atol=1e-5)
    np.testing.assert_allclose(model.embed(texts, prompt="document"), peer.encode_document(texts), atol=1e-5)
    narrow = peer.encode_query(texts, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(model.embed(texts, prompt="query", width=8), narrow, atol=1e-5)
    assert evaluated(embedder, "--width=8")["recall_at_1"] > 0.9

    model.save(tmp_path / "onnx", "onnx")
    run = model_file.open_session(tmp_path / "onnx" / model_file.FLOAT32)
    vectors = run(model.tokenizer.batch([QUERY_PROMPT + text for text in texts], 16))["sentence_embedding"]
    np.testing.assert_allclose(vectors, peer.encode_query(texts), atol=1e-5)


@pytest.mark.slow
def test_a_reranker_learns_and_evaluate_repeats_its_score_beside_the_first_stages(reranker, embedder, evaluated):
    result = evaluated(reranker)
    assert_repeats(result, reranker)
    assert result["mrr_at_10"] > result["retriever"]["mrr_at_10"] + 0.2 and "baseline" not in result
    behind = evaluated(reranker, "--retriever", embedder, "--candidates=3")
    assert_repeats(behind["retriever"], embedder)
    assert behind["recall_at_10"] == behind["retriever"]["recall_at_10"]
    mined = [json.loads(line) for line in (reranker / "negatives.jsonl").read_text().splitlines()]
    assert len(mined) == 96 and all(row["negatives"] and row["positive"] not in row["negatives"] for row in mined)


@pytest.mark.slow
def test_cross_encoder_and_onnx_give_a_rerankers_scores(reranker, tmp_path, capsys):
    from sentence_transformers import CrossEncoder

    model, peer = bertjax.load(reranker), CrossEncoder(str(reranker / "model"), device="cpu")
    query, documents = QUERIES[0], [*DOCUMENTS, LONG]
    expected = peer.predict([(query, document) for document in documents])
    found = model.rerank(query, documents)
    np.testing.assert_allclose(found["scores"], expected, atol=1e-5)
    assert found["order"] == np.argsort(-expected).tolist()

    model.save(tmp_path / "onnx", "onnx")
    inputs = [(query, document) for document in documents]
    run = model_file.open_session(tmp_path / "onnx" / model_file.FLOAT32)
    logits = run(model.tokenizer.batch(inputs, 16))["logits"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits[:, 0])), expected, atol=1e-5)

    search.write(tmp_path, listed=[{"query": query, "documents": documents}, {"query": query, "documents": []}])
    (tmp_path / "one.csv").write_text(f"query,document\n{query},{documents[0]}\n")
    capsys.readouterr()
    for name in ("listed.jsonl", "one.csv"):
        assert cli.run(predict.main, [f"--model={reranker}", "--task=rerank", f"--input={tmp_path / name}"]) == 0
    listed, empty, one = map(json.loads, capsys.readouterr().out.splitlines())
    assert (listed["order"], empty["order"]) == (found["order"], [])
    assert one["score"] == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.slow
def test_training_goes_on_from_an_embedders_pooling_and_prompts_and_a_rerankers_head(
    embedder, reranker, given, tmp_path, evaluated
):
    start = bertjax.load(embedder).bundle
    with_cls = dataclasses.replace(start.embedding, pooling="cls")
    huggingface.save(dataclasses.replace(start, embedding=with_cls), tmp_path / "cls")
    assert search.train(tmp_path / "a", "embed", tmp_path / "cls", given[1], steps=2) == 0
    assert bertjax.load(tmp_path / "a").bundle.embedding == with_cls

    data = search.write(tmp_path / "mined", dev=DEV)
    shutil.copy(reranker / "negatives.jsonl", data / "train.jsonl")
    keys = {"task.hard_negatives": 0, "task.candidates": 12, "learning_rate": 1e-9}
    assert search.train(tmp_path / "b", "rerank", reranker, data, steps=2, **keys) == 0
    assert_repeats(search.dev_scores(tmp_path / "b"), reranker)
    assert_repeats(evaluated(tmp_path / "b")["baseline"], reranker)


@pytest.mark.slow
@pytest.mark.parametrize("config, keys", [("embed", EMBEDDER_KEYS), ("rerank", FOR_A_RERANKER)])
def test_scored_pairs_train_both(config, keys, given, tmp_path, evaluated):
    def scored(rows):
        matching = [{"text": row["query"], "text_pair": row["positive"], "score": 5} for row in rows]
        others = zip(matching, rows[1:], strict=False)
        return matching + [row | {"text_pair": other["positive"], "score": 1} for row, other in others]

    data = search.write(tmp_path / "data", train=scored(search.pairs(96, seed=0)), dev=scored(DEV))
    assert search.train(tmp_path / "run", config, given[0], data, **keys) == 0
    assert search.dev_scores(tmp_path / "run")["spearman"] > 0.6
    assert_repeats(evaluated(tmp_path / "run", "--data", data / "dev.jsonl"), tmp_path / "run")


@pytest.mark.slow
def test_lone_texts_train_with_no_dev_set_and_need_dropout(given, tmp_path, evaluated, capsys):
    (tmp_path / "texts.txt").write_text("\n".join(sentence for text in support.documents(20) for sentence in text))
    assert search.train(tmp_path / "run", "embed", given[0], tmp_path / "texts.txt", log_every=1, **SIMCSE) == 0
    losses = [line["loss"] for line in support.metrics(tmp_path / "run", "train")]
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    assert_repeats(evaluated(tmp_path / "run"), tmp_path / "run")

    assert search.train(tmp_path / "still", "embed", given[0], tmp_path / "texts.txt", **NO_DROPOUT, **SIMCSE) == 1
    assert "two draws of dropout" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "roberta",
        "xlm-roberta",
        "distilbert",
        "albert",
        "electra",
        "deberta-v2",
        "mpnet",
        "modernbert",
        "gte",
        "eurobert",
    ],
)
def test_every_family_gives_an_embedder_that_sentence_transformers_loads(family, given, tmp_path):
    from sentence_transformers import SentenceTransformer
    from support import families

    families.build(family, "ForMaskedLM", tmp_path / "start")
    # Any model gets this dev set right, so two steps cannot be worse than none.
    sure = [{"query": DOCUMENTS[0], "positive": DOCUMENTS[0], "negative": DOCUMENTS[1]}]
    data = search.write(tmp_path / "data", train=search.pairs(96, seed=0), dev=sure)
    assert search.train(tmp_path / "run", "embed", tmp_path / "start", data, steps=2, accumulation=2) == 0
    vectors = bertjax.load(tmp_path / "run").embed(DOCUMENTS)
    assert np.abs(vectors - bertjax.load(tmp_path / "start").embed(DOCUMENTS, normalize=True)).max() > 1e-3
    peer = SentenceTransformer(str(tmp_path / "run/model"), device="cpu")
    np.testing.assert_allclose(vectors, peer.encode(DOCUMENTS), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pairs", "corpus", "corpus and teacher"])
def test_two_hosts_give_the_losses_of_one_and_a_killed_run_resumes_exactly(given, embedder, tmp_path, form):
    keys = {"steps": 8, "log_every": 1, "checkpoint_every": 3, "task.hard_negatives": 1, "task.miner": embedder}
    if form != "pairs":
        given = given[0], search.write(tmp_path / "corpus", documents=search.documents(100))
    if "teacher" in form:
        keys["teacher"] = embedder
    flags = search.flags("embed", *given, accumulation=2, learning_rate=1e-3, **keys, **EMBEDDER_KEYS)

    def start(name, *more, killed_at=""):
        command = [sys.executable, "-c", ONE_HOST, str(killed_at), *flags, *more, f"--workdir={tmp_path / name}"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    codes, logs = support.finish(start("whole"), start("killed", killed_at=5))
    assert codes == [0, -9], logs
    codes, logs = support.finish(start("killed"))
    assert codes == [0] and "Resuming from step 3." in logs[0] and "Mining" not in logs[0], logs
    np.testing.assert_equal(support.weights(tmp_path / "killed"), support.weights(tmp_path / "whole"))
    assert support.metrics(tmp_path / "killed") == support.metrics(tmp_path / "whole")

    cluster = [f"--coordinator=127.0.0.1:{support.free_port()}", "--num-processes=2"]
    codes, logs = support.finish(*(start("hosts", *cluster, f"--process-id={host}") for host in range(2)))
    assert codes == [0, 0], logs
    for name in ("loss", "grad_norm"):
        one, two = ([line[name] for line in support.metrics(tmp_path / run, "train")] for run in ("whole", "hosts"))
        np.testing.assert_allclose(two, one, rtol=1e-5)
