"""BPE and Unigram folders as other tools write them."""

import gzip
import io
import json

import pytest
import sentencepiece
import tokenizers

from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files
from bertjax.text import kinds

TEXTS = ["The old  mill, by Émile's river.", " Anna\tmet ``Paris''\n", "ﬁne ① 友達 हिन्दी (mill) ", "a [SEP] b </s> c"]
DEBERTA_OPTIONS = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
DEBERTA_OPTIONS |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
ALBERT_OPTIONS = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": "[CLS],[SEP],[MASK]"}
SENTENCEPIECE = {
    "deberta-v2": ("spm.model", DEBERTA_OPTIONS),
    "albert": ("spiece.model", ALBERT_OPTIONS),
    "xlm-roberta": ("sentencepiece.bpe.model", {}),
}


def train_sentencepiece(sentences, size=75, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model, vocab_size=size, num_threads=1, minloglevel=2, **options
    )
    return model.getvalue()


@pytest.fixture
def roberta_folder(sentences, set_json, tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator(sentences, vocab_size=330, special_tokens=special, show_progress=False)
    trained.save_model(str(tmp_path))
    set_json(tmp_path / "config.json", model_type="roberta")
    return tmp_path


@pytest.fixture
def written(subword, tmp_path):
    kinds.write(subword, files.path(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deberta-v2", {}),
        ("deberta-v2", {"do_lower_case": True, "split_by_punct": True, "add_prefix_space": False}),
        ("albert", {}),
        ("albert", {"do_lower_case": False, "keep_accents": True}),
        ("xlm-roberta", {"add_prefix_space": False}),
    ],
)
def test_a_sentencepiece_model_is_used_as_its_class_uses_it(
    assert_followed_and_carried, transformers, sentences, set_json, tmp_path, model_type, settings
):
    name, options = SENTENCEPIECE[model_type]
    (tmp_path / name).write_bytes(train_sentencepiece(sentences, **options))
    set_json(tmp_path / "config.json", model_type=model_type)
    saved = tmp_path / "saved"
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(saved)

    set_json(tmp_path / "tokenizer_config.json", **settings)
    tokenizer = assert_followed_and_carried(tmp_path, TEXTS)
    set_json(saved / "tokenizer_config.json", **settings)  # They overrule a tokenizer.json too.
    assert assert_followed_and_carried(saved, TEXTS).encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)


