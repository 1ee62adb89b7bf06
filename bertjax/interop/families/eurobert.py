"""transformers' EuroBERT: Llama's network, without the causal mask."""

from collections.abc import Iterator

from bertjax.interop import config_fields
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import SIZES, Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    TransformersFamily,
    read_activation,
    read_rotary_base,
    require,
    their_activation,
    write_first_and_last_ids,
)
from bertjax.interop.names import LAYERS, OUTPUT_TABLE, WORD_TABLE, Tensor, torch_joined, torch_module
from bertjax.model.config import ModelConfig

_DEFAULT_SIZES = {"vocab_size": 128256, "max_position_embeddings": 8192}  # transformers', where they are not BERT's.
_MATRICES = {
    "self_attn.q_proj": "query",
    "self_attn.k_proj": "key",
    "self_attn.v_proj": "value",
    "self_attn.o_proj": "attention_output",
    "mlp.gate_proj": "intermediate",  # Their gate is the projection with the activation, and ours the other.
    "mlp.up_proj": "gate",
    "mlp.down_proj": "output",
}


class EuroBert(TransformersFamily):
    model_type = "eurobert"
    title = "EuroBERT"
    class_stem = "EuroBert"

    fixed = {
        **dict.fromkeys(("pre_norm", "rms_norm", "rotary", "gated", "untied_head"), True),
        **dict.fromkeys(("use_bias", "embedding_norm"), False),
        "type_vocab_size": 0,
        "hidden_dropout_prob": 0.0,
        "pooler_act": "gelu_erf",
    }
    free = (*SIZES, "key_value_heads", "hidden_act", "attention_probs_dropout_prob", "layer_norm_eps", "rope_theta")
    poolings = ("cls", "mean", "late")
    tasks = ("classification", "tagging")

    encoder_prefix = "model."
    bare_starts = ("embed_tokens.", "layers.", "norm.")

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, attention_bias=False, mlp_bias=False, tie_word_embeddings=False)
        require(fields, source, clf_pooling=fields.get("classifier_pooling", "late"))  # Its name in its authors' code.
        key_value_heads = fields.get("num_key_value_heads") or 0
        return {
            **_DEFAULT_SIZES,
            **config_fields.settings_in(fields, SIZES),
            "key_value_heads": 0 if key_value_heads == fields.get("num_attention_heads", 12) else key_value_heads,
            "hidden_act": read_activation(fields, source, default="silu"),
            "attention_probs_dropout_prob": fields.get("attention_dropout", 0.0),
            "layer_norm_eps": fields.get("rms_norm_eps", 1e-5),
            "rope_theta": read_rotary_base(fields, source, default=10000.0),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        pooling = bundle.task.settings.get("pooling", "cls") if bundle.task else "late"
        return {
            **config_fields.fields_of(config, SIZES),
            **write_first_and_last_ids(bundle.tokenizer.template),
            "mask_token_id": bundle.tokenizer.mask_id,
            "num_key_value_heads": config.key_value_heads or config.num_attention_heads,
            "hidden_act": their_activation(config.hidden_act),
            "attention_dropout": config.attention_probs_dropout_prob,
            "rms_norm_eps": config.layer_norm_eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
            "tie_word_embeddings": False,
            "classifier_pooling": "bos" if pooling == "cls" else pooling,
        }

    def read_pooling(self, fields: Fields) -> str:
        pooling = fields.get("classifier_pooling", "late")
        return "cls" if pooling == "bos" else pooling

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield Tensor("model.embed_tokens.weight", (WORD_TABLE,))
        yield Tensor("model.layers.0.input_layernorm.weight", ("encoder/embeddings/norm/scale",))
        for layer in range(config.num_hidden_layers):
            block = f"model.layers.{layer}"
            for theirs, ours in _MATRICES.items():
                yield from torch_joined(f"{block}.{theirs}", (ours,), layer, config)
            # We name a norm after the step before it, and EuroBERT keeps it with the step that follows.
            is_last = layer == config.num_hidden_layers - 1
            following_norm = "norm" if is_last else f"layers.{layer + 1}.input_layernorm"
            yield Tensor(f"{block}.post_attention_layernorm.weight", (LAYERS + "attention_norm/scale",), layer)
            yield Tensor(f"model.{following_norm}.weight", (LAYERS + "output_norm/scale",), layer)
        yield Tensor("lm_head.weight", (OUTPUT_TABLE,))
        yield from torch_module("dense", "pooler")
        yield from torch_module("classifier", "classifier")
