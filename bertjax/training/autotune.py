"""Chooses an implementation of attention by checking and timing each on the hardware at hand.

The hosts agree on a choice, and the workdir keeps it for the next start.
"""

import functools
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from bertjax.errors import UserError
from bertjax.model import attention, axes, dropout, layers
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.pattern import Pattern
from bertjax.training import sharding

if TYPE_CHECKING:  # `check` tries the kernels where only JAX and Flax are installed, and `files` needs more.
    from bertjax.system import files

# What `choose_attention` may be asked for. A kernel is named after the platform that it runs on.
NAMES = ("auto", "plain", attention.DROPOUT_APART, attention.IN_TILES, attention.CUDNN, *attention.KERNELS)

# Of the error's norm over the result's. Accelerators round the operands of float32 products too, so one bound serves
# every precision. A wrong dropout mask or a leak between examples is ten times larger.
TOLERANCE = 0.03
_REPEATS = 7
_CALLS_QUEUED = 10  # At a time, to hide the host's share of a call.

Runs = dict[str, Callable[[], Any]]  # By candidate, a function that queues its work once.

log = logging.getLogger(__name__)


def check_attention_name(requested: str) -> None:
    if requested not in NAMES:
        raise UserError(f"attention={requested!r} is not one of {', '.join(NAMES)}.")


def choose_attention(
    requested: str, config: ModelConfig, execution: Execution, mesh: Mesh, rows: int, length: int, record: "files.Path"
) -> str:
    """The `Execution.attention` for micro-batches of `rows` x `length`. All hosts must call it, and get one answer.

    "auto" is the fastest implementation, or the one that `record` holds for this hardware and shape.
    A kernel that does not compile here, or disagrees with plain attention, gives way to it with a warning.
    """
    check_attention_name(requested)
    if requested in (attention.DROPOUT_APART, attention.IN_TILES):
        return requested
    device = mesh.local_devices[0]
    obstacle_to = functools.partial(_obstacle, config=config, dtype=execution.dtype, platform=device.platform)
    if obstacle := obstacle_to(requested):
        log.warning("attention=%r %s, so another is chosen.", requested, obstacle)
        requested = "auto"
    if requested == "plain":
        return "plain"
    kernels = [name for name in _kernels(device.platform) if not obstacle_to(name)]
    if not kernels:  # Nothing is timed, so a CPU's run always gives the same bits.
        return execution.attention

    shape = AttentionShape(
        rows // sharding.replicas(mesh.shape), length, config.num_attention_heads // mesh.shape["model"]
    )
    heads = f"{shape.heads} heads of {config.head_size}"
    setting = f"{device.device_kind}, {execution.dtype}, {shape.rows} rows of {length}, {heads}"
    if not config.attention_probs_dropout_prob:  # It changes which kernels can serve, and how fast they are.
        setting += ", no dropout"
    if requested == "auto":
        requested = recall(record, setting, NAMES) or requested
    if requested == "plain":
        return "plain"

    candidates = [requested]
    if requested == "auto":
        drops_on_a_tpu = device.platform == "tpu" and config.attention_probs_dropout_prob
        candidates = [*kernels, attention.DROPOUT_APART] if drops_on_a_tpu else kernels
    # Each host tries one device's share by itself, so that a failure on one cannot leave the others in a collective.
    with jax.set_mesh(sharding.make_mesh(dict.fromkeys(axes.MESH_AXES, 1), [device])):
        working = _working_trials(candidates, AttentionTrial(config, execution.dtype, shape))
        is_timed = requested == "auto" and len(working) > 1
        if is_timed:
            seconds = time_runs(working)
        else:  # A kernel that works wins.
            seconds = dict.fromkeys(working, 0.0) | {"plain": 1.0}

    slowest = on_slowest_host({name: seconds.get(name, math.inf) for name in ("plain", *candidates)})
    chosen = min(slowest, key=lambda name: slowest[name])
    if is_timed:
        times = ", ".join(f"{name} {1e3 * taken:.2f} ms" for name, taken in slowest.items())
        log.info("Attention: chose %s (%s for one layer).", chosen, times)
    if requested == "auto" and math.inf not in slowest.values():  # A failure may pass, so the next start tries again.
        remember(record, setting, chosen)
    return chosen


def expected_attention(requested: str, config: ModelConfig, dtype: str, platform: str) -> str:
    """What a plan counts on `choose_attention` to give. "auto" may end with plain, which needs the most memory."""
    return "plain" if requested == "auto" or _obstacle(requested, config, dtype, platform) else requested


