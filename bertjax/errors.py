"""The ways a command can end, and the exit code of each."""

import errno
import re
from collections.abc import Sequence

EXIT_FAILED = 1
EXIT_RETRY = 75  # EX_TEMPFAIL in sysexits.h


class UserError(ValueError):
    """Something the user can fix. Commands print the message alone and exit with `EXIT_FAILED`."""


class NewerFormat(UserError):
    """A file that a later release wrote. It is not damaged, so nothing may go on without it."""


class Diverged(UserError):
    """Training stopped because its loss blew up or was not finite."""

    def __init__(self, reason: str, advice: str):
        super().__init__(f"{reason}, so training stopped. {advice}")
        self.reason = reason


class Retry(BaseException):
    """The run stopped through no fault of its own, and the same command will resume it.

    Like KeyboardInterrupt, it may come from a signal handler, so `except Exception` must not catch it.
    """

    def __init__(self, message: str, agreed: bool = False):
        super().__init__(message)
        self.agreed = agreed  # Whether all hosts are stopping together.


class Outage(Retry):
    """A bucket or a server kept failing in a way that passes. It says nothing about what is stored there."""


def describe(error: BaseException) -> str:
    """An error's message for the user. That of a full disk names the file and the way out."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        target = error.filename or "the output"
        return f"Could not write {target}: {error.strerror}. Free some space there, then run the same command again."
    return str(error)


def printable(value: object) -> str:
    """A user's text for one line of a message or file: line breaks, tabs and escape codes are spelled out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda found: repr(found.group())[1:-1], str(value))


def some(items: Sequence[object], limit: int = 10, separator: str = ", ") -> str:
    """The first items of a list, for a message."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*map(printable, items[:limit]), *rest])
