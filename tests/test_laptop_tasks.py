"""What benchmarks/laptop_tasks.py does to the public data before any model sees it."""

import gzip
import json

from benchmarks import laptop_tasks
from bertjax.data.labelled import conll


def test_offsets_become_tags_and_no_sentence_ends_inside_an_entity():
    abstract = {"text": "St. Vitus dance, gout. Both hurt", "label": [[0, 15, "Disease"], [17, 21, "Disease"]]}
    first, second = laptop_tasks.tagged_sentences(abstract)
    assert "".join(tag[0] for _, tag in first) == "BIIIOBO"
    assert second == [("Both", "O"), ("hurt", "O")]


def test_every_disease_of_ncbis_test_set_is_kept(shared, tmp_path):
    with gzip.open(shared / "data/ncbi-disease/test.jsonl.gz") as lines:
        mentions = sum(len(json.loads(line)["label"]) for line in lines)
    lines = laptop_tasks.ncbi_as_conll(shared / "data", tmp_path)["test"].read_text().splitlines()
    assert len(conll.entities([line.split()[-1] if line else "O" for line in lines])) == mentions


def test_no_split_is_scored_at_a_rate_that_it_chose():
    assert laptop_tasks.at_the_other_splits_rate(dev=[9, 1], test=[3, 8]) == 2
