"""Repeats the laptop record with its controls, and compares objectives at equal time, all judged by fine-tuning.

    python benchmarks/laptop.py --data DATA --output runs/record [MODEL ...]

record, second-seed     configs/laptop.py from raw text, with nothing prepared or compiled before
untrained, only-wired   its shape at step 0, without and with `wire_heads`
bert-tiny               the released model of that size
electra, masked-lm      laptop.py's shape and optimizer for --minutes each, with no task on pairs
distilled, not-taught   a one-layer student of BERT-Tiny, and that shape on masked LM alone, for --minutes each

Every run has its own workdir, so running this again goes on where it stopped.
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
from typing import Any, NamedTuple

from bertjax.system import files
from bertjax.training import metrics

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
PILOT_STEPS = 12


class Task(NamedTuple):
    config: str
    folder: str
    metric: str
    rate: float  # The one key that differs from the shipped config.


class Model(NamedTuple):
    config: str  # Empty for a released one.
    keys: dict[str, Any]
    is_timed_to_match: bool = False  # It gets as many steps as take --minutes, and one seed of the two quick tasks.


TASKS = {
    "STS-B": Task("stsb", "glue/STS-B", "spearman", 3e-4),
    "WNUT": Task("conll", "wnut17", "f1", 1e-3),
    "SST-2": Task("sst2", "glue/SST-2", "accuracy", 3e-4),
}
AT_STEP_0 = {"steps": 3, "learning_rate": 0.0}
NO_PAIRS = {"next_sentence": False, "data.examples": "documents"}
STUDENT = {"model.num_hidden_layers": 1, "batch_size": 16, "phases.1.length": 128, "phases.1.batch_scale": 1.0}
MODELS = {
    "record": Model("laptop", {}),
    "second-seed": Model("laptop", {"seed": 1}),
    "untrained": Model("laptop", AT_STEP_0 | {"wire_heads": False}),
    "only-wired": Model("laptop", AT_STEP_0),
    "bert-tiny": Model("", {}),
    "electra": Model("laptop", NO_PAIRS | {"objective": "replaced_tokens", "generator.width": 0.5}, True),
    "masked-lm": Model("laptop", NO_PAIRS, True),
    "distilled": Model("distill", STUDENT | {"teacher": BERT_TINY, "data.examples": "documents"}, True),
    "not-taught": Model(
        "tiny", STUDENT | NO_PAIRS | {"data.vocab": BERT_TINY, "optimizer.name": "muon", "learning_rate": 2e-3}, True
    ),
}


def run(command: str, config: str, keys: dict[str, Any], workdir: pathlib.Path, compiled: pathlib.Path | None) -> None:
    """`compiled` is a folder of programs that it shares with other runs."""
    workdir.parent.mkdir(parents=True, exist_ok=True)
    arguments = [sys.executable, "-m", "bertjax", command, f"--config=configs/{config}.py", f"--workdir={workdir}"]
    arguments += [f"--config.{key}={value}" for key, value in keys.items()]
    environment = os.environ | ({"JAX_COMPILATION_CACHE_DIR": str(compiled)} if compiled else {})
    with workdir.with_suffix(".log").open("a") as log:
        if subprocess.run(arguments, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"{workdir.name} failed; see {log.name}.")


def steps_that_take(minutes: float, config: str, keys: dict[str, Any], compiled: pathlib.Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        workdir = pathlib.Path(folder, "pilot")
        run("train", config, keys | {"steps": PILOT_STEPS, "log_every": 1, "data.eval_rows": 16}, workdir, compiled)
        lines = metrics.read(files.path(workdir / metrics.METRICS))
        stored = json.loads((workdir / "config.json").read_text())
    tokens_a_second = statistics.median(line["tokens_per_second"] for line in lines if line["split"] == "train")
    return round(60 * minutes * tokens_a_second / (stored["batch_size"] * stored["phases"][0]["length"]))


def pretrain(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    """What the run took, which is kept beside its workdir. The time of a run that was resumed is too short."""
    model, workdir = MODELS[name], flags.output / name
    note = workdir.with_suffix(".json")
    if not note.exists():
        keys = model.keys | {"data.corpus": f"{flags.data / 'wikipedia'},{flags.data / 'books'}"}
        compiled = None
        if name not in ("record", "second-seed"):
            keys["data.store"], compiled = flags.output / "store", flags.output / "compiled"
        if model.is_timed_to_match and compiled:
            keys |= {"eval_every": 0, "data.eval_rows": 256}
            keys["steps"] = steps_that_take(flags.minutes, model.config, keys, compiled)
        start, before = time.perf_counter(), os.times()
        run("train", model.config, keys, workdir, compiled)
        after = os.times()
        cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
        *_, last = (line for line in metrics.read(files.path(workdir / metrics.METRICS)) if line["split"] == "eval")
        taken = {
            "steps": last["step"],
            "minutes": round((time.perf_counter() - start) / 60, 1),
            "CPU-minutes": round(cpu_seconds / 60, 1),
            "cores": len(os.sched_getaffinity(0)),
            "held-out masked-LM loss": round(last["masked_lm_loss"], 2),
        }
        note.write_text(json.dumps(taken))
    return json.loads(note.read_text())


def finetune(name: str, task: Task, seed: int, flags: argparse.Namespace) -> float:
    workdir = flags.output / f"{name}-{task.config}-{seed}"
    results = workdir / "results.json"
    if not results.exists():
        start = flags.output / name if MODELS[name].config else BERT_TINY
        keys = {"init": start, "data.path": flags.data / task.folder, "learning_rate": task.rate, "seed": seed}
        run("finetune", f"finetune/{task.config}", keys, workdir, flags.output / "compiled")
    return 100 * json.loads(results.read_text())["dev"][task.metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    parser.add_argument("--data", type=pathlib.Path, required=True, help="wikipedia/, books/, glue/ and wnut17/")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/record"))
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument("--minutes", type=float, default=2, help="of steps, for the runs at equal time")
    flags = parser.parse_args()
    if unknown := set(flags.models) - MODELS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MODELS)}")

    for name in flags.models or MODELS:
        is_short = MODELS[name].is_timed_to_match
        print(name, pretrain(name, flags) if MODELS[name].config else "", flush=True)
        for title in flags.tasks:
            if not (is_short and title == "SST-2"):
                scores = [finetune(name, TASKS[title], seed, flags) for seed in range(1 if is_short else 3)]
                print(f"  {title} {statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})", flush=True)


if __name__ == "__main__":
    main()
