"""Agreement between the hosts of a run, through the coordinator. On a single host these are plain calls."""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from bertjax.errors import Outage, UserError, describe

T = TypeVar("T")

# A peer may be tokenising for hours. A dead one is noticed by its missing heartbeat, not by this.
_WAIT_MILLISECONDS = 7 * 24 * 3600 * 1000
_LINGER_MILLISECONDS = 10_000
_exchanges = itertools.count()


def index() -> int:
    return _state().process_id if _state() else 0


def count() -> int:
    return _state().num_processes if _state() else 1


def each(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every host and returns all the results, which must be JSON. One host's error stops them all."""
    if count() == 1:
        return [work()]
    try:
        outcome: dict[str, Any] = {"result": work()}
    except (UserError, OSError) as error:
        outcome = {"error": describe(error)}
    except Outage as outage:
        outcome = {"outage": str(outage)}
    client, name = _state().client, f"bertjax/{next(_exchanges)}"
    client.key_value_set(f"{name}/{index():06}", json.dumps(outcome))
    client.wait_at_barrier(name, _WAIT_MILLISECONDS)
    outcomes = [json.loads(value) for _, value in sorted(client.key_value_dir_get(name))]
    for outcome in outcomes:
        if "error" in outcome:
            raise UserError(outcome["error"])
    for outcome in outcomes:
        if "outage" in outcome:
            raise Outage(outcome["outage"], agreed=True)
    return [outcome["result"] for outcome in outcomes]


def first(work: Callable[[], T]) -> T:
    """Runs `work` on host 0 while the others wait, and gives all of them its result."""
    return each(lambda: work() if index() == 0 else None)[0]  # type: ignore[return-value]


def linger() -> None:
    """Gives hosts that are about to fail alike a moment to do so. They would take an early exit for a lost peer."""
    if count() > 1:
        with contextlib.suppress(RuntimeError):
            _state().client.wait_at_barrier("bertjax/failing", _LINGER_MILLISECONDS)
        if index() == 0:  # The coordinator leaves last.
            time.sleep(1)


def _state() -> Any:
    """JAX's connection to the coordinator, if it has one. Commands that never load JAX do not load it here."""
    distributed = sys.modules.get("jax._src.distributed")
    return distributed.global_state if distributed and distributed.global_state.client else None
