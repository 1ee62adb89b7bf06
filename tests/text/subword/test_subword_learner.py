import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing


def learn_in_new_process(corpus, kind, size, output, threads):
    flags = [f"--corpus={corpus}", f"--kind={kind}", f"--size={size}", f"--output={output}"]
    variables = os.environ | {"RAYON_NUM_THREADS": str(threads), "PYTHONHASHSEED": str(threads)}
    subprocess.run([sys.executable, "-m", "bertjax.vocab", *flags], check=True, env=variables)
    return loader.load_tokenizer(output)


def test_it_is_learned_once_and_again_the_same(kind, subword, sentences, tmp_path):
    folder = files.path(tmp_path)
    first = kinds.learn_once(kind, folder, lambda: sentences, len(subword), Casing())
    again = kinds.learn_once(kind, folder, lambda: pytest.fail("The corpus was read."), len(subword), Casing())
    assert first.fingerprint == again.fingerprint == subword.fingerprint


@pytest.mark.slow
def test_other_processes_and_thread_counts_learn_the_same(kind, shared, tmp_path):
    corpus = shared / "data/multilingual"
    first, second = (learn_in_new_process(corpus, kind, 8000, tmp_path / str(count), count) for count in (1, 4))
    assert first.fingerprint == second.fingerprint and len(first) == 8000 and not first.unused_ids()


@pytest.mark.parametrize(
    ("casing", "expected"),
    [
        (Casing(), "Émile हिन्दी"),
        (Casing(lowercase=True), "émile हिन्दी"),
        (Casing(strip_accents=True), "Emile हिनदी"),
    ],
)
def test_text_is_left_as_it_is_unless_asked(kind, sentences, tmp_path, casing, expected):
    tokenizer = kinds.learn_once(kind, files.path(tmp_path), lambda: sentences, 600, casing)
    assert tokenizer.decode(tokenizer.encode("Émile हिन्दी").ids) == expected
    assert len(tokenizer.encode_continuation("हिन्दी")) == 1


def test_any_text_gives_exactly_the_size_asked_for(kind):
    alphabet = st.sampled_from(["a", "b", " ", "\t", "▁", "▅", "\0", "友", "[MASK]", "<unk>", "\ud800", "c" * 300])

    @settings(max_examples=20)
    @given(st.lists(st.lists(alphabet, max_size=8).map("".join), max_size=4), st.sampled_from([0, 3, 400]))
    def check(texts, spare):
        size = kinds.named(kind).min_pieces + spare
        tokenizer = kinds.named(kind).learn([*texts, *["ab"] * 50], size, Casing(False, False))
        assert len(set(tokenizer.pieces)) == len(tokenizer) == size
        assert tokenizer.decode(tokenizer.encode("ab").ids) == "ab"

    check()


def test_too_few_pieces_for_the_characters_are_reported(sentences, log):
    assert len(kinds.named("unigram").learn(sentences, 20, Casing(False, False))) == 20
    assert "for its characters alone" in log.text


def test_bad_requests_are_refused(kind, tmp_path):
    with pytest.raises(UserError, match="no words"):
        kinds.learn_new(kind, files.path(tmp_path), lambda: [" "], 300, Casing())
    with pytest.raises(UserError, match="limits of 261"):
        kinds.learn_new("bpe", files.path(tmp_path), lambda: pytest.fail("The corpus was read."), 200, Casing())
