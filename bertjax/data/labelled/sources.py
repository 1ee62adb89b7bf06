"""Where a task's splits are: files in a folder, a folder that `datasets` saved, or a TFDS data set."""

import logging
import re
from collections.abc import Collection, Sequence

from bertjax.data.tables import tfds
from bertjax.data.tables.source import ReadOptions, TableSource, is_saved_dataset, names
from bertjax.errors import UserError, some
from bertjax.system import files

_SPLIT_NAMES = {
    "train": re.compile("train(ing)?"),
    "dev": re.compile("dev|val(id(ation)?)?|testa"),
    "test": re.compile("testb?"),
}
_NOT_DATA = (".md", ".py", ".zip", ".tar", ".tgz", ".pdf")

log = logging.getLogger(__name__)


def find(data: ReadOptions, has_begun: bool = False) -> dict[str, TableSource]:
    """The sources of "train", of "dev" and "test" if there are any, and of the extra splits.

    A run that `has_begun` goes on with the files that it began with, even if others beside them look like parts.
    """
    if not data.path:
        raise UserError("data.path is empty. Give the task's folder with --config.data.path=FOLDER.")
    sources = _in_tfds(data) if data.path.startswith("tfds:") else _in_folder(data, () if has_begun else _SPLIT_NAMES)
    if "train" not in sources:
        raise UserError(f"{data.path} has nothing with 'train' in its name. Name it with --config.data.train=FILE.")
    return sources


def has_training_set(data: ReadOptions) -> bool:
    """Whether `data.path` is one file, or a folder with one that is named as the training set."""
    folder = files.path(data.path)
    if not data.path or data.train or (folder.exists() and not _holds_splits(folder)):
        return True
    word = _as_word(_SPLIT_NAMES["train"])
    entries = [entry for entry in folder.iterdir() if not _holds_splits(entry)] if folder.exists() else []
    found = [entry for entry in entries if word.search(entry.name.lower()) and not entry.name.startswith(".")]
    if len(found) > 1:  # A corpus comes in many such files.
        return False
    # Among documents, one may well be called `Staff training.txt`.
    return any(TableSource(str(entry)).format or word.fullmatch(entry.name.lower().split(".")[0]) for entry in found)


def named(data: ReadOptions) -> dict[str, TableSource]:
    """Returns the dev and test sets that their keys name, in `data.path` or from the working directory."""
    given = {split: getattr(data, split) for split in ("dev", "test") if getattr(data, split)}
    if data.path.startswith("tfds:"):
        return {split: TableSource(data.path, name) for split, name in given.items()}
    given |= {files.path(name).name.split(".")[0]: name for name in names(data.extra)}
    inside = {split: files.path(data.path) / name for split, name in given.items()}
    return {split: TableSource(str(file) if file.exists() else given[split]) for split, file in inside.items()}


def single(data: ReadOptions, split: str = "dev") -> TableSource:
    """What `data.path` names if that is one file or one saved dataset, and otherwise this split of it."""
    path = files.path(data.path)
    if data.path.startswith("tfds:"):
        found = _in_tfds(data)
    elif path.exists() and not _holds_splits(path):
        return TableSource(data.path)
    else:
        found = _in_folder(data, [split])
    if split not in found:
        raise UserError(f"{data.path} has nothing with {split!r} in its name. Give the file itself.")
    return found[split]


def _as_word(pattern: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({pattern.pattern})(?![a-z])")


def _holds_splits(path: files.Path) -> bool:
    return path.is_dir() and not is_saved_dataset(path)


def _in_folder(data: ReadOptions, needed_whole: Collection[str]) -> dict[str, TableSource]:
    """Refuses a folder in which another file looks like more of one of the splits that are `needed_whole`."""
    folder = files.path(data.path)
    if not folder.exists():
        raise UserError(f"data.path={data.path} does not exist.")
    if _holds_splits(folder):
        found = [entry.name for entry in folder.iterdir() if not _holds_splits(entry)]
        found = [name for name in found if not name.startswith((".", "~$")) and files.suffix(name) not in _NOT_DATA]
        chosen = _choose(data, found)
        for split in chosen:
            if split in needed_whole and not getattr(data, split):
                _refuse_parts(data, split, chosen[split], [name for name in found if name not in chosen.values()])
    else:
        if data.train and data.train not in (folder.name, data.path):
            raise UserError(f"data.path={data.path} is the training set, and data.train names another. Set only one.")
        if not folder.name:  # The working directory is itself a saved dataset.
            folder = files.absolute(folder)
        chosen = _choose(data, []) | {"train": folder.name}
        folder = folder.parent

    def locate(name: str) -> files.Path:
        """A name may also be a path from the working directory."""
        return folder / name if (folder / name).exists() or not files.path(name).exists() else files.path(name)

    for name in names(data.extra):
        split = files.path(name).name.split(".")[0]
        if split in chosen:
            raise UserError(f"data.extra names {name}, but there is already a split called {split!r}. Rename the file.")
        if locate(name).exists():
            chosen[split] = name
        else:
            log.info("%s does not exist, so there is no %s split.", folder / name, split)
    return {split: TableSource(str(locate(name))) for split, name in chosen.items()}


def _refuse_parts(data: ReadOptions, split: str, name: str, others: Sequence[str]) -> None:
    """Refuses a file such as train_part2.csv beside train.csv, which would be left out."""
    stem, _, _ = name.lower().partition(".")
    for other in sorted(others):
        is_alike = files.suffix(other) == files.suffix(name) and re.match(f"{re.escape(stem)}(?![a-z])", other.lower())
        if not is_alike or other in names(data.extra) or (data.prefer and data.prefer in name):
            continue
        # SWAG comes with its training set in a second layout. Beside the others lie files of ids or of predictions.
        rest, _, _ = other.lower().removeprefix(stem).partition(".")
        is_part = rest != "_full" if split == "train" else bool(re.search(r"\d|part", rest))
        if is_part:
            raise UserError(
                f"{data.path} has {other} beside {name}, and the {split} set is one file. Join them, or choose with "
                f"--config.data.{split}=NAME."
            )
        log.info("%s is not read, since %s is the %s set.", other, name, split)


def _in_tfds(data: ReadOptions) -> dict[str, TableSource]:
    available = list(map(str, tfds.open_builder(data.path).info.splits))
    chosen = _choose(data, available)
    for split in (files.path(name).name.split(".")[0] for name in names(data.extra)):
        if (name := split.replace("dev", "validation", 1)) in available:
            chosen[split] = name
    return {split: TableSource(data.path, name) for split, name in chosen.items()}


def _choose(data: ReadOptions, available: Sequence[str]) -> dict[str, str]:
    """Returns each split's name: the one in the config, or else one such as train.tsv or eng.testa."""
    named = {split: getattr(data, split) for split in _SPLIT_NAMES}
    chosen = {}
    for split, pattern in _SPLIT_NAMES.items():
        candidates = [named[split]]
        if not named[split]:
            word = _as_word(pattern)
            candidates = sorted(name for name in available if word.search(name.lower()) and name not in named.values())
            candidates = [name for name in candidates if data.prefer in name] or candidates
            candidates = [name for name in candidates if pattern.fullmatch(name.lower().split(".")[0])] or candidates
        if len(candidates) > 1:
            raise UserError(
                f"Any of {some(candidates)} in {data.path} could be the {split} set. "
                f"Choose with --config.data.{split}=NAME."
            )
        if candidates:
            chosen[split] = candidates[0]
    return chosen