class AttentionShape(NamedTuple):
    """One device's share of a micro-batch."""

    rows: int
    length: int
    heads: int


class _Projections(NamedTuple):
    """Each is [hidden size, heads x head size]."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    output: jax.Array


class AttentionTrial:
    """Make and use it under a mesh of one device."""

    def __init__(self, config: ModelConfig, dtype: str, shape: AttentionShape):
        generator = np.random.default_rng(0)

        def draw(*dimensions: int, divisor: float = 1.0) -> jax.Array:
            values = generator.standard_normal(dimensions, np.float32) / divisor
            return jnp.asarray(values.astype(jnp.dtype(dtype)))

        width = config.hidden_size
        self._config = config
        self._hidden = draw(shape.rows, shape.length, width)
        self._projections = _Projections(
            *(draw(width, shape.heads * config.head_size, divisor=width**0.5) for _ in _Projections._fields)
        )
        self._whole_layer = _pattern(config, shape, queries=shape.length, window=0)
        # The last layer has queries only where there is a prediction.
        last_layer = _pattern(config, shape, queries=max(shape.length // 6, 1), window=config.local_window // 2)
        self._untimed_layers = [last_layer]
        if config.local_window:
            self._untimed_layers.append(_pattern(config, shape, queries=shape.length, window=config.local_window // 2))

    def run(self, implementation: str) -> Any:
        """Queues a whole layer, which is what is timed."""
        return _forward_and_backward(self._hidden, self._projections, self._whole_layer, implementation, self._config)

    def error(self, kernel: str) -> float:
        """How far the kernel's outputs and gradients are from plain attention's, at worst. It may be NaN."""
        pairs = zip(self._results(kernel), self._plain_results, strict=True)
        return float(np.max([_relative_error(found, expected) for found, expected in pairs]))

    @functools.cached_property
    def _plain_results(self) -> list[jax.Array]:
        return self._results("plain")

    def _results(self, implementation: str) -> list[jax.Array]:
        layer = functools.partial(_forward_and_backward, self._hidden, self._projections)
        untimed = [layer(pattern, implementation, self._config) for pattern in self._untimed_layers]
        return jax.tree.leaves([self.run(implementation), untimed])


def synthetic_batch(shapes: Mapping[str, tuple[int, type]], count: int, vocab_size: int) -> dict[str, np.ndarray]:
    """`count` full rows of one example each. `shapes` gives each array's width and type, as `RowRecipe.shapes` does."""
    generator = np.random.default_rng(0)

    def values(name: str, width: int) -> np.ndarray:
        if name in ("input_ids", "masked_ids"):
            return generator.integers(vocab_size, size=(count, width))
        if name in ("position_ids", "masked_positions"):
            return np.tile(np.arange(width), (count, 1))
        if name == "example_ids" or name.endswith("_weights"):
            return np.ones((count, width))
        return np.zeros((count, width))

    return {name: values(name, width).astype(dtype) for name, (width, dtype) in shapes.items()}


def recall(record: "files.Path", setting: str, names: Sequence[str]) -> str | None:
    """Which of `names` was chosen for this setting before. All hosts must call it, and get the first one's answer."""
    chosen = _recorded(record).get(setting) if jax.process_index() == 0 else None
    (number,) = _from_all_hosts([names.index(chosen) if chosen in names else -1])[0]
    return None if number < 0 else names[int(number)]


def remember(record: "files.Path", setting: str, chosen: str) -> None:
    from bertjax.system import files

    if jax.process_index() == 0:
        files.write_json(record, _recorded(record) | {setting: chosen})


def time_runs(runs: Runs) -> dict[str, float]:
    """The median for a call. The candidates take turns."""
    taken: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_REPEATS):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(_CALLS_QUEUED):
                last = run()
            jax.block_until_ready(last)
            taken[name].append((time.perf_counter() - start) / _CALLS_QUEUED)
    return {name: float(np.median(times)) for name, times in taken.items()}


def on_slowest_host(seconds: dict[str, float]) -> dict[str, float]:
    longest = _from_all_hosts(list(seconds.values())).max(axis=0)
    return dict(zip(seconds, longest.tolist(), strict=True))


def _kernels(platform: str) -> list[str]:
    return {"tpu": ["tpu"], "gpu": ["gpu", attention.CUDNN]}.get(platform, [])


