"""Which hosts and devices a process joins, against made-up environments. Nothing here opens a connection."""

import argparse
import importlib.util
from unittest import mock

import pytest
from jax._src import distributed

from bertjax.errors import UserError
from bertjax.system import cluster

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
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, True),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, True),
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
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, True),
    ],
)
def test_a_lone_notebook_host_never_waits_for_peers(monkeypatch, flags, environment, joins):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    assert (cluster._settings(flags, environment) is not None) == joins


def test_a_tpu_vm_without_libtpu_is_told_in_one_line_what_to_run(monkeypatch, flags):
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    monkeypatch.setattr(cluster, "_supervise", supervise := mock.Mock())
    monkeypatch.setenv("JAX_PLATFORMS", "")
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
