"""transformers' MPNet: RoBERTa without token types, and with a learned bias on attention for each distance."""

from collections.abc import Iterator

from bertjax.interop import config_fields
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import SIZES, Fields, ModelFields
from bertjax.interop.families import roberta
from bertjax.interop.families.transformers_family import (
    WITHOUT_EFFECT,
    TransformersFamily,
    require,
    require_exact_gelu,
    write_first_and_last_ids,
)
from bertjax.interop.names import BERT_LAYER, RELATIVE_TABLE, Tensor, torch_embeddings, torch_layers
from bertjax.model.config import ModelConfig

_SAME_NAMES = (*SIZES, "hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps")
# transformers computes with these two whatever the config says.
_POSITION_OFFSET = 2
_BUCKETS = 32
_LAYER = BERT_LAYER | {
    "query": "attention.attn.q",
    "key": "attention.attn.k",
    "value": "attention.attn.v",
    "attention_output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}


class MPNet(TransformersFamily):
    model_type = "mpnet"
    title = "MPNet"
    class_stem = "MPNet"

    fixed = {
        "hidden_act": "gelu_erf",
        "type_vocab_size": 0,
        "position_offset": _POSITION_OFFSET,
        "relative_attention": "scalar",
        "relative_buckets": _BUCKETS,
        "relative_distance": 128,
    }
    free = (*_SAME_NAMES, *WITHOUT_EFFECT)

    encoder_prefix = "mpnet."
    bare_starts = ("embeddings.", "encoder.", "pooler.")
    tied = {
        "lm_head.decoder.weight": "mpnet.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, relative_attention_num_buckets=_BUCKETS)
        require_exact_gelu(fields, source)
        return {
            "vocab_size": 30527,
            **config_fields.settings_in(fields, _SAME_NAMES),
            **roberta.read_positions(fields, source, _POSITION_OFFSET),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        return {
            **config_fields.fields_of(bundle.config, _SAME_NAMES),
            **roberta.write_positions(bundle.config),
            **write_first_and_last_ids(bundle.tokenizer.template),
            "hidden_act": "gelu",
            "relative_attention_num_buckets": _BUCKETS,
        }

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("mpnet.embeddings", config)
        yield Tensor("mpnet.encoder.relative_attention_bias.weight", (RELATIVE_TABLE,))
        yield from torch_layers("mpnet.encoder.layer", config, _LAYER)
        yield from roberta.heads("mpnet.pooler.dense", task)

    def is_leftover(self, name: str, fields: Fields) -> bool:
        return roberta.is_unused_pooler(name, fields)
