"""Repeats the laptop record with its controls, and compares objectives at equal time.

    python benchmarks/laptop.py --data DATA --output runs/record [MODEL ...]

record, second-seed     configs/laptop.py from raw text, with nothing prepared or compiled before
untrained, only-wired   its shape at step 0, without and with `wire_heads`
bert-tiny, tf-idf       the smallest released BERT, and no neural network at all
electra, masked-lm      laptop.py's shape and optimizer for --minutes each, with no task on pairs
distilled, not-taught   a one-layer student of BERT-Tiny, and that shape on masked LM alone, for --minutes each

Each is judged on BLiMP and by fine-tuning. Every run has its own workdir, so running this again goes on where it
stopped.
"""

import argparse
import json
import logging
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import jax
import laptop_tasks
from laptop_tasks import TASKS

import bertjax
from bertjax import config, evaluating
from bertjax.evaluating.request import EvaluationRequest
from bertjax.system import files, process
from bertjax.training import metrics

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
PILOT_STEPS = 12
CHOSEN_ON = 30  # BLiMP's first paradigms. The recipe was not chosen on the others.


class Model(NamedTuple):
    config: str  # Empty if there is nothing to pre-train.
    keys: dict[str, Any]
    is_timed_to_match: bool = False  # It gets as many steps as take --minutes, and only the tasks with one rate.
    seeds: int = 3  # Of fine-tuning, on those tasks.


AT_STEP_0 = {"steps": 3, "learning_rate": 0.0}
NO_PAIRS = {"next_sentence": False, "data.examples": "documents"}
STUDENT = {"model.num_hidden_layers": 1, "batch_size": 16, "phases.1.length": 128, "phases.1.batch_scale": 1.0}
MODELS = {
    "record": Model("laptop", {}),
    "second-seed": Model("laptop", {"seed": 1}),
    "untrained": Model("laptop", AT_STEP_0 | {"wire_heads": False}, seeds=1),
    "only-wired": Model("laptop", AT_STEP_0, seeds=1),
    "bert-tiny": Model("", {}),
    "tf-idf": Model("", {}),
    "electra": Model("laptop", NO_PAIRS | {"objective": "replaced_tokens", "generator.width": 0.5}, True),
    "masked-lm": Model("laptop", NO_PAIRS, True),
    "distilled": Model("distill", STUDENT | {"teacher": BERT_TINY, "data.examples": "documents"}, True),
    "not-taught": Model(
        "tiny", STUDENT | NO_PAIRS | {"data.vocab": BERT_TINY, "optimizer.name": "muon", "learning_rate": 2e-3}, True
    ),
}


def train(name: str, keys: dict[str, Any], workdir: pathlib.Path, compiled: pathlib.Path | None) -> None:
    """Runs the command on a shipped config. `compiled` is a folder of programs that it shares with other runs."""
    workdir.parent.mkdir(parents=True, exist_ok=True)
    arguments = [sys.executable, "-m", "bertjax", "train", f"--config=configs/{name}.py", f"--workdir={workdir}"]
    arguments += [f"--config.{key}={value}" for key, value in keys.items()]
    environment = os.environ | ({"JAX_COMPILATION_CACHE_DIR": str(compiled)} if compiled else {})
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)  # Importing JAX set it, and the command would take it for the user's.
    with workdir.with_suffix(".log").open("a") as log:
        if subprocess.run(arguments, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"{workdir.name} failed; see {log.name}.")


