"""The table of tokenizer kinds, through which any tokenizer is read, written and learned."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence

from bertjax.errors import UserError
from bertjax.system import files, hosts
from bertjax.text import scripts
from bertjax.text.subword.storage import BpeKind, UnigramKind
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing, TokenizerKind
from bertjax.text.wordpiece import learner
from bertjax.text.wordpiece.storage import WordPieceKind

KINDS: dict[str, TokenizerKind] = {
    "wordpiece": WordPieceKind(),
    "bpe": BpeKind(),
    "unigram": UnigramKind(),
}
DEFAULT = "wordpiece"

ReadTexts = Callable[[], Iterable[str]]  # A function, so that the corpus is opened only if it is needed.
_ACCENT_SAMPLE = 2000  # Texts looked at.
_UNKNOWN_SAMPLE = 200  # Texts, of each of which the start is tokenised.
_UNKNOWN_SAMPLE_CHARACTERS = 1000
_MOST_UNKNOWN = 0.05  # A share of the tokens.

log = logging.getLogger(__name__)


def named(name: str) -> TokenizerKind:
    if name not in KINDS:
        raise UserError(f"{name!r} is not a kind of tokenizer. Choose from {', '.join(KINDS)}.")
    return KINDS[name]


def find(folder: files.Path) -> files.Path | None:
    """The folder's vocabulary file, of any kind."""
    own = [(kind, name) for kind in _default_last() for name in kind.vocabulary_files]
    imported = [(kind, name) for kind in _default_last() for name in kind.imported_files]
    for kind, name in own + imported:
        file = folder / name
        if file.exists() and kind.recognizes(file):
            return file
    return None


def read(file: files.Path, casing: Casing) -> Tokenizer:
    """The tokenizer of a vocabulary file, of any kind."""
    kind = next(kind for kind in _default_last() if kind.recognizes(file))
    return kind.read(file, casing)


def name_of(tokenizer: Tokenizer) -> str:
    """The name of a tokenizer's kind. A subclass with no kind of its own has its parent's."""
    names = {kind.tokenizer_class: name for name, kind in KINDS.items()}
    for ancestor in type(tokenizer).__mro__:
        if ancestor in names:
            return names[ancestor]
    raise UserError(f"A {type(tokenizer).__name__} cannot be saved: it is of none of the kinds {', '.join(KINDS)}.")


def write(tokenizer: Tokenizer, folder: files.Path, max_length: int | None = None, token_types: bool = True) -> None:
    KINDS[name_of(tokenizer)].write(tokenizer, folder, max_length, token_types)


def is_complete(folder: files.Path) -> bool:
    """Whether all that `write` writes for some kind is there, and not empty."""
    for kind in KINDS.values():
        written = (*kind.vocabulary_files, *kind.settings_files)
        if all(files.has_content(folder / name) for name in written) and kind.recognizes(folder / written[0]):
            return True
    return False


def vocabulary_names() -> list[str]:
    """The names that a vocabulary file has in a folder."""
    names = [name for kind in KINDS.values() for name in kind.vocabulary_files]
    return list(dict.fromkeys(names))


def file_names() -> list[str]:
    """The names of all the files that `read` may look at."""
    names = vocabulary_names()
    for kind in KINDS.values():
        names += [*kind.settings_files, *kind.optional_files, *kind.imported_files]
    return list(dict.fromkeys(names))


def learn_once(kind_name: str, folder: files.Path, read_texts: ReadTexts, size: int, casing: Casing) -> Tokenizer:
    """The tokenizer in `folder`, which is learned first unless it is already there.

    Every host of a run must call this. Host 0 learns while the others wait.
    """
    kind = named(kind_name)

    def find_or_learn() -> str:
        file = find(folder)
        if file is None:
            learn_new(kind_name, folder, read_texts, size, casing)
            return kind.vocabulary_files[0]
        return file.name

    # The casing is passed on because a folder may hold its vocabulary alone, with no settings.
    return kind.read(folder / hosts.first(find_or_learn), Casing(casing.lowercase, bool(casing.strip_accents)))


def learn_new(kind_name: str, folder: files.Path, read_texts: ReadTexts, size: int, asked: Casing) -> None:
    """Learns a tokenizer, with advice on its casing, and writes it."""
    kind = named(kind_name)
    kind.check_size(size)
    log.info("Learning a vocabulary of %d pieces from the corpus.", size)
    texts = list(read_texts())
    tokenizer = learn(kind_name, texts, size, asked)
    write(tokenizer, folder)
    casing = dataclasses.astuple(kind.casing_to_learn(asked, texts))
    log.info("Wrote %d pieces to %s, with lowercase=%s and strip_accents=%s.", len(tokenizer), folder, *casing)


def learn(kind_name: str, texts: Sequence[str], size: int, asked: Casing) -> Tokenizer:
    """Learns a tokenizer, with advice on its casing. Refuses one that would leave much of the text unknown."""
    kind = named(kind_name)
    casing = kind.casing_to_learn(asked, texts)
    if casing.strip_accents:
        _warn_of_lost_accents(texts)
    if casing.lowercase and scripts.has_turkish_i(texts):
        log.warning(
            "This text has the dotless ı of Turkish, but lower-casing turns I into i, which merges different words. "
            "Leave out --lowercase or data.lowercase to keep capitals."
        )
    elif kind.learns_lowercase and asked.lowercase is None and not casing.lowercase:
        log.info("Keeping capitals: this text has the dotless ı of Turkish, and lower-casing would turn I into i.")
    tokenizer = kind.learn(texts, size, casing)
    _refuse_unknown_text(tokenizer, texts)
    return tokenizer


def _default_last() -> list[TokenizerKind]:
    """The order in which the kinds are asked. The default takes any file that no other kind recognises."""
    others = [kind for name, kind in KINDS.items() if name != DEFAULT]
    return [*others, KINDS[DEFAULT]]


def _refuse_unknown_text(tokenizer: Tokenizer, texts: Sequence[str]) -> None:
    sample = texts[:: len(texts) // _UNKNOWN_SAMPLE + 1]
    ids = [token for text in sample for token in tokenizer.encode(text[:_UNKNOWN_SAMPLE_CHARACTERS]).ids]
    unknown = ids.count(tokenizer.unk_id)
    if unknown > _MOST_UNKNOWN * len(ids):
        raise UserError(
            f"With these {len(tokenizer):,} pieces, {unknown / len(ids):.0%} of the text's tokens would be [UNK]. Ask "
            "for more (--size, data.vocab_size), or for BPE, which can spell any text (--kind, data.tokenizer)."
        )


def _warn_of_lost_accents(texts: Sequence[str]) -> None:
    stride = len(texts) // _ACCENT_SAMPLE + 1
    changed, words = learner.count_stripped(texts[::stride])
    if changed > learner.MANY_STRIPPED * words:
        log.warning(
            "Accent stripping changes %.0f%% of the words, and may merge different ones. Leave out "
            "--strip-accents or data.strip_accents to keep them.",
            100 * changed / words,
        )
