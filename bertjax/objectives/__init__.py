"""What pre-training can minimise: the values of the config key `objective`."""

from bertjax.errors import UserError
from bertjax.objectives.base import Objective
from bertjax.objectives.distillation import Distillation
from bertjax.objectives.masked_lm import MaskedLM
from bertjax.objectives.replaced_tokens import ReplacedTokens

OBJECTIVES: dict[str, type[Objective]] = {ours.name: ours for ours in (MaskedLM, ReplacedTokens, Distillation)}


_OURS = tuple(OBJECTIVES)


def register(objective: type[Objective]) -> None:
    """Adds a user's objective, or replaces an earlier one of the same name."""
    name = getattr(objective, "name", "")
    if not name or name in _OURS:
        raise UserError(
            f'{objective.__name__} needs a name of its own, as in name = "mine". bertjax has {", ".join(_OURS)}.'
        )
    OBJECTIVES[name] = objective


def named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise UserError(f"objective={name!r} is not one of {', '.join(OBJECTIVES)}.")
    return OBJECTIVES[name]
