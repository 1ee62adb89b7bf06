"""Made-up documents and rows, for the tests of bertjax.data.sampling."""

import dataclasses
import itertools
import random

import numpy as np
from hypothesis import strategies as st

from bertjax.data.corpus import shards
from bertjax.data.sampling import examples, packing
from support import TOKENIZER
from support.toy_tokenizer import TEMPLATES, ToyTokenizer

_TOKENIZERS = [TOKENIZER, *map(ToyTokenizer, TEMPLATES)]
tokenizers = st.sampled_from(_TOKENIZERS)
templates = st.sampled_from([tokenizer.template for tokenizer in _TOKENIZERS])


def make_text(count, seed=0):
    """Documents whose tokens are their own positions."""
    rng = random.Random(seed)
    edges = [0, *itertools.accumulate(rng.randint(1, 30) for _ in range(count))]
    sentences = [0, *itertools.accumulate(rng.randint(3, 50) for _ in range(edges[-1]))]
    return examples.Documents(np.arange(sentences[-1], dtype=np.uint32), sentences, list(itertools.pairwise(edges)))


def text_ids(tokenizer):
    """Six pieces that start a word, and two that continue one."""
    starting = [tokenizer.encode_continuation(word) for word in ("ban", "bel", "bir", "bot", "bus", "dan")]
    _, *continuing = tokenizer.encode_continuation("bansing")
    return sum(starting, []), continuing


def make_rows(seed, rows, length, per_row, tokenizer=TOKENIZER, pairs=True):
    text, template = make_text(rows + 30, seed), tokenizer.template
    starting, continuing = text_ids(tokenizer)
    tokens = np.random.default_rng(seed).choice(continuing + starting, len(text.tokens))
    if pairs:
        excerpts = examples.pairs(text, length, template, 0.3, random.Random(seed))
    else:
        excerpts = examples.single_spans(text, length, template)
    placed = packing.place(excerpts, rows, length, per_row, template)
    return tokens, placed, packing.assemble(tokens, placed, rows, length, per_row, tokenizer)


@dataclasses.dataclass
class NumberedSource:
    """Stands in for a source of the store. Its tokens are the numbers from `first_id` on, so each can be traced."""

    name: str
    stored: np.ndarray
    first_id: int
    stop_id: int
    dtype = np.dtype("<u4")
    is_remote = False

    @classmethod
    def of(cls, documents, first_id=1000):
        """`documents` has the lengths of each one's sentences."""
        lengths = np.concatenate(documents)
        sentence, document = shards.markers(cls.dtype)
        markers = np.full(len(lengths), sentence, cls.dtype)
        markers[np.cumsum([0, *map(len, documents[:-1])])] = document
        ids = np.arange(first_id, first_id + lengths.sum(), dtype=cls.dtype)
        return cls("numbers", np.insert(ids, np.cumsum(lengths) - lengths, markers), first_id, first_id + len(ids))

    @property
    def identity(self):
        return str(hash(self.stored.tobytes()))

    def __len__(self):
        return len(self.stored)

    def read(self, start, stop):
        return self.stored[start:stop]


def document_lengths(count, sentences=(1, 30), tokens=(3, 50), seed=0):
    """For `NumberedSource.of`. The two ranges include their ends."""
    rng = np.random.default_rng(seed)
    return [rng.integers(*tokens, size, endpoint=True) for size in rng.integers(*sentences, count, endpoint=True)]
