"""ONNX files, run in onnxruntime on padded batches, against our own prediction on packed rows."""

import collections
import dataclasses
import importlib.util
import subprocess
import sys

import numpy as np
import onnx
import pytest

import bertjax
from bertjax import convert
from bertjax.errors import UserError
from bertjax.inference import onnx_export
from bertjax.inference.runner import Network
from bertjax.interop import huggingface, loader
from bertjax.interop.bundle import DenseStep, Embedding, SavedTask
from bertjax.interop.onnx import model_file, translation
from bertjax.model import parameters
from bertjax.model.config import Head, HeadOptions
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.text.examples import lay_out, padded_batch

SHAPES = [(37, 5, 20, 11), (3,), (9, 9), (64, 6)]  # The lengths of each batch's examples.
FAMILIES = ("roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet", "modernbert")
HEADS = {
    "Model": ["last_hidden_state"],
    "ForMaskedLM": ["logits", "last_hidden_state"],
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
    "ForMultipleChoice": ["logits"],
}
TWO_CLASSES = SavedTask("classification", ("no", "yes"))


def random_examples(tokenizer, lengths):
    rng = np.random.default_rng(sum(lengths))
    pieces = [rng.integers(5, len(tokenizer), length - 3).tolist() for length in lengths]
    return [lay_out(tokenizer.template, ids[::2], ids[1::2]) for ids in pieces]


def assert_agrees(bundle, folder, shapes=SHAPES):
    """Returns the names of the file's outputs."""
    network, run = Network(bundle), model_file.open_session(folder / "onnx/model.onnx", threads=1)
    outputs = onnx_export.choose_outputs(bundle, network)
    for lengths in shapes:
        examples = random_examples(bundle.tokenizer, lengths)
        inputs = padded_batch(examples, bundle.tokenizer.pad_id)
        gaps = [max(lengths) - length for length in lengths]
        on_the_left = {name: np.stack(list(map(np.roll, values, gaps))) for name, values in inputs.items()}
        found, found_on_the_left = run(inputs), run(on_the_left)
        for name, output in outputs.items():
            for row, values in enumerate(network.outputs(output.forward, examples)):
                expected = output.of(values)
                np.testing.assert_allclose(found[name][row, : len(expected)], expected, atol=1e-4, rtol=0)
                np.testing.assert_allclose(found_on_the_left[name][row, -len(expected) :], expected, atol=1e-4, rtol=0)
    return list(found)


def operators(file):
    return collections.Counter(node.op_type for node in onnx.load_model(file).graph.node)


def test_convert_writes_the_layout_that_servers_read(make, command, tmp_path):
    bundle = make(("pooler", "classifier"), TWO_CLASSES, hidden_act="gelu_erf")
    huggingface.save(bundle, tmp_path / "source")
    out = tmp_path / "out"
    code, _, log = command(convert, tmp_path / "source", out, "--to", "onnx", "--int8")
    assert code == 0 and "checked with onnxruntime" in log and "identical" not in log
    assert sorted(file.name for file in (out / "onnx").iterdir()) == ["model.onnx", "model_quantized.onnx"]
    for name in ("config.json", "tokenizer.json"):
        assert (out / name).read_bytes() == (tmp_path / "source" / name).read_bytes()
    assert "InferenceSession" in (out / "README.md").read_text()
    with pytest.raises(UserError, match="only as ONNX"):
        loader.load(out)

    for name in ("model.onnx", "model_quantized.onnx"):
        model = onnx.load_model(out / "onnx" / name)
        onnx.checker.check_model(model, full_check=True)
        assert (model.ir_version, model.opset_import[0].version) == (8, 18)
        assert [given.name for given in model.graph.input] == ["input_ids", "attention_mask", "token_type_ids"]
        for tensor in (given.type.tensor_type for given in model.graph.input):
            assert tensor.elem_type == onnx.TensorProto.INT64
            assert [axis.dim_param for axis in tensor.shape.dim] == ["batch_size", "sequence_length"]
    assert assert_agrees(bundle, out) == ["logits"]

    plain, quantized = operators(out / "onnx/model.onnx"), operators(out / "onnx/model_quantized.onnx")
    assert (plain["LayerNormalization"], plain["Softmax"], plain["Erf"], plain["Neg"]) == (5, 2, 2, 0)
    assert (quantized["MatMulInteger"], quantized["MatMul"]) == (6 * 2 + 2, 2 * 2)  # Only attention's own stay.
    inputs = padded_batch(random_examples(bundle.tokenizer, SHAPES[0]), bundle.tokenizer.pad_id)
    exact, rough = (model_file.open_session(out / name)(inputs) for name in (model_file.FLOAT32, model_file.INT8))
    assert 0 < np.abs(exact["logits"] - rough["logits"]).max() < 0.2


