"""What a run with twice the steps would probably reach, from its held-out losses so far.

It is a range. At the hopeful end, the loss falls again by as much as in the run's second half, which holds while a
model is young. The cautious end follows Tissue et al. (2024): a loss falls with the sum of the rates so far, and
also as the rate itself falls. A run twice as long has twice that sum and ends at the same rate. So the two are fitted
apart, and only the first is carried on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

_POWER = 0.3  # The part of the loss that more steps remove goes with the sum of the rates to minus this power.
_FEWEST_SCORES = 4
_START = 0.25  # Scores from before this share of the steps follow another law.


def at_twice_the_steps(lines: Sequence[dict[str, Any]], metric: str) -> tuple[float, float] | None:
    """Returns a range for the last held-out `metric` of such a run, or None if there are too few scores.

    `lines` are those of metrics.jsonl.
    """
    scored = [line for line in lines if line["split"] == "eval" and line.get(metric) is not None]
    trained = [line for line in lines if line["split"] == "train"]
    if not (scored and trained):
        return None
    last = scored[-1]
    later = [line for line in scored if line["step"] >= _START * last["step"]]
    phases = sorted({line["phase"] for line in later})
    if len(later) < _FEWEST_SCORES:
        return None

    logged_steps, logged_rates = np.array([(line["step"], line["learning_rate"]) for line in trained]).T
    logged_sums = scipy.integrate.cumulative_trapezoid(logged_rates, logged_steps, initial=0) + logged_rates[0]
    steps = [line["step"] for line in later]
    rates, sums = np.interp(steps, logged_steps, logged_rates), np.interp(steps, logged_steps, logged_sums)
    if not sums.all():
        return None
    removable = (sums / sums[-1]) ** -_POWER
    # A phase with longer rows shifts the loss at once, and would do so in the longer run too.
    levels = [[line["phase"] == phase for line in later] for phase in phases]
    terms = np.column_stack([removable, rates / logged_rates.max(), *levels])
    if len(later) <= terms.shape[1]:
        return None
    least = [0, 0, *[-np.inf] * len(phases)]
    fitted = scipy.optimize.lsq_linear(terms, [line[metric] for line in later], bounds=(least, np.inf)).x
    cautious_gain = min(fitted[0], last[metric]) * (1 - 2**-_POWER)
    hopeful_gain = np.interp(last["step"] / 2, steps, [line[metric] for line in later]) - last[metric]
    low, high = sorted(max(float(last[metric] - gain), 0.0) for gain in (hopeful_gain, cautious_gain))
    return low, high
