"""The files that a corpus's name stands for: a file, a folder or a pattern, on a disk or in a bucket.

Workdirs and token stores that lie among them are never read as text, and files with the same bytes are found.
"""

import collections
import concurrent.futures
import functools
import glob
import hashlib
import logging
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from fsspec.utils import glob_translate

from bertjax.data.corpus import layouts
from bertjax.data.tables.source import saved_files
from bertjax.errors import UserError, some
from bertjax.system import files

MAX_DEPTH = 32
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "_success")
_COMPANION = re.compile(
    r"(readme|license|licence|citation)(\.md|\.txt|\.cff)?|(dataset_infos?|dataset_dict|state)\.json"
    r"|(.*[._])?(sha256|md5|checksum)s?(ums)?(\.txt)?",
    re.IGNORECASE,
)
_EVALUATION_NAMES = ("validation", "valid", "val", "dev", "eval", "test", "testing")
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_EVALUATION_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_EVALUATION_NAMES)})(?![a-z])")
_ONLY_EVALUATION_SPLIT = re.compile(rf"{_EVALUATION_SPLIT.pattern}([-_\d]|of)*(\..*)?")
_WILDCARD = re.compile(r"[*?\[]")
MARKER = ".bertjax"
# In a folder that `clean` writes: its first file, the documents that it kept, samples of the rest, and its last file.
CLEANING, CLEANED, DROPPED_PAGE, CLEANING_REPORT = ".cleaning.json", "documents", "dropped.html", "report.json"

# The first release wrote no marker, so its folders are known by what is in them.
_OWN_ENTRY = re.compile(rf"{re.escape(MARKER)}|starts\.jsonl|(tokens|records)-[0-9a-f]{{16}}-.+|vocab-[0-9a-f]{{16}}")
_OWN_PAIRS = ({"corpus.json", "store"}, {"config.json", "blueprint"}, {"config.json", "trials"})
_OPENING_BYTES = 1 << 12
_CHUNK_BYTES = 1 << 23
_THREADS = 8

log = logging.getLogger(__name__)


def files_of(name: str, for_scoring: bool = False) -> list[files.Path]:
    """Returns a source's files in order, without hidden files, workdirs and token stores.

    Of a saved DatasetDict they are its training split's, or `for_scoring` those of another split if it has one.
    """
    path = files.path(name)
    is_pattern = _WILDCARD.search(name) and (files.is_remote(name) or not path.exists())
    if is_pattern:
        found = _matches(os.fspath(path))
    else:
        found = [path] if path.exists() else []
    if not found:
        raise UserError(f"The corpus {name} does not exist{' or matches nothing' if is_pattern else ''}.")
    depth = 1 if is_pattern else 0
    return sorted({file for match in found for file in _walk(match, depth, for_scoring)}, key=str)


def companions(found: Sequence[files.Path]) -> set[files.Path]:
    """The files that describe a published data set. Among plain text files, a README is one more of those."""
    about = {file for file in found if _COMPANION.fullmatch(file.name)}
    others = [file for file in found if file not in about]
    is_published = others and all(files.is_compressed(file) or layouts.records_by_name(file) for file in others)
    return about if is_published else set()


def of_evaluation_splits(found: Sequence[files.Path]) -> list[files.Path]:
    """Returns the files that are a test or validation split of the others.

    Such a file has only that word for a name, as in `test-00001.txt`. Or it, or a folder above it, is named like a
    training split beside it, as `wiki.valid.raw` is like `wiki.train.raw`. Or all the others are named as training
    splits. So `The Acid Test.txt` stays in a folder of books.
    """
    shared_depth = len(os.path.commonprefix([file.parent.parts for file in found]))
    names = {file: "/".join(file.parts[shared_depth:]).lower() for file in found}
    training = {file: match for file, name in names.items() if (match := _TRAINING_SPLIT.search(name))}
    evaluation = {file: match for file, name in names.items() if (match := _EVALUATION_SPLIT.search(name))}
    training_prefixes = {match.string[: match.start()] for match in training.values()}
    has_only_splits = bool(training) and len(training.keys() | evaluation.keys()) == len(found)

    def is_a_split(file: files.Path, match: re.Match[str]) -> bool:
        is_like_training = match.string[: match.start()] in training_prefixes
        has_no_other_name = bool(_ONLY_EVALUATION_SPLIT.fullmatch(file.name.lower()))
        return is_like_training or has_no_other_name or (has_only_splits and file not in training)

    splits = [file for file, match in evaluation.items() if is_a_split(file, match)]
    return splits if len(splits) < len(found) else []


def mark_as_own(folder: files.Path) -> None:
    if not (folder / MARKER).exists():
        files.write_text(folder / MARKER, "This folder is a workdir or a token store, and no corpus includes it.\n")


