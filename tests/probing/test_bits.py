import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.probing import bits
from bertjax.tasks.predicting import PieceScores
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

STEMS, ENDINGS = ["ba", "de", "go", "ku"], ["lan", "mir"]
WORDS = [stem + ending for stem in STEMS for ending in ENDINGS]
WHOLE = WordPiece([*SPECIAL_TOKENS, *WORDS], Normalizer())
LETTERS = sorted({letter for word in WORDS for letter in word})
SPELLED = WordPiece([*SPECIAL_TOKENS, *LETTERS, *(f"##{letter}" for letter in LETTERS)], Normalizer())


def ideal(tokenizer):
    """The best model of text whose eight words are equally likely. It uses all that it is shown of a word."""
    spellings = np.array([tokenizer.encode(word).ids for word in WORDS])
    size = spellings.shape[1]

    def masked_lm(examples, places, count, targets):
        losses = []
        for example, positions in zip(examples, places, strict=True):
            for position in positions:
                offset = (position - 1) % size
                shown = np.array(example.input_ids[position - offset :][:size])
                possible = spellings[((spellings == shown) | (shown == tokenizer.mask_id)).all(axis=1)]
                losses.append(-np.log(np.mean(possible[:, offset] == targets[len(losses)])))
        return PieceScores(None, targets[:, None], np.array(losses))

    bundle = Bundle(ModelConfig(), tokenizer)
    return types.SimpleNamespace(bundle=bundle, network=types.SimpleNamespace(masked_lm=masked_lm))


def test_ideal_models_get_the_texts_entropy_whether_their_pieces_are_words_or_letters():
    """A word has 3 bits in 6 bytes. With one letter masked at a time, the second model would pay nothing."""
    probe = bits.BitsPerByte([" ".join(np.random.default_rng(0).choice(WORDS, 20_000))])
    whole, spelled = (probe.score(ideal(tokenizer), max_length=102) for tokenizer in (WHOLE, SPELLED))
    assert whole.scores()["bits_per_byte"] == pytest.approx(0.5, abs=1e-3)
    assert spelled.scores()["bits_per_byte"] == pytest.approx(0.5, abs=0.04) and len(whole) == len(spelled)


@given(st.text(st.sampled_from("ab é\n中文ก\U0001f600"), min_size=1).filter(str.strip))
def test_hidden_words_do_not_overlap_and_count_their_bytes(text):
    words = bits.hidden_words(text)
    assert len(words.spans) and (np.diff(words.spans.ravel()) >= 0).all()
    assert words.sizes.tolist() == [len(text[start:end].encode()) for start, end in words.spans]
    assert all(len(text[start:end].split()) == 1 for start, end in words.spans)


def test_a_script_without_spaces_is_hidden_in_short_words():
    words = bits.hidden_words("中文没有空格" * 100)
    assert set(words.sizes) == {6} and len(words.sizes) == 45


def test_a_sample_of_one_long_passage_or_of_many_has_about_its_share():
    for passages in (["ba " * 100_000], ["ba " * 100] * 1000):
        assert sum(map(len, bits.BitsPerByte(passages).sample(0.2).passages)) == pytest.approx(60_000, rel=0.01)
