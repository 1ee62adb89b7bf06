"""The bertjax contender of `step.py`: the step as `train` builds it, on one device."""

import collections
import dataclasses
import os
import platform
import re
import tempfile
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.model import axes, parameters, products
from bertjax.model.config import Execution, ModelConfig
from bertjax.objectives import masked_lm
from bertjax.system import files, hardware
from bertjax.training import autotune, sharding, state, step, step_cost
from bertjax.training.optimizer import Optimizer

# An operation belongs to the first part whose pattern matches its name stack. A fusion has that of its last operation.
PARTS = {
    "vocabulary products and loss": r"masked_lm|jvp\(\)|jvp\(jit\(_where",
    "dense products": r"/(query|key|value|attention_output|intermediate|output)/.*(dot_general|transpose)",
    "norms, dropout, residual sums": r"_norm",
    "attention": r"self_attention/(?!attention_output|Block.project/(query|key|value))",
    "embeddings": r"embeddings",
    "activations and biases": r"Block",
    "other model work": r"PreTraining",
    "optimizer and casts": r"train_step",
}

_multiply = jax.jit(products.dense_product)


class Contender:
    def __init__(
        self, config: ModelConfig, precision: str, rows: dict[str, np.ndarray], attention: str, accumulation: int
    ):
        self.device = jax.local_devices()[0]
        self.mesh = mesh = sharding.make_mesh(dict.fromkeys(axes.MESH_AXES, 1), [self.device])
        execution = Execution.on(self.device.platform, precision)
        count, length = rows["input_ids"].shape
        shape = step_cost.BatchShape(count, length, rows["masked_positions"].shape[1])
        candidates = {parts: shape for parts in range(1, count + 1) if count % parts == 0}

        def micro_batches(execution: Execution) -> int:
            passes, memory = [step_cost.Pass(config)], hardware.memory(self.device)
            return accumulation or step_cost.choose_accumulation(passes, candidates, execution, mesh.shape, memory)

        with tempfile.TemporaryDirectory() as folder:
            record, tried_rows = files.path(folder) / "attention.json", count // micro_batches(execution)
            attention = autotune.choose_attention(attention, config, execution, mesh, tried_rows, length, record)
        self.execution = dataclasses.replace(execution, attention=attention)
        self.accumulation = micro_batches(self.execution)
        next_sentence = "cls_positions" in rows
        shapes = parameters.pretraining_shapes(config, next_sentence)
        self.state = state.initial(parameters.initialize(shapes, config, 0), mesh)
        self.steps = 0
        self.load(rows)
        with jax.set_mesh(mesh):
            loss = masked_lm.make_loss(config, self.execution, next_sentence)
            train_step = step.make_step(loss, Optimizer(), mesh, execution.dtype, self.accumulation)
            self.step = train_step.lower(self.state, self.batch, step.Controls.of(0, 0, 0)).compile()

    def load(self, rows: dict[str, np.ndarray]) -> None:
        self.batch = sharding.put_local_rows(rows, self.mesh)

    def train(self, steps: int) -> float:
        for _ in range(steps):
            self.state, metrics = self.step(self.state, self.batch, step.Controls.of(self.steps, 1e-5, 0))
            self.steps += 1
        jax.block_until_ready(self.state)
        return metrics.read()["loss"]

    def rest(self) -> None:
        """XLA keeps its pool of device memory."""

    def peak_memory(self) -> int:
        return self.device.memory_stats()["peak_bytes_in_use"]

    def load_matrix(self, size: int) -> None:
        values = np.random.default_rng(0).standard_normal((size, size), np.float32)
        self.matrix = jnp.asarray(values, self.execution.dtype)
        self.multiply(1)

    def multiply(self, repeats: int) -> None:
        for _ in range(repeats):
            product = _multiply(self.matrix, self.matrix)
        product.block_until_ready()

    def hardware(self) -> tuple[str, float | None]:
        """A description, and the published peak FLOPs a second if there is one."""
        name, chip = self.device.device_kind, hardware.CHIPS.get(self.device.device_kind)
        if self.device.platform == "cpu" and os.path.exists("/proc/cpuinfo"):
            models = re.findall(r"model name\s*: (.*)", files.path("/proc/cpuinfo").read_text())
            name = f"{len(os.sched_getaffinity(0))} threads of {(models or [platform.machine()])[0]}"
            name += f", with {' and '.join(hardware.bfloat16_units()) or 'no bfloat16 units'}"
        installed = {package.name: package.version for package in metadata.distributions()}
        versions = ", ".join(
            f"{name} {installed[name]}" for name in ("jax", "torch", "transformers") if name in installed
        )
        step_is = f"{self.execution.attention} attention in {self.accumulation} micro-batch(es)"
        return f"{name}; {versions}; {step_is}", chip and chip.flops

    def profile(self) -> str:
        """The time in one step's operations, by part of the model."""
        stacks = dict(re.findall(r'%(\S+) = .*?op_name="([^"]*)"', self.step.as_text()))
        spent: dict[str, float] = collections.defaultdict(float)
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                self.train(1)
            (trace,) = files.path(folder).glob("plugins/profile/*/*.xplane.pb")
            planes = jax.profiler.ProfileData.from_file(os.fspath(trace)).planes
        for plane in planes:
            if self.device.platform == "cpu" or plane.name.startswith("/device"):
                for event in (event for line in plane.lines for event in line.events):
                    if (operation := dict(event.stats).get("hlo_op")) and not event.name.startswith("end:"):
                        stack = stacks.get(operation, "")
                        part = next((part for part, pattern in PARTS.items() if re.search(pattern, stack)), "unnamed")
                        spent[part] += event.duration_ns / 1e6
        ranked = sorted(spent.items(), key=lambda item: -item[1])
        return "\n".join(f"{part:32}{taken:9.1f} ms{taken / sum(spent.values()):7.1%}" for part, taken in ranked)
