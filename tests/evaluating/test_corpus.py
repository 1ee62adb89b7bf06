import dataclasses
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TOKENIZER, WORDS

import bertjax
from bertjax.evaluating import masks
from bertjax.interop import huggingface
from bertjax.text.examples import lay_out
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

DOCUMENTS = ["the cat sat on the mat .", "hello , cat . the mat sat on Émile .", "on the cat"]


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in DOCUMENTS))
    return ["--data", tmp_path / "corpus.jsonl", "--text=body"]


def blanked(model, length=80):
    examples = masks.examples(DOCUMENTS, model.tokenizer, length)
    return [masks.masked(example, model.tokenizer) for example in examples]


@given(st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=60), min_size=1, max_size=3), st.integers(3, 50))
def test_every_piece_is_in_an_example_and_only_the_targets_are_hidden(documents, length):
    restored = []
    for example in masks.examples(map(" ".join, documents), TOKENIZER, length):
        text = masks.masked(example, TOKENIZER)
        ids = np.array(text.example.input_ids)
        assert len(ids) <= length and abs(len(text.targets) - masks.RATE * (len(ids) - 2)) < 1
        assert np.flatnonzero(ids == TOKENIZER.mask_id).tolist() == text.positions.tolist() != []
        ids[text.positions] = text.targets
        restored += TOKENIZER.tokens(ids[1:-1])
    assert restored == [word for document in documents for word in document]


def test_the_masks_never_change():
    """Scores that users have written down must stay comparable."""
    (example,) = masks.examples([" ".join(WORDS)], TOKENIZER, 128)
    assert masks.masked(example, TOKENIZER).positions.tolist() == [5, 6, 16, 28, 29, 38]


