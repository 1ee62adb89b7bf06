"""What bertjax asks of a tokenizer. A tokenizer owns its special tokens and its words, so nothing else spells them."""

import abc
import copy
import dataclasses
import functools
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bertjax.errors import UserError
from bertjax.text.examples import Encoding, Span, Template, lay_out, padded_batch

MAX_PIECES = 1 << 21
UNUSED = re.compile(r"\[unused\d+\]")  # An entry that only keeps a place for a later word.


class SpecialTokens(NamedTuple):
    """How a tokenizer spells the token of each role."""

    pad: str
    unk: str
    cls: str
    sep: str
    mask: str


BERT_TOKENS = SpecialTokens("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
ROBERTA_TOKENS = SpecialTokens("<pad>", "<unk>", "<s>", "</s>", "<mask>")


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """The fields are those of tokenizer.json."""

    id: int
    content: str
    single_word: bool = False  # Whether it is passed over inside a word.
    lstrip: bool = False  # Whether it swallows the spaces before it.
    rstrip: bool = False
    normalized: bool = False  # Whether it is sought in the normalised text.
    special: bool = True  # Whether it stands for no text.

    @classmethod
    def from_json(cls, piece_id: int, fields: Mapping[str, Any]) -> "AddedToken":
        special = bool(fields.get("special", False))
        return cls(
            int(piece_id),
            str(fields["content"]),
            single_word=bool(fields.get("single_word", False)),
            lstrip=bool(fields.get("lstrip", False)),
            rstrip=bool(fields.get("rstrip", False)),
            normalized=bool(fields.get("normalized", not special)),
            special=special,
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def options(self) -> dict[str, Any]:
        """The fields without the id, as `tokenizers.AddedToken` and tokenizer_config.json take them."""
        fields = self.to_json()
        del fields["id"]
        return fields


class Tokenizer(abc.ABC):
    pieces: tuple[str, ...]  # A piece's id is its index.
    pad_id: int
    unk_id: int
    mask_id: int
    template: Template
    added: tuple[AddedToken, ...] = ()
    # Keys of the tokenizer_config.json that it was read with, which every export repeats.
    carried: Mapping[str, Any] = types.MappingProxyType({})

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

    def batch(self, texts: Iterable[str | Sequence[str]], length: int | None = None) -> dict[str, np.ndarray]:
        """Returns `input_ids`, `attention_mask` and `token_type_ids` for texts or pairs, as transformers gives them.

        Rows are padded to the longest text. With a `length` they are cut or padded to that, so that `jax.jit` compiles
        only once.
        """
        if isinstance(texts, str):
            raise UserError("batch takes a list of texts, and this is one string. Put it in a list.")
        examples = []
        for number, given in enumerate(texts, 1):
            parts: Any = given if isinstance(given, tuple | list) else [given]
            if len(parts) not in (1, 2) or not all(isinstance(text, str) for text in parts):
                raise UserError(f"Text {number} should be a string or a pair of strings, and is {given!r:.60}.")
            if length is not None and self.template.room(length, is_pair=len(parts) == 2) < 1:
                raise UserError(f"length={length} leaves no room for text between the special tokens.")
            first, *second = (self.encode_with_masks(text).ids for text in parts)
            examples.append(lay_out(self.template, first, next(iter(second), None), length, odd_to_longer=True))
        return padded_batch(examples, self.pad_id, length)

    @property
    def mask_token(self) -> str:
        """How users write a blank that the model should fill."""
        return self.pieces[self.mask_id]

    @property
    def max_length(self) -> int | None:
        """The longest input that its settings allow, if that is less than their model can take."""
        return self.carried.get("model_max_length")

    def with_max_length(self, max_length: int) -> Self:
        """A copy whose export tells other libraries to cut texts at this length."""
        limited = copy.copy(self)
        limited.carried = {**self.carried, "model_max_length": max_length}
        return limited

    @functools.cached_property
    def is_special(self) -> np.ndarray:
        """bool [pieces]: whether each piece stands for no text, and so is never one to predict."""
        template = self.template
        special = np.zeros(len(self), bool)
        special[[self.pad_id, self.mask_id, *template.before, *template.between, *template.after]] = True
        special[[token.id for token in self.added if token.special and token.id != self.unk_id]] = True
        return special

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a word or sentence that follows other text after a space.

        A tokenizer whose pieces hold that space, as those of byte-level BPE do, puts it back here.
        """
        return self.encode(text).ids

    def with_leading_space(self) -> "Tokenizer":
        """A tokenizer whose `encode` gives a word the ids of `encode_continuation`, also in other libraries.

        They encode a tagger's words one by one, and would otherwise leave out the space before each.
        """
        return self

    def encode_trimmed(self, text: str) -> Encoding:
        """`encode`, for cutting answers out of a text: no offset takes in the spaces around its piece."""
        ids, offsets = self.encode(text)
        trimmed = []
        for start, end in offsets:
            start = end - len(text[start:end].lstrip())
            trimmed.append((start, start + len(text[start:end].rstrip())))
        return Encoding(ids, trimmed)

    def encode_with_masks(self, text: str) -> Encoding:
        """`encode`, with a blank for each `mask_token`. A blank swallows the space before it, as a piece would."""
        encoding = Encoding([], [])
        start = 0
        while True:
            blank = text.find(self.mask_token, start)
            part = self.encode(text[start:] if blank < 0 else text[start:blank].rstrip())
            encoding.ids.extend(part.ids)
            encoding.offsets.extend((start + first, start + last) for first, last in part.offsets)
            if blank < 0:
                return encoding
            start = blank + len(self.mask_token)
            encoding.ids.append(self.mask_id)
            encoding.offsets.append((blank, start))

    def as_the_first_release_read_it(self) -> "Tokenizer":
        """Returns this tokenizer as the first release read it.

        Without the stored settings that the first release ignored. A run that it began keeps those rules.
        """
        return self

    def word_spans(self, text: str) -> Sequence[Span]:
        """Returns where the words of a text are."""
        spans: list[Span] = []
        encoding = self.encode(text)
        for piece_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if spans and not self.starts_word[piece_id]:
                start, _ = spans.pop()
            spans.append((start, end))
        return spans

    def _follow_input_names(self, template: Template) -> Template:
        """Returns the template with only type 0, if the settings keep token types from the model."""
        if "token_type_ids" in self.carried.get("model_input_names", ["token_type_ids"]):
            return template
        return dataclasses.replace(template, second_type=0)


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
