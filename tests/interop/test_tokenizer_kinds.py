"""A kind of tokenizer that the package has never heard of, in model folders."""

import collections
import dataclasses

import numpy as np
import pytest

from bertjax import convert, vocab
from bertjax.interop import huggingface, loader, publish
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.examples import Encoding, Template
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing, TokenizerKind

SPECIAL = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


class Letters(Tokenizer):
    pad_id, unk_id, mask_id = 1, 3, 4
    template = Template(before=(0,), between=(2, 2), after=(2,), second_type=0)

    def __init__(self, pieces):
        self.pieces = tuple(pieces)

    @property
    def fingerprint(self):
        return "".join(self.pieces)

    @property
    def starts_word(self):
        return np.array([piece == " " for piece in self.pieces])

    def encode(self, text):
        ids = [self.pieces.index(letter) if letter in self.pieces else self.unk_id for letter in text]
        return Encoding(ids, [(index, index + 1) for index in range(len(text))])

    def decode(self, ids):
        return "".join(self.tokens(ids))


class LettersKind(TokenizerKind):
    """Shares the name tokenizer.json with WordPiece."""

    tokenizer_class = Letters
    vocabulary_files = ("tokenizer.json",)

    def recognizes(self, file):
        return super().recognizes(file) and "letters" in files.read_json(file)

    def read(self, file, casing):
        return Letters(files.read_json(file)["letters"])

    def write(self, tokenizer, folder, max_length, token_types):
        files.write_json(folder / "tokenizer.json", {"letters": tokenizer.pieces})

    def learn(self, texts, size, casing):
        common = collections.Counter("".join(texts)).most_common(size - len(SPECIAL))
        return Letters([*SPECIAL, *(letter for letter, _ in common)])


@pytest.fixture(autouse=True)
def letters(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "letters", LettersKind())
    return Letters([*SPECIAL, *"abc "])


def test_it_is_learned_into_a_folder_that_loads_as_a_vocabulary(tmp_path):
    learned = kinds.learn_once("letters", files.path(tmp_path), lambda: ["aab" * 9, "cab"], 7, Casing())
    assert learned.pieces == (*SPECIAL, "a", "b")
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        assert loader.load_tokenizer(name).pieces == learned.pieces


@pytest.mark.parametrize("modern", [False, True], ids=["bert", "modern"])
def test_a_model_is_exported_with_it_and_loads_back(make, assert_same, letters, tmp_path, modern):
    bundle = dataclasses.replace(make(modern=modern), tokenizer=letters)
    publish.write(bundle, tmp_path / "model")
    assert huggingface.is_complete(tmp_path / "model")
    assert_same(loader.load(tmp_path / "model"), bundle)
    fields = files.read_json(tmp_path / "model/config.json")
    assert fields["pad_token_id"] == 1
    if modern:
        assert (fields["cls_token_id"], fields["sep_token_id"]) == (0, 2)


def test_wordpiece_folders_are_still_recognised(make, folder):
    (folder / "vocab.txt").unlink()
    assert loader.load_tokenizer(folder).fingerprint == make().tokenizer.fingerprint


def test_what_it_cannot_do_is_refused(make, letters, command, tmp_path):
    model, output, words = tmp_path / "model", tmp_path / "out", tmp_path / "words.txt"
    huggingface.save(dataclasses.replace(make(), tokenizer=letters), model)
    words.write_text("cab\n")
    code, _, log = command(vocab, "--extend", model, "--words", words, "--output", output)
    assert code == 1 and "Words cannot be added" in log
    code, _, log = command(convert, model, output, "--to", "tf1")
    assert code == 1 and "only the WordPiece tokenizer" in log
    assert not output.exists()
