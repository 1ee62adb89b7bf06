import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bertjax.data import rows
from bertjax.text.examples import Encoding, Template, lay_out, lay_out_encodings

SPECIALS = st.lists(st.integers(1, 5), max_size=3).map(tuple)
TEMPLATES = st.builds(Template, SPECIALS.filter(len), SPECIALS, SPECIALS, st.integers(0, 1))


@given(TEMPLATES, st.lists(st.integers(0, 20), min_size=1, max_size=2), st.integers(0, 27))
def test_truncation_is_the_originals_under_any_template(template, lengths, room):
    texts = [Encoding(list(range(10, 10 + n)), [(i, i + 1) for i in range(n)]) for n in lengths]
    kept = [list(text.ids) for text in texts]
    while sum(map(len, kept)) > room:
        max(reversed(kept), key=len).pop()
    is_pair = len(texts) == 2

    example = lay_out_encodings(template, texts, room + template.overhead(is_pair))

    head = [*template.before, *kept[0], *(template.between if is_pair else template.after)]
    tail = [*kept[1], *template.after] if is_pair else []
    input_ids, token_type_ids = example.input_ids, example.token_type_ids
    assert input_ids == head + tail
    assert token_type_ids == [0] * len(head) + [template.second_type] * len(tail)
    assert example.offsets == [(id_ - 10, id_ - 9) if id_ >= 10 else (0, 0) for id_ in input_ids]
    assert example.dropped == sum(lengths) - sum(map(len, kept))
    assert [input_ids[place] for place in example.texts] == kept


@given(st.lists(st.integers(1, 32), max_size=60), st.integers(1, 8))
def test_packing_is_plain_first_fit_from_the_longest(sizes, slots):
    expected = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        for row in expected:
            if len(row) < slots and sum(sizes[member] for member in row) + sizes[index] <= 32:
                row.append(index)
                break
        else:
            expected.append([index])
    assert [row.members for row in rows.pack(sizes, lambda _: rows.Layout(32, slots))] == expected


@given(TEMPLATES, st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 5)), max_size=3))
def test_each_example_comes_out_of_its_row_as_it_went_in(template, lengths):
    examples = [lay_out(template, [10] * a, None if b is None else [11] * b) for a, b in lengths]
    batch = rows.arrays([examples], 2, rows.Layout(64, 3))

    def shares(name):
        return [share.tolist() for share in rows.unpack(batch[name][0], examples)]

    assert shares("input_ids") == [example.input_ids for example in examples]
    assert shares("token_type_ids") == [example.token_type_ids for example in examples]
    assert shares("position_ids") == [list(range(example.length)) for example in examples]
    assert np.count_nonzero(batch["example_ids"]) == sum(example.length for example in examples)
    for slot in range(len(examples)):
        own = np.flatnonzero(batch["example_ids"][0] == slot + 1)
        assert (own[0], own[-1]) == (batch["first_positions"][0, slot], batch["last_positions"][0, slot])
