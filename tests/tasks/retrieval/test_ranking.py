import collections
import math
import tracemalloc

import hypothesis
import numpy as np
import pytest
import pytrec_eval
from hypothesis import strategies

from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.tasks.search import pair_files, ranking, searchers
from bertjax.tasks.search.ranking import NO_DOCUMENT, Collection, Index

SEEDS = strategies.integers(0, 10**6)
THEIR_NAMES = {"recall_at_1": "recall_1", "recall_at_10": "recall_10", "ndcg_at_10": "ndcg_cut_10"}


@hypothesis.given(SEEDS, strategies.integers(1, 40), strategies.integers(1, 12), strategies.booleans())
def test_blocks_give_what_sorting_everything_gives(seed, size, count, has_ceilings):
    rng = np.random.default_rng(seed)
    queries, documents = (rng.integers(-2, 3, (rows, 3)).astype(np.float32) for rows in (7, size))  # With many ties.
    ruled_out = [rng.choice(size, rng.integers(0, 3)).tolist() for _ in queries]
    ceilings = rng.integers(-2, 6, len(queries)) if has_ceilings else None
    blocks = np.array_split(documents, rng.integers(1, size + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_QUERIES_AT_ONCE", 3)
        found = ranking.best(Index(queries, blocks), count, ruled_out, ceilings)
        lowest = ranking.lowest_scores(Index(queries, blocks), ruled_out)

    for query, scores in enumerate(queries @ documents.T):
        ceiling = ceilings[query] if has_ceilings else math.inf
        allowed = [number for number in range(size) if number not in ruled_out[query] and scores[number] <= ceiling]
        expected = sorted(allowed, key=lambda number: -scores[number]) + [NO_DOCUMENT] * count
        assert found.numbers[query].tolist() == expected[:count]
        assert lowest[query] == min(scores[ruled_out[query]], default=math.inf)


@hypothesis.given(SEEDS)
def test_the_measures_agree_with_trec_eval(seed):
    rng = np.random.default_rng(seed)
    numbers = np.stack([rng.permutation(25) for _ in range(6)])
    relevant = []
    for _ in numbers:  # Some of the documents are not in the collection.
        chosen = rng.choice(30, rng.integers(1, 15), replace=False)
        relevant.append({int(number): int(rng.integers(1, 4)) for number in chosen})
    found = ranking.metrics_by_query(answers.values() for answers in ranking.place_relevant(numbers, relevant))

    qrels = {str(query): {str(n): grade for n, grade in grades.items()} for query, grades in enumerate(relevant)}
    run = {str(query): {str(n): -rank for rank, n in enumerate(row[:10])} for query, row in enumerate(numbers)}
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"recall.1,10", "ndcg_cut.10", "recip_rank"}).evaluate(run)
    for ours, name in (THEIR_NAMES | {"mrr_at_10": "recip_rank"}).items():
        np.testing.assert_allclose(found[ours], [theirs[query][name] for query in qrels], atol=1e-12)


def test_a_million_documents_take_the_memory_of_a_block():
    rng = np.random.default_rng(0)
    block = rng.standard_normal((ranking.DOCUMENTS_AT_ONCE, 16), np.float32)
    queries = rng.standard_normal((20, 16), np.float32)
    blocks = (block * (2 if index == 100 else 1) for index in range(123))
    tracemalloc.start()
    found = ranking.best(Index(queries, blocks), 10, [[] for _ in queries])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.numbers[:, 0].tolist() == (100 * len(block) + (queries @ block.T).argmax(1)).tolist()
    assert peak < 4e6  # The vectors alone are 64 MB, and their scores 80 MB.


def test_reranking_reorders_only_the_candidates():
    collection = Collection(["q", "r"], [], ["a", "bb", "ccc", "dddd"], 4, [])
    numbers = np.array([[0, 2, 1, 3], [1, 3, NO_DOCUMENT, NO_DOCUMENT]])
    found = ranking.rerank(collection, numbers, 3, lambda pairs: [len(document) for _, document in pairs])
    assert found.tolist() == [[2, 1, 0, 3], [3, 1, NO_DOCUMENT, NO_DOCUMENT]]


def test_bm25_follows_its_formula():
    documents = ["The cat sat on the mat.", "A cat, a CAT!", "", "猫が座った", "dogs"]
    queries = ["the cat", "cat cat zebra", "猫", "?"]
    index = searchers.bm25_index(queries, documents)
    (block,) = index.blocks

    counts = [collections.Counter(searchers.bm25_words(text)) for text in documents]
    mean_length = np.mean([found.total() for found in counts])

    def weight(word, found):
        having = len([other for other in counts if word in other])
        rarity = math.log(1 + (len(documents) - having + 0.5) / (having + 0.5))
        return rarity * found[word] * 2.2 / (found[word] + 1.2 * (0.25 + 0.75 * found.total() / mean_length))

    expected = [
        [sum(weight(word, found) for word in searchers.bm25_words(query)) for found in counts] for query in queries
    ]
    np.testing.assert_allclose((index.queries @ block.T).toarray(), expected, rtol=1e-5)
    assert expected[2][3] > 0


def test_bm25_has_its_known_scores_on_xquad(shared):
    collection = pair_files.collection(
        pair_files.read(TableSource(str(shared / "data/xquad/xquad.en.json")), ReadOptions())
    )
    found = ranking.best(searchers.bm25_index(collection.queries, collection.documents), 10, collection.ruled_out)
    scores = ranking.metrics_by_query(
        answers.values() for answers in ranking.place_relevant(found.numbers, collection.relevant)
    )
    assert collection.size == 240
    assert [scores[name].mean() for name in ranking.METRICS] == pytest.approx([0.949, 0.959, 0.919, 0.992], abs=0.003)
