"""Runs gcloud, and reads and writes Cloud Storage through it."""

import json
import re
import subprocess
import sys
from typing import Any

# A connection that was open when the laptop went to sleep may never time out by itself.
TIMEOUT_SECONDS = 900

# Not "a problem refreshing your tokens" or the advice to log in: gcloud also says those when the network is down.
_LOGIN_EXPIRED = re.compile(
    "reauthenticat|invalid_grant|not currently have an active account|not have any valid credentials", re.IGNORECASE
)
_PRECONDITION_FAILED = re.compile("HTTPError 412|pre-?conditions? you specified")
_NOT_FOUND = re.compile("NOT_FOUND|not found|matched no objects")


class LaunchError(Exception):
    """A problem that the user is told about in one message, without a traceback."""


class GcloudError(LaunchError):
    """A gcloud command failed."""


class NotFound(GcloudError):
    """The resource or object does not exist. Any other error says nothing either way."""


class AlreadyExists(GcloudError):
    """A write with --no-clobber met an object."""


class LoginExpired(GcloudError):
    """Nothing will work until the user logs in again."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class News:
    """Says a message unless it was the last one said, so that a loop does not repeat itself."""

    def __init__(self) -> None:
        self._last = ""

    def say(self, message: str) -> None:
        if message != self._last:
            say(message)
        self._last = message


def show(log: bytes) -> None:
    sys.stdout.buffer.write(log)
    sys.stdout.buffer.flush()


def run(command: list[str], stdin: bytes = b"", with_stderr: bool = False) -> bytes:
    """Returns the command's standard output. No local shell ever sees the arguments."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise LaunchError("gcloud is not on PATH. Install the Google Cloud CLI and run `gcloud auth login`.") from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{' '.join(command[:5])} ...` did not answer in {TIMEOUT_SECONDS} seconds.") from None
    if done.returncode == 0:
        return done.stdout + done.stderr if with_stderr else done.stdout
    message = done.stderr.decode(errors="replace").strip() or f"gcloud exited with code {done.returncode}."
    raise _error(message)


def _error(message: str) -> GcloudError:
    if _LOGIN_EXPIRED.search(message):
        cause = message.splitlines()[0]
        return LoginExpired(f"gcloud's login has expired or is missing. Run `gcloud auth login`. ({cause})")
    if _PRECONDITION_FAILED.search(message):
        return AlreadyExists(message)
    if _NOT_FOUND.search(message):
        return NotFound(message)
    return GcloudError(message)


def describe(command: list[str]) -> Any:
    """Returns what a `--format=json` command prints, or None if its subject does not exist."""
    try:
        return json.loads(run(command))
    except NotFound:
        return None
    except ValueError:
        raise GcloudError(f"`{' '.join(command[:5])} ...` did not print JSON.") from None


def write_command(url: str, *flags: str) -> list[str]:
    return ["gcloud", "storage", "cp", "-", url, *flags]


def read_command(url: str, offset: int = 0) -> list[str]:
    return ["gcloud", "storage", "cat", url] + ([f"--range={offset}-"] if offset else [])


def list_command(url: str) -> list[str]:
    return ["gcloud", "storage", "ls", url]


def write(url: str, data: bytes, *flags: str) -> None:
    run(write_command(url, *flags), data)


def read(url: str, offset: int = 0) -> bytes:
    """Returns an object's bytes from `offset` on; none if it does not exist."""
    try:
        return run(read_command(url, offset))
    except NotFound:
        return b""


def matches(pattern: str) -> list[str]:
    """Returns the lines that `gcloud storage ls` prints for a URL or a pattern; none if nothing matches."""
    try:
        listing = run(list_command(pattern))
    except NotFound:
        return []
    return [line for line in listing.decode(errors="replace").splitlines() if line]


def names(folder: str) -> list[str]:
    """Returns the names directly inside a folder; none if it does not exist."""
    found = [url.removeprefix(folder).strip("/") for url in matches(f"{folder}/")]
    return [name for name in found if name]
