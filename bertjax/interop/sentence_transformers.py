"""The files in which sentence-transformers keeps the settings of an embedder or a CrossEncoder, and their prompts.

Each setting is followed, or changes no result, or is named in `problem`.
"""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from bertjax.errors import UserError
from bertjax.interop import tensors, torch_files
from bertjax.interop.bundle import CrossEncoder, DenseStep, Embedding
from bertjax.system import files

MODULES = "modules.json"
LIMITS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"  # Where we write it. A folder's own modules.json may name another place.
PATTERNS = (MODULES, LIMITS, PROMPTS, "*Pooling/config.json")
RARE_PATTERNS = ("sentence_*_config.json", "*Dense/config.json", "*Dense/*model.*", "*Normalize/config.json")
_OLD_LIMITS = [
    f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_KNOWN_ORDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# In the order in which sentence-transformers joins them.
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "linear",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu_erf",
    "torch.nn.modules.activation.SiLU": "silu",
}
_USUAL_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_ON_THE_EMBEDDING = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
SPEED_KEYS = ("unpad_inputs", "backend")  # Of the Transformer module. They change no result.
_MODEL_TYPE = "CrossEncoder"
_OLDEST_KEY, _OLDER_KEY = "sbert_ce_default_activation_function", "sentence_transformers"  # In config.json.
_TASK = {"transformer_task": "sequence-classification"}
_USUAL_CLASSIFIER = _TASK | {
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
QUERY = "query"
DOCUMENT = "document"
_DOCUMENT_NAMES = (DOCUMENT, "passage", "corpus")  # Those that sentence-transformers tries.
# The E5 models store no prompts. They ask for these in their cards, in this sentence.
_E5 = {QUERY: "query: ", DOCUMENT: "passage: "}
_E5_SENTENCE = b'should start with "query: " or "passage: "'


class Module(NamedTuple):
    name: str  # Of its class; with the package, if that is not sentence-transformers.
    path: str


def read_embedding(folder: files.Path, hidden_size: int) -> Embedding | None:
    """A folder's settings, or None if it has none."""
    modules = read_modules(folder)
    if not modules:
        return None
    overall, limits = read_fields(folder / PROMPTS), read_limits(folder)
    problems = _module_problems(modules)
    problems += unfollowed(overall, {"model_type": "SentenceTransformer"})
    problems += unfollowed(limits, _USUAL_TRANSFORMER, only=("max_seq_length", "do_lower_case", *SPEED_KEYS))

    pooling_fields: dict[str, Any] = {}
    dense = []
    for module in modules:
        file = folder / module.path / "config.json"
        if module.name == "Pooling":
            pooling_fields = read_fields(file, required=True)
        elif module.name == "Normalize":
            problems += unfollowed(read_fields(file), _ON_THE_EMBEDDING) if module.path else []
        elif module.name == "Dense":
            if problem := _dense_problem(file.parent):
                problems.append(f"a Dense module {problem}")
            else:
                dense.append(_read_dense(file.parent))

    poolings = _poolings(pooling_fields)
    problems += [f"pooling by {name}" for name in poolings if name not in _POOLINGS.values()]
    if not problems:
        _check_widths(folder, hidden_size * len(poolings), dense)
    prompts, default_prompt = read_prompts(folder)
    tokenizer_fields = read_fields(folder / "tokenizer_config.json")
    return Embedding(
        pooling=" and ".join(poolings),
        normalize=any(module.name == "Normalize" for module in modules),
        max_length=read_max_length(folder) or _positive(tokenizer_fields, "model_max_length", folder),
        lowercase=bool(limits.get("do_lower_case")),
        problem=" and ".join(dict.fromkeys(problems)) or None,
        dense=tuple(dense),
        truncate_dim=_positive(overall, "truncate_dim", folder),
        prompts=prompts or prompts_in_the_card(folder),
        default_prompt=default_prompt,
        include_prompt=bool(pooling_fields.get("include_prompt", True)),
        similarity=str(overall.get("similarity_fn_name") or "cosine"),
    )


def write_embedding(embedding: Embedding, folder: files.Path, width: int) -> None:
    """What has its default is left out where it can be, since older releases refuse a key that they do not know."""
    modules = [Module("Transformer", ""), Module("Pooling", "1_Pooling")]
    files.write_json(folder / POOLING, {"word_embedding_dimension": width} | _pooling_fields(embedding))
    for layer in embedding.dense:
        modules.append(Module("Dense", f"{len(modules)}_Dense"))
        _write_dense(layer, folder / modules[-1].path)
    if embedding.normalize:
        modules.append(Module("Normalize", f"{len(modules)}_Normalize"))

    overall: dict[str, Any] = {}
    if embedding.prompts:
        overall |= {"prompts": embedding.prompts, "default_prompt_name": embedding.default_prompt}
    if embedding.similarity != "cosine":
        overall["similarity_fn_name"] = embedding.similarity
    if embedding.truncate_dim:
        overall["truncate_dim"] = embedding.truncate_dim
    if overall:
        files.write_json(folder / PROMPTS, overall)
    files.write_json(folder / LIMITS, {"max_seq_length": embedding.max_length, "do_lower_case": embedding.lowercase})
    write_modules(modules, folder)


def is_complete(folder: files.Path) -> bool:
    """Whether a folder has all of these files that it needs, or none of them."""
    if not any((folder / name).exists() for name in (MODULES, LIMITS, POOLING)):
        return True
    if not files.has_content(folder / MODULES):
        return False
    needed = [LIMITS]
    for module in read_modules(folder):
        if module.name in ("Pooling", "Dense"):
            needed.append(f"{module.path}/config.json")
        if module.name == "Dense":
            needed.append(f"{module.path}/{tensors.WEIGHTS}")
    return all(files.has_content(folder / name) for name in needed)


# What a CrossEncoder's folder has too.


def read_fields(file: files.Path, required: bool = False) -> dict[str, Any]:
    fields = files.read_json(file) if required or file.exists() else {}
    if not isinstance(fields, dict):
        raise UserError(f"{file} must hold a JSON object.")
    return fields


def read_limits(folder: files.Path) -> dict[str, Any]:
    """The settings of the Transformer module."""
    for name in (LIMITS, *_OLD_LIMITS):
        if fields := read_fields(folder / name):
            return fields
    return {}


def read_max_length(folder: files.Path) -> int | None:
    """Returns a folder's `max_seq_length`, or None if it is the tokenizer's, as in newer releases."""
    return _positive(read_limits(folder), "max_seq_length", folder)


def read_prompts(folder: files.Path) -> tuple[dict[str, str], str | None]:
    """The prompts, and the name of the default one. Newer releases write empty ones for a model that has none."""
    fields = read_fields(folder / PROMPTS)
    prompts, default = fields.get("prompts") or {}, fields.get("default_prompt_name") or None
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise UserError(f"The prompts in {folder / PROMPTS} must be texts, by name.")
    if default not in (None, *prompts):
        raise UserError(f"{folder / PROMPTS} has default_prompt_name={default!r}, which is not among its prompts.")
    if not any(prompts.values()):
        return {}, None
    return {name: text or "" for name, text in prompts.items()}, default


def read_modules(folder: files.Path) -> list[Module]:
    """Returns a folder's modules in order, without dropout, which does nothing in prediction."""
    modules = []
    try:
        for listed in files.read_json(folder / MODULES) if (folder / MODULES).exists() else []:
            name, path = listed["type"], listed["path"]
            if name.startswith("sentence_transformers."):
                _, _, name = name.rpartition(".")
            if path.startswith("/") or ".." in path.split("/"):
                raise UserError(f"{folder / MODULES} has the path {path!r}, which leads out of the model's folder.")
            modules.append(Module(name, path))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / MODULES} is not a list of sentence-transformers modules.") from error
    return [module for module in modules if module.name != "Dropout"]


