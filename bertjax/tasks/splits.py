"""Reads all of a task's splits and checks them, before any model is loaded.

A run that was given no dev set holds out a tenth of its training set, the same for every seed.

Cases that would give each other away, such as the sentences of one document, form a *group*, which stays on one side.
Otherwise the dev score would partly measure what the model has memorised. Each class gets its own tenth.

For cross-validation the training set is dealt into *folds* in the same way, and nothing is held out.
"""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from bertjax.data.labelled import labels as labelling
from bertjax.data.labelled import sources
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Grouping, Task, Text

SMALL_OVERLAP = 0.02  # Up to this share of a split may repeat another without a warning, as in several of GLUE's.

T = TypeVar("T")
HELD_OUT = 0.1
FOLDS = 3  # Each more costs most of a run.
TRUSTED = 200  # A dev set of this size can choose between models. Its accuracy is still uncertain by 5 points or so.
FEW_LABELS = round(TRUSTED / HELD_OUT)
_LEAST_TO_SHARE = 4  # A class with this many examples gives one to the dev set.
_LARGEST_SHARE = 1 / 3  # Of the cases. Groups that would hold out more are too coarse.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Splits:
    cases: dict[str, list[Any]]  # "train", "dev", and any others. In each, all have labels or none has.
    labels: tuple[str, ...]
    # By split, the indices of the cases that repeat a training example.
    repeats: Mapping[str, Collection[int]] = dataclasses.field(default_factory=dict, compare=False)
    scores_repeats: bool = dataclasses.field(default=False, compare=False)  # They are predicted in any case.
    folds: tuple[int, ...] = ()  # That of each training case, if the run is cross-validated.
    is_made_up: bool = False  # Whether dev's queries were made from a corpus.

    @property
    def dev_is_train(self) -> bool:
        """Whether the dev scores are those of the training set, each case by a model that never saw it."""
        return self.cases["dev"] is self.cases["train"]

    @property
    def evaluated(self) -> list[str]:
        """The splits that get predictions, dev first."""
        return ["dev", *(split for split in self.cases if split not in ("train", "dev"))]

    def has_labels(self, split: str) -> bool:
        """Whether it has any labelled case to score."""
        return self.cases[split][0].label is not None and bool(self.scored(split, self.cases[split]))

    def unscored(self, split: str) -> Collection[int]:
        return () if self.scores_repeats else self.repeats.get(split, ())

    def scored(self, split: str, values: Sequence[T]) -> list[T]:
        """Returns those of a split's values, one for each case, that count in its scores."""
        left_out = self.unscored(split)
        return [value for index, value in enumerate(values) if index not in left_out]

    def score(self, task: Task, split: str, found: Sequence[Prediction]) -> dict[str, float]:
        """Returns the scores of one prediction for each case of a split."""
        return task.score(self.scored(split, self.cases[split]), self.scored(split, found), self.labels)

    def fingerprint(self, *splits: str) -> str:
        """Returns a hash of these splits' contents, wherever the files are and however they are written."""
        digest = hashlib.sha256(json.dumps(self.labels).encode())
        for split in splits:
            for case in self.cases[split]:
                content = case[: case._fields.index("where")]
                digest.update(json.dumps(content).encode())
        return digest.hexdigest()[:16]


def read(
    task: Task,
    data: ReadOptions,
    begun_with: Collection[str | None] = (),
    score_overlap: bool = False,
    folds: int | None = 0,
) -> Splits:
    """Reads and checks a task's splits.

    `begun_with` has the fingerprints that a workdir stored, so that a run keeps the splits that it began with.
    Examples that repeat a training example are left out of the scores, unless `score_overlap`.
    `folds` is the number for cross-validation. None means some only if the labels are too few for a dev set.
    """
    found = sources.find(data, has_begun=bool(begun_with))
    cases = {split: read_one(task, source, data, split) for split, source in found.items()}
    labels = _checked_labels(task, cases, data)
    if dealt := _folds(task, cases, folds):
        return _with_overlap(task, Splits({"dev": cases["train"]} | cases, labels, folds=dealt), score_overlap)
    splits, how = Splits(cases, labels), ""
    if "dev" not in found:
        parts, how = hold_out_dev(task, cases["train"])
        splits = Splits(cases | parts, labels)
    began_otherwise = begun_with and splits.fingerprint("train", "dev") not in begun_with
    if began_otherwise and (earlier := _as_begun(Splits(cases, labels), begun_with)):
        splits, how = earlier, "This run keeps those that it began with."
        score_overlap = True  # As those releases did.
    if "dev" not in found:
        log.info("There is no dev set, so %d training examples are held out as one. %s", len(splits.cases["dev"]), how)
    return _with_overlap(task, splits, score_overlap)


