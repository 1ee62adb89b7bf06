"""Converts a model between Hugging Face and TF1 formats, or to ONNX, and checks the result."""

import argparse
import sys
from collections.abc import Sequence

from bertjax.inference import export
from bertjax.system import cli
from bertjax.text.tokenizer_kind import Casing


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="a Hugging Face name or folder, a TF1 checkpoint, or a workdir")
    parser.add_argument("destination", help="a new or empty folder")
    parser.add_argument("--to", choices=export.FORMATS, help="default: tf1 from Hugging Face, otherwise huggingface")
    parser.add_argument("--int8", action="store_true", help="with --to onnx: add a copy with 8-bit weights")
    cli.add_casing(parser)
    cli.add_task_file(parser)
    flags = parser.parse_args(argv)
    if flags.config:
        from bertjax import config

        config.load(flags.config)
    casing = Casing(flags.lowercase, flags.strip_accents)
    export.convert(flags.source, flags.destination, flags.to, casing, flags.int8)


if __name__ == "__main__":
    sys.exit(cli.run(main))