def write_modules(modules: list[Module], folder: files.Path) -> None:
    listed = [
        {"idx": index, "name": str(index), "path": module.path, "type": f"sentence_transformers.models.{module.name}"}
        for index, module in enumerate(modules)
    ]
    files.write_json(folder / MODULES, listed)


def unfollowed(fields: dict[str, Any], usual: dict[str, Any], only: tuple[str, ...] | None = None) -> list[str]:
    """The keys that have another value than their `usual` one. With `only`, any further key that is set counts too."""
    found = []
    for key, value in fields.items():
        is_unknown = only is not None and key not in only and key not in usual
        if value and (is_unknown or value != usual.get(key, value)):
            found.append(f"{key}={value!r}")
    return found


_MODULES = [Module("Transformer", "")]


def is_cross_encoder(folder: files.Path) -> bool:
    """Whether the folder's modules.json is a CrossEncoder's, and so says nothing about embeddings."""
    return read_fields(folder / PROMPTS).get("model_type") == _MODEL_TYPE


def read_cross_encoder(folder: files.Path) -> CrossEncoder | None:
    """A classifier's settings, or None if it has none."""
    config = read_fields(folder / "config.json")
    older = config.get(_OLDER_KEY)
    activation = (older.get("activation_fn") if isinstance(older, dict) else None) or config.get(_OLDEST_KEY)
    if not is_cross_encoder(folder):
        return CrossEncoder(str(activation)) if activation else None

    activation = read_fields(folder / PROMPTS).get("activation_fn") or activation
    problems = [f"a {module.name} module" for module in read_modules(folder) if module not in _MODULES]
    allowed = ("max_seq_length", *SPEED_KEYS)
    problems += unfollowed(read_limits(folder), _USUAL_CLASSIFIER, only=allowed)
    max_length = read_max_length(folder)
    prompts, default_prompt = read_prompts(folder)
    problem = " and ".join(problems) or None
    return CrossEncoder(activation and str(activation), max_length, prompts, default_prompt, problem)


