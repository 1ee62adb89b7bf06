"""`WordPiece` as TensorFlow ops, for corpora. It gives the same ids, without offsets.

tensorflow-text's own BERT tokenizers clean text differently from the original. Here the character classes are built
from the Python tokenizer's rules, and only the WordPiece matching is tensorflow-text's.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from bertjax.system.framework import tensorflow
from bertjax.text.wordpiece import tokenizer as rules

_LAST_ASSIGNED = 0xE01EF  # Above it there is only private use.


def make_encoder(tokenizer: rules.WordPiece) -> Callable[[Any], tuple[Any, Any]]:
    """A traced function from strings [n] to all their ids, end to end, and how many each has [n]."""
    tf = tensorflow()
    import tensorflow_text

    # A space keeps a blank or superseded entry in its slot, and can match nothing.
    usable = [
        piece if piece.removeprefix("##") and tokenizer.ids[piece] == index else f"unused {index}"
        for index, piece in enumerate(tokenizer.pieces)
    ]
    longest = rules.MAX_WORD_CHARACTERS
    matcher = tensorflow_text.FastWordpieceTokenizer(
        usable, no_pretokenization=True, max_bytes_per_word=4 * longest, token_out_type=tf.int32
    )
    normalizer = tokenizer.normalizer
    replace = tf.strings.regex_replace

    def words_of(chunks: Any) -> Any:
        """Strings [n] to their normalised words, ragged [n, words]."""
        chunks = replace(chunks, _character_class(rules.is_invisible), "")
        chunks = replace(chunks, f"[{rules.SPACES}]", " ")
        if normalizer.split_chinese:
            chunks = replace(chunks, f"[{rules.CHINESE}]", r" \0 ")
        if normalizer.lowercase:
            chunks = tf.strings.lower(chunks, encoding="utf-8")
        if normalizer.strip_accents:
            chunks = tensorflow_text.normalize_utf8(chunks, "NFD")
            chunks = replace(chunks, _character_class(rules.is_accent), "")
        chunks = replace(chunks, _character_class(rules.is_punctuation), r" \0 ")
        return tf.strings.split(chunks)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def encode(texts: Any) -> tuple[Any, Any]:
        # A chunk is the text between two spaces. Most are repeats, so each distinct one is cleaned and matched once.
        chunks = tf.strings.split(texts, " ")
        distinct, which_distinct = tf.unique(chunks.values)
        words = words_of(distinct)
        too_long = tf.strings.length(words.values, unit="UTF8_CHAR") > longest
        ids_by_word = matcher.tokenize(tf.where(too_long, rules.UNK, words.values))
        distinct_edges = tf.gather(ids_by_word.row_splits, words.row_splits)
        ids_by_distinct = tf.RaggedTensor.from_row_splits(ids_by_word.values, distinct_edges, validate=False)
        ids_by_chunk = tf.gather(ids_by_distinct, which_distinct)
        text_edges = tf.gather(ids_by_chunk.row_splits, chunks.row_splits)
        return ids_by_chunk.values, text_edges[1:] - text_edges[:-1]

    return encode


@functools.cache
def _character_class(test: Callable[[str], bool]) -> str:
    """A regular expression for any one character that passes the test."""
    codes = itertools.chain(range(0x20000), range(0xE0000, _LAST_ASSIGNED + 1))  # Between them are only ideographs.
    members = {code for code in codes if test(chr(code))}
    firsts = sorted(code for code in members if code - 1 not in members)
    lasts = sorted(code for code in members if code + 1 not in members)
    ranges = [f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in zip(firsts, lasts, strict=True)]
    return f"[{''.join(ranges)}]"
