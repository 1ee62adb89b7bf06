"""A tiny study of recipes: pre-train each at three rates on equal tokens, then fine-tune the best of each.

    python benchmarks/study.py --data DATA --output runs/study [--jobs N] [--config.KEY=VALUE ...]

DATA holds wikipedia/, glue/SST-2, glue/STS-B and wnut17/. Every run has its own workdir, so running this again
resumes. It writes study.json, study.md and study.svg. Other flags go to every pre-training run.
"""

import argparse
import concurrent.futures
import json
import pathlib
import subprocess
import sys

from bertjax.errors import EXIT_RETRY
from bertjax.reporting import charts
from bertjax.system import files
from bertjax.training import metrics

BUDGET = ["--config.steps=1000", "--config.eval_every=250", "--config.phases.0.share=19", "--config.phases.1.share=1"]
PAPER = ["--config=configs/tiny.py", "--config.z_loss=0"]
MODERN = ["--config=configs/modern_tiny.py", "--config.z_loss=0"]
ROTARY = [*PAPER, "--config.model.rotary=True"]  # Table 5's objectives, off the plateau.
NO_NSP = [*ROTARY, "--config.next_sentence=False", "--config.data.examples=documents"]
RECIPES = {
    "paper": (PAPER, (5e-4, 1e-3, 2e-3)),
    "rotary": (ROTARY, (5e-4, 1e-3, 2e-3)),
    "rotary-no-nsp": (NO_NSP, (5e-4, 1e-3, 2e-3)),
    "rotary-left-to-right": ([*NO_NSP, "--config.model.causal=True"], (5e-4, 1e-3, 2e-3)),
    "modern-adamw": ([*MODERN, "--config.optimizer.name=adamw"], (2.5e-3, 5e-3, 1e-2)),
    "modern": (MODERN, (2.5e-3, 5e-3, 1e-2)),
}
TASKS = {
    "SST-2": ("sst2", "glue/SST-2", "accuracy", ["--config.epochs=1"]),
    "STS-B": ("stsb", "glue/STS-B", "spearman", []),
    "WNUT": ("conll", "wnut17", "f1", ["--config.max_length=128", "--config.epochs=10", "--config.learning_rate=1e-3"]),
}


def run(command: str, workdir: pathlib.Path, flags: list[str], minutes: float) -> bool:
    """Whether the run finished. One that is out of time is stopped, and saves where it had got to."""
    workdir.mkdir(parents=True, exist_ok=True)
    with (workdir / "log.txt").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", f"bertjax.{command}", f"--workdir={workdir}", *flags], stderr=log
        )
        try:
            process.wait(60 * minutes)
        except subprocess.TimeoutExpired:
            process.terminate()
    outcome = {0: "finished", EXIT_RETRY: "out of time"}.get(process.wait(), f"failed; see {log.name}")
    print(f"{workdir.name}: {outcome}", flush=True)
    return process.returncode == 0


def study(name: str, flags: argparse.Namespace, extra: list[str], slots: concurrent.futures.Executor) -> dict:
    recipe, rates = RECIPES[name]

    def pretrain(rate: float) -> list[tuple[int, float]]:
        workdir = flags.output / f"{name}-{rate:g}"
        finished = run("train", workdir, [*recipe, f"--config.learning_rate={rate}", *extra], flags.minutes)
        rows = metrics.read(files.path(workdir / "metrics.jsonl")) if finished else []
        return [(row["step"], row["masked_lm_loss"]) for row in rows if row["split"] == "eval"]

    curves = dict(zip(rates, slots.map(pretrain, rates), strict=True))
    losses = {rate: curve[-1][1] for rate, curve in curves.items() if curve}
    if not losses:
        return {}
    best = min(losses, key=losses.__getitem__)

    def finetune(task: str) -> float | None:
        config, folder, metric, settings = TASKS[task]
        workdir = flags.output / f"{name}-{best:g}-{config}"
        given = [f"--config=configs/finetune/{config}.py", f"--config.init={flags.output / f'{name}-{best:g}'}"]
        given += [f"--config.data.path={flags.data / folder}", "--config.learning_rate=3e-4", *settings]
        given += [flag for flag in extra if flag.startswith(("--config.precision", "--config.attention"))]
        finished = run("finetune", workdir, given, flags.minutes)
        return json.loads((workdir / "results.json").read_text())["dev"][metric] if finished else None

    return {
        "losses": losses,
        "rate": best,
        "curve": curves[best],
        "scores": dict(zip(TASKS, slots.map(finetune, TASKS), strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/study"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--minutes", type=float, default=10, help="the most that one run may take")
    flags, extra = parser.parse_known_args()
    corpus = [f"--config.data.corpus={flags.data / 'wikipedia'}", f"--config.data.store={flags.output / 'store'}"]
    extra = [*corpus, *BUDGET, *extra]
    if not run("prepare", flags.output / "prepare", [*PAPER, *extra], 60):
        sys.exit(1)
    with (
        concurrent.futures.ThreadPoolExecutor(flags.jobs) as slots,
        concurrent.futures.ThreadPoolExecutor(len(RECIPES)) as each,
    ):
        found = dict(zip(RECIPES, each.map(lambda name: study(name, flags, extra, slots), RECIPES), strict=True))
    results = {name: result for name, result in found.items() if result}

    table = ["| Recipe | Held-out loss at each rate | " + " | ".join(TASKS) + " |", "|---" * (2 + len(TASKS)) + "|"]
    for name, result in results.items():
        losses = ", ".join(f"{loss:.2f} at {rate:g}" for rate, loss in result["losses"].items())
        scores = ["not finished" if score is None else f"{score:.3f}" for score in result["scores"].values()]
        table.append(f"| {name} | {losses} | {' | '.join(scores)} |")
    masked = [name for name in results if "left-to-right" not in name]  # Its loss is of another task.
    lines = [
        charts.Curve(name, results[name]["curve"], colour, dotted=True)
        for name, colour in zip(masked, charts.COLOURS, strict=False)
    ]
    (flags.output / "study.svg").write_text(charts.line_chart("Held-out masked-LM loss", lines, legend=True))
    (flags.output / "study.json").write_text(json.dumps(results, indent=2))
    (flags.output / "study.md").write_text("\n".join(table) + "\n")
    print("\n".join(table))
    sys.exit(any(not result or None in result["scores"].values() for result in found.values()))


if __name__ == "__main__":
    main()
