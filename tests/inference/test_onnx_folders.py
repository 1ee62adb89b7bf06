"""`predict` and `evaluate` on what `convert --to onnx` wrote."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import bertjax
from bertjax import evaluate, predict
from bertjax.errors import UserError
from bertjax.interop.bundle import DenseStep, Embedding, SavedTask

TEXTS = ["the cat sat on the mat", "hello", "the cat sat . " * 30]
TWO_CLASSES = SavedTask("classification", ("no", "yes"))


def assert_close(found, expected):
    (found, found_shape), (expected, expected_shape) = jax.tree.flatten(found), jax.tree.flatten(expected)
    assert found_shape == expected_shape
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == (theirs if isinstance(theirs, str) else pytest.approx(theirs, abs=1e-4))


def both(bundle, folder, int8=False):
    source = bertjax.Model(bundle)
    source.save(folder, "onnx", int8=int8)
    return source, bertjax.load(folder)


def test_predict_and_evaluate_run_the_int8_file_unless_the_other_is_named(make, command, tmp_path):
    source, served = both(make(("pooler", "classifier"), TWO_CLASSES, hidden_act="gelu_erf"), tmp_path / "out", True)
    expected = source.classify(TEXTS)
    rows = [f"{text},{found['label']}\n" for text, found in zip(TEXTS, expected, strict=True)]
    (tmp_path / "test.csv").write_text("text,label\n" + "".join(rows))
    exact = tmp_path / "out/onnx/model.onnx"

    def predicted(model):
        code, output, log = command(predict, "--model", model, "--input", tmp_path / "test.csv")
        assert code == 0, log
        return [json.loads(line)["probabilities"]["yes"] for line in output.splitlines()]

    wanted = [found["probabilities"]["yes"] for found in expected]
    assert predicted(exact) == pytest.approx(wanted, abs=1e-5)
    assert 1e-4 < np.abs(np.subtract(predicted(tmp_path / "out"), wanted)).max() < 0.1
    for model, name in ((exact, "model.onnx"), (tmp_path / "out", "model_quantized.onnx")):
        code, output, log = command(evaluate, "--model", model, "--data", tmp_path / "test.csv", "--resamples=0")
        assert code == 0, log
        assert (json.loads(output)["accuracy"], json.loads(output)["onnx_file"]) == (1, name)

    with pytest.raises(UserError, match="no output last_hidden_state"):
        served.embed(TEXTS)
    with pytest.raises(UserError, match="only as ONNX"):
        served.save(tmp_path / "again")
    exact.write_bytes(exact.read_bytes()[:100])
    with pytest.raises(UserError, match="onnxruntime cannot load"):
        bertjax.load(exact)


def test_an_int8_file_that_is_far_off_is_not_written(make, tmp_path):
    bundle = make(("pooler", "classifier"), TWO_CLASSES, hidden_act="gelu_erf")
    bundle.params["encoder"]["embeddings"]["word"][1, 0] = 1e4  # An unused row sets the whole table's scale.
    with pytest.raises(UserError, match="Nothing was written: with 8-bit weights, logits is off by"):
        bertjax.Model(bundle).save(tmp_path / "out", "onnx", int8=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_embedder_keeps_its_prompts_length_and_options(make, tmp_path):
    dense = DenseStep(
        np.random.default_rng(0).normal(0, 0.3, (16, 12)).astype(np.float32), np.ones(12, np.float32), "tanh"
    )
    embedding = Embedding("cls", True, 30, lowercase=True, dense=(dense,), prompts={"query": "Hello ", "document": ""})
    source, served = both(dataclasses.replace(make(()), embedding=embedding), tmp_path / "out")
    for options in ({}, {"prompt": "query", "width": 5}, {"pooling": "mean"}):
        assert_close(served.predict(TEXTS, **options), source.predict(TEXTS, **options))
    with pytest.raises(UserError, match="other steps inside"):
        served.embed(TEXTS, normalize=False)


@pytest.mark.slow
def test_a_pretrained_model_does_every_task_and_is_scored_on_a_corpus(make, folder, command, tmp_path):
    source, served = both(make(), tmp_path / "out")
    masked = ["the [MASK] sat on [MASK]", "hello", "[MASK] " + TEXTS[2]]
    assert_close(served.predict(masked), source.predict(masked))
    assert_close(served.embed(TEXTS), source.embed(TEXTS))
    for inputs, task, options in (([TEXTS[:2]], "next-sentence", {}), (TEXTS[:1], "features", {"layers": [-1]})):
        assert_close(served.predict(inputs, task, **options), source.predict(inputs, task, **options))

    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS * 5))
    flags = ["--data", tmp_path / "corpus.txt", "--baseline", folder, "--resamples=0"]
    code, output, log = command(evaluate, "--model", tmp_path / "out", *flags)
    assert code == 0, log
    assert json.loads(output)["masked_lm_loss_change"] == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "heads, task, given",
    [
        (("span",), SavedTask("span"), [("who sat", text) for text in TEXTS]),
        (("classifier",), SavedTask("tagging", ("O", "B-X")), TEXTS),
        (("pooler", "classifier"), SavedTask("choice"), [{"text": "the", "choices": TEXTS}]),
    ],
)
def test_each_head_predicts_as_its_source(make, tmp_path, heads, task, given):
    source, served = both(make(heads, task), tmp_path / "out")
    assert_close(served.predict(given), source.predict(given))


@pytest.mark.slow
def test_a_distilberts_config_has_the_sizes_that_text_embeddings_inference_reads(tmp_path):
    import transformers
    from support import families

    families.build("distilbert", "Model", tmp_path / "source")
    source, served = both(bertjax.load(tmp_path / "source").bundle, tmp_path / "out")
    fields = json.loads((tmp_path / "out/config.json").read_text())
    assert (fields["model_type"], fields["hidden_size"], fields["num_hidden_layers"]) == ("distilbert", 16, 2)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dim == 16
    assert_close(served.embed(TEXTS), source.embed(TEXTS))
