"""Tests the report's estimate for twice the tokens on small runs that are then made twice as long.

    python benchmarks/forecast.py --data DATA --output runs/forecast [RUN ...]

Each RUN is trained for --steps and again, from the start, for twice as many. Beside the estimate stand the two simplest
ones: no gain, and as much gain again as in the run's second half.
"""

import argparse
import json
import pathlib
from typing import Any

import bertjax
from bertjax import config
from bertjax.reporting import forecast
from bertjax.system import files
from bertjax.training import metrics

METRIC = "masked_lm_loss"
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "muon": ("laptop", {"batch_size": 32}),
    "modern": ("modern_tiny", {"batch_size": 16}),
    "adam": ("laptop", {"batch_size": 32, "optimizer.name": "adamw", "decay": "linear", "wire_heads": False}),
    "continued": ("continue", {"init": "google/bert_uncased_L-2_H-128_A-2", "batch_size": 8, "learning_rate": 3e-4}),
}


def train(name: str, steps: int, flags: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the run's metrics."""
    file, keys = RUNS[name]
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
    parser.add_argument("--steps", type=int, default=720)
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    if unknown := set(flags.runs) - RUNS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(RUNS)}")

    for name in flags.runs or RUNS:
        short, long = train(name, flags.steps, flags), train(name, 2 * flags.steps, flags)
        losses = {line["step"]: line[METRIC] for line in short if line["split"] == "eval"}
        last, halfway = losses[flags.steps], losses[min(losses, key=lambda step: abs(step - flags.steps / 2))]
        figures = {
            "no gain": last,
            "the same gain again": 2 * last - halfway,
            "estimate": forecast.at_twice_the_steps(short, METRIC),
            "measured": [line[METRIC] for line in long if line["split"] == "eval"][-1],
        }
        print(name, json.dumps({title: value and round(value, 3) for title, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
