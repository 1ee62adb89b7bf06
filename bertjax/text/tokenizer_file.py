"""What every kind shares of tokenizer.json, the format of Hugging Face's `tokenizers`. `content` is what it holds."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text.examples import Template
from bertjax.text.tokenizer import AddedToken

NAME = "tokenizer.json"

Json = dict[str, Any]

_INNER_STEPS = ("normalizers", "pretokenizers", "processors", "decoders")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Unusable(UserError):
    """Names what bertjax cannot follow. The message is a noun phrase, which `folder.reading` puts in a sentence."""


def algorithm(content: Json) -> str:
    """Returns the name of the file's algorithm, such as "WordPiece" or "BPE"."""
    model = content.get("model", {})
    if "type" in model:
        return model["type"]
    # The oldest files leave the type out, so it is known by a field that only one algorithm has.
    signs = {"max_input_chars_per_word": "WordPiece", "merges": "BPE", "unk_id": "Unigram"}
    return next((name for field, name in signs.items() if field in model), "unknown")


def algorithm_of_file(file: files.Path) -> str:
    """Returns a tokenizer.json's algorithm, or "unknown" for a damaged file, whose reader will explain."""
    with files.open_bytes(file) as stream:
        return _algorithm_of_bytes(stream.read())


@functools.lru_cache(1)  # Each kind asks in turn, and a large file takes a second to parse.
def _algorithm_of_bytes(stored: bytes) -> str:
    try:
        return algorithm(json.loads(stored))
    except (ValueError, AttributeError, TypeError, RecursionError):
        return "unknown"


def steps(stage: Json | None) -> Iterator[Json]:
    """The steps of a stage, such as the normaliser, whether it has none, one or a sequence."""
    if not stage:
        return
    if stage.get("type") != "Sequence":
        yield stage
    for key in _INNER_STEPS:
        for inner in stage.get(key, ()):
            yield from steps(inner)


def step_types(stage: Json | None) -> list[str]:
    return [step.get("type", "unknown") for step in steps(stage)]


def content_of(model: Json, stages: Json, added: Iterable[AddedToken]) -> Json:
    """A whole file. Its truncation and padding are off, as they are in transformers unless a call asks for them."""
    added_tokens = [token.to_json() for token in sorted(added, key=lambda token: token.id)]
    start = {"version": "1.0", "truncation": None, "padding": None, "added_tokens": added_tokens}
    return {**start, **stages, "model": model}


def load(content: Json) -> tokenizers.Tokenizer:
    with _library_errors():
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def encodable(text: str) -> str:
    """The library takes only valid Unicode, and JSON can spell half a surrogate pair. Offsets stay as they are."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


@contextlib.contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # It raises plain Exception, and for a panic a class that cannot be imported.
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        reason, _, _ = str(error).partition(" at line ")  # The line is not one of the user's file.
        raise Unusable(f"a tokenizer that the tokenizers library rejects ({reason})") from error


def read_template(post_processor: Json | None) -> Template | None:
    """What a post-processor does to one text and to a pair. None if it adds no token."""
    model = {"type": "WordLevel", "vocab": {"text": 0}, "unk_token": "text"}
    probe = load({"model": model, "post_processor": post_processor})
    with _library_errors():
        single, pair = probe.encode("text"), probe.encode("text", "text")
    if len(pair) == 2:
        return None
    places = [place for place, is_special in enumerate(pair.special_tokens_mask) if not is_special]
    if len(places) == 2:
        first, second = places
        ids, second_type = tuple(pair.ids), pair.type_ids[second]
        template = Template(ids[:first], ids[first + 1 : second], ids[second + 1 :], second_type)
        types = [0] * second + [second_type] * (len(ids) - second)
        in_order = pair.sequence_ids[first] == 0
        same_ends = single.ids == [*template.before, 0, *template.after] and not any(single.type_ids)
        if template.before and in_order and same_ends and pair.type_ids == types:
            return template
    raise Unusable(
        f"a post_processor that lays out one text as `{' '.join(single.tokens)}` and a pair as "
        f"`{' '.join(pair.tokens)}`, with token types {pair.type_ids}"
    )


def write_template(template: Template, pieces: Sequence[str] | Mapping[int, str]) -> Json:
    """The post-processor that lays texts out in this way."""

    def special(ids: Sequence[int], token_type: int) -> list[Json]:
        return [{"SpecialToken": {"id": pieces[piece_id], "type_id": token_type}} for piece_id in ids]

    def text(name: str, token_type: int) -> Json:
        return {"Sequence": {"id": name, "type_id": token_type}}

    start = [*special(template.before, 0), text("A", 0)]
    second = [text("B", template.second_type), *special(template.after, template.second_type)]
    used = {pieces[piece_id]: piece_id for piece_id in (*template.before, *template.between, *template.after)}
    return {
        "type": "TemplateProcessing",
        "single": [*start, *special(template.after, 0)],
        "pair": [*start, *special(template.between, 0), *second],
        "special_tokens": {token: {"id": token, "ids": [used[token]], "tokens": [token]} for token in used},
    }
