"""Which column of a tagged file has the words, and which the tags."""

import json
import logging

import pytest

from bertjax.data.labelled import conll
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import TASKS

CONLLU = """# sent_id = 1
# text = zur U-Bahn
1-2 zur _ _ _ _ _ _ _ _
1 zu zu ADP APPR _ 3 case _ _
2 der der DET ART _ 3 det _ _
2.1 neuen neu ADJ ADJA _ _ _ _ _
3 U-Bahn U-Bahn NOUN NN _ 0 root _ SpaceAfter=No
"""


@pytest.fixture
def read(write):
    def read(content, name="a.conll", **keys):
        return [(sentence.words, sentence.label) for sentence in conll.read(write(name, content), ReadOptions(**keys))]

    return read


def test_a_gap_in_the_numbering_does_not_make_the_numbers_words(read):
    assert read("1\tAl\tB-PER\n3\tran\tO\n\n2\tRio\tB-LOC") == [(("Al", "ran"), ("B-PER", "O")), (("Rio",), ("B-LOC",))]


@pytest.mark.parametrize("content", ["1\tAl\tB-PER\n2\tran\tO\n\toff\tO", "17\tAl\tB-PER\n20\tran\tO"])
def test_numbers_that_may_not_count_the_words_are_refused(read, content):
    with pytest.raises(UserError, match="numbers in column 1.*data.word_column"):
        read(content)


@pytest.mark.parametrize(("keys", "tags"), [({}, "ADP DET NOUN"), ({"word_column": 2, "tag_column": 5}, "APPR ART NN")])
def test_conllu_gives_parts_of_speech_for_its_real_words(write, warnings, keys, tags):
    (sentence,) = conll.read(write("a.conllu", CONLLU), ReadOptions(**keys))
    assert (sentence.words, sentence.label) == (("zu", "der", "U-Bahn"), tuple(tags.split()))
    assert sentence.where_word(2).endswith("line 7")
    assert not [record for record in warnings.records if record.levelno >= logging.WARNING]


def test_word_classes_are_the_labels_and_each_word_is_scored(write):
    tagging = TASKS["tagging"]
    cases = tagging.read(write("a.txt", "ice NOUN\ncream NOUN\nmelts VERB\n. PUNCT"), ReadOptions())
    labels = tagging.find_labels({"train": cases}, ReadOptions())
    assert labels == ("NOUN", "PUNCT", "VERB")
    assert tagging.score(cases, [{"tags": ["NOUN", "VERB", "VERB", "PUNCT"]}], labels)["f1"] == 0.75


def test_a_real_treebank_is_read_whole(shared):
    sentences = conll.read(TableSource(str(shared / "data/german/de_gsd-ud-dev.conllu.gz")), ReadOptions())
    assert len(sentences) == 799 and {"NOUN", "X"} < {tag for sentence in sentences for tag in sentence.label}


def test_word_classes_are_read_only_from_a_column_that_must_hold_them(read):
    assert read("word tag\n# SYM\nrun VB\n\n# a comment\n$ SYM") == [(("#", "run"), ("SYM", "VB")), (("$",), ("SYM",))]
    with pytest.raises(UserError, match="has the tag 'run'.*data.tag_column"):
        read("ran VBD run\ndogs NNS dog")
    with pytest.raises(UserError, match="has the tag 'b-per'"):
        read("Al b-per\nran o")


@pytest.mark.parametrize("between", [" -X- _ ", "\t"], ids=["Label Studio", "tabs"])
def test_types_with_spaces_stay_apart(read, between):
    tags = ("B-Vitamin B", "O", "B-Hepatitis B", "I-Hepatitis B", "O", "B-Group O")
    assert read("-DOCSTART- -X- O\n" + "".join(f"w{between}{tag}\n" for tag in tags)) == [(("w",) * 6, tags)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("in O\nNew York B-LOC", "line 2, has 3 columns where others have 2"),
        ("Al B-PER\nRio B", "line 2, has the tag 'B'"),
        ("1 Al B-PER O\n2 ran O B-ACT", "2 columns of tags. Choose"),
        ("#FORMAT=WebAnno TSV 3.3\n\n1-1\t0-2\tAl\tPER", "WebAnno"),
    ],
)
def test_lines_that_could_be_misread_are_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_chunks_are_not_taken_for_entities(read):
    assert read("1 Al B-NP B-PER\n2 ran B-VP O") == [(("Al", "ran"), ("B-PER", "O"))]


def test_a_tables_named_columns_outrank_the_usual_ones_and_a_tie_is_refused(read):
    record = {"tokens": ["a"], "lemmas": ["b"], "ner_tags": ["B-X"], "fine": ["B-Y"]}
    assert read(json.dumps(record), "a.jsonl", text="lemmas", label="fine") == [(("b",), ("B-Y",))]
    with pytest.raises(UserError, match="both 'ner tags' and 'labels'.*data.label"):
        read(json.dumps(record | {"labels": ["O"]}), "a.jsonl")
    with pytest.raises(UserError, match="names in place of their numbers"):
        read(json.dumps(record | {"ner_tags": [3]}), "a.jsonl")


def test_a_csv_file_of_printed_arrays_is_a_table_even_under_a_title(read):
    content = "Sentences\n\ntokens,ner_tags\n['Al' 'ran'],['B-PER' 'O']\n"
    assert read(content, "a.csv") == [(("Al", "ran"), ("B-PER", "O"))]
