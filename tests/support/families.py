"""Tiny random models of every family, built by transformers, and what compares one of its models with ours."""

import jax
import numpy as np
import torch
import transformers

import support
from bertjax.interop import families, tensors
from bertjax.model import parameters
from bertjax.text import kinds

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_ROBERTA = _SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}
# As in the released configs, but for the sizes. DeBERTa's buckets are few, so that short texts reach the last one.
CONFIGS = {
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "albert": _SIZES | {"embedding_size": 8},
    "electra": _SIZES | {"embedding_size": 8},
    "deberta-v2": _SIZES
    | {"relative_attention": True, "share_att_key": True, "pos_att_type": "p2c|c2p", "norm_rel_ebd": "layer_norm"}
    | {"position_biased_input": False, "position_buckets": 8, "max_relative_positions": 12},
    "mpnet": _SIZES,
    "camembert": _ROBERTA,
    "gte": _SIZES | {"type_vocab_size": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "nomic_bert": _SIZES,
    "eurobert": _SIZES
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "mask_token_id"), 2),
    "modernbert": _SIZES
    | {"local_attention": 6, "global_attn_every_n_layers": 2, "classifier_pooling": "mean", "pad_token_id": 0}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
}
TASK_ENDINGS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
# (model_type, the ending of a class's name)
CLASSES = [(family, ending) for family in CONFIGS for ending in ("Model", "ForMaskedLM", *TASK_ENDINGS)]
CLASSES = [pair for pair in CLASSES if hasattr(transformers, families.FAMILIES[pair[0]].class_stem + pair[1])]
CLASSES += [("albert", "ForPreTraining"), ("electra", "ForPreTraining")]


def build(family, ending, folder, **fields):
    """Saves a model with `support.TOKENIZER`. Every weight is large and random, so that no mix-up can cancel out."""
    sizes = {"vocab_size": len(support.PIECES), "max_position_embeddings": 66}
    config = transformers.AutoConfig.for_model(family, **sizes | CONFIGS[family] | fields)
    model = getattr(transformers, families.FAMILIES[family].class_stem + ending)(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_scale = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(float(is_scale), 0.3, generator=generator)
    model.save_pretrained(folder)
    kinds.write(support.TOKENIZER, support.path(folder), 64)
    return model.eval()


def open_export(folder):
    """The class that the config names, which must find a tensor for every use."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def packed_row(lengths=(21, 5, 9), length=38):
    """One row of random examples and then padding, and where each example lies. The ids of padding occur in them."""
    rng = np.random.default_rng(0)
    row = {name: np.zeros(length, np.int32) for name in ("input_ids", "token_type_ids", "example_ids", "position_ids")}
    stops = np.cumsum(lengths)
    places = [slice(stop - size, stop) for stop, size in zip(stops, lengths, strict=True)]
    for number, (place, size) in enumerate(zip(places, lengths, strict=True), 1):
        row["input_ids"][place] = rng.integers(2, len(support.PIECES), size)
        row["token_type_ids"][place] = np.arange(size) > size // 2
        row["example_ids"][place] = number
        row["position_ids"][place] = np.arange(size)
    row["input_ids"][[3, stops[0] + 2]] = 1
    row["first_positions"], row["last_positions"] = stops - lengths, stops - 1
    return {name: values[None] for name, values in row.items()}, places


def their_inputs(config, input_ids, token_type_ids):
    """For one example. `config` is ours."""
    inputs = {"input_ids": torch.tensor(np.array([input_ids], np.int64))}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if config.type_vocab_size > 1:
        inputs["token_type_ids"] = torch.tensor(np.array([token_type_ids], np.int64))
    return inputs


def one_by_one(config, batch, places):
    return [their_inputs(config, batch["input_ids"][0, place], batch["token_type_ids"][0, place]) for place in places]


def padded(bundle):
    return parameters.resize_vocabulary(bundle.params, bundle.config.padded_vocab_size)


def under_their_names(bundle, params):
    """Any tree that is shaped like the bundle's padded parameters."""
    unpadded = parameters.resize_vocabulary(jax.device_get(params), bundle.config.vocab_size)
    return tensors.export(unpadded, families.FAMILIES[bundle.family].tensors(bundle.config, bundle.task)).named
