import collections
import logging

import pytest

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing
from bertjax.text.wordpiece.tokenizer import Normalizer

TEXTS = ["The cats sat on the Año mat."] * 3


def unread():
    pytest.fail("The corpus was read.")


@pytest.mark.parametrize(
    ("casing", "normalizer"),
    [
        (Casing(), Normalizer(True, False)),
        (Casing(strip_accents=True), Normalizer(True, True)),
        (Casing(lowercase=False), Normalizer(False, False)),
        (Casing(strip_accents=False), Normalizer(True, False)),
    ],
)
def test_a_vocabulary_is_learned_once_and_found_even_without_its_settings(tmp_path, casing, normalizer):
    folder = files.path(tmp_path)
    learned = kinds.learn_once("wordpiece", folder, lambda: TEXTS, 60, casing)
    assert len(learned) == 60 and learned.normalizer == normalizer
    assert kinds.learn_once("wordpiece", folder, unread, 60, casing).fingerprint == learned.fingerprint

    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert kinds.learn_once("wordpiece", folder, unread, 60, casing).fingerprint == learned.fingerprint


@pytest.mark.parametrize(
    ("kind", "size", "message"), [("runes", 60, "'runes'.*Choose from wordpiece"), ("wordpiece", 3, "limits")]
)
def test_a_bad_request_is_refused_before_the_corpus_is_read(tmp_path, kind, size, message):
    with pytest.raises(UserError, match=message):
        kinds.learn_new(kind, files.path(tmp_path), unread, size, Casing())


def without_case(word, language):
    if language == "tr":
        word = word.replace("I", "ı").replace("İ", "i")
    return word.lower()


@pytest.mark.parametrize("language", ["emoji", "hi", "ja", "ru", "tr", "zh"])
def test_with_no_flag_only_words_that_differ_by_case_are_merged(shared, tmp_path, language):
    text = (shared / f"data/multilingual/{language}.txt").read_text()
    text = text.replace("\ufeff", "").replace("\u200b", "")  # Stray marks of no width, which are part of no word.
    normalizer = kinds.learn_once("wordpiece", files.path(tmp_path), text.splitlines, 3000, Casing()).normalizer
    words = set(Normalizer(lowercase=False, strip_accents=False).words(text))
    words |= {word.upper() for word in words if language == "tr"}
    merged = collections.defaultdict(set)
    for word in words:
        merged[tuple(normalizer.words(word))].add(without_case(word, language))
    assert [group for group in merged.values() if len(group) > 1] == []
    assert normalizer.lowercase == (language != "tr")


def test_turkish_keeps_its_capitals_unless_told_otherwise_and_then_gets_a_warning(tmp_path, caplog):
    texts = ["ILIK su ılık, ilik ise İLİK."]
    caplog.set_level(logging.INFO)
    kept = kinds.learn_once("wordpiece", files.path(tmp_path / "kept"), lambda: texts, 60, Casing())
    assert kept.encode("ILIK").ids != kept.encode("ilik").ids and "Keeping capitals" in caplog.text
    asked = kinds.learn_once("wordpiece", files.path(tmp_path / "asked"), lambda: texts, 60, Casing(lowercase=True))
    assert asked.normalizer.lowercase and "merges different words" in caplog.text


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_a_vocabulary_too_small_to_spell_its_text_is_refused(tmp_path, kind):
    texts = ["".join(chr(0x4E00 + (7 * line + place) % 400) for place in range(20)) for line in range(200)]
    with pytest.raises(UserError, match=r"would be \[UNK\].*data.vocab_size"):
        kinds.learn_new(kind, files.path(tmp_path), lambda: texts, 100, Casing())
    assert not list(tmp_path.iterdir())


def test_a_text_with_few_words_is_no_cause_for_a_warning(tmp_path, log):
    kinds.learn_new("wordpiece", files.path(tmp_path), lambda: TEXTS, 400, Casing())
    assert not [record for record in log.records if record.levelno >= logging.WARNING]
