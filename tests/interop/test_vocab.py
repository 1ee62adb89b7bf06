import dataclasses

import numpy as np
import pytest

from bertjax import vocab
from bertjax.interop import extend_vocab, huggingface, loader, tensors
from bertjax.text import kinds

WORDS = ["cats", "mats", "hellos", "dog", "xy", "Ω"]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text(
        "The cats sat on the Año mat, zebra.\nthe cats, the zebra, the ano.\n" * 20 + "once"
    )
    return tmp_path / "corpus.txt"


@pytest.mark.parametrize(
    ("flags", "expected"), [((), "año"), (("--strip-accents",), "ano"), (("--no-lowercase",), "Año")]
)
def test_a_learned_vocabulary_carries_its_casing(command, corpus, tmp_path, flags, expected):
    code, _, log = command(vocab, "--corpus", corpus, "--size", 60, "--output", tmp_path / "out", *flags)
    assert code == 0 and ("Leave out --strip-accents" in log) == (expected == "ano")
    tokenizer = loader.load_tokenizer(tmp_path / "out")
    assert len(tokenizer) == 60 and tokenizer.decode(tokenizer.encode("Año").ids) == expected


@pytest.mark.parametrize(
    ("flags", "ids"), [((), [74, 75, 76, 77, 78, 79]), (("--fill-unused",), [1, 2, 3, 74, 75, 76])]
)
def test_listed_words_become_single_tokens_and_old_rows_stay(make, command, folder, tmp_path, flags, ids):
    (tmp_path / "words.txt").write_text("\ufeff" + " \r\n".join(["cat", *WORDS, "", "dog"]))
    arguments = ("--extend", folder, "--words", tmp_path / "words.txt", "--output", tmp_path / "out")
    assert command(vocab, *arguments, *flags)[0] == 0
    old, new = make(), loader.load(tmp_path / "out")
    assert new.tokenizer.encode(" ".join(WORDS)).ids == ids and new.config.vocab_size == ids[-1] + 1
    kept = [index for index in range(74) if index not in ids]
    assert new.tokenizer.tokens(kept) == old.tokenizer.tokens(kept)
    before, after = tensors.flatten(old.params), tensors.flatten(new.params)
    for name in ("encoder/embeddings/word", "masked_lm/bias"):
        rows, grown = before.pop(name), after.pop(name)
        np.testing.assert_array_equal(grown[kept], rows[kept])
        np.testing.assert_allclose(grown[ids[0]], (rows[old.tokenizer.ids["cat"]] + rows[old.tokenizer.ids["##s"]]) / 2)
    np.testing.assert_equal(before, after)


def test_mined_words_are_those_that_save_most_tokens(command, folder, corpus, tmp_path):
    assert command(vocab, "--extend", folder, "--corpus", corpus, "--size", 76, "--output", tmp_path / "out")[0] == 0
    assert loader.load_tokenizer(tmp_path / "out").pieces[74:] == ("zebra", "ano")


def test_new_words_first_take_a_padded_tables_spare_rows(make):
    grown = extend_vocab.extend(make(vocab_size=80), WORDS[:2])
    assert grown.tokenizer.encode("mats").ids == [75] and grown.config.vocab_size == 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--extend MODEL --corpus CORPUS --size 10", "has 74 pieces"),
        ("--extend MODEL --words CORPUS", "line 1: 'The cats"),
        ("--extend MODEL", "Give both"),
        ("--extend MODEL --words CORPUS --kind bpe", "leave --kind out"),
        ("--corpus CORPUS", "Give both"),
        ("--corpus CORPUS --size 60 --words CORPUS", "need --extend"),
    ],
)
def test_bad_requests_write_nothing(command, folder, corpus, tmp_path, flags, message):
    words = [{"MODEL": folder, "CORPUS": corpus}.get(word, word) for word in flags.split()]
    code, _, log = command(vocab, *words, "--output", tmp_path / "out")
    assert code == 1 and message in log and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_other_kinds_are_learned_and_then_extended(make, command, corpus, tmp_path, kind):
    assert command(vocab, "--corpus", corpus, "--kind", kind, "--size", 320, "--output", tmp_path / "vocab")[0] == 0
    tokenizer = loader.load_tokenizer(tmp_path / "vocab/tokenizer.json")
    assert (kinds.name_of(tokenizer), len(tokenizer)) == (kind, 320)
    old = dataclasses.replace(make(vocab_size=320), tokenizer=tokenizer)
    huggingface.save(old, tmp_path / "model")

    (tmp_path / "words.txt").write_text("zebra\nmatter\n")
    (tmp_path / "more.txt").write_text("The theatre, the theatre.\n")
    flags = ["--extend", tmp_path / "model", "--words", tmp_path / "words.txt", "--corpus", tmp_path / "more.txt"]
    first, second, *_ = tokenizer.unused_ids()
    for name, more, ids in [("appended", [], [320, 321]), ("filled", ["--fill-unused"], [first, second])]:
        assert command(vocab, *flags, *more, "--size", 322, "--output", tmp_path / name)[0] == 0
        new = loader.load(tmp_path / name)
        assert new.tokenizer.encode_continuation("matter theatre") == ids
        rows, grown = (bundle.params["encoder"]["embeddings"]["word"] for bundle in (old, new))
        np.testing.assert_allclose(grown[ids[0]], rows[tokenizer.encode_continuation("matter")].mean(axis=0))
