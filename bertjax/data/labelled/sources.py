"""Where a task's splits are: files in a folder, or a TFDS data set."""

import dataclasses
import logging
import re
from collections.abc import Sequence

from bertjax.data.labelled import task_datasets
from bertjax.errors import UserError, some
from bertjax.system import files

_SPLIT_NAMES = {
    "train": re.compile("train(ing)?"),
    "dev": re.compile("dev|val(id(ation)?)?|testa"),
    "test": re.compile("testb?"),
}
_NOT_DATA = (".md", ".py", ".zip", ".tar", ".tgz", ".pdf")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Data:
    """The `data.*` keys of fine-tuning. A key that names a column may list several names, of which one is used."""

    path: str = ""  # A folder, one training file, or tfds:NAME[@DATA_DIR].
    train: str = ""  # Files in that folder, or TFDS splits. Empty finds them by name.
    dev: str = ""
    test: str = ""
    prefer: str = ""  # Of several names that could be one split, take the one that contains this.
    extra: str = ""  # More files to score or predict, if they exist. Each is reported under its own name.
    encoding: str = "utf-8"
    text: str = "text"
    text_pair: str = ""
    choices: str = "choices,endings,choice,ending"  # A list in JSON, or numbered columns: ending0, ending1, ...
    label: str = "label"
    labels: str = ""  # The classes in order. Empty takes them from the training set.
    columns: str = ""  # The layout of a file that has no header.
    decimal_comma: bool = False  # Only needed when every score could be read either way, as 1,250 can.
    skip_bad_rows: bool = False  # Skip rows with too many or too few cells, with a warning, instead of stopping.


@dataclasses.dataclass(frozen=True)
class Source:
    location: str  # A file, or tfds:NAME.
    tfds_split: str = ""

    def __str__(self) -> str:
        return f"{self.location} ({self.tfds_split})" if self.tfds_split else self.location


def names(value: str) -> list[str]:
    """The entries of a comma-separated config value."""
    return [name.strip() for name in value.split(",") if name.strip()]


def find(data: Data) -> dict[str, Source]:
    """The sources of "train", of "dev" and "test" if there are any, and of the extra splits."""
    if not data.path:
        raise UserError("data.path is empty. Give the task's folder with --config.data.path=FOLDER.")
    sources = _in_tfds(data) if data.path.startswith("tfds:") else _in_folder(data)
    if "train" not in sources:
        raise UserError(f"{data.path} has nothing with 'train' in its name. Name it with --config.data.train=FILE.")
    return sources


def _in_folder(data: Data) -> dict[str, Source]:
    folder = files.path(data.path)
    if not folder.exists():
        raise UserError(f"data.path={data.path} does not exist.")
    if folder.is_dir():
        found = [file.name for file in folder.iterdir() if not file.is_dir()]
        found = [name for name in found if not name.startswith((".", "~$")) and files.suffix(name) not in _NOT_DATA]
        chosen = _choose(data, found)
    else:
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
    return {split: Source(str(locate(name))) for split, name in chosen.items()}


def _in_tfds(data: Data) -> dict[str, Source]:
    available = task_datasets.splits(data.path)
    chosen = _choose(data, available)
    for split in (files.path(name).name.split(".")[0] for name in names(data.extra)):
        if (name := split.replace("dev", "validation", 1)) in available:
            chosen[split] = name
    return {split: Source(data.path, name) for split, name in chosen.items()}


def _choose(data: Data, available: Sequence[str]) -> dict[str, str]:
    """Each split's name: the one in the config, else the one that is called so, as in train.tsv or eng.testa."""
    named = {split: getattr(data, split) for split in _SPLIT_NAMES}
    chosen = {}
    for split, pattern in _SPLIT_NAMES.items():
        candidates = [named[split]]
        if not named[split]:
            word = re.compile(f"(?<![a-z])({pattern.pattern})(?![a-z])")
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
