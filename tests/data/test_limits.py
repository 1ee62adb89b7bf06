"""A small file that unpacks to a great deal is refused, and so is a text of any format that is too long."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from bertjax.data import tables
from bertjax.data.corpus import blocks
from bertjax.data.corpus.layouts import Reading
from bertjax.data.labelled import squad
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.system import files


def save_workbook(file, texts):
    book = openpyxl.Workbook()
    for text in ["text", *texts]:
        book.active.append([text])
    book.save(file)


def save_json(file, texts):
    file.write_bytes(gzip.compress(json.dumps([{"text": text} for text in texts]).encode()))


SAVERS = {
    "a.xlsx": save_workbook,
    "a.json.gz": save_json,
    "a.parquet": lambda file, texts: pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), file, compression="zstd"
    ),
    "a.arrow": lambda file, texts: pyarrow.feather.write_feather(pyarrow.table({"text": texts}), file, "zstd"),
}


def readers(file):
    yield lambda: list(tables.read(TableSource(str(file)), ReadOptions()))
    if file.suffix in (".parquet", ".arrow"):
        yield lambda: list(blocks.table_texts(files.path(file), file.suffix[1:], Reading()))


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_unpacks_past_both_limits_is_refused(tmp_path, monkeypatch, name):
    SAVERS[name](tmp_path / name, [f"{number}" + "a" * 30_000 for number in range(20)])
    for read in readers(tmp_path / name):
        assert len(read()) == 20
        with monkeypatch.context() as patch:
            patch.setattr("bertjax.data.tables.source.MAX_UNPACKED_BYTES", 1000)
            with pytest.raises(UserError, match=f"{name} unpacks to more than"):
                read()
            patch.setattr("bertjax.data.tables.source.MAX_RATIO", 10_000)
            assert len(read()) == 20


@pytest.mark.parametrize("name", SAVERS)
def test_a_cell_has_the_limit_of_a_line(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    SAVERS[name](tmp_path / name, ["a" * 101])
    for read in readers(tmp_path / name):
        with pytest.raises(UserError, match=f"{name}.* over the limit of 100 characters"):
            read()


def test_squads_json_has_the_limit_too(tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.data.tables.source.MAX_UNPACKED_BYTES", 1000)
    save_json(tmp_path / "a.json.gz", ["a" * 100_000])
    with pytest.raises(UserError, match="unpacks to more than"):
        squad.read(TableSource(str(tmp_path / "a.json.gz")), ReadOptions())
