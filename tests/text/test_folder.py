"""The settings beside a WordPiece vocabulary: each is followed and exported, or refused by name."""

import logging

import pytest

from bertjax.data.corpus import tokenize
from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

PIECES = [*SPECIAL_TOKENS, *"[unused0] [unused1] <s> </s> <pad> <mask> the mill g ##nu ##s s [ ] unused ##1".split()]
TEXTS = ["[unused1] The mill[unused0]s", "the GNU gnus, gnu <E1>mill <e1>"]


@pytest.fixture
def folder(tmp_path, set_json):
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    set_json(tmp_path / "config.json", model_type="bert", max_position_embeddings=64, type_vocab_size=2)
    return tmp_path


def test_a_plain_wordpiece_keeps_the_fingerprint_that_stored_runs_have(folder, transformers):
    plain = WordPiece(PIECES, Normalizer()).fingerprint
    assert plain == "49dd32edb45422e8"
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert loader.load_tokenizer(folder).fingerprint == plain


@pytest.mark.parametrize("options", [{}, {"single_word": True}, {"normalized": False, "lstrip": True}])
def test_added_tokens_match_as_in_transformers(assert_followed_and_carried, transformers, folder, options):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["[unused1]", "<E1>"], special_tokens=True)
    theirs.add_tokens([transformers.AddedToken("gnu", **options)])
    theirs.save_pretrained(folder)
    tokenizer = assert_followed_and_carried(folder, TEXTS)
    ids, offsets = tokenizer.encode("The [unused1] mill")
    assert tokenizer.tokens(ids) == ["the", "[unused1]", "mill"] and offsets == [(0, 3), (4, 13), (14, 18)]
    assert tokenizer.unused_ids() == [PIECES.index("[unused0]")] and tokenizer.is_special[ids[1]]

    stored = tokenize.sentence_encoder(tokenizer)(list(map(tokenize.EncodedSentence, TEXTS, [True, False])))
    assert stored.ids.tolist() == tokenizer.encode(" ".join(TEXTS)).ids
    grown = tokenizer.with_words({len(tokenizer): "yak"})
    assert grown.tokens(grown.encode("yak<E1>").ids) == ["yak", "<E1>"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("special_tokens_map.json", {"additional_special_tokens": ["[unused1]"]}),
        ("tokenizer_config.json", {"extra_special_tokens": {"entity_token": "[unused1]"}}),
        ("tokenizer_config.json", {"eos_token": "[unused0]", "split_special_tokens": True}),
        ("tokenizer_config.json", {"eos_token": "[unused0]", "cls_token": "<s>", "mask_token": "<mask>"}),
        ("tokenizer_config.json", {"never_split": ["[unused1]"], "padding_side": "left"}),
        ("added_tokens.json", {"gnu": len(PIECES)}),
        ("config.json", {"model_type": "mpnet"}),
    ],
)
def test_other_settings_are_followed_and_carried(assert_followed_and_carried, folder, set_json, name, fields):
    set_json(folder / name, **fields)
    assert_followed_and_carried(folder, TEXTS)


def test_limits_that_ask_for_less_than_the_model_can_take_are_kept(folder, set_json):
    set_json(folder / "tokenizer_config.json", model_max_length=32, model_input_names=["input_ids", "attention_mask"])
    kinds.write(loader.load_tokenizer(folder), files.path(folder), max_length=64)
    tokenizer = loader.load_tokenizer(folder)
    assert (tokenizer.max_length, tokenizer.template.second_type) == (32, 0)
    assert tokenizer.fingerprint == WordPiece(PIECES, Normalizer()).fingerprint

    set_json(folder / "config.json", max_position_embeddings=32, type_vocab_size=1)
    assert loader.load_tokenizer(folder).carried == {}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class=BertJapaneseTokenizer"),
        ("tokenizer_config.json", {"tokenizer_class": "RoFormerTokenizerFast"}, "tokenizer_class=RoFormerTokenizer"),
        ("tokenizer_config.json", {"word_tokenizer_type": "mecab"}, "word_tokenizer_type=mecab"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "do_basic_tokenize=False"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side=left"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}}, "auto_map"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"5": "gnu"}}, "not laid out as transformers writes it"),
        ("added_tokens.json", {"gnu": 5}, r"'gnu' that has the id of the piece '\[unused0\]'"),
        ("added_tokens.json", {"gnu": 99}, "do not follow on"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(folder, set_json, name, fields, message):
    set_json(folder / name, **fields)
    with pytest.raises(UserError, match=message):
        loader.load_tokenizer(folder)


def test_other_rules_in_tokenizer_json_are_refused_where_a_model_depends_on_them(folder, set_json, log):
    kinds.write(loader.load_tokenizer(folder), files.path(folder))
    set_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    set_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    with pytest.raises(UserError, match="pre_tokenizer=Whitespace"):
        loader.load_tokenizer(folder)
    (folder / "config.json").unlink()
    loader.load_tokenizer(folder)
    assert "has pre_tokenizer=Whitespace. Splitting text as BERT does" in log.text


def test_an_uncased_model_without_settings_needs_no_note(folder, log):
    assert loader.load_tokenizer(folder).normalizer == Normalizer() and not log.records


def test_messages_name_a_downloaded_model_and_not_its_cache(tmp_path, log):
    folder = tmp_path / "hub/models--someone--small-bert/snapshots/0123abc"
    files.write_text(folder / "vocab.txt", "\n".join([*PIECES, "Mill"]))
    loader.load_tokenizer(folder)
    assert log.messages[0].startswith("someone/small-bert/vocab.txt comes with no casing setting")


def test_stripping_that_puts_pieces_out_of_reach_is_announced(folder, log):
    (folder / "vocab.txt").write_text("\n".join([*PIECES, "çocuk", "öğün"]))
    assert loader.load_tokenizer(folder, strip_accents=False).encode("Çocuk").ids == [len(PIECES)] and not log.records
    loader.load_tokenizer(folder)
    (record,) = log.records
    assert record.levelno == logging.WARNING and "çocuk, öğün" in log.text and "--no-strip-accents" in log.text


def test_a_vocabulary_with_accents_and_no_model_keeps_them(tmp_path, log):
    (tmp_path / "vocab.txt").write_text("\n".join([*PIECES, "çocuk", "öğün"]))
    assert loader.load_tokenizer(tmp_path).encode("Çocuk").ids == [len(PIECES)]
    assert not [record for record in log.records if record.levelno >= logging.WARNING]
