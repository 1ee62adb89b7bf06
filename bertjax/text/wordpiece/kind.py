"""WordPiece's line in the table of tokenizer kinds."""

from collections.abc import Iterable

from bertjax.system import files
from bertjax.text import tokenizer_file
from bertjax.text.folder import ADDED, SETTINGS, SPECIAL, reading
from bertjax.text.tokenizer_kind import Casing, TokenizerKind
from bertjax.text.wordpiece import learner, storage
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece


class WordPieceKind(TokenizerKind[WordPiece]):
    tokenizer_class = WordPiece
    vocabulary_files = (storage.VOCAB, tokenizer_file.NAME)
    settings_files = (SETTINGS,)
    optional_files = (ADDED, SPECIAL)
    min_pieces = learner.MIN_PIECES

    def recognizes(self, file: files.Path) -> bool:
        """Any file: a list of pieces may have any name, and `read` explains what is wrong with anything else."""
        return True

    def read(self, file: files.Path, casing: Casing) -> WordPiece:
        with reading(file):
            return storage.read(file, casing)

    def write(self, tokenizer: WordPiece, folder: files.Path, max_length: int | None, token_types: bool) -> None:
        storage.write(tokenizer, folder, max_length, token_types)

    def learn(self, texts: Iterable[str], size: int, casing: Casing) -> WordPiece:
        normalizer = Normalizer(bool(casing.lowercase), bool(casing.strip_accents))
        return WordPiece(learner.learn(texts, size, normalizer), normalizer)
