"""Every family beside transformers, on tiny random weights."""

import json

import jax
import numpy as np
import optax
import pytest
import support
from safetensors.numpy import load_file, save_file

import bertjax
from bertjax import tasks
from bertjax.interop import families, loader, names, publish
from bertjax.model import heads, parameters
from bertjax.model.config import Execution, HeadOptions
from bertjax.model.encoder import Encoder
from bertjax.model.task_heads import TaskNetwork
from bertjax.tasks.task import from_fields

torch = pytest.importorskip("torch")
peers = pytest.importorskip("support.families")

slow = pytest.mark.slow


def task_logits(bundle, params, batch):
    output = tasks.find(bundle.task.kind).head(bundle.task.labels)
    network = TaskNetwork(bundle.config, output, from_fields(HeadOptions, bundle.task.settings), Execution(scan=True))
    return network.apply({"params": params}, batch)[0]


def assert_close(ours, theirs, name=""):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * max(1, np.abs(theirs).max()), err_msg=name)


def check_masked_lm(family, folder, **fields):
    model = peers.build(family, "ForMaskedLM", folder, **fields)
    bundle = loader.load(folder)
    config = bundle.config
    batch, places = peers.packed_row()
    tokens = places[-1].stop
    batch["masked_positions"] = np.arange(tokens)[None]
    labels = np.random.default_rng(1).integers(0, config.vocab_size, tokens)

    def loss(params):
        logits = heads.PreTraining(config).apply({"params": params}, batch)["masked_lm"][0, :, : config.vocab_size]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(peers.padded(bundle))
    expected = torch.cat([model(**inputs).logits[0] for inputs in peers.one_by_one(config, batch, places)])
    assert_close(logits, expected)

    torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).backward()
    for table_module in model.modules():  # PyTorch withholds the gradient of a table's padding row when it is read.
        if isinstance(table_module, torch.nn.Embedding) and table_module.padding_idx is not None:
            table_module.weight.grad[table_module.padding_idx] = torch.nan
    ours = peers.under_their_names(bundle, gradients)
    for weight in model.parameters():  # Saved in the weights' place, since a file may join and rename them.
        weight.data = weight.grad
    model.save_pretrained(folder / "gradients")
    tied = families.FAMILIES[family].tied
    theirs = {tied.get(name, name): array for name, array in load_file(folder / "gradients/model.safetensors").items()}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        compared = ~np.isnan(gradient)
        assert_close(ours[name][compared], torch.tensor(gradient[compared]), name)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("roberta", "deberta-v2", "gte", "eurobert") else slow)
        for name in peers.CONFIGS
    ],
)
def test_a_packed_row_gives_the_logits_and_gradients_that_transformers_gives_one_by_one(family, tmp_path):
    check_masked_lm(family, tmp_path)


@slow
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("roberta", {"pad_token_id": 0, "type_vocab_size": 2}),
        ("roberta", {"is_decoder": True}),
        ("distilbert", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("albert", {"embedding_size": 16, "hidden_act": "gelu"}),
        ("electra", {"embedding_size": 16}),
        ("electra", {"embedding_size": 32}),
        ("deberta-v2", {"position_biased_input": True, "type_vocab_size": 2, "max_relative_positions": -1}),
        ("modernbert", {"sliding_window": 2}),
        ("gte", {"type_vocab_size": 0}),
        ("eurobert", {"num_key_value_heads": 4}),
        ("nomic_bert", {"hidden_act": "gelu_new"}),
    ],
    ids=str,
)
def test_the_settings_that_released_models_do_not_use_are_followed_too(family, fields, tmp_path):
    check_masked_lm(family, tmp_path, **fields)


def _mostly_slow(family, ending):
    """The quick ones are the classifiers whose activation is not BERT's."""
    is_quick = ending == "ForSequenceClassification" and family in ("distilbert", "electra", "eurobert")
    return pytest.param(family, ending, marks=() if is_quick else slow)


@pytest.mark.parametrize(
    ("family", "ending"), [_mostly_slow(*pair) for pair in peers.CLASSES if pair[1] in peers.TASK_ENDINGS]
)
def test_each_task_head_gives_on_a_packed_row_what_transformers_gives_one_by_one(family, ending, tmp_path):
    model = peers.build(family, ending, tmp_path)
    bundle = loader.load(tmp_path)
    batch, places = peers.packed_row()
    logits = jax.jit(lambda params: task_logits(bundle, params, batch))(peers.padded(bundle))
    for number, inputs in enumerate(peers.one_by_one(bundle.config, batch, places)):
        if ending == "ForMultipleChoice":
            assert_close(logits[number], model(**{name: ids[None] for name, ids in inputs.items()}).logits[0])
        elif ending == "ForQuestionAnswering":
            outputs = model(**inputs)
            assert_close(logits[places[number]], torch.stack([outputs.start_logits[0], outputs.end_logits[0]], -1))
        elif ending == "ForTokenClassification":
            assert_close(logits[places[number]], model(**inputs).logits[0])
        else:
            assert_close(logits[number], model(**inputs).logits[0])


