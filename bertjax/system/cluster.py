"""Joins the other hosts of a run, if there are any, and turns the loss of one into the exit code for a retry.

JAX's runtime ends a process that has lost its peers, with no exception to catch. So on several hosts the work runs in
a child process, and its parent, the supervisor, chooses the exit code.
"""

import argparse
import glob
import importlib.util
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from bertjax.errors import EXIT_FAILED, EXIT_RETRY, Retry, UserError
from bertjax.system import cli, hosts

# The runtime ends a process that has lost its peers with exit code 1 or an abort, so a deliberate failure needs a
# code of its own between the child and its supervisor.
_FAILED_ON_PURPOSE = 70
# The runtime's errors are told apart by their words. These say that another host has gone, or cannot be reached yet.
_LOST_PEER = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED):|\bGloo\b|CoordinationService|[Cc]oordination service"
    r"|\b[Bb]arrier (has )?(failed|timed out)|heartbeat|halted unexpectedly"
    r"|remote process exited|nccl(Remote|System)Error|unhandled system error"
)
# These come with some of the same words, and would come again.
_LASTING = re.compile(
    "RESOURCE_EXHAUSTED|out of memory|already in use|Device or resource busy|No space left", re.IGNORECASE
)
_LOOPBACK = ("localhost:", "127.", "[::1]:")

USING_THE_GPU = (
    'In the checkout, run `pip install ".[cuda]"`, or `".[cuda12]"` if nvidia-smi shows a driver older than 580 or the '
    "card is older than a T4. Or set JAX_PLATFORMS=cpu to do without the GPU."
)

Environment = Mapping[str, str]
Settings = dict[str, Any]  # Arguments for `jax.distributed.initialize`.

log = logging.getLogger(__name__)


class NeverJoined(Retry):
    """The hosts did not all reach the coordinator in time."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Not needed on TPU VMs, GKE, Slurm or Open MPI.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address at which process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0")
    group.add_argument(
        "--peer-timeout", type=int, default=100, metavar="SECONDS", help="silence after which a host counts as lost"
    )
    group.add_argument(
        "--join-timeout", type=int, default=300, metavar="SECONDS", help="how long to wait for all hosts to start"
    )


def run(flags: argparse.Namespace, work: Callable[[], Any], trains: bool = True) -> None:
    """Calls `work` on this host. Nothing may have touched a JAX device or a bucket before: neither survives a fork.

    Work that `trains` is refused where it would leave this host's accelerator idle.
    """

    def start() -> None:
        if trains:
            require_accelerator()
        work()

    previous = signal.signal(signal.SIGTERM, _stop_now)
    try:
        require_libtpu()
        settings = _settings(flags, os.environ)
        if settings is None:
            start()
        else:
            _supervise(settings, start)
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_alone(work: Callable[[], Any]) -> None:
    """Calls `work` without joining any other host, whatever the scheduler's variables say."""
    previous = signal.signal(signal.SIGTERM, _stop_now)
    try:
        work()
    finally:
        signal.signal(signal.SIGTERM, previous)


def has_tpu() -> bool:
    return tpu_chips() > 0


def tpu_chips() -> int:
    """Counts the TPU chips on this host's PCI bus, whether or not JAX can use them."""
    from jax._src import hardware_utils

    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return chips


def has_nvidia_gpu() -> bool:
    from jax._src import hardware_utils

    return hardware_utils.has_visible_nvidia_gpu()


def require_libtpu() -> None:
    """Refuses a TPU VM without the TPU's driver, where JAX would find neither the chips nor the other hosts."""
    if not _uses_tpu(os.environ):
        return
    if importlib.util.find_spec("libtpu") is None and not os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")):
        raise UserError(
            'This machine has a TPU, but libtpu is not installed. In the checkout, run `pip install ".[tpu]"`; '
            "or set JAX_PLATFORMS=cpu to do without the TPU."
        )


def require_accelerator() -> None:
    """Starts JAX on this host's TPU or GPUs, if it has any, and says why if that fails. The hosts must have joined."""
    has_gpu = has_nvidia_gpu() and _visible_gpus(os.environ) > 0
    if not (has_gpu or has_tpu()):
        return
    import jax

    try:
        platform = jax.default_backend()
    except RuntimeError as error:
        if hosts.count() > 1 and is_lost_peer(error):
            raise
        raise UserError(f"JAX cannot start on this machine's accelerator: {error}") from error
    if has_gpu and platform == "cpu" and not jax.config.jax_platforms:  # type: ignore[attr-defined]
        raise UserError(f"This machine has an NVIDIA GPU, but JAX would train on its CPU. {USING_THE_GPU}")
    if jax.process_count() != hosts.count():
        raise UserError(
            f"This is one of {jax.process_count()} hosts, and they did not find each other. Start the command on each "
            "with --coordinator, --num-processes and --process-id. In Python, call jax.distributed.initialize() first."
        )


