"""The ways a command can end, and the exit code of each."""

EXIT_FAILED = 1
EXIT_RETRY = 75  # EX_TEMPFAIL in sysexits.h


class UserError(ValueError):
    """Something the user can fix. Commands print the message alone and exit with `EXIT_FAILED`."""


class Retry(Exception):
    """The run stopped through no fault of its own, and the same command will resume it."""
