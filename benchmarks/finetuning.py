"""Fine-tuning scores and speed, through the real command, beside PyTorch with dynamic padding.

    python benchmarks/finetuning.py --data DATA --output finetuning.json [--jobs N] [CHECK ...]

glue       SST-2, MRPC and STS-B at rate 3e-4, batch 32 and 3 epochs, for each seed
glue-peer  the same in PyTorch
base       MRPC with --base-model and the paper's settings, with each of the two forms of Adam
tagging    WNUT 2017, in both
span       the SQuAD 1.1 training excerpt, scored on the whole dev set, in both
choice     CODAH, scored on its own training set
labels     several labels a text: which kinds of sentence it holds, in both
weights    SST-2 cut to 5% positives, with and without class_weights
windows    long texts whose deciding sentence lies past token 512, truncated and in windows
defaults   small, rated, unbalanced and multi-label files with nothing set but the model, scored on a test set
timing     whole-command time on SST-2, in both. These two runs come last, one at a time, whatever --jobs says
"""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import finetuning_data

ROOT = pathlib.Path(__file__).resolve().parents[1]
CHECKS = (
    "glue",
    "glue-peer",
    "base",
    "tagging",
    "span",
    "choice",
    "labels",
    "weights",
    "windows",
    "defaults",
    "timing",
)
GLUE = {"sst2": ("SST-2", "accuracy"), "mrpc": ("MRPC", "f1"), "stsb": ("STS-B", "spearman")}
BOTH = ("bertjax", "pytorch")


@dataclasses.dataclass(frozen=True)
class Run:
    name: str  # Runs with one name and system differ only in their seed, and are averaged.
    system: str
    config: str
    metric: str
    keys: dict[str, Any]
    split: str = "dev"  # The one that is reported.


def plan(flags: argparse.Namespace, scratch: pathlib.Path) -> Iterator[Run]:
    """Data that a check builds for itself goes in `scratch`."""
    data, checks = flags.data.resolve(), flags.checks or CHECKS

    def runs(name: str, systems: Any, config: str, metric: str, folder: Any, seeds: int, keys: Any) -> Iterator[Run]:
        keys = {"init": flags.model, "learning_rate": 3e-4, "data.path": data / folder} | keys
        keys |= {"steps": flags.steps} if flags.steps else {}
        return (Run(name, system, config, metric, keys | {"seed": seed}) for system in systems for seed in range(seeds))

    if "base" in checks:
        for optimizer in ("adamw", "bert_adam"):
            keys = {"init": flags.base_model, "learning_rate": 2e-5, "optimizer.name": optimizer}
            yield from runs(f"base mrpc {optimizer}", ["bertjax"], "mrpc", "accuracy", "glue/MRPC", 1, keys)
    for config, (folder, metric) in GLUE.items():
        systems = [system for system, check in zip(BOTH, ("glue", "glue-peer"), strict=True) if check in checks]
        yield from runs(config, systems, config, metric, f"glue/{folder}", flags.seeds, {})
    if "span" in checks:
        keys = {"data.dev": data / "xquad/xquad.en.json"} if flags.steps else {}
        yield from runs("span", BOTH, "squad1", "f1", "squad", flags.seeds, keys)
    if "tagging" in checks:
        keys = {"epochs": 8, "max_length": 128, "task.score_overlap": True}  # The peer scores every example.
        yield from runs("tagging", BOTH, "conll", "f1", "wnut17", flags.seeds, keys)
    if "choice" in checks:
        keys = {"epochs": 10, "data.train": "train.tsv", "data.dev": "train.tsv", "task.score_overlap": True}
        yield from runs("choice", ["bertjax"], "swag", "accuracy", "codah", 1, keys)
    if "labels" in checks:
        built = finetuning_data.mixed_sentences(data, scratch / "labels")
        keys = {
            "task.multi_label": True,
            "epochs": 3,
            "max_length": 128,
            "class_weights": "",
            "task.score_overlap": True,
        }
        yield from runs("labels", BOTH, "classify", "f1", built, flags.seeds, keys)
    if "weights" in checks:
        built = finetuning_data.few_positives(data, scratch / "weights")
        for weights in ("", "balanced"):
            keys = {"class_weights": weights, "epochs": 2}
            yield from runs(f"weights {weights or 'none'}", ["bertjax"], "classify", "recall", built, flags.seeds, keys)
    if "windows" in checks:
        built = finetuning_data.late_sentence(data, scratch / "windows", flags.model)
        for long_text, length in (("truncate", 512), ("windows", 512), ("windows", 128)):
            keys = {"task.long_text": long_text, "max_length": length, "batch_size": 8, "epochs": 2}
            yield from runs(f"{long_text} {length}", ["bertjax"], "classify", "accuracy", built, 1, keys)
    if "defaults" in checks:
        built = finetuning_data.users_files(data, scratch / "defaults")
        for name, metric, keys in (
            ("2000 rows", "accuracy", {}),
            ("60 rows", "accuracy", {"init": "sentence-transformers/all-MiniLM-L6-v2"}),
            ("ratings", "rmse", {"data.labels": "score"}),
            ("rare class", "recall", {}),
            ("rare labels", "macro_f1", {"task.multi_label": True}),
        ):
            keys = {"init": flags.model, "data.path": built / name, "seed": 0} | keys
            yield Run(
                name, "bertjax", "classify", metric, keys | ({"steps": flags.steps} if flags.steps else {}), "test"
            )
    if "timing" in checks:
        yield from runs("timing", BOTH, "sst2", "accuracy", "glue/SST-2", 1, {})


