"""A corpus's passages, the queries that are made up from them, and the batches that stream from those."""

import collections
import dataclasses
import json

import hypothesis
import numpy as np
import pytest
import support
from hypothesis import strategies
from support import search

from bertjax.data.corpus import shards
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.tasks.batches import BatchPlan
from bertjax.tasks.search import corpus, made_up
from bertjax.tasks.search.adapting import CorpusEmbedder, TrainingText
from bertjax.tasks.search.corpus import StoredCorpus, StoredPassage
from bertjax.tasks.search.embedding import EmbeddingSettings
from bertjax.tasks.task import Setup

TOKENIZER = support.TOKENIZER
SENTENCE, DOCUMENT = shards.markers(np.dtype(np.uint16))


def passage(*sentences, opens_document=True):
    ids = [TOKENIZER.encode(sentence).ids for sentence in sentences]
    starts = np.cumsum([0, *map(len, ids[:-1])])
    return StoredPassage(np.concatenate(ids), tuple(starts), opens_document)


def opened(folder, count, room=14):
    found = corpus.find(ReadOptions(str(search.write(folder / "corpus", documents=search.documents(count)))))
    return StoredCorpus.open(found, files.path(folder / "store"), TOKENIZER, room)


@hypothesis.given(
    strategies.lists(strategies.lists(strategies.integers(1, 12), min_size=1, max_size=5), min_size=1, max_size=5),
    strategies.integers(2, 20),
)
def test_passages_have_every_token_once_and_never_join_documents_or_cut_a_sentence_that_fits(documents, room):
    stored, document_of, sentence_of = [], [], []
    for number, lengths in enumerate(documents):
        for index, length in enumerate(lengths):
            stored += [SENTENCE if index else DOCUMENT, *range(len(document_of), len(document_of) + length)]
            document_of += [number] * length
            sentence_of += [(number, index, length)] * length
    found = list(corpus.cut(np.array(stored, np.uint16), room))
    assert np.concatenate([each.ids for each in found]).tolist() == list(range(len(document_of)))
    for ids, _, opens_document in found:
        first = int(ids[0])
        assert len(ids) <= room and document_of[first] == document_of[ids[-1]]
        assert opens_document == (document_of.index(document_of[first]) == first)
        assert sentence_of.index(sentence_of[first]) == first or sentence_of[first][2] > room


