"""Times whole commands beside their peers. The sides take turns.

    python benchmarks/commands.py train --data DATA --length 128
    python benchmarks/commands.py finetune --data DATA
    python benchmarks/commands.py smoke --against CHECKOUT

train     The tokens a second that `train` logs at 4 layers of 256, with its input and logging and after its first step,
          against the bare step of `step.py`'s tuned PyTorch in its faster precision.
finetune  BERT-Tiny on STS-B against `finetuning_peer.py`, from start to exit: with empty caches, and run again.
smoke     configs/smoke.py with empty caches, from start to exit, against another checkout of bertjax.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ratios
import step

ROOT = pathlib.Path(__file__).resolve().parents[1]
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
TOKENS_IN_A_STEP = 4096


def seconds_of(arguments: Sequence[Any], caches: pathlib.Path, checkout: pathlib.Path = ROOT) -> float:
    """Runs Python with the arguments in a checkout, which keeps all that it compiles in `caches`."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    environment |= dict.fromkeys(("BERTJAX_CACHE_DIR", "NUMBA_CACHE_DIR"), str(caches))
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=checkout, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def config_flags(file: str, keys: dict[str, Any]) -> list[str]:
    return [f"--config=configs/{file}", *(f"--config.{key}={value}" for key, value in keys.items())]


def train(flags: argparse.Namespace, scratch: pathlib.Path) -> None:
    model, rows = step.MODELS["mini"], TOKENS_IN_A_STEP // flags.length
    keys = {"data.corpus": flags.data / "wikipedia/wiki_0*", "data.store": scratch / "store", "data.held_out": 0}
    keys |= {"steps": flags.steps, "batch_size": rows, "phases.0.length": flags.length, "phases.1.length": flags.length}
    pool = step.make_rows(model, flags.length, pack=False)
    tokens, batch = rows * step.work_per_row(model, pool)[0], {name: array[:rows] for name, array in pool.items()}
    peers = {
        f"{kind}, {precision}": step.Worker("torch", time.perf_counter, model, precision, kind, "cpu")
        for kind in ("eager", "compiled")
        for precision in ("float32", "bfloat16")
    }
    try:
        first_tries = {name: peer.seconds(batch, steps=3, warm_up=1) for name, peer in peers.items()}
        fastest = min(first_tries, key=lambda name: first_tries[name])
        ours, theirs = [], []
        for number in range(flags.rounds):
            workdir = scratch / str(number)
            arguments = ["-m", "bertjax.train", *config_flags("miniature.py:mini", keys), f"--workdir={workdir}"]
            seconds_of(arguments, scratch)
            lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
            ours.append([line["tokens_per_second"] for line in lines if line["phase"] == 1][-1])
            theirs.append(tokens / peers[fastest].seconds(batch, flags.steps // 2, warm_up=1))
    finally:
        for peer in peers.values():
            peer.process.terminate()
    print(
        f"Tokens a second: train {statistics.median(ours):,.0f}; PyTorch ({fastest}) {statistics.median(theirs):,.0f}"
    )
    print(ratios.describe(np.divide(ours, theirs)))


def finetune(flags: argparse.Namespace, scratch: pathlib.Path) -> None:
    keys = {"init": BERT_TINY, "learning_rate": 3e-4, "data.path": flags.data / "glue/STS-B"}
    programs = {
        "PyTorch": ["benchmarks/finetuning_peer.py"],
        "PyTorch, bfloat16": ["benchmarks/finetuning_peer.py", "--config.precision=bfloat16"],
        "empty caches": ["-m", "bertjax.finetune"],
        "run again": ["-m", "bertjax.finetune"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for number in range(flags.rounds):
        for name, program in programs.items():
            workdir = scratch / f"{name} {number}"
            arguments = [*program, *config_flags("finetune/stsb.py", keys), f"--workdir={workdir}"]
            seconds[name].append(seconds_of(arguments, scratch / str(number)))
    report(seconds, against=min(("PyTorch", "PyTorch, bfloat16"), key=lambda name: statistics.median(seconds[name])))


def smoke(flags: argparse.Namespace, scratch: pathlib.Path) -> None:
    checkouts = {"the other checkout": flags.against, "this one": ROOT}
    seconds: dict[str, list[float]] = {name: [] for name in checkouts}
    for number in range(flags.rounds):
        for name, checkout in checkouts.items():
            folder = scratch / f"{name} {number}"
            arguments = ["-m", "bertjax.train", "--config=configs/smoke.py", f"--workdir={folder / 'run'}"]
            seconds[name].append(seconds_of(arguments, folder / "caches", checkout))
    report(seconds, against="the other checkout")


def report(seconds: dict[str, list[float]], against: str) -> None:
    for name, taken in seconds.items():
        ratio = "" if name == against else ratios.describe(np.divide(seconds[against], taken))
        print(f"{name:20}{statistics.median(taken):6.1f} s  {ratio}")


def main() -> None:
    def absolute(name: str) -> pathlib.Path:
        return pathlib.Path(name).resolve()

    commands = {"train": train, "finetune": finetune, "smoke": smoke}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--data", type=absolute, default="data", help="the folder that holds wikipedia/ and glue/")
    parser.add_argument("--against", type=absolute, default=ROOT, help="for smoke: the other checkout")
    parser.add_argument("--length", type=int, default=128, help="for train")
    parser.add_argument("--steps", type=int, default=28, help="for train")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        commands[flags.command](flags, pathlib.Path(scratch))


if __name__ == "__main__":
    main()