def steps_that_take(minutes: float, name: str, keys: dict[str, Any], compiled: pathlib.Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        workdir = pathlib.Path(folder, "pilot")
        train(name, keys | {"steps": PILOT_STEPS, "log_every": 1, "data.eval_rows": 16}, workdir, compiled)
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
        keys["precision"], compiled = flags.precision, None
        if name not in ("record", "second-seed"):
            keys["data.store"], compiled = flags.output / "store", flags.output / "compiled"
        if model.is_timed_to_match and compiled:
            keys |= {"eval_every": 0, "data.eval_rows": 256}
            keys["steps"] = steps_that_take(flags.minutes, model.config, keys, compiled)
        start, before = time.perf_counter(), os.times()
        train(model.config, keys, workdir, compiled)
        after = os.times()
        cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
        last = {line["split"]: line for line in metrics.read(files.path(workdir / metrics.METRICS))}
        taken = {
            "steps": last["eval"]["step"],
            "minutes": round((time.perf_counter() - start) / 60, 1),
            "CPU-minutes": round(cpu_seconds / 60, 1),
            "cores": len(os.sched_getaffinity(0)),
            **{split: round(line["masked_lm_loss"], 2) for split, line in last.items() if split.startswith("eval")},
        }
        note.write_text(json.dumps(taken))
    return json.loads(note.read_text())


def blimp(start: str, flags: argparse.Namespace) -> str:
    groups = evaluating.evaluate(EvaluationRequest(start, str(flags.data / "blimp"), resamples=0))["groups"]
    scores = [100 * groups[paradigm]["accuracy"] for paradigm in sorted(groups)]
    first, rest = statistics.mean(scores[:CHOSEN_ON]), statistics.mean(scores[CHOSEN_ON:])
    return f"{first:.1f} on the first {CHOSEN_ON} paradigms, {rest:.1f} on the other {len(scores) - CHOSEN_ON}"


def finetune(start: str, title: str, keys: dict[str, Any], workdir: pathlib.Path) -> dict[str, float]:
    """Returns the score on each split."""
    task, results = TASKS[title], workdir / "results.json"
    if not results.exists():
        overrides = {key: str(value) for key, value in (keys | {"init": start}).items()}
        try:
            bertjax.fit(config.load(f"configs/finetune/{task.config}.py", overrides), workdir)
        except bertjax.UserError:
            if not results.exists():  # If it does, the model was no better than a guess, as a control may well be.
                raise
    scores = json.loads(results.read_text())
    return {split: 100 * scores[split][task.metric] for split in ("dev", "test") if split in scores}


def judge(name: str, start: str, title: str, flags: argparse.Namespace) -> str:
    task, scratch = TASKS[title], flags.output / f"{name}-tasks" / title
    scratch.mkdir(parents=True, exist_ok=True)
    splits = task.splits(flags.data, scratch)
    if name == "tf-idf":
        scored = [file for split, file in splits.items() if split != "train"]
        return f"{100 * statistics.mean(task.tf_idf(splits['train'], file) for file in scored):.1f}"

    def at(rate: float, seed: int) -> dict[str, float]:
        keys = {f"data.{split}": file.absolute() for split, file in splits.items()}
        keys |= {"data.path": splits["train"].parent, "precision": flags.precision}
        return finetune(start, title, keys | {"learning_rate": rate, "seed": seed}, scratch / f"{rate}-{seed}")

    if len(task.rates) == 1:
        scores = [
            at(*task.rates, seed)["dev"] for seed in range(1 if MODELS[name].is_timed_to_match else MODELS[name].seeds)
        ]
        return f"{statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"
    dev, test = zip(*(at(rate, seed=0).values() for rate in task.rates), strict=True)
    by_rate = ", ".join(f"{rate}: {a:.1f} and {b:.1f}" for rate, a, b in zip(task.rates, dev, test, strict=True))
    return f"{laptop_tasks.at_the_other_splits_rate(dev, test):.1f} ({by_rate})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    parser.add_argument("--data", type=pathlib.Path, required=True, help="the folder that fetch_data.py filled")
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/record"))
    parser.add_argument("--tasks", nargs="*", choices=["BLiMP", *TASKS], default=["BLiMP", *TASKS])
    parser.add_argument("--minutes", type=float, default=2, help="of steps, for the runs at equal time")
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    if unknown := set(flags.models) - MODELS.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(MODELS)}")
    process.keep_freed_memory()
    jax.config.update("jax_compilation_cache_dir", str(flags.output / "compiled"))
    logging.getLogger("bertjax").setLevel(logging.ERROR)

    for name in flags.models or MODELS:
        model = MODELS[name]
        print(name, pretrain(name, flags) if model.config else "", flush=True)
        start = str(flags.output / name) if model.config else BERT_TINY
        for title in flags.tasks:
            if title == "BLiMP":
                if name != "tf-idf" and not model.is_timed_to_match:
                    print(f"  BLiMP {blimp(start, flags)}", flush=True)
            elif len(TASKS[title].rates) == 1 or not model.is_timed_to_match:
                print(f"  {title} {judge(name, start, title, flags)}", flush=True)


if __name__ == "__main__":
    main()
