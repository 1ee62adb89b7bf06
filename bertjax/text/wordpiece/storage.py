"""A WordPiece tokenizer in a folder: vocab.txt, and the Hugging Face files that also say how text is normalised.

Throughout, `content` is what tokenizer.json holds.
"""

import dataclasses
import logging
from collections.abc import Iterable, Mapping

from bertjax.errors import some
from bertjax.system import files
from bertjax.text import folder as folders
from bertjax.text import tokenizer_file
from bertjax.text.examples import Template
from bertjax.text.folder import ADDED, SETTINGS, SPECIAL, Folder, reading, shown
from bertjax.text.tokenizer import BERT_TOKENS, MAX_PIECES, ROBERTA_TOKENS, AddedToken, SpecialTokens
from bertjax.text.tokenizer_file import NAME as FULL
from bertjax.text.tokenizer_file import Json, Unusable
from bertjax.text.tokenizer_kind import Casing, TokenizerKind
from bertjax.text.wordpiece import learner, vocabulary
from bertjax.text.wordpiece.tokenizer import CONTINUATION, MAX_WORD_CHARACTERS, Normalizer, WordPiece

VOCAB = "vocab.txt"
_BERT_CLASS, _MPNET_CLASS = "BertTokenizer", "MPNetTokenizer"
_MPNET_TOKENS = ROBERTA_TOKENS._replace(unk=BERT_TOKENS.unk)
# BERT's tokenizer under other names.
_BERT_ALIASES = (
    "ConvBert DistilBert DPRContextEncoder DPRQuestionEncoder DPRReader Electra LayoutLM Lxmert MobileBert Realm "
    "RetriBert SqueezeBert"
)
_CLASSES = (_BERT_CLASS, _MPNET_CLASS, "BertTokenizerLegacy", *(f"{name}Tokenizer" for name in _BERT_ALIASES.split()))
_ORIGINAL_CONFIG = "bert_config.json"
_MANY_LOST = 0.005  # A share of the pieces. A vocabulary made without accents may still have a few strays.

log = logging.getLogger(__name__)


class WordPieceKind(TokenizerKind[WordPiece]):
    tokenizer_class = WordPiece
    vocabulary_files = (VOCAB, tokenizer_file.NAME)
    settings_files = (SETTINGS,)
    optional_files = (ADDED, SPECIAL)
    min_pieces = learner.MIN_PIECES

    def recognizes(self, file: files.Path) -> bool:
        """Accepts any file: a list of pieces may have any name, and `read` explains what is wrong with others."""
        return True

    def read(self, file: files.Path, casing: Casing) -> WordPiece:
        with reading(file):
            return read(file, casing)

    def write(self, tokenizer: WordPiece, folder: files.Path, max_length: int | None, token_types: bool) -> None:
        write(tokenizer, folder, max_length, token_types)

    def learn(self, texts: Iterable[str], size: int, casing: Casing) -> WordPiece:
        normalizer = Normalizer(bool(casing.lowercase), bool(casing.strip_accents))
        return WordPiece(learner.learn(texts, size, normalizer), normalizer)


def read(file: files.Path, casing: Casing) -> WordPiece:
    """Reads a vocabulary file. Under one of its standard names, it takes its settings from the files beside it."""
    folder = Folder.read(file.parent) if file.name in (VOCAB, FULL) else Folder(file.parent)
    _refuse_foreign(folder)
    pieces = _read_pieces(file, folder)
    ids = {piece: piece_id for piece_id, piece in enumerate(pieces)}
    special = _special_tokens(folder, ids)
    vocabulary.check_has(pieces, shown(file), special)
    added = _added_tokens(folder, pieces, ids, special)

    normalizer = _stored_normalizer(folder)
    if normalizer is None:
        normalizer = _chosen_normalizer(pieces, folder, shown(file), casing)
    else:
        folders.check_casing(dataclasses.asdict(casing), dataclasses.asdict(normalizer), folder)
    template = _template(folder, ids[special.cls], ids[special.sep], len(pieces))
    carried = folder.carried({*pieces, *(token.content for token in added)})
    return WordPiece(pieces, normalizer, special=special, template=template, added=added, carried=carried)


def write(tokenizer: WordPiece, folder: files.Path, max_length: int | None = None, token_types: bool = True) -> None:
    normalizer = tokenizer.normalizer
    own: tokenizer_file.Json = {
        "tokenizer_class": _class_for(tokenizer),
        "do_lower_case": normalizer.lowercase,
        "strip_accents": normalizer.strip_accents,
        "tokenize_chinese_chars": normalizer.split_chinese,
    }
    if tokenizer.added:
        own["added_tokens_decoder"] = {token.id: token.options() for token in tokenizer.added}
    folders.write_settings(tokenizer, tokenizer.special, own, folder, max_length, token_types)
    files.write_json(folder / FULL, as_tokenizer_json(tokenizer))
    vocabulary.write(folder / VOCAB, tokenizer.listed)


