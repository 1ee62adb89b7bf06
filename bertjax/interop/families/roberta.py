"""RoBERTa, XLM-R and CamemBERT: BERT's network, with positions that start after the padding id, and other heads."""

from collections.abc import Iterator

from bertjax.errors import UserError
from bertjax.interop import config_fields, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import BERT_FIELDS, Fields, ModelFields
from bertjax.interop.families.transformers_family import (
    WITHOUT_EFFECT,
    TransformersFamily,
    require,
    require_exact_gelu,
    write_first_and_last_ids,
)
from bertjax.interop.names import Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig

_SAME_NAMES = tuple(name for name in BERT_FIELDS if name != "hidden_act")


class Roberta(TransformersFamily):
    model_type = "roberta"
    title = "RoBERTa"
    class_stem = "Roberta"

    fixed = {"hidden_act": "gelu_erf"}
    free = (*_SAME_NAMES, "causal", "position_offset", *WITHOUT_EFFECT)
    above_zero = ("position_offset", "type_vocab_size")
    default_vocab_size = 50265

    encoder_prefix = "roberta."
    bare_starts = ("embeddings.", "encoder.", "pooler.")
    tied = {
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, position_embedding_type="absolute", add_cross_attention=False)
        require_exact_gelu(fields, source)
        pad_id = fields.get("pad_token_id", 1)
        if not isinstance(pad_id, int) or pad_id < 0:
            raise UserError(f"{source} has pad_token_id={pad_id!r}, but {self.title} counts positions from that id.")
        return {
            "vocab_size": self.default_vocab_size,
            **config_fields.settings_in(fields, _SAME_NAMES),
            **read_positions(fields, source, offset=pad_id + 1),
            "causal": bool(fields.get("is_decoder")),
        }

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        return {
            **config_fields.fields_of(config, _SAME_NAMES),
            **write_positions(config),
            **write_first_and_last_ids(bundle.tokenizer.template),
            "hidden_act": "gelu",
            "is_decoder": config.causal,
        }

    def pretraining_class(self, bundle: Bundle) -> str:
        if "masked_lm" in bundle.params and bundle.config.causal:
            return "ForCausalLM"
        return super().pretraining_class(bundle)

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("roberta.embeddings", config)
        yield from torch_layers("roberta.encoder.layer", config)
        yield from heads("roberta.pooler.dense", task)

    def is_leftover(self, name: str, fields: Fields) -> bool:
        return is_unused_pooler(name, fields)


# MPNet has the same positions and heads.


def read_positions(fields: Fields, source: object, offset: int) -> ModelFields:
    """Returns the config's fields for positions.

    transformers' `max_position_embeddings` counts the table's rows, and ours the tokens that it has room for.
    """
    rows = fields.get("max_position_embeddings", 512)
    if not isinstance(rows, int) or rows <= offset:
        raise UserError(f"{source} has max_position_embeddings={rows!r}, but its first token reads row {offset}.")
    return {"position_offset": offset, "max_position_embeddings": rows - offset}


def write_positions(config: ModelConfig) -> Fields:
    return {"pad_token_id": config.position_offset - 1, "max_position_embeddings": config.position_rows}


def heads(pooler: str, task: SavedTask | None) -> Iterator[Tensor]:
    """A sequence classifier has its own dense layer in place of the module `pooler`. To us, both are the pooler."""
    yield from torch_module("lm_head.dense", "transform/dense")
    yield from torch_module("lm_head.layer_norm", "transform/norm")
    yield Tensor("lm_head.bias", ("masked_lm/bias",))
    if task and task.kind == "classification":
        yield from torch_module("classifier.dense", "pooler")
        yield from torch_module("classifier.out_proj", "classifier")
    else:
        yield from torch_module(pooler, "pooler")
        yield from torch_module("classifier", "classifier")
    yield from torch_module("qa_outputs", "span")


def is_unused_pooler(name: str, fields: Fields) -> bool:
    """Whether a tensor is of the pooler that older transformers saved with every sequence classifier."""
    return "pooler.dense." in name and task_classes.read_kind(fields) == "classification"


class XLMRoberta(Roberta):
    model_type = "xlm-roberta"
    title = "XLM-R"
    class_stem = "XLMRoberta"

    default_vocab_size = 30522


class Camembert(XLMRoberta):
    model_type = "camembert"
    title = "CamemBERT"
    class_stem = "Camembert"
