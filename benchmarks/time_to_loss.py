"""Times `train` to the held-out loss that transformers' own trainer reaches with ModernBERT's recipe.

    python benchmarks/time_to_loss.py --data DATA --output runs/time_to_loss

Both train modern_tiny.py's model on rows of 128, from the same text and vocabulary. Seconds are those of the whole
command, with empty caches. `bertjax evaluate` scores every model, with the same masks. The peer trains once at each
rate, and a dev file chooses among them; its loss on a test file is the goal. It does so with AdamW, as in that recipe,
and with Muon, as we do. A schedule depends on a run's length, so we train for several lengths and interpolate.
Finished runs are not repeated.
"""

import argparse
import bz2
import json
import pathlib
import re
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
from commands import config_flags, seconds_of

RATES = {"adamw": (2e-3, 5e-3), "muon": (5e-3,)}
SHARES_OF_THE_PEERS_STEPS = (0.5, 1.0, 1.5)


class Outcome(NamedTuple):
    seconds: float
    dev: float
    test: float


def write_texts(wikipedia: pathlib.Path, folder: pathlib.Path) -> None:
    """Writes the articles as JSON lines. One of Wikipedia's files is for dev, and one for test."""
    *train, dev, test = sorted(wikipedia.glob("wiki_*.bz2"))
    for name, sources in {"train": train, "dev": [dev], "test": [test]}.items():
        text = "".join(bz2.decompress(source.read_bytes()).decode() for source in sources)
        articles = re.findall(r"<doc [^\n]*>\n(.*?)</doc>", text, re.DOTALL)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": article}) + "\n" for article in articles))


def outcome(name: str, arguments: list[Any], folder: pathlib.Path) -> Outcome:
    workdir, record = folder / name, folder / f"{name}.json"
    if not record.exists():
        seconds = seconds_of([*arguments, f"--workdir={workdir}"], folder / f"{name}-caches")
        losses = [loss_of(workdir / "model", folder / f"{split}.jsonl") for split in ("dev", "test")]
        record.write_text(json.dumps([seconds, *losses]))
    found = Outcome(*json.loads(record.read_text()))
    print(f"{name:20}{found.seconds:7.1f} s   dev {found.dev:.3f}   test {found.test:.3f}", flush=True)
    return found


def loss_of(model: pathlib.Path, text: pathlib.Path) -> float:
    flags = [f"--model={model}", f"--data={text}", "--max-length=128", "--positions=128", "--resamples=0"]
    printed = subprocess.check_output([sys.executable, "-m", "bertjax", "evaluate", *flags], stderr=subprocess.DEVNULL)
    return json.loads(printed)["masked_lm_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True, help="the folder that holds wikipedia/")
    parser.add_argument("--output", type=pathlib.Path, required=True)
    parser.add_argument("--steps", type=int, default=500, help="the peer's")
    flags = parser.parse_args()
    folder = flags.output.resolve()
    corpus, vocab = folder / "train.jsonl", folder / "vocab"
    if not vocab.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_texts(flags.data / "wikipedia", folder)
        seconds_of(["-m", "bertjax", "vocab", f"--corpus={corpus}", "--size=8192", f"--output={vocab}"], folder)

    def ours(steps: int, **more: Any) -> list[str]:
        keys = {"data.corpus": corpus, "data.vocab": vocab, "phases.1.length": 128, "phases.1.batch_scale": 1.0}
        return ["-m", "bertjax.train", *config_flags("modern_tiny.py", keys | {"steps": steps} | more)]

    outcome("untrained", ours(2, learning_rate=0.0), folder)
    lengths = [round(share * flags.steps) for share in SHARES_OF_THE_PEERS_STEPS]
    ladder = sorted((outcome(f"bertjax-{steps}", ours(steps), folder) for steps in lengths), key=lambda one: one.test)
    peer = ["benchmarks/time_to_loss_peer.py", f"--corpus={corpus}", f"--like={folder / 'untrained/model'}"]
    for optimizer, rates in RATES.items():
        arguments = [*peer, f"--steps={flags.steps}", f"--optimizer={optimizer}"]
        tried = [outcome(f"{optimizer}-{rate}", [*arguments, f"--rate={rate}"], folder) for rate in rates]
        goal = min(tried, key=lambda one: one.dev)
        if goal.test < ladder[0].test:
            print(f"None of our runs reaches {optimizer}'s {goal.test:.3f}.")
            continue
        seconds = np.exp(np.interp(goal.test, [one.test for one in ladder], np.log([one.seconds for one in ladder])))
        ratio = goal.seconds / seconds
        print(f"To {goal.test:.3f}: {seconds:.0f} s, and {goal.seconds:.0f} s with {optimizer}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
