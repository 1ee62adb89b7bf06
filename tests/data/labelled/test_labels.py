import pytest

from bertjax.data import tables
from bertjax.data.labelled import labels
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError


def row(**cells):
    return tables.row_of("here", cells)


@pytest.mark.parametrize("cell", [None, "", " ", "NA", "#N/A", "n/a", "NaN", float("nan"), float("inf"), "NULL"])
def test_the_spellings_of_nothing_are_no_label(cell):
    assert labels.read_label(row(label=cell), ReadOptions()) is None


def test_a_listed_class_is_never_taken_for_nothing():
    assert labels.read_label(row(label="NA"), ReadOptions(labels="EU,NA")) == "NA"
    assert labels.read_label(row(label="None"), ReadOptions()) == "None"


def test_a_score_that_is_no_number_is_passed_on_unless_such_rows_are_skipped():
    assert labels.read_label(row(label="NaN"), ReadOptions(labels="score")) == "NaN"
    assert labels.read_label(row(label="NaN"), ReadOptions(labels="score", skip_unlabelled=True)) is None


def test_a_column_for_each_label_is_not_trained_on_as_one():
    with pytest.raises(UserError, match="names 3 columns.*task.multi_label"):
        labels.read_label(row(a="0", b="1", c="0"), ReadOptions(label="a,b,c"))
    assert labels.read_label(row(gold="neutral", label=1), ReadOptions(label="gold,label")) == "neutral"


@pytest.mark.parametrize(
    "cell",
    ["plot;acting", " acting | plot", "plot, acting,", ["plot", "acting"], '["plot", "acting"]', "['plot', 'acting']"],
)
def test_several_labels_in_one_cell(cell):
    assert labels.read_labels(row(label=cell), ReadOptions()) == ("acting", "plot")


@pytest.mark.parametrize(
    ("cell", "keys", "expected"),
    [
        ("", {}, ()),
        (None, {}, ()),
        ([], {}, ()),
        ("NA", {}, None),
        ([3, 1.0], {}, ("1", "3")),
        ("1,0", {}, ("0", "1")),
        ("food, drink/price", {"label_separator": "/"}, ("food, drink", "price")),
    ],
)
def test_no_labels_numbers_and_a_separator_of_ones_own(cell, keys, expected):
    assert labels.read_labels(row(label=cell), ReadOptions(**keys)) == expected


def test_several_labels_in_columns_of_their_own():
    data = ReadOptions(label="plot,Acting,music")
    assert labels.read_labels(row(plot=1.0, acting="TRUE", music=""), data) == ("Acting", "plot")
    assert labels.read_labels(row(plot="x", acting=False, music="no"), data) == ("plot",)
    assert labels.read_labels(row(plot=-1, acting=0, music=1), data) is None
    assert labels.read_labels(row(text="a"), data) is None
    with pytest.raises(UserError, match="0.4 under 'plot'"):
        labels.read_labels(row(plot=0.4, acting=0, music=1), data)
    with pytest.raises(UserError, match="no column 'Acting'"):
        labels.read_labels(row(plot=1, actng=0), data)


def test_a_list_of_zeros_and_ones_is_not_taken_for_two_labels():
    with pytest.raises(UserError, match="a 0 or 1 for each class"):
        labels.read_labels(row(label=[0, 1, 0, 0]), ReadOptions())


@pytest.mark.parametrize(
    ("found", "known", "marks"),
    [
        ("0 1 2 -1", "", "-1"),
        ("yes no - -1", "", "- -1"),
        ("0 1 -1", "0 1", "-1"),
        ("-1 0 1", "", ""),
        ("-2 -1 0 1 2", "", ""),
        ("+ -", "", ""),
        ("0 1 2 -1", "-1 0 1 2", ""),
    ],
)
def test_a_minus_is_a_class_only_on_a_scale_or_if_listed(found, known, marks):
    assert labels.no_label_marks(found.split(), known.split()) == set(marks.split())


def test_joined_labels_are_told_from_classes_with_punctuation():
    assert labels.combination(["positive", "positive;acting", "negative;acting"]) == "positive;acting"
    assert labels.combination(["Food, Drink", "Travel", "0,5", "0", "5"]) is None
    assert labels.combination(["good,high", "good,low", "bad,high", "bad,low"]) is None
