"""The command `search`: documents, passages, the joined ranking and the index."""

import json

import hypothesis
import numpy as np
import pytest
import support
from hypothesis import strategies as st
from support import search as made_up

import bertjax
from bertjax import evaluate, search
from bertjax.errors import UserError
from bertjax.system import cli
from bertjax.tasks.search import documents, joined, ranking, searchers, shelves
from bertjax.tasks.search.documents import Document, Passage
from bertjax.tasks.search.ranking import Ranking

WORDS = support.WORDS
TEXTS = [" ".join(WORDS[start : start + 3]) for start in range(0, 24, 3)]
LONG = "\r\n".join([" ".join(WORDS[24:28])] * 30 + [WORDS[29]])


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return made_up.save_start(tmp_path_factory.mktemp("start"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs/inner").mkdir(parents=True)
    (tmp_path / "docs/inner/long.txt").write_bytes(LONG.encode())
    (tmp_path / "docs/rows.csv").write_text("ID;Text\n" + "".join(f"r{n};{text}\n" for n, text in enumerate(TEXTS)))
    return tmp_path / "docs"


@pytest.fixture
def command(start, folder, tmp_path, capsys):
    def command(*flags):
        (tmp_path / "queries.txt").write_text(f"{TEXTS[2]}\n\n{WORDS[29]}\n")
        usual = [f"--model={start}", f"--documents={folder}", f"--input={tmp_path}/queries.txt"]
        code, printed = cli.run(search.main, [*usual, *flags]), capsys.readouterr()
        return code, [json.loads(line)["results"] for line in printed.out.splitlines()], printed.err

    return command


def as_passages(texts):
    return [Passage(number, number, "", text, 0) for number, text in enumerate(texts)]


def test_a_result_names_its_document_and_where_its_passage_is(command, start, folder):
    code, (first, blank, last), _ = command("--top-k=9")
    assert (code, first[0]["id"], first[0]["text"], blank, last[0]["id"]) == (0, "r2", TEXTS[2], [], "inner/long.txt")
    assert last[0]["start"] > 0 and LONG[last[0]["start"] : last[0]["end"]] == last[0]["text"]
    assert len({result["id"] for result in first}) == 9 and first == sorted(first, key=lambda one: -one["score"])
    (in_python,) = bertjax.load(start).search(TEXTS[2], [{"id": "a", "text": TEXTS[0]}, TEXTS[2]], top_k=1)
    assert [result["id"] for result in in_python["results"]] == [1]


def test_an_index_gives_the_same_results_and_embeds_only_what_changed(command, folder, start, tmp_path):
    index = f"--index={folder}/index"
    _, expected, _ = command()
    assert command(index)[1] == expected
    _, again, log = command(index)
    assert again == expected and "embedded" not in log
    (folder / "a.txt").write_text(WORDS[30])
    assert "of which 1 were embedded now" in command(index)[2]
    (shelf,) = (folder / "index").glob("shelf-*")
    shelf.write_bytes(shelf.read_bytes()[:100])
    assert command(index)[1] == command()[1]

    other = bertjax.load(start)
    other.params["encoder"]["embeddings"]["word"] = 2 * other.params["encoder"]["embeddings"]["word"]
    with pytest.raises(UserError, match="index of another model"):
        other.search("a", folder, folder / "index")


def test_a_killed_build_leaves_the_earlier_index_whole_and_keeps_what_it_embedded(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "DOCUMENTS_AT_ONCE", 2)
    asked = []

    def embed(texts):
        asked.extend(texts)
        if asked == ["a", "b", "c", "d", "e", "f"]:
            raise KeyboardInterrupt
        return np.array([[ord(text)] for text in texts])

    def built(texts):
        index = shelves.in_folder(tmp_path, "model", texts, as_passages(texts), embed)
        return "".join(chr(int(value)) for block in index.by_vectors(None).blocks for value in block[:, 0])

    assert built("abc") == "abc"
    with pytest.raises(KeyboardInterrupt):
        built("dcaef")
    assert built("abc") == "abc" and built("dcaef") == "dcaef" and "".join(asked) == "abcdeff"
    assert len(list(tmp_path.glob("shelf-*"))) == 3


@hypothesis.given(*[st.lists(st.text("ab 東京ßä", max_size=8), min_size=1, max_size=5)] * 2)
def test_the_index_gives_bm25s_own_scores(queries, texts):
    stored = shelves.in_memory(as_passages(texts), lambda some: np.ones((len(some), 1))).by_words(queries)
    found, expected = (
        np.hstack([ranking.dot(index.queries, block) for block in index.blocks])
        for index in (stored, searchers.bm25_index(queries, texts))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@hypothesis.given(st.lists(st.sampled_from([*WORDS[:3], "?", "\n"]), min_size=1, max_size=60), st.integers(2, 12))
def test_passages_fit_and_leave_nothing_out(words, room):
    text, seen = " ".join(words), set()
    for passage in documents.passages([Document(0, text)], support.TOKENIZER, room):
        assert text.startswith(passage.text, passage.start) and len(support.TOKENIZER.encode(passage.text).ids) <= room
        seen.update(range(passage.start, passage.start + len(passage.text)))
    assert all(place in seen for place, character in enumerate(text) if not character.isspace())


def test_a_method_that_is_sure_outweighs_one_that_cannot_tell():
    by_words = Ranking(np.array([[2, 0, 1]]), np.array([[9.0, 1, 0]]))
    by_vectors = Ranking(np.array([[0, 2, 1]]), np.array([[0.51, 0.5, 0.1]]))
    (scores,) = joined.join(by_words, by_vectors)
    assert scores == pytest.approx({2: (1 + 40 / 41) / 2, 0: (1 / 9 + 1) / 2, 1: 0})


def test_a_reranker_orders_the_best_and_long_documents_crowd_none_out():
    passages = [Passage(0, 0, "", "a", start) for start in range(300)] + [Passage(1, 1, "", "b c", 0)]
    embed = lambda texts: np.array([[text == "a"] for text in texts], float)  # noqa: E731
    library = joined.Library(shelves.in_memory(passages, embed), embed, None)
    assert [passage.id for passage, _ in library.search(["a"], 2)[0]] == [0, 1]
    longest_first = joined.Library(library.index, embed, lambda pairs: np.array([len(text) for _, text in pairs]))
    assert [(passage.id, score) for passage, score in longest_first.search(["a"], 1)[0]] == [(1, 3)]


def test_a_query_that_the_embedder_cannot_read_is_left_to_bm25(start):
    (found,) = bertjax.load(start).search("東京", ["大阪", "京都の町", "東京の町"])
    assert [(result["id"], result["score"]) for result in found["results"]][::2] == [(2, 1), (0, 0)]


def test_evaluate_scores_the_joined_search(start, tmp_path, capsys):
    made_up.write(tmp_path, test=[{"query": text.split()[0], "positive": text} for text in TEXTS])
    assert (
        cli.run(evaluate.main, [f"--model={start}", f"--data={tmp_path}/test.jsonl", "--joined", "--resamples=0"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["recall_at_1"] == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--top-k=0", "top_k=0"),
        ("--index={folder}", "not an index's"),
        ("--output={folder}/rows.csv", "one of the documents"),
        ("--output={folder}/found.csv", "JSON lines"),
        ("--reranker={start}", "no single score"),
        ("--documents={folder}/absent", "does not exist"),
        ("--text=body", "--text NAME"),
    ],
)
def test_bad_input_is_refused(command, folder, start, flag, message):
    code, results, log = command(flag.format(folder=folder, start=start))
    assert (code, results) == (1, []) and message in log
