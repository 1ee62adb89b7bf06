"""An embedder's batches and losses, and a reranker's, through the real step."""

import dataclasses
import functools

import hypothesis
import jax
import numpy as np
import pytest
import scipy.special
import support
from hypothesis import strategies
from support import search

from bertjax import tasks
from bertjax.finetuning.run import make_loss
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model import parameters
from bertjax.model.config import HeadOptions
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.tasks.batches import BatchPlan
from bertjax.tasks.search import losses, teachers
from bertjax.tasks.search.embedding import Embedder, EmbeddingSettings
from bertjax.tasks.search.matches import with_answers
from bertjax.tasks.search.pair_files import Lone, Pair
from bertjax.tasks.search.reranking import ListwiseReranker
from bertjax.tasks.task import Setup, Text
from bertjax.training import sharding, state, step
from bertjax.training.optimizer import Optimizer

WORDS = support.WORDS
TEXTS = [" ".join(WORDS[start : start + 1 + start % 7]) for start in range(33)]
CASES = {
    "pairs": [Pair(TEXTS[index], TEXTS[index + 11]) for index in range(11)],
    "negatives": [Pair(TEXTS[index], TEXTS[index + 11], (TEXTS[index + 22],)) for index in range(11)],
    "lists": [Pair(TEXTS[index], TEXTS[index + 11], tuple(TEXTS[22 : 23 + index % 3])) for index in range(11)],
    "scored": [Text(TEXTS[index], TEXTS[index + 11], index % 5 / 2) for index in range(11)],
    "lone": [Lone(text) for text in TEXTS[:11]],
}
# What a teacher has said of each of the "negatives": the three texts' vectors, or the two documents' logits.
ANSWERS = {
    "vectors": np.random.default_rng(0).standard_normal((11, 3, 16)),
    "choices": np.random.default_rng(0).standard_normal((11, 2)),
}
PROMPTS = {"query_prompt": "ban , ", "document_prompt": "pus . "}
NO_DROPOUT = dataclasses.replace(search.CONFIG, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def batches_of(cases, batch_size, packing=True):
    setup = Setup(support.TOKENIZER, (), EmbeddingSettings(max_length=16))
    items = Embedder().items(cases, setup)
    return Embedder().batches(items, BatchPlan(len(items), batch_size, 0, 16, packing), None)


def texts_in(batch, name):
    texts = []
    for slot in batch[name][batch[name] >= 0]:
        row, place = divmod(slot, batch["first_positions"].shape[1])
        ids = batch["input_ids"][row, batch["first_positions"][row, place] + 1 : batch["last_positions"][row, place]]
        texts.append(" ".join(support.TOKENIZER.tokens(ids)))
    return texts


@hypothesis.given(strategies.integers(0, 10**6), strategies.integers(2, 9), strategies.booleans())
def test_a_querys_negatives_are_the_batchs_other_documents_once_each(seed, batch_size, packing):
    rng = np.random.default_rng(seed)

    def draw():  # From few texts, so that they repeat, and in either case.
        return rng.choice([str.lower, str.upper])(TEXTS[rng.integers(6)])

    pairs = [Pair(draw(), draw(), tuple(draw() for _ in range(rng.integers(3)))) for _ in range(14)]
    batches = batches_of(pairs, batch_size, packing)
    shapes = set()
    for number, batch in enumerate(batches.from_step(0, multiple=4)):
        members = [pairs[index] for index in batches.members(number)]
        documents = texts_in(batch, "documents")
        assert texts_in(batch, "queries") == [pair.query.lower() for pair in members]
        assert sorted(documents) == sorted({text.lower() for pair in members for text in (pair.label, *pair.negatives)})
        for pair, target, others in zip(members, batch["targets"], batch["not_negatives"], strict=False):
            query = pair.query.lower()
            related = {query} | {other.label.lower() for other in pairs if other.query.lower() == query}
            assert documents[target] == pair.label.lower()
            assert {documents[other] for other in others if other >= 0} == related & set(documents) - {
                documents[target]
            }
        assert (batch["targets"][len(members) :] == -1).all()
        shapes.add(tuple(array.shape for array in batch.values()))
    (shape,) = shapes
    assert all(first % 4 == 0 for first, *_ in shape)


def test_the_loss_in_blocks_is_the_plain_one_without_the_texts_that_are_not_negatives(monkeypatch):
    monkeypatch.setattr(losses, "_SCORES_AT_ONCE", 10)
    vectors = np.random.default_rng(0).standard_normal((4, 3, 6), np.float32)
    batch = {
        "queries": np.array([0, 1, 2, 3, 4, -1]),
        "documents": np.array([8, 7, 6, 11, -1]),
        "targets": np.array([0, 1, 1, 2, 0, -1]),
        "not_negatives": np.array([[1, 2], [-1, -1], [3, -1], [-1, -1], [-1, -1], [-1, -1]]),
    }
    sums = jax.jit(lambda vectors, batch: losses.in_batch_negatives(vectors, batch, (6, 2), 20.0))(vectors, batch)

    expected = 0
    for width in (6, 2):
        cut = vectors.reshape(12, 6)[:, :width]
        cut = cut / np.linalg.norm(cut, axis=1, keepdims=True)
        logits = 20 * cut[:5] @ cut[[8, 7, 6, 11]].T
        logits[[0, 0, 2], [1, 2, 3]] = -np.inf
        expected -= scipy.special.log_softmax(logits, axis=1)[np.arange(5), batch["targets"][:5]].mean()
    assert sums["loss"].mean() == pytest.approx(expected, rel=1e-5)


@functools.cache
def first_step(form, kind="embedding", config=search.CONFIG, accumulation=1, data=1, fsdp=1, model=1, **keys):
    """The loss, its gradients, and the model before the step."""
    task = ListwiseReranker() if form == "lists" else tasks.find(kind)
    if form == "vectors":
        task = Embedder(teacher=teachers.VectorTeacher.__new__(teachers.VectorTeacher))
        task.teacher.weights = teachers.Weights(queries=0.5, documents=2.0, contrast=0.1)
    settings = task.settings_class(max_length=24, **keys)
    setup = Setup(support.TOKENIZER, (), settings)
    head = HeadOptions(pooling="mean" if kind == "embedding" else "cls", dropout=config.hidden_dropout_prob)
    network = TaskNetwork(config, task.head(()), head)
    params = parameters.initialize(parameters.shapes(network, *POSITIONS), config, 0)
    items = Embedder().items(CASES["negatives"], setup) if form in ANSWERS else task.items(CASES[form], setup)
    if form in ANSWERS:
        items = with_answers(items, scipy.special.softmax(ANSWERS[form], 1) if form == "choices" else ANSWERS[form])
    (batch,) = task.batches(items, BatchPlan(len(items), len(items), 0, 16), setup).from_step(
        0, data * fsdp * accumulation
    )

    mesh = sharding.make_mesh({"data": data, "fsdp": fsdp, "model": model}, jax.devices()[: data * fsdp * model])
    optimizer = Optimizer(beta1=0.0, clip_norm=0.0)  # Its first moment is then the gradient.
    train_step = step.make_step(make_loss(task, network, setup), optimizer, mesh, accumulation=accumulation)
    with jax.set_mesh(mesh):
        on_devices = sharding.put_whole(batch, sharding.batch_sharding(mesh))
        after, metrics = train_step(state.initial(params, mesh), on_devices, step.Controls.of(0, 0.0, 7))
    saved = SavedTask(kind, (), dataclasses.asdict(settings) | dataclasses.asdict(head))
    unpadded = parameters.resize_vocabulary(params, config.vocab_size)
    bundle = task.exported(Bundle(config, support.TOKENIZER, unpadded, saved, family="bert"))
    return metrics.read()["loss"], jax.device_get(after.moments["mean"]), bundle


def assert_close(found, expected):
    """To 1e-5 of the loss, and of the largest gradient."""
    (loss, grads), (expected_loss, expected_grads) = found[:2], expected[:2]
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected_grads))
    assert largest > 1e-3
    gaps = jax.tree.map(lambda ours, theirs: np.abs(ours - theirs).max(), grads, expected_grads)
    assert max(jax.tree.leaves(gaps)) < 1e-5 * largest


