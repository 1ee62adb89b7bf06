"""The files in which sentence-transformers says how a model's token vectors become an embedding."""

from typing import Any

from bertjax.errors import UserError
from bertjax.interop.bundle import Embedding
from bertjax.system import files

MODULES, LIMITS, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
PATTERNS = (MODULES, LIMITS, PROMPTS, "*Pooling/config.json")
WRITTEN = (MODULES, LIMITS, "1_Pooling/config.json")

_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}


def read(folder: files.Path) -> Embedding | None:
    def optional(name: str) -> Any:
        return files.read_json(folder / name) if (folder / name).exists() else {}

    try:
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in optional(MODULES)}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / MODULES} is not a list of sentence-transformers modules.") from error
    if "Pooling" not in modules:
        return None
    pooling, limits = files.read_json(folder / modules["Pooling"] / "config.json"), optional(LIMITS)
    modes = pooling.get("pooling_mode") or [
        _MODES.get(key, key) for key, chosen in pooling.items() if key.startswith("pooling_mode_") and chosen
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    problems = [f"a {name} module" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    problems += [f"pooling by {mode}"] * (mode not in _MODES.values())
    problems += ["a default prompt"] * bool(optional(PROMPTS).get("default_prompt_name"))
    return Embedding(
        pooling=mode,
        normalize="Normalize" in modules,
        # Newer releases keep the length with the tokenizer.
        max_length=limits.get("max_seq_length") or optional("tokenizer_config.json").get("model_max_length"),
        lowercase=limits.get("do_lower_case", False),
        problem=" and ".join(problems) or None,
    )


def write(embedding: Embedding, folder: files.Path, width: int) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if embedding.normalize else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    modes = {key: mode == embedding.pooling for key, mode in _MODES.items()}
    files.write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | modes)
    files.write_json(folder / LIMITS, {"max_seq_length": embedding.max_length, "do_lower_case": embedding.lowercase})
    files.write_json(folder / MODULES, modules)
