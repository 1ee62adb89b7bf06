"""Follows the memory of `predict` through a long table, to show that it does not grow with the rows.

    python benchmarks/predict_table.py --rows 1000000 --format csv

The classifier is very small and has random weights, so that reading and writing are most of the work. Each text is new,
so no cache can stand in for bounded memory. The command runs in a process of its own, and its peak resident memory so
far is read from Linux's /proc at each line of its progress.
"""

import argparse
import csv
import pathlib
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import openpyxl
import pyarrow.csv
import pyarrow.parquet

from bertjax.interop import huggingface, names, tensors
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model.config import ModelConfig
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

WORDS = "the film was very good bad slow warm".split()


def save_model(folder: pathlib.Path) -> None:
    numbers = [f"{number:03}" for number in range(1000)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *numbers]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = ModelConfig(vocab_size=len(pieces), max_position_embeddings=64, **sizes)
    generator = np.random.default_rng(0)
    flat = {
        name: generator.normal(0, 0.3, shape).astype(np.float32)
        for name, shape in names.standard_shapes(config, 2).items()
        if name.startswith(("encoder", "pooler", "classifier"))
    }
    task = SavedTask("classification", ("negative", "positive"))
    huggingface.save(Bundle(config, WordPiece(pieces, Normalizer(True, True)), tensors.unflatten(flat), task), folder)


def rows(count: int) -> Iterator[list[str]]:
    yield ["id", "text"]
    for number in range(count):
        thousands, rest = divmod(number, 1000)
        yield [f"{number:08}", f"film {WORDS[number % len(WORDS)]} {thousands:03} {rest:03}"]


def save_table(file: pathlib.Path, count: int) -> None:
    if file.suffix == ".xlsx":
        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        for row in rows(count):
            sheet.append(row)
        workbook.save(file)
        return
    with open(file.with_suffix(".csv"), "w", newline="") as stream:
        csv.writer(stream).writerows(rows(count))
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(file.with_suffix(".csv")), file)


def peak_megabytes(process_id: int) -> int | None:
    """None once the process has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", pathlib.Path(f"/proc/{process_id}/status").read_text())
    return int(found.group(1)) // 1024 if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=("csv", "parquet", "xlsx"), default="csv", help="of input and output")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        source, output = folder / f"in.{flags.format}", folder / f"out.{flags.format}"
        save_model(folder / "model")
        save_table(source, flags.rows)
        paths = ["--model", folder / "model", "--input", source, "--output", output]
        with subprocess.Popen(
            [sys.executable, "-m", "bertjax", "predict", *paths], stderr=subprocess.PIPE, text=True
        ) as run:
            assert run.stderr is not None
            for line in run.stderr:
                print(f"{peak_megabytes(run.pid) or '-':>6} MiB  {line.rstrip()}", flush=True)
        if run.returncode:
            sys.exit(run.returncode)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{flags.rows:,} rows took {usage.ru_utime + usage.ru_stime:.0f} CPU-seconds.")


if __name__ == "__main__":
    main()
