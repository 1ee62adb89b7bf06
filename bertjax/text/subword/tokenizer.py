"""A BPE or Unigram tokenizer: the content of a tokenizer.json, run by the `tokenizers` library.

Both kinds mark the first piece of a word, with the space before it.
"""

import abc
import codecs
import collections
import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import tokenizers

from bertjax.errors import UserError
from bertjax.text import tokenizer_file
from bertjax.text.examples import Encoding, Span
from bertjax.text.scripts import UNSPACED
from bertjax.text.tokenizer import MAX_PIECES, UNUSED, AddedToken, Growable, SpecialTokens
from bertjax.text.tokenizer_file import Json, Unusable
from bertjax.text.wordpiece.tokenizer import Normalizer, is_punctuation

_PLAIN_WORDS = Normalizer(lowercase=False, strip_accents=False)
_SCORE_MARGIN = 0.01  # For each character, by which a new Unigram piece beats the pieces that spelled it.
METASPACE = "▁"  # SentencePiece's spelling of a space.
_LOWEST_CONTINUATIONS = b"\x80" * 3


class Subword(Growable):
    """As in the library, and unlike in WordPiece, a special token that is written in a text is that token."""

    algorithm: ClassVar[str]  # Its name in tokenizer.json.

    def __init__(self, content: Json, special: SpecialTokens, carried: Mapping[str, Any] | None = None):
        """The `special` tokens are among the content's added tokens."""
        self.content = content
        self.special = special
        self.carried = dict(carried or {})
        self.added = tuple(AddedToken.from_json(fields["id"], fields) for fields in content["added_tokens"])
        self.byte_level = _is_byte_level(content)

        self._library = tokenizer_file.load(content)
        self._library.encode_special_tokens = bool(self.carried.get("split_special_tokens"))
        if self._library.decoder is None:
            decoders = tokenizers.decoders
            self._library.decoder = decoders.ByteLevel() if self.byte_level else decoders.Metaspace()

        self.pieces = self._list_pieces()
        added_ids = {token.content: token.id for token in self.added}
        self.pad_id = added_ids[special.pad]
        self.unk_id = added_ids[special.unk]
        self.mask_id = added_ids[special.mask]
        template = tokenizer_file.read_template(content["post_processor"])
        if template is None or max(*template.before, *template.between, *template.after, 0) >= len(self.pieces):
            raise Unusable("a post_processor that puts none of its pieces before a text")
        self.template = self._follow_input_names(template)

    @staticmethod
    @abc.abstractmethod
    def model_ids(model: Json) -> dict[str, int]:
        """The id of each piece in the "model" of tokenizer.json."""

    @staticmethod
    @abc.abstractmethod
    def model_size(model: Json) -> int:
        """The id that follows the model's last piece."""

    @abc.abstractmethod
    def _model_with(self, pieces: Sequence[str], new_ids: Sequence[int]) -> Json:
        """The "model" of tokenizer.json with all these pieces, in which no new one would be split."""

    def _list_pieces(self) -> tuple[str, ...]:
        for token in self.added:  # The library numbers them itself, whatever the file says.
            if self._library.token_to_id(token.content) != token.id:
                raise Unusable(f"an added token {token.content!r} whose id, {token.id}, does not fit its vocabulary")
        count = max([self.model_size(self.content["model"]), *(token.id + 1 for token in self.added)])
        if count > MAX_PIECES:
            raise Unusable(f"more entries than the limit of {MAX_PIECES:,}")
        contents = {token.id: token.content for token in self.added}  # The library may give these normalised.
        return tuple(contents.get(index) or self._library.id_to_token(index) or "" for index in range(count))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a hash of the stored content. The library's own rendering changes between its releases."""
        stages = {stage: self.content[stage] for stage in ("added_tokens", "normalizer", "pre_tokenizer", "model")}
        template = dataclasses.replace(self.template, second_type=0)
        ids = [self.pad_id, self.unk_id, self.mask_id, dataclasses.astuple(template)]
        content = json.dumps([stages, ids, self._library.encode_special_tokens], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        is_start = functools.cache(starts_word)
        starts = np.array([is_start(first_character(piece, self.byte_level)) for piece in self.pieces])
        starts[[token.id for token in self.added]] = True
        return starts

    @property
    def lowercases(self) -> bool:
        return "A" not in self.normalize("A")

    @property
    def strips_accents(self) -> bool:
        return self.normalize("é").isascii()

    def encode(self, text: str) -> Encoding:
        encoded = self._library.encode(tokenizer_file.encodable(text), add_special_tokens=False)
        return Encoding(encoded.ids, encoded.offsets)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of many texts, which must be valid Unicode."""
        return [encoded.ids for encoded in self._library.encode_batch_fast(texts, add_special_tokens=False)]

    def as_continuation(self, text: str) -> str:
        """A word or sentence as it stands in running text: after a space, in a script that has them."""
        return text if not text or is_unspaced(text[0]) else " " + text

    def encode_continuation(self, text: str) -> list[int]:
        return self.encode(self.as_continuation(text)).ids

    def with_leading_space(self) -> Self:
        if not self.byte_level or self.encode("a").ids == self.encode_continuation("a"):
            return self
        stages = copy.deepcopy({stage: self.content[stage] for stage in ("pre_tokenizer", "post_processor")})
        first_step, *_ = tokenizer_file.steps(stages["pre_tokenizer"])
        if first_step["type"] == "ByteLevel":
            first_step["add_prefix_space"] = True
            if stages["post_processor"]["type"] == "RobertaProcessing":  # It must know, to trim the offsets.
                stages["post_processor"]["add_prefix_space"] = True
        elif any(token.normalized for token in self.added):  # The normaliser would change how those are spelled.
            return self
        else:  # After a split, ByteLevel would put a space before every part.
            strip = {"type": "Strip", "strip_left": True, "strip_right": False}
            steps = [*tokenizer_file.steps(self.content["normalizer"]), strip, {"type": "Prepend", "prepend": " "}]
            stages["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return type(self)(self.content | stages, self.special, self.carried)

    def decode(self, ids: Iterable[int]) -> str:
        return self._library.decode([int(piece_id) for piece_id in ids], skip_special_tokens=False)

    def word_spans(self, text: str) -> Sequence[Span]:
        """BERT's words. The pieces cannot tell, since a word after a bracket or a line break has no mark."""
        return list(_PLAIN_WORDS.word_spans(text))

    def split_part(self, part: str) -> list[int]:
        """Returns the ids of a stretch of normalised text, which is written as the pieces are."""
        return [token.id for token in self._library.model.tokenize(part)]

    def normalize(self, text: str) -> str:
        normalizer = self._library.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    # Adding words. A new word is one piece where it follows a space, or anywhere in a script without spaces.

    def normalize_word(self, text: str) -> str:
        word = self.normalize(tokenizer_file.encodable(text)).strip()
        if word and (reason := self._why_never_a_piece(word)):
            raise UserError(f"{text.strip()!r:.80} can never be one token, as {reason}")
        return word

    def count_words(self, texts: Iterable[str]) -> Mapping[str, int]:
        words: collections.Counter[str] = collections.Counter()
        for plain, count in _PLAIN_WORDS.count_words(texts).items():
            word = self.normalize(tokenizer_file.encodable(plain)).strip()
            if word and not self._why_never_a_piece(word):
                words[word] += count
        return words

    def has_word(self, word: str) -> bool:
        if any(word == token.content for token in self.added):
            return True
        return self._library.token_to_id(self._as_piece(word)) is not None

    def unused_ids(self) -> list[int]:
        unused = [piece_id for piece_id, piece in enumerate(self.pieces) if UNUSED.fullmatch(piece)]
        return [piece_id for piece_id in unused if not self.is_special[piece_id]]

    def with_words(self, words: Mapping[int, str]) -> Self:
        # Added tokens become pieces too, since the library numbers any others from the last piece on.
        by_id = dict(enumerate(self.pieces)) | {piece_id: self._as_piece(word) for piece_id, word in words.items()}
        model = self._model_with([by_id[piece_id] for piece_id in range(len(by_id))], new_ids=list(words))
        added = [token.to_json() for token in self.added if token.id not in words]
        return type(self)(self.content | {"model": model, "added_tokens": added}, self.special, self.carried)

    def _parts(self, word: str) -> list[str]:
        """The stretches that a normalised word is cut into before it meets the pieces, in the pieces' spelling."""
        return [part for part, _ in self._library.pre_tokenizer.pre_tokenize_str(self.as_continuation(word))]

    def _as_piece(self, word: str) -> str:
        piece = "".join(self._parts(word))
        return piece.removeprefix(METASPACE) if is_unspaced(word[0]) else piece

    def _why_never_a_piece(self, word: str) -> str | None:
        parts = self._parts(word)
        if len(parts) > 1:
            readable = " ".join(self._library.decoder.decode([part]).strip() for part in parts)
            return f"this tokenizer first splits it. List its parts instead: {readable:.80}"
        return None


class Bpe(Subword):
    algorithm = "BPE"

    @staticmethod
    def model_ids(model: Json) -> dict[str, int]:
        return dict(model["vocab"])

    @staticmethod
    def model_size(model: Json) -> int:
        return max(model["vocab"].values(), default=-1) + 1

    def _model_with(self, pieces: Sequence[str], new_ids: Sequence[int]) -> Json:
        # Merges would need a piece, and so a row, for every step. `ignore_merges` looks the whole word up first.
        vocab = {piece: piece_id for piece_id, piece in enumerate(pieces) if piece}
        return self.content["model"] | {"vocab": vocab, "ignore_merges": True}

    def _why_never_a_piece(self, word: str) -> str | None:
        if is_unspaced(word[0]):
            return "BPE finds a new word only between spaces, and this script has none."
        return super()._why_never_a_piece(word)


class Unigram(Subword):
    algorithm = "Unigram"

    @staticmethod
    def model_ids(model: Json) -> dict[str, int]:
        return {piece: piece_id for piece_id, (piece, _) in enumerate(model["vocab"])}

    @staticmethod
    def model_size(model: Json) -> int:
        return len(model["vocab"])

    def _model_with(self, pieces: Sequence[str], new_ids: Sequence[int]) -> Json:
        """A new word is just likelier than its old spelling, so that the pieces of other words change little."""
        scores = [score for _, score in self.content["model"]["vocab"]]
        lowest = min(scores)
        scores += [lowest] * (len(pieces) - len(scores))
        for piece_id in new_ids:
            old_ids = self.split_part(pieces[piece_id])
            old_score = sum(lowest if old_id == self.unk_id else scores[old_id] for old_id in old_ids)
            scores[piece_id] = max(old_score, lowest) + _SCORE_MARGIN * len(pieces[piece_id])
        return self.content["model"] | {"vocab": [list(entry) for entry in zip(pieces, scores, strict=True)]}


def _byte_of_character() -> dict[str, int]:
    """Returns the byte that each character of a piece stands for.

    Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
    """
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(0x100 + place): byte for place, byte in enumerate(others)}


