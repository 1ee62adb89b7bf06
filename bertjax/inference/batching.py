"""A stream of texts to batches of a few fixed shapes, and the results back into order."""

import bisect
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bertjax.text.tokenizer import Encoding, Span, Tokenizer

Batch = dict[str, np.ndarray]
Item = TypeVar("Item")

# Rows are a power of two long. Packed rows start longer, because short examples then leave smaller gaps.
_SHORTEST_ROW, _SHORTEST_PACKED_ROW = 32, 64

log = logging.getLogger(__name__)


class Example(NamedTuple):
    """[CLS] A [SEP], or [CLS] A [SEP] B [SEP]."""

    input_ids: list[int]
    token_type_ids: list[int]
    offsets: list[Span]  # Into the piece's own text, and (0, 0) for [CLS] and [SEP].
    dropped: int = 0  # Pieces cut off to fit.


def lay_out(tokenizer: Tokenizer, texts: Sequence[Encoding], max_length: int | None = None) -> Example:
    """As in the original, what is too long is cut from the end of the longer text, and of the second on a tie."""
    kept = [len(text.ids) for text in texts]
    room = sum(kept) if max_length is None else max_length - 1 - len(texts)
    dropped = max(sum(kept) - room, 0)
    if dropped:
        second = min(kept[1], max(room // 2, room - kept[0])) if len(texts) == 2 else 0
        kept = [room - second, second]
    ids, types, offsets = [tokenizer.cls_id], [0], [(0, 0)]
    for token_type, (text, count) in enumerate(zip(texts, kept, strict=False)):
        ids += [*text.ids[:count], tokenizer.sep_id]
        types += [token_type] * (count + 1)
        offsets += [*text.offsets[:count], (0, 0)]
    return Example(ids, types, offsets, dropped)


def report_truncation(examples: Iterable[tuple[str, Example]], max_length: int | None) -> Iterator[Example]:
    """Passes on the examples of (where, example), with a warning at the first that was cut and a count at the end."""
    cut = total = 0
    for where, example in examples:
        if example.dropped and not cut:
            length = len(example.input_ids) + example.dropped
            log.warning("%s has %d tokens, and is truncated to max_length=%d.", where, length, max_length)
        cut, total = cut + bool(example.dropped), total + 1
        yield example
    if cut > 1:
        log.warning("%d of %d inputs were truncated to max_length=%d.", cut, total, max_length)


def windows(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive groups, each closed as soon as its sizes reach `limit`."""
    window, total = [], 0
    for item in items:
        window.append(item)
        total += size(item)
        if total >= limit:
            yield window
            window, total = [], 0
    if window:
        yield window


def run(
    function: Callable[[Batch], Any], examples: Sequence[Example], batch_tokens: int, pack: bool = False
) -> list[np.ndarray]:
    """Returns each example's share of `function(batch)`, which is one array, in the examples' order.

    Unpacked, that is the example's row of the result. With `pack`, examples share rows, the result must be
    [rows, length, ...], and each example gets [its length, ...].
    """
    started = []
    for length, rows in _rows([len(example.input_ids) for example in examples], pack).items():
        full = max(batch_tokens // length, 1)
        while rows:
            # Two shapes for each length: a few rows left over run one by one, and more are padded.
            count = full if len(rows) > full // 4 else 1
            chosen, rows = rows[:count], rows[count:]
            batch = _batch([[examples[index] for index in row] for row in chosen], count, length)
            started.append((chosen, function(batch)))
    results: dict[int, np.ndarray] = {}
    for chosen, output in started:  # Only now wait, so that the device always has a batch queued.
        for row, values in zip(chosen, np.asarray(output), strict=False):
            ends = np.cumsum([len(examples[index].input_ids) for index in row])
            results |= dict(zip(row, np.split(values, ends) if pack else [values], strict=False))
    return [results[index] for index in range(len(examples))]


def _rows(lengths: Sequence[int], pack: bool) -> dict[int, list[list[int]]]:
    """For each row length, its rows as lists of indices. A packed row keeps taking the longest example that fits."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    rows: dict[int, list[list[int]]] = {}
    while waiting:
        row = [waiting.pop()]
        length = max(1 << (lengths[row[0]] - 1).bit_length(), _SHORTEST_PACKED_ROW if pack else _SHORTEST_ROW)
        room = length - lengths[row[0]]
        while pack and (fitting := bisect.bisect_right(waiting, room, key=lengths.__getitem__)):
            row.append(waiting.pop(fitting - 1))
            room -= lengths[row[-1]]
        rows.setdefault(length, []).append(row)
    return rows


def _batch(rows: Sequence[Sequence[Example]], count: int, length: int) -> Batch:
    ids, types, example_ids, positions = np.zeros((4, count, length), np.int32)
    for row, examples in enumerate(rows):
        start = 0
        for number, example in enumerate(examples, 1):
            size = len(example.input_ids)
            place = np.s_[row, start : start + size]
            ids[place], types[place] = example.input_ids, example.token_type_ids
            example_ids[place], positions[place] = number, np.arange(size)
            start += size
    return {"input_ids": ids, "token_type_ids": types, "example_ids": example_ids, "position_ids": positions}
