"""What a worker does: turns blocks of text into a stretch of a shard.

Any tokenizer will do, and one that has a faster way to encode many sentences registers it here.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import shards
from bertjax.data.corpus.blocks import TextBlock
from bertjax.data.corpus.layouts import BREAK
from bertjax.data.corpus.shards import Tokenized
from bertjax.text.subword.tokenizer import Subword
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import learner
from bertjax.text.wordpiece.bulk import BulkEncoder
from bertjax.text.wordpiece.tokenizer import WordPiece

_SAMPLE_SENTENCES = 50
_SAMPLE_CHARACTERS = 20_000
_LIBRARY_BATCH = 2048  # Sentences. The `tokenizers` library needs a hundred times their size in memory.


class EncodedSentence(NamedTuple):
    text: str  # Stripped. All but a document's first followed a space.
    opens_document: bool


class Encoded(NamedTuple):
    ids: np.ndarray  # Of all the sentences, end to end.
    lengths: np.ndarray  # How many ids each sentence has.


SentenceEncoder = Callable[[Sequence[EncodedSentence]], Encoded]


def block_tokenizer(tokenizer: Tokenizer) -> Callable[[Sequence[TextBlock]], Tokenized]:
    """A function that reads, splits and encodes consecutive blocks."""
    encode = sentence_encoder(tokenizer)

    def tokenize(blocks: Sequence[TextBlock]) -> Tokenized:
        texts = [block.read() for block in blocks]
        sentences = _marked(sentence for text in texts for sentence in text.sentences)
        encoded = encode(sentences)
        stored, counts = _as_stored(encoded, [sentence.opens_document for sentence in sentences], tokenizer)
        stripped = _count_stripped(sentences, tokenizer)
        return Tokenized(
            content=stored.tobytes(),
            counts={"sampled_words": stripped.words, "stripped_words": stripped.changed, **counts},
            layouts=collections.Counter(
                text.layout for block, text in zip(blocks, texts, strict=True) if block.starts_file
            ),
            sketch=shards.sketch_of(encoded.ids, encoded.lengths),
            warnings=[text.warning for text in texts if text.warning],
        )

    return tokenize


@functools.singledispatch
def sentence_encoder(tokenizer: Tokenizer) -> SentenceEncoder:
    """The fastest way that this tokenizer has. Every way gives the ids of `encode_one_by_one`."""
    return functools.partial(encode_one_by_one, tokenizer=tokenizer)


def encode_one_by_one(sentences: Sequence[EncodedSentence], tokenizer: Tokenizer) -> Encoded:
    encoded = []
    for sentence in sentences:
        text = _encodable(sentence.text)
        encoded.append(tokenizer.encode(text).ids if sentence.opens_document else tokenizer.encode_continuation(text))
    return _joined(encoded)


@sentence_encoder.register
def _subword_in_batches(tokenizer: Subword) -> SentenceEncoder:
    def encode(sentences: Sequence[EncodedSentence]) -> Encoded:
        texts = []
        for sentence in sentences:
            text = _encodable(sentence.text)
            texts.append(text if sentence.opens_document else tokenizer.as_continuation(text))
        encoded = []
        for start in range(0, len(texts), _LIBRARY_BATCH):
            encoded += tokenizer.encode_batch(texts[start : start + _LIBRARY_BATCH])
        return _joined(encoded)

    return encode


@sentence_encoder.register
def _wordpiece_in_bulk(tokenizer: WordPiece) -> SentenceEncoder:
    """A space before a sentence means nothing to WordPiece."""
    if tokenizer.added:  # They may hold spaces, so the text between two spaces cannot be looked up alone.
        return functools.partial(encode_one_by_one, tokenizer=tokenizer)
    bulk = BulkEncoder(tokenizer)
    return lambda sentences: Encoded(*bulk.encode(_encodable(sentence.text) for sentence in sentences))


def _marked(sentences_and_breaks: Iterable[str]) -> list[EncodedSentence]:
    sentences = []
    opens_document = False
    for text in sentences_and_breaks:
        if text != BREAK:
            sentences.append(EncodedSentence(text, opens_document))
        opens_document = text == BREAK
    return sentences


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="ignore").decode()  # JSON can spell half a surrogate pair.


def _joined(encoded: list[list[int]]) -> Encoded:
    ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    return Encoded(ids, lengths=np.array([len(sentence) for sentence in encoded], int))


def _count_stripped(sentences: Sequence[EncodedSentence], tokenizer: Tokenizer) -> learner.Stripped:
    """Counts the words in a sample of the sentences, and how many of them stripping accents changes."""
    strips_accents = isinstance(tokenizer, Subword) and tokenizer.strips_accents
    if isinstance(tokenizer, WordPiece):
        strips_accents = tokenizer.normalizer.strip_accents
    if not strips_accents:
        return learner.count_stripped([])
    stride = len(sentences) // _SAMPLE_SENTENCES + 1
    return learner.count_stripped([" ".join(sentence.text for sentence in sentences[::stride])[:_SAMPLE_CHARACTERS]])


def _as_stored(encoded: Encoded, openings: list[bool], tokenizer: Tokenizer) -> tuple[np.ndarray, dict[str, int]]:
    """The ids with a marker before each sentence, and their counts. `openings` says which sentences open documents."""
    # A line may give no tokens. If it opens a document, the next sentence does so instead.
    has_tokens = encoded.lengths > 0
    document_numbers = np.cumsum(openings, dtype=int)[has_tokens]
    opens_document = np.diff(document_numbers, prepend=0) > 0
    lengths = encoded.lengths[has_tokens]
    starts = np.cumsum(lengths) - lengths

    longest = shards.MAX_SENTENCE_TOKENS
    cuts: list[int] = []  # Where the sentences that are too long are cut.
    for sentence in np.flatnonzero(lengths > longest):
        cuts += range(starts[sentence] + longest, starts[sentence] + lengths[sentence], longest)

    dtype = shards.token_dtype(tokenizer)
    sentence_marker, document_marker = shards.markers(dtype)
    places = np.concatenate([starts, np.array(cuts, int)])
    markers = np.full(len(places), sentence_marker, dtype)
    markers[np.flatnonzero(opens_document)] = document_marker

    starts_word = tokenizer.starts_word[encoded.ids]
    starts_word[starts] = True  # Where a leading space marks a word, a document's first has no mark.
    counts = {
        "documents": int(opens_document.sum()),
        "sentences": len(places),
        "tokens": len(encoded.ids),
        "words": int(starts_word.sum()),
        "unknown": int((encoded.ids == tokenizer.unk_id).sum()),
    }
    return np.insert(encoded.ids.astype(dtype), places, markers), counts
