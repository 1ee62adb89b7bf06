"""Checks that all devices are found, the hosts are alike, and collectives and attention kernels give right answers."""

import functools
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.checking import results
from bertjax.checking.results import FAIL, PASS, SKIPPED, WARN, CheckContext, CheckResult
from bertjax.model import axes
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import cluster, hardware, hosts, runtime
from bertjax.training import sharding
from bertjax.training.autotune import TOLERANCE, AttentionShape, AttentionTrial

_MATRIX_SIZE = 128
_VALUES_PER_DEVICE = 1 << 16
_BASE = ModelConfig()
_BASE_SHAPES = [AttentionShape(rows=4, length=length, heads=_BASE.num_attention_heads) for length in (128, 512)]
# Pallas's interpreter is slow.
_TINY = ModelConfig(hidden_size=32, num_attention_heads=2)
_TINY_SHAPES = [AttentionShape(rows=1, length=12, heads=2)]


def whole_mesh() -> Mesh:
    return sharding.make_mesh({"data": jax.device_count(), "fsdp": 1, "model": 1})


def check_devices(context: CheckContext) -> CheckResult:
    local = jax.local_devices()
    platform, kind = local[0].platform, local[0].device_kind
    context.journal.record_devices(
        {"platform": platform, "device_kind": kind, "devices": jax.device_count(), "hosts": hosts.count()}
    )
    found = f"{jax.device_count()} x {kind}, {len(local)} on this host."

    if platform == "cpu" and not os.environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        if cluster.has_tpu():
            advice = 'Run `pip install ".[tpu]"`, or set JAX_PLATFORMS=cpu to do without it.'
            return CheckResult(FAIL, f"This host has a TPU that JAX does not find. {advice}")
        if cluster.has_nvidia_gpu():
            return CheckResult(FAIL, f"This host has a GPU that JAX does not find. {cluster.USING_THE_GPU}")
    for device in local:
        ones = jax.device_put(np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32), device)
        if not np.all(np.asarray(ones @ ones) == _MATRIX_SIZE):
            return CheckResult(FAIL, f"Device {device.id} multiplies matrices wrongly. Use another machine.")
    if platform == "tpu" and len(local) < cluster.tpu_chips():
        return CheckResult(
            WARN, f"{found} It has {cluster.tpu_chips()} chips. Unset TPU_VISIBLE_CHIPS to use them all."
        )
    return CheckResult(PASS, found)


def check_hosts(context: CheckContext) -> CheckResult:
    if jax.process_count() != hosts.count():
        return CheckResult(
            FAIL,
            f"The devices belong to {jax.process_count()} processes, but {hosts.count()} joined. "
            "Start the same command on every host, with --coordinator, --num-processes and --process-id.",
        )
    properties: dict[str, Sequence[object]] = {
        "devices": hosts.each(lambda: [device.device_kind for device in jax.local_devices()]),
        "versions of libraries": hosts.each(runtime.installed_versions),
    }
    for name, by_host in properties.items():
        unlike = [str(host) for host, value in enumerate(by_host) if value != by_host[0]]
        if unlike:
            return CheckResult(WARN, f"Host {', '.join(unlike)} has other {name} than host 0. Set all hosts up alike.")
    if hosts.count() == 1:
        return CheckResult(PASS, "One host, with no others to reach.")
    return CheckResult(PASS, f"{hosts.count()} hosts reach one another, and have the same devices and libraries.")


def check_collective(context: CheckContext) -> CheckResult:
    advice = "Check the links and firewalls between the hosts, or use other machines."
    mesh = whole_mesh()
    values = np.random.default_rng(0).integers(1, 1000, (mesh.size, _VALUES_PER_DEVICE), np.int32)
    add_rows = jax.jit(lambda rows: jnp.sum(rows, axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    try:
        total = add_rows(sharding.put_whole(values, sharding.batch_sharding(mesh)))
        copies = [np.asarray(shard.data) for shard in total.addressable_shards]
    except jax.errors.JaxRuntimeError as error:  # In any later check this would count as a host that was lost.
        return results.from_error(error, f"The devices cannot exchange data. {advice}")
    if not all(np.array_equal(copy, values.sum(axis=0)) for copy in copies):
        return CheckResult(FAIL, f"A sum over {mesh.size} device(s) came out wrong. {advice}")
    return CheckResult(PASS, f"A sum over {mesh.size} device(s) is right.")


def check_kernel(kernel: str, context: CheckContext) -> CheckResult:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        model, shapes, where = _TINY, _TINY_SHAPES, "in Pallas's interpreter, on a tiny shape"
    elif device.platform == kernel:
        model, shapes, where = _BASE, _BASE_SHAPES, "on BERT-Base's shape, at lengths 128 and 512"
    else:
        return CheckResult(SKIPPED, f"It does not run on a {device.device_kind}.")

    dtype = Execution.on(device.platform, hardware.precision_on(device.platform)).dtype
    try:
        with jax.set_mesh(sharding.make_mesh(dict.fromkeys(axes.MESH_AXES, 1), [device])):
            error = np.max([AttentionTrial(model, dtype, shape).error(kernel) for shape in shapes])
    except ModuleNotFoundError:
        raise
    except Exception as failure:  # Pallas and the compilers below it raise many kinds.
        advice = "It does not run here, so training will use plain attention, which may be slower. Please report this."
        return results.from_error(failure, advice, WARN)

    distance = f"It is {error:.1e} away from plain attention, {where}"
    if error <= TOLERANCE:
        return CheckResult(PASS, f"{distance}.")
    if context.request.attention == "plain":
        return CheckResult(WARN, f"{distance}. This config does not use it. Please report this.")
    return CheckResult(
        FAIL, f"{distance}; {TOLERANCE} is allowed. Set --config.attention=plain, and please report this."
    )


check_tpu_kernel = functools.partial(check_kernel, "tpu")
check_gpu_kernel = functools.partial(check_kernel, "gpu")
