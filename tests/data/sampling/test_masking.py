import collections
import itertools
import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import PIECES, TOKENIZER
from support.sampling import make_rows, text_ids, tokenizers
from support.toy_tokenizer import END, START, ToyTokenizer

from bertjax.data.sampling import masking, masking_graph, packing
from bertjax.data.sampling.examples import Excerpt
from bertjax.system.runtime import tensorflow
from bertjax.text.examples import Template


@given(st.integers(0, 1000), st.integers(8, 300), st.integers(1, 5), st.floats(0.01, 0.9), st.booleans(), tokenizers)
def test_masking_takes_each_examples_count_and_changes_nothing_else(seed, length, per_row, rate, whole_word, tokenizer):
    _, placed, before = make_rows(seed, 4, length, per_row, tokenizer)
    starting, continuing = text_ids(tokenizer)
    after = masking.mask(before, masking.Masking(rate, whole_word=whole_word), tokenizer, np.random.default_rng(seed))
    chosen = np.zeros((4, length), bool)
    for row in range(4):
        used = after["masked_weights"][row] > 0
        positions = after["masked_positions"][row, used]
        assert (np.diff(positions) > 0).all()
        assert (after["masked_ids"][row, used] == before["input_ids"][row, positions]).all()
        chosen[row, positions] = True
    assert (after["input_ids"] == before["input_ids"])[~chosen].all()
    assert np.isin(before["input_ids"][chosen], starting + continuing).all()
    for row, index in zip(placed.row, placed.index_in_row, strict=True):
        mine = before["example_ids"][row] == index + 1
        ids, taken = before["input_ids"][row, mine], chosen[row, mine]
        wanted = max(1, round(len(ids) * rate))
        is_text = np.isin(ids, starting + continuing)
        begins = ~np.isin(ids, continuing) | ~np.roll(is_text, 1) | (not whole_word)
        stretches = np.split(np.arange(len(ids)), np.flatnonzero(begins)[1:])
        words = [taken[word] for word in stretches if is_text[word[0]]]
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


def test_the_slots_suffice_for_examples_shorter_than_berts():
    tokenizer = ToyTokenizer(Template(before=(START,), between=(END,), after=()))
    placed = packing.place([*[Excerpt(0, 1)] * 6, Excerpt(0, 499)], 1, 512, 7, tokenizer.template)
    rows = packing.assemble(np.zeros(499, int), placed, 1, 512, 7, tokenizer)
    assert masking.mask(rows, masking.Masking(), tokenizer, np.random.default_rng(0))["masked_weights"].sum() == 75


def chosen_places(after):
    chosen = np.zeros(after["input_ids"].shape, bool)
    row, slot = np.nonzero(after["masked_weights"])
    chosen[row, after["masked_positions"][row, slot]] = True
    return chosen


def copies_of(ids, count):
    """Rows that each hold one example of these ids."""
    input_ids = np.tile(np.array([TOKENIZER.cls_id, *ids, TOKENIZER.sep_id], np.int32), (count, 1))
    return {
        "input_ids": input_ids,
        "example_ids": np.ones(input_ids.shape, np.int16),
        "cls_positions": np.zeros((count, 1), np.int32),
    }


def test_each_set_of_whole_words_is_as_likely_as_when_the_words_are_shuffled():
    sizes, wanted, count = [1, 3, 2, 1, 2, 1], 4, 20_000
    expected = collections.Counter()
    for order in itertools.permutations(range(len(sizes))):
        taken = []
        for word in order:
            if sum(sizes[other] for other in taken) + sizes[word] <= wanted:
                taken.append(word)
        expected[tuple(sorted(taken))] += count / math.factorial(len(sizes))

    rows = copies_of([piece for size in sizes for piece in [5, *[7] * (size - 1)]], count)
    after = masking.mask(rows, masking.Masking(wanted / 12, whole_word=True), TOKENIZER, np.random.default_rng(0))
    word_starts = np.cumsum([1, *sizes[:-1]])
    found = collections.Counter(tuple(np.flatnonzero(row)) for row in chosen_places(after)[:, word_starts])
    assert found.keys() == expected.keys()
    assert scipy.stats.chisquare([found[words] for words in expected], list(expected.values())).pvalue > 0.001


def test_ngrams_have_each_length_in_proportion_to_its_inverse():
    rows = copies_of([5, 7] * 8000, 40)
    recipe = masking.Masking(0.01, whole_word=True, ngram=3)
    chosen = chosen_places(masking.mask(rows, recipe, TOKENIZER, np.random.default_rng(0)))
    assert (chosen.sum(axis=1) == 160).all()
    starts, stops = np.flatnonzero(np.diff(chosen.ravel())).reshape(-1, 2).T
    shares = np.bincount(stops - starts) / len(starts)
    assert shares[[2, 4, 6]] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)
    assert not shares[1::2].any()


@given(st.integers(0, 1000), st.integers(8, 100), st.integers(1, 5), st.booleans(), st.integers(1, 10))
def test_a_rows_mask_depends_only_on_that_row_and_its_key(seed, length, per_row, whole_word, ngram):
    _, _, rows = make_rows(seed, 4, length, per_row)
    recipe, keys = masking.Masking(0.3, whole_word=whole_word, ngram=ngram), np.arange(4) + seed
    together = masking.mask_with_keys(rows, recipe, TOKENIZER, keys)
    alone = masking.mask_with_keys({name: array[2:3] for name, array in rows.items()}, recipe, TOKENIZER, keys[2:3])
    np.testing.assert_equal(alone, {name: array[2:3] for name, array in together.items()})


@pytest.mark.parametrize("recipe", [masking.Masking(), masking.Masking(0.4, 1, 0, 0, whole_word=True, ngram=3)])
def test_the_graph_gives_the_bytes_that_numpy_does(recipe):
    _, _, rows = make_rows(0, 60, 48, 3)
    for array in rows.values():  # The last batch is only padding.
        array[50:] = 0
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, size=60)
    dataset = tensorflow().data.Dataset.from_tensor_slices((rows, keys)).batch(25)
    batches = list(dataset.map(masking_graph.masker(recipe, TOKENIZER, 48, 3)).as_numpy_iterator())
    for name, expected in masking.mask_with_keys(rows, recipe, TOKENIZER, keys).items():
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in batches]), expected, strict=True)
