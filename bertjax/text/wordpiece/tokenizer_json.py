"""WordPiece in tokenizer.json, the format of Hugging Face's `tokenizers`. `content` is what that file holds."""

import logging
from typing import Any

from bertjax.system import files
from bertjax.text.wordpiece.tokenizer import (
    CLS,
    CONTINUATION,
    MAX_WORD_CHARACTERS,
    SEP,
    SPECIAL_TOKENS,
    UNK,
    Normalizer,
    WordPiece,
)

Json = dict[str, Any]

log = logging.getLogger(__name__)


def algorithm(content: Json) -> str:
    """Such as "WordPiece" or "BPE"."""
    model = content.get("model", {})
    if "type" in model:
        return model["type"]
    # The oldest files leave the type out, and only WordPiece has a word limit.
    return "WordPiece" if "max_input_chars_per_word" in model else "unknown"


def pieces_by_id(content: Json) -> dict[int, str]:
    ids = content.get("model", {}).get("vocab", {})
    return {piece_id: piece.strip() for piece, piece_id in ids.items()}


def added_tokens(content: Json) -> dict[str, int]:
    return {token["content"]: token["id"] for token in content.get("added_tokens") or []}


def normalizer(content: Json, file: files.Path) -> Normalizer:
    """The file's normaliser, or the nearest that WordPiece has."""
    step = content.get("normalizer") or {}
    if step.get("type") == "BertNormalizer":
        return Normalizer.as_in_bert(step["lowercase"], step.get("strip_accents"), step["handle_chinese_chars"])
    log.warning("%s does not normalise text as BERT does, so some ids may differ from its own.", file)
    types = [inner.get("type") for inner in step.get("normalizers", [step])]
    return Normalizer(lowercase="Lowercase" in types, strip_accents="StripAccents" in types, split_chinese=False)


def describe(tokenizer: WordPiece) -> Json:
    """The content of the file for a tokenizer."""
    special_ids = sorted(tokenizer.ids[token] for token in SPECIAL_TOKENS)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [_added_token(piece_id, tokenizer.pieces[piece_id]) for piece_id in special_ids],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": tokenizer.normalizer.split_chinese,
            "strip_accents": tokenizer.normalizer.strip_accents,
            "lowercase": tokenizer.normalizer.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _template(tokenizer),
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": UNK,
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": MAX_WORD_CHARACTERS,
            "vocab": tokenizer.ids,
        },
    }


def _added_token(piece_id: int, token: str) -> Json:
    return {
        "id": piece_id,
        "content": token,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }


def _template(tokenizer: WordPiece) -> Json:
    def special(token: str, token_type: int) -> Json:
        return {"SpecialToken": {"id": token, "type_id": token_type}}

    def text(name: str, token_type: int) -> Json:
        return {"Sequence": {"id": name, "type_id": token_type}}

    single = [special(CLS, 0), text("A", 0), special(SEP, 0)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, text("B", 1), special(SEP, 1)],
        "special_tokens": {
            token: {"id": token, "ids": [tokenizer.ids[token]], "tokens": [token]} for token in (CLS, SEP)
        },
    }
