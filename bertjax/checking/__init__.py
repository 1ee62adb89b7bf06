"""What `check` does: runs the checks in order on every host, and has the hosts agree on each result.

A module is imported only when its checks run, so a missing package skips those alone.
"""

import argparse
import contextlib
import dataclasses
import importlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator

from bertjax.checking import results
from bertjax.checking.results import FAIL, PASS, SKIPPED, WARN, CheckContext, CheckRequest, CheckResult
from bertjax.errors import EXIT_FAILED, EXIT_RETRY, Retry, UserError
from bertjax.system import cluster, hosts

_HANG_MINUTES = 20  # For one check on several hosts, where a collective may wait for ever.
_SECONDS_AFTER_FAILURE = 300  # A host that has failed waits no longer: the others may be waiting for it elsewhere.
_NEVER_JOINED = (
    "Start the same command on every host at once, and let them reach the coordinator's port (8482 on a TPU slice). "
    "Unset any proxy variables."
)
_REINSTALL = (
    "Install bertjax again, with the extra that suits this machine (tpu, cuda or cuda12), or try another machine."
)
_FIX_STORAGE = "Choose a --workdir that all hosts share and that this account may write to."

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[CheckContext], CheckResult]
    advice: str  # What to do if it raises.
    needs: tuple[str, ...] = ()  # Earlier checks. It is skipped unless they passed or only warned.


def _config(context: CheckContext) -> CheckResult:
    if context.request.settings is None:
        return CheckResult(SKIPPED, context.request.why_no_settings)
    return _lazily("steps", "check_config")(context)


def _lazily(module: str, function: str) -> Callable[[CheckContext], CheckResult]:
    return lambda context: getattr(importlib.import_module(f"bertjax.checking.{module}"), function)(context)


def _workdir(context: CheckContext) -> CheckResult:
    if context.scratch is None:
        return CheckResult(SKIPPED, "No --workdir was given.")
    return _lazily("storage", "check_write")(context)


# Those that need no network come first.
CHECKS = (
    Check("devices", _lazily("devices", "check_devices"), f"Stop any other program on the devices. {_REINSTALL}"),
    Check("hosts", _lazily("devices", "check_hosts"), _NEVER_JOINED, ("devices",)),
    Check("collective", _lazily("devices", "check_collective"), _REINSTALL, ("hosts",)),
    Check("tpu_kernel", _lazily("devices", "check_tpu_kernel"), _REINSTALL, ("devices",)),
    Check("gpu_kernel", _lazily("devices", "check_gpu_kernel"), _REINSTALL, ("devices",)),
    Check("against_cpu", _lazily("against_cpu", "check_against_cpu"), _REINSTALL, ("collective",)),
    Check("workdir", _workdir, _FIX_STORAGE),
    Check("checkpoint", _lazily("storage", "check_checkpoint"), _FIX_STORAGE, ("workdir", "collective")),
    Check("config", _config, "`train` would refuse this config here. Do as the printed cause says.", ("devices",)),
    Check("disk", _lazily("storage", "check_room"), _FIX_STORAGE, ("workdir",)),
    Check(
        "step",
        _lazily("steps", "check_step"),
        "The config's step does not run. If memory ran out, raise --config.accumulation or set --config.remat=True.",
        ("config", "collective"),
    ),
    Check(
        "input",
        _lazily("input_speed", "check_input"),
        "The corpus gives no batches. Check data.corpus, and that this account may read it.",
        ("config", "workdir"),
    ),
)


def check(request: CheckRequest, cluster_flags: argparse.Namespace) -> None:
    """Raises `UserError` if a check fails, and `Retry` if the checks were cut short by something that passes."""
    if request.output:
        results.check_writable(request.output)
    with tempfile.TemporaryFile(buffering=0) as file, results.reserve_scratch(request.workdir) as folder:
        journal = results.Journal(file)
        try:
            interruption = _run_on_all_hosts(CheckContext(request, journal, folder), cluster_flags)
        finally:
            if request.output:
                results.write(request.output, journal)
        failed = [name for name, finding in journal.findings().items() if finding.status == FAIL]
    if failed:
        raise UserError(f"Failed: {', '.join(failed)}. The lines above say why, and what to do.")
    if interruption:
        raise interruption
    log.info("No check failed.")


def _run_on_all_hosts(context: CheckContext, cluster_flags: argparse.Namespace) -> Retry | None:
    """Records why the checks ended early, if they did. Returns that reason if it is one that passes."""
    journal = context.journal

    def conclude(name: str, finding: CheckResult) -> None:
        earlier = journal.findings().get(name)
        if earlier and earlier.status == FAIL:  # This host's own failure is the cause of whatever followed.
            finding = earlier
        journal.record(name, finding)
        results.show(name, finding)

    try:
        cluster.run(cluster_flags, lambda: _run_checks(context), trains=False)  # `devices` says the same.
        return None
    except cluster.NeverJoined as error:
        conclude("hosts", CheckResult(FAIL, f"{error} {_NEVER_JOINED}"))
        return None
    except UserError as error:
        conclude(journal.last_begun(), results.from_error(error, "JAX cannot start. Do as the printed cause says."))
        return None
    except SystemExit as ending:  # The supervisor's, once the child has logged its reason.
        if ending.code == EXIT_FAILED:
            conclude(journal.last_begun(), CheckResult(FAIL, f"JAX stopped with the error printed above. {_REINSTALL}"))
            return None
        interruption = Retry("The checks were cut short.")
    except Retry as error:
        interruption = error
    conclude(journal.last_begun(), CheckResult(SKIPPED, "It was cut short by a signal, an outage or a lost host."))
    return interruption


def _run_checks(context: CheckContext) -> None:
    for one in CHECKS:
        context.journal.begin(one.name)
        with _watching_for_a_hang(one.name):
            own = _attempt(one, context)
            context.journal.record(one.name, own)  # It stands if the other hosts never answer.
            seconds = _SECONDS_AFTER_FAILURE if own.status == FAIL else hosts.PATIENT_SECONDS
            by_host = hosts.exchange(f"check/{one.name}", own._asdict(), seconds)
        agreed = results.worst_of_hosts([CheckResult(**fields) for fields in by_host])
        context.journal.record(one.name, agreed)
        results.show(one.name, agreed)


def _attempt(one: Check, context: CheckContext) -> CheckResult:
    earlier = context.journal.findings()
    for name in one.needs:
        if earlier[name].status == SKIPPED:
            return earlier[name]
        if earlier[name].status not in (PASS, WARN):
            return CheckResult(SKIPPED, f"The {name} check failed.")
    try:
        return one.run(context)
    except ModuleNotFoundError as error:
        return results.missing_package(error)
    except Exception as error:  # Finding out what goes wrong is the point, so nothing may end the other checks.
        if hosts.count() > 1 and cluster.is_lost_peer(error):
            raise
        return results.from_error(error, one.advice)


@contextlib.contextmanager
def _watching_for_a_hang(name: str) -> Iterator[None]:
    def give_up() -> None:
        log.error("The %s check has taken %d minutes; a host seems to hang. Exiting for a retry.", name, _HANG_MINUTES)
        os._exit(EXIT_RETRY)

    timer = threading.Timer(60 * _HANG_MINUTES, give_up)
    if hosts.count() > 1:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
