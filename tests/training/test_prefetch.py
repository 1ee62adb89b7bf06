import hypothesis
import hypothesis.strategies as st
import pytest

from bertjax.training import loop


@hypothesis.given(good=st.integers(0, 12), count=st.integers(1, 12), notice=st.integers(1, 4))
def test_a_failure_is_announced_with_exactly_the_notice_asked_for(good, count, notice):
    def batches():
        yield from range(good)
        raise OSError("gone")

    fetched = loop.read_ahead(batches(), count, notice)
    if good >= count:
        assert [(one.batch, one.failure) for one in fetched] == [(index, None) for index in range(count)]
    elif good < notice:
        with pytest.raises(OSError, match="gone"):
            next(fetched)
    else:
        assert [next(fetched).failure is not None for _ in range(good)] == [False] * (good - notice) + [True] * notice
