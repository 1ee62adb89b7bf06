"""The labelled tasks on which laptop.py judges a model, and TF-IDF on each."""

import csv
import gzip
import json
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from bertjax.data.labelled import conll

Splits = dict[str, pathlib.Path]  # Files, by the `data.*` key that names each.
Tagged = list[tuple[str, str]]  # A sentence's words, each with its tag.
_WEAK_PENALTY = 10  # scikit-learn's C.


class Task(NamedTuple):
    """With one rate, a task is scored on its dev set, and the recipe was chosen on that.

    With several, it has two scored splits, and each is scored at the rate that was best on the other.
    """

    config: str
    metric: str
    rates: tuple[float, ...]
    splits: Callable[[pathlib.Path, pathlib.Path], Splits]  # From the public data, and a folder to write in.
    tf_idf: Callable[[pathlib.Path, pathlib.Path], float]  # From the training split and a scored one.


def at_the_other_splits_rate(dev: Sequence[float], test: Sequence[float]) -> float:
    """Returns the mean of two splits' scores, each at the rate that the other chose. Each has a score a rate."""
    return (dev[np.argmax(test)] + test[np.argmax(dev)]) / 2


def as_released(folder: str, train: str, dev: str) -> Callable[[pathlib.Path, pathlib.Path], Splits]:
    return lambda data, _: {"train": data / folder / train, "dev": data / folder / dev}


def with_dev_halved(folder: str, header_lines: int) -> Callable[[pathlib.Path, pathlib.Path], Splits]:
    def splits(data: pathlib.Path, scratch: pathlib.Path) -> Splits:
        lines = (data / folder / "dev.tsv").read_bytes().splitlines(keepends=True)
        header, rows = lines[:header_lines], lines[header_lines:]
        for first, split in enumerate(("dev", "test")):
            (scratch / f"{split}.tsv").write_bytes(b"".join(header + rows[first::2]))
        return {"train": data / folder / "train.tsv", "dev": scratch / "dev.tsv", "test": scratch / "test.tsv"}

    return splits