def cross_encoder_fields(settings: CrossEncoder) -> dict[str, Any]:
    """Returns the fields of config.json in which every release finds a CrossEncoder's activation."""
    if settings.activation is None:
        return {}
    return {_OLDEST_KEY: settings.activation, _OLDER_KEY: {"activation_fn": settings.activation}}


def write_cross_encoder(settings: CrossEncoder, folder: files.Path) -> None:
    """The newest files, if `config_fields` cannot say everything."""
    if settings.activation and not settings.prompts and not settings.max_length:
        return
    overall = {"model_type": _MODEL_TYPE, "prompts": settings.prompts, "default_prompt_name": settings.default_prompt}
    files.write_json(folder / PROMPTS, overall | {"activation_fn": settings.activation})
    files.write_json(folder / LIMITS, _TASK | {"max_seq_length": settings.max_length})
    write_modules(_MODULES, folder)


def prompts_in_the_card(folder: files.Path) -> dict[str, str]:
    """Returns the prompts that a model's README.md asks for, if it is one of E5's."""
    card = folder / "README.md"
    return dict(_E5) if card.is_file() and _E5_SENTENCE in card.read_bytes() else {}


def prompt_names(embedding: Embedding) -> tuple[str | None, str | None]:
    """Returns the names of a model's prompts for queries and for documents. Either may be its default one, or None."""
    query = QUERY if QUERY in embedding.prompts else embedding.default_prompt
    named = [name for name in _DOCUMENT_NAMES if name in embedding.prompts]
    # Newer releases write an empty "document" beside a model's own "passage".
    filled = [name for name in named if embedding.prompts[name]]
    return query, next(iter(filled or named), embedding.default_prompt)


def prompt_texts(embedding: Embedding) -> tuple[str, str]:
    """Returns the prompts themselves, for queries and for documents."""
    query, document = (embedding.prompts.get(name or "", "") for name in prompt_names(embedding))
    return query, document


def with_prompts(embedding: Embedding, query: str, document: str) -> Embedding:
    """Returns the settings with these prompts for queries and documents. Those for other purposes stay."""
    if (query, document) == prompt_texts(embedding):
        return embedding
    for_documents = {name: document for name in _DOCUMENT_NAMES if name == DOCUMENT or name in embedding.prompts}
    prompts = embedding.prompts | {QUERY: query} | for_documents
    if not any(prompts.values()):
        return dataclasses.replace(embedding, prompts={}, default_prompt=None)
    return dataclasses.replace(embedding, prompts=prompts)


def has_typed_prompt(prompt: str, text: str) -> bool:
    """Whether a text for an E5 model has a prefix already, as its card tells users to type."""
    return prompt in _E5.values() and text.startswith(tuple(_E5.values()))


