"""A bounded sample of a corpus, in which every part of its text is equally likely to be. It is always the same sample.

A passage is a few consecutive sentences of one document. Files are drawn by their size, then blocks of each drawn file,
then passages of each drawn block. A compressed file cannot be entered in the middle, so a drawn file is read to its
end; but only the drawn blocks are split into sentences.
"""

import concurrent.futures
import itertools
import logging
import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertjax.data.corpus import blocks
from bertjax.data.corpus.blocks import Readable, TextBlock

Passage = list[str]
Cut = Callable[[TextBlock], Iterable[Passage]]  # Cuts a block into what is drawn.
_MOST_FILES = 200  # Of those large enough to give that share of the sample alone.
_MOST_OF_A_BLOCK = 0.1  # The share that is taken of a block, if the file has enough of them.
_PASSAGE_CHARACTERS = 4000
_THREADS = 8
_SLOW_BYTES = 1 << 30

log = logging.getLogger(__name__)


class _Draw(NamedTuple):
    item: Readable
    size: float  # Bytes of text to take from it.
    seed: int


def passages(items: Sequence[Readable], characters: int) -> Iterator[Passage]:
    """Yields a sample of at most that many characters. A corpus that has no more comes whole, by document."""
    shuffled = list(items)
    random.Random(0).shuffle(shuffled)
    whole = _whole(shuffled, characters)
    left = characters
    for passage in drawn(shuffled, characters, _passages_of) if whole is None else whole:
        kept = []
        for sentence in passage:
            if left > 0:
                kept.append(sentence[:left])
                left -= len(sentence)
        yield kept
        if left <= 0:
            return


def _whole(items: Sequence[Readable], characters: int) -> list[Passage] | None:
    """Returns all the text, or None if there is too much. A compressed file's size is known only once read."""
    if sum(item.text_size for item in items) > characters:
        return None
    documents: list[Passage] = [[]]
    for item in items:
        for sentence in item.sentences():
            if sentence:
                documents[-1].append(sentence)
            elif documents[-1]:
                documents.append([])
            characters -= len(sentence)
            if characters < 0:
                return None
    return list(filter(None, documents))


def drawn(items: Sequence[Readable], size: int, cut: Cut) -> Iterator[Passage]:
    """Yields about `size` bytes of what `cut` makes of blocks from all over the items."""
    draws = list(_draw_files(items, size))
    if (to_read := sum(draw.item.size for draw in draws)) > _SLOW_BYTES:
        log.info(f"Reading {to_read / 1e9:,.0f} GB of the corpus, for a sample from all over it.")
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        try:
            for found in threads.map(lambda draw: _draw_passages(draw, cut, stop), draws):
                yield from found
        finally:
            stop.set()


def _draw_files(items: Sequence[Readable], size: int) -> Iterator[_Draw]:
    """Yields how much to read of each file. A share too small to be worth reading becomes larger, or none."""
    rate = size / sum(item.text_size for item in items)
    chances = 0.5  # Summed, rather than drawn one by one, so that the sample's size does not vary.
    for number, item in enumerate(items):
        if not item.text_size:
            continue
        fair_share = rate * item.text_size
        share = max(fair_share, min(item.text_size, size / _MOST_FILES))
        chances += fair_share / share
        if chances >= 1:
            chances -= 1
            yield _Draw(item, share, seed=number)


def _draw_passages(draw: _Draw, cut: Cut, stop: threading.Event) -> list[Passage]:
    rng = random.Random(draw.seed)
    all_blocks = itertools.takewhile(lambda _: not stop.is_set(), draw.item.blocks())
    chosen = _draw_blocks(all_blocks, math.ceil(draw.size / (_MOST_OF_A_BLOCK * blocks.BLOCK_BYTES)), rng)
    rate = draw.size / max(sum(block.size for block in chosen), 1)
    taken = []
    owed = 0.0
    for block in chosen:
        found = list(cut(block))
        rng.shuffle(found)
        owed += rate * block.size
        while found and owed > 0:
            taken.append(found.pop())
            owed -= sum(len(sentence.encode(errors="replace")) + 1 for sentence in taken[-1])
    return taken


def _draw_blocks(all_blocks: Iterable[TextBlock], count: int, rng: random.Random) -> list[TextBlock]:
    """Draws blocks by reservoir sampling, since their number is not known ahead."""
    chosen: list[TextBlock] = []
    for number, block in enumerate(all_blocks):
        if number < count:
            chosen.append(block)
        elif (place := rng.randrange(number + 1)) < count:
            chosen[place] = block
    return chosen


def _passages_of(block: TextBlock) -> Iterator[Passage]:
    passage: Passage = []
    characters = 0
    for sentence in block.read().sentences:
        if passage and (not sentence or characters >= _PASSAGE_CHARACTERS):
            yield passage
            passage, characters = [], 0
        if sentence:
            passage.append(sentence)
            characters += len(sentence)
    if passage:
        yield passage
