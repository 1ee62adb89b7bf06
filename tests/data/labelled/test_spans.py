"""Entities by offsets, in the layouts of doccano, Prodigy and Label Studio."""

import csv
import json
import re

import hypothesis
import pytest
from hypothesis import strategies as st

from bertjax.data.labelled import spans
from bertjax.data.labelled.conll import Entity, Sentence
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import TASKS, splits

TEXT = " Ann Lee\r\nflew to Köln. "
MARKS = [(1, 8, "PER"), (18, 22, "LOC")]
EXPECTED = [(TEXT, (Entity("PER", 1, 8), Entity("LOC", 18, 22))), ("Nobody came.", ())]


def valued(marks, text=TEXT):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [kind]} for start, end, kind in marks]


def annotation(marks, **more):
    results = [{"type": "labels", "value": value} for value in valued(marks)]
    return {"result": [*results, {"type": "relation", "from_id": "a", "to_id": "b"}], **more}


LAYOUTS = {
    "doccano": lambda text, marks: {"id": 1, "text": text, "label": marks, "Comments": []},
    "old doccano": lambda text, marks: {"data": text, "labels": marks},
    "doccano with relations": lambda text, marks: {
        "text": text,
        "entities": [{"label": kind, "start_offset": start, "end_offset": end} for start, end, kind in marks],
    },
    "Prodigy": lambda text, marks: (
        {"text": text, "tokens": [{"text": "x", "id": 0}], "answer": "accept"}
        | ({"spans": [{"start": start, "end": end, "label": kind} for start, end, kind in marks]} if marks else {})
    ),
    "Label Studio": lambda text, marks: {"annotations": [annotation(marks)], "data": {"body": text}},
    "Label Studio's JSON-MIN": lambda text, marks: {"text": text} | ({"label": valued(marks)} if marks else {}),
}


@pytest.fixture
def read(tmp_path):
    def read(*records, name="a.jsonl"):
        lines = [json.dumps(list(records))] if name.endswith(".json") else map(json.dumps, records)
        (tmp_path / name).write_text("\n".join(lines))
        return TASKS["tagging"].read(TableSource(str(tmp_path / name)), ReadOptions())

    return read


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_texts_and_entities(read, layout, name):
    records = [layout(TEXT, MARKS[::-1]), layout("Nobody came.", [])]
    assert [case[:2] for case in read(*records, name=name)] == EXPECTED
    assert [case[:2] for case in read(*records[::-1], name=name)] == EXPECTED[::-1]


def test_a_spreadsheet_has_the_spans_in_a_cell(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as stream:
        csv.writer(stream, delimiter=";").writerows([["Text", "Label"], [TEXT, MARKS], ["Nobody came.", ""]])
    assert [case[:2] for case in TASKS["tagging"].read(TableSource(str(tmp_path / "a.csv")), ReadOptions())] == EXPECTED


def test_words_with_tags_stay_sentences_beside_their_text(read):
    assert (
        read({"text": "Ann came", "tokens": ["Ann", "came"], "ner_tags": ["B-PER", "O"]})[0][:2]
        == (Sentence(("Ann", "came"), ("B-PER", "O"))[:2])
    )


def test_a_file_without_spans_has_no_labels(read):
    assert [case.label for case in read({"text": "a"}, {"text": "b"})] == [None, None]


def test_what_was_rejected_or_skipped_is_left_out_and_what_nobody_saw_has_no_label(read, caplog):
    kept = LAYOUTS["Prodigy"](TEXT, MARKS)
    assert len(read(kept, kept | {"answer": "reject"}, kept | {"answer": "ignore"})) == 1
    assert "Left out 2 text(s)" in caplog.text
    tasks = [[annotation([], was_cancelled=True)], [], [annotation([]), annotation(MARKS, ground_truth=True)]]
    found = read(*({"data": {"text": TEXT}, "annotations": each} for each in tasks))
    assert [case.label for case in found] == [None, EXPECTED[0][1]]


def test_spaces_at_the_ends_and_a_span_given_twice_change_nothing(read):
    assert read({"text": TEXT, "label": [[0, 10, "PER"], *MARKS]})[0][:2] == EXPECTED[0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"label": [[1, 8, "PER"], [5, 8, "NAME"]]}, "overlap: 'Ann Lee' (PER, 1 to 8) and 'Lee' (NAME, 5 to 8)"),
        ({"label": [[18, 99, "LOC"]]}, "outside its text of 24"),
        ({"label": [[4, 4, "LOC"]]}, "is empty"),
        ({"label": [[-1, 4, "LOC"]]}, "A span looks like"),
        ({"label": [[1, 4]]}, "A span looks like"),
        ({"label": "positive"}, "use classify.py"),
        ({"label": [{"start": 17, "end": 21, "text": "Köln", "labels": ["LOC"]}]}, "perhaps in its line ends"),
        ({"annotations": [annotation(MARKS), annotation([])]}, "2 annotations that differ"),
    ],
)
def test_a_bad_span_is_refused_with_its_line(read, record, message):
    with pytest.raises(UserError, match=f"line 2, .*{re.escape(message)}"):
        read({"text": TEXT, "label": MARKS}, {"text": TEXT} | record)


@hypothesis.given(st.lists(st.sampled_from(["Ann", "😀", "went", "👍👍"]), max_size=8), st.booleans(), st.booleans())
def test_offsets_are_right_whether_they_count_characters_or_javascripts_units(words, in_units, are_quoted):
    text = " ".join([*words, "Ann", "again"])
    found = [Entity("PER", *match.span()) for match in re.finditer("Ann", text)]
    counted = (lambda offset: len(text[:offset].encode("utf-16-le")) // 2) if in_units else int
    quote = {"text": "Ann"} if are_quoted else {}
    cell = [{"start": counted(start), "end": counted(end), "label": kind} | quote for kind, start, end in found]
    assert list(spans._entities(text, cell, "here")) == found


def test_ncbis_diseases_are_all_read(shared):
    data = splits.read(TASKS["tagging"], ReadOptions(path=str(shared / "data/ncbi-disease")))
    assert data.labels == ("O", "B-Disease", "I-Disease")
    assert TASKS["tagging"].scored_units(data.cases["test"]) == 960


def test_a_broken_line_is_reported_as_that(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXT, "label": MARKS}) + "\n{broken\n")
    with pytest.raises(UserError, match="line 2"):
        TASKS["tagging"].read(TableSource(str(tmp_path / "a.jsonl")), ReadOptions())


def test_two_spellings_of_a_type_are_refused(read):
    cases = read({"text": TEXT, "label": [[1, 8, "PER"]]}, {"text": TEXT, "label": [[1, 8, "per"]]})
    with pytest.raises(UserError, match="line 2, has the label 'per'"):
        TASKS["tagging"].find_labels({"train": cases}, ReadOptions())
