"""What a task provides: its data, head, batches, loss, metrics and results.

A *case* is one entry of a data file, such as a sentence or a question. It is a named tuple with the fields `label`,
which may be None, and `where`, for messages; the fields before `label` are what the model reads. A task turns cases
into *items* to train on, and into one prediction each.

Importing a task does not import JAX, so its loss imports what it needs when it is called.
"""

import abc
import collections
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from bertjax.data.labelled.inputs import PAIR_SEPARATOR, Input, InputColumns
from bertjax.data.tables import NO_PAIR
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError, some
from bertjax.interop.bundle import Bundle, CrossEncoder
from bertjax.interop.task_classes import Scale
from bertjax.model.config import AUTO, Head, HeadOptions
from bertjax.tasks import outcomes
from bertjax.tasks.batches import Batches, BatchPlan, Item
from bertjax.tasks.outcomes import Outcomes, Scores
from bertjax.tasks.predicting import InferenceTask, OpenModel, Prediction, Runnable, UnknownCount, computed, in_chunks
from bertjax.text.examples import Example, lay_out
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums
    from bertjax.training.workdir import Workdir


MIN_LENGTH = 8
_CHARACTERS_PER_TOKEN = 4
_FEW_TRUNCATED = 0.01  # Of the texts. Clean data has that many long ones, so they get no warning.
INITIAL_MODEL = "initial_model"  # The baseline that a trained model must beat, or else that one is exported.
TEACHER = "teacher"  # Its entry among the baselines.
GUESS = "guess"  # The baseline that ignores the text.
RARE = 0.25  # A class is rare if it has less than this share of the commonest one's examples.
# The paper's fine-tuning, for each key that a run can work out instead. See `finetuning/unset_keys.py`.
PAPERS_VALUES = {
    "learning_rate": 2e-5,
    "epochs": 3.0,
    "max_length": 128,
    "class_weights": "",
    "keep_best": False,
    "fit_head": False,
    "folds": 0,
    "calibrate": False,
    "baselines": False,
}

T = TypeVar("T")
Case = TypeVar("Case")

log = logging.getLogger(__name__)


class Grouping(NamedTuple):
    """Which cases an automatic dev set keeps on one side: those that share a key."""

    members: str  # What the log calls the cases of a group, such as "sentences of a document".
    keys: Callable[[Any], Iterable[Hashable]]  # Of a case.
    least: int = 1  # The fewest groups that make a dev set.


class Guess(NamedTuple):
    """The best answer that ignores the text. A model that does not beat it has learned nothing."""

    description: str  # Such as "always answering 'spam'".
    metric: str  # The one to compare by.
    predict: Callable[[Any], Prediction]  # For a case.


class Choice(NamedTuple):
    """A value that a run has worked out for a config key."""

    key: str
    value: Any
    reason: str  # Empty for a value that changes nothing, and is not logged.


class Baseline(NamedTuple):
    """A simpler method that a run is scored beside. Of several with one name, the best on dev is reported."""

    name: str
    predict: Callable[[Sequence[Any]], list[Prediction] | None]  # For a split's cases. None if it cannot answer them.


