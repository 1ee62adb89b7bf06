"""WordPiece in tokenizer.json. `content` is what that file holds."""

from bertjax.text import tokenizer_file
from bertjax.text.added_tokens import AddedToken
from bertjax.text.tokenizer_file import Json
from bertjax.text.wordpiece.tokenizer import CONTINUATION, MAX_WORD_CHARACTERS, Normalizer, WordPiece


def pieces_by_id(content: Json) -> dict[int, str]:
    ids = content.get("model", {}).get("vocab", {})
    return {piece_id: piece.strip() for piece, piece_id in ids.items()}


def normalizer(content: Json) -> Normalizer:
    """The file's normaliser, or the nearest that WordPiece has."""
    step = content.get("normalizer") or {}
    if step.get("type") == "BertNormalizer":
        return Normalizer.as_in_bert(step["lowercase"], step.get("strip_accents"), step["handle_chinese_chars"])
    types = tokenizer_file.step_types(step)
    return Normalizer(lowercase="Lowercase" in types, strip_accents="StripAccents" in types, split_chinese=False)


def unlike_bert(content: Json) -> str | None:
    """Where the file splits text in another way than BERT does, if anywhere."""
    for stage, berts in {"normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}.items():
        if (content.get(stage) or {}).get("type") != berts:
            return f"{stage}={'+'.join(tokenizer_file.step_types(content.get(stage))) or None}"
    if not content["normalizer"].get("clean_text", True):
        return "clean_text=False"
    prefix = content["model"].get("continuing_subword_prefix", CONTINUATION)
    return None if prefix == CONTINUATION else f"continuing_subword_prefix={prefix!r}"


def describe(tokenizer: WordPiece) -> Json:
    """The content of the file for a tokenizer."""
    special = [AddedToken(tokenizer.ids[token], token) for token in set(tokenizer.special)]
    stages = {
        "normalizer": tokenizer.normalizer.describe(),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": tokenizer_file.write_template(tokenizer.template, tokenizer.pieces),
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
    }
    model = {
        "type": "WordPiece",
        "unk_token": tokenizer.special.unk,
        "continuing_subword_prefix": CONTINUATION,
        "max_input_chars_per_word": MAX_WORD_CHARACTERS,
        "vocab": tokenizer.ids,
    }
    return tokenizer_file.content_of(model, stages, [*special, *tokenizer.added])
