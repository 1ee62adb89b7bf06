"""The values of the config key `objective`."""

from bertjax.errors import UserError
from bertjax.objectives.base import Objective
from bertjax.objectives.masked_lm import MaskedLM

OBJECTIVES: dict[str, type[Objective]] = {
    "masked_lm": MaskedLM,
}


def named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise UserError(f"objective={name!r} is not one of {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[name]
