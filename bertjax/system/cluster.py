"""Joins the other hosts of a run, if there are any, and turns the loss of one into the exit code for a retry."""

import argparse
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from bertjax.errors import EXIT_FAILED, EXIT_RETRY, Retry, UserError
from bertjax.system import cli, hosts

# The runtime ends a process that has lost its peers with exit code 1 or an abort, so a deliberate failure needs a
# code of its own between the trainer and its supervisor.
_FAILED_ON_PURPOSE = 70
_LOST_PEER = re.compile(
    "gloo|nccl|barrier|coordination|heartbeat|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|halted", re.IGNORECASE
)

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Not needed on TPU VMs, GKE, Slurm or Open MPI.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address at which process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
    group.add_argument(
        "--peer-timeout", type=int, default=100, metavar="SECONDS", help="silence after which a host counts as lost"
    )


def run(flags: argparse.Namespace, work: Callable[[], Any]) -> None:
    """Calls `work` on this host. Nothing may have touched a JAX device before."""
    previous = signal.signal(signal.SIGTERM, _stop_now)
    try:
        settings = _settings(flags, os.environ)
        if settings is None:
            work()
        else:
            _supervise(lambda: _join_and_work(settings, work))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _settings(flags: argparse.Namespace, environment: Any) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None on a lone host."""
    settings: dict[str, Any] = {"heartbeat_timeout_seconds": flags.peer_timeout}
    by_hand = (flags.coordinator, flags.num_processes, flags.process_id)
    if by_hand != (None, None, None):
        if None in by_hand or not 0 <= flags.process_id < flags.num_processes or ":" not in flags.coordinator:
            raise UserError("Give all of --coordinator HOST:PORT, --num-processes N and --process-id from 0 to N-1.")
        if flags.coordinator.startswith(("localhost:", "127.", "[::1]:")):  # JAX would listen on every interface.
            settings["coordinator_bind_address"] = flags.coordinator
        names = ("coordinator_address", "num_processes", "process_id")
        return settings | dict(zip(names, by_hand, strict=True)) | {"cluster_detection_method": "deactivate"}
    under_srun = "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1
    if under_srun or int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return settings
    if environment.get("JAX_PLATFORMS", "").startswith(("cpu", "cuda")) or not has_tpu():
        return None
    # GKE and notebooks list the workers here. On a TPU VM it is unset, and JAX asks the metadata server.
    alone = "," not in environment.get("TPU_WORKER_HOSTNAMES", ",") and "MEGASCALE_NUM_SLICES" not in environment
    return None if alone else settings


def has_tpu() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def _stop_now(*_: object) -> NoReturn:
    raise Retry("Stopped by SIGTERM.")


def _join_and_work(settings: dict[str, Any], work: Callable[[], Any]) -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    try:
        jax.distributed.initialize(**settings)
        if jax.default_backend() == "cpu":  # CPU hosts hang in the collectives of a program loaded from the cache.
            jax.config.update("jax_enable_compilation_cache", False)
        if hosts.index():
            logging.getLogger("bertjax").setLevel(logging.WARNING)
        try:
            work()
        except Retry as stop:
            if stop.agreed:
                jax.distributed.shutdown()
            raise
        jax.distributed.shutdown()
    except (UserError, Retry):
        raise
    except Exception as error:
        if isinstance(error, TimeoutError) or _LOST_PEER.search(str(error)):
            raise Retry(f"Lost contact with another host ({str(error).splitlines()[0][:300]}).") from error
        raise


def _supervise(work: Callable[[], None]) -> None:
    """Runs `work` in a child process, passes signals on to it, and counts any end it did not choose as a retry."""
    parent_gone, parent_alive = os.pipe()
    if (child := os.fork()) == 0:
        os.close(parent_alive)
        threading.Thread(target=lambda: os.read(parent_gone, 1) or os._exit(EXIT_RETRY), daemon=True).start()
        try:
            code = cli.run(lambda _: work())
        except BaseException:
            traceback.print_exc()
            code = EXIT_FAILED
        sys.stderr.flush()
        if code == EXIT_FAILED:
            hosts.linger()
        os._exit(_FAILED_ON_PURPOSE if code == EXIT_FAILED else code)  # JAX's exit hook would wait for the peers.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code in (_FAILED_ON_PURPOSE, EXIT_RETRY):
        sys.exit(EXIT_RETRY if code == EXIT_RETRY else EXIT_FAILED)
    if code:
        raise Retry(f"The trainer ended abruptly (code {code}), as it does when another host is lost.")
