import functools
import json
import logging
import random

import pytest

from bertjax.interop import loader
from bertjax.system import files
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


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def assert_as_in_transformers(transformers):
    """Compares a tokenizer with what `AutoTokenizer` makes of a folder, on texts alone and in pairs."""

    def check(tokenizer, folder, texts):
        theirs, template = transformers.AutoTokenizer.from_pretrained(folder), tokenizer.template
        assert (theirs.pad_token_id, theirs.mask_token_id) == (tokenizer.pad_id, tokenizer.mask_id)
        assert [tokenizer.encode(text).ids for text in texts] == theirs(texts, add_special_tokens=False).input_ids
        first = [*template.before, *tokenizer.encode(texts[0]).ids, *template.between]
        second = [*tokenizer.encode(texts[1]).ids, *template.after]
        pair = theirs(texts[0], texts[1], return_token_type_ids=True)
        assert pair.input_ids == first + second
        assert pair.token_type_ids == [0] * len(first) + [template.second_type] * len(second)

    return check


@pytest.fixture
def assert_followed_and_carried(assert_as_in_transformers, tmp_path_factory):
    """Checks a folder's tokenizer against transformers, and then its export. Returns the tokenizer."""

    def check(folder, texts):
        tokenizer = loader.load_tokenizer(folder)
        assert_as_in_transformers(tokenizer, folder, texts)
        export = tmp_path_factory.mktemp("export")
        kinds.write(tokenizer, files.path(export))
        if (folder / "config.json").exists():
            (export / "config.json").write_bytes((folder / "config.json").read_bytes())
        assert_as_in_transformers(tokenizer, export, texts)
        back = loader.load_tokenizer(export)
        assert (back.fingerprint, back.template) == (tokenizer.fingerprint, tokenizer.template)
        assert back.carried == tokenizer.carried
        return tokenizer

    return check
