"""A model folder's README.md: where the model comes from, how it was trained, its scores, and how to use it.

It is made from the `Bundle` alone, which has no path, no date and no text of the corpus. The last line of its metadata
has the model's `History` as JSON, so that a later export can go on with the story. A source's own card is never
copied, since it describes another model.
"""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.interop import card_examples, families, task_classes
from bertjax.interop.bundle import Bundle, Change, History
from bertjax.system import files

FILE = "README.md"
CHOSEN_ON_DEV = "chosen on dev"  # The entry of a recipe that lists what the dev score decided.

_OUR_KEY = "bertjax"
_METADATA = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_LICENCE = re.compile(r"^license: *[\"']?([\w.+-]+)[\"']? *$", re.MULTILINE | re.ASCII)
_LABELS_SHOWN = 100

_EXAMPLE_INPUTS = {
    "span": '{"question": "Who wrote it?", "context": "Ada wrote it."}',
    "choice": '{"text": "She opened the", "choices": ["door.", "sky."]}',
}

log = logging.getLogger(__name__)


def read(folder: files.Path, hub_name: str | None) -> History:
    """What a folder's card says of its past. `hub_name` is the name that it was fetched by, if it was."""
    file = folder / FILE
    text = file.read_bytes().decode(errors="replace").replace("\r\n", "\n") if file.is_file() else ""
    found = _METADATA.match(text)
    metadata = found.group(1) if found else ""
    licence = _LICENCE.search(metadata)
    if hub_name:  # Its own card is there for anyone to read, whoever wrote it.
        return History(base_model=hub_name, base_licence=licence and licence.group(1))
    history = _stored_history(metadata, file) or History()
    return dataclasses.replace(history, base_licence=licence.group(1)) if licence else history


def write(bundle: Bundle, folder: files.Path, form: str = "huggingface", outputs: Sequence[str] = ()) -> None:
    """Writes a model's card.

    `form` is the folder's format, and `outputs` are those of an ONNX file.
    """
    sections = [
        _metadata(bundle, form),
        _summary(bundle),
        "## Origin",
        _origin(bundle.history),
        *(_change(change) for change in bundle.history.changes),
        *_labels(bundle),
        "## Use",
        "FOLDER is the folder that holds this file.",
        *(_onnx_usage(bundle, outputs) if form == "onnx" else _usage(bundle, form)),
    ]
    files.write_text(folder / FILE, "\n\n".join(sections) + "\n")


def _stored_history(metadata: str, file: files.Path) -> History | None:
    found = re.search(rf"^{_OUR_KEY}: (.*)$", metadata, re.MULTILINE)
    if not found:
        return None
    try:
        fields = json.loads(found.group(1))
        history = History(**fields | {"changes": tuple(Change(**change) for change in fields["changes"])})
        for change in history.changes:
            _change(change)
        return history
    except (ValueError, TypeError, KeyError, AttributeError):  # People edit their cards, and the model must still load.
        log.info("The line `%s:` of %s cannot be read, so the model's history is not known.", _OUR_KEY, file)
        return None


def _metadata(bundle: Bundle, form: str) -> str:
    """Returns the card's YAML header. It names no licence: that is for the model's owner to choose."""
    fields: dict[str, Any] = {"tags": ["bertjax"]}
    if form == "huggingface" and families.model_problem(bundle) is None:
        fields["library_name"] = "sentence-transformers" if _is_embedder(bundle) else "transformers"
    if bundle.history.base_model:
        fields["base_model"] = bundle.history.base_model
    fields[_OUR_KEY] = dataclasses.asdict(bundle.history)
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items()), "---"])


def _summary(bundle: Bundle) -> str:
    config = bundle.config
    title = "Text encoder"
    if bundle.task:
        title += f" for the task {_code(bundle.task.kind)}"
    elif _is_embedder(bundle):
        title += " for sentence embeddings"
    return (
        f"# {title}\n\nA {_code(families.for_export(bundle).model_type)} model, exported by bertjax. It has "
        f"{config.num_hidden_layers} layer(s) of width {config.hidden_size}, knows {len(bundle.tokenizer):,} pieces, "
        f"and reads up to {config.max_position_embeddings:,} tokens."
    )


