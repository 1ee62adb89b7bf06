import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bertjax.data.corpus import tokenize
from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files
from bertjax.text import kinds

TEXTS = st.text(st.sampled_from("the mil\n(.É友é😀\u00a0"), max_size=20)


def test_what_is_written_reads_back_and_means_the_same_to_the_library(subword, kind, tmp_path):
    kinds.write(subword, files.path(tmp_path))
    back = loader.load_tokenizer(tmp_path)
    assert (kinds.name_of(back), back.fingerprint, back.template) == (kind, subword.fingerprint, subword.template)
    assert kinds.is_complete(files.path(tmp_path))
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    @given(TEXTS, TEXTS)
    def check(first, second):
        template, alone = back.template, library.encode(first, add_special_tokens=False)
        assert back.encode(first) == (alone.ids, alone.offsets)
        pair = [*template.before, *alone.ids, *template.between, *back.encode(second).ids, *template.after]
        assert library.encode(first, second).ids == pair

    check()


def test_loading_imports_no_framework(learned, tmp_path):
    kinds.write(learned("unigram"), files.path(tmp_path))
    code = "import sys; from bertjax.interop import loader; loader.load_tokenizer(sys.argv[1]).encode('a')"
    check = "assert not {'jax', 'tensorflow', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{code}; {check}", tmp_path], check=True)


def test_a_special_token_in_a_text_is_that_token_and_half_a_surrogate_keeps_its_place(subword):
    assert subword.template.after[0] in subword.encode("the [SEP] mill").ids
    assert subword.encode("\ud800 the").offsets[-1][1] == 5


def test_the_store_gets_the_ids_of_running_text(subword):
    sentences = ["the mill stands.", "Anna met Émile.", "the river."]
    encoded = tokenize.sentence_encoder(subword)(list(map(tokenize.EncodedSentence, sentences, [True, False, True])))
    assert encoded.ids.tolist() == subword.encode(" ".join(sentences[:2])).ids + subword.encode(sentences[2]).ids


def test_batches_agree_with_the_plain_way(subword):
    @given(st.lists(st.tuples(TEXTS | st.just("a\ud800b"), st.booleans()), max_size=4))
    def check(entries):
        sentences = [tokenize.EncodedSentence(*entry) for entry in entries]
        fast = tokenize.sentence_encoder(subword)(sentences)
        plain = tokenize.encode_one_by_one(sentences, subword)
        np.testing.assert_equal((fast.ids, fast.lengths), (plain.ids, plain.lengths))

    check()


def test_no_space_is_put_before_chinese(learned):
    bpe = learned("bpe")
    assert [bpe.decode(bpe.encode_continuation(word)) for word in ("友達", "mill")] == ["友達", " mill"]


def test_words_start_at_spaces_at_punctuation_and_within_chinese(subword):
    ids = subword.encode(" Parisian, hills हिन्दीभाषा 達友映").ids
    words = np.split(ids, np.flatnonzero(subword.starts_word[ids]))
    found = [subword.decode(word).strip() for word in words]
    assert [word for word in found if word][:1] == ["Parisian"]
    assert [word for word in found if word][-5:] == ["hills", "हिन्दीभाषा", "達", "友", "映"]


def test_the_words_of_a_text_do_not_depend_on_the_pieces(subword, learned):
    text = "Anna  (Émile)\nmet 友達."
    words = [text[start:end] for start, end in subword.word_spans(text)]
    assert words == ["Anna", "(", "Émile", ")", "met", "友", "達", "."]
    assert subword.word_spans(text) == learned("wordpiece").word_spans(text)


def test_trimmed_offsets_hold_no_space(subword):
    text = "Anna met  the mill"
    ids, offsets = subword.encode_trimmed(text)
    assert ids == subword.encode(text).ids
    assert "".join(text[start:end] for start, end in offsets) == "Annametthemill"


@pytest.mark.parametrize("name", ["bpe", "unigram", "wordpiece"])
def test_a_blank_swallows_the_space_before_it(learned, name):
    tokenizer, text = learned(name), "the [MASK] stands [MASK]"
    ids, offsets = tokenizer.encode_with_masks(text)
    mask = tokenizer.mask_id
    assert ids == [*tokenizer.encode("the").ids, mask, *tokenizer.encode_continuation("stands"), mask]
    assert [span for piece, span in zip(ids, offsets, strict=True) if piece == mask] == [(4, 10), (18, 24)]


def test_new_words_are_single_pieces_and_other_text_is_unchanged(subword, sentences):
    @given(st.lists(st.text("milsaÉж", min_size=5, max_size=8), min_size=1, max_size=4, unique=True))
    def check(words):
        new = dict(enumerate((word for word in words if not subword.has_word(word)), len(subword)))
        grown = subword.with_words(new)
        assert [grown.encode_continuation(word) for word in new.values()] == [[piece_id] for piece_id in new]
        assert grown.pieces[: len(subword)] == subword.pieces and grown.starts_word[list(new)].all()
        assert grown.encode_batch(sentences[:20]) == subword.encode_batch(sentences[:20])
        assert (grown.fingerprint != subword.fingerprint) or not new

    check()


def test_two_words_are_never_one_piece(subword):
    with pytest.raises(UserError, match="List its parts instead: old mill"):
        subword.normalize_word("old mill")


def test_only_unigram_takes_new_words_in_a_script_without_spaces(learned):
    bpe, unigram = learned("bpe"), learned("unigram")
    assert len(unigram) in unigram.with_words({len(unigram): "明日"}).encode("友達明日映画").ids
    assert bpe.count_words(["明 miller"]) == {"miller": 1}
    with pytest.raises(UserError, match="this script has none"):
        bpe.normalize_word("明日")
