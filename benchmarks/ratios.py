"""How the benchmarks of speed state a ratio."""

from collections.abc import Sequence

import numpy as np
import scipy.stats


def describe(by_round: Sequence[float] | np.ndarray) -> str:
    """Returns the geometric mean of the rounds' ratios, with its 95% interval."""
    logs = np.log(by_round)
    if len(logs) < 2:
        return f"{np.exp(logs.mean()):.2f}x, in one round"
    low, high = np.exp(scipy.stats.ttest_1samp(logs, 0).confidence_interval())
    return f"{np.exp(logs.mean()):.2f}x ({low:.2f} to {high:.2f}), in {len(logs)} rounds"