def ncbi_as_conll(data: pathlib.Path, scratch: pathlib.Path) -> Splits:
    splits = {split: scratch / f"{split}.conll" for split in ("train", "dev", "test")}
    for split, file in splits.items():
        with gzip.open(data / "ncbi-disease" / f"{split}.jsonl.gz") as lines:
            sentences = [sentence for line in lines for sentence in tagged_sentences(json.loads(line))]
        file.write_text("\n".join("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in sentences))
    return splits


def tagged_sentences(abstract: dict[str, Any]) -> Iterator[Tagged]:
    """Cuts a text with entities as offsets into sentences. A word belongs to any entity that it overlaps."""
    sentence: Tagged = []
    for word in re.finditer(r"\w+|\S", abstract["text"]):
        tag = conll.OUTSIDE
        for start, end, kind in abstract["label"]:
            if word.end() > start and word.start() < end:
                tag = f"B-{kind}" if word.start() <= start else f"I-{kind}"
        if sentence[-1:] == [(".", conll.OUTSIDE)] and word.group()[0].isupper():
            yield sentence
            sentence = []
        sentence.append((word.group(), tag))
    yield sentence


def similarity_by_tf_idf(train: pathlib.Path, scored: pathlib.Path) -> float:
    """The cosine of the two sentences' character n-grams."""
    _, cosines = _cosines(_rows(train)[1:], rows := _rows(scored)[1:], columns=(7, 8))
    return scipy.stats.spearmanr(cosines[:, 0], [float(row[9]) for row in rows]).statistic


def paraphrases_by_tf_idf(train: pathlib.Path, scored: pathlib.Path) -> float:
    """A logistic regression on the cosines of the two sentences' character n-grams and of their words."""
    train_rows, rows = _rows(train)[1:], _rows(scored)[1:]
    train_cosines, cosines = _cosines(train_rows, rows, columns=(3, 4))
    model = LogisticRegression(C=_WEAK_PENALTY).fit(train_cosines, [row[0] for row in train_rows])
    return model.score(cosines, [row[0] for row in rows])


def endings_by_tf_idf(train: pathlib.Path, scored: pathlib.Path) -> float:
    """The ending whose words a logistic regression finds most like those of right endings."""
    train_rows, rows = _rows(train), _rows(scored)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    features = vectorizer.fit_transform(ending for row in train_rows for ending in row[2:6])
    model = LogisticRegression().fit(features, [int(row[6]) == place for row in train_rows for place in range(4)])
    scores = model.decision_function(vectorizer.transform(ending for row in rows for ending in row[2:6]))
    return float(np.mean(scores.reshape(-1, 4).argmax(axis=1) == [int(row[6]) for row in rows]))


def tags_by_tf_idf(train: pathlib.Path, scored: pathlib.Path) -> float:
    """A logistic regression for each word, on its character n-grams and on the words on either side."""
    train_words, words = _tagged_words(train), _tagged_words(scored)
    vectorizer = TfidfVectorizer(analyzer=list)
    features = vectorizer.fit_transform(_word_features(train_words))
    model = LogisticRegression(C=_WEAK_PENALTY, max_iter=300).fit(features, [tag for _, tag in train_words])
    found = set(conll.entities(model.predict(vectorizer.transform(_word_features(words)))))
    gold = set(conll.entities([tag for _, tag in words]))
    return 2 * len(found & gold) / (len(found) + len(gold))


def _rows(file: pathlib.Path) -> list[list[str]]:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def _cosines(train: list[list[str]], scored: list[list[str]], columns: tuple[int, int]) -> list[np.ndarray]:
    """Returns [pairs, 2] for each of the two sets of rows: by character n-grams, and by words."""
    texts = [row[column] for row in train for column in columns]
    vectorizers = [TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5)).fit(texts), TfidfVectorizer().fit(texts)]

    def cosine(vectorizer: TfidfVectorizer, rows: list[list[str]]) -> np.ndarray:
        first, second = (vectorizer.transform(row[column] for row in rows) for column in columns)
        return np.ravel(first.multiply(second).sum(axis=1))

    return [np.column_stack([cosine(vectorizer, rows) for vectorizer in vectorizers]) for rows in (train, scored)]


def _tagged_words(file: pathlib.Path) -> Tagged:
    """Returns a file's words, with an empty one after each sentence."""
    lines = (line.split() or ["", conll.OUTSIDE] for line in file.read_text().splitlines())
    return [(cells[0], cells[-1]) for cells in lines]


def _word_features(tagged: Tagged) -> Iterator[list[str]]:
    words = ["", *(word for word, _ in tagged), ""]
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        padded = f" {word} "
        grams = [padded[start : start + size] for size in (2, 3, 4) for start in range(len(padded) - size + 1)]
        yield [*grams, f"word={word.lower()}", f"before={before.lower()}", f"after={after.lower()}"]


TASKS = {
    "WNUT": Task(
        "conll", "f1", (1e-3,), as_released("wnut17", "wnut17train.conll", "emerging.dev.conll"), tags_by_tf_idf
    ),
    "STS-B": Task("stsb", "spearman", (3e-4,), as_released("glue/STS-B", "train.tsv", "dev.tsv"), similarity_by_tf_idf),
    "NCBI": Task("conll", "f1", (3e-4, 1e-3, 3e-3), ncbi_as_conll, tags_by_tf_idf),
    "MRPC": Task("mrpc", "accuracy", (1e-4, 3e-4, 1e-3), with_dev_halved("glue/MRPC", 1), paraphrases_by_tf_idf),
    "CODAH": Task("swag", "accuracy", (1e-4, 3e-4, 1e-3), with_dev_halved("codah", 0), endings_by_tf_idf),
}