def _origin(history: History) -> str:
    if history.from_scratch:
        return "Base model: none. It started from random weights."
    base = _code(history.base_model) if history.base_model else "not recorded, as for one from a local folder"
    licence = "bertjax did not find its licence"
    if history.base_licence:
        licence = f"Its card gives its licence as {_code(history.base_licence)}"
    return (
        f"Base model: {base}. {licence}. Its terms still apply. Its own card and licence files are not copied here: "
        "see those for the terms, and for how it was trained."
    )


def _change(change: Change) -> str:
    parts = [f"## {_plain(change.title)}"]
    if change.tokens is not None:
        parts.append(f"Tokens seen: {change.tokens:,}" + (", counting any padding." if change.padded else "."))
    if change.recipe:
        parts += ["Recipe:", _listing(change.recipe)]
    if change.scores:
        parts += ["Scores at its end, in bertjax:", _listing(change.scores)]
    if chosen := change.recipe.get(CHOSEN_ON_DEV):
        parts.append(f"The same dev set chose {_plain(' and '.join(chosen))}, so these scores are a little too high.")
    return "\n\n".join(parts)


def _labels(bundle: Bundle) -> list[str]:
    labels = bundle.task.labels if bundle.task else ()
    if not labels:
        return []
    shown = {str(index): label for index, label in enumerate(labels[:_LABELS_SHOWN])}
    rest = [f"And {len(labels) - len(shown):,} more."] if len(labels) > len(shown) else []
    return ["## Labels", _listing(shown), *rest]


def _usage(bundle: Bundle, form: str) -> list[str]:
    if both := _text_examples(bundle):
        is_portable = form == "huggingface" and not families.model_problem(bundle)
        return [_python(*lines) for lines in (both if is_portable else both[:1])]
    call = 'model.embed(["Some text."])'
    if bundle.task:
        usual = '("Some text.", "Another text.")' if bundle.task.settings.get("takes_pairs") else '"Some text."'
        call = f"model.predict([{_EXAMPLE_INPUTS.get(bundle.task.kind, usual)}])"
    examples = [_python("import bertjax", "", 'model = bertjax.load("FOLDER")', f"print({call})")]
    if form != "huggingface" or families.model_problem(bundle):
        return examples
    if bundle.task and bundle.task.kind in task_classes.TASK_CLASSES:
        return [*examples, _python(*card_examples.in_transformers(bundle))]
    with_transformers = _python(
        "from transformers import AutoModel, AutoTokenizer",
        "",
        'tokenizer = AutoTokenizer.from_pretrained("FOLDER")',
        'model = AutoModel.from_pretrained("FOLDER")',
    )
    return [*examples, with_transformers]


def _text_examples(bundle: Bundle) -> list[list[str]]:
    """Returns the card's examples for a reranker, an embedder or a masked LM, and none for other models."""
    if bundle.task:
        return card_examples.of_a_reranker(bundle) if card_examples.is_a_reranker(bundle) else []
    if bundle.embedding:
        return card_examples.of_an_embedder(bundle.embedding) if _is_embedder(bundle) else []
    return card_examples.of_a_masked_lm(bundle) if "masked_lm" in bundle.params and not bundle.config.causal else []


def _onnx_usage(bundle: Bundle, outputs: Sequence[str]) -> list[str]:
    return [
        _python(*card_examples.in_onnxruntime(bundle, outputs)),
        "If there is an `onnx/model_quantized.onnx`, it has 8-bit weights, and no score here is its own. "
        "`bertjax evaluate --model FOLDER --data FILE` scores it.",
    ]


def _is_embedder(bundle: Bundle) -> bool:
    return bundle.embedding is not None and not bundle.embedding.problem


def _python(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def _listing(values: Mapping[str, Any]) -> str:
    """A block of code, where Markdown and HTML mean nothing. No line can end it, since none begins with a backtick."""
    lines = [f"{_plain(key)}: {_escaped(json.dumps(value, ensure_ascii=False))}" for key, value in values.items()]
    return "\n".join(["```text", *lines, "```"])


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter).strip("'") for letter in text)


def _plain(text: str) -> str:
    """Returns a text with question marks for whatever could be markup. A card may come back edited."""
    return re.sub(r"[^\w .,'/-]", "?", text)


def _code(name: object) -> str:
    return f"`{_plain(str(name))}`"
