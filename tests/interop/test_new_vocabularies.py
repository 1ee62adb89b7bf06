"""`vocab --replace` and `vocab --trim`, for each kind of tokenizer and each family."""

import dataclasses
import functools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertjax
from bertjax import vocab
from bertjax.interop import huggingface, loader, names, piece_rows, replace_vocab, tensors, trim_vocab
from bertjax.interop.bundle import Embedding, SavedTask
from bertjax.system import files
from bertjax.text import kinds, rebuilding
from bertjax.text.tokenizer import BERT_TOKENS
from bertjax.text.tokenizer_kind import Casing
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

ENGLISH = "the mill stands by a river in London and Anna walked talking kindly quickly rivers under hand".split()
GERMAN = "die Mühle steht an dem Fluss in London und Anna ging sprechend über Flüsse unter Hand stand".split()
CHINESE = [chr(0x4E00 + index) for index in range(1100)]
SIZES = {"wordpiece": 170, "bpe": 310, "unigram": 47}


def sentences_of(words, count=200):
    generator = random.Random(0)
    return [" ".join(generator.choices(words, k=8)) + "." for _ in range(count)]


@functools.cache
def learned(kind, many_characters=False):
    texts = sentences_of(ENGLISH) + sentences_of(GERMAN, 3) + CHINESE * many_characters
    return kinds.named(kind).learn(texts, SIZES[kind] + 1100 * many_characters, Casing(False, False))


@pytest.fixture(params=SIZES)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def model_with(make):
    return lambda tokenizer, **more: dataclasses.replace(make(vocab_size=len(tokenizer), **more), tokenizer=tokenizer)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "german.txt").write_text("\n".join(sentences_of(GERMAN)))
    return tmp_path / "german.txt"


def rows_of(bundle, text, name=names.WORD_TABLE):
    return tensors.flatten(bundle.params)[name][bundle.tokenizer.encode_continuation(text)]


def assert_only_the_vocabulary_differs(old, new):
    before, after = tensors.flatten(old.params), tensors.flatten(new.params)
    assert before.keys() == after.keys()
    for name in before.keys() - names.BY_VOCABULARY:
        np.testing.assert_array_equal(before[name], after[name])
    for role in ("pad_id", "unk_id", "mask_id"):
        rows = [table[names.WORD_TABLE][getattr(b.tokenizer, role)] for table, b in ((before, old), (after, new))]
        np.testing.assert_array_equal(*rows)


def test_a_replaced_model_keeps_shared_rows_and_needs_fewer_pieces(kind, model_with, corpus, command, tmp_path):
    old = model_with(learned(kind))
    huggingface.save(old, tmp_path / "old")
    flags = ("--replace", tmp_path / "old", "--corpus", corpus, "--size", SIZES[kind], "--output", tmp_path / "new")
    code, _, log = command(vocab, *flags)
    assert code == 0 and "pieces a word" in log, log
    new = loader.load(tmp_path / "new")
    assert len(new.tokenizer) == SIZES[kind] and kinds.name_of(new.tokenizer) == kind
    text = " ".join(GERMAN)
    assert new.tokenizer.decode(new.tokenizer.encode(text).ids) == text
    assert len(rows_of(new, text)) < 0.8 * len(rows_of(old, text))
    shared = set(old.tokenizer.pieces) & set(new.tokenizer.pieces)
    old_rows, new_rows = (
        bundle.params["encoder"]["embeddings"]["word"][[bundle.tokenizer.pieces.index(piece) for piece in shared]]
        for bundle in (old, new)
    )
    np.testing.assert_array_equal(old_rows, new_rows)
    assert_only_the_vocabulary_differs(old, new)


