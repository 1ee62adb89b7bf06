"""The one reader: every format gives the same rows, and the log says what was used."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.data import tables
from bertjax.data.labelled import labels, sources
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import progress

COLUMNS = {"id": ["007", "008"], "Text": ['He said "no",\ntwice', "=1+1 é"], "Text Pair": ["a", "b"], "label": [1, 0]}
EXPECTED = [('He said "no",\ntwice', "a", "1"), ("=1+1 é", "b", "0")]
GRID = [list(COLUMNS), *map(list, zip(*COLUMNS.values(), strict=True))]


def read(location, **keys):
    data = ReadOptions(**keys)
    return [
        (*tables.texts(row, data), labels.read_label(row, data))
        for row in tables.read(TableSource(str(location)), data)
    ]


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def save_workbook(file, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"
    workbook.save(file)
    return file


def save_dataset(folder, content):
    """As `datasets` does it: Arrow's format without an index, in shards."""
    folder.mkdir(parents=True)
    for index in range(len(content)):
        with pyarrow.ipc.new_stream(folder / f"data-{index}.arrow", content.schema) as writer:
            writer.write_table(content.slice(index, 1))
    shards = [{"filename": f"data-{index}.arrow"} for index in range(len(content))]
    (folder / "state.json").write_text(json.dumps({"_data_files": shards}))


def save_zstd(file, text):
    with pyarrow.CompressedOutputStream(str(file), "zstd") as stream:
        stream.write(text.encode())


