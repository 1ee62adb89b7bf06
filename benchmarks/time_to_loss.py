"""Times `train` to the held-out loss that transformers' own trainer reaches with ModernBERT's recipe.

    python benchmarks/time_to_loss.py --data DATA --output runs/time_to_loss

Both train modern_tiny.py's model on rows of 128, from the same text and vocabulary. Seconds are those of the whole
command, with empty caches. `bertjax evaluate` scores every model, with the same masks.

The peer is tuned first: a dev file chooses its rate, and the clock its precision. Then each round has a new seed. The
peer trains with AdamW, as in that recipe, and with Muon, as we do, and its loss on a test file is the goal. A schedule
depends on a run's length, so we train for lengths on both sides of the goal and interpolate. Finished runs are not
repeated.
"""

import argparse
import bz2
import json
import pathlib
import re
import statistics
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
import ratios
from commands import config_flags, seconds_of

RATES = {"adamw": (2e-3, 5e-3), "muon": (5e-3,)}
PRECISIONS = ("float32", "bfloat16")
SHARES_OF_THE_PEERS_STEPS = (0.5, 1.0, 1.5, 2.0)  # The lengths that our runs may have.
TUNING_SEED = 0


class Outcome(NamedTuple):
    seconds: float
    loss: float  # On the dev file for the tuning seed, and otherwise on the test file.


class Peer(NamedTuple):
    optimizer: str
    rate: float
    precision: str


def write_texts(wikipedia: pathlib.Path, folder: pathlib.Path) -> None:
    """Writes the articles as JSON lines. One of Wikipedia's files is for dev, and one for test."""
    *train, dev, test = sorted(wikipedia.glob("wiki_*.bz2"))
    for name, sources in {"train": train, "dev": [dev], "test": [test]}.items():
        text = "".join(bz2.decompress(source.read_bytes()).decode() for source in sources)
        articles = re.findall(r"<doc [^\n]*>\n(.*?)</doc>", text, re.DOTALL)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": article}) + "\n" for article in articles))


def loss_of(model: pathlib.Path, text: pathlib.Path) -> float:
    flags = [f"--model={model}", f"--data={text}", "--max-length=128", "--positions=128", "--resamples=0"]
    printed = subprocess.check_output([sys.executable, "-m", "bertjax", "evaluate", *flags], stderr=subprocess.DEVNULL)
    return json.loads(printed)["masked_lm_loss"]


def outcome(name: str, arguments: list[Any], seed: int, folder: pathlib.Path) -> Outcome:
    """Times a training command and scores its model, unless the folder has the result already."""
    name = f"{name}-seed{seed}"
    workdir, record = folder / name, folder / f"{name}.json"
    if not record.exists():
        seconds = seconds_of([*arguments, f"--workdir={workdir}"], folder / f"{name}-caches")
        split = "dev" if seed == TUNING_SEED else "test"
        loss = loss_of(workdir / "model", folder / f"{split}.jsonl")
        record.write_text(json.dumps([seconds, loss]))
        print(f"{name:36}{seconds:7.1f} s   {split} {loss:.3f}", flush=True)
    return Outcome(*json.loads(record.read_text()))


def our_command(steps: int, seed: int, folder: pathlib.Path, **more: Any) -> list[str]:
    keys = {"data.corpus": folder / "train.jsonl", "data.vocab": folder / "vocab", "steps": steps, "seed": seed}
    keys |= {"phases.1.length": 128, "phases.1.batch_scale": 1.0}
    return ["-m", "bertjax.train", *config_flags("modern_tiny.py", keys | more)]


def train_peer(peer: Peer, steps: int, seed: int, folder: pathlib.Path) -> Outcome:
    options = peer._asdict() | {"steps": steps, "seed": seed}
    options |= {"corpus": folder / "train.jsonl", "like": folder / "untrained-seed1/model"}
    arguments = ["benchmarks/time_to_loss_peer.py", *(f"--{name}={value}" for name, value in options.items())]
    return outcome("-".join(map(str, (*peer, steps))), arguments, seed, folder)


def tuned_peer(optimizer: str, steps: int, folder: pathlib.Path) -> Peer:
    """Returns the peer with the rate that reaches the lowest dev loss, in the precision that is faster."""
    at_each_rate = [Peer(optimizer, rate, PRECISIONS[0]) for rate in RATES[optimizer]]
    best = min(at_each_rate, key=lambda peer: train_peer(peer, steps, TUNING_SEED, folder).loss)
    in_each_precision = [best._replace(precision=precision) for precision in PRECISIONS]
    return min(in_each_precision, key=lambda peer: train_peer(peer, steps, TUNING_SEED, folder).seconds)


def our_seconds_to(goal: float, peers_steps: int, seed: int, folder: pathlib.Path) -> float:
    """Returns the seconds that `train` needs to reach a loss, between the two lengths of run on either side of it."""

    def train(share: float) -> Outcome:
        steps = round(share * peers_steps)
        return outcome(f"bertjax-{steps}", our_command(steps, seed, folder), seed, folder)

    near = train(1.0)
    longer = [share for share in SHARES_OF_THE_PEERS_STEPS if share > 1]
    shorter = [share for share in reversed(SHARES_OF_THE_PEERS_STEPS) if share < 1]
    for share in longer if near.loss > goal else shorter:
        far = train(share)
        lower, higher = sorted((near, far), key=lambda run: run.loss)
        if lower.loss <= goal <= higher.loss:
            return float(np.exp(np.interp(goal, [lower.loss, higher.loss], np.log([lower.seconds, higher.seconds]))))
        near = far
    sys.exit(f"With seed {seed}, no two of our runs lie on either side of a loss of {goal:.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True, help="the folder that holds wikipedia/")
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--steps", type=int, default=500, help="the peer's")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    folder = flags.output.resolve()
    corpus, vocab = folder / "train.jsonl", folder / "vocab"
    if not vocab.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_texts(flags.data / "wikipedia", folder)
        seconds_of(["-m", "bertjax", "vocab", f"--corpus={corpus}", "--size=8192", f"--output={vocab}"], folder)

    untrained = outcome("untrained", our_command(2, 1, folder, learning_rate=0.0), 1, folder)
    peers = [tuned_peer(optimizer, flags.steps, folder) for optimizer in RATES]
    theirs: dict[Peer, list[Outcome]] = {peer: [] for peer in peers}
    ours: dict[Peer, list[float]] = {peer: [] for peer in peers}
    for seed in range(1, flags.rounds + 1):
        for peer in peers:
            goal = train_peer(peer, flags.steps, seed, folder)
            theirs[peer].append(goal)
            ours[peer].append(our_seconds_to(goal.loss, flags.steps, seed, folder))

    print(f"Medians, from a loss of {untrained.loss:.2f} untrained:")
    for peer in peers:
        seconds, losses = zip(*theirs[peer], strict=True)
        print(
            f"{peer.optimizer} at {peer.rate} in {peer.precision} reaches {statistics.median(losses):.2f} in "
            f"{statistics.median(seconds):.0f} s, and train in {statistics.median(ours[peer]):.0f} s: "
            f"{ratios.describe(np.divide(seconds, ours[peer]))}"
        )


if __name__ == "__main__":
    main()
