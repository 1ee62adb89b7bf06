"""Cuts a corpus into parts: stretches of whole documents, each of which one worker cleans.

The cuts go by size alone, so they are the same on any machine and in any number of shares.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bertjax.data.corpus import blocks as corpus_blocks
from bertjax.data.corpus.blocks import Readable, TextBlock
from bertjax.data.corpus.layouts import BREAK

Document = list[str]
SMALLEST_BYTES, LARGEST_BYTES = 1 << 21, 1 << 25
_USUAL_COUNT = 1000


class CorpusPart(NamedTuple):
    blocks: list[TextBlock]
    following: TextBlock | None  # The next part's first block, if this part's last document may end there.

    def read(self) -> tuple[list[Document], list[str]]:
        """Returns the documents that begin in this part, and any warnings.

        One that goes on beyond the next part's first block is cut there, so that memory stays bounded.
        """
        texts = [block.read(keeps_paragraphs=True) for block in self.blocks]
        lines = [line for text in texts for line in text.sentences]
        if texts:
            del lines[: len(_rest_of_earlier(texts[0].sentences))]
        if self.following:
            lines += _rest_of_earlier(self.following.read(keeps_paragraphs=True).sentences)
        return _documents(lines), [text.warning for text in texts if text.warning]


def size_for(corpus_bytes: int) -> int:
    return min(max(corpus_bytes // _USUAL_COUNT, SMALLEST_BYTES), LARGEST_BYTES)


def parts_of(items: Sequence[Readable], size: int) -> Iterator[CorpusPart]:
    blocks: list[TextBlock] = []
    held = 0
    for block in itertools.chain.from_iterable(item.blocks() for item in items):
        is_a_scrap = block.may_continue and 2 * block.size < corpus_blocks.BLOCK_BYTES  # Such as a file's last line.
        if held >= size and not is_a_scrap:
            yield CorpusPart(blocks, block if block.may_continue else None)
            blocks, held = [], 0
        blocks.append(block)
        held += block.size
    yield CorpusPart(blocks, None)


def documents_in(block: TextBlock) -> list[Document]:
    """Returns the documents that begin in one block, as far as it has them; or else the stretch of one that it is."""
    lines = block.read(keeps_paragraphs=True).sentences
    return _documents(lines[len(_rest_of_earlier(lines)) :]) or _documents(lines)


def _rest_of_earlier(lines: list[str]) -> list[str]:
    """Returns a block's first lines that belong to an earlier document."""
    return list(itertools.takewhile(lambda line: line != BREAK, lines))


def _documents(lines: list[str]) -> list[Document]:
    # JSON can spell half a surrogate pair, which no file or hash takes.
    lines = [line if line.isascii() else line.encode(errors="replace").decode() for line in lines]
    return [list(its_lines) for has_text, its_lines in itertools.groupby(lines, bool) if has_text]