def test_the_pools_of_an_epoch_hold_each_passage_once(tmp_path, monkeypatch):
    whole = opened(tmp_path, 400)
    assert whole.is_one_pool and whole.size == 400
    monkeypatch.setattr(corpus, "CHUNK_TOKENS", 800)
    monkeypatch.setattr(corpus, "POOL_CHUNKS", 2)
    streamed = dataclasses.replace(whole)
    assert not streamed.is_one_pool and streamed.size == pytest.approx(400, rel=0.05)
    epochs = [[each.key for number in range(first, first + 4) for each in streamed.pool(number, 0)] for first in (0, 4)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(each.key for each in whole.sample)
    assert epochs[0] != epochs[1]


@hypothesis.given(strategies.integers(2, 36), strategies.integers(0, 10**6))
def test_a_crop_is_a_part_of_its_passage_and_half_of_that_stays(length, seed):
    words = support.WORDS[:length]
    for removal in (0, 1):
        rng = np.random.default_rng(seed)
        pairs = made_up.pairs(passage(" ".join(words)), made_up.CROPS, 3, removal, TOKENIZER, rng)
        (positive,) = {pair.label for pair in pairs}
        queries = [pair.query.split() for pair in pairs]
        assert all(query and query == [word for word in words if word in query] for query in queries)
        assert set(words) - set(positive.split()) <= {word for query in queries for word in query if removal}
        assert 2 * len(positive.split()) >= length


def test_a_title_is_a_documents_first_sentence_and_a_sentence_is_any():
    sentences = [" ".join(support.WORDS[start : start + 3]) for start in (0, 3, 6)]
    rng = np.random.default_rng(0)
    (pair,) = made_up.pairs(passage(*sentences), made_up.TITLES, 1, 1, TOKENIZER, rng)
    assert (pair.query, pair.label) == (sentences[0], " ".join(sentences[1:]))
    pairs = made_up.pairs(passage(*sentences), made_up.SENTENCES, 20, 0, TOKENIZER, rng)
    assert {pair.query for pair in pairs} == set(sentences)


def test_passages_that_share_rare_words_are_grouped():
    topics, common = support.WORDS[:5], support.WORDS[5:9]
    passages = [passage(f"{topic} {topic} {word}") for topic in topics for word in common[:3]]
    order = made_up.in_groups(passages, 3, np.random.default_rng(0))
    assert sorted(each.key for each in order) == sorted(each.key for each in passages)
    assert all(len({each.ids[0] for each in order[start : start + 3]}) == 1 for start in range(0, 15, 3))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_any_step_can_be_reached_and_no_held_out_passage_is_trained_on(tmp_path, monkeypatch, is_streamed):
    if is_streamed:
        monkeypatch.setattr(corpus, "CHUNK_TOKENS", 400)
        monkeypatch.setattr(corpus, "POOL_CHUNKS", 2)
    text = TrainingText(opened(tmp_path, 100), TOKENIZER, holds_out=True)
    setup = Setup(TOKENIZER, (), EmbeddingSettings(max_length=16, hard_negatives=1))
    used, make = collections.Counter(), made_up.pairs
    monkeypatch.setattr(made_up, "pairs", lambda given, *rest: used.update([given.key]) or make(given, *rest))

    def batches(start, seed=0):
        return list(CorpusEmbedder(text, None).batches((), BatchPlan(8 * 48, 8, seed, 16), setup).from_step(start, 4))

    whole = batches(0)
    assert (
        len(text.held_out) == 5
        and len(used) >= (90 if is_streamed else 95)
        and used.keys().isdisjoint(each.key for each in text.held_out)
    )
    np.testing.assert_equal(batches(41), whole[41:])
    assert len({batch["input_ids"].tobytes() for batch in [*whole, *batches(0, seed=1)]}) == 96
    (shapes,) = {tuple(array.shape for array in batch.values()) for batch in whole}
    assert all(first % 4 == 0 for first, *_ in shapes)


@pytest.mark.parametrize(
    "contents, keys, expected",
    [
        ({"a.txt": "A.", "Staff training.txt": "B."}, {}, ("", "text")),
        ({"docs.csv": "id,Title,Text\n1,a,b\n"}, {}, ("", "Text")),
        ({"train.csv": "sentence\na\n", "dev.csv": "query,positive\na,b\n"}, {}, ("train.csv", "sentence", "dev")),
        ({"train-0.jsonl": '{"text": "a"}', "train-1.jsonl": '{"text": "b"}'}, {}, ("", "text")),
        ({"docs.csv": "id,body\n1,b\n"}, {"text": "body", "text_pair": "none"}, ("", "body")),
        ({"corpus.jsonl": '{"text": "a"}', "queries.jsonl": '{"text": "b"}'}, {}, ("corpus.jsonl", "text")),
        ({"train.csv": "query,positive\na,b\n"}, {}, None),
        ({"train.csv": "query,positive\na,b\n", "training.md": "Notes."}, {}, None),
        ({"train": "query\tpositive\na\tb\n"}, {}, None),
        ({"train.md": "A query, and more.\n\nA positive."}, {"train": "train.md"}, ("train.md", "text")),
        ({"train.txt": "id\tbody\n1\tb\n"}, {"text": "body", "text_pair": "none"}, "is a table"),
        ({"train.csv": "1,b\n"}, {"columns": "id,text"}, "is not for a corpus"),
        ({"train.csv": "text,translation\na,b\n"}, {}, None),
        ({"train.json": json.dumps({"data": [{"paragraphs": []}]})}, {}, None),
        ({"questions.csv": "query,positive\na,b\n"}, {}, "holds pairs"),
        ({"train.csv": "question,reply\na,b\n"}, {}, "It needs the columns"),
        ({"a.txt": "A.", "real.csv": "query,positive\na,b\n"}, {"dev": "real.csv"}, "would be trained on too"),
    ],
    ids=str,
)
def test_a_corpus_is_told_from_pairs(tmp_path, contents, keys, expected):
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    data = ReadOptions(str(tmp_path), **keys)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            corpus.find(data)
    elif expected is None:
        assert corpus.find(data) is None
    else:
        found = corpus.find(data)
        assert (found.name, found.reading.text_key, *found.splits) == (str(tmp_path / expected[0]), *expected[1:])
