"""Models by name, or by NAME@REVISION, through the Hugging Face cache."""

import http
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.errors import Outage, UserError
from bertjax.system import files
from bertjax.training import stored

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_DEFAULT_WORKDIRS = "runs"
_HIDDEN = (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN)
_FILE_ENDINGS = (".txt", ".json", ".ckpt", ".index", ".safetensors")
# The client uses httpx or requests, depending on its release, so their errors are known by the names of their classes.
_LOST_CONNECTION = {
    "ConnectionError",
    "TimeoutError",
    "NetworkError",
    "TimeoutException",
    "RemoteProtocolError",
    "Timeout",
    "ChunkedEncodingError",
}


class NotFetched(UserError):
    """A name that is no local path, and that Hugging Face did not supply."""


class Unreachable(NotFetched):
    """Hugging Face was out of reach, failing or too busy, so the same request may work later."""


def is_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None and not model.endswith(_FILE_ENDINGS)


def repository(name: str) -> str:
    """Returns a name without its revision."""
    return name.partition("@")[0]


def fetch(name: str, patterns: Sequence[str], beside: files.Path | None = None) -> files.Path:
    """Returns the local folder that holds those of the model's files which match.

    `beside` is what an earlier call returned. The files are then of the same commit.
    """
    try:
        return _download(name, patterns, commit=_commit_of(beside) if beside else None)
    except Unreachable as error:
        if stored.commits_of_this_run() is None:
            raise
        raise Outage(f"{str(error).rstrip('.')}.") from error  # A run is worth starting again.


def fetch_with_extras(name: str, patterns: Sequence[str], extras: Sequence[str]) -> files.Path:
    """`fetch`, for which a cache that lacks only files of `extras` will still do when there is no connection."""
    try:
        return fetch(name, [*patterns, *extras])
    except (NotFetched, Outage) as error:
        if not any(type(cause).__name__ == "IncompleteSnapshotError" for cause in _causes(error)):
            raise
    return fetch(name, patterns)


def _download(name: str, patterns: Sequence[str], commit: str | None) -> files.Path:
    kept = stored.commits_of_this_run()
    _, _, asked = name.partition("@")
    revision = commit or (kept or {}).get(name) or asked or None
    if revision is None:
        _refuse_a_missing_path(name)

    import huggingface_hub
    from huggingface_hub.utils import tqdm

    class QuietWhenQuick(tqdm):
        def __init__(self, *args: Any, **kwargs: Any):
            super().__init__(*args, **kwargs | {"delay": 2})

    try:
        revision = _commit_that_is_served(repository(name), revision)
        snapshot = huggingface_hub.snapshot_download(
            repository(name), revision=revision, allow_patterns=list(patterns), tqdm_class=QuietWhenQuick
        )
    except Exception as error:  # The client's errors and its HTTP library's share no narrower base.
        raise _explained(error, name) from error
    folder = files.path(snapshot)
    if kept is not None and (fetched := _commit_of(folder)):
        kept[name] = fetched
    return folder


def _commit_that_is_served(name: str, revision: str | None) -> str | None:
    """Returns the commit whose config.json the server gives for a revision, or the revision if there is no such file.

    transformers goes by that commit too. A caching mirror's description of the model may name one that it lacks.
    """
    import huggingface_hub

    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    except huggingface_hub.errors.EntryNotFoundError:
        return revision
    return _commit_of(files.path(config).parent)


def _commit_of(snapshot: files.Path) -> str | None:
    """The cache names each folder after its commit."""
    return snapshot.name if _COMMIT.fullmatch(snapshot.name) else None


def _refuse_a_missing_path(name: str) -> None:
    """A mistyped runs/x must not be sent to Hugging Face, where anyone may have a model of that name."""
    owner, slash, _ = name.partition("/")
    if slash and (owner == _DEFAULT_WORKDIRS or os.path.isdir(owner)):
        raise UserError(
            f"{name} does not exist in {os.getcwd()}. If you mean the Hugging Face model of that name, and not a path "
            f"in {owner}/, write {name}@main."
        )


def _explained(error: Exception, name: str) -> NotFetched:
    reason, _, _ = str(error).strip().partition("\n")
    message = f"{name} is no file or folder here, and Hugging Face did not supply it: {reason}"
    if _may_pass(error):
        return Unreachable(message)
    if any(_status(cause) in _HIDDEN for cause in _causes(error)):
        return NotFetched(
            f"{message.rstrip('.')}. Check its spelling. For a gated or private model, get access on its page, and set "
            "HF_TOKEN to a token of that account."
        )
    return NotFetched(message)


def _may_pass(error: BaseException) -> bool:
    """Whether a failure was a lost connection, a time-out, a server's error or a rate limit."""
    for cause in _causes(error):
        classes = {base.__name__ for base in type(cause).__mro__}
        if "OfflineModeIsEnabled" in classes:  # A ConnectionError, but one that the user asked for.
            return False
        if classes & _LOST_CONNECTION:
            return True
        if (status := _status(cause)) is not None:
            return status == http.HTTPStatus.TOO_MANY_REQUESTS or status >= http.HTTPStatus.INTERNAL_SERVER_ERROR
    return False


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it. The client reports most failures as a file that is missing from its cache."""
    while error is not None:
        yield error
        error = error.__cause__
