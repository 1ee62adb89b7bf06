import json

import pytest

from bertjax import tasks
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.tasks import splits
from bertjax.tasks.search import beir, pair_files
from bertjax.tasks.search.pair_files import Lone, Pair
from bertjax.tasks.task import Text

SQUAD = {
    "data": [
        {
            "paragraphs": [
                {
                    "context": "Ann sat.",
                    "qas": [
                        {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]},
                        {"id": "2", "question": "Why?", "answers": [], "is_impossible": True},
                    ],
                }
            ]
        }
    ]
}


def read(tmp_path, name, text, /, **keys):
    (tmp_path / name).write_text(text)
    return [case._replace(where="") for case in pair_files.read(TableSource(str(tmp_path / name)), ReadOptions(**keys))]


@pytest.mark.parametrize(
    "name, text, keys, expected",
    [
        ("a.csv", "Query,Positive,negative_1,Negative 2,score\nq,p,,n,3\n", {}, [Pair("q", "p", ("n",))]),
        ("a.tsv", "question\tanswer\nq\t[1, 2]\n", {}, [Pair("q", "[1, 2]")]),
        ("a.csv", "ask,reply\nq,p\n", {"text": "ask", "text_pair": "reply"}, [Pair("q", "p")]),
        ("a.csv", "q,p,n\n", {"columns": "query,positive,negative"}, [Pair("q", "p", ("n",))]),
        ("a.csv", 'query,positive,negatives\nq,p,"[""m"", ""n""]"\n', {}, [Pair("q", "p", ("m", "n"))]),
        (
            "a.jsonl",
            '{"anchor": "q", "positive": ["p", "r"], "negatives": ["n", "p"]}',
            {},
            [Pair("q", "p", ("n",)), Pair("q", "r", ("n",))],
        ),
        ("a.jsonl", '{"query": "q", "pos": ["p"], "neg": ["n"], "neg_scores": [0.1]}', {}, [Pair("q", "p", ("n",))]),
        ("a.csv", "query,positive,negative_id,negative,negative_score\nq,p,d7,n,3\n", {}, [Pair("q", "p", ("n",))]),
        ("a.csv", "query,positive,negative,negative\nq,p,m,n\n", {}, [Pair("q", "p", ("m", "n"))]),
        ("a.csv", "query,positive,a,b,negative\nq,p,m,n,o\n", {"negatives": "a,b"}, [Pair("q", "p", ("m", "n"))]),
        ("a.csv", "query,positive,negative\nq,p,n\n", {"negatives": "none"}, [Pair("q", "p")]),
        ("a.csv", "query,text\nq,p\n", {"text_pair": "query"}, [Pair("p", "q")]),
        ("a.csv", "query,positive,fit\nq,p,0\n", {"label": "fit"}, [Text("q", "p", 0)]),
        ("a.csv", "text1,text2,label\na,b,True\nc,d,False\n", {}, [Text("a", "b", 1), Text("c", "d", 0)]),
        ("a.csv", "id,text1,text2\n0,a,b\n1,c,d\n", {}, [Pair("a", "b"), Pair("c", "d")]),
        ("a.csv", "question,text\nq,a\n", {"text_pair": "none"}, [Lone("a")]),
        ("a.json", json.dumps(SQUAD), {}, [Pair("Who?", "Ann sat.")]),
        ("a.csv", 'sentence1,sentence2,score\na,b,"1,5"\n', {}, [Text("a", "b", 1.5)]),
        ("a.csv", "question,answer,score\nq,p,7\n", {"label": "none"}, [Pair("q", "p")]),
        ("a.csv", "query,positive\nq,p\nr,\n", {"skip_bad_rows": True}, [Pair("q", "p")]),
        ("a.csv", "text\na\nb\n", {}, [Lone("a"), Lone("b")]),
        ("a.csv", "id,text\n1,a\n", {"text_pair": "none"}, [Lone("a")]),
        ("a.txt", "a, b\n\nc\n", {}, [Lone("a, b"), Lone("c")]),
    ],
)
def test_a_files_columns_say_what_it_holds(tmp_path, name, text, keys, expected):
    assert read(tmp_path, name, text, **keys) == expected


@pytest.mark.parametrize(
    "train, dev, message",
    [
        ("query,reply\nq,p\n", "", "has the columns query, reply. It needs the columns query and positive"),
        ("ask,reply\nq,p\n", "", "It needs the columns query and positive"),
        ("question1,question2,is_duplicate\na,b,1\nc,d,0\n", "", "set --config.data.label=is_duplicate"),
        ("text1,text2,same\na,b,yes\nc,d,no\n", "", "'same' of .* may say that some pairs do not match"),
        ("query,passage,relevance\na,b,3\nc,d,0\n", "", "set --config.data.label=relevance"),
        ("query,positive,label\na,b,1\nc,d,0\n", "", "'label' of .* may say that some pairs do not match"),
        ("query,positive,negative_url\na,b,c\n", "", "may or may not hold negatives"),
        ("question,context,answer\na,b,c\n", "", "context, answer, and any of them could be data.text_pair"),
        ("query,positive\n", "", "has no examples"),
        ("query,positive\nq,p\nr,\n", "", "line 3, has no positive"),
        ("query,positive\nq,same\nr,same\n", "", "Every positive in the train set is the same text, 'same'"),
        ("text,text_pair,label\na,b,1\nc,d,1\n", "", "Every pair in the train set has the same score"),
        ("text\na\na\n", "", "Every text in the train set is the same"),
        (
            "query,positive\nq,p\nr,s\n",
            "query,positive\nQ,t\nr,u\nv,w\n",
            "2 of the 3 dev queries are also in the train",
        ),
    ],
)
def test_a_file_that_cannot_be_learned_from_is_refused(tmp_path, train, dev, message):
    for name, text in (("train", train), ("dev", dev)):
        if text:
            (tmp_path / f"{name}.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        splits.read(tasks.find("embedding"), ReadOptions(path=str(tmp_path)))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"negatives": "wrong,wrnog"}, "data.negatives names 'wrnog'"),
        ({"negatives": "wrnog"}, "the training set has no negatives there"),
        ({"label": "grade"}, "data.label names 'grade'"),
    ],
)
def test_a_column_that_a_key_names_must_be_there(tmp_path, keys, message):
    (tmp_path / "train.csv").write_text("query,positive,wrong\nq,p,n\nr,s,t\n")
    with pytest.raises(UserError, match=message):
        splits.read(tasks.find("embedding"), ReadOptions(path=str(tmp_path), **keys))