def is_lost_peer(error: Exception) -> bool:
    """Whether this is how the runtime reports that another host has gone, so that a new start may succeed."""
    if isinstance(error, TimeoutError):
        return True
    if isinstance(error, UserError) or not isinstance(error, RuntimeError | ValueError):  # JAX raises both.
        return False
    return bool(_LOST_PEER.search(str(error))) and not _LASTING.search(str(error))


def _settings(flags: argparse.Namespace, environment: Environment) -> Settings | None:
    """Returns how this host joins the others, or None if it works alone."""
    if flags.peer_timeout < 1 or flags.join_timeout < 1:
        raise UserError("--peer-timeout and --join-timeout must be 1 second or more.")
    timeouts = {"heartbeat_timeout_seconds": flags.peer_timeout, "initialization_timeout": flags.join_timeout}
    if (flags.coordinator, flags.num_processes, flags.process_id) != (None, None, None):
        return timeouts | _by_hand(flags)
    # Before Slurm, as in JAX: inside a Slurm job, mpirun starts its own helpers with srun.
    if int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        return timeouts | _under_mpirun(environment)
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        return timeouts | _under_srun(environment)
    if not _uses_tpu(environment) or _is_lone_tpu_host(environment):
        return None
    if _listed_tpu_hosts(environment) and not environment.get("TPU_WORKER_ID", "").isdecimal():
        raise UserError(
            "The environment lists this slice's hosts, but TPU_WORKER_ID does not say which of them this is. Set it; "
            "or, to use this host alone, set TPU_PROCESS_BOUNDS=1,1,1 and TPU_CHIPS_PER_PROCESS_BOUNDS."
        )
    return timeouts


def _by_hand(flags: argparse.Namespace) -> Settings:
    is_complete = None not in (flags.coordinator, flags.num_processes, flags.process_id)
    if not (is_complete and 0 <= flags.process_id < flags.num_processes and ":" in flags.coordinator):
        raise UserError("Give all of --coordinator HOST:PORT, --num-processes N and --process-id from 0 to N-1.")
    settings = {
        "coordinator_address": flags.coordinator,
        "num_processes": flags.num_processes,
        "process_id": flags.process_id,
        "cluster_detection_method": "deactivate",
    }
    if flags.coordinator.startswith(_LOOPBACK):  # JAX would listen on every interface.
        settings["coordinator_bind_address"] = flags.coordinator
    return settings


def _under_mpirun(environment: Environment) -> Settings:
    task = int(environment.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    settings = _share_gpus(environment, task, tasks=int(environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1)))
    if "OMPI_MCA_orte_hnp_uri" in environment:  # Where Open MPI 4 names its first host. Version 5 has to be asked.
        return settings
    if importlib.util.find_spec("mpi4py") is None:
        raise UserError("Under Open MPI 5, JAX finds the other hosts through mpi4py. Run `pip install mpi4py`.")
    return settings | {"cluster_detection_method": "mpi4py"}


def _under_srun(environment: Environment) -> Settings:
    gpus_of_host = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if "SLURM_GPUS_PER_TASK" in environment or _visible_gpus(environment) < gpus_of_host:
        return _share_gpus(environment, task=0, tasks=1)  # Slurm shows each task only its own.

    tasks_by_host: list[int] = []  # "2(x3),1" is 2, 2, 2, 1.
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        tasks_by_host += [int(tasks)] * int(repeats or 1)
    host = int(environment.get("SLURM_NODEID", 0))
    if host >= len(tasks_by_host):
        return {}
    return _share_gpus(environment, int(environment.get("SLURM_LOCALID", 0)), tasks_by_host[host])


def _share_gpus(environment: Environment, task: int, tasks: int) -> Settings:
    """Shares the GPUs in sight among a host's `tasks`. JAX would give each task one, and leave the others idle."""
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return {}
    if tasks == 1:
        return {"local_device_ids": []}  # JAX then hides none.
    gpus = _visible_gpus(environment)
    if gpus == 1:  # The scheduler has hidden the others.
        return {"local_device_ids": []}
    share, idle = divmod(gpus, tasks)
    if share == 0:
        return {}
    if idle and task == 0:
        log.warning("%d GPUs do not split over this host's %d tasks, so %d stay idle.", gpus, tasks, idle)
    return {"local_device_ids": list(range(task * share, (task + 1) * share))}