def test_cached_gradients_on_a_mesh_are_those_of_the_whole_batch_on_one_device_under_dropout():
    assert_close(first_step("negatives", accumulation=3, data=2), first_step("negatives"))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["negatives", "scored", "lone", *ANSWERS])
@pytest.mark.parametrize(
    "layout", [{"data": 4}, {"accumulation": 4}, {"fsdp": 2, "model": 2, "accumulation": 2}], ids=str
)
def test_no_mesh_or_accumulation_changes_a_loss_under_dropout(form, layout):
    assert_close(first_step(form, widths=(8,), **layout), first_step(form, widths=(8,)))


def their_gradients(ours, network):
    """Both sides' gradients, by the names that transformers has."""
    from support import families

    _, grads, bundle = ours
    named = {name.removeprefix("bert."): grad for name, grad in families.under_their_names(bundle, grads).items()}
    theirs = {name.removeprefix("bert."): weight.grad for name, weight in network.named_parameters()}
    return named, {name: grad.numpy() for name, grad in theirs.items() if grad is not None}


@pytest.mark.slow
@pytest.mark.parametrize(
    "form, keys",
    [
        ("pairs", {}),
        ("negatives", {"widths": (8, 4), "scale": 30.0, **PROMPTS}),
        ("scored", {}),
        ("scored", {"widths": (8, 4)}),
        ("lone", {}),
    ],
    ids=str,
)
def test_an_embedders_loss_and_gradients_are_those_of_sentence_transformers(form, keys, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses as theirs

    if form == "lone":  # Without dropout a text is so like itself that the usual scale leaves no gradient.
        keys = {"scale": 3.0}
    ours = first_step(form, config=NO_DROPOUT, **keys)
    huggingface.save(ours[2], tmp_path)
    peer = SentenceTransformer(str(tmp_path), device="cpu")

    cases, labels = CASES[form], None
    if form == "scored":
        rows, labels = [case[:2] for case in cases], torch.tensor([case.label for case in cases])
    elif form == "lone":
        rows = [(case.text, case.text) for case in cases]
    else:
        rows = [(case.query, case.label, *case.negatives) for case in cases]
    queries, *documents = map(list, zip(*rows, strict=True))
    features = [peer.preprocess(queries, prompt=keys.get("query_prompt"))]
    features += [peer.preprocess(column, prompt=keys.get("document_prompt")) for column in documents]

    loss_class = theirs.CoSENTLoss if form == "scored" else theirs.MultipleNegativesRankingLoss
    loss = loss_class(peer, scale=keys.get("scale", 20.0))
    if "widths" in keys:
        loss = theirs.MatryoshkaLoss(peer, loss, [16, *keys["widths"]])
    value = loss(features, labels)
    value.backward()
    our_grads, their_grads = their_gradients(ours, peer[0].auto_model)
    assert_close((ours[0], our_grads), (value.item(), their_grads))


@pytest.mark.slow
@pytest.mark.parametrize("form", ANSWERS)
def test_a_students_loss_and_gradients_are_those_of_sentence_transformers(form, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer, util
    from sentence_transformers.sentence_transformer import losses as theirs

    ours = first_step(form, config=NO_DROPOUT)
    huggingface.save(ours[2], tmp_path)
    peer = SentenceTransformer(str(tmp_path), device="cpu")
    answers = torch.tensor(ANSWERS[form], dtype=torch.float32)
    queries, documents = peer.preprocess(TEXTS[:11]), TEXTS[11:]
    if form == "vectors":
        loss = theirs.EmbedDistillLoss(peer, distance_metric="cosine")
        of_documents = answers[:, 1:].transpose(0, 1).reshape(22, 16)
        value = 0.5 * loss([queries], answers[:, 0]) + 2 * loss([peer.preprocess(documents)], of_documents)
        columns = [peer.preprocess(TEXTS[start : start + 11]) for start in (0, 11, 22)]
        value += 0.1 * theirs.MultipleNegativesRankingLoss(peer)(columns, None)
    else:  # Every document of the batch is a candidate, and the teacher rules out those that it has not scored.
        logits = torch.full((11, 22), -1e4)
        logits[range(11), range(11)], logits[range(11), range(11, 22)] = answers.T
        loss = theirs.DistillKLDivLoss(peer, similarity_fct=lambda *both: 20 * util.pairwise_cos_sim(*both))
        value = loss([queries, *(peer.preprocess([text] * 11) for text in documents)], logits)
    value.backward()
    our_grads, their_grads = their_gradients(ours, peer[0].auto_model)
    assert_close((ours[0], our_grads), (value.item(), their_grads))


@pytest.mark.slow
def test_a_rerankers_loss_and_gradients_are_those_of_sentence_transformers(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    ours = first_step("negatives", "reranking", NO_DROPOUT)
    huggingface.save(ours[2], tmp_path)
    peer = CrossEncoder(str(tmp_path), device="cpu").eval()
    pairs = CASES["negatives"]
    queries = [pair.query for pair in pairs] * 2
    documents = [pair.label for pair in pairs] + [pair.negatives[0] for pair in pairs]
    value = BinaryCrossEntropyLoss(peer)([queries, documents], torch.tensor([1.0] * len(pairs) + [0.0] * len(pairs)))
    value.backward()
    our_grads, their_grads = their_gradients(ours, peer.model)
    assert_close((ours[0], our_grads), (value.item(), their_grads))


@pytest.mark.slow
def test_a_listwise_rerankers_loss_and_gradients_are_pytorchs_on_any_mesh(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    ours = first_step("lists", "reranking", NO_DROPOUT, accumulation=2, data=2)
    huggingface.save(ours[2], tmp_path)
    peer = CrossEncoder(str(tmp_path), device="cpu").eval()
    each = []
    for query, positive, negatives, _ in CASES["lists"]:
        documents = [positive, *negatives]
        batch = peer.tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
        each.append(-peer.model(**batch).logits[:, 0].log_softmax(0)[0])
    value = torch.stack(each).mean()
    value.backward()
    our_grads, their_grads = their_gradients(ours, peer.model)
    assert_close((ours[0], our_grads), (value.item(), their_grads))
