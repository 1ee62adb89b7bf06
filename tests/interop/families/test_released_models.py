"""The released models of each family. ELECTRA and DeBERTa-v3 are compared on random weights only."""

import csv
import os

import jax
import numpy as np
import pytest
import support

import bertjax
from bertjax import tasks
from bertjax.config import pretraining
from bertjax.data.labelled import squad
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.interop import loader, publish
from bertjax.model import heads
from bertjax.model.config import Execution, HeadOptions
from bertjax.model.encoder import Encoder
from bertjax.model.task_heads import TaskNetwork
from bertjax.pretraining import batches, recipe
from bertjax.pretraining.inputs import open_inputs
from bertjax.training.workdir import Workdir

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peers = pytest.importorskip("support.families")

pytestmark = [pytest.mark.slow, pytest.mark.large]

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RELEASED = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "distilbert/distilbert-base-uncased",
    SST2,
    SQUAD,
    "albert/albert-base-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    MPNET,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
TEXTS = [
    ("Émile went to the store.", "He bought a gallon of milk."),
    ("Penguins cannot fly, but they swim.",),
    ("It was the best of times, it was the worst of times, it was the age of wisdom. " * 4,),  # Beyond a local window.
]


def our_outputs(bundle, examples):
    """The last layer and any head's logits, from one packed row, with the examples' results end to end."""
    config, execution = bundle.config, Execution(scan=True)
    lengths = [example["input_ids"].shape[1] for example in examples]
    batch, _ = peers.packed_row(lengths, length=sum(lengths))
    for name in ("input_ids", "token_type_ids"):
        batch[name] = np.concatenate([example.get(name, 0 * example["input_ids"]) for example in examples], axis=1)

    @jax.jit
    def forward(params):
        outputs = {"hidden": Encoder(config, execution).apply({"params": params["encoder"]}, batch)[0]}
        if bundle.task:
            network = TaskNetwork(
                config, tasks.find(bundle.task.kind).head(bundle.task.labels), HeadOptions(), execution
            )
            outputs["logits"] = network.apply({"params": params}, batch)[0]
        elif "masked_lm" in params:
            everywhere = batch | {"masked_positions": np.arange(sum(lengths))[None]}
            logits = heads.PreTraining(config, execution).apply({"params": params}, everywhere)["masked_lm"]
            outputs["logits"] = logits[0, :, : config.vocab_size]
        return outputs

    return jax.device_get(forward(peers.padded(bundle)))


@torch.no_grad()
def their_outputs(model, examples):
    hidden = [model.base_model(**example).last_hidden_state[0] for example in examples]
    outputs = {"hidden": torch.cat(hidden).numpy()}
    if model is not model.base_model:
        logits = [torch.stack(model(**example).to_tuple(), dim=-1) for example in examples]
        outputs["logits"] = torch.cat([one.flatten() for one in logits]).numpy()
    return outputs


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_gives_transformers_outputs_and_goes_back_out_as_its_own_class(name, tmp_path):
    bundle = loader.load(name)
    # MPNet's config names a masked-LM head that its file lacks.
    theirs = transformers.AutoModel.from_pretrained(name).eval() if name == MPNET else peers.open_export(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    has_types = bundle.config.type_vocab_size > 1
    examples = [dict(tokenizer(*texts, return_token_type_ids=has_types, return_tensors="pt")) for texts in TEXTS]

    publish.write(bundle, tmp_path / "model")
    reopened = peers.open_export(tmp_path / "model")
    assert type(reopened) is type(theirs)
    for tensor, value in theirs.state_dict().items():
        if tensor != "predictions.bias":  # ALBERT's second bias, which transformers loads but does not compute with.
            assert torch.equal(reopened.state_dict()[tensor], value), tensor
    del reopened

    ours, single = our_outputs(bundle, examples), their_outputs(theirs, examples)
    assert ours.keys() == single.keys()
    ours = {output: values.reshape(single[output].shape) for output, values in ours.items()}
    gaps = {output: np.abs(ours[output] - single[output]).max() for output in ours}
    print(name, {output: f"{gap:.1e}" for output, gap in gaps.items()})
    if beyond := [output for output, gap in gaps.items() if not gap <= 1e-4]:
        double = their_outputs(theirs.double(), examples)
        for output in beyond:
            our_error, their_error = (np.abs(found[output] - double[output]) for found in (ours, single))
            print(f"  {output} from float64: ours {our_error.max():.1e}, transformers' {their_error.max():.1e}")
            # One token in XLM-R magnifies rounding, so the largest error is a single draw that varies with the CPU.
            assert our_error.mean() <= 2 * their_error.mean() and our_error.max() <= 10 * their_error.max()


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "albert/albert-base-v2"])
def test_fill_mask_guesses_what_transformers_guesses(name):
    model = bertjax.load(name)
    text = f"The capital of France is {model.tokenizer.mask_token}."
    ((guesses,),) = [result["masks"] for result in model.predict([text])]
    expected = transformers.pipeline("fill-mask", name)(text)
    print(guesses)
    assert [guess["token"] for guess in guesses] == model.tokenizer.tokens(guess["token"] for guess in expected)
    found = [guess["probability"] for guess in guesses]
    np.testing.assert_allclose(found, [guess["score"] for guess in expected], atol=1e-4)


