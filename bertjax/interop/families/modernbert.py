"""transformers' ModernBERT."""

from collections.abc import Iterator

from bertjax.interop import config_fields, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import SIZES, Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    TransformersFamily,
    read_activation,
    require,
    their_activation,
    write_first_and_last_ids,
)
from bertjax.interop.names import LAYERS, WORD_TABLE, Tensor, torch_joined, torch_module
from bertjax.model.config import ModelConfig
from bertjax.text.examples import Template

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# transformers' defaults, where they are not BERT's.
_DEFAULT_SIZES = {
    "vocab_size": 50368,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "max_position_embeddings": 8192,
}
_DEFAULT_WINDOW = 128
# Each matrix of a layer, and the kernels of ours that it holds side by side.
_MATRICES = {
    "attn.Wqkv": ("query", "key", "value"),
    "attn.Wo": ("attention_output",),
    "mlp.Wi": ("intermediate", "gate"),
    "mlp.Wo": ("output",),
}


class ModernBert(TransformersFamily):
    model_type = "modernbert"
    title = "ModernBERT"
    class_stem = "ModernBert"

    fixed = {"pre_norm": True, "rotary": True, "gated": True, "use_bias": False, "type_vocab_size": 0, "causal": False}
    free = (
        *SIZES,
        "hidden_act",
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "layer_norm_eps",
        "rope_theta",
        "local_rope_theta",
        "local_window",
        "global_every",
    )
    poolings = ("cls", "mean")

    encoder_prefix = "model."
    bare_starts = ("embeddings.", "layers.", "final_norm.")
    tied = {"decoder.weight": "model.embeddings.tok_embeddings.weight"}

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        activation = read_activation(fields, source, "hidden_activation")
        if read_activation(fields, source, "classifier_activation") != activation:
            in_head = {"classifier_activation": fields.get("classifier_activation", "gelu")}
            require(in_head, source, classifier_activation=fields.get("hidden_activation", "gelu"))
        require(fields, source, attention_bias=False, mlp_bias=False, norm_bias=False, classifier_bias=False)
        require(fields, source, decoder_bias=True, rope_scaling=None)
        sizes = _DEFAULT_SIZES | config_fields.settings_in(fields, SIZES)
        return {
            **sizes,
            **_read_local_layers(fields, sizes["num_hidden_layers"], source),
            **_read_rotary_bases(fields, source),
            "hidden_act": activation,
            "layer_norm_eps": fields.get("norm_eps", 1e-5),
            "hidden_dropout_prob": fields.get("embedding_dropout", 0.0),
            "attention_probs_dropout_prob": fields.get("attention_dropout", 0.0),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        activation = their_activation(config.hidden_act)
        has_local_layers = any(config.window(layer) for layer in range(config.num_hidden_layers))
        # Without a task, the released models name the mean for a later classifier. `finetune` chooses it too.
        pools_by_mean = bundle.task is None or bundle.task.settings.get("pooling") == "mean"
        return {
            **config_fields.fields_of(config, SIZES),
            "hidden_activation": activation,
            "classifier_activation": activation,
            "norm_eps": config.layer_norm_eps,
            "embedding_dropout": config.hidden_dropout_prob,
            "mlp_dropout": config.hidden_dropout_prob,
            "attention_dropout": config.attention_probs_dropout_prob,
            # These four keys mean the same to transformers 4 and 5.
            "global_attn_every_n_layers": config.global_every if has_local_layers else 1,
            "local_attention": config.local_window if has_local_layers else _DEFAULT_WINDOW,
            "global_rope_theta": config.rope_theta,
            "local_rope_theta": config.local_rope_theta,
            **_write_special_ids(bundle.tokenizer.template),
            "classifier_pooling": "mean" if pools_by_mean else "cls",
        }

    def read_pooling(self, fields: Fields) -> str:
        return fields.get("classifier_pooling", "cls")

    def part_before_output(self, pools: bool) -> str:
        return "transform"

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield Tensor("model.embeddings.tok_embeddings.weight", (WORD_TABLE,))
        yield Tensor("model.embeddings.norm.weight", ("encoder/embeddings/norm/scale",))
        for layer in range(config.num_hidden_layers):
            for theirs, ours in _MATRICES.items():
                yield from torch_joined(f"model.layers.{layer}.{theirs}", ours, layer, config)
            # We name a norm after the step before it, and ModernBERT after the step that follows.
            is_last = layer == config.num_hidden_layers - 1
            following_norm = "final_norm" if is_last else f"layers.{layer + 1}.attn_norm"
            yield Tensor(f"model.layers.{layer}.mlp_norm.weight", (LAYERS + "attention_norm/scale",), layer)
            yield Tensor(f"model.{following_norm}.weight", (LAYERS + "output_norm/scale",), layer)
        yield Tensor("head.dense.weight", ("transform/dense/kernel",), transposed=True)
        yield Tensor("head.norm.weight", ("transform/norm/scale",))
        yield Tensor("decoder.bias", ("masked_lm/bias",))
        # Every task's output layer is called `classifier`.
        yield from torch_module("classifier", task_classes.output_part(task) or "classifier")


def _read_local_layers(fields: Fields, layers: int, source: object) -> ModelFields:
    global_every = fields.get("global_attn_every_n_layers", 3)
    if layer_types := fields.get("layer_types"):  # transformers 5 lists every layer.
        global_every = [*layer_types, _GLOBAL].index(_GLOBAL, 1)  # The place of the second global layer.
        regular = [_LOCAL if layer % global_every else _GLOBAL for layer in range(layers)]
        require(fields, source, layer_types=regular)
    if global_every > 1:
        window = fields.get("local_attention", _DEFAULT_WINDOW)
        if fields.get("sliding_window"):  # The distance to each side.
            window = 2 * fields["sliding_window"]
        return {"global_every": global_every, "local_window": window}
    return {}


def _read_rotary_bases(fields: Fields, source: object) -> ModelFields:
    bases = {_GLOBAL: fields.get("global_rope_theta", 160000.0)}
    bases[_LOCAL] = fields.get("local_rope_theta", 10000.0) or bases[_GLOBAL]
    for layer_type, rope in (fields.get("rope_parameters") or {}).items():  # As transformers 5 writes them.
        require(rope, source, rope_type="default")
        bases[layer_type] = rope.get("rope_theta", bases[layer_type])
    return {"rope_theta": bases[_GLOBAL], "local_rope_theta": bases[_LOCAL]}


def _write_special_ids(template: Template) -> Fields:
    ids = write_first_and_last_ids(template)
    return ids | {"cls_token_id": ids["bos_token_id"], "sep_token_id": ids["eos_token_id"]}
