"""Runs any head over any number of examples, on any mesh and in any precision. Dropout is always off."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.data import rows
from bertjax.data.rows import Layout
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.model import parameters
from bertjax.model.axes import MESH_AXES
from bertjax.model.config import Execution, Head, HeadOptions
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.tasks import forwards
from bertjax.tasks.predicting import PieceScores
from bertjax.tasks.task import from_fields
from bertjax.text.examples import Example
from bertjax.training import sharding

_FEW_PLACES, _MANY_PLACES = 32, 256  # The two sizes of batch for the masked-LM head.
_BATCHES_AHEAD = 2  # Queued before the host waits for one, so that the devices are never idle.


Chore = Callable[[], bool]  # Does a little of the host's work, and says whether there was any.


class Forward(Protocol):
    """A pure function of parameters and a batch from `rows.arrays`, without dropout. It must be hashable."""

    @property
    def pools(self) -> bool:
        """Whether it gives [rows, examples, ...], or else [rows, length, ...]."""

    def __call__(self, params: Params, batch: Batch, /) -> jax.Array: ...


class Planned(NamedTuple):
    """One batch, before it is built."""

    rows: list[rows.PackedRow]  # They share a layout.
    row_count: int  # With the empty rows that fill it up.


# (the examples' lengths, how many ways a batch is split) -> batches. Each new shape of batch costs a compilation.
Plan = Callable[[Sequence[int], int], Iterator[Planned]]


def one_shape(lengths: Sequence[int], replicas: int) -> Iterator[Planned]:
    """A plan that compiles once: every row has room for the longest example."""
    length = rows.round_up(max(lengths, default=1), 128)
    layout = Layout(length, slots=length // 8)
    packed = rows.pack(lengths, lambda _: layout)
    rows_per_device = 1 if len(packed) <= 2 * replicas else max(2048 // length, 1)
    count = rows_per_device * replicas
    for start in range(0, len(packed), count):
        yield Planned(packed[start : start + count], count)


def short_rows(lengths: Sequence[int], replicas: int, tokens_per_device: int) -> Iterator[Planned]:
    """A plan that spends less on attention: each row is the shortest power of two that holds its longest example."""

    def layout_for(longest: int) -> Layout:
        power_of_two = 1 << (longest - 1).bit_length()
        length = max(power_of_two, 64)  # Shorter rows would leave larger gaps.
        return Layout(length, slots=length // 4)

    by_layout = collections.defaultdict(list)
    for row in rows.pack(lengths, layout_for):
        by_layout[row.layout].append(row)
    for layout, waiting in by_layout.items():
        full = max(tokens_per_device // layout.length, 1) * replicas
        while waiting:
            # Two shapes for each length: a few rows left over run one to a device, and more are padded.
            count = full if len(waiting) > full // 4 else replicas
            yield Planned(waiting[:count], count)
            waiting = waiting[count:]


class Runner:
    def __init__(self, mesh: Mesh, dtype: str = "float32", exact: bool = False, meanwhile: Chore | None = None):
        """`dtype` is the one that the heads compute in. Unless `exact`, accelerators round a matmul's factors.

        `meanwhile` is called again and again while the devices are busy.
        """
        self._mesh, self._dtype, self._exact = mesh, dtype, exact
        self._meanwhile = meanwhile
        self._compiled = functools.cache(self._compile)

    def run(
        self, forward: Forward, params: Params, examples: Sequence[Example], plan: Plan = one_shape
    ) -> list[np.ndarray]:
        """Returns each example's output, in order: [...] if the head pools, else [its length, ...].

        The parameters are on the mesh. Every host calls it with the same examples, and gets all the outputs.
        """
        outputs: dict[int, np.ndarray] = {}
        running: collections.deque[tuple[Planned, Any]] = collections.deque()

        def members_of(row: rows.PackedRow) -> list[Example]:
            return [examples[index] for index in row.members]

        def collect_oldest() -> None:
            planned, result = running.popleft()
            while self._meanwhile and not result.is_ready() and self._meanwhile():
                pass
            for row, values in zip(planned.rows, np.asarray(result), strict=False):
                shares = list(values) if forward.pools else rows.unpack(values, members_of(row))
                outputs.update(zip(row.members, shares, strict=False))

        for planned in plan([example.length for example in examples], sharding.replicas(self._mesh.shape)):
            batch = rows.arrays([members_of(row) for row in planned.rows], planned.row_count, planned.rows[0].layout)
            on_devices = sharding.put_whole(batch, sharding.batch_sharding(self._mesh))
            running.append((planned, self.call(forward, params, on_devices)))
            if len(running) > _BATCHES_AHEAD:
                collect_oldest()
        while running:
            collect_oldest()
        return [outputs[index] for index in range(len(examples))]

    def call(self, function: Callable[[Params, Any], Any], params: Params, inputs: Any) -> Any:
        """Starts a hashable, pure `function(params, inputs)` on the mesh. Its result is whole on every device."""
        precision = jax.default_matmul_precision("float32") if self._exact else contextlib.nullcontext()
        with jax.set_mesh(self._mesh), precision:
            return self._compiled(function)(params, inputs)

    def _compile(self, function: Callable[[Params, Any], Any]) -> Any:
        def on_working_copy(params: Params, inputs: Any) -> Any:
            return jax.tree.map(_widened, function(sharding.working_copy(params, self._mesh, self._dtype), inputs))

        return jax.jit(on_working_copy, out_shardings=NamedSharding(self._mesh, PartitionSpec()))


class Network:
    """A model's weights on the devices, and what prediction computes with them."""

    def __init__(
        self, bundle: Bundle, mesh: Mesh | None = None, dtype: str = "float32", meanwhile: Chore | None = None
    ):
        """Without a mesh, it runs on this host's first device. `meanwhile` is the runner's."""
        if mesh is None:
            mesh = sharding.make_mesh(dict.fromkeys(MESH_AXES, 1), jax.local_devices()[:1])
        self.config = bundle.config
        platform = jax.default_backend()
        self.execution = Execution(dtype, Execution.on(platform).attention, scan=True)
        padded = parameters.resize_vocabulary(bundle.params, self.config.padded_vocab_size)
        cast = sharding.with_layer_kernels_as(padded, dtype)  # Here, or every batch would do it again.
        self.params = jax.device_put(cast, sharding.tree_shardings(cast, mesh))
        self.batch_tokens = 1024 if platform == "cpu" else 8192  # For each device.
        self._runner = Runner(mesh, dtype, exact=dtype == "float32", meanwhile=meanwhile)
        self._replicas = sharding.replicas(mesh.shape)
        self._pieces = len(bundle.tokenizer)
        self._head_options = from_fields(HeadOptions, bundle.task.settings if bundle.task else {})
        self._task_forward = functools.cache(self.task_forward)

    def last_layer(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns [length, hidden] for each example."""
        return self._run(forwards.LastLayer(self.config, self.execution), examples)

    def layers(self, examples: Sequence[Example], indices: tuple[int, ...]) -> list[np.ndarray]:
        """[length, indices, hidden] for each example. The first block is 0, and the last is -1."""
        return self._run(forwards.Layers(self.config, self.execution, indices), examples)

    def text_vectors(self, examples: Sequence[Example], embedding: Embedding, skipped: int = 0) -> list[np.ndarray]:
        """[width] for each example, whose first `skipped` tokens are left out of the pooling."""
        return self._run(forwards.TextVectors(self.config, self.execution, embedding, skipped), examples)

    def next_sentence(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns each example's logits that its second text does and does not follow the first."""
        return self._run(forwards.NextSentenceLogits(self.config, self.execution), examples)

    def masked_lm(
        self, examples: Sequence[Example], places: Sequence[np.ndarray], count: int, targets: np.ndarray | None = None
    ) -> PieceScores:
        """Runs the masked-LM head at each of each example's `places`, in order. `targets` has a piece for each."""
        last_layer = self.last_layer(examples)
        hidden = np.concatenate([vectors[at] for vectors, at in zip(last_layer, places, strict=True)])
        total = len(hidden)
        size = _MANY_PLACES if total > _MANY_PLACES * self._replicas else _FEW_PLACES
        padding = rows.round_up(max(total, 1), size * self._replicas) - total
        hidden = np.pad(hidden, [(0, padding), (0, 0)]).reshape(-1, self._replicas, size, hidden.shape[-1])
        targets = np.pad(np.zeros(total, int) if targets is None else targets, (0, padding)).reshape(hidden.shape[:-1])
        head = forwards.MaskedLMScores(self.config, self.execution, self._pieces, min(count, self._pieces))
        started = [self._runner.call(head, self.params, batch) for batch in zip(hidden, targets, strict=True)]
        by_field = zip(*jax.device_get(started), strict=True)
        return PieceScores(*(np.concatenate(np.concatenate(batches))[:total] for batches in by_field))

    def attention_weights(self, example: Example) -> np.ndarray:
        """Returns one example's attention probabilities, [layers, heads, queries, keys]."""
        batch = rows.arrays([[example]], 1, Layout(example.length, slots=1))
        function = functools.partial(forwards.attention_weights, self.config)
        return np.asarray(self._runner.call(function, self.params, batch))[:, 0]

    def task_logits(self, head: Head, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns what the fine-tuned head gives for each example, computed as `finetune` computes it."""
        return self.outputs(self._task_forward(head, self.execution), examples)

    def outputs(self, forward: Forward, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns what any head gives for each example, in one shape of batch."""
        return self._runner.run(forward, self.params, examples)

    def task_forward(self, head: Head, execution: Execution) -> forwards.TaskLogits:
        network = TaskNetwork(self.config, head, self._head_options, execution)
        if missing := sorted(parameters.shapes(network, *POSITIONS).keys() - self.params.keys()):
            raise UserError(f"The model's head needs {missing[0]} weights, and it has none. Fine-tune it again.")
        return forwards.TaskLogits(network)

    def _run(self, forward: Forward, examples: Sequence[Example]) -> list[np.ndarray]:
        plan = functools.partial(short_rows, tokens_per_device=self.batch_tokens)
        return self._runner.run(forward, self.params, examples, plan)


def _widened(output: jax.Array) -> jax.Array:
    """Returns outputs with float32 for bfloat16, which NumPy lacks."""
    return output.astype(jnp.float32) if output.dtype == jnp.bfloat16 else output
