"""What bertjax prints while it works: the form of its log, and a line now and then while many rows go by."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

SECONDS = 10.0  # Between lines. Work that takes less says nothing.

T = TypeVar("T")

log = logging.getLogger(__name__)


def log_handler() -> logging.Handler:
    """Returns the handler that prints the log to standard error, as a command does."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    return handler


def logged(values: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    """Yields the values, and logs how many have passed.

    `doing` begins each line, as in "Reading a.csv: 120,000 so far.".
    """
    last_line = time.monotonic()
    first_count, first_time = 0, 0.0  # At the first line. Time before it says little, since it includes compiling.
    for count, value in enumerate(values, 1):
        yield value
        now = time.monotonic()
        if now - last_line < SECONDS:
            continue
        last_line = now
        if total is None:
            log.info("%s: %s so far.", doing, f"{count:,}")
            continue
        done = f"{count:,} of {total:,} ({100 * count // total}%)"
        if first_count:
            seconds_each = (now - first_time) / (count - first_count)
            log.info("%s: %s, about %s left.", doing, done, _duration(seconds_each * (total - count)))
        else:
            log.info("%s: %s.", doing, done)
            first_count, first_time = count, now


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)
