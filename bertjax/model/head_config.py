"""A task's head: its output layer, and what sits between that and the encoder."""

import dataclasses

from bertjax.errors import UserError

POOLINGS = ("cls", "mean", "last")
# The paper's Table 7, as slices of the blocks' outputs. A model with fewer than four blocks gives all that it has.
SEVERAL_LAYERS = {"sum_last_four": slice(-4, None), "concat_last_four": slice(-4, None), "sum_all": slice(None)}
ONE_LAYER = {"last": -1, "second_to_last": -2, "embeddings": 0}


@dataclasses.dataclass(frozen=True)
class Output:
    """The part of a head that its task decides."""

    size: int | None  # The number of logits. None adds no layer at all, and gives the encoder's own vectors.
    pools: bool  # Whether there is one output for each example, or else one for each token.
    name: str = "classifier"  # Of the layer's parameters.
    has_dropout: bool = True


@dataclasses.dataclass(frozen=True)
class Head:
    """The `head.*` keys. The defaults are the paper's fine-tuning, and transformers'."""

    pooling: str = "cls"  # How an example becomes one vector, in a head that pools.
    features: str = "last"
    freeze_encoder: bool = False
    bilstm_layers: int = 0
    bilstm_size: int = 768  # Both directions together.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, allowed in (("pooling", POOLINGS), ("features", (*ONE_LAYER, *SEVERAL_LAYERS))):
            if getattr(self, name) not in allowed:
                raise UserError(f"head.{name}={getattr(self, name)!r} is not one of {', '.join(allowed)}.")
        if self.bilstm_size < 2 or self.bilstm_size % 2:
            raise UserError(f"head.bilstm_size={self.bilstm_size} must be even, as each direction gets half.")
        if self.dropout >= 1:
            raise UserError(f"head.dropout={self.dropout} must be below 1.")
