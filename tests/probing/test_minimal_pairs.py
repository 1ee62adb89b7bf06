import dataclasses
import json

import numpy as np
import pytest

import bertjax
from bertjax.interop import huggingface
from bertjax.probing import minimal_pairs

PAIRS = [
    ("the cat sat .", "cat the sat .", "order"),
    ("hello , cat", "hello cat ,", "order"),
    ("the mat", "the mats", "number"),
    ("on the cat", "on a cat", "number"),
]


def write_pairs(file, pairs=PAIRS, names=("sentence_good", "sentence_bad", "UID")):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(dict(zip(names, pair, strict=False))) + "\n" for pair in pairs))
    return file


def by_a_plain_loop(folder, texts, causal=False):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    peer, totals = kind.from_pretrained(folder).eval(), []
    for text in texts:
        ids, total = tokenizer(text, return_tensors="pt")["input_ids"], 0.0
        for place in range(1, ids.shape[1] - 1):
            shown = ids.clone()
            if not causal:
                shown[0, place] = tokenizer.mask_token_id
            with torch.no_grad():
                logits = peer(input_ids=shown).logits[0, place - 1 if causal else place]
            total += logits.log_softmax(-1)[ids[0, place]].item()
        totals.append(total)
    return totals


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "left to right"])
def test_pseudo_log_likelihoods_are_those_of_a_plain_loop_in_transformers(make, learned, sentences, tmp_path, kind):
    bundle, texts = make(causal=kind == "left to right"), [pair[0] for pair in PAIRS] + ["Hello mats, cats"]
    if kind in ("bpe", "unigram"):
        tokenizer, texts = learned(kind), [text[:40] for text in sentences[:4]]
        bundle = dataclasses.replace(make(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    huggingface.save(bundle, tmp_path / "model")
    ours = minimal_pairs.log_likelihoods(bertjax.Model(bundle), [bundle.tokenizer.encode(text).ids for text in texts])
    np.testing.assert_allclose(ours, by_a_plain_loop(tmp_path / "model", texts, bundle.config.causal), atol=1e-4)


def test_every_layout_gives_the_accuracy_of_the_likelihoods_for_each_group(folder, evaluate, tmp_path):
    model = bertjax.load(folder)
    ids = [model.tokenizer.encode(text).ids for pair in PAIRS for text in pair[:2]]
    good, bad = minimal_pairs.log_likelihoods(model, ids).reshape(-1, 2).T
    result, _ = evaluate(folder, "--data", write_pairs(tmp_path / "pairs.jsonl"))
    assert (result["task"], result["examples"], result["accuracy"]) == ("minimal_pairs", 4, np.mean(good > bad))
    by_group = {name: (group["accuracy"], group["examples"]) for name, group in result["groups"].items()}
    assert by_group == {"order": (np.mean(good[:2] > bad[:2]), 2), "number": (np.mean(good[2:] > bad[2:]), 2)}
    assert all("accuracy" in each["intervals"] for each in (result, *result["groups"].values()))

    rows = "".join(f"{good};{bad};{group}\r\n\r\n" for good, bad, group in PAIRS)
    (tmp_path / "typed.csv").write_text(f"My pairs\r\nSentence Good;SENTENCE_BAD;Group\r\n{rows}", "utf-8-sig")
    assert evaluate(folder, "--data", tmp_path / "typed.csv")[0] == result
    named = write_pairs(tmp_path / "named.jsonl", names=("right", "wrong", "rule"))
    assert evaluate(folder, "--data", named, "--good=right", "--bad=wrong", "--group=rule")[0] == result
    for group in ("order", "number"):
        write_pairs(tmp_path / f"blimp/{group}.jsonl", [pair[:2] for pair in PAIRS if pair[2] == group])
    assert evaluate(folder, "--data", tmp_path / "blimp")[0]["groups"] == result["groups"]


def test_swapping_the_sentences_mirrors_the_score_and_a_tie_is_half_right(folder, evaluate, tmp_path):
    pairs = [*PAIRS, ("ЖЖ cat", "ЩЩ cat", "unknown")]
    result, log = evaluate(folder, "--data", write_pairs(tmp_path / "a.jsonl", pairs), "--baseline", folder)
    swapped, _ = evaluate(folder, "--data", tmp_path / "a.jsonl", "--good=sentence_bad", "--bad=sentence_good")
    assert result["accuracy"] + swapped["accuracy"] == pytest.approx(1) and "count as half right" in log
    assert result["groups"]["unknown"]["accuracy"] == 0.5
    assert result["baseline_accuracy"] == result["accuracy"] and result["intervals"]["accuracy_change"] == [0, 0]


@pytest.mark.parametrize(
    ("pairs", "flags", "message"),
    [
        ([("the cat",)], [], "line 1, has no 'sentence_bad'"),
        ([*PAIRS, ("the cat", " ")], [], "line 5, has an empty sentence"),
        ([("cat " * 100, "mat")], [], "a sentence of 100 pieces, and 78 fit"),
        (PAIRS, ["--group=rule"], "has no 'rule'"),
        (PAIRS, ["--label=UID"], "no meaning for minimal pairs"),
        (PAIRS, ["--characters=5"], "--characters has no meaning"),
    ],
)
def test_bad_pairs_are_refused(folder, evaluate, tmp_path, pairs, flags, message):
    result, log = evaluate(folder, "--data", write_pairs(tmp_path / "pairs.jsonl", pairs), *flags)
    assert result is None and message in log


@pytest.mark.slow
def test_bert_tiny_has_its_known_score_on_blimp(shared, evaluate):
    result, _ = evaluate("google/bert_uncased_L-2_H-128_A-2", "--data", shared / "data/blimp")
    assert round(100 * result["accuracy"], 1) == 62.3 and len(result["groups"]) == 67
