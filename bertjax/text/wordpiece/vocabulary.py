"""vocab.txt: one WordPiece a line, whose id is its line number from 0."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from bertjax.errors import UserError, some
from bertjax.system import files
from bertjax.text.folder import shown
from bertjax.text.tokenizer import MAX_PIECES
from bertjax.text.wordpiece.tokenizer import CONTINUATION, SPECIAL_TOKENS, is_accent

_WAY_OUT = (
    "Give a WordPiece vocab.txt, a tokenizer.json, a SentencePiece model or a vocab.json beside its merges.txt, "
    "or learn a vocabulary with `bertjax vocab --corpus CORPUS --size N --output DIR`."
)
_WITH_NUMBER = re.compile(r"\S+[\t ]-?\d[\d.e+-]*")
_SAMPLE = 5000  # Pieces looked at for the signs of another tokenizer.

log = logging.getLogger(__name__)


def read(file: files.PathLike, required: Sequence[str] = SPECIAL_TOKENS) -> list[str]:
    if files.suffix(file) in (".model", ".spm"):
        raise UserError(f"{file} is a SentencePiece model, not a list of pieces. {_WAY_OUT}")
    pieces = []
    for number, line in files.read_lines(file):
        if number > MAX_PIECES + 1:  # Enough for `check` to see that there are too many.
            break
        pieces.append(line.strip())
    while pieces and not pieces[-1]:  # Blank lines after the last piece hold no piece's place.
        pieces.pop()
    check(pieces, shown(files.path(file)), required)
    return pieces


def check(pieces: Sequence[str], name: str, required: Sequence[str] = SPECIAL_TOKENS) -> None:
    """Refuses what is not a WordPiece vocabulary, and reports blank and repeated entries."""
    if len(pieces) > MAX_PIECES:
        raise UserError(f"{name} has more entries than the limit of {MAX_PIECES:,}.")
    if foreign := _foreign_format(pieces):
        raise UserError(f"{name} looks like {foreign}. {_WAY_OUT}")
    check_has(pieces, name, required)
    last_line = {piece: number for number, piece in enumerate(pieces, 1)}
    blank = [number for number, piece in enumerate(pieces, 1) if not piece]
    repeated = [number for number, piece in enumerate(pieces, 1) if piece and last_line[piece] != number]
    if blank:
        log.warning("%s is blank at line %s. Blank entries keep their ids and are never used.", name, some(blank))
    if repeated:
        places = [f"{number} (again at {last_line[pieces[number - 1]]})" for number in repeated]
        log.warning(
            "%s has repeated entries at line %s. All keep their ids, and the last copy is the one used.",
            name,
            some(places),
        )


def check_has(pieces: Sequence[str], name: str, required: Sequence[str]) -> None:
    if missing := [token for token in required if token not in pieces]:
        raise UserError(f"{name} has no entry for {', '.join(missing)}. {_WAY_OUT}")


def write(file: files.PathLike, pieces: Sequence[str]) -> None:
    files.write_text(file, "".join(piece + "\n" for piece in pieces))


def looks_lowercase(pieces: Sequence[str]) -> bool:
    """Whether a vocabulary that came with no settings was made from lower-cased text."""
    ordinary = [piece for piece in pieces if not piece.startswith(("[", "<"))]
    with_case = [piece for piece in ordinary if piece.lower() != piece.upper()]
    with_capitals = [piece for piece in with_case if piece != piece.lower()]
    return len(with_capitals) <= 0.01 * len(with_case)


def lost_to_stripping(pieces: Sequence[str]) -> list[str]:
    """The pieces that no text can give once its accents are stripped."""
    accented = [piece for piece in pieces if not piece.isascii()]
    return [piece for piece in accented if any(map(is_accent, unicodedata.normalize("NFD", piece)))]


def _foreign_format(pieces: Sequence[str]) -> str | None:
    """What a file is instead, if its lines are not WordPieces."""
    first = pieces[0] if pieces else ""
    if first == "{" or first.startswith('{"'):
        return "a JSON vocabulary, as BPE tokenizers have"
    if first.startswith("#version"):
        return "a list of BPE merges"

    stride = len(pieces) // _SAMPLE + 1
    sample = pieces[::stride]
    continuations = [piece for piece in sample if piece.startswith(CONTINUATION)]
    signs = {
        "a SentencePiece vocabulary": [piece for piece in sample if piece.startswith("▁")],
        "a BPE vocabulary": [piece for piece in sample if piece.startswith("Ġ") or piece.endswith(("</w>", "@@"))],
        "a table of pieces and numbers": [piece for piece in sample if _WITH_NUMBER.fullmatch(piece)],
    }
    for description, found in signs.items():
        if len(found) > max(len(continuations), 0.02 * len(sample)):
            return description
    return None
