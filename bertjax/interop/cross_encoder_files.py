"""Where sentence-transformers keeps the settings of a CrossEncoder. The place has changed twice."""

from typing import Any

from bertjax.interop import embedding_files
from bertjax.interop.bundle import CrossEncoder
from bertjax.interop.embedding_files import LIMITS, PROMPTS, Module
from bertjax.system import files

_MODEL_TYPE = "CrossEncoder"
_OLDEST_KEY, _OLDER_KEY = "sbert_ce_default_activation_function", "sentence_transformers"  # In config.json.
_MODULES = [Module("Transformer", "")]
_TASK = {"transformer_task": "sequence-classification"}
_USUAL_TRANSFORMER = _TASK | {
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}


def has_own_modules(folder: files.Path) -> bool:
    """Whether the folder's modules.json is a CrossEncoder's, and so says nothing about embeddings."""
    return embedding_files.read_fields(folder / PROMPTS).get("model_type") == _MODEL_TYPE


def read(folder: files.Path) -> CrossEncoder | None:
    """A classifier's settings, or None if it has none."""
    config = embedding_files.read_fields(folder / "config.json")
    older = config.get(_OLDER_KEY)
    activation = (older.get("activation_fn") if isinstance(older, dict) else None) or config.get(_OLDEST_KEY)
    if not has_own_modules(folder):
        return CrossEncoder(str(activation)) if activation else None

    activation = embedding_files.read_fields(folder / PROMPTS).get("activation_fn") or activation
    problems = [f"a {module.name} module" for module in embedding_files.read_modules(folder) if module not in _MODULES]
    allowed = ("max_seq_length", *embedding_files.SPEED_KEYS)
    problems += embedding_files.unfollowed(embedding_files.read_limits(folder), _USUAL_TRANSFORMER, only=allowed)
    max_length = embedding_files.read_max_length(folder)
    prompts, default_prompt = embedding_files.read_prompts(folder)
    problem = " and ".join(problems) or None
    return CrossEncoder(activation and str(activation), max_length, prompts, default_prompt, problem)


def config_fields(settings: CrossEncoder) -> dict[str, Any]:
    """For config.json, where every release finds the activation."""
    if settings.activation is None:
        return {}
    return {_OLDEST_KEY: settings.activation, _OLDER_KEY: {"activation_fn": settings.activation}}


def write(settings: CrossEncoder, folder: files.Path) -> None:
    """The newest files, if `config_fields` cannot say everything."""
    if settings.activation and not settings.prompts and not settings.max_length:
        return
    overall = {"model_type": _MODEL_TYPE, "prompts": settings.prompts, "default_prompt_name": settings.default_prompt}
    files.write_json(folder / PROMPTS, overall | {"activation_fn": settings.activation})
    files.write_json(folder / LIMITS, _TASK | {"max_seq_length": settings.max_length})
    embedding_files.write_modules(_MODULES, folder)