@slow
@pytest.mark.parametrize("pooling", ["bos", "mean"])
def test_euroberts_other_poolings_are_followed(pooling, tmp_path, monkeypatch):
    monkeypatch.setitem(peers.CONFIGS, "eurobert", peers.CONFIGS["eurobert"] | {"classifier_pooling": pooling})
    test_each_task_head_gives_on_a_packed_row_what_transformers_gives_one_by_one(
        "eurobert", "ForSequenceClassification", tmp_path
    )


def test_electras_discriminator_gives_transformers_logits(tmp_path):
    model = peers.build("electra", "ForPreTraining", tmp_path)
    bundle = loader.load(tmp_path)
    batch, places = peers.packed_row()

    @jax.jit
    def forward(params):
        hidden = Encoder(bundle.config, Execution(scan=True)).apply({"params": params["encoder"]}, batch)
        return heads.Discriminator(bundle.config).apply({"params": params["discriminator"]}, hidden)

    expected = torch.cat([model(**inputs).logits[0] for inputs in peers.one_by_one(bundle.config, batch, places)])
    assert_close(forward(peers.padded(bundle))[0, : len(expected)], expected)


@slow
def test_alberts_sentence_order_head_gives_transformers_probabilities(tmp_path):
    model = peers.build("albert", "ForPreTraining", tmp_path)
    ours = bertjax.load(tmp_path)
    pair = [("ban del kir", "lot mus")]
    (ids,) = [result["input_ids"] for result in ours.predict(pair, "tokens")]
    expected = model(**peers.their_inputs(ours.config, ids, [0, 0, 0, 0, 0, 1, 1, 1])).sop_logits.softmax(-1)[0]
    (result,) = ours.predict(pair, "next-sentence")
    assert_close(list(result["probabilities"].values()), expected)


