"""Each guide's commands, as written, on the public data that it describes. The pod's are in tests/launch."""

import bz2
import csv
import gzip
import json
import shutil

import numpy as np
import openpyxl
import pytest
import support
from support import guides

import bertjax
from bertjax.data.labelled import squad
from bertjax.data.tables.source import ReadOptions, TableSource

pytestmark = [pytest.mark.slow, pytest.mark.large]


def write_table(file, rows):
    if file.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(file)
    else:
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)


def scores_in(printed):
    """The object that `evaluate` printed among its log."""
    return json.JSONDecoder().raw_decode(printed[printed.index("{\n") :])[0]


def test_a_bert_for_a_new_language(shared, tmp_path):
    shutil.copytree(shared / "data/german/novels", tmp_path / "corpus")
    (tmp_path / "unseen.txt").write_bytes(bz2.decompress((shared / "data/german/unseen.txt.bz2").read_bytes()))
    scores = scores_in(guides.run("new-language.md", tmp_path)[3])
    assert scores["bits_per_byte"] < scores["baseline_bits_per_byte"]
    *_, last = support.metrics(tmp_path / "runs/german", "eval")
    assert last["masked_lm_loss"] < json.loads((tmp_path / "runs/german/corpus.json").read_text())["unigram_loss"]


def test_adapting_a_model_to_a_field(shared, tmp_path):
    (tmp_path / "novels").mkdir()
    for name in ("Austen_Pride.txt", "Dickens_Hard.txt"):
        shutil.copy(shared / "data/books" / name, tmp_path / "novels")
    shutil.copy(shared / "data/books/ABronte_Agnes.txt", tmp_path / "unseen.txt")
    shutil.copy(shared / "data/wikipedia/wiki_00", tmp_path / "general.txt")
    _, in_the_field, elsewhere = guides.run("domain.md", tmp_path)
    assert max(scores_in(in_the_field)["intervals"]["masked_lm_loss_change"]) < 0
    assert scores_in(elsewhere)["masked_lm_loss_change"] > 0


def test_a_classifier_from_a_spreadsheet_to_a_server(shared, tmp_path):
    def questions(split):
        with (shared / f"data/banking77/{split}.csv").open(newline="") as lines:
            return [(f"{number:05}", *row) for number, row in enumerate(list(csv.reader(lines))[1:])]

    header, train = ("id", "question", "topic"), questions("train")
    topics = list(dict.fromkeys(topic for *_, topic in train))[:20]
    by_topic = [[row for row in train if row[2] == topic] for topic in topics]
    labelled = [row for rows in by_topic for row in rows[:: len(rows) // 8][:8]]
    write_table(tmp_path / "questions.xlsx", [header, *labelled])
    write_table(tmp_path / "checked.csv", [header, *(row for row in questions("test") if row[2] in topics)])
    write_table(
        tmp_path / "new.xlsx", [header[:2], *(row[:2] for rows in by_topic for row in rows if row not in labelled)]
    )
    guides.run("classifier.md", tmp_path)
    teacher, student = (json.loads((tmp_path / f"runs/{run}/results.json").read_text()) for run in ("topics", "small"))
    assert teacher["test"]["accuracy"] > max(0.85, teacher["baselines"]["tf_idf"]["test"]["accuracy"])
    assert student["test"]["accuracy"] > teacher["test"]["accuracy"] - 0.05


def test_names_in_documents(shared, tmp_path):
    (tmp_path / "abstracts").mkdir()
    for file in (shared / "data/ncbi-disease").glob("*.gz"):
        (tmp_path / "abstracts" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    guides.run("names.md", tmp_path)
    assert json.loads((tmp_path / "runs/diseases/results.json").read_text())["test"]["f1"] > 0.68


def test_search_from_a_folder_of_documents(shared, tmp_path):
    xquad = shared / "data/xquad/xquad.en.json"
    (tmp_path / "documents").mkdir()
    for article in json.loads(xquad.read_text())["data"]:
        text = "\n\n".join(paragraph["context"] for paragraph in article["paragraphs"])
        (tmp_path / "documents" / f"{article['title']}.txt").write_text(text)
    questions = squad.read(TableSource(str(xquad)), ReadOptions())
    write_table(tmp_path / "test.csv", [("query", "positive"), *((one.question, one.context) for one in questions)])
    _, _, measured, *_ = guides.run("search.md", tmp_path)
    scores = scores_in(measured)
    assert scores["recall_at_1"] > scores["baseline"]["recall_at_1"] + 0.01


def test_heads_tasks_and_objectives_of_ones_own(shared, tmp_path):
    _, *lines = (shared / "data/glue/SST-2/train.tsv").read_text().splitlines()
    rows = [line.split("\t") for line in lines[:3000]]
    write_table(tmp_path / "reviews.csv", [("text", "label"), *rows[:2500]])
    _, linen, nnx, *_ = guides.steps("jax.md")
    assert all(len([line for line in step.code.splitlines() if line]) < 40 for step in (linen, nnx))
    guides.run("jax.md", tmp_path)

    texts, labels = zip(*rows[2500:], strict=True)
    for name in ("my-model", "my-nnx-model"):
        model = bertjax.load(tmp_path / name)
        head = model.params["my_head"]
        logits = model.embed(texts, pooling="cls") @ head["kernel"] + head["bias"]
        assert (logits.argmax(-1) == np.array(labels, int)).mean() > 0.65
    assert json.loads((tmp_path / "runs/hinge/results.json").read_text())["dev"]["accuracy"] > 0.65
    assert support.metrics(tmp_path / "runs/penalty", "train")[-1]["size"] > 0
