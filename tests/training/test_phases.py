import hypothesis
from hypothesis import strategies as st

from bertjax.training import stored


@hypothesis.given(st.lists(st.floats(0.01, 1), min_size=1, max_size=4), st.integers(4, 200), st.data())
def test_a_branch_keeps_each_done_step_in_its_phase_and_gives_later_phases_a_step(shares, steps, data):
    earlier = stored.phase_stops(shares, steps)
    step = data.draw(st.integers(1, steps))
    wanted = stored.phase_stops(shares, step + data.draw(st.integers(len(shares), 300)))

    found = stored.stops_after(step, earlier, wanted)

    def phases_so_far(stops):
        return [stored.phase_index(done, stops) for done in range(1, step + 1)]

    assert phases_so_far(found) == phases_so_far(earlier)
    assert found == sorted(set(found)) and len(found) == len(wanted) and found[-1] == wanted[-1]
    if phases_so_far(wanted) == phases_so_far(earlier):
        assert found == wanted