def beside(
    task: Task, made: Mapping[str, list[Any]], found: Mapping[str, TableSource], data: ReadOptions, score_overlap: bool
) -> Splits:
    """Returns the splits that a run has `made` itself, with those that it has `found` in files."""
    cases = {**made, **{split: read_one(task, source, data, split) for split, source in found.items()}}
    return _with_overlap(task, Splits(cases, _checked_labels(task, cases, data)), score_overlap)


def read_one(task: Task, source: TableSource, data: ReadOptions, split: str = "dev") -> list[Any]:
    """One file's cases, checked. All have labels; or, unless `split` is "train" or "dev", none has."""
    cases = _with_checked_classes(task.read(source, data), data)
    if not cases:
        raise UserError(f"{source} has no examples.")
    bare = [case for case in cases if case.label is None]
    if len(bare) == len(cases) and split in ("train", "dev"):
        message = f"{source} has no labels, which the {split} set needs."
        if task.has_label_column:
            message += f" No value was found under {data.label!r}; name the column with --config.data.label=NAME."
        raise UserError(message)
    has_labels = len(bare) < len(cases)
    if bare and has_labels:
        cases = _without_unlabelled(cases, bare, task, data)
    log.info("%s: %s examples%s, from %s.", split, f"{len(cases):,}", "" if has_labels else " without labels", source)
    return cases


def _checked_labels(task: Task, splits: Mapping[str, Sequence[Any]], data: ReadOptions) -> tuple[str, ...]:
    """Returns the task's labels. Refuses a text whose class is not among them."""
    labels = task.find_labels(splits, data)
    if isinstance(labels, str):
        raise UserError(
            f"{type(task).__name__}.find_labels must return a tuple of names, and returned the string {labels!r}. "
            'Split it, as in tuple(data.labels.split(",")).'
        )
    known = set(labels)
    for cases in splits.values():
        for case in cases:
            if len(known) > 1 and isinstance(case, Text) and isinstance(case.label, str) and case.label not in known:
                raise UserError(f"{case.where}, has the label {case.label!r}, which is not one of {some(labels)}.")
    return tuple(labels)


def hold_out_dev(task: Task, cases: Sequence[Any]) -> tuple[dict[str, list[Any]], str]:
    """The "train" and "dev" sets, and a sentence that says what was kept together.

    It takes the first of the task's groupings that leaves a dev set of a useful size.
    """
    if len(cases) < 2:
        raise UserError("There is one training example and no dev set. Add more, or name one in data.dev.")
    classes = [task.classes_of(case) for case in cases]
    wanted = max(round(HELD_OUT * len(cases)), 1)
    too_coarse: list[Grouping] = []
    for grouping in task.groupings(cases):
        groups = _groups(map(grouping.keys, cases))
        held = _choose(groups, classes, wanted, grouping.least)
        has_enough_groups = len({groups[index] for index in held}) >= grouping.least
        if has_enough_groups and wanted / 2 <= len(held) <= max(_LARGEST_SHARE * len(cases), wanted):
            return _parted(cases, held), _describe(grouping, too_coarse)
        too_coarse.append(grouping)

    copies = Grouping("copies of an example", lambda case: [task.split_key(case)])
    groups = _groups(map(copies.keys, cases))
    if len(set(groups)) < 2:
        raise UserError(
            "All the training examples have the same text or context, so none can be held out as a dev set. "
            "Add others, or name a dev set in data.dev."
        )
    # If each group is the last of some class, one class has to do without training examples.
    held = _choose(groups, classes, wanted) or _choose(groups, [()] * len(cases), wanted)
    return _parted(cases, held), _describe(copies, too_coarse)


def deal(task: Task, cases: Sequence[Any], count: int) -> tuple[int, ...]:
    """Returns each case's fold. Each class is spread over the folds, and a group stays in one.

    With fewer groups than `count` there are fewer folds.
    """
    by_grouping = (_groups(map(grouping.keys, cases)) for grouping in task.groupings(cases))
    fine_enough = (groups for groups in by_grouping if 2 * count * max(np.bincount(groups)) <= len(cases))
    groups = next(fine_enough, None) or _groups([task.split_key(case)] for case in cases)
    sizes, classes = collections.Counter(groups), [sorted(task.classes_of(case)) for case in cases]
    filled, fold_of = [0] * count, {}
    for index in sorted(np.random.RandomState(0).permutation(len(cases)).tolist(), key=classes.__getitem__):
        if groups[index] not in fold_of:
            fold = fold_of[groups[index]] = filled.index(min(filled))
            filled[fold] += sizes[groups[index]]
    return tuple(fold_of[group] for group in groups)


