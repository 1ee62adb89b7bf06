import logging

import pytest
import support

from bertjax.errors import UserError
from bertjax.text.wordpiece import vocabulary
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", True)
    return caplog


@pytest.mark.parametrize("start, ending, last", [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("", "\r", "\r\r")])
def test_an_id_is_always_the_line_number(tmp_path, warnings, start, ending, last):
    pieces = ["a", "", "", "b", "a", *SPECIAL_TOKENS]
    (tmp_path / "vocab.txt").write_bytes((start + ending.join(pieces) + last).encode())
    assert vocabulary.read(tmp_path / "vocab.txt") == pieces
    assert "blank at line 2, 3" in warnings.text
    assert "line 1 (again at 5)" in warnings.text
    tokenizer = WordPiece(pieces, Normalizer())
    assert (tokenizer.encode("b a").ids, tokenizer.pad_id) == ([3, 4], 5)


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("vocab.txt", "<unk>\t0\n▁the\t-3.2\n▁a\t-4\ns\t-5", "SentencePiece"),
        ("vocab.txt", "\n".join([*SPECIAL_TOKENS, "▁the", "▁a", "s"]), "SentencePiece"),
        ("spiece.model", "\x0a\x0e\x00", "SentencePiece"),
        ("vocab.txt", "\n".join([*SPECIAL_TOKENS, "Ġthe", "Ġa", "s"]), "BPE"),
        ("merges.txt", "#version: 0.2\nĠ t", "BPE"),
        ("vocab.txt", "a\nb\n[UNK]", r"no entry for \[PAD\], \[CLS\]"),
    ],
)
def test_other_kinds_of_vocabulary_are_refused_with_a_way_out(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{cause}.*bertjax vocab"):
        vocabulary.read(tmp_path / name)


def test_a_vocabulary_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_PIECES", 10)
    vocabulary.write(tmp_path / "vocab.txt", support.PIECES)
    with pytest.raises(UserError, match="limit of 10"):
        vocabulary.read(tmp_path / "vocab.txt")
