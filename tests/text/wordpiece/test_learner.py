import pytest
import support

from bertjax.text.wordpiece import learner
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece


def test_a_learned_vocabulary_has_the_size_asked_for_and_whole_words():
    texts = [sentence for document in support.documents() for sentence in document]
    pieces = learner.learn(texts, 400, Normalizer())
    tokenizer = WordPiece(pieces, Normalizer())
    assert len(set(pieces)) == len(pieces) == 400
    assert tokenizer.tokens(tokenizer.encode("Ban dels").ids) == ["ban", "dels"]
    assert tokenizer.unk_id not in tokenizer.encode("Unseen words: 42!").ids
    assert learner.learn(texts, 400, Normalizer()) == pieces


@pytest.mark.parametrize("pair", [("में", "म"), ("かぎ", "かき"), ("año", "ano")])
def test_without_accent_stripping_words_stay_distinct(pair):
    for strip in (False, True):
        normalizer = Normalizer(lowercase=True, strip_accents=strip)
        tokenizer = WordPiece(learner.learn(pair, 200, normalizer), normalizer)
        assert (tokenizer.encode(pair[0]).ids == tokenizer.encode(pair[1]).ids) == strip


@pytest.mark.parametrize("language", ["hi", "ja", "ru", "tr", "zh", "emoji"])
def test_a_vocabulary_learned_from_any_language_covers_it(shared, language):
    lines = (shared / f"data/multilingual/{language}.txt").read_text().splitlines()
    normalizer = Normalizer(lowercase=True, strip_accents=False)
    tokenizer = WordPiece(learner.learn(lines, 4000, normalizer), normalizer)
    words = normalizer.count_words(lines)
    encoded = {word: tuple(piece for piece, _, _ in tokenizer.word_pieces(word)) for word in words}
    assert len(set(encoded.values())) == len(words)
    ids = [piece for line in lines for piece in tokenizer.encode(line).ids]
    assert ids.count(tokenizer.unk_id) / len(ids) < 0.005
