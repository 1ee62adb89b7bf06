import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bertjax.tasks.batches import BatchPlan, Item
from bertjax.tasks.windows import WindowBatches
from bertjax.text.examples import Example

TEXTS = st.lists(st.lists(st.integers(3, 20), min_size=1, max_size=5), min_size=1, max_size=20)


@given(TEXTS, st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_each_text_has_all_its_windows_in_one_group_beside_its_label(texts, batch_size, multiple, packing):
    items = [
        Item(tuple(Example([index] * length, slice(0, length)) for length in lengths), index)
        for index, lengths in enumerate(texts)
    ]
    batches = WindowBatches(items, BatchPlan(len(items), batch_size, 0, 128, packing))
    for step, batch in enumerate(batches.from_step(0, multiple)):
        groups, height, length = batch["input_ids"].shape
        assert groups % multiple == 0 and length <= 32
        assert sorted(batch["labels"][batch["weights"] > 0]) == sorted(batches.members(step))
        owners = batch["owners"].reshape(groups, height, -1)
        assert (owners >= 0).sum() == sum(len(texts[index]) for index in batches.members(step))
        for group, text in np.argwhere(batch["weights"]):
            index = batch["labels"][group, text]
            found = [
                batch["input_ids"][group, row][batch["example_ids"][group, row] == slot + 1].tolist()
                for row, slot in np.argwhere(owners[group] == text)
            ]
            assert found == [example.input_ids for example in items[index].examples]
