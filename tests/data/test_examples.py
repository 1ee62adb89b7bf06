import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PIECES, TOKENIZER

from bertjax.data.sampling import examples, masking, packing
from bertjax.data.sampling.shuffling import shuffled


def make_text(count, seed=0):
    """Documents whose tokens are their own positions."""
    rng = random.Random(seed)
    edges = [0, *itertools.accumulate(rng.randint(1, 30) for _ in range(count))]
    sentences = [0, *itertools.accumulate(rng.randint(3, 50) for _ in range(edges[-1]))]
    return examples.Documents(np.arange(sentences[-1]), sentences, list(itertools.pairwise(edges)), list(range(count)))


def pairs_by_the_recipe(text, length, rng):
    """The recipe followed literally, a sentence and a token at a time."""
    documents = [[list(range(*text.sentences[i : i + 2])) for i in range(*bounds)] for bounds in text.documents]
    for document in documents:
        target, waiting = rng.randint(2, length - 3) if rng.random() < 0.1 else length - 3, list(document)
        while waiting:
            chunk = []
            while waiting and sum(map(len, chunk)) < target:
                chunk.append(waiting.pop(0))
            cut = rng.randint(1, max(len(chunk) - 1, 1))
            a, b = sum(chunk[:cut], []), sum(chunk[cut:], [])
            if is_random := (not b or rng.random() < 0.5):
                other, b, waiting = rng.choice(documents), [], chunk[cut:] + waiting
                for sentence in other[rng.randrange(len(other)) :]:
                    b += sentence
                    if len(b) >= target - len(a):
                        break
            while len(a) + len(b) > length - 3:
                (a if len(a) > len(b) else b).pop(rng.choice([0, -1]))
            yield a[0], len(a), b[0], len(b), is_random


def test_pairs_have_the_statistics_of_the_recipe():
    text = make_text(4000)
    starts = set(text.sentences)

    def statistics(pairs):
        a_start, a, b_start, b, is_random = np.array([pair[:5] for pair in pairs]).T
        fronts = [np.mean([start in starts for start in side]) for side in (a_start, b_start)]
        return [len(a), a.mean(), a.std(), b.mean(), b.std(), is_random.mean(), np.mean(a + b == 125), *fronts]

    found = statistics(list(examples.pairs(text, 128, 0.1, random.Random(1))))
    assert found == pytest.approx(statistics(list(pairs_by_the_recipe(text, 128, random.Random(2)))), rel=0.03)
    assert 0.5 < found[5] < 0.65


@given(st.integers(0, 1000), st.integers(8, 200))
def test_true_pairs_follow_on_and_random_ones_come_from_elsewhere(seed, length):
    text = make_text(40, seed)
    ends = [text.sentences[end] for _, end in text.documents]
    pairs = list(examples.pairs(text, length, 0.1, random.Random(seed)))
    for a_start, a, b_start, b, is_random, _ in pairs:
        a_document, a_last, b_document, b_last = np.searchsorted(
            ends, [a_start, a_start + a - 1, b_start, b_start + b - 1], "right"
        )
        assert a >= 1 and b >= 1 and a + b + 3 <= length and (a_document, b_document) == (a_last, b_last)
        assert (a_document != b_document) if is_random else (a_document == b_document and b_start >= a_start + a)
    assert sum(pair[5] for pair in pairs) == len(text.tokens)


@given(st.integers(0, 1000), st.integers(8, 200))
def test_runs_use_every_token_once(seed, length):
    text = make_text(5, seed)
    for source in (text, examples.joined(text, -1)):
        spans = [source.tokens[start : start + size] for start, size, *_ in examples.runs(source, length)]
        assert max(map(len, spans)) <= length - 2
        assert [token for span in spans for token in span if token >= 0] == text.tokens.tolist()


def make_rows(seed, rows, length, per_row):
    text = make_text(rows + 30, seed)
    tokens = np.random.default_rng(seed).choice([7, 8, *range(9, 15)], len(text.tokens))
    placed = packing.place(examples.pairs(text, length, 0.3, random.Random(seed)), rows, length, per_row)
    return tokens, placed, packing.assemble(tokens, placed, rows, length, per_row, TOKENIZER)


@given(st.integers(0, 1000), st.integers(8, 300), st.integers(1, 5))
def test_packing_keeps_each_example_whole_and_apart(seed, length, per_row):
    tokens, placed, rows = make_rows(seed, 6, length, per_row)
    for a_start, a, b_start, b, is_random, _, row, slot, column in placed:
        mine = rows["example_ids"][row] == slot + 1
        pair = [2, *tokens[a_start : a_start + a], 3, *tokens[b_start : b_start + b], 3]
        assert rows["input_ids"][row, mine].tolist() == pair
        assert rows["token_type_ids"][row, mine].tolist() == [0] * (a + 2) + [1] * (b + 1)
        assert rows["position_ids"][row, mine].tolist() == list(range(len(pair)))
        assert (rows["cls_positions"][row, slot], rows["next_sentence_labels"][row, slot]) == (column, is_random)
    assert rows["next_sentence_weights"].sum() == len(placed)
    assert not rows["input_ids"][rows["example_ids"] == 0].any()


