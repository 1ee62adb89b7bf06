"""Reads and writes BPE and Unigram tokenizers. Whatever one was read from, it is written as a whole tokenizer.json.

The older formats, SentencePiece models and vocab.json with merges.txt, are converted to that.
"""

import base64
import dataclasses
import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import folder as folders
from bertjax.text import tokenizer_file
from bertjax.text.examples import Template
from bertjax.text.folder import ADDED, SETTINGS, SPECIAL, Folder, reading, shown
from bertjax.text.subword import classes, learner
from bertjax.text.subword.classes import TokenizerClass
from bertjax.text.subword.tokenizer import Bpe, Subword, Unigram
from bertjax.text.tokenizer import BERT_TOKENS, ROBERTA_TOKENS, AddedToken, SpecialTokens
from bertjax.text.tokenizer_file import Json, Unusable
from bertjax.text.tokenizer_kind import Casing, TokenizerKind

T = TypeVar("T", bound=Subword)
BPE_VOCAB, MERGES = "vocab.json", "merges.txt"
SENTENCEPIECE_NAMES = ("sentencepiece.bpe.model", "spiece.model", "spm.model")  # XLM-R's is Unigram, despite its name.
_STANDARD_NAMES = (tokenizer_file.NAME, BPE_VOCAB, *SENTENCEPIECE_NAMES)
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
SENTENCEPIECE_ENDINGS = (".model", ".spm")
_SENTENCEPIECE_RESERVED = 3  # <unk>, <s> and </s>, which XLM-R replaces with four of its own.
# ALBERT's own code splits a comma from the digit before it. Its released tokenizer.json does so with this penalty.
_DIGIT_AND_COMMA, _PENALTY = re.compile(r"\d,$"), 100

log = logging.getLogger(__name__)


class _SubwordKind(TokenizerKind[T]):
    vocabulary_files = (tokenizer_file.NAME,)
    settings_files = (SETTINGS,)
    optional_files: tuple[str, ...] = (ADDED, SPECIAL)
    learns_lowercase = False

    def recognizes(self, file: files.Path) -> bool:
        is_json = files.suffix(file) == ".json" and file.exists()
        return is_json and tokenizer_file.algorithm_of_file(file) == self.tokenizer_class.algorithm

    def read(self, file: files.Path, casing: Casing) -> T:
        with reading(file):
            return read(self.tokenizer_class, file, casing)

    def write(self, tokenizer: T, folder: files.Path, max_length: int | None, token_types: bool) -> None:
        write(tokenizer, folder, max_length, token_types)


class BpeKind(_SubwordKind[Bpe]):
    tokenizer_class = Bpe
    optional_files = (ADDED, SPECIAL, MERGES)
    imported_files = (BPE_VOCAB,)
    min_pieces = learner.MIN_BPE_PIECES

    def recognizes(self, file: files.Path) -> bool:
        if file.name == BPE_VOCAB:
            return (file.parent / MERGES).exists()
        return super().recognizes(file)

    def learn(self, texts: Iterable[str], size: int, casing: Casing) -> Bpe:
        self.check_size(size)
        return learner.learn_bpe(texts, size, casing)


class UnigramKind(_SubwordKind[Unigram]):
    tokenizer_class = Unigram
    imported_files = SENTENCEPIECE_NAMES
    min_pieces = learner.MIN_UNIGRAM_PIECES

    def recognizes(self, file: files.Path) -> bool:
        return files.suffix(file) in SENTENCEPIECE_ENDINGS or super().recognizes(file)

    def learn(self, texts: Iterable[str], size: int, casing: Casing) -> Unigram:
        self.check_size(size)
        return learner.learn_unigram(texts, size, casing)


def read(subclass: type[T], file: files.Path, casing: Casing) -> T:
    """Reads a vocabulary file. Under one of its standard names, it takes its settings from the files beside it."""
    folder = _folder_of(file)
    folder.check_class(classes.BY_NAME, subclass.algorithm)
    known = classes.BY_NAME.get(folder.tokenizer_class)
    if known and known.algorithm != subclass.algorithm:
        known = None
    stored = _read_content(file, folder, known)
    model = {**stored["model"], "type": subclass.algorithm}
    stages = {stage: stored.get(stage) for stage in _STAGES}

    ids = subclass.model_ids(model)
    added = {
        fields["content"]: AddedToken.from_json(fields["id"], fields) for fields in stored.get("added_tokens") or []
    }
    added |= {token.content: token for token in folder.added_tokens()}
    ids |= {token.content: token.id for token in added.values()}
    special = _special_tokens(folder, known, model, ids, can_grow=not folder.full)

    # As in transformers, a special token that is no piece gets the next id.
    next_id = max([subclass.model_size(model), *(token.id + 1 for token in added.values())])
    roles = {token: {"content": token, "special": True} for token in special}
    if subclass.algorithm == "BPE":  # As in the released RoBERTa, or the space before a mask would be a piece.
        roles[special.mask]["lstrip"] = True
    for token, fields in (roles | folder.named_tokens()).items():
        if token not in ids and token in special:
            if not known:
                log.info("%s has no %s, so that token is added as id %d.", shown(file), token, next_id)
            ids[token] = next_id
            next_id += 1
        if token in ids and token not in added:
            added[token] = AddedToken.from_json(ids[token], fields)

    stages["post_processor"] = _post_processor(stages, folder, known, special, ids)
    content = tokenizer_file.content_of(model, stages, added.values())
    tokenizer = subclass(content, special, folder.carried(ids))
    stored_casing = {"lowercase": tokenizer.lowercases, "strip_accents": tokenizer.strips_accents}
    folders.check_casing(dataclasses.asdict(casing), stored_casing, folder)
    return tokenizer


