"""Turns the corpus's sentences into ids. Any tokenizer will do, and one that has a faster way registers it here."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bertjax.system.framework import tensorflow
from bertjax.text.subword.tokenizer import Subword
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import graph, learner
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, WordPiece

_SAMPLE_SENTENCES = 50
_SAMPLE_CHARACTERS = 20_000


@dataclasses.dataclass
class Block:
    """Consecutive sentences that are encoded together."""

    shard: int  # The one that they will be written to.
    sentences: list[str] = dataclasses.field(default_factory=list)
    opens_document: list[bool] = dataclasses.field(default_factory=list)
    # The layouts of the files that start in it.
    layouts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    is_last: bool = False  # Whether its files have no more text.


class EncodedBlock(NamedTuple):
    block: Block
    ids: np.ndarray  # Of all its sentences, end to end.
    lengths: np.ndarray  # How many ids each sentence has.
    # For a tokenizer that strips accents: the words in a sample of the block, and how many of them it changes.
    sampled_words: int = 0
    stripped_words: int = 0


# Takes blocks, and a number of threads that it may use. Yields the blocks in order, and lets any exception through.
BlockEncoder = Callable[[Iterator[Block], int], Iterator[EncodedBlock]]


@functools.singledispatch
def block_encoder(tokenizer: Tokenizer) -> BlockEncoder:
    """The fastest way that this tokenizer has. Every way gives the ids of `encode_block`."""
    return lambda blocks, threads: (encode_block(block, tokenizer) for block in blocks)


def encode_block(block: Block, tokenizer: Tokenizer) -> EncodedBlock:
    """Encodes a sentence at a time. Sentences come stripped, but all except a document's first followed a space."""
    encoded = []
    for sentence, opens_document in zip(block.sentences, block.opens_document, strict=True):
        text = _utf8(sentence).decode()
        encoded.append(tokenizer.encode(text).ids if opens_document else tokenizer.encode_continuation(text))
    return _joined(block, encoded)


@block_encoder.register
def _subword_in_batches(tokenizer: Subword) -> BlockEncoder:
    """A block in one call of the `tokenizers` library, which runs outside the GIL on threads of its own."""

    def encode(block: Block) -> EncodedBlock:
        texts = []
        for sentence, opens_document in zip(block.sentences, block.opens_document, strict=True):
            text = _utf8(sentence).decode()
            texts.append(text if opens_document else tokenizer.as_continuation(text))
        return _with_stripped(_joined(block, tokenizer.encode_batch(texts)), tokenizer.strips_accents)

    return lambda blocks, threads: map(encode, blocks)


@block_encoder.register
def _wordpiece_in_graph(tokenizer: WordPiece) -> BlockEncoder:
    """WordPiece as TensorFlow ops, which run outside the GIL. A space before a sentence means nothing to it."""
    strips_accents = tokenizer.normalizer.strip_accents
    if tokenizer.added or tokenizer.special != SPECIAL_TOKENS:  # The ops know neither.
        return lambda blocks, threads: (
            _with_stripped(encode_block(block, tokenizer), strips_accents) for block in blocks
        )

    tf = tensorflow()
    encode_sentences = graph.make_encoder(tokenizer)

    def encode(blocks: Iterator[Block], threads: int) -> Iterator[EncodedBlock]:
        in_progress: collections.deque[Block] = collections.deque()
        failure: BaseException | None = None

        def texts() -> Iterator[bytes]:
            nonlocal failure
            try:
                for block in blocks:
                    in_progress.append(block)
                    yield _utf8("\n".join(block.sentences))
            except BaseException as error:  # tf.data would wrap it in a traceback of its own.
                failure = error

        dataset = tf.data.Dataset.from_generator(texts, output_signature=tf.TensorSpec([], tf.string))
        dataset = dataset.map(
            lambda text: encode_sentences(tf.strings.split([text], "\n").values), num_parallel_calls=threads
        )
        for ids, lengths in dataset.as_numpy_iterator():
            block = in_progress.popleft()
            lengths = lengths[: len(block.sentences)]  # A block without sentences splits into one empty line.
            yield _with_stripped(EncodedBlock(block, ids, lengths), strips_accents)
        if failure is not None:
            raise failure

    return encode


def _joined(block: Block, encoded: list[list[int]]) -> EncodedBlock:
    ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    return EncodedBlock(block, ids, lengths=np.array([len(sentence) for sentence in encoded], int))


def _with_stripped(encoded: EncodedBlock, strips_accents: bool) -> EncodedBlock:
    """Adds how many words of a sample of the block lose accents, and how many the sample has."""
    if not strips_accents:
        return encoded
    sentences = encoded.block.sentences
    stride = len(sentences) // _SAMPLE_SENTENCES + 1
    stripped = learner.count_stripped([" ".join(sentences[::stride])[:_SAMPLE_CHARACTERS]])
    return encoded._replace(sampled_words=stripped.words, stripped_words=stripped.changed)


def _utf8(text: str) -> bytes:
    return text.encode(errors="ignore")  # JSON can spell half a surrogate pair.