@dataclasses.dataclass(frozen=True)
class TaskSettings:
    """How text is cut up for a model and how its output is read. Lengths count tokens.

    A task's subclass adds fields, which become `task.*` config keys and are saved with the model.
    """

    max_length: int = 128

    def __post_init__(self) -> None:
        if self.max_length < MIN_LENGTH:
            raise UserError(f"max_length={self.max_length} must be at least {MIN_LENGTH}.")

    @property
    def in_windows(self) -> bool:
        """Whether a long text is read through several windows, in a task that would otherwise truncate it."""
        return False

    @property
    def limit(self) -> str:
        """What a message says that texts are truncated to."""
        return f"max_length={self.max_length}"

    def idle_fields(self) -> dict[str, str]:
        """Returns the fields that do nothing under the other settings, each with the setting that it needs."""
        return {}

    def check_counts(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 1:
                raise UserError(f"task.{name}={getattr(self, name)} must be at least 1.")


@dataclasses.dataclass(frozen=True)
class Start:
    """What a run starts from, for the tasks that take something over from the starting model."""

    model: Bundle  # With the run's own dropout.
    cases: Sequence[Any]  # The training set.
    blueprint: Bundle | None  # What a run that has begun will save, without weights. It outranks `model`'s settings.
    open_model: OpenModel


class Adapted(NamedTuple):
    task: "Task"
    settings: Any
    head: HeadOptions


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a task needs to know of one model, apart from its weights."""

    tokenizer: Tokenizer
    labels: tuple[str, ...]
    settings: Any  # The task's `settings_class`.
    causal: bool = False
    class_weights: tuple[float, ...] = ()  # For the loss: one for each label, or none.
    score_scale: Scale | None = None  # In training, for a regression whose network learns standardised scores.
    odd_to_longer: bool = False  # See `lay_out`. A CrossEncoder cuts its pairs so.
    # The examples that `predict` has laid out ahead, by their texts, so that none is tokenised twice.
    ready: dict[tuple[str, str | None], Example] = dataclasses.field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        least = self.tokenizer.template.overhead(is_pair=True) + 2
        if self.settings.max_length < least:
            raise UserError(
                f"max_length={self.settings.max_length} must be at least {least}, to leave room for text between "
                "this tokenizer's special tokens."
            )

    def room(self, is_pair: bool) -> int:
        """How many pieces of text fit in an example."""
        return self.tokenizer.template.room(self.settings.max_length, is_pair)

    def example(self, text: str, text_pair: str | None = None) -> Example:
        """Returns a text or pair as the model reads it, cut to `max_length`."""
        if (text, text_pair) in self.ready:
            return self.ready[text, text_pair]
        first = self.tokenizer.encode(text).ids
        second = None if text_pair is None else self.tokenizer.encode(text_pair).ids
        return lay_out(self.tokenizer.template, first, second, self.settings.max_length, self.odd_to_longer)


class Predictor(NamedTuple):
    """One model that is ready to run. Several are an ensemble."""

    setup: Setup
    # For each example, [outputs] from a head that pools, or else [tokens, outputs].
    logits: Callable[[Sequence[Example]], list[np.ndarray]]

    def label_order(self, labels: Sequence[str]) -> list[int]:
        """Returns where each of `labels` is among its outputs. An ensemble's members may order them differently."""
        return [self.setup.labels.index(label) for label in labels]


class Task(InferenceTask, Generic[Case]):
    """A subclass has a `kind`, `read`, `items`, `head`, `loss`, `predict` and `metrics`, and `score` or `compare`."""

    kind: str  # Its name in `task.kind` and in a saved model. It is the default of `name` too.
    settings_class: type[TaskSettings] = TaskSettings
    parts: tuple[str, ...] = ("encoder",)
    options: tuple[str, ...] = ("max_length", "ensemble")
    usual_length: int | None = None  # For a model from elsewhere, which does not say what it was trained at.
    usual_rate = 2e-5  # For BERT-Base, if the config sets none.
    usual_epochs = 3.0  # Likewise, for a large training set.
    # The keys that its config leaves for the run to work out. The others of these get the paper's values.
    unset_keys: tuple[str, ...] = tuple(PAPERS_VALUES)
    inherited_keys: tuple[
        str, ...
    ] = ()  # Its settings that are `inherited` or `worked_out`, unless the user sets them.
    has_label_column = True  # Whether `data.label` says where its labels are.
    couples_rows = False  # Whether its loss compares the examples of a batch. See `training.loss.Loss`.

    def variant(self, settings: Any) -> "Task":
        """Returns the task that does the work under these settings, which may change what a label is."""
        return self

    # Data

    @abc.abstractmethod
    def read(self, source: TableSource, data: ReadOptions) -> list[Case]:
        """Returns the cases of one split."""

    def find_labels(self, splits: Mapping[str, Sequence[Case]], data: ReadOptions) -> tuple[str, ...]:
        """Returns the names of the head's outputs, if they have any."""
        return ()

    def split_key(self, case: Any) -> Hashable:
        """Returns what two cases share if one repeats the other. A repeat of a training example is not scored."""
        return tuple(plain(str(text)) for text in case[: case._fields.index("label")])

    def groupings(self, cases: Sequence[Case]) -> Sequence[Grouping]:
        """Returns what an automatic dev set should keep together besides repeats, from the best choice down."""
        return ()

    def classes_of(self, case: Case) -> Collection[str]:
        """Returns the classes that a case shows. An automatic dev set has its share of each."""
        return ()

    def scored_units(self, cases: Sequence[Case]) -> int:
        """Returns how many things a score on these cases counts, which says how far it can be trusted."""
        return len(cases)

    def estimated_items(self, cases: Sequence[Case], max_length: int) -> int:
        """Returns about how many items these cases make, without tokenising them."""
        return len(cases)

    def texts_of(self, case: Any) -> list[str]:
        """Returns all the texts of a case that the model reads."""
        fields = [value for name, value in list(case._asdict().items())[: case._fields.index("label")] if name != "id"]
        texts = (text for value in fields for text in (value if isinstance(value, tuple) else [value]))
        return [text for text in texts if isinstance(text, str)]

    def describe(self, cases: Sequence[Case], labels: Sequence[str]) -> None:
        """Logs what a user should know of the training set, such as its classes."""
        if len(labels) > 1:
            log.info("%d labels: %s.", len(labels), some([repr(label) for label in labels], 30))

    def balanced_weights(self, cases: Sequence[Case], labels: Sequence[str]) -> tuple[float, ...] | None:
        """Returns what `class_weights=balanced` comes to on a training set, or None if the loss takes no weights."""
        return None

    def weights_for_rare_classes(self, cases: Sequence[Case], labels: Sequence[str]) -> tuple[float, ...]:
        """Returns the class weights of a config that sets none. There are none unless a class is rare."""
        return ()

    def score_scale(self, cases: Sequence[Case], labels: Sequence[str]) -> Scale | None:
        """Returns the mean and spread of a training set's scores, if the task is a regression."""
        return None

    # The starting model

    def is_trained_for(self, model: Bundle) -> bool:
        """Whether a starting model does this task already. Its length is then kept, and its score is one to beat."""
        return False

    def inherited(self, model: Bundle) -> dict[str, Any]:
        """Returns the starting model's values for those of `inherited_keys` that it has."""
        return {}

    def worked_out(self, cases: Sequence[Case], model: Bundle, batch_size: int) -> Iterable[Choice]:
        """Returns values that suit a training set, for `unset_keys` or `inherited_keys`. They outrank the usual."""
        return ()

    def rate_factor(self, model: Bundle) -> float | None:
        """Returns what the rate that suits a model's width is multiplied by, or None for `usual_rate` at any width."""
        return None if self.is_trained_for(model) else 1

    def adapted_tokenizer(self, tokenizer: Tokenizer, cases: Sequence[Case]) -> Tokenizer:
        """Returns the starting model's tokenizer as the task trains with it and exports it."""
        return tokenizer

    def adapt(self, start: Start, settings: Any, head: HeadOptions) -> Adapted:
        """Returns the task, settings and head that suit the starting model. The head's pooling is no longer "auto"."""
        config = start.model.config
        if head.pooling == "cls" and config.causal:
            raise UserError("head.pooling=cls would read a token that sees nothing in a left-to-right model. Use last.")
        if head.pooling != AUTO:
            return Adapted(self, settings, head)
        # ModernBERT's recipe never trains the first token to stand for a text.
        both_ways = "mean" if config.pre_norm else "cls"
        return Adapted(self, settings, dataclasses.replace(head, pooling="last" if config.causal else both_ways))

    # Training

    def training_cases(self, start: Start, settings: Any, batch_size: int, workdir: "Workdir") -> Sequence[Case]:
        """Returns the cases to train on, with whatever the task adds, such as mined negatives. All hosts call it."""
        return start.cases

    @abc.abstractmethod
    def items(self, cases: Sequence[Case], setup: Setup) -> list[Item]:
        """Returns what training takes from these cases."""

    def items_in_epoch(self, items: Sequence[Item]) -> int:
        """Returns more than their number, if `items` are only a sample of what `batches` will stream."""
        return len(items)

    def batches(self, items: Sequence[Item], plan: BatchPlan, setup: Setup) -> Batches:
        return Batches(items, plan)

    @abc.abstractmethod
    def head(self, labels: Sequence[str]) -> Head:
        """Returns what goes on top of the encoder."""

    @abc.abstractmethod
    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        """Returns named sums. Training minimises the mean of the one called "loss", and logs the others.

        `logits` are [rows, examples, ...] if the head pools, or else [rows, length, ...]. The batch has the items'
        `labels` and `weights`: [rows, length, ...] for `Tags`, and otherwise [rows, items, ...].
        """

    def loss_has_scale(self, labels: Sequence[str]) -> bool:
        """Whether a large loss means that training has blown up. A squared error is as large as its labels make it."""
        return True

    def saved_facts(self, cases: Sequence[Any], data: ReadOptions) -> dict[str, Any]:
        """Returns what the saved model records of its training set: by default, the columns of its texts."""
        if type(self).parse is not Task.parse or not hasattr(cases[0], "text"):
            return {}
        are_pairs = {getattr(case, "text_pair", None) is not None for case in cases}
        return {
            "takes_pairs": are_pairs.pop() if len(are_pairs) == 1 else None,  # None if it has seen both forms.
            "columns": {"text": data.text, "text_pair": data.text_pair, "label": data.label},
        }

    def card_recipe(self, settings: Any) -> dict[str, Any]:
        """Returns more entries for the recipe on the model's card. None may hold a path."""
        return {}

    def exported(self, bundle: Bundle) -> Bundle:
        """Returns a trained model as it is saved."""
        return bundle

    # Evaluation

    @abc.abstractmethod
    def predict(self, cases: Sequence[Case], predictors: Sequence[Predictor]) -> list[Prediction]:
        """Returns one prediction for each case, in order. Several predictors are an ensemble."""

    @abc.abstractmethod
    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        """Returns the names of the scores that may choose the best trial or step. More is better."""

    def preferred_metric(self, cases: Sequence[Case], labels: Sequence[str]) -> str:
        """Returns the metric that suits a training set, for a config that names none."""
        return self.metrics(labels)[0]

    def score(self, cases: Sequence[Case], found: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
        """Returns the `metrics` of these predictions, and any other scores."""
        return self.compare(cases, found, labels).scores()

    def compare(self, cases: Sequence[Case], found: Sequence[Prediction], labels: Sequence[str]) -> Outcomes:
        """Returns how each case went, from which `evaluate` and `report` take intervals and mistakes."""
        return outcomes.Rescored(cases, found, lambda cases, found: self.score(cases, found, labels))

    def tune(self, cases: Sequence[Case], found: Sequence[Prediction], settings: Any) -> Any:
        """Returns the settings that score best on dev, for `task.tune_threshold`."""
        return settings

    def decide(self, found: list[Prediction], settings: Any) -> list[Prediction]:
        """Returns the predictions again, under tuned settings."""
        return found

    def guess(self, cases: Sequence[Case], labels: Sequence[str]) -> Guess | None:
        """Returns what the training set's labels alone would answer."""
        return None

    def baselines(self, start: Start, settings: Any) -> Iterable[Baseline]:
        return ()

    def review_scores(self, dev: Scores, baselines: Mapping[str, Scores]) -> None:
        """Warns of what a finished run's dev scores show, beside those of its baselines."""

    def prediction_files(self, split: str, settings: Any) -> list[str]:
        """Returns the names of a run's files for one split. Each has a line of JSON, or an entry, for each case."""
        return [f"{split}_predictions.jsonl"]

    def file_text(self, name: str, cases: Sequence[Case], found: Sequence[Prediction]) -> str:
        """Returns the contents of one of the `prediction_files`."""
        return "".join(json.dumps(prediction, default=np.ndarray.tolist) + "\n" for prediction in found)

    def from_files(self, cases: Sequence[Case], texts: Mapping[str, str]) -> list[Prediction]:
        """Returns the predictions again, from the contents of a split's files by name."""
        (text,) = texts.values()
        return [json.loads(line) for line in text.split("\n") if line]

    # The `predict` command

    def columns_for(self, bundle: Bundle) -> InputColumns:
        saved = bundle.task.settings if bundle.task else {}
        if saved.keys().isdisjoint({"columns", "takes_pairs"}):
            return self.input_columns
        columns, takes_pairs = saved.get("columns", {}), saved.get("takes_pairs")
        return InputColumns(
            first_column=columns.get("text", ""),
            second_column=NO_PAIR if takes_pairs is False else columns.get("text_pair", ""),
            splits_lines=takes_pairs is not False,
            needs_pair=bool(takes_pairs),
        )

    def parse(self, given: Input) -> Any:
        return Text(*given.texts())

    def input_texts(self, parsed: Any) -> list[str]:
        """Returns the text or pair that the model reads for a parsed input. Of several, it is the longest."""
        return self.texts_of(parsed)

    def with_options(self, settings: Any, **options: Any) -> Any:
        """Returns a model's settings as `predict`'s options change them. Refuses a bad option."""
        return settings

    def results(self, parsed: Sequence[Any], predictors: Sequence[Predictor], **options: Any) -> list[Prediction]:
        """Returns what `predict` writes for these inputs."""
        return self.predict(parsed, predictors)

    def predictors(self, models: Sequence[Runnable], max_length: int | None = None, **options: Any) -> list[Predictor]:
        """Returns saved models as an ensemble for `predict`."""
        members: list[Predictor] = []
        for number, model in enumerate(models, 1):
            name = f"Model {number}" if len(models) > 1 else "This model"
            members.append(self._predictor(model, name, max_length, options))
            labels, first_labels = members[-1].setup.labels, members[0].setup.labels
            if sorted(labels) != sorted(first_labels):
                raise UserError(
                    f"{name} has the labels {some(labels)}, and model 1 has {some(first_labels)}. "
                    "The models of an ensemble need the same labels."
                )
        return members

    def stream(
        self,
        model: Runnable,
        inputs: Iterable[Input],
        max_length: int | None = None,
        ensemble: Sequence[Runnable] = (),
        **options: Any,
    ) -> Iterator[Prediction]:
        members = self.predictors([model, *ensemble], max_length, **options)
        trained_on_pairs = model.bundle.task.settings.get("takes_pairs") if model.bundle.task else None
        if trained_on_pairs is not None:  # A model from elsewhere does not say.
            inputs = _checking_pairs(inputs, trained_on_pairs)
        task = self.variant(members[0].setup.settings)
        if task.truncates and not members[0].setup.settings.in_windows:
            return _stream_truncated(task, model, inputs, members, options)
        return _stream_whole(task, model, inputs, members, options)

    def _predictor(self, model: Runnable, name: str, max_length: int | None, options: Mapping[str, Any]) -> Predictor:
        bundle, saved = model.bundle, model.bundle.task
        if saved is None or saved.kind != self.kind:
            raise UserError(f"{name} has no {self.kind} head. Fine-tune it first, or leave --task out.")
        scoring = bundle.cross_encoder or CrossEncoder()
        if problem := scoring.unfollowed(len(saved.labels)):
            raise UserError(
                f"{name} is a CrossEncoder with {problem}, which bertjax cannot follow. Run it with "
                "sentence-transformers."
            )
        length = bundle.length_limit(max_length, bundle.own_length or self.usual_length)
        settings = self.with_options(from_fields(self.settings_class, saved.settings, max_length=length), **options)
        setup = Setup(
            bundle.tokenizer, saved.labels, settings, bundle.config.causal, odd_to_longer=bool(bundle.cross_encoder)
        )
        logits = functools.partial(model.network.task_logits, self.head(saved.labels))
        return Predictor(setup, lambda examples: [scoring.activate(values) for values in logits(examples)])


def from_fields(kind: type[T], values: Mapping[str, Any], **overrides: Any) -> T:
    """A dataclass from the entries of `values` that are its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    picked = {name: value for name, value in values.items() if name in names}
    return kind(**(picked | overrides))


def plain(text: str) -> str:
    """A text without the differences of case and spacing that would hide a repeat."""
    return " ".join(text.casefold().split())


def report_truncation(items: Sequence[Item], setup: Setup, advice: str = "") -> None:
    cut = [item for item in items if any(example.dropped for example in item.examples)]
    log_truncation(len(cut), len(items), "training", setup.settings, advice)


def log_truncation(cut: int, total: int, split: str, settings: TaskSettings, advice: str = "") -> None:
    if not cut:
        return
    message = (
        f"{cut:,} of {total:,} {split} texts ({cut / total:.1%}) are truncated to {settings.limit}. {advice}".strip()
    )
    log.log(logging.WARNING if cut > _FEW_TRUNCATED * total else logging.INFO, "%s", message)


class Text(NamedTuple):
    text: str
    text_pair: str | None = None
    label: str | float | tuple[str, ...] | None = None  # A class, a score, or all the labels that apply.
    where: str = ""


def _stream_truncated(
    task: Task, model: Runnable, inputs: Iterable[Input], members: list[Predictor], options: Mapping[str, Any]
) -> Iterator[Prediction]:
    """Answers inputs that are cut to `max_length`. Each is laid out ahead, to size the chunks and report the cuts."""
    setup = members[0].setup
    waiting: collections.deque[Any] = collections.deque()

    def texts_of(parsed: Any) -> tuple[str, str | None]:
        text, *second = task.input_texts(parsed)
        return text, next(iter(second), None)

    def lay_out_ahead(given: Input) -> tuple[str, Example]:
        waiting.append(task.parse(given))
        return given.where, setup.example(*texts_of(waiting[-1]))

    def compute(chunk: list[Example]) -> list[Prediction]:
        parsed = [waiting.popleft() for _ in chunk]
        setup.ready.clear()
        setup.ready.update(zip(map(texts_of, parsed), chunk, strict=True))
        return task.results(parsed, members, **options)

    return computed(model, map(lay_out_ahead, inputs), compute)


def _stream_whole(
    task: Task, model: Runnable, inputs: Iterable[Input], members: list[Predictor], options: Mapping[str, Any]
) -> Iterator[Prediction]:
    """Answers inputs that are read through windows. Their characters size the chunks."""
    setup = members[0].setup
    unknown = UnknownCount(setup.tokenizer)
    members[0] = members[0]._replace(logits=unknown.watching(members[0].logits))

    def estimated_tokens(parsed: Any) -> int:
        characters = sum(map(len, task.input_texts(parsed)))
        return setup.tokenizer.template.overhead(is_pair=False) + characters // _CHARACTERS_PER_TOKEN

    cut = total = 0
    for chunk in in_chunks(map(task.parse, inputs), estimated_tokens, model.chunk_tokens):
        for result in task.results(chunk, members, **options):
            total += 1
            cut += bool(result.get("truncated"))
            yield result
    log_truncation(cut, total, "input", setup.settings)
    unknown.report()


def _checking_pairs(inputs: Iterable[Input], trained_on_pairs: bool) -> Iterator[Input]:
    """Passes the inputs on, with a warning at the first that is not of the form that the model learned from."""
    has_warned = False
    for given in inputs:
        if not has_warned and (len(given.texts()) == 2) != trained_on_pairs:
            has_warned = True
            if trained_on_pairs:
                log.warning(
                    "%s is a single text, and this model was trained on pairs, so its result will mean little. Give "
                    "the second text as text_pair, or after %r on a line of plain text.",
                    *(given.where, PAIR_SEPARATOR),
                )
            else:
                log.warning("%s is a pair of texts, and this model was trained on single ones.", given.where)
        yield given
