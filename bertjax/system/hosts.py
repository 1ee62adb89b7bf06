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
PATIENT_SECONDS = 7 * 24 * 3600
_LINGER_MILLISECONDS = 10_000
_exchanges = itertools.count()


def index() -> int:
    """Returns this host's number at the coordinator. On a TPU pod it need not be `jax.process_index()`."""
    connection = _connection()
    return connection.process_id if connection else 0


def count() -> int:
    connection = _connection()
    return connection.num_processes if connection else 1


def each(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every host and returns all the results, which must be JSON. One host's error stops them all."""
    if count() == 1:
        return [work()]
    own_outcome = _outcome_of(work)
    outcomes = exchange(str(next(_exchanges)), own_outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise UserError(outcome["error"])
    for outcome in outcomes:
        if "outage" in outcome:
            raise Outage(outcome["outage"], agreed=True)
    return [outcome["result"] for outcome in outcomes]


def first(work: Callable[[], T]) -> T:
    """Runs `work` on host 0 while the others wait, and gives all of them its result."""
    results: list[Any] = each(lambda: work() if index() == 0 else None)
    return results[0]


def exchange(name: str, value: T, seconds: int = PATIENT_SECONDS) -> list[T]:
    """Returns every host's `value`, which must be JSON, in the order of `index`. A name serves once."""
    if count() == 1:
        return [value]
    client = _connection().client
    folder = f"bertjax/{name}"
    client.key_value_set(f"{folder}/{index():06}", json.dumps(value))
    client.wait_at_barrier(folder, 1000 * seconds)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


def linger() -> None:
    """Gives hosts that are about to fail alike a moment to do so. They would take an early exit for a lost peer."""
    if count() == 1:
        return
    with contextlib.suppress(RuntimeError):
        _connection().client.wait_at_barrier("bertjax/failing", _LINGER_MILLISECONDS)
    if index() == 0:  # The coordinator leaves last.
        time.sleep(1)


def _outcome_of(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except (UserError, OSError) as error:
        return {"error": describe(error)}
    except Outage as outage:
        return {"outage": str(outage)}


def _connection() -> Any:
    """JAX's connection to the coordinator, if it has one. Commands that never load JAX do not load it here."""
    public = sys.modules.get("jax.distributed")
    if public is None or not public.is_initialized():
        return None
    try:  # JAX has no public way to its coordinator.
        return sys.modules["jax._src.distributed"].global_state
    except (KeyError, AttributeError) as error:
        raise UserError(
            f"The hosts have joined, but bertjax cannot find their connection in JAX {sys.modules['jax'].__version__}. "
            "Install the release of JAX that requirements.lock names."
        ) from error
