"""The steps of the stock configs and of fine-tuning, lowered from shapes alone for any devices."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np

import support
from bertjax import config, tasks
from bertjax.config import pretraining
from bertjax.data import rows
from bertjax.finetuning.run import make_loss
from bertjax.model import parameters
from bertjax.model.config import HeadOptions
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.pretraining import inputs, recipe
from bertjax.tasks.task import Setup
from bertjax.training import sharding, state, step
from bertjax.training.optimizer import Optimizer


def stock_phases(name, flags=None):
    """The run settings and the phases of configs/NAME.py."""
    loaded = config.load(f"configs/{name}.py", {key: str(value) for key, value in (flags or {}).items()})
    settings, model = inputs.resolve_without_fetching(pretraining.check(loaded))
    return settings.run, recipe.build(settings, model).phases


def from_script(file, *arguments, **variables):
    """What a test file prints as JSON when it is run as a script, with other devices than the tests' own."""
    paths = [str(support.HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"} | variables
    command = [sys.executable, "-P", file, *arguments]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def triton_kernel_count(program):
    """How many different Pallas kernels a program that was lowered for a GPU calls."""
    calls = [line for line in program.splitlines() if "xla.gpu.triton" in line]
    return len({re.search(r'ir = "((?:[^"\\]|\\.)*)"', call)[1] for call in calls})


def lower_embedder(model, execution, mesh, row_count, layout, pairs, accumulation=1):
    """The step of an embedder with in-batch negatives, on `pairs` queries and as many documents."""
    task = tasks.find("embedding")
    setup = Setup(support.TOKENIZER, (), task.settings_class(max_length=layout.length))
    network = TaskNetwork(model, task.head(()), HeadOptions(pooling="mean"), execution)
    shapes = {name: (row_count, array.shape[1]) for name, array in rows.arrays([], 1, layout).items()}
    shapes |= {"queries": (pairs,), "documents": (pairs,), "targets": (pairs,), "not_negatives": (pairs, 1)}
    by_row = sharding.batch_sharding(mesh)
    batch = {name: jax.ShapeDtypeStruct(shape, np.int32, sharding=by_row) for name, shape in shapes.items()}
    current = state.shapes(parameters.shapes(network, *POSITIONS), mesh)
    train_step = step.make_step(make_loss(task, network, setup), Optimizer(), mesh, execution.dtype, accumulation)
    with jax.set_mesh(mesh):
        return train_step.lower(current, batch, step.Controls.of(0, 0.0, 0))