def _folds(task: Task, cases: Mapping[str, Sequence[Any]], count: int | None) -> tuple[int, ...]:
    has_few = len(cases["train"]) < FEW_LABELS and len(cases.get("dev", ())) < TRUSTED
    wanted = FOLDS * has_few if count is None else count
    dealt = deal(task, cases["train"], min(wanted, len(cases["train"]))) if wanted else ()
    if len(set(dealt)) == wanted:
        return dealt
    if count:
        raise UserError(f"folds={count} is more than the {len(set(dealt))} different training example(s).")
    return ()


def earlier_splits(cases: Sequence[Any]) -> Iterator[dict[str, list[Any]]]:
    """The splits that earlier releases may have made of these cases. A run's fingerprint says which it began with."""

    def plain(text: object) -> str:
        return " ".join(str(text).casefold().split())

    fields = cases[0]._fields
    all_keys: list[Iterable[Hashable]] = [
        range(len(cases)),
        (tuple(map(plain, case[: fields.index("label")])) for case in cases),
    ]
    if "context" in fields:
        all_keys.append(case.context for case in cases)
    if "text_pair" in fields:
        all_keys.append((plain(case.text), case.text_pair) for case in cases)
    wanted = max(round(HELD_OUT * len(cases)), 1)
    for keys in all_keys:
        yield _parted(cases, _choose(_groups([key] for key in keys), [()] * len(cases), wanted))


def _with_checked_classes(cases: list[Any], data: ReadOptions) -> list[Any]:
    """What only a whole file shows of its classes: whether -1 is one, and whether its cells hold several."""
    classes = dict.fromkeys(case.label for case in cases if isinstance(case.label, str))
    known = names(data.labels)
    if not known and (combined := labelling.combination(classes)):
        where = next(case.where for case in cases if case.label == combined)
        raise UserError(
            f"{where}, has the label {combined!r}, which looks like several labels. To give a text more than one, set "
            "--config.task.multi_label=True. If it is one class, list every class in data.labels."
        )
    marks = labelling.no_label_marks(classes, known)
    if not marks:
        return cases
    return [case._replace(label=None) if case.label in marks else case for case in cases]


def _without_unlabelled(cases: list[Any], bare: list[Any], task: Task, data: ReadOptions) -> list[Any]:
    counts = f"{len(bare):,} of {len(cases):,} examples"
    if data.skip_unlabelled:
        log.warning("Skipped %s, which have no label. The first is %s.", counts, bare[0].where)
        return [case for case in cases if case.label is not None]
    message = (
        f"{bare[0].where}, has no label ({counts} have none). Label or remove them, move them to a test file of "
        "their own, or skip them with --config.data.skip_unlabelled=True."
    )
    if task.has_label_column:
        message += (
            " NA, #N/A, NaN, - and a stray -1 count as no label; if one is a class, list every class in data.labels."
        )
    raise UserError(message)


def _as_begun(whole: Splits, begun_with: Collection[str | None]) -> Splits | None:
    """The splits as an earlier release made them, if a run began so.

    The first release also left out a column called text_pair unless `data.text_pair` named it. Both it and the
    second read any line break in a cell of a CSV file as a line feed.
    """
    with_line_feeds = {split: list(map(_with_line_feeds, cases)) for split, cases in whole.cases.items()}
    for cases in (whole.cases, _without_pairs(whole.cases), with_line_feeds, _without_pairs(with_line_feeds)):
        for parts in [{}] if "dev" in cases else earlier_splits(cases["train"]):
            earlier = Splits(cases | parts, whole.labels)
            if earlier.fingerprint("train", "dev") in begun_with:
                log.info("An earlier release read or split this run's data in another way, and the run goes on so.")
                return earlier
    return None


