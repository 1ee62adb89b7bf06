"""Models that others fine-tuned, through our windows and decoders."""

import numpy as np
import pytest
from support.scores import of_answers

import bertjax
from bertjax.data.labelled import conll, squad
from bertjax.data.tables.source import ReadOptions, TableSource

pytestmark = [pytest.mark.slow, pytest.mark.large]


def test_bert_large_scores_above_91_f1_on_squad(shared):
    questions = squad.read(TableSource(str(shared / "data/squad/dev-v1.1.json.gz")), ReadOptions())
    sample = [questions[index] for index in sorted(np.random.default_rng(0).permutation(len(questions))[:500])]
    model = bertjax.load("google-bert/bert-large-uncased-whole-word-masking-finetuned-squad")
    results = model.answer([(question.question, question.context) for question in sample])
    assert all(r["answer"] == q.context[r["start"] : r["end"]] for q, r in zip(sample, results, strict=True))
    scores = of_answers(sample, [result["answer"] for result in results])
    print(scores)
    assert scores["f1"] > 0.91


def test_a_published_tagger_gives_the_tags_it_gives_in_transformers(shared):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "dslim/bert-base-NER"
    sentences = conll.read(TableSource(str(shared / "data/wnut17/emerging.dev.conll")), ReadOptions())[:200]
    ours = bertjax.load(name).tag([{"words": sentence.words} for sentence in sentences])

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForTokenClassification.from_pretrained(name).eval()
    compared = 0
    for sentence, result in zip(sentences, ours, strict=True):
        encoded = tokenizer(list(sentence.words), is_split_into_words=True, return_tensors="pt")
        words = encoded.word_ids()
        if len(set(words)) <= len(sentence.words):  # transformers drops a word that has no pieces.
            continue
        with torch.no_grad():
            best = peer(**encoded).logits[0].argmax(-1).tolist()
        assert result["tags"] == [peer.config.id2label[best[words.index(i)]] for i in range(len(sentence.words))]
        compared += len(result["entities"])
    print(compared, "entities")
    assert compared > 50
