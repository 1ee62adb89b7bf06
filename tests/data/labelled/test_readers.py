import csv
import io
import json
import logging

import pytest

from bertjax import config
from bertjax.data.labelled import conll, sources, squad
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import TASKS, splits
from bertjax.tasks.task import from_fields

choice, classification = TASKS["choice"], TASKS["classification"]
ROWS = [('He said "no"; she, too', "yes"), ("Émile\nagain", "no"), ('"Quoted"', "yes"), ("=1+1", "no")]


def stock_data(name, **changes):
    return from_fields(ReadOptions, config.stock(f"finetune/{name}.py").data, **changes)


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "folder", "counts"),
    [
        ("cola", "glue/CoLA", {"train": 8551, "dev": 1043, "test": 1063}),
        ("sst2", "glue/SST-2", {"train": 67349, "dev": 872, "test": 1821}),
        ("mrpc", "glue/MRPC", {"train": 3668, "dev": 408, "test": 1725}),
        ("stsb", "glue/STS-B", {"train": 5749, "dev": 1500, "test": 1379}),
        ("rte", "glue/RTE", {"train": 2490, "dev": 277, "test": 3000}),
        ("wnli", "glue/WNLI", {"train": 635, "dev": 71, "test": 146}),
        ("qqp", "glue/QQP", {"train": 4000, "dev": 305}),
        ("qnli", "glue/QNLI", {"train": 320, "dev": 1000}),
        ("mnli", "glue/MNLI", {"train": 480, "dev": 1, "dev_mismatched": 1}),
        ("squad1", "squad", {"train": 3807, "dev": 10570}),
        ("swag", "codah", {"train": 1665, "dev": 556}),
        ("conll", "wnut17", {"train": 3394, "dev": 1009, "test": 1287}),
    ],
)
def test_each_data_set_is_read_whole_with_its_own_config(shared, warnings, name, folder, counts):
    kind = config.stock(f"finetune/{name}.py").task.kind
    found = splits.read(TASKS[kind], stock_data(name, path=str(shared / "data" / folder)))
    assert {split: len(examples) for split, examples in found.cases.items()} == counts
    assert not [record for record in warnings.records if record.levelno >= logging.WARNING]


def test_the_remaining_public_files_are_read_whole(shared):
    def source(name):
        return TableSource(str(shared / "data" / name))

    second = squad.read(source("squad/dev-v2.0.json.gz"), ReadOptions())
    assert (len(second), sum(not question.label for question in second)) == (11873, 5945)
    assert [len(squad.read(source(f"xquad/xquad.{code}.json"), ReadOptions())) for code in ("en", "zh")] == [1190, 1190]
    train = conll.read(source("wnut17/wnut17train.conll"), ReadOptions())
    assert (sum(len(s.words) for s in train), sum(len(conll.entities(s.label)) for s in train)) == (62730, 1975)

    names = ("val.head.csv", "val_full.head20.csv", "test.head40.csv")
    val, full, test = (choice.read(source(f"swag/{name}"), stock_data("swag")) for name in names)
    assert (len(val), len(full), len(test), test[0].label) == (11, 20, 40, None)
    assert [e.choices[e.label] for e in val] == [e.choices[e.label] for e in full[:11]]
    assert val[0].choices[val[0].label] == "She walks slowly towards someone."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table([("text", "label"), *ROWS])),
        ("a.csv", table([("text", "label"), *ROWS], ";")),
        ("a.tsv", table([("text", "label"), *ROWS], "\t")),
        ("a.txt", table([("text", "label"), *ROWS], "\t", quoting=csv.QUOTE_ALL)),
        ("a.csv", "\ufeff" + table([("text", "label"), *ROWS], lineterminator="\r\n").rstrip()),
        ("a.csv", table([("Reviews, 2024",), (), (" Text ", "LABEL"), ("", ""), *ROWS, (), (" ", "")])),
        ("a.csv", table([("id", "label", "text", ""), *((7, f"{label} ", text, "") for text, label in ROWS)])),
        ("a.csv", table([("text", "label"), *ROWS[:2], ("text", "label"), *ROWS[2:]])),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": text, "label": label, "id": 1}) for text, label in ROWS)),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1)),
    ],
    ids=range(10),
)
def test_ordinary_variation_in_a_table_changes_nothing(write, name, content):
    assert [(e.text, e.label) for e in classification.read(write(name, content), ReadOptions())] == ROWS


