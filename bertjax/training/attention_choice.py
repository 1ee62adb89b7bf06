"""Chooses an implementation of attention by trying each on the hardware at hand."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from bertjax.errors import UserError
from bertjax.model import attention, axes, dropout, layers
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import files
from bertjax.training import sharding

log = logging.getLogger(__name__)

# What `choose` may be asked for. A kernel is named after the platform that it runs on.
NAMES = ("auto", "plain", *attention.KERNELS)

# Of the error's norm over the result's. Accelerators round the operands of float32 products too, so one bound serves
# every precision. A wrong dropout mask or a leak between examples is ten times larger.
_TOLERANCE = 0.03
_REPEATS = 7

Trial = Callable[[], Any]


def check_name(requested: str) -> None:
    if requested not in NAMES:
        raise UserError(f"attention={requested!r} is not one of {', '.join(NAMES)}.")


def choose(
    requested: str, config: ModelConfig, execution: Execution, mesh: Mesh, rows: int, length: int, record: files.Path
) -> str:
    """The `Execution.attention` for micro-batches of `rows` x `length`. All hosts must call it, and get one answer.

    "auto" is the fastest implementation, or the one that `record` holds for this hardware and shape.
    A kernel that does not compile here, or disagrees with plain attention, gives way to it with a warning.
    """
    check_name(requested)
    device = mesh.local_devices[0]
    kernels = _kernels(device.platform)
    if requested not in ("auto", "plain", *kernels):
        log.warning("attention=%r does not run on a %s, so plain attention is used.", requested, device.device_kind)
    if not kernels or requested not in ("auto", *kernels):
        return "plain"

    shape = (rows // sharding.replicas(mesh.shape), length, config.num_attention_heads // mesh.shape["model"])
    setting = f"{device.device_kind}, {execution.dtype}, {shape[0]} rows of {length}, {shape[2]} heads"
    choices = files.read_json(record) if jax.process_index() == 0 and record.exists() else {}
    if requested == "auto" and choices.get(setting) in NAMES:
        requested = choices[setting]
    requested = NAMES[int(_from_all_hosts([NAMES.index(requested)])[0, 0])]
    if requested == "plain":
        return requested

    names = ["plain", *(kernels if requested == "auto" else [requested])]
    # Each host tries one device's share by itself, so that a failure on one cannot leave the others in a collective.
    with jax.set_mesh(sharding.make_mesh(dict.fromkeys(axes.MESH_AXES, 1), [device])):
        trials = _working_trials(names, config, execution.dtype, *shape)
        timed = requested == "auto" and len(trials) > 1
        seconds = _time(trials) if timed else {name: float(name == "plain") for name in trials}
    slowest = _from_all_hosts([seconds.get(name, math.inf) for name in names]).max(axis=0)
    chosen = names[int(slowest.argmin())]
    if timed:
        times = ", ".join(f"{name} {1e3 * taken:.2f} ms" for name, taken in zip(names, slowest, strict=True))
        log.info("Attention: chose %s (%s for one layer).", chosen, times)
    if requested == "auto" and jax.process_index() == 0:
        files.write_json(record, choices | {setting: chosen})
    return chosen


def _kernels(platform: str) -> list[str]:
    return [name for name in attention.KERNELS if name == platform]


def _from_all_hosts(values: list[Any]) -> np.ndarray:
    """[hosts, len(values)]"""
    return np.reshape(multihost_utils.process_allgather(np.asarray(values, np.float32)), (-1, len(values)))


def _working_trials(
    names: list[str], config: ModelConfig, dtype: str, rows: int, length: int, heads: int
) -> dict[str, Trial]:
    """For "plain", and each kernel that agrees with it, a function that runs a layer's attention both ways."""
    generator = np.random.default_rng(0)
    width = config.hidden_size
    hidden = jnp.asarray(generator.standard_normal((rows, length, width), np.float32).astype(jnp.dtype(dtype)))
    weights = list(generator.standard_normal((4, width, heads * config.head_size), np.float32) / width**0.5)
    weights = [jnp.asarray(weight.astype(jnp.dtype(dtype))) for weight in weights]
    # A whole layer, which is the one timed; then a last one, with few queries and the model's window.
    kinds = [(length, 0), (max(length // 6, 1), config.local_window // 2)]
    patterns = [_pattern(config, rows, length, heads, *kind) for kind in kinds]

    def results(name: str) -> list[Any]:
        return jax.tree.leaves([_forward_and_backward(hidden, weights, pattern, name, config) for pattern in patterns])

    def trial(name: str) -> Trial:
        return lambda: _forward_and_backward(hidden, weights, patterns[0], name, config)

    trials, expected = {"plain": trial("plain")}, results("plain")
    for name in names[1:]:
        try:
            error = np.max([_relative_error(*pair) for pair in zip(results(name), expected, strict=True)])
        except Exception as failure:  # Pallas and the compilers below it raise many kinds.
            reason = f"{type(failure).__name__}: {failure}".splitlines()[0][:300]
            log.warning("The %s attention kernel does not run here, so it is not used (%s).", name, reason)
            continue
        if error <= _TOLERANCE:
            trials[name] = trial(name)
        else:
            log.warning("The %s attention kernel is %.2g away from plain attention, so it is not used.", name, error)
    return trials


def _pattern(config: ModelConfig, rows: int, length: int, heads: int, queries: int, window: int) -> attention.Pattern:
    """Rows of two examples. They have no padding, where a kernel's output may differ."""

    def build() -> attention.Pattern:
        index = jnp.broadcast_to(jnp.arange(length), (rows, length))
        examples = 1 + (index > 0.8 * length).astype(jnp.int32)
        rate = config.attention_probs_dropout_prob
        codes: Any = (None, None)
        if rate:
            head_keys = dropout.fold(dropout.row_keys(0, 0, rows)[:, None], jnp.arange(heads))
            codes = dropout.codes(head_keys, index[:, None, :queries], length)
        fields: Any = examples[:, :queries], index[:, :queries], examples, *codes, rate, config.causal, window
        return attention.Pattern(*fields)

    return jax.jit(build)()


@jax.jit(static_argnums=(3, 4))
def _forward_and_backward(
    hidden: jax.Array, weights: list[jax.Array], pattern: attention.Pattern, name: str, config: ModelConfig
) -> Any:
    """The first half of a layer, so that any change of layout that a kernel forces is paid for."""
    heads, norm = weights[0].shape[1] // config.head_size, layers.Norm(config, hidden.dtype.name)
    params = {"params": {"scale": jnp.ones(config.hidden_size), "bias": jnp.zeros(config.hidden_size)}}

    def forward(weights: list[jax.Array]) -> Any:
        query, key, value = ((hidden @ weight).reshape(*hidden.shape[:2], heads, -1) for weight in weights[:3])
        attended = attention.attend(query[:, : pattern.query_places.shape[1]], key, value, pattern, name)
        update = attended.reshape(*attended.shape[:2], -1) @ weights[3].T
        codes = dropout.codes_for(update, config.hidden_dropout_prob, dropout.row_keys(0, 1, len(update)), None)
        # A faint residual, which leaves any error in attention visible.
        return norm.apply(params, hidden[:, : update.shape[1]] / 16, update, codes, name, method=norm.of_sum)

    outputs, backward = jax.vjp(forward, weights)
    return outputs, backward(jnp.roll(hidden, 1, axis=2)[:, : outputs.shape[1]])


@jax.jit
def _relative_error(found: jax.Array, expected: jax.Array) -> jax.Array:
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.vector_norm(found - expected) / (jnp.linalg.vector_norm(expected) + 1e-20)


def _time(trials: dict[str, Trial]) -> dict[str, float]:
    """Median seconds for a call. The trials take turns, and calls are queued in tens to hide the host's share."""
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(_REPEATS):
        for name, trial in trials.items():
            start = time.perf_counter()
            for _ in range(10):
                last = trial()
            jax.block_until_ready(last)
            seconds[name].append((time.perf_counter() - start) / 10)
    return {name: float(np.median(taken)) for name, taken in seconds.items()}
