"""Finds added tokens in a text. The `tokenizers` library does it, since its rules are what defines them."""

import dataclasses
from collections.abc import Iterator, Sequence

import tokenizers

from bertjax.text import tokenizer_file
from bertjax.text.added_tokens import AddedToken
from bertjax.text.tokenizer import Span

_OTHER_TEXT = "\0"  # The finder's only piece, which stands for all the text between two added tokens.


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
