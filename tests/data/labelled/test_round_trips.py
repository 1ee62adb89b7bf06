"""Any table that the usual libraries write is read back cell for cell, or is refused with the file's name."""

import csv

import numpy as np
import openpyxl
import pandas
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from bertjax.data import tables
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.row import as_list, as_text
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError

PIECES = [*" ,;|\t\"'\n\\a=é#", "\r\n", "text", "Text", "label", "007", "1.0", "NA", "['a' 'b']", "_x0041_", "\u2028"]
# What may leave a file open to two readings: the header's words in a cell, or tabs and line breaks in a TSV cell.
DOUBTS = "could be its header|could be text, or could begin|formula in .* with no stored value"


@st.composite
def grids(draw, pieces=PIECES):
    """A header that has the column "text", and rows of texts."""
    others = draw(st.lists(st.sampled_from(["id", "label", "Text", "a b", "x,y", "é;"]), max_size=3, unique=True))
    header = draw(st.permutations(["text", *others]))
    cells = st.lists(st.sampled_from(pieces), max_size=4).map("".join)
    rows = draw(st.lists(st.lists(cells, min_size=len(header), max_size=len(header)), min_size=1, max_size=5))
    if len(header) > 1:  # The manual says that these are passed over.
        spelled = [[cell.strip().casefold() for cell in row] for row in [header, *rows]]
        assume(all(any(row) and row != spelled[0] for row in spelled[1:]))
    return [header, *rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round trips")


def assert_read_back(file, grid):
    header, *rows = grid
    try:
        found = list(tables.rows(TableSource(str(file)), ReadOptions(), WantedColumns(["text", "label"])))
        by_name = [[row.text(name, "") for name in header if name] for row in found]
    except UserError as error:
        assert str(file) in str(error)
        with pytest.raises(UserError, match=DOUBTS):
            raise
        return
    assert [list(map(as_text, row.values)) for row in found] == rows
    assert all(list(row.header.written) == header for row in found)
    assert by_name == [[cell for name, cell in zip(header, row, strict=True) if name] for row in rows]


@settings(max_examples=200)
@given(
    grid=grids([*PIECES, "\r"]),
    dialect=st.sampled_from([("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "|")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example([["text"], ["a\tb"], [""], ['a 5" screen'], [" "]], ("a.csv", ","), csv.QUOTE_MINIMAL)
@example([["id", "text"], ["1", "a\ntext,label\nb"]], ("a.csv", ","), csv.QUOTE_MINIMAL)
@example([["text"], ["a\t"], ["\t"]], ("a.txt", "|"), csv.QUOTE_MINIMAL)
@example([["text"], ["a"], [",text,1"]], ("a.csv", ";"), csv.QUOTE_MINIMAL)
def test_what_the_csv_module_writes(folder, grid, dialect, quoting):
    name, delimiter = dialect
    with open(folder / name, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows(grid)
    assert_read_back(folder / name, grid)


FRAME_WRITERS = {
    "a.csv": lambda frame, file: frame.to_csv(file, index=False),
    "a.tsv.gz": lambda frame, file: frame.to_csv(file, index=False, sep="\t"),
    "a.jsonl": lambda frame, file: frame.to_json(file, orient="records", lines=True, force_ascii=False),
    "lines.json": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "records.json": lambda frame, file: frame.to_json(file, orient="records"),
    "table.json": lambda frame, file: frame.to_json(file, orient="table", index=False),
    "a.parquet": lambda frame, file: frame.to_parquet(file),
    "a.feather": lambda frame, file: frame.to_feather(file),
}


@settings(max_examples=30)
@given(grids())
def test_what_pandas_writes(folder, grid):
    frame = pandas.DataFrame(grid[1:], columns=grid[0])
    for name, write in FRAME_WRITERS.items():
        write(frame, folder / name)
        assert_read_back(folder / name, grid)
    frame.to_csv(folder / "indexed.csv")
    assert_read_back(folder / "indexed.csv", [["", *grid[0]], *([str(n), *row] for n, row in enumerate(grid[1:]))])


@pytest.mark.parametrize("orient", ["columns", "index", "split", "values"])
def test_the_other_json_layouts_of_pandas_are_refused_with_the_one_to_use(folder, orient):
    pandas.DataFrame({"text": ["a", "b"]}).to_json(folder / "a.json", orient=orient)
    with pytest.raises(UserError, match='a.json.*orient="records"'):
        list(tables.rows(TableSource(str(folder / "a.json")), ReadOptions(), WantedColumns(["text"])))


@settings(max_examples=30)
@given(grids([piece for piece in PIECES if "\r" not in piece]), st.booleans())  # openpyxl itself loses a \r.
def test_what_openpyxl_writes(folder, grid, through_pandas):
    assume(not any(len(row) > 1 and all(cell.startswith("=") or not cell.strip() for cell in row) for row in grid))
    if through_pandas:
        pandas.DataFrame(grid[1:], columns=grid[0]).to_excel(folder / "a.xlsx", index=False, engine="openpyxl")
    else:
        book = openpyxl.Workbook()
        for row in grid:
            book.active.append(row)
        book.save(folder / "a.xlsx")
    while grid[-1] == [""]:  # A sheet has no end, so these are like all the empty rows after them.
        grid = grid[:-1]
    assert_read_back(folder / "a.xlsx", grid)


@settings(max_examples=10)
@given(grids())
def test_what_datasets_writes(folder, tmp_path_factory, grid):
    import datasets

    split = datasets.Dataset.from_list([dict(zip(grid[0], row, strict=True)) for row in grid[1:]])
    saved = tmp_path_factory.mktemp("saved")
    writers = {
        "a.csv": split.to_csv,
        "a.jsonl": split.to_json,
        "a.parquet": split.to_parquet,
        saved: split.save_to_disk,
    }
    for name, write in writers.items():
        write(str(folder / name))
        assert_read_back(folder / name, grid)


ELEMENTS = st.lists(st.sampled_from([*PIECES, "[", "]", "...", "array(", ", dtype=object"]), max_size=3).map("".join)


@settings(max_examples=100)
@given(st.lists(ELEMENTS, max_size=30) | st.lists(st.integers(-5, 2000), max_size=30))
def test_a_list_is_read_however_python_or_numpy_prints_it(values):
    array = np.array(values, object)
    for printed in (values, tuple(values), array, np.array(values), list(np.array(values))):
        assert as_list(str(printed)) == values
    assert as_list(str([array, np.array(values)])) == [values, values]