def test_the_loss_is_that_of_fill_masks_probabilities(folder, evaluate, corpus):
    model = bertjax.load(folder)
    chances, right = [], []
    for text in blanked(model):
        sentence = " ".join(model.tokenizer.tokens(text.example.input_ids[1:-1]))
        (filled,) = model.predict([sentence], "fill-mask", top_k=len(model.tokenizer))
        for guesses, target in zip(filled["masks"], model.tokenizer.tokens(text.targets), strict=True):
            chances += [guess["probability"] for guess in guesses if guess["token"] == target]
            right.append(guesses[0]["token"] == target)
    result, _ = evaluate(folder, *corpus)
    assert result["masked_lm_loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-5)
    assert result["masked_lm_accuracy"] == pytest.approx(np.mean(right))
    assert (result["predictions"], result["tokens"], result["whole_corpus"]) == (len(chances), 20, True)


def test_two_models_with_one_tokenizer_get_the_same_masks_and_a_paired_interval(
    make, folder, evaluate, corpus, tmp_path
):
    later = make()
    later.params["masked_lm"]["bias"][60:65] += 0.1  # The corpus's words.
    huggingface.save(later, tmp_path / "later")
    before, _ = evaluate(folder, *corpus)
    after, _ = evaluate(tmp_path / "later", *corpus, "--baseline", folder)
    assert after["masks"] == before["masks"] and after["baseline_masked_lm_loss"] == before["masked_lm_loss"]
    assert after["masked_lm_loss_change"] == pytest.approx(after["masked_lm_loss"] - before["masked_lm_loss"])
    widths = {name: high - low for name, (low, high) in after["intervals"].items()}
    assert after["masked_lm_loss_change"] < 0 < widths["masked_lm_loss_change"] < widths["masked_lm_loss"] / 3

    lowercasing = WordPiece(later.tokenizer.pieces, Normalizer())
    huggingface.save(dataclasses.replace(later, tokenizer=lowercasing), tmp_path / "other")
    other, _ = evaluate(tmp_path / "other", *corpus)
    across, log = evaluate(folder, *corpus, "--baseline", tmp_path / "other")
    assert "another tokenizer" in log and "baseline_masked_lm_loss" not in across
    assert across["bits_per_byte"] == before["bits_per_byte"] != other["bits_per_byte"]
    assert across["baseline_bits_per_byte"] == other["bits_per_byte"] and "bits_per_byte_change" in across["intervals"]


def test_the_loss_by_position_finds_where_a_model_stops_reading(make, evaluate, tmp_path):
    """The model copies nothing, and knows the one word of the text. Its positions from 128 on point at another."""
    bundle = make(max_position_embeddings=512)
    embeddings, layers = bundle.params["encoder"]["embeddings"], bundle.params["encoder"]["layers"]
    for name in ("attention_output", "output"):
        layers[name]["kernel"][:] = 0
    embeddings["position"][:] = embeddings["position"][0]
    (tmp_path / "text.txt").write_text("cat " * 3000)
    flags = ["--data", tmp_path / "text.txt", "--resamples=0"]
    huggingface.save(bundle, tmp_path / "level")
    level, log = evaluate(tmp_path / "level", *flags)
    assert [each["positions"] for each in level["loss_by_position"]] == [[0, 64], [64, 128], [128, 256], [256, 512]]
    assert all(each["loss"] == pytest.approx(each["in_short_examples"], abs=1e-4) for each in level["loss_by_position"])
    assert sum(each["predictions"] for each in level["loss_by_position"]) == level["predictions"]
    assert level["readable_length"] == 512 and "Keep its inputs" not in log

    rows = np.random.default_rng(0).normal(0, 3, (4, 16)).astype(np.float32)
    cat = bundle.tokenizer.pieces.index("cat")
    example = lay_out(bundle.tokenizer.template, [bundle.tokenizer.mask_id])

    def loss_with(row):
        embeddings["position"][:] = row
        return bertjax.Model(bundle).network.masked_lm([example], [np.array([1])], 1, np.array([cat])).losses[0]

    best, *_, worst = sorted(rows, key=loss_with)
    embeddings["position"][:256], embeddings["position"][256:] = best, worst
    huggingface.save(bundle, tmp_path / "short")
    short, log = evaluate(tmp_path / "short", *flags)
    assert short["readable_length"] == 256 and "Keep its inputs within 256" in log
    assert "--positions=600" in evaluate(tmp_path / "short", *flags, "--positions=600")[1]


def test_a_large_corpus_is_sampled_from_end_to_end_and_says_so(folder, evaluate, tmp_path):
    """Its second half is all unknown pieces."""
    generator = random.Random(0)
    halves = (["the", "cat", "sat"], ["ЖЖЖ", "ЩЩ"])
    lines = [" ".join(generator.choices(words, k=8)) + "\n\n" for words in halves for _ in range(20_000)]
    (tmp_path / "large.txt").write_text("".join(lines))
    result, log = evaluate(folder, "--data", tmp_path / "large.txt", "--characters=4000", "--resamples=0")
    assert not result["whole_corpus"] and "a sample from all over" in log and "unknown ones" in log
    assert 500 < result["tokens"] < 1500 and 0.2 < result["unknown_rate"] < 0.8


def test_only_the_test_text_of_a_folder_with_splits_is_scored(folder, evaluate, tmp_path):
    (tmp_path / "splits").mkdir()
    (tmp_path / "splits/train.txt").write_text("the cat sat.\n" * 50)
    (tmp_path / "splits/test.txt").write_text("cat sat the.\n" * 20)
    both, alone = (evaluate(folder, "--data", tmp_path / name)[0] for name in ("splits", "splits/test.txt"))
    assert both["masks"] == alone["masks"]


def test_text_that_is_all_unknown_pieces_gets_no_score(folder, evaluate, tmp_path):
    (tmp_path / "other.txt").write_text("ЖЖЖ ЩЩ\n" * 50)
    assert "would mean nothing" in evaluate(folder, "--data", tmp_path / "other.txt")[1]


def test_a_model_with_no_head_and_a_labelled_file_for_a_pretrained_one_are_refused(
    make, folder, evaluate, corpus, tmp_path
):
    huggingface.save(make(heads=()), tmp_path / "bare")
    assert "no masked-LM head" in evaluate(tmp_path / "bare", *corpus)[1]
    assert "Fine-tune it first" in evaluate(folder, *corpus, "--label=stars")[1]
    assert "Give a corpus with --data" in evaluate(folder)[1]


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_the_loss_is_that_of_transformers(make, evaluate, corpus, tmp_path, causal):
    import torch
    import transformers

    bundle = make()
    huggingface.save(bundle, tmp_path / "peer")
    huggingface.save(dataclasses.replace(bundle, config=make(causal=causal).config), tmp_path / "ours")
    kind = transformers.BertLMHeadModel if causal else transformers.BertForMaskedLM
    peer = kind.from_pretrained(tmp_path / "peer", is_decoder=causal).eval()
    total = count = 0
    for text in blanked(bertjax.Model(bundle)):
        ids = torch.tensor([text.example.input_ids])
        labels = torch.full_like(ids, -100)
        labels[0, text.positions] = torch.tensor(text.targets)
        if causal:
            ids = torch.where(labels < 0, ids, labels)
            labels[0, 1:-1] = ids[0, 1:-1]
        predictions = int((labels >= 0).sum())
        total += predictions * peer(input_ids=ids, labels=labels).loss.item()
        count += predictions
    assert evaluate(tmp_path / "ours", *corpus)[0]["masked_lm_loss"] == pytest.approx(total / count, abs=1e-4)
