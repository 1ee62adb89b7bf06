"""Windows and decoding, with stand-ins for the model whose right answers are known."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy_tokenizer

from bertjax.data.labelled.conll import Sentence
from bertjax.data.labelled.inputs import Input
from bertjax.data.labelled.squad import Answer, Question
from bertjax.errors import UserError
from bertjax.tasks import TASKS, classification, span, units
from bertjax.tasks.span import SpanSettings
from bertjax.tasks.tagging import TaggingSettings
from bertjax.tasks.task import MIN_LENGTH, Predictor, Setup
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

TOKENIZER = WordPiece([*SPECIAL_TOKENS, *"abcxyz.?", "##a", "##b"], Normalizer())
WORDS = st.sampled_from(["a", "Ab", "báa", "c.", "\U0001f600", "\u200b", "中", "a" * 20])
FILLER = st.lists(st.tuples(WORDS, st.sampled_from([" ", "  ", "\u00a0", "\n"])).map("".join), max_size=30).map("".join)
ANSWERS, TAGGING = TASKS["span"], TASKS["tagging"]
LENGTHS = st.integers(MIN_LENGTH, 40)


def setup(labels=(), causal=False, **settings):
    return Setup(TOKENIZER, labels, (TaggingSettings if labels else SpanSettings)(**settings), causal)


def by_piece(setup, table):
    """A model whose logits depend on the piece alone."""
    logits = np.zeros((len(setup.tokenizer), len(next(iter(table.values())))), np.float32)
    for piece, values in table.items():
        logits[setup.tokenizer.pieces.index(piece)] = values
    return Predictor(setup, lambda inputs: [logits[example.input_ids] for example in inputs])


@given(FILLER, FILLER, LENGTHS, st.integers(1, 50))
def test_windows_fit_and_leave_out_no_part_of_the_context(question, context, max_length, stride):
    ids = TOKENIZER.encode(context).ids
    cut, _ = next(span.windows([Question(question, context)], setup(max_length=max_length, doc_stride=stride)))
    assert {piece for window in cut for piece in range(window.start, window.end)} == set(range(len(ids)))
    for example, start, end in cut:
        assert example.length <= max_length and example.input_ids[example.second] == ids[start:end]


@given(FILLER, FILLER, st.integers(16, 40), st.booleans())
def test_an_answer_is_labelled_and_found_as_an_exact_slice_wherever_it_is(before, after, max_length, causal):
    question = Question("a?", f"{before}X\u00a0 Ý {after}", "q", (Answer("X\u00a0 Ý", len(before)),))
    chosen = setup(causal=causal, max_length=max_length, doc_stride=4)
    pointed = {
        tuple(TOKENIZER.tokens(np.take(i.examples[0].input_ids, i.label))) for i in ANSWERS.items([question], chosen)
    }
    assert pointed - {("[SEP]",) * 2 if causal else ("[CLS]",) * 2} == {("x", "y")}
    # The question's own pieces score highest, and are no answer.
    (found,) = ANSWERS.predict([question], [by_piece(chosen, {"x": (5, 0), "y": (0, 5), "?": (9, 9)})])
    assert (found["answer"], found["start"], found["end"]) == ("X\u00a0 Ý", len(before), len(before) + 4)
    assert sum(entry["probability"] for entry in found["nbest"]) == pytest.approx(1)


def test_answers_run_forwards_and_are_no_longer_than_the_limit():
    table = {"x": (5, 0), "y": (0, 6), "z": (0, 2)}
    questions = [Question("?", "y x z a a y"), Question("?", ""), Question("?", "y x")]
    found = ANSWERS.predict(questions, [by_piece(setup(max_answer_length=3), table)])
    assert [prediction["answer"] for prediction in found] == ["x z", "", "y"]
    assert ANSWERS.predict(questions[2:], [by_piece(setup(n_best=1), table)])[0]["answer"] == "y"


def test_the_null_threshold_decides_on_no_answer_and_is_tuned_for_f1():
    table = {"[CLS]": (2, 2), "x": (3, 3), "y": (1.5, 1.5), "z": (0.5, 0.5)}
    questions = [Question("?", text, text, (Answer(text, 0),) * (text != "z")) for text in "xyz"]
    found = ANSWERS.predict(questions, [by_piece(setup(allow_null=True), table)])
    assert [(prediction["answer"], prediction["null_odds"]) for prediction in found] == [("x", -2), ("", 1), ("", 3)]
    assert span.best_threshold(questions, found) == 2
    assert [span.choose(prediction, 2)["answer"] for prediction in found] == ["x", "y", ""]
    with pytest.raises(UserError, match="allow_null"):
        ANSWERS.items(questions, setup())


def test_an_ensemble_picks_the_span_that_its_members_share():
    models = [by_piece(setup(max_answer_length=1), {own: (3, 3), "z": (2.9, 2.9)}) for own in "xy"]
    question = Question("?", "x y z")
    assert [ANSWERS.predict([question], members)[0]["answer"] for members in (models[:1], models)] == ["x", "z"]


def test_an_ensemble_matches_labels_by_name():
    def constant(labels, logits):
        return Predictor(setup(labels), lambda inputs: [np.log(logits)] * len(inputs))

    models = [constant(("no", "yes"), [0.6, 0.4]), constant(("yes", "no"), [0.8, 0.2])]
    (found,) = TASKS["classification"].predict([classification.Text("a")], models)
    assert found == {
        "label": "yes",
        "probabilities": pytest.approx({"no": 0.4, "yes": 0.6}),
        "margin": pytest.approx(0.2),
    }


@given(
    st.lists(st.lists(WORDS | st.just("xab"), max_size=12), min_size=1, max_size=5), LENGTHS, st.sampled_from([-1, 0])
)
def test_every_word_is_tagged_once_at_its_first_piece(texts, max_length, document):
    sentences = [Sentence(tuple(w), tuple("B-X" if word == "xab" else "O" for word in w), document) for w in texts]
    chosen = setup(("O", "B-X"), max_length=max_length)
    found = TAGGING.predict(sentences, [by_piece(chosen, {"x": (0, 1)})])
    assert [tuple(prediction["tags"]) for prediction in found] == [sentence.label for sentence in sentences]
    items = TAGGING.items(sentences, chosen)
    assert all(len(item.label.by_token) <= max_length for item in items)
    taught = [
        (piece, tag)
        for item in items
        for piece, tag in zip(item.examples[0].input_ids, item.label.by_token, strict=True)
        if tag >= 0
    ]
    assert len(taught) == sum(map(len, texts)) and all((piece == TOKENIZER.ids["x"]) == tag for piece, tag in taught)


def test_a_sentence_gets_context_from_its_own_document_only():
    sentences = [
        Sentence(tuple(text), None, document) for text, document in [("aaaa", 0), ("xx", 0), ("bbbb", 0), ("c", 1)]
    ]

    def texts(**settings):
        return [
            "".join(TOKENIZER.tokens(w.example.input_ids[1:-1]))
            for w in units.windows(sentences, setup(("O",), **settings))
        ]

    assert texts(max_length=8) == ["aaaaxx", "aaxxbb", "xxbbbb", "c"]
    assert texts(document_context=False) == ["aaaa", "xx", "bbbb", "c"]


@given(st.integers(0, 30), st.integers(0, 30), LENGTHS)
def test_a_pair_is_cut_as_the_original_cuts_it(first, second, max_length):
    example = setup(max_length=max_length).example("a " * first, "b " * second)
    assert bool(example.dropped) == (first + second + 3 > max_length)
    while first + second + 3 > max_length:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    assert TOKENIZER.tokens(example.input_ids) == ["[CLS]", *"a" * first, "[SEP]", *"b" * second, "[SEP]"]
    assert example.token_type_ids.count(0) == first + 2


@given(st.sampled_from(toy_tokenizer.TEMPLATES), st.integers(1, 30), st.integers(16, 40))
def test_answers_and_tags_follow_any_tokenizers_template_and_words(template, before, max_length):
    tokenizer = toy_tokenizer.ToyTokenizer(template)
    chosen = Setup(tokenizer, ("O", "B-X"), SpanSettings(max_length, doc_stride=3))
    text = "dels " * before + "baning del gir"
    start = text.index("baning")

    question = Question("del", text, "q", (Answer("baning", start),))
    items = ANSWERS.items([question], chosen)
    assert all(item.examples[0].length <= max_length for item in items)
    pointed = {tuple(tokenizer.tokens(np.take(item.examples[0].input_ids, item.label))) for item in items}
    assert pointed - {("<s>", "<s>")} == {("▁ban", "ing")}
    specials = {"<s>": (9, 9), "</s>": (9, 9)}
    (found,) = ANSWERS.predict([question], [by_piece(chosen, {"▁ban": (5, 0), "ing": (0, 5)} | specials)])
    assert (found["answer"], found["start"]) == ("baning", start)

    passage = TAGGING.parse(Input("here", {"text": text}))
    (found,) = TAGGING.results(
        [passage], [by_piece(dataclasses.replace(chosen, settings=TaggingSettings(max_length)), {"▁ban": (0, 1)})]
    )
    probability = pytest.approx(1 / (1 + np.exp(-1)))
    assert found["entities"] == [
        {"type": "X", "text": "baning", "start": start, "end": start + 6, "probability": probability}
    ]
