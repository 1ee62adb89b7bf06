"""Which hosts and devices a process joins, against made-up environments. Nothing here opens a connection."""

import argparse
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import distributed

from bertjax.errors import Retry, UserError
from bertjax.system import cluster, hosts

EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.fixture
def flags():
    parser = argparse.ArgumentParser()
    cluster.add_flags(parser)
    return parser.parse_args([])


def pretend_installed(monkeypatch, **packages):
    find_spec = importlib.util.find_spec

    def find(name, *rest):
        if name in packages:
            return object() if packages[name] else None
        return find_spec(name, *rest)

    monkeypatch.setattr(importlib.util, "find_spec", find)


@pytest.mark.parametrize(
    "environment, tpu, joins",
    [
        ({}, False, False),
        ({"SLURM_NTASKS": "4"}, False, False),  # A batch script, outside srun.
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NODELIST": "a[1-4]"}, False, True),
        ({}, True, True),
        ({"JAX_PLATFORMS": "cpu"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}, True, True),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, True, False),  # One host of a pod, on its own.
        ({"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_WORKER_HOSTNAMES": "a,b"}, True, False),
        ({"TPU_PROCESS_BOUNDS": "1,1,2"}, True, True),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2", "TPU_WORKER_ID": "0"}, True, True),
    ],
)
def test_other_hosts_are_sought_only_where_there_may_be_some(monkeypatch, flags, environment, tpu, joins):
    monkeypatch.setattr(cluster, "has_tpu", lambda: tpu)
    assert (cluster._settings(flags, environment) is not None) == joins


@pytest.mark.parametrize(
    "environment, joins",
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, False),  # Kaggle.
        ({"TPU_PROCESS_ADDRESSES": "localhost:8476", "TPU_WORKER_HOSTNAMES": "a,b"}, False),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_WORKER_ID": "0"}, True),
    ],
)
def test_a_lone_notebook_host_never_waits_for_peers(monkeypatch, flags, environment, joins):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    assert (cluster._settings(flags, environment) is not None) == joins


def test_a_tpu_vm_without_libtpu_is_told_in_one_line_what_to_run(monkeypatch, flags):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    monkeypatch.setattr(cluster, "_supervise", supervise := mock.Mock())
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    pretend_installed(monkeypatch, libtpu=False)
    with pytest.raises(UserError, match=r'^[^\n]*pip install "\.\[tpu\]"[^\n]*$'):
        cluster.run(flags, mock.Mock())

    pretend_installed(monkeypatch, libtpu=True)
    cluster.run(flags, mock.Mock())
    supervise.assert_called_once()


def test_a_tpu_vm_without_libtpu_can_follow_the_advice_to_use_its_cpu(monkeypatch, flags):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pretend_installed(monkeypatch, libtpu=False)
    cluster.run(flags, work := mock.Mock())
    work.assert_called_once()


def srun(tasks_per_node, task, **more):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "16", "SLURM_PROCID": "9"}
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURM_NODEID": "1", "SLURM_LOCALID": str(task)}
    return job | place | EIGHT_GPUS | more


def mpirun(tasks, task):
    job = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "16"}
    place = {"RANK": "9", "LOCAL_SIZE": str(tasks), "LOCAL_RANK": str(task)}
    return job | {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()} | EIGHT_GPUS


@pytest.mark.parametrize(
    "environment, gpus",
    [
        (srun("1(x16)", 0), "all"),
        (srun("8(x2)", 3), "3"),
        (srun("4,2(x6)", 1), "4,5,6,7"),
        (srun("2(x8)", 1, CUDA_VISIBLE_DEVICES="0,1,2,3", SLURM_GPUS_PER_TASK="4"), "all"),
        (srun("8(x2)", 3, CUDA_VISIBLE_DEVICES="3"), "all"),
        (srun("1(x16)", 0, JAX_LOCAL_DEVICE_IDS="2,3"), "2,3"),
        (mpirun(1, 0), "all"),
        (mpirun(4, 1), "2,3"),
    ],
)
def test_all_the_gpus_of_a_job_are_used(monkeypatch, flags, environment, gpus):
    """JAX's own detection runs, with a stand-in for its connection."""
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.config, "update", options.__setitem__)
    distributed.State().initialize(**cluster._settings(flags, environment))
    assert options["jax_cuda_visible_devices"] == gpus