LINES = "".join(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in GRID[1:])
SAVERS = {
    "a.csv": lambda file: file.write_text(delimited(GRID)),
    "a.txt": lambda file: file.write_text(delimited(GRID, "|")),
    "a.tsv.gz": lambda file: file.write_bytes(gzip.compress(delimited(GRID, "\t").encode())),
    "a.csv.zst": lambda file: save_zstd(file, delimited(GRID)),
    "a.jsonl.zst": lambda file: save_zstd(file, LINES),
    "a.json": lambda file: file.write_text(LINES),
    "a.parquet": lambda file: pyarrow.parquet.write_table(pyarrow.table(COLUMNS), file),
    "a.feather": lambda file: pyarrow.feather.write_feather(pyarrow.table(COLUMNS), file),
    "saved": lambda file: save_dataset(file, pyarrow.table(COLUMNS)),
    "a.xlsx": lambda file: save_workbook(file, notes=[["Read me"]], data=[["Reviews"], [], *GRID, [], GRID[0]]),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_rows_and_names_its_columns(tmp_path, warnings, name):
    SAVERS[name](tmp_path / name)
    assert read(tmp_path / name) == EXPECTED
    assert "columns used: Text, Text Pair, label. Left out: id." in warnings.text


def test_the_second_text_can_be_left_out_or_demanded(write, warnings):
    source = write("a.csv", delimited(GRID))
    assert [pair for _, pair, _ in read(source, text_pair="none")] == [None, None]
    assert "Left out: id, Text Pair." in warnings.text
    assert [row[:2] for row in read(source, text="text_pair")] == [("a", None), ("b", None)]
    with pytest.raises(UserError, match="line 2, has no 'other'.*data.text_pair"):
        read(source, text_pair="other")


@given(
    rows=st.lists(st.lists(st.text(' ,;\t"\na=é', max_size=5), min_size=2, max_size=2), max_size=5),
    delimiter=st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_saves_is_read_back_exactly(tmp_path_factory, rows, delimiter):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    saved = [[str(number), *row] for number, row in enumerate(rows)]
    file.write_text(delimited([["id", "text", "note"], *saved], delimiter))
    assert [row.values for row in tables.rows(TableSource(str(file)), ReadOptions(), WantedColumns(["text"]))] == saved


def test_a_space_may_come_before_a_quoted_cell(write):
    assert read(write("a.csv", 'label, text\n1, "a, b"\n')) == [("a, b", None, "1")]


def test_a_lone_column_needs_no_quotes_and_may_hold_its_own_name(write):
    assert [text for text, _, _ in read(write("a.csv", 'text\na, b\ntext\n"c\nd"\n'))] == ["a, b", "text", "c\nd"]


def test_a_cell_that_says_text_is_not_taken_for_the_header(write, tmp_path):
    rows = [["id", "kind", "review"], ["1", "text", "good"], ["2", "image", "bad"]]
    for source in (write("a.csv", delimited(rows)), save_workbook(tmp_path / "a.xlsx", one=rows)):
        with pytest.raises(UserError, match="no column called 'text'; its first line is 'id,kind,review'"):
            read(source)


def test_rows_are_read_as_they_are_asked_for(write):
    rows = tables.read(write("a.csv", "text,label\n" + "a,1\n" * 100 + "a,b,c\n"), ReadOptions())
    assert next(rows).get("text") == "a"
    with pytest.raises(UserError, match="line 102"):
        list(rows)


def test_sheets_are_never_guessed_between(tmp_path):
    file = save_workbook(tmp_path / "a.xlsx", old=GRID[:2], new=GRID)
    with pytest.raises(UserError, match="'old', 'new'.*data.sheet"):
        read(file)
    assert read(file, sheet="new") == EXPECTED
    with pytest.raises(UserError, match="no sheet called 'nw'. It has old, new"):
        read(file, sheet="nw")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "not a readable .xlsx"),
        ("a.xls", "Save it as .xlsx or CSV"),
        ("a.parquet", "not a readable Parquet"),
        ("a.arrow", "not a readable Arrow"),
        ("a.csv.zst", "truncated or damaged"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(write, name, message):
    with pytest.raises(UserError, match=message):
        read(write(name, "text,label\na,1\n"))


def test_a_saved_datasets_splits_are_found_and_its_classes_named(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}, "text": {"_type": "Value"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    content = pyarrow.table({"text": ["a", "b", "c"], "label": [1, 0, -1]}, metadata=metadata)
    for split in ("train", "validation"):
        save_dataset(tmp_path / "set" / split, content)
    (tmp_path / "set/dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    found = sources.find(ReadOptions(path=str(tmp_path / "set")))
    assert list(found) == ["train", "dev"] and sources.single(ReadOptions(path=str(tmp_path / "set"))) == found["dev"]
    assert [label for _, _, label in read(found["dev"])] == ["good", "bad", None]

    pyarrow.parquet.write_table(content, tmp_path / "a.parquet")
    assert [label for _, _, label in read(tmp_path / "a.parquet")] == ["1", "0", None]
    assert [label for _, _, label in read(tmp_path / "a.parquet", labels="good,bad")] == ["good", "bad", None]


@pytest.mark.slow
def test_what_the_datasets_library_saves_is_read(tmp_path):
    import datasets

    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "tags": datasets.List(datasets.ClassLabel(names="O B-PER".split())),
    }
    split = datasets.Dataset.from_dict(
        {"tokens": [["Al", "ran"]] * 2, "tags": [[1, 0]] * 2}, datasets.Features(features)
    )
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    found = sources.find(ReadOptions(path=str(tmp_path / "set")))
    assert [list(map(str, row.get("tags"))) for row in tables.read(found["train"], ReadOptions())] == [
        ["B-PER", "O"]
    ] * 2


@pytest.mark.parametrize("last", ["Total,,11.0", ",Total:,7", ",sum,", "Average,4,0.5\nTotal,,2"])
def test_a_row_of_totals_is_refused_or_skipped_on_request(write, warnings, last):
    source = write("a.csv", f"id,text,label\n1,good,1\n2,bad,0\n{last}\n")
    with pytest.raises(UserError, match="line 4, looks like a spreadsheet's summary row"):
        read(source)
    assert len(read(source, skip_bad_rows=True)) == 2 and "line 4, looks like" in warnings.text


@pytest.mark.parametrize(
    "rows", ["1,good,1\n2,bad,0\n,average,0", ",Total,5\n2,bad,0", "1,a,1\nTotal,petrol is dear,0"]
)
def test_the_same_words_may_be_examples(write, rows):
    assert len(read(write("a.csv", f"id,text,label\n{rows}"))) == rows.count("\n") + 1


def test_long_reading_shows_progress_and_short_reading_does_not(write, warnings, monkeypatch):
    source = write("a.csv", delimited(GRID))
    monkeypatch.setattr(progress, "SECONDS", float("inf"))
    read(source)
    assert "so far" not in warnings.text
    monkeypatch.setattr(progress, "SECONDS", 0)
    read(source)
    assert "a.csv: 2 so far." in warnings.text
