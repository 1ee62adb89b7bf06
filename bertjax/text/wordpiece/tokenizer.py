"""The original BERT tokenizer, with character offsets."""

import collections
import dataclasses
import functools
import hashlib
import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from bertjax.errors import UserError
from bertjax.text import tokenizer_file
from bertjax.text.examples import Encoding, Span, Template
from bertjax.text.tokenizer import BERT_TOKENS, UNUSED, AddedToken, Growable, SpecialTokens

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = BERT_TOKENS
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
_OTHER_TEXT = "\0"  # The finder's only piece, which stands for all the text between two added tokens.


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
        """Returns BERT's normaliser: unless `strip_accents` says otherwise, accents go if capitals do."""
        if strip_accents is None:
            strip_accents = lowercase
        return cls(bool(lowercase), bool(strip_accents), split_chinese)

    def describe(self) -> dict[str, Any]:
        """Its nearest match in tokenizer.json."""
        return {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self.split_chinese,
            "strip_accents": self.strip_accents,
            "lowercase": self.lowercase,
        }

    def chunks(self, text: str) -> Iterator[re.Match[str]]:
        """The stretches of text that are tokenised independently of each other."""
        pattern = _CHUNK_OR_CHINESE_CHARACTER if self.split_chinese else _CHUNK
        return pattern.finditer(text)

    def words(self, text: str) -> list[str]:
        return [word for chunk in self.chunks(text) for word, _ in self.split_chunk(chunk.group())]

    def word_spans(self, text: str) -> Iterator[Span]:
        for chunk in self.chunks(text):
            for _, spans in self.split_chunk(chunk.group()):
                start, _ = spans[0]
                _, end = spans[-1]
                yield chunk.start() + start, chunk.start() + end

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
            yield self.fold(chunk), [(index, index + 1) for index in range(len(chunk))]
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
        text = self.fold("".join(chunk[index] for index in visible))
        spans: list[Span] = []
        for index in visible:
            length = len(self.fold(chunk[index]))
            if length:
                spans += [(index, index + 1)] * length
            elif spans:  # A stripped accent stays with its letter.
                letter_start, _ = spans.pop()
                spans.append((letter_start, index + 1))
        return text, spans

    def fold(self, text: str) -> str:
        """Removes the differences of case and accent that this normaliser ignores."""
        if self.lowercase:
            text = text.lower()
        if self.strip_accents and not text.isascii():
            decomposed = unicodedata.normalize("NFD", text)
            text = "".join(character for character in decomposed if not is_accent(character))
        return text


