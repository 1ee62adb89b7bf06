"""What `predict` asks of a task, and how a task answers any number of inputs in bounded memory.

Inputs are read ahead in *chunks* that are large enough to fill the batches.
"""

import abc
import contextlib
import contextvars
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.interop.bundle import Bundle
from bertjax.text.examples import Encoding, Example, lay_out_encodings
from bertjax.text.tokenizer import Tokenizer

T = TypeVar("T")
Prediction = dict[str, Any]  # One line of `predict`'s output.
_READER: contextvars.ContextVar[Callable[[], bool] | None] = contextvars.ContextVar("reader", default=None)

log = logging.getLogger(__name__)


class Runnable(Protocol):
    """What a task uses of a `Model`."""

    chunk_tokens: int

    @property
    def bundle(self) -> Bundle: ...

    @property
    def network(self) -> Any:
        """`inference.runner.Network`, or its twin for an ONNX file. JAX is imported when it is first asked for."""


OpenModel = Callable[[Bundle], Runnable]  # Puts a model on the devices of all hosts.


class PieceScores(NamedTuple):
    """What the masked-LM head gives at n places."""

    probabilities: Any  # [n, count], of the likeliest pieces.
    ids: Any  # [n, count]
    losses: Any  # [n], for the pieces that were given as the right ones.


class InferenceTask(abc.ABC):
    """One value of `predict --task`. `Task` adds what training needs."""

    name = ""
    parts: tuple[str, ...] = ()  # The top-level parameters that it needs.
    options: tuple[str, ...] = ("max_length",)  # The keywords of `stream`.
    input_columns = InputColumns()
    result_columns: Mapping[str, ResultColumn] = {}  # By a result's key. Any other key is a column as it stands.
    truncates = True  # False if it reads a long text whole, through windows.

    def columns_for(self, bundle: Bundle) -> InputColumns:
        """Returns the columns that this model reads, which may be those that it was trained on."""
        return self.input_columns

    def parse(self, given: Input) -> Any:
        """Returns what the task reads of one input. Refuses a bad one, so that a whole file can be checked first."""
        return given.texts()

    @abc.abstractmethod
    def stream(self, model: Runnable, inputs: Iterable[Input], max_length: int | None = None) -> Iterator[Prediction]:
        """Checks the options, which are keywords, and then returns one result for each input, in order."""


def laid_out(
    model: Runnable, inputs: Iterable[Input], max_length: int | None, encode: Callable[[str], Encoding] | None = None
) -> Iterator[tuple[str, Example]]:
    """Yields where each input is, and its text or pair as one example."""
    tokenizer = model.bundle.tokenizer
    for given in inputs:
        texts = [(encode or tokenizer.encode)(text) for text in given.texts()]
        yield given.where, lay_out_encodings(tokenizer.template, texts, max_length)


def computed(
    model: Runnable,
    examples: Iterable[tuple[str, Example]],
    compute: Callable[[list[Example]], Iterable[Prediction]],
    cost: int = 1,
) -> Iterator[Prediction]:
    """Runs `compute` on a chunk of examples at a time, and reports those that were truncated or are unreadable.

    Chunks are `cost` times shorter than usual.
    """
    reader, unknown = ReadAhead(), UnknownCount(model.bundle.tokenizer)
    for chunk in reader.split(_reporting_truncation(examples), lambda one: cost * one.length, model.chunk_tokens):
        unknown.add(chunk)
        with reader.computing():  # The devices are done once there is a first result.
            results = iter(compute(chunk))
            first = next(results)
        for example, result in zip(chunk, itertools.chain([first], results), strict=True):
            yield result | {"truncated": example.dropped} if example.dropped else result
    unknown.report()


def in_chunks(values: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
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


def read_ahead() -> bool:
    """Reads one more input for the call whose chunk this thread is computing. Returns False if there is none to read.

    Whoever waits for the devices calls it, to spend that time on the next chunk.
    """
    read_one = _READER.get()
    with _reading_with(None):  # The inputs may come from another prediction, which must not read them in turn.
        return read_one is not None and read_one()


class ReadAhead:
    """The inputs of one call. Each call has its own, so threads that share a model never read each other's."""

    def __init__(self) -> None:
        self._read_one: Callable[[], bool] = lambda: False

    def read_one(self) -> bool:
        """Returns False once there is nothing more to read ahead."""
        return self._read_one()

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Lets `read_ahead` in this thread read these inputs, while the block lasts."""
        return _reading_with(self.read_one)

    def split(self, values: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
        """The chunks of `split`. A bad input that was read ahead raises its error only when its turn comes."""
        unread = iter(values)
        waiting: list[T] = []
        waiting_size = 0
        failure: Exception | None = None

        def read_one() -> bool:
            nonlocal waiting_size, failure
            if failure or waiting_size >= limit:
                return False
            try:
                waiting.append(next(unread))
            except Exception as error:  # The end of the values too.
                failure = error
                return False
            waiting_size += size(waiting[-1])
            return True

        while True:
            while read_one():
                pass
            if failure and not isinstance(failure, StopIteration):
                raise failure
            if not waiting:
                return
            chunk, waiting, waiting_size = waiting, [], 0
            if limit > 1:  # Otherwise each input gets its answer before the next is typed.
                self._read_one = read_one
            try:
                yield chunk
            finally:
                self._read_one = lambda: False


class UnknownCount:
    """Counts the inputs that a model cannot read, because its vocabulary lacks most of their pieces."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self.unreadable = 0
        self._total = 0

    def add(self, examples: Iterable[Example]) -> None:
        for example in examples:
            self._total += 1
            texts = (example.input_ids[place] for place in example.texts)
            if any(2 * ids.count(self._tokenizer.unk_id) > len(ids) for ids in texts):
                self.unreadable += 1

    def watching(self, compute: Callable[[Sequence[Example]], T]) -> Callable[[Sequence[Example]], T]:
        """Returns `compute`, with each example that it is given counted."""

        def counted(examples: Sequence[Example]) -> T:
            self.add(examples)
            return compute(examples)

        return counted

    def report(self) -> None:
        if self.unreadable:
            log.warning(
                "%d of %d text(s) are mostly %s to this model, so their results mean little. They need a model that "
                "knows their script, such as a multilingual one.",
                *(self.unreadable, self._total, self._tokenizer.pieces[self._tokenizer.unk_id]),
            )


@contextlib.contextmanager
def _reading_with(read_one: Callable[[], bool] | None) -> Iterator[None]:
    token = _READER.set(read_one)
    try:
        yield
    finally:
        _READER.reset(token)


def _reporting_truncation(examples: Iterable[tuple[str, Example]]) -> Iterator[Example]:
    """Passes on the examples of (where, example), with a warning at the first that was cut and a count at the end."""
    cut = total = limit = 0
    for where, example in examples:
        total += 1
        if example.dropped:
            cut, limit = cut + 1, example.length
            if cut == 1:
                log.warning(
                    "%s has %d tokens, and is truncated to max_length=%d.", where, limit + example.dropped, limit
                )
        yield example
    if cut > 1:
        log.warning("%d of %d inputs were truncated to max_length=%d.", cut, total, limit)
