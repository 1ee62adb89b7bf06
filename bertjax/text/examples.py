"""Texts as a model reads them. An *example* is one text or pair with its special tokens: [CLS] A [SEP] B [SEP]."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Span = tuple[int, int]  # Characters: text[start:end].
_NO_OFFSET: Span = (0, 0)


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

    @classmethod
    def as_in_bert(cls, cls_id: int, sep_id: int) -> "Template":
        return cls(before=(cls_id,), between=(sep_id,), after=(sep_id,))

    @classmethod
    def as_in_roberta(cls, cls_id: int, sep_id: int) -> "Template":
        return cls(before=(cls_id,), between=(sep_id, sep_id), after=(sep_id,), second_type=0)

    def overhead(self, is_pair: bool) -> int:
        """How many special tokens an example has."""
        count = len(self.before) + len(self.after)
        return count + len(self.between) if is_pair else count

    def room(self, max_length: int, is_pair: bool) -> int:
        """How many pieces of text fit in an example of `max_length` tokens."""
        return max_length - self.overhead(is_pair)


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    input_ids: list[int]
    first: slice  # Where the first text's pieces are among them.
    second: slice | None = None  # Likewise for the second text of a pair.
    second_type: int = 0
    dropped: int = 0  # Pieces that were cut off to fit.
    offsets: Sequence[Span] = ()  # Only from `lay_out_encodings`. Into each piece's own text; (0, 0) if it has none.

    @property
    def length(self) -> int:
        return len(self.input_ids)

    @property
    def texts(self) -> list[slice]:
        return [self.first] if self.second is None else [self.first, self.second]

    @property
    def token_type_ids(self) -> list[int]:
        boundary = self.length if self.second is None else self.second.start
        return [0] * boundary + [self.second_type] * (self.length - boundary)


def padded_batch(examples: Sequence[Example], pad_id: int, length: int | None = None) -> dict[str, np.ndarray]:
    """Returns int32 arrays [examples, length] as a Hugging Face tokenizer gives them. By default the longest fits."""
    shape = len(examples), length or max((example.length for example in examples), default=0)
    input_ids = np.full(shape, pad_id, np.int32)
    attention_mask, token_type_ids = np.zeros((2, *shape), np.int32)
    for row, example in enumerate(examples):
        input_ids[row, : example.length] = example.input_ids
        attention_mask[row, : example.length] = 1
        token_type_ids[row, : example.length] = example.token_type_ids
    return {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}


def lay_out(
    template: Template,
    first: Sequence[int],
    second: Sequence[int] | None = None,
    max_length: int | None = None,
    odd_to_longer: bool = False,
) -> Example:
    """Returns one text or two with their special tokens, cut to `max_length`.

    As in the original, what is too long is cut from the end of the longer text, and of the second on a tie.
    So if both texts are cut, an odd place goes to the first. With `odd_to_longer` it does so only if that is the longer
    one, as in transformers.
    """
    given = len(first) + len(second or ())
    budget = given if max_length is None else template.room(max_length, is_pair=second is not None)
    dropped = max(given - budget, 0)
    if dropped and second is None:
        first = first[:budget]
    elif dropped and second is not None:
        half = budget // 2 if odd_to_longer and len(first) <= len(second) else math.ceil(budget / 2)
        first = first[: max(budget - len(second), half)]
        second = second[: budget - len(first)]

    ids = [*template.before, *first]
    first_place = slice(len(template.before), len(ids))
    second_place = None
    if second is not None:
        ids += template.between
        second_place = slice(len(ids), len(ids) + len(second))
        ids += second
    ids += template.after
    return Example(ids, first_place, second_place, template.second_type, dropped)


def lay_out_encodings(template: Template, texts: Sequence[Encoding], max_length: int | None = None) -> Example:
    """`lay_out` for one text or two, with their offsets."""
    second = texts[1].ids if len(texts) == 2 else None
    example = lay_out(template, texts[0].ids, second, max_length)
    offsets = [_NO_OFFSET] * example.length
    for text, place in zip(texts, example.texts, strict=True):
        offsets[place] = text.offsets[: place.stop - place.start]
    return dataclasses.replace(example, offsets=offsets)
