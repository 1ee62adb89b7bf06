"""A tagger on whole texts: its units, its windows, and its entities by offsets."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from bertjax.data.labelled.conll import Entity, Sentence, as_iob2
from bertjax.data.labelled.spans import MarkedText
from bertjax.tasks import TASKS, units
from bertjax.tasks.tagging import TaggingSettings
from bertjax.tasks.task import Predictor, Setup
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

PIECES = [*SPECIAL_TOKENS, "lungen", "##krebs", "krebs", "und", "東", "京", "へ", *"lungekrbsd"]
TOKENIZER = WordPiece(PIECES, Normalizer())
LABELS = ("O", "B-X", "I-X")
TAGGING = TASKS["tagging"]


def setup(unit, max_length=16):
    return Setup(TOKENIZER, LABELS, TaggingSettings(max_length, unit=unit))


@pytest.mark.parametrize(
    ("text", "start", "end", "unit"),
    [
        ("Krebs und Lungenkrebs", 10, 21, "words"),
        ("東京へ", 0, 2, "words"),
        ("Krebs und Lungenkrebs", 16, 21, "pieces"),
        ("Krebs und Lungenkrebs", 10, 15, "characters"),
    ],
)
def test_the_largest_unit_that_can_mark_the_entities_is_chosen_and_gives_them_back(text, start, end, unit):
    cases = [MarkedText(text, (Entity("X", start, end),))]
    assert units.largest_that_fits(cases, TOKENIZER)[0] == unit
    logits = np.log([0.1, 0.1, 0.1]) + np.log(8) * np.eye(3)[TAGGING.targets(cases, setup(unit))]
    found = TAGGING.from_logits(cases, [logits], setup(unit))
    (entity,) = found[0]["entities"]
    assert entity["text"] == text[start:end] and TAGGING.score(cases, found, LABELS)["f1"] == 1
    assert entity["probability"] == pytest.approx(0.8 ** np.count_nonzero(logits.argmax(axis=1)))


def test_an_entity_that_is_a_character_off_is_wrong():
    cases = [MarkedText("Lungenkrebs", (Entity("X", 6, 11),))]
    found = TAGGING.from_logits(cases, [np.eye(3)[TAGGING.targets(cases, setup("words"))]], setup("words"))
    assert found[0]["entities"][0]["text"] == "Lungenkrebs" and TAGGING.score(cases, found, LABELS)["f1"] == 0


@hypothesis.given(
    st.lists(st.sampled_from(["Lungenkrebs ", "東京へ", "und\n", "? ", " "]), max_size=40),
    st.sampled_from(list(units.UNITS)),
    st.booleans(),
)
def test_the_windows_of_any_text_tag_each_unit_once(parts, unit, for_training):
    case = MarkedText("".join(parts), ())
    windows = list(units.windows([case], setup(unit), for_training))
    own = units.of_case(case, setup(unit))
    firsts = [window.example.input_ids[place] for window in windows for place in window.positions]
    assert firsts == [ids[0] for ids in units._ids(own, TOKENIZER)]
    assert all(window.example.length <= 16 for window in windows)


def test_a_teacher_of_words_gives_a_student_of_pieces_one_beginning():
    def logits(examples):
        return [
            np.where(np.equal(one.input_ids, PIECES.index("lungen"))[:, None], [0, 50, 0], [50, 0, 0])
            for one in examples
        ]

    found = TAGGING.answers([MarkedText("und Lungenkrebs")], Predictor(setup("words"), logits), setup("pieces"))
    np.testing.assert_allclose(found, np.eye(3), atol=1e-9)


@hypothesis.given(st.integers(1, 5), st.integers(0, 1000))
def test_tags_that_are_chosen_together_are_the_likeliest_that_spell_whole_entities(count, seed):
    labels = (*LABELS, "B-Y", "I-Y")
    logits = np.random.default_rng(seed).normal(size=(count, len(labels)))
    whole = [tags for tags in itertools.product(labels, repeat=count) if as_iob2(tags) == tags]
    best = max(whole, key=lambda tags: sum(row[labels.index(tag)] for row, tag in zip(logits, tags, strict=True)))
    joint = Setup(TOKENIZER, labels, TaggingSettings(joint=True))
    assert TAGGING.from_logits([Sentence(("und",) * count)], [logits], joint)[0]["tags"] == list(best)
