"""transformers' ELECTRA: BERT's network, whose embeddings may have another width. A generator is its masked LM."""

from collections.abc import Iterator

from bertjax.interop import config_fields, names, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import BERT_FIELDS, Fields, ModelFields
from bertjax.interop.families.transformers_family import WITHOUT_EFFECT, TransformersFamily, require, require_exact_gelu
from bertjax.interop.names import Shapes, Tensor, torch_embeddings, torch_layers, torch_module
from bertjax.model.config import ModelConfig

_SAME_NAMES = (*(name for name in BERT_FIELDS if name != "hidden_act"), "embedding_size")
# transformers' defaults, where they are not BERT's.
_DEFAULTS = {"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}


class Electra(TransformersFamily):
    model_type = "electra"
    title = "ELECTRA"
    class_stem = "Electra"

    fixed = {"hidden_act": "gelu_erf", "pooler_act": "gelu_erf"}
    free = (*_SAME_NAMES, "causal", *WITHOUT_EFFECT)
    above_zero = ("type_vocab_size",)

    encoder_prefix = "electra."
    bare_starts = ("embeddings.", "embeddings_project.", "encoder.")
    tied = {"generator_lm_head.weight": "electra.embeddings.word_embeddings.weight"}

    def changes_needed(self, config: ModelConfig) -> list[str]:
        changes = super().changes_needed(config)
        if config.embedding_size == config.hidden_size:  # It has no dense layer between equal widths.
            changes.append("model.embedding_size=0")
        return changes

    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        require(fields, source, position_embedding_type="absolute", add_cross_attention=False)
        require_exact_gelu(fields, source)
        if task_classes.read_kind(fields) == "choice":  # No other class reads these.
            require(fields, source, summary_type="first", summary_use_proj=True, summary_proj_to_labels=False)
            require(fields, source, summary_activation="gelu")
        settings = _DEFAULTS | config_fields.settings_in(fields, _SAME_NAMES)
        if settings["embedding_size"] == settings["hidden_size"]:
            settings["embedding_size"] = 0
        return settings | {"causal": bool(fields.get("is_decoder"))}

    def write_fields(self, bundle: Bundle) -> Fields:
        config = bundle.config
        return {
            **config_fields.fields_of(config, _SAME_NAMES),
            "embedding_size": config.embedding_width,
            "hidden_act": "gelu",
            "is_decoder": config.causal,
        }

    def pretraining_class(self, bundle: Bundle) -> str:
        if "discriminator" in bundle.params:
            return "ForPreTraining"
        if "masked_lm" in bundle.params and bundle.config.causal:
            return "ForCausalLM"
        return super().pretraining_class(bundle)

    def shapes(self, config: ModelConfig, task: SavedTask | None) -> Shapes:
        return {
            **super().shapes(config, task),
            **names.dense_shapes("discriminator/dense", config.hidden_size, config.hidden_size),
            **names.dense_shapes("discriminator/prediction", config.hidden_size, 1),
        }

    def tensors(self, config: ModelConfig, task: SavedTask | None) -> Iterator[Tensor]:
        yield from torch_embeddings("electra.embeddings", config)
        if config.embedding_size:
            yield from torch_module("electra.embeddings_project", "encoder/embeddings/projection")
        yield from torch_layers("electra.encoder.layer", config)
        yield from torch_module("generator_predictions.dense", "transform/dense")
        yield from torch_module("generator_predictions.LayerNorm", "transform/norm")
        yield Tensor("generator_lm_head.bias", ("masked_lm/bias",))
        yield from torch_module("discriminator_predictions.dense", "discriminator/dense")
        yield from torch_module("discriminator_predictions.dense_prediction", "discriminator/prediction")
        # Its encoder has no pooler. The two classes that need one each have their own.
        if task and task.kind == "classification":
            yield from torch_module("classifier.dense", "pooler")
            yield from torch_module("classifier.out_proj", "classifier")
        else:
            yield from torch_module("sequence_summary.summary", "pooler")
            yield from torch_module("classifier", "classifier")
        yield from torch_module("qa_outputs", "span")