def test_a_new_piece_starts_from_the_shared_ones_that_have_its_neighbours(model_with):
    """Each of twelve shared words has a twin in the new language, which stands in the same frame."""
    shared, frames = ENGLISH[:12], [f"{letter}{letter}" for letter in "abcdefghiklm"]
    twins = [f"{word[::-1]}ö" for word in shared]
    texts = [f"{frame} {word} {frame}" for frame, *pair in zip(frames, shared, twins, strict=True) for word in pair]
    old = model_with(WordPiece([*BERT_TOKENS, *shared], Normalizer(False, False)))
    new = WordPiece([*BERT_TOKENS, *shared, *twins, *frames], Normalizer(False, False))
    mix = replace_vocab.mix_of_similar_pieces(old, new, random.Random(0).choices(texts, k=2000)).toarray()
    np.testing.assert_allclose(mix.sum(axis=1), 1, atol=1e-6)
    assert old.tokenizer.tokens(mix[new.encode(" ".join(twins)).ids].argmax(axis=1)) == shared


def test_an_ending_is_spelled_as_an_ending_and_a_word_as_a_word(kind):
    tokenizer = learned(kind)
    spell = rebuilding.speller(tokenizer)
    for wanted in (b" millstand", b"millstand", " Flüsse".encode()):
        pieces = tokenizer.tokens(spell(wanted))
        assert b"".join(rebuilding.spelling(tokenizer, piece) for piece in pieces) == wanted


def test_an_uncased_model_stays_uncased_and_gains_its_accents(model_with):
    old = model_with(kinds.named("wordpiece").learn(sentences_of(GERMAN), 120, Casing(True, True)))
    new = replace_vocab.learn_for(old, sentences_of(GERMAN), 120, Casing())
    assert new.decode(new.encode("Über").ids) == "über"
    assert rebuilding.speller(old.tokenizer)(" über".encode()) == old.tokenizer.encode("uber").ids


@given(name=st.sampled_from(sorted(SIZES)), used=st.sets(st.sampled_from(ENGLISH), min_size=1), spare=st.integers(0, 9))
def test_trimming_changes_no_covered_text_and_leaves_any_other_spelled(model_with, name, used, spare):
    old, text = model_with(learned(name)), " ".join(sorted(used))
    counts = piece_rows.count(old.tokenizer, [text])
    new = trim_vocab.trim(old, counts)
    for table in (names.WORD_TABLE, names.OUTPUT_BIAS):
        np.testing.assert_array_equal(rows_of(new, text, table), rows_of(old, text, table))

    size = len(trim_vocab.trim(old, 0 * counts).tokenizer) + spare
    smallest = trim_vocab.trim(old, counts, size).tokenizer
    everything = " ".join(ENGLISH)
    assert len(smallest) <= size and smallest.decode(smallest.encode(everything).ids) == everything


def test_bytes_take_the_place_of_many_unused_characters(model_with):
    old = model_with(learned("unigram", many_characters=True))
    new = trim_vocab.trim(old, piece_rows.count(old.tokenizer, ENGLISH)).tokenizer
    text = f"the {''.join(CHINESE[:3])} mill 🙂"
    assert len(new) < 400 and new.decode(new.encode(text).ids) == text


@pytest.mark.parametrize("is_embedder", [False, True], ids=["classifier", "embedder"])
def test_a_trimmed_model_keeps_its_head_or_its_settings(kind, is_embedder, model_with, corpus, command, tmp_path):
    old = model_with(learned(kind), heads=("pooler", "classifier"), task=SavedTask("classification", ("no", "yes")))
    if is_embedder:
        embedding = Embedding("cls", normalize=True, max_length=64, prompts={"query": "the mill: "})
        old = dataclasses.replace(model_with(learned(kind), heads=()), embedding=embedding)
    huggingface.save(old, tmp_path / "old")
    assert command(vocab, "--trim", tmp_path / "old", "--corpus", corpus, "--output", tmp_path / "new")[0] == 0
    new = loader.load(tmp_path / "new")
    assert (new.task, new.embedding) == (old.task, old.embedding) and len(new.tokenizer) < len(old.tokenizer)
    assert_only_the_vocabulary_differs(old, new)
    for text in [*sentences_of(GERMAN), *["the mill: Anna"] * is_embedder]:
        pieces = [bundle.tokenizer.tokens(bundle.tokenizer.encode(text).ids) for bundle in (old, new)]
        assert pieces[0] == pieces[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replace MODEL --corpus CORPUS --size 5000", "corpus is too small for --size=5000"),
        ("--replace MODEL --corpus CORPUS --size 3", "outside the limits"),
        ("--replace MODEL --corpus CORPUS", "Give both"),
        ("--replace MODEL --corpus CORPUS --size 90 --kind bpe", "leave --kind out"),
        ("--trim MODEL --corpus CORPUS --size 20", "needs 62 pieces just to spell"),
        ("--trim MODEL", "needs --corpus"),
    ],
)
def test_bad_requests_write_nothing(command, folder, corpus, tmp_path, flags, message):
    words = [{"MODEL": folder, "CORPUS": corpus}.get(word, word) for word in flags.split()]
    code, _, log = command(vocab, *words, "--output", tmp_path / "out")
    assert code == 1 and message in log and not (tmp_path / "out").exists()


