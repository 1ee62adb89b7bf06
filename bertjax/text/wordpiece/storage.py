"""A tokenizer on disk: vocab.txt, and the two Hugging Face files that also say how text is normalised."""

import logging
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text.wordpiece import vocabulary
from bertjax.text.wordpiece.tokenizer import CLS, MAX_WORD_CHARACTERS, SEP, SPECIAL_TOKENS, UNK, Normalizer, WordPiece

VOCAB, FULL, SETTINGS, ADDED = NAMES = ("vocab.txt", "tokenizer.json", "tokenizer_config.json", "added_tokens.json")

log = logging.getLogger(__name__)


def find(folder: files.Path) -> files.Path | None:
    """The folder's vocabulary file."""
    return next((folder / name for name in (VOCAB, FULL) if (folder / name).exists()), None)


def read(file: files.Path, lowercase: bool | None = None, strip_accents: bool | None = None) -> WordPiece:
    """Reads a vocabulary file. Under one of its standard names, it takes its settings from the files beside it."""
    full, settings, added = (
        _read_object(file.parent / name) if file.name in (VOCAB, FULL) else {} for name in (FULL, SETTINGS, ADDED)
    )
    _refuse_foreign(full, settings, file.parent)
    pieces = _pieces(file, full, added)
    stored = _stored_normalizer(full, settings, file.parent)
    if stored is None:
        return WordPiece(pieces, _chosen_normalizer(pieces, settings, file, lowercase, strip_accents))
    for name, asked in {"lowercase": lowercase, "strip_accents": strip_accents}.items():
        if asked not in (None, getattr(stored, name)):
            raise UserError(
                f"{name}={asked} was asked for, but the tokenizer in {file.parent} was made with {name}={not asked}. "
                "Leave the setting out, or use another vocabulary."
            )
    return WordPiece(pieces, stored)


def write(tokenizer: WordPiece, folder: files.Path, max_length: int | None = None, token_types: bool = True) -> None:
    normalizer = tokenizer.normalizer
    settings = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": normalizer.lowercase,
        "strip_accents": normalizer.strip_accents,
        "tokenize_chinese_chars": normalizer.split_chinese,
        "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
        **{f"{token[1:-1].lower()}_token": token for token in SPECIAL_TOKENS},
        **({"model_max_length": max_length} if max_length else {}),
    }
    files.write_json(folder / SETTINGS, settings)
    files.write_json(folder / FULL, _full_description(tokenizer))
    vocabulary.write(folder / VOCAB, tokenizer.pieces)


def _read_object(file: files.Path) -> dict[str, Any]:
    content = files.read_json(file) if file.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{file} is not a JSON object.")
    return content


def _refuse_foreign(full: dict[str, Any], settings: dict[str, Any], folder: files.Path) -> None:
    model = full.get("model", {})
    # The oldest files leave the type out, and only WordPiece has a word limit.
    kind = model.get("type", "WordPiece" if not full or "max_input_chars_per_word" in model else "unknown")
    if "Japanese" in (settings.get("tokenizer_class") or "") or settings.get("do_basic_tokenize") is False:
        kind = "custom word-splitting"
    if kind != "WordPiece":
        raise UserError(
            f"{folder} has a {kind} tokenizer, and bertjax has only BERT's WordPiece. Run the model with transformers, "
            "or learn a vocabulary for a new one with `bertjax vocab --corpus CORPUS --size N --output DIR`."
        )


