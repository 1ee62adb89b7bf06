"""Made-up documents and rows, for the tests of bertjax.data.sampling."""

import itertools
import random

import numpy as np
from hypothesis import strategies as st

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
    return examples.Documents(np.arange(sentences[-1]), sentences, list(itertools.pairwise(edges)), list(range(count)))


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