def test_a_few_dev_queries_from_training_get_a_warning(tmp_path, caplog):
    (tmp_path / "train.csv").write_text("query,positive\nq,p\nr,s\n")
    (tmp_path / "dev.csv").write_text("query,positive\nq,t\nu,v\nw,x\n")
    splits.read(tasks.find("embedding"), ReadOptions(path=str(tmp_path)))
    assert "1 of 3 dev examples have a text that is also in the train set" in caplog.text


def test_an_automatic_dev_set_takes_all_of_a_querys_pairs(tmp_path):
    rows = [f"q{index % 20},p{index}\n" for index in range(60)]
    (tmp_path / "train.csv").write_text("query,positive\n" + "".join(rows))
    found = splits.read(tasks.find("embedding"), ReadOptions(path=str(tmp_path))).cases
    assert len(found["dev"]) == 6
    assert not {pair.query for pair in found["dev"]} & {pair.query for pair in found["train"]}


def test_a_collection_has_each_query_and_document_once():
    collection = pair_files.collection([Pair("q", "a", ("b",)), Pair("q", "c"), Pair("a", "c")])
    assert collection == (["q", "a"], [{0: 1, 2: 1}, {2: 1}], ["a", "b", "c"], 3, [[], [0]])


def test_lone_texts_are_scored_by_finding_their_second_halves():
    assert pair_files.as_pairs([Lone("a b c"), Lone("一二三四")]) == [Pair("a", "b c"), Pair("一二", "三四")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "qrels").mkdir()
    documents = [{"_id": "a", "title": "T", "text": "one"}, {"_id": 7, "text": "two"}, {"_id": "q", "text": "three"}]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, documents)))
    (tmp_path / "queries.jsonl").write_text("\n".join(json.dumps({"_id": id_, "text": id_ * 2}) for id_ in "qrs"))
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\t7\t2\nq\ta\t0\nq\tgone\t1\nr\ta\t0\n")
    (tmp_path / "qrels/dev.tsv").write_text("s\ta\t1\n")
    return tmp_path


def test_a_beir_folder_is_read_with_its_grades(folder, caplog):
    assert beir.is_named_by(folder) and beir.is_named_by(folder / "qrels/dev.tsv")
    assert not beir.is_named_by(folder / "corpus.jsonl")
    found = beir.read(folder)
    assert (found.queries, found.relevant, found.size, found.ruled_out) == (["qq"], [{1: 2, 3: 1}], 3, [[]])
    assert list(found.documents) == list(found.documents) == ["T one", "two", "three"]
    assert "count as never found: gone" in caplog.text and "are left out: r" in caplog.text
    assert beir.read(folder / "qrels/dev.tsv").queries == ["ss"]


def test_only_a_querys_own_text_is_left_out_of_its_results(folder):
    documents = [{"_id": "q", "text": "other"}, {"_id": "b", "title": "T", "text": "qq"}, {"_id": 7, "text": "qq"}]
    (folder / "corpus.jsonl").write_text("\n".join(map(json.dumps, documents)))
    assert beir.read(folder).ruled_out == [[1]]  # The last is marked as an answer.


@pytest.mark.parametrize("text", ['Grades\n"Score","Query-ID","Corpus-ID"\n"2.0","q","7"\n', "q\t7\t2\r\n\r\n"])
def test_grades_are_read_as_any_table_is(folder, text):
    (folder / "qrels/test.tsv").write_text(text)
    assert beir.read(folder).relevant == [{1: 2}]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("qrels/test.tsv", "q\t7\t1\nq\t8\tNA\n", "line 2, should have a query's id"),
        ("qrels/test.tsv", "x\t7\t1\n", "has queries that are not in .*: x"),
        ("qrels/test.tsv", "q\t8\t1\n", "None of the documents"),
        ("qrels/test.tsv", "q\t7\t0\n", "no grade above 0"),
        ("corpus.jsonl", '{"_id": 7}', 'line 1, needs an "_id" and a "text"'),
        ("corpus.jsonl", '{"_id": 7, "text": "a"}\n{"_id": "7", "text": "b"}', "has the _id '7' twice"),
    ],
)
def test_a_bad_beir_folder_is_refused(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        beir.read(folder)
