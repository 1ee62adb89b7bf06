import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TOKENIZER
from support.sampling import make_text, templates

from bertjax.data.sampling import examples
from bertjax.errors import UserError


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
            yield examples.Excerpt(a[0], len(a), b[0], len(b), is_random)


def test_pairs_have_the_statistics_of_the_recipe():
    text = make_text(4000)
    starts = set(text.sentences)

    def statistics(pairs):
        a_start, a, b_start, b, is_random, _ = np.array(pairs).T
        fronts = [np.mean([start in starts for start in side]) for side in (a_start, b_start)]
        return [len(a), a.mean(), a.std(), b.mean(), b.std(), is_random.mean(), np.mean(a + b == 125), *fronts]

    found = statistics(list(examples.pairs(text, 128, TOKENIZER.template, 0.1, random.Random(1))))
    assert found == pytest.approx(statistics(list(pairs_by_the_recipe(text, 128, random.Random(2)))), rel=0.03)
    assert 0.5 < found[5] < 0.65


@given(st.integers(0, 1000), st.integers(8, 200), templates)
def test_true_pairs_follow_on_and_random_ones_come_from_elsewhere(seed, length, template):
    text = make_text(40, seed)
    ends = [text.sentences[end] for _, end in text.documents]
    pairs = list(examples.pairs(text, length, template, 0.1, random.Random(seed)))
    for a_start, a, b_start, b, is_random, _ in pairs:
        a_document, a_last, b_document, b_last = np.searchsorted(
            ends, [a_start, a_start + a - 1, b_start, b_start + b - 1], "right"
        )
        assert a >= 1 and b >= 1 and a + b + template.overhead(True) <= length
        assert (a_document, b_document) == (a_last, b_last)
        assert (a_document != b_document) if is_random else (a_document == b_document and b_start >= a_start + a)
    assert sum(pair.consumed for pair in pairs) == len(text.tokens)


@given(st.integers(0, 1000), st.integers(8, 200), templates)
def test_single_spans_use_every_token_once(seed, length, template):
    text = make_text(5, seed)
    for source in (text, examples.joined(text, [-1] * len(template.after))):
        spans = [
            source.tokens[start : start + size] for start, size, *_ in examples.single_spans(source, length, template)
        ]
        assert max(map(len, spans)) <= length - template.overhead(False)
        assert [token for span in spans for token in span if token >= 0] == text.tokens.tolist()


def test_joined_documents_have_the_separator_between_them():
    text = examples.Documents(np.arange(5), sentences=[0, 2, 3, 5], documents=[(2, 3), (0, 2)], identities=[0, 1])
    joined = examples.joined(text, [8, 9])
    assert (joined.tokens.tolist(), joined.sentences) == ([3, 4, 8, 9, 0, 1, 2], [0, 4, 6, 7])


def test_a_length_that_the_special_tokens_fill_is_refused():
    with pytest.raises(UserError, match="3 special tokens.*at least 5"):
        next(examples.pairs(make_text(3), 4, TOKENIZER.template, 0.1, random.Random(0)))
