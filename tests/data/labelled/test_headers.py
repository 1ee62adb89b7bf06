"""Which row, column and file is read: what the user says settles it, and a tie is refused."""

import csv
import io
import json

import openpyxl
import pytest

from bertjax.data import tables
from bertjax.data.labelled import inputs, sources
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError

TABLE = [["ID", "Review", "Date"], [101, "great film", "May"], [102, "awful film", "June"]]
REVIEWS = ["great film", "awful film"]


@pytest.fixture(params=["comma", "semicolon", "workbook"])
def save(request, write, tmp_path):
    def save(rows):
        if request.param != "workbook":
            text = io.StringIO()
            csv.writer(text, delimiter="," if request.param == "comma" else ";").writerows(rows)
            return write("a.csv", text.getvalue())
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(tmp_path / "a.xlsx")
        return TableSource(str(tmp_path / "a.xlsx"))

    return save


def texts(source, needs=None, **flags):
    with inputs.open_file(source.location, inputs.InputOptions(**flags), needs or inputs.InputColumns()) as file:
        return [text for given in file.read() for text in given.texts()]


@pytest.mark.parametrize(
    "above",
    [[["Review"], []], [["review", "", ""]], [["Review"], ["May 2024"], []], [["Exported by", "Ann", "today"]]],
    ids=["title", "padded title", "subtitle", "full row"],
)
def test_what_stands_above_the_header_is_not_taken_for_it(save, above):
    assert texts(save([*above, *TABLE]), text="Review") == REVIEWS


def test_a_header_under_a_full_row_is_known_by_the_numbers_under_it(save):
    assert texts(save([["Exported", "by", "Ann"], ["id", "text", "day"], *TABLE[1:]])) == REVIEWS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["by", "Ann"], ["who", "text"], ["Al", "good"]], "Row 2 has that name but looks like data.*--header-row 2"),
        ([["text", "all"], ["who", "text", "day"], ["Al", "good", "May"]], "row 1 or row 2.*--header-row 2"),
    ],
)
def test_a_doubtful_header_is_refused_until_its_row_is_given(save, rows, message):
    with pytest.raises(UserError, match=message):
        texts(save(rows))
    assert texts(save(rows), header_row=2) == ["good"]


def test_a_cell_that_says_text_drops_no_rows_above_it(save):
    with pytest.raises(UserError, match="no column called 'text'"):
        texts(save([["review"], *[["good"]] * 4, ["text"], ["bad"]]))


@pytest.mark.parametrize("first", [[], [["ID", "Text"]]], ids=["no header", "the same header"])
def test_listed_columns_outrank_a_cell_that_looks_like_a_header(save, first):
    assert texts(save([*first, ["a", "text"], ["b", "good"]]), columns="id,text") == ["text", "good"]


def test_a_format_or_a_second_text_that_was_ruled_out_is_not_guessed(write):
    with pytest.raises(UserError, match="no column called 'text'"):
        texts(write("a.txt", "id,text\n1,good\n"), format="tsv")
    assert texts(write("a.txt", "a ||| b\n"), inputs.InputColumns(splits_lines=True), text_pair="none") == ["a ||| b"]


def test_two_delimiters_that_fit_are_refused(write):
    with pytest.raises(UserError, match="separated by ',' or by ';'"):
        texts(write("a.csv", "good;4,5\nbad;1,5\n"), columns="text,stars")


def test_a_lone_column_keeps_its_empty_rows(save):
    assert texts(save([["text"], ["good"], [""], [], ["bad"], []])) == ["good", "", "", "bad"]


def test_a_lone_column_of_a_csv_file_is_csv(write):
    assert texts(write("a.csv", 'text\na\tb\n"two\nlines"\na 5" screen\n')) == ["a\tb", "two\nlines", 'a 5" screen']


@pytest.mark.parametrize("record", [{"text": "a", "Text": "b"}, {"Text": "b", "text": "a"}])
def test_of_names_that_differ_in_case_every_command_takes_the_exact_one(write, record):
    for source in (
        write("a.jsonl", json.dumps(record)),
        write("a.csv", f"{','.join(record)}\n{','.join(record.values())}"),
    ):
        for name, expected in record.items():
            assert [row.get(name) for row in tables.read(source, ReadOptions(text=name))] == [expected]
            assert texts(source, text=name) == [expected]
        assert texts(source) == ["a"]
        with pytest.raises(UserError, match="more than one column called 'TEXT'"):
            texts(source, text="TEXT")


@pytest.mark.parametrize("other", ["train_part2.csv", "train (1).csv", "train-new.csv", "dev2.csv"])
def test_a_file_that_looks_like_more_of_a_split_is_not_passed_over(write, tmp_path, other):
    for name in ("train.csv", "dev.csv", "train_full.csv", "dev_ids.csv", "train_notes.txt", other):
        write(name, "")
    with pytest.raises(UserError, match="beside (train|dev).csv.*Join them"):
        sources.find(ReadOptions(path=str(tmp_path)))
    chosen = sources.find(ReadOptions(path=str(tmp_path), train="train.csv", dev="dev.csv"))
    assert sources.find(ReadOptions(path=str(tmp_path)), has_begun=True) == chosen
    (tmp_path / other).unlink()
    assert sources.find(ReadOptions(path=str(tmp_path))) == chosen


def test_a_named_training_file_is_not_ignored(write):
    with pytest.raises(UserError, match="data.train names another"):
        sources.find(ReadOptions(path=write("a.csv", "").location, train="b.csv"))
