"""What a fine-tuning run leaves in its workdir, for itself and for the commands that look at it afterwards."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bertjax import tasks
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError, printable
from bertjax.finetuning.settings import TRIALS, TaskSpec
from bertjax.system import files
from bertjax.tasks import splits
from bertjax.tasks.outcomes import Outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search import corpus
from bertjax.tasks.search.pair_files import Pair
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import Task, TaskSettings, from_fields
from bertjax.training import stored
from bertjax.training.stored import BEFORE_THE_KEY_EXISTED
from bertjax.training.workdir import CONFIG

RESULTS = "results.json"
BASELINES = "baselines"  # Its entry beside the splits, if the task has any.
SUBMISSION = "submission"
PREDICTED = "predicted.json"  # The fingerprint of each split that the outputs are of.
VERDICT = "verdict.json"  # The run beside its baselines: with `baselines`, and for search.
SUSPECTS = "suspect_labels.jsonl"
MADE_UP = "made_up-{}.json"  # The splits that a run made from a corpus, by the fingerprint `corpus`.

Results = dict[str, dict[str, float]]  # Metrics by split.
Baselines = dict[str, Results]  # The same for each simpler method.
_MNLI_FILES = {"test": "MNLI-m", "test_mismatched": "MNLI-mm", "diagnostic": "AX"}
# A hash of each example that a run trained on, so that `evaluate` knows them in any file. It stays in the workdir: in a
# model's folder it would let anyone test whether a text was in the training set.
TRAINED_ON = "trained_on.txt"


@dataclasses.dataclass(frozen=True)
class Outputs:
    folder: files.Path
    spec: TaskSpec
    data: Splits

    def names(self) -> list[str]:
        """Returns the names of all the files, from `folder`, in the order in which they are written."""
        return [*(name for split in self.data.evaluated for name in self._names_of(split)), RESULTS, PREDICTED]

    def write(
        self,
        predictions: Mapping[str, Sequence[Prediction]],
        results: Results,
        baselines: Baselines,
        others: Mapping[str, str],
    ) -> None:
        """`others` has the contents of more files, by name."""
        files.write_json(self.folder / PREDICTED, {})  # Until the end, the files are of no one version of the data.
        task = self.spec.task
        for split, found in predictions.items():
            for name in task.prediction_files(split, self.spec.settings):
                files.write_text(self.folder / name, task.file_text(name, self.data.cases[split], found))
            if name_for_glue := self._submission_name(split):
                files.write_text(self.folder / name_for_glue, _submission(found))
        for name, text in others.items():
            files.write_text(self.folder / name, text)
        write_trained_on(self.folder, task, self.data.cases["train"])
        files.write_json(self.folder / RESULTS, {**results, BASELINES: baselines} if baselines else results)
        self.write_fingerprints()

    def write_fingerprints(self) -> None:
        files.write_json(self.folder / PREDICTED, self._fingerprints())

    @property
    def has_fingerprints(self) -> bool:
        """The first release kept none. Its outputs are trusted if each has as many entries as its split."""
        return (self.folder / PREDICTED).exists()

    def fault(self) -> str:
        """Why the outputs must be made again, or "" if they need not be."""
        try:
            if self.has_fingerprints and files.read_json(self.folder / PREDICTED) != self._fingerprints():
                return "its predictions are not of the present data"
            if self.spec.baselines:
                files.read_json(self.folder / VERDICT)
            results = files.read_json(self.folder / RESULTS)
            scored = set(filter(self.data.has_labels, self.data.evaluated))
            if not isinstance(results, dict) or results.keys() - {BASELINES} != scored:
                return f"{RESULTS} does not have the present splits"
            for split in self.data.evaluated:
                for name in self._names_of(split):
                    if _count_entries(self.folder / name) != len(self.data.cases[split]):
                        return f"{name} does not have an entry for each example"
        except UserError as missing_or_damaged:
            return str(missing_or_damaged).rstrip(".")
        return ""

    def _names_of(self, split: str) -> list[str]:
        names = self.spec.task.prediction_files(split, self.spec.settings)
        name_for_glue = self._submission_name(split)
        return [*names, name_for_glue] if name_for_glue else names

    def _submission_name(self, split: str) -> str | None:
        """The file that GLUE's server wants for this split, if it wants one."""
        glue = self.spec.glue
        stem = (_MNLI_FILES if glue == "MNLI" else {"test": glue}).get(split)
        return f"{SUBMISSION}/{stem}.tsv" if stem else None

    def _fingerprints(self) -> dict[str, str]:
        return {split: self.data.fingerprint(split) for split in self.data.evaluated}


def read_results(folder: files.Path) -> tuple[Results, Baselines]:
    """Returns a finished run's scores, and those of its baselines."""
    results = files.read_json(folder / RESULTS)
    baselines = results.pop(BASELINES, {})
    return results, baselines


def digest(task: Task, case: Any) -> str:
    return hashlib.sha256(ascii(task.split_key(case)).encode()).hexdigest()[:16]


