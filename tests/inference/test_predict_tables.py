"""`predict` from a table to a table. Most use --task=tokens, which compiles nothing."""

import csv
import dataclasses
import datetime
import decimal
import gzip
import io
import json
import re
import signal
import subprocess
import sys

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax
from bertjax import predict
from bertjax.data import tables
from bertjax.data.labelled import inputs
from bertjax.data.tables import arrow, delimited, xlsx
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.output import CopiedColumns, ResultColumn, ResultColumns, ResultRow, ResultTable
from bertjax.data.tables.row import Header, Row
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.interop.bundle import Embedding, SavedTask
from bertjax.system import progress

RESULTS = ["tokens", "input_ids", "offsets", "truncated"]
GRID = [
    ["id", "Text", "", "note", "note"],
    ["007", 'the "cat",\nsat', "x", " 1,50 ", "2024-01-05"],
    ["1e5", "", "", "NA", "TRUE"],
    ["Total", "42", "", "", "Émile"],
]


@pytest.fixture
def run(command, folder, tmp_path):
    """Predicts from one file in `tmp_path` to another, and returns the log."""

    def run(source, output, *flags, code=0, task="tokens"):
        paths = ["--input", source if source == "-" else tmp_path / source, "--output", tmp_path / output]
        found, _, log = command(predict, "--model", folder, f"--task={task}", *paths, *flags)
        assert found == code, log
        return log

    return run


@pytest.fixture
def use(monkeypatch):
    """Has the command take this model, so that several runs share its compilations."""
    return lambda model: monkeypatch.setattr("bertjax.inference.command.load", lambda *_, **__: model)


def save_csv(file, rows, **options):
    with open(file, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **options).writerows(rows)


def load(file, delimiter=","):
    """Any table's rows, with the header first."""
    if file.suffix == ".xlsx":
        return [[cell.value for cell in row] for row in openpyxl.load_workbook(file).active.iter_rows()]
    if file.suffix == ".parquet":
        content = pyarrow.parquet.read_table(file)
        return [content.column_names, *(list(record.values()) for record in content.to_pylist())]
    with open(file, newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream, delimiter="\t" if file.suffix == ".tsv" else delimiter))


def records(file):
    header, *rows = load(file)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.xlsx", "out.parquet"])
def test_the_inputs_columns_come_back_unchanged_and_then_the_results(run, tmp_path, output):
    save_csv(tmp_path / "in.csv", GRID, delimiter=";")
    assert "reads the column 'Text' as text" in run("in.csv", output)
    header, *rows = [["" if cell is None else cell for cell in row] for row in load(tmp_path / output, ";")]
    assert header == [*GRID[0][:4], "note.1" if output == "out.parquet" else "note", *RESULTS]
    assert [row[:5] for row in rows] == GRID[1:]
    tokens = [row[5] if output == "out.parquet" else json.loads(row[5]) for row in rows]
    assert tokens[1] == ["[CLS]", "[SEP]"] and "cat" in tokens[0]