def prompted(prompt: str, text: str) -> str:
    return text if has_typed_prompt(prompt, text) else prompt + text


def _positive(fields: dict[str, Any], key: str, folder: files.Path) -> int | None:
    value = fields.get(key)
    if not value:
        return None
    if not isinstance(value, int | float) or not 1 <= value < float("inf"):
        raise UserError(f"{folder} has {key}={value!r}, which must be a whole number above 0.")
    return int(value)


def _module_problems(modules: list[Module]) -> list[str]:
    names = [module.name for module in modules]
    if unknown := [name for name in names if name not in _KNOWN_MODULES]:
        return [f"a {name} module" for name in unknown]
    if not _KNOWN_ORDER.fullmatch(" ".join(names)):
        return [f"the modules {', '.join(names)}"]
    if modules[0].path not in ("", "."):
        return [f"its encoder in {modules[0].path}"]
    return []


def _poolings(fields: dict[str, Any]) -> list[str]:
    """Returns the poolings that a module's config asks for.

    Newer releases name one pooling or list several. Older ones have a switch for each.
    """
    if chosen := fields.get("pooling_mode"):
        return list(map(str, chosen)) if isinstance(chosen, list) else [str(chosen)]
    switched_on = [key for key, is_on in fields.items() if key.startswith("pooling_mode_") and is_on]
    known = [name for key, name in _POOLINGS.items() if key in switched_on]
    return known + [key for key in switched_on if key not in _POOLINGS] or ["mean"]


def _pooling_fields(embedding: Embedding) -> dict[str, Any]:
    # Older releases take the mean unless it is switched off.
    listed = ("cls", "mean", *embedding.poolings)
    fields: dict[str, Any] = {key: name in embedding.poolings for key, name in _POOLINGS.items() if name in listed}
    if _poolings(fields) != embedding.poolings:  # Switches cannot give another order.
        fields = {"pooling_mode": embedding.poolings}
    if not embedding.include_prompt:
        fields["include_prompt"] = False
    return fields


def _dense_problem(folder: files.Path) -> str | None:
    if not tensors.has_weights(folder) and not (torch_files.are_in(folder) and torch_files.can_be_read()):
        return f"without {tensors.WEIGHTS} (a {torch_files.WEIGHTS} needs PyTorch 2.6 or newer)"
    fields = read_fields(folder / "config.json", required=True)
    found = unfollowed(fields, _ON_THE_EMBEDDING | {"use_residual": False})
    if fields.get("activation_function") not in (None, *_ACTIVATIONS):
        found.append(f"activation_function={fields['activation_function']!r}")
    return f"with {', '.join(found)}" if found else None


def _read_dense(folder: files.Path) -> DenseStep:
    activation = _ACTIVATIONS.get(read_fields(folder / "config.json").get("activation_function", ""), "tanh")
    with tensors.open_folder(folder, folder) as stored:
        if len(stored.shapes.get("linear.weight", ())) != 2:
            raise UserError(f"{folder / tensors.WEIGHTS} has no matrix linear.weight.")
        kernel = stored.read("linear.weight").astype(np.float32).T
        bias = stored.read("linear.bias") if "linear.bias" in stored.shapes else np.zeros(kernel.shape[1])
    return DenseStep(kernel, bias.astype(np.float32), activation)


def _write_dense(layer: DenseStep, folder: files.Path) -> None:
    inputs, outputs = layer.kernel.shape
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == layer.activation)
    fields = {"in_features": inputs, "out_features": outputs, "bias": True, "activation_function": activation}
    weights = {"linear.weight": np.ascontiguousarray(layer.kernel.T), "linear.bias": layer.bias}
    files.write_json(folder / "config.json", fields)
    files.write_bytes(folder / tensors.WEIGHTS, safetensors.numpy.save(weights, metadata={"format": "pt"}))


def _check_widths(folder: files.Path, width: int, dense: list[DenseStep]) -> None:
    for layer in dense:
        inputs, outputs = layer.kernel.shape
        if inputs != width or layer.bias.shape != (outputs,):
            raise UserError(f"A Dense module of {folder} does not fit the {width} numbers that it is given.")
        width = outputs
