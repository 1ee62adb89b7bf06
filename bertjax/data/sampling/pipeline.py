"""Batches for pre-training. The batch at a step depends on the store, the recipe, the seed and that step alone.

`windows` counts the rows of every window of text, and `order` works out from those counts which rows a lane has at a
step. So there is no cursor to save, resuming costs the same at any step, and a host reads only the windows of its own
lanes. A host's rows for a few steps, which are built together, are a lot. Each lot goes through four stages:

1. One thread at a time looks up which windows it needs, some lots ahead.
2. Other threads read those windows, cut them into examples and place those in rows.
3. tf.data's threads copy the tokens into the lot's rows, in a compiled loop.
4. Ops in tf.data's graph mask them.

Only the first holds the GIL for long. Without `parallel`, the reader's own thread does it all, and masks with NumPy.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from bertjax.data.corpus import indexes
from bertjax.data.sampling import masking, masking_graph, order, packing
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.order import Epochs, Mixture
from bertjax.data.sampling.packing import Places, Rows
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.recipe import PlacedText, RowRecipe
from bertjax.data.sampling.windows import Totals, WindowCounts, Windows
from bertjax.errors import UserError
from bertjax.system import files, workers
from bertjax.system.runtime import tensorflow
from bertjax.text.tokenizer import Tokenizer

_FEWEST_LANE_ROWS = 8
_MOST_LANES = 256
_LOT_TOKENS = 1 << 18
_TOKENS_AT_ONCE = 1 << 24  # In the lots that are being built, and in those whose text a bucket has been asked for.
_FEWEST_FETCHED_AT_ONCE = 16  # Windows.
_SMALL_SOURCE_TOKENS = 1 << 21  # Such a source stays in memory, since its epochs may be only a few steps long.
_MASK_KEYS = "mask_keys"  # An array [rows, 1] that a lot has until it is masked.

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Yield:
    """What an average row holds."""

    examples: float
    fill: float  # The share of its columns that are not padding.
    true_pairs: float  # The share of examples whose second span really follows the first.


@dataclasses.dataclass(frozen=True)
class SourceUse:
    """What some steps take from one source."""

    epochs: float
    tokens: float  # Of its text in the batches, with the random second spans.
    truncated: float  # The share of its text that an epoch drops, because pairs come out too long.


class _Pending:
    """A window's rows, which are prepared on one of `threads`, or else by whoever first calls `get`."""

    def __init__(self, prepare: Callable[[], PlacedText], threads: concurrent.futures.Executor | None):
        self.get: Callable[[], PlacedText] = threads.submit(prepare).result if threads else functools.cache(prepare)


class _Copy(NamedTuple):
    """Consecutive rows of a window, and where they go in a lot."""

    window: _Pending
    first: int
    destinations: np.ndarray


class _Lot(NamedTuple):
    steps: range
    copies: list[_Copy]