class WordPiece(Growable):
    """WordPiece over a vocabulary in which a piece's id is its index."""

    def __init__(
        self,
        pieces: Iterable[str],
        normalizer: Normalizer,
        *,
        special: SpecialTokens = BERT_TOKENS,
        template: Template | None = None,
        added: Sequence[AddedToken] = (),
        carried: Mapping[str, Any] | None = None,
    ):
        """Each of the `added` tokens is one of the pieces, or else follows on from them. None of them is `special`."""
        self.listed = tuple(pieces)  # The lines of vocab.txt.
        self.pieces = self.listed + tuple(token.content for token in added if token.id >= len(self.listed))
        self.normalizer = normalizer
        self.special = special
        self.added = tuple(added)
        self.carried = dict(carried or {})
        # As in the original, the last copy of a repeated piece is the one that is used.
        self.ids = {piece: index for index, piece in enumerate(self.listed)}
        self.pad_id = self.ids[special.pad]
        self.unk_id = self.ids[special.unk]
        self.cls_id = self.ids[special.cls]
        self.sep_id = self.ids[special.sep]
        self.mask_id = self.ids[special.mask]
        self.template = self._follow_input_names(template or Template.as_in_bert(self.cls_id, self.sep_id))
        splits_special = self.carried.get("split_special_tokens", False)
        self._sought = [token for token in added if not (token.special and splits_special)]
        self._finder = AddedTokenFinder(self._sought, normalizer.describe()) if self._sought else None
        self._longest = max(map(len, self.pieces))
        self._encode_short_chunk: Callable[[str], Encoding] = functools.lru_cache(_CACHED_CHUNKS)(self._encode_chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it be copied to a worker process, without its cache."""
        options: dict[str, Any] = {
            "special": self.special,
            "template": self.template,
            "added": self.added,
            "carried": self.carried,
        }
        return functools.partial(WordPiece, **options), (self.listed, self.normalizer)

    @functools.cached_property
    def starts_word(self) -> np.ndarray:
        return np.array([not piece.startswith(CONTINUATION) for piece in self.pieces])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between any two tokenizers that could give different ids."""
        content: list[Any] = [self.pieces, dataclasses.astuple(self.normalizer)]
        # What is as in BERT is left out, since stored runs have the fingerprint of those two alone.
        template = dataclasses.replace(self.template, second_type=1)
        if self.special != BERT_TOKENS or template != Template.as_in_bert(self.cls_id, self.sep_id):
            content += [self.special, dataclasses.astuple(template)]
        if self._sought:
            content += [len(self.listed), [dataclasses.astuple(token) for token in self._sought]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def as_the_first_release_read_it(self) -> "WordPiece":
        if not set(SPECIAL_TOKENS) <= self.ids.keys():  # It refused these.
            return self
        appended = [" ".join(piece.split()) for piece in self.pieces[len(self.listed) :]]
        return WordPiece([*self.listed, *appended], self.normalizer)

    def encode(self, text: str) -> Encoding:
        """The pieces of a text, without [CLS] or [SEP]. As in the original, a literal "[MASK]" is ordinary text."""
        encoding = Encoding([], [])
        done = 0
        for piece_id, (start, end) in self._finder.find(text) if self._finder else ():
            self._append_words(text[done:start], done, encoding)
            encoding.ids.append(piece_id)
            encoding.offsets.append((start, end))
            done = end
        self._append_words(text[done:], done, encoding)
        return encoding

    def _append_words(self, text: str, text_start: int, encoding: Encoding) -> None:
        ids, offsets = encoding
        for match in self.normalizer.chunks(text):
            chunk, base = match.group(), text_start + match.start()
            is_short = len(chunk) <= _CACHED_CHUNK_CHARACTERS
            encoded = self._encode_short_chunk(chunk) if is_short else self._encode_chunk(chunk)
            ids += encoded.ids
            for start, end in encoded.offsets:
                offsets.append((base + start, base + end))

    def decode(self, ids: Iterable[int]) -> str:
        """Normalised text, with the pieces of each word joined."""
        return " ".join(self.tokens(ids)).replace(f" {CONTINUATION}", "")

    def word_pieces(self, word: str, is_ending: bool = False) -> list[tuple[int, int, int]]:
        """Greedy longest match, as (id, start, end). If any part fails, the whole word is unknown.

        `is_ending` says that the text is only the end of a word.
        """
        unknown = [(self.unk_id, 0, len(word))]
        if len(word) > MAX_WORD_CHARACTERS:
            return unknown
        pieces = []
        start = 0
        while start < len(word):
            prefix = CONTINUATION if start or is_ending else ""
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
            raise UserError(f"a word of over {MAX_WORD_CHARACTERS} characters is always {self.special.unk}.")
        return word

    def count_words(self, texts: Iterable[str]) -> Mapping[str, int]:
        return self.normalizer.count_words(texts)

    def has_word(self, word: str) -> bool:
        return word in self.ids or any(word == token.content for token in self._sought)

    def unused_ids(self) -> list[int]:
        in_use = {token.id for token in self.added} | {self.ids[token] for token in self.special}
        return [index for index, piece in enumerate(self.pieces) if UNUSED.fullmatch(piece) and index not in in_use]

    def with_words(self, words: Mapping[int, str]) -> "WordPiece":
        by_id = dict(enumerate(self.pieces)) | dict(words)
        # Added tokens now come before the last piece, so each needs a line of vocab.txt.
        for token in self.added:
            if token.content.strip().splitlines() != [token.content]:
                raise UserError(f"Words cannot follow the added token {token.content!r}, which vocab.txt cannot hold.")
        pieces = [by_id[piece_id] for piece_id in range(len(by_id))]
        return WordPiece(
            pieces,
            self.normalizer,
            special=self.special,
            template=self.template,
            added=self.added,
            carried=self.carried,
        )


class AddedTokenFinder:
    def __init__(self, tokens: Sequence[AddedToken], normalizer: tokenizer_file.Json):
        model = {"type": "WordLevel", "vocab": {_OTHER_TEXT: 0}, "unk_token": _OTHER_TEXT}
        self._finder = tokenizer_file.load({"model": model, "normalizer": normalizer})
        # The spaces around a token mean nothing to WordPiece, so they stay out of its offsets.
        unstripped = [dataclasses.replace(token, lstrip=False, rstrip=False) for token in tokens]
        self._finder.add_tokens([tokenizers.AddedToken(**token.options()) for token in unstripped])
        self._ids = {self._finder.token_to_id(token.content): token.id for token in tokens}

    def find(self, text: str) -> Iterator[tuple[int, Span]]:
        """The id and the place of each added token, in order."""
        found = self._finder.encode(tokenizer_file.encodable(text))
        for finder_id, span in zip(found.ids, found.offsets, strict=True):
            if finder_id in self._ids:
                yield self._ids[finder_id], span
