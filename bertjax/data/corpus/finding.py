"""The files that a corpus's name stands for: a file, a folder or a pattern, on a disk or in a bucket."""

import functools
import glob
import logging
import os
import re
from collections.abc import Iterator

from fsspec.utils import glob_translate

from bertjax.data.corpus import own_folders
from bertjax.errors import UserError
from bertjax.system import files

MAX_DEPTH = 32

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "_success")
_WILDCARD = re.compile(r"[*?\[]")

log = logging.getLogger(__name__)


def files_of(name: str) -> list[files.Path]:
    """In order, without hidden files, and without the workdirs and token stores that lie among them."""
    path = files.path(name)
    is_pattern = _WILDCARD.search(name) and (files.is_remote(name) or not path.exists())
    if is_pattern:
        found = _matches(os.fspath(path))
    else:
        found = [path] if path.exists() else []
    if not found:
        raise UserError(f"The corpus {name} does not exist{' or matches nothing' if is_pattern else ''}.")
    return sorted({file for match in found for file in _walk(match, depth=1 if is_pattern else 0)}, key=str)


def _matches(pattern: str) -> list[files.Path]:
    fixed_start, _ = _WILDCARD.split(pattern, maxsplit=1)
    root_name = os.path.dirname(fixed_start)
    root = files.path(root_name or ".")
    if not files.is_remote(pattern):
        matches = [files.path(match) for match in glob.glob(pattern, recursive=True)]
    elif "**" in pattern:  # etils refuses these.
        wanted = re.compile(glob_translate(pattern))
        matches = [file for file in _walk(root) if wanted.match(str(file))] if root.is_dir() else []
    else:
        matches = list(root.glob(pattern.removeprefix(f"{root_name}/")))

    @functools.cache
    def is_in_own_folder(folder: files.Path) -> bool:
        if folder == root:
            return False
        return is_in_own_folder(folder.parent) or _is_own(folder, list(folder.iterdir()))

    return [match for match in matches if match == root or not (_is_hidden(match) or is_in_own_folder(match.parent))]


def _walk(path: files.Path, depth: int = 0) -> Iterator[files.Path]:
    """The user named the path at depth 0, so that one is refused where another would be passed over."""
    if not path.is_dir():
        yield path
        return
    if depth > MAX_DEPTH:
        raise UserError(
            f"{path} is over the limit of {MAX_DEPTH} folders deep. Does a link lead back to its own folder?"
        )
    children = list(path.iterdir())
    if depth == 0 and own_folders.is_own(children):
        raise UserError(f"The corpus {path} is a workdir or a token store. Name the folder that holds the text.")
    if not _is_own(path, children):
        for child in children:
            if not _is_hidden(child):
                yield from _walk(child, depth + 1)


def _is_own(folder: files.Path, children: list[files.Path]) -> bool:
    if is_own := own_folders.is_own(children):
        log.info("%s is a workdir or a token store, so it is no part of the corpus.", folder)
    return is_own


def _is_hidden(path: files.Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name.lower() in _SYSTEM_FILES
