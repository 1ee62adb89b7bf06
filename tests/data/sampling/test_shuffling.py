import numpy as np
import pytest

from bertjax.data.sampling.shuffling import shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 100, 4097])
def test_each_epoch_is_a_new_permutation(size):
    first, second = ([shuffled(epoch * size + index, size, [7]) for index in range(size)] for epoch in (0, 10**9))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 100 or np.mean(np.equal(first, second)) < 0.1