def pieces_by_id(content: Json) -> dict[int, str]:
    ids = content.get("model", {}).get("vocab", {})
    return {piece_id: piece.strip() for piece, piece_id in ids.items()}


def json_normalizer(content: Json) -> Normalizer:
    """The file's normaliser, or the nearest that WordPiece has."""
    step = content.get("normalizer") or {}
    if step.get("type") == "BertNormalizer":
        return Normalizer.as_in_bert(step["lowercase"], step.get("strip_accents"), step["handle_chinese_chars"])
    types = tokenizer_file.step_types(step)
    return Normalizer(lowercase="Lowercase" in types, strip_accents="StripAccents" in types, split_chinese=False)


def unlike_bert(content: Json) -> str | None:
    """Returns how the file splits text in another way than BERT does, or None."""
    for stage, berts in {"normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}.items():
        if (content.get(stage) or {}).get("type") != berts:
            return f"{stage}={'+'.join(tokenizer_file.step_types(content.get(stage))) or None}"
    if not content["normalizer"].get("clean_text", True):
        return "clean_text=False"
    prefix = content["model"].get("continuing_subword_prefix", CONTINUATION)
    return None if prefix == CONTINUATION else f"continuing_subword_prefix={prefix!r}"


def as_tokenizer_json(tokenizer: WordPiece) -> Json:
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


def _class_for(tokenizer: WordPiece) -> str:
    """A named class of transformers has its own template, whatever tokenizer.json says."""
    if tokenizer.template == Template.as_in_bert(tokenizer.cls_id, tokenizer.sep_id):
        return _BERT_CLASS
    is_mpnets = tokenizer.template == Template.as_in_roberta(tokenizer.cls_id, tokenizer.sep_id)
    return _MPNET_CLASS if is_mpnets and tokenizer.special == _MPNET_TOKENS else folders.GENERIC_CLASS


def _refuse_foreign(folder: Folder) -> None:
    folder.check_class(_CLASSES, "WordPiece")
    if not folder.full:
        return
    algorithm = tokenizer_file.algorithm(folder.full)
    if algorithm != "WordPiece":
        raise Unusable(f"a {algorithm} tokenizer in {FULL}")
    difference = unlike_bert(folder.full)
    if difference and folder.has_model and folder.tokenizer_class not in _CLASSES:
        raise Unusable(f"a WordPiece with {difference} in {FULL}")
    if difference:  # BERT's class in transformers passes over it too, and a new model learns whatever it is given.
        log.warning("The %s of %s has %s. Splitting text as BERT does instead.", FULL, folder.name, difference)


def _read_pieces(file: files.Path, folder: Folder) -> list[str]:
    in_full = pieces_by_id(folder.full)
    if file.name == FULL:
        last_id = min(max(in_full, default=-1), MAX_PIECES)  # Just enough for `check` to see that there are too many.
        pieces = [in_full.get(piece_id, "") for piece_id in range(last_id + 1)]
        vocabulary.check(pieces, shown(file), required=())
        return pieces
    pieces = vocabulary.read(file, required=())
    listed = dict(enumerate(pieces))
    different = [piece_id for piece_id, piece in in_full.items() if listed.get(piece_id, "") != piece]
    for piece_id in different:
        ours, theirs = listed.get(piece_id, ""), in_full[piece_id]
        is_spare = any(not piece or piece.startswith("[unused") for piece in (ours, theirs))
        if folder.has_model and not is_spare:  # Only the user knows which of the two the weights have learned.
            raise Unusable(f"a {FULL} that has {theirs!r} where it has {ours!r} (delete the wrong one of the two)")
    if different:
        log.warning("%s and the %s beside it list different pieces. Using %s.", shown(file), FULL, file.name)
    return pieces


def _special_tokens(folder: Folder, ids: Mapping[str, int]) -> SpecialTokens:
    defaults = _MPNET_TOKENS if folder.tokenizer_class == _MPNET_CLASS else BERT_TOKENS
    special = folder.special_tokens(defaults, ids)
    after_the_last = {token.content for token in folder.added_tokens()} - ids.keys()
    for role, token in folder.special_tokens(defaults)._asdict().items():
        if token in after_the_last:
            raise Unusable(f"{role}_token={token} outside its vocabulary")
    return special


def _added_tokens(
    folder: Folder, pieces: list[str], ids: Mapping[str, int], special: SpecialTokens
) -> list[AddedToken]:
    """The tokens that transformers finds in a text before it splits it, other than the five special ones."""
    tokens = {}
    for token, fields in folder.named_tokens().items():
        if token in ids:
            tokens[token] = AddedToken.from_json(ids[token], fields)
    for stored in folder.added_tokens():
        if stored.content in ids:  # As in transformers, a piece keeps its own id.
            tokens[stored.content] = dataclasses.replace(stored, id=ids[stored.content])
        elif stored.id >= len(pieces):
            tokens[stored.content] = stored
        else:
            raise Unusable(f"an added token {stored.content!r} that has the id of the piece {pieces[stored.id]!r}")
    added = sorted((token for token in tokens.values() if token.content not in special), key=lambda token: token.id)
    folders.check_ids_follow_on(added, len(pieces), folder)
    return added


def _template(folder: Folder, cls_id: int, sep_id: int, pieces: int) -> Template:
    if folder.tokenizer_class == _MPNET_CLASS:
        return Template.as_in_roberta(cls_id, sep_id)
    berts = Template.as_in_bert(cls_id, sep_id)
    if folder.tokenizer_class in _CLASSES or not folder.full:
        return berts
    stored = tokenizer_file.read_template(folder.full.get("post_processor"))
    if stored is None and folder.has_model:
        raise Unusable(f"a post_processor in {FULL} that puts no special token before a text")
    if stored and max(*stored.before, *stored.between, *stored.after, 0) >= pieces:
        raise Unusable(f"a post_processor in {FULL} with ids outside its vocabulary")
    return stored or berts


def _stored_normalizer(folder: Folder) -> Normalizer | None:
    settings = folder.settings
    in_settings = None
    if "do_lower_case" in settings:
        split_chinese = settings.get("tokenize_chinese_chars", True)
        in_settings = Normalizer.as_in_bert(settings["do_lower_case"], settings.get("strip_accents"), split_chinese)
    in_full = json_normalizer(folder.full) if folder.full else None
    if not in_settings or not in_full or in_settings == in_full:
        return in_settings or in_full
    # The generic class of transformers does not read these settings.
    is_generic = folder.stated_class and folder.stated_class not in _CLASSES
    source, normalizer = (FULL, in_full) if is_generic else (SETTINGS, in_settings)
    log.warning("%s and %s in %s disagree. Using %s: %s.", SETTINGS, FULL, folder.name, source, normalizer)
    return normalizer


def _chosen_normalizer(pieces: list[str], folder: Folder, name: str, asked: Casing) -> Normalizer:
    """Returns the casing that was asked for, or else the one that the pieces suggest."""
    inferred = vocabulary.looks_lowercase(pieces)
    looks = "uncased" if inferred else "cased"
    lowercase = inferred if asked.lowercase is None else asked.lowercase
    chosen_accents = folder.settings.get("strip_accents") if asked.strip_accents is None else asked.strip_accents
    strip_accents = lowercase if chosen_accents is None else chosen_accents
    lost = _lost_to_stripping(pieces) if strip_accents and chosen_accents is None else []
    if lost and not (folder.has_model or (folder.path / _ORIGINAL_CONFIG).exists()):
        strip_accents = False  # No weights are used to stripped text, and the pieces were learned with their accents.

    is_transformers_default = inferred and folder.has_model  # So the folder means just that, and nothing is guessed.
    if lowercase != inferred:
        log.warning("Using lowercase=%s as asked, though the pieces of %s look %s.", lowercase, name, looks)
    elif asked.lowercase is None and not is_transformers_default:
        message = "%s comes with no casing setting. Its pieces look %s, so lowercase=%s and strip_accents=%s."
        log.info(message, name, looks, lowercase, strip_accents)
    if lost and strip_accents:
        log.warning(
            "Accents are stripped along with capitals, so no text can give %d pieces of %s: %s. To keep accents, pass "
            "--no-strip-accents, or set data.strip_accents=False in a config.",
            len(lost),
            name,
            some(lost, limit=5),
        )
    return Normalizer(lowercase, strip_accents, folder.settings.get("tokenize_chinese_chars", True))


def _lost_to_stripping(pieces: list[str]) -> list[str]:
    """Returns the pieces that no text could give once its accents are stripped, unless they are mere strays."""
    lost = vocabulary.lost_to_stripping(pieces)
    return lost if len(lost) > _MANY_LOST * len(pieces) else []
