"""Runs gcloud, and reads and writes Cloud Storage through it."""

import json
import re
import subprocess
import sys
from typing import Any

# A connection that was open when the laptop went to sleep may never time out by itself.
TIMEOUT_SECONDS = 900


class LaunchError(Exception):
    """A problem that the user is told about in one message, without a traceback."""


class GcloudError(LaunchError):
    """A gcloud command failed."""


class NotFound(GcloudError):
    """The resource or object does not exist. Any other error says nothing either way."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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
    if re.search("NOT_FOUND|not found|matched no objects", message):
        raise NotFound(message)
    raise GcloudError(message)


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


def names(folder: str) -> list[str]:
    """Returns the names directly inside a folder; none if it does not exist."""
    try:
        lines = run(list_command(folder + "/")).decode(errors="replace").splitlines()
    except NotFound:
        return []
    return [name for line in lines if (name := line.removeprefix(folder).strip("/"))]