def assert_transformers_agrees(folder, texts):
    """Returns transformers' last hidden states, once its ids and those states are found to be ours."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ours = bertjax.load(folder)
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    np.testing.assert_array_equal(batch["input_ids"], ours.tokenizer.batch(texts)["input_ids"])
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder).eval()(**batch).last_hidden_state.numpy()


FAMILY_KINDS = {
    **dict.fromkeys(("distilbert", "electra", "mpnet", "nomic_bert", "gte"), "wordpiece"),
    **dict.fromkeys(("roberta", "modernbert", "eurobert"), "bpe"),
    **dict.fromkeys(("xlm-roberta", "camembert", "albert", "deberta-v2"), "unigram"),
}


@pytest.mark.parametrize(("family", "kind"), FAMILY_KINDS.items())
def test_transformers_loads_each_family_replaced_and_trimmed(family, kind, corpus, command, tmp_path):
    peers = pytest.importorskip("support.families")
    tokenizer, old = learned(kind, many_characters=kind == "unigram"), tmp_path / "old"
    padding = {"pad_token_id": 0} if family != "mpnet" else {}
    peers.build(family, "ForMaskedLM", old, vocab_size=len(tokenizer), **padding)
    (old / "vocab.txt").unlink()
    kinds.write(tokenizer, files.path(old), 64, token_types=False)
    texts = sentences_of(GERMAN, 1)
    for change in (["--replace", old, "--size", SIZES[kind]], ["--trim", old]):
        new = tmp_path / change[0].strip("-")
        code, _, log = command(vocab, *change, "--corpus", corpus, "--output", new)
        assert code == 0, log
        assert type(peers.open_export(new)).__name__.endswith("ForMaskedLM")
        assert_transformers_agrees(new, [f"the {CHINESE[0]} Mühle", "Anna"])
    np.testing.assert_allclose(*(assert_transformers_agrees(folder, texts) for folder in (old, new)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"])
def test_a_released_model_is_trimmed_to_german_and_given_a_german_vocabulary(name, shared, command, tmp_path):
    novels = shared / "data/german/novels"
    assert command(vocab, "--trim", name, "--corpus", novels, "--output", tmp_path / "trimmed")[0] == 0
    trimmed = loader.load(tmp_path / "trimmed")
    assert pytest.importorskip("support.families").open_export(tmp_path / "trimmed").num_parameters() < 100e6
    texts = ["Der alte Mann ging langsam über die Straße.", "Sie sagte nichts."]
    np.testing.assert_allclose(*(assert_transformers_agrees(m, texts) for m in (name, tmp_path / "trimmed")), atol=1e-5)
    foreign = "Ελληνικά, 日本語 und हिन्दी"
    assert trimmed.tokenizer.decode(trimmed.tokenizer.encode(foreign).ids) == foreign
    assert_transformers_agrees(tmp_path / "trimmed", [foreign])

    one_novel = sorted(novels.iterdir())[0]
    flags = ("--replace", name, "--corpus", one_novel, "--size", 2000, "--output", tmp_path / "replaced")
    assert command(vocab, *flags)[0] == 0
    assert_transformers_agrees(tmp_path / "replaced", [*texts, "Es war <mask>."])
    assert loader.load(tmp_path / "replaced", weights=False).tokenizer.pad_id == 1
