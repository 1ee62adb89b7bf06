"""Gives a model a vocabulary that is learned from a corpus: what `bertjax vocab --replace` does."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
import scipy

from bertjax.errors import UserError
from bertjax.interop import loader, piece_rows, publish, similar_pieces
from bertjax.interop.bundle import Bundle, Change
from bertjax.interop.piece_rows import Mix
from bertjax.text import kinds, rebuilding
from bertjax.text.kinds import ReadTexts
from bertjax.text.rebuilding import Rebuildable
from bertjax.text.tokenizer import BERT_TOKENS, UNUSED
from bertjax.text.tokenizer_kind import Casing

REPLACED = "Vocabulary replaced"  # The title of this change in a model's history.
_ENOUGH_USES = 10  # To say what a piece's neighbours are.
_ENOUGH_SHARED = 10

log = logging.getLogger(__name__)


def write_replaced(model: str, output: str, read_texts: ReadTexts, size: int, casing: Casing) -> None:
    """Writes a MODEL with `size` pieces that are learned from the corpus. `casing` is that of the new vocabulary."""
    bundle = loader.load(model)
    _check_size(bundle, size)
    sentences = list(read_texts())
    tokenizer = learn_for(bundle, sentences, size, casing)
    replaced = transplant(bundle, tokenizer, mix_of_similar_pieces(bundle, tokenizer, sentences))
    publish.write(replaced, output)
    _report(bundle, replaced, sentences, output)


def learn_for(bundle: Bundle, sentences: Sequence[str], size: int, casing: Casing) -> Rebuildable:
    """Learns a tokenizer of the model's own kind, with the model's special tokens.

    It keeps accents, and lower-cases if the model's did, unless `casing` says otherwise.
    """
    old = rebuilding.rebuildable(bundle.tokenizer)
    reserved = old.tokens(piece_rows.reserved_ids(bundle))
    if casing.lowercase is None and not rebuilding.lowercases(old):
        casing = Casing(False, casing.strip_accents)
    elif casing.lowercase is None and not kinds.named(kinds.name_of(old)).learns_lowercase:
        casing = Casing(True, casing.strip_accents)
    learned = kinds.learn(kinds.name_of(old), sentences, size - len(reserved) + len(BERT_TOKENS), casing)
    ordinary = [piece for piece in learned.pieces[len(BERT_TOKENS) :] if not UNUSED.fullmatch(piece)]
    if (found := len(reserved) + len(ordinary)) < size:
        raise UserError(
            f"The corpus is too small for --size={size}: its {sum(map(len, sentences)):,} characters give only "
            f"{found:,} pieces. Bring more text, or ask for fewer pieces."
        )
    return rebuilding.with_pieces(rebuilding.rebuildable(learned), list(dict.fromkeys(reserved + ordinary)), old)


def mean_of_old_pieces(bundle: Bundle, tokenizer: Rebuildable) -> Mix:
    """Returns the mix in which each piece is the mean of the old pieces that spell it. A shared piece is itself."""
    old = rebuilding.rebuildable(bundle.tokenizer)
    reserved = {old.pieces[index]: [index] for index in piece_rows.reserved_ids(bundle)}
    spell = rebuilding.speller(old)
    old_ids = [reserved.get(piece) or spell(rebuilding.spelling(tokenizer, piece)) for piece in tokenizer.pieces]
    return piece_rows.means_of(old_ids, len(old))


def is_shared(bundle: Bundle, tokenizer: Rebuildable) -> np.ndarray:
    """Returns bool [pieces]: whether the model has each of the tokenizer's pieces already."""
    old = rebuilding.rebuildable(bundle.tokenizer)
    spellings = {rebuilding.spelling(old, piece) for piece in old.pieces}
    return np.array([rebuilding.spelling(tokenizer, piece) in spellings for piece in tokenizer.pieces])


def mix_of_similar_pieces(bundle: Bundle, tokenizer: Rebuildable, sentences: Sequence[str]) -> Mix:
    """Returns the mix in which a new piece is made of the shared ones that have the same neighbours in the corpus.

    A piece that is too rare for that is the mean of its old pieces. docs/results.md compares the two.
    """
    mean = mean_of_old_pieces(bundle, tokenizer)
    ids = np.concatenate(list(piece_rows.encode(tokenizer, sentences)))
    is_common = (np.bincount(ids, minlength=len(tokenizer)) >= _ENOUGH_USES) & ~tokenizer.is_special
    is_common[tokenizer.unk_id] = False
    shared = is_shared(bundle, tokenizer)
    known, new = np.flatnonzero(is_common & shared), np.flatnonzero(is_common & ~shared)
    if len(known) < _ENOUGH_SHARED or not len(new):
        return mean
    vectors = similar_pieces.vectors_of(ids, len(tokenizer))
    mixed = similar_pieces.weights(vectors[new], vectors[known]) @ mean[known]
    rows = np.arange(len(tokenizer))
    rows[new] = len(tokenizer) + np.arange(len(new))
    return scipy.sparse.vstack([mean, mixed], format="csr")[rows]


def is_untrained(bundle: Bundle) -> bool:
    """Whether a model's history has no training since its vocabulary was replaced."""
    since = itertools.takewhile(lambda change: change.tokens is None, reversed(bundle.history.changes))
    return any(change.title == REPLACED for change in since)


def transplant(bundle: Bundle, tokenizer: Rebuildable, mix: Mix) -> Bundle:
    change = Change(REPLACED, {"pieces before": len(bundle.tokenizer), "pieces after": len(tokenizer)})
    return piece_rows.with_tokenizer(bundle, tokenizer, mix, change)


def _check_size(bundle: Bundle, size: int) -> None:
    kind = kinds.named(kinds.name_of(rebuilding.rebuildable(bundle.tokenizer)))
    kind.check_size(size)
    least = kind.min_pieces + len(piece_rows.reserved_ids(bundle)) - len(BERT_TOKENS)
    if size < least:
        raise UserError(f"--size={size} is too small: with its special tokens, this model needs {least:,} pieces.")


def _report(old: Bundle, new: Bundle, sentences: Sequence[str], output: str) -> None:
    counts = [piece_rows.count(bundle.tokenizer, sentences) for bundle in (old, new)]
    before, after = (int(np.sum(of_one)) for of_one in counts)
    words = counts[1][new.tokenizer.starts_word].sum()
    unknown = counts[0][old.tokenizer.unk_id] / before
    log.info(
        f"Wrote {output} with {len(new.tokenizer):,} pieces in place of {len(old.tokenizer):,}.\n"
        f"  pieces a word: {before / words:.2f} before, {after / words:.2f} now"
        + (f" (before, {unknown:.0%} of the tokens were unknown)" if unknown >= 0.01 else "")
        + f"\n  the same text takes {after / before:.0%} of the tokens that it did\n"
        f"  parameters: {piece_rows.parameter_count(old):,} before, {piece_rows.parameter_count(new):,} now\n"
        "It is of no use until it has learned the new pieces: continue pre-training it with configs/continue.py."
    )