@given(st.integers(0, 1000), st.integers(8, 300), st.integers(1, 5), st.floats(0.01, 0.9), st.booleans())
def test_masking_takes_each_examples_count_and_changes_nothing_else(seed, length, per_row, rate, whole_word):
    _, placed, before = make_rows(seed, 4, length, per_row)
    after = masking.mask(before, masking.Masking(rate, whole_word=whole_word), TOKENIZER, np.random.default_rng(seed))
    chosen = np.zeros((4, length), bool)
    for row in range(4):
        used = after["masked_weights"][row] > 0
        positions = after["masked_positions"][row, used]
        assert (np.diff(positions) > 0).all()
        assert (after["masked_ids"][row, used] == before["input_ids"][row, positions]).all()
        chosen[row, positions] = True
    assert (after["input_ids"] == before["input_ids"])[~chosen].all()
    assert (before["input_ids"][chosen] > 4).all()
    for _, a, _, b, _, _, row, slot, _ in placed:
        mine = before["example_ids"][row] == slot + 1
        wanted, ids, taken = max(1, round((a + b + 3) * rate)), before["input_ids"][row, mine], chosen[row, mine]
        begins = ~np.isin(ids, [7, 8]) | (np.roll(ids, 1) <= 4) | (not whole_word)
        words = [taken[word] for word in np.split(np.arange(len(ids)), np.flatnonzero(begins)[1:]) if ids[word[0]] > 4]
        assert all(word.all() or not word.any() for word in words)
        assert taken.sum() <= wanted
        assert all(taken.sum() + len(word) > wanted for word in words if not word.any())


@given(st.integers(0, 1000), st.integers(8, 300), st.integers(1, 5), st.floats(0.01, 0.9))
def test_masking_pieces_is_masking_words_when_each_word_is_one_piece(seed, length, per_row, rate):
    _, _, rows = make_rows(seed, 4, length, per_row)
    rows["input_ids"][np.isin(rows["input_ids"], [7, 8])] = 5
    pieces, words = (
        masking.mask(rows, masking.Masking(rate, whole_word=whole), TOKENIZER, np.random.default_rng(seed))
        for whole in (False, True)
    )
    np.testing.assert_equal(pieces, words)


@pytest.mark.parametrize("mask, random_share, keep", [(0.8, 0.1, 0.1), (0.0, 0.8, 0.2)])
def test_masking_rates_match_the_recipe(mask, random_share, keep):
    _, _, before = make_rows(0, 2000, 128, 3)
    after = masking.mask(before, masking.Masking(0.15, mask, random_share, keep), TOKENIZER, np.random.default_rng(0))
    used = after["masked_weights"] > 0
    became = np.take_along_axis(after["input_ids"], after["masked_positions"], 1)[used]
    by_chance = random_share / len(PIECES)
    assert used.sum() / (before["example_ids"] > 0).sum() == pytest.approx(0.15, abs=0.003)
    assert np.mean(became == TOKENIZER.mask_id) == pytest.approx(mask + by_chance, abs=0.01)
    assert np.mean(became == after["masked_ids"][used]) == pytest.approx(keep + by_chance, abs=0.01)
    assert set(became) == set(range(len(PIECES)))
    assert np.bincount(after["masked_positions"][used])[1:126].min() > 200


def test_the_number_of_slots_follows_from_length_and_rate():
    assert [masking.Masking().slots(*shape) for shape in [(128, 1), (128, 3), (512, 1), (512, 7)]] == [19, 20, 77, 80]


def test_left_to_right_predicts_the_next_piece_inside_each_example():
    _, placed, rows = make_rows(0, 6, 64, 3)
    after = masking.next_tokens(rows)
    used = after["masked_weights"][:, :-1] > 0
    assert (after["masked_ids"][:, :-1] == rows["input_ids"][:, 1:])[used].all()
    assert after["masked_weights"].sum() == used.sum() == (rows["example_ids"] > 0).sum() - len(placed)


@pytest.mark.parametrize("size", [1, 2, 3, 100, 4097])
def test_each_epoch_is_a_new_permutation(size):
    first, second = ([shuffled(epoch * size + index, size, [7]) for index in range(size)] for epoch in (0, 10**9))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 100 or np.mean(np.equal(first, second)) < 0.1
