"""`train` against its own bare step; resuming late against early; and bfloat16 against float32.

    python benchmarks/end_to_end.py [--only overhead resume precision] --config configs/tiny.py --config.data.corpus=...

overhead   The command's tokens a second, as it logs them, over those of its step on one batch that is already on the
           device. The two take turns.
resume     Seconds from starting the command to its first finished step, from a checkpoint at step 10 and at 900,000.
precision  The largest difference between the losses over the first 500 steps of two runs.
"""

import argparse
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

from bertjax import config
from bertjax.config import pretraining
from bertjax.data.corpus import store
from bertjax.pretraining import batches, preparation, recipe, run
from bertjax.pretraining.inputs import open_inputs
from bertjax.pretraining.placement import Placement
from bertjax.pretraining.recipe import Settings
from bertjax.system import cli, files, process
from bertjax.training import metrics, sharding, step
from bertjax.training import state as train_state
from bertjax.training.workdir import Workdir


def train(settings: Settings, workdir: pathlib.Path) -> list[dict]:
    run.pretrain(settings, workdir)
    return metrics.read(files.path(workdir / "metrics.jsonl"))


def overhead(load, folder: pathlib.Path, steps: int, rounds: int = 3) -> None:
    loaded = load(steps=steps, log_every=steps // 5, eval_every=0, checkpoint_every=0, accumulation=1)
    loaded.phases, loaded.data.held_out = loaded.phases[:1], 0
    settings = pretraining.check(loaded)
    inputs = open_inputs(settings, Workdir(files.path(folder)), weights=False)
    fingerprints, plan = store.fingerprints(inputs.store, inputs.sources), recipe.build(settings, inputs.model)
    tokenizer, (phase,) = inputs.tokenizer or preparation.learned_tokenizer(inputs, fingerprints), plan.phases
    (pipeline,) = batches.open_pipelines(inputs, fingerprints, tokenizer, plan).pipelines
    placement = Placement.here(settings.run, plan)
    mesh = placement.mesh
    batch = sharding.put_local_rows(next(pipeline.batches(0, 1, np.arange(phase.batch_size), parallel=False)), mesh)
    params = phase.objective.initial_params(None, seed=0)

    ratios, bare_step = [], None
    for index in range(rounds):
        rows = train(settings, folder / f"overhead-{index}")[1:]
        logged = statistics.harmonic_mean(row["tokens_per_second"] for row in rows)
        with jax.set_mesh(mesh):
            if bare_step is None:
                bare_step = placement.make_step(phase, files.path(folder / "overhead-0/attention.json"))
            controls = step.Controls.of(0, 1e-5, 0)
            state = jax.block_until_ready(bare_step(train_state.initial(params, mesh), batch, controls)[0])
            start = time.perf_counter()
            for _ in range(steps):
                state, _ = bare_step(state, batch, controls)
            jax.block_until_ready(state)
        ratios.append(
            logged / (steps * batch["input_ids"].size * pipeline.per_row.fill / (time.perf_counter() - start))
        )
        del state
    print(f"train against its bare step: {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})")


def train_until(beginning: str, flags: list[str], **environment: str) -> float:
    """Runs the command until it logs such a line, and returns the seconds that took."""
    command, start = [sys.executable, "-m", "bertjax.train", *flags], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        print(next(line for line in process.stderr if line.startswith(beginning)), end="", file=sys.stderr)
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    return seconds


def resume(flags: list[str], folder: pathlib.Path, rounds: int = 3) -> None:
    def until_a_step(workdir: pathlib.Path) -> float:
        return train_until("step ", [*flags, "--config.steps=2000000", f"--workdir={workdir}"])

    def from_step(at: int) -> float:
        """A checkpoint is only weights and moments, so its folder's name and the metrics make it any step's."""
        workdir = folder / "resume"
        newest, *older = sorted((workdir / "checkpoints").iterdir(), key=lambda path: -path.stat().st_mtime)
        for path in older:
            shutil.rmtree(path)
        newest.rename(workdir / f"checkpoints/{at}")
        line = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[0])
        (workdir / "metrics.jsonl").write_text(
            "".join(json.dumps(line | {"step": n}) + "\n" for n in range(1, at, 100))
        )
        return until_a_step(workdir)

    until_a_step(folder / "resume")
    pairs = [(from_step(10), from_step(900_000)) for _ in range(rounds)]
    print(
        "Resuming at step 900,000 against step 10:", ", ".join(f"{b:.1f} s / {a:.1f} s = {b / a:.2f}" for a, b in pairs)
    )


def precision(flags: list[str], folder: pathlib.Path) -> None:
    """The runs are stopped, not shortened: a shorter warm-up makes the original's Adam spike in either precision."""

    def rows(name: str, **environment: str) -> list[dict]:
        more = [f"--config.precision={name}", "--config.log_every=1", f"--workdir={folder / name}"]
        train_until("step 501/", flags + more, **environment)
        return [row for row in metrics.read(files.path(folder / name / "metrics.jsonl")) if row["step"] <= 500]

    exact = rows("float32", JAX_DEFAULT_MATMUL_PRECISION="highest")  # An accelerator would round these products too.
    rounded = rows("bfloat16")
    gaps = [(a["split"], abs(a["loss"] - b["loss"])) for a, b in zip(exact, rounded, strict=True)]
    for split in ("train", "eval"):
        print(f"bfloat16 against float32, largest {split} loss difference: {max(g for s, g in gaps if s == split):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="configs/tiny.py")
    parser.add_argument("--only", nargs="+", default=["overhead", "resume", "precision"])
    parser.add_argument("--steps", type=int, default=100, help="of each turn in the overhead check")
    flags, overrides = cli.parse(parser, None)
    process.keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        overrides.setdefault("data.store", str(folder / "store"))

        def load(**more):
            return config.load(flags.config, overrides | {key: str(value) for key, value in more.items()})

        command = [f"--config={flags.config}", *(f"--config.{key}={value}" for key, value in overrides.items())]
        if "resume" in flags.only:
            resume(command, folder)
        if "precision" in flags.only:
            precision(command, folder)
        if "overhead" in flags.only:  # Last, since this process then holds the accelerator.
            overhead(load, folder, flags.steps)


if __name__ == "__main__":
    main()
