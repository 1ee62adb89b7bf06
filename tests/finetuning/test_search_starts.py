"""A run that starts from a trained embedder or reranker keeps what that came with, and is scored beside it."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import search

import bertjax
from bertjax import evaluate, finetune
from bertjax.config import finetuning, loading
from bertjax.finetuning import preparation
from bertjax.interop import huggingface, loader, sentence_transformers
from bertjax.interop.bundle import CrossEncoder, DenseStep, Embedding, SavedTask
from bertjax.system import cli

DEV = search.pairs(24, seed=1)
DENSE = DenseStep(
    np.random.default_rng(0).normal(0, 0.3, (16, 12)).astype(np.float32), np.zeros(12, np.float32), "tanh"
)
PROMPTS = {"query": ", ", "document": ". ", "clustering": ", , "}
OWN = Embedding("mean", True, 24, lowercase=True, dense=(DENSE,), truncate_dim=10, prompts=PROMPTS)
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return search.write(tmp_path_factory.mktemp("pairs"), train=search.pairs(96, seed=0), dev=DEV)


def save(folder, **parts):
    huggingface.save(dataclasses.replace(loader.load(search.save_start(folder / "plain")), **parts), folder / "start")
    return folder / "start"


def train(workdir, config, start, data, **keys):
    """With no `max_length`, unless `keys` has one."""
    flags = search.flags(config, start, data, **{"max_length": None} | keys)
    return cli.run(finetune.main, [*(flag for flag in flags if not flag.endswith("=None")), f"--workdir={workdir}"])


def read(workdir, name):
    return json.loads((workdir / name).read_text())


def evaluated(capsys, model, *flags):
    capsys.readouterr()
    assert cli.run(evaluate.main, [f"--model={model}", "--resamples=0", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def embedder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    assert train(folder / "run", "embed", save(folder, embedding=OWN), data, epochs=20) == 0
    return folder / "run"


def test_a_run_takes_its_length_and_prompts_from_a_trained_embedder(data, tmp_path):
    keys = {"init": str(save(tmp_path, embedding=OWN)), "data.path": str(data), "task.query_prompt": ""}
    config = loading.load("configs/finetune/embed.py", keys)
    sweep, inputs = preparation.prepare(finetuning.check(config), tmp_path / "run")
    settings, recorded = inputs.spec.settings, sweep.trials[0].recorded
    assert (settings.max_length, settings.query_prompt, settings.document_prompt) == (24, "", ". ")
    assert (recorded["max_length"], recorded["learning_rate"], inputs.spec.task.kept) == (24, 2e-5, OWN)


@pytest.mark.slow
def test_an_embedder_keeps_its_length_dense_layers_and_prompts_and_is_served_as_it_was_scored(embedder, capsys):
    assert loader.load(embedder).embedding == OWN
    assert read(embedder, "config.json")["max_length"] == 24
    results, again = read(embedder, "results.json"), evaluated(capsys, embedder)
    assert_scores(again, results["dev"])
    assert_scores(again["baseline"], results["baselines"]["initial_model"]["dev"])
    assert results["dev"]["mrr_at_10"] > again["baseline"]["mrr_at_10"] + 0.2
    assert_scores(evaluated(capsys, embedder, "--baseline=bm25")["baseline"], results["baselines"]["bm25"]["dev"])


@pytest.mark.slow
def test_a_baseline_runs_at_its_own_length(embedder, data, tmp_path, capsys):
    trained = loader.load(embedder)
    huggingface.save(dataclasses.replace(trained, embedding=dataclasses.replace(OWN, max_length=4)), tmp_path)
    result = evaluated(capsys, tmp_path, f"--data={data}", f"--baseline={embedder}")
    assert_scores(result["baseline"], read(embedder, "results.json")["dev"] | {"max_length": 24})
    assert result["max_length"] == 4 and result["mrr_at_10"] < result["baseline"]["mrr_at_10"]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"pooling": "max"}, "pooling by max"),
        ({"similarity": "dot", "normalize": False}, "similarity by dot"),
        ({"include_prompt": False}, "include_prompt=false"),
    ],
)
def test_what_training_cannot_keep_is_refused(fields, message, data, tmp_path, capsys):
    assert train(tmp_path / "run", "embed", save(tmp_path, embedding=dataclasses.replace(OWN, **fields)), data) == 1
    assert f"has {message}, which training here cannot keep" in capsys.readouterr().err


@pytest.mark.slow
def test_what_the_user_sets_wins_over_the_initial_model(embedder, data, tmp_path):
    keys = {"head.pooling": "cls", "task.query_prompt": "", "max_length": 16}
    assert train(tmp_path, "embed", embedder, data, steps=2, **keys) == 0
    found = loader.load(tmp_path).embedding
    assert (found.pooling, found.dense, found.max_length, sentence_transformers.prompt_texts(found)) == (
        "cls",
        (),
        16,
        ("", ". "),
    )


@pytest.mark.slow
def test_a_model_that_training_made_worse_is_not_the_result(embedder, data, tmp_path, capsys):
    train_rows = search.pairs(96, seed=0)
    wrong = [row | {"positive": other["positive"]} for row, other in zip(train_rows, train_rows[1:], strict=False)]
    assert train(tmp_path / "run", "embed", embedder, search.write(tmp_path / "data", train=wrong, dev=DEV)) == 0
    assert "Training made the model worse" in capsys.readouterr().err
    np.testing.assert_equal(loader.load(tmp_path / "run").params, loader.load(embedder).params)
    assert_scores(read(tmp_path / "run", "results.json")["dev"], read(embedder, "results.json")["dev"])
    assert "kept step: 0" in (tmp_path / "run/model/README.md").read_text()


@pytest.mark.slow
def test_a_run_that_began_without_the_initial_models_steps_goes_on_so(embedder, data, tmp_path):
    shutil.copytree(embedder, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/model")
    blueprint, as_begun = tmp_path / "run/blueprint", Embedding("mean", True, 24)
    bundle = dataclasses.replace(loader.load(blueprint, weights=False), embedding=as_begun)
    shutil.rmtree(blueprint)
    huggingface.save(bundle, blueprint)
    assert train(tmp_path / "run", "embed", embedder.parent / "start", data, epochs=20) == 0
    assert loader.load(tmp_path / "run").embedding == as_begun


@pytest.mark.slow
def test_a_reranker_keeps_its_length_and_the_scale_of_its_scores(data, tmp_path, capsys):
    plain = loader.load(search.save_start(tmp_path / "plain"))
    head = {"kernel": np.full((16, 1), 0.5, np.float32), "bias": np.full(1, 3, np.float32)}
    params = {"encoder": plain.params["encoder"], "pooler": plain.params["pooler"], "classifier": head}
    task = SavedTask("classification", ("LABEL_0",))
    start = save(tmp_path, params=params, task=task, cross_encoder=CrossEncoder(IDENTITY))
    assert train(tmp_path / "run", "rerank", start, data, steps=2, learning_rate=1e-9) == 0
    documents = [row["positive"] for row in DEV[:3]] + [" ".join(search.FILLER * 4)]
    before, after = (bertjax.load(name).rerank(DEV[0]["query"], documents) for name in (start, tmp_path / "run"))
    np.testing.assert_allclose(after["scores"], before["scores"], atol=1e-4)
    baselines, again = read(tmp_path / "run", "results.json")["baselines"], evaluated(capsys, tmp_path / "run")
    assert_scores(again["retriever"], baselines["bm25"]["dev"])
    assert_scores(again["baseline"], baselines["initial_model"]["dev"])
