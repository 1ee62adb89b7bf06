import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bertjax.tasks.batches import Batches, BatchPlan, Item
from bertjax.text.examples import Example


def numbered(lengths):
    """Items whose ids and label are their index."""
    return [Item((Example([index] * n, slice(0, 2), slice(2, n), 1),), index) for index, n in enumerate(lengths)]


@given(st.lists(st.integers(3, 60), min_size=1, max_size=40), st.integers(1, 17), st.integers(1, 8), st.booleans())
def test_each_epoch_has_every_item_once_and_intact(lengths, batch_size, multiple, packing):
    batches = Batches(numbered(lengths), BatchPlan(2 * len(lengths), batch_size, 0, 128, packing))
    order = np.concatenate([batches.members(step) for step in range(batches.steps)]).reshape(2, -1)
    assert (np.sort(order) == np.arange(len(lengths))).all()
    for step, batch in enumerate(batches.from_step(0, multiple)):
        assert len(batch["input_ids"]) % multiple == 0
        assert sorted(batch["labels"][batch["weights"] > 0]) == sorted(batches.members(step))
        for row, slot in np.argwhere(batch["weights"]):
            label, own = batch["labels"][row, slot], np.flatnonzero(batch["example_ids"][row] == slot + 1)
            assert (own[0], own[-1]) == (batch["first_positions"][row, slot], batch["last_positions"][row, slot])
            assert batch["input_ids"][row, own].tolist() == [label] * lengths[label]
            assert batch["position_ids"][row, own].tolist() == list(range(lengths[label]))
            assert batch["token_type_ids"][row, own].tolist() == [0, 0] + [1] * (lengths[label] - 2)


def test_more_devices_or_a_resume_move_no_token():
    batches = Batches(numbered(np.random.default_rng(0).integers(3, 60, 100)), BatchPlan(300, 16, 5, 128))
    for alone, split in zip(list(batches.from_step(0, 1))[7:], batches.from_step(7, 16), strict=True):
        rows = len(alone["input_ids"])
        assert all((split[name][:rows] == alone[name]).all() for name in alone)
        assert not split["example_ids"][rows:].any() and not split["weights"][rows:].any()


def test_a_rare_long_batch_does_not_pad_a_whole_run():
    lengths = np.clip(np.random.default_rng(0).gamma(2, 6, 70_000).astype(int) + 2, 3, 66)  # Much like SST-2's.
    batches = Batches(numbered(lengths), BatchPlan(3 * len(lengths), 32, 0, 128))
    assert len(set(batches.row_counts(1))) == 2 and batches.fill(1) > 0.7


def test_more_shapes_are_used_where_compiling_is_cheap_and_hold_the_same_items():
    lengths = np.clip(np.random.default_rng(0).gamma(3, 10, 2000).astype(int), 3, 128)
    plan = BatchPlan(3 * len(lengths), 32, 0, 768)
    one, several = (Batches(numbered(lengths), plan._replace(tokens_per_compilation=cost)) for cost in (None, 5000))
    assert len(set(one.row_counts(1))) == 1 < len(set(several.row_counts(1))) and several.fill(1) > one.fill(1) + 0.1
    for padded, tight in zip(one.from_step(0, 1), several.from_step(0, 1), strict=True):
        np.testing.assert_array_equal(padded["input_ids"][: len(tight["input_ids"])], tight["input_ids"])
        assert padded["weights"].sum() == tight["weights"].sum()
