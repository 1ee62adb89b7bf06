"""The original BERT tokenizer, with character offsets."""

import collections
import dataclasses
import functools
import hashlib
import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from bertjax.errors import UserError
from bertjax.text.tokenizer import Encoding, Growable, Span, Template

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUATION = "##"  # In front of every piece of a word but the first.
MAX_WORD_CHARACTERS = 200

# The insides of regular-expression character classes, which mean the same to Python and to RE2.
SPACES = " \t\n\r\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
CHINESE = "\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"

# A chunk is a stretch of text between spaces. Most chunks are repeats, so the ids of short ones are kept.
_CHUNK = re.compile(f"[^{SPACES}]+")
_CHUNK_OR_CHINESE_CHARACTER = re.compile(f"[^{SPACES}{CHINESE}]+|[{CHINESE}]")
_CACHED_CHUNKS = 1 << 16
_CACHED_CHUNK_CHARACTERS = 32

_UNUSED = re.compile(r"\[unused\d+\]")


def is_invisible(character: str) -> bool:
    """Whether the original deletes this character. Tab, LF and CR are spaces instead."""
    return character == "\ufffd" or (unicodedata.category(character) in ("Cc", "Cf") and character not in "\t\n\r")


def is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def is_accent(character: str) -> bool:
    return unicodedata.category(character) == "Mn"


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Cuts text into the words that WordPiece sees."""

    lowercase: bool = True
    strip_accents: bool = True
    split_chinese: bool = True

    @classmethod
    def as_in_bert(cls, lowercase: bool, strip_accents: bool | None, split_chinese: bool) -> "Normalizer":
        """Unless `strip_accents` says otherwise, accents go if capitals do."""
        if strip_accents is None:
            strip_accents = lowercase
        return cls(bool(lowercase), bool(strip_accents), split_chinese)

    def chunks(self, text: str) -> Iterator[re.Match[str]]:
        """The stretches of text that are tokenised independently of each other."""
        pattern = _CHUNK_OR_CHINESE_CHARACTER if self.split_chinese else _CHUNK
        return pattern.finditer(text)

    def words(self, text: str) -> list[str]:
        return [word for chunk in self.chunks(text) for word, _ in self.split_chunk(chunk.group())]

    def count_words(self, texts: Iterable[str]) -> collections.Counter[str]:
        """How often each word occurs, without those that are too long to be anything but unknown."""
        chunks = collections.Counter(chunk.group() for text in texts for chunk in self.chunks(text))
        words: collections.Counter[str] = collections.Counter()
        for chunk, count in chunks.items():
            for word, _ in self.split_chunk(chunk):
                if len(word) <= MAX_WORD_CHARACTERS:
                    words[word] += count
        return words

    def split_chunk(self, chunk: str) -> Iterator[tuple[str, list[Span]]]:
        """Yields each normalised word of a chunk, with the span of the chunk behind each of its characters."""
        if chunk.isascii() and chunk.isalnum():  # Most of any English text.
            yield self._fold(chunk), [(index, index + 1) for index in range(len(chunk))]
            return
        text, spans = self._clean(chunk)
        start = 0
        for index, character in enumerate(text):
            if is_punctuation(character):
                if start < index:
                    yield text[start:index], spans[start:index]
                yield character, spans[index : index + 1]
                start = index + 1
        if start < len(text):
            yield text[start:], spans[start:]

    def _clean(self, chunk: str) -> tuple[str, list[Span]]:
        """A chunk's visible characters, folded, and the span of the chunk behind each character of the result."""
        visible = [index for index, character in enumerate(chunk) if not is_invisible(character)]
        # Folding depends on context (final sigma, the order of marks), but a character's folded length does not.
        text = self._fold("".join(chunk[index] for index in visible))
        spans: list[Span] = []
        for index in visible:
            length = len(self._fold(chunk[index]))
            if length:
                spans += [(index, index + 1)] * length
            elif spans:  # A stripped accent stays with its letter.
                letter_start, _ = spans.pop()
                spans.append((letter_start, index + 1))
        return text, spans

    def _fold(self, text: str) -> str:
        """Removes the differences of case and accent that this normaliser ignores."""
        if self.lowercase:
            text = text.lower()
        if self.strip_accents and not text.isascii():
            decomposed = unicodedata.normalize("NFD", text)
            text = "".join(character for character in decomposed if not is_accent(character))
        return text


