"""Tells bertjax's workdirs and token stores from other folders, so that they are never read as text."""

import re
from collections.abc import Iterable

from bertjax.system import files

MARKER = ".bertjax"

# The first release wrote no marker, so its folders are known by what is in them.
_OWN_ENTRY = re.compile(rf"{re.escape(MARKER)}|starts\.jsonl|(tokens|records)-[0-9a-f]{{16}}-.+|vocab-[0-9a-f]{{16}}")
_OWN_PAIRS = ({"corpus.json", "store"}, {"config.json", "blueprint"}, {"config.json", "trials"})


def mark(folder: files.Path) -> None:
    if not (folder / MARKER).exists():
        files.write_text(folder / MARKER, "This folder is a workdir or a token store, and no corpus includes it.\n")


def is_own(entries: Iterable[files.Path]) -> bool:
    """Whether these are the contents of a workdir or a store."""
    names = {entry.name for entry in entries}
    return any(map(_OWN_ENTRY.fullmatch, names)) or any(pair <= names for pair in _OWN_PAIRS)
