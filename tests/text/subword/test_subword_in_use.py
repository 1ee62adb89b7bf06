"""BPE and Unigram in pre-training and in the tasks."""

import numpy as np
import pytest
import support

import bertjax
from bertjax.data.labelled.conll import Sentence
from bertjax.data.labelled.inputs import Input
from bertjax.data.labelled.squad import Answer, Question
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.tasks import TASKS, span, units
from bertjax.tasks.tagging import TaggingSettings
from bertjax.tasks.task import Predictor, Setup


def by_piece(setup, logits_of_ids):
    """A model whose two logits depend on the piece alone."""
    logits = np.zeros((len(setup.tokenizer), 2), np.float32)
    for piece_id, values in logits_of_ids:
        logits[piece_id] += values
    return Predictor(setup, lambda inputs: [logits[example.input_ids] for example in inputs])


def test_tagging_sees_words_as_in_running_text_and_finds_them_again(subword):
    setup = Setup(subword, ("O", "B-CITY"), TaggingSettings(), False)
    (window,) = units.windows([Sentence(("Anna", "in", "Paris"))], setup)
    assert window.example.input_ids[1:-1] == subword.encode(" Anna in Paris").ids

    subword = subword.with_words({len(subword): "Rome"})
    model = by_piece(Setup(subword, setup.labels, TaggingSettings(), False), [(len(subword) - 1, (0, 1))])
    passage = TASKS["tagging"].parse(Input("a test", {"text": "Anna  met (Rome)."}))
    (result,) = TASKS["tagging"].results([passage], [model])
    probability = pytest.approx(1 / (1 + np.exp(-1)))
    assert result["entities"] == [{"type": "CITY", "text": "Rome", "start": 11, "end": 15, "probability": probability}]


def test_an_answer_is_taught_at_its_own_pieces(subword):
    context = "Émile met  友達 in old Paris by the river"
    question = Question("in?", context, label=(Answer("old Paris", context.index("old")),))
    (item,) = TASKS["span"].items([question], Setup(subword, (), span.SpanAnswers.settings_class(), False))
    first, last = item.label
    assert subword.decode(item.examples[0].input_ids[first : last + 1]).strip() == "old Paris"


def test_an_answer_does_not_start_with_the_space_that_its_first_piece_holds(subword):
    subword = subword.with_words({len(subword): "Rome"})
    model = by_piece(Setup(subword, (), span.SpanAnswers.settings_class(), False), [(len(subword) - 1, (9, 9))])
    (result,) = TASKS["span"].results([Question("in?", "Anna met in Rome by the river")], [model])
    assert (result["answer"], result["start"], result["end"]) == ("Rome", 12, 16)


@pytest.mark.slow
def test_a_model_is_pre_trained_on_whole_words_and_opens_in_transformers(
    kind, tmp_path, monkeypatch, transformers, assert_as_in_transformers
):
    _, corpus, *_ = support.write_inputs(tmp_path)
    keys = {"tokenizer": kind, "vocab_size": {"bpe": 300, "unigram": 50}[kind]}
    flags = [f"--config={support.NANO}", corpus, *(f"--config.data.{key}={value}" for key, value in keys.items())]
    seen, batches = [], Pipeline.batches
    monkeypatch.setattr(Pipeline, "batches", lambda *args: (seen.append(rows) or rows for rows in batches(*args)))
    assert support.run_train(*flags, "--config.masking.whole_word=True", "--workdir", tmp_path / "run") == 0

    model = bertjax.load(tmp_path / "run")
    tokenizer, continuations = model.tokenizer, 0
    for row in ({name: array[index] for name, array in seen[0].items()} for index in range(32)):
        ids, places = row["input_ids"].copy(), row["masked_positions"][row["masked_weights"] > 0]
        ids[places] = row["masked_ids"][: len(places)]
        for place in places:
            if tokenizer.pieces[ids[place]].isascii() and tokenizer.pieces[ids[place]].isalpha():  # It has no mark.
                continuations += 1
                assert place - 1 in places or tokenizer.is_special[ids[place - 1]]
    assert continuations

    folder, text = tmp_path / "run/model", "Bans del [MASK] kotings."
    assert_as_in_transformers(tokenizer, folder, [text, " ".join(support.documents()[0])])
    (result,) = model.predict(text, top_k=1)
    (theirs,) = transformers.pipeline("fill-mask", str(folder), top_k=1)(text)
    ((ours,),) = result["masks"]
    assert ours["token"] == tokenizer.pieces[theirs["token"]]
    assert ours["probability"] == pytest.approx(theirs["score"], rel=1e-4)
