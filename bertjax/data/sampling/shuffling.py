"""An endless shuffled order that can be entered anywhere, and needs no memory."""

import hashlib
from collections.abc import Sequence

_ROUNDS = 4


def shuffled(position: int, size: int, seed: Sequence[int]) -> int:
    """The item at `position` of an endless order that visits `size` items once each epoch, differently each time."""
    epoch, index = divmod(position, size)
    key = repr([*seed, epoch])
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:  # The range that is permuted is up to four times too large, so step on until the index lands inside.
        index = _permuted(index, half_bits, key)
        if index < size:
            return index


def _permuted(index: int, half_bits: int, key: str) -> int:
    """A Feistel network: for each key, a permutation of the numbers that have twice `half_bits` bits."""
    low_bits = (1 << half_bits) - 1
    left, right = index >> half_bits, index & low_bits
    for turn in range(_ROUNDS):
        digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
        noise = int.from_bytes(digest, "little") & low_bits
        left, right = right, left ^ noise
    return left << half_bits | right