def _with_line_feeds(value: Any) -> Any:
    """Returns a case, or one of its fields, with line feeds for its line ends."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if not isinstance(value, tuple):
        return value
    parts = map(_with_line_feeds, value)
    return value._make(parts) if hasattr(value, "_make") else tuple(parts)


def _without_pairs(splits: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if "text_pair" not in splits["train"][0]._fields:
        return splits
    return {split: [case._replace(text_pair=None) for case in cases] for split, cases in splits.items()}


def _with_overlap(task: Task, splits: Splits, score_overlap: bool) -> Splits:
    """Finds and reports the examples of each labelled split that an earlier split has too."""
    keys = {split: [task.split_key(case) for case in cases] for split, cases in splits.cases.items()}
    repeats = {}
    others = [split for split in splits.evaluated if splits.cases[split] is not splits.cases["train"]]
    for earlier, later in itertools.combinations(["train", *filter(splits.has_labels, others)], 2):
        seen, cases = set(keys[earlier]), splits.cases[later]
        shared = [index for index, key in enumerate(keys[later]) if key in seen]
        if not shared or earlier not in ("train", "dev"):
            continue
        is_much = len(shared) > SMALL_OVERLAP * len(cases)
        consequence = ", so their scores are likely to be too high" if is_much else ""
        if earlier == "train":
            repeats[later] = frozenset(shared)
        if earlier == "train" and not score_overlap:
            consequence = ", and are left out of the scores"
        if later == "dev" and len(shared) == len(cases) and not score_overlap:
            raise UserError(
                "Every dev example has a text that is also in the training set, so nothing is left to score. Give only "
                "the training file, and a dev set is held out of it. To score what the model has memorised, set "
                "--config.task.score_overlap=True."
            )
        log.log(
            logging.WARNING if is_much else logging.INFO,
            "%s of %s %s examples have a text that is also in the %s set%s. The first is %s.",
            *(f"{len(shared):,}", f"{len(cases):,}", later, earlier, consequence, cases[shared[0]].where),
        )
    return dataclasses.replace(splits, repeats=repeats, scores_repeats=score_overlap)


def _groups(keys_by_case: Iterable[Iterable[Hashable]]) -> list[int]:
    """Returns each case's group. Cases that share a key are in one, directly or through other cases."""
    from scipy import sparse

    first_with: dict[Hashable, int] = {}
    edges = []
    for index, keys in enumerate(keys_by_case):
        edges += [(index, index), *((index, first_with.setdefault(key, index)) for key in keys)]
    count = edges[-1][0] + 1
    graph = sparse.coo_array((np.ones(len(edges)), np.array(edges).T), shape=(count, count))
    _, groups = sparse.csgraph.connected_components(graph, directed=False)
    return groups.tolist()


def _choose(groups: Sequence[int], classes: Sequence[Collection[str]], wanted: int, least: int = 1) -> set[int]:
    """The indices of about `wanted` cases, in at least `least` whole groups.

    Each class takes its share first, from the rarest up. No class loses its last training example.
    """
    sizes = collections.Counter(groups)
    in_group: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for group, own in zip(groups, classes, strict=True):
        in_group[group].update(own)
    totals = collections.Counter(name for own in classes for name in own)
    order = list(dict.fromkeys(groups[index] for index in np.random.default_rng(0).permutation(len(groups)).tolist()))
    with_class = collections.defaultdict(list)
    for group in order:
        for name in in_group[group]:
            with_class[name].append(group)

    shares = {name: max(round(HELD_OUT * total), 1) for name, total in totals.items() if total >= _LEAST_TO_SHARE}
    # One text with very many copies must not become most of the dev set.
    most = max(2 * wanted, len(shares), sum(sorted(sizes.values())[:least]))
    held: set[int] = set()
    held_classes: collections.Counter[str] = collections.Counter()
    count = 0

    def offer(group: int) -> None:
        nonlocal count
        takes_a_last = any(held_classes[name] + own == totals[name] for name, own in in_group[group].items())
        if group not in held and count + sizes[group] <= most and len(held) < len(sizes) - 1 and not takes_a_last:
            held.add(group)
            held_classes.update(in_group[group])
            count += sizes[group]

    for name in sorted(shares, key=lambda name: (totals[name], name)):
        for group in with_class[name]:
            if held_classes[name] >= shares[name]:
                break
            offer(group)
    for group in order:
        if count >= wanted and len(held) >= least:
            break
        offer(group)
    return {index for index, group in enumerate(groups) if group in held}


def _parted(cases: Sequence[Any], held: Collection[int]) -> dict[str, list[Any]]:
    return {
        "train": [case for index, case in enumerate(cases) if index not in held],
        "dev": [case for index, case in enumerate(cases) if index in held],
    }


def _describe(used: Grouping, too_coarse: Sequence[Grouping]) -> str:
    sentence = f"The {used.members} stay on one side"
    if too_coarse:
        sentence += f", but the {too_coarse[0].members} cannot, since they form too few groups"
    return sentence + "."
