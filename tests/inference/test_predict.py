import copy
import dataclasses
import io
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import toy_tokenizer

import bertjax
from bertjax import predict, tasks
from bertjax.errors import UserError
from bertjax.interop import huggingface
from bertjax.interop.bundle import Embedding, SavedTask

TEXTS = ["Hello Émile", "the cat sat . " * 17, "", "on the mat"]


@pytest.fixture(scope="module")
def model(make):
    return bertjax.Model(make(vocab_size=100))  # The table has more rows than there are pieces.


@pytest.fixture
def run(command, folder, tmp_path):
    """Runs predict on a file with this content, and returns (exit code, results, log)."""

    def run(content, *flags, name="in.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code, output, log = command(predict, "--model", folder, "--input", tmp_path / name, *flags)
        return code, [json.loads(line) for line in output.splitlines()], log

    return run


def test_tokens_have_offsets_and_a_literal_mask_is_plain_text(run):
    _, (result,), _ = run(" Émile cats [MASK]", "--task=tokens")
    assert result["tokens"] == ["[CLS]", "Émile", "cat", "##s", "[", "[UNK]", "]", "[SEP]"]
    assert result["input_ids"][:2] == [5, 67]
    assert result["offsets"] == [[0, 0], [1, 6], [7, 10], [10, 11], [12, 13], [13, 17], [17, 18], [0, 0]]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", "\ufeff" + "\r\n".join(TEXTS), ()),
        ("in.txt", "\n".join(TEXTS).encode("cp1252"), ("--encoding", "cp1252")),
        ("in.txt", "\n".join(TEXTS) + "\n\n \t\n", ()),
        ("in.tsv", "\n".join(TEXTS), ("--format", "text")),
        ("IN.JSONL", "\n \n".join(json.dumps({"row": 1, "text": text, "text_pair": None}) for text in TEXTS), ()),
        ("unnamed", "\n" + "\n".join(json.dumps({"Text ": text}) for text in TEXTS), ()),
    ],
    ids=["windows", "encoding", "blank end", "format", "jsonl", "detected"],
)
def test_ordinary_variation_changes_nothing(run, name, content, flags):
    clean = run("\n".join(TEXTS) + "\n", "--task=tokens")
    assert len(clean[1]) == len(TEXTS)
    assert run(content, "--task=tokens", *flags, name=name) == clean


def test_standard_input_and_an_output_file(command, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"question": "cat", "context": "mat"}')))
    output = tmp_path / "new/out.jsonl"
    assert command(predict, "--model", folder / "vocab.txt", "--task=tokens", "--output", output) == (0, "", "")
    assert json.loads(output.read_text())["tokens"] == ["[CLS]", "cat", "[SEP]", "mat", "[SEP]"]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.txt", b"cat\n\xc9mile", (), "line 2, is not utf-8"),
        ("in.jsonl", '{"text": "cat"}\n{"text": "ca', (), "line 2, is not valid JSON"),
        ("in.jsonl", '{"text": "cat"}\n{"sentence": "cat"}', (), "line 2 has no 'text'. Its keys are 'sentence'"),
        ("in.jsonl", '{"text": 5}', (), "must be a string"),
        ("in.txt", '[{"text": "cat"}]', (), "not a JSON object"),
        ("in.csv", "id,review\n1,cat", (), "no column called 'text'"),
        ("in.txt", "cat ||| mat\ncat", ("--task=next-sentence",), "line 2 has one text"),
        ("in.txt", "cat", ("--max-length=81",), "max_length=81 is longer than model.max_position_embeddings=80"),
        ("in.txt", "cat", ("--max-length=2",), "at least 3"),
        ("in.txt", "cat", ("--top-k=0",), "at least 1"),
        ("in.txt", "cat", ("--pooling=cls",), "fill-mask has no option pooling"),
        ("in.txt", "cat", ("--task=features", "--layers", "-1,-3"), "from -2 to 1"),
    ],
)
def test_bad_input_is_refused_before_any_output(run, name, content, flags, message):
    code, results, log = run(content, *flags, name=name)
    assert (code, results) == (1, []) and message in log


