"""A tag for each word, read from its first piece, with as much of the document around it as fits."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertjax.data.labelled import conll
from bertjax.data.labelled.conll import OUTSIDE, Sentence, are_word_classes, entities, entity_tags, usual_spellings
from bertjax.data.labelled.inputs import Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.row import as_list
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, some
from bertjax.model.config import Head
from bertjax.system import progress
from bertjax.tasks import outcomes
from bertjax.tasks.batches import NO_TAG, Item, Tags
from bertjax.tasks.metrics import softmax
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.task import Grouping, Guess, Predictor, Setup, Task, TaskSettings
from bertjax.text import scripts
from bertjax.text.examples import Example, Span, lay_out
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jax

    from bertjax.model.layers import Batch
    from bertjax.training.loss import Sums


@dataclasses.dataclass(frozen=True)
class TaggingSettings(TaskSettings):
    document_context: bool = True  # A sentence is tagged with as much of its document around it as fits.


class TaggedWindow(NamedTuple):
    example: Example
    positions: np.ndarray  # Of the words that it tags. Taken in order, the windows tag every word once.


class Passage(NamedTuple):
    """One of `predict`'s inputs."""

    text: str
    words: list[Span] | None = None  # Where they are, if the input came already split.


class Tagging(Task[Sentence]):
    kind = "tagging"
    name = "tag"
    settings_class = TaggingSettings
    parts = ("classifier",)
    input_columns = InputColumns(other_first_fields="words,tokens")
    result_columns = {
        "entities": ResultColumn(element={"type": str, "text": str, "start": int, "end": int}),
        "tags": ResultColumn("predicted_tags", str),
    }
    truncates = False
    has_label_column = False
    usual_rate = 5e-5
    usual_epochs = 4.0

    def read(self, source: TableSource, data: ReadOptions) -> list[Sentence]:
        return conll.read(source, data)

    def find_labels(self, splits: Mapping[str, Sequence[Sentence]], data: ReadOptions) -> tuple[str, ...]:
        """O, then B- and I- for each entity type; or the word classes. `data.labels` may list the types or the tags."""
        used = sorted({tag for sentence in splits["train"] for tag in sentence.label or ()})
        tags = names(data.labels) or used
        if are_word_classes(used):
            types = list(dict.fromkeys(tags))
            labels = tuple(types)
        else:
            types = list(dict.fromkeys(entity.type for entity in entities(list(usual_spellings(tags).values()))))
            labels = (OUTSIDE, *(f"{prefix}-{kind}" for kind in types for prefix in "BI"))
        if len(labels) < 2:
            raise UserError(
                f"The training set has no entities: every tag is {labels[0]}. If the tags are not the last "
                "column, name theirs with --config.data.tag_column=N."
            )
        origin = "data.labels" if data.labels else "the training set's entity types"
        for sentence in itertools.chain.from_iterable(splits.values()):
            for index, tag in enumerate(sentence.label or ()):
                if tag not in labels:
                    raise UserError(
                        f"{sentence.where_word(index)}, has the tag {tag!r}, which is not among {origin} "
                        f"({some(types)}). Correct it, or list every type in data.labels."
                    )
        return labels

    def groupings(self, cases: Sequence[Sentence]) -> Sequence[Grouping]:
        """A document names the same people again and again. Stock sentences would tie all documents together."""
        if len({sentence.document for sentence in cases}) == 1:
            return ()
        return [Grouping("sentences of a document", lambda sentence: [sentence.document])]

    def classes_of(self, case: Sentence) -> set[str]:
        return {entity.type for entity in entities(case.label or ())}

    def adapted_tokenizer(self, tokenizer: Tokenizer, cases: Sequence[Sentence]) -> Tokenizer:
        """Returns the tokenizer that puts a space before each word, unless the script has no spaces."""
        sample = "".join(word for sentence in cases[:: len(cases) // 100 + 1] for word in sentence.words)
        return tokenizer if scripts.unspaced_share(sample) > 0.5 else tokenizer.with_leading_space()

    def items(self, cases: Sequence[Sentence], setup: Setup) -> list[Item]:
        classes = {label: index for index, label in enumerate(setup.labels)}
        tags = (classes[tag] for sentence in cases for tag in sentence.label or ())
        items = []
        for window in progress.logged(windows(cases, setup), "Tokenising sentences"):
            label = np.full(window.example.length, NO_TAG, np.int32)
            label[window.positions] = list(itertools.islice(tags, len(window.positions)))
            items.append(Item((window.example,), Tags(label)))
        return items

    def head(self, labels: Sequence[str]) -> Head:
        return Head(size=len(labels), pools=False)

    def loss(self, logits: "jax.Array", batch: "Batch", setup: Setup) -> "Sums":
        from bertjax.training.loss import cross_entropy

        return cross_entropy(logits, batch["labels"], batch["weights"])

    def predict(self, cases: Sequence[Sentence], predictors: Sequence[Predictor]) -> list[Prediction]:
        labels = predictors[0].setup.labels
        word_count = sum(len(sentence.words) for sentence in cases)
        total = np.zeros((word_count, len(labels)))
        if word_count:
            for predictor in predictors:
                total += softmax(_word_logits(cases, predictor))[:, predictor.label_order(labels)]
        tags = (labels[index] for index in total.argmax(axis=1))
        return [{"words": case.words, "tags": list(itertools.islice(tags, len(case.words)))} for case in cases]

    def metrics(self, labels: Sequence[str]) -> tuple[str, ...]:
        return ("f1", "precision", "recall")

    def compare(
        self, cases: Sequence[Sentence], found: Sequence[Prediction], labels: Sequence[str]
    ) -> outcomes.Outcomes:
        """Compares entities. With word classes each word is an entity, so F1 is the share that are right."""
        gold = [case.label or () for case in cases]
        gold_tags = entity_tags(sorted({tag for tags in gold for tag in tags}))
        usual = entity_tags(labels)
        return outcomes.Entities(
            [[gold_tags[tag] for tag in tags] for tags in gold],
            [[usual.get(tag, tag) for tag in prediction["tags"]] for prediction in found],
            [case.words for case in cases],
        )

    def guess(self, cases: Sequence[Sentence], labels: Sequence[str]) -> Guess:
        if are_word_classes(labels):
            ((usual, _),) = collections.Counter(tag for case in cases for tag in case.label or ()).most_common(1)
            return Guess(
                f"tagging every word {usual!r}", "f1", lambda sentence: {"tags": [usual] * len(sentence.words)}
            )
        return Guess("finding no entity", "f1", lambda sentence: {"tags": [OUTSIDE] * len(sentence.words)})

    def parse(self, given: Input) -> Passage:
        words = given.fields.get("words", given.fields.get("tokens"))
        if "text" in given.fields or words is None:
            return Passage(given.string("text"))
        if (in_one_cell := as_list(words)) is not None:
            words = in_one_cell
        if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
            raise UserError(f"{given.where}: 'words' must be a list of strings, not {words!r:.60}.")
        starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
        spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        return Passage(" ".join(words), spans)

    def input_texts(self, parsed: Passage) -> list[str]:
        return [parsed.text]

    def results(self, parsed: Sequence[Passage], predictors: Sequence[Predictor], **options: Any) -> list[Prediction]:
        """An input with a list of `words` instead of a `text` also gets their `tags`, and offsets into them joined."""
        tokenizer = predictors[0].setup.tokenizer
        all_spans, sentences = [], []
        for passage in parsed:
            spans = tokenizer.word_spans(passage.text) if passage.words is None else passage.words
            all_spans.append(spans)
            sentences.append(Sentence(tuple(passage.text[start:end] for start, end in spans)))

        usual = entity_tags(predictors[0].setup.labels)
        results = []
        for passage, spans, predicted in zip(parsed, all_spans, self.predict(sentences, predictors), strict=True):
            tags = [usual[tag] for tag in predicted["tags"]]
            result: Prediction = {"entities": list(_entities_in(passage.text, spans, tags))}
            if passage.words is not None:
                result["tags"] = predicted["tags"]
            results.append(result)
        return results


def windows(sentences: Sequence[Sentence], setup: Setup) -> Iterator[TaggedWindow]:
    """One window for each sentence. A sentence that is too long is tagged in parts, each with text on both sides."""
    tokenizer, room = setup.tokenizer, setup.room(is_pair=False)
    for document in _documents(sentences, setup.settings.document_context):
        words = [word for sentence in document for word in sentence.words]
        pieces = [tokenizer.encode_continuation(word) or [tokenizer.unk_id] for word in words]
        ids = list(itertools.chain.from_iterable(pieces))
        word_starts = np.cumsum([0, *map(len, pieces)])
        first_words = np.cumsum([0, *(len(sentence.words) for sentence in document)])

        for start, stop in _parts(word_starts[first_words].tolist(), room):
            first_word, end_word = np.searchsorted(word_starts, [start, stop])
            if first_word == end_word:  # The middle of one very long word.
                continue
            centred = start - (room - (stop - start)) // 2
            left = max(0, min(centred, len(ids) - room))
            example = lay_out(tokenizer.template, ids[left : left + room])
            yield TaggedWindow(example, word_starts[first_word:end_word] - left + example.first.start)


def _parts(sentence_bounds: Sequence[int], room: int) -> Iterator[tuple[int, int]]:
    """The stretches of a document's pieces that each get a window."""
    for begin, end in itertools.pairwise(sentence_bounds):
        step = room if end - begin <= room else room // 2
        for start in range(begin, end, step):
            yield start, min(start + step, end)


def _documents(sentences: Sequence[Sentence], with_context: bool) -> Iterator[list[Sentence]]:
    for number, members in itertools.groupby(sentences, lambda sentence: sentence.document):
        if with_context and number != conll.NO_DOCUMENT:
            yield list(members)
        else:
            yield from ([sentence] for sentence in members)


def _word_logits(sentences: Sequence[Sentence], predictor: Predictor) -> np.ndarray:
    """Returns the logits of each word's first piece, [words, labels]."""
    cut = list(windows(sentences, predictor.setup))
    all_logits = predictor.logits([window.example for window in cut])
    return np.concatenate([logits[window.positions] for window, logits in zip(cut, all_logits, strict=True)])


def _entities_in(text: str, words: Sequence[Span], tags: Sequence[str]) -> Iterator[Prediction]:
    for entity in entities(tags):
        start, _ = words[entity.start]
        _, end = words[entity.end - 1]
        yield {"type": entity.type, "text": text[start:end], "start": start, "end": end}
