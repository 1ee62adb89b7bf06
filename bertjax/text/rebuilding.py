"""Makes a tokenizer with other pieces out of an existing one, and relates the pieces of two tokenizers.

A piece's *spelling* is the UTF-8 of the text that it stands for, with a space in front if it begins a word. So `Ġx`,
`▁x` and a WordPiece `x` have one spelling. It is bytes, since a piece may be only a part of a character.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence

from bertjax.errors import UserError
from bertjax.text import tokenizer_file
from bertjax.text.examples import Template
from bertjax.text.subword.tokenizer import BYTE_OF_CHARACTER, METASPACE, Bpe, Subword
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_file import Json
from bertjax.text.wordpiece.tokenizer import CONTINUATION, WordPiece

Rebuildable = WordPiece | Subword

# SentencePiece's names of the pieces that spell, byte by byte, a character that has no piece.
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def rebuildable(tokenizer: Tokenizer) -> Rebuildable:
    if not isinstance(tokenizer, Rebuildable):
        raise UserError(f"The pieces of this model's tokenizer, a {type(tokenizer).__name__}, cannot be changed.")
    return tokenizer


def lowercases(tokenizer: Rebuildable) -> bool:
    return tokenizer.normalizer.lowercase if isinstance(tokenizer, WordPiece) else tokenizer.lowercases


def spelling(tokenizer: Rebuildable, piece: str) -> bytes:
    if isinstance(tokenizer, WordPiece):
        is_ending = piece.startswith(CONTINUATION) and piece != CONTINUATION
        return (piece.removeprefix(CONTINUATION) if is_ending else " " + piece).encode()
    if tokenizer.byte_level and BYTE_OF_CHARACTER.keys() >= set(piece):
        return bytes(BYTE_OF_CHARACTER[character] for character in piece)
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte.group(1))
    return piece.replace(METASPACE, " ").encode()


def speller(tokenizer: Rebuildable) -> Callable[[bytes], list[int]]:
    """Returns a function that gives the ids with which this tokenizer writes a spelling, without any unknown one."""
    ordinary = [(index, piece) for index, piece in enumerate(tokenizer.pieces) if not tokenizer.is_special[index]]
    ordinary.sort(key=lambda entry: entry[1] not in BYTE_PIECES)  # Of "a" and its byte, the character counts.
    id_of = {spelling(tokenizer, piece): index for index, piece in ordinary}

    def spell(wanted: bytes) -> list[int]:
        if wanted in id_of:
            return [id_of[wanted]]
        try:
            ids = _split(tokenizer, wanted.decode())
        except UnicodeDecodeError:  # It has a part of a character.
            ids = [id_of.get(bytes([byte]), tokenizer.unk_id) for byte in wanted]
        return [index for index in ids if index != tokenizer.unk_id]

    return spell


def alphabet(tokenizer: Rebuildable) -> list[int]:
    """Returns the ids of the pieces that spell what no longer piece does: single bytes, or else single characters."""
    pieces = tokenizer.pieces
    if isinstance(tokenizer, WordPiece):
        return [index for index, piece in enumerate(pieces) if len(piece.removeprefix(CONTINUATION)) == 1]
    if falls_back_on_bytes(tokenizer):
        return [index for index, piece in enumerate(pieces) if piece == METASPACE or _BYTE_PIECE.fullmatch(piece)]
    return [index for index, piece in enumerate(pieces) if len(piece) == 1]


def falls_back_on_bytes(tokenizer: Rebuildable) -> bool:
    return isinstance(tokenizer, Subword) and bool(tokenizer.content["model"].get("byte_fallback"))


def steps_to(tokenizer: Rebuildable) -> Callable[[int], set[int]]:
    """Returns a function that gives a piece's id, with those of all that BPE passes through on its way there."""
    if not isinstance(tokenizer, Bpe):
        return lambda index: {index}
    ids = tokenizer.content["model"]["vocab"]
    ranks = {pair: rank for rank, pair in enumerate(_merges(tokenizer))}

    def steps(index: int) -> set[int]:
        parts = list(tokenizer.pieces[index])
        passed = set(parts)
        while len(parts) > 1:
            rank, place = min((ranks.get(pair, math.inf), at) for at, pair in enumerate(itertools.pairwise(parts)))
            if rank == math.inf:
                break
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
            passed.add(parts[place])
        return {index} | {ids[part] for part in passed if part in ids}

    return steps


