"""vocab.txt: one WordPiece a line, whose id is its line number from 0."""

import logging
import re
from collections.abc import Sequence

from bertjax.errors import UserError, some
from bertjax.system import files
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS

MAX_PIECES = 1 << 21

_WAY_OUT = "BERT needs a WordPiece vocabulary; learn one with `bertjax vocab --corpus CORPUS --size N --output DIR`."
_WITH_NUMBER = re.compile(r"\S+[\t ]-?\d[\d.e+-]*")

log = logging.getLogger(__name__)


def read(file: files.PathLike) -> list[str]:
    if files.suffix(file) in (".model", ".spm"):
        raise UserError(f"{file} is a SentencePiece model. {_WAY_OUT}")
    pieces = []
    for number, line in files.read_lines(file):
        if number > MAX_PIECES + 1:
            break
        pieces.append(line.strip())
    while pieces and not pieces[-1]:  # Blank lines after the last piece hold no piece's place.
        pieces.pop()
    check(pieces, str(file))
    return pieces


def check(pieces: Sequence[str], name: str) -> None:
    """Refuses what is not a WordPiece vocabulary, and reports blank and repeated entries."""
    if len(pieces) > MAX_PIECES:
        raise UserError(f"{name} has more entries than the limit of {MAX_PIECES:,}.")
    if kind := _foreign_kind(pieces):
        raise UserError(f"{name} looks like {kind}. {_WAY_OUT}")
    last_line = {piece: number for number, piece in enumerate(pieces, 1)}
    if missing := [token for token in SPECIAL_TOKENS if token not in last_line]:
        raise UserError(f"{name} has no entry for {', '.join(missing)}. {_WAY_OUT}")
    blank = [number for number, piece in enumerate(pieces, 1) if not piece]
    repeated = [number for number, piece in enumerate(pieces, 1) if piece and last_line[piece] != number]
    if blank:
        log.warning("%s is blank at line %s. Blank entries keep their ids and are never used.", name, some(blank))
    if repeated:
        log.warning(
            "%s has repeated entries at line %s. All keep their ids, and the last copy is the one used.",
            name,
            some([f"{number} (again at {last_line[pieces[number - 1]]})" for number in repeated]),
        )


def write(file: files.PathLike, pieces: Sequence[str]) -> None:
    files.write_text(file, "".join(piece + "\n" for piece in pieces))


def looks_lowercase(pieces: Sequence[str]) -> bool:
    """Whether a vocabulary that came with no settings was made from lower-cased text."""
    words = [piece for piece in pieces if piece.lower() != piece.upper() and not piece.startswith(("[", "<"))]
    return sum(word != word.lower() for word in words) <= 0.01 * len(words)


def _foreign_kind(pieces: Sequence[str]) -> str | None:
    if pieces and pieces[0].startswith('{"') or list(pieces[:1]) == ["{"]:
        return "a JSON vocabulary, as BPE tokenizers have"
    if pieces and pieces[0].startswith("#version"):
        return "a list of BPE merges"
    pieces = pieces[:: len(pieces) // 5000 + 1]
    continuations = sum(piece.startswith("##") for piece in pieces)
    signs = {
        "a SentencePiece vocabulary": sum(piece.startswith("▁") for piece in pieces),
        "a BPE vocabulary": sum(piece.startswith("Ġ") or piece.endswith(("</w>", "@@")) for piece in pieces),
        "a table of pieces and numbers": sum(bool(_WITH_NUMBER.fullmatch(piece)) for piece in pieces),
    }
    return next((kind for kind, count in signs.items() if count > max(continuations, 0.02 * len(pieces))), None)