@pytest.mark.parametrize(("family", "ending"), peers.CLASSES)
def test_every_class_goes_back_out_as_itself_with_the_same_tensors(family, ending, assert_same, tmp_path):
    model = peers.build(family, ending, tmp_path / "theirs")
    bundle = loader.load(tmp_path / "theirs")
    assert bundle.family == family
    publish.write(bundle, tmp_path / "ours")
    assert_same(loader.load(tmp_path / "ours"), bundle)
    assert json.loads((tmp_path / "ours/config.json").read_text())["bertjax"]["model"] == {}

    reopened = peers.open_export(tmp_path / "ours")
    assert type(reopened) is type(model)
    torch.testing.assert_close(reopened.state_dict(), model.state_dict(), rtol=0, atol=0)
    batch, places = peers.packed_row()
    inputs, *_ = peers.one_by_one(bundle.config, batch, places)
    if ending == "ForMultipleChoice":
        inputs = {name: ids[None] for name, ids in inputs.items()}
    torch.testing.assert_close(reopened(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize("family", peers.CONFIGS)
def test_parameters_are_counted_as_transformers_counts_them(family, tmp_path):
    model = peers.build(family, "ForMaskedLM", tmp_path, vocab_size=128)
    config = loader.load(tmp_path, weights=False).config
    traced = parameters.pretraining_shapes(config)
    listed = names.encoder_shapes(config) | names.pretraining_head_shapes(config)
    assert {name: leaf.shape for name, leaf in parameters.flatten(traced).items()} == listed
    del traced["pooler"], traced["next_sentence"]
    assert parameters.count(traced, config) == model.num_parameters()


@pytest.mark.parametrize("family", ["distilbert", "albert", "electra", "deberta-v2", "mpnet", "eurobert"])
def test_flops_are_those_that_pytorch_counts(family, tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    model = peers.build(family, "ForMaskedLM", tmp_path, attn_implementation="eager")
    config = loader.load(tmp_path, weights=False).config

    def counted(rows):
        with FlopCounterMode(display=False) as counter:
            model(input_ids=torch.full((rows, 20), 7)).logits.sum().backward()
        return counter.get_total_flops()

    # The difference leaves out what is done once for a whole batch.
    assert config.training_flops(tokens=20, token_pairs=400, predictions=20) == counted(2) - counted(1)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_key_that_is_left_out_means_what_it_means_to_transformers(family):
    fields = {"model_type": family}
    if family == "deberta-v2":
        attention = ("relative_attention", "share_att_key", "pos_att_type", "norm_rel_ebd", "position_buckets")
        fields |= {name: peers.CONFIGS[family][name] for name in attention}
    spelled_out = peers.transformers.AutoConfig.for_model(**fields).to_dict()
    read = families.FAMILIES[family].read_config
    assert read(fields, "short") == read(spelled_out, "long")


@pytest.mark.parametrize(
    ("family", "ending", "leftovers"),
    [
        ("roberta", "ForSequenceClassification", ["roberta.pooler.dense.weight", "roberta.pooler.dense.bias"]),
        ("mpnet", "ForSequenceClassification", ["mpnet.pooler.dense.weight", "mpnet.embeddings.position_ids"]),
        (
            "deberta-v2",
            "Model",
            [
                "deberta.embeddings.position_embeddings.weight",
                "deberta.embeddings.word_embeddings._weight",
                "lm_predictions.lm_head.bias",
                "mask_predictions.dense.weight",
            ],
        ),
    ],
)
def test_tensors_that_transformers_never_reads_change_nothing(family, ending, leftovers, assert_same, tmp_path):
    peers.build(family, ending, tmp_path)
    before = loader.load(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {name: np.ones(3, np.float32) for name in leftovers}, file)
    assert_same(loader.load(tmp_path), before)


def test_of_two_different_masked_lm_biases_the_one_that_transformers_computes_with_is_read(tmp_path):
    peers.build("albert", "ForMaskedLM", tmp_path / "theirs")
    file = tmp_path / "theirs/model.safetensors"
    save_file(load_file(file) | {"predictions.decoder.bias": np.arange(len(support.PIECES), dtype="f")}, file)
    bundle = loader.load(tmp_path / "theirs")
    publish.write(bundle, tmp_path / "ours")
    inputs = peers.their_inputs(bundle.config, range(5, 20), [0] * 15)
    ours, theirs = (peers.open_export(tmp_path / name)(**inputs).logits for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs)


def test_debertas_masked_lm_head_loads_under_the_originals_names_too(tmp_path):
    model = peers.build("deberta-v2", "ForMaskedLM", tmp_path / "theirs", legacy=False)
    bundle = loader.load(tmp_path / "theirs")
    publish.write(bundle, tmp_path / "ours")
    inputs = peers.their_inputs(bundle.config, range(5, 20), None)
    torch.testing.assert_close(peers.open_export(tmp_path / "ours")(**inputs).logits, model(**inputs).logits)


@slow
@pytest.mark.parametrize("family", peers.CONFIGS)
def test_every_family_continues_pretraining_on_a_mesh_as_on_one_device(family, tmp_path):
    start = peers.build(family, "ForMaskedLM", tmp_path / "start")
    (tmp_path / "corpus.txt").write_text(support.as_lines(support.documents()))
    keys = {"init": tmp_path / "start", "data.corpus": tmp_path / "corpus.txt", "data.held_out": 0.1}
    keys |= {"next_sentence": False, "data.examples": "documents", "phases[0].length": 64, "phases[1].length": 64}
    keys |= {"steps": 10, "batch_size": 8, "learning_rate": 3e-3, "log_every": 1}
    flags = ["--config=configs/continue.py", *(f"--config.{key}={value}" for key, value in keys.items())]
    split = ["--config.mesh.fsdp=2", "--config.mesh.model=2"]
    assert support.run_train(*flags, *split, "--workdir", tmp_path / "split") == 0
    assert support.run_train(*flags, "--workdir", tmp_path / "whole") == 0

    losses = {name: [row["loss"] for row in support.metrics(tmp_path / name)] for name in ("split", "whole")}
    np.testing.assert_allclose(losses["split"], losses["whole"], atol=1e-4)
    first, *_, last = [row["loss"] for row in support.metrics(tmp_path / "split", "eval")]
    assert last < first
    assert type(peers.open_export(tmp_path / "split/model")) is type(start)


@slow
@pytest.mark.parametrize("family", peers.CONFIGS)
def test_every_family_fine_tunes_on_pairs_and_transformers_predicts_the_same(family, tmp_path, command):
    from bertjax import finetune

    peers.build(family, "ForMaskedLM", tmp_path / "start")
    rng = np.random.default_rng(0)
    pairs = [(" ".join(rng.choice(support.WORDS[2:], 4)), support.WORDS[index % 2]) for index in range(96)]
    lines = [json.dumps({"a": first, "b": second, "label": second}) for first, second in pairs]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    keys = {"init": tmp_path / "start", "data.path": tmp_path / "data.jsonl", "data.text": "a", "data.text_pair": "b"}
    keys |= {"max_length": 16, "steps": 60, "learning_rate": 5e-3}
    flags = ["--config=configs/finetune/classify.py", *(f"--config.{key}={value}" for key, value in keys.items())]
    code, _, log = command(finetune, *flags, "--workdir", tmp_path / "run")
    assert code == 0, log

    ours, theirs = bertjax.load(tmp_path / "run"), peers.open_export(tmp_path / "run/model")
    assert type(theirs).__name__ == families.FAMILIES[family].class_stem + "ForSequenceClassification"
    results = ours.classify(pairs)
    assert np.mean([result["label"] == second for result, (_, second) in zip(results, pairs, strict=True)]) > 0.9
    (laid_out,) = ours.predict(pairs[:1], "tokens")
    logits = theirs(**peers.their_inputs(ours.config, laid_out["input_ids"], [0] * 6 + [1] * 2)).logits[0]
    found = [results[0]["probabilities"][label] for label in theirs.config.id2label.values()]
    assert_close(found, logits.softmax(-1))
