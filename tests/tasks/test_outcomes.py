"""Every figure against scikit-learn, SciPy or a plain count, on whole files and on resamples of them."""

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scores import plain_answer_scores, plain_entity_scores

from bertjax.data.labelled.conll import entities
from bertjax.tasks import outcomes
from bertjax.tasks.outcomes import Mistake

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
few = settings(max_examples=30, derandomize=True, deadline=None, database=None)


@st.composite
def files_of(draw, case):
    """Cases, and a resample of their indices."""
    cases = draw(st.lists(case, min_size=2, max_size=25))
    chosen = draw(st.lists(st.integers(0, len(cases) - 1), min_size=2, max_size=25))
    return cases, np.array(chosen)


def reference(gold, predicted, average=None, labels=None):
    """Precision, recall, F1 and support."""
    return sklearn.metrics.precision_recall_fscore_support(
        gold, predicted, average=average, labels=labels, zero_division=0
    )


def averages(*arguments):
    return dict(zip(("precision", "recall", "f1"), reference(*arguments), strict=False))


def figures(by_class):
    return np.array([[each.precision, each.recall, each.f1, each.support] for each in by_class.values()]).T


@few
@given(st.data(), st.integers(2, 5))
def test_classes_agree_with_scikit_learn(data, count):
    labels = list("edcba"[:count])
    cases, chosen = data.draw(files_of(st.tuples(st.sampled_from(labels), st.sampled_from(labels))))
    gold, predicted = np.array(cases).T
    found = outcomes.Classes(gold, predicted, labels, confidences=np.ones(len(gold)))

    expected = reference(gold, predicted, labels=labels)
    np.testing.assert_allclose(figures(found.by_class()), expected)
    assert found.confusion() == (labels, sklearn.metrics.confusion_matrix(gold, predicted, labels=labels).tolist())
    gold, predicted = gold[chosen], predicted[chosen]
    scored = labels[1:] if count == 2 else None
    scores = found.scores_of(chosen)
    assert 0 <= scores.pop("calibration_error") <= 1
    assert scores == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(gold, predicted),
            **averages(gold, predicted, "macro", scored),
            "macro_f1": averages(gold, predicted, "macro", None)["f1"],
            "matthews": sklearn.metrics.matthews_corrcoef(gold, predicted),
        }
    )


@few
@given(files_of(st.tuples(st.sets(st.sampled_from("abc")), st.sets(st.sampled_from("abc")))))
def test_label_sets_agree_with_scikit_learn(file):
    cases, chosen = file
    found = outcomes.LabelSets(*zip(*cases, strict=True), labels="abc", probabilities=[])
    gold, predicted = np.array([[[label in own for label in "abc"] for own in case] for case in cases]).swapaxes(0, 1)

    expected = reference(gold, predicted)
    np.testing.assert_allclose(figures(found.by_class()), expected)
    gold, predicted = gold[chosen], predicted[chosen]
    assert found.scores_of(chosen) == pytest.approx(
        {
            **averages(gold, predicted, "micro"),
            "macro_f1": averages(gold, predicted, "macro")["f1"],
            "accuracy": sklearn.metrics.accuracy_score(gold, predicted),
        }
    )


@few
@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@given(files_of(st.tuples(st.integers(0, 5), st.integers(-40, 40).map(lambda tenths: tenths / 10))))
def test_numbers_agree_with_scipy(file):
    cases, chosen = file
    gold, predicted = np.array(cases).T
    expected = {
        "pearson": np.nan_to_num(scipy.stats.pearsonr(gold[chosen], predicted[chosen]).statistic),
        "spearman": np.nan_to_num(scipy.stats.spearmanr(gold[chosen], predicted[chosen]).statistic),
    }
    assert outcomes.Numbers(gold, predicted).scores_of(chosen) == pytest.approx(expected, abs=1e-9)


@few
@given(files_of(st.lists(st.tuples(*[st.sampled_from(["O", "B-A", "I-A", "B-B", "I-B"])] * 2), min_size=1, max_size=5)))
def test_entities_agree_with_scikit_learn_on_the_spans_that_either_side_marks(file):
    cases, chosen = file
    gold, predicted = zip(*(zip(*sentence, strict=True) for sentence in cases), strict=True)
    found = outcomes.Entities(gold, predicted, words=gold)
    expected = plain_entity_scores([gold[index] for index in chosen], [predicted[index] for index in chosen])
    assert found.scores_of(chosen) == pytest.approx(expected)

    actual, guessed = (
        {(number, each.start, each.end): each.type for number, tags in enumerate(side) for each in entities(tags)}
        for side in (gold, predicted)
    )
    spans = list(actual | guessed)
    if not spans:
        assert found.by_class() == {}
        return
    sides = [[side.get(span, "O") for span in spans] for side in (actual, guessed)]
    types = list(found.by_class())
    by_type = reference(*sides, labels=types)
    np.testing.assert_allclose(figures(found.by_class()), by_type)
    assert found.confusion().counts == sklearn.metrics.confusion_matrix(*sides, labels=[*types, "O"]).tolist()
    assert found.scores() == pytest.approx(averages(*sides, "micro", types))


ANSWERS = st.sampled_from(["", "the cat", "a black cat", "dog", "公园"])


@few
@given(files_of(st.tuples(st.lists(ANSWERS.filter(bool), max_size=2), ANSWERS)))
def test_a_question_counts_as_often_as_it_is_drawn(file):
    cases, chosen = file
    gold, predicted = zip(*cases, strict=True)
    found = outcomes.Answers(gold, predicted, questions=[""] * len(gold), confidences=[])
    drawn = [[side[index] for index in chosen] for side in (gold, predicted)]
    assert found.scores_of(chosen) == pytest.approx(plain_answer_scores(*drawn))


def test_mistakes_name_both_sides_and_how_sure_or_far_off_the_model_was():
    chances = [{"a": 0.9, "b": 0.1}, {"a": 0.6, "b": 0.25}]
    every_kind = [
        (outcomes.Classes("aa", "ab", "ab", [0.9, 0.8]), Mistake(1, "a", "b", 0.8)),
        (outcomes.LabelSets(["a", "b"], ["a", "a"], "ab", chances), Mistake(1, "b", "a", 0.75)),
        (outcomes.Numbers([1, 2], [1, 0.5]), Mistake(1, "2", "0.5", 1.5)),
        (outcomes.ChosenOptions([0, 0], [0, 1], ["pq", "rs"], [0.9, 0.8]), Mistake(1, "r", "s", 0.8)),
        (outcomes.Answers([["x y"], ["x", "x"]], ["x", "z"], ["", ""], [0.9, 0.8]), Mistake(1, "x", "z", 0.8)),
        (
            outcomes.Entities([["O"], ["B-P", "I-P"]], [["O"], ["B-P", "O"]], [["so"], ["Ann", "Lee"]]),
            Mistake(1, "Ann Lee (P)", "Ann (P)", 2),
        ),
    ]
    for found, expected in every_kind:
        assert list(found.mistakes()) == [expected]
