"""A tag for each word, read from its first piece, with as much of the document around it as fits.

A case is a sentence with a tag for each word, or a whole text with its entities as offsets. `units.py` cuts both up.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.data.labelled import conll, spans
from bertjax.data.labelled.conll import (
    OUTSIDE,
    Entity,
    Sentence,
    are_word_classes,
    entities,
    entity_tags,
    usual_spellings,
)
from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.labelled.spans import MarkedText
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.row import as_list
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.interop.bundle import Bundle
from bertjax.model.config import Head
from bertjax.system import progress
from bertjax.tasks import linear, outcomes, texts, tf_idf, units
from bertjax.tasks.batches import NO_TAG, Item, Tags
from bertjax.tasks.linear import TeachableTask
from bertjax.tasks.metrics import softmax
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Choice, Grouping, Guess, Predictor, Setup, TaskSettings, plain
from bertjax.tasks.units import Tagged, Units
from bertjax.text import scripts
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums

_WINDOW_FOR_TEXTS = 128  # Tokens.
_CHARACTERS_OF_A_TOKEN = 4
_CHARACTERS_OF_A_TEXT = 40  # See `size`. So the limit comes to about 150,000 words.


@dataclasses.dataclass(frozen=True)
class TaggingSettings(TaskSettings):
    document_context: bool = True  # A sentence is tagged with as much of its document around it as fits.
    unit: str = "words"  # What gets a tag, in a text that does not come split into words.
    joint: bool = False  # Whether a text's tags are chosen together, so that every entity begins with a B-.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unit not in units.UNITS:
            raise UserError(f"task.unit={self.unit!r} is not one of {', '.join(units.UNITS)}.")


class Tagging(TeachableTask[Tagged]):
    kind = "tagging"
    name = "tag"
    settings_class = TaggingSettings
    parts = ("classifier",)
    input_columns = InputColumns(other_first_fields="words,tokens")
    result_columns = {
        "entities": ResultColumn(element={"type": str, "text": str, "start": int, "end": int, "probability": float}),
        "tags": ResultColumn("predicted_tags", str),
    }
    truncates = False
    has_label_column = False
    usual_rate = 5e-5
    usual_epochs = 4.0
    inherited_keys = ("unit", "joint")

    def read(self, source: TableSource, data: ReadOptions) -> list[Tagged]:
        return list(spans.read(source, data) if spans.are_in(source, data) else conll.read(source, data))

    def find_labels(self, splits: Mapping[str, Sequence[Tagged]], data: ReadOptions) -> tuple[str, ...]:
        """O, then B- and I- for each entity type; or the word classes. `data.labels` may list the types or the tags."""
        used = sorted({tag for case in splits["train"] for tag in _tags_used(case)}) or [OUTSIDE]
        tags = names(data.labels) or used
        if not data.labels:  # It refuses types that differ only in their spelling.
            marked = (case for case in splits["train"] if isinstance(case, MarkedText))
            texts.distinct_labels((entity.type, case.where) for case in marked for entity in case.label or ())
        if are_word_classes(used):
            types = list(dict.fromkeys(tags))
            labels = tuple(types)
        else:
            types = list(dict.fromkeys(entity.type for entity in entities(list(usual_spellings(tags).values()))))
            labels = (OUTSIDE, *(f"{prefix}-{kind}" for kind in types for prefix in "BI"))
        if len(labels) < 2:
            raise UserError(
                f"The training set has no entities: every tag is {labels[0]}. If the tags are not the last "
                "column, name theirs with --config.data.tag_column=N, or in a table with data.label."
            )
        origin = "data.labels" if data.labels else "the training set's entity types"
        for case in itertools.chain.from_iterable(splits.values()):
            for index, tag in enumerate(_tags_used(case)):
                if tag not in labels:
                    where = case.where_word(index) if isinstance(case, Sentence) else case.where
                    raise UserError(
                        f"{where}, has the tag {tag!r}, which is not among {origin} ({some(types)}). Correct it, or "
                        "list every type in data.labels."
                    )
        return labels

    def split_key(self, case: Tagged) -> Hashable:
        return (plain(case.text),) if isinstance(case, MarkedText) else super().split_key(case)

    def groupings(self, cases: Sequence[Any]) -> Sequence[Grouping]:
        """A document names the same people again and again. Stock sentences would tie all documents together."""
        if isinstance(cases[0], MarkedText) or len({sentence.document for sentence in cases}) == 1:
            return ()
        return [Grouping("sentences of a document", lambda sentence: [sentence.document])]

    def classes_of(self, case: Tagged) -> set[str]:
        return {entity.type for entity in entities(_tags_used(case))}

    def scored_units(self, cases: Sequence[Tagged]) -> int:
        return sum(tag[:2] != "I-" and tag != OUTSIDE for case in cases for tag in _tags_used(case))

    def estimated_items(self, cases: Sequence[Tagged], max_length: int) -> int:
        window = _CHARACTERS_OF_A_TOKEN * max_length
        return sum(1 + len(case.text) // window if isinstance(case, MarkedText) else 1 for case in cases)

    def size(self, case: Tagged) -> float:
        return sum(map(len, self.texts_of(case))) / _CHARACTERS_OF_A_TEXT

    def adapted_tokenizer(self, tokenizer: Tokenizer, cases: Sequence[Tagged]) -> Tokenizer:
        """Returns the tokenizer that puts a space before each word, unless the script has no spaces."""
        sample = "".join(text for case in cases[:: len(cases) // 100 + 1] for text in self.texts_of(case))
        return tokenizer if scripts.unspaced_share(sample) > 0.5 else tokenizer.with_leading_space()

    def worked_out(self, cases: Sequence[Any], model: Bundle, batch_size: int) -> Iterator[Choice]:
        if not isinstance(cases[0], MarkedText):
            return
        length = min(_WINDOW_FOR_TEXTS, model.config.max_position_embeddings)
        yield Choice("max_length", length, "a text of any length is read in windows, and a name needs little context")
        unit, shares = units.largest_that_fits(cases, model.tokenizer)
        cuts = ", ".join(f"{1 - share:.1%} in whole {name}" for name, share in shares.items())
        yield Choice("task.unit", unit, f"of the training set's entities, these can be marked exactly: {cuts}")
        yield Choice("task.joint", True, "tags that are chosen together leave fewer fragments of entities")

    def targets(self, cases: Sequence[Tagged], setup: Setup) -> np.ndarray:
        classes = {label: index for index, label in enumerate(setup.labels)}
        return np.array([classes[tag] for case in cases for tag in units.tags(case, setup)], np.int32)

    def items_for(self, cases: Sequence[Tagged], targets: np.ndarray, setup: Setup) -> list[Item]:
        items, done = [], 0
        for window in progress.logged(units.windows(cases, setup, for_training=True), "Tokenising sentences"):
            label = np.full((window.example.length, *targets.shape[1:]), NO_TAG, targets.dtype)
            label[window.positions] = targets[done : done + len(window.positions)]
            done += len(window.positions)
            items.append(Item((window.example,), Tags(label)))
        return items

    def head(self, labels: Sequence[str]) -> Head:
        return Head(size=len(labels), pools=False)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.training.loss import cross_entropy, soft_cross_entropy

        if batch["labels"].ndim == logits.ndim:
            return soft_cross_entropy(logits, batch["labels"], batch["weights"][..., 0])
        return cross_entropy(logits, batch["labels"], batch["weights"])

    def outputs(self, cases: Sequence[Tagged], predictor: Predictor) -> np.ndarray:
        """Returns the outputs at each unit's first piece."""
        cut = list(units.windows(cases, predictor.setup))
        if not cut:
            return np.zeros((0, len(predictor.setup.labels)))
        all_logits = predictor.logits([window.example for window in cut])
        return np.concatenate([logits[window.positions] for window, logits in zip(cut, all_logits, strict=True)])

    def answers(self, cases: Sequence[Tagged], model: Predictor, setup: Setup) -> np.ndarray:
        found = softmax(self.outputs(cases, model))[:, model.label_order(setup.labels)]
        if model.setup is setup:
            return found
        return np.concatenate(
            [
                units.moved(probabilities, own.spans, units.of_case(case, setup).spans, setup.labels)
                for case, (own, probabilities) in zip(cases, _by_case(cases, found, model.setup), strict=True)
            ]
        )

    def predict(self, cases: Sequence[Tagged], predictors: Sequence[Predictor]) -> list[Prediction]:
        return [_prediction(*each) for each in self._answered(cases, predictors)]

    def from_logits(self, cases: Sequence[Tagged], members: Sequence[np.ndarray], setup: Setup) -> list[Prediction]:
        by_case = _by_case(cases, np.mean(list(map(softmax, members)), axis=0), setup)
        return [_prediction(case, *each, setup) for case, each in zip(cases, by_case, strict=True)]

    def tf_idf(self, cases: Sequence[Tagged], setup: Setup) -> Callable[[Sequence[Tagged]], Any]:
        def words(some_cases: Sequence[Tagged]) -> list[list[str]]:
            return [units.of_case(case, setup).texts for case in some_cases]

        features = tf_idf.of_words(words(cases), len(setup.labels))
        return lambda others: features(words(others))

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("f1", "precision", "recall")

    def compare(self, cases: Sequence[Any], found: Sequence[Prediction], labels: Sequence[str]) -> outcomes.Outcomes:
        """Compares entities. With word classes each word is an entity, so F1 is the share that are right."""
        if isinstance(cases[0], MarkedText):
            predicted = [[Entity(one["type"], one["start"], one["end"]) for one in own["entities"]] for own in found]
            return outcomes.Spans([case.label for case in cases], predicted, [case.text for case in cases])
        gold = [case.label or () for case in cases]
        gold_tags = entity_tags(sorted({tag for tags in gold for tag in tags}))
        usual = entity_tags(labels)
        return outcomes.Entities(
            [[gold_tags[tag] for tag in tags] for tags in gold],
            [[usual.get(tag, tag) for tag in prediction["tags"]] for prediction in found],
            [case.words for case in cases],
        )

    def guess(self, cases: Sequence[Tagged], labels: Sequence[str]) -> Guess:
        usual, description = OUTSIDE, "finding no entity"
        if are_word_classes(labels):
            ((usual, _),) = collections.Counter(tag for case in cases for tag in _tags_used(case)).most_common(1)
            description = f"tagging every word {usual!r}"
        return Guess(
            description,
            "f1",
            lambda case: {"entities": []} if isinstance(case, MarkedText) else {"tags": [usual] * len(case.words)},
        )

    def parse(self, given: Input) -> Tagged:
        words = given.fields.get("words", given.fields.get("tokens"))
        if "text" in given.fields or words is None:
            return MarkedText(given.string("text"), where=given.where)
        if (in_one_cell := as_list(words)) is not None:
            words = in_one_cell
        if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
            raise UserError(f"{given.where}: 'words' must be a list of strings, not {words!r:.60}.")
        return Sentence(tuple(words), where=given.where)

    def unlabelled(self, given: Input) -> Tagged:
        return self.parse(given)

    def input_texts(self, parsed: Tagged) -> list[str]:
        return [" ".join(self.texts_of(parsed))]

    def results(self, parsed: Sequence[Tagged], predictors: Sequence[Predictor], **options: Any) -> list[Prediction]:
        """An input with a list of `words` instead of a `text` also gets their `tags`, and offsets into them joined."""
        results = []
        for case, own, probabilities, setup in self._answered(parsed, predictors):
            chosen = _chosen(probabilities, setup)
            result: Prediction = {"entities": _entities_in(own, probabilities, chosen, setup.labels)}
            if isinstance(case, Sentence):
                result["tags"] = [setup.labels[index] for index in chosen]
            results.append(result | {"margin": float(linear.margins(probabilities).min(initial=1.0))})
        return results

    def _answered(
        self, cases: Sequence[Tagged], predictors: Sequence[Predictor]
    ) -> Iterator[tuple[Tagged, Units, np.ndarray, Setup]]:
        """Yields each case, the first model's units of it, the mean probabilities for those, and its setup."""
        setup = predictors[0].setup
        mean = np.mean([self.answers(cases, predictor, setup) for predictor in predictors], axis=0)
        for case, (own, probabilities) in zip(cases, _by_case(cases, mean, setup), strict=True):
            yield case, own, probabilities, setup


