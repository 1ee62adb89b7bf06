import functools
import json
import logging
import random

import pytest

from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing

WORDS = (
    "the a mill stands by river in Paris London Anna met Émile walked walking talked talking rivers mills old new "
    "café and was is unknown kindly quickly slowly हिन्दी भाषा 友達 映画"
).split()


@pytest.fixture(scope="session")
def sentences():
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=8)) + generator.choice(".!?") for _ in range(200)]


@pytest.fixture(scope="session")
def learned(sentences):
    """A tiny cased tokenizer of a kind. It is small enough that many words take several pieces."""
    sizes = {"bpe": 330, "unigram": 80, "wordpiece": 120}
    return functools.cache(lambda kind: kinds.named(kind).learn(sentences, sizes[kind], Casing(False, False)))


@pytest.fixture(params=["bpe", "unigram"])
def kind(request):
    return request.param


@pytest.fixture
def subword(learned, kind):
    return learned(kind)


@pytest.fixture(scope="session")
def set_json():
    """Sets fields of a JSON file, which need not exist."""

    def set_json(file, **fields):
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))

    return set_json


@pytest.fixture
def log(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("bertjax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", True)
    caplog.set_level(logging.INFO, "bertjax")
    return caplog
