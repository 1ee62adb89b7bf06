"""DeBERTa-v3, which transformers runs with its DeBERTa-v2 classes: BERT's block with disentangled attention."""

from collections.abc import Iterator

from bertjax.errors import UserError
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
from bertjax.interop.names import BERT_LAYER, RELATIVE_TABLE, Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig

# transformers' defaults, where they are not BERT's.
_DEFAULTS = {
    "vocab_size": 128100,
    "hidden_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 24,
    "intermediate_size": 6144,
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
}
# v3's attention, which is the only kind that bertjax has. transformers' defaults turn each of these off.
_ATTENTION = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": ["c2p", "p2c"],
    "norm_rel_ebd": "layer_norm",
}
_LAYER = BERT_LAYER | {name: f"attention.self.{name}_proj" for name in ("query", "key", "value")}
# The masked-LM head has BERT's names, unless the config says `legacy: false`. Then it has the original DeBERTa's.
_BERT_HEAD = "cls.predictions."
_ORIGINAL_HEAD = "lm_predictions.lm_head."


class Deberta(TransformersFamily):
    model_type = "deberta-v2"
    title = "DeBERTa-v3"
    class_stem = "DebertaV2"

    fixed = {"relative_attention": "disentangled"}
    free = (*BERT_FIELDS, "absolute_positions", "relative_buckets", "relative_distance", "pooler_act", *WITHOUT_EFFECT)

    encoder_prefix = "deberta."
    bare_starts = ("embeddings.", "encoder.")
    tied = {
        "cls.predictions.decoder.weight": "deberta.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        settings = _DEFAULTS | config_fields.settings_in(fields, BERT_FIELDS)
        hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
        require(fields, source, conv_kernel_size=0, embedding_size=hidden, pooler_hidden_size=hidden)
        if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:  # `ModelConfig` refuses any others.
            require(fields, source, attention_head_size=hidden // heads)
        return {
            **settings,
            **_read_attention(fields, source),
            "hidden_act": read_activation(fields, source),
            "pooler_act": read_activation(fields, source, "pooler_hidden_act"),
            "absolute_positions": bool(fields.get("position_biased_input", True)),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        return {
            **config_fields.fields_of(config, BERT_FIELDS),
            **_ATTENTION,
            "position_buckets": config.relative_buckets // 2,
            "max_relative_positions": config.relative_distance,
            "position_biased_input": config.absolute_positions,
            "hidden_act": their_activation(config.hidden_act),
            "pooler_hidden_act": their_activation(config.pooler_act),
            "legacy": True,
        }

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("deberta.embeddings", config)
        yield Tensor("deberta.encoder.rel_embeddings.weight", (RELATIVE_TABLE,))
        yield from torch_module("deberta.encoder.LayerNorm", "encoder/relative/norm")
        yield from torch_layers("deberta.encoder.layer", config, _LAYER)
        yield from torch_module(_BERT_HEAD + "transform.dense", "transform/dense")
        yield from torch_module(_BERT_HEAD + "transform.LayerNorm", "transform/norm")
        yield Tensor(_BERT_HEAD + "bias", ("masked_lm/bias",))
        yield from torch_module("pooler.dense", "pooler")
        yield from torch_module("classifier", "classifier")
        yield from torch_module("qa_outputs", "span")

    def is_leftover(self, name: str, fields: Fields) -> bool:
        if name.endswith("_embeddings._weight"):  # The original's pre-training keeps these beside the finished tables.
            return True
        if "position_embeddings." in name:
            return not fields.get("position_biased_input", True)
        other_head = _ORIGINAL_HEAD if fields.get("legacy", True) else _BERT_HEAD
        return other_head in name

    def standard_name(self, name: str) -> str:
        name = name.replace(_ORIGINAL_HEAD + "bias", _BERT_HEAD + "bias")
        name = name.replace(_ORIGINAL_HEAD, _BERT_HEAD + "transform.")
        return super().standard_name(name)


def _read_attention(fields: Fields, source: object) -> ModelFields:
    terms = fields.get("pos_att_type") or []
    if isinstance(terms, str):
        terms = [term.strip() for term in terms.lower().split("|")]
    found = {
        "relative_attention": bool(fields.get("relative_attention")),
        "share_att_key": bool(fields.get("share_att_key")),
        "pos_att_type": sorted(terms),
        "norm_rel_ebd": str(fields.get("norm_rel_ebd", "none")).lower(),
    }
    require(found, source, **_ATTENTION)

    each_side = fields.get("position_buckets", -1)
    if not isinstance(each_side, int) or each_side < 1:
        raise UserError(
            f"{source} has position_buckets={each_side!r}; bertjax has only distances that fall into buckets. "
            "Run it with transformers."
        )
    distance = fields.get("max_relative_positions", -1)
    if isinstance(distance, int) and distance < 1:
        distance = fields.get("max_position_embeddings", 512)
    return {"relative_buckets": 2 * each_side, "relative_distance": distance}
