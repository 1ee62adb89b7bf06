"""Any number of inputs in bounded memory. A *chunk* is as many as are read ahead, to fill the batches."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from bertjax.data.rows import Example

T = TypeVar("T")

log = logging.getLogger(__name__)


def split(values: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive chunks, each closed as soon as its sizes reach `limit`."""
    chunk, total = [], 0
    for value in values:
        chunk.append(value)
        total += size(value)
        if total >= limit:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def report_truncation(examples: Iterable[tuple[str, Example]], max_length: int | None) -> Iterator[Example]:
    """Passes on the examples of (where, example), with a warning at the first that was cut and a count at the end."""
    cut = total = 0
    for where, example in examples:
        total += 1
        if example.dropped:
            cut += 1
            if cut == 1:
                length = example.length + example.dropped
                log.warning("%s has %d tokens, and is truncated to max_length=%d.", where, length, max_length)
        yield example
    if cut > 1:
        log.warning("%d of %d inputs were truncated to max_length=%d.", cut, total, max_length)