def _visible_gpus(environment: Environment) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return len([name for name in listed.split(",") if name not in ("", "-1")])


def _uses_tpu(environment: Environment) -> bool:
    return not environment.get("JAX_PLATFORMS", "").startswith(("cpu", "cuda", "gpu")) and has_tpu()


def _is_lone_tpu_host(environment: Environment) -> bool:
    """Whether this TPU host has no others to wait for.

    GKE and notebooks list the hosts in variables, read here in JAX's order. A TPU VM has a metadata server.
    """
    if "MEGASCALE_NUM_SLICES" in environment:
        return False
    if environment.get("TPU_PROCESS_BOUNDS", environment.get("TPU_HOST_BOUNDS")) == "1,1,1":
        return True  # libtpu then takes only this host's chips, even in a pod.
    if environment.get("TPU_PROCESS_ADDRESSES_PATH"):
        return False
    listed = _listed_tpu_hosts(environment)
    if listed is None:
        return "TPU_SKIP_MDS_QUERY" in environment
    return "," not in listed


def _listed_tpu_hosts(environment: Environment) -> str | None:
    return environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES"))


def _stop_now(*_: object) -> NoReturn:
    raise Retry("Stopped by SIGTERM.")


def _supervise(settings: Settings, work: Callable[[], Any]) -> None:
    """Runs `work` in a child process, passes signals on to it, and counts any end it did not choose as a retry."""
    parent_gone, parent_alive = os.pipe()
    joined_reader, joined_writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(parent_alive)
        threading.Thread(target=_exit_when_closed, args=(parent_gone,), daemon=True).start()
        _exit_after(lambda: _join_and_work(settings, work, on_joined=lambda: os.write(joined_writer, b"!")))

    signalled = threading.Event()

    def pass_on(*_: object) -> None:
        signalled.set()
        os.kill(child, signal.SIGTERM)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    _, status = os.waitpid(child, 0)
    for number, handler in previous.items():
        signal.signal(number, handler)
    os.write(joined_writer, b".")  # So that the read below returns even if the child wrote nothing.
    has_joined = os.read(joined_reader, 1) == b"!"
    for end in (parent_gone, parent_alive, joined_reader, joined_writer):
        os.close(end)

    code = os.waitstatus_to_exitcode(status)
    if code == 0:
        return
    if code == _FAILED_ON_PURPOSE:
        sys.exit(EXIT_FAILED)
    if not has_joined and not signalled.is_set():
        raise NeverJoined(f"Not all hosts joined within --join-timeout, {settings['initialization_timeout']} seconds.")
    if code == EXIT_RETRY:
        sys.exit(EXIT_RETRY)
    raise Retry(f"The trainer ended abruptly (code {code}), as it does when another host is lost.")


def _exit_when_closed(pipe: int) -> NoReturn:
    os.read(pipe, 1)
    os._exit(EXIT_RETRY)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """The child's whole life."""
    try:
        code = cli.run(lambda _: work())
    except BaseException:
        traceback.print_exc()
        code = EXIT_FAILED
    sys.stderr.flush()
    if code == EXIT_FAILED:
        hosts.linger()
        code = _FAILED_ON_PURPOSE
    os._exit(code)  # JAX's exit hook would wait for the peers.


def _join_and_work(settings: Settings, work: Callable[[], Any], on_joined: Callable[[], Any]) -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    try:
        _join(settings)
        on_joined()
        if jax.default_backend() == "cpu":  # CPU hosts hang in the collectives of a program loaded from the cache.
            jax.config.update("jax_enable_compilation_cache", False)
        if hosts.index() > 0:
            logging.getLogger("bertjax").setLevel(logging.WARNING)
        try:
            work()
        except Retry as stop:
            if stop.agreed:
                jax.distributed.shutdown()
            raise
        jax.distributed.shutdown()
    except Exception as error:
        if is_lost_peer(error):
            raise Retry(f"Lost contact with another host: {str(error).strip().rstrip('.')}.") from error
        raise


def _join(settings: Settings) -> None:
    import jax

    try:
        jax.distributed.initialize(**settings)
    except ValueError as error:
        # JAX has found no coordinator. On a TPU VM, that is because Google has given it no worker number.
        if "coordinator_address" not in str(error) or not _uses_tpu(os.environ):
            raise
        log.info("This TPU VM has no worker number, so it works alone.")
