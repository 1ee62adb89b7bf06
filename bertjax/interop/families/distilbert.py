"""transformers' DistilBERT: BERT's network without token types, under other names."""

from collections.abc import Iterator

from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    WITHOUT_EFFECT,
    TransformersFamily,
    read_activation,
    their_activation,
)
from bertjax.interop.names import Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig

# Our name for each setting, and theirs.
_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "max_position_embeddings": "max_position_embeddings",
    "initializer_range": "initializer_range",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_ALIASES = ("hidden_size", "num_hidden_layers", "num_attention_heads")  # transformers takes our name for these too.
_LAYER = {
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "attention_output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "intermediate": "ffn.lin1",
    "output": "ffn.lin2",
    "output_norm": "output_layer_norm",
}


class DistilBert(TransformersFamily):
    model_type = "distilbert"
    title = "DistilBERT"
    class_stem = "DistilBert"

    fixed = {"type_vocab_size": 0, "layer_norm_eps": 1e-12, "attention_output_dropout": False, "pooler_act": "relu"}
    free = (*_FIELDS, "hidden_act", *WITHOUT_EFFECT)

    encoder_prefix = "distilbert."
    bare_starts = ("embeddings.", "transformer.")
    tied = {"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"}

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        # `sinusoidal_pos_embds` says only how the position table began. The stored one is what runs.
        return {
            "num_hidden_layers": 6,
            **{ours: fields[theirs] for ours, theirs in _FIELDS.items() if theirs in fields},
            **{name: fields[name] for name in _ALIASES if name in fields},
            "hidden_act": read_activation(fields, source, "activation"),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        fields = {theirs: getattr(bundle.config, ours) for ours, theirs in _FIELDS.items()}
        fields["activation"] = their_activation(bundle.config.hidden_act)
        return fields

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("distilbert.embeddings", config)
        yield from torch_layers("distilbert.transformer.layer", config, _LAYER)
        yield from torch_module("vocab_transform", "transform/dense")
        yield from torch_module("vocab_layer_norm", "transform/norm")
        yield Tensor("vocab_projector.bias", ("masked_lm/bias",))
        yield from torch_module("pre_classifier", "pooler")
        yield from torch_module("classifier", "classifier")
        yield from torch_module("qa_outputs", "span")
