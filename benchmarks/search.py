"""Training embedders and rerankers, through the real commands, beside sentence-transformers' trainer and BM25.

    python benchmarks/search.py --data DATA [--folder DIR] [CHECK ...]

scores     BERT-Tiny trained on the SQuAD excerpt, in both and for each seed, scored on XQuAD and on all of SQuAD dev
extras     what hard negatives and the size of the batch each add, on SQuAD dev
rerankers  a reranker behind BM25 on XQuAD: trained from BERT-Tiny, and a released one before and after training
speed      pairs a second at all-MiniLM-L6-v2's size, in both, on short pairs and on questions with paragraphs
memory     the peak memory of a step of 64 pairs, and of one of 4,096 in micro-batches of the same size

With --folder the trained models are kept, and one that is there already is not trained again.
"""

import argparse
import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.tasks.search import pair_files, ranking

ROOT = pathlib.Path(__file__).resolve().parents[1]
TINY = "google/bert_uncased_L-2_H-128_A-2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
SYSTEMS = ("bertjax", "sentence-transformers")
RECIPE = {"init": TINY, "batch_size": 64, "max_length": 128, "learning_rate": 3e-4, "epochs": 1}
EXTRAS = {
    "batch of 16": {"batch_size": 16},
    "batch of 256": {"batch_size": 256},
    "1 hard negative": {"task.hard_negatives": 1},
}
RELEASED_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Otherwise rerank.py's defaults. The larger model gets the search guide's keys, which save time.
RERANKERS = {TINY: {"task.candidates": 10}, RELEASED_RERANKER: {"task.hard_negatives": 1, "task.candidates": 3}}


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float
    step_ends: dict[int, float]  # When the progress line of each step that has one was printed.