def _obstacle(name: str, config: ModelConfig, dtype: str, platform: str) -> str | None:
    """Says why an implementation cannot serve this model here, if it cannot."""
    if name not in (attention.CUDNN, *attention.KERNELS):
        return None
    if name not in _kernels(platform):
        return f"does not run on a {platform}"
    if config.has_attention_bias:
        return "cannot add this model's relative bias"
    if name == attention.CUDNN and (config.attention_probs_dropout_prob or dtype != "bfloat16"):
        return "needs bfloat16 and no dropout in attention"
    return None


def _working_trials(kernels: list[str], trial: AttentionTrial) -> Runs:
    """Plain attention, and each kernel that agrees with it."""
    working = ["plain"]
    for name in kernels:
        try:
            error = trial.error(name)
        except Exception as failure:  # Pallas and the compilers below it raise many kinds.
            reason, _, _ = f"{type(failure).__name__}: {failure}".partition("\n")
            log.warning("The %s attention kernel does not run here, so it is not used (%s).", name, reason[:300])
            continue
        if error <= TOLERANCE:
            working.append(name)
        else:
            log.warning("The %s attention kernel is %.2g away from plain attention, so it is not used.", name, error)
    return {name: functools.partial(trial.run, name) for name in working}


@jax.jit(static_argnames=("config", "shape", "queries", "window"))
def _pattern(config: ModelConfig, shape: AttentionShape, queries: int, window: int) -> Pattern:
    """Rows of two examples. They have no padding, where a kernel's output may differ."""
    places = jnp.broadcast_to(jnp.arange(shape.length), (shape.rows, shape.length))
    examples = jnp.where(places > 0.8 * shape.length, 2, 1).astype(jnp.int32)
    pattern = Pattern(
        query_examples=examples[:, :queries],
        query_places=places[:, :queries],
        key_examples=examples,
        rate=config.attention_probs_dropout_prob,
        causal=config.causal,
        window=window,
        every_place=queries == shape.length,
    )
    if not pattern.rate:
        return pattern
    head_keys = dropout.fold(dropout.row_keys(0, 0, shape.rows)[:, None], jnp.arange(shape.heads))
    query_codes, key_codes = dropout.codes(head_keys, places[:, None, :queries], shape.length)
    return pattern.replace(query_codes=query_codes, key_codes=key_codes)


@jax.jit(static_argnames=("implementation", "config"))
def _forward_and_backward(
    hidden: jax.Array, projections: _Projections, pattern: Pattern, implementation: str, config: ModelConfig
) -> Any:
    """The first half of a layer, so that any change of layout that a kernel forces is paid for."""
    rows, length, width = hidden.shape
    _, queries = pattern.query_places.shape
    norm = layers.Norm(config, hidden.dtype.name)
    norm_params = {"params": {"scale": jnp.ones(width), "bias": jnp.zeros(width)}}

    def heads(projection: jax.Array) -> jax.Array:
        return (hidden @ projection).reshape(rows, length, -1, config.head_size)

    def forward(projections: _Projections) -> Any:
        query = heads(projections.query)[:, :queries]
        attended = attention.attend(query, heads(projections.key), heads(projections.value), pattern, implementation)
        update = attended.reshape(rows, queries, -1) @ projections.output.T
        codes = dropout.codes_for(update, config.hidden_dropout_prob, dropout.row_keys(0, 1, rows), None)
        residual = hidden[:, :queries] / 16  # Faint, which leaves any error in attention visible.
        return norm.apply(norm_params, residual, update, codes, implementation, method=norm.of_sum)

    outputs, backward = jax.vjp(forward, projections)
    output_grad = jnp.roll(hidden, 1, axis=2)[:, :queries]  # Any values will do that are unrelated to the outputs.
    return outputs, backward(output_grad)


@jax.jit
def _relative_error(found: jax.Array, expected: jax.Array) -> jax.Array:
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.linalg.vector_norm(found - expected) / (jnp.linalg.vector_norm(expected) + 1e-20)


def _recorded(record: "files.Path") -> dict[str, str]:
    """Earlier choices, by setting. A file that is empty or cut short has none."""
    try:
        choices = json.loads(record.read_bytes()) if record.exists() else {}
    except ValueError:
        return {}
    return choices if isinstance(choices, dict) else {}


def _from_all_hosts(values: list[Any]) -> np.ndarray:
    """[hosts, len(values)], in the order of `jax.process_index()`."""
    return np.reshape(multihost_utils.process_allgather(np.asarray(values, np.float32)), (-1, len(values)))