class Pipeline:
    def __init__(
        self,
        parts: Parts,
        tokenizer: Tokenizer,
        recipe: RowRecipe,
        batch_size: int,
        seed: Sequence[int],
        weights: Sequence[float] = (),
        index_folders: Sequence[files.Path] = (),
    ):
        """Counts the rows, or reads the counts from `index_folders`. Every host must make one.

        `weights` gives each source's share of the tokens. Without them, all sources go through their epochs together.
        """
        self._is_remote = parts.is_remote
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._batch_size = batch_size
        self._seed = tuple(seed)
        self._lanes = _lane_count(batch_size)
        self._lane_rows = batch_size // self._lanes

        sources = range(len(parts.sources))
        self._windows = [Windows(parts, source, recipe, tokenizer.template) for source in sources]
        self._counts = [windows.counts(index_folders) for windows in self._windows]
        self._epochs = [Epochs(self._counts[source].rows, self._lanes, (*seed, source)) for source in sources]
        row_shares = _row_shares(self._counts, weights)
        self._mixture = Mixture(row_shares, self._lanes)
        self.per_row = _average_row(self._counts, row_shares, recipe.length)

    def use(self, steps: int) -> list[SourceUse]:
        """What the first `steps` steps take from each source."""
        places = steps * self._lane_rows
        rows: collections.Counter[int] = collections.Counter()
        for lane in range(self._lanes):
            rows.update({turns.source: turns.earlier for turns in self._mixture.turns(lane, places, places)})
        uses = []
        for source, counts in enumerate(self._counts):
            use = SourceUse(epochs=0.0, tokens=0.0, truncated=0.0)
            if rows[source]:
                use = SourceUse(
                    epochs=self._epochs[source].done_after(rows[source]),
                    tokens=rows[source] * counts.totals.tokens / int(counts.rows.sum()),
                    truncated=counts.totals.truncated / counts.totals.consumed,
                )
            uses.append(use)
        return uses

    def batches(
        self, start: int, stop: int, rows: np.ndarray, parallel: bool = True, threads: int | None = None
    ) -> Iterator[Rows]:
        """The given rows of the global batch, for the steps from `start` to `stop`, counted from the phase's start.

        `threads` is by default the number of cores. It changes no batch.
        """
        recipe = self._recipe
        lanes, lane_of_row = np.unique(rows // self._lane_rows, return_inverse=True)
        rows_among_lanes = lane_of_row * self._lane_rows + rows % self._lane_rows
        step_tokens = len(lanes) * self._lane_rows * recipe.length
        lot_steps = max(_LOT_TOKENS // step_tokens, 1)
        lot_starts = range(start, stop, lot_steps)
        most_lots_at_once = max(_TOKENS_AT_ONCE // (lot_steps * step_tokens), 2)
        threads = min(threads or workers.cores(), most_lots_at_once)

        readers, lots_ahead = None, 0
        if self._is_remote:
            readers = concurrent.futures.ThreadPoolExecutor(max(threads, _FEWEST_FETCHED_AT_ONCE))
            lots_ahead = most_lots_at_once
        elif parallel:
            readers = concurrent.futures.ThreadPoolExecutor(threads)
            lots_ahead = threads
        step_ranges = (range(first, min(first + lot_steps, stop)) for first in lot_starts)
        lots = Dispenser(self._lots(lanes.tolist(), step_ranges, readers), lots_ahead)

        def build(index: int) -> Rows:
            return self._unmasked(lots.take(index), rows, rows_among_lanes)

        shapes = packing.shapes(recipe.length, recipe.per_row) | {_MASK_KEYS: (1, np.int64)}
        if not recipe.masking:
            shapes = recipe.shapes()
        elif recipe.masking.fall:
            shapes[masking.RATES] = (1, np.int32)
        try:
            finish = self._masker(in_graph=parallel)
            for lot in prefetched(build, len(lot_starts), shapes, threads if parallel else 0, threads, finish):
                for first in range(0, len(lot["input_ids"]), len(rows)):
                    yield {name: array[first : first + len(rows)] for name, array in lot.items()}
        finally:
            if readers:
                readers.shutdown(wait=False, cancel_futures=True)

    def _lots(
        self, lanes: Sequence[int], step_ranges: Iterator[range], readers: concurrent.futures.Executor | None
    ) -> Iterator[_Lot]:
        """What to copy for each range of steps. The windows that it takes begin to be read at once."""
        read = [
            functools.cache(windows.read) if windows.tokens <= _SMALL_SOURCE_TOKENS else windows.read
            for windows in self._windows
        ]
        # A window stays in memory while a lot needs it, or while it is the last that a lane took from its source.
        in_memory: weakref.WeakValueDictionary[tuple[int, int, int], _Pending] = weakref.WeakValueDictionary()
        last_taken: dict[tuple[int, int], _Pending] = {}

        def take(lane: int, source: int, epoch: int, window: int) -> _Pending:
            pending = in_memory.get((source, epoch, window))
            if pending is None:
                pending = _Pending(functools.partial(self._prepare, read[source], source, epoch, window), readers)
                in_memory[source, epoch, window] = pending
            last_taken[lane, source] = pending
            return pending

        for steps in step_ranges:
            # A lot's rows go by step, and then by lane.
            lot_rows = np.arange(len(steps) * len(lanes) * self._lane_rows).reshape(len(steps), len(lanes), -1)
            rows_by_lane = lot_rows.transpose(1, 0, 2).reshape(len(lanes), -1)
            copies = []
            for lane, its_rows in zip(lanes, rows_by_lane, strict=True):
                for turns in self._mixture.turns(lane, steps.start * self._lane_rows, steps.stop * self._lane_rows):
                    destinations = its_rows[turns.places]
                    last_turn = turns.earlier + len(destinations)
                    for found in self._epochs[turns.source].locate(lane, turns.earlier, last_turn):
                        window = take(lane, turns.source, found.epoch, found.window)
                        count = found.stop - found.first
                        copies.append(_Copy(window, found.first, destinations[:count]))
                        destinations = destinations[count:]
            yield _Lot(steps, copies)

    def _prepare(self, read: Callable[[int], Documents], source: int, epoch: int, window: int) -> PlacedText:
        """A window's rows as they are in one epoch, shuffled."""
        seed = (*self._seed, source, epoch, window)
        drawing = self._epochs[source].drawing(epoch, window)
        tokens, placed = self._windows[source].draw(read(window), window, drawing, truncation_seed=seed)
        if len(placed.table) != self._counts[source].rows[window, drawing]:
            raise UserError(
                f"The token store's index does not match its text. Delete the folder '{indexes.FOLDER}' in the store, "
                "and in the workdir if it has one, and run the same command again."
            )
        shuffled_table = placed.table[order.permutation(len(placed.table), seed)]
        return PlacedText(tokens, Places(placed.excerpts, shuffled_table))

    def _unmasked(self, lot: _Lot, rows: np.ndarray, rows_among_lanes: np.ndarray) -> Rows:
        """A lot's rows, with a random key for each one's masks. A recipe without masks gets its finished rows."""
        recipe, template = self._recipe, self._tokenizer.template
        count = sum(len(copy.destinations) for copy in lot.copies)
        built = packing.blank(count, recipe.length, recipe.per_row, self._tokenizer.pad_id)
        for copy in lot.copies:
            tokens, placed = copy.window.get()
            packing.write(built, copy.destinations, tokens, placed, copy.first, template)

        whole_lanes = np.arange(count).reshape(len(lot.steps), -1)
        wanted = whole_lanes[:, rows_among_lanes]
        if not np.array_equal(wanted, whole_lanes):
            built = {name: array[wanted.ravel()] for name, array in built.items()}

        if not recipe.masking:
            built = masking.next_tokens(built)
            return {name: built[name] for name in recipe.shapes()}
        row_numbers = np.array(lot.steps)[:, None] * self._batch_size + rows  # Counted through all the batches.
        keys = order.random_bits(row_numbers.reshape(-1, 1), (*self._seed, "masks"))
        if recipe.masking.fall:
            built[masking.RATES] = recipe.masking.rates_at(np.repeat(lot.steps, len(rows)))[:, None]
        return built | {_MASK_KEYS: keys.view(np.int64)}

    def _masker(self, in_graph: bool) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
        """What finishes the rows of `_unmasked`."""
        recipe, tokenizer = self._recipe, self._tokenizer
        settings = recipe.masking
        if settings is None:
            return None
        graph_masker = masking_graph.masker(settings, tokenizer, recipe.length, recipe.per_row) if in_graph else None

        def finish(lot: dict[str, Any]) -> dict[str, Any]:
            rows = {name: array for name, array in lot.items() if name != _MASK_KEYS}
            keys = lot[_MASK_KEYS][:, 0]
            if graph_masker:
                rows = graph_masker(rows, keys)
            else:
                rows = masking.mask_with_keys(rows, settings, tokenizer, keys)
            return {name: rows[name] for name in recipe.shapes()}

        return finish


def prefetched(
    build: Callable[[int], Rows],
    count: int,
    shapes: dict[str, tuple[int, type]],
    ahead: int,
    threads: int = 1,
    finish: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Iterator[Rows]:
    """build(0), build(1), ... from tf.data's threads, `ahead` of the reader. With 0 it is a plain loop.

    Either way, an exception from `build` reaches the reader as itself, after the results before it.
    More threads help only while `build` does not hold the GIL. `finish` is applied to each result: in the graph, where
    it gets tensors and runs on as many threads; and in the plain loop, where it gets arrays.
    """
    if not ahead:
        built = map(build, range(count))
        return map(finish, built) if finish else built
    tf = tensorflow()
    failures: dict[int, BaseException] = {}

    def build_arrays(index: np.ndarray) -> list[np.ndarray]:
        try:
            rows = build(int(index))
            return [rows[name] for name in shapes]
        except BaseException as error:  # tf.data would log it, and raise an error of its own in its place.
            failures[int(index)] = error
            return [np.zeros((1, width), dtype) for width, dtype in shapes.values()]

    def build_tensors(index: Any) -> dict[str, Any]:
        tensors = tf.numpy_function(build_arrays, [index], [dtype for _, dtype in shapes.values()])
        for tensor, (width, _) in zip(tensors, shapes.values(), strict=True):
            tensor.set_shape([None, width])
        return dict(zip(shapes, tensors, strict=True))

    def read(results: Iterable[Rows]) -> Iterator[Rows]:
        for index, rows in enumerate(results):
            if index in failures:
                raise failures.pop(index)
            yield rows

    # AutoGraph would spend a second rewriting Python that needs none of it.
    as_written = tf.autograph.experimental.do_not_convert
    dataset = tf.data.Dataset.range(count).map(as_written(build_tensors), num_parallel_calls=threads)
    if finish:
        dataset = dataset.map(as_written(finish), num_parallel_calls=threads)
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1  # The threads have work of their own, so no op is split among them.
    return read(dataset.prefetch(ahead).with_options(options).as_numpy_iterator())


class Dispenser(Generic[T]):
    """Hands an iterator's items to threads that ask for them by index, each once and in roughly their order."""

    def __init__(self, items: Iterable[T], ahead: int):
        """The iterator is kept `ahead` items beyond the last that was asked for."""
        self._items = iter(items)
        self._ahead = ahead
        self._waiting: dict[int, T] = {}
        self._drawn = 0
        self._lock = threading.Lock()

    def take(self, index: int) -> T:
        with self._lock:
            while self._drawn <= index + self._ahead:
                item = next(self._items, None)
                if item is None:
                    break
                self._waiting[self._drawn] = item
                self._drawn += 1
            return self._waiting.pop(index)


def _lane_count(batch_size: int) -> int:
    """Returns as many lanes as share the batch evenly, within the limits."""
    most = min(max(batch_size // _FEWEST_LANE_ROWS, 1), _MOST_LANES)
    return max(count for count in range(1, most + 1) if batch_size % count == 0)


def _row_shares(sources: Sequence[WindowCounts], weights: Sequence[float]) -> list[float]:
    """Returns each source's share of the rows. Emptier rows need a larger share for the same weight."""
    if not any(counts.totals.tokens for counts in sources):
        raise UserError("The corpus is too small: no text is left for training after the hold-out.")
    if weights and not any(weight and counts.totals.tokens for weight, counts in zip(weights, sources, strict=True)):
        raise UserError("data.weights gives no weight to any source that has text left after the hold-out.")
    amounts = []
    for source, counts in enumerate(sources):
        rows = int(counts.rows.sum())
        if not rows:
            amounts.append(0.0)
        elif weights:
            amounts.append(weights[source] / max(weights) * rows / counts.totals.tokens)
        else:
            _, drawings = counts.rows.shape
            amounts.append(rows / drawings)
    return [amount / sum(amounts) for amount in amounts]


def _average_row(sources: Sequence[WindowCounts], row_shares: Sequence[float], length: int) -> Yield:
    sums = np.zeros(len(Totals._fields))
    for counts, share in zip(sources, row_shares, strict=True):
        if share:
            sums += share * np.array(counts.totals) / counts.rows.sum()
    row = dict(zip(Totals._fields, sums.tolist(), strict=True))
    return Yield(examples=row["examples"], fill=row["columns"] / length, true_pairs=row["true_pairs"] / row["examples"])
