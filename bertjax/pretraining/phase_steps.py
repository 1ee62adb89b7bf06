"""Each phase's jitted step, and its compilation on another thread while this one has other work."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.model.config import Execution
from bertjax.pretraining.recipe import Phase
from bertjax.training import interruptions, sharding, state, step
from bertjax.training.optimizer import Optimizer


def jitted(phase: Phase, optimizer: Optimizer, execution: Execution, mesh: Mesh, accumulation: int) -> Any:
    """Returns the phase's `step.Step`. Call it under `jax.set_mesh(mesh)`."""
    loss, by_layer = phase.objective.loss(execution), not execution.scan
    return step.make_step(
        loss, optimizer, mesh, execution.dtype, accumulation, by_layer, execution.overlaps_collectives
    )


def argument_shapes(phase: Phase, mesh: Mesh) -> tuple[Any, ...]:
    """Returns the step's arguments as shapes with shardings."""
    objective = phase.objective
    state_shapes = state.shapes(objective.shapes(), mesh, constants=objective.constant_shapes())
    batch = {
        name: jax.ShapeDtypeStruct((phase.batch_size, width), dtype, sharding=sharding.batch_sharding(mesh))
        for name, (width, dtype) in phase.rows.shapes().items()
    }
    requests = jax.ShapeDtypeStruct((mesh.size,), np.int32, sharding=interruptions.request_sharding(mesh))
    return state_shapes, batch, step.Controls.of(0, 0.0, 0, requests)


class PhaseSteps:
    """All hosts must make the same calls, since `make_step` may time candidates on all the devices."""

    def __init__(self, make_step: Callable[[Phase], Any], mesh: Mesh):
        self._make_step, self._mesh = make_step, mesh
        self._ahead: dict[int, tuple[Any, concurrent.futures.Future[Any]]] = {}  # By the phase's number.

    def compile_ahead(self, phase: Phase) -> None:
        """Starts compiling the phase's step, and returns. JAX then has the program when the step is first called."""
        with jax.set_mesh(self._mesh):
            train_step = self._make_step(phase)
        thread = concurrent.futures.ThreadPoolExecutor(1)
        self._ahead[phase.number] = train_step, thread.submit(self._compile, train_step, phase)
        thread.shutdown(wait=False)

    def step(self, phase: Phase) -> Any:
        """Returns the phase's step. A call of it waits for a compilation that has begun."""
        if phase.number not in self._ahead:
            return self._make_step(phase)
        train_step, compilation = self._ahead.pop(phase.number)

        def when_compiled(*arguments: Any) -> Any:
            compilation.exception()  # If it failed, the call fails in the same way.
            return train_step(*arguments)

        return when_compiled

    def _compile(self, train_step: Any, phase: Phase) -> Any:
        with jax.set_mesh(self._mesh):
            return train_step.lower(*argument_shapes(phase, self._mesh)).compile()