def execute(*arguments: object) -> Finished:
    """Runs Python with these arguments, on a CPU."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True)
        assert process.stderr
        log, step_ends = [], {}
        for line in process.stderr:
            log.append(line)
            if step := re.match(r"step (\d+)/", line):
                step_ends[int(step.group(1))] = time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("".join(log))
        output.seek(0)
        return Finished(output.read(), time.perf_counter() - start, usage.ru_maxrss / 1024, step_ends)


def report(name: str, figures: dict[str, Any], keys: Iterable[str] = ranking.METRICS) -> None:
    print(f"{name:56}", "  ".join(f"{key} {figures[key]:.4f}" for key in keys), flush=True)


class Benchmark:
    def __init__(self, flags: argparse.Namespace, folder: pathlib.Path):
        self.flags, self.folder = flags, folder
        self.squad_dev = flags.data / "squad/dev-v1.1.json.gz"
        self.xquad = flags.data / "xquad/xquad.en.json"
        self.questions = [pair[:2] for pair in self.read("squad/train-v1.1.head.json")]
        self.squad_train = self.write("squad", self.questions)
        # A run must have a dev set. This one costs next to nothing, and `evaluate` does the scoring.
        self.token_dev = self.write("token_dev", [("first query", "first answer"), ("second query", "second answer")])

    def scores(self) -> None:
        for set_name, data in (("XQuAD", self.xquad), ("SQuAD dev", self.squad_dev)):
            untrained = self.evaluate(TINY, data, baseline="bm25")
            report(f"{set_name}, BM25", untrained["baseline"])
            report(f"{set_name}, BERT-Tiny", untrained)
            for system in SYSTEMS:
                results = []
                for seed in range(self.flags.seeds):
                    results.append(self.evaluate(self.trained(f"{system} {seed}", system, seed=seed), data))
                    report(f"{set_name}, {system}, seed {seed}", results[-1])
                means = {name: statistics.mean(result[name] for result in results) for name in ranking.METRICS}
                report(f"{set_name}, {system}, mean", means)

    def extras(self) -> None:
        for name, keys in EXTRAS.items():
            report(name, self.evaluate(self.trained(name, **keys), self.squad_dev))

    def rerankers(self) -> None:
        for init, keys in RERANKERS.items():
            workdir = self.folder / f"reranker-{init.rpartition('/')[2]}"
            flags = [f"--config.{key}={value}" for key, value in (keys | {"data.path": self.squad_train}).items()]
            config = ["--config=configs/finetune/rerank.py", f"--config.init={init}"]
            execute("-m", "bertjax.finetune", *config, *flags, "--workdir", workdir)
            baseline = init if init == RELEASED_RERANKER else "none"
            scoring = [f"--data={self.xquad}", f"--candidates={keys['task.candidates']}", f"--baseline={baseline}"]
            result = json.loads(execute("-m", "bertjax.evaluate", "--model", workdir, *scoring).output)
            report("XQuAD, BM25", result["retriever"])
            if "baseline" in result:
                report(f"XQuAD, BM25 and {init}", result["baseline"])
            report(f"XQuAD, BM25 and a reranker trained from {init}", result)

    def speed(self) -> None:
        duplicates = self.read("glue/QQP/train.tsv", label="is_duplicate")
        one_for_each_paragraph = {paragraph: question for question, paragraph in self.questions}
        sets = {  # No document repeats, which would save bertjax work.
            "short pairs": list({case.text_pair: case[:2] for case in duplicates if case.label}.values()),
            "paragraphs": [(question, paragraph) for paragraph, question in one_for_each_paragraph.items()],
        }
        steps, batch_size = self.flags.steps, 64
        for name, pairs in sets.items():
            rates = []
            for system in SYSTEMS:
                keys = {"init": MINI, "batch_size": batch_size, "max_length": 128, "steps": steps}
                done = self.timed(system, self.write(name, pairs), keys)
                rates.append(batch_size * (steps - 1) / (done.step_ends[steps] - done.step_ends[1]))
                print(f"{name}, {system}: {rates[-1]:.1f} pairs a second after step 1; {done.seconds:.0f} s in all")
            ours, theirs = rates
            print(f"{name}: {ours / theirs:.2f} times as fast", flush=True)

    def memory(self) -> None:
        sentences = {case.text_pair: case[:2] for case in self.read("glue/STS-B/train.tsv")}
        file = self.write("sentences", sentences.values())
        peaks = []
        for batch_size in (64, 4096):
            keys = {"init": MINI, "batch_size": batch_size, "accumulation": batch_size // 64, "max_length": 32}
            peaks.append(self.timed("bertjax", file, keys | {"steps": 1}).peak_megabytes)
            print(f"A batch of {batch_size}: {peaks[-1]:.0f} MB at the peak", flush=True)
        small, large = peaks
        print(f"{large / small:.2f} times the memory")

    def read(self, name: str, **keys: Any) -> list[Any]:
        return pair_files.read(TableSource(str(self.flags.data / name)), ReadOptions(**keys))

    def write(self, name: str, pairs: Iterable[tuple[str, str]]) -> pathlib.Path:
        file = self.folder / f"{name}.jsonl"
        file.write_text("".join(json.dumps({"query": query, "positive": text}) + "\n" for query, text in pairs))
        return file

    def train(self, system: str, file: pathlib.Path, workdir: object, keys: dict[str, Any]) -> Finished:
        if system != "bertjax":
            flags = [f"--{key}={value}" for key, value in keys.items()]
            return execute(ROOT / "benchmarks/search_peer.py", "--train", file, "--workdir", workdir, *flags)
        keys = keys | {"data.path": file, "data.dev": self.token_dev}
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        return execute("-m", "bertjax.finetune", "--config=configs/finetune/embed.py", "--workdir", workdir, *flags)

    def trained(self, name: str, system: str = "bertjax", **keys: Any) -> pathlib.Path:
        workdir = self.folder / name.replace(" ", "-")
        if not (workdir / "model/config.json").exists():
            self.train(system, self.squad_train, workdir, RECIPE | keys)
        return workdir / "model"

    def timed(self, system: str, file: pathlib.Path, keys: dict[str, Any]) -> Finished:
        with tempfile.TemporaryDirectory() as workdir:
            return self.train(system, file, workdir, keys)

    def evaluate(self, model: object, data: pathlib.Path, **options: object) -> dict[str, Any]:
        options = {"baseline": "none", "max-length": RECIPE["max_length"], "resamples": 0} | options
        flags = [f"--{name}={value}" for name, value in options.items()]
        return json.loads(execute("-m", "bertjax.evaluate", "--model", model, "--data", data, *flags).output)


def main() -> None:
    checks = ("scores", "extras", "rerankers", "speed", "memory")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--data", type=pathlib.Path, required=True, help="holds squad/, xquad/ and glue/")
    parser.add_argument("--folder", type=pathlib.Path, help="for the models; default: a temporary one")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="for speed, with the first, which is not timed")
    flags = parser.parse_args()
    if unknown := set(flags.checks) - set(checks):
        parser.error(f"{unknown.pop()} is not one of {', '.join(checks)}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = (flags.folder or pathlib.Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(flags, folder)
        for check in flags.checks or checks:
            getattr(benchmark, check)()


if __name__ == "__main__":
    main()
