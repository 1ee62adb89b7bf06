"""Takes from a model the pieces that a corpus does not need: what `bertjax vocab --trim` does."""

import logging
from collections.abc import Sequence

import numpy as np

from bertjax.errors import UserError
from bertjax.interop import loader, piece_rows, publish
from bertjax.interop.bundle import Bundle, Change
from bertjax.text import rebuilding
from bertjax.text.kinds import ReadTexts
from bertjax.text.subword.tokenizer import METASPACE, Subword
from bertjax.text.tokenizer import UNUSED
from bertjax.text.tokenizer_kind import Casing

SAMPLE_CHARACTERS = 100_000_000  # Of a larger corpus. A piece that is not in so much text is hardly worth its row.
_MANY_CHARACTERS = 1000  # With more, as in XLM-R, 256 bytes take the place of those that the corpus lacks.
_EVERYDAY_CHARACTERS = 0x100  # Latin-1 stays even so.

log = logging.getLogger(__name__)


def write_trimmed(model: str, output: str, read_texts: ReadTexts, size: int | None, casing: Casing) -> None:
    """Writes a MODEL with the pieces that the corpus uses, or with `size` pieces if it uses more."""
    bundle = loader.load(model, lowercase=casing.lowercase, strip_accents=casing.strip_accents)
    old = rebuilding.rebuildable(bundle.tokenizer)
    if size is not None and size < (least := len(_needed_ids(bundle)) + len(_new_bytes(old))):
        raise UserError(f"--size={size} is too small: this model needs {least:,} pieces just to spell any text.")
    sentences = list(read_texts())
    counts = piece_rows.count(old, sentences)
    if not counts.any():
        raise UserError("The corpus has no words, so it cannot say which pieces to keep.")
    tokens = counts.sum()
    # At the start of a text, a word may have other pieces than after a space.
    for word in {sentence.partition(" ")[0] for sentence in sentences}:
        ids = old.encode(word).ids
        counts[ids] = np.maximum(counts[ids], 1)

    trimmed = trim(bundle, counts, size)
    publish.write(trimmed, output)
    log.info(
        f"Wrote {output} with {len(trimmed.tokenizer):,} of {len(old):,} pieces, and "
        f"{piece_rows.parameter_count(trimmed):,} of {piece_rows.parameter_count(bundle):,} parameters."
    )
    if size is not None and (added := piece_rows.count(trimmed.tokenizer, sentences).sum() - tokens) > 0:
        log.info(f"At --size={size} the corpus takes {added / tokens:.2%} more tokens, and those are read differently.")


def trim(bundle: Bundle, counts: np.ndarray, size: int | None = None) -> Bundle:
    """Keeps the pieces whose `counts` are above 0, the commonest first, and all that it takes to spell any other text.

    A text whose pieces are all kept is split as before, and so gives the same outputs.
    """
    old = rebuilding.rebuildable(bundle.tokenizer)
    new_bytes = _new_bytes(old)
    room = len(old) if size is None else size - len(new_bytes)
    kept = _needed_ids(bundle)
    steps_to = rebuilding.steps_to(old)
    for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        missing = steps_to(index) - kept
        if len(kept) + len(missing) <= room:
            kept |= missing

    sources: dict[str, Sequence[int]] = {old.pieces[index]: [index] for index in sorted(kept)}
    dropped = {index: old.pieces[index].encode() for index in rebuilding.alphabet(old) if index not in kept}
    for byte, piece in enumerate(new_bytes):  # A byte starts as the mean of the characters that it now helps to spell.
        sources[piece] = [index for index, spelled in dropped.items() if byte in spelled] or [old.unk_id]
    tokenizer = rebuilding.with_pieces(old, list(sources), old)
    change = Change("Vocabulary trimmed to a corpus", {"pieces before": len(old), "pieces after": len(tokenizer)})
    return piece_rows.with_tokenizer(bundle, tokenizer, piece_rows.means_of(list(sources.values()), len(old)), change)


def _needed_ids(bundle: Bundle) -> set[int]:
    """Returns the pieces that stay whatever the corpus: special and added tokens, the alphabet, and any prompts'."""
    old = rebuilding.rebuildable(bundle.tokenizer)
    alphabet = rebuilding.alphabet(old)
    if _new_bytes(old):
        alphabet = [i for i in alphabet if old.pieces[i] == METASPACE or ord(old.pieces[i]) < _EVERYDAY_CHARACTERS]
    added = [token.id for token in old.added if not UNUSED.fullmatch(token.content)]
    prompts = bundle.embedding.prompts.values() if bundle.embedding else ()
    in_prompts = {index for prompt in prompts for index in old.encode(prompt).ids}
    prompted = set().union(*map(rebuilding.steps_to(old), in_prompts)) if in_prompts else set()
    return {*piece_rows.reserved_ids(bundle), *added, *alphabet, *prompted}


def _new_bytes(old: rebuilding.Rebuildable) -> Sequence[str]:
    """Returns the byte pieces that the trimmed tokenizer gains. WordPiece cannot use any."""
    has_many = isinstance(old, Subword) and len(rebuilding.alphabet(old)) > _MANY_CHARACTERS
    return rebuilding.BYTE_PIECES if has_many else ()
