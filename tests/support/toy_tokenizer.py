"""A tokenizer that differs from WordPiece wherever the interface allows, for the words of `support.documents`.

Its special tokens have other names and come last, so that padding is not 0. A pair is laid out as RoBERTa's is. As in
byte-level BPE, a word's first piece holds the space before it, so a text's first word has no mark.
"""

import functools
import re

import numpy as np

from bertjax.text.examples import Encoding, Template
from bertjax.text.tokenizer import Tokenizer
from support import WORDS

SPACE = "▁"
TEXT_PIECES = (*(SPACE + word for word in WORDS), *WORDS, "s", "ing", ".", ",")
PIECES = (*TEXT_PIECES, "<mask>", "</s>", "<unk>", "<pad>", "<s>")
MASK, END, UNK, PAD, START = range(len(TEXT_PIECES), len(PIECES))
ROBERTA = Template(before=(START,), between=(END, END), after=(END,), second_type=0)
TEMPLATES = (
    ROBERTA,
    Template(before=(START, END), between=(END, START), after=(START, END), second_type=1),
    Template(before=(START,), between=(END,), after=(), second_type=2),
)

_PIECE = re.compile("|".join(map(re.escape, sorted(TEXT_PIECES, key=len, reverse=True))))


class ToyTokenizer(Tokenizer):
    pieces = PIECES
    pad_id, unk_id, mask_id = PAD, UNK, MASK

    def __init__(self, template=ROBERTA):
        self.template = template

    @property
    def fingerprint(self):
        return "toy"

    @functools.cached_property
    def starts_word(self):
        return np.array([piece.startswith((SPACE, "<")) for piece in PIECES])

    def encode(self, text):
        encoding = Encoding([], [])
        for word in re.finditer(r"\S+", text):
            mark = SPACE if word.start() > 0 else ""
            spelling = mark + word.group().lower()
            pieces = _PIECE.findall(spelling)
            if "".join(pieces) != spelling:
                encoding.ids.append(UNK)
                encoding.offsets.append(word.span())
                continue
            start = word.start()
            for piece in pieces:
                end = start + len(piece.removeprefix(SPACE))
                encoding.ids.append(PIECES.index(piece))
                encoding.offsets.append((start, end))
                start = end
        return encoding

    def encode_continuation(self, text):
        return self.encode(" " + text).ids

    def decode(self, ids):
        return "".join(self.tokens(ids)).replace(SPACE, " ")


TOY = ToyTokenizer()
