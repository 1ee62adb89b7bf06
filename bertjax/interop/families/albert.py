"""transformers' ALBERT: narrow embeddings, and one block that runs at every depth."""

from collections.abc import Iterator

from bertjax.interop import config_fields
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import BERT_FIELDS, Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    WITHOUT_EFFECT,
    TransformersFamily,
    read_activation,
    require,
    their_activation,
    write_first_and_last_ids,
)
from bertjax.interop.names import Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig

_SAME_NAMES = (*BERT_FIELDS, "embedding_size")
# transformers' defaults, where they are not BERT's.
_DEFAULTS = {
    "vocab_size": 30000,
    "embedding_size": 128,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "intermediate_size": 16384,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_LAYER = {
    "query": "attention.query",
    "key": "attention.key",
    "value": "attention.value",
    "attention_output": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "intermediate": "ffn",
    "output": "ffn_output",
    "output_norm": "full_layer_layer_norm",
}


class Albert(TransformersFamily):
    model_type = "albert"
    title = "ALBERT"
    class_stem = "Albert"

    fixed = {"shared_layers": True}
    free = (*_SAME_NAMES, *WITHOUT_EFFECT)
    above_zero = ("embedding_size", "type_vocab_size")

    encoder_prefix = "albert."
    bare_starts = ("embeddings.", "encoder.", "pooler.")
    tied = {
        "predictions.decoder.weight": "albert.embeddings.word_embeddings.weight",
        "predictions.decoder.bias": "predictions.bias",
    }

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, num_hidden_groups=1, inner_group_num=1, position_embedding_type="absolute")
        settings = _DEFAULTS | config_fields.settings_in(fields, _SAME_NAMES)
        return settings | {"hidden_act": read_activation(fields, source, default="gelu_new")}

    def write_fields(self, bundle: Bundle) -> Fields:
        return {
            **config_fields.fields_of(bundle.config, _SAME_NAMES),
            **write_first_and_last_ids(bundle.tokenizer.template),
            "hidden_act": their_activation(bundle.config.hidden_act),
        }

    def pretraining_class(self, bundle: Bundle) -> str:
        if "masked_lm" in bundle.params and "next_sentence" in bundle.params:
            return "ForPreTraining"
        return super().pretraining_class(bundle)

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("albert.embeddings", config)
        yield from torch_module("albert.encoder.embedding_hidden_mapping_in", "encoder/embeddings/projection")
        yield from torch_layers("albert.encoder.albert_layer_groups.0.albert_layers", config, _LAYER)
        yield from torch_module("albert.pooler", "pooler")
        yield from torch_module("predictions.dense", "transform/dense")
        yield from torch_module("predictions.LayerNorm", "transform/norm")
        yield Tensor("predictions.bias", ("masked_lm/bias",))
        # Its sentence-order head has the shape and the classes of BERT's next-sentence one: 0 is the true pair.
        yield from torch_module("sop_classifier.classifier", "next_sentence")
        yield from torch_module("classifier", "classifier")
        yield from torch_module("qa_outputs", "span")
