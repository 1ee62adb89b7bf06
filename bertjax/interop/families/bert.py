"""transformers' BERT."""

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
)
from bertjax.interop.names import Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig


class Bert(TransformersFamily):
    model_type = "bert"
    title = "BERT"
    class_stem = "Bert"

    fixed = {"pre_norm": False, "rotary": False, "gated": False, "use_bias": True, "local_window": 0}
    free = (*BERT_FIELDS, "causal", *WITHOUT_EFFECT)
    above_zero = ("type_vocab_size",)

    encoder_prefix = "bert."
    bare_starts = ("embeddings.", "encoder.", "pooler.")
    tied = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, position_embedding_type="absolute", add_cross_attention=False)
        settings = config_fields.settings_in(fields, BERT_FIELDS)
        settings["hidden_act"] = read_activation(fields, source)
        settings["causal"] = bool(fields.get("is_decoder"))
        return settings

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        fields = config_fields.fields_of(config, BERT_FIELDS)
        fields["hidden_act"] = their_activation(config.hidden_act)
        fields["is_decoder"] = config.causal
        return fields

    def pretraining_class(self, bundle: Bundle) -> str:
        has_masked_lm = "masked_lm" in bundle.params
        if "next_sentence" in bundle.params:
            return "ForPreTraining" if has_masked_lm else "ForNextSentencePrediction"
        if has_masked_lm and bundle.config.causal:
            return "LMHeadModel"
        return super().pretraining_class(bundle)

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("bert.embeddings", config)
        yield from torch_layers("bert.encoder.layer", config)
        yield from torch_module("bert.pooler.dense", "pooler")
        yield from torch_module("cls.predictions.transform.dense", "transform/dense")
        yield from torch_module("cls.predictions.transform.LayerNorm", "transform/norm")
        yield Tensor("cls.predictions.bias", ("masked_lm/bias",))
        yield from torch_module("cls.seq_relationship", "next_sentence")
        yield from torch_module("classifier", "classifier")
        yield from torch_module("qa_outputs", "span")