def test_an_embedder_has_its_pooling_inside_and_is_written_the_same_each_time(make, tmp_path):
    rng = np.random.default_rng(0)
    dense = DenseStep(rng.normal(0, 0.3, (32, 12)).astype(np.float32), np.ones(12, np.float32), "tanh")
    embedding = Embedding("max and mean", normalize=True, dense=(dense,), truncate_dim=7)
    model = bertjax.Model(dataclasses.replace(make((), modern=True, local_window=8), embedding=embedding))
    model.save(tmp_path / "first", "onnx")
    model.save(tmp_path / "second", "onnx", int8=True)
    file = tmp_path / "first/onnx/model.onnx"
    assert file.read_bytes() == (tmp_path / "second/onnx/model.onnx").read_bytes()
    assert assert_agrees(model.bundle, tmp_path / "first") == ["last_hidden_state", "sentence_embedding"]
    assert [given.name for given in onnx.load_model(file).graph.input] == ["input_ids", "attention_mask"]
    assert operators(file)["Softmax"] == 2  # The two outputs share one encoder.
    quantized = operators(tmp_path / "second" / model_file.INT8)
    assert quantized["MatMulInteger"] == 6 * 2 + 1  # The Dense layer, and all but each gated layer's last.

    ids = np.array([model.predict("the cat sat", "tokens")[0]["input_ids"]] * 2)
    found = model_file.open_session(file)({"input_ids": ids, "attention_mask": np.array([[1] * 5, [0] * 5])})
    np.testing.assert_allclose(found["sentence_embedding"][:1], model.embed("the cat sat"), atol=1e-5)


def test_a_file_that_fails_its_check_is_not_written(make, tmp_path, monkeypatch):
    model = bertjax.Model(make(("pooler", "classifier"), TWO_CLASSES, hidden_act="gelu_erf"))
    monkeypatch.setitem(translation._ELEMENTWISE, "tanh", "Sigmoid")
    with pytest.raises(UserError, match="Nothing was written.*logits differs"):
        model.save(tmp_path / "out", "onnx")
    monkeypatch.delitem(translation._ELEMENTWISE, "tanh")
    with pytest.raises(UserError, match="cannot be written as ONNX.*tanh"):
        model.save(tmp_path / "out", "onnx")
    assert not list(tmp_path.iterdir())


