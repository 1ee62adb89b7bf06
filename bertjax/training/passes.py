"""What a step costs, as the passes that it makes through one or more encoders. `plan`, memory and MFU count these."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.model.config import ModelConfig


class Workload(NamedTuple):
    """How much there is in a batch, without its padding."""

    tokens: float
    token_pairs: float  # The sum of each example's length squared, which is what attention costs.
    predictions: float  # Positions at which the whole vocabulary is scored.


@dataclasses.dataclass(frozen=True)
class Pass:
    model: ModelConfig
    backward: bool = True  # False for a model that only runs forward, such as a teacher.
    scores_vocabulary: bool = True

    def flops(self, workload: Workload) -> float:
        predictions = workload.predictions if self.scores_vocabulary else 0
        both_ways = self.model.training_flops(workload.tokens, workload.token_pairs, predictions)
        return both_ways if self.backward else both_ways / 3


def flops(passes: Sequence[Pass], workload: Workload) -> float:
    return sum(one.flops(workload) for one in passes)