BYTE_OF_CHARACTER = _byte_of_character()


def first_character(piece: str, byte_level: bool) -> str:
    """Returns the first character of the text that a piece spells.

    For a part of a character's bytes, it is the first that starts with them.
    """
    if not byte_level:
        return piece[:1].replace(METASPACE, " ")
    start = bytes(BYTE_OF_CHARACTER.get(character, 0) for character in piece[:4])
    return codecs.decode(start + _LOWEST_CONTINUATIONS, errors="replace")[0]


def is_unspaced(character: str) -> bool:
    return UNSPACED.match(character) is not None


def starts_word(character: str) -> bool:
    """Whether a piece that begins with this character begins a word.

    As in BERT, punctuation does. So does any piece of a script without spaces, or a paragraph would be one word.
    """
    return not character or character.isspace() or is_punctuation(character) or is_unspaced(character)


def _is_byte_level(content: Json) -> bool:
    """Whether the pieces spell bytes, or else characters. Refuses any other way of marking words."""
    model = content["model"]
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise Unusable(f"a {model['type']} tokenizer with {key}={model[key]!r}")
    for step in tokenizer_file.steps(content["pre_tokenizer"]):
        if step["type"] == "ByteLevel":
            return True
        if step["type"] == "Metaspace" and step["replacement"] == METASPACE:
            return False
    types = "+".join(tokenizer_file.step_types(content["pre_tokenizer"])) or None
    raise Unusable(f"a {model['type']} tokenizer whose pieces do not mark words (pre_tokenizer={types})")
