import pytest

from bertjax.data.labelled.conll import entities, usual_spellings


@pytest.mark.parametrize(
    "tags",
    ["B-A I-A B-A O B-B B-A", "I-A I-A B-A O I-B I-A", "B-A E-A S-A O S-B S-A", "B-A L-A U-A O U-B U-A"],
    ids=["IOB2", "IOB1", "BIOES", "BILOU"],
)
def test_every_tag_scheme_gives_the_same_entities(tags):
    assert entities(tags.split()) == [("A", 0, 2), ("A", 2, 3), ("B", 4, 5), ("A", 5, 6)]


def test_a_letter_is_a_type_in_a_model_that_marks_no_beginnings():
    assert usual_spellings(["O", "B", "M", "S_X"]) == {"O": "O", "B": "B-ENTITY", "M": "M-ENTITY", "S_X": "S-X"}
    assert usual_spellings(["NN", "M", "S_X"]) == {"NN": "NN", "M": "M", "S_X": "S_X"}