class WordPiece(Growable):
    """WordPiece over a vocabulary in which a piece's id is its index."""

    def __init__(self, pieces: Iterable[str], normalizer: Normalizer):
        self.pieces = tuple(pieces)
        self.normalizer = normalizer
        # As in the original, the last copy of a repeated piece is the one that is used.
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        self.pad_id = self.ids[PAD]
        self.unk_id = self.ids[UNK]
        self.cls_id = self.ids[CLS]
        self.sep_id = self.ids[SEP]
        self.mask_id = self.ids[MASK]
        self.template = Template(before=(self.cls_id,), between=(self.sep_id,), after=(self.sep_id,))
        self._longest = max(map(len, self.pieces))
        self._encode_short_chunk: Callable[[str], Encoding] = functools.lru_cache(_CACHED_CHUNKS)(self._encode_chunk)

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([not piece.startswith(CONTINUATION) for piece in self.pieces])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between any two tokenizers that could give different ids."""
        content = json.dumps([self.pieces, dataclasses.astuple(self.normalizer)])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def encode(self, text: str) -> Encoding:
        """The pieces of a text, without [CLS] or [SEP]. As in the original, a literal "[MASK]" is ordinary text."""
        ids: list[int] = []
        offsets: list[Span] = []
        for match in self.normalizer.chunks(text):
            chunk, base = match.group(), match.start()
            is_short = len(chunk) <= _CACHED_CHUNK_CHARACTERS
            encoded = self._encode_short_chunk(chunk) if is_short else self._encode_chunk(chunk)
            ids += encoded.ids
            for start, end in encoded.offsets:
                offsets.append((base + start, base + end))
        return Encoding(ids, offsets)

    def decode(self, ids: Iterable[int]) -> str:
        """Normalised text, with the pieces of each word joined."""
        return " ".join(self.tokens(ids)).replace(f" {CONTINUATION}", "")

    def word_pieces(self, word: str) -> list[tuple[int, int, int]]:
        """Greedy longest match, as (id, start, end). If any part fails, the whole word is unknown."""
        unknown = [(self.unk_id, 0, len(word))]
        if len(word) > MAX_WORD_CHARACTERS:
            return unknown
        pieces = []
        start = 0
        while start < len(word):
            prefix = CONTINUATION if start else ""
            end = min(len(word), start + self._longest)
            while prefix + word[start:end] not in self.ids:
                end -= 1
                if end == start:
                    return unknown
            pieces.append((self.ids[prefix + word[start:end]], start, end))
            start = end
        return pieces

    def _encode_chunk(self, chunk: str) -> Encoding:
        encoding = Encoding([], [])
        for word, spans in self.normalizer.split_chunk(chunk):
            for piece_id, start, end in self.word_pieces(word):
                chunk_start, _ = spans[start]
                _, chunk_end = spans[end - 1]
                encoding.ids.append(piece_id)
                encoding.offsets.append((chunk_start, chunk_end))
        return encoding

    # Adding words.

    def normalize_word(self, text: str) -> str:
        words = self.normalizer.words(text)
        if len(words) > 1:
            raise UserError(
                f"{text.strip()!r:.80} can never be one token, as BERT first splits text at spaces, punctuation and "
                f"Chinese characters. List its parts instead: {' '.join(words):.80}"
            )
        word = words[0] if words else ""
        if len(word) > MAX_WORD_CHARACTERS:
            raise UserError(f"a word of over {MAX_WORD_CHARACTERS} characters is always {UNK}.")
        return word

    def count_words(self, texts: Iterable[str]) -> Mapping[str, int]:
        return self.normalizer.count_words(texts)

    def has_word(self, word: str) -> bool:
        return word in self.ids

    def unused_ids(self) -> list[int]:
        return [piece_id for piece_id, piece in enumerate(self.pieces) if _UNUSED.fullmatch(piece)]

    def with_words(self, words: Mapping[int, str]) -> "WordPiece":
        by_id = dict(enumerate(self.pieces)) | dict(words)
        return WordPiece([by_id[piece_id] for piece_id in range(len(by_id))], self.normalizer)
