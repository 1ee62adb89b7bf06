"""Reading the next chunk while the devices work on this one."""

import hypothesis
import pytest
from hypothesis import strategies as st

from bertjax.errors import UserError
from bertjax.tasks import predicting


@hypothesis.given(st.lists(st.integers(1, 9)), st.integers(1, 20), st.integers(0, 30))
def test_reading_ahead_changes_no_chunk_and_stays_within_the_next(values, limit, idle_turns):
    expected = list(predicting.in_chunks(values, int, limit))
    ahead, unread, found = predicting.ReadAhead(), iter(values), []
    for chunk in ahead.split(unread, int, limit):
        found.append(chunk)
        for _ in range(idle_turns):
            ahead.read_one()
        allowed = expected[: len(found) + (limit > 1)]
        assert len(values) - unread.__length_hint__() <= sum(map(len, allowed))
    assert found == expected
    assert not ahead.read_one()


def test_a_bad_input_that_was_read_ahead_fails_only_after_the_chunk_before_it():
    def values():
        yield from (2, 2, 1)
        raise UserError("line 4")

    ahead = predicting.ReadAhead()
    split = ahead.split(values(), int, 4)
    assert next(split) == [2, 2]
    assert [ahead.read_one(), ahead.read_one()] == [True, False]
    with pytest.raises(UserError, match="line 4"):
        next(split)
