"""What bertjax asks of a tokenizer. A tokenizer owns its special tokens and its words, so nothing else spells them."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

MAX_PIECES = 1 << 21

Span = tuple[int, int]  # Characters: text[start:end].


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # Where in the text each piece came from.


@dataclasses.dataclass(frozen=True)
class Template:
    """The special tokens around one text or a pair. BERT's are [CLS] A [SEP] and [CLS] A [SEP] B [SEP].

    The first token of `before` stands for the whole example. The second text of a pair, and the tokens after it, have
    the token type `second_type`; every other token has type 0.
    """

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    second_type: int = 1

    def overhead(self, is_pair: bool) -> int:
        """How many special tokens an example has."""
        count = len(self.before) + len(self.after)
        return count + len(self.between) if is_pair else count


class Tokenizer(abc.ABC):
    pieces: tuple[str, ...]  # A piece's id is its index.
    pad_id: int
    unk_id: int
    mask_id: int
    template: Template

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Differs between any two tokenizers that could give different ids."""

    @property
    @abc.abstractmethod
    def starts_word(self) -> np.ndarray:
        """bool [pieces]: whether each piece begins a word, or else continues one."""

    @abc.abstractmethod
    def encode(self, text: str) -> Encoding:
        """The pieces of a text, without the template's special tokens."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Text again, with the pieces of each word joined."""

    def __len__(self) -> int:
        return len(self.pieces)

    def tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.pieces[index] for index in ids]

    @property
    def mask_token(self) -> str:
        """How users write a blank that the model should fill."""
        return self.pieces[self.mask_id]

    @functools.cached_property
    def is_special(self) -> np.ndarray:
        """bool [pieces]: whether each piece stands for no text, and so is never one to predict."""
        template = self.template
        special = np.zeros(len(self), bool)
        special[[self.pad_id, self.mask_id, *template.before, *template.between, *template.after]] = True
        return special

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a word or sentence that follows other text after a space.

        A tokenizer whose pieces hold that space, as those of byte-level BPE do, puts it back here.
        """
        return self.encode(text).ids

    def word_spans(self, text: str) -> Sequence[Span]:
        """Where the words of a text are."""
        spans: list[Span] = []
        encoding = self.encode(text)
        for piece_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if spans and not self.starts_word[piece_id]:
                start, _ = spans.pop()
            spans.append((start, end))
        return spans


class Growable(Tokenizer):
    """A tokenizer to which `bertjax vocab --extend` can add whole words."""

    @abc.abstractmethod
    def normalize_word(self, text: str) -> str:
        """The one word in a text, or "" if there is none. Raises `UserError` if it could never be a single piece."""

    @abc.abstractmethod
    def count_words(self, texts: Iterable[str]) -> Mapping[str, int]:
        """How often each normalised word occurs, of those that could be a single piece."""

    @abc.abstractmethod
    def has_word(self, word: str) -> bool:
        """Whether a normalised word is a single piece already."""

    @abc.abstractmethod
    def unused_ids(self) -> list[int]:
        """The ids of the entries that only keep a place for later words."""

    @abc.abstractmethod
    def with_words(self, words: Mapping[int, str]) -> "Growable":
        """A copy with normalised words at these ids, each of which is unused or follows on from the last piece."""