def test_an_empty_file_is_reported(run):
    code, results, log = run("\n", "--task=tokens")
    assert (code, results) == (0, []) and "holds no input" in log


def test_the_input_is_never_overwritten(run, tmp_path):
    assert run("cat", "--output", tmp_path / "in.txt")[0] == 1
    assert (tmp_path / "in.txt").read_text() == "cat"


def test_an_untrained_head_is_refused(make):
    model = bertjax.Model(make(heads=("pooler",)))
    assert tasks.default_name(model.bundle, model.parts) == "embed"
    for task in ("fill-mask", "next-sentence"):
        with pytest.raises(UserError, match="has none"):
            model.predict([("cat", "[MASK]")], task)
    with pytest.raises(UserError, match="left to right"):
        bertjax.Model(make(causal=True)).predict("[MASK]", "fill-mask")


def test_results_keep_their_order_and_do_not_depend_on_their_neighbours(model):
    texts = TEXTS + ["cat " * (index % 13) + "mat" for index in range(60)]
    together = model.embed(texts)
    np.testing.assert_allclose(together, np.concatenate([model.embed(text) for text in texts]), atol=1e-5)
    np.testing.assert_array_equal(together, model.embed(texts))
    assert len(np.unique(together.round(3), axis=0)) == len(set(texts))


def test_fill_mask_guesses_only_real_pieces_and_keeps_a_place_for_masks_cut_off(model, caplog):
    inputs = ["no mask", ("[MASK] cat cat cat cat [MASK]", "a[MASK]"), "[MASK]" * 4]
    none, cut, four = model.predict(inputs, top_k=1000, max_length=9)
    assert none == {"masks": []} and "Input 1 has no [MASK]" in caplog.text
    assert list(map(len, cut["masks"])) == [74, 0, 74] and cut["truncated"] == 2
    probabilities = [guess["probability"] for guess in four["masks"][3]]
    assert probabilities == sorted(probabilities, reverse=True) and sum(probabilities) == pytest.approx(1, abs=1e-5)


def test_truncation_is_reported(model, caplog):
    results = model.predict(["cat", "cat " * 100, "cat " * 78, "cat " * 79], "embed")
    assert [result.get("truncated") for result in results] == [None, 22, None, 1]
    assert "Input 2 has 102 tokens" in caplog.text and "2 of 4 inputs" in caplog.text
    np.testing.assert_array_equal(results[1]["embedding"], results[2]["embedding"])


def test_a_folders_own_embedding_settings_are_followed_or_refused(model, folder):
    own = bertjax.Model(dataclasses.replace(model.bundle, embedding=Embedding("cls", True, 4, lowercase=True)))
    own._network = model.network
    first = model.predict("hello cat", "features", layers=[-1])[0]["features"][0]["layers"][0]["values"]
    np.testing.assert_allclose(own.embed("HELLO cat mat")[0], first / np.linalg.norm(first), atol=1e-5)

    huggingface.save(own.bundle, folder)
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("Normalize", "Dense"))
    with pytest.raises(UserError, match="a Dense module"):
        bertjax.load(folder).embed("cat")


def test_input_is_read_one_window_ahead(model):
    read = itertools.count()
    results = model.stream(("cat " * 60 for _ in read), "embed")
    next(results)
    chunk = model.chunk_tokens // 62 + 1
    assert chunk <= next(read) <= 2 * chunk  # The next is read for as long as the devices are busy.


def test_bfloat16_gives_float32_results_close_to_the_exact_ones(run, folder):
    def vectors(*flags):
        _, results, _ = run("\n".join(TEXTS), "--task=embed", *flags)
        return np.array([result["embedding"] for result in results], np.float32)

    exact, rounded = vectors(), vectors("--precision=bfloat16")
    assert 1e-5 < np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()
    model = bertjax.load(folder, precision="bfloat16")
    np.testing.assert_allclose(model.embed(TEXTS), rounded, atol=1e-6)
    assert json.dumps(model.predict(["the [MASK] sat"], "fill-mask") + model.predict(["cat"], "features", layers=[0]))
    with pytest.raises(UserError, match="precision='half' is not one of float32, bfloat16"):
        bertjax.load(folder, precision="half")


