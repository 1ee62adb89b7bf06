"""Models by name, through the Hugging Face cache."""

import re
from collections.abc import Sequence

from bertjax import files
from bertjax.errors import UserError

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".txt", ".json", ".ckpt", ".index", ".safetensors")


def is_name(model: str) -> bool:
    return _NAME.fullmatch(model) is not None and not model.endswith(_FILE_ENDINGS)


def fetch(name: str, patterns: Sequence[str]) -> files.Path:
    """The local folder that holds those of the model's files which match."""
    import huggingface_hub

    try:
        return files.path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The client's errors and its HTTP library's share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no file or folder here, and Hugging Face did not supply it: {reason}") from error