def test_open_mpi_5_asks_for_mpi4py(monkeypatch, flags):
    environment = mpirun(1, 0)
    del environment["OMPI_MCA_orte_hnp_uri"]
    pretend_installed(monkeypatch, mpi4py=False)
    with pytest.raises(UserError, match="pip install mpi4py"):
        cluster._settings(flags, environment)
    pretend_installed(monkeypatch, mpi4py=True)
    assert cluster._settings(flags, environment)["cluster_detection_method"] == "mpi4py"


def test_a_listed_host_without_its_number_is_told_so(monkeypatch, flags):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    with pytest.raises(UserError, match="TPU_WORKER_ID"):
        cluster._settings(flags, {"TPU_WORKER_HOSTNAMES": "a,b"})


@pytest.fixture
def child(monkeypatch):
    """Does what the supervisor's child does, in this process, whose options it leaves as they are."""
    jax.devices()
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return lambda work: cluster._join_and_work({}, work, on_joined=mock.Mock())


def test_a_tpu_vm_in_which_jax_finds_no_cluster_works_alone(monkeypatch, child):
    monkeypatch.setattr(cluster, "_uses_tpu", lambda environment: True)
    monkeypatch.setattr(distributed.clusters.ClusterEnv, "_cluster_types", [])
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
    child(work := mock.Mock())
    work.assert_called_once()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process with pid 7."),
        RuntimeError("INTERNAL: NCCL operation ncclGroupEnd() failed: unhandled cuda error. Failure 'out of memory'"),
        RuntimeError("INTERNAL: NCCL operation ncclCommInitRank() failed: invalid usage. Duplicate GPU detected"),
        RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.\n1. op_name=optimization_barrier"),
        RuntimeError("INVALID_ARGUMENT: optimization_barrier has operands of other shapes"),
        KeyError("heartbeat"),
        ValueError("could not convert string to float: 'cancelled'"),
    ],
)
def test_an_error_that_would_come_again_is_not_retried(child, error):
    with pytest.raises(type(error)):
        child(mock.Mock(side_effect=error))


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer"),
        RuntimeError("INTERNAL: NCCL operation ncclAllReduce() failed: remote process exited or there was a network"),
        RuntimeError("DEADLINE_EXCEEDED: Barrier timed out."),
        RuntimeError("INTERNAL: Barrier failed because: a task stopped sending heartbeats"),
        RuntimeError("FAILED_PRECONDITION: The program continuator has halted unexpectedly."),
        TimeoutError("Timed out."),
    ],
)
def test_a_lost_peer_is_retried_with_its_whole_error(child, error):
    details = "Details. " * 100 + "\nThe last line"
    with pytest.raises(Retry, match="The last line"):
        child(mock.Mock(side_effect=type(error)(f"{error} {details}")))


@pytest.mark.slow
def test_a_command_shows_the_errors_of_xla_and_not_tensorflows_search_for_a_gpu():
    program = """
import os
from bertjax.system import cli, runtime
cli.run(lambda _: print(list(runtime.tensorflow().data.Dataset.range(0)), os.environ["TF_CPP_MIN_LOG_LEVEL"]))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[] 2\n", "")


@pytest.fixture
def idle_gpu(monkeypatch):
    """A machine with a GPU, on which JAX has fallen back to the CPU."""
    jax.devices()
    monkeypatch.setattr(cluster, "has_nvidia_gpu", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    jax.config.update("jax_platforms", "")
    yield
    jax.config.update("jax_platforms", "cpu")


def test_a_gpu_that_jax_does_not_use_is_refused_unless_the_user_chose_the_cpu(monkeypatch, flags, idle_gpu):
    with pytest.raises(UserError, match=r"\[cuda12\].*JAX_PLATFORMS=cpu"):
        cluster.run(flags, work := mock.Mock())
    with monkeypatch.context() as changed:
        changed.setenv("CUDA_VISIBLE_DEVICES", "-1")
        cluster.run(flags, work)
    jax.config.update("jax_platforms", "cpu")
    cluster.run(flags, work)
    assert work.call_count == 2


def test_an_accelerator_that_does_not_start_is_a_message(monkeypatch, flags, idle_gpu):
    monkeypatch.setattr(jax, "default_backend", mock.Mock(side_effect=RuntimeError("ABORTED: It is already in use.")))
    with pytest.raises(UserError, match="already in use"):
        cluster.run(flags, mock.Mock())


def test_hosts_that_have_joined_never_count_themselves_alone(monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.delitem(sys.modules, "jax._src.distributed")
    with pytest.raises(UserError, match="requirements.lock"):
        hosts.count()