def write(tokenizer: Subword, folder: files.Path, max_length: int | None, token_types: bool) -> None:
    folders.write_settings(tokenizer, tokenizer.special, _class_settings(tokenizer), folder, max_length, token_types)
    files.write_text(folder / tokenizer_file.NAME, json.dumps(tokenizer.content, ensure_ascii=False) + "\n")


def read_bpe(file: files.Path, folder: Folder) -> Json:
    vocab = files.read_json(file)
    if not isinstance(vocab, dict) or not all(isinstance(piece_id, int) for piece_id in vocab.values()):
        raise UserError(f"{shown(file)} is not a JSON object that gives each piece its id.")
    merges_file = file.parent / MERGES
    merges = []
    for number, line in files.read_lines(merges_file):
        pair = line.split()
        if not pair or (number == 1 and line.startswith("#version")):
            continue
        if len(pair) != 2 or not all(piece in vocab for piece in (*pair, "".join(pair))):
            raise UserError(f"{shown(merges_file)}, line {number}, is not a merge of two pieces of {BPE_VOCAB}.")
        merges.append(pair)
    if not merges:
        raise UserError(f"{shown(merges_file)} has no merges.")
    return {"model": {"type": "BPE", "vocab": vocab, "merges": merges}, **classes.ROBERTA.stages(folder.settings, [])}


def read_sentencepiece(file: files.Path, folder: Folder, known: TokenizerClass | None) -> Json:
    """Reads a SentencePiece model.

    Without a class, the pieces keep their ids and text is treated as SentencePiece treats it.
    """
    proto = _parse(file)
    _check_options(proto)
    vocab = [[piece.piece, piece.score] for piece in proto.pieces]
    unk_id = proto.trainer_spec.unk_id
    if known is classes.XLM_ROBERTA:
        special = folder.special_tokens(known.special)
        reserved = [special.cls, special.pad, special.sep, special.unk]
        vocab = [*([token, 0.0] for token in reserved), *vocab[_SENTENCEPIECE_RESERVED:], [special.mask, 0.0]]
        unk_id = reserved.index(special.unk)
    if known is classes.ALBERT:
        vocab = [[piece, score - _PENALTY if _DIGIT_AND_COMMA.search(piece) else score] for piece, score in vocab]

    controls = {piece.piece for piece in proto.pieces if piece.type == piece.CONTROL}
    added = [AddedToken(piece_id, piece) for piece_id, (piece, _) in enumerate(vocab) if piece in controls]
    own_steps = []
    if rules := proto.normalizer_spec.precompiled_charsmap:
        own_steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules).decode()})
    stages = known.stages if known else classes.sentencepiece_stages
    return {
        "model": {"type": "Unigram", "unk_id": unk_id, "vocab": vocab},
        "added_tokens": [token.to_json() for token in added],
        **stages(folder.settings, own_steps),
    }


def _class_settings(tokenizer: Subword) -> Json:
    """A named class of transformers builds its own stages, so one is named only if they would be the same.

    RoBERTa's is worth naming, because people load it with `add_prefix_space=True`, which the generic class ignores.
    """
    content = tokenizer.content
    post_processor = content["post_processor"]
    if post_processor["type"] == "RobertaProcessing" and tokenizer.algorithm == "BPE":
        settings = {key: post_processor.get(key, True) for key in ("add_prefix_space", "trim_offsets")}
        own = classes.ROBERTA.stages(settings, [])
        same_stages = all(content[stage] == own[stage] for stage in ("normalizer", "pre_tokenizer"))
        if same_stages and not content["model"].get("ignore_merges") and tokenizer.special == ROBERTA_TOKENS:
            return {"tokenizer_class": classes.ROBERTA.name, **settings}
    if content["pre_tokenizer"].get("add_prefix_space"):  # transformers 4 turns it off unless the settings have it.
        return {"tokenizer_class": folders.GENERIC_CLASS, "add_prefix_space": True}
    return {"tokenizer_class": folders.GENERIC_CLASS}


def _folder_of(file: files.Path) -> Folder:
    if file.name in _STANDARD_NAMES:
        return Folder.read(file.parent, with_full=file.name == tokenizer_file.NAME)
    if files.suffix(file) == ".json":
        return Folder(file.parent, full=files.read_json(file))
    return Folder(file.parent)


