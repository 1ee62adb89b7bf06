"""Compiles shipped configs' steps for one H100 that need not be here, with our kernels. Nothing is timed.

    python benchmarks/gpu_compiled.py large modern_base

For each config's last phase it prints the compiler's memory, the programs that each attention kernel launches, and the
share of tiles that they compute on `step.py`'s packed rows. It needs the `gpu-compiler` extra.
"""

import argparse
import collections
import dataclasses
import math
import re
from typing import Any

import jax
import numpy as np
import step

from bertjax import config
from bertjax.config import pretraining
from bertjax.model.config import ModelConfig
from bertjax.model.kernels import gpu_attention, tiles
from bertjax.model.pattern import Pattern
from bertjax.planning import compiling, costs, machines
from bertjax.pretraining import inputs, recipe
from bertjax.system import cli
from bertjax.training import sharding

SAMPLED_ROWS = 64


def grids(lowered: Any) -> dict[str, set[int]]:
    """Returns the numbers of programs that each attention kernel is launched with."""
    found = collections.defaultdict(set)
    for call in lowered.as_text().splitlines():
        if "xla.gpu.triton" in call and (name := re.search(r'name = "(attention\w+)"', call)):
            found[name[1]].add(math.prod(map(int, re.findall(r"grid_[xyz] = (\d+)", call))))
    return found


def shares_of_tiles(model: ModelConfig, length: int) -> dict[str, float]:
    """Returns, for each kind of layer, the share of all pairs of tiles that the forward kernel sweeps."""
    examples = step.make_rows(model, length, pack=True)["example_ids"][:SAMPLED_ROWS]
    places = np.broadcast_to(np.arange(length), examples.shape)
    whole_row, tiling = Pattern(examples, places, np.where(examples > 0, examples, -1)), gpu_attention.FORWARD
    shares = {}
    for window in sorted({model.window(layer) for layer in range(model.num_hidden_layers)}):
        first, last = tiles.sweeps(whole_row.replace(window=window), tiling.queries, tiling.keys, holds_queries=True)
        shares["local" if window else "global"] = float((last - first + 1).mean()) * tiling.keys / length
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="NAME", help="in configs/; --config.KEY=VALUE applies to all")
    flags, overrides = cli.parse(parser, None)
    card = machines.describe_gpus("h100")
    for name in flags.configs:
        settings, model = inputs.resolve_without_fetching(
            pretraining.check(config.load(f"configs/{name}.py", overrides))
        )
        run, phase = dataclasses.replace(settings.run, attention="gpu"), recipe.build(settings, model).phases[-1]
        mesh = sharding.make_mesh(sharding.mesh_shape(run.mesh, 1, model), card.devices())
        cost = costs.estimate(phase, run.execution("gpu"), card, mesh.shape, run, mfu=1.0)
        lowered = compiling.lower(phase, run.optimizer, cost.execution, mesh, cost.accumulation)
        memory = compiling.memory(compiling.compile_without_devices(lowered, "gpu"))
        print(
            f"{name}: {cost.accumulation} micro-batch(es) of {phase.batch_size // cost.accumulation} x "
            f"{phase.rows.length}, in {memory / 2**30:.1f} GiB where {cost.memory / 2**30:.1f} were planned."
        )
        for kernel, programs in grids(lowered).items():
            print(f"  {kernel}: {' or '.join(f'{count:,}' for count in sorted(programs))} programs")
        for kind, share in shares_of_tiles(phase.model, phase.rows.length).items():
            print(f"  {kind} layers compute {share:.1%} of the tiles", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
