import pytest

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import learning
from bertjax.text.tokenizer_kind import Casing
from bertjax.text.wordpiece.tokenizer import Normalizer

TEXTS = ["The cats sat on the Año mat."] * 3


def unread():
    pytest.fail("The corpus was read.")


@pytest.mark.parametrize(
    ("casing", "normalizer"),
    [
        (Casing(), Normalizer(True, True)),
        (Casing(lowercase=False), Normalizer(False, False)),
        (Casing(strip_accents=False), Normalizer(True, False)),
    ],
)
def test_a_vocabulary_is_learned_once_and_found_even_without_its_settings(tmp_path, casing, normalizer):
    folder = files.path(tmp_path)
    learned = learning.learn_once("wordpiece", folder, lambda: TEXTS, 60, casing)
    assert len(learned) == 60 and learned.normalizer == normalizer
    assert learning.learn_once("wordpiece", folder, unread, 60, casing).fingerprint == learned.fingerprint

    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert learning.learn_once("wordpiece", folder, unread, 60, casing).fingerprint == learned.fingerprint


@pytest.mark.parametrize(
    ("kind", "size", "message"), [("runes", 60, "'runes'.*Choose from wordpiece"), ("wordpiece", 3, "limits")]
)
def test_a_bad_request_is_refused_before_the_corpus_is_read(tmp_path, kind, size, message):
    with pytest.raises(UserError, match=message):
        learning.learn_new(kind, files.path(tmp_path), unread, size, Casing())