def test_parquet_keeps_its_types_across_row_groups(run, tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.data.tables.arrow.BATCH_ROWS", 3)
    monkeypatch.setattr(arrow, "_GROUP_ROWS", 2)
    original = pyarrow.table(
        {
            "small": pyarrow.array([None, None, 1, 2, 3], pyarrow.int8()),
            "text": pyarrow.array(["cat", None, "mat", "cat", "sat"]).dictionary_encode(),
            "at": pyarrow.array([1, 2, 3, 4, 5], pyarrow.timestamp("ns", "UTC")),
            "price": [decimal.Decimal("1.50")] * 5,
            "nested": [{"a": [index]} for index in range(5)],
        }
    )
    pyarrow.parquet.write_table(original, tmp_path / "in.parquet")
    run("in.parquet", "out.parquet")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(original.column_names).schema == pyarrow.parquet.read_schema(tmp_path / "in.parquet")
    assert written.select(original.column_names).to_pylist() == original.to_pylist()
    assert [tokens[1] for tokens in written["tokens"].to_pylist()] == ["cat", "[SEP]", "mat", "cat", "sat"]


def test_a_workbook_keeps_its_types_and_how_its_numbers_are_shown(run, tmp_path):
    book = openpyxl.Workbook()
    day = datetime.datetime(2024, 1, 5)
    for row in (["id", "text", "day", "ok"], [7, 42, day, True], [8, "cat", day, False, "a note"]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "in.xlsx")
    run("in.xlsx", "out.xlsx")
    assert [row[:5] for row in load(tmp_path / "out.xlsx")[1:]] == [
        [7, 42, day, True, None],
        [8, "cat", day, False, "a note"],
    ]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"].number_format == "000"
    run("in.xlsx", "out.csv")
    assert load(tmp_path / "out.csv")[1][:4] == ["007", "42", "2024-01-05", "True"]


def test_json_lines_bring_every_key_that_any_of_them_has(run, tmp_path):
    lines = [{"text": "cat", "id": 1, "x": 1}, {"id": 2**60, "text": "mat", "x": "b", "late": {"a": "\ud800"}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run("in.jsonl", "out.parquet")
    assert [row[:4] for row in load(tmp_path / "out.parquet")] == [
        ["text", "id", "x", "late"],
        ["cat", 1, "1", None],
        ["mat", 2**60, "b", '{"a": "\\ud800"}'],
    ]
    run("in.jsonl", "out.xlsx")
    assert load(tmp_path / "out.xlsx")[2][1] == str(2**60)  # A sheet's numbers have 15 digits.


def test_scoring_an_output_again_clashes_with_no_name(run, tmp_path):
    (tmp_path / "in.txt").write_text("cat\n\nmat\n")
    run("in.txt", "once.csv")
    run("once.csv", "twice.csv")
    header, *rows = load(tmp_path / "twice.csv")
    assert header == ["text", *RESULTS, *(name + "_2" for name in RESULTS)]
    assert [row[0] for row in rows] == ["cat", "", "mat"] and all(row[1:5] == row[5:] for row in rows)


def test_no_formula_is_made_of_text(run, tmp_path):
    texts = ["=1+1", "@cat", "-5", "+1.5e3", "-", "#N/A"]
    escaped = ["'=1+1", "'@cat", *texts[2:]]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    save_csv(tmp_path / "in.csv", [["text"], *([text] for text in texts)])

    def written(source, *flags):
        log = run(source, "out.csv", *flags)
        return [record["text"] for record in records(tmp_path / "out.csv")], "--escape-formulas" in log

    assert written("in.txt") == written("in.csv", "--escape-formulas") == (escaped, False)
    assert written("in.csv") == written("in.txt", "--no-escape-formulas") == (texts, True)
    run("in.csv", "out.xlsx")
    _, *cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in texts]


def table_of(texts, result_names=(), results=()):
    header = Header(["text", "id"])
    rows = [Row("here", header, [text, "1"]) for text in texts]
    own = CopiedColumns()
    for row in rows:
        own.add(row)
    return ResultTable(
        own,
        [ResultColumn(name, joined=name == "predicted_labels") for name in result_names],
        [ResultRow(row, list(results)) for row in rows],
    )


def test_results_are_never_formulas_and_several_labels_share_a_cell():
    stream = io.BytesIO()
    table = table_of(["a"], ["predicted_answer", "predicted_labels", "odds"], ["=cmd()", ["x", "y"], -1.5])
    delimited.write(table, stream, ",", escapes_own=False, marks_utf8=False)
    assert stream.getvalue().decode().splitlines()[1] == "a,1,'=cmd(),x;y,-1.5"


TEXTS = st.lists(st.sampled_from([*' ,"\t\n\r\x00\x1b=a\uffffé', "_x0041_", "_x005F_"]), max_size=6).map("".join)


@given(st.lists(TEXTS, min_size=1, max_size=4))
def test_any_text_survives_a_csv_file(texts):
    stream = io.BytesIO()
    delimited.write(table_of(texts), stream, ",", escapes_own=False, marks_utf8=False)
    _, *rows = csv.reader(io.StringIO(stream.getvalue().decode(), newline=""))
    assert [text for text, _ in rows] == texts


@settings(max_examples=5)
@given(st.lists(TEXTS, min_size=40, max_size=40))
def test_any_text_survives_a_workbook(tmp_path_factory, texts):
    file = tmp_path_factory.getbasetemp() / "any.xlsx"
    with open(file, "wb") as stream:
        xlsx.write(table_of(texts), stream)
    assert [
        row.text("text", "") for row in tables.rows(TableSource(str(file)), ReadOptions(), WantedColumns(["text"]))
    ] == texts


def test_what_a_sheet_cannot_hold_is_refused_and_never_cut(run, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("a" * 40_000)
    assert "holds at most 32,767" in run("in.txt", "out.xlsx", code=1)
    monkeypatch.setattr(xlsx, "SHEET_ROWS", 3)
    (tmp_path / "in.txt").write_text("a\nb\nc")
    assert "would have 4 rows" in run("in.txt", "out.xlsx", code=1)
    assert not (tmp_path / "out.xlsx").exists()


def test_a_byte_order_mark_and_compression_follow_the_files(run, tmp_path):
    (tmp_path / "in.csv").write_text("text\nÉmile\n", encoding="utf-8-sig")
    run("in.csv", "out.csv.gz")
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()).decode().startswith("\ufefftext,tokens")


@pytest.mark.parametrize(
    ("content", "flags", "texts"),
    [
        ("id,text\n1,cat\n2,mat\n", (), ["cat", "mat"]),
        ("Text\tid\ncat\t1\n", (), ["cat"]),
        ("id;review\n1;cat\n", ("--text=review",), ["cat"]),
        ("1,cat\n", ("--columns=id,text",), ["cat"]),
        ("text\ncat\n", ("--format=csv",), ["cat"]),
        ("text, image and sound\ncat\n", (), ["text, image and sound", "cat"]),
        ("id,text\n", ("--format=text",), ["id,text"]),
    ],
)
def test_a_table_on_standard_input_is_read_as_one(run, tmp_path, monkeypatch, content, flags, texts):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    run("-", "out.jsonl", *flags)
    (tmp_path / "plain.txt").write_text("\n".join(texts))
    run("plain.txt", "plain.jsonl", "--format=text")
    without_ids = re.sub(r'"id": "\d", ', "", (tmp_path / "out.jsonl").read_text())
    assert without_ids == (tmp_path / "plain.jsonl").read_text()


def test_a_table_goes_through_pipes(command, folder, monkeypatch):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["cat"]}), content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.getvalue())))
    _, output, _ = command(predict, "--model", folder, "--task=tokens", "--format=parquet", "--output-format=tsv")
    assert [line.split("\t")[0] for line in output.splitlines()] == ["text", "cat"]


