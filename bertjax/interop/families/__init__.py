"""The table of families. A family is one `model_type` of Hugging Face folders, with its config and tensor names."""

from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.interop.config_fields import Fields
from bertjax.interop.families.albert import Albert
from bertjax.interop.families.base import Family, Native
from bertjax.interop.families.bert import Bert
from bertjax.interop.families.deberta import Deberta
from bertjax.interop.families.distilbert import DistilBert
from bertjax.interop.families.electra import Electra
from bertjax.interop.families.eurobert import EuroBert
from bertjax.interop.families.gte import Gte, NomicBert
from bertjax.interop.families.modernbert import ModernBert
from bertjax.interop.families.mpnet import MPNet
from bertjax.interop.families.roberta import Camembert, Roberta, XLMRoberta
from bertjax.interop.families.transformers_family import TransformersFamily
from bertjax.model.config import ModelConfig

# By `model_type`. A new model takes the first that can express it, so the order matters.
FAMILIES: dict[str, TransformersFamily] = {
    "bert": Bert(),
    "modernbert": ModernBert(),
    "roberta": Roberta(),
    "xlm-roberta": XLMRoberta(),
    "distilbert": DistilBert(),
    "albert": Albert(),
    "electra": Electra(),
    "deberta-v2": Deberta(),
    "mpnet": MPNet(),
    "camembert": Camembert(),
    "gte": Gte(),
    "nomic_bert": NomicBert(),
    "eurobert": EuroBert(),
}
NATIVE = Native()  # For a model that none of them can express.


def of_config(fields: Fields, source: object) -> Family:
    """The family that a config.json names. Messages call the model `source`."""
    model_type = fields.get("model_type", "bert")  # The oldest folders have none.
    if model_type == NATIVE.model_type:
        return NATIVE
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    raise UserError(
        f"{source} is a {model_type!r} model, a family that bertjax lacks. Run it with transformers, or choose a model "
        f"whose config.json has one of these as its model_type: {', '.join(FAMILIES)}."
    )


def for_export(bundle: Bundle) -> Family:
    """The family that a model is saved as: its own if that can express it, or else the first that can."""
    for family in _own_first(bundle):
        if family.can_express(bundle):
            return family
    return NATIVE


def architecture_problem(config: ModelConfig) -> str | None:
    """Why no transformers class can express this encoder, or None if one can."""
    nearest = min(FAMILIES.values(), key=lambda family: len(family.changes_needed(config)))
    changes = nearest.changes_needed(config)
    if not changes:
        return None
    return f"the nearest family, {nearest.title}, would need {', '.join(changes)}"


def model_problem(bundle: Bundle) -> str | None:
    """`architecture_problem`, for the heads too."""
    if for_export(bundle) is not NATIVE:
        return None
    for family in _own_first(bundle):
        if not family.changes_needed(bundle.config):
            return family.head_problem(bundle)
    return architecture_problem(bundle.config)


def _own_first(bundle: Bundle) -> list[TransformersFamily]:
    own = [family for name, family in FAMILIES.items() if name == bundle.family]
    others = [family for name, family in FAMILIES.items() if name != bundle.family]
    return own + others
