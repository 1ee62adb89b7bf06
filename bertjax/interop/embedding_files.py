"""The files in which sentence-transformers says how a model's token vectors become an embedding."""

from typing import Any

from bertjax.errors import UserError
from bertjax.interop.bundle import Embedding
from bertjax.system import files

MODULES = "modules.json"
LIMITS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"  # Where we write it. A folder's own modules.json may name another place.
PATTERNS = (MODULES, LIMITS, PROMPTS, "*Pooling/config.json")
WRITTEN = (MODULES, LIMITS, POOLING)

_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}


def read(folder: files.Path) -> Embedding | None:
    """A folder's settings, or None if it has none."""
    modules = _read_modules(folder)
    if "Pooling" not in modules:
        return None
    pooling = _pooling(files.read_json(folder / modules["Pooling"] / "config.json"))
    limits = _read_optional(folder / LIMITS)
    max_length = limits.get("max_seq_length")
    if not max_length:  # Newer releases keep the length with the tokenizer.
        max_length = _read_optional(folder / "tokenizer_config.json").get("model_max_length")

    problems = [f"a {name} module" for name in modules if name not in _KNOWN_MODULES]
    if pooling not in _POOLINGS.values():
        problems.append(f"pooling by {pooling}")
    if _read_optional(folder / PROMPTS).get("default_prompt_name"):
        problems.append("a default prompt")
    return Embedding(
        pooling=pooling,
        normalize="Normalize" in modules,
        max_length=max_length,
        lowercase=limits.get("do_lower_case", False),
        problem=" and ".join(problems) or None,
    )


def write(embedding: Embedding, folder: files.Path, width: int) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if embedding.normalize:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    switches = {key: pooling == embedding.pooling for key, pooling in _POOLINGS.items()}
    files.write_json(folder / POOLING, {"word_embedding_dimension": width} | switches)
    files.write_json(folder / LIMITS, {"max_seq_length": embedding.max_length, "do_lower_case": embedding.lowercase})
    files.write_json(folder / MODULES, modules)


def _read_optional(file: files.Path) -> Any:
    return files.read_json(file) if file.exists() else {}


def _read_modules(folder: files.Path) -> dict[str, str]:
    """The subfolder of each module, by the name of its class."""
    modules = {}
    try:
        for module in _read_optional(folder / MODULES):
            _, _, class_name = module["type"].rpartition(".")
            modules[class_name] = module["path"]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / MODULES} is not a list of sentence-transformers modules.") from error
    return modules


def _pooling(fields: dict[str, Any]) -> str:
    """Newer releases name one pooling or list several. Older ones have a switch for each."""
    chosen = fields.get("pooling_mode")
    if not chosen:
        switched_on = [key for key, is_on in fields.items() if key.startswith("pooling_mode_") and is_on]
        chosen = [_POOLINGS.get(key, key) for key in switched_on]
    return chosen if isinstance(chosen, str) else " and ".join(chosen)