def test_a_header_that_names_no_text_is_pointed_out(run, tmp_path):
    (tmp_path / "in.txt").write_text("id,review\n1,cat\n")
    assert "looks like a table's header" in run("in.txt", "out.jsonl", code=1)
    (tmp_path / "in.txt").write_text("hello,world\ncat\n")
    assert "header" not in run("in.txt", "out.jsonl")


@pytest.mark.parametrize(
    ("content", "output", "flags", "message"),
    [
        ("id,review\n1,cat", "out.csv", (), "no column called 'text'.*--text NAME"),
        ("id,text\n1,cat", "out.csv", ("--text-pair=other",), "has no 'other' for --text-pair"),
        ("id,text\n1,cat\n2,cat,mat", "out.csv", (), "line 3, has 3 cell.*--skip-bad-rows"),
        ("id,text\n1,cat", "out.xls", (), "does not write .xls"),
        ("id,text\n1,cat", "out.xlsx.gz", (), "does not write xlsx as .gz"),
    ],
)
def test_a_bad_request_is_refused_before_any_output(run, tmp_path, content, output, flags, message):
    (tmp_path / "in.csv").write_text(content)
    assert re.search(message, run("in.csv", output, *flags, code=1))
    assert not (tmp_path / output).exists()


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx", "out.parquet"])
def test_a_table_without_rows_is_reported(run, tmp_path, output):
    (tmp_path / "in.csv").write_text("id,text\n")
    assert "holds no input" in run("in.csv", output)
    assert not any(load(tmp_path / output))


@pytest.mark.parametrize(
    ("header", "flags", "texts"),
    [
        ("text,title,id", {}, ["b", "a"]),
        ("text,Text Pair,id", {}, ["a", "b"]),
        ("x,y,z", {"text": "z", "text_pair": "x"}, ["c", "a"]),
        ("text,title,id", {"text_pair": "none"}, ["b"]),
        ("title,y,z", {}, None),
    ],
)
def test_a_models_own_columns_are_found_without_flags(tmp_path, header, flags, texts):
    (tmp_path / "in.csv").write_text(f"{header}\na,b,c\n")
    needs = inputs.InputColumns(first_column="title", second_column="text", needs_pair=True)
    with inputs.open_file(str(tmp_path / "in.csv"), inputs.InputOptions(**flags), needs) as file:
        if texts:
            assert [given.texts() for given in file.read()] == [texts]
        else:
            with pytest.raises(UserError, match="trained on pairs.*--text-pair"):
                list(file.read())


def test_a_result_never_loses_a_key_to_the_first_ones_columns():
    columns = ResultColumns({"entities": []}, {}, splits_vectors=True)
    with pytest.raises(UserError, match="line 2 has 'tags'"):
        columns.values({"entities": [], "tags": ["O"]}, "line 2")


def test_a_classifier_reads_the_columns_it_was_trained_on(run, use, make, tmp_path):
    stored = {"takes_pairs": True, "columns": {"text": "premise", "text_pair": "hypothesis", "label": "label"}}
    model = bertjax.Model(make(("pooler", "classifier"), SavedTask("classification", ("no", "yes"), stored)))
    use(model)
    pairs = [("the cat", "sat"), ("on the", "mat " * 100)]
    save_csv(tmp_path / "in.csv", [("Hypothesis", "premise", "label"), *((b, a, "gold") for a, b in pairs)])
    run("in.csv", "out.csv", task="classify")
    header, *rows = load(tmp_path / "out.csv")
    assert header[2:] == ["label", "predicted_label", "probability_no", "probability_yes", "truncated", "margin"]
    expected = [
        ["gold", result["label"], *result["probabilities"].values(), result.get("truncated", 0), result["margin"]]
        for result in model.classify(pairs)
    ]
    assert [row[2:] for row in rows] == [list(map(str, row)) for row in expected] and expected[1][-2] > 0