def with_pieces(rules: Rebuildable, pieces: Sequence[str], original: Rebuildable) -> Rebuildable:
    """Returns a tokenizer with these distinct pieces, in this order.

    It splits text as `rules` does. Its special tokens, its template and its settings are those of `original`, which is
    of the same kind. A tokenizer that is given `BYTE_PIECES` spells with them what it has no other piece for.
    """
    ids = {piece: index for index, piece in enumerate(pieces)}
    own = [token for token in original.added if token.content in ids and (token.special or rules is original)]
    added = [dataclasses.replace(token, id=ids[token.content]) for token in own]
    old = original.template
    before, between, after = (
        tuple(ids[piece] for piece in original.tokens(part)) for part in (old.before, old.between, old.after)
    )
    template = Template(before, between, after, old.second_type)
    if isinstance(rules, WordPiece):
        special, carried = original.special, original.carried
        return WordPiece(pieces, rules.normalizer, special=special, template=template, added=added, carried=carried)

    stages = {stage: rules.content[stage] for stage in ("normalizer", "pre_tokenizer", "decoder")}
    stages["post_processor"] = _post_processor(rules.content["post_processor"], template, pieces)
    model = rules.content["model"] | _entries(rules, ids, original.special.unk)
    if not falls_back_on_bytes(rules) and ids.keys() >= set(BYTE_PIECES):
        model["byte_fallback"] = True
        decoders = [{"type": "ByteFallback"}, *tokenizer_file.steps(stages["decoder"])]
        stages["decoder"] = {"type": "Sequence", "decoders": decoders}
    return type(rules)(tokenizer_file.content_of(model, stages, added), original.special, original.carried)


def _split(tokenizer: Rebuildable, text: str) -> list[int]:
    """Returns the ids of a word if a space comes first, and otherwise those of a word's ending."""
    ending = text.removeprefix(" ")
    if isinstance(tokenizer, WordPiece):
        found = tokenizer.word_pieces(tokenizer.normalizer.fold(ending), is_ending=ending == text)
        return [index for index, _, _ in found]
    part = text.removesuffix(ending) + tokenizer.normalize(ending).lstrip(" " + METASPACE)
    if tokenizer.byte_level:
        return tokenizer.split_part("".join(_CHARACTER_OF_BYTE[byte] for byte in part.encode()))
    return tokenizer.split_part(part.replace(" ", METASPACE))


def _merges(tokenizer: Subword) -> list[tuple[str, ...]]:
    """Returns BPE's pairs in order. An older file has each as one string."""
    return [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in tokenizer.content["model"]["merges"]]


def _entries(rules: Subword, ids: dict[str, int], unknown: str) -> Json:
    """Returns the fields of tokenizer.json's "model" that list the pieces."""
    if isinstance(rules, Bpe):
        merges = [list(pair) for pair in _merges(rules) if ids.keys() >= {*pair, "".join(pair)}]
        return {"vocab": ids, "merges": merges}
    scores = dict(rules.content["model"]["vocab"])
    lowest = min(scores.values())
    return {"vocab": [[piece, scores.get(piece, lowest)] for piece in ids], "unk_id": ids[unknown]}


def _post_processor(stage: Json, template: Template, pieces: Sequence[str]) -> Json:
    """Returns the stage with the ids of this template."""
    if stage["type"] == "Sequence":
        return stage | {"processors": [_post_processor(step, template, pieces) for step in stage["processors"]]}
    if stage["type"] == "TemplateProcessing":
        return tokenizer_file.write_template(template, pieces)
    return stage | {role: [stage[role][0], pieces.index(stage[role][0])] for role in ("cls", "sep") if role in stage}
