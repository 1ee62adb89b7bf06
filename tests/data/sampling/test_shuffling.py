import numpy as np
import pytest

from bertjax.data.sampling.order import permutation, random_bits, shuffled


@pytest.mark.parametrize("size", [1, 2, 3, 100, 4097])
def test_each_epoch_is_a_new_permutation(size):
    first, second = ([shuffled(epoch * size + index, size, [7]) for index in range(size)] for epoch in (0, 10**9))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 100 or np.mean(np.equal(first, second)) < 0.1


def test_a_permutation_has_every_number_and_depends_on_its_seed():
    first, second = permutation(1000, [0]), permutation(1000, [1])
    assert sorted(first) == sorted(second) == list(range(1000))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1 and abs(np.corrcoef(first, range(1000))[0, 1]) < 0.1


def test_each_random_bit_is_fair():
    bits = np.unpackbits(random_bits(np.arange(10_000), [3, "masks"]).view(np.uint8)).reshape(-1, 64)
    assert bits.mean(axis=0) == pytest.approx(0.5, abs=0.02)
