"""The original BERT tokenizer, with character offsets."""

import dataclasses
import functools
import hashlib
import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from bertjax.text.tokenizer import Encoding, Span, Template, Tokenizer

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MAX_WORD_CHARACTERS = 200

# The insides of regular-expression character classes, which mean the same to Python and to RE2.
SPACES = " \t\n\r\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
CHINESE = "\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"

_CHUNKS = {True: re.compile(f"[^{SPACES}{CHINESE}]+|[{CHINESE}]"), False: re.compile(f"[^{SPACES}]+")}
_CACHED_CHUNKS, _CACHED_CHUNK_CHARACTERS = 1 << 16, 32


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

    def chunks(self, text: str) -> Iterator[re.Match[str]]:
        """The stretches of text that are tokenised independently of each other."""
        return _CHUNKS[self.split_chinese].finditer(text)

    def words(self, text: str) -> list[str]:
        return [word for chunk in self.chunks(text) for word, _ in self.split_chunk(chunk.group())]

    def split_chunk(self, chunk: str) -> Iterator[tuple[str, list[Span]]]:
        """Yields each normalised word of a chunk, with the span of the chunk behind each of its characters."""
        if chunk.isascii() and chunk.isalnum():  # Most of any English text.
            yield self._fold(chunk), [(index, index + 1) for index in range(len(chunk))]
            return
        visible = [index for index, character in enumerate(chunk) if not is_invisible(character)]
        # Folding depends on context (final sigma, the order of marks), but a character's folded length does not.
        text = self._fold("".join(chunk[index] for index in visible))
        spans: list[Span] = []
        for index in visible:
            length = len(self._fold(chunk[index]))
            spans += [(index, index + 1)] * length
            if spans and not length:  # A stripped accent stays with its letter.
                spans[-1] = (spans[-1][0], index + 1)
        start = 0
        for index, character in enumerate(text):
            if is_punctuation(character):
                if start < index:
                    yield text[start:index], spans[start:index]
                yield character, spans[index : index + 1]
                start = index + 1
        if start < len(text):
            yield text[start:], spans[start:]

    def _fold(self, text: str) -> str:
        if self.lowercase:
            text = text.lower()
        if self.strip_accents and not text.isascii():
            text = "".join(c for c in unicodedata.normalize("NFD", text) if not is_accent(c))
        return text


class WordPiece(Tokenizer):
    """WordPiece over a vocabulary in which a piece's id is its index."""

    def __init__(self, pieces: Iterable[str], normalizer: Normalizer):
        self.pieces = tuple(pieces)
        self.normalizer = normalizer
        # As in the original, the last copy of a repeated piece is the one that is used.
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id = (self.ids[s] for s in SPECIAL_TOKENS)
        self.template = Template(before=(self.cls_id,), between=(self.sep_id,), after=(self.sep_id,))
        self._longest = max(map(len, self.pieces))
        self._cached: Callable[[str], Encoding] = functools.lru_cache(_CACHED_CHUNKS)(self._encode_chunk)

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([not piece.startswith("##") for piece in self.pieces])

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
            encoded = self._cached(chunk) if len(chunk) <= _CACHED_CHUNK_CHARACTERS else self._encode_chunk(chunk)
            ids += encoded.ids
            for start, end in encoded.offsets:
                offsets.append((base + start, base + end))
        return Encoding(ids, offsets)

    def decode(self, ids: Iterable[int]) -> str:
        """Normalised text, with the pieces of each word joined."""
        return " ".join(self.tokens(ids)).replace(" ##", "")

    def _encode_chunk(self, chunk: str) -> Encoding:
        encoding = Encoding([], [])
        for word, spans in self.normalizer.split_chunk(chunk):
            for piece_id, start, end in self.word_pieces(word):
                encoding.ids.append(piece_id)
                encoding.offsets.append((spans[start][0], spans[end - 1][1]))
        return encoding

    def word_pieces(self, word: str) -> list[tuple[int, int, int]]:
        """Greedy longest match, as (id, start, end). If any part fails, the whole word is unknown."""
        unknown = [(self.unk_id, 0, len(word))]
        if len(word) > MAX_WORD_CHARACTERS:
            return unknown
        pieces, start = [], 0
        while start < len(word):
            prefix = "##" if start else ""
            for end in range(min(len(word), start + self._longest), start, -1):
                if (piece_id := self.ids.get(prefix + word[start:end])) is not None:
                    break
            else:
                return unknown
            pieces.append((piece_id, start, end))
            start = end
        return pieces
