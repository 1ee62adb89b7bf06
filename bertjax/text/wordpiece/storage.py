"""A WordPiece tokenizer in a folder: vocab.txt, and the Hugging Face files that also say how text is normalised."""

import dataclasses
import logging
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text.tokenizer import MAX_PIECES
from bertjax.text.wordpiece import tokenizer_json, vocabulary
from bertjax.text.wordpiece.tokenizer import CLS, MASK, PAD, SEP, UNK, Normalizer, WordPiece

VOCAB = "vocab.txt"
FULL = "tokenizer.json"  # The whole tokenizer, pieces included.
SETTINGS = "tokenizer_config.json"
ADDED = "added_tokens.json"

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Beside:
    """The content of the JSON files beside a vocabulary. That of a missing file is empty."""

    folder: files.Path
    full: dict[str, Any]
    settings: dict[str, Any]
    added: dict[str, int]


def read(file: files.Path, lowercase: bool | None = None, strip_accents: bool | None = None) -> WordPiece:
    """Reads a vocabulary file. Under one of its standard names, it takes its settings from the files beside it."""
    beside = _read_beside(file)
    _refuse_foreign(beside)
    pieces = _read_pieces(file, beside)
    pieces += _added_pieces(len(pieces), beside)
    stored = _stored_normalizer(beside)
    if stored is None:
        return WordPiece(pieces, _chosen_normalizer(pieces, beside.settings, file, lowercase, strip_accents))
    for name, asked in {"lowercase": lowercase, "strip_accents": strip_accents}.items():
        if asked is not None and asked != getattr(stored, name):
            raise UserError(
                f"{name}={asked} was asked for, but the tokenizer in {file.parent} was made with {name}={not asked}. "
                "Leave the setting out, or use another vocabulary."
            )
    return WordPiece(pieces, stored)


def write(tokenizer: WordPiece, folder: files.Path, max_length: int | None = None, token_types: bool = True) -> None:
    normalizer = tokenizer.normalizer
    inputs = ["input_ids", "token_type_ids", "attention_mask"] if token_types else ["input_ids", "attention_mask"]
    settings: dict[str, Any] = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": normalizer.lowercase,
        "strip_accents": normalizer.strip_accents,
        "tokenize_chinese_chars": normalizer.split_chinese,
        "model_input_names": inputs,
        "pad_token": PAD,
        "unk_token": UNK,
        "cls_token": CLS,
        "sep_token": SEP,
        "mask_token": MASK,
    }
    if max_length:
        settings["model_max_length"] = max_length
    files.write_json(folder / SETTINGS, settings)
    files.write_json(folder / FULL, tokenizer_json.describe(tokenizer))
    vocabulary.write(folder / VOCAB, tokenizer.pieces)


def _read_beside(file: files.Path) -> _Beside:
    folder = file.parent
    if file.name not in (VOCAB, FULL):
        return _Beside(folder, full={}, settings={}, added={})
    return _Beside(
        folder,
        full=_read_object(folder / FULL),
        settings=_read_object(folder / SETTINGS),
        added=_read_object(folder / ADDED),
    )


def _read_object(file: files.Path) -> dict[str, Any]:
    content = files.read_json(file) if file.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{file} is not a JSON object.")
    return content


def _refuse_foreign(beside: _Beside) -> None:
    algorithm = tokenizer_json.algorithm(beside.full) if beside.full else "WordPiece"
    tokenizer_class = beside.settings.get("tokenizer_class") or ""
    if "Japanese" in tokenizer_class or beside.settings.get("do_basic_tokenize") is False:
        algorithm = "custom word-splitting"
    if algorithm != "WordPiece":
        raise UserError(
            f"{beside.folder} has a {algorithm} tokenizer, and bertjax has only BERT's WordPiece. Run the model with "
            "transformers, or learn a vocabulary for a new one with "
            "`bertjax vocab --corpus CORPUS --size N --output DIR`."
        )


def _read_pieces(file: files.Path, beside: _Beside) -> list[str]:
    in_full = tokenizer_json.pieces_by_id(beside.full)
    if file.name == FULL:
        last_id = min(max(in_full, default=-1), MAX_PIECES)  # Just enough for `check` to see that there are too many.
        pieces = [in_full.get(piece_id, "") for piece_id in range(last_id + 1)]
        vocabulary.check(pieces, str(file))
        return pieces
    pieces = vocabulary.read(file)
    for piece_id, piece in in_full.items():
        in_file = pieces[piece_id] if 0 <= piece_id < len(pieces) else ""
        if in_file != piece:
            log.warning("%s and the %s beside it list different pieces. Using %s.", file, FULL, file.name)
            break
    return pieces


def _added_pieces(count: int, beside: _Beside) -> list[str]:
    """The tokens that transformers added after a vocabulary of `count` pieces."""
    ids = beside.added | tokenizer_json.added_tokens(beside.full)
    tokens = [token for token in sorted(ids, key=lambda token: ids[token]) if ids[token] >= count]
    if not tokens:
        return []
    if [ids[token] for token in tokens] != list(range(count, count + len(tokens))):
        raise UserError(f"The added tokens in {beside.folder} do not follow on from its {count:,} pieces.")
    log.warning(
        "%s has %d added tokens, such as %r. They keep their ids, but match only as ordinary pieces do.",
        beside.folder,
        len(tokens),
        tokens[0],
    )
    return [" ".join(token.split()) for token in tokens]  # A piece must fit on one line of vocab.txt.


def _stored_normalizer(beside: _Beside) -> Normalizer | None:
    settings = beside.settings
    in_settings = None
    if "do_lower_case" in settings:
        split_chinese = settings.get("tokenize_chinese_chars", True)
        in_settings = Normalizer.as_in_bert(settings["do_lower_case"], settings.get("strip_accents"), split_chinese)
    in_full = tokenizer_json.normalizer(beside.full, beside.folder / FULL) if beside.full else None
    if in_settings and in_full and in_settings != in_full:
        log.warning("%s and %s in %s disagree. Using the first: %s.", SETTINGS, FULL, beside.folder, in_settings)
    return in_settings or in_full


def _chosen_normalizer(
    pieces: list[str], settings: dict[str, Any], file: files.Path, lowercase: bool | None, strip_accents: bool | None
) -> Normalizer:
    """For a vocabulary that does not store its casing: what was asked for, or else what its pieces suggest."""
    inferred = vocabulary.looks_lowercase(pieces)
    looks = "uncased" if inferred else "cased"
    if lowercase is None:
        log.info("%s comes with no casing setting. Its pieces look %s, so lowercase=%s.", file, looks, inferred)
        lowercase = inferred
    elif lowercase != inferred:
        log.warning("Using lowercase=%s as asked, though the pieces of %s look %s.", lowercase, file, looks)
    if strip_accents is None:
        strip_accents = settings.get("strip_accents")
    split_chinese = settings.get("tokenize_chinese_chars", True)
    return Normalizer(lowercase, lowercase if strip_accents is None else strip_accents, split_chinese)
