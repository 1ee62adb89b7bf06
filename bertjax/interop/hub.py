"""Models by name, through the Hugging Face cache."""

import re
from collections.abc import Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".txt", ".json", ".ckpt", ".index", ".safetensors")


class NotFetched(UserError):
    """A name that is no local path, and that Hugging Face did not supply."""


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
        reason = str(error).strip().partition("\n")[0]
        raise NotFetched(f"{name} is no file or folder here, and Hugging Face did not supply it: {reason}") from error
    return files.path(folder)
