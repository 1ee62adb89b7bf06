"""Where the phases of a pre-training run end."""

import itertools
from collections.abc import Sequence


def stops(shares: Sequence[float], steps: int) -> list[int]:
    """The number of steps done at the end of each phase. Every phase gets at least one."""
    totals = list(itertools.accumulate(shares))
    found: list[int] = []
    for index, total in enumerate(totals):
        earliest = found[-1] + 1 if found else 1
        latest = steps - (len(shares) - 1 - index)
        found.append(min(max(round(steps * total / totals[-1]), earliest), latest))
    return found
