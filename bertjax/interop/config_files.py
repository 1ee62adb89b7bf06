"""Hugging Face's config.json and the original's bert_config.json.

A format's own fields are the truth, since other tools edit them. The key "bertjax" holds only what they cannot say.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model.config import ModelConfig
from bertjax.system import files

FORMAT_VERSION = 1
NATIVE = "bertjax"  # The model_type of what no transformers class can express, and our key in a config.

Fields = dict[str, Any]

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "initializer_range",
)
_ORIGINAL = (*_SIZES, "hidden_act", "hidden_dropout_prob", "attention_probs_dropout_prob", "type_vocab_size")
_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "gelu_erf": "gelu"}
_THEIR_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_python": "gelu_erf", "swish": "silu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu"
)
_BERT = {"pre_norm": False, "rotary": False, "gated": False, "use_bias": True, "local_window": 0}
_MODERNBERT = {
    "pre_norm": True,
    "rotary": True,
    "gated": True,
    "use_bias": False,
    "type_vocab_size": 0,
    "causal": False,
}
_TASK_CLASSES = {
    "classification": "ForSequenceClassification",
    "span": "ForQuestionAnswering",
    "choice": "ForMultipleChoice",
    "tagging": "ForTokenClassification",
}
_STANDARD_PARTS = {"encoder", "transform", "masked_lm", "pooler", "next_sentence", "classifier", "span"}

log = logging.getLogger(__name__)


def architecture_problem(config: ModelConfig) -> str | None:
    """Why no transformers class can express this model, or None if one can."""

    def needs(wanted: Mapping[str, Any]) -> list[str]:
        return [f"model.{name}={value}" for name, value in wanted.items() if getattr(config, name) != value]

    bert = needs(_BERT) + ["model.type_vocab_size above 0"] * (not config.type_vocab_size)
    if not bert or not (modern := needs(_MODERNBERT)):
        return None
    return f"transformers' BERT would need {', '.join(bert)}, and its ModernBERT {', '.join(modern)}"


def model_problem(bundle: Bundle) -> str | None:
    """`architecture_problem`, for the heads too."""
    config, params, task = bundle.config, bundle.params, bundle.task
    if problem := architecture_problem(config):
        return problem
    if unknown := sorted(params.keys() - _STANDARD_PARTS):
        return f"no transformers class has the part {', '.join(unknown)}"
    if task is None:
        return None
    pooled = task.kind in ("classification", "choice")
    pooling = task.settings.get("pooling", "cls")
    if pooled and pooling not in (("cls", "mean") if config.pre_norm else ("cls",)):
        return f"its transformers class has no {pooling} pooling"
    before = "transform" if config.pre_norm else "pooler" if pooled else "encoder"
    other = params and (before not in params or len(params[head_of(task)]["kernel"]) != config.hidden_size)
    if other or task.settings.get("features", "last") != "last":
        return "its head reads other features than the transformers class does"
    return None


def head_of(task: SavedTask) -> str:
    return "span" if task.kind == "span" else "classifier"


def read(file: files.PathLike) -> Fields:
    fields = files.read_json(file)
    if not isinstance(fields, dict) or not {"model_type", "hidden_size"} & fields.keys():
        raise UserError(f"{file} is not a model's config: it has no hidden_size.")
    if NATIVE in fields:
        files.check_version(fields[NATIVE].get("format_version"), FORMAT_VERSION, file)
    return fields


def model_type(fields: Fields) -> str:
    return fields.get("model_type", "bert")  # The oldest folders have none.


def to_huggingface(bundle: Bundle) -> Fields:
    config, task, tokenizer = bundle.config, bundle.task, bundle.tokenizer
    if model_problem(bundle):
        ours = {"format_version": FORMAT_VERSION, "model": dataclasses.asdict(config)} | _task_entry(task)
        return {"model_type": NATIVE, "architectures": [], NATIVE: ours}
    activation = _ACTIVATIONS.get(config.hidden_act, config.hidden_act)
    fields: Fields = {"architectures": [_class_name(bundle)], "dtype": "float32", "pad_token_id": tokenizer.pad_id}
    if config.pre_norm:
        fields |= _to_modernbert(config, activation)
        fields |= dict.fromkeys(("cls_token_id", "bos_token_id"), tokenizer.cls_id)
        fields |= dict.fromkeys(("sep_token_id", "eos_token_id"), tokenizer.sep_id)
        fields["classifier_pooling"] = "mean" if task and task.settings.get("pooling") == "mean" else "cls"
    else:
        fields |= {"model_type": "bert"} | {name: getattr(config, name) for name in (*_ORIGINAL, "layer_norm_eps")}
        fields |= {"hidden_act": activation, "is_decoder": config.causal}
    if task and task.kind in ("classification", "tagging"):
        fields["id2label"] = {str(index): label for index, label in enumerate(task.labels)}
        fields["label2id"] = {label: index for index, label in enumerate(task.labels)}
        if task.kind == "classification":
            fields["problem_type"] = "regression" if len(task.labels) == 1 else "single_label_classification"
    return fields | _remainder(bundle, from_huggingface(fields, "config.json"))


def from_huggingface(fields: Fields, source: object) -> ModelConfig:
    kind = model_type(fields)
    if kind == "bert":
        _require(fields, source, position_embedding_type="absolute", add_cross_attention=False)
        values = {name: fields[name] for name in (*_ORIGINAL, "layer_norm_eps") if name in fields}
        values |= {"hidden_act": _activation(fields, "hidden_act"), "causal": bool(fields.get("is_decoder"))}
    elif kind == "modernbert":
        values = _from_modernbert(fields, source)
    elif kind == NATIVE:
        values = {}
    else:
        raise UserError(
            f"{source} is a {kind!r} model, and bertjax loads only 'bert' and 'modernbert'. "
            "Run it with transformers, or choose a BERT such as google-bert/bert-base-uncased."
        )
    return _config(values, fields, source)


def task_from_huggingface(fields: Fields, source: object) -> SavedTask | None:
    stored = stored_task(fields)
    if model_type(fields) == NATIVE:
        return stored
    classes = fields.get("architectures") or [""]
    kind = next((kind for kind, ending in _TASK_CLASSES.items() if classes[0].endswith(ending)), None)
    if kind is None:
        return None
    task = stored if stored and stored.kind == kind else SavedTask(kind)
    if kind in ("classification", "tagging"):
        # transformers leaves its default labels out of the file.
        names = fields.get("id2label") or {index: f"LABEL_{index}" for index in range(fields.get("num_labels", 2))}
        labels = tuple(str(names[index]) for index in sorted(names, key=int))
        if len(labels) > 1 and fields.get("problem_type") in ("multi_label_classification", "regression"):
            log.warning("Leaving out the head of %s: its labels are not exclusive classes.", source)
            return None
        task = dataclasses.replace(task, labels=labels)
    pooling = fields.get("classifier_pooling", "cls") if model_type(fields) == "modernbert" else "cls"
    if kind in ("classification", "choice") and pooling != task.settings.get("pooling", "cls"):
        task = dataclasses.replace(task, settings=task.settings | {"pooling": pooling})
    return task


def to_original(bundle: Bundle) -> Fields:
    fields = {name: getattr(bundle.config, name) for name in _ORIGINAL}
    fields["hidden_act"] = fields["hidden_act"].removesuffix("_erf")
    return fields | _remainder(bundle, from_original(fields, "bert_config.json"))


def from_original(fields: Fields, source: object) -> ModelConfig:
    values = {name: fields[name] for name in (*_ORIGINAL, "layer_norm_eps") if name in fields}
    return _config({"type_vocab_size": 16} | values, fields, source)  # The original's default.


def stored_task(fields: Fields) -> SavedTask | None:
    task = fields.get(NATIVE, {}).get("task")
    return task and SavedTask(task["kind"], tuple(task["labels"]), task["settings"])


def _class_name(bundle: Bundle) -> str:
    modern, heads = bundle.config.pre_norm, bundle.params
    if bundle.task:
        ending = _TASK_CLASSES[bundle.task.kind]
    elif "next_sentence" in heads and not modern:
        ending = "ForPreTraining" if "masked_lm" in heads else "ForNextSentencePrediction"
    elif "masked_lm" in heads:
        ending = "LMHeadModel" if bundle.config.causal else "ForMaskedLM"
    else:
        ending = "Model"
    return ("ModernBert" if modern else "Bert") + ending


def _to_modernbert(config: ModelConfig, activation: str) -> Fields:
    local = [bool(config.window(layer)) for layer in range(config.num_hidden_layers)]
    return {
        "model_type": "modernbert",
        **{name: getattr(config, name) for name in _SIZES},
        "hidden_activation": activation,
        "classifier_activation": activation,
        "norm_eps": config.layer_norm_eps,
        "embedding_dropout": config.hidden_dropout_prob,
        "mlp_dropout": config.hidden_dropout_prob,
        "attention_dropout": config.attention_probs_dropout_prob,
        # These keys mean the same to transformers 4 and 5.
        "global_attn_every_n_layers": config.global_every if any(local) else 1,
        "local_attention": config.local_window if any(local) else 128,
        "global_rope_theta": config.rope_theta,
        "local_rope_theta": config.local_rope_theta,
    }


def _from_modernbert(fields: Fields, source: object) -> Fields:
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False)
    activation = fields.get("hidden_activation", "gelu")
    _require(fields, source, **biases, decoder_bias=True, rope_scaling=None, classifier_activation=activation)
    values = {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22, "max_position_embeddings": 8192}
    values |= {name: fields[name] for name in _SIZES if name in fields}
    layers, every = values["num_hidden_layers"], fields.get("global_attn_every_n_layers", 3)
    if types := fields.get("layer_types"):
        every = [*types, "full_attention"].index("full_attention", 1)
        _require(
            fields, source, layer_types=[("sliding" if i % every else "full") + "_attention" for i in range(layers)]
        )
    thetas = {"full_attention": fields.get("global_rope_theta", 160000.0)}
    thetas["sliding_attention"] = fields.get("local_rope_theta", 10000.0) or thetas["full_attention"]
    for layer_type, rope in (fields.get("rope_parameters") or {}).items():
        _require(rope, source, rope_type="default")
        thetas[layer_type] = rope.get("rope_theta", thetas[layer_type])
    return {
        **values,
        **_MODERNBERT,
        "hidden_act": _activation(fields, "hidden_activation"),
        "layer_norm_eps": fields.get("norm_eps", 1e-5),
        "hidden_dropout_prob": fields.get("embedding_dropout", 0.0),
        "attention_probs_dropout_prob": fields.get("attention_dropout", 0.0),
        "rope_theta": thetas["full_attention"],
        "local_rope_theta": thetas["sliding_attention"],
        **({"global_every": every, "local_window": fields.get("local_attention", 128)} if every > 1 else {}),
    }


def _activation(fields: Fields, key: str) -> str:
    name: str = fields.get(key, "gelu")
    return _THEIR_ACTIVATIONS.get(name, name)


def _require(fields: Fields, source: object, **supported: Any) -> None:
    for name, value in supported.items():
        if fields.get(name) not in (None, value):
            raise UserError(
                f"{source} has {name}={fields[name]!r}; bertjax has only {value!r}. Run it with transformers."
            )


def _config(values: Fields, fields: Fields, source: object) -> ModelConfig:
    try:
        return ModelConfig(**values | fields.get(NATIVE, {}).get("model", {}))
    except (UserError, TypeError) as error:
        raise UserError(f"{source}: {error}") from error


def _remainder(bundle: Bundle, said: ModelConfig) -> Fields:
    """Our key, with whatever the format's own fields, which read back as `said`, leave out."""
    model = {name: value for name, value in dataclasses.asdict(bundle.config).items() if value != getattr(said, name)}
    return {NATIVE: {"format_version": FORMAT_VERSION, "model": model} | _task_entry(bundle.task)}


def _task_entry(task: SavedTask | None) -> Fields:
    return {"task": dataclasses.asdict(task)} if task else {}
