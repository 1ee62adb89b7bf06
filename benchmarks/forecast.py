"""Tests the report's estimate for twice the tokens on small runs that are then made twice as long.

    python benchmarks/forecast.py --data DATA --output runs/forecast [RUN ...]

Each RUN is trained once, and again from the start for twice the steps. The method was chosen on the first two.
"""

import argparse
import math
import pathlib
from typing import Any

import bertjax
from bertjax import config
from bertjax.reporting import forecast
from bertjax.system import files
from bertjax.training import metrics

METRIC = "masked_lm_loss"
BERTS_BLOCK = {"model.rotary": False, "model.gated": False, "model.intermediate_bias": True, "model.hidden_act": "gelu"}
TINY = BERTS_BLOCK | {"model.num_hidden_layers": 2, "model.hidden_size": 128, "model.intermediate_size": 512}
TINY |= {"learning_rate": 2.5e-3, "batch_size": 32, "phases.1.share": 0.22, "phases.2.share": 0.03}
SMALL = {"data.vocab_size": 1024, "model.hidden_size": 64, "model.intermediate_size": 192}
RUNS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "muon": ("laptop", 720, TINY),
    "modern": ("modern_tiny", 720, {"batch_size": 16}),
    "adam": ("laptop", 720, TINY | {"optimizer.name": "adamw", "decay": "linear", "wire_heads": False}),
    "small-wired": ("laptop", 2400, TINY | SMALL),
    "small-modern": ("modern_tiny", 2400, SMALL | {"batch_size": 16}),
}


def train(name: str, steps: int, flags: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the run's metrics."""
    file, _, keys = RUNS[name]
    keys = keys | {"steps": steps, "eval_every": steps // 12, "log_every": 10, "checkpoint_every": 0}
    keys |= {"data.corpus": f"{flags.data / 'wikipedia'},{flags.data / 'books'}", "data.store": flags.output / "store"}
    keys |= {"data.eval_rows": 256, "precision": flags.precision}
    workdir = flags.output / f"{name}-{steps}"
    bertjax.fit(config.load(f"configs/{file}.py", {key: str(value) for key, value in keys.items()}), workdir)
    return metrics.read(files.path(workdir / metrics.METRICS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"default: {', '.join(RUNS)}")
    parser.add_argument("--data", type=pathlib.Path, required=True, help="wikipedia/ and books/")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/forecast"))
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    if unknown := set(flags.runs) - RUNS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(RUNS)}")

    for name in flags.runs or RUNS:
        _, steps, _ = RUNS[name]
        short, long = train(name, steps, flags), train(name, 2 * steps, flags)
        before, after = ([line[METRIC] for line in lines if line["split"] == "eval"][-1] for lines in (short, long))
        low, high = forecast.at_twice_the_steps(short, METRIC) or (math.nan, math.nan)
        print(f"{name}: {before:.2f}. Doubled: estimated {low:.2f} to {high:.2f}, measured {after:.2f}", flush=True)


if __name__ == "__main__":
    main()