def write_trained_on(folder: files.Path, task: Task, cases: Iterable[Any]) -> None:
    digests = sorted({digest(task, case) for case in cases})
    files.write_text(folder / TRAINED_ON, "".join(f"{line}\n" for line in digests))


def read_trained_on(folder: files.Path) -> set[str] | None:
    """Returns the hashes of a run's training examples, or None if it is unfinished or did not store them."""
    file = folder / TRAINED_ON
    return {line for _, line in files.read_lines(file)} if file.exists() else None


@dataclasses.dataclass(frozen=True)
class RecordedRun:
    path: files.Path
    config: Mapping[str, Any]  # Its config.json. That of an earlier release lacks the newer keys.

    @classmethod
    def of_model(cls, model: str) -> "RecordedRun | None":
        """The run that made a MODEL, if that is a fine-tuning workdir, one of its steps, or its model/ folder."""
        path, _ = stored.parse_step_name(model)
        for folder in (path, path.parent) if path.name == "model" else (path,):
            config = files.read_json(folder / CONFIG) if folder.is_dir() and (folder / CONFIG).exists() else None
            if isinstance(config, dict) and "fingerprints" in config and "task" in config:
                return cls(folder, config)
        return None

    @property
    def settings(self) -> TaskSettings:
        settings_class = tasks.find(self.config["task"]["kind"]).settings_class
        return from_fields(settings_class, self.config["task"], max_length=self.config["max_length"])

    @property
    def task(self) -> Task:
        return tasks.find(self.config["task"]["kind"]).variant(self.settings)

    @property
    def data(self) -> ReadOptions:
        earlier = {key.removeprefix("data."): value for key, value in BEFORE_THE_KEY_EXISTED.items()}
        return from_fields(ReadOptions, earlier | self.config["data"])

    def splits(self, moved_to: str | None = None) -> Splits:
        """Its data, read again. Refuses data that is not what the run was trained and scored on."""
        data = dataclasses.replace(self.data, path=moved_to or self.data.path)
        fingerprints = self.config["fingerprints"].values()
        score_overlap = self.config["task"].get("score_overlap", BEFORE_THE_KEY_EXISTED["task.score_overlap"])
        if digest := self.config["fingerprints"].get("corpus"):
            found = self._made_up_splits(digest, data, score_overlap)
        else:
            found = splits.read(self.task, data, fingerprints, score_overlap, self.config.get("folds", 0))
        if found.fingerprint("train", "dev") not in fingerprints:
            raise UserError(f"{data.path} no longer holds the training and dev examples that {self.path} had.")
        return found

    def _made_up_splits(self, digest: str, data: ReadOptions, score_overlap: bool) -> Splits:
        workdir = self.path.parent.parent if self.path.parent.name == TRIALS else self.path
        file = workdir / MADE_UP.format(digest)
        made = {
            split: [Pair(query, positive, tuple(negatives), where) for query, positive, negatives, where in listed]
            for split, listed in files.read_json(file).items()
        }
        found = corpus.find(data)
        read = splits.beside(self.task, made, found.splits if found else {}, data, score_overlap)
        return dataclasses.replace(read, is_made_up="dev" in made)

    def dev_outcomes(self, data: Splits) -> tuple[list[Any], Outcomes]:
        """Returns the scored dev cases, and how the stored predictions did on them. A workdir keeps no labels."""
        cases, texts = data.cases["dev"], {}
        for name in self.task.prediction_files("dev", self.settings):
            with files.open_bytes(self.path / name) as stream:
                texts[name] = stream.read().decode(errors="replace")
        try:
            found = self.task.from_files(cases, texts)
            if len(found) != len(cases):
                raise ValueError(f"{len(found)} predictions for {len(cases)} examples")
            scored = data.scored("dev", cases)
            return scored, self.task.compare(scored, data.scored("dev", found), data.labels)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"Its dev predictions are damaged ({error}); `finetune` writes them again.") from error

    def training_digests(self) -> set[str] | None:
        """Returns the `trained_on.digest` of each training example, or None if they cannot be known from here."""
        if (stored := read_trained_on(self.path)) is not None:
            return stored
        try:
            return {digest(self.task, case) for case in self.splits().cases["train"]}
        except UserError:
            return None


def _submission(predictions: Sequence[Prediction]) -> str:
    lines = ["index\tprediction\n"]
    for index, prediction in enumerate(predictions):
        # The server refuses a similarity outside 0 to 5.
        value = prediction["label"] if "label" in prediction else f"{min(max(prediction['score'], 0), 5):.3f}"
        lines.append(f"{index}\t{printable(value)}\n")  # A tab or line break in a label would make a new cell.
    return "".join(lines)


def _count_entries(file: files.Path) -> int:
    if files.suffix(file) == ".json":
        return len(files.read_json(file))
    lines = sum(1 for _ in files.read_lines(file))
    has_header = files.suffix(file) == ".tsv"
    return lines - 1 if has_header else lines
