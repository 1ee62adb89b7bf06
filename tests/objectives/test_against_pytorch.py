"""Each objective's losses and gradients, against plain PyTorch on transformers' models, one example at a time."""

import numpy as np
import pytest
import support
import torch
import transformers
from support import families, objectives
from support.objectives import ALBERT, DEBERTA, ELECTRA, OUTPUTS, RELATIONS
from torch.nn import functional

from bertjax.interop import huggingface, loader
from bertjax.model import parameters
from bertjax.objectives import replaced_tokens

pytestmark = pytest.mark.slow


def with_padding_trained(module):
    """A random or sampled piece may be the padding one. PyTorch gives its row no gradient, where the original does."""
    module.get_input_embeddings().padding_idx = None
    return module


def exported(objective, params, folder):
    """For each of the objective's models, transformers' module and our bundle."""
    found = {}
    for name, bundle in objective.export(params, support.TOKENIZER).items():
        huggingface.save(bundle, folder / name)
        found[name] = with_padding_trained(families.open_export(folder / name)), loader.load(folder / name)
    return found


def inputs_of(config, batch, example, input_ids=None):
    if input_ids is None:
        input_ids = batch["input_ids"][example.row, example.places]
    return families.their_inputs(config, input_ids, batch["token_type_ids"][example.row, example.places])


def labels_of(batch, example):
    return torch.tensor(batch["masked_ids"][example.row, example.slots], dtype=torch.long)


def assert_same_metrics(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, abs=1e-4, rel=0
    )


@pytest.mark.parametrize(
    "keys",
    [ELECTRA, ELECTRA | {"generator.sharing": "disentangled"}, DEBERTA],
    ids=["electra", "electra-disentangled", "deberta"],
)
def test_replaced_tokens(keys, tmp_path):
    objective = objectives.resolve(tmp_path, keys)
    params, batch = objectives.randomized(objective.shapes()), objectives.rows_for(objective)
    metrics, gradients, row_keys = objectives.loss_and_gradients(objective, params, batch)

    models = exported(objective, params, tmp_path)
    (their_model, our_model), (their_generator, our_generator) = models["model"], models["generator"]
    if objective.sharing == "tied":
        their_generator.electra.embeddings = their_model.electra.embeddings
        their_generator.generator_lm_head.weight = their_model.electra.embeddings.word_embeddings.weight
    head = {  # For DeBERTa, whose classes in transformers have no such head.
        (layer, name): torch.tensor(array, requires_grad=True)
        for layer, arrays in params["discriminator"].items()
        for name, array in arrays.items()
    }

    def detect(inputs):
        if keys is not DEBERTA:
            return their_model(**inputs).logits[0]
        hidden = their_model(**inputs).last_hidden_state[0]
        hidden = functional.gelu(hidden @ head["dense", "kernel"] + head["dense", "bias"])
        return (hidden @ head["prediction", "kernel"] + head["prediction", "bias"])[:, 0]

    predictions, labels, verdicts, truths = [], [], [], []
    for example in objectives.unpack(batch):
        logits = their_generator(**inputs_of(objective.model, batch, example)).logits[0, example.masked]
        positions = example.places[example.masked]
        samples = replaced_tokens.sample(logits.detach().numpy(), positions, row_keys.sampling[example.row])
        original = batch["input_ids"][example.row, example.places]
        original[example.masked] = labels_of(batch, example)
        corrupted = original.copy()
        corrupted[example.masked] = samples
        predictions.append(logits)
        labels.append(labels_of(batch, example))
        verdicts.append(detect(inputs_of(objective.model, batch, example, corrupted)))
        truths.append(torch.tensor(corrupted != original))

    verdicts, truths = torch.cat(verdicts), torch.cat(truths)
    assert 0 < truths.sum() < batch["masked_weights"].sum()  # Some samples hit the original piece.
    caught = (truths & (verdicts > 0)).sum()
    expected = {
        "masked_lm_loss": functional.cross_entropy(torch.cat(predictions), torch.cat(labels)),
        "replaced_loss": functional.binary_cross_entropy_with_logits(verdicts, truths.float()),
        "replaced_precision": caught / (verdicts > 0).sum().clamp(min=1),
        "replaced_recall": caught / truths.sum(),
        "replaced_share": truths.float().mean(),
    }
    expected["loss"] = expected["masked_lm_loss"] + 50 * expected["replaced_loss"]
    expected["loss"].backward()
    assert_same_metrics(metrics, expected)

    # Under disentangled sharing, transformers' two models have separate tables, whose gradients are the delta's and
    # the shared table's.
    model_gradients = parameters.discriminator_params(gradients, detach=np.zeros_like)
    objectives.assert_same_gradients(their_model, families.under_their_names(our_model, model_gradients))
    generator_gradients = parameters.generator_params(gradients)
    objectives.assert_same_gradients(their_generator, families.under_their_names(our_generator, generator_gradients))
    if keys is DEBERTA:
        for (layer, name), weight in head.items():
            np.testing.assert_allclose(gradients["discriminator"][layer][name], weight.grad, atol=1e-4, rtol=0)


