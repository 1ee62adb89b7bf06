"""transformers' GTE and NomicBERT: BERT's post-norm block, with rotary positions and a gated feed-forward."""

from collections.abc import Iterator, Mapping

from bertjax.interop import config_fields
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import BERT_FIELDS, Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    TransformersFamily,
    read_activation,
    read_rotary_base,
    require,
    require_exact_gelu,
    their_activation,
)
from bertjax.interop.names import LAYERS, WORD_TABLE, Tensor, torch_joined, torch_module
from bertjax.model.config import ModelConfig


class PostNormRotary(TransformersFamily):
    """What the two families share. Their tensors have the names that transformers saves, and not its modules'."""

    tasks = ("classification", "tagging")

    defaults: ModelFields  # transformers', where they are not BERT's.
    embedding_norm: str
    blocks: str  # The list of them.
    matrices: Mapping[str, tuple[str, ...]]  # Each Linear of a block, with the dense layers of ours that it holds.
    norms: tuple[str, str]  # After attention, and after the feed-forward.

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        return {
            **self.defaults,
            **config_fields.settings_in(fields, BERT_FIELDS),
            "hidden_act": read_activation(fields, source, default=self.defaults["hidden_act"]),
            "rope_theta": read_rotary_base(fields, source, default=self.defaults["rope_theta"]),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        return {
            **config_fields.fields_of(config, BERT_FIELDS),
            "hidden_act": their_activation(config.hidden_act),
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        }

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        prefix = self.encoder_prefix
        yield Tensor(f"{prefix}embeddings.word_embeddings.weight", (WORD_TABLE,))
        if config.type_vocab_size:
            yield Tensor(f"{prefix}embeddings.token_type_embeddings.weight", ("encoder/embeddings/token_type",))
        yield from torch_module(prefix + self.embedding_norm, "encoder/embeddings/norm")
        for layer in range(config.num_hidden_layers):
            block = f"{prefix}{self.blocks}.{layer}"
            for theirs, ours in self.matrices.items():
                yield from torch_joined(f"{block}.{theirs}", ours, layer, config)
            for theirs, norm in zip(self.norms, ("attention_norm", "output_norm"), strict=True):
                yield from torch_module(f"{block}.{theirs}", LAYERS + norm, layer)
        yield from torch_module(f"{prefix}pooler.dense", "pooler")
        yield from torch_module("classifier", "classifier")


class Gte(PostNormRotary):
    model_type = "gte"
    title = "GTE"
    class_stem = "Gte"

    fixed = {"rotary": True, "gated": True, "intermediate_bias": False, "hidden_act": "gelu_erf"}
    free = (*(name for name in BERT_FIELDS if name != "hidden_act"), "rope_theta")
    defaults = {
        "vocab_size": 250048,
        "hidden_act": "gelu",
        "attention_probs_dropout_prob": 0.0,
        "max_position_embeddings": 8192,
        "type_vocab_size": 1,
        "rope_theta": 160000.0,
    }

    encoder_prefix = "gte."
    bare_starts = ("embeddings.", "encoder.", "pooler.")
    tied = {"lm_head.decoder.weight": "gte.embeddings.word_embeddings.weight"}
    embedding_norm = "embeddings.LayerNorm"
    blocks = "encoder.layer"
    matrices = {
        "attention.qkv_proj": ("query", "key", "value"),
        "attention.o_proj": ("attention_output",),
        "mlp.up_gate_proj": ("gate", "intermediate"),  # Their gate is the half with the activation, and ours the other.
        "mlp.down_proj": ("output",),
    }
    norms = ("attn_ln", "mlp_ln")

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require_exact_gelu(fields, source)
        return super().read_settings(fields, source)

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from super().tensors(config, task)
        yield from torch_module("lm_head.dense", "transform/dense")
        yield from torch_module("lm_head.norm", "transform/norm")
        yield Tensor("lm_head.decoder.bias", ("masked_lm/bias",))

    def standard_name(self, name: str) -> str:
        return super().standard_name(name.removeprefix("new."))  # The encoder's name in its authors' code.


class NomicBert(PostNormRotary):
    model_type = "nomic_bert"
    title = "NomicBERT"
    class_stem = "NomicBert"

    fixed = {"rotary": True, "gated": True, "intermediate_bias": False, "projection_bias": False}
    free = (*BERT_FIELDS, "rope_theta")
    above_zero = ("type_vocab_size",)
    defaults = {
        "vocab_size": 30528,
        "hidden_act": "silu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
    }

    encoder_prefix = "nomic_bert."
    bare_starts = ("embeddings.", "emb_ln.", "encoder.", "pooler.")
    tied = {
        "cls.predictions.decoder.weight": "nomic_bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    embedding_norm = "emb_ln"
    blocks = "encoder.layers"
    matrices = {
        "attn.Wqkv": ("query", "key", "value"),
        "attn.out_proj": ("attention_output",),
        "mlp.fc11": ("gate",),
        "mlp.fc12": ("intermediate",),
        "mlp.fc2": ("output",),
    }
    norms = ("norm1", "norm2")

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        settings = super().read_settings(fields, source)
        # Keys of its authors' code. transformers ignores them, and would then run another network than theirs.
        require(fields, source, prenorm=False, causal=False, moe_every_n_layers=0, rotary_emb_interleaved=False)
        require(fields, source, rotary_emb_fraction=1, rotary_emb_base=settings["rope_theta"])
        return settings

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from super().tensors(config, task)
        yield from torch_module("cls.predictions.transform.dense", "transform/dense")
        yield from torch_module("cls.predictions.transform.layer_norm", "transform/norm")
        yield Tensor("cls.predictions.bias", ("masked_lm/bias",))
