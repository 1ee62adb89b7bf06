"""Models by name, through the Hugging Face cache."""

import http
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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


def fetch(name: str, patterns: Sequence[str]) -> files.Path:
    """The local folder that holds those of the model's files which match."""
    import huggingface_hub
    from huggingface_hub.utils import tqdm

    class QuietWhenQuick(tqdm):
        def __init__(self, *args: Any, **kwargs: Any):
            super().__init__(*args, **kwargs | {"delay": 2})

    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=QuietWhenQuick)
    except Exception as error:  # The client's errors and its HTTP library's share no narrower base.
        reason, _, _ = str(error).strip().partition("\n")
        failure = Unreachable if _may_pass(error) else NotFetched
        raise failure(f"{name} is no file or folder here, and Hugging Face did not supply it: {reason}") from error
    return files.path(folder)


def fetch_with_extras(name: str, patterns: Sequence[str], extras: Sequence[str]) -> files.Path:
    """`fetch`, for which a cache that lacks only files of `extras` will still do when there is no connection."""
    try:
        return fetch(name, [*patterns, *extras])
    except NotFetched as error:
        if type(error.__cause__).__name__ != "IncompleteSnapshotError":
            raise
    return fetch(name, patterns)


def _may_pass(error: BaseException) -> bool:
    """Whether a failure was a lost connection, a time-out, a server's error or a rate limit."""
    for cause in _causes(error):
        classes = {base.__name__ for base in type(cause).__mro__}
        if "OfflineModeIsEnabled" in classes:  # A ConnectionError, but one that the user asked for.
            return False
        if classes & _LOST_CONNECTION:
            return True
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        if status is not None:
            return status == http.HTTPStatus.TOO_MANY_REQUESTS or status >= http.HTTPStatus.INTERNAL_SERVER_ERROR
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it. The client reports most failures as a file that is missing from its cache."""
    while error is not None:
        yield error
        error = error.__cause__