def _tags_used(case: Tagged) -> Sequence[str]:
    """Returns a sentence's tags, or the one that begins each of a text's entities."""
    if isinstance(case, Sentence):
        return case.label or ()
    return [f"B-{entity.type}" for entity in case.label or ()]


def _by_case(cases: Sequence[Tagged], by_unit: np.ndarray, setup: Setup) -> Iterator[tuple[Units, np.ndarray]]:
    done = 0
    for case in cases:
        own = units.of_case(case, setup)
        yield own, by_unit[done : done + len(own.spans)]
        done += len(own.spans)


def _chosen(probabilities: np.ndarray, setup: Setup) -> np.ndarray:
    """Returns each unit's tag. Chosen together, by Viterbi's algorithm, an I- follows only a tag of its own type."""
    if not (setup.settings.joint and len(probabilities)):
        return probabilities.argmax(axis=1)
    tags = list(entity_tags(setup.labels).values())
    may_follow = [[not tag.startswith("I-") or before[1:] == tag[1:] for tag in tags] for before in (*tags, OUTSIDE)]
    barred = np.where(may_follow, 0, -np.inf)
    logs = np.log(np.maximum(probabilities, 1e-300))
    best, came_from = logs[0] + barred[-1], np.zeros(logs.shape, int)
    for index in range(1, len(logs)):
        paths = best[:, None] + barred[:-1]
        came_from[index], best = paths.argmax(axis=0), paths.max(axis=0) + logs[index]
    chosen = np.full(len(logs), best.argmax())
    for index in range(len(logs) - 1, 0, -1):
        chosen[index - 1] = came_from[index, chosen[index]]
    return chosen


def _prediction(case: Tagged, own: Units, probabilities: np.ndarray, setup: Setup) -> Prediction:
    chosen = _chosen(probabilities, setup)
    if isinstance(case, MarkedText):
        return {"entities": _entities_in(own, probabilities, chosen, setup.labels)}
    return {"words": case.words, "tags": [setup.labels[index] for index in chosen]}


def _entities_in(own: Units, probabilities: np.ndarray, chosen: np.ndarray, labels: Sequence[str]) -> list[Prediction]:
    """An entity's probability is that of all its tags together."""
    usual, found = entity_tags(labels), []
    of_chosen = probabilities[np.arange(len(chosen)), chosen]
    for entity in entities([usual[labels[index]] for index in chosen]):
        start, end = own.spans[entity.start][0], own.spans[entity.end - 1][1]
        probability = float(of_chosen[entity.start : entity.end].prod())
        found.append(
            {"type": entity.type, "text": own.text[start:end], "start": start, "end": end, "probability": probability}
        )
    return found
