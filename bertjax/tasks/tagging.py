"""A tag for each word, read from its first piece, with as much of the document around it as fits."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.labelled import conll
from bertjax.data.labelled.conll import Sentence
from bertjax.data.labelled.sources import Data, names
from bertjax.errors import UserError, some
from bertjax.tasks import base, metrics
from bertjax.tasks.base import Item, Model, Prediction, Setup, Tokens
from bertjax.text.tokenizer import Span, Tokenizer

read = conll.read


class Window(NamedTuple):
    tokens: Tokens
    positions: np.ndarray  # Of the words that it tags. Taken in order, the windows tag every word once.


def find_labels(splits: Mapping[str, Sequence[Sentence]], data: Data) -> tuple[str, ...]:
    """O, then B- and I- for each entity type. `data.labels` may list the types, or their tags."""
    tags = names(data.labels) or sorted({tag for sentence in splits["train"] for tag in sentence.label or ()})
    types = list(dict.fromkeys(entity.type for entity in metrics.entities(tags)))
    if not types:
        raise UserError("The training set has no entities: every tag is O. The tag should be the last column.")
    labels = ("O", *(f"{prefix}-{kind}" for kind in types for prefix in "BI"))
    for sentence in itertools.chain.from_iterable(splits.values()):
        for index, tag in enumerate(sentence.label or ()):
            if tag not in labels:
                origin = "data.labels" if data.labels else "the training set's entity types"
                raise UserError(
                    f"{sentence.where_word(index)}, has the tag {tag!r}, which is not among {origin} ({some(types)}). "
                    "Correct it, or list every type in data.labels."
                )
    return labels


def windows(sentences: Sequence[Sentence], setup: Setup) -> Iterator[Window]:
    """One window for each sentence. A sentence that is too long is tagged in parts, each with text on both sides."""
    tokenizer, room = setup.tokenizer, setup.settings.max_length - 2
    for document in _documents(sentences, setup.settings.document_context):
        words = [tokenizer.encode(word).ids or [tokenizer.unk_id] for sentence in document for word in sentence.words]
        ids = list(itertools.chain.from_iterable(words))
        firsts = np.cumsum([0, *map(len, words)])
        bounds = firsts[np.cumsum([0, *(len(sentence.words) for sentence in document)])].tolist()
        for begin, end in itertools.pairwise(bounds):
            step = room if end - begin <= room else room // 2
            for start in range(begin, end, step):
                stop = min(start + step, end)
                left = max(0, min(start - (room - (stop - start)) // 2, len(ids) - room))
                tagged = firsts[slice(*np.searchsorted(firsts, [start, stop]))]
                if tagged.size:
                    yield Window(base.join(tokenizer, ids[left : left + room]), tagged - left + 1)


def items(sentences: Sequence[Sentence], setup: Setup) -> list[Item]:
    classes = {label: index for index, label in enumerate(setup.labels)}
    tags = (classes[tag] for sentence in sentences for tag in sentence.label or ())
    result = []
    for tokens, positions in windows(sentences, setup):
        label = np.full(len(tokens.ids), -1, np.int32)
        label[positions] = list(itertools.islice(tags, len(positions)))
        result.append(Item((tokens,), label))
    return result


def predict(sentences: Sequence[Sentence], models: Sequence[Model]) -> list[Prediction]:
    labels = models[0].setup.labels
    total = np.zeros((sum(len(sentence.words) for sentence in sentences), len(labels)))
    for model in models if total.size else ():
        cut = list(windows(sentences, model.setup))
        all_logits = model.logits([window.tokens for window in cut])
        by_word = np.concatenate([logits[window.positions] for window, logits in zip(cut, all_logits, strict=True)])
        total += base.softmax(by_word)[:, base.label_order(model, labels)]
    tags = (labels[index] for index in total.argmax(1))
    return [{"words": s.words, "tags": list(itertools.islice(tags, len(s.words)))} for s in sentences]


def score(sentences: Sequence[Sentence], predictions: Sequence[Prediction], labels: Sequence[str]) -> dict[str, float]:
    return metrics.tagging([s.label or () for s in sentences], [prediction["tags"] for prediction in predictions])


def split_words(text: str, tokenizer: Tokenizer) -> list[Span]:
    """Where the words of untokenised text are. Punctuation marks and Chinese characters are words of their own."""
    spans: list[Span] = []
    encoding = tokenizer.encode(text)
    for piece, (start, end) in zip(tokenizer.tokens(encoding.ids), encoding.offsets, strict=True):
        spans.append((spans.pop()[0] if piece.startswith("##") else start, end))
    return spans


def _documents(sentences: Sequence[Sentence], with_context: bool) -> Iterator[list[Sentence]]:
    for number, group in itertools.groupby(sentences, lambda sentence: sentence.document):
        members = list(group)
        yield from [members] if with_context and number >= 0 else ([sentence] for sentence in members)