def _read_content(file: files.Path, folder: Folder, known: TokenizerClass | None) -> Json:
    if folder.full:
        return folder.full | _overruled_stages(folder, known)
    if known is None and folder.has_model:
        raise Unusable(f"neither a {tokenizer_file.NAME} nor a tokenizer_class that says how to use it")
    if file.name == BPE_VOCAB:
        return read_bpe(file, folder)
    return read_sentencepiece(file, folder, known)


def _overruled_stages(folder: Folder, known: TokenizerClass | None) -> Json:
    """The stages that the class builds from its settings, in place of those in tokenizer.json."""
    if known is None:
        return {}
    own_steps = [step for step in tokenizer_file.steps(folder.full.get("normalizer")) if step["type"] == "Precompiled"]
    built = known.stages(folder.settings, own_steps)
    if known is classes.ROBERTA:  # Its add_prefix_space counts even where the settings leave it at the default.
        is_plain = tokenizer_file.step_types(folder.full.get("pre_tokenizer")) == ["ByteLevel"]
        return {"pre_tokenizer": built["pre_tokenizer"], "post_processor": None} if is_plain else {}
    return {stage: built[stage] for key, stage in known.overruled.items() if key in folder.settings}


def _special_tokens(
    folder: Folder, known: TokenizerClass | None, model: Json, ids: Mapping[str, int], can_grow: bool
) -> SpecialTokens:
    """Returns the special tokens that the settings name, or else the class, or else the vocabulary has."""
    usual = []
    for berts, robertas in zip(BERT_TOKENS, ROBERTA_TOKENS, strict=True):
        usual.append(robertas if robertas in ids and berts not in ids else berts)
    defaults = SpecialTokens(*usual)
    if known and (can_grow or all(token in ids for token in known.special)):
        defaults = known.special
    if model.get("unk_id") is not None:
        unknown, _ = model["vocab"][model["unk_id"]]
        defaults = defaults._replace(unk=unknown)
    special = folder.special_tokens(defaults)
    if can_grow:
        return special
    if special.unk not in ids:  # Bytes are never unknown.
        special = special._replace(unk=model.get("unk_token") or special.pad)
    if template := tokenizer_file.read_template(folder.full.get("post_processor")):
        by_id = {piece_id: piece for piece, piece_id in ids.items()}
        if special.cls not in ids:
            special = special._replace(cls=by_id[template.before[0]])
        if special.sep not in ids:
            special = special._replace(sep=by_id[(*template.before, *template.between, *template.after)[-1]])
    named = folder.named_tokens()
    if missing := [
        f"{role}_token" for role, token in special._asdict().items() if token not in ids and token not in named
    ]:
        raise Unusable(f"a {model['type']} tokenizer that has no {' or '.join(missing)}")
    return special


def _post_processor(
    stages: Json, folder: Folder, known: TokenizerClass | None, special: SpecialTokens, ids: Mapping[str, int]
) -> Json:
    """The stored one if it adds special tokens, or else the one that is usual with these."""
    if tokenizer_file.read_template(stages["post_processor"]):
        return stages["post_processor"]
    if known is None and folder.has_model:
        raise Unusable("a post_processor that puts no special token before a text")
    is_robertas = known.special == ROBERTA_TOKENS if known else special.cls == ROBERTA_TOKENS.cls
    if is_robertas and "ByteLevel" in tokenizer_file.step_types(stages["pre_tokenizer"]):
        return classes.roberta_post_processor(folder.settings, special, ids)
    lay_out = Template.as_in_roberta if is_robertas else Template.as_in_bert
    pieces = {ids[token]: token for token in special}
    return tokenizer_file.write_template(lay_out(ids[special.cls], ids[special.sep]), pieces)


def _parse(file: files.Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    problem = f"{shown(file)} is not a SentencePiece model, or not a whole one."
    with files.open_bytes(file) as stream:
        try:
            proto.ParseFromString(stream.read())
        except DecodeError as error:
            raise UserError(problem) from error
    if not proto.pieces or not proto.HasField("normalizer_spec"):  # Which comes last.
        raise UserError(problem)
    return proto


def _check_options(proto: Any) -> None:
    trainer = proto.trainer_spec
    if trainer.model_type != trainer.UNIGRAM:
        raise Unusable(f"the SentencePiece option model_type={trainer.ModelType.Name(trainer.model_type).lower()}")
    refused = {
        "byte_fallback=true": trainer.byte_fallback,
        "treat_whitespace_as_suffix=true": trainer.treat_whitespace_as_suffix,
        "split_by_whitespace=false": not trainer.split_by_whitespace,
        "add_dummy_prefix=false": not proto.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces=false": not proto.normalizer_spec.remove_extra_whitespaces,
    }
    for option, is_set in refused.items():
        if is_set:
            raise Unusable(f"the SentencePiece option {option}")