@pytest.mark.slow
def test_a_second_call_finds_its_compiled_program(folder, tmp_path):
    environment = os.environ | {"BERTJAX_CACHE_DIR": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    command = [sys.executable, "-m", "bertjax", "predict", f"--model={folder}", "--task=embed"]
    first, second = (
        subprocess.run(command, input="the cat", env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert "cache hit" not in first.stderr and "cache hit" in second.stderr
    assert first.stdout == second.stdout != "" and any((tmp_path / "compiled").iterdir())


def test_a_failed_write_names_the_output_and_leaves_the_old_one(run, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    output = tmp_path / "out.jsonl"
    output.write_text("earlier\n")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a file that was cut short.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # As good as a full disk.
    try:
        code, _, log = run("the cat sat\n" * 2000, "--task=tokens", "--output", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, output.read_text()) == (1, "earlier\n") and str(output) in log
    assert sorted(file.name for file in tmp_path.iterdir() if file.is_file()) == ["in.txt", "out.jsonl"]


@pytest.mark.parametrize("template", toy_tokenizer.TEMPLATES[:2])
def test_masks_are_found_in_both_texts_whatever_the_tokenizer(model, template):
    toy = bertjax.Model(dataclasses.replace(model.bundle, tokenizer=toy_tokenizer.ToyTokenizer(template)))
    toy._network = model.network
    pair = ("ban<mask> del del del<mask>", "<mask> gir")
    (laid_out,) = toy.predict([("ban", "gir")], "tokens")
    assert len(laid_out["tokens"]) == 2 + template.overhead(is_pair=True)
    (cut,) = toy.predict([pair], top_k=1, max_length=5 + template.overhead(is_pair=True))
    assert [len(guesses) for guesses in cut["masks"]] == [1, 0, 1] and cut["truncated"] == 3


def test_a_new_process_gives_the_same_output_and_imports_only_what_it_needs(model, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "in.txt").write_text("the cat")
    script = """if True:
        import sys
        from bertjax import predict
        predict.main(["--task=tokens", *sys.argv[1:]])
        assert not {"jax", "flax", "tensorflow", "huggingface_hub"} & sys.modules.keys()
        predict.main(["--task=embed", *sys.argv[1:]])
        assert not {"tensorflow", "torch", "ml_collections", "huggingface_hub"} & sys.modules.keys()
    """
    flags = ["--model", tmp_path / "model", "--input", tmp_path / "in.txt"]
    output = subprocess.run([sys.executable, "-c", script, *flags], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output.splitlines()[1])["embedding"] == model.embed("the cat")[0].tolist()


def test_every_public_name_exists():
    assert all(callable(getattr(bertjax, name)) for name in bertjax.__all__)


def test_assigned_params_take_effect_in_embed_and_save(make, tmp_path):
    model = bertjax.Model(make(vocab_size=100))
    before = model.embed("the cat")
    changed = copy.deepcopy(model.params)
    changed["encoder"]["layers"]["output_norm"]["bias"][-1] += 1
    model.params = changed
    np.testing.assert_allclose(model.embed("the cat"), before + 1, atol=1e-5)
    model.save(tmp_path / "out")
    np.testing.assert_equal(bertjax.load(tmp_path / "out").params, changed)
    assert "Weights replaced" in (tmp_path / "out/README.md").read_text()


def test_a_classifier_tokenises_each_text_once(make, monkeypatch):
    task = SavedTask("classification", ("a", "b"), {"max_length": 16})
    model = bertjax.Model(make(task=task, heads=("pooler", "classifier")))
    encoded, encode = [], type(model.tokenizer).encode
    monkeypatch.setattr(type(model.tokenizer), "encode", lambda self, text: encoded.append(text) or encode(self, text))
    model.classify(["hello cat", ("the", "mat")])
    assert encoded == ["hello cat", "the", "mat"]
