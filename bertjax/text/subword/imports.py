"""The older formats, SentencePiece models and vocab.json with merges.txt, as the content of a tokenizer.json."""

import base64
import re
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text.added_tokens import AddedToken
from bertjax.text.folder import Folder, shown
from bertjax.text.subword import classes
from bertjax.text.subword.classes import TokenizerClass
from bertjax.text.tokenizer_file import Json, Unusable

BPE_VOCAB, MERGES = "vocab.json", "merges.txt"
SENTENCEPIECE_NAMES = ("sentencepiece.bpe.model", "spiece.model", "spm.model")  # XLM-R's is Unigram, despite its name.
SENTENCEPIECE_ENDINGS = (".model", ".spm")

_SENTENCEPIECE_RESERVED = 3  # <unk>, <s> and </s>, which XLM-R replaces with four of its own.
# ALBERT's own code splits a comma from the digit before it. Its released tokenizer.json does so with this penalty.
_DIGIT_AND_COMMA, _PENALTY = re.compile(r"\d,$"), 100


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
    """Without a class, the pieces keep their ids and text is treated as SentencePiece treats it."""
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
