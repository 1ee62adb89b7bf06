import itertools

import hypothesis
import hypothesis.strategies as st
import support

from bertjax.data.sampling import recipe


def documents_of(text):
    sentences = [tuple(text.tokens[start:stop]) for start, stop in itertools.pairwise(text.sentences)]
    return [sentences[first:stop] for first, stop in text.documents]


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.lists(st.integers(0, 59), max_size=120), st.randoms(use_true_random=False))
def test_exactly_the_passages_that_are_not_trained_on_are_scored(tmp_path_factory, repeated, rng):
    documents = [[f"{first[:-1]} {first}" * 2 for first in document] for document in support.documents()]
    documents += [documents[number][1:4] for number in repeated]
    rng.shuffle(documents)
    parts = support.open_parts(tmp_path_factory.mktemp("corpus"), support.as_lines(documents), held_out=0.2)
    training_text = parts.read([parts.training_section(0, 0, parts.training_counts[0])])
    trained_on = set(itertools.chain(*documents_of(training_text)))

    expected = [
        list(passage)
        for document in documents_of(parts.held_out_text)
        for is_trained_on, passage in itertools.groupby(document, trained_on.__contains__)
        if not is_trained_on
    ]
    assert documents_of(recipe.unseen_text(parts)) == expected


def test_a_short_sentence_that_recurs_by_itself_is_scored(tmp_path):
    documents = [["Ban.", *(f"{first[:-1]} {first}" * 2 for first in rest)] for rest in support.documents()]
    parts = support.open_parts(tmp_path, support.as_lines(documents), held_out=0.2)
    assert documents_of(recipe.unseen_text(parts)) == documents_of(parts.held_out_text)
