"""A cell means what its writer meant: lists, numbers, labels, formulas and merged cells."""

import csv
import io
import json
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.data.labelled import squad
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import TASKS, splits
from bertjax.tasks.multi_label import MultiLabel

classification = TASKS["classification"]


def table(*rows):
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(write):
    """The labels that a task finds in a column with these cells."""

    def read(*cells, task=classification, **keys):
        source = write("a.csv", table(("text", "label"), *(("a text", cell) for cell in cells)))
        return [case.label for case in task.read(source, ReadOptions(**keys))]

    return read


@pytest.mark.parametrize(
    "cell", ["['x' 'y']", "['x'\n 'y']", "('x', 'y')", "{'y', 'x'}", "[np.str_('x'), np.str_('y')]"]
)
def test_a_printed_list_is_a_list(read, cell):
    assert read(cell, task=MultiLabel()) == [("x", "y")]
    with pytest.raises(UserError, match="line 2.*multi_label"):
        read(cell)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[x, y]", "label_separator"),
        ('c("x", "y")', "label_separator"),
        ("food, drink;travel", "label_separator"),
        ("{'x': 1}", "Give a list"),
        (str(np.arange(2000)), "whose middle NumPy left out"),
    ],
)
def test_labels_that_cannot_be_told_apart_are_refused(read, cell, message):
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        read(cell, task=MultiLabel())


@pytest.mark.parametrize(
    "answers",
    [
        {"text": np.array(["cat"], object), "answer_start": np.array([8], np.int32)},
        {"text": ["cat"], "answer_start": [8]},
        [{"text": "cat", "answer_start": 8}],
        {"text": "cat", "answer_start": 8},
    ],
)
def test_answers_are_read_as_python_prints_them(write, answers):
    source = write("a.csv", table(("question", "context", "answers"), ("Who?", "cat\r\n a cat", answers)))
    assert squad.read(source, ReadOptions())[0].label == (("cat", 8),)


def test_a_questions_named_columns_outrank_the_usual_ones(write):
    source = write(
        "a.csv", table(("question", "context", "answer", "Frage", "Antwort"), ("Who?", "a b", "a", "Wer?", "b"))
    )
    (question,) = squad.read(source, ReadOptions(text="Frage", label="Antwort"))
    assert (question.question, question.label) == ("Wer?", (("b", 2),))


@pytest.mark.parametrize(
    ("cells", "keys", "numbers"),
    [
        (["950,5", "1.200"], {}, [950.5, 1200]),
        (["950", "1.200", "1,200"], {"decimal_comma": True}, [950, 1200, 1.2]),
        (["1.200,5", "2 400", "1.000.000"], {}, [1200.5, 2400, 1e6]),
        (["1,200.5", "2,400", "2.400"], {}, [1200.5, 2400, 2.4]),
        (["\uff19\uff0e\uff15", "\u22121"], {}, [9.5, -1]),
        (["3.800", "0.500", "2"], {}, [3.8, 0.5, 2]),
    ],
)
def test_a_score_is_read_by_its_files_convention(read, cells, keys, numbers):
    assert read(*cells, labels="score", **keys) == numbers


@pytest.mark.parametrize("cells", [["950", "1.200"], ["0,5", "0.5", "1.200"], ["1.5", "1,200"], ["1_0"]])
def test_a_score_that_its_file_leaves_in_doubt_is_refused(read, cells):
    with pytest.raises(UserError, match=f"has the score '{cells[-1]}'"):
        read(*cells, labels="score")


@given(st.lists(st.integers(-(10**8), 10**8), min_size=1, max_size=4), st.sampled_from([",.", ".,", " ,", "'."]))
def test_scores_in_any_convention_are_right_or_refused(tmp_path_factory, hundredths, marks):
    numbers = [number / 100 for number in [*hundredths, 50]]
    cells = [f"{number:,}".removesuffix(".0").translate(str.maketrans(",.", marks)) for number in numbers]
    file = tmp_path_factory.getbasetemp() / "scores.csv"
    file.write_text(table(("text", "label"), *(("a", cell) for cell in cells)))
    try:
        assert [
            case.label for case in classification.read(TableSource(str(file)), ReadOptions(labels="score"))
        ] == numbers
    except UserError as error:
        assert marks == ",." and "may mark decimals or thousands" in str(error)


def test_a_stored_number_has_no_convention(write):
    source = write("a.jsonl", "\n".join(json.dumps({"text": "a", "label": label}) for label in (1.234, "0,5", 950)))
    assert [case.label for case in classification.read(source, ReadOptions(labels="score"))] == [1.234, 0.5, 950]


def test_classes_that_look_like_numbers_never_merge(read):
    assert read("1", "1.000", "01", "2.0") == ["1", "1.000", "01", "2"]
    for task in (classification, MultiLabel()):
        with pytest.raises(UserError, match="line 3, has the label '2.00', and an earlier row has '2.0'"):
            read("2.0", "2.00", task=task)
    assert read("2.0", "2.00", labels="2.0,2.00") == ["2.0", "2.00"]
    assert read("1", "1.0", labels="0,1") == ["1", "1"]


def test_a_run_that_began_with_line_feeds_in_its_cells_goes_on_with_them(write):
    def read(line_break, begun_with=()):
        source = write("a.csv", table(("text", "label"), *((f"a{line_break}{n}", n % 2) for n in range(20))))
        return splits.read(classification, ReadOptions(path=source.location), begun_with)

    as_begun = read("\n")
    assert read("\r\n") != as_begun
    assert read("\r\n", [as_begun.fingerprint("train", "dev")]) == as_begun


@pytest.fixture
def workbook(tmp_path):
    """Saves rows with openpyxl. `stored` replaces the empty value that it gives each formula."""

    def workbook(*rows, merged=(), stored=None):
        book, content = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(content)
        with zipfile.ZipFile(content) as plain, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as edited:
            for name in plain.namelist():
                part = plain.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
                edited.writestr(name, part.replace("><f>A1</f><v></v>", stored) if stored else part)
        return TableSource(str(tmp_path / "a.xlsx"))

    return workbook


@pytest.mark.parametrize("stored", [None, "><f>A1</f><v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_without_a_value_is_refused_where_it_is_used(workbook, stored):
    source = workbook(["text", "label", "other"], ["a", "x", "=A1"], [None, None, "=A1"], stored=stored)
    assert [case[:3] for case in classification.read(source, ReadOptions())] == [("a", None, "x")]
    with pytest.raises(UserError, match="row 2, has a formula in C2 with no stored value"):
        classification.read(source, ReadOptions(label="other"))


@pytest.mark.parametrize(
    ("stored", "label"),
    [(' t="str"><f>A1</f><v></v>', None), (' t="str"><f>A1</f><v>x</v>', "x"), ("><f>A1</f><v>3</v>", "3")],
)
def test_a_formula_gives_its_stored_value(workbook, stored, label):
    (case,) = classification.read(workbook(["text", "label"], ["a", "=A1"], stored=stored), ReadOptions())
    assert case.label == label


def test_a_merged_cell_labels_each_of_its_rows(workbook):
    rows = [["Reviews"], ["text", "label"], ["a", "x"], ["b"], [], ["c"], ["d", "y"]]
    cases = classification.read(workbook(*rows, merged=["A1:B1", "B3:B5", "A4:A5"]), ReadOptions())
    assert [(case.text, case.label) for case in cases] == [("a", "x"), ("b", "x"), ("c", None), ("d", "y")]
