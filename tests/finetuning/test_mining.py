import json
import logging

import pytest

from bertjax.errors import UserError
from bertjax.inference.model import on_all_devices
from bertjax.system import files
from bertjax.tasks.search import mining
from bertjax.tasks.search.mining import SearchSettings
from bertjax.tasks.search.pair_files import Pair
from bertjax.tasks.search.reranking import RerankingSettings
from bertjax.training.workdir import Workdir

ANSWER, TWIN, NEAR, FAR, UNRELATED = "red fox den a", "red fox den b", "red fox hat c", "red cap hat d", "blue e f g"
PAIRS = [Pair("red fox den", ANSWER), *(Pair(text[-1], text) for text in (TWIN, NEAR, FAR, UNRELATED))]


def mined(pairs=PAIRS, **keys):
    return mining.mine(pairs, SearchSettings(**keys), on_all_devices)[0].negatives


def test_the_margin_keeps_out_a_document_that_may_be_an_answer_too(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", True)
    caplog.set_level(logging.INFO, "bertjax")
    assert mined(hard_negatives=1) == (NEAR,)
    assert mined(hard_negatives=1, margin=0.6) == (FAR,)
    assert mined(hard_negatives=1, margin=0) == (TWIN,)
    assert mined(hard_negatives=4) == (NEAR, FAR)
    assert "5 of 5 queries got fewer than 4 negative(s)" in caplog.text


def test_a_reranker_is_given_what_the_first_stage_ranks_above_the_answer():
    pairs = [Pair("red fox den", FAR), *PAIRS[1:3], PAIRS[4]]
    assert mining.mine(pairs, RerankingSettings(hard_negatives=2), on_all_devices)[0].negatives == (TWIN, NEAR)


def test_a_querys_own_positives_and_negatives_are_not_mined():
    pairs = [Pair("red fox den", ANSWER, (NEAR,)), Pair("red fox den", TWIN), *PAIRS[1:]]
    assert mined(pairs, hard_negatives=1, margin=0) == (NEAR, FAR)


def test_a_run_that_has_begun_keeps_its_negatives(tmp_path):
    place, file = Workdir(files.path(tmp_path)), tmp_path / mining.MINED
    first = mining.with_negatives(PAIRS, SearchSettings(hard_negatives=1), place, on_all_devices)
    assert json.loads(file.read_text().splitlines()[0]) == {
        "query": "red fox den",
        "positive": ANSWER,
        "negatives": [NEAR],
    }

    other = SearchSettings(hard_negatives=2)
    assert mining.with_negatives(PAIRS, other, place, on_all_devices) != first  # Nothing has been trained yet.
    mining.with_negatives(PAIRS, SearchSettings(hard_negatives=1), place, on_all_devices)
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    assert mining.with_negatives(PAIRS, other, place, on_all_devices) == first

    file.write_text(file.read_text().partition("\n")[2])
    with pytest.raises(UserError, match="is damaged, or is not of this training set"):
        mining.with_negatives(PAIRS, other, place, on_all_devices)
