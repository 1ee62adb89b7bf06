"""Missing labels, the automatic dev set, and overlap between splits."""

import json
import logging

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.tasks import TASKS, splits
from bertjax.tasks.task import Text

classification = TASKS["classification"]


def read(source, task=classification, begun_with=(), **keys):
    return splits.read(task, ReadOptions(path=str(source), **keys), begun_with)


def rows_of(labels):
    return "text,label\n" + "".join(f"text {number},{label}\n" for number, label in enumerate(labels))


@pytest.mark.parametrize("missing", ["", "NA", "#N/A", "NaN", "-", "-1"])
def test_a_missing_label_is_refused_or_skipped_on_request(write, warnings, missing):
    source = write("a.csv", rows_of([0, 1, missing, 2, 0, 1, 2]))
    with pytest.raises(UserError, match=r"line 4, has no label \(1 of 7.*data.skip_unlabelled"):
        read(source)
    found = read(source, skip_unlabelled=True)
    assert found.labels == ("0", "1", "2") and sum(map(len, found.cases.values())) == 6
    assert "Skipped 1 of 7 examples" in warnings.text


def test_minus_one_is_a_class_of_sentiment(write):
    assert read(write("a.csv", rows_of([-1, 0, 1] * 2))).labels == ("-1", "0", "1")


def test_joined_labels_do_not_become_classes(write):
    with pytest.raises(UserError, match="line 4.*'good;plot'.*task.multi_label"):
        read(write("a.csv", rows_of(["good", "plot", "good;plot"])))


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from("aaaabbc")), min_size=2, max_size=80))
def test_copies_stay_together_and_nothing_is_lost(rows):
    assume(len({text for text, _ in rows}) > 1)
    cases = [Text(str(text), label=label, where=str(number)) for number, (text, label) in enumerate(rows)]
    held, _ = splits.hold_out_dev(classification, cases)
    assert held["train"] and held["dev"] and sorted(held["train"] + held["dev"]) == sorted(cases)
    assert {case.text for case in held["train"]}.isdisjoint(case.text for case in held["dev"])


@given(st.lists(st.integers(1, 60), min_size=2, max_size=12), st.randoms())
def test_every_class_is_trained_on_and_has_its_share_of_the_dev_set(counts, random):
    assume(max(counts) > 1)
    labels = [str(label) for label, count in enumerate(counts) for _ in range(count)]
    random.shuffle(labels)
    held, _ = splits.hold_out_dev(classification, [Text(str(text), label=label) for text, label in enumerate(labels)])
    for label, count in enumerate(counts):
        in_dev = sum(case.label == str(label) for case in held["dev"])
        assert in_dev < count and (count < 4 or in_dev >= max(round(count / 10), 1))


@pytest.mark.parametrize("start", range(0, 50, 10))
def test_a_class_of_five_in_five_hundred_is_in_the_dev_set(write, start):
    labels = ["rare" if start <= number < start + 5 else "common" for number in range(500)]
    dev = read(write("a.csv", rows_of(labels))).cases["dev"]
    assert (len(dev), sum(case.label == "rare" for case in dev)) == (51, 1)


def test_mirrored_pairs_and_pairs_that_share_a_text_stay_together(write):
    rows = "".join(f"a{n},b{n},{n % 2}\nb{n},a{n},{n % 2}\nc{n},a{n},0\n" for n in range(50))
    cases = read(write("a.csv", "text,text_pair,label\n" + rows)).cases
    assert len(cases["dev"]) >= 15
    assert {case.text[1:] for case in cases["dev"]}.isdisjoint(case.text[1:] for case in cases["train"])


def test_pairs_with_a_few_topics_on_one_side_are_parted_by_the_other(write, warnings):
    rows = "".join(f"topic {topic},review {n},{n % 2}\n" for n in range(50) for topic in range(3))
    cases = read(write("a.csv", "text,text_pair,label\n" + rows)).cases
    assert {case.text_pair for case in cases["dev"]}.isdisjoint(case.text_pair for case in cases["train"])
    assert "share their second text stay on one side, but" in warnings.text and "WARNING" not in warnings.text


def test_the_sentences_of_a_document_stay_together(write):
    documents = ["".join(f"N{number} B-PER\nw{line} O\n\n" for line in range(5)) for number in range(20)]
    found = read(write("a.conll", "".join(f"-DOCSTART-\n\n{text}END O\n\n" for text in documents)), TASKS["tagging"])
    names = {split: {sentence.document for sentence in cases} for split, cases in found.cases.items()}
    assert len(names["dev"]) == 2 and names["dev"].isdisjoint(names["train"])
    assert len(found.scored("dev", found.cases["dev"])) == 10