def is_own(entries: Iterable[files.Path]) -> bool:
    """Whether these are the contents of a workdir or a store."""
    names = {entry.name for entry in entries}
    return any(map(_OWN_ENTRY.fullmatch, names)) or any(pair <= names for pair in _OWN_PAIRS)


def originals(sizes: Mapping[files.Path, int]) -> dict[files.Path, files.Path]:
    """Returns, for each file that is a copy, the first file in `sizes` with its content.

    Only files that share their size, or their name but for a compression's ending, are opened. Only those that also
    begin alike are read to the end.
    """
    paths = list(sizes)
    same_size = _sharing(paths, sizes.values())
    same_name = _sharing(paths, map(_uncompressed_name, paths))
    suspects = [path for path in paths if path in same_size or path in same_name]
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        same_opening = _sharing(suspects, threads.map(functools.partial(_digest, whole=False), suspects))
        suspects = [path for path in suspects if path in same_opening]
        digests = list(threads.map(functools.partial(_digest, whole=True), suspects))
    first_with: dict[bytes, files.Path] = {}
    firsts = {path: first_with.setdefault(digest, path) for path, digest in zip(suspects, digests, strict=True)}
    return {path: first for path, first in firsts.items() if path != first}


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


def _walk(path: files.Path, depth: int = 0, for_scoring: bool = False) -> Iterator[files.Path]:
    """The user named the path at depth 0, so that one is refused where another would be passed over."""
    if not path.is_dir():
        yield path
        return
    if depth > MAX_DEPTH:
        raise UserError(
            f"{path} is over the limit of {MAX_DEPTH} folders deep. Does a link lead back to its own folder?"
        )
    children = list(path.iterdir())
    if depth == 0 and is_own(children):
        raise UserError(f"The corpus {path} is a workdir or a token store. Name the folder that holds the text.")
    if not _is_own(path, children):
        for child in _cleaned(path, children) or _saved_data(path, children, for_scoring) or children:
            if not _is_hidden(child):
                yield from _walk(child, depth + 1, for_scoring)


def _cleaned(folder: files.Path, children: list[files.Path]) -> list[files.Path]:
    """Returns the documents of a folder that `clean` wrote, without its report and its page of what it dropped."""
    names = {child.name for child in children}
    if CLEANING in names and CLEANING_REPORT not in names:
        raise UserError(f"`bertjax clean` has not finished {folder}. Run it again, or run its other shares.")
    if not names >= {CLEANED, CLEANING_REPORT, DROPPED_PAGE}:  # A copy of the folder may lack its hidden file.
        return []
    return [child for child in children if child.name not in (CLEANING_REPORT, DROPPED_PAGE)]


def _saved_data(folder: files.Path, children: list[files.Path], for_scoring: bool) -> list[files.Path]:
    """Returns the files of a folder that `datasets` saved: of one split, and without its caches."""
    names = {child.name for child in children}
    try:
        if "dataset_dict.json" in names:
            listed = [_split_to_read(folder, files.read_json(folder / "dataset_dict.json")["splits"], for_scoring)]
        elif {"state.json", "dataset_info.json"} <= names:
            listed = saved_files(folder)
        else:
            return []
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is not as `save_to_disk` leaves a data set. Name its .arrow files.") from error
    if missing := [name for name in listed if name not in names]:
        raise UserError(f"The data set {folder} is incomplete: it lacks {some(missing)}.")
    return [folder / name for name in listed]


def _split_to_read(folder: files.Path, splits: list[str], for_scoring: bool) -> str:
    if len(splits) == 1:
        return splits[0]
    wanted = (*_EVALUATION_NAMES, "train") if for_scoring else ("train",)
    chosen = next((name for name in wanted if name in splits), None)
    if chosen is None:
        raise UserError(f"{folder} has no train split, only {some(splits)}. Name the folder of the one to train on.")
    others = [name for name in splits if name != chosen]
    log.info("Of %s, the %s split is read, and not %s.", folder, chosen, some(others))
    return chosen


def _is_own(folder: files.Path, children: list[files.Path]) -> bool:
    if found := is_own(children):
        log.info("%s is a workdir or a token store, so it is no part of the corpus.", folder)
    return found


def _is_hidden(path: files.Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name.lower() in _SYSTEM_FILES


def _sharing(paths: Sequence[files.Path], traits: Iterable[Hashable]) -> set[files.Path]:
    """Returns the paths whose trait is also another's."""
    trait_of = dict(zip(paths, traits, strict=True))
    counts = collections.Counter(trait_of.values())
    return {path for path, trait in trait_of.items() if counts[trait] > 1}


def _uncompressed_name(path: files.Path) -> str:
    return os.path.splitext(path.name)[0] if files.is_compressed(path) else path.name


def _digest(path: files.Path, whole: bool) -> bytes:
    with files.open_bytes(path) as stream:
        digest = hashlib.sha256(stream.read(_OPENING_BYTES))
        while whole and (chunk := stream.read(_CHUNK_BYTES)):
            digest.update(chunk)
    return digest.digest()