@pytest.mark.slow
def test_a_deberta_model_agrees_with_transformers_on_many_languages(
    assert_followed_and_carried, transformers, shared, set_json, tmp_path
):
    """It is trained here, and stands in for the released one."""
    texts = [file.read_text() for file in sorted((shared / "data/multilingual").glob("*.txt"))]
    lines = [line for text in texts for line in text.split("\n") if line]
    (tmp_path / "spm.model").write_bytes(train_sentencepiece(lines[::2], size=8000, **DEBERTA_OPTIONS))
    set_json(tmp_path / "config.json", model_type="deberta-v2")
    with gzip.open(shared / "reference/tokenization.jsonl.gz", "rt") as cases:
        lines += [json.loads(case)["text"] for case in cases]
    tokenizer = assert_followed_and_carried(tmp_path, lines)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    offsets = theirs(lines, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    assert [tokenizer.encode(line).offsets for line in lines] == offsets and tokenizer.mask_id == 8000


def test_a_word_follows_a_mask_token_that_is_outside_the_model(
    assert_as_in_transformers, sentences, set_json, tmp_path
):
    (tmp_path / "spm.model").write_bytes(train_sentencepiece(sentences, **DEBERTA_OPTIONS))
    set_json(tmp_path / "config.json", model_type="deberta-v2")
    grown = loader.load_tokenizer(tmp_path).with_words({76: "miller"})
    assert grown.encode_with_masks("[MASK] miller").ids == [75, 76]
    kinds.write(grown, files.path(tmp_path))
    assert_as_in_transformers(grown, tmp_path, [*TEXTS, "the miller [MASK]"])


def test_a_bare_sentencepiece_model_keeps_its_ids_and_gains_what_it_lacks(sentences, tmp_path, log):
    model = train_sentencepiece(sentences)
    (tmp_path / "mine.model").write_bytes(model)
    tokenizer = loader.load_tokenizer(tmp_path / "mine.model")
    assert tokenizer.encode_batch(TEXTS[:3]) == sentencepiece.SentencePieceProcessor(model_proto=model).encode(
        TEXTS[:3]
    )
    assert (tokenizer.pad_id, tokenizer.mask_id, len(tokenizer)) == (75, 76, 77)
    assert "has no [MASK], so that token is added as id 76" in log.text


@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": True}, {"split_special_tokens": True}])
def test_vocab_json_and_merges_are_robertas(assert_followed_and_carried, roberta_folder, set_json, settings):
    set_json(roberta_folder / "tokenizer_config.json", **settings)
    tokenizer = assert_followed_and_carried(roberta_folder, TEXTS)
    assert (tokenizer.template.after[0] in tokenizer.encode("</s>").ids) == ("split_special_tokens" not in settings)


def test_robertas_class_is_kept_until_words_are_added(assert_as_in_transformers, roberta_folder):
    tokenizer = loader.load_tokenizer(roberta_folder)
    grown = tokenizer.with_words({len(tokenizer): "miller"})
    for version, expected in [(tokenizer, "RobertaTokenizer"), (grown, "PreTrainedTokenizerFast")]:
        kinds.write(version, files.path(roberta_folder))
        assert files.read_json(roberta_folder / "tokenizer_config.json")["tokenizer_class"] == expected
        assert_as_in_transformers(version, roberta_folder, [*TEXTS, "the miller"])
        assert loader.load_tokenizer(roberta_folder).fingerprint == version.fingerprint


def test_tokens_added_in_transformers_are_followed(assert_followed_and_carried, transformers, written):
    theirs = transformers.AutoTokenizer.from_pretrained(written)
    theirs.add_tokens(["covid-19"])
    theirs.add_special_tokens({"extra_special_tokens": ["<e1>"]})
    theirs.save_pretrained(written)
    tokenizer = assert_followed_and_carried(written, [*TEXTS, "the<e1> covid-19s"])
    assert tokenizer.pieces[-2:] == ("covid-19", "<e1>") and tokenizer.is_special[-2:].tolist() == [False, True]


def test_a_stray_sentencepiece_model_does_not_replace_a_wordpiece(learned, tmp_path):
    kinds.write(learned("wordpiece"), files.path(tmp_path))
    (tmp_path / "spiece.model").write_bytes(b"")
    assert loader.load_tokenizer(tmp_path).fingerprint == learned("wordpiece").fingerprint


def test_stored_casing_cannot_be_contradicted(written):
    loader.load_tokenizer(written, lowercase=False, strip_accents=False)
    with pytest.raises(UserError, match="lowercase=True was asked for"):
        loader.load_tokenizer(written, lowercase=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content["model"].update(dropout=0.1), "dropout=0.1"),
        (lambda content: content["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix='</w>'"),
        (lambda content: content["model"].update(merges=[["no", "such"]]), "library rejects"),
        (lambda content: content["model"].pop("vocab"), "not laid out as transformers writes it"),
        (lambda content: content.update(pre_tokenizer={"type": "Whitespace"}), "pre_tokenizer=Whitespace"),
        (lambda content: content.update(normalizer={"type": "Runes"}), "library rejects"),
        (lambda content: content["post_processor"]["processors"][1]["single"].pop(), "lays out one text as"),
        (lambda content: content["added_tokens"].append({"id": 999, "content": "<e1>"}), "'<e1>' whose id, 999"),
    ],
)
def test_a_tokenizer_json_that_cannot_be_followed_is_refused_by_name(learned, tmp_path, edit, message):
    content = json.loads(json.dumps(learned("bpe").content))
    edit(content)
    files.write_json(tmp_path / "tokenizer.json", content)
    with pytest.raises(UserError, match=f"tokenizer.json.*{message}"):
        loader.load_tokenizer(tmp_path)


def test_a_tokenizer_without_a_mask_is_refused(learned, tmp_path):
    (tmp_path / "gpt.json").write_text(json.dumps(learned("bpe").content).replace("[MASK]", "<|end|>"))
    with pytest.raises(UserError, match="has no mask_token"):
        loader.load_tokenizer(tmp_path / "gpt.json")


def test_older_files_that_cannot_be_followed_are_refused_by_name(sentences, roberta_folder, set_json):
    file = roberta_folder / "spiece.model"
    for model, message in [
        (train_sentencepiece(sentences, model_type="bpe"), "model_type=bpe"),
        (train_sentencepiece(sentences, add_dummy_prefix=False), "add_dummy_prefix=false"),
        (train_sentencepiece(sentences)[:300], "not a whole one"),
    ]:
        (roberta_folder / "mine.model").write_bytes(model)
        with pytest.raises(UserError, match=message):
            loader.load_tokenizer(roberta_folder / "mine.model")
    file.write_bytes(train_sentencepiece(sentences))
    with pytest.raises(UserError, match="neither a tokenizer.json nor a tokenizer_class"):
        loader.load_tokenizer(file)
    (roberta_folder / "merges.txt").write_text("#version: 0.2\nĠ t\nĠt\n")
    with pytest.raises(UserError, match="merges.txt, line 3"):
        loader.load_tokenizer(roberta_folder)
    set_json(roberta_folder / "tokenizer_config.json", tokenizer_class="PhobertTokenizer")
    with pytest.raises(UserError, match="tokenizer_class=PhobertTokenizer"):
        loader.load_tokenizer(roberta_folder)