def test_distilberts_sst2_model_scores_what_its_card_says(shared):
    with open(shared / "data/glue/SST-2/dev.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    results = bertjax.load(SST2).classify([row["sentence"] for row in rows])
    names = {"0": "NEGATIVE", "1": "POSITIVE"}
    accuracy = np.mean([result["label"] == names[row["label"]] for row, result in zip(rows, results, strict=True)])
    print(f"accuracy: {100 * accuracy:.2f}")
    assert round(100 * accuracy, 2) == 91.06


@torch.no_grad()
def test_distilberts_squad_model_gives_the_answers_of_a_plain_search_in_transformers(shared):
    questions = squad.read(TableSource(str(shared / "data/squad/dev-v1.1.json.gz")), ReadOptions())
    tokenizer, peer = transformers.AutoTokenizer.from_pretrained(SQUAD), peers.open_export(SQUAD)
    expected = {}
    for question in questions[::50]:
        encoded = tokenizer(question.question, question.context, return_offsets_mapping=True, return_tensors="pt")
        offsets, context = encoded["offset_mapping"][0], [n for n, side in enumerate(encoded.sequence_ids()) if side]
        if len(offsets) > 384:  # Longer ones go through windows, which BERT-Large's test covers.
            continue
        logits = peer(input_ids=encoded["input_ids"])
        starts, ends = logits.start_logits[0].tolist(), logits.end_logits[0].tolist()
        spans = ((first, last) for first in context for last in context if 0 <= last - first < 30)
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        expected[question.question, question.context] = question.context[offsets[first][0] : offsets[last][1]]
    found = [result["answer"] for result in bertjax.load(SQUAD).answer(list(expected))]
    differing = [pair for pair in zip(found, expected.values(), strict=True) if len(set(pair)) > 1]
    assert len(found) > 200 and len(differing) <= 2, differing  # Ours never begins inside a word.


def held_out_rows(keys, workdir):
    """The masked rows that the run in `workdir` was evaluated on."""
    settings = pretraining.check(support.load_config("configs/continue.py", **keys), workdir)
    inputs = open_inputs(settings, Workdir(support.path(workdir)), weights=False)
    fingerprints = support.store.fingerprints(inputs.store, inputs.sources)
    phases = recipe.build(inputs.settings, inputs.model)
    first, _ = batches.open_feeds(inputs, fingerprints, inputs.tokenizer, phases, None, once_tokenised=lambda: None)
    return first.held_out()["eval"]


@torch.no_grad()
def their_loss(model, rows):
    """With each of a row's examples run alone."""
    losses = []
    for index, example_ids in enumerate(rows["example_ids"]):
        labels = np.full(len(example_ids), -100)
        is_predicted = rows["masked_weights"][index] > 0
        labels[rows["masked_positions"][index][is_predicted]] = rows["masked_ids"][index][is_predicted]
        for number in range(1, example_ids.max() + 1):
            inside = example_ids == number
            logits = model(input_ids=torch.tensor(rows["input_ids"][index, inside][None].astype(int))).logits[0]
            each = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[inside]), reduction="none")
            losses += each[labels[inside] >= 0].tolist()
    return np.mean(losses)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("FacebookAI/roberta-base", 0.15), ("answerdotai/ModernBERT-base", 0.3)],
    ids=["roberta", "modernbert"],
)
def test_continuing_starts_at_transformers_loss_and_lowers_it(name, rate, shared, tmp_path):
    keys = {"init": name, "data.corpus": shared / "data/books", "masking.rate": rate, "keep_best": False}
    keys |= {"steps": 8, "batch_size": 8, "phases.1.length": 128, "data.eval_rows": 16, "data.parallel": False}
    # So few rows at the usual rate would add more noise than they teach.
    keys |= {"learning_rate": 5e-6, "optimizer.name": "bert_adam", "optimizer.beta2": 0.999}
    flags = ["--config=configs/continue.py", *(f"--config.{key}={value}" for key, value in keys.items())]
    (code,), (log,) = support.finish(support.start(flags, tmp_path, env=os.environ | {"XLA_FLAGS": ""}))  # One device.
    assert code == 0, log

    first, *_, last = [row["masked_lm_loss"] for row in support.metrics(tmp_path, "eval")]
    rows = held_out_rows(keys, tmp_path)
    before, after = (peers.open_export(model) for model in (name, tmp_path / "model"))
    expected = [their_loss(before, rows), their_loss(after, rows)]
    print(log, f"{name}: {first:.6f} to {last:.6f}; in transformers {expected[0]:.6f} to {expected[1]:.6f}")
    assert type(after) is type(before)
    np.testing.assert_allclose([first, last], expected, atol=1e-4)
    assert last < first