def execute(run: Run, flags: argparse.Namespace, jobs: int) -> dict[str, Any]:
    program = ["-m", "bertjax.finetune"] if run.system == "bertjax" else [str(ROOT / "benchmarks/finetuning_peer.py")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if flags.cpu:
        environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if jobs > 1:  # Neither library expects to share the machine.
        threads = max((os.cpu_count() or 1) // jobs, 1)
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, *program, "--config", f"configs/finetune/{run.config}.py", "--workdir", workdir]
        command += [f"--config.{key}={value}" for key, value in run.keys.items()]
        command += [f"--config.{setting}" for setting in flags.set]
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        row = {"name": run.name, "system": run.system, "seed": run.keys["seed"], "seconds": time.perf_counter() - start}
        if done.returncode:
            return row | {"error": done.stderr[-3000:]}
        results = json.loads(pathlib.Path(workdir, "results.json").read_text())
        return row | {
            "metric": run.metric,
            "split": run.split,
            "score": results[run.split][run.metric],
            "results": results,
        }


def summarise(rows: list[dict[str, Any]]) -> dict[str, Any]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if "error" not in row:
            groups.setdefault(f"{row['name']}, {row['system']}", []).append(row)
    summary: dict[str, Any] = {name: _means(group) | {"runs": len(group)} for name, group in sorted(groups.items())}
    if all(f"timing, {system}" in groups for system in BOTH):
        ours, theirs = (groups[f"timing, {system}"][0]["seconds"] for system in BOTH)
        summary["timing"] = {"bertjax_seconds": ours, "pytorch_seconds": theirs, "ratio": ours / theirs}
    return summary


def _means(group: list[dict[str, Any]]) -> dict[str, float]:
    scores = [row["results"][row["split"]] for row in group]
    return {metric: statistics.mean(one[metric] for one in scores) for metric in scores[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--data", type=pathlib.Path, required=True, help="glue/, squad/, wnut17/, codah/, wikipedia/")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--base-model", default="google-bert/bert-base-uncased")
    parser.add_argument("--output", type=pathlib.Path, help="JSON, rewritten after each run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="cut every run short, to try the benchmark out")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for every run")
    parser.add_argument("--cpu", action="store_true", help="leave any accelerator unused")
    flags = parser.parse_args()
    if unknown := set(flags.checks) - set(CHECKS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(CHECKS)}")

    with tempfile.TemporaryDirectory() as scratch:
        rows = execute_all(list(plan(flags, pathlib.Path(scratch))), flags)
    print(json.dumps(summarise(rows), indent=2))
    return any("error" in row for row in rows)


def execute_all(runs: list[Run], flags: argparse.Namespace) -> list[dict[str, Any]]:
    rows = []
    for timed, jobs in ((False, flags.jobs), (True, 1)):
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            started = [pool.submit(execute, run, flags, jobs) for run in runs if (run.name == "timing") == timed]
            for finished in concurrent.futures.as_completed(started):
                rows.append(row := finished.result())
                outcome = row.get("error") or f"{row['metric']} {row['score']:.4f}"
                print(
                    f"{row['name']}, {row['system']}, seed {row['seed']}, {row['seconds']:.0f} s: {outcome}", flush=True
                )
                if flags.output:
                    flags.output.write_text(json.dumps({"summary": summarise(rows), "runs": rows}, indent=2))
    return rows


if __name__ == "__main__":
    sys.exit(main())
