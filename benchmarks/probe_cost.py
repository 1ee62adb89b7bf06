"""Measures the share of a pre-training run's time that its probes take, compilation included.

    python benchmarks/probe_cost.py --data DATA --output runs/probe-cost [--steps N]

It trains configs/laptop.py with one probe of each kind, and times each scoring within the one run.
"""

import argparse
import pathlib
import time
from collections.abc import Callable
from typing import Any

import bertjax
from bertjax import config, probing
from bertjax.pretraining import probes


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True, help="wikipedia/, books/, blimp/ and wnut17/")
    parser.add_argument("--output", type=pathlib.Path, required=True, help="a new workdir")
    parser.add_argument("--steps", type=int, default=config.stock("laptop.py").steps)
    flags = parser.parse_args()
    if flags.output.exists():
        parser.error(f"{flags.output} exists, and a resumed run would be timed only in part")

    run = config.stock("laptop.py")
    run.steps, run.data.corpus = flags.steps, str(flags.data / "wikipedia")
    run.probes = tuple(str(flags.data / name) for name in ("blimp", "wnut17", "books"))
    opening: list[float] = []
    scoring: list[float] = []
    probing.open_probes = timed(probing.open_probes, opening)
    probes.RunProbes.__init__ = timed(probes.RunProbes.__init__, opening)
    probes.RunProbes.__call__ = timed(probes.RunProbes.__call__, scoring)
    start = time.perf_counter()
    bertjax.fit(run, flags.output)
    whole = time.perf_counter() - start
    print(f"Opening: {sum(opening):.1f} s. Scoring: {', '.join(f'{each:.1f}' for each in scoring)} s.")
    print(f"Probes took {(sum(opening) + sum(scoring)) / whole:.1%} of the run's {whole:,.0f} s.")


if __name__ == "__main__":
    main()
