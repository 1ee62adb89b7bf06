"""An endless shuffled order that can be entered anywhere, and needs no memory."""

import hashlib
from collections.abc import Sequence


def shuffled(position: int, size: int, seed: Sequence[int]) -> int:
    """The item at `position` of an endless order that visits `size` items once each epoch, differently each time."""
    epoch, index = divmod(position, size)
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask, key = (1 << half) - 1, repr([*seed, epoch])
    while True:  # A Feistel network permutes a range up to four times too large; step on until it lands inside.
        left, right = index >> half, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << half | right
        if index < size:
            return index
