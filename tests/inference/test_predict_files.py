"""What `predict` does to the files around it, and what it says while it runs."""

import json
import os
import re
import stat
import sys

import openpyxl
import pandas
import pytest

import bertjax
from bertjax import predict
from bertjax.interop.bundle import SavedTask
from bertjax.system import progress


@pytest.fixture
def run(command, folder, tmp_path, monkeypatch):
    """Runs in `tmp_path`, on a file with this content. Returns (exit code, output, log)."""
    monkeypatch.chdir(tmp_path)

    def run(name, content, *flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return command(predict, "--model", folder, "--task=tokens", "--input", name, *flags)

    return run


def test_a_private_output_stays_private_and_keeps_the_inputs_semicolons(run, tmp_path):
    output = tmp_path / "out.csv"
    output.touch(0o600)
    code, _, log = run("in.csv", 'id;text;price\n1;"@cat\r\nmat";1,50\n', "--output", output)
    assert (code, stat.S_IMODE(output.stat().st_mode)) == (0, 0o600) and "warning" not in log
    assert output.read_bytes().startswith(b'id;text;price;tokens;input_ids;offsets;truncated\n1;"@cat\r\nmat";1,50;')


def test_excel_is_told_that_the_output_has_another_encoding(run, tmp_path):
    run("in.csv", "text\nÉmile\n".encode("cp1252"), "--encoding=cp1252", "--output=out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("\ufefftext")


def test_the_input_is_not_replaced_under_another_name(run, tmp_path, monkeypatch):
    file = tmp_path / "in.txt"
    file.write_text("cat\n")
    with open(file) as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        code, _, log = run("-", None, "--output", file)
    assert (code, file.read_text()) == (1, "cat\n") and "would overwrite the input" in log
    os.link(file, tmp_path / "link.txt")
    assert run("in.txt", None, "--output=link.txt")[0] == 1


def test_a_models_own_file_is_not_replaced(run, folder):
    before = (folder / "config.json").read_bytes()
    code, _, log = run("in.txt", "cat", "--output", folder / "config.json")
    assert (code, (folder / "config.json").read_bytes()) == (1, before) and "is a file of the model" in log
    assert [run("in.txt", "cat", "--output", folder / "scored.jsonl")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_an_input_without_rows_leaves_an_earlier_output(run, tmp_path, name):
    (tmp_path / name).write_text("earlier")
    code, _, log = run("in.csv", "id,text\n", "--output", name)
    assert (code, (tmp_path / name).read_text()) == (1, "earlier") and "left as it was" in log


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("in.jsonl", '{"id": 7, "text": "cat"}\n{"text": "mat"}\n{"_id": "x", "text": "a"}', [7, None, "x"]),
        ("in.csv", "ID,text\n007,cat\n,\n009,mat", ["007", "009"]),
    ],
)
def test_json_lines_carry_the_inputs_id(run, name, content, ids):
    _, output, _ = run(name, content)
    assert [json.loads(line).get("id") for line in output.splitlines()] == ids


def test_a_formula_without_a_value_is_neither_scored_nor_blanked(run, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "length"])
    book.active.append(["cat", "=LEN(A2)"])
    book.save(tmp_path / "in.xlsx")
    assert run("in.xlsx", None)[0] == 0
    for flag in ("--text=length", "--output=out.xlsx"):
        code, _, log = run("in.xlsx", None, flag)
        assert code == 1 and "formula in B2 with no stored value" in log


def test_a_dataframe_gives_its_rows_and_not_its_columns_names(make):
    results = bertjax.Model(make()).predict(
        pandas.DataFrame({"id": [1, 2, 3], "text": ["cat", "mat", "sat"]}), "tokens"
    )
    assert [result["tokens"][1] for result in results] == ["cat", "mat", "sat"]


def test_a_line_is_not_split_for_a_model_of_single_texts(command, make, tmp_path, monkeypatch):
    model = bertjax.Model(
        make(("pooler", "classifier"), SavedTask("classification", ("a", "b"), {"takes_pairs": False}))
    )
    monkeypatch.setattr(model, "stream", lambda inputs, *_, **__: ({"read": given.texts()} for given in inputs))
    monkeypatch.setattr("bertjax.inference.command.load", lambda *_, **__: model)
    (tmp_path / "in.txt").write_text("cat ||| mat")
    _, output, _ = command(predict, "--model=any", "--input", tmp_path / "in.txt")
    assert json.loads(output) == {"read": ["cat ||| mat"]}


def test_the_time_left_does_not_count_compiling(monkeypatch, caplog):
    """Results come in chunks of 100, each of which takes 10 s, after 60 s of compiling."""
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])

    def results():
        clock[0] += 60
        for _ in range(10):
            clock[0] += 10
            yield from range(100)

    assert len(list(progress.logged(results(), "Predicting", 1000))) == 1000
    assert re.findall("about (.*) left", caplog.text)[:2] == ["90 s", "80 s"]