def test_bad_requests_are_refused_before_the_model_is_read(command, tmp_path, monkeypatch):
    code, _, log = command(convert, tmp_path / "absent", tmp_path / "out", "--int8")
    assert code == 1 and "only for --to onnx" in log
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert importlib.util.find_spec("onnxruntime") is None
    code, _, log = command(convert, tmp_path / "absent", tmp_path / "out", "--to", "onnx")
    assert code == 1 and "pip install onnxruntime" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ending", "names"),
    [
        *((family, ending, names) for family in ("bert", *FAMILIES) for ending, names in HEADS.items()),
        *((family, ending, HEADS[ending]) for family in ("gte", "eurobert") for ending in list(HEADS)[:4]),
        ("bert", "ForPreTraining", ["logits", "seq_relationship_logits", "last_hidden_state"]),
        ("albert", "ForPreTraining", ["logits", "seq_relationship_logits", "last_hidden_state"]),
        ("electra", "ForPreTraining", ["logits", "last_hidden_state"]),
    ],
)
def test_every_family_and_head_agrees_with_us_and_with_transformers(tmp_path, monkeypatch, family, ending, names):
    import torch
    from support import families

    monkeypatch.setitem(families.CONFIGS, "bert", families.CONFIGS["mpnet"])
    peer = families.build(family, ending, tmp_path / "source")
    model = bertjax.load(tmp_path / "source")
    model.save(tmp_path / "out", "onnx", int8=True)
    assert assert_agrees(model.bundle, tmp_path / "out") == names

    inputs = padded_batch(random_examples(model.tokenizer, [37]), model.tokenizer.pad_id)
    found = model_file.open_session(tmp_path / "out/onnx/model.onnx")(inputs)
    theirs = families.their_inputs(model.config, inputs["input_ids"][0], inputs["token_type_ids"][0])
    if ending == "ForMultipleChoice":
        theirs = {name: values[None] for name, values in theirs.items()}
    with torch.no_grad():
        expected, *_ = peer(**theirs).to_tuple()
    np.testing.assert_allclose(found[names[0]], expected.numpy(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head", "fields"),
    [
        ("tagging", HeadOptions(features="concat_last_four", bilstm_layers=2, bilstm_size=8), {"hidden_act": "relu"}),
        ("classification", HeadOptions(features="sum_all", bilstm_layers=1, bilstm_size=8), {"hidden_act": "silu"}),
        ("classification", HeadOptions("last", features="second_to_last"), {"causal": True}),
        ("classification", HeadOptions("mean", features="embeddings"), {}),
    ],
)
def test_heads_that_only_bertjax_has(make, tmp_path, kind, head, fields):
    bundle = make((), SavedTask(kind, ("O", "B-X"), dataclasses.asdict(head)), **fields)
    network = TaskNetwork(bundle.config, Head(2, pools=kind != "tagging"), head)
    rng = np.random.default_rng(0)
    shapes = parameters.flatten(parameters.shapes(network, *POSITIONS))
    flat = {name: rng.normal(0, 0.3, leaf.shape).astype(np.float32) for name, leaf in shapes.items()}
    bundle = dataclasses.replace(bundle, params=parameters.unflatten(flat) | bundle.params)
    bertjax.Model(bundle).save(tmp_path / "out", "onnx", int8=True)
    assert assert_agrees(bundle, tmp_path / "out") == ["logits"]


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["cls", "lasttoken and weightedmean and mean_sqrt_len_tokens"])
def test_rows_longer_than_those_traced_and_weights_in_a_second_file(make, tmp_path, monkeypatch, pooling):
    monkeypatch.setattr(model_file, "_MOST_BYTES", 1000)
    bundle = make((), modern=True, local_window=8, max_position_embeddings=2000)
    bundle = dataclasses.replace(bundle, embedding=Embedding(pooling))
    bertjax.Model(bundle).save(tmp_path / "out", "onnx", int8=True)
    written = sorted(file.name for file in (tmp_path / "out/onnx").iterdir())
    assert written == ["model.onnx", "model.onnx_data", "model_quantized.onnx"]
    assert_agrees(bundle, tmp_path / "out", shapes=[(1100, 300)])


@pytest.mark.slow
def test_it_needs_no_pytorch_and_the_cards_example_runs(folder, tmp_path):
    script = "import sys, bertjax.convert as c; sys.modules['torch'] = None; c.main(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "out", "--to=onnx", "--int8"], check=True)
    example = (tmp_path / "out/README.md").read_text().split("```python")[1].split("```")[0]
    names = {}
    exec(example.replace("FOLDER", str(tmp_path / "out")), names)
    assert names["logits"].shape[::2] == (2, len(bertjax.load(folder).tokenizer))


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("name", "least", "most_lost"), [("sst2", 91.0, 1.0), ("stsb", 86.5, 0.5)])
def test_released_models_lose_little_in_int8(shared, name, least, most_lost):
    from benchmarks import onnx_export as benchmark

    scores = getattr(benchmark, name)(shared / "data/glue", batch_size=1)
    assert scores["float32"] > least and scores["float32"] - scores["int8"] <= most_lost