def test_parquet_is_read(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"], "label": [1, 0]}), tmp_path / "a.parquet")
    examples = classification.read(TableSource(str(tmp_path / "a.parquet")), ReadOptions())
    assert [(example.text, example.label) for example in examples] == [("a", "1"), ("b", "0")]


def test_stray_quotation_marks_never_merge_tab_separated_rows(write):
    rows = 'text\tlabel\n"Stop\t1\nhe said"\t0\n'
    examples = classification.read(write("a.tsv", rows + 'a 5" screen\t1\n'), ReadOptions())
    assert [example.text for example in examples] == ['"Stop', 'he said"', 'a 5" screen']
    with pytest.raises(UserError, match="line 2, has a quotation mark that could be text"):  # Or one row, quoted.
        classification.read(write("a.tsv", rows), ReadOptions())


def test_another_encoding_is_refused_by_line_until_it_is_named(write):
    source = write("a.csv", "text,label\nok,1\ncafé,0\n", "cp1252")
    with pytest.raises(UserError, match="a.csv, line 3"):
        classification.read(source, ReadOptions())
    assert classification.read(source, ReadOptions(encoding="cp1252"))[1].text == "café"


def test_a_comma_in_a_score_is_decimal_only_when_that_is_certain(write):
    def scores(*values, **keys):
        source = write("a.csv", table([("text", "label"), *(("t", value) for value in values)], ";"))
        return [example.label for example in classification.read(source, ReadOptions(labels="score", **keys))]

    assert scores("3,800", "0,500", "2") == [3.8, 0.5, 2.0]
    assert scores("3,800", decimal_comma=True) == [3.8]
    with pytest.raises(UserError, match="line 2.*decimal_comma"):
        scores("3,800", "1.5")
    with pytest.raises(UserError, match="line 3.*not a number"):
        scores("1", "nan")


@pytest.mark.parametrize(
    ("kind", "train", "dev", "message"),
    [
        ("classification", "text,label\na,x\nb,y", 'text,label\n"c\nd",x\ne,z', "dev.csv, line 4, has the label 'z'"),
        ("classification", "text,label\na,x\nb,\nc,y", "text,label\nc,x", "train.csv, line 3, has no label"),
        ("classification", "text,label\na,x\nb, c,y", "", "train.csv, line 3, has 3 cell"),
        ("classification", 'text,label\n"a,x\nb,y', "", "train.csv, line 2, has a quotation mark"),
        ("classification", "review,label\na,x", "", "no column called 'text'.*data.text"),
        ("classification", "text,class\na,x", "", "no labels.*data.label"),
        ("classification", "text,label\na,x\nb,X", "text,label\nc,x", "line 3, has the label 'X'"),
        ("classification", "text,label\na,0.5\nb,1.5", "text,label\nc,0.5", "data.labels=score"),
        ("classification", "text,label\na,x\nb,x.", "text,label\nc,x", "line 3, has the label 'x.'"),
        ("classification", "text,label\n,x\n,y", "", "column 'text' .* is empty"),
        ("choice", "text,ending0,ending1,label\na,b,c,2", "", "line 2, has the label '2'"),
        ("tagging", "a B-PER\nb B-LOC", "c O\n\nd O\ne B-ORG", "dev.csv, line 4, has the tag 'B-ORG'"),
        ("tagging", "a B-PER\nb NN", "", "train.csv, line 2, has the tag 'NN'"),
        ("tagging", "a B-PER\nb", "", "train.csv, line 2, should have a word and a tag"),
    ],
)
def test_bad_data_is_refused_by_file_and_line(write, tmp_path, kind, train, dev, message):
    write("train.csv", train), write("dev.csv", dev)
    with pytest.raises(UserError, match=message):
        splits.read(TASKS[kind], ReadOptions(path=str(tmp_path)))


def test_a_summary_row_is_not_taken_for_a_score(write):
    with pytest.raises(UserError, match="line 4.*summary row"):
        classification.read(write("a.csv", "text,label\na,1\nb,2\nTotal,3"), ReadOptions(labels="score"))


def test_both_forms_of_an_accent_are_one_class(write):
    examples = classification.read(write("a.csv", "text,label\na,\u00e9\nb,e\u0301"), ReadOptions())
    assert examples[0].label == examples[1].label


def test_broken_rows_are_skipped_only_on_request_and_listed(write, warnings):
    examples = classification.read(write("a.tsv", "text\tlabel\na\t1\nb\nc\t0\n"), ReadOptions(skip_bad_rows=True))
    assert [example.text for example in examples] == ["a", "c"]
    assert "at line 3" in warnings.text


def test_splits_are_found_by_name_and_never_guessed_between(write, tmp_path):
    for name in ("eng.train", "eng.testa", "eng.testb", ".train.swp", "pretrained.txt"):
        write(name, "")
    found = sources.find(ReadOptions(path=str(tmp_path)))
    assert {split: s.location[-5:] for split, s in found.items()} == {"train": "train", "dev": "testa", "test": "testb"}
    write("deu.train", "")
    with pytest.raises(UserError, match="deu.train, eng.train.*data.train"):
        sources.find(ReadOptions(path=str(tmp_path)))


def test_one_file_is_split_into_train_and_dev(write):
    source = write("mine.csv", table([("text", "label"), *((index, index % 2) for index in range(30))]))
    examples = splits.read(TASKS["classification"], ReadOptions(path=source.location)).cases
    assert sorted(example.label for example in examples["dev"]) == ["0", "0", "1", "1"]  # A tenth of each class.
    assert sorted(int(example.text) for example in examples["train"] + examples["dev"]) == list(range(30))


def test_conll_keeps_documents_and_turns_any_scheme_into_iob2(write):
    content = (
        "-DOCSTART- -X- O\r\n\r\n# id = 1\r\nAl NNP I-PER\r\n#  SYM O\r\n \t\r\n\r\nRio\tI-LOC\n\n-DOCSTART- O\n\n# O"
    )
    assert [sentence[:3] for sentence in conll.read(write("a", "\ufeff" + content), ReadOptions())] == [
        (("Al", "#"), ("B-PER", "O"), 0),
        (("Rio",), ("B-LOC",), 0),
        (("#",), ("O",), 1),
    ]


@pytest.mark.parametrize("flat", [False, True])
def test_bad_answer_offsets_are_listed_by_id_and_repaired_without_touching_the_context(write, warnings, flat):
    context = " cat  \u00a0\U0001f600 the cat sat"
    answers = {"good": ("cat", 13), "off": ("cat", 12), "absent": ("dog", 1)}
    questions = [
        {"id": id_, "question": "?", "answers": [{"text": text, "answer_start": start}]}
        for id_, (text, start) in answers.items()
    ]
    nested = json.dumps({"data": [{"paragraphs": [{"context": context, "qas": questions}]}]}, indent=1)
    lines = "\n".join(json.dumps(question | {"context": context}) for question in questions)
    found = squad.read(write("a.json", lines if flat else nested), ReadOptions())
    assert [(q.context, q.label[0].start) for q in found] == [(context, 13), (context, 13), (context, None)]
    assert "nearest match: off." in warnings.text and "trained on: absent." in warnings.text


def test_a_question_with_one_answer_in_its_context_is_not_called_untrainable(write, warnings):
    answers = [{"text": "dog", "answer_start": 0}, {"text": "cat", "answer_start": 2}]
    record = {"id": "\x1b[31mq\nFinished.", "question": "?", "context": "a cat", "answers": answers}
    (question,) = squad.read(write("a.jsonl", json.dumps(record)), ReadOptions())
    assert question.label == (("dog", None), ("cat", 2))
    assert "cannot be trained on" not in warnings.text and "training uses one that is there" in warnings.text
    assert question.where.endswith("question \\x1b[31mq\\nFinished.")
    assert not [message for message in warnings.messages if "\x1b" in message or "\n" in message]


def test_a_json_document_may_be_one_line_of_any_length(write, monkeypatch):
    monkeypatch.setattr("bertjax.system.files.MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr("bertjax.data.tables.json_lines._LOOK_AHEAD", 100)
    questions = [{"id": number, "question": "?", "answers": []} for number in range(20)]
    nested = json.dumps({"data": [{"paragraphs": [{"context": "a", "qas": questions}]}]})
    assert len(squad.read(write("a.json", nested), ReadOptions())) == 20
    assert len(classification.read(write("b.json", json.dumps([{"text": "a", "label": 1}] * 20)), ReadOptions())) == 20


def test_questions_choices_and_tags_are_read_from_a_spreadsheets_cells(write, warnings):
    found = squad.read(
        write("a.csv", "Question,Context,Answer\nWho?,The cat sat,cat\nWhy?,The cat sat,\n"), ReadOptions()
    )
    assert [question.label for question in found] == [(("cat", 4),), ()] and "misses" not in warnings.text
    rows = [("text", "choices", "label"), ("a", '["b", "c"]', "1.0"), ("a", "['d', 'e']", "NA")]
    assert [case[1:3] for case in choice.read(write("b.csv", table(rows)), ReadOptions())] == [
        (("b", "c"), 1),
        (("d", "e"), None),
    ]
    rows = [("tokens", "ner_tags"), ('["Al", "ran"]', '["S-PER", "O"]')]
    assert conll.read(write("c.csv", table(rows)), ReadOptions())[0][:2] == (("Al", "ran"), ("B-PER", "O"))


def test_numbered_words_are_not_trained_on_as_words(write, warnings):
    lines = ["#\thttp://example.org\t[2009]", "1\tDer\tO\tO", "2\tVerein\tB-ORG\tO", "3\tGera\tI-ORG\tB-LOC"]
    source = write("a.tsv", "\n".join(lines))
    words = ("Der", "Verein", "Gera")
    assert conll.read(source, ReadOptions())[0][:2] == (words, ("O", "B-ORG", "I-ORG"))
    assert "2 columns of tags" in warnings.text
    assert conll.read(source, ReadOptions(tag_column=4))[0][:2] == (words, ("O", "O", "B-LOC"))
    assert conll.read(source, ReadOptions(word_column=1))[0].words == ("1", "2", "3")
    assert conll.read(write("b.tsv", "1\tDer\n2\tVerein"), ReadOptions())[0][:2] == (("Der", "Verein"), None)
    assert conll.read(write("c.tsv", "1\tO\n2\tB-NUM"), ReadOptions())[0].words == ("1", "2")
    with pytest.raises(UserError, match="line 2, has no column 9"):
        conll.read(source, ReadOptions(word_column=9))


@pytest.mark.parametrize(
    ("written", "kind"), [("O B I I", "ENTITY"), ("O B M E", "ENTITY"), ("O B-X M-X E-X", "X"), ("O B_X I_X I_X", "X")]
)
def test_other_spellings_of_tags_become_iob2(write, written, kind):
    source = write("a", "".join(f"w {tag}\n" for tag in written.split()))
    assert conll.read(source, ReadOptions())[0].label == ("O", f"B-{kind}", f"I-{kind}", f"I-{kind}")


@pytest.mark.slow
def test_tfds_records_match_the_files_in_order_and_in_labels(tmp_path):
    import numpy as np
    import tensorflow_datasets as tfds

    def store(name, features, **rows):
        splits = {split: list(enumerate(records)) for split, records in rows.items()}
        tfds.dataset_builders.store_as_tfds_dataset(
            name, "1.0.0", tfds.features.FeaturesDict(features), splits, data_dir=tmp_path
        )
        return f"tfds:{name}@{tmp_path}"

    def read(task, data):
        return splits.read(task, data, score_overlap=True)  # Every split has the same rows.

    def classes(names):
        return tfds.features.ClassLabel(names=names.split())

    text = tfds.features.Text()
    rows = [{"premise": f"p{i}", "hypothesis": "é", "label": i % 3, "idx": i} for i in range(9)]
    features = {
        "premise": text,
        "hypothesis": text,
        "label": classes("entailment neutral contradiction"),
        "idx": np.int32,
    }
    test = [row | {"label": -1} for row in rows]
    path = store("nli", features, train=rows, validation_matched=rows, validation_mismatched=rows, test_matched=test)
    examples = read(TASKS["classification"], stock_data("mnli", path=path)).cases
    assert [example[:3] for example in examples["dev_mismatched"][:2]] == [
        ("p0", "é", "entailment"),
        ("p1", "é", "neutral"),
    ]
    assert [(example.text, example.label) for example in examples["test"]] == [(f"p{i}", None) for i in range(9)]

    rows = [{"sentence": "s", "label": 1}]
    path = store("sst", {"sentence": text, "label": classes("negative positive")}, train=rows, validation=rows)
    assert read(TASKS["classification"], stock_data("sst2", path=path)).cases["dev"][0].label == "1"

    rows = [{"tokens": ["Al", "ran"], "ner": [1, 0]}]
    features = {"tokens": tfds.features.Sequence(text), "ner": tfds.features.Sequence(classes("O B-PER"))}
    examples = read(TASKS["tagging"], stock_data("conll", path=store("ner", features, train=rows, dev=rows))).cases
    assert examples["dev"][0][:2] == (("Al", "ran"), ("B-PER", "O"))

    rows = [{"id": "q", "question": "?", "context": "a b", "answers": {"text": ["b"], "answer_start": [2]}}]
    features = {"id": text, "question": text, "context": text}
    features["answers"] = tfds.features.Sequence({"text": text, "answer_start": np.int32})
    path = store("qa", features, train=rows, validation=rows)
    assert read(TASKS["span"], stock_data("squad1", path=path)).cases["dev"][0].label == (("b", 2),)