def _pieces(file: files.Path, full: dict[str, Any], added: dict[str, int]) -> list[str]:
    listed = {index: piece.strip() for piece, index in full.get("model", {}).get("vocab", {}).items()}
    if file.name == FULL:
        size = min(max(listed, default=-1), vocabulary.MAX_PIECES) + 1
        pieces = [listed.get(index, "") for index in range(size)]
        vocabulary.check(pieces, str(file))
    else:
        pieces = vocabulary.read(file)
        if listed and {index: piece for index, piece in enumerate(pieces) if piece and index in listed} != {
            index: piece for index, piece in listed.items() if piece
        }:
            log.warning("%s and the %s beside it list different pieces. Using %s.", file, FULL, file.name)
    added = added | {token["content"]: token["id"] for token in full.get("added_tokens") or []}
    if appended := sorted((index, piece) for piece, index in added.items() if index >= len(pieces)):
        if [index for index, _ in appended] != list(range(len(pieces), len(pieces) + len(appended))):
            raise UserError(f"The added tokens in {file.parent} do not follow on from its {len(pieces):,} pieces.")
        log.warning(
            "%s has %d added tokens, such as %r. They keep their ids, but match only as ordinary pieces do.",
            *(file.parent, len(appended), appended[0][1]),
        )
        pieces += [" ".join(piece.split()) for _, piece in appended]
    return pieces


def _stored_normalizer(full: dict[str, Any], settings: dict[str, Any], folder: files.Path) -> Normalizer | None:
    def normalizer(lowercase: bool, strip_accents: bool | None, split_chinese: bool) -> Normalizer:
        return Normalizer(bool(lowercase), bool(lowercase if strip_accents is None else strip_accents), split_chinese)

    found = []
    if "do_lower_case" in settings:
        chinese = settings.get("tokenize_chinese_chars", True)
        found.append(normalizer(settings["do_lower_case"], settings.get("strip_accents"), chinese))
    step = full.get("normalizer") or {}
    if step.get("type") == "BertNormalizer":
        found.append(normalizer(step["lowercase"], step.get("strip_accents"), step["handle_chinese_chars"]))
    elif full:
        log.warning("%s does not normalise text as BERT does, so some ids may differ from its own.", folder / FULL)
        steps = [inner.get("type") for inner in step.get("normalizers", [step])]
        found.append(Normalizer("Lowercase" in steps, "StripAccents" in steps, split_chinese=False))
    if len(set(found)) > 1:
        log.warning("%s and %s in %s disagree. Using the first: %s.", SETTINGS, FULL, folder, found[0])
    return found[0] if found else None


def _chosen_normalizer(
    pieces: list[str], settings: dict[str, Any], file: files.Path, lowercase: bool | None, strip_accents: bool | None
) -> Normalizer:
    inferred = vocabulary.looks_lowercase(pieces)
    looks = "uncased" if inferred else "cased"
    if lowercase is None:
        log.info("%s comes with no casing setting. Its pieces look %s, so lowercase=%s.", file, looks, inferred)
        lowercase = inferred
    elif lowercase != inferred:
        log.warning("Using lowercase=%s as asked, though the pieces of %s look %s.", lowercase, file, looks)
    if strip_accents is None:
        strip_accents = settings.get("strip_accents")
    chinese = settings.get("tokenize_chinese_chars", True)
    return Normalizer(lowercase, lowercase if strip_accents is None else strip_accents, chinese)


def _full_description(tokenizer: WordPiece) -> dict[str, Any]:
    """tokenizer.json, in the format of Hugging Face's `tokenizers`."""

    def template(*items: tuple[str, int]) -> list[dict[str, Any]]:
        return [{"SpecialToken" if name in (CLS, SEP) else "Sequence": {"id": name, "type_id": n}} for name, n in items]

    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = sorted((tokenizer.ids[token], token) for token in SPECIAL_TOKENS)
    single = template((CLS, 0), ("A", 0), (SEP, 0))
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": index, "content": token, **matching, "special": True} for index, token in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": tokenizer.normalizer.split_chinese,
            "strip_accents": tokenizer.normalizer.strip_accents,
            "lowercase": tokenizer.normalizer.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single + template(("B", 1), (SEP, 1)),
            "special_tokens": {
                name: {"id": name, "ids": [tokenizer.ids[name]], "tokens": [name]} for name in (CLS, SEP)
            },
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": UNK,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": MAX_WORD_CHARACTERS,
            "vocab": tokenizer.ids,
        },
    }
