"""Compiles BERT-Large's training step for a TPU slice, on any Linux machine, and prints the compiler's estimates.

    python benchmarks/tpu_estimates.py --tpu v5e-4 --length 128 --variants plain no-dropout kernel

Nothing is run. The cycles are an uncalibrated guess, fit only for comparing two programs, and a kernel has none.
"""

import argparse
import dataclasses
import re
import time

from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.model.config import Execution, ModelConfig
from bertjax.objectives.masked_lm import MaskedLM
from bertjax.planning import compiling, machines
from bertjax.pretraining.recipe import Phase
from bertjax.system import files
from bertjax.training import sharding
from bertjax.training.optimizer import Optimizer, Schedule

VARIANTS = ("plain", "no-dropout", "kernel")


def cycles(program: str, scanned_layers: int) -> int:
    """The sum over a program's fusions. The text lists the body of the loop over layers once."""
    bodies = re.findall(r'body=%([\w.-]+).*op_name="[^"]*/encoder[^"]*/while"', program)
    if not bodies:
        raise ValueError("The program has no loop over the encoder's layers, so its cycles cannot be counted.")
    total = 0
    for name, text in re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{$(.*?)^\}", program, re.MULTILINE | re.DOTALL):
        estimates = [int(found) for found in re.findall(r'"estimated_cycles":"(\d+)"', text)]
        known = sum(estimate for estimate in estimates if estimate < 2**62)  # "Unknown" is the largest int64.
        total += known * (scanned_layers if name in bodies else 1)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tpu", nargs="+", default=["v5e-4"], metavar="TYPE")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=4096, help="on each device")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--keep", metavar="DIR", help="write each compiled program's text here")
    flags = parser.parse_args()

    large = ModelConfig(
        hidden_size=1024, num_hidden_layers=flags.layers, num_attention_heads=16, intermediate_size=4096
    )
    still = dataclasses.replace(large, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    for tpu in flags.tpu:
        devices = machines.describe_slice(tpu).devices()
        mesh = sharding.make_mesh({"data": len(devices), "fsdp": 1, "model": 1}, devices)
        rows, recipe = flags.tokens // flags.length * len(devices), RowRecipe(flags.length, Masking())
        for variant in flags.variants:
            start = time.process_time()
            objective = MaskedLM(still if variant == "no-dropout" else large, recipe)
            phase = Phase(1, 0, 1, rows, 1e-4, Schedule(0.0), objective)
            attention = "tpu" if variant == "kernel" else "plain"
            execution = dataclasses.replace(Execution.on("tpu"), attention=attention)
            compiled = compiling.lower(phase, Optimizer(), execution, mesh, 1).compile()
            program = compiled.as_text()
            if flags.keep:
                files.write_text(files.path(flags.keep) / f"{tpu}-{flags.length}-{variant}.txt", program)
            estimate = "" if variant == "kernel" else f"{cycles(program, flags.layers - 1) / 1e6:.2f}M cycles, "
            print(
                f"{tpu}, {rows} x {flags.length}, {variant}: {estimate}{compiling.memory(compiled) / 2**30:.2f} GiB, "
                f"{compiled.cost_analysis()['bytes accessed'] / 1e9:.2f} GB moved with the loop over layers counted "
                f"once. Collectives: {compiling.summarize(compiling.collectives(compiled))}. "
                f"Compiled in {time.process_time() - start:.0f} CPU-seconds.",
                flush=True,
            )


if __name__ == "__main__":
    main()