def test_an_embedding_has_a_column_for_each_number_and_takes_a_prompt(run, use, make, tmp_path):
    model = bertjax.Model(dataclasses.replace(make(), embedding=Embedding(prompts={"query": "the mat "})))
    use(model)
    (tmp_path / "in.csv").write_text("id,text\n1,cat\n")
    (expected,) = model.embed("the mat cat")
    run("in.csv", "out.csv", "--prompt=query", task="embed")
    header, row = load(tmp_path / "out.csv")
    assert header[2:] == [*(f"embedding_{index}" for index in range(16)), "truncated"]
    np.testing.assert_array_equal(np.array(row[2:-1], np.float32), expected)
    run("in.csv", "out.parquet", "--prompt=query", task="embed")
    assert records(tmp_path / "out.parquet")[0]["embedding"] == expected.tolist()
    assert "no prompt 'passage'" in run("in.csv", "out.csv", "--prompt=passage", task="embed", code=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "saved", "heads"),
    [
        ("fill-mask", None, ("transform", "masked_lm")),
        ("next-sentence", None, ("pooler", "next_sentence")),
        ("features", None, ()),
        ("embed", None, ()),
        ("classify", SavedTask("classification", ("score",)), ("pooler", "classifier")),
        ("answer", SavedTask("span"), ("span",)),
        ("choose", SavedTask("choice"), ("pooler", "classifier")),
        ("tag", SavedTask("tagging", ("O", "B", "I")), ("classifier",)),
    ],
)
def test_every_mode_writes_in_every_table_what_it_writes_as_json(run, use, make, tmp_path, task, saved, heads):
    use(bertjax.Model(make(heads, saved)))
    rows = [["text", "text_pair", "ending0", "ending1"], ["cat", "the mat", "a", "sat"], ["[MASK] cat", "on", "7", "a"]]
    save_csv(tmp_path / "in.csv", rows)
    run("in.csv", "out.jsonl", task=task)
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    def leaves(value):
        if isinstance(value, str) and value.startswith(("[[", "[{", "[]", "[0")):
            value = json.loads(value)
        if isinstance(value, dict | list):
            return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
        try:
            return [float(value)]
        except (TypeError, ValueError):
            return [value or ""]

    for output in ("out.csv", "out.xlsx", "out.parquet"):
        run("in.csv", output, task=task)
        header, *written = load(tmp_path / output)
        answers = [index for index, name in enumerate(header) if index >= 4 and name != "truncated"]
        assert [row[:4] for row in written] == rows[1:]
        assert leaves([[row[index] for index in answers] for row in written]) == pytest.approx(leaves(results))


def test_progress_is_shown_against_the_total(run, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS", 0)
    (tmp_path / "in.csv").write_text("text\n" + "cat\n" * 4)
    assert "Predicting: 3 of 4 (75%)" in run("in.csv", "out.csv")


@pytest.mark.parametrize("name", ["out.csv", pytest.param("out.parquet", marks=pytest.mark.slow)])
def test_a_killed_run_leaves_the_earlier_output_whole(run, folder, tmp_path, name):
    (tmp_path / "in.csv").write_text("text\nmat\n")
    run("in.csv", name)
    earlier = (tmp_path / name).read_bytes()
    (tmp_path / "in.csv").write_text("text\n" + "the cat sat\n" * 3000)
    script = """if True:
        import os, signal, sys
        from bertjax import predict
        from bertjax.data.tables import arrow
        from bertjax.system import progress

        def killed_half_way(values, doing, total=None):
            for count, value in enumerate(values):
                if doing == "Predicting" and count == 1500:
                    os.kill(os.getpid(), signal.SIGKILL)
                yield value

        progress.logged, arrow._GROUP_ROWS = killed_half_way, 100
        predict.main(sys.argv[1:])
    """
    flags = ["--model", folder, "--task=tokens", "--input", tmp_path / "in.csv", "--output", tmp_path / name]
    assert subprocess.run([sys.executable, "-c", script, *flags]).returncode == -signal.SIGKILL
    assert (tmp_path / name).read_bytes() == earlier
    (unfinished,) = tmp_path.glob(".*.partial")
    assert unfinished.stat().st_size > 0  # So it had begun to write.
