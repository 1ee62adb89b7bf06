"""The tokenizers of released models. Only their tokenizer files are downloaded."""

import gzip
import json
import pathlib

import pytest
import tokenizers

from bertjax.data.corpus import tokenize
from bertjax.interop import hub, loader
from bertjax.system import files
from bertjax.text import kinds

pytestmark = pytest.mark.slow

SUBWORD = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
# With the original vocabulary whose ids the reference texts list. MPNet's has four more entries in front.
WORDPIECE = [
    ("distilbert/distilbert-base-uncased", "bert-base-uncased", 0),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "bert-base-uncased", 0),
    ("distilbert/distilbert-base-cased-distilled-squad", "bert-base-cased", 0),
    ("sentence-transformers/all-MiniLM-L6-v2", "bert-base-uncased", 0),
    ("intfloat/e5-small-v2", "bert-base-uncased", 0),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "bert-base-uncased", 0),
    ("sentence-transformers/all-mpnet-base-v2", "bert-base-uncased", 4),
]
OLDER_FILES = {
    "FacebookAI/roberta-base": "vocab.json",
    "FacebookAI/xlm-roberta-base": "sentencepiece.bpe.model",
    "albert/albert-base-v2": "spiece.model",
}


@pytest.fixture(scope="module")
def reference(shared):
    with gzip.open(shared / "reference/tokenization.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def multilingual(shared):
    texts = [file.read_text() for file in sorted((shared / "data/multilingual").glob("*.txt"))]
    return [line for text in texts for line in text.split("\n")]


def fetch(name):
    return pathlib.Path(hub.fetch(name, ["config.json", *kinds.file_names()]))


def library(folder):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_truncation()
    theirs.no_padding()
    return theirs


@pytest.mark.parametrize("name", SUBWORD)
def test_ids_and_offsets_are_the_librarys(assert_followed_and_carried, reference, multilingual, name):
    folder = fetch(name)
    tokenizer = assert_followed_and_carried(folder, multilingual[::10])
    texts = [*multilingual, *(case["text"] for case in reference)]
    expected = library(folder).encode_batch(texts, add_special_tokens=False)
    wrong = [
        text for text, its in zip(texts, expected, strict=True) if tokenizer.encode(text) != (its.ids, its.offsets)
    ]
    assert wrong == []

    stored = tokenize.sentence_encoder(tokenizer)([tokenize.EncodedSentence(text, True) for text in multilingual])
    assert stored.ids.tolist() == [piece for its in expected[: len(multilingual)] for piece in its.ids]
    if name in OLDER_FILES:
        assert loader.load_tokenizer(folder / OLDER_FILES[name]).encode_batch(texts) == [its.ids for its in expected]


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "answerdotai/ModernBERT-base", "albert/albert-base-v2"])
def test_a_new_word_changes_no_other(assert_as_in_transformers, multilingual, reference, tmp_path, name):
    tokenizer = loader.load_tokenizer(name)
    ids = [*tokenizer.unused_ids()[:1], len(tokenizer), len(tokenizer) + 1][:2]
    grown = tokenizer.with_words(dict(zip(ids, ["remdesivir", "bertjax"], strict=True)))
    assert grown.encode_continuation("remdesivir bertjax") == ids
    texts = [*multilingual[::5], *(case["text"] for case in reference[-861:])]
    assert grown.encode_batch(texts) == tokenizer.encode_batch(texts)
    kinds.write(grown, files.path(tmp_path))
    assert_as_in_transformers(grown, tmp_path, ["of remdesivir", "with  bertjax [MASK] [unused1]"])


@pytest.mark.parametrize(("name", "original", "shift"), WORDPIECE)
def test_wordpiece_follows_the_original(assert_followed_and_carried, reference, multilingual, name, original, shift):
    folder = fetch(name)
    tokenizer = assert_followed_and_carried(folder, [case["text"] for case in reference[-861:]])
    for case in reference:
        assert [piece - shift for piece in tokenizer.encode(case["text"]).ids] == case[original], case["text"]
    if (folder / "tokenizer.json").exists():
        expected = library(folder).encode_batch(multilingual, add_special_tokens=False)
        assert [tokenizer.encode(text).ids for text in multilingual] == [its.ids for its in expected]
