"""Fetches batches on a thread, far enough ahead that a failing input is known while there is still time to save."""

import collections
import concurrent.futures
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bertjax.model.layers import Batch


class Fetched(NamedTuple):
    batch: Batch
    waited: float  # Seconds.
    failure: BaseException | None  # What fetching one of the next `notice` batches raised.


def read_ahead(batches: Iterable[Batch], count: int, notice: int) -> Iterator[Fetched]:
    """Yields `count` batches. A failure comes with the `notice` batches before it, or is raised if there are fewer."""
    source = iter(batches)
    failure = None
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = collections.deque(thread.submit(next, source) for _ in range(min(count, 2 * notice)))
        for index in range(count):
            asked = time.monotonic()
            if index == 0:
                for future in list(coming)[:notice]:
                    future.result()
            if failure is None and len(coming) > notice:
                failure = coming[notice].exception()
            batch = coming.popleft().result()
            if index + len(coming) + 1 < count:
                coming.append(thread.submit(next, source))
            yield Fetched(batch, time.monotonic() - asked, failure)