@pytest.mark.parametrize("kind", ["embedding", "reranking"])
def test_the_queries_about_one_document_stay_together(write, kind):
    rows = "".join(f"question {number},paragraph {number // 5}\n" for number in range(40))
    cases = read(write("a.csv", "query,positive\n" + rows), TASKS[kind]).cases
    documents = {split: {pair.label for pair in pairs} for split, pairs in cases.items()}
    assert len(documents["dev"]) == 2 and documents["dev"].isdisjoint(documents["train"])


def test_texts_that_differ_only_in_case_and_spaces_are_copies(write, warnings):
    lines = "".join(f"text {number},{number % 2}\nTEXT  {number},{number % 2}\n" for number in range(100))
    cases = read(write("a.csv", "text,label\n" + lines)).cases
    numbers = {split: {case.text.split()[1] for case in cases[split]} for split in cases}
    assert len(cases["dev"]) == 20 and numbers["dev"].isdisjoint(numbers["train"])
    assert "also in the" not in warnings.text


def test_one_text_with_very_many_copies_stays_in_training():
    held, _ = splits.hold_out_dev(
        classification, [Text(str(text), label=1.0) for text in [0] * 80 + list(range(1, 21))]
    )
    assert len(held["dev"]) == 10


def test_the_questions_about_one_context_stay_together(write):
    records = [{"question": f"q{number}", "context": f"c{number // 5}", "answer": "c"} for number in range(100)]
    cases = read(write("a.jsonl", "\n".join(map(json.dumps, records))), TASKS["span"]).cases
    assert len(cases["dev"]) == 10
    assert {case.context for case in cases["dev"]}.isdisjoint(case.context for case in cases["train"])


def test_overlap_between_given_splits_is_reported_and_not_scored(write, warnings, tmp_path):
    write("train.csv", rows_of([0, 1] * 5))
    write("dev.csv", "text,label\nnew,0\nText 3,1\n")
    found = read(tmp_path)
    assert [case.text for case in found.scored("dev", found.cases["dev"])] == ["new"]
    (record,) = [record for record in warnings.records if record.levelno == logging.WARNING]
    assert "1 of 2 dev examples have a text that is also in the train set" in record.message
    assert "dev.csv, line 3" in record.message


def test_a_dev_set_with_nothing_new_is_refused_unless_overlap_is_to_be_scored(write, tmp_path):
    for name in ("train.csv", "dev.csv"):
        write(name, rows_of([0, 1] * 5))
    with pytest.raises(UserError, match="task.score_overlap=True"):
        read(tmp_path)
    found = splits.read(classification, ReadOptions(path=str(tmp_path)), score_overlap=True)
    assert len(found.scored("dev", found.cases["dev"])) == 10


def first_releases_split(cases):
    held = set(np.random.default_rng(0).permutation(len(cases))[: round(0.1 * len(cases))].tolist())
    return {
        "train": [case for index, case in enumerate(cases) if index not in held],
        "dev": [case for index, case in enumerate(cases) if index in held],
    }


def test_a_run_that_kept_copies_together_and_ignored_classes_goes_on_so(write):
    source = write("a.csv", "text,label\n" + "".join(f"t{n // 2},{int(n < 10)}\n" for n in range(100)))
    cases = classification.read(source, ReadOptions())
    held = list(dict.fromkeys(cases[index].text for index in np.random.default_rng(0).permutation(100)))[:5]
    parts = {"train": [c for c in cases if c.text not in held], "dev": [c for c in cases if c.text in held]}
    as_begun = splits.Splits(parts, ("0", "1"))
    assert read(source) != as_begun == read(source, begun_with=[as_begun.fingerprint("train", "dev")])


def test_a_run_goes_on_with_the_split_and_the_columns_that_it_began_with(write):
    source = write("a.csv", "text,text_pair,label\n" + "".join(f"t{n // 2},p,{n // 2 % 2}\n" for n in range(100)))
    as_begun = splits.Splits(
        first_releases_split(classification.read(source, ReadOptions(text_pair="none"))), ("0", "1")
    )
    assert read(source) != as_begun
    assert read(source, begun_with=[as_begun.fingerprint("train", "dev")]) == as_begun
    assert read(source, begun_with=["of other data"]) == read(source)
