"""What bertjax asks of a kind of tokenizer, such as WordPiece: its files, and how one is learned from text."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import scripts
from bertjax.text.tokenizer import (
    MAX_PIECES,
    Tokenizer,
)

T = TypeVar("T", bound=Tokenizer)


@dataclasses.dataclass(frozen=True)
class Casing:
    """What a user asked to be done to text before it is split. None leaves the choice to the tokenizer."""

    lowercase: bool | None = None
    strip_accents: bool | None = None


class TokenizerKind(abc.ABC, Generic[T]):
    tokenizer_class: type[T]

    # The names of its files in a folder. `write` writes the first two groups.
    vocabulary_files: tuple[str, ...]  # Any one of these is enough to read, and the first that is there is used.
    settings_files: tuple[str, ...] = ()
    optional_files: tuple[str, ...] = ()  # Only other tools write these.
    imported_files: tuple[str, ...] = ()  # Vocabularies in other formats, for a folder with no kind's own.

    learns_lowercase = True  # Unless the user says otherwise, or that would harm the language.
    min_pieces = 1  # Of a vocabulary that it learns.

    def recognizes(self, file: files.Path) -> bool:
        """Whether an existing file is a vocabulary of this kind. Kinds that share a file name must look inside."""
        return file.name in self.vocabulary_files

    @abc.abstractmethod
    def read(self, file: files.Path, casing: Casing) -> T:
        """The tokenizer of a vocabulary file, with the settings that are stored beside it."""

    @abc.abstractmethod
    def write(self, tokenizer: T, folder: files.Path, max_length: int | None, token_types: bool) -> None:
        """Writes the files, with the vocabulary last.

        `max_length` and `token_types` tell other libraries the model's longest input, and whether it reads types.
        """

    @abc.abstractmethod
    def learn(self, texts: Iterable[str], size: int, casing: Casing) -> T:
        """A tokenizer of `size` pieces. `casing` comes from `casing_to_learn`, and so has no None in it."""

    def check_size(self, size: int) -> None:
        """Refuses a size that `learn` could not give, before any text is read."""
        if not self.min_pieces <= size <= MAX_PIECES:
            raise UserError(
                f"A vocabulary size of {size} is outside the limits of {self.min_pieces} to {MAX_PIECES:,}."
            )

    def casing_to_learn(self, asked: Casing, texts: Sequence[str]) -> Casing:
        """Makes the choices that the user left open, so that no two words merge that differ by more than case."""
        lowercase = asked.lowercase
        if lowercase is None:
            lowercase = self.learns_lowercase and not scripts.has_turkish_i(texts)
        return Casing(lowercase, strip_accents=bool(asked.strip_accents))
