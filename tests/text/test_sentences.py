import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.text import scripts


@pytest.mark.parametrize(
    "expected, gap",
    [
        (["Dr. Lee met J. R. Smith in the U.S. Senate.", '"Why?" he asked.', "It cost 3.5 pence!", "Yes."], " "),
        (['He said, "Stop."', "(They did.)", "Wait... what?"], " "),
        (["all lower case.", "still splits."], " "),
        (["今天下雨。", "他说：“走吧！”", "好吗？"], ""),
        (["これはペンです。", "「はい。」", "そうですか？"], ""),
        (["यह घर है।", "वह कहाँ है?", "ठीक है॥"], " "),
        (["Он жил в г. Москва.", "Она т. е. нет."], " "),
    ],
)
def test_splits_at_sentence_ends_only(expected, gap):
    assert scripts.split_sentences(gap.join(expected)) == expected


@given(st.text('aB .!?"。\t', max_size=60))
def test_only_whitespace_is_lost(text):
    found = scripts.split_sentences(text)
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(found)