def test_distilberts_three_losses(teacher, tmp_path):
    objective = objectives.resolve(tmp_path, objectives.with_teacher(OUTPUTS, teacher))
    params, batch = objectives.randomized(objective.shapes()), objectives.rows_for(objective)
    metrics, gradients, _ = objectives.loss_and_gradients(objective, params, batch)
    their_student, our_student = exported(objective, params, tmp_path)["model"]
    their_teacher = families.open_export(teacher).requires_grad_(False)

    examples = list(objectives.unpack(batch))
    inputs = [inputs_of(objective.model, batch, example) | {"output_hidden_states": True} for example in examples]
    learned, taught = [their_student(**one) for one in inputs], [their_teacher(**one) for one in inputs]

    def softened(outputs):
        return functional.log_softmax(torch.cat([output.logits[0] for output in outputs]) / 2, dim=-1)

    def states(outputs):
        return torch.cat([output.hidden_states[-1][0] for output in outputs])

    masked = torch.cat([output.logits[0, example.masked] for output, example in zip(learned, examples, strict=True)])
    expected = {
        "soft_loss": 4 * functional.kl_div(softened(learned), softened(taught), reduction="batchmean", log_target=True),
        "masked_lm_loss": functional.cross_entropy(masked, torch.cat([labels_of(batch, one) for one in examples])),
        "cosine_loss": functional.cosine_embedding_loss(states(learned), states(taught), torch.ones(1)),
    }
    expected["loss"] = 5 * expected["soft_loss"] + 2 * expected["masked_lm_loss"] + expected["cosine_loss"]
    expected["loss"].backward()
    assert_same_metrics(metrics, expected)
    objectives.assert_same_gradients(their_student, families.under_their_names(our_student, gradients))


@pytest.mark.parametrize("layers, scan", [(1, False), (3, True)])
def test_minilms_relations(teacher, tmp_path, layers, scan):
    keys = objectives.with_teacher(RELATIONS, teacher) | {"model.num_hidden_layers": layers}
    objective = objectives.resolve(tmp_path, keys)
    params, batch = objectives.randomized(objective.shapes()), objectives.rows_for(objective)
    metrics, gradients, _ = objectives.loss_and_gradients(objective, params, batch, scan=scan)
    huggingface.save(objective.export(params, support.TOKENIZER)["model"], tmp_path / "student")
    their_student = transformers.BertModel.from_pretrained(tmp_path / "student", add_pooling_layer=False).eval()
    with_padding_trained(their_student)
    their_teacher = families.open_export(teacher).bert.requires_grad_(False)

    def relations(model, layer, inputs):
        """Log-probabilities [query, key or value; relation heads; tokens; tokens] at a layer counted from 1."""
        hidden = model(**inputs, output_hidden_states=True).hidden_states[layer - 1][0]
        attention = model.encoder.layer[layer - 1].attention.self
        projected = torch.stack([attention.query(hidden), attention.key(hidden), attention.value(hidden)])
        split = projected.unflatten(-1, (4, -1)).transpose(1, 2)
        return functional.log_softmax(split @ split.mT / split.shape[-1] ** 0.5, dim=-1)

    total = 0
    for example in objectives.unpack(batch):
        inputs = inputs_of(objective.model, batch, example)
        learned, taught = relations(their_student, layers, inputs), relations(their_teacher, 2, inputs)
        total += functional.kl_div(learned, taught, reduction="sum", log_target=True) / 4
    loss = total / (batch["example_ids"] > 0).sum()
    loss.backward()
    assert_same_metrics(metrics, {"relation_loss": loss, "loss": loss})
    our_student = loader.load(tmp_path / "student")
    objectives.assert_same_gradients(their_student, families.under_their_names(our_student, gradients))


def test_alberts_masked_words_and_sentence_order(tmp_path):
    objective = objectives.resolve(tmp_path, ALBERT)
    params, batch = objectives.randomized(objective.shapes()), objectives.rows_for(objective)
    metrics, gradients, _ = objectives.loss_and_gradients(objective, params, batch)
    theirs, ours = exported(objective, params, tmp_path)["model"]
    assert isinstance(theirs, transformers.AlbertForPreTraining)

    examples = list(objectives.unpack(batch))
    outputs = [theirs(**inputs_of(objective.model, batch, example)) for example in examples]
    masked = [output.prediction_logits[0, example.masked] for output, example in zip(outputs, examples, strict=True)]
    orders = torch.tensor(batch["next_sentence_labels"][batch["next_sentence_weights"] > 0], dtype=torch.long)
    expected = {
        "masked_lm_loss": functional.cross_entropy(
            torch.cat(masked), torch.cat([labels_of(batch, example) for example in examples])
        ),
        "next_sentence_loss": functional.cross_entropy(torch.cat([output.sop_logits for output in outputs]), orders),
    }
    expected["loss"] = expected["masked_lm_loss"] + expected["next_sentence_loss"]
    expected["loss"].backward()
    assert_same_metrics(metrics, expected)
    objectives.assert_same_gradients(theirs, families.under_their_names(ours, gradients))
