"""The user's Hugging Face token. It reaches a worker on ssh's standard input, and stays in memory there."""

import os
import re
from pathlib import Path

from gcloud import LaunchError, say


def find() -> str | None:
    """Returns the token that huggingface_hub would use on this machine. An empty HF_TOKEN means none."""
    if "HF_TOKEN" in os.environ:
        source, token = "HF_TOKEN", os.environ["HF_TOKEN"].strip()
    else:
        source = str(_login_file())
        try:
            token = _login_file().read_text(errors="replace").strip()
        except OSError:
            return None
    if not token:
        return None
    if not re.fullmatch("[!-~]+", token):
        raise LaunchError(f"{source} does not hold a Hugging Face token. Correct it, or set HF_TOKEN= to send none.")
    say(f"The workers will get your Hugging Face token, from {source}. Set HF_TOKEN= to send none.")
    return token


def _login_file() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    return Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
