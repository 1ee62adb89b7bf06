"""The examples on the cards of embedders, rerankers and masked-LM models, run as written and then on long texts."""

import dataclasses
import random
import re

import numpy as np
import pytest

import bertjax
from bertjax.interop.bundle import CrossEncoder, DenseStep, Embedding, SavedTask
from bertjax.tasks.search.reranking import SIGMOID
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing

pytestmark = pytest.mark.slow

WORDS = "Who wrote it Ada Bread needs yeast Paris is the of France query passage Émile café 友達 : . ?".split()


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


DOCUMENTS = [words(3, 0), words(9, 1), words(14, 2), words(30, 3), words(200, 4)]
# A pair is cut by another rule when both its texts are long.
TEXTS = [{}, *({"query": words(count, 5), "documents": DOCUMENTS} for count in (2, 12, 25, 150))]


@pytest.fixture(scope="module", params=["wordpiece", "bpe", "unigram"])
def build(request, make):
    size = {"wordpiece": 90, "bpe": 310, "unigram": 55}[request.param]
    tokenizer = kinds.named(request.param).learn([words(8, seed) for seed in range(200)], size, Casing(False, False))

    def build(heads, task=None, **settings):
        bundle = make(heads, task, vocab_size=len(tokenizer) + 3, hidden_act="gelu_erf")
        return bertjax.Model(dataclasses.replace(bundle, tokenizer=tokenizer, **settings))

    return build


def run_examples(folder, texts):
    """Returns what each example printed, and its variables. `texts` has other values for some of those."""
    found = []
    for code in re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL):
        lines = [line.partition(" = ") for line in code.replace("FOLDER", str(folder)).split("\n")]
        code = "\n".join(
            f"{name} = {texts[name]!r}" if name in texts else name + "".join(rest) for name, *rest in lines
        )
        printed = []
        variables = {"print": printed.append}
        exec(code, variables)
        found.append((printed, variables))
    return found


@pytest.mark.parametrize("prompts", [{}, {"query": "Who: ", "document": "passage: "}, {"query": "Who: "}])
def test_an_embedders_examples_agree(build, tmp_path, prompts):
    dense = DenseStep(
        np.random.default_rng(0).normal(0, 0.3, (16, 12)).astype(np.float32), np.ones(12, np.float32), "tanh"
    )
    model = build((), embedding=Embedding("mean", True, 40, lowercase=True, dense=(dense,), prompts=prompts))
    model.save(tmp_path / "out")
    for texts in TEXTS:
        (ours, given), (theirs, _) = run_examples(tmp_path / "out", texts)
        assert len(ours) == 1 + bool(prompts)
        np.testing.assert_allclose(np.concatenate(theirs), np.concatenate(ours), atol=1e-5)
    if "document" in prompts:
        expected = [model.embed([given["query"]], prompt="query"), model.embed(DOCUMENTS, prompt="document")]
        model.save(tmp_path / "onnx", "onnx")
        ((_, variables),) = run_examples(tmp_path / "onnx", texts)
        for found in (np.concatenate(ours), variables["sentence_embedding"]):
            np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize("activation, length", [(SIGMOID, 40), (None, 41)])
def test_a_rerankers_examples_agree(build, tmp_path, activation, length):
    task = SavedTask("classification", ("score",), {"max_length": length, "takes_pairs": True})
    model = build(("pooler", "classifier"), task, cross_encoder=CrossEncoder(activation, length))
    model.save(tmp_path / "out")
    for texts in TEXTS:
        (ours, _), (theirs, _) = run_examples(tmp_path / "out", texts)
        np.testing.assert_allclose(theirs, ours, atol=1e-5)
    if activation is None:
        model.save(tmp_path / "onnx", "onnx")
        ((_, variables),) = run_examples(tmp_path / "onnx", texts)
        np.testing.assert_allclose(variables["logits"].T, ours, atol=1e-4)


def test_a_masked_lms_examples_agree(build, tmp_path):
    model = build(("transform", "masked_lm", "pooler", "next_sentence"))
    model.save(tmp_path / "out")
    mask = model.tokenizer.mask_token
    for texts in ({}, {"text": f"{mask} wrote {mask}. {words(200, 0)}"}):
        ((((ours,),), _), (theirs, _)) = run_examples(tmp_path / "out", texts)
        assert len(theirs) == len(ours["masks"]) == 1 + len(texts)
        for found, expected in zip(theirs, ours["masks"], strict=True):
            assert dict(found) == pytest.approx({guess["token"]: guess["probability"] for guess in expected}, abs=1e-5)
